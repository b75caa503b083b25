"""The first matmul of a linear loss, `hidden @ weight.T`, with the softmax's sums computed in its epilogue.

It can also store a tile: the raw scores or, when folded (`folding.py`), `exp(logit - shift) * d(logit) / d(score)`. The
shift is the target's logit, which is computed first, so all tiles of a row share it. A tile in which some logit exceeds
it by more than `HEADROOM` uses its own maximum instead, and `folding.finish_tile` later rescales such a row to one
shift.

A logit's bits depend only on its own row and class, and tiles are merged in a fixed order. So the sums do not depend on
how a schedule cuts the problem.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.cross_entropy.triton_utils import (
    NO_CLASS,
    Softcap,
    apply_softcap,
    first_largest,
    load_class_weights,
    load_four,
    store_sums,
)
from tigon.ops.linear_loss.plan import class_step
from tigon.ops.linear_loss.problem import ALIGNMENT, Problem, RunningSums
from tigon.ops.linear_loss.tiles import rows_of
from tigon.runtime.device import limits
from tigon.runtime.launch import describe, kernel
from tigon.runtime.layout import describable
from tigon.runtime.replay import replayed
from tigon.runtime.sizes import ceil_div, row_tile
from tigon.runtime.tiles import matmul_precision, matmul_tile
from tigon.runtime.triton_utils import LOWEST, TRITON_DTYPES, exp, halves, load_tile, place_in_groups, span, store_tile

# e^28 is 2^40. A row's normaliser then stays above 2^-64 or so, which leaves half of bf16's range to the upstream
# gradient and the hidden states that it multiplies.
HEADROOM = tl.constexpr(28.0)

# The logit given to an ignored token's target: every other class vanishes beside it.
IGNORED_LOGIT = tl.constexpr(1e30)


class TileSums(NamedTuple):
    """For each block of `columns` classes and each token: the shift that the kernel used, and the block's `rest`."""

    shifts: Tensor  # [blocks, tokens or more]
    rests: Tensor
    columns: int


def softcap_of(problem: Problem) -> Softcap:
    return Softcap.of(problem.softcap, problem.scale, problem.temperature)


def start(problem: Problem) -> Tensor:
    """Returns the sums before any class is added, with the targets' logits filled in."""
    return _target_logits(
        problem.hidden, problem.weight, problem.frozen, problem.bias, problem.target, softcap_of(problem),
        not problem.foldable,
    )  # fmt: skip


def _frozen_layout(weight: Tensor, frozen: Tensor | None) -> tuple[int | None, ...]:
    """Returns the strides of `frozen`, and the column of the head at which it starts, a multiple of `BLOCK_K`."""
    return (None, None, None) if frozen is None else (*frozen.stride(), weight.shape[1])


