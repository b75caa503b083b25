"""Spreads whole tensors over a mesh, so that a sharded op can be judged like any other, and records what ranks send."""

import contextlib
import math

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.utils._pytree import tree_map_only


def spread(x, mesh, layout):
    """`x`, which every rank has, as a DTensor. Its gradient comes back whole, and by no other way than a sum."""
    whole = DTensor.from_local(x.contiguous(), mesh, [Replicate()] * mesh.ndim)
    part = whole.to_local(grad_placements=[Partial() if p.is_shard() else p for p in layout])
    for axis, placement in enumerate(layout):
        if placement.is_shard():
            step = math.ceil(part.shape[placement.dim] / mesh.size(axis))
            start = min(step * mesh.get_local_rank(axis), part.shape[placement.dim])
            part = part.narrow(placement.dim, start, min(step, part.shape[placement.dim] - start))
    return DTensor.from_local(part.contiguous(), mesh, layout, shape=whole.shape, stride=whole.stride())


def spread_arguments(arguments, mesh, layouts):
    return {name: spread(x, mesh, layouts[name]) if name in layouts else x for name, x in arguments.items()}


def leaves(arguments):
    """The same arguments, with no history."""
    return tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), arguments)


def gathered(results):
    return tree_map_only(DTensor, DTensor.full_tensor, results)


def sharded(op, mesh, **layouts):
    """`op` on whole tensors, of which those named are spread first."""
    return lambda **arguments: gathered(op(**spread_arguments(arguments, mesh, layouts)))


@contextlib.contextmanager
def traffic():
    """Lists each collective's name and the shape that it sent.

    `CommDebugMode` would send an op down its traced route, and would not see inside it.
    """
    sent = []
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        yield sent
    for event in profile.function_events:
        backend, _, name = event.name.partition(":")
        if backend in ("gloo", "nccl"):
            sent.append((name, tuple(event.input_shapes[0])))
