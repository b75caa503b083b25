"""Matmuls with the gating in their epilogue, which spares the activations a trip through memory each way.

Forward: gate and up from one matmul, whose right operand is half a tile of each weight, and their activation.
Backward: the activation's gradient stays in registers, and gives those of gate and up, and the activation again.
"""

import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.gated.activation import Activation
from tigon.ops.gated.kernels import gating
from tigon.runtime.device import Limits, limits
from tigon.runtime.launch import describe, kernel
from tigon.runtime.layout import describable
from tigon.runtime.sizes import ceil_div
from tigon.runtime.tiles import matmul_tile
from tigon.runtime.triton_utils import halves, inside, place_in_groups, tile_from

_MIN_OCCUPANCY = 0.93  # the share of processors that are busy; cuBLAS has more tile shapes, and wins below this
_MIN_WAVES = 3  # in fewer, the device saves less time than the descriptors cost the host


def pays(rows: Tensor, width: int) -> bool:
    """Whether the fused matmul of these rows into this many columns is as fast as cuBLAS's, and so worth using."""
    device = limits(rows.device)
    if not device.matches_cublas or rows.element_size() != 2 or not rows.numel() or width % 16:
        return False
    tiles = _tiles(rows.shape[0], width, device)
    fills = tiles >= _MIN_OCCUPANCY * ceil_div(tiles, device.processors) * device.processors
    return fills and tiles >= _MIN_WAVES * device.processors


def can_load(x: Tensor, gate_weight: Tensor, up_weight: Tensor, distance: int) -> bool:
    """Whether one descriptor can span both weights, as forward needs. Up's starts `distance` bytes after the gate's."""
    size = gate_weight.numel() * gate_weight.element_size()
    spans_both = size <= abs(distance) < 2**40 and gate_weight.stride() == up_weight.stride()
    return spans_both and all(map(describable, (x, gate_weight, up_weight)))


def _tiles(tokens: int, width: int, device: Limits) -> int:
    return ceil_div(tokens, device.matmul_tile[0]) * ceil_div(width, device.matmul_tile[1])


