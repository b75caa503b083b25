"""Adds up the partial parameter gradients that a backward kernel's programs have written. Several ops use it."""

import triton.language as tl
from torch import Tensor

from tigon.runtime.device import Limits
from tigon.runtime.launch import kernel
from tigon.runtime.sizes import ceil_div, power_of_two_above, warps_for
from tigon.runtime.triton_utils import load_tile, span


def sum_columns(
    first_sums: Tensor | None, first: Tensor | None, second_sums: Tensor | None, second: Tensor | None,
    rows: int, width: int, device: Limits, tallest: int = 256,
) -> None:  # fmt: skip
    """Writes the column sums of up to two fp32 [rows, width] matrices, each rounded once to its result's dtype."""
    if first is None and second is None:
        return
    # The work is too small to hide any latency, so a tile spans a row from every processor.
    elements = min(device.max_block, 4096)
    tile_rows = min(power_of_two_above(device.processors), elements // 16, tallest)
    tile_columns = elements // tile_rows
    tigon_norm_weight_grad_sum[(ceil_div(width, tile_columns),)](
        first_sums, first, second_sums, second, rows, width, tile_rows, tile_columns,
        num_warps=warps_for(elements, 16, device),
    )  # fmt: skip


@kernel(do_not_specialize=["rows"])
def tigon_norm_weight_grad_sum(
    first_sums, first, second_sums, second, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    column = span(tl.program_id(0), COLUMNS)
    first_total, second_total = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(tl.cdiv(rows, ROWS)):
        row = span(block, ROWS)
        mask = (row < rows)[:, None] & (column < width)
        if first is not None:
            first_total += load_tile(first_sums, width, row, column, mask)
        if second is not None:
            second_total += load_tile(second_sums, width, row, column, mask)
    if first is not None:
        tl.store(first + column, tl.sum(first_total, 0).to(first.dtype.element_ty), column < width)
    if second is not None:
        tl.store(second + column, tl.sum(second_total, 0).to(second.dtype.element_ty), column < width)
