"""The two stages of `stages.py` as kernels, for one rank's classes. They reuse the sweeps of `forward_kernel.py`."""

import torch
import triton.language as tl
from torch import Tensor

from tigon.ops.cross_entropy.triton_utils import apply_softcap, tile_settings
from tigon.ops.divergence.forward_kernel import sweep_distance, sweep_products, sweep_softmaxes, sweep_terms
from tigon.ops.divergence.objective import Objective, Pair
from tigon.ops.divergence.stages import Terms, Totals
from tigon.ops.divergence.triton_utils import load_field, load_scores, mixture, operands
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.sizes import ceil_div
from tigon.runtime.triton_utils import span

TOTALS, TERMS = tl.constexpr(len(Totals._fields)), tl.constexpr(len(Terms._fields))


def totals(pair: Pair, objective: Objective, classes: int) -> Totals:
    rows, width = pair.student.shape
    found = pair.student.new_empty(rows, len(Totals._fields), dtype=torch.float32)
    tile_rows, tile_columns, warps = tile_settings(width, limits(found.device))
    tigon_divergence_totals[(ceil_div(rows, tile_rows),)](
        *operands(pair, objective)[:-2], found, rows, width, classes,
        objective.kind == "cosine", objective.hard, width > classes, pair.shared_softcap, tile_rows, tile_columns,
        num_warps=warps, enable_fp_fusion=False,
    )  # fmt: skip
    return Totals(*found.T)


def terms(pair: Pair, objective: Objective, classes: int, sums: Tensor, only_mass: bool) -> Terms:
    rows, width = pair.student.shape
    found = sums.new_zeros(rows, len(Terms._fields))
    tile_rows, tile_columns, warps = tile_settings(width, limits(found.device))
    tigon_divergence_terms[(ceil_div(rows, tile_rows),)](
        *operands(pair, objective), sums, found, rows, width, classes,
        objective.kind, mixture(objective)[0], only_mass, width > classes, pair.shared_softcap, tile_rows, tile_columns,
        num_warps=warps, enable_fp_fusion=False,
    )  # fmt: skip
    return Terms(*found.T)


@kernel(do_not_specialize=["rows"], do_not_specialize_on_alignment=["target"])
def tigon_divergence_totals(
    student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
    target, inv_temp, found, rows, width, classes,
    COSINE: tl.constexpr, HARD: tl.constexpr, PADDED: tl.constexpr, SHARED_CAP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = span(tl.program_id(0), ROWS)
    label = tl.load(target + row, row < rows, -1).to(tl.int32)  # `classes` if it is another rank's
    scored = label >= 0
    stop = tl.where(tl.max(label, 0) >= 0, classes, 0)
    s_shift, t_shift, s_excess, t_excess, _, rest, s_top, t_top = sweep_softmaxes(
        student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
        row, label, scored, stop, width, classes, inv_temp, "cosine" if COSINE else "jsd", HARD, True, PADDED,
        SHARED_CAP, COLUMNS,
    )  # fmt: skip
    zero = tl.zeros((ROWS,), tl.float32)
    at_target, s_square, t_square, product = zero, zero, zero, zero
    if HARD:
        score = load_scores(student, s_low, row * s_stride + label, scored & (label < classes), 0.0)
        at_target = apply_softcap(score, s_inner, s_outer)[0]
    if COSINE:
        s_square, t_square, product = sweep_products(
            student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
            row, scored, stop, width, classes, PADDED, COLUMNS,
        )  # fmt: skip
    fields = (s_shift, t_shift, s_top, t_top, s_excess, t_excess, rest, at_target, s_square, t_square, product)
    for field in tl.static_range(TOTALS):
        tl.store(found + row * TOTALS + field, fields[field], row < rows)


@kernel(do_not_specialize=["rows"], do_not_specialize_on_alignment=["target", "sums"])
def tigon_divergence_terms(
    student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
    target, inv_temp, share, max_gap, sums, found, rows, width, classes,
    KIND: tl.constexpr, TEACHER_LEADS: tl.constexpr, ONLY_MASS: tl.constexpr, PADDED: tl.constexpr,
    SHARED_CAP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = span(tl.program_id(0), ROWS)
    scored = tl.load(target + row, row < rows, -1) >= 0
    offset = load_field(sums, row, rows, 5, SHARED_CAP)
    if KIND == "cosine":
        apart = sweep_distance(
            student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
            row, scored, classes, width, classes, offset, tl.where(tl.abs(offset - 1) < 0.5, 1.0, 0.0),
            PADDED, SHARED_CAP, COLUMNS,
        )  # fmt: skip
        tl.store(found + row * TERMS + 1, apart, row < rows)
    else:
        s_shift, t_shift = load_field(sums, row, rows, 2, SHARED_CAP), load_field(sums, row, rows, 4, SHARED_CAP)
        s_log_total, s_top, t_top = load_field(sums, row, rows, 3, SHARED_CAP), s_shift, t_shift
        if SHARED_CAP:
            s_top, t_top = load_field(sums, row, rows, 10, SHARED_CAP), load_field(sums, row, rows, 11, SHARED_CAP)
        fields = sweep_terms(
            student, s_low, s_stride, s_inner, s_outer, teacher, t_low, t_stride, t_inner, t_outer,
            row, scored, scored, width, classes, inv_temp, share, max_gap, s_shift, s_log_total, t_shift,
            s_log_total - offset, offset, s_top, t_top, KIND, TEACHER_LEADS, PADDED, SHARED_CAP, COLUMNS,
        )  # fmt: skip
        for field in tl.static_range(1 if ONLY_MASS else TERMS):
            tl.store(found + row * TERMS + field, fields[field], row < rows)
