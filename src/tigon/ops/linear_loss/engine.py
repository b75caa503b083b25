"""Dispatches each step of a linear loss to the schedule that its plan names. Triton is imported at first use."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tigon.ops.cross_entropy.objective import loss_from
from tigon.ops.linear_loss import plain, vocab_parallel
from tigon.ops.linear_loss.plan import ByToken, Plan
from tigon.ops.linear_loss.problem import Cache, Gradients, HasGradient, Problem, RunningSums
from tigon.ops.linear_loss.tiles import TileConsumer
from tigon.runtime.operator import on_device_of


@functools.cache
def _triton_modules() -> Any:
    from tigon.ops.cross_entropy import token_kernels
    from tigon.ops.linear_loss import by_token, by_vocabulary, logits_kernel

    return SimpleNamespace(
        token_kernels=token_kernels, by_token=by_token, by_vocabulary=by_vocabulary, logits_kernel=logits_kernel
    )


def start(problem: Problem, predict: bool) -> RunningSums:
    """Returns the running sums before any class is added. With `predict`, they also track the argmax."""
    if problem.launches_kernels:
        with on_device_of(problem.hidden):
            sums = _triton_modules().logits_kernel.start(vocab_parallel.for_start(problem))
        if problem.groups:
            sums = vocab_parallel.share_start(problem, sums)
    else:
        sums = plain.start(problem)
    if not predict:
        return RunningSums(sums)
    return RunningSums(sums, sums.new_full(problem.target.shape, -torch.inf), torch.zeros_like(problem.target))


def forward(problem: Problem, plan: Plan, running: RunningSums, consumer: TileConsumer | None = None) -> Cache:
    """Adds all classes to `running`, and returns the buffers that backward can reuse."""
    problem = vocab_parallel.for_schedule(problem)
    if plan is None:
        plain.forward(problem, running, consumer)
        vocab_parallel.join_plain(problem, running)
        return []
    if not problem.weight.shape[0]:
        return vocab_parallel.forward_without_classes(problem, plan, running)
    with on_device_of(problem.hidden):
        if isinstance(plan, ByToken):
            return _triton_modules().by_token.forward(problem, plan, running, consumer)
        return _triton_modules().by_vocabulary.forward(problem, plan, running, consumer)


def loss(problem: Problem, sums: Tensor) -> Tensor:
    """Computes the loss from the sums over all classes."""
    given = sums, problem.coefficients_at(sums), problem.target, problem.summed
    if not problem.launches_kernels:
        return loss_from(*given)
    with on_device_of(sums):
        return _triton_modules().token_kernels.loss_from(*given)


def backward(
    problem: Problem,
    plan: Plan,
    sums: Tensor,
    cache: Cache,
    upstream: Tensor,
    overwrite: bool,
    consumer: TileConsumer | None = None,
    has_gradient: HasGradient | None = None,
) -> Gradients:
    """Returns the gradients of the hidden states, the weight and the bias.

    With `overwrite`, it may write over the cache. With `has_gradient`, it may wait for a count of the tokens that have
    a gradient, and recompute logits for those alone.
    """
    # Copy `upstream` if a kernel cannot read it (a subclass, a lazy zero or negation), or if it is masked below.
    readable = type(upstream) is Tensor and not (upstream._is_zerotensor() or upstream.is_neg())
    if not (problem.summed and readable and upstream.dtype == sums.dtype and upstream.device == sums.device):
        upstream = sums.new_empty(upstream.shape).copy_(upstream)
    if not problem.summed:  # an ignored token's loss is 0, so a later sqrt or log may give it an infinite gradient
        upstream.masked_fill_(problem.target < 0, 0)
    found = _backward(
        vocab_parallel.for_schedule(problem), plan, sums, cache, upstream, overwrite, consumer, has_gradient
    )
    return vocab_parallel.all_reduce_gradients(problem, *found) if problem.groups else found


def _backward(
    problem: Problem,
    plan: Plan,
    sums: Tensor,
    cache: Cache,
    upstream: Tensor,
    overwrite: bool,
    consumer: TileConsumer | None,
    has_gradient: HasGradient | None,
) -> Gradients:
    if plan is None or not problem.weight.shape[0]:
        return plain.backward(problem, sums, upstream, consumer)
    with on_device_of(problem.hidden):
        if isinstance(plan, ByToken):
            return _triton_modules().by_token.backward(problem, sums, cache, upstream, overwrite)
        return _triton_modules().by_vocabulary.backward(problem, plan, sums, cache, upstream, consumer, has_gradient)
