"""Cross-entropy kernels: one read of the logits forward, one read and one write backward.

`objective.py` defines `sums` and `coefficients`. The linear losses share `write_gradient`.
"""

import triton.language as tl
from torch import Tensor

from tigon.ops.cross_entropy.token_kernels import write_loss
from tigon.ops.cross_entropy.triton_utils import (
    Softcap,
    apply_softcap,
    first_largest,
    load_class_weights,
    logit_slopes,
    store_sums,
    tile_settings,
)
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import as_rows
from tigon.runtime.sizes import ceil_div
from tigon.runtime.triton_utils import LOWEST, exp, load_tile, span, store_tile, tile_positions


def forward(
    logits: Tensor,
    target: Tensor,
    coefficients: Tensor,
    class_weight: Tensor | None,
    smoothed: bool,
    softcap: float | None,
    summed: bool,
    predict: bool,
    loss: Tensor,
    sums: Tensor,
    predicted: Tensor | None,
) -> None:
    logits = as_rows(logits)
    rows, classes = logits.shape
    tile_rows, tile_columns, warps = tile_settings(classes, limits(logits.device))
    if rows:
        tigon_cross_entropy_forward[(ceil_div(rows, tile_rows),)](
            logits, logits.stride(0), target, class_weight, sums, predicted, rows, classes,
            *Softcap.of(softcap), smoothed, tile_rows, tile_columns, num_warps=warps,
        )  # fmt: skip
    write_loss(sums, coefficients, target, summed, loss)


def backward(
    d_loss: Tensor,
    logits: Tensor,
    target: Tensor,
    coefficients: Tensor,
    class_weight: Tensor | None,
    sums: Tensor,
    smoothed: bool,
    softcap: float | None,
    d_logits: Tensor,
) -> None:
    if logits.numel():
        write_gradient(
            as_rows(logits), as_rows(d_logits), 0, target, coefficients, sums, d_loss,
            class_weight, smoothed, Softcap.of(softcap),
        )  # fmt: skip


def write_gradient(
    scores: Tensor,
    gradient: Tensor,
    first_class: int,
    target: Tensor,
    coefficients: Tensor,
    sums: Tensor,
    upstream: Tensor,
    class_weight: Tensor | None,
    smoothed: bool,
    transform: Softcap,
) -> None:
    """Writes the gradient of `scores`, the raw scores of the classes from `first_class` on. It may work in place."""
    rows, width = scores.shape
    upstream = upstream.expand(rows)
    tile_rows, tile_columns, warps = tile_settings(first_class + width, limits(scores.device))
    tigon_cross_entropy_backward[(ceil_div(rows, tile_rows) * ceil_div(width, tile_columns),)](
        scores, scores.stride(0), gradient, gradient.stride(0), target, coefficients, sums,
        upstream, upstream.stride(0), class_weight, rows, width, first_class,
        *transform, smoothed, tile_rows, tile_columns, num_warps=warps, enable_fp_fusion=transform.may_fuse,
    )  # fmt: skip


@kernel(do_not_specialize=["rows"])
def tigon_cross_entropy_forward(
    scores, stride, target, class_weight, sums, predicted, rows, classes, inner, outer,
    SMOOTHED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = span(tl.program_id(0), ROWS)
    label = tl.load(target + row, row < rows, -1).to(tl.int32)
    scored = label >= 0  # the logits of an ignored token are never read
    target_logit = apply_softcap(tl.load(scores + row * stride + label, scored, 0.0).to(tl.float32), inner, outer)[0]
    shift = tl.maximum(target_logit, LOWEST)
    rest, logit_sum = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    best, best_class = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.int32)

    for start in range(0, classes, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        mask = scored[:, None] & (column < classes)
        logits = apply_softcap(load_tile(scores, stride, row, column, mask), inner, outer)[0]
        if SMOOTHED:
            logit_sum += tl.sum(logits * load_class_weights(class_weight, column, column < classes), 1)
        logits = tl.where(column < classes, logits, -float("inf"))
        if predicted is None:
            largest = tl.max(logits, 1)
        else:
            largest, largest_class = first_largest(logits, column[None, :], 1)
            best_class = tl.where(largest > best, largest_class, best_class)
            best = tl.maximum(best, largest)
        new_shift = tl.maximum(shift, largest)
        others = tl.where(column == label[:, None], 0.0, exp(logits - new_shift[:, None]))
        rest = rest * exp(shift - new_shift) + tl.sum(others, 1)
        shift = new_shift

    store_sums(sums, row, row < rows, target_logit, shift, rest, logit_sum)
    if predicted is not None:
        tl.store(predicted + row, best_class, row < rows)


@kernel(do_not_specialize=["upstream_stride", "rows", "first_class"], do_not_specialize_on_alignment=["upstream"])
def tigon_cross_entropy_backward(
    scores, stride, gradient, gradient_stride, target, coefficients, sums, upstream, upstream_stride, class_weight,
    rows, width, first_class, inner, outer, SMOOTHED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_positions(rows, width, ROWS, COLUMNS)
    label = tl.load(target + row, row < rows, -1)
    scored = label >= 0
    shift, per_exp, at_target, per_weight = logit_slopes(sums, coefficients, row, scored)
    logits, slope = apply_softcap(load_tile(scores, stride, row, column, mask & scored[:, None]), inner, outer)
    is_target = column.to(tl.int32) == (label - first_class).to(tl.int32)[:, None]
    d_logits = tl.where(is_target, at_target[:, None], per_exp[:, None] * exp(logits - shift[:, None]))
    if SMOOTHED:
        d_logits += per_weight[:, None] * load_class_weights(class_weight, first_class + column, column < width)
    factor = tl.load(upstream + row * upstream_stride, scored, 0.0)
    store_tile(gradient, gradient_stride, row, column, d_logits * slope * factor[:, None], mask)
