"""The gradients of all chunks at once, from the S, dS', U and Z that the scans stored. `kernels.py` has the notation.

    dQK = dO U^T * D        dKK = -strictly_lower(beta Z U^T * D)        dV = beta Z
    dQ = exp(G) dO S^T + dQK K
    dK = exp(G_end - G) U dS'^T - exp(G) beta Z S^T + dQK^T Q + (dKK + dKK^T) K

dQK and dKK pass through memory. That keeps each kernel within its registers, and no matmul's result is transposed on
its way to another, which is where Triton 3.4 to 3.7.0 is known to give wrong results on Hopper.

dg_t is the sum over all paths that cross token t, each of which has the factor exp(g_t). The usual running sum of dG
has terms that cancel, and whose rounding would drown the gradient of a steep decay.
"""

import triton
import triton.language as tl

from tigon.ops.delta_rule.kernels import VARYING
from tigon.ops.delta_rule.triton_utils import (
    BETA,
    BETA_PAIRS,
    BY_FADE,
    BY_READ_K,
    BY_READ_Q,
    BY_WRITE,
    EPS,
    G_HIGH,
    G_LOW,
    G_PAIRS,
    K_SCALE,
    Q_SCALE,
    READ_K,
    READ_Q,
    SKIP,
    TERMS,
    WRITE,
    decays,
    factor,
    fade_of,
    load_tokens,
    split,
    square,
    store_tokens,
    vector,
)
from tigon.runtime.launch import kernel
from tigon.runtime.triton_utils import load_or, tile_from
from tigon.runtime.varlen import UNIT, find_block, head_at

_VARYING = [*VARYING, "d_out_token", "d_out_head"]


