"""Small random changes to a computation, which show how far rounding alone can move its result."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

JITTER = 2.0**-6  # the largest relative change that `jitter` makes to an input, unless its dtype is coarser
NOISE = 2.0**-19  # the rms relative error of a short fp32 computation
PLAIN_K = 1024  # a matmul's noise grows with the root of its K beyond this

aten = torch.ops.aten
_NARROW = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_MATMULS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot)
# Their backward finds the chosen element by comparing it with the result, which must therefore stay exact.
_SELECTIONS = (aten.amax, aten.amin, aten.max, aten.min, aten.median)
# These lose digits by cancellation inside, so they run decomposed, with noise after each step.
_DECOMPOSED: dict[Any, Callable[..., Any]] = get_decompositions(
    [
        aten._log_softmax,
        aten._log_softmax_backward_data,
        aten._softmax_backward_data,
        aten.gelu,
        aten.gelu_backward,
        aten.tanh_backward,
    ]
)


class Perturber:
    """Makes seeded random changes to tensors on any device, and leaves the global random state alone."""

    def __init__(self, seed: int) -> None:
        self._seed = seed ^ 0x5EED_1E55  # the inputs may have been drawn with the same seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def normal_like(self, x: Tensor, scale: float) -> Tensor:
        values = torch.empty(x.shape, dtype=torch.float32, device=x.device)
        return values.normal_(0, scale, generator=self._generator(x.device)).to(x.dtype)

    def jitter(self, x: Tensor) -> Tensor:
        """Move `x` by a few steps of its dtype, so that every rounding after it is drawn afresh."""
        if not x.is_floating_point():
            return x
        info, wide = torch.finfo(x.dtype), x.double()
        moved = self._rescale(wide, max(JITTER, 2 * info.eps)).clamp_(info.min, info.max)
        return moved.where(wide.isfinite(), wide).to(x.dtype)

    def add_noise(self, x: Tensor, gain: float = 1.0) -> Tensor:
        """Give a float64 tensor the relative error of a short fp32 computation."""
        return self._rescale(x, gain * NOISE * math.sqrt(3)) if x.dtype == torch.float64 else x

    def _rescale(self, x: Tensor, reach: float) -> Tensor:
        return torch.empty_like(x).uniform_(1 - reach, 1 + reach, generator=self._generator(x.device)).mul_(x)

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]


class Float64(TorchDispatchMode):
    """Keeps a computation in float64, even where it asks for `.float()` or holds narrower constants."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _makes_values(op):
            return op(*args, **(kwargs or {}))
        args, kwargs = map_aggregate((args, kwargs or {}), _widen)  # `tree_map` takes longer than most operators
        return map_aggregate(op(*args, **kwargs), _widen)


class NoisyFloat64(Float64):
    """float64 with an fp32-class error after every operation, so that no result is exact by luck."""

    def __init__(self, perturber: Perturber) -> None:
        super().__init__()
        self._perturber = perturber

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _DECOMPOSED:
            with self:
                return _DECOMPOSED[op](*args, **(kwargs or {}))
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if not _makes_values(op) or op.overloadpacket in _SELECTIONS:
            return result
        k_size = args[-2].shape[-1] if op.overloadpacket in _MATMULS else 1
        gain = math.sqrt(max(1, k_size / PLAIN_K))
        return map_aggregate(result, lambda x: self._perturber.add_noise(x, gain) if isinstance(x, Tensor) else x)


@functools.cache
def _makes_values(op: Any) -> bool:
    return not op.is_view and not op._schema.is_mutable


def _widen(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in _NARROW:
        return torch.float64
    return value.double() if isinstance(value, Tensor) and value.dtype in _NARROW else value
