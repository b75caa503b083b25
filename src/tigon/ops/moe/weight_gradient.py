"""The experts' weight gradients: one matmul for each expert, summed over its run of rows.

Here the rows are the axis that is summed, so a gather would change the addresses at every step. That costs a third of
the speed, and more than copying the tokens into sorted order first. An adapter's gradients are bound by
memory instead, so they do gather.
"""

import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.moe.matmuls import expert_tile, rank_block
from tigon.ops.moe.routing import Routes
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.sizes import ceil_div, row_tile, warps_for
from tigon.runtime.tiles import matmul_precision
from tigon.runtime.triton_utils import halves, inside, place_in_groups, span, store_tile, tile_from


def weight_grad_matmul(
    by_choice: Tensor, by_token: Tensor, weights: Tensor | None, routes: Routes, out: Tensor
) -> None:
    """`out[expert] = by_choice[its rows].T @ by_token[their tokens]`. `out` may be contiguous or transposed.

    The routing `weights` multiply `by_token`, which is then a gradient under the loss scale. In fp16, an activation
    times a small weight would underflow.
    """
    left, right = by_choice, _in_sorted_order(by_token, weights, routes)
    if not out.is_contiguous():
        left, right, out = right, left, out.mT
    tile, programs = expert_tile(left, persistent=True), limits(out.device).processors
    tigon_moe_weight_grad_matmul[(programs,)](
        left, right, routes.bounds, out, *out.shape, matmul_precision(left), tile.rows, tile.columns, tile.block_k,
        tile.group, programs, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def lora_grad_matmul(
    low: Tensor, source: Tensor, by_token: bool, weights: Tensor | None, routes: Routes, out: Tensor
) -> None:
    """`out[expert] = low[its rows].T @ source[its rows]`, or with `by_token`, `source[their tokens]`.

    The routing `weights` multiply the operand that has the loss scale: `source` if it is by token, and else `low`.
    """
    (experts, rank, width), tile = out.shape, expert_tile(source)
    rows, columns = min(rank_block(rank, tile), 32), min(tile.columns, 128)
    tigon_moe_lora_grad_matmul[(experts * ceil_div(rank, rows) * ceil_div(width, columns),)](
        low, source, source.stride(0), routes.tokens if by_token else None, weights, routes.slots, routes.bounds, out,
        rank, width, matmul_precision(source), rows, columns, tile.block_k,
        num_warps=warps_for(columns, 1, limits(out.device)), num_stages=tile.stages,
    )  # fmt: skip


def _in_sorted_order(by_token: Tensor, weights: Tensor | None, routes: Routes) -> Tensor:
    (rows,), width, block = routes.tokens.shape, by_token.shape[1], limits(by_token.device).max_block
    tile_rows, tile_columns = row_tile(width, min(16 * block, 4096), min(block, 256))
    copy = by_token.new_empty(rows, width)
    if rows:
        tigon_moe_gather_rows[(ceil_div(rows, tile_rows) * ceil_div(width, tile_columns),)](
            by_token, by_token.stride(0), weights, *routes, copy, rows, width, tile_rows, tile_columns
        )
    return copy


@kernel(do_not_specialize=["rows"])
def tigon_moe_gather_rows(
    source, stride, weights, slots, tokens, bounds, copy, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Goes down a few columns at a time, which stay in the cache for all the choices of a token."""
    down = tl.cdiv(rows, ROWS)
    row, column = span(tl.program_id(0) % down, ROWS), span(tl.program_id(0) // down, COLUMNS)
    mask = ((row >= tl.load(bounds)) & (row < rows))[:, None] & (column < width)
    last = tl.minimum(row, rows - 1)
    values = tl.load(source + tl.load(tokens + last).to(tl.int64)[:, None] * stride + column, mask, 0.0)
    if weights is not None:
        values = values.to(tl.float32) * tl.load(weights + tl.load(slots + last)).to(tl.float32)[:, None]
    store_tile(copy, width, row, column, values, mask)


@triton.jit
def _place(tile, down, across, GROUP: tl.constexpr):
    m, n = place_in_groups(tile % (down * across), down, across, GROUP)
    return tile // (down * across), m, n


@kernel(do_not_specialize=["experts"])
def tigon_moe_weight_grad_matmul(
    left, right, bounds, out, experts, height, width, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """A tile is summed over a whole run, so each element is rounded once, and an expert with no token gets zeros."""
    STRIP: tl.constexpr = COLUMNS // 2
    down, across = tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    # The loops are flattened, so the next tile's operands arrive during the epilogue, which counts tiles for itself.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), experts * down * across, PROGRAMS, flatten=True):
        expert, m, n = _place(tile, down, across, GROUP)
        start, stop = tl.load(bounds + expert), tl.load(bounds + expert + 1)
        steps = tl.maximum(tl.cdiv(stop - start, BLOCK_K), 1)
        tl.assume(steps > 0)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(steps):
            a = _load_tile(left, height, start + step * BLOCK_K, stop, m * ROWS, BLOCK_K, ROWS)
            b = _load_tile(right, width, start + step * BLOCK_K, stop, n * COLUMNS, BLOCK_K, COLUMNS)
            sums = tl.dot(a.T, b, sums, input_precision=PRECISION)

        finished += PROGRAMS
        done_expert, done_m, done_n = _place(finished, down, across, GROUP)
        matrix, strips = out + done_expert.to(tl.int64) * height * width, halves(sums.to(out.dtype.element_ty))
        for part in tl.static_range(2):
            row, column = done_m * ROWS, done_n * COLUMNS + part * STRIP
            mask = inside(height, width, row, column, ROWS, STRIP)
            tl.store(tile_from(matrix, width, row, column, ROWS, STRIP), strips[part], mask)


@kernel()
def tigon_moe_lora_grad_matmul(
    low, source, stride, tokens, weights, slots, bounds, out, rank, width, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The tiles of one strip of `source` are neighbours in the grid, so it is read from memory once."""
    down, across = tl.cdiv(rank, ROWS), tl.cdiv(width, COLUMNS)
    expert = tl.program_id(0) // (down * across)
    r, column = span(tl.program_id(0) % down, ROWS), span(tl.program_id(0) // down % across, COLUMNS)
    stop, sums = tl.load(bounds + expert + 1), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.load(bounds + expert), stop, BLOCK_K):
        row = tl.cast(start, tl.int64) + tl.arange(0, BLOCK_K)
        live = row < stop
        at = row if tokens is None else tl.load(tokens + row, live, 0).to(tl.int64)
        a = tl.load(low + row[:, None] * rank + r, live[:, None] & (r < rank), 0.0)
        b = tl.load(source + at[:, None] * stride + column, live[:, None] & (column < width), 0.0)
        if weights is not None:
            weight = tl.load(weights + tl.load(slots + row, live, 0), live, 0.0).to(tl.float32)[:, None]
            if tokens is None:
                a = (a.to(tl.float32) * weight).to(a.dtype)
            else:
                b = (b.to(tl.float32) * weight).to(b.dtype)
        sums = tl.dot(a.T, b, sums, input_precision=PRECISION)
    store_tile(out + expert.to(tl.int64) * rank * width, width, r, column, sums, (r < rank)[:, None] & (column < width))


@triton.jit
def _load_tile(matrix, width, row, stop, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    mask = inside(stop, width, row, column, ROWS, COLUMNS)
    return tl.load(tile_from(matrix, width, row, column, ROWS, COLUMNS), mask, 0.0)
