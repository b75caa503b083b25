"""Rotary's backward, written as the FP8 operand of the projection before it. It is half-split, on whole heads."""

import triton.language as tl
from torch import Tensor

from tigon.ops.fp8.operands import Operand, arguments
from tigon.ops.fp8.triton_utils import BLOCK, find_strip, store_by_rows, strips
from tigon.runtime.launch import kernel
from tigon.runtime.operator import on_device_of
from tigon.runtime.triton_utils import load_tile


def backward(d_y: Tensor, cos: Tensor, sin: Tensor, out: Operand) -> None:
    """Writes the gradient before the rotation to `out`. `d_y` is [batch, tokens, heads, channels]."""
    (batch, tokens, heads, channels), tables = d_y.shape, cos.shape[0] * cos.shape[1]
    grid, size, warps = strips(d_y, batch * tokens, heads * channels, out)
    with on_device_of(d_y):
        tigon_rope_fp8_backward[grid](
            d_y.contiguous(), cos.contiguous(), sin.contiguous(), *arguments(out), batch * tokens, heads * channels,
            tables, channels, size, num_warps=warps,
        )  # fmt: skip


@kernel(do_not_specialize=["rows", "table_rows"])
def tigon_rope_fp8_backward(
    d_y, cos, sin, values, stride, scales, scales_stride, rows, width, table_rows,
    CHANNELS: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """d_a = d_y_a * cos_a + d_y_b * sin_b, and d_b = d_y_b * cos_b - d_y_a * sin_a."""
    top, left, _ = find_strip(width, True, False, STRIP)
    row, column = top + tl.arange(0, STRIP), left + tl.arange(0, BLOCK)
    mask, table = (row < rows)[:, None] & (column < width), (row % table_rows).to(tl.int64)
    row, own, other = row.to(tl.int64), column % CHANNELS, (column + CHANNELS // 2) % CHANNELS
    straight = load_tile(d_y, width, row, column, mask) * load_tile(cos, CHANNELS, table, own, mask)
    crossed = load_tile(d_y, width, row, column // CHANNELS * CHANNELS + other, mask)
    crossed *= load_tile(sin, CHANNELS, table, other, mask)
    result = straight + tl.where((own < CHANNELS // 2)[None, :], crossed, -crossed)
    store_by_rows(values, stride, scales, scales_stride, top, left, result)
