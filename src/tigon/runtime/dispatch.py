"""Decides whether a tensor is served by the Triton kernels or by PyTorch code."""

import contextlib
import importlib.util
import os
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from tigon.runtime.device import has_kernels
from tigon.runtime.hardware import ACCELERATORS
from tigon.runtime.modes import run_while_compiling

HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETED = HAS_TRITON and os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "y", "yes")
NO_KERNELS = "the kernels need an NVIDIA GPU from sm80 (A100, RTX 30) on, or an AMD GPU with matrix units"

_kernels_on_cpu = INTERPRETED
_warned: set[str] = set()  # Python's own filter would repeat a warning for each call site


def runs_kernels(x: Tensor, *others: Tensor | None) -> bool:
    """Whether a call on these tensors runs the kernels. If not, on an accelerator, it warns once for each reason."""
    double = x.dtype == torch.float64
    for other in others:
        double = double or (other is not None and other.dtype == torch.float64)
    if x.is_cpu or x.is_meta:
        if double or not (_kernels_on_cpu and x.is_cpu):
            return False
    elif not (x.is_cuda or x.device.type in ACCELERATORS):
        return _decline(f"Triton does not run on {x.device.type}")
    if not has_kernels(x.device):
        return _decline(f"{NO_KERNELS}. The linear losses still hold only one tile of logits")
    if double:
        return _decline("the kernels do not take float64")
    return HAS_TRITON or _decline("Triton is not installed")


@run_while_compiling
def _decline(reason: str) -> bool:
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"Tigon runs slower PyTorch code here: {reason}.", stacklevel=4)
    return False


@contextlib.contextmanager
def kernels_on_cpu(enabled: bool) -> Iterator[None]:
    """Sets whether CPU tensors run the kernels, which then need the interpreter or a compile-only driver."""
    global _kernels_on_cpu
    before, _kernels_on_cpu = _kernels_on_cpu, enabled
    try:
        yield
    finally:
        _kernels_on_cpu = before
