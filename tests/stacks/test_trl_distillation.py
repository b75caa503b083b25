"""TRL's `DistillationTrainer` and its loss, with and without Tigon."""

import functools
import importlib
import inspect
import sys
import warnings

import peft
import pytest
import torch
from calls import outputs_and_gradients, with_gradients_for
from patching.compare import assert_as_close
from tiny_models import tiny_model

import tigon
from tigon.compat.trl.distillation import Divergence
from tigon.compat.trl.stand_in import INSTALLED, agrees

trl = pytest.importorskip("trl")

from stacks.trl_runs import (  # noqa: E402
    assert_as_accurate,
    assert_same_training,
    dataset,
    divergence_calls,
    installed,
    run,
    save_model,
)
from trl.trainer import distillation_trainer, utils  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:Tigon", "error:TRL keeps")
on_pytorch = pytest.mark.usefixtures("pytorch_path")

NAME = "_chunked_divergence_loss"
LOSS = getattr(distillation_trainer, NAME)


def teacher(model_type="llama", seed=1):
    """Wider than the student."""
    return tiny_model(model_type, seed=seed, num_hidden_layers=1, hidden_size=48)


def distil(folder, device, parts=None, **options):
    parts = {"teacher_model": teacher()} | (parts or {})
    return run("Distillation", folder, device, parts=parts, **{"bf16": False} | options)


def two_teachers():
    rows = dataset("Distillation").add_column("teacher_id", ["a", "b", "b", "a"])
    return {"parts": {"teacher_model": {"a": teacher(), "b": teacher("cohere", 2)}, "train_dataset": rows}}


def lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    return {"parts": {"peft_config": config}}


# The student's settings, and the run's.
TRAININGS = {
    "reverse KL, tied": ({"tie_word_embeddings": True}, dict),
    "forward KL, accumulation": (
        {},
        lambda: {"beta": 0.0, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2},
    ),
    "JSD, bias against softcap": (
        {"model_type": "phi"},
        lambda: {"beta": 0.3, "temperature": 0.7, "parts": {"teacher_model": teacher("gemma2")}},
    ),
    "softcap against bias": ({"model_type": "gemma2"}, lambda: {"parts": {"teacher_model": teacher("phi")}}),
    "logit scales, two teachers": ({"model_type": "granite"}, two_teachers),
    "LoRA": ({}, lora),
}


@on_pytorch
@pytest.mark.parametrize(("settings", "options"), TRAININGS.values(), ids=TRAININGS)
def test_a_patched_student_trains_as_without_tigon(settings, options, tmp_path, device):
    folder = save_model(tmp_path, **settings)
    plain = distil(folder, device, **options())
    assert "entropy at step 2" in plain.metrics
    with installed():
        assert_same_training(distil(folder, device, before=tigon.patch, **options()), plain)


def test_the_kernels_installed_after_the_trainer_is_built(tmp_path, device):
    train = functools.partial(distil, save_model(tmp_path), device, beta=0.5)
    plain = train()
    assert_same_training(train(after=lambda trainer: tigon.compat.trl.install()), plain)


@on_pytorch
def test_the_default_configuration_on_a_cpu(tmp_path):
    """That is an fp32 model under bf16 autocast, with gradient checkpointing."""
    train = functools.partial(distil, save_model(tmp_path), torch.device("cpu"), scripted=True, max_steps=1)
    with installed():
        ours = train(bf16=True)
    assert_as_accurate(ours, train(bf16=True), train())


@on_pytorch
def test_evaluation(tmp_path, device):
    found, folder = [], save_model(tmp_path)

    def evaluate(trainer):
        metrics = trainer.evaluate(dataset("Distillation"))
        found.append({key: metrics[key] for key in ("eval_loss", "eval_entropy")})

    plain = distil(folder, device, after=evaluate, scripted=True, max_steps=1)
    with installed():
        assert_same_training(distil(folder, device, after=evaluate, scripted=True, max_steps=1), plain)
    assert found[1] == pytest.approx(found[0], rel=1e-5)


# The loss without a trainer.


