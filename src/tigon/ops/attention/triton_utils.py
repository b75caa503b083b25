"""What the attention kernels share: the range of a block's loop, its masks, and loads and stores of its tiles."""

import triton
import triton.language as tl

from tigon.runtime.triton_utils import LOG2_E, tanh, tile_from

VARYING = ["tokens", "sequences", "search_steps", "behind", "ahead"]
VARYING += [f"{name}_{axis}" for name in ("q", "k", "v") for axis in ("token", "head")]


@triton.jit
def find_range(first, length, behind, ahead, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """The steps for a block whose tokens each see `behind` tokens back and `ahead` tokens forward. None is no limit.

    Steps from `inner` to `inner_end` need no mask. The other `edges` steps start at `low`, and skip that part.
    """
    low, inner, inner_end, high = first * 0, first * 0, length, length
    if behind is not None:
        low = window_start(first, behind, STEP)
        inner = tl.cdiv(tl.maximum(first + BLOCK - 1 - behind, 0), STEP) * STEP
    if ahead is not None:
        inner_end, high = tl.minimum(first + ahead + 1, length), tl.minimum(first + BLOCK + ahead, length)
    inner_end = inner_end // STEP * STEP
    inner = tl.minimum(inner, inner_end)
    return low, inner, inner_end, tl.cdiv(high - low - (inner_end - inner), STEP)


@triton.jit
def window_start(first, behind, STEP: tl.constexpr):
    """The start of the first step that the token at `first` can see."""
    return tl.maximum(first - behind, 0) // STEP * STEP


@triton.jit
def step_start(step, low, inner, inner_end, STEP: tl.constexpr, EDGE: tl.constexpr):
    """The first token of a step, counted among the masked steps if EDGE, and else among the unmasked ones."""
    if EDGE:
        at = low + step * STEP
        at = tl.where(at < inner, at, at + (inner_end - inner))
    else:
        at = inner + step * STEP
    return at


@triton.jit
def visible(first, at, length, behind, ahead, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """A [BLOCK, STEP] mask of which tokens from `at` on each token from `first` on can see."""
    own, other = first - at + tl.arange(0, BLOCK)[:, None], tl.arange(0, STEP)[None, :]
    last = length - 1 - at
    if ahead is not None:
        last = tl.minimum(own + ahead, last)
    seen = other <= last
    if behind is not None:
        seen = seen & (other >= own - behind)
    return seen


@triton.jit
def load_rows(x, stride, at, length, ROWS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, EDGE: tl.constexpr):
    """[ROWS, PADDED] from row `at` on, and 0 past the width. Only at an `EDGE` may rows lie past the length."""
    pointers = tile_from(x, stride, at, 0, ROWS, PADDED)
    if EDGE:
        tile = tl.load(pointers, _inside(length - at, ROWS, WIDTH, PADDED), 0.0)
    elif WIDTH < PADDED:
        tile = tl.load(pointers, tl.arange(0, PADDED)[None, :] < WIDTH, 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def store_rows(x, token, head, rows, tile, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """Stores the first `rows` of a tile into one head of a contiguous [tokens, HEADS, WIDTH]."""
    pointers = tile_from(x + head * WIDTH, HEADS * WIDTH, token, 0, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile.to(x.dtype.element_ty), _inside(rows, tile.shape[0], WIDTH, tile.shape[1]))


@triton.jit
def _inside(rows, ROWS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    mask = tl.arange(0, ROWS)[:, None] < rows
    if WIDTH < PADDED:
        mask = mask & (tl.arange(0, PADDED)[None, :] < WIDTH)
    return mask


@triton.jit
def capped(products, scale, softcap):
    """The scores after any softcap, and the factor that makes them logits in base 2, for the caller's FMA."""
    factor = scale * LOG2_E
    if softcap is not None:
        products, factor = tanh(products * (scale / softcap)), softcap * LOG2_E
    return products, factor


@triton.jit
def pack(low, high):
    """Two fp32 numbers as one int64. Each thread loads every column that it holds, so this halves its loads."""
    low, high = low.to(tl.uint32, bitcast=True).to(tl.uint64), high.to(tl.uint32, bitcast=True).to(tl.uint64)
    return (low | (high << 32)).to(tl.int64, bitcast=True)


@triton.jit
def unpack(pair):
    return pair.to(tl.int32).to(tl.float32, bitcast=True), (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True)
