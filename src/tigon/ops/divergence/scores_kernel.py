"""The matmul for a head's scores, `hidden @ weight.T + bias`, with its results kept in fp32.

Near the teacher, rounding a score to 16 bits loses more than the models' difference. So a 16-bit head's fp32 scores are
stored as two tiles, of their high and their low 16 bits. The gradient can then overwrite the first in place. A score's
bits depend only on its own row and class.

The epilogue can also sum each tile's part of the softmax, which saves the JSD one of its two sweeps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.cross_entropy.triton_utils import Softcap, apply_softcap
from tigon.runtime.device import limits
from tigon.runtime.launch import describe, kernel
from tigon.runtime.layout import describable
from tigon.runtime.replay import replayed
from tigon.runtime.sizes import ceil_div
from tigon.runtime.tiles import matmul_precision, matmul_tile
from tigon.runtime.triton_utils import LOG2_E, LOWEST, halves, place_in_groups, span


def write_scores(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scores: Tensor,
    low: Tensor | None,
    softmax: tuple[float, float] | None,
) -> Tensor | None:
    """Writes the high halves to `scores` and the low ones to `low`. An fp32 head has no `low`.

    Both tiles have the dtype of `hidden`, and include their rows' padding. If `softmax` gives a logit scale and a
    temperature, it returns [tokens, blocks of classes, 2]: each block's largest logit, and its `sum(exp((logit -
    largest) / temperature)) - 1`.
    """
    totals, (scale, temperature) = None, softmax or (1.0, 1.0)
    if softmax is not None:
        blocks = ceil_div(scores.shape[1], matmul_tile(hidden).columns)
        totals = hidden.new_empty(len(hidden), blocks, 2, dtype=torch.float32)
    inner = Softcap.of(None, scale).inner
    _launch(hidden, weight, bias, scores, low, totals, inner, 1 / temperature, matmul_precision(hidden))
    return totals


@replayed
def _launch(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scores: Tensor, low: Tensor | None, totals: Tensor | None,
    inner: float | None, inv_temp: float, precision: str,
) -> None:  # fmt: skip
    (tokens, hidden_size), width, device = hidden.shape, weight.shape[0], limits(hidden.device)
    tile = matmul_tile(hidden, persistent=True)
    tiles = ceil_div(tokens, tile.rows) * ceil_div(scores.shape[1], tile.columns)
    outputs = [scores, None] if low is None else [scores.view(torch.int16), low.view(torch.int16)]
    operands: list[object] = [hidden, weight, *outputs]
    described = device.descriptors and describable(hidden) and describable(weight)
    if described:
        operands = [
            describe(hidden, [tile.rows, tile.block_k]),
            describe(weight, [tile.columns, tile.block_k]),
            *[None if x is None else describe(x, [tile.rows, tile.columns // 2]) for x in outputs],
        ]
    tigon_divergence_scores[(min(tiles, device.processors),)](
        *operands, *weight.stride(), scores.stride(0), bias, totals, inner, inv_temp, 0.0,
        tokens, width, hidden_size, described, precision,
        tile.rows, tile.columns, tile.block_k, tile.group, device.processors,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
    )  # fmt: skip


@triton.jit
def _store(tile, stride, tokens, first_row, first_column, values, DESCRIBED: tl.constexpr):
    if DESCRIBED:
        tile.store([first_row, first_column], values)
    else:
        row = (first_row.to(tl.int64) + tl.arange(0, values.shape[0]))[:, None]
        column = first_column + tl.arange(0, values.shape[1])
        tl.store(tile + row * stride + column, values, (row < tokens) & (column < stride))


@kernel(do_not_specialize=["tokens", "width"], do_not_specialize_on_alignment=["bias"])
def tigon_divergence_scores(
    hidden, weight, high, low, class_stride, k_stride, stride, bias, totals, inner, inv_temp, zero,
    tokens, width, hidden_size,
    DESCRIBED: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """A persistent matmul, whose loops are flattened as those of `tigon_logits_matmul` are."""
    down, across, finished = tl.cdiv(tokens, ROWS), tl.cdiv(stride, COLUMNS), tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), down * across, PROGRAMS, flatten=DESCRIBED):
        m, n = place_in_groups(tile, down, across, GROUP)
        scores = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(hidden_size, BLOCK_K)):
            if DESCRIBED:
                left, right = hidden.load([m * ROWS, step * BLOCK_K]), weight.load([n * COLUMNS, step * BLOCK_K])
            else:
                i, j, k = span(m, ROWS)[:, None], span(n, COLUMNS)[:, None], span(step, BLOCK_K)[None, :]
                left = tl.load(hidden + i * hidden_size + k, (i < tokens) & (k < hidden_size), 0.0)
                right = tl.load(weight + j * class_stride + k * k_stride, (j < width) & (k < hidden_size), 0.0)
            scores = tl.dot(left, right.T, scores, input_precision=PRECISION)

        finished += PROGRAMS
        m, n = place_in_groups(finished, down, across, GROUP)
        column = n * COLUMNS + tl.arange(0, COLUMNS)
        if bias is not None:
            scores += tl.load(bias + column, column < width, 0.0)
        elif totals is not None:  # or else the wgmma instructions are serialised, as in `tigon_logits_matmul`
            scores += zero
        strips = halves(scores)
        for part in tl.static_range(2):
            first, strip = n * COLUMNS + part * (COLUMNS // 2), strips[part]
            if low is None:
                _store(high, stride, tokens, m * ROWS, first, strip, DESCRIBED)
            else:
                bits = strip.to(tl.int32, bitcast=True)
                _store(high, stride, tokens, m * ROWS, first, (bits >> 16).to(tl.int16), DESCRIBED)
                _store(low, stride, tokens, m * ROWS, first, bits.to(tl.int16), DESCRIBED)
        if totals is not None:
            if (n + 1) * COLUMNS > width:  # a branch, since masks in every tile would not fit the registers
                scores = tl.where(column < width, scores, -float("inf"))
            logits, row = apply_softcap(scores, inner, None)[0], span(m, ROWS)
            largest = tl.maximum(tl.max(logits, 1), LOWEST)
            powers = tl.exp2((logits - largest[:, None]) * (inv_temp * LOG2_E))
            small = tl.sum(tl.where(powers < 1, powers, 0.0), 1)
            at = totals + (row * across + n) * 2
            tl.store(at, largest, row < tokens)
            tl.store(at + 1, tl.floor(tl.sum(powers, 1) - small - 0.5) + small, row < tokens)
