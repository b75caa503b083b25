"""Kernels for the norm of each head and its rotation. The formulas are those of `ops.norm` and `ops.rope`.

A row is one head of one token, held as its halves a and b, so a tile is full whatever the number of heads. A warp
holds whole rows and never waits for another. Backward finds the inverse rms again, from values that it reads anyway.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.norm.column_sums import sum_columns
from tigon.ops.norm_rope.op import MAX_CHANNELS
from tigon.runtime.device import Limits, limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import dense_vector, strided_heads
from tigon.runtime.sizes import ceil_div, row_tile, warps_for
from tigon.runtime.triton_utils import span


def settings(half: int, elements: int, device: Limits) -> tuple[int, int, int]:
    """Rows, columns and warps for about `elements` of each half: one 16-byte access a thread."""
    rows, columns = row_tile(half, elements, MAX_CHANNELS)
    return rows, columns, warps_for(rows * columns, 8, device)


def forward(
    q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, cos: Tensor, sin: Tensor,
    q_eps: float, k_eps: float, offset: float, token_major: bool, cast: str, new_q: Tensor, new_k: Tensor,
) -> None:  # fmt: skip
    batch, q_heads, tokens, channels = q.shape
    k_heads, device = k.shape[1], limits(q.device)
    q_rows, k_rows = batch * tokens * q_heads, batch * tokens * k_heads
    if q_rows + k_rows == 0:
        return
    rows, columns, warps = settings(channels // 2, device.max_block // 16, device)
    tigon_norm_rope_forward[(ceil_div(q_rows, rows) + ceil_div(k_rows, rows),)](
        *strided_heads(q), dense_vector(q_weight), new_q, q_rows, q_eps,
        *strided_heads(k), dense_vector(k_weight), new_k, k_rows, k_eps,
        *_tables(cos, sin), tokens, offset, q_heads or 1, k_heads or 1, channels // 2, token_major, cast == "early",
        rows, columns, device.zero_strides, num_warps=warps,
    )  # fmt: skip


def backward(
    d_new_q: Tensor | None, d_new_k: Tensor | None,
    q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, cos: Tensor, sin: Tensor,
    q_eps: float, k_eps: float, offset: float, token_major: bool, wanted: list[bool],
    d_q: Tensor | None, d_k: Tensor | None, d_q_weight: Tensor | None, d_k_weight: Tensor | None,
) -> None:  # fmt: skip
    batch, q_heads, tokens, channels = q.shape
    k_heads, device = k.shape[1], limits(q.device)
    q_rows, k_rows = batch * tokens * q_heads, batch * tokens * k_heads
    rows, columns, warps = settings(channels // 2, device.max_block // 4, device)
    # Each processor runs one worker, which loops over the rows of q and then of k, and sums its own weight gradients.
    workers = min(ceil_div(max(q_rows, k_rows, 1), rows), device.processors)
    q_sums = None if d_q_weight is None else q.new_empty((workers, channels), dtype=torch.float32)
    k_sums = None if d_k_weight is None else q.new_empty((workers, channels), dtype=torch.float32)
    tigon_norm_rope_backward[(workers,)](
        *strided_heads(d_new_q), *strided_heads(q), dense_vector(q_weight), d_q, q_sums, q_rows, q_eps,
        *strided_heads(d_new_k), *strided_heads(k), dense_vector(k_weight), d_k, k_sums, k_rows, k_eps,
        *_tables(cos, sin), tokens, offset, q_heads or 1, k_heads or 1, channels // 2, token_major,
        rows, columns, device.zero_strides, num_warps=warps,
    )  # fmt: skip
    sum_columns(q_sums, d_q_weight, k_sums, d_k_weight, workers, channels, device)


def _tables(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, int]:
    """Both tables, and how many of their rows lie between one sequence and the next."""
    return cos.contiguous(), sin.contiguous(), 0 if cos.shape[0] == 1 else cos.shape[1]


@triton.jit
def _locate(row, tokens, HEADS: tl.constexpr, TOKEN_MAJOR: tl.constexpr):
    """The batch entry, head and token of each row, and its place among the rows of an output."""
    position = (row // HEADS).to(tl.uint32)  # a division in 64 bits would cost as much as the norm
    batch = position // tokens.to(tl.uint32)
    token = (position - batch * tokens.to(tl.uint32)).to(tl.int64)
    batch, head = batch.to(tl.int64), row % HEADS
    return batch, head, token, row if TOKEN_MAJOR else (batch * HEADS + head) * tokens + token


@triton.jit
def _load_halves(x, start, mask, HALF: tl.constexpr, COLUMNS: tl.constexpr):
    a = x + start[:, None] + tl.arange(0, COLUMNS)[None, :]
    return tl.load(a, mask, 0.0).to(tl.float32), tl.load(a + HALF, mask, 0.0).to(tl.float32)


@triton.jit
def _store_halves(x, start, a_values, b_values, mask, HALF: tl.constexpr, COLUMNS: tl.constexpr):
    a = x + start[:, None] + tl.arange(0, COLUMNS)[None, :]
    tl.store(a, a_values.to(x.dtype.element_ty), mask)
    tl.store(a + HALF, b_values.to(x.dtype.element_ty), mask)


@triton.jit
def _load_scales(weight, offset, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Both halves of `weight + offset`. Every row reads the weight itself, so it arrives in the tile's layout."""
    a, b = 1.0, 1.0
    if weight is not None:
        inside = (tl.arange(0, COLUMNS) < HALF)[None, :]
        a, b = _load_halves(weight, tl.zeros((ROWS,), tl.int32) if ROWS > 1 else tl.arange(0, 1), inside, HALF, COLUMNS)
        a, b = a + offset, b + offset
    return a, b


