"""Reads the call stack, to learn what `Trainer`, PEFT or TRL will do with a model's logits."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

CPT = "PEFT's CPT computes its loss from the logits"
# These hand a model's output on without reading its logits, CPT aside.
_WRAPPER_PACKAGES = frozenset({"tigon", "torch", "accelerate", "peft", "deepspeed"})


def trainer_wants_only_loss() -> bool:
    """Whether this call comes from `Trainer`'s loss-only evaluation, through no code that might read the logits.

    `Trainer` does not tell the model, so this reads its argument. Logits computed on demand would need no such look,
    but by then the head may have been sharded again, or updated in a way that no version counter shows.
    """
    if torch.compiler.is_compiling():
        return False
    for module, frame in _frames():
        if module == "transformers.trainer":
            if frame.f_code.co_name == "prediction_step":
                return bool(frame.f_locals.get("prediction_loss_only"))
        elif module.partition(".")[0] not in _WRAPPER_PACKAGES:
            break
    return False


def trainer_call() -> tuple[dict[str, Any], bool] | None:
    """The locals of a calling `Trainer.compute_loss`, and whether a user's hook sees the output on its way there.

    None if there is no such caller, or if code other than known wrappers lies in between.
    """
    if torch.compiler.is_compiling():
        return None
    calls: list[FrameType] = []
    for module, frame in _frames():
        if module == "transformers.trainer" and frame.f_code.co_name == "compute_loss":
            hooks = [hook for call in calls for hook in call.f_locals["self"]._forward_hooks.values()]
            homes = {(getattr(hook, "__module__", None) or "").partition(".")[0] for hook in hooks}
            return frame.f_locals, not homes <= _WRAPPER_PACKAGES
        if module == "torch.nn.parallel.data_parallel":  # a lone replica runs in this thread, and is still gathered
            break
        if module.partition(".")[0] not in _WRAPPER_PACKAGES:
            break
        if module == "torch.nn.modules.module" and frame.f_code.co_name == "_call_impl":
            calls.append(frame)
    return None


def labels_given_to_peft() -> Tensor | None:
    """The labels that the calling PEFT model was given. Prompt tuning hands longer ones on."""
    frame = _peft_call("forward")
    return None if frame is None else frame.f_locals.get("labels")


def peft_reads_logits() -> bool:
    """Whether PEFT's CPT is calling. It passes labels but scores the logits itself, and leaves no mark on the model."""
    return _peft_call("_cpt_forward") is not None


def _peft_call(method: str) -> FrameType | None:
    """The frame of a PEFT model's method of this name, if only wrappers lie between it and this call."""
    if torch.compiler.is_compiling():
        return None
    for module, frame in _frames():
        if module == "peft.peft_model" and frame.f_code.co_name == method:
            return frame
        if module.partition(".")[0] not in _WRAPPER_PACKAGES:
            break
    return None


def is_under_cpt(model: nn.Module) -> bool:
    """Whether PEFT has already wrapped the model for CPT."""
    wrappers = [module for module in model.modules() if hasattr(type(module), "_cpt_forward")]
    return any(getattr(wrapper.active_peft_config, "peft_type", None) == "CPT" for wrapper in wrappers)


def nearest_caller() -> FrameType | None:
    """The innermost frame that is neither Tigon's nor that of a known wrapper."""
    return next((frame for module, frame in _frames() if module.partition(".")[0] not in _WRAPPER_PACKAGES), None)


def is_called_from(module_name: str) -> bool:
    return any(module == module_name for module, _ in _frames())


def _frames() -> Iterator[tuple[str, FrameType]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back
