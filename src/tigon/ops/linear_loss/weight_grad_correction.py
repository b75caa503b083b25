"""Corrects a folded weight gradient for the rounding of `factor * hidden`, where that rounding matters.

In the terms of `folding.py`, the gradient lacks `E.T @ (factor * hidden - round(factor * hidden))`. Adding all of that
would take a fourth matmul, so it is added in two parts:

    heavy terms   A token's entries for its target and its competitor. They are large, and those of different tokens
                  may cancel. There are at most two per token, so they are always corrected.
    light terms   All other entries. They are corrected only while the logits are near zero, as in a head that starts
                  from zero. Otherwise PyTorch's own rounding of the logits loses more.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.cross_entropy.triton_utils import NO_CLASS
from tigon.ops.linear_loss.folding import Folding
from tigon.ops.linear_loss.logits_kernel import IGNORED_LOGIT
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.replay import replayed
from tigon.runtime.sizes import ceil_div
from tigon.runtime.triton_utils import load_tile, span, store_tile

NEAR_ZERO = tl.constexpr(0.25)  # light terms are corrected while the targets' mean absolute logit is below this


def correct_heavy_terms(hidden: Tensor, folding: Folding, d_weight: Tensor) -> None:
    """Adds the heavy terms' rounding errors to `d_weight`, sorted by class so that the order is deterministic."""
    if hidden.dtype == torch.float32:
        return
    labels, order = folding.classes.view(-1).sort(stable=True)
    _add_heavy(hidden, labels, order, folding.factor, folding.entries, folding.errors, d_weight)


@replayed
def _add_heavy(
    hidden: Tensor, labels: Tensor, order: Tensor, factor: Tensor, entries: Tensor, errors: Tensor, d_weight: Tensor
) -> None:
    terms, hidden_size, rows = labels.shape[0], hidden.shape[1], 32 * limits(hidden.device).tile_growth
    wide = d_weight if d_weight.dtype == torch.float32 else factor  # Ascend cannot gather through a cast pointer
    tigon_weight_grad_correction_heavy[(ceil_div(terms, rows), ceil_div(hidden_size, 256))](
        hidden, labels, order, factor, entries, errors, d_weight.view(hidden.dtype), wide,
        d_weight.element_size(), terms, hidden_size, rows, 256, num_warps=8, num_stages=1,
    )  # fmt: skip


def correct_light_terms(
    hidden: Tensor, sums: Tensor, folding: Folding, first_class: int, tile: Tensor, weight_sum: Tensor
) -> None:
    """Corrects `weight_sum` after a tile's weight-gradient matmul. The kernel exits unless logits are near zero."""
    if hidden.dtype != torch.float32:
        _add_light(hidden, sums, folding.factor, folding.classes, first_class, tile, weight_sum)


@replayed
def _add_light(
    hidden: Tensor, sums: Tensor, factor: Tensor, classes: Tensor, first_class: int, tile: Tensor, weight_sum: Tensor
) -> None:
    tigon_weight_grad_correction_light[(limits(hidden.device).processors,)](
        tile, tile.stride(0), hidden, sums, factor, classes, weight_sum.view(hidden.dtype),
        weight_sum.element_size(), *tile.shape, hidden.shape[1], first_class, 128, 64, 32, num_warps=8, num_stages=2,
    )  # fmt: skip


@triton.jit
def _add_rows(matrix, hidden_size, row, column, values, mask):
    store_tile(matrix, hidden_size, row, column, load_tile(matrix, hidden_size, row, column, mask) + values, mask)


