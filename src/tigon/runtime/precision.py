"""The dtypes in which ops compute."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """`x` in fp32, unless it is float64."""
    return x if x.dtype == torch.float64 else x.float()


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `F.linear` would take `x`, given the autocast state."""
    kind = x.device.type
    if x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def autocast_widens(x: Tensor) -> bool:
    """Whether autocast runs PyTorch's norms and softmax of `x` in fp32. On the CPU it leaves them alone."""
    return not (x.is_cpu or x.is_meta) and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """A context with autocast off on the device of `x`. Under autocast, even `torch.cat` may refuse a 16-bit dtype."""
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, enabled=False)
