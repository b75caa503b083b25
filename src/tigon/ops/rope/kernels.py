"""Rotary kernels. With a, b the two halves of the turning channels, and the tables split likewise:

    y_a = x_a * cos_a - x_b * sin_a        y_b = x_b * cos_b + x_a * sin_b

The transpose is the same map with (sin_a, sin_b) replaced by (-sin_b, -sin_a).
"""

import triton
import triton.language as tl
from torch import Tensor

from tigon.runtime.device import Limits, limits
from tigon.runtime.layout import dense_last_axis
from tigon.runtime.pieces import load_tile, span, store_tile
from tigon.runtime.sizes import power_of_two_above, row_tile, warps_for


def settings(heads: int, channels: int, device: Limits) -> tuple[int, int, int]:
    """Heads, channels and warps of the tile in which a program walks one token."""
    elements = min(device.max_block, 1024)
    tile_heads, tile_channels = row_tile(channels, elements, elements)
    tile_heads = min(tile_heads, power_of_two_above(heads))
    return tile_heads, tile_channels, warps_for(tile_heads * tile_channels, 8, device)


def rotate(
    q: Tensor | None,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    transposed: bool,
    token_major: bool,
    new_q: Tensor | None,
    new_k: Tensor | None,
) -> None:
    present = [x for x in (q, k) if x is not None and x.numel()]
    if not present:
        return
    batch, heads, tokens, channels = present[0].shape
    half = cos.shape[2] // 2
    tile_heads, tile_channels, warps = settings(heads, half or channels, limits(cos.device))
    _rotate[(batch * tokens,)](
        *_strided(q), *_strided(new_q), *_strided(k), *_strided(new_k),
        cos.contiguous(), sin.contiguous(), cos.shape[0] * tokens, tokens,
        0 if q is None else q.shape[1], 0 if k is None else k.shape[1], half, channels,
        transposed, tile_heads, tile_channels, num_warps=warps,
    )  # fmt: skip


def table_gradients(d_y: Tensor, x: Tensor, cos: Tensor, d_cos: Tensor, d_sin: Tensor) -> None:
    """What one of q and k adds to the gradients of learned tables."""
    if x.numel() == 0 or cos.numel() == 0:
        d_cos.zero_()
        d_sin.zero_()
        return
    batch, heads, tokens, _ = x.shape
    half = cos.shape[2] // 2
    tile_heads, tile_channels, warps = settings(heads, half, limits(cos.device))
    _table_gradients[(cos.shape[0] * tokens,)](
        *_strided(d_y), *_strided(x), d_cos, d_sin, batch // cos.shape[0], tokens, heads, half,
        tile_heads, tile_channels, num_warps=warps,
    )  # fmt: skip


def _strided(x: Tensor | None) -> tuple[Tensor | None, int, int, int]:
    """A tensor with its batch, head and token strides."""
    if x is None:
        return None, 0, 0, 0
    x = dense_last_axis(x)
    batch_stride, head_stride, token_stride, _ = x.stride()
    return x, batch_stride, head_stride, token_stride


@triton.jit(do_not_specialize=["table_rows", "tokens"])
def _rotate(
    q, q_batch, q_head, q_token, new_q, new_q_batch, new_q_head, new_q_token,
    k, k_batch, k_head, k_token, new_k, new_k_batch, new_k_head, new_k_token,
    cos, sin, table_rows, tokens,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, CHANNELS: tl.constexpr,
    TRANSPOSED: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_CHANNELS: tl.constexpr,
):  # fmt: skip
    batch, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    table = (tl.program_id(0) % table_rows).to(tl.int64) * (2 * HALF)
    if Q_HEADS > 0:
        _rotate_heads(
            q + batch * q_batch + token * q_token, q_head,
            new_q + batch * new_q_batch + token * new_q_token, new_q_head,
            cos + table, sin + table, Q_HEADS, HALF, CHANNELS, TRANSPOSED, TILE_HEADS, TILE_CHANNELS,
        )  # fmt: skip
    if K_HEADS > 0:
        _rotate_heads(
            k + batch * k_batch + token * k_token, k_head,
            new_k + batch * new_k_batch + token * new_k_token, new_k_head,
            cos + table, sin + table, K_HEADS, HALF, CHANNELS, TRANSPOSED, TILE_HEADS, TILE_CHANNELS,
        )  # fmt: skip


