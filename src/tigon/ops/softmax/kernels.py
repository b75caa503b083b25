"""Softmax and sparsemax. Each lowers a row by the level at which its results sum to 1:

    y = exp(x - level)        or        y = max(x - level, 0)

With s the slope of that curve, which is y or else 1 where y > 0:

    d_x = s * (d_y - sum(s * d_y) / sum(s))

A row that fits one block is read once. Under `INNER` the axis is not the last: the tensor is a stack of
[width, stride] matrices, whose columns are the rows here, so that a tile's rows lie side by side in memory.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.cross_entropy.kernels import LOWEST
from tigon.runtime.device import Limits, limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import as_rows
from tigon.runtime.pieces import exp, span
from tigon.runtime.sizes import ceil_div, power_of_two_above, row_tile, warps_for

ABSENT = tl.constexpr(-math.inf)


class Settings(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int  # above 1, a program a processor walks the rows, and loads ahead


def settings(width: int, inner: int, bytes_read: int, device: Limits) -> Settings:
    """`inner` elements follow each along the axis, and `bytes_read` is for one element of every input together."""
    rows, columns = row_tile(width, device.max_block // 8, device.max_block)
    if inner > 1:
        beside = min(power_of_two_above(inner), 32)
        columns = min(columns, max(device.max_block // beside, 1))
        rows = min(max(rows, beside), power_of_two_above(inner))
    elif width > columns:  # it is read twice whatever the block, and small ones leave room for more programs
        columns //= 4
    # A processor has registers for only one or two tiles of the largest size, too few to hide each other's loads.
    stages = 1
    if rows * columns == device.max_block and width <= columns:
        stages = min(device.shared_memory // (rows * columns * bytes_read + 4096), 3)
    return Settings(rows, columns, warps_for(rows * columns, 16, device), max(stages, 1))


def forward(x: Tensor, axis: int, sparse: bool, dtype: object, y: Tensor) -> None:
    _launch(_forward, (x,), axis, sparse, y)


def backward(d_y: Tensor, y: Tensor, axis: int, sparse: bool, dtype: object, d_x: Tensor) -> None:
    _launch(_backward, (d_y, y), axis, sparse, d_x)


def _launch(function: triton.JITFunction, inputs: tuple[Tensor, ...], axis: int, sparse: bool, output: Tensor) -> None:
    if output.numel() == 0:
        return
    shape, device = output.shape or (1,), limits(output.device)
    outer, width, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    tile = settings(width, inner, sum(x.element_size() for x in inputs), device)
    matrices: list[object] = []
    for x in (*inputs, output):
        if inner > 1 or x.is_contiguous():
            matrices += x.contiguous(), inner if inner > 1 else width
        else:
            matrices += (x := as_rows(x.reshape(outer, width))), x.stride(0)
    blocks = outer * ceil_div(inner, tile.rows) if inner > 1 else ceil_div(outer, tile.rows)
    walkers = blocks if tile.stages == 1 else min(blocks, device.processors)
    function[(walkers,)](
        *matrices, outer, blocks, walkers, width,
        sparse, inner > 1, width <= tile.columns, tile.rows, tile.columns, tile.stages, num_warps=tile.warps,
    )  # fmt: skip


@triton.jit
def _place(
    matrix, stride, block, start, rows, width, INNER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):  # fmt: skip
    """Pointers to a block's columns from `start` on, and their mask."""
    column = start + tl.arange(0, COLUMNS)
    if INNER:
        across = tl.cdiv(stride, ROWS)
        row = span(block % across, ROWS)[:, None]
        pointers, live = matrix + (tl.cast(block // across, tl.int64) * width + column) * stride + row, row < stride
    else:
        row = span(block, ROWS)[:, None]
        pointers, live = matrix + row * stride + column, row < rows
    return pointers, live & (column < width)


@triton.jit
def _load(
    matrix, stride, block, start, rows, width, other, INNER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):  # fmt: skip
    pointers, mask = _place(matrix, stride, block, start, rows, width, INNER, ROWS, COLUMNS)
    return tl.load(pointers, mask, other).to(tl.float32)


@triton.jit
def _store(matrix, stride, block, start, rows, width, values, INNER: tl.constexpr):
    pointers, mask = _place(matrix, stride, block, start, rows, width, INNER, values.shape[0], values.shape[1])
    tl.store(pointers, values.to(matrix.dtype.element_ty), mask)


@triton.jit
def _above(values, level):
    """The sum and the count of what lies above the level. NaN does, so that it spreads."""
    below = values <= level
    return _total(tl.where(below, 0.0, values)), _total(tl.where(below, 0.0, 1.0))


@triton.jit
def _total(values):
    return tl.sum(values, 1, keep_dims=True)


@kernel(do_not_specialize=["rows", "blocks", "walkers"])
def _forward(
    x, x_stride, y, y_stride, rows, blocks, walkers, width,
    SPARSE: tl.constexpr, INNER: tl.constexpr, ONE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    for block in tl.range(tl.program_id(0), blocks, walkers, num_stages=STAGES):
        values = _load(x, x_stride, block, 0, rows, width, ABSENT, INNER, ROWS, COLUMNS)
        peak = tl.maximum(tl.max(values, 1, keep_dims=True), LOWEST)
        powers = exp(values - peak)
        total = _total(powers)
        if not ONE_BLOCK:
            for start in range(COLUMNS, width, COLUMNS):
                more = _load(x, x_stride, block, start, rows, width, ABSENT, INNER, ROWS, COLUMNS)
                higher = tl.maximum(peak, tl.max(more, 1, keep_dims=True))
                total, peak = total * exp(peak - higher) + _total(exp(more - higher)), higher

        if SPARSE:
            # Newton's method, from below. The sum of the results is convex and piecewise linear in the level, so each
            # step only drops entries from the support, and the last is exact. A few steps take the place of a sort.
            level, rising = tl.full((ROWS, 1), -1, tl.float32), 1
            while rising > 0:
                mass, count = _above(values - peak, level)
                if not ONE_BLOCK:
                    for start in range(COLUMNS, width, COLUMNS):
                        more = _load(x, x_stride, block, start, rows, width, ABSENT, INNER, ROWS, COLUMNS)
                        more_mass, more_count = _above(more - peak, level)
                        mass, count = mass + more_mass, count + more_count
                # 16-bit values often equal the level, and only an exact quotient keeps them out of the support.
                next_level = tl.where(count > 0, tl.div_rn(mass - 1, count), float("nan"))
                rising = tl.max((next_level > level).to(tl.int32))
                level = tl.maximum(level, next_level, tl.PropagateNan.ALL)

        for start in range(0, COLUMNS if ONE_BLOCK else width, COLUMNS):
            if not ONE_BLOCK:
                values = _load(x, x_stride, block, start, rows, width, ABSENT, INNER, ROWS, COLUMNS)
                powers = exp(values - peak)
            result = tl.where(values - peak <= level, 0.0, values - peak - level) if SPARSE else powers * (1 / total)
            _store(y, y_stride, block, start, rows, width, result, INNER)


@triton.jit
def _load_slopes(
    y, stride, block, start, rows, width,
    SPARSE: tl.constexpr, INNER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    results = _load(y, stride, block, start, rows, width, 0.0, INNER, ROWS, COLUMNS)
    return tl.where(results > 0, 1.0, results) if SPARSE else results


@triton.jit
def _sloped(slopes, values, SPARSE: tl.constexpr):
    """Outside the support nothing passes, not even the infinity that a logarithm of the zeros sends back."""
    return tl.where(slopes == 0, 0.0, slopes * values) if SPARSE else slopes * values


@kernel(do_not_specialize=["rows", "blocks", "walkers"])
def _backward(
    d_y, d_y_stride, y, y_stride, d_x, d_x_stride, rows, blocks, walkers, width,
    SPARSE: tl.constexpr, INNER: tl.constexpr, ONE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    for block in tl.range(tl.program_id(0), blocks, walkers, num_stages=STAGES):
        slopes = _load_slopes(y, y_stride, block, 0, rows, width, SPARSE, INNER, ROWS, COLUMNS)
        upstream = _load(d_y, d_y_stride, block, 0, rows, width, 0.0, INNER, ROWS, COLUMNS)
        products, weights = _sloped(slopes, upstream, SPARSE), slopes
        if not ONE_BLOCK:
            for start in range(COLUMNS, width, COLUMNS):
                slopes = _load_slopes(y, y_stride, block, start, rows, width, SPARSE, INNER, ROWS, COLUMNS)
                upstream = _load(d_y, d_y_stride, block, start, rows, width, 0.0, INNER, ROWS, COLUMNS)
                products, weights = products + _sloped(slopes, upstream, SPARSE), weights + slopes
        mean = _total(products) / _total(weights) if SPARSE else _total(products)

        for start in range(0, COLUMNS if ONE_BLOCK else width, COLUMNS):
            if not ONE_BLOCK:
                slopes = _load_slopes(y, y_stride, block, start, rows, width, SPARSE, INNER, ROWS, COLUMNS)
                upstream = _load(d_y, d_y_stride, block, start, rows, width, 0.0, INNER, ROWS, COLUMNS)
            _store(d_x, d_x_stride, block, start, rows, width, _sloped(slopes, upstream - mean, SPARSE), INNER)
