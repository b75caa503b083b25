"""What the divergence kernels share: their arguments, and per-class terms that stay accurate when q is near p."""

import math

import triton
import triton.language as tl

from tigon.ops.cross_entropy.triton_utils import Softcap
from tigon.ops.divergence import objective as definition
from tigon.ops.divergence import reference
from tigon.ops.divergence.objective import Objective, Pair
from tigon.runtime.dispatch import INTERPRETED
from tigon.runtime.triton_utils import LOG2_E, exp

COMPILED = tl.constexpr(not INTERPRETED)
LEAST_LOGPROB = tl.constexpr(reference.LEAST_LOGPROB)
SUMS = tl.constexpr(definition.SUMS)
# A sum that is below this fraction of its terms' size has lost too many digits to cancellation.
CANCELLED = tl.constexpr(2.0**-7)


def operands(pair: Pair, objective: Objective) -> tuple[object, ...]:
    """Returns the leading arguments of every divergence kernel.

    For each model, they are its scores, their low halves or None, the row stride, and its `Softcap`. Then come the
    targets, the inverse temperature, and the `share` and `max_gap` of `over_mixture`.
    """
    student, teacher, of_student, of_teacher, target, student_low, teacher_low, _, _ = pair
    share = max(min(objective.beta, 1 - objective.beta), 1e-30)
    return (
        student, student_low, student.stride(0), *Softcap.of(of_student.softcap, of_student.scale),
        teacher, teacher_low, teacher.stride(0), *Softcap.of(of_teacher.softcap, of_teacher.scale),
        target, 1 / objective.temperature, share, 17 - math.log(share),
    )  # fmt: skip


def mixture(objective: Objective) -> tuple[bool, bool]:
    """Whether the teacher has the larger share of a JSD's mixture, and whether the smaller one is tiny."""
    beta = objective.beta if objective.kind == "jsd" else 0.5
    return beta > 0.5, not 0.05 <= beta <= 0.95


@triton.jit
def is_near(value, s_rest, t_rest, share, KIND: tl.constexpr, NORMALIZE: tl.constexpr):
    """Whether a row's divergence has cancelled. Its terms are as large as the probability outside the top class."""
    size = tl.minimum(tl.maximum(s_rest, t_rest), 1.0) if NORMALIZE else 1.0
    return value < size * CANCELLED * (share * (1 - share) if KIND == "jsd" else 1.0)


@triton.jit
def load_field(sums, row, rows, field, SHARED_CAP: tl.constexpr):
    """Loads one column of `sums`. It is 0 for a token that is not scored."""
    return tl.load(sums + row * (SUMS + 2 * SHARED_CAP) + field, row < rows, 0.0)


@triton.jit
def load_scores(scores, low, at, mask, other: tl.constexpr):
    """Loads scores as fp32. With `low`, it joins the two halves from `scores_kernel.py`, and masked scores are 0."""
    if low is None:
        return tl.load(scores + at, mask, other).to(tl.float32)
    else:
        high = tl.load(scores + at, mask, 0.0).to(tl.uint16, bitcast=True).to(tl.uint32)
        rest = tl.load(low + at, mask, 0.0).to(tl.uint16, bitcast=True).to(tl.uint32)
        return ((high << 16) | rest).to(tl.float32, bitcast=True)


@triton.jit
def weighted(probability, value):
    """Returns `probability * value`, or 0 where the probability is 0, even if the value is not finite."""
    return tl.where(probability == 0, 0.0, probability * value)


@triton.jit
def sign(x):
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))


