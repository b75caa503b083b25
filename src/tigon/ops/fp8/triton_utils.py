"""Triton functions with which a kernel writes its result as FP8 operands.

An operand by rows needs 128 channels of a token at once, and one by columns 128 tokens of a channel. So a program takes
a strip of a 128 x 128 block, wide for the first or tall for the second. A block's strips run together, so its inputs
leave memory once, and no program holds more than a quarter of it.
"""

import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.fp8 import reference
from tigon.runtime.device import limits
from tigon.runtime.sizes import ceil_div, warps_for
from tigon.runtime.triton_utils import inside

BLOCK, LEAST_SCALE = tl.constexpr(reference.BLOCK), tl.constexpr(reference.LEAST_SCALE)
STRIP, ELEMENTS_A_THREAD = 32, 32


def strips(like: Tensor, rows: int, width: int, *operands: object) -> tuple[tuple[int], int, int]:
    """The grid, the strip size and the warps of a kernel that writes these operands, of which some may be None."""
    device = limits(like.device)
    size, kinds = min(STRIP * device.tile_growth, BLOCK.value), sum(x is not None for x in operands)
    blocks = ceil_div(rows, BLOCK.value) * ceil_div(width, BLOCK.value)
    return (blocks * kinds * (BLOCK.value // size),), size, warps_for(size * BLOCK.value, ELEMENTS_A_THREAD, device)


@triton.jit
def find_strip(width, HAS_WIDE: tl.constexpr, HAS_TALL: tl.constexpr, STRIP: tl.constexpr):
    """This program's first row and column, and whether its strip is wide."""
    EACH: tl.constexpr = BLOCK // STRIP
    BOTH: tl.constexpr = 2 * EACH if HAS_WIDE and HAS_TALL else EACH
    block, strip, across = tl.program_id(0) // BOTH, tl.program_id(0) % BOTH, tl.cdiv(width, BLOCK)
    is_wide = strip < (EACH if HAS_WIDE else 0)
    down, right = tl.where(is_wide, strip, 0), tl.where(is_wide, 0, strip % EACH)
    return (block // across * EACH + down) * STRIP, (block % across * EACH + right) * STRIP, is_wide


@triton.jit
def pointers(matrix, stride, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Pointers to a tile. Row offsets have 64 bits, since a transpose's rows are as long as there are tokens."""
    return (
        matrix + (row + tl.arange(0, ROWS)).to(tl.int64)[:, None] * stride + (column + tl.arange(0, COLUMNS))[None, :]
    )


@triton.jit
def load_strip(matrix, stride, rows, width, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Loads a tile in fp32, with 0 outside the matrix."""
    mask = inside(rows, width, row, column, ROWS, COLUMNS)
    return tl.load(pointers(matrix, stride, row, column, ROWS, COLUMNS), mask, 0.0).to(tl.float32)


@triton.jit
def scales_of(tile, AXIS: tl.constexpr, DTYPE: tl.constexpr):
    """The scales that map the largest magnitudes along AXIS to the format's. NaN and infinity give NaN values."""
    scale = tl.max(tl.abs(tile), AXIS) * (1 / (448.0 if DTYPE.is_fp8e4nv() else 240.0))
    return tl.where(scale < LEAST_SCALE, LEAST_SCALE, scale)


@triton.jit
def store_values(values, stride, row, column, scaled):
    tl.store(
        pointers(values, stride, row, column, scaled.shape[0], scaled.shape[1]), scaled.to(values.dtype.element_ty)
    )


@triton.jit
def store_by_rows(values, stride, scales, scales_stride, row, column, tile):
    """Quantises and stores an fp32 tile of [rows, 128], which has zeros outside the matrix."""
    scale = scales_of(tile, 1, values.dtype.element_ty)
    tl.store(scales + ((column // BLOCK).to(tl.int64) * scales_stride + row) + tl.arange(0, tile.shape[0]), scale)
    store_values(values, stride, row, column, tile * tl.div_rn(1.0, scale)[:, None])


@triton.jit
def store_by_columns(values, stride, scales, scales_stride, row, column, tile):
    """Quantises and stores the transpose of a tile of [128, columns]."""
    store_by_rows(values, stride, scales, scales_stride, column, row, tl.trans(tile))
