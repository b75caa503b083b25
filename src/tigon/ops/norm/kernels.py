"""RMSNorm kernels.

With n = x * inverse_rms and g = d_y * scale:  d_x = (g - n * mean(g * n)) * inverse_rms,  d_weight = sum(d_y * n).
A row that fits one block is read once. A wider row is read twice: once for its mean, and once to apply it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.runtime.device import Limits, limits
from tigon.runtime.layout import as_rows
from tigon.runtime.pieces import load_tile, span, store_tile
from tigon.runtime.sizes import ceil_div, row_tile, warps_for


class Settings(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1


def forward_settings(width: int, device: Limits) -> Settings:
    rows, columns = row_tile(width, device.max_block // 8, device.max_block)
    return Settings(rows, columns, warps_for(rows * columns, 16, device))


def backward_settings(width: int, element_size: int, device: Limits) -> Settings:
    # Backward holds the input, its gradient, the scale and the running sum, so its blocks are half as wide.
    elements = device.max_block // 2
    rows, columns = row_tile(width, elements, elements)
    stage_bytes = 2 * elements * element_size + 4 * rows + 1024
    stages = min(1 + (device.shared_memory - 4 * elements) // stage_bytes, 4)
    return Settings(rows, columns, warps_for(elements, 16, device), max(stages, 1))


def forward(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, early: bool, y: Tensor, inverse_rms: Tensor
) -> None:
    if x.numel() == 0:
        inverse_rms.zero_()
        return
    x = as_rows(x)
    rows, width = x.shape
    tile = forward_settings(width, limits(x.device))
    _forward[(ceil_div(rows, tile.rows),)](
        x, x.stride(0), weight if weight is None else weight.contiguous(), y, inverse_rms, rows, width, eps, offset,
        early, width <= tile.columns, tile.rows, tile.columns, num_warps=tile.warps,
    )  # fmt: skip


def backward(
    d_y: Tensor,
    x: Tensor,
    weight: Tensor | None,
    inverse_rms: Tensor,
    offset: float,
    want_x: bool,
    want_weight: bool,
    d_x: Tensor | None,
    d_weight: Tensor | None,
) -> None:
    if x.numel() == 0:
        if d_weight is not None:
            d_weight.zero_()
        return
    x, d_y = as_rows(x), as_rows(d_y)
    rows, width = x.shape
    device = limits(x.device)
    tile = backward_settings(width, d_y.element_size(), device)
    row_blocks, column_blocks = ceil_div(rows, tile.rows), ceil_div(width, tile.columns)
    inputs = (d_y, d_y.stride(0), x, x.stride(0), weight if weight is None else weight.contiguous(), inverse_rms)

    overlap = None
    if column_blocks > 1 and want_x:
        overlap = x.new_empty(rows, dtype=torch.float32)
        _overlap[(row_blocks,)](*inputs, overlap, rows, width, offset, tile.rows, tile.columns, num_warps=tile.warps)

    # One program a processor walks the rows and sums its own weight gradient; loading ahead keeps the memory busy.
    walkers = min(row_blocks, max(device.processors // column_blocks, 1))
    partial_sums = x.new_empty((walkers, width), dtype=torch.float32) if want_weight else None
    _backward[(walkers * column_blocks,)](
        *inputs, overlap, d_x, partial_sums, rows, width, offset, walkers,
        tile.rows, tile.columns, tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    if d_weight is not None and partial_sums is not None:
        d_weight.copy_(partial_sums.sum(0))


@triton.jit
def _load_scale(weight, column, width, offset):
    scale = 1.0
    if weight is not None:
        scale = tl.load(weight + column, column < width, 0.0).to(tl.float32)[None, :] + offset
    return scale


@triton.jit(do_not_specialize=["rows"])
def _forward(
    x, x_stride, weight, y, inverse_rms, rows, width, eps, offset,
    EARLY: tl.constexpr, ONE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, lane = span(tl.program_id(0), ROWS), tl.arange(0, COLUMNS)
    live = (row < rows)[:, None]
    values = load_tile(x, x_stride, row, lane, live & (lane < width))
    squares = values * values
    if not ONE_BLOCK:
        for start in range(COLUMNS, width, COLUMNS):
            more = load_tile(x, x_stride, row, start + lane, live & (start + lane < width))
            squares += more * more
    inverse = tl.rsqrt(tl.sum(squares, 1) / width + eps)
    tl.store(inverse_rms + row, inverse, row < rows)

    for start in range(0, COLUMNS if ONE_BLOCK else width, COLUMNS):
        column = start + lane
        if not ONE_BLOCK:
            values = load_tile(x, x_stride, row, column, live & (column < width))
        normed = values * inverse[:, None]
        if EARLY:
            normed = normed.to(x.dtype.element_ty).to(tl.float32)
        store_tile(y, width, row, column, normed * _load_scale(weight, column, width, offset), live & (column < width))


@triton.jit(do_not_specialize=["rows"])
def _overlap(
    d_y, d_y_stride, x, x_stride, weight, inverse_rms, overlap, rows, width, offset,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """mean(g * n) of rows wider than a block."""
    row = span(tl.program_id(0), ROWS)
    inverse = tl.load(inverse_rms + row, row < rows, 0.0)[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        mask = (row < rows)[:, None] & (column < width)
        scaled = load_tile(d_y, d_y_stride, row, column, mask) * _load_scale(weight, column, width, offset)
        total += scaled * (load_tile(x, x_stride, row, column, mask) * inverse)
    tl.store(overlap + row, tl.sum(total, 1) / width, row < rows)


@triton.jit(do_not_specialize=["rows", "walkers"])
def _backward(
    d_y, d_y_stride, x, x_stride, weight, inverse_rms, overlap, d_x, partial_sums, rows, width, offset, walkers,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    walker = tl.program_id(0) % walkers
    column = tl.program_id(0) // walkers * COLUMNS + tl.arange(0, COLUMNS)
    scale = _load_scale(weight, column, width, offset)
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in tl.range(walker, tl.cdiv(rows, ROWS), walkers, num_stages=STAGES):
        row = span(block, ROWS)
        mask = (row < rows)[:, None] & (column < width)
        inverse = tl.load(inverse_rms + row, row < rows, 0.0)[:, None]
        normed = load_tile(x, x_stride, row, column, mask) * inverse
        upstream = load_tile(d_y, d_y_stride, row, column, mask)
        if partial_sums is not None:
            d_weight += upstream * normed
        if d_x is not None:
            scaled = upstream * scale
            mean = tl.sum(scaled * normed, 1) / width if overlap is None else tl.load(overlap + row, row < rows, 0.0)
            store_tile(d_x, width, row, column, (scaled - normed * mean[:, None]) * inverse, mask)
    if partial_sums is not None:
        tl.store(partial_sums + walker.to(tl.int64) * width + column, tl.sum(d_weight, 0), column < width)
