"""LoRA's matmuls, with dropout inside. With m an adapter's mask, p its rate and s its scale:

    low = (m * x) a^T / (1 - p)       y += s low b^T
    d_low = s d_y b / (1 - p)         d_b = s d_y^T low
    d_x += m * (d_low a)              d_a = d_low^T (m * x)

Each is bound by its one pass over a tensor of [tokens, width]. A sum along that tensor is split among programs, which
write their parts in fp32. Those are added in a fixed order, so there are no atomics.

`a` is [adapters, RANK, width], `b` is transposed to [RANK, width], and `low` is [adapters, tokens, RANK].
"""

import triton
import triton.language as tl

from tigon.ops.linear.lora import masks
from tigon.runtime.launch import kernel
from tigon.runtime.triton_utils import inside, span, tile_from

ROUNDS, LEVELS = tl.constexpr(masks.ROUNDS), tl.constexpr(masks.LEVELS)
M0, M1 = map(tl.constexpr, masks.MULTIPLIERS)
W0, W1 = map(tl.constexpr, masks.INCREMENTS)


@triton.jit
def _threshold(adapter, THRESHOLDS: tl.constexpr):
    """`THRESHOLDS[adapter]`, for an index that is only known at run time."""
    found = tl.full((), THRESHOLDS[0], tl.uint32)
    for at in tl.static_range(1, len(THRESHOLDS)):
        found = tl.where(adapter == at, tl.full((), THRESHOLDS[at], tl.uint32), found)
    return found


@triton.jit
def _philox(seed, c0, c1, c2, c3):
    """As `tl.philox`, but with one multiplication for both halves of a product."""
    k0, k1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    for _ in tl.static_range(ROUNDS):
        p0, p2 = c0.to(tl.uint64) * M0, c2.to(tl.uint64) * M1
        c0, c2 = (p2 >> 32).to(tl.uint32) ^ c1 ^ k0, (p0 >> 32).to(tl.uint32) ^ c3 ^ k1
        c1, c3 = p2.to(tl.uint32), p0.to(tl.uint32)
        k0, k1 = tl.add(k0, W0, sanitize_overflow=False), tl.add(k1, W1, sanitize_overflow=False)
    return c0, c1, c2, c3