def arguments(device="cpu", **changes):
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "student_hidden_states": (2, 5, 16), "student_lm_head_weight": (50, 16), "student_lm_head_bias": (50,),
        "teacher_hidden_states": (2, 5, 24), "teacher_lm_head_weight": (50, 24), "teacher_lm_head_bias": (50,),
    }  # fmt: skip
    given = {name: torch.randn(shape, generator=generator).to(device) / 2 for name, shape in shapes.items()}
    mask = (torch.arange(5) < torch.tensor([[5], [2]])).float().to(device)
    given = {name: torch.nn.Parameter(x) for name, x in given.items()}
    return given | {"completion_mask": mask, "beta": 0.3} | changes


def step(given):
    """The results, and the student's gradients."""
    students = [name for name in given if name.startswith("student")]
    return outputs_and_gradients(getattr(distillation_trainer, NAME), with_gradients_for(given, students))


def both(given):
    with installed(), divergence_calls() as calls:
        ours = step(given)
    assert (calls.tigon.call_count, calls.trl.call_count) == (1, 0)
    return ours, step(given)


@pytest.mark.parametrize("items", [None, 11, torch.tensor(2.5)])
@pytest.mark.parametrize("scored", [True, False])
def test_each_divisor_with_tokens_and_with_none(items, scored, device):
    given = arguments(device, num_items_in_batch=items)
    given["completion_mask"] *= scored
    ours, plain = both(given)
    assert all(x.any() == scored for x in ours)
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_a_16_bit_student_near_its_teacher_is_as_accurate_as_in_trl(beta, device):
    """The two models' logits differ by about one of their roundings to bf16."""
    given = {
        name: x.bfloat16() if "lm_head" in name or "hidden" in name else x for name, x in arguments(device).items()
    }
    hidden = given["student_hidden_states"] = given["student_hidden_states"].detach() * 8
    given |= {name.replace("student", "teacher"): x.detach() for name, x in given.items() if "student_lm" in name}
    given |= {"teacher_hidden_states": hidden + hidden.flip(-1) / 128, "beta": beta}
    wide = step({name: x.float() if torch.is_tensor(x) else x for name, x in given.items()})
    ours, plain = ({i: x for i, x in enumerate(found) if i > 2} for found in both(given))
    assert_as_close(ours, plain, {i: wide[i].cpu() for i in ours}, torch.bfloat16)


@pytest.mark.parametrize("path", ["kernels", "pytorch_path"])
@pytest.mark.parametrize("narrow", ["student_hidden", "student_lm", "teacher_hidden", "teacher_lm", "autocast"])
def test_mixed_dtypes(narrow, path, device, request):
    if path != "kernels":
        request.getfixturevalue(path)
        device = torch.device("cpu")
    given = {name: x.bfloat16().float() if torch.is_tensor(x) else x for name, x in arguments(device).items()}
    exact = {i: x.cpu() for i, x in enumerate(step(given)) if x.is_floating_point()}
    given |= {name: x.bfloat16() for name, x in given.items() if name.startswith(narrow)}
    with torch.autocast(device.type, torch.bfloat16, enabled=narrow == "autocast"):
        ours, plain = (dict(enumerate(x)) for x in both(given))
    assert_as_close(ours, plain, exact, torch.bfloat16)


@pytest.mark.parametrize("path", ["kernels", "pytorch_path"])
def test_both_heads_may_be_emptied_before_backward_and_the_teacher_learns_nothing(path, device, request):
    """ZeRO-3 empties them. The PyTorch path reads them again in backward."""
    if path != "kernels":
        request.getfixturevalue(path)
    plain, given = step(arguments(device)), arguments(device)
    with installed():
        loss = getattr(distillation_trainer, NAME)(**given)[0]
    for name in (name for name in given if "lm_head" in name):
        given[name].data = given[name].new_empty(0)
    found = torch.autograd.grad(loss, list(given.values())[:6], torch.ones_like(loss).cos(), allow_unused=True)
    torch.testing.assert_close(found, (*plain[3:], None, None, None))


class Wrapped(torch.Tensor):
    """As a quantised weight is."""

    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"teacher_logit_scale": -0.5}, "the teacher's logit scale is -0.5"),
        ({"student_final_logit_softcapping": -2.0}, "the student's softcap is -2.0"),
        ({"beta": 1.5}, "beta is 1.5"),
        ({"teacher_hidden_states": torch.ones(2, 5, 24).double()}, "a model is in float64"),
        ({"teacher_lm_head_weight": torch.eye(56, 24), "teacher_lm_head_bias": None}, "50 classes, and the teacher's"),
        ({"teacher_lm_head_weight": torch.eye(50, 24).as_subclass(Wrapped)}, "the teacher head's weight is a Wrapped"),
    ],
)
def test_a_call_that_tigon_does_not_cover_stays_on_trl_with_one_warning(change, reason):
    assert_stays(arguments(**change), reason)