def forward(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, distance: int, activation: Activation,
    gate: Tensor, up: Tensor, y: Tensor,
) -> None:  # fmt: skip
    """Fills `gate` and `up`, which have the same row stride, and their activation `y`, which is contiguous."""
    device, (tokens, hidden), width = limits(x.device), x.shape, y.shape[1]
    rows, columns, step, group, stages, warps = matmul_tile(x, persistent=True)
    # To the copy engine the two weights are one tensor, whose first stride is the distance between them.
    lower = gate_weight if distance > 0 else up_weight
    strides = [abs(distance) // x.element_size(), lower.stride(0), 1]
    both = describe(lower, [2, columns // 2, step], [2, width, hidden], strides)
    tigon_gated_matmul_forward[(device.processors,)](
        describe(x, [rows, step]), both, gate, up, gate.stride(0), y,
        tokens, width, hidden, int(distance < 0), 0.0, activation, rows, columns // 2, step, group,
        device.processors, num_warps=warps, num_stages=stages,
    )  # fmt: skip


def backward(
    d_y: Tensor, down_weight: Tensor, gate: Tensor, up: Tensor, activation: Activation,
    d_gate: Tensor, d_up: Tensor, y: Tensor | None,
) -> None:  # fmt: skip
    """Fills any `y`, and `d_gate` and `d_up`, which have the row stride of `gate` and `up` and may overwrite them."""
    device, (tokens, hidden) = limits(d_y.device), d_y.shape
    rows, columns, step, group, stages, warps = matmul_tile(d_y, persistent=True)
    tigon_gated_matmul_backward[(device.processors,)](
        describe(d_y, [rows, step]), describe(down_weight, [step, columns]),
        gate, up, d_gate, d_up, gate.stride(0), y,
        tokens, down_weight.shape[1], hidden, activation, rows, columns, step, group, device.processors,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip


@kernel(do_not_specialize=["tokens", "up_first"])  # a model's layers have their weights in both orders
def tigon_gated_matmul_forward(
    x, weights, gate, up, stride, y, tokens, width, hidden, up_first, zero, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    STRIP: tl.constexpr = COLUMNS // 2
    DTYPE: tl.constexpr = y.dtype.element_ty
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(width, COLUMNS)
    # The loops are flattened, so the next tile's operands arrive during the epilogue, which counts tiles for itself.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), down * across, PROGRAMS, flatten=True):
        m, n = place_in_groups(tile, down, across, GROUP)
        sums = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for step in range(tl.cdiv(hidden, BLOCK_K)):
            right = weights.load([0, n * COLUMNS, step * BLOCK_K]).reshape(2 * COLUMNS, BLOCK_K)
            sums = tl.dot(x.load([m * ROWS, step * BLOCK_K]), right.T, sums)

        finished += PROGRAMS
        done_m, done_n = place_in_groups(finished, down, across, GROUP)
        # If the cast is the first to read the sums, ptxas makes each of the loop's wgmma wait for the one before.
        lower, upper = halves((sums + zero).to(DTYPE))  # backward will see them rounded
        gates, ups = halves(tl.where(up_first != 0, upper, lower)), halves(tl.where(up_first != 0, lower, upper))
        for part in tl.static_range(2):
            row, column = done_m * ROWS, done_n * COLUMNS + part * STRIP
            mask = inside(tokens, width, row, column, ROWS, STRIP)
            tl.store(tile_from(gate, stride, row, column, ROWS, STRIP), gates[part], mask)
            tl.store(tile_from(up, stride, row, column, ROWS, STRIP), ups[part], mask)
            activated = gating(gates[part].to(tl.float32), ups[part].to(tl.float32), ACTIVATION)[0]
            tl.store(tile_from(y, width, row, column, ROWS, STRIP), activated.to(DTYPE), mask)


@triton.jit
def _load_halves(gate, up, stride, tokens, width, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    mask = inside(tokens, width, row, column, ROWS, COLUMNS)
    gates = tl.load(tile_from(gate, stride, row, column, ROWS, COLUMNS), mask)
    return gates, tl.load(tile_from(up, stride, row, column, ROWS, COLUMNS), mask)


@kernel(do_not_specialize=["tokens"])
def tigon_gated_matmul_backward(
    d_y, weight, gate, up, d_gate, d_up, stride, y, tokens, width, hidden, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    STRIP: tl.constexpr = COLUMNS // 4
    DTYPE: tl.constexpr = gate.dtype.element_ty
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(width, COLUMNS)
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), down * across, PROGRAMS, flatten=True):
        m, n = place_in_groups(tile, down, across, GROUP)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(hidden, BLOCK_K)):
            sums = tl.dot(d_y.load([m * ROWS, step * BLOCK_K]), weight.load([step * BLOCK_K, n * COLUMNS]), sums)

        finished += PROGRAMS
        done_m, done_n = place_in_groups(finished, down, across, GROUP)
        row, first = done_m * ROWS, done_n * COLUMNS
        left, right = halves(sums.to(DTYPE))  # rounded as PyTorch's is, it leaves registers for the loads
        strips = halves(left) + halves(right)
        # The stores may alias the loads, so the compiler cannot start a strip's loads early by itself.
        ahead = _load_halves(gate, up, stride, tokens, width, row, first, ROWS, STRIP)
        for part in tl.static_range(4):
            column = first + part * STRIP
            gates, ups = ahead
            if part < 3:
                ahead = _load_halves(gate, up, stride, tokens, width, row, column + STRIP, ROWS, STRIP)
            activated, by_gate, by_up = gating(gates.to(tl.float32), ups.to(tl.float32), ACTIVATION)
            upstream, mask = strips[part].to(tl.float32), inside(tokens, width, row, column, ROWS, STRIP)
            tl.store(tile_from(d_gate, stride, row, column, ROWS, STRIP), (upstream * by_gate).to(DTYPE), mask)
            tl.store(tile_from(d_up, stride, row, column, ROWS, STRIP), (upstream * by_up).to(DTYPE), mask)
            if y is not None:
                tl.store(tile_from(y, width, row, column, ROWS, STRIP), activated.to(DTYPE), mask)