@triton.jit
def _dropout(tile, seed, adapter, threshold, row, column):
    """Zeroes what `masks.kept` drops, in the tile whose corner is at this row and column."""
    ROWS: tl.constexpr = tile.shape[0]
    COUNTERS: tl.constexpr = tile.shape[1] // 8
    zeros = tl.zeros((ROWS, COUNTERS), tl.uint32)
    across = (column // 8 + tl.arange(0, COUNTERS)).to(tl.uint32)[None, :]
    token = (row + tl.arange(0, ROWS)).to(tl.uint32)[:, None]
    w0, w1, w2, w3 = _philox(seed, zeros + across, zeros + token, zeros + tl.cast(adapter, tl.uint32), zeros)
    words = tl.join(tl.join(w0, w2), tl.join(w1, w3))
    bits = tl.reshape(tl.join(words << 16, words), (ROWS, COUNTERS // 4, 4, 4, 2))  # only the upper 16 bits count
    bits = tl.reshape(tl.permute(bits, (0, 1, 3, 2, 4)), tile.shape)
    return tl.where(bits >= threshold << 16, tile, tl.zeros_like(tile))


@triton.jit
def _tile(matrix, rows, width, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The pointers and the mask of a tile of a contiguous matrix."""
    pointers = tile_from(matrix, width, tl.cast(row, tl.int32), column, ROWS, COLUMNS)
    return pointers, inside(rows, width, row, column, ROWS, COLUMNS)


@triton.jit
def _load(matrix, rows, width, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    pointers, mask = _tile(matrix, rows, width, row, column, ROWS, COLUMNS)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _store(matrix, rows, width, row, column, tile):
    pointers, mask = _tile(matrix, rows, width, row, column, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile.to(matrix.dtype.element_ty), mask)


@triton.jit
def _pack_adapter(
    a, b, packed_a, packed_b, rank, outputs, inputs, RANK: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr
):
    if a is not None:
        column, first = tl.program_id(0) * BLOCK_K, tl.program_id(1) * BLOCK_R
        _store(packed_a, RANK, inputs, first, column, _load(a, rank, inputs, first, column, BLOCK_R, BLOCK_K))
        _store(packed_b, RANK, outputs, first, column, _load(b, outputs, rank, column, first, BLOCK_K, BLOCK_R).T)


@kernel()
def tigon_lora_pack(
    a0, b0, packed_a0, packed_b0, rank0, outputs0,
    a1, b1, packed_a1, packed_b1, rank1, outputs1,
    a2, b2, packed_a2, packed_b2, rank2, outputs2,
    inputs, RANK: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Casts up to three adapters, and pads their ranks with zeros."""
    _pack_adapter(a0, b0, packed_a0, packed_b0, rank0, outputs0, inputs, RANK, BLOCK_R, BLOCK_K)
    _pack_adapter(a1, b1, packed_a1, packed_b1, rank1, outputs1, inputs, RANK, BLOCK_R, BLOCK_K)
    _pack_adapter(a2, b2, packed_a2, packed_b2, rank2, outputs2, inputs, RANK, BLOCK_R, BLOCK_K)


@triton.jit
def _place(ADAPTERS: tl.constexpr, RANK: tl.constexpr, BLOCK_R: tl.constexpr):
    """This program's tile, adapter and first rank. Those that share a tile run together, so it leaves memory once."""
    BLOCKS: tl.constexpr = RANK // BLOCK_R
    rest, first = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BLOCK_R
    return rest // ADAPTERS, rest % ADAPTERS, first


@kernel(do_not_specialize=["tokens", "steps"], do_not_specialize_on_alignment=["key"])
def tigon_lora_down(
    x, a, key, parts, tokens, width, steps, THRESHOLDS: tl.constexpr, RANK: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`parts` is [splits, adapters, tokens, RANK]. A split covers `steps` blocks of columns."""
    tile, adapter, first = _place(len(THRESHOLDS), RANK, BLOCK_R)
    row, split, threshold = tile * BLOCK_T, tl.program_id(1), _threshold(adapter, THRESHOLDS)
    if key is not None:
        seed = tl.load(key)
    a += (adapter * RANK).to(tl.int64) * width
    sums = tl.zeros((BLOCK_T, BLOCK_R), tl.float32)
    for step in range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(width, BLOCK_K))):
        given = _load(x, tokens, width, row, step * BLOCK_K, BLOCK_T, BLOCK_K)
        if key is not None:
            given = _dropout(given, seed, adapter, threshold, row, step * BLOCK_K)
        weights = _load(a, RANK, width, first, step * BLOCK_K, BLOCK_R, BLOCK_K)
        sums = tl.dot(given.to(weights.dtype), weights.T, sums, input_precision=PRECISION)
    if key is not None:
        sums *= LEVELS / (LEVELS - threshold.to(tl.float32))
    parts += (split * len(THRESHOLDS) + adapter).to(tl.int64) * tokens * RANK
    _store(parts, tokens, RANK, row, first, sums)


@kernel(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["key"])
def tigon_lora_up(
    low, weights, key, bias, out, scale, tokens, width, ADD: tl.constexpr, THRESHOLDS: tl.constexpr,
    RANK: tl.constexpr, PRECISION: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`out [+]= [bias +] scale * the sum of each adapter's m * (low @ weights)`: an update of y, or of d_x."""
    across = tl.cdiv(width, BLOCK_K)
    row, column = tl.program_id(0) // across * BLOCK_T, tl.program_id(0) % across * BLOCK_K
    total = tl.zeros((BLOCK_T, BLOCK_K), tl.float32)
    for adapter in tl.static_range(len(THRESHOLDS)):
        sums = total if key is None else tl.zeros((BLOCK_T, BLOCK_K), tl.float32)
        for first in range(0, RANK, BLOCK_R):
            left = _load(low, tokens, RANK, row, first, BLOCK_T, BLOCK_R)
            right = _load(weights, RANK, width, first, column, BLOCK_R, BLOCK_K)
            sums = tl.dot(left, right, sums, input_precision=PRECISION)
        if key is None:
            total = sums
        else:
            total += _dropout(sums, tl.load(key), adapter, tl.full((), THRESHOLDS[adapter], tl.uint32), row, column)
        low, weights = low + tokens.to(tl.int64) * RANK, weights + tl.cast(width, tl.int64) * RANK
    total *= scale
    if bias is not None:
        columns = column + tl.arange(0, BLOCK_K)
        total += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)[None, :]
    if ADD:
        total += _load(out, tokens, width, row, column, BLOCK_T, BLOCK_K).to(tl.float32)
    _store(out, tokens, width, row, column, total)


@kernel(do_not_specialize=["adapter", "tokens"], do_not_specialize_on_alignment=["key"])
def tigon_lora_mask(
    x, key, out, adapter, tokens, width, ADD: tl.constexpr, THRESHOLD: tl.constexpr, BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`out [+]= m * x`."""
    across = tl.cdiv(width, BLOCK_K)
    row, column = tl.program_id(0) // across * BLOCK_T, tl.program_id(0) % across * BLOCK_K
    tile = _load(x, tokens, width, row, column, BLOCK_T, BLOCK_K).to(tl.float32)
    tile = _dropout(tile, tl.load(key), adapter, tl.full((), THRESHOLD, tl.uint32), row, column)
    if ADD:
        tile += _load(out, tokens, width, row, column, BLOCK_T, BLOCK_K).to(tl.float32)
    _store(out, tokens, width, row, column, tile)


@kernel(do_not_specialize=["tokens", "steps"], do_not_specialize_on_alignment=["key"])
def tigon_lora_a_gradient(
    x, d_low, key, parts, tokens, width, steps, THRESHOLDS: tl.constexpr, RANK: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`parts` is [splits, adapters, RANK, width]. A split covers `steps` blocks of tokens."""
    tile, adapter, first = _place(len(THRESHOLDS), RANK, BLOCK_R)
    column, split, threshold = tile * BLOCK_K, tl.program_id(1), _threshold(adapter, THRESHOLDS)
    if key is not None:
        seed = tl.load(key)
    d_low += adapter.to(tl.int64) * tokens * RANK
    sums = tl.zeros((BLOCK_K, BLOCK_R), tl.float32)
    for step in range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(tokens, BLOCK_T))):
        given = _load(x, tokens, width, step * BLOCK_T, column, BLOCK_T, BLOCK_K)
        if key is not None:
            given = _dropout(given, seed, adapter, threshold, step * BLOCK_T, column)
        upstream = _load(d_low, tokens, RANK, step * BLOCK_T, first, BLOCK_T, BLOCK_R)
        sums = tl.dot(given.to(upstream.dtype).T, upstream, sums, input_precision=PRECISION)
    parts += (split * len(THRESHOLDS) + adapter).to(tl.int64) * RANK * width
    _store(parts, RANK, width, first, column, sums.T)


@kernel(do_not_specialize=["tokens", "steps"])
def tigon_lora_b_gradient(
    d_y, low, b, b_parts, low_parts, b_scale, low_scale, tokens, width, rank, steps, RANK: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One pass over `d_y` gives d_b, as [splits, width, rank], and d_low, as [blocks of columns, tokens, RANK]."""
    column, split = tl.program_id(0) * BLOCK_K, tl.program_id(1)
    weights = _load(b, RANK, width, 0, column, RANK, BLOCK_K)
    low_parts += tl.program_id(0).to(tl.int64) * tokens * RANK
    sums = tl.zeros((BLOCK_K, RANK), tl.float32)
    for step in range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(tokens, BLOCK_T))):
        upstream = _load(d_y, tokens, width, step * BLOCK_T, column, BLOCK_T, BLOCK_K).to(weights.dtype)
        lows = _load(low, tokens, RANK, step * BLOCK_T, 0, BLOCK_T, RANK)
        sums = tl.dot(upstream.T, lows, sums, input_precision=PRECISION)
        d_low = tl.dot(upstream, weights.T, input_precision=PRECISION)
        _store(low_parts, tokens, RANK, step * BLOCK_T, 0, d_low * low_scale)
    _store(b_parts + split.to(tl.int64) * width * rank, width, rank, column, 0, sums * b_scale)


@triton.jit
def _add_parts(parts, total, count, vectors, block, PARTS: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr):
    size, at = vectors.to(tl.int64) * VECTOR, span(block, BLOCK)
    sums = tl.zeros((PARTS, BLOCK), tl.float32)
    for first in range(0, count, PARTS):
        part = first + tl.arange(0, PARTS)[:, None]
        sums += tl.load(parts + part * size + at[None, :], (part < count) & (at < size)[None, :], 0.0)
    tl.store(total + at, tl.sum(sums, 0).to(total.dtype.element_ty), at < size)


@kernel(do_not_specialize=["count", "vectors", "other_count", "other_vectors"])
def tigon_lora_add_parts(
    parts, total, count, vectors, other_parts, other_total, other_count, other_vectors,
    VECTOR: tl.constexpr, OTHER_VECTOR: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Sums [count, vectors * VECTOR] over its first axis. Any further programs do the same for the other parts."""
    blocks = tl.cdiv(vectors, BLOCK // VECTOR)
    if tl.program_id(0) < blocks:
        _add_parts(parts, total, count, vectors, tl.program_id(0), PARTS, BLOCK, VECTOR)
    elif other_parts is not None:
        block = tl.program_id(0) - blocks
        _add_parts(other_parts, other_total, other_count, other_vectors, block, PARTS, BLOCK, OTHER_VECTOR)