@replayed
def _target_logits(
    hidden: Tensor,
    weight: Tensor,
    frozen: Tensor | None,
    bias: Tensor | None,
    target: Tensor,
    transform: Softcap,
    rounded: bool,
) -> Tensor:
    (tokens, hidden_size), device = hidden.shape, limits(hidden.device)
    sums = hidden.new_empty(tokens, 4, dtype=torch.float32)
    # Narrower blocks give a tile several rows. Ascend's compiler fails on a gather of one.
    rows, columns = row_tile(hidden_size, min(16 * device.max_block, 2048), max(device.max_block // 8, 64))
    tigon_target_logits[(ceil_div(tokens, rows),)](
        hidden, weight, *weight.stride(), frozen, *_frozen_layout(weight, frozen), bias, target, sums, tokens,
        hidden_size, *transform, rounded, rows, columns,
    )  # fmt: skip
    return sums


def compute_logits(
    problem: Problem, running: RunningSums, classes: slice, kept: Tensor | None, merge: bool = True
) -> TileSums:
    """Computes the logits of `classes`, stores them in `kept` if there is one, and merges them into `running`."""
    hidden, counter = problem.hidden, running.counter
    scored, least = (None, 0) if counter is None else (counter.count, counter.least)
    frozen = None if problem.frozen is None else rows_of(problem.frozen, classes)
    found = _launch_matmul(
        hidden, rows_of(problem.weight, classes), frozen, kept, problem.bias, problem.target,
        running.sums, running.best, running.predicted, problem.class_weight if problem.smoothed else None,
        scored, least, classes.start, softcap_of(problem), problem.smoothed, not problem.foldable, problem.folded,
        problem.weight.shape[0], matmul_precision(hidden), merge,
    )  # fmt: skip
    return TileSums(*found)


@replayed
def _launch_matmul(
    hidden: Tensor, weight: Tensor, frozen: Tensor | None, kept: Tensor | None, bias: Tensor | None, target: Tensor,
    sums: Tensor, best: Tensor | None, predicted: Tensor | None, class_weight: Tensor | None,
    scored: Tensor | None, least_scored: int, first_class: int, transform: Softcap,
    smoothed: bool, rounded: bool, folded: bool, classes: int, precision: str, merge: bool,
) -> tuple[Tensor, Tensor, int]:  # fmt: skip
    (tokens, hidden_size), width, device = hidden.shape, weight.shape[0], limits(hidden.device)
    tile = matmul_tile(hidden, persistent=True)
    down, across = ceil_div(tokens, tile.rows), ceil_div(width, tile.columns)

    def per_tile(dtype: torch.dtype = torch.float32) -> Tensor:
        return hidden.new_empty((across, down * tile.rows), dtype=dtype)

    shifts, rests, logit_sums = per_tile(), per_tile(), per_tile() if smoothed else None
    bests, best_classes = (None, None) if best is None else (per_tile(), per_tile(torch.int32))
    parts = (shifts, rests, logit_sums, bests, best_classes, down * tile.rows)
    if kept is None:  # stores past its end are dropped, so every schedule's sums come from the same machine code
        kept = hidden.new_empty(1, ALIGNMENT)
    operands: tuple[object, ...] = (hidden, weight, frozen, kept)
    described = device.descriptors and describable(hidden) and describable(weight)
    described = described and (frozen is None or describable(frozen))
    if described:
        operands = (
            describe(hidden, [tile.rows, tile.block_k]),
            describe(weight, [tile.columns, tile.block_k]),
            None if frozen is None else describe(frozen, [tile.columns, tile.block_k]),
            describe(kept, [tile.rows, tile.columns // 2]),
        )
    tigon_logits_matmul[(min(down * across, device.processors),)](
        *operands, *weight.stride(), *_frozen_layout(weight, frozen), kept.shape[0], kept.stride(0),
        bias, class_weight, target, sums,
        *parts, target if scored is None else scored, least_scored, tokens, width, hidden_size, first_class, *transform,
        0.0, TRITON_DTYPES[hidden.dtype], rounded, folded, classes % (tile.columns // 2) != 0, described, precision,
        tile.rows, tile.columns, tile.block_k, tile.group, device.processors,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=transform.may_fuse,
    )  # fmt: skip
    if merge:
        rows = 16 * device.tile_growth
        tigon_merge_softmax_sums[(ceil_div(tokens, rows),)](
            *parts, sums, best, predicted, tokens, across, rows, class_step(device) // tile.columns, num_warps=1
        )
    return shifts, rests, tile.columns


@kernel(do_not_specialize=["tokens"])
def tigon_target_logits(
    hidden, weight, class_stride, k_stride, frozen, frozen_class_stride, frozen_k_stride, frozen_from,
    bias, target, sums, tokens, hidden_size, inner, outer,
    ROUNDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = span(tl.program_id(0), ROWS)
    label = tl.load(target + row, row < tokens, -1)
    scored = label >= 0
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(tl.cdiv(hidden_size, COLUMNS)):
        column = span(block, COLUMNS)
        mask = scored[:, None] & (column < hidden_size)
        if frozen is None:
            chosen = load_tile(weight, class_stride, label, column * k_stride, mask)
        else:
            later = column - frozen_from
            chosen = load_tile(weight, class_stride, label, column * k_stride, mask & (later < 0))
            chosen += load_tile(frozen, frozen_class_stride, label, later * frozen_k_stride, mask & (later >= 0))
        products += load_tile(hidden, hidden_size, row, column, mask) * chosen
    score = tl.sum(products, 1)
    if bias is not None:
        score += tl.load(bias + label, scored, 0.0)
    if ROUNDED:  # as its competitors are, so that equal scores stay equal
        score = score.to(hidden.dtype.element_ty).to(tl.float32)
    logit, _ = apply_softcap(score, inner, outer)
    logit = tl.where(scored, logit, IGNORED_LOGIT)
    store_sums(sums, row, row < tokens, logit, tl.maximum(logit, LOWEST), 0.0, 0.0)


@triton.jit
def _sum_without(values, column):
    """Each row's sum without one column, which may lie outside it.

    Subtracting the column afterwards would cancel, and a mask costs four instructions an element. This costs one: a
    factor of 0 or 1 sets the column's group apart, and only that group is masked.
    """
    GROUPS: tl.constexpr = 8
    SIZE: tl.constexpr = values.shape[1] // GROUPS
    groups = tl.reshape(values, (values.shape[0], GROUPS, SIZE))
    within = column[:, None] - tl.arange(0, GROUPS) * SIZE
    has_it = ((within >= 0) & (within < SIZE)).to(tl.float32)[:, :, None]
    its_group, other_groups = tl.sum(groups * has_it, 1), tl.sum(groups * (1 - has_it), 1)
    return tl.sum(other_groups + tl.where(tl.arange(0, SIZE) == column[:, None] % SIZE, 0.0, its_group), 1)


@triton.jit
def _first_column_of(values, wanted):
    """Returns the first column at which each row holds its `wanted` value.

    In a matmul's output layout, a thread holds the same positions in every group of 8 columns. Group numbers are
    therefore immediates in its instructions, whereas column numbers would take as many registers as the values.
    """
    GROUPS: tl.constexpr = values.shape[1] // 8
    groups = tl.reshape(values, (values.shape[0], GROUPS, 8))
    group = tl.min(tl.where(groups == wanted[:, None, None], tl.arange(0, GROUPS)[None, :, None], GROUPS), 1)
    return tl.min(group * 8 + tl.arange(0, 8), 1)


@kernel(do_not_specialize=["kept_rows", "least_scored", "tokens", "width", "first_class"])
def tigon_logits_matmul(
    hidden, weight, frozen, kept, class_stride, k_stride, frozen_class_stride, frozen_k_stride, frozen_from,
    kept_rows, kept_stride, bias, class_weight, target, sums,
    shifts, rests, logit_sums, bests, best_classes, pitch, scored, least_scored,
    tokens, width, hidden_size, first_class, inner, outer, zero,
    DTYPE: tl.constexpr, ROUNDED: tl.constexpr, FOLDED: tl.constexpr, RAGGED: tl.constexpr, DESCRIBED: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """A persistent matmul. The tensor cores idle during its epilogue, so every instruction per logit there counts.

    It stores a tile as two strips, which halves the staging memory and leaves room for a fourth stage of operands.
    `RAGGED` says that the classes end inside a strip; otherwise each strip is wholly valid or wholly padding. `ROUNDED`
    rounds the scores to `DTYPE` before they are summed. `DESCRIBED` says that operands are TMA descriptors.
    """
    STRIP: tl.constexpr = COLUMNS // 2
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(width, COLUMNS)
    tiles = tl.where(tl.load(scored, least_scored > 0, 0) < least_scored, 0, down * across)  # see `ignored_tokens.py`
    # The loops are flattened, so the next tile's operands arrive during the epilogue, which counts tiles for itself.
    # Without descriptors, the addresses of two tiles would not fit the registers.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=DESCRIBED):
        m, n = place_in_groups(tile, down, across, GROUP)
        token = span(m, ROWS)
        label = (tl.load(target + token, token < tokens, -1) - first_class).to(tl.int32)
        floor = tl.load(sums + token * 4, token < tokens, IGNORED_LOGIT)
        scores = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(hidden_size, BLOCK_K)):
            # A step reads one part of the head. It chooses the address and not the load, so the pipeline stays whole.
            head, head_class_stride, head_k_stride, head_step = weight, class_stride, k_stride, step
            if frozen is not None:
                if step * BLOCK_K >= frozen_from:
                    head, head_step = frozen, step - frozen_from // BLOCK_K
                if not DESCRIBED:
                    head_class_stride = tl.where(step * BLOCK_K < frozen_from, class_stride, frozen_class_stride)
                    head_k_stride = tl.where(step * BLOCK_K < frozen_from, k_stride, frozen_k_stride)
            if DESCRIBED:
                left, right = hidden.load([m * ROWS, step * BLOCK_K]), head.load([n * COLUMNS, head_step * BLOCK_K])
            else:
                i, j, k = token[:, None], span(n, COLUMNS)[:, None], span(step, BLOCK_K)[None, :]
                left = tl.load(hidden + i * hidden_size + k, (i < tokens) & (k < hidden_size), 0.0)
                head_k = k if frozen is None else span(head_step, BLOCK_K)[None, :]
                right = tl.load(
                    head + j * head_class_stride + head_k * head_k_stride, (j < width) & (k < hidden_size), 0.0
                )
            scores = tl.dot(left, right.T, scores, input_precision=PRECISION)

        finished += PROGRAMS
        done_m, done_n = place_in_groups(finished, down, across, GROUP)
        row, first = span(done_m, ROWS), done_n * COLUMNS
        at, column = done_n.to(tl.int64) * pitch + row, first + tl.arange(0, COLUMNS)
        if bias is not None:
            scores += tl.load(bias + first_class + column, column < width, 0.0)
        elif RAGGED or ROUNDED:
            # If a branch or a cast to fp16 is the first to read the sums, ptxas makes each of the loop's wgmma
            # instructions wait for the last, which costs a third more time. `zero` is opaque to it.
            scores += zero
        if ROUNDED:  # backward will see the rounded score, and must find the same exponential
            scores = scores.to(DTYPE).to(tl.float32)
        if RAGGED and first + COLUMNS > width:  # a branch, since masks in every tile would not fit the registers
            if outer is not None:  # a softcap gives -inf a probability, so only the padding may hold it
                scores = tl.maximum(scores, LOWEST, tl.PropagateNan.ALL)
            scores = tl.where(column < width, scores, -float("inf"))
        least_real = tl.where(first + COLUMNS > width, LOWEST, -float("inf"))
        strips = halves(scores)

        largest, best_class = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.int32)
        for part in tl.static_range(2):
            highest = tl.max(strips[part], 1)
            valid = True if RAGGED else first + part * STRIP < width
            if bests is not None:
                place = part * STRIP + _first_column_of(strips[part], highest)
                best_class = tl.where(valid & (highest > largest), place, best_class)
            largest = tl.where(valid, tl.maximum(largest, highest), largest)
        if bests is not None:
            tl.store(bests + at, largest)
            tl.store(best_classes + at, first_class + first + best_class)
        largest, floor = apply_softcap(largest, inner, outer)[0], tl.maximum(floor, LOWEST)
        shift = tl.where(largest - floor > HEADROOM, largest, floor)

        rest, logit_sum = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
        for part in tl.static_range(2):
            lane = first + part * STRIP + tl.arange(0, STRIP)
            logits, slope = apply_softcap(strips[part], inner, outer)
            if logit_sums is not None:
                real = tl.where(lane < width, logits, 0.0) if RAGGED else logits
                logit_sum += tl.sum(real * load_class_weights(class_weight, first_class + lane, lane < width), 1)
            powers = exp(logits - shift[:, None])
            real = tl.where(strips[part] < least_real, 0.0, powers) if RAGGED and outer is not None else powers
            more = _sum_without(real, label - first - part * STRIP)
            rest += more if RAGGED else tl.where(first + part * STRIP < width, more, 0.0)
            stored = (powers * slope if FOLDED else strips[part]).to(DTYPE)
            if DESCRIBED:
                kept.store([done_m * ROWS, first + part * STRIP], stored)
            else:
                store_tile(kept, kept_stride, row, lane, stored, (row < kept_rows)[:, None] & (lane < kept_stride))

        # If no other class is near the shift, the target moved it (a huge logit, summed in another order). Undo that.
        tl.store(shifts + at, tl.where(rest < 0.5, floor, shift))
        tl.store(rests + at, rest)
        if logit_sums is not None:
            tl.store(logit_sums + at, logit_sum)


@kernel(do_not_specialize=["tokens", "tiles"])
def tigon_merge_softmax_sums(
    shifts, rests, logit_sums, bests, best_classes, pitch, sums, best_so_far, predicted, tokens, tiles,
    ROWS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Adds the tiles' partial sums to the running sums, `plan.class_step` classes at a time."""
    row = span(tl.program_id(0), ROWS)
    live = row < tokens
    target_logit, shift, rest, logit_sum = load_four(sums, row, live)
    if bests is not None:
        best, best_class = tl.load(best_so_far + row, live, 0.0), tl.load(predicted + row, live, 0).to(tl.int32)
    for block in tl.range(tl.cdiv(tiles, TILES), num_stages=6):
        tile = span(block, TILES)[:, None]
        at, present = tile * pitch + row, tile < tiles
        tile_shift = tl.load(shifts + at, present, LOWEST)
        new_shift = tl.maximum(shift, tl.max(tile_shift, 0))
        more = tl.sum(tl.load(rests + at, present, 0.0) * exp(tile_shift - new_shift), 0)
        rest, shift = rest * exp(shift - new_shift) + more, new_shift
        if logit_sums is not None:
            logit_sum += tl.sum(tl.load(logit_sums + at, present, 0.0), 0)
        if bests is not None:
            candidates = tl.load(bests + at, present, -float("inf"))
            largest, largest_class = first_largest(candidates, tl.load(best_classes + at, present, NO_CLASS), 0)
            best_class = tl.where(largest > best, largest_class, best_class)
            best = tl.maximum(best, largest)
    tl.debug_barrier()  # every thread has read the rows that some now overwrite
    store_sums(sums, row, live, target_logit, shift, rest, logit_sum)
    if bests is not None:
        tl.store(best_so_far + row, best, live)
        tl.store(predicted + row, best_class, live)
