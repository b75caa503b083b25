"""Folding: moves the softmax's denominator out of the [tokens, classes] tile and into the small operands.

For token i with target y, logits z and upstream gradient g, cross entropy's gradient by the logits is

    G[i, c] = g[i] * (softmax(z[i])[c] - (c == y))

The softmax's denominator is known only after the whole row is computed, so forming G usually takes one more pass over
the logits. But G is a product of a factor per row and a tile that needs no denominator. With a shift m[i]:

    E[i, c]   = exp(z[i, c] - m[i])            for c != y
    rest[i]   = sum over c != y of E[i, c]
    E[i, y]   = -rest[i]
    factor[i] = g[i] / (exp(z[i, y] - m[i]) + rest[i])
    G[i, c]   = factor[i] * E[i, c]

The shift is the target's logit, which a small kernel computes first, so the logits matmul can store E from its
epilogue. `finish_tile` then writes the one entry E[i, y] of each row. A factor per row commutes with the matmuls:

    d_hidden = G @ weight   = factor[:, None] * (E @ weight)
    d_weight = G.T @ hidden = E.T @ (factor[:, None] * hidden)
    d_bias   = G.sum(0)     = factor @ E

With a logit scale, softcap or temperature, each stored entry is also multiplied by d(logit) / d(score). Class weights,
z-loss and the reduction change only `factor` and E[i, y]: see `logit_slopes`.

The price is one more rounding than PyTorch makes, that of `factor * hidden`. `weight_grad_correction.py` corrects for
it where it matters. For that, each token records its two large entries: the target's, and that of its "competitor", a
wrong class that has most of the probability.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tigon.ops.cross_entropy.triton_utils import Softcap, first_largest, load_four, logit_slopes
from tigon.ops.linear_loss.logits_kernel import TileSums, softcap_of
from tigon.ops.linear_loss.problem import Problem
from tigon.ops.linear_loss.tiles import rows_of
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.replay import replayed
from tigon.runtime.sizes import ceil_div
from tigon.runtime.triton_utils import LOWEST, exp, load_tile, span, store_tile


class Folding(NamedTuple):
    """The per-token values that go with folded tiles."""

    factor: Tensor  # [tokens]; the only field that depends on the upstream gradient
    classes: Tensor  # [tokens, 2]: the target and the competitor, or -1
    entries: Tensor  # [tokens, 2]: their entries of E, in the tile's dtype
    errors: Tensor  # [tokens]: the relative rounding error of the target's entry

    def rows(self, tokens: slice) -> "Folding":
        return Folding(*[rows_of(field, tokens) for field in self])


def start(problem: Problem, sums: Tensor) -> Folding:
    """Computes the factors and the targets' entries from complete sums, for an upstream gradient of 1."""
    coefficients = problem.coefficients_at(sums)
    return Folding(*_new_fields(sums, coefficients, problem.target, problem.hidden.dtype, softcap_of(problem)))


@replayed
def _new_fields(
    sums: Tensor, coefficients: Tensor, target: Tensor, dtype: torch.dtype, transform: Softcap
) -> tuple[Tensor, ...]:
    tokens = sums.shape[0]
    classes, entries = sums.new_empty(tokens, 2, dtype=torch.int32), sums.new_empty(tokens, 2, dtype=dtype)
    found = sums.new_empty(tokens), classes, entries, sums.new_empty(tokens)
    tigon_fold_start[(ceil_div(tokens, 128),)](sums, coefficients, target, *found, tokens, *transform, 128)
    return found


def finish_tile(sums: Tensor, folding: Folding, first_class: int, tile: Tensor, parts: TileSums) -> None:
    """Completes a tile of E in place: rescales rows whose shift has moved, and writes the targets' entries.

    It also records in `folding` any competitor that lies in this tile.
    """
    _finish(sums, folding.classes, folding.entries, first_class, tile, *parts)


