"""Decides whether a tensor is served by the Triton kernels or by PyTorch code."""

import contextlib
import importlib.util
import os
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from tigon.runtime.hardware import ACCELERATORS

HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETED = HAS_TRITON and os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "y", "yes")

_kernels_on_cpu = INTERPRETED


def runs_kernels(x: Tensor, *others: Tensor | None) -> bool:
    """Whether a call on these tensors runs the kernels. On an accelerator, a no comes with a warning."""
    double = x.dtype == torch.float64
    for other in others:
        double = double or (other is not None and other.dtype == torch.float64)
    if x.is_cpu or x.is_meta:
        return _kernels_on_cpu and x.is_cpu and not double
    if double:
        reason = "the kernels do not take float64"
    elif not (x.is_cuda or x.device.type in ACCELERATORS):
        reason = f"Triton does not run on {x.device.type}"
    elif not HAS_TRITON:
        reason = "Triton is not installed"
    else:
        return True
    if not torch.compiler.is_compiling():
        warnings.warn(f"Tigon runs slower PyTorch code here: {reason}.", stacklevel=3)
    return False


@contextlib.contextmanager
def kernels_on_cpu(enabled: bool) -> Iterator[None]:
    """Choose what serves CPU tensors. The kernels need Triton's interpreter there, or a driver that only compiles."""
    global _kernels_on_cpu
    before, _kernels_on_cpu = _kernels_on_cpu, enabled
    try:
        yield
    finally:
        _kernels_on_cpu = before
