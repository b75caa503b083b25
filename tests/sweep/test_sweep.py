"""A varied sample of the sweep, and that the sweep notices what it is there to notice."""

import dataclasses
import functools
import os

import pytest
import transformers
from sweep import command, page
from sweep.batches import Recipe
from sweep.check import REPORTED_ONLY, check_model, check_type
from sweep.outcome import Coverage, Inputs, Outcome, Status
from sweep.workers import run_all
from tiny_models import tiny_model
from torch import nn
from typer.testing import CliRunner

import tigon
from tigon.patching.guards import HOOKED

# Each type's features, which are all fused.
TEXT = {
    "bloom": "loss norms unpad",
    "cohere2": "loss norms mlp rope unpad",
    "deepseek_v2": "loss norms mlp rope experts unpad",
    "deepseek_v3": "loss norms mlp rope experts unpad",
    "falcon": "loss norms rope unpad",
    "gemma2": "loss norms mlp rope unpad",
    "glm4": "loss norms mlp rope unpad",
    "gpt2": "loss norms unpad",
    "gpt_oss": "loss norms rope experts unpad",
    "gptj": "loss norms rope unpad",
    "granite": "loss norms mlp rope unpad",
    "inkling_text": "loss norms experts",
    "mamba2": "loss norms",
    "mixtral": "loss norms rope experts unpad",
    "olmo2": "loss norms mlp rope unpad",
    "phi3": "loss norms mlp rope unpad",
    "qwen3_next": "loss norms mlp rope experts",
    "rwkv": "loss norms",  # its three linear layers are no gated MLP
}
IMAGES = {
    "gemma3": "loss norms mlp rope unpad",
    "gemma4": "loss norms mlp rope experts unpad",
    "idefics3": "loss norms mlp rope",
    "llama4": "loss norms mlp rope experts",
    "llava_next": "loss norms mlp rope",
    "mistral3": "loss norms mlp rope",
    "mllama": "loss norms mlp rope",
    "qwen2_5_vl": "loss norms mlp rope",
    "qwen3_vl": "loss norms mlp rope",
}


@pytest.mark.parametrize(("name", "features"), (TEXT | IMAGES).items(), ids=TEXT | IMAGES)
def test_a_type_keeps_its_step_and_is_fused(name, features, device, pytorch_path):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    outcome = check_type(name, device)
    assert outcome.status == Status.SAME, outcome.detail
    assert outcome.inputs == (Inputs.IMAGES if name in IMAGES else Inputs.TEXT)
    found = {feature: list(x.reasons) for feature, x in outcome.coverage.items()}
    assert found == {x: [] for x in features.split()}


def check(model):
    return check_model("test", model, Recipe())


def test_a_models_parts_are_found_without_the_recognisers(monkeypatch, pytorch_path):
    patch = tigon.patch
    monkeypatch.setattr(tigon, "patch", lambda model: patch(model, norms=False, mlp=False, rope=False))
    counts = {feature: x[:2] for feature, x in check(tiny_model("qwen3")).coverage.items()}
    assert counts == {"loss": (1, 1), "norms": (0, 9), "mlp": (0, 2), "rope": (0, 2), "unpad": (1, 1)}


def test_a_fusion_that_is_reported_but_reaches_no_op_is_a_finding(pytorch_path, monkeypatch):
    monkeypatch.setattr(tigon, "patch", functools.partial(tigon.patch, projections=False, recompute=False))
    monkeypatch.setattr("tigon.patching.modules.mlp.gated", lambda gate, up, *_: nn.functional.silu(gate) * up)
    assert check(tiny_model()).coverage["mlp"] == Coverage(0, 2, [f"LlamaMLP: {REPORTED_ONLY}"])


def test_a_module_that_is_left_alone_comes_with_the_reason(pytorch_path):
    model = tiny_model()
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)  # so the activation must still be called
    assert check(model).coverage["mlp"] == Coverage(1, 2, [f"LlamaMLP: act_fn {HOOKED}"])


def test_a_head_that_builds_its_logits_is_not_fused(pytorch_path):
    model = tiny_model()
    model.lm_head = nn.Sequential(model.lm_head, nn.Tanh())
    fused, total, (reason,) = check(model).coverage["loss"]
    assert (fused, total) == (0, 1) and "head" in reason


