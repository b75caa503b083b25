"""The fused linear layers and MLP on their own, for callers that have no layer plan."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tigon.ops.layer.segment import Link, Segment, chain
from tigon.ops.layer.steps import Norm, Rope, View
from tigon.ops.linear import reference
from tigon.ops.linear.gating import Gating
from tigon.ops.linear.mlp import GatedMLP
from tigon.ops.linear.operands import Parts, parts_of, projections_of, scales_of, tensors_of
from tigon.ops.linear.projections import Projections
from tigon.ops.linear.reference import Projection
from tigon.ops.norm.op import rms_norm
from tigon.runtime.modes import is_traced

_NORM = Norm(eps=1e-6, offset=0.0, cast="late")
_HEADS = View((("view", 4), ("transpose", 2)))


def normed_projections(x: Tensor, norm: Tensor, projections: Sequence[Projection]) -> Sequence[Tensor]:
    """Each projection of `rms_norm(x, norm)`, which backward computes again."""
    layers, tensors, scales = _flat(projections)
    if not is_traced() and (found := _normed(layers)((x, norm, *tensors), scales)) is not None:
        return tuple(found)
    normed = rms_norm(x, norm)
    if not is_traced() and (found := _alone(layers)((normed, *tensors), scales)) is not None:
        return tuple(found)
    return tuple(Projections(layers).apply(normed, *tensors, *scales))


def rotated_projections(x: Tensor, projections: Sequence[Projection], cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
    """`rope` of the heads of q and k, which have no adapters. `x` is [batch, tokens, channels]."""
    (layers, tensors, _), sizes = _flat(projections), (*x.shape[:2], -1, cos.shape[2], 1, 2)
    if not is_traced() and (found := _rotated(layers)((x, *tensors, cos, sin), sizes)) is not None:
        return tuple(found)
    q, k = (_HEADS.apply(y, *sizes)[0] for y in Projections(layers).apply(x, *tensors))
    return Rope().apply(q, k, cos, sin)


def gated_mlp(x: Tensor, projections: Sequence[Projection], gating: Gating, tile: int | None = None) -> Tensor:
    """The projections are the gate's, up and down; or a packed one and down."""
    layers, tensors, scales = _flat(projections)
    if is_traced():
        return GatedMLP(layers, gating, tile).apply(x, *tensors, *scales)[0]
    if (found := _mlp(layers, gating, tile)((x, *tensors), scales)) is not None:
        return found[0]
    *ins, down = projections_of(layers, (*tensors, *scales))  # PyTorch says what is wrong with them
    return reference.project(gating.apply(reference.project(x, ins)), [down])[0]


def _flat(projections: Sequence[Projection]) -> tuple[tuple[Parts, ...], list[Any], list[float]]:
    """The layers' `Parts`, tensors and LoRA scales, in the order that a step takes them."""
    tensors = [tensor for each in projections for tensor in tensors_of(each)]
    return tuple([parts_of(each) for each in projections]), tensors, scales_of(projections)


@functools.cache
def _normed(layers: tuple[Parts, ...]) -> Segment:
    return chain((_NORM, 1, 2), (Projections(layers), sum(parts.tensors for parts in layers), len(layers)))


@functools.cache
def _rotated(layers: tuple[Parts, ...]) -> Segment:
    cos = 1 + sum(parts.tensors for parts in layers)
    q = cos + 2
    links = [Link(Projections(layers), tuple(range(cos)), slice(0), slice(q, q + 2))]
    links += [Link(_HEADS, (slot,), slice(None), slice(slot + 2, slot + 3)) for slot in (q, q + 1)]
    return Segment([*links, Link(Rope(), (q + 2, q + 3, cos, cos + 1), slice(0), slice(q + 4, q + 6))], (q + 4, q + 5))


@functools.cache
def _alone(layers: tuple[Parts, ...]) -> Segment:
    return chain((Projections(layers), sum(parts.tensors for parts in layers), len(layers)))


@functools.lru_cache(maxsize=256)
def _mlp(layers: tuple[Parts, ...], gating: Gating, tile: int | None) -> Segment:
    return chain((GatedMLP(layers, gating, tile), sum(parts.tensors for parts in layers), 1))
