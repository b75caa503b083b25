"""Casts to FP8, and the matmul with a scale for each block, for devices whose vendor's library has none."""

import torch
import triton.language as tl
from torch import Tensor

from tigon.ops.fp8.operands import Operand, arguments
from tigon.ops.fp8.triton_utils import (
    BLOCK,
    find_strip,
    load_strip,
    pointers,
    scales_of,
    store_by_columns,
    store_by_rows,
    store_values,
    strips,
)
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import strided_rows
from tigon.runtime.operator import on_device_of
from tigon.runtime.sizes import ceil_div, warps_for
from tigon.runtime.triton_utils import inside, place_in_groups

_GROUP, _MATMUL_ROWS = 8, 64  # two programs of this height share a processor, and one scales while the other multiplies


def cast(x: Tensor, out: Operand, transposed: bool) -> None:
    """Writes `x`, or its transpose, to `out` in blocks of 1 x 128."""
    grid, size, warps = strips(x, *x.shape, out)
    with on_device_of(x):
        tigon_fp8_cast[grid](*strided_rows(x), *arguments(out), *x.shape, transposed, size, num_warps=warps)


def cast_weight(weight: Tensor, out: Operand, transposed: bool) -> None:
    """Writes `weight`, or its transpose, to `out` in blocks of 128 x 128."""
    with on_device_of(weight):
        tigon_fp8_cast_weight[_blocks(*weight.shape)](
            *strided_rows(weight), *arguments(out), *weight.shape, transposed, num_warps=_block_warps(weight)
        )


def transpose(x: Operand, width: int, out: Operand) -> None:
    """Writes the transpose of the first `width` columns of `x`, rounded again from 1 x 128 to 128 x 128 blocks."""
    with on_device_of(x.values):
        tigon_fp8_transpose[_blocks(x.rows, width)](
            *arguments(x), *arguments(out), width, num_warps=_block_warps(x.values)
        )


def matmul(left: Operand, right: Operand, dtype: torch.dtype) -> Tensor:
    out, device = left.scales.new_empty(left.rows, right.rows, dtype=dtype), limits(left.values.device)
    thin, square = (right, left) if left.is_square else (left, right)
    rows = min(_MATMUL_ROWS * device.tile_growth, BLOCK.value)
    stages = min(device.shared_memory // ((rows + BLOCK.value) * BLOCK.value), 4)
    with on_device_of(out):
        tigon_fp8_matmul[(ceil_div(thin.rows, rows) * ceil_div(square.rows, BLOCK.value),)](
            *arguments(thin), *arguments(square), out, *out.shape, left.is_square, rows, _GROUP,
            num_warps=warps_for(rows * BLOCK.value, 64, device), num_stages=stages,
        )  # fmt: skip
    return out


def _blocks(rows: int, width: int) -> tuple[int]:
    return (ceil_div(rows, BLOCK.value) * ceil_div(width, BLOCK.value),)


def _block_warps(like: Tensor) -> int:
    return warps_for(BLOCK.value**2, 64, limits(like.device))


@kernel(do_not_specialize=["rows"])
def tigon_fp8_cast(
    x, x_stride, values, stride, scales, scales_stride, rows, width, TRANSPOSED: tl.constexpr, STRIP: tl.constexpr
):
    row, column, _ = find_strip(width, not TRANSPOSED, TRANSPOSED, STRIP)
    if TRANSPOSED:
        tall = load_strip(x, x_stride, rows, width, row, column, BLOCK, STRIP)
        store_by_columns(values, stride, scales, scales_stride, row, column, tall)
    else:
        wide = load_strip(x, x_stride, rows, width, row, column, STRIP, BLOCK)
        store_by_rows(values, stride, scales, scales_stride, row, column, wide)


@kernel(do_not_specialize=["scales_stride"], do_not_specialize_on_alignment=["scales"])
def tigon_fp8_cast_weight(
    weight, weight_stride, values, stride, scales, scales_stride, rows, width, TRANSPOSED: tl.constexpr
):
    row, column, _ = find_strip(width, True, False, BLOCK)
    tile = load_strip(weight, weight_stride, rows, width, row, column, BLOCK, BLOCK)
    if TRANSPOSED:
        row, column, tile = column, row, tl.trans(tile)
    scale = scales_of(tile, None, values.dtype.element_ty)
    tl.store(scales + row // BLOCK * scales_stride + column // BLOCK, scale)
    store_values(values, stride, row, column, tile * tl.div_rn(1.0, scale))


@kernel(do_not_specialize=["scales_stride"], do_not_specialize_on_alignment=["scales"])
def tigon_fp8_transpose(x, x_stride, x_scales, x_scales_stride, values, stride, scales, scales_stride, width):
    row, column, _ = find_strip(width, True, False, BLOCK)
    own = tl.load(x_scales + ((column // BLOCK).to(tl.int64) * x_scales_stride + row) + tl.arange(0, BLOCK))
    shared = tl.max(own)
    tl.store(scales + column // BLOCK * scales_stride + row // BLOCK, shared)
    tile = tl.load(pointers(x, x_stride, row, column, BLOCK, BLOCK)).to(tl.float32)
    store_values(values, stride, column, row, tl.trans(tile * (own * tl.div_rn(1.0, shared))[:, None]))


@kernel(do_not_specialize=["out_rows", "square_scales_stride"])
def tigon_fp8_matmul(
    thin, size, thin_scales, thin_scales_stride, square, square_stride, square_scales, square_scales_stride,
    out, out_rows, out_columns, TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """`thin @ square.T`, or its transpose. The matrix units' short sums span one block, and the rest are in fp32."""
    rows, columns = (out_columns, out_rows) if TRANSPOSED else (out_rows, out_columns)
    m, n = place_in_groups(tl.program_id(0), tl.cdiv(rows, ROWS), tl.cdiv(columns, BLOCK), GROUP)
    row, column = m * ROWS, n * BLOCK
    thin, square = pointers(thin, size, row, 0, ROWS, BLOCK), pointers(square, square_stride, column, 0, BLOCK, BLOCK)
    thin_scales += row + tl.arange(0, ROWS)
    square_scales += n * square_scales_stride
    sums, ahead = tl.zeros((ROWS, BLOCK), tl.float32), tl.load(thin_scales) * tl.load(square_scales)
    for step in range(1, size // BLOCK + 1):
        scale, has_next = ahead, step < size // BLOCK  # Triton does not load the scales ahead by itself
        thin_scales += thin_scales_stride
        ahead = tl.load(thin_scales, has_next, 0.0) * tl.load(square_scales + step, has_next, 0.0)
        sums += tl.dot(tl.load(thin), tl.load(square).T) * scale[:, None]
        thin, square = thin + BLOCK, square + BLOCK
    result = sums.to(out.dtype.element_ty)
    if TRANSPOSED:
        row, column, result = column, row, tl.trans(result)
    mask = inside(out_rows, out_columns, row, column, result.shape[0], result.shape[1])
    tl.store(pointers(out, out_columns, row, column, result.shape[0], result.shape[1]), result, mask)
