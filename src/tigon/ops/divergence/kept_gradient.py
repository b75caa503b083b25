"""Backward for the plan `KeepGradient`, from the scores' gradient that forward kept for an upstream gradient of 1."""

import torch
from torch import Tensor

from tigon.ops.linear_loss import kernels, vocab_parallel
from tigon.ops.linear_loss.by_vocabulary import UNSPLIT_OUTPUTS
from tigon.ops.linear_loss.matmuls import to_hidden_gradient, to_weight_gradient
from tigon.ops.linear_loss.problem import Cache, Gradients, Problem
from tigon.ops.linear_loss.tiles import split, tile_in
from tigon.runtime.device import limits


def backward(problem: Problem, cache: Cache, upstream: Tensor) -> Gradients:
    """Applies the upstream gradient to the small operands, so the tile is only read and backward can be repeated."""
    hidden, weight, kept = problem.hidden, problem.weight, cache[0]
    assert kept is not None
    tile = tile_in(kept, 0, len(hidden), slice(0, len(weight)))
    # An unscored token's loss is 0, so a later sqrt or log may give it an infinite gradient.
    factor = problem.coefficients.new_empty(len(hidden)).copy_(upstream).masked_fill_(problem.target < 0, 0)
    scaled = kernels.scale_rows(hidden, factor, torch.empty_like(hidden))
    d_weight = weight.new_empty(
        weight.shape, dtype=problem.weight_dtype if weight.numel() >= UNSPLIT_OUTPUTS else factor.dtype
    )
    to_weight_gradient(tile, scaled, d_weight, add=False)
    d_bias = factor.new_zeros(len(weight)) if problem.want_bias else None
    if d_bias is not None:
        kernels.add_column_sums(tile, factor, d_bias)
    d_hidden = torch.empty_like(hidden, dtype=factor.dtype) if problem.groups and problem.want_hidden else scaled
    for rows in split(0, len(hidden) if problem.want_hidden else 0, limits(hidden.device).logit_tile[0] // 8):
        to_hidden_gradient(tile[rows], weight, total := torch.empty_like(hidden[rows], dtype=factor.dtype))
        kernels.scale_rows(total, factor[rows], d_hidden[rows])
    found = d_hidden if problem.want_hidden else None, d_weight.to(problem.weight_dtype), d_bias
    return vocab_parallel.all_reduce_gradients(problem, *found) if problem.groups else found
