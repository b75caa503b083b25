"""PolyNorm's kernels, on the norms' tiles.

With r_k the inverse rms of x^k, w_k its weight, a_k = w_k * r_k and s_k = r_k * sum(d_y * x^k):

    y = sum of a_k * x^k + bias        d_x = sum of k * a_k * x^(k - 1) * (d_y - x^k * r_k * s_k / width)

and d_w_k is the sum of s_k over the rows. So a row needs three sums each way, and the rest is two polynomials.
A row whose sixth powers would leave fp32's range is first scaled by a power of two, and its `eps` with it.
"""

import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.norm.column_sums import sum_columns
from tigon.ops.norm.settings import forward_settings, persistent_settings
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import strided_rows, zero
from tigon.runtime.sizes import ceil_div, row_tile
from tigon.runtime.triton_utils import load_tile, span, store_tile


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, y: Tensor, inverse_rms: Tensor) -> None:
    if x.numel() == 0:
        zero(inverse_rms)
        return
    rows, width = inverse_rms.numel() // 4, x.shape[-1]
    tile = forward_settings(width, limits(x.device))
    tigon_poly_norm_forward[(ceil_div(rows, tile.rows),)](
        *strided_rows(x), weight.contiguous(), bias, y, inverse_rms, rows, width, eps,
        width <= tile.columns, tile.rows, tile.columns, num_warps=tile.warps,
    )  # fmt: skip