@kernel(do_not_specialize=["q_rows", "k_rows", "table_batch", "tokens"])
def tigon_norm_rope_forward(
    q, q_batch, q_head, q_token, q_weight, new_q, q_rows, q_eps,
    k, k_batch, k_head, k_token, k_weight, new_k, k_rows, k_eps, cos, sin, table_batch, tokens, offset,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, TOKEN_MAJOR: tl.constexpr, EARLY: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, REPEAT: tl.constexpr,
):  # fmt: skip
    block, q_blocks = tl.program_id(0), tl.cdiv(q_rows, ROWS)
    if block < q_blocks:
        _forward_block(
            block, q, q_batch, q_head, q_token, q_weight, new_q, q_rows, q_eps,
            cos, sin, table_batch, tokens, offset, Q_HEADS, HALF, TOKEN_MAJOR, EARLY, ROWS, COLUMNS, REPEAT,
        )  # fmt: skip
    else:
        _forward_block(
            block - q_blocks, k, k_batch, k_head, k_token, k_weight, new_k, k_rows, k_eps,
            cos, sin, table_batch, tokens, offset, K_HEADS, HALF, TOKEN_MAJOR, EARLY, ROWS, COLUMNS, REPEAT,
        )  # fmt: skip


@triton.jit
def _forward_block(
    block, x, x_batch, x_head, x_token, weight, y, rows, eps, cos, sin, table_batch, tokens, offset,
    HEADS: tl.constexpr, HALF: tl.constexpr, TOKEN_MAJOR: tl.constexpr, EARLY: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, REPEAT: tl.constexpr,
):  # fmt: skip
    row = span(block, ROWS)
    mask = (row < rows)[:, None] & (tl.arange(0, COLUMNS) < HALF)
    batch, head, token, place = _locate(row, tokens, HEADS, TOKEN_MAJOR)
    a, b = _load_halves(x, batch * x_batch + head * x_head + token * x_token, mask, HALF, COLUMNS)
    cos_a, cos_b = _load_halves(cos, (batch * table_batch + token) * (2 * HALF), mask, HALF, COLUMNS)
    sin_a, sin_b = _load_halves(sin, (batch * table_batch + token) * (2 * HALF), mask, HALF, COLUMNS)
    scale_a, scale_b = _load_scales(weight, offset, HALF, ROWS if REPEAT else 1, COLUMNS)

    inverse = tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * HALF) + eps)[:, None]
    a, b = a * inverse, b * inverse
    if EARLY:
        a, b = a.to(x.dtype.element_ty).to(tl.float32), b.to(x.dtype.element_ty).to(tl.float32)
    a, b = a * scale_a, b * scale_b
    _store_halves(y, place * (2 * HALF), a * cos_a - b * sin_a, b * cos_b + a * sin_b, mask, HALF, COLUMNS)


