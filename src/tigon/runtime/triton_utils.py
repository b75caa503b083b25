"""Triton functions that kernels share. Every kernel module imports this one, which patches Triton where needed."""

import torch
import triton
import triton.language as tl

from tigon.runtime.dispatch import INTERPRETED

if INTERPRETED:
    from tigon.runtime.interpreter import mend_interpreter

    mend_interpreter()
elif triton.__version__.startswith(("3.2.", "3.3.")):
    from tigon.runtime.old_triton import backport_syntax

    backport_syntax()

TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
LOG2_E = tl.constexpr(1.4426950408889634)
# The initial running maximum of a softmax. It is finite, so that a logit of -inf gives exp(-inf) = 0 and not exp(NaN).
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def span(index, SIZE: tl.constexpr):
    """The positions in block `index`, in 64 bits, so that offsets made from them cannot wrap."""
    return tl.cast(index, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def tile_positions(rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows, columns and mask, in a flat grid that covers a matrix in reading order."""
    across = tl.cdiv(width, COLUMNS)
    row = span(tl.program_id(0) // across, ROWS)
    column = span(tl.program_id(0) % across, COLUMNS)
    return row, column, (row < rows)[:, None] & (column < width)


@triton.jit
def place_in_groups(tile, down, across, GROUP: tl.constexpr):
    """A matmul tile's row and column. `GROUP` go down before the next across, so both operands stay in the cache."""
    first = tile // (GROUP * across) * GROUP
    height = tl.minimum(down - first, GROUP)
    within = tile % (GROUP * across)
    return first + within % height, within // height


@triton.jit
def load_tile(matrix, stride, row, column, mask):
    """Rows and columns of a matrix with dense rows, in fp32, and 0 outside the mask."""
    return tl.load(matrix + row[:, None] * stride + column[None, :], mask, 0.0).to(tl.float32)


@triton.jit
def load_or(default, source, offsets, mask):
    """An optional operand in fp32, and 0 outside the mask; or `default` where the `source` is None."""
    values = default
    if source is not None:
        values = tl.load(source + offsets, mask, 0.0).to(tl.float32)
    return values


@triton.jit
def store_tile(matrix, stride, row, column, values, mask):
    """Stores rows and columns of a matrix with dense rows, rounded to its dtype."""
    tl.store(matrix + row[:, None] * stride + column[None, :], values.to(matrix.dtype.element_ty), mask)


@triton.jit
def tile_from(matrix, stride, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Pointers to the tile that starts at this row and column. Only its start has 64 bits, to save registers."""
    return (
        matrix + (row.to(tl.int64) * stride + column) + (tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS))
    )


@triton.jit
def inside(rows, width, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The mask of the tile that starts at this row and column of a [rows, width] matrix."""
    return (tl.arange(0, ROWS) < rows - row)[:, None] & (tl.arange(0, COLUMNS) < width - column)


@triton.jit
def halves(tile):
    """The left and the right half of a tile. A matmul's result is split in registers, with no shared memory."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def exp(x):
    """`tl.exp` in a multiply and one instruction. Triton's own spends three more on subnormal results."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def tanh(x):
    """tanh to within a few ulps. Near 0, where the usual quotient cancels, it uses the Taylor series."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    root = tl.rsqrt(tl.exp2(x * (2 * LOG2_E)) + 1)  # squared, it is a reciprocal that costs less than a division
    return tl.where(square < 0.09, series, 1 - 2 * root * root)
