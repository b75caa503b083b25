"""The losses on a linear head: checks and the public functions."""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.cross_entropy import objective
from tigon.ops.cross_entropy.exchange import ClassShard
from tigon.ops.cross_entropy.op import Reduction
from tigon.ops.cross_entropy.reference import CrossEntropyStats
from tigon.ops.linear_loss import eager, shards, traced
from tigon.ops.linear_loss.problem import Problem
from tigon.runtime.checks import check_floats, check_number, check_positive, check_shape
from tigon.runtime.gate import runs_kernels
from tigon.runtime.operator import Values, is_traced
from tigon.runtime.precision import product_dtype
from tigon.runtime.sharding import any_dtensor


def linear_cross_entropy(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    memory_budget: int | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy` of `logit_scale * (hidden @ linear_weight.T + linear_bias)`, without holding those logits.

    `memory_budget` is the bytes that the call may spend on kept logits and accumulators. `None` is a fast default
    that depends on the head's size alone, and 0 is the leanest schedule.
    """
    return _compute(
        hidden, linear_weight, target, linear_bias, logit_scale, softcap, memory_budget, ignore_index,
        weight=weight, reduction=reduction, label_smoothing=label_smoothing, z_loss=z_loss,
    )  # fmt: skip


def linear_cross_entropy_stats(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    memory_budget: int | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> CrossEntropyStats:
    """`linear_cross_entropy` with its z-loss term, token accuracy and predicted tokens, from the same pass."""
    return _compute(
        hidden, linear_weight, target, linear_bias, logit_scale, softcap, memory_budget, ignore_index,
        weight=weight, reduction=reduction, label_smoothing=label_smoothing, z_loss=z_loss, with_stats=True,
    )  # fmt: skip


def linear_logprobs(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    memory_budget: int | None = None,
) -> Tensor:
    """Each target's log-probability, or 0 where it is ignored.

    A logit is `softcap(logit_scale * (hidden @ linear_weight.T + linear_bias)) / temperature`. The result has the same
    bits with and without gradients, and with a frozen or a trained head.
    """
    check_positive("temperature", temperature)
    return 0.0 - _compute(
        hidden, linear_weight, target, linear_bias, logit_scale, softcap, memory_budget, ignore_index,
        temperature=temperature,
    )  # fmt: skip


def _compute(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    logit_scale: float,
    softcap: float | None,
    memory_budget: int | None,
    ignore_index: int,
    *,
    temperature: float = 1.0,
    weight: Tensor | None = None,
    reduction: str = "none",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    with_stats: bool = False,
) -> Any:
    _check_head(hidden, linear_weight, bias, logit_scale, memory_budget)
    objective.check_target(target, hidden, ignore_index, softcap)
    objective.check_options(hidden, linear_weight.shape[0], weight, reduction, label_smoothing, z_loss)
    options: Values = (
        logit_scale,
        softcap,
        temperature,
        label_smoothing,
        z_loss,
        ignore_index,
        memory_budget,
        with_stats,
    )
    if not any_dtensor(hidden, linear_weight, target, bias, weight):
        return _run(hidden, linear_weight, target, bias, weight, reduction, None, *options)
    from tigon.ops.linear_loss import sharded

    return sharded.linear_loss(
        lambda *parts: _run(*parts, *options), hidden, linear_weight, target, bias, weight, ignore_index, reduction
    )


def _run(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    shard: ClassShard | None,
    logit_scale: float,
    softcap: float | None,
    temperature: float,
    label_smoothing: float,
    z_loss: float,
    ignore_index: int,
    memory_budget: int | None,
    with_stats: bool,
) -> Any:
    """On plain tensors. With a `shard`, the head and its bias are this rank's rows."""
    rows, depth = linear_weight.shape
    classes, dtype = rows if shard is None else shard.classes, product_dtype(hidden)
    wide = torch.promote_types(dtype, torch.float32)

    indices = objective.class_indices(target, classes, ignore_index)
    weight = None if weight is None else weight.to(wide).contiguous()
    coefficients = objective.coefficients_for(indices, classes, weight, reduction, label_smoothing, z_loss, wide)
    if linear_weight.dtype != torch.float32:  # a product gives its own dtype or fp32, so autograd converts any other
        linear_weight = linear_weight.to(dtype)
    grad = torch.is_grad_enabled()
    problem = Problem(
        hidden=hidden.reshape(target.numel(), depth).to(dtype).contiguous(),
        weight=linear_weight.detach().to(dtype),
        bias=None if bias is None else bias.to(wide).contiguous(),
        target=indices,
        coefficients=coefficients,
        class_weight=weight,
        smoothed=label_smoothing > 0,
        squared=z_loss > 0,
        summed=reduction != "none",
        scale=float(logit_scale),
        softcap=None if softcap is None else float(softcap),
        temperature=float(temperature),
        want_hidden=grad and hidden.requires_grad,
        want_weight=grad and linear_weight.requires_grad,
        want_bias=grad and bias is not None and bias.requires_grad,
        weight_dtype=linear_weight.dtype,
        memory_budget=None if memory_budget is None else int(memory_budget),
        kernels=runs_kernels(hidden),
    )
    if shard is not None:
        problem = shards.of(problem, shard)
    run = traced.linear_loss if is_traced(hidden, linear_weight, bias) or hidden.is_meta else eager.LinearLoss.apply
    loss, sums, predicted = run(linear_weight, with_stats, *problem)[:3]
    return objective.result(loss, sums, predicted, coefficients, indices, target.shape, problem.summed)


def _check_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, logit_scale: float, memory_budget: int | None
) -> None:
    check_floats("hidden", hidden, min_axes=1)
    check_floats("linear_weight", weight, hidden)
    if weight.ndim != 2 or weight.shape[0] == 0 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"linear_weight has shape {list(weight.shape)}; expected [one or more classes, {hidden.shape[-1]}]"
        )
    if product_dtype(weight) != product_dtype(hidden):
        raise TypeError(f"linear_weight has dtype {weight.dtype}; expected {hidden.dtype}, as hidden has")
    if bias is not None:
        check_floats("linear_bias", bias, hidden)
        check_shape("linear_bias", bias, weight.shape[:1], "one number a class")
    check_positive("logit_scale", logit_scale)
    if memory_budget is not None:
        check_number("memory_budget", memory_budget, least=0)
