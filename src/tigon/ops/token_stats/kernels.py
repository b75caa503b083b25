"""The two passes over a tile of scores: one read for the sums, and one read and one write for the gradient.

`sums.py` has the formulas. A tile may be wider than its `classes`, since padded rows keep the loads vectorised at any
number of classes.
"""

import triton.language as tl
from torch import Tensor

from tigon.ops.cross_entropy.triton_utils import Softcap, add_to_excess, apply_softcap, first_largest, tile_settings
from tigon.ops.token_stats import sums as definition
from tigon.ops.token_stats.sums import Reduced, Request, Slopes
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.sizes import ceil_div
from tigon.runtime.triton_utils import exp, load_tile, span, store_tile, tile_positions

FIELDS, VANISHED = tl.constexpr(definition.FIELDS), tl.constexpr(definition.VANISHED)
_IDS = 64  # ids gathered at a time


def read(request: Request, found: Reduced, scores: Tensor, classes: slice, predicted: Tensor | None = None) -> None:
    """Adds the tile to `found`. Every schedule cuts at multiples of `COLUMNS`, so the order of the sums is fixed."""
    rows, extent = scores.shape
    tile_rows, tile_columns, warps = tile_settings(classes.stop, limits(scores.device))
    transform = Softcap.of(request.softcap, request.scale, request.temperature)
    tigon_token_stats_forward[(ceil_div(rows, tile_rows),)](
        scores, scores.stride(0), request.ids, *found, predicted, rows, extent, classes.stop - classes.start,
        classes.start, request.ids.shape[1], *transform, request.moment, request.squares, request.logit_sum,
        tile_rows, tile_columns, min(_IDS, tile_columns), num_warps=warps, enable_fp_fusion=transform.may_fuse,
    )  # fmt: skip


def write_gradient(request: Request, slopes: Slopes, scores: Tensor, classes: slice, gradient: Tensor) -> None:
    """Writes the gradient of a tile of scores. It may work in place."""
    (rows, extent), listed = scores.shape, slopes.ids.shape[1]
    tile_rows, tile_columns, warps = tile_settings(classes.stop, limits(scores.device))
    transform = Softcap.of(request.softcap, request.scale, request.temperature)
    tigon_token_stats_backward[(ceil_div(rows, tile_rows) * ceil_div(extent, tile_columns),)](
        scores, scores.stride(0), gradient, gradient.stride(0), slopes.dense, slopes.line, rows, extent,
        slopes.dense.shape[1], *transform, tile_rows, tile_columns,
        num_warps=warps, enable_fp_fusion=transform.may_fuse,
    )  # fmt: skip
    tigon_token_stats_backward_ids[(ceil_div(rows * listed, 512),)](
        gradient, gradient.stride(0), slopes.ids, slopes.at_ids, rows, listed, classes.stop - classes.start,
        classes.start, 512,
    )  # fmt: skip


@kernel(
    do_not_specialize=["rows", "width", "first_class", "listed"],
    do_not_specialize_on_alignment=["ids", "sums", "picked", "predicted"],
)
def tigon_token_stats_forward(
    scores, stride, ids, sums, picked, predicted, rows, extent, width, first_class, listed, inner, outer,
    MOMENT: tl.constexpr, SQUARES: tl.constexpr, LOGIT_SUM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, IDS: tl.constexpr,
):  # fmt: skip
    row = span(tl.program_id(0), ROWS)
    scored = tl.load(ids + row * listed, row < rows, -1) >= 0  # an ignored token's scores are never read
    at = sums + row * FIELDS
    shift, rest, moment = tl.load(at, scored, 0.0), tl.load(at + 1, scored, 0.0), tl.load(at + 2, scored, 0.0)
    squares, logit_sum = tl.load(at + 3, scored, 0.0), tl.load(at + 4, scored, 0.0)
    best_class = tl.zeros((ROWS,), tl.int32)

    for start in range(0, extent, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        logits = apply_softcap(
            load_tile(scores, stride, row, column, scored[:, None] & (column < extent)), inner, outer
        )[0]
        if LOGIT_SUM:
            logit_sum += tl.sum(tl.where(column < width, logits, 0.0), 1)
        logits = tl.where(column < width, logits, -float("inf"))
        if predicted is None:
            largest = tl.max(logits, 1)
        else:
            largest, largest_class = first_largest(logits, column[None, :], 1)
            best_class = tl.where(largest > shift, largest_class, best_class)
        new_shift = tl.maximum(shift, largest)
        step, t = tl.maximum(shift - new_shift, VANISHED), logits - new_shift[:, None]
        shrink, powers = exp(step), exp(t)
        if MOMENT:
            moment = (moment + (1 + rest) * step) * shrink + tl.sum(powers * tl.maximum(t, VANISHED), 1)
        if SQUARES:
            squares = add_to_excess(squares, shrink * shrink, powers * powers, largest, shift)
        rest, shift = add_to_excess(rest, shrink, powers, largest, shift), new_shift

    for block in range(tl.cdiv(listed, IDS)):
        place = span(block, IDS)
        entry = row[:, None] * listed + place
        wanted = tl.load(ids + entry, scored[:, None] & (place < listed), -1) - first_class
        here = (wanted >= 0) & (wanted < width)
        score = tl.load(scores + row[:, None] * stride + wanted, here, 0.0).to(tl.float32)
        tl.store(picked + entry, apply_softcap(score, inner, outer)[0], here)

    tl.debug_barrier()  # every thread has read the sums that some now overwrite
    tl.store(at, shift, scored)
    tl.store(at + 1, rest, scored)
    tl.store(at + 2, moment, scored)
    tl.store(at + 3, squares, scored)
    tl.store(at + 4, logit_sum, scored)
    if predicted is not None:
        tl.store(predicted + row, best_class, row < rows)


@kernel(do_not_specialize=["rows", "listed"], do_not_specialize_on_alignment=["ids", "line"])
def tigon_token_stats_backward(
    scores, stride, gradient, gradient_stride, ids, line, rows, extent, listed, inner, outer,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_positions(rows, extent, ROWS, COLUMNS)
    scored = tl.load(ids + row * listed, row < rows, -1) >= 0
    at, live = line + row[:, None] * 3, (row < rows)[:, None]
    shift, constant, linear = tl.load(at, live, 0.0), tl.load(at + 1, live, 0.0), tl.load(at + 2, live, 0.0)
    logits, slope = apply_softcap(load_tile(scores, stride, row, column, mask & scored[:, None]), inner, outer)
    t = logits - shift
    d_logits = exp(t) * (constant + linear * tl.maximum(t, VANISHED))
    store_tile(gradient, gradient_stride, row, column, d_logits * slope, mask)


@kernel(do_not_specialize=["rows", "listed", "width", "first_class"], do_not_specialize_on_alignment=["ids", "values"])
def tigon_token_stats_backward_ids(
    gradient, stride, ids, values, rows, listed, width, first_class, ENTRIES: tl.constexpr
):
    entry = span(tl.program_id(0), ENTRIES)
    row = entry // listed
    column = tl.load(ids + entry, row < rows, -1) - first_class
    here = (column >= 0) & (column < width)
    tl.store(gradient + row * stride + column, tl.load(values + entry, here).to(gradient.dtype.element_ty), here)
