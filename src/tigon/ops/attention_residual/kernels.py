"""The kernels of attention residuals. A program takes one token's blocks in turn, with an online softmax.

With u = query * weight, block v's inverse rms r, its score s = r * sum(v * u), and a = softmax(s):

    d_s = a * (sum(d_y * v) - the mean of that under a)
    d_v = a * d_y + d_s * r * (u - v * r * s / width)          d_u = the sum of d_s * r * v

Backward reads a token's blocks twice, the second time from the cache. The mean could come from the result instead,
but that is rounded. A row wider than `COLUMNS` has several programs, and each reads all of it for the sums.
"""

import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.norm.column_sums import sum_columns
from tigon.runtime.device import Limits, limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import dense_vector, zero
from tigon.runtime.sizes import ceil_div, power_of_two_above, warps_for
from tigon.runtime.triton_utils import LOWEST, exp, load_or, load_tile, span


def forward(blocks: Tensor, query: Tensor, weight: Tensor | None, eps: float, y: Tensor, statistics: Tensor) -> None:
    if not y.numel():
        zero(statistics)
        return
    count, width = blocks.shape[0], blocks.shape[-1]
    tokens, (columns, warps, stages) = y.numel() // width, _settings(blocks, 1, limits(blocks.device))
    tigon_attention_residual[(tokens, ceil_div(width, columns))](
        blocks.contiguous(), query.contiguous(), dense_vector(weight), y, statistics, count, tokens, width, eps,
        width <= columns, columns, min(stages, 3), num_warps=warps,
    )  # fmt: skip


