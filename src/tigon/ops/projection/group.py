"""The products of linear layers that read one input. Sums are taken inside the products, not in passes of their own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tigon.ops.projection.reference import Projection
from tigon.runtime.products import multiply


class Sums(NamedTuple):
    """Where a projection's gradients go. None for those that nobody wants."""

    weight: Tensor | None
    bias: Tensor | None
    a: Tensor | None
    b: Tensor | None

    @property
    def need_input(self) -> bool:
        return self.weight is not None or self.a is not None


def low_ranks(x: Tensor, group: Sequence[Projection]) -> Tensor | None:
    """`x @ a.T` of all the adapters side by side, from one read of `x`."""
    stacked = _stacked_adapters(group)
    if stacked is None:
        return None
    low = x.new_empty(x.shape[0], stacked.shape[0])
    multiply(x, stacked.T, low)
    return low


def low_ranks_of(low: Tensor | None, group: Sequence[Projection], positions: Sequence[int]) -> Tensor | None:
    """The columns that belong to some of the projections."""
    parts = _by_adapter(low, group)
    chosen = [part for position in positions if (part := parts[position]) is not None]
    return torch.cat(chosen, 1) if chosen else None


def forward(x: Tensor, group: Sequence[Projection], outputs: Sequence[Tensor]) -> Tensor | None:
    """Fills the outputs, and returns the low ranks."""
    low = low_ranks(x, group)
    for (weight, bias, _, b, scale), own, y in zip(group, _by_adapter(low, group), outputs, strict=True):
        if own is None or b is None:
            torch.addmm(y if bias is None else bias, x, weight.T, beta=bias is not None, out=y)
        else:  # the thin product goes first, since the wide one reads the sum so far at no cost
            torch.addmm(y if bias is None else bias, own, b.T, beta=bias is not None, alpha=scale, out=y)
            multiply(x, weight.T, y, add=True)
    return low


def backward_to_input(group: Sequence[Projection], d_ys: Sequence[Tensor], d_x: Tensor | None) -> Tensor | None:
    """Fills `d_x`, and returns the gradient of the low ranks."""
    stacked, d_low = _stacked_adapters(group), None
    if stacked is not None:
        d_low = d_ys[0].new_empty(d_ys[0].shape[0], stacked.shape[0])
        for projection, d_y, d_own in zip(group, d_ys, _by_adapter(d_low, group), strict=True):
            if d_own is not None and projection.b is not None:
                multiply(d_y, projection.b, d_own, scale=projection.scale)
        if d_x is not None:
            multiply(d_low, stacked, d_x)
    if d_x is not None:
        for position, (projection, d_y) in enumerate(zip(group, d_ys, strict=True)):
            multiply(d_y, projection.weight, d_x, add=position > 0 or stacked is not None)
    return d_low


def backward_to_parameters(
    x: Tensor | None,
    low: Tensor | None,
    group: Sequence[Projection],
    d_ys: Sequence[Tensor],
    d_low: Tensor | None,
    sums: Sequence[Sums],
    add: bool,
) -> None:
    """Fills the sums, or adds to them. `x` may be None if none of them needs it."""
    parts = zip(group, d_ys, _by_adapter(low, group), _by_adapter(d_low, group), sums, strict=True)
    for projection, d_y, own, d_own, into in parts:
        if into.weight is not None and x is not None:
            multiply(d_y.T, x, into.weight, add)
        if into.bias is not None and add:
            into.bias.add_(d_y.sum(0, dtype=into.bias.dtype))
        elif into.bias is not None:
            torch.sum(d_y, 0, dtype=into.bias.dtype, out=into.bias)
        if into.a is not None and d_own is not None and x is not None:
            multiply(d_own.T, x, into.a, add)
        if into.b is not None and own is not None:
            multiply(d_y.T, own, into.b, add, projection.scale)


def _stacked_adapters(group: Sequence[Projection]) -> Tensor | None:
    adapters = [projection.a for projection in group if projection.a is not None]
    return None if not adapters else adapters[0] if len(adapters) == 1 else torch.cat(adapters)


def _by_adapter(low: Tensor | None, group: Sequence[Projection]) -> Sequence[Tensor | None]:
    if low is None:
        return [None] * len(group)
    if len(group) == 1:
        return [low]
    parts = low.split([0 if projection.a is None else projection.a.shape[0] for projection in group], 1)
    return [None if projection.a is None else part for projection, part in zip(group, parts, strict=True)]
