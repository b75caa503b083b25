"""Cross entropy on DTensors. Each axis of the mesh shards the tokens, shards the classes, or replicates."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from tigon.ops.cross_entropy import collectives
from tigon.ops.cross_entropy.collectives import ClassShard
from tigon.ops.cross_entropy.reference import CrossEntropyStats
from tigon.runtime import dtensors
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.dtensors import Layout
from tigon.runtime.precision import widen
from tigon.runtime.sizes import ceil_div


class Split(NamedTuple):
    """How a loss is spread over a mesh: the placements of the tokens, and this rank's classes if those are sharded."""

    mesh: DeviceMesh
    tokens: Layout
    shard: ClassShard | None

    @staticmethod
    def of(mesh: DeviceMesh, scores: Tensor, by_class: Layout, classes: int) -> "Split":
        """`scores` are the logits or hidden states. A mesh axis that shards the classes replicates the tokens."""
        tokens = list(dtensors.shards_of(scores, mesh, range(scores.ndim - 1)))
        groups, offset, own, widest = [], 0, classes, classes
        for axis, placement in enumerate(by_class):
            if placement.is_shard():  # as `torch.chunk` cuts
                step, widest = ceil_div(own, mesh.size(axis)), ceil_div(widest, mesh.size(axis))
                before = min(step * mesh.get_local_rank(axis), own)
                offset, own, tokens[axis] = offset + before, min(step, own - before), Replicate()
                groups.append(mesh.get_group(axis).group_name)
        return Split(mesh, tuple(tokens), ClassShard(",".join(groups), classes, offset, widest) if groups else None)

    def own_target(self, target: Tensor) -> Tensor:
        """Returns this rank's targets, after checking that ranks that share the classes agree on them."""
        own = dtensors.local(target, self.mesh, self.tokens)
        if self.shard is not None and not isinstance(target, DTensor) and not torch.compiler.is_compiling():
            collectives.check_same_target(own, self.shard.groups)
        return own

    def result(self, found: Tensor, scores: Tensor) -> Tensor:
        """Wraps a result, a scalar or one value per local token, as a DTensor if `scores` is one."""
        if not isinstance(scores, DTensor):
            return found
        layout = self.tokens if found.ndim else dtensors.replicated(self.mesh)
        return dtensors.distributed(found, self.mesh, layout, scores)


def never_empty(mesh: DeviceMesh, by_class: Layout, classes: int) -> Layout:
    """Returns `by_class`, or a replicated layout if there are so few classes that a shard might be empty."""
    ranks = math.prod([mesh.size(axis) for axis, placement in enumerate(by_class) if placement.is_shard()])
    return by_class if classes >= ranks * ranks else dtensors.replicated(mesh)


def cross_entropy(
    on_shards: Callable[..., Any],
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
) -> Any:
    """Calls `on_shards(logits, target, weight, reduction, shard)` with this rank's parts."""
    mesh, classes = dtensors.common_mesh(logits, target, weight), logits.shape[-1]
    by_class = dtensors.shards_of(logits, mesh, range(logits.ndim - 1, logits.ndim))
    by_class = never_empty(mesh, by_class, classes) if runs_kernels(logits) else dtensors.replicated(mesh)
    split = Split.of(mesh, logits, by_class, classes)
    layout = tuple([p if p.is_shard() else q for p, q in zip(by_class, split.tokens, strict=True)])
    own_logits = dtensors.local(logits, mesh, layout)

    def local_loss(target: Tensor, weight: Tensor | None, reduction: str) -> Any:
        return on_shards(own_logits, target, weight, reduction, split.shard)

    return over_tokens(local_loss, split, logits, target, weight, ignore_index, reduction)


def over_tokens(
    local_loss: Callable[[Tensor, Tensor | None, str], Any],
    split: Split,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
) -> Any:
    """Combines each rank's `local_loss(target, weight, reduction)`. The result is a DTensor if `scores` is one."""
    mesh, tokens, _ = split
    own_target, weight = split.own_target(target), dtensors.local(weight, mesh, dtensors.replicated(mesh))
    if any(placement.is_shard() for placement in tokens):
        found = _over_ranks(local_loss, split, own_target, weight, ignore_index, reduction)
    else:
        found = local_loss(own_target, weight, reduction)
    if isinstance(found, Tensor):
        return split.result(found, scores)
    return CrossEntropyStats(*[split.result(x, scores) for x in found])


def _over_ranks(
    local_loss: Callable[[Tensor, Tensor | None, str], Any],
    split: Split,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
) -> Any:
    """Reduces over sharded tokens. Ranks score different numbers of them, so a mean divides the global sum once."""
    target = target.long()
    scored = target != ignore_index

    def total(part: Tensor) -> Tensor:
        return dtensors.total(part, split.mesh, split.tokens)

    def reduced(loss: Tensor) -> Tensor:
        return loss if reduction == "none" else total(loss) if count is None else total(loss) / count

    count = total(scored.sum()).clamp(min=1) if reduction == "mean" else None
    if count is not None and weight is not None:  # the z-loss divides by the count, the rest by the total weight
        weight = widen(weight)
        mass = total((weight[target.clamp(0, weight.shape[0] - 1)] * scored).sum())
        weight = weight * (count / mass.masked_fill(mass == 0, 1))
    found = local_loss(target, weight, "none" if reduction == "none" else "sum")
    if isinstance(found, Tensor):
        return reduced(found)
    right, seen = total(torch.stack(((scored & (found.predicted == target)).sum(), scored.sum()))).unbind()
    accuracy = right.to(found.loss.dtype) / seen.clamp(min=1)
    return CrossEntropyStats(reduced(found.loss), reduced(found.z_loss), accuracy, found.predicted)
