"""Launch settings for the matmuls that Tigon does itself."""

from typing import NamedTuple

from torch import Tensor

from tigon.runtime.device import fp32_matmul, limits
from tigon.runtime.sizes import warps_for

_SMALL_BUFFERS = 2048  # bytes for barriers, and for the vectors that a kernel loads beside its tiles


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    block_k: int
    group: int  # tiles down before the next across, as in `triton_utils.place_in_groups`
    stages: int
    warps: int


def matmul_tile(operand: Tensor, persistent: bool = False, group: int = 16) -> MatmulTile:
    """The tile for a matmul of this operand's dtype, with as many stages as the device's shared memory holds.

    A `persistent` kernel stores half a tile while the next one's operands arrive, so both need shared memory.
    """
    device, size = limits(operand.device), operand.element_size()
    rows, columns, block_k = device.matmul_tile
    if size == 4:
        columns, block_k = max(columns // 2, 32), max(block_k // 2, 16)
    stage = (rows + columns) * block_k * size
    epilogue = rows * columns // 2 * size if persistent else 0
    buffers = (device.shared_memory - epilogue - _SMALL_BUFFERS) // stage
    stages = buffers if device.buffers_every_stage else buffers + 1
    # Operands that pass through registers leave room for only half as many sums a thread, or else they spill.
    warps = warps_for(rows * columns * size // 2, 128 if device.buffers_every_stage else 64, device)
    return MatmulTile(rows, columns, block_k, group, max(min(stages, 4), 1), warps)


def matmul_precision(operand: Tensor) -> str:
    """The `input_precision` of `tl.dot` for this operand."""
    return fp32_matmul(operand.device) if operand.element_size() == 4 else "ieee"