@replayed
def _finish(
    sums: Tensor, classes: Tensor, entries: Tensor, first_class: int, tile: Tensor,
    shifts: Tensor, rests: Tensor, columns: int,
) -> None:  # fmt: skip
    (tokens, width), rows = tile.shape, 16 * limits(tile.device).tile_growth
    tigon_fold_finish_tile[(ceil_div(tokens, rows),)](
        tile, tile.stride(0), shifts, rests, shifts.stride(0), sums, classes, entries,
        tokens, width, first_class, rows, columns, 256,
    )  # fmt: skip


@kernel(do_not_specialize=["tokens"])
def tigon_fold_start(
    sums, coefficients, target, factors, classes, entries, errors, tokens, inner, outer, ROWS: tl.constexpr
):
    row = span(tl.program_id(0), ROWS)
    live = row < tokens
    _, factor, at_target, _ = logit_slopes(sums, coefficients, row, live)
    if outer is not None:
        tanh_x = tl.load(sums + row * 4, live, 0.0) / outer
        at_target *= tl.maximum(1 - tanh_x * tanh_x, 0.0) * (inner * outer)
    elif inner is not None:
        at_target *= inner
    # A z-loss can cancel the factor to 0. A floor of 2^-90 of the target's gradient is harmless, and can be divided by.
    factor = tl.where(tl.abs(factor) < tl.abs(at_target) * 2.0**-90, at_target * 2.0**-90, factor)
    exact = tl.where(factor == 0, 0.0, at_target / factor)
    entry = exact.to(entries.dtype.element_ty)
    tl.store(errors + row, tl.where(tl.abs(exact) > 2.0**-100, exact / entry.to(tl.float32) - 1, 0.0), live)
    tl.store(factors + row, factor, live)
    pair = row[:, None] * 2 + tl.arange(0, 2)
    tl.store(classes + pair, tl.where(pair % 2 == 0, tl.load(target + row, live)[:, None], -1), live[:, None])
    tl.store(entries + pair, entry[:, None], live[:, None])


@kernel(do_not_specialize=["tokens", "width", "first_class"])
def tigon_fold_finish_tile(
    tile, stride, shifts, rests, pitch, sums, classes, entries, tokens, width, first_class,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row = span(tl.program_id(0), ROWS)
    live, blocks = row < tokens, tl.cdiv(width, COLUMNS)
    target_logit, shift, rest, _ = load_four(sums, row, live)

    moved = shift > tl.maximum(target_logit, LOWEST)
    if tl.max(moved.to(tl.int32)) > 0:  # rare: some logit exceeds the target's by more than the headroom
        for block in range(blocks):
            column = span(block, COLUMNS)
            mask = moved[:, None] & (column < stride)  # rows are padded, and a mask at the padding keeps accesses wide
            rescale = exp(tl.load(shifts + tl.cast(block, tl.int64) * pitch + row, moved, 0.0) - shift)
            store_tile(tile, stride, row, column, load_tile(tile, stride, row, column, mask) * rescale[:, None], mask)
    tl.debug_barrier()

    # At most one block of a row holds three quarters of its probability. The competitor is the largest entry there.
    most, crowded = 0.75 * (exp(target_logit - shift) + rest), tl.full((ROWS,), -1, tl.int64)
    for group in range(tl.cdiv(blocks, BLOCKS)):
        index = span(group, BLOCKS)[:, None]
        at, present = index * pitch + row, index < blocks
        share = tl.load(rests + at, present, 0.0) * exp(tl.load(shifts + at, present, LOWEST) - shift)
        crowded = tl.maximum(crowded, tl.max(tl.where(share > most, index, -1), 0))
    found, columns = live & (crowded >= 0), crowded[:, None] * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(tile + row[:, None] * stride + columns, found[:, None] & (columns < stride), 0.0).to(tl.float32)
    label = tl.load(classes + row * 2, live, -1) - first_class
    values = tl.where((columns < width) & (columns != label[:, None]), values, 0.0)
    entry, competitor = first_largest(values, columns.to(tl.int32), 1)
    tl.store(classes + row * 2 + 1, first_class + competitor, found & (entry > 0))
    tl.store(entries + row * 2 + 1, entry, found)

    tl.debug_barrier()
    tl.store(tile + row * stride + label, tl.load(entries + row * 2, live), (label >= 0) & (label < width))
