"""What the scan kernels share: tiles of the inputs and of the chunks' own buffers, and the triangular inverse."""

import triton
import triton.language as tl

from tigon.ops.delta_rule import reference, settings
from tigon.runtime.triton_utils import exp, tile_from

# The rows of a chunk's `factors`. G is the running sum of g within the chunk, and G_end its last value.
READ_Q = tl.constexpr(0)  # exp(G) * Q_SCALE
READ_K = tl.constexpr(1)  # exp(G) * K_SCALE
WRITE = tl.constexpr(2)  # exp(G_end - G) * K_SCALE
BETA = tl.constexpr(3)
Q_SCALE = tl.constexpr(4)  # the call's scale, over the query's norm if that is asked for
K_SCALE = tl.constexpr(5)
G_HIGH = tl.constexpr(6)  # G in two parts: see `running_sums`
G_LOW = tl.constexpr(7)
FADE = tl.constexpr(8)  # exp(G_end), in the first column
FACTORS = tl.constexpr(settings.FACTORS)

# The rows of a chunk's `terms`, which add up to the gradients of g, beta and the skip.
G_PAIRS = tl.constexpr(0)  # dg, through the pairs of tokens within the chunk
BETA_PAIRS = tl.constexpr(1)  # dbeta, but for BY_READ_K
SKIP = tl.constexpr(2)
BY_READ_Q = tl.constexpr(3)  # each of these factors times its gradient; for READ_K, over -beta
BY_READ_K = tl.constexpr(4)
BY_WRITE = tl.constexpr(5)
BY_FADE = tl.constexpr(6)  # in the first column
TERMS = tl.constexpr(7)

EPS = tl.constexpr(reference.EPS)
MAX_VALUE_BLOCK = tl.constexpr(settings.MAX_VALUE_BLOCK)


@triton.jit
def load_tokens(x, stride, at, length, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    """[ROWS, COLUMNS] of a head from token `at` on, and 0 past the sequence's length or the head's width."""
    return tl.load(
        tile_from(x, stride, tl.cast(at, tl.int64), column, ROWS, COLUMNS),
        _inside(length - at, column, ROWS, COLUMNS, WIDTH),
        0.0,
    )


@triton.jit
def store_tokens(x, token, head, rows, column, tile, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    """Stores the first `rows` of a tile into one head of [tokens, heads, WIDTH], whose tokens are STRIDE apart."""
    pointers = tile_from(x + head * WIDTH, STRIDE, token, column, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile.to(x.dtype.element_ty), _inside(rows, column, tile.shape[0], tile.shape[1], WIDTH))


@triton.jit
def _inside(rows, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    mask = tl.arange(0, ROWS)[:, None] < rows
    # Values are padded to the widest kernel's block, so a narrower block may lie wholly past the width.
    if WIDTH // COLUMNS * COLUMNS < WIDTH or WIDTH // MAX_VALUE_BLOCK * MAX_VALUE_BLOCK < WIDTH:
        mask = mask & (column + tl.arange(0, COLUMNS)[None, :] < WIDTH)
    return mask


@triton.jit
def square(x, index, CHUNK: tl.constexpr):
    """Pointers to one of the [CHUNK, CHUNK] matrices in `x`."""
    return tile_from(x, CHUNK, index * CHUNK, 0, CHUNK, CHUNK)


@triton.jit
def vector(x, index, ROW: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr):
    """Pointers to a row of one of the [ROWS, CHUNK] matrices in `x`."""
    return x + (index * ROWS + ROW) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def factor(factors, index, ROW: tl.constexpr, CHUNK: tl.constexpr):
    """Loads one row of a chunk's `factors`."""
    return tl.load(vector(factors, index, ROW, FACTORS, CHUNK))


@triton.jit
def fade_of(factors, index, CHUNK: tl.constexpr):
    """exp(G_end): the decay of the state across the whole chunk."""
    return tl.load(factors + (index * FACTORS + FADE) * CHUNK)


@triton.jit
def running_sums(g):
    """The running sum of g in two parts, so that a difference of two sums is accurate even after a steep decay.

    The high parts are multiples of 2^-10 that stay within 2^13, so their sums are exact. exp(-128) is already 0.
    """
    g = tl.where(g < -128.0, -128.0, g)
    high = tl.floor(g * 1024 + 0.5) * (1 / 1024)
    return tl.cumsum(high, 0), tl.cumsum(g - high, 0)


@triton.jit
def decays(high, low):
    """exp(G_i - G_j) for j <= i, and else 0."""
    at = tl.arange(0, high.shape[0])
    return tl.where(at[:, None] >= at, exp((high[:, None] - high[None, :]) + (low[:, None] - low[None, :])), 0.0)


@triton.jit
def split(x):
    """Two bf16 numbers whose sum has 16 bits of x. It rounds the bits, since a cast there and back is far slower."""
    high = ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (x - high).to(tl.bfloat16)


@triton.jit
def invert(lower, IN_BF16: tl.constexpr, PRECISION: tl.constexpr):
    """The inverse of I plus the part of `lower` below its diagonal, by block substitution.

    Each round doubles the blocks on the diagonal: inverse([[A, 0], [C, B]]) has -inverse(B) C inverse(A) in its
    corner. So every value is one of the result's. The terms of a power series would reach 1e27 for equal keys.
    """
    SIZE: tl.constexpr = lower.shape[0]
    row, column = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    # The highest bit in which a row and a column differ is the size of the corner in which they meet.
    differ = tl.where(row > column, row ^ column, 0)
    inverse = tl.where(row == column, 1.0, tl.where(differ == 1, -lower, 0.0))
    if IN_BF16:
        lower_high, lower_low = split(lower)
    for level in range(1, 4 + (SIZE > 16) + (SIZE > 32)):
        if IN_BF16:
            high, low = split(inverse)
            left = _dot_in_parts(high, low, lower_high, lower_low, tl.zeros_like(inverse))
            left_high, left_low = split(tl.where(differ >> level == 1, -left, 0.0))
            inverse = _dot_in_parts(left_high, left_low, high, low, inverse)
        else:
            left = tl.where(differ >> level == 1, -tl.dot(inverse, lower, input_precision=PRECISION), 0.0)
            inverse += tl.dot(left, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _dot_in_parts(left_high, left_low, right_high, right_low, total):
    return tl.dot(left_high, right_high, tl.dot(left_high, right_low, tl.dot(left_low, right_high, total)))
