"""Attention's kernels, after FlashAttention-2 (Dao, 2023). With S the logits of a head in one sequence:

    P = exp(S - lse)        O = P V
    delta = rowsum(dO * O)  dS = P * (dO V^T - delta)
    dQ = scale * dS K       dK = scale * dS^T Q        dV = P^T dO        d_sink = -sum(exp(sink - lse) * delta)

In forward and for dQ, a program holds a BLOCK of one head's queries and loops over the keys, a STEP at a time. For dK
and dV it holds keys and loops over queries. So backward computes P twice, and needs no atomics. Each loop first takes
the steps where all pairs are visible, and then those at the edges, with a mask. Blocks count from their sequence's
start, so a sequence is rounded the same wherever it lies in the batch.
For wide heads under a window, `band.py` forms dK and dV instead.

A query sees the keys from `behind` before it to `ahead` after it. D and DV are the widths, padded to powers of two.
"""

import math

import triton.language as tl

from tigon.ops.attention.band import store_step
from tigon.ops.attention.triton_utils import (
    VARYING,
    capped,
    find_range,
    load_rows,
    pack,
    step_start,
    store_rows,
    unpack,
    visible,
)
from tigon.runtime.launch import kernel
from tigon.runtime.triton_utils import LOG2_E, LOWEST, span
from tigon.runtime.varlen import UNIT, find_block, head_at

MASKED = tl.constexpr(-math.inf)
LN_2 = tl.constexpr(math.log(2))


