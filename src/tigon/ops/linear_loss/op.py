"""The losses on a linear head: checks and the public functions."""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.cross_entropy import objective, targets
from tigon.ops.cross_entropy.collectives import ClassShard
from tigon.ops.cross_entropy.op import Reduction
from tigon.ops.cross_entropy.reference import CrossEntropyStats
from tigon.ops.linear_loss import eager, traced, vocab_parallel
from tigon.ops.linear_loss.lora import with_lora
from tigon.ops.linear_loss.problem import check_head, make_problem
from tigon.runtime.checks import check_flag, check_positive
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.modes import is_traced
from tigon.runtime.operator import Values
from tigon.runtime.sharding import any_dtensor


def linear_cross_entropy(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    lora_hidden: Tensor | None = None,
    lora_weight: Tensor | None = None,
    logit_scale: float = 1.0,
    memory_budget: int | None = None,
    scale_by_probability: bool = False,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy` of `logit_scale * (hidden @ linear_weight.T + linear_bias)`, within a memory budget.

    Args:
        hidden: [..., hidden_size], floats.
        linear_weight: [classes, hidden_size], in the dtype of `hidden` unless autocast casts both.
        target: [...], integers: each token's class, or `ignore_index`. Nothing is shifted.
        linear_bias: [classes], floats.
        lora_hidden, lora_weight: [..., rank] and [classes, rank], in any float dtype. For LoRA on the head,
            `lora_hidden @ lora_weight.T` is added where the bias is.
        logit_scale: A positive factor on the logits, applied before the softcap.
        memory_budget: The bytes that the call may spend on kept logits and accumulators. None is a fast default that
            depends only on the head's size, and 0 takes the least memory.
        scale_by_probability: Multiplies each token's loss by its target's probability, taken as a constant.
        weight: [classes], floats: a constant weight for each class.
        ignore_index, reduction, label_smoothing, z_loss, softcap: As in `cross_entropy`.

    Returns:
        A scalar, or [...] with `reduction="none"`. It is fp32, or float64 for float64 inputs.
    """
    return compute(
        hidden, linear_weight, target, linear_bias, logit_scale, softcap, memory_budget, ignore_index,
        lora_hidden=lora_hidden, lora_weight=lora_weight,
        weight=weight, reduction=reduction, label_smoothing=label_smoothing, z_loss=z_loss,
        by_probability=scale_by_probability,
    )  # fmt: skip


def linear_cross_entropy_stats(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    lora_hidden: Tensor | None = None,
    lora_weight: Tensor | None = None,
    logit_scale: float = 1.0,
    memory_budget: int | None = None,
    scale_by_probability: bool = False,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> CrossEntropyStats:
    """`linear_cross_entropy` with its z-loss term, token accuracy and predicted tokens, from the same pass.

    Args:
        hidden: [..., hidden_size], floats.
        linear_weight: [classes, hidden_size], in the dtype of `hidden` unless autocast casts both.
        target: [...], integers: each token's class, or `ignore_index`.
        linear_bias, weight: [classes], floats: the head's bias, and a constant weight for each class.
        lora_hidden, lora_weight: [..., rank] and [classes, rank], in any float dtype.
        logit_scale, memory_budget, scale_by_probability: As in `linear_cross_entropy`.
        ignore_index, reduction, label_smoothing, z_loss, softcap: As in `cross_entropy`.

    Returns:
        A `CrossEntropyStats`. `loss` and `z_loss` are fp32 scalars, or [...] with `reduction="none"`. `accuracy` is an
        fp32 scalar, and `predicted` is int64 [...].
    """
    return compute(
        hidden, linear_weight, target, linear_bias, logit_scale, softcap, memory_budget, ignore_index,
        lora_hidden=lora_hidden, lora_weight=lora_weight,
        weight=weight, reduction=reduction, label_smoothing=label_smoothing, z_loss=z_loss,
        by_probability=scale_by_probability, with_stats=True,
    )  # fmt: skip


def linear_logprobs(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    lora_hidden: Tensor | None = None,
    lora_weight: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    memory_budget: int | None = None,
) -> Tensor:
    """Each target's log-probability under a linear head, within a memory budget.

    The logits are `softcap(logit_scale * (hidden @ linear_weight.T + linear_bias)) / temperature`. The result has the
    same bits with and without gradients, and with a frozen or a trained head.

    Args:
        hidden: [..., hidden_size], floats.
        linear_weight: [classes, hidden_size], in the dtype of `hidden` unless autocast casts both.
        target: [...], integers: each token's class, or `ignore_index`. Nothing is shifted.
        linear_bias: [classes], floats.
        lora_hidden, lora_weight: [..., rank] and [classes, rank], in any float dtype.
        temperature: A positive divisor of the logits, applied last.
        ignore_index, logit_scale, softcap, memory_budget: As in `linear_cross_entropy`.

    Returns:
        [...], with 0 for an ignored token. It is fp32, or float64 for float64 inputs.
    """
    check_positive("temperature", temperature)
    return 0.0 - compute(
        hidden, linear_weight, target, linear_bias, logit_scale, softcap, memory_budget, ignore_index,
        lora_hidden=lora_hidden, lora_weight=lora_weight, temperature=temperature,
    )  # fmt: skip


def compute(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    logit_scale: float,
    softcap: float | None,
    memory_budget: int | None,
    ignore_index: int,
    *,
    lora_hidden: Tensor | None = None,
    lora_weight: Tensor | None = None,
    temperature: float = 1.0,
    weight: Tensor | None = None,
    reduction: str = "none",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    by_probability: bool = False,
    with_stats: bool = False,
) -> Any:
    """Checks the arguments and computes the loss, or with `with_stats` a `CrossEntropyStats`."""
    check_head(hidden, linear_weight, bias, logit_scale, memory_budget)
    objective.check_target(target, hidden, ignore_index, softcap)
    objective.check_options(hidden, linear_weight.shape[0], weight, reduction, label_smoothing, z_loss)
    check_flag("scale_by_probability", by_probability)
    hidden, linear_weight, frozen = with_lora(hidden, linear_weight, lora_hidden, lora_weight)
    options: Values = (
        frozen, logit_scale, softcap, temperature, label_smoothing, z_loss, ignore_index, memory_budget,
        by_probability, with_stats,
    )  # fmt: skip
    if not any_dtensor(hidden, linear_weight, target, bias, weight):
        return _run(hidden, linear_weight, target, bias, weight, reduction, None, *options)
    from tigon.ops.linear_loss import dtensor

    return dtensor.linear_loss(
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
    frozen: Tensor | None,
    logit_scale: float,
    softcap: float | None,
    temperature: float,
    label_smoothing: float,
    z_loss: float,
    ignore_index: int,
    memory_budget: int | None,
    by_probability: bool,
    with_stats: bool,
) -> Any:
    """Computes the loss on local tensors. With a `shard`, the head and its bias hold only this rank's classes."""
    classes = linear_weight.shape[0] if shard is None else shard.classes
    wide = torch.float64 if hidden.dtype == torch.float64 else torch.float32
    weight = None if weight is None else weight.to(wide).contiguous()
    indices, coefficients, scored = targets.prepare(
        target, classes, ignore_index, weight, reduction, label_smoothing, z_loss, wide, runs_kernels(hidden)
    )
    parameter, problem = make_problem(
        hidden, linear_weight, indices, bias, logit_scale, softcap, temperature, memory_budget,
        coefficients=coefficients, class_weight=weight, frozen=frozen, reduction=reduction,
        smoothed=label_smoothing > 0, squared=z_loss > 0,
    )  # fmt: skip
    if by_probability:
        problem = problem._replace(by_probability=True)
    if shard is not None:
        problem = vocab_parallel.for_shard(problem, shard)
    if is_traced(hidden, linear_weight, bias, frozen) or hidden.is_meta:
        loss, sums, predicted = traced.linear_loss(parameter, with_stats, *problem)[:3]
    else:
        loss, sums, predicted = eager.linear_loss(parameter, with_stats, *problem, scored)
    coefficients = problem.coefficients_at(sums) if with_stats else problem.coefficients
    return objective.result(loss, sums, predicted, coefficients, indices, target.shape, problem.summed)
