"""A call with no positions does not wait for the device to say that its rows are not packed."""

from unittest import mock

import pytest
import torch
from patching.compare import patched_copy, step
from patching.emulated_graphs import graphs_on
from patching.ragged import assert_steps_alike, packed
from tiny_models import tiny_batch, tiny_model
from transformers import masking_utils

from tigon.patching.batch import calls
from tigon.patching.batch.own_positions import OwnPositions

pytestmark = pytest.mark.usefixtures("pytorch_path")


def questions_in_a_step(model, batch):
    """How often transformers read whether the rows are packed. It first asks whether it is traced."""
    with mock.patch.object(masking_utils, "is_tracing", wraps=masking_utils.is_tracing) as asked:
        step(model, **batch)
    return sum(any(getattr(x, "dtype", None) == torch.long for x in call.args) for call in asked.call_args_list)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_only_the_first_call_waits(family, device):
    find, batch = masking_utils.find_packed_sequence_indices, tiny_batch(device=device)
    patched = patched_copy(plain := tiny_model(family, use_cache=False).to(device))
    assert [questions_in_a_step(patched, batch) for _ in range(2)] == [1, 0]
    assert_steps_alike(patched, plain, tiny_batch(3, 17, seed=1, device=device))
    assert masking_utils.find_packed_sequence_indices is find


def test_positions_that_are_given_are_read_at_once(device):
    patched = patched_copy(plain := tiny_model(use_cache=False).to(device))
    step(patched, **tiny_batch(device=device))
    assert questions_in_a_step(patched, packed(device=device)) == 1
    assert_steps_alike(patched, plain, packed(device=device))


def test_a_model_that_cannot_start_again_always_waits(device, monkeypatch):
    monkeypatch.setattr(calls, "may_communicate", lambda model: True)
    patched, batch = patched_copy(tiny_model(use_cache=False).to(device)), tiny_batch(device=device)
    assert [questions_in_a_step(patched, batch) for _ in range(2)] == [1, 1]


@pytest.mark.parametrize("graphs", [False, True])
def test_own_positions_that_turn_out_to_be_packed(graphs, device, monkeypatch):
    """This model's positions start again every 12 tokens, which a short batch does not show."""
    plain = tiny_model(use_cache=False).to(device)
    forward = type(plain.model).forward

    def wrapping_around(self, input_ids, **kwargs):
        kwargs["position_ids"] = (torch.arange(input_ids.shape[1], device=input_ids.device) % 12)[None]
        return forward(self, input_ids, **kwargs)

    monkeypatch.setattr(type(plain.model), "forward", wrapping_around)
    with graphs_on(device):
        patched = patched_copy(plain, graphs=graphs)
        for _ in range(4):
            step(patched, **tiny_batch(2, 9, device=device))
        assert patched.model._tigon_positions.are_consecutive
        for _ in range(2):
            assert_steps_alike(patched, plain, tiny_batch(2, 20, device=device))


def test_calls_that_overlap_each_get_their_own_answer(device):
    own, positions = OwnPositions(), torch.arange(8, device=device)[None]
    own.ask_now(masking_utils.find_packed_sequence_indices, positions, may_repeat=True)
    checks = [own.ask_later(x) for x in (positions % 4, positions)]
    assert [were_packed() for were_packed in checks] == [True, False]
