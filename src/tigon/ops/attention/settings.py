"""The attention kernels' launch settings. None depends on the count of tokens or of sequences."""

from typing import NamedTuple

from tigon.runtime.hardware import Limits


class Tile(NamedTuple):
    block: int  # tokens that a program holds: queries, or keys in the kernel for dK and dV
    step: int  # tokens of the other side in each iteration of its loop
    warps: int
    stages: int
    rounds: int = 2  # see `varlen.find_block`
    apart: bool = False  # dK and dV take a launch each, since the registers cannot hold both sums
    branch: bool = False  # see `tigon_attention_backward_kv`
    registers: int | None = None  # a cap for each thread, so that one more program fits a processor


class Settings(NamedTuple):
    forward: Tile
    backward_q: Tile
    backward_kv: Tile
    splits: int  # programs that share one group of query heads in the kernel for dK and dV
    band: Tile | None  # under a short causal window, `band.py` takes the place of that kernel


# The tiles of forward, of dQ, and of dK and dV, for heads of up to this many bytes.
_HOPPER = {
    128: (Tile(64, 64, 4, 3, registers=128), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
    256: (Tile(64, 64, 4, 3), Tile(64, 32, 4, 3), Tile(128, 64, 8, 3, rounds=4)),
    512: (Tile(128, 64, 8, 2, rounds=4), Tile(128, 32, 8, 3, rounds=4), Tile(128, 32, 8, 3, apart=True)),
    1024: (Tile(64, 32, 8, 2), Tile(32, 32, 8, 2), Tile(32, 32, 8, 2, apart=True)),
}
_OTHERS = {
    128: (Tile(128, 64, 4, 2), Tile(64, 64, 4, 2), Tile(64, 32, 4, 2)),
    256: (Tile(128, 32, 4, 2), Tile(64, 32, 4, 2), Tile(64, 32, 4, 2)),
    512: (Tile(64, 32, 4, 1), Tile(32, 32, 4, 1), Tile(32, 32, 4, 1, apart=True)),
    1024: (Tile(16, 16, 4, 1), Tile(16, 16, 4, 1), Tile(16, 16, 4, 1, apart=True)),
}
# Two more ways to compute dK and dV on Hopper, for heads of 512 bytes.
_BOTH_SUMS = Tile(64, 64, 8, 2, rounds=4, branch=True)  # it gains only where keys and values are both that wide
_BAND = Tile(64, 64, 4, 4, rounds=1)
MAX_BAND_WINDOW = 1024  # backward then holds 4.5 KiB more for each token of each query head, up to a limit
_MIN_PARTS = 4  # programs for a block of keys. With fewer, a batch's longest blocks would leave most processors idle.


def fits_fp32(width: int, device: Limits) -> bool:
    """Whether fp32 heads fit in shared memory. Past a width of 256, tf32x3 takes 160 KiB even in the smallest tiles."""
    return width <= 256 or device.exact_matmul != "tf32x3" or device.shared_memory >= 160 * 1024


def settings(padded_widths: list[int], element_size: int, kv_heads: int, group: int, device: Limits) -> Settings:
    # An fp32 operand is split in two for its three TF32 matmuls, so it takes twice its size.
    row_bytes = max(padded_widths) * (2 if element_size == 2 else 8)
    table = _HOPPER if device.matches_cublas and element_size == 2 else _OTHERS
    tiles = next((row for most, row in table.items() if row_bytes <= most), _OTHERS[1024])
    is_wide = tiles is _HOPPER[512]
    if is_wide and min(padded_widths) == max(padded_widths):
        tiles = *tiles[:2], _BOTH_SUMS
    # These caps only take effect under the tests' `CRAMPED` limits.
    block, step = 2 * device.matmul_tile[0], device.matmul_tile[0]
    forward, backward_q, backward_kv, band = (
        x._replace(block=min(x.block, block), step=min(x.step, step)) for x in (*tiles, _BAND)
    )
    splits = next((n for n in range(1, group) if group % n == 0 and kv_heads * n >= _MIN_PARTS), group)
    return Settings(forward, backward_q, backward_kv, splits, band if is_wide else None)
