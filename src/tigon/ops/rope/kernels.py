"""Rotary kernels. With a, b the two channels of a pair, and the tables' columns named likewise:

    y_a = x_a * cos_a - x_b * sin_a        y_b = x_b * cos_b + x_a * sin_b

The transpose is the same map with (sin_a, sin_b) replaced by (-sin_b, -sin_a), from the output's layout to the input's.
"""

import functools
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tigon.runtime.device import Limits, limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import strided_heads
from tigon.runtime.sizes import power_of_two_above, row_tile, warps_for
from tigon.runtime.triton_utils import load_tile, span, store_tile


@functools.cache
def settings(heads: int, pairs: int, device: Limits) -> tuple[int, int, int]:
    """Heads, pairs and warps of the tile with which a program loops over one token."""
    elements = min(device.max_block, 1024)
    tile_heads, tile_pairs = row_tile(pairs, elements, elements)
    tile_heads = min(tile_heads, power_of_two_above(heads))
    return tile_heads, tile_pairs, warps_for(tile_heads * tile_pairs, 8, device)


def rotate(
    q: Tensor | None,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    layout: Sequence[bool],
    transposed: bool,
    token_major: bool,
    new_q: Tensor | None,
    new_k: Tensor | None,
) -> None:
    present = q if q is not None and q.numel() else k
    if present is None or not present.numel():
        return
    batch, heads, tokens, channels = present.shape
    tables, _, columns = cos.shape
    x_interleaved, y_interleaved, column_per_pair, trailing = layout
    half = columns if column_per_pair else columns // 2
    # Many models keep a column per pair in one half of a wider table, which is read in place.
    if column_per_pair and cos.stride() == sin.stride() == (tokens * 2 * half, 2 * half, 1):
        columns = 2 * half
    else:
        cos, sin = cos.contiguous(), sin.contiguous()
    tile_heads, tile_pairs, warps = settings(heads, half or channels, device := limits(cos.device))
    tigon_rope[(batch * tokens,)](
        *strided_heads(q), *strided_heads(new_q), *strided_heads(k), *strided_heads(new_k),
        cos, sin, tables * tokens, tokens,
        0 if q is None else q.shape[1], 0 if k is None else k.shape[1], half, channels, columns,
        x_interleaved, y_interleaved, column_per_pair, trailing, transposed, tile_heads, tile_pairs,
        device.zero_strides, num_warps=warps,
    )  # fmt: skip


def table_gradients(d_y: Tensor, x: Tensor, cos: Tensor, layout: Sequence[bool], d_cos: Tensor, d_sin: Tensor) -> None:
    """Writes the contribution of q or of k to the gradients of learned tables."""
    if x.numel() == 0 or cos.numel() == 0:
        d_cos.zero_()
        d_sin.zero_()
        return
    batch, heads, tokens, channels = x.shape
    tables, _, columns = cos.shape
    x_interleaved, y_interleaved, column_per_pair, trailing = layout
    half = columns if column_per_pair else columns // 2
    tile_heads, tile_pairs, warps = settings(heads, half, limits(cos.device))
    tigon_rope_table_grads[(tables * tokens,)](
        *strided_heads(d_y), *strided_heads(x), d_cos, d_sin, batch // tables, tokens,
        heads, half, channels - 2 * half if trailing else 0,
        x_interleaved, y_interleaved, column_per_pair, tile_heads, tile_pairs, num_warps=warps,
    )  # fmt: skip


