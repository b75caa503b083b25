"""The gated delta rule by chunks, after Yang, Kautz and Hatamizadeh (2024): the kernels that go along a sequence.

For a chunk that starts from the state S, with G the running sum of g in it, and D_ij = exp(G_i - G_j) for j <= i:

    T = inverse(I + strictly_lower(beta K K^T * D))        P = Q K^T * D
    U = T beta (V - exp(G) K S)                            O = exp(G) Q S + P U
    S' = exp(G_end) S + K^T exp(G_end - G) U

    Z = T^T (P^T dO + exp(G_end - G) K dS')                dS = exp(G_end) dS' + Q^T exp(G) dO - K^T exp(G) beta Z

With no `inverses`, U = beta V and dS lacks its last term. That is Mamba-2's scan (Dao and Gu, 2024).

`prepare` forms T and P for all chunks at once. A scan then takes a BLOCK of one head's value channels. It holds the
state transposed, so each result is the left operand of the next matmul and stays in registers. The norms of q and k
only enter the `factors` that scale those results, so q and k go to the matrix units as they are.

Chunks count from their sequence's start, in the slots of `find_block`. A chunk's buffers are at slot * HEADS + head.
In bf16, T is kept as two parts: over a run of equal keys its rounding errors would add up, and can make S grow.
"""

import triton
import triton.language as tl

from tigon.ops.delta_rule.triton_utils import (
    BETA,
    EPS,
    FACTORS,
    FADE,
    G_HIGH,
    G_LOW,
    K_SCALE,
    Q_SCALE,
    READ_K,
    READ_Q,
    WRITE,
    decays,
    factor,
    fade_of,
    invert,
    load_tokens,
    running_sums,
    split,
    square,
    store_tokens,
    vector,
)
from tigon.runtime.launch import kernel
from tigon.runtime.triton_utils import exp, tile_from
from tigon.runtime.varlen import UNIT, find_block, head_at

VARYING = ["tokens", "sequences", "search_steps"]
VARYING += [f"{name}_{axis}" for name in ("q", "k", "v") for axis in ("token", "head")]