@kernel(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["cu_seqlens", "skip"])
def tigon_delta_rule_backward_pairs(
    d_v, D_V_TOKEN: tl.constexpr, d_qk, d_kk, terms, skip, updates, d_updates, d_out, d_out_token, d_out_head,
    factors, scores, inverses, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head,
    cu_seqlens, tokens, sequences, search_steps,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, D: tl.constexpr,
    DV: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """For a chunk of a value head: dV, dQK, dKK, and the `terms` that need no state."""
    index, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % HEADS
    start, length, first = find_block(
        tl.program_id(0) // HEADS, cu_seqlens, tokens, sequences, search_steps, CHUNK, 1, False
    )
    if first >= length:
        return
    dtype: tl.constexpr = scores.dtype.element_ty
    d_out, v = head_at(d_out, d_out_token, d_out_head, start, head), head_at(v, v_token, v_head, start, head)
    rates = factor(factors, index, BETA, CHUNK)
    d_scores, d_lower = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    d_rates, d_skip = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)  # on the diagonals
    if terms is not None:
        q, k = head_at(q, q_token, q_head, start, head // GROUP), head_at(k, k_token, k_head, start, head // GROUP)
        queries = load_tokens(q, q_token * UNIT, first, length, 0, CHUNK, D, WIDTH).to(dtype)
        keys = load_tokens(k, k_token * UNIT, first, length, 0, CHUNK, D, WIDTH).to(dtype)
    for column in range(0, V_WIDTH, BLOCK):
        upstream = load_tokens(d_out, d_out_token * UNIT, first, length, column, CHUNK, BLOCK, V_WIDTH).to(dtype)
        d_update = tl.load(tile_from(d_updates, DV, index * CHUNK, column, CHUNK, BLOCK))
        if d_qk is not None:
            update = tl.load(tile_from(updates, DV, index * CHUNK, column, CHUNK, BLOCK))
            d_scores = tl.dot(upstream, update.T, d_scores, input_precision=PRECISION)
            if d_kk is not None:
                d_lower = tl.dot(d_update, update.T, d_lower, input_precision=PRECISION)
        if terms is not None:
            values = load_tokens(v, v_token * UNIT, first, length, column, CHUNK, BLOCK, V_WIDTH).to(dtype)
            d_rates = tl.dot(d_update, values.T, d_rates, input_precision=PRECISION)
            if skip is not None:
                d_skip = tl.dot(upstream, values.T, d_skip, input_precision=PRECISION)
        if d_v is not None:
            d_values = d_update.to(tl.float32) * rates[:, None]
            if skip is not None:
                d_values += tl.load(skip + head).to(tl.float32) * upstream.to(tl.float32)
            store_tokens(d_v, start + first, head, length - first, column, d_values, D_V_TOKEN, V_WIDTH)

    by_rates, by_skip = _diagonal(d_rates), _diagonal(d_skip)
    if d_qk is not None:
        row, other = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
        k_scale = factor(factors, index, K_SCALE, CHUNK)
        weights = decays(factor(factors, index, G_HIGH, CHUNK), factor(factors, index, G_LOW, CHUNK)) * k_scale[None, :]
        d_scores *= weights * factor(factors, index, Q_SCALE, CHUNK)[:, None]
        tl.store(square(d_qk, index, CHUNK), d_scores.to(dtype))
        if d_kk is not None:
            d_lower *= tl.where(row > other, weights, 0.0) * -k_scale[:, None]
            tl.store(square(d_kk, index, CHUNK), (d_lower * rates[:, None]).to(dtype))
        if terms is not None:
            paths = d_scores * tl.dot(queries, keys.T, input_precision=PRECISION)  # from token j to token i
            if d_kk is not None:
                d_lower *= tl.dot(keys, keys.T, input_precision=PRECISION)
                by_rates += tl.sum(d_lower, 1)
                paths += d_lower * rates[:, None]
            before = tl.where(row < other, 1.0, 0.0).to(dtype)  # gives, at [i, t], the paths from any j < t
            if dtype == tl.bfloat16:  # paths between like keys cancel
                high, low = split(paths)
                crossing = tl.dot(high, before, tl.dot(low, before))
            else:
                crossing = tl.dot(paths, before, input_precision=PRECISION)
            tl.store(vector(terms, index, G_PAIRS, TERMS, CHUNK), tl.sum(tl.where(row >= other, crossing, 0.0), 0))
            tl.store(vector(terms, index, BETA_PAIRS, TERMS, CHUNK), by_rates)
            tl.store(vector(terms, index, SKIP, TERMS, CHUNK), by_skip)


@kernel(do_not_specialize=[*_VARYING, "first_side", "sides"], do_not_specialize_on_alignment=["cu_seqlens"])
def tigon_delta_rule_backward_keys(
    d_q, D_Q_TOKEN: tl.constexpr, d_k, D_K_TOKEN: tl.constexpr, terms, first_side, sides, NORMALIZE: tl.constexpr,
    d_qk, d_kk, states, d_states, updates, d_updates, d_out, d_out_token, d_out_head,
    factors, scores, inverses, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head,
    cu_seqlens, tokens, sequences, search_steps,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, D: tl.constexpr,
    DV: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """For a chunk of a key head: dQ on side 0 or dK on side 1, summed over its value heads, and the other `terms`.

    The two sides are neighbours, so that one finds the states in the cache.
    """
    KEY_HEADS: tl.constexpr = HEADS // GROUP
    side, owner = first_side + tl.program_id(0) % sides, tl.program_id(0) // sides
    key_head = owner % KEY_HEADS
    start, length, first = find_block(owner // KEY_HEADS, cu_seqlens, tokens, sequences, search_steps, CHUNK, 1, False)
    if first >= length:
        return
    dtype: tl.constexpr = scores.dtype.element_ty
    q, k = head_at(q, q_token, q_head, start, key_head), head_at(k, k_token, k_head, start, key_head)
    queries = load_tokens(q, q_token * UNIT, first, length, 0, CHUNK, D, WIDTH).to(dtype)
    keys = load_tokens(k, k_token * UNIT, first, length, 0, CHUNK, D, WIDTH).to(dtype)
    total = tl.zeros((CHUNK, D), tl.float32)
    if side == 0:
        for member in range(GROUP):
            index = owner.to(tl.int64) * GROUP + member
            read, fade = factor(factors, index, READ_Q, CHUNK), fade_of(factors, index, CHUNK)
            d_out_rows = head_at(d_out, d_out_token, d_out_head, start, key_head * GROUP + member)
            found, overlap = tl.zeros((CHUNK, D), tl.float32), tl.zeros((BLOCK, BLOCK), tl.float32)
            for column in range(0, V_WIDTH, BLOCK):
                upstream = load_tokens(d_out_rows, d_out_token * UNIT, first, length, column, CHUNK, BLOCK, V_WIDTH)
                state = tl.load(tile_from(states, D, index * DV + column, 0, BLOCK, D))
                found = tl.dot(upstream.to(dtype), state, found, input_precision=PRECISION)
                if terms is not None:
                    d_state = tl.load(tile_from(d_states, D, index * DV + column, 0, BLOCK, D))
                    overlap = tl.dot(state, d_state.T, overlap, input_precision=PRECISION)
            total += found * read[:, None]
            if terms is not None:
                tl.store(terms + (index * TERMS + BY_FADE) * CHUNK, tl.sum(_diagonal(overlap)) * fade)
                tl.store(vector(terms, index, BY_READ_Q, TERMS, CHUNK), _row_dots(found, queries, PRECISION) * read)
            if d_q is not None:
                total = tl.dot(tl.load(square(d_qk, index, CHUNK)), keys, total, input_precision=PRECISION)
        if d_q is not None:
            total = _through_norm(total, queries, NORMALIZE, PRECISION)
            store_tokens(d_q, start + first, key_head, length - first, 0, total, D_Q_TOKEN, WIDTH)
    else:
        for member in range(GROUP):
            index = owner.to(tl.int64) * GROUP + member
            write, read = factor(factors, index, WRITE, CHUNK), factor(factors, index, READ_K, CHUNK)
            rates = factor(factors, index, BETA, CHUNK)
            if d_k is not None:
                d_scores = tl.load(square(d_qk, index, CHUNK))
                if d_kk is not None:
                    d_lower = tl.load(square(d_kk, index, CHUNK))
            found = _through_state(updates, d_states, index, V_WIDTH, D, DV, CHUNK, PRECISION, BLOCK)
            total += found * write[:, None]
            if terms is not None:
                tl.store(vector(terms, index, BY_WRITE, TERMS, CHUNK), _row_dots(found, keys, PRECISION) * write)
            # Here, this makes the compiler add the first product before it starts the second, so no register spills.
            if d_k is not None:
                total = tl.dot(d_scores.T, queries, total, input_precision=PRECISION)
            if d_kk is not None:
                found = _through_state(d_updates, states, index, V_WIDTH, D, DV, CHUNK, PRECISION, BLOCK)
                total -= found * (read * rates)[:, None]
                if terms is not None:
                    tl.store(vector(terms, index, BY_READ_K, TERMS, CHUNK), _row_dots(found, keys, PRECISION) * read)
                if d_k is not None:
                    total = tl.dot(d_lower, keys, total, input_precision=PRECISION)
                    total = tl.dot(d_lower.T, keys, total, input_precision=PRECISION)
        if d_k is not None:
            total = _through_norm(total, keys, NORMALIZE, PRECISION)
            store_tokens(d_k, start + first, key_head, length - first, 0, total, D_K_TOKEN, WIDTH)


@kernel(do_not_specialize=["tokens", "sequences", "search_steps"], do_not_specialize_on_alignment=["cu_seqlens"])
def tigon_delta_rule_backward_gates(
    d_g, d_beta, d_skip, terms, factors, initial, d_final, cu_seqlens, tokens, sequences, search_steps,
    HEADS: tl.constexpr, CHUNK: tl.constexpr, DELTA: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
):  # fmt: skip
    """Adds up a chunk's `terms`. Each result is [tokens, HEADS]."""
    STATE: tl.constexpr = WIDTH * V_WIDTH
    index, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % HEADS
    start, length, first = find_block(
        tl.program_id(0) // HEADS, cu_seqlens, tokens, sequences, search_steps, CHUNK, 1, False
    )
    if first >= length:
        return
    at = tl.arange(0, CHUNK)
    place, live = ((start + first).to(tl.int64) + at) * HEADS + head, at < length - first
    if d_g is not None:
        reads = tl.load(vector(terms, index, BY_READ_Q, TERMS, CHUNK))
        if DELTA:
            reads -= tl.load(vector(terms, index, BY_READ_K, TERMS, CHUNK)) * factor(factors, index, BETA, CHUNK)
        earlier_writes = tl.load(vector(terms, index, BY_WRITE, TERMS, CHUNK) - 1, at > 0, 0.0)
        total = tl.cumsum(reads, 0, reverse=True) + tl.cumsum(earlier_writes, 0)
        by_fade = tl.load(terms + (index * TERMS + BY_FADE) * CHUNK)
        if initial is not None and d_final is not None:  # noqa: SIM102
            if length <= CHUNK:  # both ends of this path are given, and their rounding would drown a few tokens' paths
                owner = index - (start // CHUNK).to(tl.int64) * HEADS
                by_fade = _dot(initial + owner * STATE, d_final + owner * STATE, STATE) * fade_of(factors, index, CHUNK)
        total += tl.load(vector(terms, index, G_PAIRS, TERMS, CHUNK)) + by_fade
        tl.store(d_g + place, total.to(d_g.dtype.element_ty), live)
    if d_beta is not None:
        total = tl.load(vector(terms, index, BETA_PAIRS, TERMS, CHUNK))
        if DELTA:
            total -= tl.load(vector(terms, index, BY_READ_K, TERMS, CHUNK))
        tl.store(d_beta + place, total.to(d_beta.dtype.element_ty), live)
    if d_skip is not None:
        tl.store(d_skip + place, tl.load(vector(terms, index, SKIP, TERMS, CHUNK)), live)


@triton.jit
def _dot(left, right, SIZE: tl.constexpr):
    sums = tl.zeros((512,), tl.float32)
    for start in range(0, SIZE, 512):
        at = start + tl.arange(0, 512)
        sums += load_or(0.0, left, at, at < SIZE) * load_or(0.0, right, at, at < SIZE)
    return tl.sum(sums)


@triton.jit
def _through_state(
    rows, states, index,
    V_WIDTH: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """The matmul of a chunk's `rows`, [CHUNK, DV], with its state, [DV, D]."""
    total = tl.zeros((CHUNK, D), tl.float32)
    for column in range(0, V_WIDTH, BLOCK):
        left = tl.load(tile_from(rows, DV, index * CHUNK, column, CHUNK, BLOCK))
        state = tl.load(tile_from(states, D, index * DV + column, 0, BLOCK, D))
        total = tl.dot(left, state, total, input_precision=PRECISION)
    return total


@triton.jit
def _diagonal(matrix):
    at = tl.arange(0, matrix.shape[0])
    return tl.sum(tl.where(at[:, None] == at, matrix, 0.0), 1)


@triton.jit
def _row_dots(left, right, PRECISION: tl.constexpr):
    """The dot product of each pair of rows, as a matmul's diagonal. That keeps `right` out of the full registers."""
    return _diagonal(tl.dot(left.to(right.dtype), right.T, input_precision=PRECISION))


@triton.jit
def _through_norm(gradient, x, NORMALIZE: tl.constexpr, PRECISION: tl.constexpr):
    """Completes a `gradient` that took the L2 norm of x as a constant, by removing its component along x."""
    if NORMALIZE:
        at = tl.arange(0, x.shape[0])
        # This brings x from shared memory in the gradient's layout.
        rows = tl.dot(tl.where(at[:, None] == at, 1.0, 0.0).to(x.dtype), x, input_precision=PRECISION)
        gradient -= rows * (tl.sum(gradient * rows, 1) / (tl.sum(rows * rows, 1) + EPS))[:, None]
    return gradient