@kernel(do_not_specialize=["table_rows", "tokens"])
def tigon_rope(
    q, q_batch, q_head, q_token, new_q, new_q_batch, new_q_head, new_q_token,
    k, k_batch, k_head, k_token, new_k, new_k_batch, new_k_head, new_k_token,
    cos, sin, table_rows, tokens,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, CHANNELS: tl.constexpr, COLUMNS: tl.constexpr,
    X_INTERLEAVED: tl.constexpr, Y_INTERLEAVED: tl.constexpr, COLUMN_PER_PAIR: tl.constexpr, TRAILING: tl.constexpr,
    TRANSPOSED: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_PAIRS: tl.constexpr, REPEAT: tl.constexpr,
):  # fmt: skip
    batch, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    table = (tl.program_id(0) % table_rows).to(tl.int64) * COLUMNS
    if Q_HEADS > 0:
        _rotate_heads(
            q + batch * q_batch + token * q_token, q_head,
            new_q + batch * new_q_batch + token * new_q_token, new_q_head,
            cos + table, sin + table, Q_HEADS, HALF, CHANNELS,
            X_INTERLEAVED, Y_INTERLEAVED, COLUMN_PER_PAIR, TRAILING, TRANSPOSED, TILE_HEADS, TILE_PAIRS, REPEAT,
        )  # fmt: skip
    if K_HEADS > 0:
        _rotate_heads(
            k + batch * k_batch + token * k_token, k_head,
            new_k + batch * new_k_batch + token * new_k_token, new_k_head,
            cos + table, sin + table, K_HEADS, HALF, CHANNELS,
            X_INTERLEAVED, Y_INTERLEAVED, COLUMN_PER_PAIR, TRAILING, TRANSPOSED, TILE_HEADS, TILE_PAIRS, REPEAT,
        )  # fmt: skip


@triton.jit
def _rotate_heads(
    x, x_stride, y, y_stride, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr, CHANNELS: tl.constexpr,
    X_INTERLEAVED: tl.constexpr, Y_INTERLEAVED: tl.constexpr, COLUMN_PER_PAIR: tl.constexpr, TRAILING: tl.constexpr,
    TRANSPOSED: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_PAIRS: tl.constexpr, REPEAT: tl.constexpr,
):  # fmt: skip
    READ_INTERLEAVED: tl.constexpr = Y_INTERLEAVED if TRANSPOSED else X_INTERLEAVED
    WRITE_INTERLEAVED: tl.constexpr = X_INTERLEAVED if TRANSPOSED else Y_INTERLEAVED
    STRIDE: tl.constexpr = 0 if REPEAT else 1
    FIRST: tl.constexpr = CHANNELS - 2 * HALF if TRAILING else 0  # of the channels that turn
    REST_START: tl.constexpr = 0 if TRAILING else 2 * HALF
    REST_END: tl.constexpr = FIRST if TRAILING else CHANNELS
    for block in range(tl.cdiv(HEADS, TILE_HEADS)):
        head = span(block, TILE_HEADS)
        live = (head < HEADS)[:, None]
        # A head stride of 0 reads the tables straight into the layout of x. Without it, one row is broadcast.
        copy = head if REPEAT else span(0, 1)
        wanted = (copy < HEADS)[:, None]
        for start in range(0, HALF, TILE_PAIRS):
            x_a, x_b = _load_pairs(x + FIRST, x_stride, head, live, start, HALF, TILE_PAIRS, READ_INTERLEAVED)
            if COLUMN_PER_PAIR:
                pair = start + tl.arange(0, TILE_PAIRS)
                cos_a = load_tile(cos, STRIDE, copy, pair, wanted & (pair < HALF))
                sin_a = load_tile(sin, STRIDE, copy, pair, wanted & (pair < HALF))
                cos_b, sin_b = cos_a, sin_a
            else:
                cos_a, cos_b = _load_pairs(cos, STRIDE, copy, wanted, start, HALF, TILE_PAIRS, Y_INTERLEAVED)
                sin_a, sin_b = _load_pairs(sin, STRIDE, copy, wanted, start, HALF, TILE_PAIRS, Y_INTERLEAVED)
            if TRANSPOSED:
                sin_a, sin_b = -sin_b, -sin_a
            y_a, y_b = x_a * cos_a - x_b * sin_a, x_b * cos_b + x_a * sin_b
            _store_pairs(y + FIRST, y_stride, head, live, start, y_a, y_b, HALF, TILE_PAIRS, WRITE_INTERLEAVED)
        for start in range(REST_START, REST_END, TILE_PAIRS):
            rest = start + tl.arange(0, TILE_PAIRS)
            mask = live & (rest < REST_END)
            store_tile(y, y_stride, head, rest, load_tile(x, x_stride, head, rest, mask), mask)


