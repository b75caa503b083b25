"""`patch` and `unpatch`: walk a model, ask the recognisers, and swap what they recognise."""

import warnings
from types import ModuleType

from torch import nn

from tigon.patching import loss as fused_loss
from tigon.patching import mlp as fused_mlp
from tigon.patching import norms as fused_norms
from tigon.patching import rope as fused_rope
from tigon.patching.probe import Unrecognised, probing
from tigon.patching.report import PatchReport
from tigon.patching.swap import Fusion, fuse, runs_class_forward, unfuse

# Each has three functions of a module: `is_candidate`; `recognise`, which returns a `Fusion` or raises
# `Unrecognised`; and `fingerprint`, which is equal for modules that `recognise` cannot tell apart.
RECOGNISERS = {"norms": fused_norms, "mlp": fused_mlp, "rope": fused_rope}


def patch(
    model: nn.Module,
    *,
    loss: bool = True,
    norms: bool = True,
    mlp: bool = True,
    rope: bool = True,
    memory_budget: int | None = None,
) -> PatchReport:
    """Make this one model run on Tigon's kernels, in place, with the same parameters, loss and gradients.

    A call replaces any earlier patch. What is not recognised is left alone, and the report says why.

    Args:
        model: A transformers model, a wrapper around one, or any other module.
        loss: Fuse the language-model head with its cross entropy. A training call with `labels` then returns
            `logits=None`, unless it passes `skip_logits=False`.
        norms: Fuse RMS norms.
        mlp: Fuse the activation of SwiGLU and GeGLU blocks.
        rope: Fuse rotary position embeddings.
        memory_budget: As in `linear_cross_entropy`.
    """
    features = {"loss": loss, "norms": norms, "mlp": mlp, "rope": rope}
    _check_options(features, memory_budget)
    unpatch(model)
    report = PatchReport(fused={feature: [] for feature in features}, skipped={})
    for feature, recogniser in RECOGNISERS.items():
        if features[feature]:
            _patch_layers(model, recogniser, report.fused[feature], report.skipped)
    if loss:
        _patch_heads(model, memory_budget, report.fused["loss"], report.skipped)
    if not any(report.fused.values()):
        warnings.warn(f"tigon.patch fused nothing in this {type(model).__name__}; its report says why.", stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Give every module of the model its own code back. A model that is not patched stays as it is."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        fused_loss.release(module)
        unfuse(module)


def _check_options(features: dict[str, bool], memory_budget: int | None) -> None:
    for feature, wanted in features.items():
        if not isinstance(wanted, bool):
            raise TypeError(f"{feature} must be True or False, got {wanted!r}")
    if memory_budget is None:
        return
    if type(memory_budget) is not int:
        raise TypeError(f"memory_budget must be a whole number of bytes or None, got {memory_budget!r}")
    if memory_budget < 0:
        raise ValueError(f"memory_budget must be at least 0, got {memory_budget}")


def _patch_layers(model: nn.Module, recogniser: ModuleType, fused: list[str], skipped: dict[str, str]) -> None:
    verdicts: dict[object, Fusion | str] = {}  # a deep model has few distinct layers: probe each once
    for name, module in model.named_modules():
        if not recogniser.is_candidate(module):
            continue
        if not runs_class_forward(module):
            skipped[name] = "other code has replaced its forward"
            continue
        key = recogniser.fingerprint(module)
        if key not in verdicts:
            verdicts[key] = _judge(module, recogniser)
        if isinstance(verdict := verdicts[key], str):
            skipped[name] = verdict
        else:
            fuse(module, verdict)
            fused.append(name)


def _judge(module: nn.Module, recogniser: ModuleType) -> Fusion | str:
    """How to fuse the module, or the reason not to."""
    try:
        with probing():
            return recogniser.recognise(module)
    except Unrecognised as reason:
        return str(reason)
    except Exception as error:  # a probe runs foreign code on made-up input, so anything can go wrong
        return f"the probe failed with {type(error).__name__}: {error}".splitlines()[0]


def _patch_heads(model: nn.Module, memory_budget: int | None, fused: list[str], skipped: dict[str, str]) -> None:
    owners = list(fused_loss.find_owners(model))
    if not owners:
        skipped.setdefault("", "no transformers model here has a language-model head and takes labels")
    for name, owner, head_path in owners:
        if reason := fused_loss.fuse_loss(owner, head_path, memory_budget):
            skipped[name] = reason
        else:
            fused.append(name)
