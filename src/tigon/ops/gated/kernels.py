"""Gated activation kernels.

Where `up` is None, `gate` holds both, in halves or interleaved, and `d_gate` gets both gradients in the same way.
An output's rows must be dense, and may be any distance apart.
"""

import contextlib
import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.gated import activation as described
from tigon.ops.gated.activation import UNGATED, Activation
from tigon.runtime.device import Limits, limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import strided_rows
from tigon.runtime.replay import replayed
from tigon.runtime.sizes import ceil_div, row_tile, warps_for
from tigon.runtime.triton_utils import LOG2_E, exp, load_tile, store_tile, tile_positions

SIGMOID, ERF = tl.constexpr(described.SIGMOID), tl.constexpr(described.ERF)
RELU_SQUARED = tl.constexpr(described.RELU_SQUARED)
EDGE_HAS_GRADIENT = tl.constexpr(described.EDGE_HAS_GRADIENT)
NO_LIMIT = tl.constexpr(math.inf)
GELU_LINEAR = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi)
GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 * pi)


def settings(width: int, device: Limits) -> tuple[int, int, int]:
    """Rows, columns and warps of a tile: one 16-byte access a thread."""
    elements = min(device.max_block, 1024)
    return *row_tile(width, elements, elements), warps_for(elements, 8, device)


def forward(gate: Tensor, up: Tensor | None, activation: Sequence[float], interleaved: bool, y: Tensor) -> None:
    _launch(tigon_gated_forward, y, activation, interleaved, *strided_rows(gate), *strided_rows(up), *_output(y))


@replayed
def backward(
    d_y: Tensor,
    gate: Tensor,
    up: Tensor | None,
    activation: Sequence[float],
    interleaved: bool,
    want_gate: bool,
    want_up: bool,
    d_gate: Tensor | None,
    d_up: Tensor | None,
    y: Tensor | None = None,
) -> None:
    """Fills the outputs that are not None. `y` gets forward's result again, to the bit, and may be `d_y` itself."""
    _launch(
        tigon_gated_backward, d_y, activation, interleaved,
        *strided_rows(d_y), *strided_rows(gate), *strided_rows(up), *_output(d_gate), *_output(d_up), *_output(y),
    )  # fmt: skip


def relu_squared_forward(x: Tensor, y: Tensor) -> None:
    forward(x, None, UNGATED, False, y)


def relu_squared_backward(d_y: Tensor, x: Tensor, d_x: Tensor) -> None:
    backward(d_y, x, None, UNGATED, False, True, False, d_x, None)


def _launch(
    function: triton.JITFunction, like_y: Tensor, activation: Sequence[float], interleaved: bool, *matrices: object
) -> None:
    if (count := like_y.numel()) == 0:
        return
    if not isinstance(activation, Activation):  # a registered operator hands over a list
        activation = Activation._make(activation)
    width = like_y.shape[-1] if like_y.ndim else 1
    rows = count // width
    tile_rows, tile_columns, warps = settings(width, limits(like_y.device))
    function[(ceil_div(rows, tile_rows) * ceil_div(width, tile_columns),)](
        *matrices, rows, width, activation, interleaved, tile_rows, tile_columns, num_warps=warps
    )


def _output(x: Tensor | None) -> tuple[Tensor | None, int | None]:
    """As `strided_rows`, but it raises where that would copy, since the kernel must write to `x` itself."""
    if x is None or x.is_contiguous():
        return strided_rows(x)
    if x.stride(-1) == 1 or x.shape[-1] == 1:
        with contextlib.suppress(RuntimeError):
            matrix = x.view(-1, x.shape[-1])
            return matrix, matrix.stride(0)
    raise ValueError("an output's rows must be dense and evenly spaced")


@triton.jit
def gating(gate, up, ACTIVATION: tl.constexpr):
    """From fp32 tiles: the result, and its derivatives by the gate and by up. What a caller ignores costs nothing."""
    if ACTIVATION.gate_scale != 1:
        gate = gate * ACTIVATION.gate_scale
    value, slope = _activate(_at_most(gate, ACTIVATION.gate_limit), ACTIVATION.curve, ACTIVATION.alpha)
    factor = _at_most(up, ACTIVATION.up_limit)
    if ACTIVATION.up_limit != NO_LIMIT:
        factor = tl.where(up < -ACTIVATION.up_limit, -ACTIVATION.up_limit, factor)
    if ACTIVATION.up_offset != 0:
        factor = factor + ACTIVATION.up_offset

    by_gate = _if_unclamped(factor * slope, value, ACTIVATION.value_limit)
    by_gate = _if_unclamped(by_gate, gate, ACTIVATION.gate_limit) * ACTIVATION.gate_scale
    value = _at_most(value, ACTIVATION.value_limit)
    return value * factor, by_gate, _if_unclamped(value, tl.abs(up), ACTIVATION.up_limit)


@triton.jit
def _at_most(x, LIMIT: tl.constexpr):
    """`min(x, LIMIT)`. NaN stays NaN, as in `torch.clamp`."""
    if LIMIT != NO_LIMIT:
        x = tl.where(x > LIMIT, LIMIT, x)
    return x


