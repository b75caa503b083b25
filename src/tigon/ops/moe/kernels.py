"""The bodies of the operators in `operators.py`, and the small kernels around the matmuls."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from tigon.ops.gated.activation import Activation
from tigon.ops.moe import matmuls
from tigon.ops.moe.routing import Routes
from tigon.ops.moe.weight_gradient import lora_grad_matmul, weight_grad_matmul
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import as_rows
from tigon.runtime.matmuls import multiply
from tigon.runtime.sizes import ceil_div, row_tile
from tigon.runtime.triton_utils import load_tile, span, store_tile, tile_positions


def forward(
    x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, gate_up_bias: Tensor | None, down_bias: Tensor | None,
    gate_up_a: Tensor | None, gate_up_b: Tensor | None, down_a: Tensor | None, down_b: Tensor | None,
    ids: Tensor, slots: Tensor, tokens: Tensor, bounds: Tensor, activation: Sequence[float], interleaved: bool,
    gate_up_scale: float, down_scale: float, keep: bool,
    y: Tensor, packed: Tensor | None, gate_up_low: Tensor | None, down_low: Tensor | None,
) -> None:  # fmt: skip
    routes, activated = Routes(slots, tokens, bounds), x.new_empty(ids.numel(), down.shape[2])
    x, gating = as_rows(x), Activation._make(activation)
    if gate_up_a is not None and gate_up_low is not None:
        to_rank(x, True, gate_up_a, gate_up_scale, *routes, gate_up_low)
    if activated.numel():
        matmuls.gate_up_matmul(
            x, gate_up, gate_up_bias, routes, gating, interleaved, gate_up_low, gate_up_b, packed, activated
        )
        _clear_other_ranks(bounds, packed)
    if down_a is not None and down_low is not None:
        to_rank(activated, False, down_a, down_scale, *routes, down_low)
    _scatter_and_combine(activated, down, down_bias, down_low, down_b, ids, weights, routes, y)


def to_rank(
    source: Tensor, by_token: bool, factor: Tensor, scale: float, slots: Tensor, tokens: Tensor, bounds: Tensor,
    low: Tensor,
) -> None:  # fmt: skip
    if low.numel():
        matmuls.to_rank(source, by_token, factor, scale, Routes(slots, tokens, bounds), low)
        _clear_other_ranks(bounds, low)


def gating_backward(
    d_y: Tensor, down: Tensor, down_bias: Tensor | None, packed: Tensor, weights: Tensor,
    d_low: Tensor | None, down_a: Tensor | None,
    ids: Tensor, slots: Tensor, tokens: Tensor, bounds: Tensor, activation: Sequence[float], interleaved: bool,
    want_packed: bool, want_activated: bool, want_weights: bool,
    d_packed: Tensor | None, activated: Tensor | None, d_weights: Tensor | None,
) -> None:  # fmt: skip
    if not ids.numel():
        return
    routes, gating = Routes(slots, tokens, bounds), Activation._make(activation)
    matmuls.gating_backward_matmul(
        d_y, down, packed, weights, routes, gating, interleaved, d_low, down_a, d_packed, activated, d_weights
    )
    _clear_other_ranks(bounds, d_packed, activated)
    if d_weights is not None and down_bias is not None:
        by_expert = d_weights.new_empty(len(d_y), len(down_bias))
        multiply(d_y, down_bias.T.to(d_y.dtype), by_expert)
        d_weights += by_expert.gather(1, ids.clamp(min=0)).masked_fill_(ids < 0, 0)


def input_gradient(
    d_packed: Tensor, gate_up: Tensor, d_low: Tensor | None, gate_up_a: Tensor | None,
    ids: Tensor, slots: Tensor, tokens: Tensor, bounds: Tensor, d_x: Tensor,
) -> None:  # fmt: skip
    _scatter_and_combine(d_packed, gate_up.mT, None, d_low, gate_up_a, ids, None, Routes(slots, tokens, bounds), d_x)


def weight_gradient(
    by_choice: Tensor, by_token: Tensor, weights: Tensor | None, slots: Tensor, tokens: Tensor, bounds: Tensor,
    transposed: bool, out: Tensor,
) -> None:  # fmt: skip
    weight_grad_matmul(by_choice, as_rows(by_token), weights, Routes(slots, tokens, bounds), out)


def lora_gradient(
    low: Tensor, source: Tensor, by_token: bool, weights: Tensor | None, slots: Tensor, tokens: Tensor, bounds: Tensor,
    out: Tensor,
) -> None:  # fmt: skip
    lora_grad_matmul(low, as_rows(source), by_token, weights, Routes(slots, tokens, bounds), out)


def bias_gradient(
    rows: Tensor, weights: Tensor | None, slots: Tensor, tokens: Tensor, bounds: Tensor, out: Tensor
) -> None:
    """Sums `rows` for each expert. With `weights`, `rows` is per token, and each counts by its routing weight."""
    (experts, width), columns = out.shape, min(limits(out.device).max_block // 4, 128)
    tigon_moe_bias_grad[(experts * ceil_div(width, columns),)](
        rows, rows.stride(0), weights, slots, tokens, bounds, out, width, 32, columns
    )


def _clear_other_ranks(bounds: Tensor, *matrices: Tensor | None) -> None:
    """Zeroes the rows of choices that other ranks serve. No kernel reads them, but a tracer may check the outputs."""
    device = limits(bounds.device)
    for matrix in matrices:
        if matrix is not None:
            tigon_moe_clear_rows[(device.processors,)](
                matrix, matrix.shape[1], bounds, min(16 * device.max_block, 4096)
            )


@kernel()
def tigon_moe_clear_rows(matrix, width, bounds, BLOCK: tl.constexpr):
    """Zeroes the rows before the first expert's."""
    size = tl.load(bounds).to(tl.int64) * width
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK).to(tl.int32), tl.num_programs(0)):
        at = span(block, BLOCK)
        tl.store(matrix + at, tl.zeros((BLOCK,), matrix.dtype.element_ty), at < size)


