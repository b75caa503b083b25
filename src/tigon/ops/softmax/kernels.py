"""Softmax and sparsemax. Each subtracts from a row the one `level` that makes its results sum to 1:

    y = exp(x - level)        or        y = max(x - level, 0)

With s the slope of that curve, which is y or else 1 where y > 0:

    d_x = s * (d_y - sum(s * d_y) / sum(s))

Where one y is nearly 1, the mean is nearly its d_y. To avoid that cancellation, its d_y is first subtracted from
the whole row's, which leaves d_x unchanged. That entry's gradient is then a sum over the other y, which underflow in
fp16. So there backward reads x, and computes y again. The causal form keeps y, as PyTorch does.

A row that fits one block is read once. `FORM` says where the rows are:

    "last"      Along the last axis.
    "inner"     Along another. The tensor is a stack of [width, stride] matrices, whose columns are the rows here, so
                that a tile's rows lie side by side in memory.
    "causal"    In a stack of square matrices, and row i ends at column i. The rest is not read, and its results are
                0. So are those of a row that is all -inf, as a padding mask leaves it.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from tigon.runtime.device import Limits, limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import strided_rows
from tigon.runtime.sizes import ceil_div, power_of_two_above, row_tile, warps_to_reduce
from tigon.runtime.triton_utils import LOWEST, exp, span

ABSENT = tl.constexpr(-math.inf)
# A bound on sparsemax's Newton steps, because Intel's compiler rejects a `while` loop. It is never reached: each step
# divides (sum(y) - 1) * (the size of the support) by 4 or more, and that product starts below 2^62.
MOST_STEPS = tl.constexpr(48)


def settings(width: int, inner: int, bytes_read: int, device: Limits) -> tuple[int, int, int]:
    """Returns the rows, columns and warps of a tile.

    `inner` is the product of the axes after the softmax's. `bytes_read` is the sum of the inputs' element sizes.
    """
    whole = width <= device.bare_block and bytes_read <= 4
    rows, columns = row_tile(width, device.max_block // 8, device.bare_block if whole else device.max_block)
    if inner > 1:
        beside = min(power_of_two_above(inner), 32)
        columns = min(columns, max(device.max_block // beside, 1))
        rows = min(max(rows, beside), power_of_two_above(inner))
    return rows, columns, warps_to_reduce(rows * columns, device)


def forward(x: Tensor, axis: int, sparse: bool, causal: bool, dtype: object, y: Tensor) -> None:
    _launch(tigon_softmax_forward, (x,), axis, sparse, causal, y)


def backward(
    d_y: Tensor, saved: Tensor, axis: int, sparse: bool, causal: bool, dtype: object, from_x: bool, d_x: Tensor
) -> None:
    """`saved` is x if `from_x`, and else y."""
    _launch(tigon_softmax_backward, (d_y, saved), axis, sparse, causal, d_x, from_x)


def _launch(
    function: triton.JITFunction, inputs: tuple[Tensor, ...], axis: int, sparse: bool, causal: bool, output: Tensor,
    *constants: object,
) -> None:  # fmt: skip
    if output.numel() == 0:
        return
    shape = output.shape or (1,)
    outer, width, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    rows, columns, warps = settings(width, inner, sum(x.element_size() for x in inputs), limits(output.device))
    matrices: list[object] = []
    for x in (*inputs, output):
        matrices += (x.contiguous(), inner) if inner > 1 else strided_rows(x.reshape(outer, width))
    form = "causal" if causal else "inner" if inner > 1 else "last"
    function[(outer * ceil_div(inner, rows) if inner > 1 else ceil_div(outer, rows),)](
        *matrices, outer, width, sparse, form, width <= columns, rows, columns, *constants, num_warps=warps
    )


@triton.jit
def _place(matrix, stride, start, rows, width, FORM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Pointers to a block of this program's rows, from column `start` on, and their mask."""
    block, column = tl.program_id(0), start + tl.arange(0, COLUMNS)
    if FORM == "inner":
        across = tl.cdiv(stride, ROWS)
        row = span(block % across, ROWS)[:, None]
        pointers, live = matrix + (tl.cast(block // across, tl.int64) * width + column) * stride + row, row < stride
    else:
        row = span(block, ROWS)[:, None]
        pointers, live = matrix + row * stride + column, row < rows
    return pointers, live & (column < width)


@triton.jit
def _load(matrix, stride, start, rows, width, other, FORM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    pointers, mask = _place(matrix, stride, start, rows, width, FORM, ROWS, COLUMNS)
    if FORM == "causal":
        first = (tl.program_id(0).to(tl.int64) * ROWS % width).to(tl.int32)
        last, column = ((first + tl.arange(0, ROWS)) % width)[:, None], start + tl.arange(0, COLUMNS)
        # A mask that ended inside a group of 16 would split the loads into single elements.
        values = tl.load(pointers, mask & (column < (last // 16 + 1) * 16), other)
        values = tl.where(column <= last, values.to(tl.float32), other)
    else:
        values = tl.load(pointers, mask, other).to(tl.float32)
    return values


@triton.jit
def _store(matrix, stride, start, rows, width, values, FORM: tl.constexpr):
    pointers, mask = _place(matrix, stride, start, rows, width, FORM, values.shape[0], values.shape[1])
    tl.store(pointers, values.to(matrix.dtype.element_ty), mask)


@triton.jit
def _total(values):
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _newton_step(x, stride, rows, width, values, peak, level, FORM: tl.constexpr, ONE_BLOCK: tl.constexpr):
    """Returns the level at which the entries above `level` would sum to 1. NaN counts as above, so that it spreads."""
    mass, count = tl.zeros(level.shape, tl.float32), tl.zeros(level.shape, tl.float32)
    for start in range(0, 1 if ONE_BLOCK else width, values.shape[1]):
        block = values
        if not ONE_BLOCK:
            block = _load(x, stride, start, rows, width, ABSENT, FORM, values.shape[0], values.shape[1])
        below = block - peak <= level
        mass, count = mass + _total(tl.where(below, 0.0, block - peak)), count + _total(tl.where(below, 0.0, 1.0))
    # 16-bit values often equal the level, and only an exact quotient keeps them out of the support.
    return tl.where(count > 0, tl.div_rn(mass - 1, count), float("nan"))


@triton.jit
def _sum_powers(
    x, x_stride, rows, width, FORM: tl.constexpr, ONE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Returns each row's maximum and its sum of exp(x - maximum). Then, for a row of one block, x and those powers."""
    values = _load(x, x_stride, 0, rows, width, ABSENT, FORM, ROWS, COLUMNS)
    peak = tl.maximum(tl.max(values, 1, keep_dims=True), LOWEST)
    powers = exp(values - peak)
    total = _total(powers)
    if not ONE_BLOCK:
        for start in range(COLUMNS, width, COLUMNS):
            values = _load(x, x_stride, start, rows, width, ABSENT, FORM, ROWS, COLUMNS)
            higher = tl.maximum(peak, tl.max(values, 1, keep_dims=True))
            total, peak = total * exp(peak - higher) + _total(exp(values - higher)), higher
    return peak, total, values, powers


@kernel(do_not_specialize=["rows"])
def tigon_softmax_forward(
    x, x_stride, y, y_stride, rows, width,
    SPARSE: tl.constexpr, FORM: tl.constexpr, ONE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    peak, total, values, powers = _sum_powers(x, x_stride, rows, width, FORM, ONE_BLOCK, ROWS, COLUMNS)
    if SPARSE:
        # Newton's method, from below. The sum of the results is convex and piecewise linear in the level, so each step
        # only drops entries from the support, and the last is exact. A few steps take the place of a sort.
        level, rising = tl.full((ROWS, 1), -1, tl.float32), 1
        for _ in range(MOST_STEPS):
            if rising > 0:
                next_level = _newton_step(x, x_stride, rows, width, values, peak, level, FORM, ONE_BLOCK)
                rising = tl.max((next_level > level).to(tl.int32))
                level = tl.maximum(level, next_level, tl.PropagateNan.ALL)

    blocks = 1 if ONE_BLOCK else tl.cdiv(width, COLUMNS)
    for step in range(blocks):  # from the end, which is likeliest to be in the cache still
        start = (blocks - 1 - step) * COLUMNS
        if not ONE_BLOCK:
            values = _load(x, x_stride, start, rows, width, ABSENT, FORM, ROWS, COLUMNS)
        if SPARSE:
            result = tl.where(values - peak <= level, 0.0, values - peak - level)
        else:
            result = (powers if ONE_BLOCK else exp(values - peak)) * (1 / total)
        if FORM == "causal":
            result = tl.where(total == 0, 0.0, result)
        _store(y, y_stride, start, rows, width, result, FORM)


@triton.jit
def _load_terms(
    d_y, d_y_stride, saved, stride, start, rows, width, peak, total,
    SPARSE: tl.constexpr, FORM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, FROM_X: tl.constexpr,
):  # fmt: skip
    """Loads the slopes s and the upstream gradient."""
    if FROM_X:
        slopes = exp(_load(saved, stride, start, rows, width, ABSENT, FORM, ROWS, COLUMNS) - peak) * (1 / total)
    else:
        slopes = _load(saved, stride, start, rows, width, 0.0, FORM, ROWS, COLUMNS)
    upstream = _load(d_y, d_y_stride, start, rows, width, 0.0, FORM, ROWS, COLUMNS)
    if SPARSE:  # outside the support the gradient is 0, even if a later log makes the upstream one infinite
        slopes, upstream = tl.where(slopes > 0, 1.0, slopes), tl.where(slopes == 0, 0.0, upstream)
    return slopes, upstream


@triton.jit
def _of_dominant(slopes, upstream):
    """The upstream gradient of an entry that holds most of its row, or 0."""
    return _total(tl.where(slopes > 0.75, upstream, 0.0))


@kernel(do_not_specialize=["rows"])
def tigon_softmax_backward(
    d_y, d_y_stride, saved, stride, d_x, d_x_stride, rows, width,
    SPARSE: tl.constexpr, FORM: tl.constexpr, ONE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FROM_X: tl.constexpr,
):  # fmt: skip
    peak, total = 0.0, 1.0
    if FROM_X:
        peak, total, _, _ = _sum_powers(saved, stride, rows, width, FORM, ONE_BLOCK, ROWS, COLUMNS)
    slopes, upstream = _load_terms(
        d_y, d_y_stride, saved, stride, 0, rows, width, peak, total, SPARSE, FORM, ROWS, COLUMNS, FROM_X
    )
    pivot = 0.0 if SPARSE else _of_dominant(slopes, upstream)
    mean, weight = _total(slopes * (upstream - pivot)), _total(slopes)
    if not ONE_BLOCK:
        for start in range(COLUMNS, width, COLUMNS):
            slopes, upstream = _load_terms(
                d_y, d_y_stride, saved, stride, start, rows, width, peak, total, SPARSE, FORM, ROWS, COLUMNS, FROM_X
            )
            if not SPARSE:
                found = _of_dominant(slopes, upstream)
                pivot, mean = pivot + found, mean - weight * found
            mean, weight = mean + _total(slopes * (upstream - pivot)), weight + _total(slopes)
    if SPARSE:
        mean = tl.div_rn(mean, weight)

    blocks = 1 if ONE_BLOCK else tl.cdiv(width, COLUMNS)
    for step in range(blocks):
        start = (blocks - 1 - step) * COLUMNS
        if not ONE_BLOCK:
            slopes, upstream = _load_terms(
                d_y, d_y_stride, saved, stride, start, rows, width, peak, total, SPARSE, FORM, ROWS, COLUMNS, FROM_X
            )
        result = slopes * (upstream - pivot - mean)
        if FORM == "causal":  # the mean may be NaN
            result = tl.where(slopes == 0, 0.0, result)
        _store(d_x, d_x_stride, start, rows, width, result, FORM)
