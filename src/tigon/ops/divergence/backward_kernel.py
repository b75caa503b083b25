"""The kernel that turns any block of both models' scores into the student's gradient, given the rows' `sums`.

`objective.py` has the formulas, and `forward_kernel.py` explains the arguments.
"""

import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.cross_entropy.triton_utils import apply_softcap, tile_settings
from tigon.ops.divergence.objective import Objective, Pair
from tigon.ops.divergence.triton_utils import (
    capped_difference,
    difference,
    is_near,
    load_field,
    load_scores,
    log_ratio,
    mixture,
    operands,
    over_mixture,
    pivots,
    shifted,
    sign,
    weighted,
)
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.sizes import ceil_div
from tigon.runtime.triton_utils import LOG2_E, exp, span, store_tile


def write_gradient(
    pair: Pair, objective: Objective, sums: Tensor, upstream: Tensor, first_class: int, gradient: Tensor
) -> None:
    """Writes the gradient of the student's scores, for the classes from `first_class` on. It may work in place."""
    rows, width = pair.student.shape
    upstream = upstream.expand(rows)
    tile_rows, tile_columns, warps = tile_settings(first_class + width, limits(sums.device))
    tigon_divergence_backward[(ceil_div(rows, tile_rows) * ceil_div(width, tile_columns),)](
        *operands(pair, objective), sums, gradient, gradient.stride(0), upstream, upstream.stride(0),
        rows, width, first_class, objective.soft_weight, objective.hard_weight or None,
        objective.kind, *mixture(objective), objective.normalize, pair.shared_softcap, tile_rows, tile_columns,
        num_warps=warps, enable_fp_fusion=False,
    )  # fmt: skip


