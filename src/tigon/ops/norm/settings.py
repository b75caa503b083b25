"""Launch settings of the norms that work on rows."""

from typing import NamedTuple

from tigon.runtime.device import Limits
from tigon.runtime.sizes import row_tile, warps_for


class Settings(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1


def forward_settings(width: int, device: Limits) -> Settings:
    rows, columns = row_tile(width, device.max_block // 8, device.max_block)
    return Settings(rows, columns, warps_for(rows * columns, 16, device))


def backward_settings(width: int, bytes_read: int, join: str, device: Limits) -> Settings:
    """`bytes_read` is the sum of the inputs' element sizes."""
    # Backward holds the input, its gradient, the scale and the running sum, so its blocks are half as wide.
    elements = device.max_block // 2
    # A gate before the norm adds itself and its slope. Only a row that needs the whole block then spills registers.
    tile = row_tile(width, elements // 2 if join == "gate_before" else elements, elements)
    found = persistent_settings(*tile, elements, bytes_read, device)
    # A modulation spills unless each thread has twice the registers.
    return found._replace(warps=max(found.warps // 2, 1)) if join == "modulate" else found


def persistent_settings(rows: int, columns: int, elements: int, bytes_read: int, device: Limits) -> Settings:
    """Settings for a program that has a processor to itself: warps for `elements`, and as many stages as fit."""
    stage_bytes = rows * columns * bytes_read + 8 * rows + 1024
    stages = min(1 + (device.shared_memory - 4 * elements) // stage_bytes, 4)
    return Settings(rows, columns, warps_for(elements, 16, device), max(stages, 1))
