"""The int8 x int2 matmul's kernel.

The weight is the tensor cores' left operand. That one may come from registers, so the weight is unpacked there
and never stored. And `x` is then read along K, the only order in which Hopper takes 8-bit operands from memory.

A tile of bytes is loaded once. Its four fields meet four tiles of `x`, which lie a quarter of K apart.
"""

import functools
from typing import NamedTuple

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tigon.runtime.device import Limits, limits
from tigon.runtime.dispatch import INTERPRETED
from tigon.runtime.launch import kernel
from tigon.runtime.layout import as_rows, describable
from tigon.runtime.sizes import ceil_div
from tigon.runtime.triton_utils import place_in_groups, span

_COMPILED = tl.constexpr(not INTERPRETED)


class Settings(NamedTuple):
    block_m: int  # rows of x
    block_n: int  # columns of the weight
    block_k: int  # rows of bytes
    stages: int
    warps: int


@functools.lru_cache(1024)
def settings(rows: int, width: int, device: Limits) -> Settings:
    """Chooses one of only three tiles, so that a new number of rows seldom triggers a compile."""
    (side, _, block_k), warps = device.matmul_tile, 4
    block_m = block_n = min(side, 64)
    # A large tile's addresses would spill if the result were stored element by element. On Blackwell, its four sets of
    # sums would not fit 512 columns of tensor memory.
    fits = width % 16 == 0 and (device.matches_cublas or not device.descriptors)
    if rows <= 16:  # the time is that of reading the weight, so each program keeps more of it in flight
        block_m, block_k = 16, 2 * block_k
    elif fits and rows > block_m and ceil_div(rows, side) * ceil_div(width, side) >= device.processors:
        # On Hopper, two programs then fit a processor, and one multiplies while the other unpacks or stores.
        block_m, block_n, block_k, warps = side, side, block_k // 2, 4 if device.matches_cublas else 8
    block_k = max(block_k, 32)
    buffers = device.shared_memory // ((4 * block_m + block_n) * block_k)
    stages = buffers if device.buffers_every_stage else buffers + 1
    return Settings(block_m, block_n, block_k, max(min(stages, 4), 1), warps)


def forward(x: Tensor, packed: Tensor, y: Tensor) -> None:
    if y.numel() == 0 or x.numel() == 0:
        y.zero_()
        return
    x, (quarter, width) = as_rows(x), packed.shape
    rows, spare = x.shape[0], -quarter % 16
    if x.shape[1] != 4 * quarter:
        x = F.pad(x, (0, 4 * quarter - x.shape[1]))
    if spare:  # loads are 16 bytes wide, and zeros of x add nothing
        x, packed = F.pad(x.reshape(rows, 4, quarter), (0, spare)).flatten(1), F.pad(packed, (0, 0, 0, spare))
    x = _aligned(x)
    packed = _aligned(packed.T).T if packed.stride(0) == 1 else _aligned(packed)  # dense along K, or along N
    chosen = settings(rows, width, limits(y.device))
    tigon_int2_matmul[(ceil_div(rows, chosen.block_m) * ceil_div(width, chosen.block_n),)](
        x, x.stride(0), packed, *packed.stride(), y, rows, width, packed.shape[1], quarter + spare, *chosen[:3],
        num_warps=chosen.warps, num_stages=chosen.stages,
    )  # fmt: skip


def _aligned(matrix: Tensor) -> Tensor:
    """Returns the matrix with contiguous rows that are 16-byte aligned, padding a copy with zeros if needed."""
    rows, columns = matrix.shape
    if columns % 16 == 0 and describable(matrix):
        return matrix
    copy = matrix.new_zeros((rows, columns + -columns % 16))
    copy[:, :columns] = matrix
    return copy


@triton.jit
def _field(packed, FIELD: tl.constexpr):
    """The weights in one field of these bytes, as int8."""
    if _COMPILED and tl.target_info.is_cuda():
        # Four at a time: byte by byte, unpacking takes more issue slots than the matmul leaves. Adding 0x7f and
        # flipping the top bit subtracts 1, with no borrow from the next byte.
        weights = tl.inline_asm_elementwise(
            f"shr.b32 $0, $1, {2 * FIELD}; and.b32 $0, $0, 0x03030303; "
            "add.u32 $0, $0, 0x7f7f7f7f; xor.b32 $0, $0, 0x80808080;",
            "=r,r", [packed], tl.int8, True, 4,
        )  # fmt: skip
    else:
        weights = ((packed >> 2 * FIELD) & 3).to(tl.int8) - 1
    return weights


@kernel(do_not_specialize=["rows"])
def tigon_int2_matmul(
    x, x_stride, packed, k_stride, n_stride, y, rows, width, readable, quarter,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`packed` is [quarter, readable], which may be wider than `y`. The sums are transposed, as [N, M]."""
    down, across = place_in_groups(tl.program_id(0), tl.cdiv(rows, BLOCK_M), tl.cdiv(width, BLOCK_N), 8)
    row, column, k = span(down, BLOCK_M)[None, :], span(across, BLOCK_N)[:, None], tl.arange(0, BLOCK_K)
    x += row * x_stride + k[:, None]
    packed += column * n_stride + k[None, :].to(tl.int64) * k_stride

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.int32)
    for start in range(0, quarter, BLOCK_K):
        live = k < quarter - start
        weights = tl.load(packed + tl.cast(start, tl.int64) * k_stride, (column < readable) & live[None, :], 0)
        for field in tl.static_range(4):
            right = tl.load(x + (field * quarter + start), live[:, None] & (row < rows), 0)
            total = tl.dot(_field(weights, field), right, total, out_dtype=tl.int32)
    tl.store(y + row * width + column, total, (row < rows) & (column < width))
