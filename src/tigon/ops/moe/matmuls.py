"""The experts' matmuls that give a row for each choice. Rows are sorted by expert, so each expert has a run of them.

Tokens are gathered by the loads of a matmul and scattered by its stores, and the gating happens in its epilogue. The
runs' bounds stay on the device: a grid is as large as any routing needs, and a program that finds no rows ends at once.

With an adapter (`lora.py`), a matmul also adds `low[row] @ factor[expert]` to its sums.
"""

import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.gated.activation import Activation
from tigon.ops.gated.kernels import RELU_SQUARED, gating
from tigon.ops.moe.routing import Routes
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.sizes import ceil_div, power_of_two_above, warps_for
from tigon.runtime.tiles import MatmulTile, matmul_precision, matmul_tile
from tigon.runtime.triton_utils import halves, place_in_groups, span


def expert_tile(operand: Tensor, persistent: bool = False) -> MatmulTile:
    return matmul_tile(operand, persistent, group=8)


def rank_block(rank: int, tile: MatmulTile) -> int:
    return min(power_of_two_above(rank), tile.block_k)


def _adapter(low: Tensor | None, factor: Tensor | None) -> tuple[Tensor | None, Tensor | None, int, int]:
    """Returns a kernel's LoRA arguments, for contiguous `low` of [choices, rank] and `factor` of [experts, rank, n]."""
    if low is None:
        return None, None, 0, 0
    return low, factor, low.shape[1], rank_block(low.shape[1], expert_tile(low))