@kernel(do_not_specialize=["q_rows", "k_rows", "table_batch", "tokens"])
def tigon_norm_rope_backward(
    d_new_q, d_q_batch, d_q_head, d_q_token, q, q_batch, q_head, q_token, q_weight, d_q, q_sums, q_rows, q_eps,
    d_new_k, d_k_batch, d_k_head, d_k_token, k, k_batch, k_head, k_token, k_weight, d_k, k_sums, k_rows, k_eps,
    cos, sin, table_batch, tokens, offset,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, TOKEN_MAJOR: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, REPEAT: tl.constexpr,
):  # fmt: skip
    if d_new_q is not None:
        _backward_rows(
            d_new_q, d_q_batch, d_q_head, d_q_token, q, q_batch, q_head, q_token, q_weight, d_q, q_sums, q_rows, q_eps,
            cos, sin, table_batch, tokens, offset, Q_HEADS, HALF, TOKEN_MAJOR, ROWS, COLUMNS, REPEAT,
        )  # fmt: skip
    if d_new_k is not None:
        _backward_rows(
            d_new_k, d_k_batch, d_k_head, d_k_token, k, k_batch, k_head, k_token, k_weight, d_k, k_sums, k_rows, k_eps,
            cos, sin, table_batch, tokens, offset, K_HEADS, HALF, TOKEN_MAJOR, ROWS, COLUMNS, REPEAT,
        )  # fmt: skip


@triton.jit
def _backward_rows(
    d_y, d_y_batch, d_y_head, d_y_token, x, x_batch, x_head, x_token, weight, d_x, weight_sums, rows, eps,
    cos, sin, table_batch, tokens, offset,
    HEADS: tl.constexpr, HALF: tl.constexpr, TOKEN_MAJOR: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, REPEAT: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, COLUMNS)
    scale_a, scale_b = _load_scales(weight, offset, HALF, ROWS if REPEAT else 1, COLUMNS)
    d_weight_a, d_weight_b = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    # No loads run ahead, since they would stage the tables once for every head. Warps out of step hide the latency.
    for block in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=1):
        row = span(block, ROWS)
        mask = (row < rows)[:, None] & (column < HALF)
        batch, head, token, place = _locate(row, tokens, HEADS, TOKEN_MAJOR)
        a, b = _load_halves(x, batch * x_batch + head * x_head + token * x_token, mask, HALF, COLUMNS)
        d_a, d_b = _load_halves(d_y, batch * d_y_batch + head * d_y_head + token * d_y_token, mask, HALF, COLUMNS)
        cos_a, cos_b = _load_halves(cos, (batch * table_batch + token) * (2 * HALF), mask, HALF, COLUMNS)
        sin_a, sin_b = _load_halves(sin, (batch * table_batch + token) * (2 * HALF), mask, HALF, COLUMNS)

        inverse = tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * HALF) + eps)
        inverse = tl.where(row < rows, inverse, 0.0)[:, None]  # with no eps, a row past the end would add NaN
        a, b = a * inverse, b * inverse
        d_a, d_b = d_a * cos_a + d_b * sin_b, d_b * cos_b - d_a * sin_a
        if weight_sums is not None:
            d_weight_a += d_a * a
            d_weight_b += d_b * b
        if d_x is not None:
            d_a, d_b = d_a * scale_a, d_b * scale_b
            overlap = (tl.sum(d_a * a + d_b * b, 1) / (2 * HALF))[:, None]
            d_a, d_b = (d_a - a * overlap) * inverse, (d_b - b * overlap) * inverse
            _store_halves(d_x, place * (2 * HALF), d_a, d_b, mask, HALF, COLUMNS)
    if weight_sums is not None:
        mine = weight_sums + tl.program_id(0) * (2 * HALF) + column
        tl.store(mine, tl.sum(d_weight_a, 0), column < HALF)
        tl.store(mine + HALF, tl.sum(d_weight_b, 0), column < HALF)