def test_logits_that_a_fused_head_builds_after_all_come_with_the_reason(pytorch_path):
    assert check_type("chameleon").coverage["loss"] == Coverage(
        0, 1, ["the model uses them for more than a cross entropy"]
    )


def test_a_wrong_gradient_differs(monkeypatch, pytorch_path):
    patch = tigon.patch

    def spoil(model, **options):
        report = patch(model, **options)
        handle = model.lm_head.weight.register_hook(lambda gradient: handle.remove() or 1.001 * gradient)
        return report

    monkeypatch.setattr("tigon.testing.steps.patch", spoil)
    outcome = check(tiny_model(num_hidden_layers=1))
    assert outcome.status == Status.DIFFERS and outcome.detail.startswith("1 of 13 tensors, as lm_head.weight")


@pytest.mark.parametrize("fatal", ["__import__('os')._exit(1)", "__import__('time').sleep(99)"], ids=["crash", "hang"])
def test_the_workers_outlive_a_job_that_does_not_return(fatal):
    assert dict(run_all(eval, ["1", fatal, "2"], workers=1, timeout=2, set_up=None)) == {"1": 1, fatal: None, "2": 2}


WHOLE = Outcome("whole", Status.SAME, coverage={"loss": Coverage(1, 1), "norms": Coverage(5, 5)})
PARTLY = Outcome("partly", Status.SAME, coverage={"loss": Coverage(1, 1), "norms": Coverage(3, 5, ["Odd: why"])})
UNBUILT = Outcome("unbuilt", Status.UNBUILT, "needs timm")


@pytest.mark.parametrize(
    ("others", "exit_code", "text"),
    [
        ([PARTLY, UNBUILT], 0, "| `partly` | some norms | Odd: why |"),
        ([PARTLY, dataclasses.replace(PARTLY, name="too")], 1, "19 of 21 (90.5%), and 2 in part: **missed**"),
        ([Outcome("wrong", Status.DIFFERS, "by much")], 1, "| wrong | differs: by much |"),
        ([Outcome("crashes", Status.SAME)], 1, "| crashes | no verdict: it crashed"),
    ],
)
def test_the_command_writes_the_page_and_fails_on_a_miss(others, exit_code, text, tmp_path, monkeypatch):
    outcomes = {x.name: x for x in [*(dataclasses.replace(WHOLE, name=str(i)) for i in range(19)), *others]}
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(page, "PAGE", tmp_path / "models.md")
    monkeypatch.setattr(page, "RESULTS", tmp_path)
    monkeypatch.setattr(command, "_survey", lambda: (list(outcomes), "5.100.0", "here"))
    found = [(name, None if name == "crashes" else outcome) for name, outcome in outcomes.items()]
    monkeypatch.setattr(command, "run_all", lambda *_: found)
    page.store(page.Result("5.17.0", "there", [WHOLE]))
    assert CliRunner().invoke(command.app, [], catch_exceptions=False).exit_code == exit_code
    assert "| transformers 5.100.0 | transformers 5.17.0 |" in page.PAGE.read_text()
    assert text in page.PAGE.read_text()

    found = [(outcome.name, dataclasses.replace(WHOLE, name=outcome.name)) for outcome in others]
    assert CliRunner().invoke(command.app, [*dict(found), "--update"], catch_exceptions=False).exit_code == 0
    assert text not in page.PAGE.read_text() and f"{len(outcomes)} of {len(outcomes)} (100.0%)" in page.PAGE.read_text()


def test_a_type_that_is_run_again_elsewhere_is_counted_there(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "RESULTS", tmp_path)
    page.store(page.Result("5.17.0", "there", [PARTLY, WHOLE]).updated([WHOLE], "here"))
    (result,) = page.stored()
    assert "| there<br>1 of the types: here |" in page.render([result])
    assert "| Run on |  | there |" in page.render([result.updated([WHOLE], "there")])


def test_the_page_is_what_the_stored_results_give():
    assert page.PAGE.read_text() == page.render(page.stored())
