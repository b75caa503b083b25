"""Tells the user, once for each reason, that a training call has built the full logits."""

import warnings
from weakref import WeakKeyDictionary

import torch
from torch import nn

_ACCEPT = "To accept this, pass skip_logits=False or patch with loss=False."
_warned: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def is_training_step(module: nn.Module) -> bool:
    """Whether a warning about logits is due. Compiled code cannot give one."""
    return module.training and torch.is_grad_enabled() and not torch.compiler.is_compiling()


def warn_of_logits(module: nn.Module, reason: str, remedy: str = _ACCEPT) -> None:
    if not torch.compiler.is_compiling():
        warn_once(module, f"Tigon builds the full logits, because {reason}. {remedy}")


def warn_once(module: nn.Module, message: str) -> None:
    """Warns once for each module and message. Python's own record of warnings is cleared by every `catch_warnings`."""
    if message not in (given := _warned.setdefault(module, set())):
        given.add(message)
        warnings.warn(message, stacklevel=3)
