"""The skinny matmul's kernels. They are bound by reading the weight once, so all else is kept off that path.

A program takes a few rows of the weight, as the tensor cores' tall operand, and its warps take turns along K, each with
an accumulator of its own. So narrow tiles keep many bytes in flight, and most matmuls fill the device without split-K.
Where N is too small for that, programs split K too, and a second kernel adds their fp32 sums in order.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.skinny import reference
from tigon.runtime.dependent_launch import let_next_start, pdl_options, prefetch, wait_for_previous
from tigon.runtime.device import Limits, fp32_matmul, limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import as_rows
from tigon.runtime.matmuls import multiply
from tigon.runtime.sizes import ceil_div, power_of_two_above, round_up
from tigon.runtime.triton_utils import load_or, span

ROWS = tl.constexpr(16)
WARPS = tl.constexpr(4)
_LINE = 128  # bytes of a cache line
_MOST_SPLITS = 64
_JOINED = 64  # columns that one program of the second kernel adds


class Settings(NamedTuple):
    columns: int  # of the result, for one program
    turn: int  # elements of K that a warp takes in one step
    stages: int
    share: int  # elements of K for one program
    first_wave: int  # programs that are resident from the start


class _Shape(NamedTuple):
    columns: int
    lines: int  # of a weight row, that a warp takes in one step
    resident: int  # programs on a processor. They fill its shared memory, so the next launch starts as they end.


# A last wave that is part empty costs most. So a matmul takes the first shape that runs it in one wave, and else the
# last, whose programs are the shortest.
_SHAPES = (_Shape(32, 1, 1), _Shape(16, 2, 3), _Shape(32, 1, 2), _Shape(16, 2, 3))


@functools.lru_cache(1024)
def settings(width: int, k_size: int, size: int, x_size: int, alignment: int, device: Limits) -> Settings:
    """Chooses the launch for a [width, k_size] weight whose rows start at multiples of `alignment` elements.

    `size` and `x_size` are the bytes of an element of the weight and of `x`.
    """

    def turn(shape: _Shape) -> int:
        widest = 4 if x_size == 4 else size  # an fp8 weight would be too many registers once it is fp32
        return max(min(shape.lines * _LINE // widest, device.max_block // WARPS.value), 16)

    def buffers(shape: _Shape) -> int:
        room = min(device.shared_memory // shape.resident, device.shared_memory * 3 // 4)  # fp32 takes a spare one
        return room // (WARPS.value * turn(shape) * (shape.columns * size + ROWS.value * x_size))

    def split(columns: int, turn: int, stages: int, programs: int) -> Settings:
        step = WARPS.value * turn
        splits = max(min(programs // ceil_div(width, columns), k_size // (4 * step), _MOST_SPLITS), 1)
        return Settings(columns, turn, stages, round_up(ceil_div(k_size, splits), step), programs)

    if alignment * size < 4:  # too narrow for asynchronous copies, so only more programs keep more loads in flight
        return split(32, 32, 2, 4 * device.processors)
    usable = [s for s in _SHAPES if buffers(s) >= 2 and (s.lines == 1 or alignment == 16)] or [_SHAPES[0]]
    shape = next((s for s in usable if ceil_div(width, s.columns) <= s.resident * device.processors), usable[-1])
    chosen = split(shape.columns, turn(shape), 1 + min(max(buffers(shape), 1), 5), shape.resident * device.processors)
    if ceil_div(width, chosen.columns) * ceil_div(k_size, chosen.share) <= device.processors // 2:
        return chosen._replace(columns=16)  # too small a matmul to fill the device
    return chosen


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
    out_dtype: torch.dtype,
    y: Tensor,
) -> None:
    if y.numel() == 0:
        return
    x, weight = as_rows(x), as_rows(weight)
    (rows, k_size), width, device = x.shape, weight.shape[0], limits(y.device)
    if bias is not None and bias.ndim > 1:
        bias = bias.flatten(0, -2)
    if rows > ROWS.value or k_size == 0:
        return _by_cublas(x, weight, bias, x_scale, weight_scale, y.view(rows, width))

    alignment = 1 if weight.data_ptr() % 16 else math.gcd(k_size, weight.stride(0), 16)
    if alignment > 1 and (x.data_ptr() % 16 or x.stride(0) % alignment):  # narrow loads of x would hold up the weight's
        x = x.clone(memory_format=torch.contiguous_format)
    chosen = settings(width, k_size, weight.itemsize, x.itemsize, alignment, device)
    splits, options = ceil_div(k_size, chosen.share), pdl_options(device)
    sums = y.new_empty((splits, rows, width), dtype=torch.float32) if splits > 1 else None
    bias_strides = (0, 0) if bias is None else (0, *bias.stride())[-2:]
    ending = y, sums, rows, width, *_strided(x_scale), *_strided(weight_scale), bias, *bias_strides
    tigon_skinny_matmul[(ceil_div(width, chosen.columns), splits)](
        x, x.stride(0), weight, weight.stride(0), k_size, chosen.share, chosen.first_wave // splits, *ending,
        alignment, chosen.columns, chosen.turn,
        fp32_matmul(y.device) if x.dtype == torch.float32 else "ieee", device.dependent_launch,
        num_warps=WARPS.value, num_stages=chosen.stages, **options,
    )  # fmt: skip
    if splits > 1:
        tigon_skinny_split_k_sum[(ceil_div(width, _JOINED), rows)](
            *ending, splits, power_of_two_above(splits), _JOINED, device.dependent_launch, num_warps=2, **options
        )


def _strided(scale: Tensor | None) -> tuple[Tensor | None, int]:
    """Returns a scale and its stride, which is 0 if one value serves all rows or channels."""
    if scale is None or scale.numel() == 1:
        return scale, 0
    return scale.contiguous(), 1


def _by_cublas(
    x: Tensor, weight: Tensor, bias: Tensor | None, x_scale: Tensor | None, weight_scale: Tensor | None, y: Tensor
) -> None:
    """cuBLAS's fp8 matmuls sum imprecisely and take few shapes, so fp8 is widened first, which is exact."""
    dtype = reference.result_dtype(x)
    x, weight = x.to(dtype), weight.to(dtype)
    if x_scale is None and weight_scale is None and y.dtype == dtype:
        if bias is None:
            torch.mm(x, weight.T, out=y)
            return
        if bias.dtype == dtype and bias.ndim == 1:
            torch.addmm(bias, x, weight.T, out=y)
            return
    total = torch.zeros_like(y, dtype=torch.float32)
    multiply(x, weight.T, total)
    y.copy_(reference.finish(total, bias, x_scale, weight_scale))