def _scatter_and_combine(
    rows: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor | None, factor: Tensor | None,
    ids: Tensor, weights: Tensor | None, routes: Routes, out: Tensor,
) -> None:  # fmt: skip
    """Multiplies each row by its expert's weight, and sums each token's results, under `weights` if they are given."""
    (tokens, width), terms = out.shape, out.new_empty(ids.numel(), out.shape[1])
    if terms.numel():
        matmuls.scatter_matmul(rows, weight, bias, routes, low, factor, terms)
    if tokens:
        elements = min(16 * limits(out.device).max_block, 1024)
        tile_rows, tile_columns = row_tile(width, elements, min(elements, limits(out.device).max_block))
        tigon_moe_combine[(ceil_div(tokens, tile_rows) * ceil_div(width, tile_columns),)](
            terms, ids, weights, out, tokens, width, ids.shape[1], tile_rows, tile_columns
        )


@kernel(do_not_specialize=["tokens"])
def tigon_moe_combine(
    terms, ids, weights, out, tokens, width, CHOICES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Adds a token's terms in the order of its choices. Those of another rank's experts were never written."""
    row, column, mask = tile_positions(tokens, width, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in tl.range(CHOICES, loop_unroll_factor=4):
        slot = row * CHOICES + choice
        here = tl.load(ids + slot, row < tokens, -1) >= 0
        term = load_tile(terms, width, slot, column, mask & here[:, None])
        if weights is not None:
            term *= tl.load(weights + slot, here, 0.0).to(tl.float32)[:, None]
        total += term
    store_tile(out, width, row, column, total, mask)


@kernel()
def tigon_moe_bias_grad(
    matrix, stride, weights, slots, tokens, bounds, out, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    across = tl.cdiv(width, COLUMNS)
    expert, column = tl.program_id(0) // across, span(tl.program_id(0) % across, COLUMNS)
    stop, total = tl.load(bounds + expert + 1), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.load(bounds + expert), stop, ROWS):
        row = tl.minimum(start + tl.arange(0, ROWS), stop - 1)
        mask = (start + tl.arange(0, ROWS) < stop)[:, None] & (column < width)
        if weights is None:
            total += load_tile(matrix, stride, row.to(tl.int64), column, mask)
        else:
            weight = tl.load(weights + tl.load(slots + row)).to(tl.float32)
            total += load_tile(matrix, stride, tl.load(tokens + row).to(tl.int64), column, mask) * weight[:, None]
    tl.store(out + expert.to(tl.int64) * width + column, tl.sum(total, 0).to(out.dtype.element_ty), column < width)
