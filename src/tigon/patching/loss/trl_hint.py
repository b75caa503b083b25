"""Tells whoever trains a patched model with TRL that the loss needs one more call.

TRL puts a `forward` of its own on the model, which runs the backbone and reads the head's weight, so neither the
model's `forward` nor the head is called. It does ask the model for its head, which an ordinary call never does.
"""

from types import FrameType
from typing import Any

from torch import nn

from tigon.patching.loss.callers import nearest_caller
from tigon.patching.loss.warn import warn_once

OWN_HEAD = "fused_lm_head"  # the keyword that selects that route

NOT_INSTALLED = "TRL reads the head's weight itself, and tigon.compat.trl.install() was not called"

install_was_called = False  # `tigon.compat.trl` sets it


def on_head_request(model: nn.Module, caller: FrameType) -> None:
    """Warns if TRL's fused `forward` is what asks for the head, and `install()` was not called."""
    if _is_fused_forward(caller) and not install_was_called:
        warn_once(
            model,
            "Tigon does not compute this model's loss, because TRL reads the head's weight itself. Call "
            "tigon.compat.trl.install() to run TRL on Tigon's kernels, or patch with loss=False to accept this.",
        )


def fused_call_arguments() -> dict[str, Any] | None:
    """The locals of TRL's fused `forward` if it is the caller, else None. They hold labels that it does not pass on."""
    caller = nearest_caller()
    return dict(caller.f_locals) if caller is not None and _is_fused_forward(caller) else None


def _is_fused_forward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_fused_forward" and frame.f_globals.get("__name__") == "trl.trainer.utils"