@kernel(do_not_specialize=["sharers", "tokens"])
def tigon_rope_table_grads(
    d_y, d_y_batch, d_y_head, d_y_token, x, x_batch, x_head, x_token, d_cos, d_sin, sharers, tokens,
    HEADS: tl.constexpr, HALF: tl.constexpr, FIRST: tl.constexpr,
    X_INTERLEAVED: tl.constexpr, Y_INTERLEAVED: tl.constexpr, COLUMN_PER_PAIR: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_PAIRS: tl.constexpr,
):  # fmt: skip
    """One table row, summed over the heads and over the `sharers` batch entries that use it."""
    position = tl.program_id(0).to(tl.int64)
    for start in range(0, HALF, TILE_PAIRS):
        zero = tl.zeros((TILE_HEADS, TILE_PAIRS), tl.float32)
        cos_a, cos_b, sin_a, sin_b = zero, zero, zero, zero
        for sharer in range(sharers):
            batch, token = position // tokens + sharer, position % tokens
            upstream = d_y + batch * d_y_batch + token * d_y_token + FIRST
            source = x + batch * x_batch + token * x_token + FIRST
            for block in range(tl.cdiv(HEADS, TILE_HEADS)):
                head = span(block, TILE_HEADS)
                live = (head < HEADS)[:, None]
                x_a, x_b = _load_pairs(source, x_head, head, live, start, HALF, TILE_PAIRS, X_INTERLEAVED)
                d_a, d_b = _load_pairs(upstream, d_y_head, head, live, start, HALF, TILE_PAIRS, Y_INTERLEAVED)
                cos_a += d_a * x_a
                cos_b += d_b * x_b
                sin_a -= d_a * x_b
                sin_b += d_b * x_a
        _store_sums(d_cos, position, start, cos_a, cos_b, HALF, TILE_PAIRS, Y_INTERLEAVED, COLUMN_PER_PAIR)
        _store_sums(d_sin, position, start, sin_a, sin_b, HALF, TILE_PAIRS, Y_INTERLEAVED, COLUMN_PER_PAIR)


@triton.jit
def _store_sums(
    table, position, start, a, b,
    HALF: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, COLUMN_PER_PAIR: tl.constexpr,
):  # fmt: skip
    """Sums over the heads, and stores the result in one row of a table."""
    if COLUMN_PER_PAIR:
        pair = start + tl.arange(0, PAIRS)
        tl.store(table + position * HALF + pair, tl.sum(a + b, 0), pair < HALF)
    else:
        sum_a, sum_b = tl.sum(a, 0, keep_dims=True), tl.sum(b, 0, keep_dims=True)
        live = tl.full((1, 1), True, tl.int1)
        _store_pairs(table, 2 * HALF, span(position, 1), live, start, sum_a, sum_b, HALF, PAIRS, INTERLEAVED)


@triton.jit
def _load_pairs(x, stride, head, live, start, HALF: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Channels a and b of the pairs from `start` on. Interleaved ones take one wide load, split in registers."""
    if INTERLEAVED:
        channel = 2 * start + tl.arange(0, 2 * PAIRS)
        both = load_tile(x, stride, head, channel, live & (channel < 2 * HALF)[None, :])
        a, b = tl.split(tl.reshape(both, (head.shape[0], PAIRS, 2)))
    else:
        pair = start + tl.arange(0, PAIRS)
        mask = live & (pair < HALF)[None, :]
        a, b = load_tile(x, stride, head, pair, mask), load_tile(x, stride, head, pair + HALF, mask)
    return a, b


@triton.jit
def _store_pairs(
    y, stride, head, live, start, a, b, HALF: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
):
    if INTERLEAVED:
        channel = 2 * start + tl.arange(0, 2 * PAIRS)
        both = tl.reshape(tl.join(a, b), (head.shape[0], 2 * PAIRS))
        store_tile(y, stride, head, channel, both, live & (channel < 2 * HALF)[None, :])
    else:
        pair = start + tl.arange(0, PAIRS)
        mask = live & (pair < HALF)[None, :]
        store_tile(y, stride, head, pair, a, mask)
        store_tile(y, stride, head, pair + HALF, b, mask)
