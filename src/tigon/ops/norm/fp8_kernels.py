"""A norm that writes the FP8 operand of the matmuls after it: by rows in forward, and by columns again in backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.fp8.operands import Operand, arguments, new_operand
from tigon.ops.fp8.triton_utils import BLOCK, find_strip, load_strip, scales_of, store_by_columns, strips
from tigon.ops.norm.kernels import load_input, load_scale
from tigon.ops.norm.reference import Form, promoted
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import dense_vector, strided_rows
from tigon.runtime.operator import on_device_of
from tigon.runtime.sizes import power_of_two_above, row_tile, warps_for
from tigon.runtime.triton_utils import TRITON_DTYPES, load_or, span, store_tile


def forward(
    x: Tensor, other: Tensor | None, weight: Tensor | None, bias: Tensor | None, form: Form
) -> tuple[Operand, Tensor, Tensor | None, Tensor]:
    """As `kernels.forward` with `join="add"`, for a row that fits one block. The result is an FP8 operand."""
    rows, width, device = x.shape[:-1].numel(), x.shape[-1], limits(x.device)
    y, inverse_rms = new_operand(x, rows, width, dtype=form.dtype), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
    total = None if other is None else x.new_empty(x.shape, dtype=promoted(x.dtype, other.dtype))
    mean = torch.empty_like(inverse_rms) if form.centred else None
    padded = power_of_two_above(y.values.shape[1])
    tile = row_tile(padded, min(2048 * device.tile_growth, BLOCK.value * padded), padded)
    with on_device_of(x):
        tigon_norm_fp8_forward[(len(y.values) // tile[0],)](
            *strided_rows(x), *strided_rows(other), dense_vector(weight), dense_vector(bias), total, mean, inverse_rms,
            *arguments(y), rows, width, form.eps, form.offset, *_dtypes(form), *tile,
            num_warps=warps_for(tile[0] * tile[1], 16, device),
        )  # fmt: skip
    return y, x if total is None else total, mean, inverse_rms


def recompute(
    total: Tensor, mean: Tensor | None, inverse_rms: Tensor, weight: Tensor | None, bias: Tensor | None, form: Form
) -> Operand:
    """The norm's result again, from the saved statistics, as an FP8 operand by columns for the weight gradients."""
    rows, width = total.shape[:-1].numel(), total.shape[-1]
    grid, size, warps = strips(total, rows, width, y := new_operand(total, width, rows, dtype=form.dtype))
    with on_device_of(total):
        tigon_norm_fp8_again[grid](
            *strided_rows(total), dense_vector(weight), dense_vector(bias), dense_vector(mean),
            inverse_rms.contiguous(), *arguments(y), rows, width, form.offset, *_dtypes(form), size, num_warps=warps,
        )  # fmt: skip
    return y


def _dtypes(form: Form) -> tuple[object, object]:
    return TRITON_DTYPES[form.rounding or torch.float32], TRITON_DTYPES[form.dtype]


@triton.jit
def _result(normed, weight, bias, offset, row, column, rows, width, ROUNDING: tl.constexpr, DTYPE: tl.constexpr):
    """Scales the normed values, with the roundings of the unquantised kernel, and 0 outside the matrix."""
    result = normed.to(ROUNDING).to(tl.float32) * load_scale(weight, column, column < width, offset)
    if bias is not None:
        if weight.dtype.element_ty == ROUNDING:
            result = result.to(ROUNDING).to(tl.float32)
        result += tl.load(bias + column, column < width, 0.0).to(tl.float32)[None, :]
    return tl.where((row < rows)[:, None] & (column < width), result.to(DTYPE).to(tl.float32), 0.0)


@kernel(do_not_specialize=["rows"])
def tigon_norm_fp8_forward(
    x, x_stride, other, other_stride, weight, bias, total, mean, inverse_rms, values, stride, scales, scales_stride,
    rows, width, eps, offset, ROUNDING: tl.constexpr, DTYPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column = span(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)
    mask = (row < rows)[:, None] & (column < width)
    given = load_input(x, x_stride, other, other_stride, row, column, mask, "none" if other is None else "add", "")
    if total is not None:
        store_tile(total, width, row, column, given, mask)
    if mean is not None:
        centre = tl.sum(given, 1) / width
        tl.store(mean + row, centre, row < rows)
        given = tl.where(mask, given - centre[:, None], 0.0)
    inverse = tl.rsqrt(tl.sum(given * given, 1) / width + eps)
    tl.store(inverse_rms + row, inverse, row < rows)
    result = _result(given * inverse[:, None], weight, bias, offset, row, column, rows, width, ROUNDING, DTYPE)

    blocks, block = tl.reshape(result, (ROWS, COLUMNS // BLOCK, BLOCK)), span(0, COLUMNS // BLOCK)[None, :]
    scale = scales_of(blocks, 2, values.dtype.element_ty)
    tl.store(scales + block * scales_stride + row[:, None], scale, block * BLOCK < width)
    scaled = tl.reshape(blocks * tl.div_rn(1.0, scale)[:, :, None], (ROWS, COLUMNS))
    store_tile(values, stride, row, column, scaled, (column < stride)[None, :])


@kernel(do_not_specialize=["rows"])
def tigon_norm_fp8_again(
    total, total_stride, weight, bias, mean, inverse_rms, values, stride, scales, scales_stride, rows, width, offset,
    ROUNDING: tl.constexpr, DTYPE: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    top, left, _ = find_strip(width, False, True, STRIP)
    row, column = top + tl.arange(0, BLOCK), left + tl.arange(0, STRIP)
    centre = load_or(0.0, mean, row[:, None], row[:, None] < rows)
    given = load_strip(total, total_stride, rows, width, top, left, BLOCK, STRIP) - centre
    normed = given * tl.load(inverse_rms + row, row < rows, 0.0)[:, None]
    result = _result(normed, weight, bias, offset, row, column, rows, width, ROUNDING, DTYPE)
    store_by_columns(values, stride, scales, scales_stride, top, left, result)
