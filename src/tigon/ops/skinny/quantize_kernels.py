"""The kernels of `quantize_fp8`. A group is the elements that share a scale, and its peak is their largest magnitude.

Each program finds the peak of its whole group by itself, and then converts one piece of it. Reading a row of
activations a few times from the cache costs less than a second launch would. Only a large tensor with one scale has the
peaks of its parts found first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.skinny import reference
from tigon.runtime.dependent_launch import let_next_start, pdl_options, wait_for_previous
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import as_rows
from tigon.runtime.sizes import ceil_div, power_of_two_above, round_up, warps_for
from tigon.runtime.triton_utils import span

LEAST_SCALE = tl.constexpr(reference.LEAST_SCALE)
INFINITY = tl.constexpr(float("inf"))
_STEPS = 2  # past so many blocks, one more launch finds the peak sooner
_PIECES = 8  # the most programs that read one row


def forward(x: Tensor, by_row: bool, values: Tensor, scale: Tensor) -> None:
    if x.numel() == 0:
        scale.fill_(reference.LEAST_SCALE)
        return
    device = limits(x.device)
    x = as_rows(x) if by_row else x.contiguous().view(1, -1)
    groups, width = x.shape
    block = min(device.max_block, power_of_two_above(width)) if by_row else device.max_block
    piece = ceil_div(block, 4)
    options = {"num_warps": warps_for(piece, 8, device), **pdl_options(device)}
    pieces, peaks, overlap = ceil_div(width, piece), x, device.dependent_launch
    if width > _STEPS * block and not by_row:
        pieces = min(pieces, 4 * device.processors)
        # A peak is one of the elements, so their dtype holds it.
        peaks = x.new_empty(1, round_up(min(ceil_div(width, block), pieces), 16))
        tigon_quantize_fp8_amax[(peaks.shape[1],)](x, peaks, width, block, overlap, **options)
    else:
        pieces = min(pieces, _PIECES, ceil_div(device.processors, groups))
    tigon_quantize_fp8[(groups * pieces,)](
        x, x.stride(0) if by_row else 0, width, peaks, peaks.shape[1], values, scale, pieces,
        torch.finfo(values.dtype).max, block, piece, overlap, **options,
    )  # fmt: skip


@triton.jit
def _peak(x, width, first, stride, BLOCK: tl.constexpr):
    """The largest finite magnitude in every `stride`th block from the `first`."""
    peak = tl.zeros((BLOCK,), tl.float32)
    for block in range(first, (width - 1) // BLOCK + 1, stride):
        at = span(block, BLOCK)
        size = tl.abs(tl.load(x + at, at < width, 0.0).to(tl.float32))
        peak = tl.maximum(peak, tl.where(size < INFINITY, size, 0.0))
    return tl.max(peak, 0)


@kernel()
def tigon_quantize_fp8_amax(x, peaks, width, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_previous(OVERLAP)
    let_next_start(OVERLAP)
    part = tl.program_id(0)
    tl.store(peaks + part, _peak(x, width, part, tl.num_programs(0), BLOCK).to(peaks.dtype.element_ty))


@kernel(do_not_specialize=["pieces"])
def tigon_quantize_fp8(
    x, stride, width, peaks, peaks_width, values, scales, pieces,
    LARGEST: tl.constexpr, BLOCK: tl.constexpr, PIECE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_previous(OVERLAP)
    let_next_start(OVERLAP)
    group, piece = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces
    scale = tl.maximum(_peak(peaks + group * stride, peaks_width, 0, 1, BLOCK) * (1 / LARGEST), LEAST_SCALE)
    tl.store(scales + group, scale, piece == 0)
    for turn in range(piece, (width - 1) // PIECE + 1, pieces):
        at = span(turn, PIECE)
        wide = tl.load(x + group * stride + at, at < width, 0.0).to(tl.float32)
        scaled = tl.clamp(tl.div_rn(wide, scale), -LARGEST, LARGEST)
        scaled = tl.where(tl.abs(wide) < INFINITY, scaled, float("nan"))
        tl.store(values + group * width + at, scaled.to(values.dtype.element_ty), at < width)
