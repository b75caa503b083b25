"""The divergence between two heads on DTensors. If either head is sharded by class, the other is sharded alike."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tigon.ops.cross_entropy import collectives
from tigon.ops.cross_entropy.dtensor import Split, never_empty
from tigon.ops.divergence import linear
from tigon.ops.divergence.objective import Objective, check_scoring, scored_targets
from tigon.ops.divergence.schedule import Head
from tigon.ops.linear_loss.dtensor import own_head
from tigon.runtime import dtensors


def linear_divergence(
    student: Head,
    teacher: Head,
    objective: Objective,
    mask: Tensor | None,
    target: Tensor | None,
    ignore_index: int,
    reduction: str,
    memory_budget: int | None,
) -> Tensor:
    """Computes the loss from each rank's shards. The result is a DTensor if the student's hidden states are one."""
    linear.check(student, teacher, reduction, memory_budget)
    check_scoring(student.hidden, mask, target, ignore_index)
    mesh, classes = dtensors.common_mesh(*student[:3], *teacher[:3], mask, target), student.weight.shape[0]
    layouts = [dtensors.shards_of(head.weight, mesh, range(1)) for head in (student, teacher)]
    by_class = never_empty(mesh, tuple([p if p.is_shard() else q for p, q in zip(*layouts, strict=True)]), classes)
    split = Split.of(mesh, student.hidden, by_class, classes)
    own_student, own_teacher = [Head(*own_head(split, by_class, *head[:3]), *head[3:]) for head in (student, teacher)]
    mask, target = [dtensors.local(x, mesh, split.tokens) for x in (mask, target)]
    indices = scored_targets(own_student.hidden, classes, mask, target, ignore_index)
    if split.shard is not None and not torch.compiler.is_compiling():
        if not isinstance(student.hidden, DTensor):
            collectives.check_same_hidden(own_student.hidden, split.shard.groups)
        collectives.check_same_target(indices, split.shard.groups, "mask or target")

    spread = reduction != "none" and any(placement.is_shard() for placement in split.tokens)
    loss = linear.run(
        own_student, own_teacher, objective, indices, mask is None and target is None, "sum" if spread else reduction,
        memory_budget, split.shard,
    )[0]  # fmt: skip
    if spread:  # ranks score different numbers of tokens, so a mean is the sum over all of them, divided once
        loss = dtensors.total(loss, mesh, split.tokens)
        if reduction == "mean":
            loss = loss / dtensors.total((indices >= 0).sum(), mesh, split.tokens).clamp(min=1)
    return split.result(loss, student.hidden)
