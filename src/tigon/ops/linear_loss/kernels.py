"""The small kernels around a linear loss's three products.

A folded tile holds E = exp(logit - shift) * slope, and the scores' gradient is `factor[:, None] * E` once the target's
entry has been written into it. So `d_hidden = factor * (E @ weight)` and `d_weight = E.T @ (factor * hidden)`: the
factor goes into the small operands, and no pass over the logits is needed.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.cross_entropy.kernels import LOWEST, logit_slopes, write_gradient
from tigon.ops.linear_loss.problem import Problem
from tigon.ops.linear_loss.projection import Shifts, squash_of
from tigon.runtime.device import limits
from tigon.runtime.pieces import exp, load_tile, span, store_tile, tile_positions
from tigon.runtime.sizes import ceil_div, row_tile


class Folding(NamedTuple):
    """For each token: the factor under a unit upstream gradient, and the entry that stands at its target."""

    factor: Tensor
    entry: Tensor

    def rows(self, tokens: slice) -> "Folding":
        return Folding(self.factor[tokens], self.entry[tokens])


def folding(problem: Problem, sums: Tensor) -> Folding:
    tokens = len(sums)
    found = Folding(sums.new_empty(tokens), problem.hidden.new_empty(tokens))
    _folding[(ceil_div(tokens, 128),)](sums, problem.coefficients, *found, tokens, *squash_of(problem), 128)
    return found


def fold(problem: Problem, sums: Tensor, entry: Tensor, classes: slice, tile: Tensor, shifts: Shifts) -> None:
    """Finishes a tile of exponentials: writes the targets' entries, and brings each row to its final shift."""
    tokens, width = tile.shape
    _fold[(ceil_div(tokens, 16),)](
        tile, tile.stride(0), shifts.values, shifts.values.stride(0), problem.target, sums, entry,
        tokens, width, classes.start, 16, shifts.tile_width,
    )  # fmt: skip


def scores_to_gradient(problem: Problem, sums: Tensor, upstream: Tensor, classes: slice, tile: Tensor) -> None:
    """Overwrites a tile of raw scores with their gradient."""
    write_gradient(
        tile, tile, classes.start, problem.target, problem.coefficients, sums, upstream,
        problem.class_weight, problem.smoothed, squash_of(problem),
    )  # fmt: skip


def scale_rows(matrix: Tensor, factor: Tensor, out: Tensor) -> Tensor:
    """`out = matrix * factor[:, None]`, rounded once. Both are dense."""
    (rows, width), elements = matrix.shape, min(limits(matrix.device).max_block, 2048)
    factor = factor.expand(rows)
    tile_rows, tile_columns = row_tile(width, max(elements, 512), elements)
    _scale_rows[(ceil_div(rows, tile_rows) * ceil_div(width, tile_columns),)](
        matrix, factor, factor.stride(0), out, rows, width, tile_rows, tile_columns
    )
    return out


def add_column_sums(tile: Tensor, factor: Tensor | None, out: Tensor) -> None:
    """`out += factor @ tile`, in fp32."""
    rows, width = tile.shape
    _add_column_sums[(ceil_div(width, 64),)](tile, tile.stride(0), factor, out, rows, width, 128, 64, num_warps=8)


def multiply(left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> None:
    """`out = left @ right`, or `out += left @ right`, by the vendor's library. `out` may be fp32 for 16-bit operands."""
    if out.dtype == left.dtype:
        torch.addmm(out, left, right, beta=int(add), out=out)
    elif left.is_cuda:
        torch.addmm(out, left, right, beta=int(add), out=out, out_dtype=out.dtype)
    else:  # only CUDA's library gives an fp32 result from 16-bit operands
        torch.addmm(out, left.float(), right.float(), beta=int(add), out=out)


@triton.jit(do_not_specialize=["tokens"])
def _folding(sums, coefficients, factors, entries, tokens, inner, outer, ROWS: tl.constexpr):
    row = span(tl.program_id(0), ROWS)
    live = row < tokens
    _, factor, at_target, _ = logit_slopes(sums, coefficients, row, live)
    if outer is not None:
        bent = tl.load(sums + row * 4, live, 0.0) / outer
        at_target *= tl.maximum(1 - bent * bent, 0.0) * (inner * outer)
    elif inner is not None:
        at_target *= inner
    # A z-loss can cancel the factor. One 2^-90 of the target's slope is as good as none, and can be divided by.
    factor = tl.where(tl.abs(factor) < tl.abs(at_target) * 2.0**-90, at_target * 2.0**-90, factor)
    entry = tl.where(factor == 0, 0.0, at_target / factor).to(entries.dtype.element_ty)
    # The target's term is the row's largest. Letting the factor absorb the entry's rounding keeps it exact.
    factor = tl.where(tl.abs(entry) > 2.0**-100, at_target / entry.to(tl.float32), factor)
    tl.store(factors + row, factor, live)
    tl.store(entries + row, entry, live)


@triton.jit(do_not_specialize=["tokens", "width", "first_class"])
def _fold(
    tile, stride, shifts, pitch, target, sums, entries, tokens, width, first_class,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = span(tl.program_id(0), ROWS)
    live = row < tokens
    label = tl.load(target + row, live, -1) - first_class
    tl.store(tile + row * stride + label, tl.load(entries + row, live), (label >= 0) & (label < width))

    shift = tl.load(sums + row * 4 + 1, live, 0.0)
    moved = shift > tl.maximum(tl.load(sums + row * 4, live, 0.0), LOWEST)
    if tl.max(moved.to(tl.int32)) > 0:  # rare: some logit exceeds the target's by more than the headroom
        for block in range(tl.cdiv(width, COLUMNS)):
            column = span(block, COLUMNS)
            # Rows are padded to whole lines, and a mask that ends on one keeps the accesses wide.
            mask = moved[:, None] & (column < stride)
            rescale = exp(tl.load(shifts + tl.cast(block, tl.int64) * pitch + row, moved, 0.0) - shift)
            values = load_tile(tile, stride, row, column, mask) * rescale[:, None]
            entry = tl.load(entries + row, live, 0.0).to(tl.float32)
            store_tile(tile, stride, row, column, tl.where(column == label[:, None], entry[:, None], values), mask)


@triton.jit(do_not_specialize=["factor_stride", "rows"], do_not_specialize_on_alignment=["factor"])
def _scale_rows(matrix, factor, factor_stride, out, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, mask = tile_positions(rows, width, ROWS, COLUMNS)
    scaled = load_tile(matrix, width, row, column, mask) * tl.load(factor + row * factor_stride, row < rows)[:, None]
    store_tile(out, width, row, column, scaled, mask)


@triton.jit(do_not_specialize=["rows", "width"])
def _add_column_sums(tile, stride, factor, out, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    column = span(tl.program_id(0), COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in tl.range(tl.cdiv(rows, ROWS), num_stages=3):
        row = span(block, ROWS)
        values = load_tile(tile, stride, row, column, (row < rows)[:, None] & (column < stride))
        total += values if factor is None else values * tl.load(factor + row, row < rows, 0.0)[:, None]
    tl.store(out + column, tl.load(out + column, column < width) + tl.sum(total, 0), column < width)
