"""Linear layers and gated MLPs in plain PyTorch."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.ops.fp8.op import fp8_linear
from tigon.ops.linear.lora import masks
from tigon.ops.linear.lora.adapters import Lora
from tigon.ops.linear.weights import FourBit
from tigon.runtime.precision import matmul_dtype


class Projection(NamedTuple):
    """`F.linear(x, weight, bias)`, plus each adapter's update. With a magnitude it is DoRA, of one adapter."""

    weight: Any  # a tensor of [outputs, inputs], or a `FourBit`
    bias: Tensor | None = None
    adapters: tuple[Lora, ...] = ()
    magnitude: Tensor | None = None  # [outputs]
    fp8: bool = False  # the dense weight's matmuls take FP8 operands. It has no magnitude then.


def project(x: Tensor, projections: Sequence[Projection], keyed: bool = False) -> tuple[Tensor, ...]:
    """Each layer's output. Dropout is PyTorch's, or if `keyed` has the masks that the fused layers would draw next."""
    has_dropout = keyed and any(
        masks.threshold_of(adapter.dropout) for each in projections for adapter in each.adapters
    )
    drop = functools.partial(_keyed_dropout, masks.new_keys(x, 1), itertools.count()) if has_dropout else _dropout
    return tuple(_apply(x, projection, drop) for projection in projections)


def gated_mlp(
    x: Tensor, projections: Sequence[Projection], gate: Callable[[Tensor, Tensor | None], Tensor], keyed: bool = False
) -> Tensor:
    """The projections are the gate's, up and down; or a packed one and down."""
    first, *second = project(x, projections[:-1], keyed)
    return project(gate(first, second[0] if second else None), projections[-1:], keyed)[0]


def _dropout(x: Tensor, rate: float) -> Tensor:
    return F.dropout(x, rate) if rate else x


def _keyed_dropout(key: Tensor, places: Iterator[int], x: Tensor, rate: float) -> Tensor:
    threshold = masks.threshold_of(rate)
    return masks.dropout(x, key, next(places), threshold) * masks.keep_scale(threshold)


def _apply(x: Tensor, projection: Projection, drop: Callable[[Tensor, float], Tensor]) -> Tensor:
    weight, bias, adapters, magnitude, fp8 = projection
    if isinstance(weight, FourBit):  # its result has the input's dtype, also under autocast
        dtype = matmul_dtype(x)
        y = weight.matmul(x.to(dtype), None if bias is None or magnitude is not None else bias.to(dtype)).to(x.dtype)
        weight = weight if magnitude is None else weight.by_bitsandbytes(dtype)
    else:
        y = (fp8_linear if fp8 else F.linear)(x, weight, bias if magnitude is None else None)
    dtype = y.dtype
    for a, b, scale, dropout in adapters:
        given = x if matmul_dtype(x) == matmul_dtype(a) else x.to(a.dtype)
        dropped = drop(given, dropout)
        y = y + (update := F.linear(F.linear(dropped, a), b) * scale)
    if magnitude is not None:
        ((a, b, scale, dropout),), wide = adapters, torch.promote_types(weight.dtype, torch.float32)
        norms = torch.linalg.vector_norm((weight.to(wide) + scale * (b @ a)).detach(), dim=1)
        factors = magnitude / norms.to(magnitude.dtype)
        y = y + (F.linear(dropped, weight.to(dropped.dtype)) + update) * (factors - 1) if dropout else y * factors
        y = y if bias is None else y + bias
    return y.to(dtype)
