"""Gives the kernels the local shards of DTensors, and wraps their results again. DTensor does any communication.

A plain tensor among DTensors counts as replicated.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tigon.runtime.precision import without_autocast

Layout = tuple[Placement, ...]  # one placement for each axis of the mesh


def common_mesh(*tensors: Tensor | None) -> DeviceMesh:
    mesh, *others = [x.device_mesh for x in tensors if isinstance(x, DTensor)]
    for other in others:
        if other != mesh:
            raise ValueError(f"one argument is on {mesh} and another on {other}; expected one mesh for all")
    return mesh


def replicated(mesh: DeviceMesh) -> Layout:
    return (Replicate(),) * mesh.ndim


def shards_of(x: Tensor, mesh: DeviceMesh, axes: range) -> Layout:
    """The placements that keep the sharding of `x` along these of its axes, and replicate it otherwise."""
    if not isinstance(x, DTensor):
        return replicated(mesh)
    return tuple([p if type(p) is Shard and axes.start <= p.dim < axes.stop else Replicate() for p in x.placements])


def broadcast(x: Tensor, lead: Tensor, layout: Layout) -> Layout:
    """The placements of an operand that broadcasts against `lead`, which has `layout`. An axis of 1 is replicated."""
    axes = [p.dim - lead.ndim if isinstance(p, Shard) else 0 for p in layout]  # from the end
    follows = [0 < -a <= x.ndim and 1 != x.shape[a] == lead.shape[a] for a in axes]
    return tuple([Shard(x.ndim + a) if shared else Replicate() for a, shared in zip(axes, follows, strict=True)])


def local(x: Any, mesh: DeviceMesh, layout: Layout, work: Layout | None = None) -> Any:
    """This rank's part of `x` in `layout`. Its gradient is partial where `x` is replicated and `work` is not."""
    if x is None:
        return None
    gradient = [
        Partial() if p.is_replicate() and w.is_shard() else p for p, w in zip(layout, work or layout, strict=True)
    ]
    if not isinstance(x, DTensor):
        if all(p.is_replicate() for p in gradient):
            return x
        x = DTensor.from_local(x, mesh, replicated(mesh), run_check=False)
    if x.placements != layout:
        with without_autocast(x):  # a move joins its pieces with `torch.cat`
            x = x.redistribute(mesh, layout)
    return x.to_local(grad_placements=gradient)


def always_with_gradient(part: Tensor | None) -> Tensor | None:
    """Passes `part` on so that a gradient of None becomes zeros, since `redistribute` cannot take None."""
    wanted = part is not None and part.requires_grad and not torch.compiler.is_compiling()
    return _Identity.apply(part) if wanted else part


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream


def distributed(part: Tensor, mesh: DeviceMesh, layout: Layout, like: Any) -> Tensor:
    """The DTensor of which `part` is this rank's shard. Shards may be uneven, so `like` gives the full sizes."""
    shape = list(part.shape)
    for placement in layout:
        if isinstance(placement, Shard):
            shape[placement.dim] = like.shape[placement.dim]
    strides, step = [0] * part.ndim, 1
    for axis in _inner_to_outer(part):
        strides[axis], step = step, step * max(shape[axis], 1)
    return DTensor.from_local(part, mesh, layout, run_check=False, shape=torch.Size(shape), stride=tuple(strides))


def total(part: Tensor, mesh: DeviceMesh, work: Layout) -> Tensor:
    """The sum of `part` over the ranks that split the `work`."""
    terms = [Partial() if placement.is_shard() else Replicate() for placement in work]
    return DTensor.from_local(part, mesh, terms, run_check=False).full_tensor()


def _inner_to_outer(x: Tensor) -> list[int]:
    axes = list(range(x.ndim - 1, -1, -1))
    return axes if x.is_contiguous() else sorted(axes, key=lambda axis: x.stride()[axis])