def backward(
    d_y: Tensor, blocks: Tensor, query: Tensor, weight: Tensor | None, statistics: Tensor,
    blocks_dtype: object, query_dtype: object, weight_dtype: object,
    d_blocks: Tensor | None, d_query: Tensor | None, d_weight: Tensor | None,
) -> None:  # fmt: skip
    if not d_y.numel():
        zero(d_query, d_weight)
        return
    count, width, device = blocks.shape[0], blocks.shape[-1], limits(blocks.device)
    tokens, group = d_y.numel() // width, 2
    columns, warps, stages = _settings(blocks, group, device)
    workers = min(tokens, device.processors * max(8 // warps, 1))  # as many as the registers hold at once
    query_sums, weight_sums = (x if x is None else statistics.new_empty((workers, width)) for x in (d_query, d_weight))
    grid = workers, ceil_div(width, columns)
    scratch = statistics.new_empty((*grid, count))  # for each program's sums of d_y * v
    tigon_attention_residual_backward[grid](
        *map(dense_vector, (d_y, blocks, query, weight, statistics)), scratch, d_blocks, query_sums, weight_sums,
        count, tokens, width, workers, width <= columns, group, columns, stages, num_warps=warps,
    )  # fmt: skip
    sum_columns(query_sums, d_query, weight_sums, d_weight, workers, width, device)


def _settings(blocks: Tensor, group: int, device: Limits) -> tuple[int, int, int]:
    """Columns, warps and stages for `group` blocks at a time. They follow from the width, so layers share a kernel."""
    columns = min(power_of_two_above(blocks.shape[-1]), device.max_block // 2)
    stages = min(1 + device.shared_memory // 2 // (group * columns * blocks.element_size()), 4)
    return columns, warps_for(columns, 32, device), stages


@triton.jit
def _load_direction(query, weight, column, width):
    """`query * weight`, which is u in the formulas above."""
    return load_or(0.0, query, column, column < width) * load_or(1.0, weight, column, column < width)


@kernel(do_not_specialize=["count", "tokens"])
def tigon_attention_residual(
    blocks, query, weight, y, statistics, count, tokens, width, eps,
    ONE_BLOCK: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    direction = _load_direction(query, weight, column, width)
    shift, total, result = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for index in tl.range(count, num_stages=STAGES):
        row = blocks + (tl.cast(index, tl.int64) * tokens + token) * width
        values = load_or(0.0, row, column, column < width)
        if ONE_BLOCK:
            squares, product = tl.sum(values * values), tl.sum(values * direction)
        else:
            squares, product = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
            for start in range(0, width, COLUMNS):
                other = start + tl.arange(0, COLUMNS)
                part = load_or(0.0, row, other, other < width)
                squares += tl.sum(part * part)
                product += tl.sum(part * _load_direction(query, weight, other, width))
        inverse = tl.rsqrt(squares / width + eps)
        score = product * inverse
        tl.store(statistics + token * 2 * count + index, score, tl.program_id(1) == 0)
        tl.store(statistics + (token * 2 + 1) * count + index, inverse, tl.program_id(1) == 0)
        shift, fade, share = _advance(shift, score, score)
        total, result = total * fade + share, result * fade + share * values
    tl.store(y + token * width + column, (result / total).to(y.dtype.element_ty), column < width)


@triton.jit
def _advance(shift, largest, scores):
    """One step of the online softmax: the new maximum, the factor for the sums so far, and these scores' weights."""
    larger = tl.maximum(shift, largest)
    return larger, exp(shift - larger), exp(scores - larger)


@kernel(do_not_specialize=["count", "tokens", "workers"])
def tigon_attention_residual_backward(
    d_y, blocks, query, weight, statistics, scratch, d_blocks, query_sums, weight_sums, count, tokens, width, workers,
    ONE_BLOCK: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    worker, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, kept = column < width, scratch + (worker * tl.num_programs(1) + tl.program_id(1)) * count
    direction, d_direction = _load_direction(query, weight, column, width), tl.zeros((COLUMNS,), tl.float32)
    for step in range(tl.program_id(0), tokens, workers):
        token = tl.cast(step, tl.int64)
        upstream, saved = load_or(0.0, d_y + token * width, column, inside), statistics + token * 2 * count
        shift, total, mean = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
        for group in tl.range(tl.cdiv(count, GROUP), num_stages=STAGES):
            block = span(group, GROUP)
            row, exists = block * tokens + token, block < count
            if ONE_BLOCK:
                products = tl.sum(load_tile(blocks, width, row, column, exists[:, None] & inside) * upstream, 1)
            else:
                products = tl.zeros((GROUP,), tl.float32)
                for start in range(0, width, COLUMNS):
                    other = start + tl.arange(0, COLUMNS)
                    part = load_tile(blocks, width, row, other, exists[:, None] & (other < width))
                    products += tl.sum(part * load_or(0.0, d_y + token * width, other, other < width), 1)
            tl.store(kept + block, products, exists)
            scores = tl.load(saved + block, exists, float("-inf"))
            shift, fade, weights = _advance(shift, tl.max(scores, 0), scores)
            total, mean = total * fade + tl.sum(weights, 0), mean * fade + tl.sum(weights * products, 0)
        mean /= total
        tl.debug_barrier()  # every thread reads the products
        for index in tl.range(count, num_stages=STAGES):
            start_of_row = (tl.cast(index, tl.int64) * tokens + token) * width
            values = load_or(0.0, blocks + start_of_row, column, inside)
            score, inverse = tl.load(saved + index), tl.load(saved + count + index)
            share = exp(score - shift) / total
            slope = share * (tl.load(kept + index) - mean) * inverse
            d_direction += slope * values
            if d_blocks is not None:
                d_values = share * upstream + slope * direction - slope * inverse * score / width * values
                tl.store(d_blocks + start_of_row + column, d_values.to(d_blocks.dtype.element_ty), inside)
        tl.debug_barrier()
    at = worker * width + column
    if query_sums is not None:
        tl.store(query_sums + at, d_direction * load_or(1.0, weight, column, inside), inside)
    if weight_sums is not None:
        tl.store(weight_sums + at, d_direction * load_or(0.0, query, column, inside), inside)
