"""Hands each step of a linear loss to the schedule that its plan names. Those that need Triton load at first use."""

import torch
from torch import Tensor

from tigon.ops.linear_loss import plain, shards
from tigon.ops.linear_loss.plan import ByToken, Plan
from tigon.ops.linear_loss.problem import Cache, Gradients, Problem, Reader, Running
from tigon.runtime.operator import on_device_of


def start(problem: Problem, predict: bool) -> Running:
    if problem.launches_kernels:
        from tigon.ops.linear_loss import projection

        with on_device_of(problem.hidden):
            sums = projection.start(shards.for_start(problem))
        if problem.groups:
            sums = shards.share_start(problem, sums)
    else:
        sums = plain.start(problem)
    if not predict:
        return Running(sums)
    return Running(sums, sums.new_full(problem.target.shape, -torch.inf), torch.zeros_like(problem.target))


def forward(problem: Problem, plan: Plan, running: Running, reader: Reader | None = None) -> Cache:
    """Completes `running`, and returns what backward can use."""
    problem = shards.for_schedule(problem)
    if plan is None:
        plain.forward(problem, running, reader)
        shards.join_plain(problem, running)
        return []
    if not problem.weight.shape[0]:
        return shards.stand_by(problem, plan, running)
    from tigon.ops.linear_loss import by_token, by_vocabulary

    with on_device_of(problem.hidden):
        if isinstance(plan, ByToken):
            return by_token.forward(problem, plan, running, reader)
        return by_vocabulary.forward(problem, plan, running, reader)


def backward(
    problem: Problem,
    plan: Plan,
    sums: Tensor,
    cache: Cache,
    upstream: Tensor,
    overwrite: bool,
    reader: Reader | None = None,
) -> Gradients:
    upstream = sums.new_empty(upstream.shape).copy_(upstream)  # a wrapper or an implicit zero has no memory to read
    if not problem.summed:  # an ignored token's loss is 0, where a root or a logarithm sends back infinity
        upstream.masked_fill_(problem.target < 0, 0)
    found = _backward(shards.for_schedule(problem), plan, sums, cache, upstream, overwrite, reader)
    return shards.add_up(problem, *found) if problem.groups else found


def _backward(
    problem: Problem, plan: Plan, sums: Tensor, cache: Cache, upstream: Tensor, overwrite: bool, reader: Reader | None
) -> Gradients:
    if plan is None or not problem.weight.shape[0]:
        return plain.backward(problem, sums, upstream, reader)
    from tigon.ops.linear_loss import by_token, by_vocabulary

    with on_device_of(problem.hidden):
        if isinstance(plan, ByToken):
            return by_token.backward(problem, sums, cache, upstream, overwrite)
        return by_vocabulary.backward(problem, plan, sums, cache, upstream, reader)
