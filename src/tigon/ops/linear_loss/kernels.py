"""The small kernels around the gradient matmuls."""

import triton.language as tl
from torch import Tensor

from tigon.ops.cross_entropy.kernels import write_gradient
from tigon.ops.linear_loss.logits_kernel import softcap_of
from tigon.ops.linear_loss.problem import Problem
from tigon.ops.linear_loss.tiles import with_padding
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.replay import replayed
from tigon.runtime.sizes import ceil_div, row_tile
from tigon.runtime.triton_utils import load_tile, span, store_tile, tile_positions


def scores_to_gradient(problem: Problem, sums: Tensor, upstream: Tensor, classes: slice, tile: Tensor) -> None:
    """Overwrites a tile of raw scores with their gradient."""
    if problem.class_weight is None or not problem.smoothed:  # otherwise the padding would index past class_weight
        tile = with_padding(tile)
    write_gradient(
        tile, tile, classes.start, problem.target, problem.coefficients_at(sums), sums, upstream,
        problem.class_weight, problem.smoothed, softcap_of(problem),
    )  # fmt: skip


@replayed
def scale_rows(matrix: Tensor, factor: Tensor, out: Tensor) -> Tensor:
    """`out = matrix * factor[:, None]`, rounded once. `matrix` and `out` are contiguous."""
    (rows, width), device = matrix.shape, limits(matrix.device)
    factor, elements = factor.expand(rows), min(device.max_block, 2048)
    tile_rows, tile_columns = row_tile(width, max(elements, 512) * device.tile_growth, elements)
    tigon_scale_rows[(ceil_div(rows, tile_rows) * ceil_div(width, tile_columns),)](
        matrix, factor, factor.stride(0), out, rows, width, tile_rows, tile_columns
    )
    return out


def add_column_sums(tile: Tensor, factor: Tensor | None, out: Tensor) -> None:
    """`out += factor @ tile`, in fp32."""
    rows, width = tile.shape
    tigon_logits_bias_grad[(ceil_div(width, 64),)](tile, tile.stride(0), factor, out, rows, width, 128, 64, num_warps=8)


@kernel(do_not_specialize=["factor_stride", "rows"], do_not_specialize_on_alignment=["factor"])
def tigon_scale_rows(matrix, factor, factor_stride, out, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, mask = tile_positions(rows, width, ROWS, COLUMNS)
    scaled = load_tile(matrix, width, row, column, mask) * tl.load(factor + row * factor_stride, row < rows)[:, None]
    store_tile(out, width, row, column, scaled, mask)


@kernel(do_not_specialize=["rows", "width"])
def tigon_logits_bias_grad(tile, stride, factor, out, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    column = span(tl.program_id(0), COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in tl.range(tl.cdiv(rows, ROWS), num_stages=3):
        row = span(block, ROWS)
        values = load_tile(tile, stride, row, column, (row < rows)[:, None] & (column < stride))
        total += values if factor is None else values * tl.load(factor + row, row < rows, 0.0)[:, None]
    tl.store(out + column, tl.load(out + column, column < width) + tl.sum(total, 0), column < width)