def backward(
    d_y: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor,
    x_dtype: object, weight_dtype: object, bias_dtype: object,
    d_x: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    if x.numel() == 0:
        zero(d_weight, d_bias)
        return
    rows, width, device = inverse_rms.numel() // 4, x.shape[-1], limits(x.device)
    shape = row_tile(width, device.max_block // 2, device.max_block)
    tile = persistent_settings(*shape, shape[0] * shape[1], d_y.element_size() + x.element_size(), device)
    workers = min(ceil_div(rows, tile.rows), device.processors)
    weight_sums = None if d_weight is None else inverse_rms.new_empty((workers, 3))
    bias_sums = None if d_bias is None else inverse_rms.new_empty(workers)
    tigon_poly_norm_backward[(workers,)](
        *strided_rows(d_y), *strided_rows(x), weight.contiguous(), inverse_rms, d_x, weight_sums, bias_sums,
        rows, width, workers, width <= tile.columns, tile.rows, tile.columns, tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    sum_columns(weight_sums, d_weight, None, None, workers, 3, device)
    sum_columns(bias_sums, d_bias, None, None, workers, 1, device)


@triton.jit
def _powers(factor, base):
    """The row sums of `factor * base^k` for k = 3, 2 and 1, which is the weights' order."""
    first = factor * base
    second = first * base
    return tl.sum(second * base, 1), tl.sum(second, 1), tl.sum(first, 1)


@triton.jit
def _scale_to_one(x, stride, row, live, width, COLUMNS: tl.constexpr):
    """The power of two that brings each row's largest entry near 1, or 1 for a row of zeros."""
    largest = tl.zeros(row.shape, tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        largest = tl.maximum(largest, tl.max(tl.abs(load_tile(x, stride, row, column, live & (column < width))), 1))
    exponent = tl.minimum(largest.to(tl.int32, bitcast=True) >> 23, 253)
    return tl.where(largest > 0, ((254 - exponent) << 23).to(tl.float32, bitcast=True), 1.0)


@triton.jit
def _load_weights(weight):
    return tl.load(weight).to(tl.float32), tl.load(weight + 1).to(tl.float32), tl.load(weight + 2).to(tl.float32)


@triton.jit
def _load_block(x, stride, row, live, start, width, scale, COLUMNS: tl.constexpr):
    """A block of columns in fp32, times each row's `scale` if there is one."""
    column = start + tl.arange(0, COLUMNS)
    values = load_tile(x, stride, row, column, live & (column < width))
    return values if scale is None else values * scale[:, None]


@triton.jit
def _sum_powers(x, stride, row, live, width, scale, ONE_BLOCK: tl.constexpr, COLUMNS: tl.constexpr):
    """The last block read, and the row sums of the three powers' squares."""
    values = _load_block(x, stride, row, live, 0, width, scale, COLUMNS)
    sum_3, sum_2, sum_1 = _powers(1.0, values * values)
    if not ONE_BLOCK:
        for start in range(COLUMNS, width, COLUMNS):
            values = _load_block(x, stride, row, live, start, width, scale, COLUMNS)
            more_3, more_2, more_1 = _powers(1.0, values * values)
            sum_3, sum_2, sum_1 = sum_3 + more_3, sum_2 + more_2, sum_1 + more_1
    return values, sum_3, sum_2, sum_1


@triton.jit
def _write_rows(
    x, stride, weight, bias, y, inverse_rms, row, rows, width, eps, scale, values, sum_3, sum_2, sum_1,
    ONE_BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    factor = 1.0 if scale is None else scale
    eps_1 = factor * eps * factor
    eps_2 = eps_1 * factor * factor
    r_1, r_2 = tl.rsqrt(sum_1 / width + eps_1), tl.rsqrt(sum_2 / width + eps_2)
    r_3 = tl.rsqrt(sum_3 / width + eps_2 * factor * factor)
    tl.store(inverse_rms + row * 4, r_3, row < rows)
    tl.store(inverse_rms + row * 4 + 1, r_2, row < rows)
    tl.store(inverse_rms + row * 4 + 2, r_1, row < rows)
    tl.store(inverse_rms + row * 4 + 3, factor, row < rows)

    w_3, w_2, w_1 = _load_weights(weight)
    a_3, a_2, a_1 = (w_3 * r_3)[:, None], (w_2 * r_2)[:, None], (w_1 * r_1)[:, None]
    live, lane = (row < rows)[:, None], tl.arange(0, COLUMNS)
    for start in range(0, COLUMNS if ONE_BLOCK else width, COLUMNS):
        if not ONE_BLOCK:
            values = _load_block(x, stride, row, live, start, width, scale, COLUMNS)
        result = ((a_3 * values + a_2) * values + a_1) * values
        if bias is not None:
            result += tl.load(bias).to(tl.float32)
        store_tile(y, width, row, start + lane, result, live & (start + lane < width))


@kernel(do_not_specialize=["rows"])
def tigon_poly_norm_forward(
    x, stride, weight, bias, y, inverse_rms, rows, width, eps,
    ONE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = span(tl.program_id(0), ROWS)
    live = (row < rows)[:, None]
    values, sum_3, sum_2, sum_1 = _sum_powers(x, stride, row, live, width, None, ONE_BLOCK, COLUMNS)
    sixth = sum_3 / width + eps
    outside = (sixth > 2.0**80) | (sixth < 2.0**-80)
    if tl.max(outside.to(tl.int32), 0) == 0:
        _write_rows(
            x, stride, weight, bias, y, inverse_rms, row, rows, width, eps, None, values, sum_3, sum_2, sum_1,
            ONE_BLOCK, COLUMNS,
        )  # fmt: skip
    else:  # it keeps no block, so that it needs no more registers
        scale = tl.where(outside, _scale_to_one(x, stride, row, live, width, COLUMNS), 1.0)
        values, sum_3, sum_2, sum_1 = _sum_powers(x, stride, row, live, width, scale, False, COLUMNS)
        _write_rows(
            x, stride, weight, bias, y, inverse_rms, row, rows, width, eps, scale, values, sum_3, sum_2, sum_1,
            False, COLUMNS,
        )  # fmt: skip


@kernel(do_not_specialize=["rows", "workers"])
def tigon_poly_norm_backward(
    d_y, d_y_stride, x, x_stride, weight, inverse_rms, d_x, weight_sums, bias_sums, rows, width, workers,
    ONE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    worker, lane = tl.program_id(0), tl.arange(0, COLUMNS)
    w_3, w_2, w_1 = _load_weights(weight)
    d_3, d_2, d_1 = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    d_bias = tl.zeros((ROWS,), tl.float32)
    for block in tl.range(worker, tl.cdiv(rows, ROWS), workers, num_stages=STAGES):
        row = span(block, ROWS)
        live = (row < rows)[:, None]
        r_3 = tl.load(inverse_rms + row * 4, row < rows, 0.0)
        r_2 = tl.load(inverse_rms + row * 4 + 1, row < rows, 0.0)
        r_1 = tl.load(inverse_rms + row * 4 + 2, row < rows, 0.0)
        scale = tl.load(inverse_rms + row * 4 + 3, row < rows, 0.0)[:, None]
        values = load_tile(x, x_stride, row, lane, live & (lane < width)) * scale
        upstream = load_tile(d_y, d_y_stride, row, lane, live & (lane < width))
        s_3, s_2, s_1 = _powers(upstream, values)
        d_bias += tl.sum(upstream, 1)
        if not ONE_BLOCK:
            for start in range(COLUMNS, width, COLUMNS):
                values = load_tile(x, x_stride, row, start + lane, live & (start + lane < width)) * scale
                upstream = load_tile(d_y, d_y_stride, row, start + lane, live & (start + lane < width))
                more_3, more_2, more_1 = _powers(upstream, values)
                s_3, s_2, s_1, d_bias = s_3 + more_3, s_2 + more_2, s_1 + more_1, d_bias + tl.sum(upstream, 1)
        s_3, s_2, s_1 = s_3 * r_3, s_2 * r_2, s_1 * r_1
        d_3, d_2, d_1 = d_3 + s_3, d_2 + s_2, d_1 + s_1

        if d_x is not None:
            b_3, b_2, b_1 = (3 * w_3 * r_3)[:, None], (2 * w_2 * r_2)[:, None], (w_1 * r_1)[:, None]
            b_3, b_2, b_1 = b_3 * scale, b_2 * scale, b_1 * scale
            c_3, c_2, c_1 = (r_3 * s_3 / width)[:, None], (r_2 * s_2 / width)[:, None], (r_1 * s_1 / width)[:, None]
            for start in range(0, COLUMNS if ONE_BLOCK else width, COLUMNS):
                mask = live & (start + lane < width)
                if not ONE_BLOCK:
                    values = load_tile(x, x_stride, row, start + lane, mask) * scale
                    upstream = load_tile(d_y, d_y_stride, row, start + lane, mask)
                square = values * values
                direct = upstream * ((b_3 * values + b_2) * values + b_1)
                through_norms = values * ((b_3 * square * c_3 + b_2 * c_2) * square + b_1 * c_1)
                store_tile(d_x, width, row, start + lane, direct - through_norms, mask)

    if weight_sums is not None:
        tl.store(weight_sums + worker * 3, tl.sum(d_3))
        tl.store(weight_sums + worker * 3 + 1, tl.sum(d_2))
        tl.store(weight_sums + worker * 3 + 2, tl.sum(d_1))
    if bias_sums is not None:
        tl.store(bias_sums + worker, tl.sum(d_bias))
