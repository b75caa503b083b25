"""`liger_kernel.ops.utils`: what frameworks import to launch Triton kernels of their own."""

import contextlib
import functools
import operator
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from tigon.compat.liger.utils import infer_device
from tigon.runtime.device import default_device, limits
from tigon.runtime.dispatch import HAS_TRITON

__all__ = [
    "amp_custom_bwd",
    "amp_custom_fwd",
    "calculate_settings",
    "compare_version",
    "device_context",
    "ensure_contiguous",
    "get_amp_custom_fwd_bwd",
    "get_npu_core_count",
    "infer_device",
    "is_hip",
    "set_large_grf_mode",
]

_MAX_BLOCK, _MAX_THREADS = 2**16, 1024


def is_hip() -> bool:
    return torch.version.hip is not None


def calculate_settings(n: int) -> tuple[int, int]:
    """`BLOCK_SIZE` and `num_warps` for a kernel that holds a whole row of `n` elements in one block."""
    if n > _MAX_BLOCK:
        raise RuntimeError(f"a row of {n} elements does not fit in one Triton block; expected at most {_MAX_BLOCK}")
    # Comparisons, and no bit operations: under torch.compile, `n` may be symbolic.
    block = next(2**k for k in range(_MAX_BLOCK.bit_length()) if n <= 2**k) if n > 0 else 0
    warps = 4 << sum(block >= size for size in (2**11, 2**13, 2**15))
    return block, min(warps, _MAX_THREADS // (64 if is_hip() else 32))


def compare_version(package: str, operator: Callable[[Any, Any], bool], target: str) -> bool:
    """`operator(version of the module, target)`, or False if the module cannot be imported."""
    try:
        return operator(Version(import_module(package).__version__), Version(target))
    except ImportError:
        return False


def ensure_contiguous(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates the `forward` or `backward` of an `autograd.Function`, which then gets only contiguous tensors."""

    @functools.wraps(fn)
    def with_contiguous(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        return fn(ctx, *map(_contiguous, args), **{name: _contiguous(x) for name, x in kwargs.items()})

    return with_contiguous


def _contiguous(x: Any) -> Any:
    return x.contiguous() if isinstance(x, Tensor) else x


def device_context(device: torch.device | str | int) -> contextlib.AbstractContextManager[Any]:
    """Makes `device` current, since Triton launches there. A compiled graph sets the device itself."""
    if torch.compiler.is_compiling():
        return contextlib.nullcontext()
    device = torch.device(device)
    select = getattr(getattr(torch, device.type, None), "device", None)
    return contextlib.nullcontext() if select is None else select(device)


def get_amp_custom_fwd_bwd() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`torch.amp.custom_fwd` and `custom_bwd`, for this machine's kind of device."""
    kind = infer_device()
    forward, backward = torch.amp.custom_fwd, torch.amp.custom_bwd
    return functools.partial(forward, device_type=kind), functools.partial(backward, device_type=kind)


def get_npu_core_count(default: int = 20) -> int:
    return limits(default_device()).processors if infer_device() == "npu" else default


def set_large_grf_mode(kernel_args: dict[str, Any]) -> None:
    """Asks Intel's Triton for its large register file, which it has named by its size since 3.6."""
    kernel_args["grf_mode"] = "256" if compare_version("triton", operator.ge, "3.6") else "large"


amp_custom_fwd, amp_custom_bwd = get_amp_custom_fwd_bwd()

if HAS_TRITON:
    import triton.language as tl

    torch_to_triton_dtype = {getattr(torch, name): getattr(tl, name) for name in ("float32", "float16", "bfloat16")}
    __all__ += ["torch_to_triton_dtype"]