@triton.jit
def shifted(logits, shift):
    """Returns `logits - shift`, clamped from below so that it is finite."""
    return tl.maximum(logits - shift[:, None], LEAST_LOGPROB, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def pivots(s_shift, t_shift):
    """Returns what to subtract from each model's logits before `s - t`, and what to subtract afterwards.

    Nearby logits subtract exactly, and shifting them first would round. Distant ones must be shifted first.
    """
    far = tl.abs(s_shift - t_shift) > 1
    return tl.where(far, s_shift, 0.0), tl.where(far, t_shift, 0.0), tl.where(far, 0.0, s_shift - t_shift)


@triton.jit
def log_ratio(s, t, s_pivot, t_pivot, lead, offset, inv_temp):
    """log(q / p). It is NaN for a class that both models lack."""
    return tl.fma((s - s_pivot[:, None]) - (t - t_pivot[:, None]) - lead[:, None], inv_temp, -offset[:, None])


@triton.jit
def _exp_from_square(x):
    """(exp(x) - 1 - x) / x^2, for x up to 1/4 in size."""
    return tl.fma(tl.fma(tl.fma(tl.fma(x, 1 / 720, 1 / 120), x, 1 / 24), x, 1 / 6), x, 0.5)


@triton.jit
def capped_difference(s, t, inner, outer):
    """Returns the difference of two softcapped scores, with a small relative error. `exact.py` has the formula."""
    x = tl.where(s == t, 0.0, tl.abs(s - t)) * (-2 * inner)
    fall = tl.where(x > -0.25, -x * tl.fma(_exp_from_square(x), x, 1.0), 1 - exp(x))
    rate = 2 * LOG2_E * inner
    below = (1 + tl.exp2(tl.maximum(s, t) * -rate)) * (1 + tl.exp2(tl.minimum(s, t) * rate))
    return fall / below * tl.where(s < t, -2 * outer, 2 * outer)


@triton.jit
def difference(q, p, ratio):
    """Returns q - p, from a series in `ratio = log(q / p)` where the subtraction would cancel."""
    return tl.where(tl.abs(ratio) < 0.25, p * ratio * tl.fma(_exp_from_square(ratio), ratio, 1.0), q - p)


@triton.jit
def remainder(p, q, ratio):
    """p * log(p / q) + q - p, which is never negative. Over a row it sums to the KL."""
    return tl.where(tl.abs(ratio) < 0.25, p * ratio * ratio * _exp_from_square(ratio), q - p - weighted(p, ratio))


@triton.jit
def jsd_over_mixture(gap, share):
    """Returns a class's term of the JSD divided by m, for `gap = log(v / u)` up to 1/2 in size.

    `over_mixture` defines u, v and m. log(m / u) is the cumulant generating function of a Bernoulli variable with mean
    `share`. With its cumulants k_n, the term is the sum of k_n * (n - 1) / n! * gap^n, which starts at n = 2, so
    nothing cancels.
    """
    k2 = share * (1 - share)
    k3, k4, k6 = k2 * (1 - 2 * share), k2 * (1 - 6 * k2), k2 * (1 + k2 * (120 * k2 - 30))
    k5, k7 = k3 * (1 - 12 * k2), k3 * (1 + k2 * (360 * k2 - 60))
    k8 = k2 * (1 + k2 * (k2 * (1680 - 5040 * k2) - 126))
    k9 = k3 * (1 + k2 * (k2 * (5040 - 20160 * k2) - 252))
    series = tl.fma(tl.fma(tl.fma(gap, k9 * (1 / 45360), k8 * (1 / 5760)), gap, k7 * (1 / 840)), gap, k6 * (1 / 144))
    series = tl.fma(tl.fma(tl.fma(series, gap, k5 * (1 / 30)), gap, k4 * (1 / 8)), gap, k3 * (1 / 3))
    return tl.fma(series, gap, k2 * (1 / 2)) * gap * gap


@triton.jit
def quick_log(x):
    """An approximate logarithm, within 2^-22 near 1. On NVIDIA `tl.log` takes 25 instructions, as many as all else."""
    if COMPILED and tl.target_info.is_cuda():
        bits = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        bits = tl.log2(x)
    return bits * (1 / LOG2_E)


@triton.jit
def over_mixture(ratio, share, max_gap, TEACHER_LEADS: tl.constexpr, FINE: tl.constexpr):
    """Returns log(q / m) and log(p / m) for the JSD's mixture m, from `ratio = log(q / p)`.

    Let u be the distribution with the larger weight in m, and v the other, whose weight is `share`. Then

        m / u = 1 + x,   with   x = share * (v / u - 1)

    Once log(v / u) exceeds `max_gap`, u's part of m is below fp32's precision. Without `FINE`, the ratio must be finite
    and `share` not tiny, and the relative error is small only for a ratio near 0.
    """
    gap = ratio if TEACHER_LEADS else -ratio
    if FINE:  # a class that one model lacks, or both, must give a finite term
        gap = tl.where(gap > LEAST_LOGPROB, tl.minimum(gap, -LEAST_LOGPROB), LEAST_LOGPROB)
    capped = tl.minimum(gap, max_gap)
    if FINE:
        series = tl.fma(tl.fma(tl.fma(gap, share / 120, share / 24), gap, share / 6), gap, share / 2)
        x = tl.where(tl.abs(gap) < 0.125, tl.fma(series, gap, share) * gap, tl.fma(exp(capped), share, -share))
        series = tl.fma(tl.fma(tl.fma(tl.fma(x, 0.2, -0.25), x, 1 / 3), x, -0.5), x, 1.0) * x
        log_m = tl.where(tl.abs(x) < 1 / 16, series, quick_log(1 + x))
    else:
        second = share * (1 - share) / 2
        series = tl.fma(tl.fma(gap, second * (1 - 2 * share) / 3, second), gap, share) * gap
        log_m = tl.where(tl.abs(gap) < 1 / 32, series, quick_log(tl.fma(exp(capped), share, 1 - share)))
    of_u, of_v = (capped - gap) - log_m, capped - log_m
    return (of_v, of_u) if TEACHER_LEADS else (of_u, of_v)
