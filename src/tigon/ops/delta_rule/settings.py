"""The scan kernels' launch settings. None depends on the count of tokens or of sequences."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from tigon.runtime import device as devices
from tigon.runtime.sizes import power_of_two_above, round_up

FACTORS = 9  # numbers that each token keeps for each head: see `triton_utils.py`


class Tile(NamedTuple):
    block: int  # channels at a time: of the keys in `prepare`, and else of the values
    warps: int
    stages: int


class Settings(NamedTuple):
    """The tokens in a chunk, and the tile of each kernel."""

    chunk: int
    prepare: Tile
    forward: Tile
    states: Tile
    pairs: Tile
    keys: Tile


class Plan(NamedTuple):
    """All that a call's launches need beside its tensors. The sizes are in the order of the kernels' constants."""

    heads: int
    group: int
    width: int
    value_width: int
    padded_width: int
    padded_value_width: int
    operands: torch.dtype
    precision: str
    settings: Settings


# Keyed by a key's most bytes. On Hopper, ptxas before 13.1 can miscompile a kernel whose wgmma operands are swizzled in
# two ways. So a kernel's tiles are all at least 64 x 64 in bf16, or its matmuls have under 64 rows and use no wgmma.
_HOPPER = {
    256: Settings(64, Tile(128, 4, 1), Tile(64, 4, 3), Tile(64, 4, 3), Tile(64, 4, 2), Tile(64, 4, 2)),
    512: Settings(64, Tile(128, 4, 1), Tile(32, 8, 2), Tile(32, 8, 2), Tile(64, 4, 2), Tile(64, 8, 2)),
}
_OTHERS = {
    256: Settings(64, Tile(64, 4, 1), Tile(32, 4, 2), Tile(32, 4, 2), Tile(64, 4, 2), Tile(64, 8, 2)),
    512: Settings(32, Tile(64, 4, 1), Tile(32, 8, 2), Tile(32, 8, 2), Tile(32, 4, 2), Tile(32, 8, 2)),
}
_FP32 = {
    512: Settings(32, Tile(32, 4, 1), Tile(16, 4, 1), Tile(16, 4, 1), Tile(16, 4, 1), Tile(16, 8, 1)),
    1024: Settings(16, Tile(32, 4, 1), Tile(16, 8, 1), Tile(16, 8, 1), Tile(16, 4, 1), Tile(16, 4, 1)),
}
_ROOM_FOR_STAGES = 96 * 1024
MAX_VALUE_BLOCK = max(tile.block for table in (_HOPPER, _OTHERS, _FP32) for row in table.values() for tile in row[2:])


def plan(q: Tensor, v: Tensor) -> Plan:
    return _plan(*map(int, q.shape[2:] + v.shape[2:]), q.dtype, q.device, devices.changes)


@functools.lru_cache(256)
def _plan(
    key_heads: int, width: int, heads: int, value_width: int, dtype: torch.dtype, device: torch.device, changes: int
) -> Plan:
    """`changes` is only a cache key, which `force_limits` advances."""
    limits = devices.limits(device)
    # A state has no bound, nor has its gradient under a loss scale. fp16 could hold neither.
    operands = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    table = _FP32 if operands == torch.float32 else _HOPPER if limits.matches_cublas else _OTHERS
    found = next(row for most, row in table.items() if width * operands.itemsize <= most)
    most = limits.matmul_tile[0]  # a cap that only takes effect under the tests' `CRAMPED` limits
    chunk = min(found.chunk, most)
    padded_width, widest = (max(power_of_two_above(x), chunk) for x in (width, value_width))

    def fit(tile: Tile, channels: int) -> Tile:
        stages = tile.stages if limits.shared_memory >= _ROOM_FOR_STAGES else 1
        return Tile(min(tile.block, channels, most), tile.warps, stages)

    settings = Settings(chunk, fit(found.prepare, padded_width), *(fit(x, widest) for x in found[2:]))
    padded_value_width = round_up(value_width, max(x.block for x in settings[2:]))
    # Plain TF32 is never used: over a run of equal keys, the errors of T would add up.
    precision = limits.exact_matmul if operands == torch.float32 else "ieee"
    sizes = heads, heads // key_heads, width, value_width, padded_width, padded_value_width
    return Plan(*sizes, operands, precision, settings)
