"""The convolution's kernels. With z[t] = bias + w0 x[t - 3] + w1 x[t - 2] + w2 x[t - 1] + w3 x[t]:

    dx[t] = w3 dz[t] + w2 dz[t + 1] + w1 dz[t + 2] + w0 dz[t + 3]        dw_i = sum(dz[t] x[t - 3 + i])

A program takes a block of one sequence, four tokens at a time. A thread keeps a few channels' window in its registers,
so it loads each element once, and threads exchange nothing. A narrower filter lacks the first taps.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.runtime.dependent_launch import let_next_start, pdl_options, wait_for_previous
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import as_rows, dense_vector, zero
from tigon.runtime.sequences import bounds_for_kernels, count_sequences
from tigon.runtime.sizes import ceil_div
from tigon.runtime.triton_utils import exp, load_or, load_tile, span
from tigon.runtime.varlen import find_block

_FORWARD_BLOCK = tl.constexpr(16)  # the tokens that its kernel spells out
_BACKWARD_BLOCK, _STAGES = 128, 4  # a longer block writes fewer partial sums
_WARPS, _CHANNELS_PER_THREAD = 4, 4


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, silu: bool, y: Tensor) -> None:
    if x.numel():
        slots, across, arguments = _plan(_FORWARD_BLOCK.value, x, weight, bias, cu_seqlens, silu)
        tigon_causal_conv_forward[(slots * across,)](y, *arguments, num_warps=_WARPS)


def backward(
    d_y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, silu: bool,
    x_dtype: torch.dtype | None, weight_dtype: torch.dtype | None, bias_dtype: torch.dtype | None,
    d_x: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    if not x.numel():
        return zero(d_weight, d_bias)
    device, (channels, width) = limits(x.device), weight.shape
    block, overlap = min(_BACKWARD_BLOCK, device.max_block // 4), device.dependent_launch  # less only in tests
    slots, across, arguments = _plan(block, x, weight, bias, cu_seqlens, silu)
    weight_parts, bias_parts = [
        None if total is None else x.new_empty((slots, total.numel()), dtype=torch.float32)
        for total in (d_weight, d_bias)
    ]
    tigon_causal_conv_backward[(slots * across,)](
        d_x, weight_parts, bias_parts, *_strided(d_y), *arguments, block, _STAGES, overlap, num_warps=_WARPS
    )
    if d_weight is not None or d_bias is not None:
        grid = ceil_div(channels, 32), width * (d_weight is not None) + (d_bias is not None)
        tigon_causal_conv_sum_parts[grid](
            weight_parts, d_weight, bias_parts, d_bias, slots, channels, width, 64, 32, overlap, **pdl_options(device)
        )


def _plan(
    block: int, x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, silu: bool
) -> tuple[int, int, tuple[Any, ...]]:
    """The programs along the tokens and across the channels, and the arguments of both kernels."""
    device, (batch, length, channels) = limits(x.device), x.shape
    columns = min(_CHANNELS_PER_THREAD * _WARPS * device.warp_size, device.max_block)
    if cu_seqlens is None:  # real bounds would take a launch; an unread dummy lets one compiled kernel serve both cases
        bounds, slots = (x.new_empty(1, dtype=torch.int32), 0, 0, 0, length), batch * ceil_div(length, block)
    else:
        bounds = *bounds_for_kernels(cu_seqlens, x), 0
        slots = batch * length // block + count_sequences(cu_seqlens, x)
    constants = channels, weight.shape[1], silu, columns
    return (
        slots,
        ceil_div(channels, columns),
        (*_strided(x), weight.contiguous(), dense_vector(bias), *bounds, *constants),
    )


def _strided(x: Tensor) -> tuple[Tensor, int, int]:
    """`x` as rows, and their stride as a count and a unit. A unit of 8 tells the compiler that loads are aligned."""
    rows = as_rows(x)
    unit = 1 if rows.stride(0) % 8 else 8
    return rows, rows.stride(0) // unit, unit


_VARYING = ["x_stride", "tokens", "sequences", "search_steps", "row_length"]


@kernel(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["cu_seqlens"])
def tigon_causal_conv_forward(
    y, x, x_stride, X_UNIT: tl.constexpr, weight, bias, cu_seqlens, tokens, sequences, search_steps,
    row_length, channels, WIDTH: tl.constexpr, SILU: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """x_i is x[t - 3 + i]. All loads come before any store, so that they are in flight together."""
    _, start, length, t, column = _place(
        cu_seqlens, tokens, sequences, search_steps, row_length, channels, _FORWARD_BLOCK, COLUMNS
    )
    if t >= length:
        return
    live, x_stride = column < channels, x_stride.to(tl.int64) * X_UNIT
    x, y = x + start * x_stride + column, y + start * channels + column
    _, x0, x1, x2 = _load_four(x, x_stride, t - 4, length, live)
    x3, x4, x5, x6 = _load_four(x, x_stride, t, length, live)
    x7, x8, x9, x10 = _load_four(x, x_stride, t + 4, length, live)
    x11, x12, x13, x14 = _load_four(x, x_stride, t + 8, length, live)
    x15, x16, x17, x18 = _load_four(x, x_stride, t + 12, length, live)
    w0, w1, w2, w3, b = _parameters(weight, bias, column, live, WIDTH)
    _write_four(y, channels, t, length, live, b, w0, w1, w2, w3, x0, x1, x2, x3, x4, x5, x6, WIDTH, SILU)
    _write_four(y, channels, t + 4, length, live, b, w0, w1, w2, w3, x4, x5, x6, x7, x8, x9, x10, WIDTH, SILU)
    _write_four(y, channels, t + 8, length, live, b, w0, w1, w2, w3, x8, x9, x10, x11, x12, x13, x14, WIDTH, SILU)
    _write_four(y, channels, t + 12, length, live, b, w0, w1, w2, w3, x12, x13, x14, x15, x16, x17, x18, WIDTH, SILU)


@triton.jit
def _write_four(
    y, stride, t, length, live, b, w0, w1, w2, w3, x0, x1, x2, x3, x4, x5, x6, WIDTH: tl.constexpr, SILU: tl.constexpr
):
    y0 = _activate(_filter(b, w0, w1, w2, w3, x0, x1, x2, x3, WIDTH), SILU)
    y1 = _activate(_filter(b, w0, w1, w2, w3, x1, x2, x3, x4, WIDTH), SILU)
    y2 = _activate(_filter(b, w0, w1, w2, w3, x2, x3, x4, x5, WIDTH), SILU)
    y3 = _activate(_filter(b, w0, w1, w2, w3, x3, x4, x5, x6, WIDTH), SILU)
    _store_four(y, stride, t, length, live, y0, y1, y2, y3)


@kernel(do_not_specialize=[*_VARYING, "d_y_stride"], do_not_specialize_on_alignment=["cu_seqlens"])
def tigon_causal_conv_backward(
    d_x, weight_parts, bias_parts, d_y, d_y_stride, D_Y_UNIT: tl.constexpr,
    x, x_stride, X_UNIT: tl.constexpr, weight, bias, cu_seqlens, tokens, sequences, search_steps,
    row_length, channels, WIDTH: tl.constexpr, SILU: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """It goes backwards from the block's end. In the step at t, x_i is x[t - 3 + i] and dz_i is dz[t + i].

    `weight_parts` is [slots, WIDTH, channels], and `bias_parts` [slots, channels]. A spare slot writes zeros.
    """
    let_next_start(OVERLAP)
    slot, start, length, first, column = _place(
        cu_seqlens, tokens, sequences, search_steps, row_length, channels, BLOCK, COLUMNS
    )
    live, x_stride, d_y_stride = column < channels, x_stride.to(tl.int64) * X_UNIT, d_y_stride.to(tl.int64) * D_Y_UNIT
    x, d_y = x + start * x_stride + column, d_y + start * d_y_stride + column
    w0, w1, w2, w3, b = _parameters(weight, bias, column, live, WIDTH)
    steps = tl.cdiv(tl.minimum(length - first, BLOCK), 4)
    end = first + 4 * steps

    _, x4, x5, x6 = _load_four(x, x_stride, end - 4, length, live)
    x7, x8, x9, _ = _load_four(x, x_stride, end, length, live)
    dz4, dz5, dz6, _ = _load_four(d_y, d_y_stride, end, length, live)
    if SILU:
        dz4 *= _silu_slope(_filter(b, w0, w1, w2, w3, x4, x5, x6, x7, WIDTH))
        dz5 *= _silu_slope(_filter(b, w0, w1, w2, w3, x5, x6, x7, x8, WIDTH))
        dz6 *= _silu_slope(_filter(b, w0, w1, w2, w3, x6, x7, x8, x9, WIDTH))

    zeros = tl.zeros((COLUMNS,), tl.float32)
    dw0, dw1, dw2, dw3, db = zeros, zeros, zeros, zeros, zeros
    for step in tl.range(steps, num_stages=STAGES):
        t = end - 4 - 4 * step
        x0, x1, x2, x3 = _load_four(x, x_stride, t - 3, length, live)
        dz0, dz1, dz2, dz3 = _load_four(d_y, d_y_stride, t, length, live)
        if SILU:
            dz0 *= _silu_slope(_filter(b, w0, w1, w2, w3, x0, x1, x2, x3, WIDTH))
            dz1 *= _silu_slope(_filter(b, w0, w1, w2, w3, x1, x2, x3, x4, WIDTH))
            dz2 *= _silu_slope(_filter(b, w0, w1, w2, w3, x2, x3, x4, x5, WIDTH))
            dz3 *= _silu_slope(_filter(b, w0, w1, w2, w3, x3, x4, x5, x6, WIDTH))
        if d_x is not None:
            dx0 = _filter(zeros, w0, w1, w2, w3, dz3, dz2, dz1, dz0, WIDTH)
            dx1 = _filter(zeros, w0, w1, w2, w3, dz4, dz3, dz2, dz1, WIDTH)
            dx2 = _filter(zeros, w0, w1, w2, w3, dz5, dz4, dz3, dz2, WIDTH)
            dx3 = _filter(zeros, w0, w1, w2, w3, dz6, dz5, dz4, dz3, WIDTH)
            _store_four(d_x + start * channels + column, channels, t, length, live, dx0, dx1, dx2, dx3)
        # The compiler drops the sums that are not stored.
        dw0 = _filter(dw0, dz0, dz1, dz2, dz3, x0, x1, x2, x3, 4)
        dw1 = _filter(dw1, dz0, dz1, dz2, dz3, x1, x2, x3, x4, 4)
        dw2 = _filter(dw2, dz0, dz1, dz2, dz3, x2, x3, x4, x5, 4)
        dw3 = _filter(dw3, dz0, dz1, dz2, dz3, x3, x4, x5, x6, 4)
        db += (dz0 + dz1) + (dz2 + dz3)
        x4, x5, x6, dz4, dz5, dz6 = x0, x1, x2, dz0, dz1, dz2

    if weight_parts is not None:
        _store_four(weight_parts + slot * WIDTH * channels + column, channels, 0, WIDTH, live, dw3, dw2, dw1, dw0)
    if bias_parts is not None:
        tl.store(bias_parts + slot * channels + column, db, live)


@kernel(do_not_specialize=["slots"])
def tigon_causal_conv_sum_parts(
    weight_parts, d_weight, bias_parts, d_bias, slots,
    channels, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The grid's second axis runs over the taps, from the last to the first, and then the bias."""
    wait_for_previous(OVERLAP)
    column, back = span(tl.program_id(0), COLUMNS), tl.program_id(1)
    if d_weight is not None:  # noqa: SIM102 (decided at compile time)
        if back < WIDTH:
            total = _column_sums(
                weight_parts + back.to(tl.int64) * channels,
                tl.cast(channels, tl.int64) * WIDTH,
                slots,
                column,
                channels,
                ROWS,
            )
            tl.store(
                d_weight + column * WIDTH + (WIDTH - 1 - back), total.to(d_weight.dtype.element_ty), column < channels
            )
    if d_bias is not None:  # noqa: SIM102
        if back == tl.num_programs(1) - 1:
            total = _column_sums(bias_parts, channels, slots, column, channels, ROWS)
            tl.store(d_bias + column, total.to(d_bias.dtype.element_ty), column < channels)


