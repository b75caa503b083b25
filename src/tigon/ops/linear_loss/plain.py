"""The linear losses in PyTorch code, for devices on which no kernel runs. Backward recomputes, a tile at a time.

Matmuls take 16-bit operands where the device can sum them into fp32, so that a card such as a T4 uses its tensor cores.
"""

import torch
from torch import Tensor

from tigon.ops.cross_entropy.reference import cap
from tigon.ops.linear_loss.problem import Gradients, Problem, RunningSums
from tigon.ops.linear_loss.tiles import TileConsumer, split
from tigon.runtime.matmuls import multiply, operand_dtype

_TOKENS, _CLASSES = 1024, 2048


def start(problem: Problem) -> Tensor:
    """Returns the sums before any class is added."""
    sums = torch.zeros_like(problem.coefficients)
    sums[:, 1] = torch.finfo(sums.dtype).min
    return sums


def forward(problem: Problem, running: RunningSums, consumer: TileConsumer | None) -> None:
    running.wait_for_count()
    target, (sums, best, predicted, _) = problem.target, running
    target_logit, shift, rest, logit_sum = sums.unbind(1)
    dtype = operand_dtype(problem.hidden)
    for classes in split(0, len(problem.weight), _CLASSES):
        weight = _head(problem, classes).to(dtype)
        for rows in split(0, len(target), _TOKENS):
            scores = _scores(problem, problem.hidden[rows].to(dtype), weight, classes)
            if consumer is not None:
                consumer.read(rows, classes, scores)
            logits = _logits(problem, scores)
            column, here = _target_columns(target[rows], classes)
            if problem.smoothed:
                logit_sum[rows] += (logits * _class_weights(problem, classes)).sum(1)
            largest = logits.amax(1)
            if best is not None and predicted is not None:
                predicted[rows] = (logits.argmax(1) + classes.start).where(largest > best[rows], predicted[rows])
                best[rows] = largest.maximum(best[rows])
            own = logits.gather(1, column)
            target_logit[rows] = own[:, 0].where(here[:, 0], target_logit[rows])
            logits.scatter_(1, column, own.masked_fill(here, -torch.inf))
            new_shift = largest.maximum(shift[rows])
            rest[rows] = rest[rows] * (shift[rows] - new_shift).exp() + logits.sub_(new_shift[:, None]).exp_().sum(1)
            shift[rows] = new_shift


def backward(problem: Problem, sums: Tensor, upstream: Tensor, consumer: TileConsumer | None) -> Gradients:
    upstream, dtype = upstream.expand(len(sums)), operand_dtype(problem.hidden)
    d_hidden = sums.new_zeros(problem.hidden.shape) if problem.want_hidden else None
    d_weight = (
        problem.weight.new_empty(problem.weight.shape, dtype=problem.weight_dtype) if problem.want_weight else None
    )
    d_bias = sums.new_zeros(len(problem.weight)) if problem.want_bias else None
    for classes in split(0, len(problem.weight), _CLASSES):
        weight = _head(problem, classes).to(dtype)
        weight_sum = sums.new_zeros(len(weight), problem.weight.shape[1])
        for rows in split(0, len(sums), _TOKENS):
            hidden = problem.hidden[rows].to(dtype)
            d_scores = _scores(problem, hidden, weight, classes)
            if consumer is None:
                d_scores = _gradient(problem.rows(rows), sums[rows], upstream[rows], classes, d_scores)
            else:
                consumer.to_gradient(rows, classes, d_scores, upstream[rows])
            if d_bias is not None:
                d_bias[classes] += d_scores.sum(0)
            d_scores, unit = _narrowed(d_scores, dtype)
            if d_hidden is not None:
                _add_product(d_hidden[rows], d_scores, weight, unit)
            if d_weight is not None:
                _add_product(weight_sum, d_scores.T, hidden[:, : weight_sum.shape[1]], unit)
        if d_weight is not None:
            d_weight[classes] = weight_sum
    return None if d_hidden is None else d_hidden.to(problem.d_hidden_dtype), d_weight, d_bias


def _head(problem: Problem, classes: slice) -> Tensor:
    weight = problem.weight[classes]
    return weight if problem.frozen is None else torch.cat([weight, problem.frozen[classes]], 1)


def _narrowed(d_scores: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Casts the gradient for its matmuls, and returns it with the power of two that it was divided by, or None.

    Only fp16 is scaled, since there a mean over many tokens and classes would underflow.
    """
    if dtype != torch.float16:
        return d_scores.to(dtype), None
    largest = torch.linalg.vector_norm(d_scores, torch.inf).clamp(min=2.0**-100)
    unit = (largest.log2().ceil() - 14).exp2()
    return d_scores.div_(unit).to(dtype), unit


def _add_product(total: Tensor, left: Tensor, right: Tensor, unit: Tensor | None) -> None:
    if unit is None:
        return multiply(left, right, total, add=True)
    multiply(left, right, product := torch.empty_like(total))
    total.addcmul_(product, unit)


def _gradient(problem: Problem, sums: Tensor, upstream: Tensor, classes: slice, scores: Tensor) -> Tensor:
    target_logit, shift, rest, _ = sums[:, :, None].unbind(1)
    gain = upstream[:, None] * (problem.scale / problem.temperature)
    d_logprob, d_lse, per_weight, z_loss = (problem.coefficients_at(sums) * gain)[:, :, None].unbind(1)
    own = (target_logit - shift).exp().masked_fill(problem.target[:, None] < 0, 1)
    total = own + rest
    d_lse = d_lse + 2 * z_loss * (shift + total.log())
    per_exp, at_target = (d_lse - d_logprob) / total, (d_logprob * rest + d_lse * own) / total

    logits = _logits(problem, scores)
    column, here = _target_columns(problem.target, classes)
    d_scores = (logits - shift).exp_().mul_(per_exp)
    d_scores.scatter_(1, column, at_target.where(here, d_scores.gather(1, column)))
    if problem.smoothed:
        d_scores += per_weight * _class_weights(problem, classes)
    if problem.softcap is not None:
        d_scores *= 1 - (logits * (problem.temperature / problem.softcap)).square()
    return d_scores


def _scores(problem: Problem, hidden: Tensor, weight: Tensor, classes: slice) -> Tensor:
    scores = problem.coefficients.new_empty(len(hidden), len(weight))
    multiply(hidden, weight.T, scores)
    return scores if problem.bias is None else scores.add_(problem.bias[classes])


def _logits(problem: Problem, scores: Tensor) -> Tensor:
    logits = cap(scores if problem.scale == 1 else scores.mul_(problem.scale), problem.softcap)
    return logits if problem.temperature == 1 else logits.div_(problem.temperature)


def _target_columns(target: Tensor, classes: slice) -> tuple[Tensor, Tensor]:
    """Returns each target's column, clamped to the block, and whether the target really lies in the block."""
    column = target[:, None] - classes.start
    clamped = column.clamp(0, classes.stop - classes.start - 1)
    return clamped, clamped == column


def _class_weights(problem: Problem, classes: slice) -> Tensor | float:
    return 1.0 if problem.class_weight is None else problem.class_weight[classes]