def _launch(
    function: triton.JITFunction,
    tile: MatmulTile,
    routes: Routes,
    across: int,
    operand: Tensor,
    k_size: int,
    *args: object,
) -> None:
    experts = len(routes.bounds) - 1
    down = len(routes.slots) // tile.rows + experts
    function[(down * across,)](
        *args, routes.bounds, experts, down, k_size, k_size % tile.block_k == 0, matmul_precision(operand),
        tile.rows, tile.columns, tile.block_k, tile.group, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def gate_up_matmul(
    x: Tensor, gate_up: Tensor, bias: Tensor | None, routes: Routes, activation: Activation, interleaved: bool,
    low: Tensor | None, factor: Tensor | None, packed: Tensor | None, activated: Tensor,
) -> None:  # fmt: skip
    """Writes each choice's gate and up to `packed`, in the weight's row order, and their gating to `activated`."""
    width, tile = activated.shape[1], expert_tile(x)
    _launch(
        tigon_moe_gate_up_matmul, tile, routes, ceil_div(gate_up.shape[1], tile.columns), x, x.shape[1],
        x, x.stride(0), routes.tokens, gate_up, *gate_up.stride(), bias, packed, activated, width,
        *_adapter(low, factor), activation, interleaved,
    )  # fmt: skip


def gating_backward_matmul(
    d_y: Tensor, down: Tensor, packed: Tensor, weights: Tensor, routes: Routes, activation: Activation,
    interleaved: bool, low: Tensor | None, factor: Tensor | None,
    d_packed: Tensor | None, activated: Tensor | None, d_weights: Tensor | None,
) -> None:  # fmt: skip
    """Computes `d_y @ down`, and in its epilogue `d_packed`, `d_weights` and the recomputed `activated`.

    A routing weight's gradient is d_y . (down @ activated), which is also (d_y @ down) . activated. The second form
    needs no expert's output, and both its factors are in registers here.
    """
    width, tile = down.shape[2], expert_tile(d_y)
    across = ceil_div(width, tile.columns)
    parts = None if d_weights is None else d_weights.new_zeros(d_weights.numel(), across)
    _launch(
        tigon_moe_gating_backward_matmul, tile, routes, across, d_y, d_y.shape[1],
        d_y, d_y.stride(0), routes.tokens, routes.slots, down, *down.mT.stride(), packed, weights, d_packed, activated,
        parts, width, *_adapter(low, factor), activation, interleaved,
    )  # fmt: skip
    if parts is not None and d_weights is not None:
        d_weights.view(-1).copy_(parts.sum(1))


def scatter_matmul(
    rows: Tensor, weight: Tensor, bias: Tensor | None, routes: Routes, low: Tensor | None, factor: Tensor | None,
    terms: Tensor,
) -> None:  # fmt: skip
    """`terms[slot] = weight[expert] @ row + bias[expert]`, for each choice that has an expert here."""
    (_, width, k_size), tile = weight.shape, expert_tile(rows)
    _launch(
        tigon_moe_scatter_matmul, tile, routes, ceil_div(width, tile.columns), rows, k_size,
        rows, routes.slots, weight, *weight.stride(), bias, terms, width, *_adapter(low, factor),
    )  # fmt: skip


def to_rank(source: Tensor, by_token: bool, factor: Tensor, scale: float, routes: Routes, low: Tensor) -> None:
    """`low[row] = scale * factor[expert] @ source[row]`, or with `by_token`, of the row's token.

    It is bound by reading `source`, so its tiles are small enough for several to share a processor.
    """
    (_, rank, k_size), tile = factor.shape, expert_tile(source)
    rows, columns = min(tile.rows, 64), rank_block(rank, tile)
    tile = tile._replace(rows=rows, columns=columns, warps=warps_for(2 * rows, 1, limits(source.device)))
    _launch(
        tigon_moe_to_rank_matmul, tile, routes, ceil_div(rank, columns), source, k_size,
        source, source.stride(0), routes.tokens if by_token else None, factor, scale, low, rank,
    )  # fmt: skip


@triton.jit
def _find_tile(bounds, experts, down, across, ROWS: tl.constexpr, GROUP: tl.constexpr):
    """Returns this program's expert, its first row, the end of that expert's rows, and its column tile.

    Expert e's tiles are numbered from bounds[e] // ROWS + e on. That leaves room for any run, and needs no prefix sum.
    """
    m, n = place_in_groups(tl.program_id(0), down, across, GROUP)
    before = tl.zeros((128,), tl.int32)
    for block in range(tl.cdiv(experts, 128)):
        other = block * 128 + tl.arange(0, 128)
        before += ((other < experts) & (tl.load(bounds + other, other < experts, 0) // ROWS + other <= m)).to(tl.int32)
    expert = tl.maximum(tl.sum(before) - 1, 0)
    start, stop = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    skipped = m - start // ROWS - expert
    return expert.to(tl.int64), tl.where(skipped < 0, stop, start + skipped * ROWS), stop, n


@triton.jit
def _multiply(
    rows, live, columns, real, k_stride, k_size, EVEN: tl.constexpr, PRECISION: tl.constexpr, BLOCK_K: tl.constexpr
):
    """Returns the [rows, columns] dot products of the vectors that start at the pointers `rows` and `columns`."""
    k = tl.arange(0, BLOCK_K)
    left, right = rows[:, None] + k, columns[None, :] + k[:, None].to(tl.int64) * k_stride
    sums = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for done in range(0, k_size, BLOCK_K):
        if EVEN:
            a, b = tl.load(left, live[:, None], 0.0), tl.load(right, real[None, :], 0.0)
        else:
            a = tl.load(left, live[:, None] & (k < k_size - done), 0.0)
            b = tl.load(right, real[None, :] & (k < k_size - done)[:, None], 0.0)
        sums = tl.dot(a, b, sums, input_precision=PRECISION)
        left, right = left + BLOCK_K, right + BLOCK_K * tl.cast(k_stride, tl.int64)
    return sums


@triton.jit
def _add_adapter(
    sums, low, row, live, columns, real, outputs, RANK: tl.constexpr, BLOCK_R: tl.constexpr, PRECISION: tl.constexpr
):
    """Adds `low @ factor` to `sums`. `columns` point into the first row of the expert's [RANK, outputs] factor."""
    for first in tl.range(0, RANK, BLOCK_R, num_stages=1):
        r = first + tl.arange(0, BLOCK_R)
        a = tl.load(low + row[:, None] * RANK + r, live[:, None] & (r < RANK), 0.0)
        b = tl.load(columns[None, :] + r[:, None].to(tl.int64) * outputs, real[None, :] & (r < RANK)[:, None], 0.0)
        sums = tl.dot(a, b, sums, input_precision=PRECISION)
    return sums


@triton.jit
def _load(matrix, width, row, live, first, COLUMNS: tl.constexpr, limit):
    column = first + tl.arange(0, COLUMNS)
    return tl.load(matrix + row[:, None] * width + column, live[:, None] & (column < limit), 0.0)


@triton.jit
def _store(matrix, width, row, live, first, values, limit):
    column = first + tl.arange(0, values.shape[1])
    tl.store(
        matrix + row[:, None] * width + column, values.to(matrix.dtype.element_ty), live[:, None] & (column < limit)
    )


@triton.jit
def _load_pair(
    packed, width, row, live, first, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr
):
    """Loads the gates and the ups. For an ungated activation, the one projection is the gate, and up is 1."""
    if ACTIVATION.curve == RELU_SQUARED:
        gates = _load(packed, width, row, live, first, COLUMNS, width)
        ups = tl.full(gates.shape, 1, gates.dtype)
    elif INTERLEAVED:
        both = _load(packed, 2 * width, row, live, 2 * first, 2 * COLUMNS, 2 * width)
        gates, ups = both.reshape(row.shape[0], COLUMNS, 2).split()
    else:
        gates = _load(packed, 2 * width, row, live, first, COLUMNS, width)
        ups = _load(packed + width, 2 * width, row, live, first, COLUMNS, width)
    return gates, ups


@triton.jit
def _store_pair(packed, width, row, live, first, gates, ups, ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr):
    if ACTIVATION.curve == RELU_SQUARED:
        _store(packed, width, row, live, first, gates, width)
    elif INTERLEAVED:
        _store(packed, 2 * width, row, live, 2 * first, tl.interleave(gates, ups), 2 * width)
    else:
        _store(packed, 2 * width, row, live, first, gates, width)
        _store(packed + width, 2 * width, row, live, first, ups, width)


@kernel(do_not_specialize=["experts", "down"])
def tigon_moe_gate_up_matmul(
    x, x_stride, tokens, weight, expert_stride, output_stride, k_stride, bias, packed, activated, width,
    low, factor, RANK: tl.constexpr, BLOCK_R: tl.constexpr,
    ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr, bounds, experts, down, k_size, EVEN: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """One matmul gives a tile's gates and their ups, or only ups where the activation has no gate."""
    PARTS: tl.constexpr = 1 if ACTIVATION.curve == RELU_SQUARED else 2
    SPAN: tl.constexpr = COLUMNS // PARTS  # of the activation's columns
    expert, start, stop, n = _find_tile(bounds, experts, down, tl.cdiv(width, SPAN), ROWS, GROUP)
    if start >= stop:
        return
    row, lane = start.to(tl.int64) + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    live = row < stop
    if INTERLEAVED or PARTS == 1:
        output, real = span(n, COLUMNS), n * COLUMNS + lane < PARTS * width
    else:
        output, real = (n * SPAN + lane % SPAN + lane // SPAN * width).to(tl.int64), n * SPAN + lane % SPAN < width
    rows = x + tl.load(tokens + row, live, 0).to(tl.int64) * x_stride
    columns = weight + expert * expert_stride + output * output_stride
    sums = _multiply(rows, live, columns, real, k_stride, k_size, EVEN, PRECISION, BLOCK_K)
    if low is not None:
        columns = factor + expert * RANK * PARTS * width + output
        sums = _add_adapter(sums, low, row, live, columns, real, PARTS * width, RANK, BLOCK_R, PRECISION)

    if bias is not None:
        sums += tl.load(bias + expert * PARTS * width + output, real, 0.0).to(tl.float32)
    rounded = sums.to(x.dtype.element_ty)  # rounded now, as backward will load them
    if PARTS == 1:
        gates, ups = rounded, tl.full(rounded.shape, 1, rounded.dtype)
    elif INTERLEAVED:
        gates, ups = rounded.reshape(ROWS, SPAN, 2).split()
    else:
        gates, ups = halves(rounded)
    if packed is not None:
        _store_pair(packed, width, row, live, n * SPAN, gates, ups, ACTIVATION, INTERLEAVED)
    _store(
        activated, width, row, live, n * SPAN, gating(gates.to(tl.float32), ups.to(tl.float32), ACTIVATION)[0], width
    )


@kernel(do_not_specialize=["experts", "down"])
def tigon_moe_gating_backward_matmul(
    d_y, d_y_stride, tokens, slots, weight, expert_stride, output_stride, k_stride, packed, weights,
    d_packed, activated, d_weights, width, low, factor, RANK: tl.constexpr, BLOCK_R: tl.constexpr,
    ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr, bounds, experts, down, k_size, EVEN: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    STRIP: tl.constexpr = COLUMNS // 8
    across = tl.cdiv(width, COLUMNS)
    expert, start, stop, n = _find_tile(bounds, experts, down, across, ROWS, GROUP)
    if start >= stop:
        return
    row, output = start.to(tl.int64) + tl.arange(0, ROWS), span(n, COLUMNS)
    live = row < stop
    slot = tl.load(slots + row, live, 0).to(tl.int64)
    routing_weight = tl.load(weights + slot, live, 0.0).to(tl.float32)[:, None]
    rows = d_y + tl.load(tokens + row, live, 0).to(tl.int64) * d_y_stride
    columns = weight + expert * expert_stride + output * output_stride
    sums = _multiply(rows, live, columns, output < width, k_stride, k_size, EVEN, PRECISION, BLOCK_K)
    if low is not None:
        columns = factor + expert * RANK * width + output
        sums = _add_adapter(sums, low, row, live, columns, output < width, width, RANK, BLOCK_R, PRECISION)

    left, right = halves(sums.to(packed.dtype.element_ty))  # rounding here, as PyTorch does, frees registers
    quarters = halves(left) + halves(right)
    strips = halves(quarters[0]) + halves(quarters[1]) + halves(quarters[2]) + halves(quarters[3])
    d_weight = tl.zeros((ROWS,), tl.float32)
    # The stores may alias the loads, so the compiler cannot start a strip's loads early by itself.
    ahead = _load_pair(packed, width, row, live, n * COLUMNS, STRIP, ACTIVATION, INTERLEAVED)
    for part in tl.static_range(8):
        first = n * COLUMNS + part * STRIP
        gates, ups = ahead
        if part < 7:
            ahead = _load_pair(packed, width, row, live, first + STRIP, STRIP, ACTIVATION, INTERLEAVED)
        value, by_gate, by_up = gating(gates.to(tl.float32), ups.to(tl.float32), ACTIVATION)
        upstream = strips[part].to(tl.float32)
        d_weight += tl.sum(upstream * value, 1)
        upstream *= routing_weight
        if d_packed is not None:
            d_gates = upstream * by_gate
            if ACTIVATION.curve == RELU_SQUARED:  # as with a ReLU, the zeros pass nothing back, not even an infinity
                d_gates = tl.where(gates <= 0, 0.0, d_gates)
            _store_pair(d_packed, width, row, live, first, d_gates, upstream * by_up, ACTIVATION, INTERLEAVED)
        if activated is not None:
            _store(activated, width, row, live, first, value, width)
    if d_weights is not None:
        tl.store(d_weights + slot * across + n, d_weight, live)


@kernel(do_not_specialize=["experts", "down"])
def tigon_moe_scatter_matmul(
    inputs, slots, weight, expert_stride, output_stride, k_stride, bias, terms, width,
    low, factor, RANK: tl.constexpr, BLOCK_R: tl.constexpr, bounds, experts, down, k_size,
    EVEN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    expert, start, stop, n = _find_tile(bounds, experts, down, tl.cdiv(width, COLUMNS), ROWS, GROUP)
    if start >= stop:
        return
    row, output = start.to(tl.int64) + tl.arange(0, ROWS), span(n, COLUMNS)
    live = row < stop
    slot = tl.load(slots + row, live, 0).to(tl.int64)
    columns = weight + expert * expert_stride + output * output_stride
    sums = _multiply(inputs + row * k_size, live, columns, output < width, k_stride, k_size, EVEN, PRECISION, BLOCK_K)
    if low is not None:
        columns = factor + expert * RANK * width + output
        sums = _add_adapter(sums, low, row, live, columns, output < width, width, RANK, BLOCK_R, PRECISION)
    if bias is not None:
        sums += tl.load(bias + expert * width + output, output < width, 0.0).to(tl.float32)
    _store(terms, width, slot, live, n * COLUMNS, sums, width)


@kernel(do_not_specialize=["experts", "down"])
def tigon_moe_to_rank_matmul(
    source, stride, tokens, factor, scale, low, rank, bounds, experts, down, k_size,
    EVEN: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    expert, start, stop, n = _find_tile(bounds, experts, down, tl.cdiv(rank, COLUMNS), ROWS, GROUP)
    if start >= stop:
        return
    row, output = start.to(tl.int64) + tl.arange(0, ROWS), span(n, COLUMNS)
    live = row < stop
    rows = source + (row if tokens is None else tl.load(tokens + row, live, 0).to(tl.int64)) * stride
    columns = factor + (expert * rank + output) * k_size
    sums = _multiply(rows, live, columns, output < rank, 1, k_size, EVEN, PRECISION, BLOCK_K)
    _store(low, rank, row, live, n * COLUMNS, sums * scale, rank)
