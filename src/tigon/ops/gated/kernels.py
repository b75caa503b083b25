"""Gated activation kernels. Both activations are x * sigmoid(f(x)), since (1 + tanh(u)) / 2 = sigmoid(2u)."""

import triton
import triton.language as tl
from torch import Tensor

from tigon.runtime.device import Limits, limits
from tigon.runtime.layout import as_rows
from tigon.runtime.pieces import exp, load_tile, store_tile, tile_positions
from tigon.runtime.sizes import ceil_div, row_tile, warps_for

GELU_LINEAR = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi)
GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


def settings(width: int, device: Limits) -> tuple[int, int, int]:
    """Rows, columns and warps of a tile: one 16-byte access a thread."""
    elements = min(device.max_block, 1024)
    return *row_tile(width, elements, elements), warps_for(elements, 8, device)


def forward(gate: Tensor, up: Tensor, activation: str, y: Tensor) -> None:
    _launch(_forward, (gate, up), (y,), activation)


def backward(
    d_y: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    want_gate: bool,
    want_up: bool,
    d_gate: Tensor | None,
    d_up: Tensor | None,
) -> None:
    _launch(_backward, (d_y, gate, up), (d_gate, d_up), activation)


def _launch(
    kernel: triton.JITFunction, inputs: tuple[Tensor, ...], outputs: tuple[Tensor | None, ...], activation: str
) -> None:
    if inputs[0].numel() == 0:
        return
    matrices = [as_rows(x) for x in inputs]
    rows, width = matrices[0].shape
    tile_rows, tile_columns, warps = settings(width, limits(inputs[0].device))
    kernel[(ceil_div(rows, tile_rows) * ceil_div(width, tile_columns),)](
        *matrices, *[x.stride(0) for x in matrices], *outputs, rows, width,
        activation, tile_rows, tile_columns, num_warps=warps,
    )  # fmt: skip


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    """The activation and its derivative."""
    if ACTIVATION == "silu":
        inner, inner_slope = x, 1.0
    else:
        inner, inner_slope = x * (GELU_LINEAR + GELU_CUBIC * x * x), GELU_LINEAR + 3 * GELU_CUBIC * x * x
    sigmoid = 1 / (1 + exp(-inner))
    value = x * sigmoid
    return value, sigmoid + value * (1 - sigmoid) * inner_slope


@triton.jit(do_not_specialize=["rows"])
def _forward(
    gate, up, gate_stride, up_stride, y, rows, width,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_positions(rows, width, ROWS, COLUMNS)
    value, _ = _activate(load_tile(gate, gate_stride, row, column, mask), ACTIVATION)
    store_tile(y, width, row, column, value * load_tile(up, up_stride, row, column, mask), mask)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    d_y, gate, up, d_y_stride, gate_stride, up_stride, d_gate, d_up, rows, width,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_positions(rows, width, ROWS, COLUMNS)
    upstream = load_tile(d_y, d_y_stride, row, column, mask)
    value, slope = _activate(load_tile(gate, gate_stride, row, column, mask), ACTIVATION)
    if d_gate is not None:
        store_tile(d_gate, width, row, column, upstream * load_tile(up, up_stride, row, column, mask) * slope, mask)
    if d_up is not None:
        store_tile(d_up, width, row, column, upstream * value, mask)
