"""Gating that writes the FP8 operands of the matmuls around it, straight from fp32."""

import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.fp8.operands import Operand, arguments
from tigon.ops.fp8.triton_utils import BLOCK, find_strip, load_strip, pointers, store_by_columns, store_by_rows, strips
from tigon.ops.gated.activation import Activation
from tigon.ops.gated.kernels import gating
from tigon.runtime.launch import kernel
from tigon.runtime.sizes import round_up
from tigon.runtime.triton_utils import inside


def forward(gate: Tensor, up: Tensor, activation: Activation, y: Operand) -> None:
    """Writes the activation to `y`, and to `y.plain` if there is one. `gate` and `up` have the same row stride."""
    grid, size, warps = strips(gate, *gate.shape, y)
    tigon_gated_fp8_forward[grid](
        gate, up, gate.stride(0), y.plain, *arguments(y), *gate.shape, activation, size, num_warps=warps
    )


def backward(
    d_y: Tensor, gate: Tensor, up: Tensor, activation: Activation, by_rows: Operand, y_t: Operand | None,
    d_gate: Tensor | None, d_up: Tensor | None, y: Tensor | None,
) -> None:  # fmt: skip
    """Writes the gradients of the gate and up side by side to `by_rows`, and the activation by columns to `y_t`.

    `d_gate`, `d_up` and `y` are optional unquantised results, in their inputs' layouts. `y` may be `d_y`. With no
    `y_t`, the other two may be `gate` and `up`.
    """
    grid, size, warps = strips(gate, *gate.shape, by_rows, y_t)
    tigon_gated_fp8_backward[grid](
        d_y, gate, up, gate.stride(0), d_gate, d_up, y, *arguments(by_rows), *arguments(y_t),
        *gate.shape, round_up(gate.shape[1], BLOCK.value), activation, size, num_warps=warps,
    )  # fmt: skip


@triton.jit
def _store_plain(matrix, stride, rows, width, row, column, tile):
    if matrix is not None:
        mask = inside(rows, width, row, column, tile.shape[0], tile.shape[1])
        at = pointers(matrix, stride, row, column, tile.shape[0], tile.shape[1])
        tl.store(at, tile.to(matrix.dtype.element_ty), mask)


@triton.jit
def _gate(
    gate, up, stride, rows, width, row, column, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """`gating` of one tile. Every activation is 0 at 0, so the result is zero outside the matrix."""
    gates = load_strip(gate, stride, rows, width, row, column, ROWS, COLUMNS)
    return gating(gates, load_strip(up, stride, rows, width, row, column, ROWS, COLUMNS), ACTIVATION)


@kernel(do_not_specialize=["rows"])
def tigon_gated_fp8_forward(
    gate, up, halves_stride, y, values, stride, scales, scales_stride, rows, width,
    ACTIVATION: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    row, column, _ = find_strip(width, True, False, STRIP)
    result = _gate(gate, up, halves_stride, rows, width, row, column, ACTIVATION, STRIP, BLOCK)[0]
    _store_plain(y, width, rows, width, row, column, result)
    store_by_rows(values, stride, scales, scales_stride, row, column, result)


@kernel(do_not_specialize=["rows"])
def tigon_gated_fp8_backward(
    d_y, gate, up, halves_stride, d_gate, d_up, y, values, stride, scales, scales_stride,
    y_t, y_stride, y_scales, y_scales_stride, rows, width, up_start, ACTIVATION: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    row, column, is_wide = find_strip(width, True, y_t is not None, STRIP)
    if is_wide:
        upstream = load_strip(d_y, width, rows, width, row, column, STRIP, BLOCK)
        result, by_gate, by_up = _gate(gate, up, halves_stride, rows, width, row, column, ACTIVATION, STRIP, BLOCK)
        store_by_rows(values, stride, scales, scales_stride, row, column, upstream * by_gate)
        store_by_rows(values, stride, scales, scales_stride, row, up_start + column, upstream * by_up)
        if d_gate is not None or y is not None:
            tl.debug_barrier()  # the thread that overwrites an element need not be the one that read it
        _store_plain(d_gate, halves_stride, rows, width, row, column, upstream * by_gate)
        _store_plain(d_up, halves_stride, rows, width, row, column, upstream * by_up)
        _store_plain(y, width, rows, width, row, column, result)
    elif y_t is not None:
        tall = _gate(gate, up, halves_stride, rows, width, row, column, ACTIVATION, BLOCK, STRIP)[0]
        store_by_columns(y_t, y_stride, y_scales, y_scales_stride, row, column, tall)