@kernel(do_not_specialize=VARYING, do_not_specialize_on_alignment=["cu_seqlens"])
def tigon_attention_forward(
    out, lse, sinks, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head,
    cu_seqlens, tokens, sequences, search_steps, behind, ahead, scale, softcap,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, D: tl.constexpr,
    DV: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    slot, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    start, length, first = find_block(slot, cu_seqlens, tokens, sequences, search_steps, BLOCK, ROUNDS, True)
    if first >= length:
        return
    q = head_at(q, q_token, q_head, start, head)
    k = head_at(k, k_token, k_head, start, head // GROUP)
    v = head_at(v, v_token, v_head, start, head // GROUP)
    queries = load_rows(q, q_token * UNIT, first, length, BLOCK, WIDTH, D, True)

    row_max, total = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)
    sums = tl.zeros((BLOCK, DV), tl.float32)
    low, inner, inner_end, edges = find_range(first, length, behind, ahead, BLOCK, STEP)
    for EDGE in tl.static_range(2):
        for step in range(edges if EDGE else (inner_end - inner) // STEP):
            at = step_start(step, low, inner, inner_end, STEP, EDGE)
            keys = load_rows(k, k_token * UNIT, at, length, STEP, WIDTH, D, EDGE)
            scores, factor = capped(tl.dot(queries, keys.T, input_precision=PRECISION), scale, softcap)
            if EDGE:
                scores = tl.where(visible(first, at, length, behind, ahead, BLOCK, STEP), scores, MASKED)
            new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)
            weights, rescale = tl.exp2(scores * factor - new_max[:, None]), tl.exp2(row_max - new_max)
            row_max, total = new_max, total * rescale + tl.sum(weights, 1)
            values = load_rows(v, v_token * UNIT, at, length, STEP, V_WIDTH, DV, EDGE)
            sums = tl.dot(weights.to(values.dtype), values, sums * rescale[:, None], input_precision=PRECISION)

    share = 1.0
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
        with_sink = tl.maximum(row_max, sink)
        share = tl.exp2(row_max - with_sink)
        row_max, total = with_sink, total * share + tl.exp2(sink - with_sink)
    store_rows(out, start + first, head, length - first, sums * (share / total)[:, None], HEADS, V_WIDTH)
    row = first + tl.arange(0, BLOCK)
    tl.store(lse + (head.to(tl.int64) * tokens + start) + row, (row_max + tl.log2(total)) * LN_2, row < length)


@kernel(
    do_not_specialize=[*VARYING, "d_out_token", "d_out_head", "band_steps"],
    do_not_specialize_on_alignment=["cu_seqlens"],
)
def tigon_attention_backward_q(
    d_q, d_scores_band, weights_band, band_steps, statistics, sink_terms, out, lse, sinks,
    d_out, d_out_token, d_out_head, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head,
    cu_seqlens, tokens, sequences, search_steps, behind, ahead, scale, softcap,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, D: tl.constexpr,
    DV: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    """Computes dQ. For dK and dV, it packs `lse` in base 2 and delta into `statistics`, or writes the bands."""
    slot, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    start, length, first = find_block(slot, cu_seqlens, tokens, sequences, search_steps, BLOCK, ROUNDS, True)
    if first >= length:
        return
    d_out = head_at(d_out, d_out_token, d_out_head, start, head)
    upstream = load_rows(d_out, d_out_token * UNIT, first, length, BLOCK, V_WIDTH, DV, True)
    out += (start.to(tl.int64) * HEADS + head) * V_WIDTH
    result = load_rows(out, HEADS * V_WIDTH, first, length, BLOCK, V_WIDTH, DV, True)
    delta = tl.sum(upstream.to(tl.float32) * result.to(tl.float32), 1)
    row, head_start = first + tl.arange(0, BLOCK), head.to(tl.int64) * tokens
    lse_2 = tl.load(lse + (head_start + start) + row, row < length, 0.0) * LOG2_E
    if statistics is not None:
        tl.store(statistics + (head_start + start) + row, pack(lse_2, delta), row < length)
    if sink_terms is not None:
        sink_weight = tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2_E - lse_2)
        tl.store(sink_terms + (head_start + start) + row, -sink_weight * delta, row < length)

    if d_q is not None or band_steps is not None:
        q = head_at(q, q_token, q_head, start, head)
        k = head_at(k, k_token, k_head, start, head // GROUP)
        v = head_at(v, v_token, v_head, start, head // GROUP)
        queries = load_rows(q, q_token * UNIT, first, length, BLOCK, WIDTH, D, True)
        sums, token, rows = tl.zeros((BLOCK, D), tl.float32), start + first, length - first
        low, inner, inner_end, edges = find_range(first, length, behind, ahead, BLOCK, STEP)
        for EDGE in tl.static_range(2):
            for step in range(edges if EDGE else (inner_end - inner) // STEP):
                at = step_start(step, low, inner, inner_end, STEP, EDGE)
                keys = load_rows(k, k_token * UNIT, at, length, STEP, WIDTH, D, EDGE)
                values = load_rows(v, v_token * UNIT, at, length, STEP, V_WIDTH, DV, EDGE)
                products = tl.dot(queries, keys.T, input_precision=PRECISION)
                d_weights = tl.dot(upstream, values.T, input_precision=PRECISION)
                scores, factor = capped(products, scale, softcap)
                weights = tl.exp2(scores * factor - lse_2[:, None])
                if EDGE:
                    weights = tl.where(visible(first, at, length, behind, ahead, BLOCK, STEP), weights, 0.0)
                d_scores = weights * (d_weights - delta[:, None])
                if softcap is not None:
                    d_scores *= 1 - scores * scores
                if weights_band is not None:
                    store_step(weights_band, weights, head, band_steps, (at - low) // STEP, tokens, token, rows)
                if d_scores_band is not None:
                    store_step(d_scores_band, d_scores, head, band_steps, (at - low) // STEP, tokens, token, rows)
                sums = tl.dot(d_scores.to(keys.dtype), keys, sums, input_precision=PRECISION)
    if d_q is not None:
        store_rows(d_q, token, head, rows, sums * scale, HEADS, WIDTH)


@kernel(do_not_specialize=[*VARYING, "d_out_token", "d_out_head"], do_not_specialize_on_alignment=["cu_seqlens"])
def tigon_attention_backward_kv(
    d_k, d_v, statistics,
    d_out, d_out_token, d_out_head, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head,
    cu_seqlens, tokens, sequences, search_steps, behind, ahead, scale, softcap,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, D: tl.constexpr,
    DV: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr, ROUNDS: tl.constexpr, SPLITS: tl.constexpr, BRANCH: tl.constexpr,
):  # fmt: skip
    """`d_k` and `d_v` are [tokens, kv_heads * SPLITS, width]: a program sums over one part of a group of query heads.

    All tiles of scores are transposed, as [keys, queries], so that each is the left operand of the next matmul.

    With BRANCH, one loop takes all steps, and a branch masks the edges. Triton splits only the rows of a matmul among
    its warps if it sees the result feed another, and it does not look through a branch. So two warp groups can share
    64 keys and take half the columns each, which leaves registers for both sums.
    """
    SHARE: tl.constexpr = GROUP // SPLITS
    PARTS: tl.constexpr = HEADS // SHARE
    slot, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    start, length, first = find_block(slot, cu_seqlens, tokens, sequences, search_steps, BLOCK, ROUNDS, False)
    if first >= length:
        return
    k = head_at(k, k_token, k_head, start, part // SPLITS)
    keys = load_rows(k, k_token * UNIT, first, length, BLOCK, WIDTH, D, True)
    if d_k is not None:
        v = head_at(v, v_token, v_head, start, part // SPLITS)
        values = load_rows(v, v_token * UNIT, first, length, BLOCK, V_WIDTH, DV, True)

    k_sums, v_sums = tl.zeros((BLOCK, D), tl.float32), tl.zeros((BLOCK, DV), tl.float32)
    low, inner, inner_end, edges = find_range(first, length, ahead, behind, BLOCK, STEP)  # as a key sees them
    clear, clear_end = inner, inner_end
    if BRANCH:
        inner, edges = inner_end, edges + (inner_end - inner) // STEP
    for EDGE in tl.static_range(1 if BRANCH else 0, 2):
        # One loop over steps and heads, so that the pipeline of loads fills once.
        for turn in range(SHARE * (edges if EDGE else (inner_end - inner) // STEP)):
            at, head = step_start(turn // SHARE, low, inner, inner_end, STEP, EDGE), part * SHARE + turn % SHARE
            q_rows = head_at(q, q_token, q_head, start, head)
            d_out_rows = head_at(d_out, d_out_token, d_out_head, start, head)
            queries = load_rows(q_rows, q_token * UNIT, at, length, STEP, WIDTH, D, EDGE)
            upstream = load_rows(d_out_rows, d_out_token * UNIT, at, length, STEP, V_WIDTH, DV, EDGE)
            products = tl.dot(keys, queries.T, input_precision=PRECISION)
            if d_k is not None:
                d_weights = tl.dot(values, upstream.T, input_precision=PRECISION)
            pairs = statistics + (head.to(tl.int64) * tokens + start + at) + tl.arange(0, STEP)
            lse_2, delta = unpack(tl.load(pairs, tl.arange(0, STEP) < length - at, 0) if EDGE else tl.load(pairs))
            scores, factor = capped(products, scale, softcap)
            weights = tl.exp2(scores * factor - lse_2[None, :])
            if BRANCH:
                if (at < clear) | (at >= clear_end):
                    seen = visible(first, at, length, ahead, behind, BLOCK, STEP)
                    weights, scores = tl.where(seen, weights, 0.0), tl.where(seen, scores, 0.0)
                    if d_k is not None:
                        d_weights = tl.where(seen, d_weights, 0.0)
            elif EDGE:
                weights = tl.where(visible(first, at, length, ahead, behind, BLOCK, STEP), weights, 0.0)
            if d_v is not None:
                v_sums = tl.dot(weights.to(upstream.dtype), upstream, v_sums, input_precision=PRECISION)
            if d_k is not None:
                d_scores = weights * (d_weights - delta[None, :])
                if softcap is not None:
                    d_scores *= 1 - scores * scores
                k_sums = tl.dot(d_scores.to(queries.dtype), queries, k_sums, input_precision=PRECISION)
    if d_k is not None:
        store_rows(d_k, start + first, part, length - first, k_sums * scale, PARTS, WIDTH)
    if d_v is not None:
        store_rows(d_v, start + first, part, length - first, v_sums, PARTS, V_WIDTH)


@kernel(do_not_specialize=["rows"])
def tigon_attention_sum_splits(
    parts, total, rows, SPLITS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Sums [rows, SPLITS, WIDTH] to [rows, WIDTH], in a fixed order."""
    row, column = span(tl.program_id(0), ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(parts + (row * SPLITS + split) * WIDTH + column, mask, 0.0)
    tl.store(total + row * WIDTH + column, sums.to(total.dtype.element_ty), mask)
