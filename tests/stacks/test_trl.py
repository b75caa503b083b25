"""Real steps of TRL's trainers, with and without Tigon."""

import functools
import re
import runpy
import sys
import warnings
from unittest import mock

import peft
import pytest
import torch
from patching.emulated_graphs import graphs_on
from stacks.examples import EXAMPLES

import tigon
from tigon.ops.layer.segment import Segment
from tigon.patching.batch import layer_graph
from tigon.patching.batch.masks import LazyMask

pytest.importorskip("trl")

from stacks.trl_runs import (
    TRAINERS,
    assert_as_accurate,
    assert_same_training,
    engine_calls,
    installed,
    no_telemetry,
    run,
    save_model,
)

pytestmark = pytest.mark.filterwarnings("error:Tigon", "error:TRL keeps")

# Each takes a reference model, and GRPO and RLOO take old log-probabilities too.
FP32 = {name: {"bf16": False} for name in TRAINERS}
FP32["GRPO"] |= {"beta": 0.1, "num_iterations": 2, "temperature": 0.7}
FP32["RLOO"] |= {"num_iterations": 2, "temperature": 1.3, "learning_rate": 0.01}  # or the second step is all clipped


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@functools.cache
def plain_run(name, folder, device):
    return run(name, folder, device, **FP32[name])


@pytest.mark.usefixtures("pytorch_path")
@pytest.mark.parametrize("name", TRAINERS)
def test_the_default_configuration_runs_on_tigon(name, folder, device):
    """That is an fp32 model under bf16 autocast, with gradient checkpointing."""
    train = functools.partial(run, name, folder, device, scripted=True, max_steps=1)
    with installed():
        ours = train()
    assert_as_accurate(ours, train(), train(bf16=False))


@pytest.mark.usefixtures("pytorch_path")
@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.parametrize("order", ["before", "after"])
def test_patching_and_installing_before_or_after_the_trainer_is_built(name, order, folder, device):
    def before(model):
        tigon.patch(model)
        tigon.compat.trl.install()

    def after(trainer):
        for model in (trainer.model, getattr(trainer, "ref_model", None) or trainer.model):
            before(model)

    plain = plain_run(name, folder, device)
    with (
        mock.patch.object(Segment, "__call__", autospec=True, side_effect=Segment.__call__) as fused_layer,
        mock.patch.object(LazyMask, "of_row", side_effect=LazyMask.of_row) as unpadded,
    ):
        ours = run(name, folder, device, **{order: {"before": before, "after": after}[order]}, **FP32[name])
    inputs = [call.args for call in ours.calls.tigon.call_args_list]
    trained = next(head for hidden, head, _ in inputs if hidden.requires_grad)
    patched = sum(order == "after" or head is trained for _, head, _ in inputs)  # TRL loads its own reference model
    assert fused_layer.called and unpadded.call_count == patched
    assert_same_training(ours, plain)


@pytest.mark.parametrize("name", ["DPO", "GRPO"])
def test_the_kernels(name, folder, device):
    plain = plain_run(name, folder, device)
    with installed():
        assert_same_training(run(name, folder, device, **FP32[name]), plain)


def lora(**options):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False, **options
    )
    return {"parts": {"peft_config": config}}


OPTIONS = {
    "SFT, DFT, accumulation": lambda: {"loss_type": "dft", "gradient_accumulation_steps": 2},
    "SFT, LoRA with a trained copy of the head": lambda: lora(modules_to_save=["lm_head"]),
    "DPO, WPO weights": lambda: {"use_weighting": True},
    "DPO, precomputed": lambda: {"precompute_ref_log_probs": True},
    "KTO, precomputed": lambda: {"precompute_ref_log_probs": True},
    "GRPO, LoRA": lora,
    "GRPO, the entropy's gradient": lambda: {"entropy_coef": 0.5},
}


@pytest.mark.usefixtures("pytorch_path")
@pytest.mark.parametrize("case", OPTIONS)
def test_options(case, tmp_path, device):
    name, folder = case.split(",")[0], save_model(tmp_path)
    plain = run(name, folder, device, **FP32[name] | OPTIONS[case]())
    with installed():
        assert_same_training(run(name, folder, device, before=tigon.patch, **FP32[name] | OPTIONS[case]()), plain)


@pytest.mark.usefixtures("pytorch_path")
def test_an_fp32_head_on_a_bf16_model(folder, device):
    train = functools.partial(run, "GRPO", folder, device, scripted=True, max_steps=1, beta=0.1)
    options = {"dtype": torch.bfloat16, "cast_lm_head_to_fp32": True}
    with installed():
        ours = train(before=tigon.patch, **options)
    assert {x.dtype for call in ours.calls.tigon.call_args_list for x in call.args[:2]} == {torch.float32}
    assert_as_accurate(ours, train(**options), train(bf16=False))


@pytest.mark.usefixtures("pytorch_path")
@pytest.mark.parametrize("order", ["before", "after"])
def test_a_patched_model_without_install_is_right_and_warned_once(order, folder, device):
    patch = {"before": tigon.patch, "after": lambda trainer: tigon.patch(trainer.model)}[order]
    with warnings.catch_warnings(record=True, action="always") as caught:
        ours = run("GRPO", folder, device, **{order: patch}, **FP32["GRPO"])
    (message,) = [str(warning.message) for warning in caught if "Tigon" in str(warning.message)]
    assert "tigon.compat.trl.install()" in message
    assert not ours.calls.tigon.called
    torch.testing.assert_close(ours.weights, plain_run("GRPO", folder, device).weights)


@pytest.mark.usefixtures("pytorch_path")
def test_the_grpo_example_learns(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["grpo.py", str(folder), str(tmp_path), "--steps=12", "--length=4", "--lr=0.05"])
    with no_telemetry(), engine_calls() as calls, pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(EXAMPLES / "grpo.py"), run_name="__main__")
    assert (calls.tigon.call_count, calls.trl.call_count) == (12, 0)
    first, last = map(float, re.search(r"(\S+) at first, (\S+) at last", capsys.readouterr().out).groups())
    assert last > first + 0.1
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.usefixtures("pytorch_path")
@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_the_layers_are_replayed_from_graphs(name, folder, device):
    train = functools.partial(run, name, folder, device, scripted=True, max_steps=4, **FP32[name])
    with installed(), graphs_on(device), mock.patch.object(layer_graph, "_apply", wraps=layer_graph._apply) as replays:
        ours = train(before=functools.partial(tigon.patch, graphs=True))
    assert replays.call_count == 2  # the one layer's, in the last two steps
    assert_same_training(ours, train())