@kernel(
    do_not_specialize=[*VARYING, "g_token", "g_head", "beta_token", "beta_head"],
    do_not_specialize_on_alignment=["cu_seqlens", "g", "beta"],
)
def tigon_delta_rule_prepare(
    g, g_token, g_head, beta, beta_token, beta_head, scale, NORMALIZE: tl.constexpr,
    factors, scores, inverses, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head,
    cu_seqlens, tokens, sequences, search_steps,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, D: tl.constexpr,
    DV: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes a chunk's `factors`, P to `scores`, and T to `inverses`."""
    index, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % HEADS
    start, length, first = find_block(
        tl.program_id(0) // HEADS, cu_seqlens, tokens, sequences, search_steps, CHUNK, 1, False
    )
    if first >= length:
        return
    dtype: tl.constexpr = scores.dtype.element_ty
    at = tl.arange(0, CHUNK)
    token, live = (start + first).to(tl.int64) + at, at < length - first
    gates = tl.load(g + token * g_token + head.to(tl.int64) * g_head, live, 0.0).to(tl.float32)
    rates = tl.load(beta + token * beta_token + head.to(tl.int64) * beta_head, live, 0.0).to(tl.float32)

    q, k = head_at(q, q_token, q_head, start, head // GROUP), head_at(k, k_token, k_head, start, head // GROUP)
    qk, kk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    q_scale, k_scale = tl.full((CHUNK,), 1.0, tl.float32), tl.full((CHUNK,), 1.0, tl.float32)
    q_squares, k_squares = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for column in range(0, WIDTH, BLOCK):
        queries = load_tokens(q, q_token * UNIT, first, length, column, CHUNK, BLOCK, WIDTH).to(dtype)
        keys = load_tokens(k, k_token * UNIT, first, length, column, CHUNK, BLOCK, WIDTH).to(dtype)
        qk = tl.dot(queries, keys.T, qk, input_precision=PRECISION)
        if inverses is not None:
            kk = tl.dot(keys, keys.T, kk, input_precision=PRECISION)
        if NORMALIZE:
            q_squares += tl.sum(queries.to(tl.float32) * queries.to(tl.float32), 1)
            k_squares += tl.sum(keys.to(tl.float32) * keys.to(tl.float32), 1)
    if NORMALIZE:
        q_scale, k_scale = tl.rsqrt(q_squares + EPS), tl.rsqrt(k_squares + EPS)
    q_scale *= scale

    high, low = running_sums(gates)
    high_end, low_end = tl.sum(tl.where(at == CHUNK - 1, high, 0.0)), tl.sum(tl.where(at == CHUNK - 1, low, 0.0))
    tl.store(vector(factors, index, READ_Q, FACTORS, CHUNK), exp(high + low) * q_scale)
    tl.store(vector(factors, index, READ_K, FACTORS, CHUNK), exp(high + low) * k_scale)
    tl.store(vector(factors, index, WRITE, FACTORS, CHUNK), exp((high_end - high) + (low_end - low)) * k_scale)
    tl.store(vector(factors, index, BETA, FACTORS, CHUNK), rates)
    tl.store(vector(factors, index, Q_SCALE, FACTORS, CHUNK), q_scale)
    tl.store(vector(factors, index, K_SCALE, FACTORS, CHUNK), k_scale)
    tl.store(vector(factors, index, G_HIGH, FACTORS, CHUNK), high)
    tl.store(vector(factors, index, G_LOW, FACTORS, CHUNK), low)
    tl.store(vector(factors, index, FADE, FACTORS, CHUNK), tl.zeros_like(high) + exp(high_end + low_end))

    weights = decays(high, low) * k_scale[None, :]
    tl.store(square(scores, index, CHUNK), (qk * weights * q_scale[:, None]).to(dtype))
    if inverses is not None:
        inverse = invert(kk * weights * (rates * k_scale)[:, None], dtype == tl.bfloat16, PRECISION)
        if dtype == tl.bfloat16:
            inverse_high, inverse_low = split(inverse)
            tl.store(square(inverses, 2 * index, CHUNK), inverse_high)
            tl.store(square(inverses, 2 * index + 1, CHUNK), inverse_low)
        else:
            tl.store(square(inverses, index, CHUNK), inverse)


@kernel(do_not_specialize=VARYING, do_not_specialize_on_alignment=["cu_seqlens", "skip"])
def tigon_delta_rule_forward(
    out, final, initial, skip,
    factors, scores, inverses, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head,
    cu_seqlens, tokens, sequences, search_steps,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, D: tl.constexpr,
    DV: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    _scan(
        tl.program_id(0), out, final, None, None, initial, skip,
        factors, scores, inverses, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head, cu_seqlens, tokens,
        HEADS, GROUP, WIDTH, V_WIDTH, D, DV, CHUNK, PRECISION, BLOCK, STAGES,
    )  # fmt: skip


@kernel(do_not_specialize=[*VARYING, "d_out_token", "d_out_head"], do_not_specialize_on_alignment=["cu_seqlens"])
def tigon_delta_rule_backward_states(
    states, updates, initial, d_states, d_updates, d_initial, d_final, d_out, d_out_token, d_out_head,
    factors, scores, inverses, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head,
    cu_seqlens, tokens, sequences, search_steps,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, D: tl.constexpr,
    DV: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Writes each chunk's S^T and dS'^T as [DV, D], and U and Z as [CHUNK, DV].

    dS does not depend on S. So the scan that finds S again runs beside the one that goes back, and not before it.
    """
    scans = sequences * (HEADS * (DV // BLOCK))
    if tl.program_id(0) < scans:
        _scan_back(
            tl.program_id(0), d_states, d_updates, d_initial, d_final, d_out, d_out_token, d_out_head,
            factors, scores, inverses, q, q_token, q_head, k, k_token, k_head, cu_seqlens, tokens,
            HEADS, GROUP, WIDTH, V_WIDTH, D, DV, CHUNK, PRECISION, BLOCK, STAGES,
        )  # fmt: skip
    elif states is not None:
        _scan(
            tl.program_id(0) - scans, None, None, states, updates, initial, None,
            factors, scores, inverses, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head, cu_seqlens, tokens,
            HEADS, GROUP, WIDTH, V_WIDTH, D, DV, CHUNK, PRECISION, BLOCK, STAGES,
        )  # fmt: skip


@triton.jit
def _scan(
    program, out, final, states, updates, initial, skip,
    factors, scores, inverses, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head, cu_seqlens, tokens,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, D: tl.constexpr,
    DV: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Carries a BLOCK of one head's state along a sequence, and writes those of its four outputs that are not None."""
    dtype: tl.constexpr = scores.dtype.element_ty
    owner, head, column, start, length, first_index = _place(program, cu_seqlens, tokens, HEADS, DV, CHUNK, BLOCK)
    q, k = head_at(q, q_token, q_head, start, head // GROUP), head_at(k, k_token, k_head, start, head // GROUP)
    v = head_at(v, v_token, v_head, start, head)
    state = _load_state(initial, owner, column, WIDTH, V_WIDTH, D, BLOCK)
    if skip is not None:
        passed = tl.load(skip + head).to(tl.float32)
    for chunk in tl.range(tl.cdiv(length, CHUNK), num_stages=STAGES):
        at, index = chunk * CHUNK, first_index + tl.cast(chunk, tl.int64) * HEADS
        fade = fade_of(factors, index, CHUNK)
        keys = load_tokens(k, k_token * UNIT, at, length, 0, CHUNK, D, WIDTH).to(dtype)
        values = load_tokens(v, v_token * UNIT, at, length, column, CHUNK, BLOCK, V_WIDTH).T.to(tl.float32)
        rounded = state.to(dtype)
        if states is not None:
            tl.store(tile_from(states, D, index * DV + column, 0, BLOCK, D), rounded)
        update = values
        if inverses is not None:
            update -= (
                tl.dot(rounded, keys.T, input_precision=PRECISION) * factor(factors, index, READ_K, CHUNK)[None, :]
            )
        update *= factor(factors, index, BETA, CHUNK)[None, :]
        if out is not None:
            queries = load_tokens(q, q_token * UNIT, at, length, 0, CHUNK, D, WIDTH).to(dtype)
            result = (
                tl.dot(rounded, queries.T, input_precision=PRECISION) * factor(factors, index, READ_Q, CHUNK)[None, :]
            )
            if skip is not None:
                result += passed * values
        if inverses is not None:
            update = _solve(update.to(dtype), inverses, index, True, PRECISION)
        if out is not None:
            result = tl.dot(
                update.to(dtype), tl.load(square(scores, index, CHUNK)).T, result, input_precision=PRECISION
            )
            rounded = result.to(out.dtype.element_ty)
            store_tokens(out, start + at, head, length - at, column, rounded.T, HEADS * V_WIDTH, V_WIDTH)
        if updates is not None:
            tl.store(tile_from(updates, DV, index * CHUNK, column, CHUNK, BLOCK), update.to(dtype).T)
        written = (update * factor(factors, index, WRITE, CHUNK)[None, :]).to(dtype)
        state = tl.dot(written, keys, state * fade, input_precision=PRECISION)
    _store_state(final, owner, column, state, WIDTH, V_WIDTH)


@triton.jit
def _scan_back(
    program, d_states, d_updates, d_initial, d_final, d_out, d_out_token, d_out_head,
    factors, scores, inverses, q, q_token, q_head, k, k_token, k_head, cu_seqlens, tokens,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, D: tl.constexpr,
    DV: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Carries the state's gradient from a sequence's end to its start."""
    dtype: tl.constexpr = scores.dtype.element_ty
    owner, head, column, start, length, first_index = _place(program, cu_seqlens, tokens, HEADS, DV, CHUNK, BLOCK)
    q, k = head_at(q, q_token, q_head, start, head // GROUP), head_at(k, k_token, k_head, start, head // GROUP)
    d_out = head_at(d_out, d_out_token, d_out_head, start, head)
    d_state = _load_state(d_final, owner, column, WIDTH, V_WIDTH, D, BLOCK)
    chunks = tl.cdiv(length, CHUNK)
    for step in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - step
        at, index = chunk * CHUNK, first_index + tl.cast(chunk, tl.int64) * HEADS
        fade = fade_of(factors, index, CHUNK)
        keys = load_tokens(k, k_token * UNIT, at, length, 0, CHUNK, D, WIDTH).to(dtype)
        queries = load_tokens(q, q_token * UNIT, at, length, 0, CHUNK, D, WIDTH).to(dtype)
        upstream = load_tokens(d_out, d_out_token * UNIT, at, length, column, CHUNK, BLOCK, V_WIDTH).to(dtype).T
        rounded = d_state.to(dtype)
        if d_states is not None:
            tl.store(tile_from(d_states, D, index * DV + column, 0, BLOCK, D), rounded)
        d_update = tl.dot(rounded, keys.T, input_precision=PRECISION) * factor(factors, index, WRITE, CHUNK)[None, :]
        d_update = tl.dot(upstream, tl.load(square(scores, index, CHUNK)), d_update, input_precision=PRECISION)
        if inverses is not None:
            d_update = _solve(d_update.to(dtype), inverses, index, False, PRECISION)
        if d_updates is not None:
            tl.store(tile_from(d_updates, DV, index * CHUNK, column, CHUNK, BLOCK), d_update.to(dtype).T)
        read = (upstream.to(tl.float32) * factor(factors, index, READ_Q, CHUNK)[None, :]).to(dtype)
        d_state = tl.dot(read, queries, d_state * fade, input_precision=PRECISION)
        if inverses is not None:
            recall = -factor(factors, index, READ_K, CHUNK) * factor(factors, index, BETA, CHUNK)
            d_state = tl.dot((d_update * recall[None, :]).to(dtype), keys, d_state, input_precision=PRECISION)
    _store_state(d_initial, owner, column, d_state, WIDTH, V_WIDTH)


@triton.jit
def _place(
    program, cu_seqlens, tokens, HEADS: tl.constexpr, DV: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr
):
    """A scan's `sequence * HEADS + head`, head, first channel, sequence start and length, and first chunk.

    A head's blocks are neighbours in the grid, so that they find its keys in the cache.
    """
    owner, column = program // (DV // BLOCK), program % (DV // BLOCK) * BLOCK
    sequence, head = owner // HEADS, owner % HEADS
    # Whatever the bounds hold, the sequence lies inside the tensors.
    start = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence), 0), tokens)
    length = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence + 1), start), tokens) - start
    return owner.to(tl.int64), head, column, start, length, (start // CHUNK + sequence).to(tl.int64) * HEADS + head


@triton.jit
def _solve(x, inverses, index, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr):
    """x T, or with TRANSPOSED x T^T, for the chunk's triangular inverse T."""
    PARTS: tl.constexpr = 2 if x.dtype == tl.bfloat16 else 1
    total = tl.zeros(x.shape, tl.float32)
    for part in tl.static_range(PARTS):
        inverse = tl.load(square(inverses, PARTS * index + part, x.shape[1]))
        total = tl.dot(x, inverse.T if TRANSPOSED else inverse, total, input_precision=PRECISION)
    return total


@triton.jit
def _load_state(x, owner, column, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr):
    """A [BLOCK, D] tile of the transpose of a [WIDTH, V_WIDTH] state, or zeros."""
    state = tl.zeros((BLOCK, D), tl.float32)
    if x is not None:
        state = load_tokens(x + owner * WIDTH * V_WIDTH, V_WIDTH, 0, WIDTH, column, D, BLOCK, V_WIDTH).to(tl.float32).T
    return state


@triton.jit
def _store_state(x, owner, column, state, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr):
    if x is not None:
        store_tokens(x, owner * WIDTH, 0, WIDTH, column, state.T, V_WIDTH, V_WIDTH)
