"""The schedule that forms the gradients in forward, a chunk of tokens at a time.

It never recomputes, and its memory for logits does not grow with the token count. The gradients stay in fp32 until
backward scales them by the upstream gradient. That must be a scalar if the head is trained, and may have one value per
token if it is frozen.
"""

import torch
from torch import Tensor

from tigon.ops.linear_loss import folding, kernels, logits_kernel, vocab_parallel, weight_grad_correction
from tigon.ops.linear_loss.matmuls import to_hidden_gradient, to_weight_gradient
from tigon.ops.linear_loss.plan import ByToken
from tigon.ops.linear_loss.problem import Cache, Gradients, Problem, RunningSums
from tigon.ops.linear_loss.tiles import TileConsumer, new_tile, split, tile_in


def forward(problem: Problem, plan: ByToken, running: RunningSums, consumer: TileConsumer | None) -> Cache:
    classes, chunks = slice(0, problem.weight.shape[0]), split(0, problem.hidden.shape[0], plan.chunk)
    buffer = new_tile(problem, chunks[0].stop, classes)
    gain = None if problem.folded else _gain(problem)
    folded: list[folding.Folding] = []
    for rows in chunks:
        part, so_far = problem.rows(rows), running.rows(rows)
        tile = tile_in(buffer, 0, part.hidden.shape[0], classes)
        parts = logits_kernel.compute_logits(part, so_far, classes, tile) if problem.computes_scores else None
        if rows.start == 0:
            running.wait_for_count()
            d_hidden, d_weight, d_bias = problem.new_gradient_sums()
        vocab_parallel.join(part, so_far)
        hidden, factor = part.trained_hidden(), None
        if gain is None:
            assert parts is not None
            folded.append(folding.start(part, so_far.sums))
            folding.finish_tile(so_far.sums, folded[-1], 0, tile, parts)
            factor = folded[-1].factor
        elif consumer is None:
            kernels.scores_to_gradient(part, so_far.sums, gain, classes, tile)
        else:
            for some in split(rows.start, rows.stop, plan.part):
                consumer.read(some, classes, own := tile[some.start - rows.start : some.stop - rows.start])
                consumer.to_gradient(some, classes, own, gain)
        del parts
        if d_hidden is not None:
            for head, columns in problem.head_parts(d_hidden[rows]):
                to_hidden_gradient(tile, head, columns)
        if d_weight is not None:
            scaled = hidden if factor is None else kernels.scale_rows(hidden, factor, torch.empty_like(hidden))
            to_weight_gradient(tile, scaled, d_weight, add=rows.start > 0)
            if folded:
                weight_grad_correction.correct_light_terms(hidden, so_far.sums, folded[-1], 0, tile, d_weight)
        if d_bias is not None:
            kernels.add_column_sums(tile, factor, d_bias)
    if folded and d_weight is not None:
        weight_grad_correction.correct_heavy_terms(
            problem.trained_hidden(), folding.Folding(*map(torch.cat, zip(*folded, strict=True))), d_weight
        )
    return [d_hidden, d_weight, d_bias]


def backward(problem: Problem, sums: Tensor, cache: Cache, upstream: Tensor, overwrite: bool) -> Gradients:
    """Applies the upstream factor and rounds. With `overwrite`, an fp32 gradient stays in its buffer."""
    d_hidden, d_weight, d_bias = cache
    cache.clear()

    def scale(total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
        if overwrite and dtype == total.dtype:
            return total.mul_(factor.reshape(-1, 1))
        return kernels.scale_rows(total, factor, torch.empty_like(total, dtype=dtype))

    if not problem.folded:
        upstream = upstream / _gain(problem)
    if d_hidden is not None:
        factor = folding.start(problem, sums).factor.mul_(upstream) if problem.folded else upstream
        d_hidden = scale(d_hidden, factor, problem.d_hidden_dtype)
    if d_weight is not None:
        d_weight = scale(d_weight, upstream, problem.weight_dtype)
    return d_hidden, d_weight, None if d_bias is None else d_bias * upstream


def _gain(problem: Problem) -> Tensor:
    """Returns a power of two that lifts the largest possible gradient of a score to near the top of fp16's range.

    It is an internal loss scale: the caller's arrives only in backward, too late to prevent underflow.
    """
    a, b, c, _ = problem.coefficients.abs().unbind(1)
    heaviest = 1.0 if problem.class_weight is None else problem.class_weight.abs().max()
    bound = (a + b + c * heaviest).max() * (problem.scale / problem.temperature)
    return torch.exp2(14 - bound.where(bound > 0, 2.0**14).log2().ceil().clamp(-60, 60))