@triton.jit
def _column_sums(parts, stride, rows, column, width, ROWS: tl.constexpr):
    sums = tl.zeros((ROWS, column.shape[0]), tl.float32)
    for block in range(tl.cdiv(rows, ROWS)):
        row = span(block, ROWS)
        sums += load_tile(parts, stride, row, column, (row < rows)[:, None] & (column < width))
    return tl.sum(sums, 0)


@triton.jit
def _place(
    cu_seqlens, tokens, sequences, search_steps, row_length, channels, BLOCK: tl.constexpr, COLUMNS: tl.constexpr
):
    """This program's slot, its sequence's start and length, its block's offset, and its channels.

    The sequences are rows of `row_length`, or if that is 0 they lie between the bounds.
    """
    across = tl.cdiv(channels, COLUMNS)
    slot = tl.program_id(0) // across
    if row_length > 0:
        blocks = tl.cdiv(row_length, BLOCK)
        start, length, first = slot // blocks * row_length, row_length, slot % blocks * BLOCK
    else:
        start, length, first = find_block(slot, cu_seqlens, tokens, sequences, search_steps, BLOCK, 1, False)
    return (
        slot.to(tl.int64),
        start.to(tl.int64),
        length,
        first,
        tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS),
    )


@triton.jit
def _parameters(weight, bias, column, live, WIDTH: tl.constexpr):
    """The four taps, with zeros for those that a narrower filter lacks, and the bias."""
    last = weight + column.to(tl.int64) * WIDTH + (WIDTH - 1)
    w0 = tl.load(last - 3, live & (WIDTH > 3), 0.0).to(tl.float32)
    w1 = tl.load(last - 2, live & (WIDTH > 2), 0.0).to(tl.float32)
    w2 = tl.load(last - 1, live & (WIDTH > 1), 0.0).to(tl.float32)
    w3 = tl.load(last, live, 0.0).to(tl.float32)
    return w0, w1, w2, w3, load_or(tl.zeros_like(w3), bias, column, live)


