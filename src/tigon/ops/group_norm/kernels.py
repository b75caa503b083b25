"""Group norm's kernels. The maths is a layer norm's (`norm/kernels.py`), but a weight serves a run of positions.

A row here is one sample's group: a dense [channels, positions] matrix, which is cut into tiles.

    One tile        It is read once. Small groups share a program.
    A few tiles     One program reads them twice, the second time from the cache.
    More            Programs share the group. A first launch writes each part's sums, and a second joins them.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.norm.column_sums import sum_columns
from tigon.runtime.device import Limits, limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import dense_vector, zero
from tigon.runtime.sizes import ceil_div, power_of_two_above, warps_to_reduce
from tigon.runtime.triton_utils import load_or, span

MAX_PARTS = tl.constexpr(256)


class Tiling(NamedTuple):
    """How groups are cut into tiles, and the tiles dealt to programs."""

    rows: int
    channels: int
    positions: int
    stages: int  # tiles in flight
    tiles: int  # of a group
    share: int  # tiles of one program
    warps: int

    @property
    def parts(self) -> int:
        return ceil_div(self.tiles, self.share)


def tile_groups(channels: int, positions: int, bytes_read: int, device: Limits) -> Tiling:
    """The tiling of a [channels, positions] group. `bytes_read` is the sum of the inputs' element sizes."""
    whole = power_of_two_above(channels) * power_of_two_above(positions)
    elements = max(whole, device.max_block // 8) if whole <= device.max_block else device.max_block // 2
    across = min(power_of_two_above(positions), elements)
    down = min(power_of_two_above(channels), elements // across)
    tiles = ceil_div(channels, down) * ceil_div(positions, across)
    share = tiles if tiles <= 16 else max(4, ceil_div(tiles, MAX_PARTS.value))
    stages = 1 if tiles == 1 else min(1 + device.shared_memory // (elements * bytes_read + 16384), 3)
    return Tiling(max(elements // whole, 1), down, across, stages, tiles, share, warps_to_reduce(elements, device))


def forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, dtype: object,
    y: Tensor, statistics: Tensor,
) -> None:  # fmt: skip
    if x.numel() == 0:
        zero(statistics)
        return
    tiling, grid, sizes = _plan(x, groups, x.element_size())
    moments = statistics.new_empty((sizes[0], tiling.parts, 3)) if tiling.parts > 1 else None
    for step in _steps(tiling):
        tigon_group_norm_forward[grid](
            x.contiguous(), dense_vector(weight), dense_vector(bias), y, statistics, moments, eps, *sizes,
            *step, tiling.tiles == 1, *tiling[:4], num_warps=tiling.warps,
        )  # fmt: skip


def backward(
    d_y: Tensor, x: Tensor, weight: Tensor | None, statistics: Tensor,
    x_dtype: object, weight_dtype: object, bias_dtype: object,
    d_x: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    if x.numel() == 0:
        zero(d_weight, d_bias)
        return
    tiling, grid, sizes = _plan(x, statistics.shape[1], x.element_size() + d_y.element_size())
    shape = (x.shape[0] * ceil_div(sizes[3], tiling.positions), x.shape[1])  # each tile sums its own positions
    weight_sums, bias_sums = (None if wanted is None else statistics.new_empty(shape) for wanted in (d_weight, d_bias))
    part_sums = statistics.new_empty((sizes[0], tiling.parts, 2)) if tiling.parts > 1 else None
    d_y, x = d_y.contiguous(), x.contiguous()
    for step in _steps(tiling) if d_x is not None else [(True, False)]:
        tigon_group_norm_backward[grid](
            d_y, x, dense_vector(weight), statistics, d_x, weight_sums, bias_sums, part_sums, *sizes,
            *step, tiling.tiles == 1, *tiling[:4], num_warps=tiling.warps,
        )  # fmt: skip
    sum_columns(weight_sums, d_weight, bias_sums, d_bias, *shape, limits(x.device))


def _plan(x: Tensor, groups: int, bytes_read: int) -> tuple[Tiling, tuple[int], tuple[int, ...]]:
    rows, channels, positions = x.shape[0] * groups, x.shape[1] // groups, math.prod(x.shape[2:])
    tiling = tile_groups(channels, positions, bytes_read, limits(x.device))
    return (
        tiling,
        (ceil_div(rows, tiling.rows) * tiling.parts,),
        (rows, groups, channels, positions, tiling.tiles, tiling.share),
    )


def _steps(tiling: Tiling) -> list[tuple[bool, bool]]:
    """For each launch, whether it sums and whether it writes the result."""
    return [(True, True)] if tiling.parts == 1 else [(True, False), (False, True)]


@triton.jit
def _own_tiles(tiles, share, SUM: tl.constexpr, ROWS: tl.constexpr):
    """This program's rows, its part of them, and that part's range of tiles."""
    parts = tl.cdiv(tiles, share)
    # A second launch starts where the first ended, which is still in the cache.
    program = tl.program_id(0) if SUM else tl.num_programs(0) - 1 - tl.program_id(0)
    part = program % parts
    return span(program // parts, ROWS), part, part * share, tl.minimum(part * share + share, tiles)


@triton.jit
def _tile(index, row, rows, groups, channels, positions, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr):
    """A tile's offsets and mask, its channels within the sample and their mask, and its element count for one group."""
    across = tl.cdiv(positions, POSITIONS)
    top, left = index // across * CHANNELS, index % across * POSITIONS
    channel, position = top + tl.arange(0, CHANNELS), left + tl.arange(0, POSITIONS)
    live = ((row < rows)[:, None] & (channel < channels))[:, :, None]
    at = ((row[:, None] * channels + channel) * positions)[:, :, None] + position
    column = ((row % groups)[:, None] * channels + channel)[:, :, None]
    count = tl.minimum(channels - top, CHANNELS) * tl.minimum(positions - left, POSITIONS)
    return at, live & (position < positions), column, live, count.to(tl.float32)


@triton.jit
def _total(values):
    return tl.sum(tl.sum(values, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _load_parts(table, row, parts, FIELDS: tl.constexpr, FIELD: tl.constexpr):
    part = tl.arange(0, MAX_PARTS)
    return tl.load(table + (row[:, None, None] * parts + part) * FIELDS + FIELD, part < parts, 0.0)


@kernel(do_not_specialize=["rows", "groups", "tiles", "share"])
def tigon_group_norm_forward(
    x, weight, bias, y, statistics, moments, eps, rows, groups, channels, positions, tiles, share,
    SUM: tl.constexpr, WRITE: tl.constexpr, ONE_TILE: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    row, part, first, stop = _own_tiles(1 if ONE_TILE else tiles, 1 if ONE_TILE else share, SUM, ROWS)
    parts, own = tl.cdiv(tiles, share), row[:, None, None]
    if SUM:
        lead = first
        if not ONE_TILE:  # the end of a channel may be a few elements, whose mean says nothing of the rest
            ends_channel = (positions > POSITIONS) & ((first + 1) % tl.cdiv(positions, POSITIONS) == 0)
            lead = tl.minimum(tl.where(ends_channel, first + 1, first), stop - 1)
        at, mask, column, live, count = _tile(lead, row, rows, groups, channels, positions, CHANNELS, POSITIONS)
        values = tl.load(x + at, mask, 0.0).to(tl.float32)
        mean = _total(values) / count
        # Deviations from the lead tile's mean: it is near enough the whole mean that their squares hardly cancel.
        deviations = tl.where(mask, values - mean, 0.0)
        squares = deviations * deviations
        if not ONE_TILE:
            for later in tl.range(first + 1, stop, num_stages=STAGES):
                index = tl.where(later == lead, first, later)
                at, mask, column, live, more = _tile(index, row, rows, groups, channels, positions, CHANNELS, POSITIONS)
                further = tl.where(mask, tl.load(x + at, mask, 0.0).to(tl.float32) - mean, 0.0)
                deviations, squares, count = deviations + further, squares + further * further, count + more
        variance = _total(squares) / count
        if not ONE_TILE:
            drift = _total(deviations) / count
            mean, variance = mean + drift, tl.maximum(variance - drift * drift, 0.0, tl.PropagateNan.ALL)
    else:
        counts = _load_parts(moments, row, parts, 3, 0)
        means, shares = _load_parts(moments, row, parts, 3, 1), counts / _total(counts)
        mean = _total(shares * means)
        variance = _total(shares * (_load_parts(moments, row, parts, 3, 2) + (means - mean) * (means - mean)))

    if WRITE:
        inverse = tl.rsqrt(variance + tl.cast(eps, tl.float32))
        tl.store(statistics + own * 2, mean, (own < rows) & (part == 0))
        tl.store(statistics + own * 2 + 1, inverse, (own < rows) & (part == 0))
        for step in tl.range(1 if ONE_TILE else stop - first, num_stages=STAGES):
            if not ONE_TILE:
                index = stop - 1 - step
                at, mask, column, live, more = _tile(index, row, rows, groups, channels, positions, CHANNELS, POSITIONS)
                values = tl.load(x + at, mask, 0.0).to(tl.float32)
            scale, shift = load_or(1.0, weight, column, live), load_or(0.0, bias, column, live)
            tl.store(y + at, ((values - mean) * (inverse * scale) + shift).to(y.dtype.element_ty), mask)
    else:
        tl.store(moments + (own * parts + part) * 3, count)
        tl.store(moments + (own * parts + part) * 3 + 1, mean)
        tl.store(moments + (own * parts + part) * 3 + 2, variance)


@triton.jit
def _load_terms(d_y, x, at, mask, mean, inverse):
    """The upstream gradient, which is 0 outside the mask, and the normed values."""
    return tl.load(d_y + at, mask, 0.0).to(tl.float32), (tl.load(x + at, mask, 0.0).to(tl.float32) - mean) * inverse


@kernel(do_not_specialize=["rows", "groups", "tiles", "share"])
def tigon_group_norm_backward(
    d_y, x, weight, statistics, d_x, weight_sums, bias_sums, part_sums, rows, groups, channels, positions, tiles, share,
    SUM: tl.constexpr, WRITE: tl.constexpr, ONE_TILE: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    row, part, first, stop = _own_tiles(1 if ONE_TILE else tiles, 1 if ONE_TILE else share, SUM, ROWS)
    parts, own, across = tl.cdiv(tiles, share), row[:, None, None], tl.cdiv(positions, POSITIONS)
    mean, inverse = tl.load(statistics + own * 2, own < rows, 0.0), tl.load(statistics + own * 2 + 1, own < rows, 0.0)
    if SUM:
        products, sums = tl.zeros((ROWS, CHANNELS, 1), tl.float32), tl.zeros((ROWS, CHANNELS, 1), tl.float32)
        upstream = tl.zeros((ROWS, CHANNELS, POSITIONS), tl.float32)
        normed = upstream
        for step in tl.range(1 if ONE_TILE else stop - first, num_stages=STAGES):
            at, mask, column, live, _ = _tile(first + step, row, rows, groups, channels, positions, CHANNELS, POSITIONS)
            upstream, normed = _load_terms(d_y, x, at, mask, mean, inverse)
            d_weight, d_bias = tl.sum(upstream * normed, 2, keep_dims=True), tl.sum(upstream, 2, keep_dims=True)
            mine = (own // groups * across + (first + step) % across) * groups * channels + column
            if weight_sums is not None:
                tl.store(weight_sums + mine, d_weight, live)
            if bias_sums is not None:
                tl.store(bias_sums + mine, d_bias, live)
            scale = load_or(1.0, weight, column, live)
            products, sums = products + scale * d_weight, sums + scale * d_bias
    else:
        products, sums = _load_parts(part_sums, row, parts, 2, 0), _load_parts(part_sums, row, parts, 2, 1)

    if WRITE:
        count = tl.cast(channels, tl.float32) * positions
        along, level = _total(products) / count, _total(sums) / count
        for step in tl.range(1 if ONE_TILE else stop - first, num_stages=STAGES):
            index = stop - 1 - step
            at, mask, column, live, _ = _tile(index, row, rows, groups, channels, positions, CHANNELS, POSITIONS)
            if not ONE_TILE:
                upstream, normed = _load_terms(d_y, x, at, mask, mean, inverse)
            d_normed = upstream * load_or(1.0, weight, column, live)
            tl.store(d_x + at, ((d_normed - normed * along - level) * inverse).to(d_x.dtype.element_ty), mask)
    elif part_sums is not None:
        tl.store(part_sums + (own * parts + part) * 2, _total(products))
        tl.store(part_sums + (own * parts + part) * 2 + 1, _total(sums))