@triton.jit
def _rotate_heads(
    x, x_stride, y, y_stride, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr, CHANNELS: tl.constexpr,
    TRANSPOSED: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_CHANNELS: tl.constexpr,
):  # fmt: skip
    for block in range(tl.cdiv(HEADS, TILE_HEADS)):
        head = span(block, TILE_HEADS)
        for start in range(0, HALF, TILE_CHANNELS):
            a = start + tl.arange(0, TILE_CHANNELS)
            b, mask = a + HALF, (head < HEADS)[:, None] & (a < HALF)
            x_a, x_b = load_tile(x, x_stride, head, a, mask), load_tile(x, x_stride, head, b, mask)
            # A head stride of 0 reads the tables straight into the layout of x.
            cos_a, cos_b = load_tile(cos, 0, head, a, mask), load_tile(cos, 0, head, b, mask)
            sin_a, sin_b = load_tile(sin, 0, head, a, mask), load_tile(sin, 0, head, b, mask)
            if TRANSPOSED:
                sin_a, sin_b = -sin_b, -sin_a
            store_tile(y, y_stride, head, a, x_a * cos_a - x_b * sin_a, mask)
            store_tile(y, y_stride, head, b, x_b * cos_b + x_a * sin_b, mask)
        for start in range(2 * HALF, CHANNELS, TILE_CHANNELS):
            rest = start + tl.arange(0, TILE_CHANNELS)
            mask = (head < HEADS)[:, None] & (rest < CHANNELS)
            store_tile(y, y_stride, head, rest, load_tile(x, x_stride, head, rest, mask), mask)


@triton.jit(do_not_specialize=["sharers", "tokens"])
def _table_gradients(
    d_y, d_y_batch, d_y_head, d_y_token, x, x_batch, x_head, x_token, d_cos, d_sin, sharers, tokens,
    HEADS: tl.constexpr, HALF: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_CHANNELS: tl.constexpr,
):  # fmt: skip
    """One table row, summed over the heads and over the `sharers` batch entries that use it."""
    position = tl.program_id(0).to(tl.int64)
    for start in range(0, HALF, TILE_CHANNELS):
        a = start + tl.arange(0, TILE_CHANNELS)
        b = a + HALF
        zero = tl.zeros((TILE_HEADS, TILE_CHANNELS), tl.float32)
        cos_a, cos_b, sin_a, sin_b = zero, zero, zero, zero
        for sharer in range(sharers):
            batch, token = position // tokens + sharer, position % tokens
            upstream, source = d_y + batch * d_y_batch + token * d_y_token, x + batch * x_batch + token * x_token
            for block in range(tl.cdiv(HEADS, TILE_HEADS)):
                head = span(block, TILE_HEADS)
                mask = (head < HEADS)[:, None] & (a < HALF)
                x_a, x_b = load_tile(source, x_head, head, a, mask), load_tile(source, x_head, head, b, mask)
                d_a, d_b = load_tile(upstream, d_y_head, head, a, mask), load_tile(upstream, d_y_head, head, b, mask)
                cos_a += d_a * x_a
                cos_b += d_b * x_b
                sin_a -= d_a * x_b
                sin_b += d_b * x_a
        table = position * (2 * HALF)
        tl.store(d_cos + table + a, tl.sum(cos_a, 0), a < HALF)
        tl.store(d_cos + table + b, tl.sum(cos_b, 0), a < HALF)
        tl.store(d_sin + table + a, tl.sum(sin_a, 0), a < HALF)
        tl.store(d_sin + table + b, tl.sum(sin_b, 0), a < HALF)