@triton.jit
def _load_four(x, stride, t, length, live):
    """Rows from t on, in fp32, and zeros outside the sequence."""
    x += t * stride
    return (
        _load_row(x, t, length, live),
        _load_row(x + stride, t + 1, length, live),
        _load_row(x + 2 * stride, t + 2, length, live),
        _load_row(x + 3 * stride, t + 3, length, live),
    )


@triton.jit
def _load_row(x, t, length, live):
    return tl.load(x, live & ((t >= 0) & (t < length)), 0.0).to(tl.float32)


@triton.jit
def _store_four(y, stride, t, length, live, y0, y1, y2, y3):
    y += tl.cast(t, tl.int64) * stride
    tl.store(y, y0.to(y.dtype.element_ty), live & (t < length))
    tl.store(y + stride, y1.to(y.dtype.element_ty), live & (t + 1 < length))
    tl.store(y + stride + stride, y2.to(y.dtype.element_ty), live & (t + 2 < length))
    tl.store(y + stride + stride + stride, y3.to(y.dtype.element_ty), live & (t + 3 < length))


@triton.jit
def _filter(total, w0, w1, w2, w3, x0, x1, x2, x3, WIDTH: tl.constexpr):
    """`total` plus the dot product of the last WIDTH taps and inputs."""
    if WIDTH > 3:
        total += w0 * x0
    if WIDTH > 2:
        total += w1 * x1
    if WIDTH > 1:
        total += w2 * x2
    return total + w3 * x3


@triton.jit
def _sigmoid(z):
    root = tl.rsqrt(1 + exp(-z))  # squared, it is a reciprocal that costs less than a division
    return root * root


@triton.jit
def _activate(z, SILU: tl.constexpr):
    return z * _sigmoid(z) if SILU else z


@triton.jit
def _silu_slope(z):
    sigmoid = _sigmoid(z)
    return sigmoid + z * sigmoid * (1 - sigmoid)