def assert_stays(given, reason):
    given = with_gradients_for(given, ["student_hidden_states", "student_lm_head_weight"])
    with warnings.catch_warnings(record=True, action="always") as caught, installed(), divergence_calls() as calls:
        step(given)
        ours = step(given)
    (message,) = [str(warning.message) for warning in caught if "TRL keeps" in str(warning.message)]
    assert message.startswith("TRL keeps its own code for distillation") and reason in message
    assert (calls.tigon.call_count, calls.trl.call_count) == (0, 2)
    torch.testing.assert_close(ours, step(given), rtol=0, atol=0)


def changed(edit=lambda given: {}, results=lambda *found: found):
    """TRL's function, as a later TRL might have it."""

    @functools.wraps(LOSS)
    def loss(*args, **kwargs):
        (bound := inspect.signature(LOSS).bind(*args, **kwargs)).apply_defaults()
        return results(*LOSS(**bound.arguments | edit(bound.arguments)))

    return loss


DEFAULTS = {name: x.default for name, x in inspect.signature(LOSS).parameters.items() if x.default is not x.empty}
CHANGED = {
    "argument": (lambda *args, top_k=None, **kwargs: LOSS(*args, **kwargs), "takes arguments that Tigon does not know"),
    **{name: (changed(lambda given, name=name: {name: DEFAULTS[name]}), "gives other") for name in DEFAULTS},
    "beta": (changed(lambda given: {"beta": 1 - given["beta"]}), "gives other values"),
    "mask": (changed(lambda given: {"completion_mask": 1 + given["completion_mask"]}), "gives other values"),
    "entropy": (changed(results=lambda loss, entropy, count: (loss, entropy / 2, count)), "gives other values"),
    "gradient": (changed(results=lambda loss, *rest: (2 * loss - loss.detach(), *rest)), "gives other gradients"),
    "one more result": (changed(results=lambda *found: (*found, found[1])), "returns other results"),
}


@pytest.mark.parametrize(("loss", "reason"), CHANGED.values(), ids=CHANGED)
def test_a_loss_that_differs_stays_with_one_warning(loss, reason, monkeypatch):
    monkeypatch.setattr(distillation_trainer, NAME, loss)
    assert_stays(arguments(), f"the distillation loss in TRL {trl.__version__} {reason}")


def test_a_later_trl_with_the_same_loss_is_served(monkeypatch, device):
    monkeypatch.setattr(trl, "__version__", "3.0.0")
    monkeypatch.setattr(distillation_trainer, NAME, changed())
    torch.testing.assert_close(*both(arguments(device)))


@pytest.mark.parametrize(("module", "name"), [(distillation_trainer, NAME), (utils, "maybe_gather_lm_head_ctx")])
def test_a_name_that_trl_has_dropped_brings_a_warning(module, name, monkeypatch):
    monkeypatch.delattr(module, name)
    with pytest.warns(UserWarning, match="TRL keeps its own code for distillation"), installed():
        assert NAME not in INSTALLED


def test_the_check_passes_under_autocast_without_gradients(device):
    with installed(), torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert agrees(NAME, device)


@pytest.mark.parametrize("undone", [False, True])
def test_install_does_not_import_the_trainer_and_still_reaches_it(undone, monkeypatch):
    monkeypatch.delitem(sys.modules, distillation_trainer.__name__)
    monkeypatch.setattr(trl.trainer, "distillation_trainer", distillation_trainer)  # put back after the new import
    finders = list(sys.meta_path)
    tigon.compat.trl.install()
    assert distillation_trainer.__name__ not in sys.modules
    if undone:
        tigon.compat.trl.uninstall()
    fresh = importlib.import_module(distillation_trainer.__name__)
    assert isinstance(getattr(fresh, NAME), Divergence) != undone
    tigon.compat.trl.uninstall()
    assert inspect.isfunction(getattr(fresh, NAME)) and sys.meta_path == finders
