"""dK and dV as plain matmuls, from the P and dS that the kernel for dQ stores in memory.

Wide heads leave few registers, so the kernel for dK and dV is slow to recompute P and dS. Under a causal window they
are a band along the diagonal, which is cheaper to store. Backward then takes five matmuls, not seven.

A band is [heads, steps, tokens, Q_STEP]. A query's steps count from the first key that its block of Q_BLOCK sees.
"""

import triton
import triton.language as tl

from tigon.ops.attention.triton_utils import VARYING, load_rows, store_rows, window_start
from tigon.runtime.launch import kernel
from tigon.runtime.varlen import UNIT, find_block, head_at


@triton.jit
def store_step(band, tile, head, steps, step, tokens, token, rows):
    """Stores a matmul's [Q_BLOCK, Q_STEP] tile in the order in which threads hold it. Any other needs shared memory.

    The rows go to their true places. The columns stay out of order, and `_in_order` mends the sums over them.
    """
    BLOCK: tl.constexpr = tile.shape[0]
    STEP: tl.constexpr = tile.shape[1]
    tile = tl.reshape(tile.to(band.dtype.element_ty), (BLOCK // 16, 2, 8, STEP // 8, 4, 2))
    tile = tl.reshape(tl.permute(tile, (1, 0, 2, 4, 3, 5)), (BLOCK, STEP))
    held = tl.arange(0, BLOCK)[:, None]
    row = held % (BLOCK // 2) // 8 * 16 + held // (BLOCK // 2) * 8 + held % 8
    band += ((head.to(tl.int64) * steps + step) * tokens + token) * STEP
    tl.store(band + (row * STEP + tl.arange(0, STEP)), tile, row < rows)


@triton.jit
def _in_order(sums, STEP: tl.constexpr):
    """Undoes, on the rows of the sums, the permutation that `store_step` left in the band's columns."""
    split = tl.reshape(sums, (sums.shape[0] // STEP, 4, STEP // 8, 2, sums.shape[1]))
    return tl.reshape(tl.permute(split, (0, 2, 1, 3, 4)), sums.shape)


@kernel(
    do_not_specialize=[*VARYING, "d_out_token", "d_out_head", "steps"], do_not_specialize_on_alignment=["cu_seqlens"]
)
def tigon_attention_backward_band(
    d_k, d_v, d_scores, weights, steps,
    d_out, d_out_token, d_out_head, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head,
    cu_seqlens, tokens, sequences, search_steps, behind, ahead, scale, softcap,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, D: tl.constexpr,
    DV: tl.constexpr, PRECISION: tl.constexpr, Q_BLOCK: tl.constexpr, Q_STEP: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    """Each block of one head's keys has one program for dK and another for dV. STEP divides Q_BLOCK."""
    KV_HEADS: tl.constexpr = HEADS // GROUP
    slot, head, side = tl.program_id(0) // (2 * KV_HEADS), tl.program_id(0) // 2 % KV_HEADS, tl.program_id(0) % 2
    start, length, first = find_block(slot, cu_seqlens, tokens, sequences, search_steps, BLOCK, ROUNDS, False)
    if first >= length:
        return
    if d_k is not None:  # noqa: SIM102 (decided at compile time)
        if side == 0:
            k_sums = _sums(
                d_scores, steps, q, q_token, q_head, tokens, start, length, first, head, behind,
                GROUP, WIDTH, D, Q_BLOCK, Q_STEP, BLOCK, STEP,
            )  # fmt: skip
            store_rows(d_k, start + first, head, length - first, k_sums * scale, KV_HEADS, WIDTH)
    if d_v is not None:  # noqa: SIM102
        if side == 1:
            v_sums = _sums(
                weights, steps, d_out, d_out_token, d_out_head, tokens, start, length, first, head, behind,
                GROUP, V_WIDTH, DV, Q_BLOCK, Q_STEP, BLOCK, STEP,
            )  # fmt: skip
            store_rows(d_v, start + first, head, length - first, v_sums, KV_HEADS, V_WIDTH)


@triton.jit
def _sums(
    band, steps, x, x_token, x_head, tokens, start, length, first, kv_head, behind,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, Q_BLOCK: tl.constexpr, Q_STEP: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """band^T x for the keys from `first` on, over the queries that see them and the heads of their group."""
    row, column = tl.arange(0, STEP)[:, None], tl.arange(0, BLOCK)[None, :]
    offsets = (column // Q_STEP).to(tl.int64) * tokens * Q_STEP + (row * Q_STEP + column % Q_STEP)
    sums = tl.zeros((BLOCK, PADDED), tl.float32)
    for turn in range(GROUP * tl.cdiv(tl.minimum(BLOCK + behind, length - first), STEP)):
        at, head = first + turn // GROUP * STEP, kv_head * GROUP + turn % GROUP
        q_first = at // Q_BLOCK * Q_BLOCK
        step = (first - window_start(q_first, behind, Q_STEP)) // Q_STEP
        # Only the steps that these queries' block took were written.
        taken = tl.cdiv(tl.minimum(q_first + Q_BLOCK, length) - first, Q_STEP)
        written = (row < length - at) & (column // Q_STEP >= -step) & (column // Q_STEP < taken)
        tile = tl.load(
            band + ((head.to(tl.int64) * steps + step) * tokens + start + at) * Q_STEP + offsets, written, 0.0
        )
        rows = load_rows(
            head_at(x, x_token, x_head, start, head), x_token * UNIT, at, length, STEP, WIDTH, PADDED, True
        )
        sums = tl.dot(tile.T, rows, sums)
    return _in_order(sums, Q_STEP)