@triton.jit
def _if_unclamped(derivative, x, LIMIT: tl.constexpr):
    if LIMIT != NO_LIMIT:
        derivative = tl.where(x <= LIMIT if EDGE_HAS_GRADIENT else x < LIMIT, derivative, 0.0)
    return derivative


@triton.jit
def _activate(x, CURVE: tl.constexpr, ALPHA: tl.constexpr):
    """The activation and its derivative."""
    if CURVE == RELU_SQUARED:
        positive = tl.where(x < 0, 0.0, x)  # NaN stays
        value, slope = positive * positive, 2 * positive
    elif CURVE == ERF:
        share, density = _normal(x)
        value, slope = x * share, share + x * density
    else:
        if CURVE == SIGMOID:
            inner, inner_slope = x * ALPHA, ALPHA
        else:  # (1 + tanh(u)) / 2 = sigmoid(2u)
            inner, inner_slope = x * (GELU_LINEAR + GELU_CUBIC * x * x), GELU_LINEAR + 3 * GELU_CUBIC * x * x
        root = tl.rsqrt(1 + exp(-inner))  # squared, it is a reciprocal that costs less than a division
        sigmoid = root * root
        value = x * sigmoid
        slope = sigmoid + value * (1 - sigmoid) * inner_slope
    return value, slope


@triton.jit
def _normal(x):
    """The standard normal distribution function and density.

    The tail beyond |x| is the bell times a polynomial in t, a minimax fit with a relative error of 1.5e-7. So it does
    not cancel as 1 + erf does, and one exponential serves both results.
    """
    bell = tl.exp2(x * x * (-0.5 * LOG2_E))
    t = 1 / (1 + 0.3 * tl.abs(x))
    ratio = -0.0536881709 + t * (0.206358431 + t * (-0.157205934 + t * 0.0356754542))
    ratio = 0.119629292 + t * (0.120754069 + t * (0.0999127778 + t * (0.128564008 + t * ratio)))
    tail = ratio * t * bell
    return tl.where(x < 0, tail, 1 - tail), NORMAL_PEAK * bell


@triton.jit
def _load_pair(
    gate, gate_stride, up, up_stride, row, column, mask, rows, width,
    ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    if ACTIVATION.curve == RELU_SQUARED:
        gates, ups = load_tile(gate, gate_stride, row, column, mask), tl.full(mask.shape, 1, tl.float32)
    elif INTERLEAVED:  # one tile of twice the width, since loads of every other column would be narrow
        row, both, inside = tile_positions(rows, 2 * width, mask.shape[0], 2 * mask.shape[1])
        pairs = load_tile(gate, gate_stride, row, both, inside)
        gates, ups = pairs.reshape(mask.shape[0], mask.shape[1], 2).split()
    else:
        gates = load_tile(gate, gate_stride, row, column, mask)
        if up is None:
            ups = load_tile(gate + width, gate_stride, row, column, mask)
        else:
            ups = load_tile(up, up_stride, row, column, mask)
    return gates, ups


@kernel(do_not_specialize=["rows"])
def tigon_gated_forward(
    gate, gate_stride, up, up_stride, y, y_stride, rows, width,
    ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_positions(rows, width, ROWS, COLUMNS)
    gates, ups = _load_pair(gate, gate_stride, up, up_stride, row, column, mask, rows, width, ACTIVATION, INTERLEAVED)
    store_tile(y, y_stride, row, column, gating(gates, ups, ACTIVATION)[0], mask)


@kernel(do_not_specialize=["rows"])
def tigon_gated_backward(
    d_y, d_y_stride, gate, gate_stride, up, up_stride, d_gate, d_gate_stride, d_up, d_up_stride, y, y_stride,
    rows, width,
    ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_positions(rows, width, ROWS, COLUMNS)
    upstream = load_tile(d_y, d_y_stride, row, column, mask)
    gates, ups = _load_pair(gate, gate_stride, up, up_stride, row, column, mask, rows, width, ACTIVATION, INTERLEAVED)
    result, slope, value = gating(gates, ups, ACTIVATION)
    if d_gate is not None:
        d_gates = upstream * slope
        if ACTIVATION.curve == RELU_SQUARED:  # as with a ReLU, the zeros pass nothing back, not even an infinity
            d_gates = tl.where(gates <= 0, 0.0, d_gates)
        if INTERLEAVED:
            _, both, inside = tile_positions(rows, 2 * width, ROWS, 2 * COLUMNS)
            store_tile(d_gate, d_gate_stride, row, both, tl.interleave(d_gates, upstream * value), inside)
        else:
            store_tile(d_gate, d_gate_stride, row, column, d_gates, mask)
            if up is None and ACTIVATION.curve != RELU_SQUARED:
                store_tile(d_gate + width, d_gate_stride, row, column, value * upstream, mask)
    if d_up is not None:
        store_tile(d_up, d_up_stride, row, column, upstream * value, mask)
    if y is not None:
        tl.debug_barrier()  # y may be d_y, and the thread that writes an element need not be the one that read it
        store_tile(y, y_stride, row, column, result, mask)
