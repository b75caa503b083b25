"""Folds the softmax's normaliser into the small operands, so that no pass over the logits is needed.

A folded tile holds E = exp(logit - shift) * slope, and the scores' gradient is `factor[:, None] * E` once the target's
entry has been written into it. So `d_hidden = factor * (E @ weight)` and `d_weight = E.T @ (factor * hidden)`.

The price is one more rounding, of `factor * hidden`. It shows where a few large terms cancel, so what it takes from
each token's heavy terms is given back afterwards: the target's, and that of a rival which has most of the probability.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.cross_entropy.kernels import LOWEST, NO_CLASS, first_largest, load_four, logit_slopes
from tigon.ops.linear_loss.problem import Problem
from tigon.ops.linear_loss.projection import TileSums, squash_of
from tigon.runtime.pieces import exp, load_tile, span, store_tile
from tigon.runtime.sizes import ceil_div


class Folding(NamedTuple):
    factor: Tensor  # [tokens]; the only field that grows with the upstream gradient
    classes: Tensor  # [tokens, 2]: the target and the rival, or -1
    entries: Tensor  # [tokens, 2]: what the tile holds for them

    def rows(self, tokens: slice) -> "Folding":
        return Folding(*[field[tokens] for field in self])


def start(problem: Problem, sums: Tensor) -> Folding:
    """From complete sums, under an upstream gradient of 1. It has no rivals yet."""
    tokens = sums.shape[0]
    found = Folding(
        sums.new_empty(tokens), sums.new_empty(tokens, 2, dtype=torch.int32), problem.hidden.new_empty(tokens, 2)
    )
    _start[(ceil_div(tokens, 128),)](
        sums, problem.coefficients, problem.target, *found, tokens, *squash_of(problem), 128
    )  # fmt: skip
    return found


def finish_tile(sums: Tensor, folding: Folding, first_class: int, tile: Tensor, parts: TileSums) -> None:
    """Writes the targets' entries, brings each row to its final shift, and notes the rivals that lie here."""
    tokens, width = tile.shape
    _finish_tile[(ceil_div(tokens, 16),)](
        tile, tile.stride(0), parts.shifts, parts.rests, parts.shifts.stride(0), sums, folding.classes, folding.entries,
        tokens, width, first_class, 16, parts.columns, 256,
    )  # fmt: skip


def restore_heavy_terms(hidden: Tensor, folding: Folding, d_weight: Tensor) -> None:
    """Adds what they lost to `d_weight`, class by class in a fixed order."""
    if hidden.dtype == torch.float32:
        return
    labels, order = folding.classes.view(-1).sort(stable=True)
    terms, depth = labels.shape[0], hidden.shape[1]
    _restore[(ceil_div(terms, 32), ceil_div(depth, 256))](
        hidden, labels, order, folding.factor, folding.entries, d_weight.view(hidden.dtype), d_weight.element_size(),
        terms, depth, 32, 256, num_warps=8, num_stages=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _start(sums, coefficients, target, factors, classes, entries, tokens, inner, outer, ROWS: tl.constexpr):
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
    pair = row[:, None] * 2 + tl.arange(0, 2)
    tl.store(classes + pair, tl.where(pair % 2 == 0, tl.load(target + row, live)[:, None], -1), live[:, None])
    tl.store(entries + pair, entry[:, None], live[:, None])


@triton.jit(do_not_specialize=["tokens", "width", "first_class"])
def _finish_tile(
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

    # At most one block of a row holds three quarters of its probability. The rival is the largest entry there.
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
    entry, rival = first_largest(values, columns.to(tl.int32), 1)
    tl.store(classes + row * 2 + 1, first_class + rival, found & (entry > 0))
    tl.store(entries + row * 2 + 1, entry, found)

    tl.debug_barrier()
    tl.store(tile + row * stride + label, tl.load(entries + row * 2, live), (label >= 0) & (label < width))


@triton.jit
def _shared_labels(labels, position, terms):
    """Sorted labels, with -1 for those that occur once, and whether each is the first of its run."""
    label = tl.load(labels + position, position < terms, -1)
    follows = tl.load(labels + position - 1, (position > 0) & (position < terms), -1) == label
    leads = tl.load(labels + position + 1, position + 1 < terms, -1) == label
    return tl.where(follows | leads, label, -1), leads & ~follows & (label >= 0)


@triton.jit(do_not_specialize=["element_size", "terms"])
def _restore(
    hidden, labels, order, factors, entries, d_weight, element_size, terms, depth,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program owns the runs of equal labels that start in its block, and follows the last of them to its end."""
    block, column = tl.program_id(0), span(tl.program_id(1), COLUMNS)
    own_label, owns = _shared_labels(labels, span(block, ROWS), terms)
    last_label = tl.max(tl.where(owns, own_label, -1))
    if last_label >= 0:
        stop = block + 1
        while tl.load(labels + stop * ROWS, stop * ROWS < terms, NO_CLASS) <= last_label:
            stop += 1
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(block, stop):
            position = span(step, ROWS)
            label, _ = _shared_labels(labels, position, terms)
            term = tl.load(order + tl.minimum(position, terms - 1))  # a mask here crashes Triton 3.6 for AMD
            exact = load_tile(hidden, depth, term // 2, column, (label >= 0)[:, None] & (column < depth))
            exact *= tl.load(factors + term // 2)[:, None]
            lost = (exact - exact.to(hidden.dtype.element_ty).to(tl.float32)).to(hidden.dtype.element_ty)
            entry = tl.load(entries + term)[None, :]
            total = tl.dot(tl.where(own_label[:, None] == label, entry, tl.zeros_like(entry)), lost, total)
        row, mask = own_label.to(tl.int64), owns[:, None] & (column < depth)
        if element_size == 4:  # decided here, so that a change of schedule compiles nothing
            wide = d_weight.to(tl.pointer_type(tl.float32))
            store_tile(wide, depth, row, column, load_tile(wide, depth, row, column, mask) + total, mask)
        else:
            store_tile(d_weight, depth, row, column, load_tile(d_weight, depth, row, column, mask) + total, mask)
