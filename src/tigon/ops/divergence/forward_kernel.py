"""The kernel that reduces whole rows of both models to their `sums`, which `objective.py` defines.

A "sweep" is one loop over a row's classes. The KLs and the cosine take one. The JSD and total variation need both
softmax denominators first, and take two. Where the student is so near the teacher that those sums cancel, a row takes
one more, `sweep_terms`, in which no term is negative. For the JSD, that one can replace the second.

Neither this kernel nor backward's lets the compiler fuse multiply-adds. So both see the same log-ratios, and equal rows
give exactly 0.

    s_*, t_*      the student's and the teacher's; `operands` lists what each model passes
    *_excess      a softmax's denominator minus 1, as in `excess_with_top`
    SHARED_CAP    both models have the same scale and softcap
    PADDED        a row is `width` wide, of which only the first `classes` count
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.cross_entropy.triton_utils import apply_softcap, excess_with_top, log_total, tile_settings
from tigon.ops.divergence import reference
from tigon.ops.divergence.objective import Objective, Pair
from tigon.ops.divergence.triton_utils import (
    CANCELLED,
    SUMS,
    capped_difference,
    difference,
    is_near,
    jsd_over_mixture,
    load_scores,
    log_ratio,
    mixture,
    operands,
    over_mixture,
    pivots,
    remainder,
    shifted,
    sign,
    weighted,
)
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.sizes import ceil_div
from tigon.runtime.triton_utils import LOG2_E, LOWEST, exp, span

NONE = tl.constexpr(-math.inf)  # the logit of a class that is not there
LEAST_SQUARE = tl.constexpr(reference.LEAST_SQUARE)


def write_sums(pair: Pair, objective: Objective, classes: int, sums: Tensor) -> None:
    """Writes the `sums` of whole rows. Padding past `classes` is loaded and then masked, so loads stay vectorised."""
    rows, width = pair.student.shape
    tile_rows, tile_columns, warps = tile_settings(width, device := limits(sums.device))
    # Left to itself, ptxas takes up to 168 registers, and too few rows are in flight. The heavier forms would spill.
    heavy = objective.hard or pair.student_low is not None or mixture(objective)[1]
    cap = {"maxnreg": 96} if device.caps_registers and objective.kind in ("jsd", "forward_kl") and not heavy else {}
    tigon_divergence_forward[(ceil_div(rows, tile_rows),)](
        *operands(pair, objective), *_with_blocks(pair.student_totals), *_with_blocks(pair.teacher_totals),
        sums, rows, width, classes,
        objective.kind, *mixture(objective), objective.hard, objective.normalize, width > classes,
        pair.shared_softcap, tile_rows, tile_columns,
        num_warps=warps, enable_fp_fusion=False, **cap,
    )  # fmt: skip


def _with_blocks(totals: Tensor | None) -> tuple[Tensor | None, int | None]:
    return totals, None if totals is None else totals.shape[1]


@triton.jit
def _load_logits(scores, low, stride, inner, outer, row, column, mask, classes, padding: tl.constexpr, PADDED):
    if PADDED or outer is not None or low is not None:
        logits = apply_softcap(load_scores(scores, low, row[:, None] * stride + column, mask, 0.0), inner, outer)[0]
        return tl.where(column < classes, logits, padding)
    else:
        return apply_softcap(load_scores(scores, low, row[:, None] * stride + column, mask, padding), inner, outer)[0]


@triton.jit
def _advance(logits, largest, shift, excess, inv_temp, AT_TOP: tl.constexpr):
    """Adds a block to an online softmax.

    Returns the new shift and excess, the shift's rise, and the block's shifted logits and their exponentials.
    """
    new_shift = tl.maximum(shift, largest) if AT_TOP else shift
    rise, below = new_shift - shift, logits - new_shift[:, None]
    powers = tl.exp2(below * (inv_temp * LOG2_E))
    if AT_TOP:
        excess = excess_with_top(excess, exp(-rise * inv_temp), powers, tl.sum(powers, 1), largest, shift)
    else:
        excess += tl.sum(powers, 1)
    return new_shift, excess, rise, below, powers


@triton.jit
def _add_block(
    s, t, is_target, s_largest, t_largest, s_shift, t_shift, s_excess, t_excess, gaps, rest, inv_temp,
    KIND: tl.constexpr, HARD: tl.constexpr, AT_TOP: tl.constexpr,
):  # fmt: skip
    """Adds a block to both softmaxes and to a KL's sum. Shifts move only `AT_TOP`, in a block with a new maximum."""
    s_before, t_before = 1 + s_excess, 1 + t_excess
    s_shift, s_excess, s_rise, s, s_powers = _advance(s, s_largest, s_shift, s_excess, inv_temp, AT_TOP)
    t_shift, t_excess, t_rise, t, t_powers = _advance(t, t_largest, t_shift, t_excess, inv_temp, AT_TOP)
    # The gaps are between shifted logits, so an offset between the two models costs no digits.
    if KIND == "forward_kl":
        if AT_TOP:
            gaps = weighted(exp(-t_rise * inv_temp), gaps + weighted(t_before, s_rise - t_rise))
        gaps += tl.sum(weighted(t_powers, t - s), 1)
    elif KIND == "reverse_kl":
        if AT_TOP:
            gaps = weighted(exp(-s_rise * inv_temp), gaps + weighted(s_before, t_rise - s_rise))
        gaps += tl.sum(weighted(s_powers, s - t), 1)
    if HARD:
        rest = rest * exp(-s_rise) + tl.sum(tl.where(is_target, 0.0, exp(s)), 1)
    return s_shift, t_shift, s_excess, t_excess, gaps, rest