@triton.jit
def _write_tile(
    student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer, inv_temp, share, max_gap,
    sums, gradient, gradient_stride, row, rows, first, width, label, scored, factor, soft_weight, hard_weight,
    KIND: tl.constexpr, TEACHER_LEADS: tl.constexpr, FINE: tl.constexpr, NORMALIZE: tl.constexpr,
    SHARED_CAP: tl.constexpr, FROM_SCORES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes one tile's gradient. A wide tile goes in parts, since it would otherwise take twice the registers."""
    mean, s_shift = load_field(sums, row, rows, 1, SHARED_CAP)[:, None], load_field(sums, row, rows, 2, SHARED_CAP)
    s_log_total, t_shift = load_field(sums, row, rows, 3, SHARED_CAP), load_field(sums, row, rows, 4, SHARED_CAP)
    offset = load_field(sums, row, rows, 5, SHARED_CAP)
    own, rest = load_field(sums, row, rows, 6, SHARED_CAP), load_field(sums, row, rows, 7, SHARED_CAP)
    sure_logit = load_field(sums, row, rows, 8, SHARED_CAP)[:, None]
    at_sure = load_field(sums, row, rows, 9, SHARED_CAP)[:, None]
    s_pivot, t_pivot, lead = pivots(s_shift, t_shift)
    if FROM_SCORES:
        s_top, t_top = load_field(sums, row, rows, 10, SHARED_CAP), load_field(sums, row, rows, 11, SHARED_CAP)
        lead = capped_difference(s_top, t_top, s_inner, s_outer)
    soft = factor * soft_weight
    STEP: tl.constexpr = COLUMNS // (4 if FROM_SCORES else 2) if COLUMNS >= 2048 else COLUMNS
    for part in tl.static_range(COLUMNS // STEP):
        column = first + part * STEP + tl.arange(0, STEP)
        read = scored[:, None] & (column < width)
        s = load_scores(student, s_low, row[:, None] * s_stride + column, read, 0.0)
        t = load_scores(teacher, t_low, row[:, None] * t_stride + column, read, 0.0)
        apart = capped_difference(s, t, s_inner, s_outer) if FROM_SCORES else None
        s, slope = apply_softcap(s, s_inner, s_outer)
        t = apply_softcap(t, t_inner, t_outer)[0]
        if FROM_SCORES:
            ratio = tl.fma(apart - lead[:, None], inv_temp, -offset[:, None])
        elif FINE:
            ratio = log_ratio(s, t, s_pivot, t_pivot, lead, offset, inv_temp)
        else:
            ratio = tl.fma(shifted(s, s_shift) - shifted(t, t_shift), inv_temp, -offset[:, None])
        q = tl.exp2(tl.fma(s - s_shift[:, None], inv_temp * LOG2_E, s_log_total[:, None] * -LOG2_E))
        if KIND == "cosine":
            d_logits = tl.fma(s, mean, -t) * (soft * offset)[:, None]
        elif KIND == "forward_kl":
            p = tl.exp2(tl.fma(t - t_shift[:, None], inv_temp * LOG2_E, (offset - s_log_total)[:, None] * LOG2_E))
            d_logits = (difference(q, p, ratio) if NORMALIZE else -p) * (soft * inv_temp)[:, None]
        else:
            if KIND == "reverse_kl":
                term, gain = ratio, inv_temp
            elif KIND == "jsd":
                term = over_mixture(ratio, share, max_gap, TEACHER_LEADS, FINE)[0]
                gain = inv_temp * (share if TEACHER_LEADS else 1 - share)
            else:
                term, gain = sign(ratio), inv_temp / 2
            term = tl.where(s == sure_logit, at_sure, term - mean)
            d_logits = (weighted(q, term) if KIND == "reverse_kl" else q * term) * (soft * gain)[:, None]
        if hard_weight is not None:
            powers = tl.where(column.to(tl.int32) == label[:, None], -rest[:, None], exp(s - s_shift[:, None]))
            d_logits += powers * (factor * hard_weight / (exp(own) + rest))[:, None]
        store_tile(gradient, gradient_stride, row, column, d_logits * slope, (row < rows)[:, None] & (column < width))


@kernel(
    do_not_specialize=["upstream_stride", "rows", "first_class"], do_not_specialize_on_alignment=["target", "upstream"]
)
def tigon_divergence_backward(
    student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
    target, inv_temp, share, max_gap, sums, gradient, gradient_stride, upstream, upstream_stride,
    rows, width, first_class, soft_weight, hard_weight,
    KIND: tl.constexpr, TEACHER_LEADS: tl.constexpr, TINY_SHARE: tl.constexpr, NORMALIZE: tl.constexpr,
    SHARED_CAP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Chooses between a fast and an accurate form of `_write_tile`.

    The JSD is as much bound by arithmetic as by memory, so only rows near the teacher get the `FINE` formulas.
    Likewise, only they take their log-ratio `FROM_SCORES`, before a shared softcap. Total variation always does, since
    it must see the signs that forward saw.
    """
    across = tl.cdiv(width, COLUMNS)
    row, first = span(tl.program_id(0) // across, ROWS), (tl.program_id(0) % across).to(tl.int64) * COLUMNS
    label = tl.load(target + row, row < rows, -1)
    scored, label = label >= 0, (label - first_class).to(tl.int32)
    factor = tl.where(scored, tl.load(upstream + row * upstream_stride, row < rows, 0.0), 0.0)
    ROUGH_JSD: tl.constexpr = KIND == "jsd" and not TINY_SHARE
    FROM_SCORES: tl.constexpr = SHARED_CAP and KIND != "cosine"
    TWO_WAYS: tl.constexpr = ROUGH_JSD or (FROM_SCORES and KIND != "total_variation")
    fine = True
    if TWO_WAYS:
        value, log_sum = load_field(sums, row, rows, 0, SHARED_CAP), load_field(sums, row, rows, 3, SHARED_CAP)
        offset = load_field(sums, row, rows, 5, SHARED_CAP)
        fine = tl.max(is_near(value, log_sum, log_sum - offset, share, KIND, NORMALIZE).to(tl.int32), 0) > 0
    if fine:
        _write_tile(
            student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer, inv_temp, share,
            max_gap, sums, gradient, gradient_stride, row, rows, first, width, label, scored, factor,
            soft_weight, hard_weight, KIND, TEACHER_LEADS, True, NORMALIZE, SHARED_CAP, FROM_SCORES, COLUMNS,
        )  # fmt: skip
    elif TWO_WAYS:
        _write_tile(
            student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer, inv_temp, share,
            max_gap, sums, gradient, gradient_stride, row, rows, first, width, label, scored, factor,
            soft_weight, hard_weight, KIND, TEACHER_LEADS, not ROUGH_JSD, NORMALIZE, SHARED_CAP, False, COLUMNS,
        )  # fmt: skip
