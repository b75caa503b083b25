"""Multi-token attention's convolution, between stacks of lower triangular matrices. In each group of heads,

    y[o, r, c] = bias[o] + sum over h, i, j of weight[o, h, i, j] * x[h, r + top + i * DOWN, c + left + j * ACROSS]

for c <= r, and 0 elsewhere. The gradient of `x` is the same sum over that of `y`, with h and o swapped and the steps
reversed. cuDNN would compute the upper triangles too, and transpose each operand and result to put the heads last.

A shift along the keys leaves a row unaligned, so it is loaded element by element, and its mask can be exact.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import dense_vector
from tigon.runtime.sizes import ceil_div, power_of_two_above
from tigon.runtime.tiles import matmul_precision
from tigon.runtime.triton_utils import span

_HEADS = 16  # heads per tile: the smallest size that `tl.dot` takes
_PROGRAMS = 32  # for each processor, in the kernels that sum over rows


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, rows: int, columns: int, top: int, left: int, down: int,
    across: int, y: Tensor,
) -> None:  # fmt: skip
    _convolve(x.contiguous(), _by_group(weight, x), dense_vector(bias), (top, left, down, across), y)


def backward(
    d_y: Tensor, x: Tensor, weight: Tensor, top: int, left: int, down: int, across: int,
    x_dtype: object, weight_dtype: object, bias_dtype: object,
    d_x: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    d_y = d_y.contiguous()
    if d_x is not None:
        _convolve(d_y, _by_group(weight, x).transpose(1, 2), None, (-top, -left, -down, -across), d_x)
    if d_weight is not None:
        _weight_gradient(d_y, x.contiguous(), (top, left, down, across), _by_group(d_weight, x))
    if d_bias is not None:
        _bias_gradient(d_y, d_bias)


def _by_group(weight: Tensor, x: Tensor) -> Tensor:
    """Views the weight as [groups, o, h, i, j]."""
    return weight.contiguous().unflatten(0, (x.shape[1] // weight.shape[1], -1))


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, taps: tuple[int, ...], y: Tensor) -> None:
    (batch, _, rows, columns), (groups, outputs, inputs, *_), device = y.shape, weight.shape, limits(x.device)
    block_out, block_in = (min(power_of_two_above(outputs), _HEADS), 1) if inputs == 1 else (_HEADS, _HEADS)
    block = min((512 if block_out == 1 else 256) * 2 // x.element_size(), device.max_block // 4)
    tigon_multi_token_convolve[(batch * groups * ceil_div(outputs, block_out) * rows * ceil_div(columns, block),)](
        x, weight, bias, y, groups, *x.shape[2:], rows, columns, *taps, *weight.shape[1:], *weight.stride()[1:3],
        block_out, block_in, block, matmul_precision(x), num_warps=4, num_stages=1,
    )  # fmt: skip


def _weight_gradient(d_y: Tensor, x: Tensor, taps: tuple[int, ...], d_weight: Tensor) -> None:
    (batch, _, rows, columns), (groups, outputs, inputs, tall, wide) = d_y.shape, d_weight.shape
    device, sides = limits(x.device), (outputs * wide, inputs * tall)
    least, most = (8, 64) if device.matches_cublas and x.element_size() == 2 else (16, 32)
    side = min(max(power_of_two_above(max(sides)), least), most, device.matmul_tile[0])
    step = min(max(1024 // side, 32), device.max_block // 4)
    warps = 1 if side * x.element_size() <= 32 else 4  # more would each repeat a small tile's matmul
    tiles = batch * groups * ceil_div(sides[0], side) * ceil_div(sides[1], side)
    parts = min(rows, ceil_div(_PROGRAMS * device.processors, tiles))
    sums = x.new_empty((batch, groups, parts, *d_weight.shape[1:]), dtype=torch.float32)
    tigon_multi_token_weight_gradient[(tiles * parts,)](
        d_y, x, sums, parts, *x.shape[2:], rows, columns, *taps, *d_weight.shape[1:], side, step, matmul_precision(x),
        num_warps=warps, num_stages=3 if side > 32 else 2,
    )  # fmt: skip
    d_weight.copy_(sums.sum((0, 2)))


def _bias_gradient(d_y: Tensor, d_bias: Tensor) -> None:
    (batch, heads, rows, columns), device = d_y.shape, limits(d_y.device)
    parts = min(rows, ceil_div(_PROGRAMS * device.processors, batch * heads))
    sums = d_y.new_empty((batch, heads, parts), dtype=torch.float32)
    block = min(1024, device.max_block // 4)
    tigon_multi_token_bias_gradient[(sums.numel(),)](d_y, sums, parts, rows, columns, block, num_warps=2)
    d_bias.copy_(sums.sum((0, 2)))


@triton.jit
def _load_triangle(matrices, live, height, width, row, column):
    """One row of each of the `live` matrices, with 0 past its ends and above the diagonal."""
    end = tl.where((row >= 0) & (row < height), tl.minimum(row + 1, width), 0)
    inside = column.to(tl.uint32) < end.to(tl.uint32)  # a negative column wraps round
    return tl.load(matrices + tl.cast(row, tl.int64) * width + column, live & inside, 0.0)


@kernel(do_not_specialize=["groups", "height", "width", "rows", "top", "left"])
def tigon_multi_token_convolve(
    x, weight, bias, y, groups, height, width, rows, columns, top, left, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr, IN_STRIDE: tl.constexpr,
    BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A program has BLOCK columns of one row, for BLOCK_OUT heads. `group` runs over the batch's groups."""
    program, blocks, head_blocks = tl.program_id(0), tl.cdiv(columns, BLOCK), tl.cdiv(OUTPUTS, BLOCK_OUT)
    first, row, program = program % blocks * BLOCK, program // blocks % rows, program // blocks // rows
    group, o = (
        (program // head_blocks).to(tl.int64),
        program % head_blocks * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[:, None],
    )
    column = first + tl.arange(0, BLOCK)[None, :]
    weight += group % groups * (OUTPUTS * INPUTS * TALL * WIDE) + o * OUT_STRIDE

    total = tl.zeros((BLOCK_OUT, BLOCK), tl.float32)
    if first <= row:
        for start in range(0, INPUTS, BLOCK_IN):
            h = start + tl.arange(0, BLOCK_IN)
            heads, live = x + (group * INPUTS + h[:, None]) * height * width, (h < INPUTS)[:, None]
            for i in range(TALL):
                for j in tl.static_range(WIDE):
                    tap = tl.load(weight + (h * IN_STRIDE + i * WIDE + j), (o < OUTPUTS) & (h < INPUTS), 0.0)
                    tile = _load_triangle(heads, live, height, width, row + top + i * DOWN, column + left + j * ACROSS)
                    if BLOCK_IN == 1:
                        total += tap.to(tl.float32) * tile.to(tl.float32)
                    else:
                        total = tl.dot(tap, tile, total, input_precision=PRECISION)
        if bias is not None:
            total += tl.load(bias + group % groups * OUTPUTS + o, o < OUTPUTS, 0.0).to(tl.float32)
        total = tl.where(column <= row, total, 0.0)
    y += ((group * OUTPUTS + o) * rows + row) * columns + column
    tl.store(y, total.to(y.dtype.element_ty), (o < OUTPUTS) & (column < columns))


@kernel(do_not_specialize=["parts", "height", "rows", "columns", "top", "left"])
def tigon_multi_token_weight_gradient(
    d_y, x, sums, parts, height, width, rows, columns, top, left, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
    SIDE: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A matmul of [(o, j), keys] by [keys, (h, i)], summed over every `parts`-th row.

    `d_y` takes the shifts along the keys, and `x` those along the queries. So a key costs TALL + WIDE loads, not their
    product, and those of `x` are aligned.
    """
    program, across, down = tl.program_id(0), tl.cdiv(INPUTS * TALL, SIDE), tl.cdiv(OUTPUTS * WIDE, SIDE)
    hi = program % across * SIDE + tl.arange(0, SIDE)[None, :]
    oj = program // across % down * SIDE + tl.arange(0, SIDE)[:, None]
    share = (program // across // down).to(tl.int64)
    x += (share // parts * INPUTS + hi // TALL) * height * width
    d_y += (share // parts * OUTPUTS + oj // WIDE) * rows * columns

    total = tl.zeros((SIDE, SIDE), tl.float32)
    for row in range(program // across // down % parts, rows, parts):
        at = row + top + hi % TALL * DOWN
        keys, live = x + at.to(tl.int64) * width, (hi < INPUTS * TALL) & (at >= 0) & (at < height)
        of_row = tl.zeros((SIDE, SIDE), tl.float32)  # the matrix units truncate, which a long sum would show
        for first in range(0, tl.minimum(row + 1, width), STEP):
            key = first + tl.arange(0, STEP)
            tile = tl.load(keys + key[:, None], live & (key < width)[:, None], 0.0)
            upstream = _load_triangle(d_y, oj < OUTPUTS * WIDE, rows, columns, row, key - left - oj % WIDE * ACROSS)
            of_row = tl.dot(upstream, tile, of_row, input_precision=PRECISION)
        total += of_row
    sums += ((share * OUTPUTS + oj // WIDE) * (INPUTS * TALL) + hi) * WIDE + oj % WIDE
    tl.store(sums, total, (oj < OUTPUTS * WIDE) & (hi < INPUTS * TALL))


@kernel(do_not_specialize=["parts", "rows"])
def tigon_multi_token_bias_gradient(d_y, sums, parts, rows, columns, BLOCK: tl.constexpr):
    """The sum of every `parts`-th row of a triangle."""
    program = tl.program_id(0)
    lanes = tl.zeros((BLOCK,), tl.float32)
    for row in range(program % parts, rows, parts):
        start = d_y + ((program // parts).to(tl.int64) * rows + row) * columns
        for block in range(tl.cdiv(tl.minimum(row + 1, columns), BLOCK)):
            column = span(block, BLOCK)
            lanes += tl.where(column <= row, tl.load(start + column, column < columns, 0.0).to(tl.float32), 0.0)
    tl.store(sums + program, tl.sum(lanes))