@triton.jit
def _load_capped_difference(student, s_low, s_stride, teacher, t_low, t_stride, inner, outer, row, column, mask):
    s = load_scores(student, s_low, row[:, None] * s_stride + column, mask, 0.0)
    t = load_scores(teacher, t_low, row[:, None] * t_stride + column, mask, 0.0)
    return capped_difference(s, t, inner, outer)


@triton.jit
def _largest_score(scores, low, stride, row, scored, block, width, classes, COLUMNS: tl.constexpr):
    """Returns the largest raw score in each row's `block`. Loading it again is cheaper than keeping it in registers."""
    column = block[:, None] * COLUMNS + tl.arange(0, COLUMNS)
    mask = scored[:, None] & (column < width)
    return tl.max(_load_logits(scores, low, stride, None, None, row, column, mask, classes, NONE, True), 1)


@triton.jit
def sweep_softmaxes(
    student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
    row, label, scored, stop, width, classes, inv_temp,
    KIND: tl.constexpr, HARD: tl.constexpr, NORMALIZE: tl.constexpr, PADDED: tl.constexpr, SHARED_CAP: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """Runs both online softmaxes.

    Returns both shifts, both excesses, a KL's weighted sum of logit differences, the hard loss's `rest`, and both
    largest raw scores.
    """
    zero = tl.zeros(row.shape, tl.float32)
    s_shift, t_shift = zero + (LOWEST if NORMALIZE else 0.0), zero + (LOWEST if NORMALIZE else 0.0)
    s_excess, t_excess = zero - 1, zero - 1
    gaps, rest, s_top, t_top = zero, zero, zero, zero
    s_block, t_block = tl.zeros(row.shape, tl.int32), tl.zeros(row.shape, tl.int32)  # those of the largest logits
    if KIND == "forward_kl" or KIND == "reverse_kl" or HARD or (NORMALIZE and KIND != "cosine"):
        for start in range(0, stop, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            mask = scored[:, None] & (column < width)
            s = _load_logits(student, s_low, s_stride, s_inner, s_outer, row, column, mask, classes, NONE, PADDED)
            t = _load_logits(teacher, t_low, t_stride, t_inner, t_outer, row, column, mask, classes, NONE, PADDED)
            s_largest, t_largest, is_target = tl.max(s, 1), tl.max(t, 1), column == label[:, None]
            if NORMALIZE and tl.max(((s_largest >= s_shift) | (t_largest >= t_shift)).to(tl.int32), 0) > 0:
                if SHARED_CAP:
                    s_block = tl.where(s_largest >= s_shift, start // COLUMNS, s_block)
                    t_block = tl.where(t_largest >= t_shift, start // COLUMNS, t_block)
                s_shift, t_shift, s_excess, t_excess, gaps, rest = _add_block(
                    s, t, is_target, s_largest, t_largest, s_shift, t_shift, s_excess, t_excess, gaps, rest, inv_temp,
                    KIND, HARD, True,
                )  # fmt: skip
            else:
                s_shift, t_shift, s_excess, t_excess, gaps, rest = _add_block(
                    s, t, is_target, s_largest, t_largest, s_shift, t_shift, s_excess, t_excess, gaps, rest, inv_temp,
                    KIND, HARD, False,
                )  # fmt: skip
    if SHARED_CAP and KIND != "cosine":
        s_top = _largest_score(student, s_low, s_stride, row, scored, s_block, width, classes, COLUMNS)
        t_top = _largest_score(teacher, t_low, t_stride, row, scored, t_block, width, classes, COLUMNS)
    return s_shift, t_shift, s_excess, t_excess, gaps, rest, s_top, t_top


@triton.jit
def _merge_totals(totals, blocks, row, scored, inv_temp, COLUMNS: tl.constexpr):
    """Returns a softmax's shift and excess, from the per-block values that `scores_kernel.py` wrote."""
    STEP: tl.constexpr = COLUMNS // 8 if COLUMNS >= 1024 else COLUMNS
    shift, excess = tl.full(row.shape, LOWEST, tl.float32), tl.full(row.shape, -1, tl.float32)
    for start in range(0, blocks, STEP):
        block = start + tl.arange(0, STEP)
        at, mask = totals + (row[:, None] * blocks + block) * 2, scored[:, None] & (block < blocks)
        largest, own = tl.load(at, mask, NONE), tl.load(at + 1, mask, 0.0)
        highest = tl.max(largest, 1)
        new_shift = tl.maximum(shift, highest)
        powers, shrink = exp((largest - new_shift[:, None]) * inv_temp), exp((shift - new_shift) * inv_temp)
        excess = excess_with_top(excess, shrink, powers, tl.sum(powers, 1), highest, shift) + tl.sum(powers * own, 1)
        shift = new_shift
    return shift, excess


@triton.jit
def sweep_products(
    student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
    row, scored, stop, width, classes, PADDED: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Returns both rows' squared norms and their dot product, for the cosine."""
    zero = tl.zeros(row.shape, tl.float32)
    s_square, t_square, product = zero, zero, zero
    for start in range(0, stop, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        mask = scored[:, None] & (column < width)
        s = _load_logits(student, s_low, s_stride, s_inner, s_outer, row, column, mask, classes, 0.0, PADDED)
        t = _load_logits(teacher, t_low, t_stride, t_inner, t_outer, row, column, mask, classes, 0.0, PADDED)
        s_square += tl.sum(s * s, 1)
        t_square += tl.sum(t * t, 1)
        product += tl.sum(s * t, 1)
    return s_square, t_square, product


@triton.jit
def sweep_distance(
    student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
    row, scored, stop, width, classes, lengths, whole,
    PADDED: tl.constexpr, SHARED_CAP: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Returns the squared norm of `s - t * lengths`, where `lengths` is the ratio of the rows' norms.

    `whole` is 1 where that ratio is near 1, and else 0. There `s - t` is taken first, which is exact for near logits.
    """
    STEP: tl.constexpr = COLUMNS // 4 if SHARED_CAP and COLUMNS >= 1024 else COLUMNS
    apart = tl.zeros(row.shape, tl.float32)
    for start in range(0, stop, STEP):
        column = start + tl.arange(0, STEP)
        mask = scored[:, None] & (column < width)
        s = _load_logits(student, s_low, s_stride, s_inner, s_outer, row, column, mask, classes, 0.0, PADDED)
        t = _load_logits(teacher, t_low, t_stride, t_inner, t_outer, row, column, mask, classes, 0.0, PADDED)
        if SHARED_CAP:
            gap = _load_capped_difference(
                student, s_low, s_stride, teacher, t_low, t_stride, s_inner, s_outer, row, column, mask
            )
            gap = tl.fma(t, (whole - lengths)[:, None], tl.where((whole[:, None] > 0) & (column < classes), gap, s))
        else:
            gap = tl.fma(t, (whole - lengths)[:, None], s - t * whole[:, None])
        apart += tl.sum(gap * gap, 1)
    return apart


@triton.jit
def sweep_terms(
    student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
    row, scored, wanted, width, classes, inv_temp, share, max_gap,
    s_shift, s_log_total, t_shift, t_log_total, offset, s_top, t_top,
    KIND: tl.constexpr, TEACHER_LEADS: tl.constexpr, PADDED: tl.constexpr, SHARED_CAP: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """Sums the divergence from terms that do not cancel. It skips its loop unless some row is `wanted`.

    Returns the fields of `stages.Terms`. A caller that uses only the first, the mass, compiles only that.
    """
    s_pivot, t_pivot, lead = pivots(s_shift, t_shift)
    if SHARED_CAP:
        lead = capped_difference(s_top, t_top, s_inner, s_outer)
    q_share, p_share = share if TEACHER_LEADS else 1 - share, 1 - share if TEACHER_LEADS else share
    # Short blocks, so that this rare sweep does not set the kernel's count of registers.
    STEP: tl.constexpr = COLUMNS // (8 if SHARED_CAP else 4) if COLUMNS >= 1024 else COLUMNS
    lanes = tl.zeros((row.shape[0], STEP), tl.float32)
    q_terms, p_terms, masses, top_terms, other_terms = lanes, lanes, lanes, lanes, lanes
    for start in range(0, tl.where(tl.max(wanted.to(tl.int32), 0) > 0, classes, 0), STEP):
        column = start + tl.arange(0, STEP)
        mask = scored[:, None] & (column < width)
        s = _load_logits(student, s_low, s_stride, s_inner, s_outer, row, column, mask, classes, NONE, PADDED)
        t = _load_logits(teacher, t_low, t_stride, t_inner, t_outer, row, column, mask, classes, NONE, PADDED)
        if SHARED_CAP:
            apart = _load_capped_difference(
                student, s_low, s_stride, teacher, t_low, t_stride, s_inner, s_outer, row, column, mask
            )
            ratio = tl.fma(apart - lead[:, None], inv_temp, -offset[:, None])
        else:
            ratio = log_ratio(s, t, s_pivot, t_pivot, lead, offset, inv_temp)
        q = exp(tl.fma(s - s_shift[:, None], inv_temp, -s_log_total[:, None]))
        p = exp(tl.fma(t - t_shift[:, None], inv_temp, -t_log_total[:, None]))
        gap, term = difference(q, p, ratio), ratio
        if KIND == "forward_kl":
            p_terms += remainder(p, q, ratio)
        elif KIND == "reverse_kl":
            q_terms += remainder(q, p, -ratio)
        elif KIND == "jsd":
            term, p_over_m = over_mixture(ratio, share, max_gap, TEACHER_LEADS, True)
            q_part, p_part = q * q_share, p * p_share
            near = (q_part + p_part) * jsd_over_mixture(ratio if TEACHER_LEADS else -ratio, share)
            p_terms += tl.where(tl.abs(ratio) < 0.5, near, tl.fma(q_part, term, p_part * p_over_m))
        else:
            term = sign(ratio)
            q_terms += q * term
            p_terms += tl.abs(gap)
        masses += gap
        if KIND != "forward_kl":
            top_terms += tl.where(s == s_shift[:, None], term, 0.0)
            other_terms += tl.where(s == s_shift[:, None], 0.0, q * term if KIND == "jsd" else weighted(q, term))
    q_sum, p_sum, mass = tl.sum(q_terms, 1), tl.sum(p_terms, 1), tl.sum(masses, 1)
    of_top, of_others = tl.sum(top_terms, 1), tl.sum(other_terms, 1)
    if KIND == "jsd":
        # The last term is what the offset's error has added to the mean.
        value, q_sum = p_sum, of_top * exp(-s_log_total) + of_others - p_share * mass
    else:
        value = p_sum / 2 if KIND == "total_variation" else q_sum + p_sum
    return mass, value, q_sum, of_top, of_others


@kernel(do_not_specialize=["s_blocks", "t_blocks", "rows"], do_not_specialize_on_alignment=["target"])
def tigon_divergence_forward(
    student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
    target, inv_temp, share, max_gap, s_totals, s_blocks, t_totals, t_blocks, sums, rows, width, classes,
    KIND: tl.constexpr, TEACHER_LEADS: tl.constexpr, TINY_SHARE: tl.constexpr, HARD: tl.constexpr,
    NORMALIZE: tl.constexpr, PADDED: tl.constexpr, SHARED_CAP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = span(tl.program_id(0), ROWS)
    label = tl.load(target + row, row < rows, -1).to(tl.int32)
    scored = label >= 0  # the logits of a masked token are never read
    stop = tl.where(tl.max(label, 0) >= 0, classes, 0)
    IS_KL: tl.constexpr = KIND == "forward_kl" or KIND == "reverse_kl"
    zero = tl.zeros((ROWS,), tl.float32)
    # A first sweep that waits for memory has time to sum the KL as well.
    PLAIN: tl.constexpr = s_outer is None and t_outer is None and NORMALIZE and not HARD
    SUMS_KL_TOO: tl.constexpr = KIND == "jsd" and PLAIN and s_totals is None
    value, mean = zero, zero
    if s_totals is None:
        s_shift, t_shift, s_excess, t_excess, gaps, rest, s_top, t_top = sweep_softmaxes(
            student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
            row, label, scored, stop, width, classes, inv_temp, "forward_kl" if SUMS_KL_TOO else KIND, HARD, NORMALIZE,
            PADDED, SHARED_CAP, COLUMNS,
        )  # fmt: skip
    else:
        s_shift, s_excess = _merge_totals(s_totals, s_blocks, row, scored, inv_temp, COLUMNS)
        t_shift, t_excess = _merge_totals(t_totals, t_blocks, row, scored, inv_temp, COLUMNS)
        rest, s_top, t_top = zero, zero, zero
    if KIND == "cosine" or not NORMALIZE:
        s_excess, t_excess = zero, zero
    s_log_total, t_log_total = log_total(zero, s_excess), log_total(zero, t_excess)
    offset = s_log_total - t_log_total

    if KIND == "forward_kl":
        value = gaps * inv_temp / (1 + t_excess) + offset
    elif KIND == "reverse_kl":
        value = gaps * inv_temp / (1 + s_excess) - offset
        mean = value
    elif KIND == "jsd":
        if SUMS_KL_TOO:  # near the teacher the JSD is the KL times both shares, so a small KL spares this sweep
            kl = gaps * inv_temp / (1 + t_excess) + offset
            kl_is_small = is_near(kl, s_log_total, t_log_total, share, "forward_kl", NORMALIZE) | ~scored
            stop = tl.where(tl.min(kl_is_small.to(tl.int32), 0) > 0, 0, stop)
        q_sum, p_sum = zero, zero
        for start in range(0, stop, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            mask = scored[:, None] & (column < width)
            s = _load_logits(student, s_low, s_stride, s_inner, s_outer, row, column, mask, classes, NONE, PADDED)
            t = _load_logits(teacher, t_low, t_stride, t_inner, t_outer, row, column, mask, classes, NONE, PADDED)
            s, t = shifted(s, s_shift), shifted(t, t_shift)
            ratio = tl.fma(s - t, inv_temp, -offset[:, None])
            q_over_m, p_over_m = over_mixture(ratio, share, max_gap, TEACHER_LEADS, TINY_SHARE)
            q_sum += tl.sum(tl.exp2(s * (inv_temp * LOG2_E)) * q_over_m, 1)
            p_sum += tl.sum(tl.exp2(t * (inv_temp * LOG2_E)) * p_over_m, 1)
        mean, p_sum = q_sum / (1 + s_excess), p_sum / (1 + t_excess)
        value = share * mean + (1 - share) * p_sum if TEACHER_LEADS else (1 - share) * mean + share * p_sum
    elif KIND == "cosine":
        s_square, t_square, product = sweep_products(
            student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
            row, scored, stop, width, classes, PADDED, COLUMNS,
        )  # fmt: skip
        s_square, t_square = s_square + LEAST_SQUARE, t_square + LEAST_SQUARE
        mean, lengths = tl.div_rn(product, s_square), tl.sqrt_rn(tl.div_rn(s_square, t_square))
        value, t_shift, offset = 1 - mean * lengths, zero, lengths / s_square
        whole = tl.where(tl.abs(lengths - 1) < 0.5, 1.0, 0.0)
        near = scored & (value < CANCELLED) & (tl.minimum(s_square, t_square) > 2.0**24 * LEAST_SQUARE)
        apart = sweep_distance(
            student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
            row, scored, tl.where(tl.max(near.to(tl.int32), 0) > 0, classes, 0), width, classes, lengths, whole,
            PADDED, SHARED_CAP, COLUMNS,
        )  # fmt: skip
        value = tl.where(near, apart / (2 * s_square), value)

    sure_logit, at_sure = zero - NONE, zero
    if KIND != "cosine" and (NORMALIZE or not IS_KL):
        near = is_near(value, s_log_total, t_log_total, share, KIND, NORMALIZE)
        if SUMS_KL_TOO:
            near, mean = (
                near | kl_is_small,
                tl.where(kl_is_small, 0.0, mean),
            )  # as if no other row had needed that sweep
        sure = (s_excess < tl.minimum(tl.abs(mean), 1.0) * CANCELLED) & NORMALIZE
        if KIND == "total_variation":
            near, sure = scored, (s_excess < 0.5) & NORMALIZE
        near, sure = near & scored, sure & scored
        # q and p have equal mass, so any that is left is the offset's error.
        wanted, sure_logit = near | sure, tl.where(sure, s_shift, sure_logit)
        for attempt in range(2 if SHARED_CAP else 1):
            mass, exact, exact_mean, of_top, of_others = sweep_terms(
                student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
                row, scored, wanted, width, classes, inv_temp, share, max_gap, s_shift, s_log_total, t_shift,
                t_log_total, offset, s_top, t_top, KIND, TEACHER_LEADS, PADDED, SHARED_CAP, COLUMNS,
            )  # fmt: skip
            value, mean = tl.where(near & wanted, exact, value), tl.where(near & wanted, exact_mean, mean)
            at_sure = tl.where(wanted, of_top * (s_excess / (1 + s_excess)) - of_others, at_sure)
            if SHARED_CAP or (NORMALIZE and KIND != "total_variation"):
                offset += tl.where(near & (attempt == 0), mass, 0.0)
            # A softcap's roundings can make that error's square show in the value, or turn total variation's signs.
            wanted = near
            if KIND != "total_variation":
                wanted &= sure | (mass * mass * (share * (1 - share) if KIND == "jsd" else 1.0) > exact * 2.0**-22)
    if not NORMALIZE:  # no softmax takes the mean out of the gradient
        mean = zero - (1 if IS_KL else 0)
    if KIND == "jsd":  # its terms are kept finite, which would hide a teacher's NaN from the gradient
        mean = tl.where(value == value, mean, value)

    own = zero
    if HARD:
        score = load_scores(student, s_low, row * s_stride + label, scored, 0.0)
        own = apply_softcap(score, s_inner, s_outer)[0] - s_shift
    fields = (value, mean, s_shift, s_log_total, t_shift, offset, own, rest, sure_logit, at_sure, s_top, t_top)
    FIELDS: tl.constexpr = SUMS + 2 * SHARED_CAP
    for field in tl.static_range(FIELDS):
        tl.store(sums + row * FIELDS + field, tl.where(scored, fields[field], 0.0), row < rows)
