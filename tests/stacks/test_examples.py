"""The examples run and learn. The one for FSDP2 runs in `ranks.py`, under torchrun."""

from unittest import mock

import peft
import pytest
from stacks.examples import run_example, saved_inputs

from tigon.ops.linear.weights import FourBit

pytestmark = [pytest.mark.usefixtures("pytorch_path"), pytest.mark.filterwarnings("error:Tigon builds")]


def test_plain_loop(tmp_path):
    first, _, last = run_example("plain_loop.py", *saved_inputs(tmp_path))
    assert last < first


def test_trainer_with_lora(tmp_path):
    before, after = run_example("trainer_lora.py", *saved_inputs(tmp_path), tmp_path / "adapters")
    assert after < before
    saved = peft.load_peft_weights(str(tmp_path / "adapters"))
    assert saved and all(weight.any() for weight in saved.values())


@pytest.mark.filterwarnings("error:.*checkpointing.*deprecated")
def test_qlora(tmp_path):
    with mock.patch.object(FourBit, "state", autospec=True, side_effect=FourBit.state) as unpacked:
        before, after = run_example("qlora.py", *saved_inputs(tmp_path), tmp_path / "adapters")
    assert after < before and unpacked.called
    saved = peft.load_peft_weights(str(tmp_path / "adapters"))
    assert saved and all(weight.any() for weight in saved.values())