@kernel(do_not_specialize=["element_size", "terms"])
def tigon_weight_grad_correction_heavy(
    hidden, labels, order, factors, entries, errors, d_weight, wide_d_weight, element_size, terms, hidden_size,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program owns the runs of equal labels that start in its block, and follows the last of them to its end."""
    block, column = tl.program_id(0), span(tl.program_id(1), COLUMNS)
    own = span(block, ROWS)
    own_label = tl.load(labels + own, own < terms, -1)
    owns = (own_label >= 0) & (own_label != tl.load(labels + own - 1, (own > 0) & (own < terms), -1))
    last_label = tl.max(tl.where(owns, own_label, -1))
    if last_label >= 0:
        stop = block + 1
        while tl.load(labels + stop * ROWS, stop * ROWS < terms, NO_CLASS) <= last_label:
            stop += 1
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(block, stop):
            position = span(step, ROWS)
            label = tl.load(labels + position, position < terms, -1)
            term = tl.load(order + tl.minimum(position, terms - 1))  # a mask here crashes Triton 3.6 for AMD
            wanted = (label >= 0) & (label <= last_label)
            exact = load_tile(hidden, hidden_size, term // 2, column, wanted[:, None] & (column < hidden_size))
            exact *= tl.load(factors + term // 2)[:, None]
            lost = exact - exact.to(hidden.dtype.element_ty).to(tl.float32)
            lost += exact * tl.where(term % 2 == 0, tl.load(errors + term // 2), 0.0)[:, None]
            entry = tl.load(entries + term)[None, :]
            entry = tl.where(own_label[:, None] == label, entry, tl.zeros_like(entry))
            total = tl.dot(entry, lost.to(hidden.dtype.element_ty), total)
        row, mask = own_label.to(tl.int64), owns[:, None] & (column < hidden_size)
        if element_size == 4:  # decided here, so that a change of schedule compiles nothing
            _add_rows(wide_d_weight, hidden_size, row, column, total, mask)
        else:
            _add_rows(d_weight, hidden_size, row, column, total, mask)


@triton.jit
def _logits_are_near_zero(sums, tokens):
    excess = tl.zeros((2048,), tl.float32)
    for block in range(tl.cdiv(tokens, 2048)):
        token = span(block, 2048)
        logit = tl.load(sums + token * 4, token < tokens, IGNORED_LOGIT)
        excess += tl.where(logit < IGNORED_LOGIT, tl.abs(logit) - NEAR_ZERO, 0.0)
    return tl.sum(excess) < 0


@kernel(do_not_specialize=["element_size", "tokens", "width", "first_class"])
def tigon_weight_grad_correction_light(
    tile, stride, hidden, sums, factors, classes, weight_sum, element_size, tokens, width, hidden_size, first_class,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """Adds the correction to an fp32 `weight_sum`. A 16-bit one is already rounded, so it is recomputed whole."""
    across = tl.cdiv(hidden_size, COLUMNS)
    jobs = tl.where(_logits_are_near_zero(sums, tokens), tl.cdiv(width, ROWS) * across, 0)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        row, column = span(job // across, ROWS), span(job % across, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(tokens, TOKENS)):
            token = span(step, TOKENS)
            live = token < tokens
            entry = tl.load(tile + row[:, None] + token * stride, (row < stride)[:, None] & live, 0.0)
            exact = load_tile(hidden, hidden_size, token, column, live[:, None] & (column < hidden_size))
            exact *= tl.load(factors + token, live, 0.0)[:, None]
            rounded = exact.to(entry.dtype)
            total = tl.dot(entry, tl.where(element_size == 4, tl.zeros_like(rounded), rounded), total)
            label = (first_class + row).to(tl.int32)[:, None]
            heavy = (label == tl.load(classes + token * 2, live, -1)) | (
                label == tl.load(classes + token * 2 + 1, live, -1)
            )
            lost = (exact - rounded.to(tl.float32)).to(entry.dtype)
            total = tl.dot(tl.where(heavy, tl.zeros_like(entry), entry), lost, total)
        mask = (row < width)[:, None] & (column < hidden_size)
        if element_size == 4:
            _add_rows(weight_sum.to(tl.pointer_type(tl.float32)), hidden_size, row, column, total, mask)
        else:
            store_tile(weight_sum, hidden_size, row, column, total, mask)