@triton.jit
def _load_turns(matrix, stride, row, rows, at, length, dtype: tl.constexpr):
    """Loads a [warps, rows, turn] tile of a matrix, and widens fp8 to `dtype`."""
    row, at = row[None, :, None], at[:, None, :]
    tile = tl.load(matrix + row * stride + at, (row < rows) & (at < length), 0.0)
    if tile.dtype.is_fp8():  # widened, since Hopper's own fp8 matmuls keep only 14 bits of a sum
        tile = tile.to(tl.float16)
        if dtype != tl.float16:
            tile = tile.to(tl.float32).to(dtype)  # the direct conversion to bf16 runs at a quarter of this rate
    return tile


@triton.jit
def _add_warps(totals):
    """Sums the four warps' accumulators. `tl.split` does that in one exchange, where `tl.sum` takes several."""
    even, odd = tl.split(tl.reshape(tl.trans(totals, 1, 2, 0), (totals.shape[1], ROWS, 2, 2)))
    first, second = tl.split(even + odd)
    return first + second


_UNSPECIALIZED = ["rows", "x_scale_stride", "weight_scale_stride", "bias_stride", "bias_step"]


@kernel(do_not_specialize=["x_stride", "first_wave", *_UNSPECIALIZED])
def tigon_skinny_matmul(
    x, x_stride, weight, weight_stride, k_size, share, first_wave,
    y, sums, rows, width, x_scale, x_scale_stride, weight_scale, weight_scale_stride, bias, bias_stride, bias_step,
    ALIGNMENT: tl.constexpr, COLUMNS: tl.constexpr, TURN: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # These change nothing. They tell the compiler how wide its loads may be, which it knows only of multiples of 16.
    x_stride = x_stride // ALIGNMENT * ALIGNMENT
    weight_stride = weight_stride // ALIGNMENT * ALIGNMENT
    k_size = k_size // ALIGNMENT * ALIGNMENT

    split = tl.program_id(1).to(k_size.dtype)  # 64 bits wide where a row is that long
    length = tl.minimum(share, k_size - split * share)
    channels = span(tl.program_id(0), COLUMNS)
    column, row = channels[:, None], span(0, ROWS)[None, :]
    weight += split * share
    x += split * share
    if tl.program_id(0) < first_wave:  # memory would idle from the last kernel's end to this one's first load
        ahead = tl.minimum(tl.arange(0, 8)[None, :] * TURN, length - 1)
        prefetch(weight + tl.minimum(column, width - 1) * weight_stride + ahead, OVERLAP)
    wait_for_previous(OVERLAP)
    let_next_start(OVERLAP)

    inside = (column < width) & (row < rows)
    if sums is None:  # loaded now, so that they have arrived when the sum ends
        row_scale = load_or(1.0, x_scale, row * x_scale_stride, row < rows)
        column_scale = load_or(1.0, weight_scale, column * weight_scale_stride, column < width)
        offset = load_or(0.0, bias, row * bias_stride + column * bias_step, inside)

    dtype: tl.constexpr = tl.float16 if x.dtype.element_ty.is_fp8() else x.dtype.element_ty
    turns = tl.arange(0, WARPS)[:, None] * TURN + tl.arange(0, TURN)[None, :]
    totals = tl.zeros((WARPS, COLUMNS, ROWS), tl.float32)
    for start in range(0, length, WARPS * TURN):
        at = start + turns
        left = _load_turns(weight, weight_stride, channels, width, at, length, dtype)
        right = _load_turns(x, x_stride, span(0, ROWS), rows, at, length, dtype)
        # Matrix units truncate as they add, which biases a long sum. A plain `+` would be folded into the matmul.
        totals = tl.fma(tl.dot(left, tl.trans(right, 0, 2, 1), input_precision=PRECISION), 1.0, totals)

    total = _add_warps(totals)
    if sums is None:
        tl.store(y + row * width + column, (total * row_scale * column_scale + offset).to(y.dtype.element_ty), inside)
    else:
        tl.store(sums + (split * rows + row) * width + column, total, inside)


@kernel(do_not_specialize=["splits", *_UNSPECIALIZED])
def tigon_skinny_split_k_sum(
    y, sums, rows, width, x_scale, x_scale_stride, weight_scale, weight_scale_stride, bias, bias_stride, bias_step,
    splits, SPLITS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAP)  # early, but `tigon_skinny_matmul` has already waited for all that came before this op
    wait_for_previous(OVERLAP)
    column, row, split = span(tl.program_id(0), COLUMNS), tl.program_id(1).to(tl.int64), tl.arange(0, SPLITS)[:, None]
    inside = column < width
    row_scale = load_or(1.0, x_scale, row * x_scale_stride, row < rows)
    column_scale = load_or(1.0, weight_scale, column * weight_scale_stride, inside)
    offset = load_or(0.0, bias, row * bias_stride + column * bias_step, inside)
    total = tl.sum(tl.load(sums + (split * rows + row) * width + column, (split < splits) & inside, 0.0), 0)
    tl.store(y + row * width + column, (total * row_scale * column_scale + offset).to(y.dtype.element_ty), inside)
