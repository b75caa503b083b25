"""Divergences in PyTorch code that avoid cancellation, both near the teacher and where a model is confident.

A KL is summed from `p * log(p / q) + q - p`, which is never negative, and near q = p comes from a series in the
log-ratio. That ratio is taken from the difference of the raw logits, before any softcap, which is exact there.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tigon.ops.cross_entropy.reference import cap
from tigon.ops.divergence import reference
from tigon.ops.divergence.reference import LEAST_LOGPROB, LEAST_SQUARE, effective_kind, squared_length, weighted
from tigon.ops.linear_loss.reference import head_logits
from tigon.ops.softmax.exact import log_softmax
from tigon.runtime.precision import matmul_dtype, widen, without_autocast

_NEAR = 0.5
_STEEP = 60.0  # a log-ratio whose exponential fp32 still holds


def divergence(student_logits: Tensor, teacher_logits: Tensor, **options: Any) -> Tensor:
    return reference.divergence(student_logits, teacher_logits, exact=per_token, **options)


def linear_divergence(
    student_hidden: Tensor, student_weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, **options: Any
) -> Tensor:
    """The reference for two heads with unrounded fp32 logits. Their gradient is still rounded for its matmuls."""
    logits, softcaps = [], (options.pop("student_softcap", None), options.pop("teacher_softcap", None))
    for role, hidden, weight in (
        ("student", student_hidden, student_weight),
        ("teacher", teacher_hidden, teacher_weight),
    ):
        bias, scale = options.pop(f"{role}_bias", None), options.pop(f"{role}_logit_scale", 1.0)
        rounded, dtype = head_logits(hidden, weight, bias, scale), matmul_dtype(hidden)
        with torch.no_grad(), without_autocast(hidden):
            operands = widen(hidden.to(dtype)), widen(weight.to(dtype)), None if bias is None else widen(bias)
            wide = head_logits(*operands, scale)
        logits.append(wide + (rounded - rounded.detach()))
    options.pop("memory_budget", None)
    if softcaps[0] == softcaps[1]:
        return divergence(*logits, softcap=softcaps[0], **options)
    return divergence(*map(cap, logits, softcaps), **options)


def per_token(
    student: Tensor, teacher: Tensor, kind: str, beta: float, temperature: float, normalize: bool = True,
    softcap: float | None = None,
) -> Tensor:  # fmt: skip
    kind, s, t = effective_kind(kind, beta), student.detach(), teacher.detach()
    student, teacher = cap(student, softcap), cap(teacher, softcap)
    if kind == "cosine":
        s_square, t_square = squared_length(student), squared_length(teacher)
        gap = student - teacher if softcap is None else capped_difference(s, t, softcap) + (student - student.detach())
        apart = squared_distance(student, teacher, gap, (s_square / t_square).sqrt()[..., None])
        return cosine_distance(s_square, t_square, (student * teacher).sum(-1), apart)
    if not normalize:
        if kind.endswith("_kl"):  # with masses that may differ, its first-order terms are no rounding
            return reference.per_token(student, teacher, kind, beta, temperature, normalize)
        return terms(student, teacher, student - teacher, kind, beta).sum(-1)
    log_q, log_p = (log_softmax(x if temperature == 1 else x / temperature) for x in (student, teacher))
    with torch.no_grad():
        gap = shifted_difference(s, t, s.amax(-1, keepdim=True), t.amax(-1, keepdim=True), softcap) / temperature
        offset = log_p.amax(-1, keepdim=True) - log_q.amax(-1, keepdim=True)
        # q and p have equal mass, so any that is left is the offset's error.
        ratio = gap - (offset + difference(log_q, log_p, gap - offset).sum(-1, keepdim=True))
    ratio = (ratio + (log_q - log_q.detach())).where(ratio.abs() < _NEAR, log_q - log_p)
    return terms(log_q, log_p, ratio, kind, beta).sum(-1)


def squared_distance(s: Tensor, t: Tensor, gap: Tensor, lengths: Tensor) -> Tensor:
    """Returns the squared distance from `s` to `t * lengths`, where `gap` is s - t."""
    apart = (gap + t * (1 - lengths)).where((lengths - 1).abs() < 0.5, s - t * lengths)
    return (apart * apart).sum(-1)


def cosine_distance(s_square: Tensor, t_square: Tensor, product: Tensor, apart: Tensor) -> Tensor:
    """Returns 1 - cosine. `apart` is the `squared_distance` between the rows, scaled to the same norm."""
    cosine = product / (s_square * t_square).sqrt()
    near = (cosine > 0.5) & (s_square.minimum(t_square) > 2**24 * LEAST_SQUARE)
    return (apart / (2 * s_square)).where(near, 1 - cosine)


def capped_difference(s: Tensor, t: Tensor, softcap: float, scale: float = 1.0) -> Tensor:
    """`cap(scale * s) - cap(scale * t)`, as a product in which nothing cancels, even where both saturate. For a >= b,

    tanh(a) - tanh(b) = 2 * sigmoid(2 * a) * sigmoid(-2 * b) * (1 - exp(-2 * (a - b))).
    """
    gap, rate = (s - t).masked_fill(s == t, 0), 2 * scale / softcap  # both may be infinite
    fall = (gap.abs() * -rate).expm1().copysign(gap)
    return fall * (s.maximum(t) * rate).sigmoid() * (s.minimum(t) * -rate).sigmoid() * (2 * softcap)


def shifted_difference(
    s: Tensor, t: Tensor, s_top: Tensor, t_top: Tensor, softcap: float | None = None, scale: float = 1.0
) -> Tensor:
    """Returns (s - s_top) - (t - t_top). With a `softcap`, each of the four is first mapped to `cap(scale * x)`.

    Nearby logits subtract exactly, and shifting them first would round. Distant ones must be shifted first.
    """
    if softcap is not None:
        gap = capped_difference(s, t, softcap, scale) - capped_difference(s_top, t_top, softcap, scale)
        return gap.masked_fill((s == s_top) & (t == t_top), 0)  # sigmoid's last bit can depend on vectorisation
    lead = s_top - t_top
    return (s - t - lead).where(lead.abs() <= 1, (s - s_top) - (t - t_top))


def terms(log_q: Tensor, log_p: Tensor, ratio: Tensor, kind: str, beta: float) -> Tensor:
    """Returns each class's part of the divergence between two distributions. `ratio` is log(q / p)."""
    if kind == "total_variation":
        return difference(log_q, log_p, ratio).abs() / 2
    q, p = log_q.exp(), log_p.exp()
    if kind != "jsd":
        return _remainder(p, q, ratio) if kind == "forward_kl" else _remainder(q, p, -ratio)
    (q_over_m, p_over_m), m = over_mixture(ratio, beta), (1 - beta) * q + beta * p
    q_over_m = q_over_m.masked_fill(p.isnan(), torch.nan)  # or else the gradient would not show a teacher's NaN
    return (1 - beta) * _remainder(q, m, -q_over_m) + beta * _remainder(p, m, -p_over_m)


def difference(log_q: Tensor, log_p: Tensor, ratio: Tensor) -> Tensor:
    """Returns q - p, from `ratio = log(q / p)` where the subtraction would cancel."""
    near, p = ratio.abs() < _NEAR, log_p.exp()
    return (p * ratio.where(near, 0).expm1()).where(near, log_q.exp() - p)


def over_mixture(ratio: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Returns log(q / m) and log(p / m) for the JSD's mixture m, clamped so that they are finite.

    Let u be the distribution with the larger weight in m, and v the other, whose weight is `share`. Then m / u = 1 +
    share * (v / u - 1), and `log1p` keeps its logarithm accurate for any small share.
    """
    share, gap = min(beta, 1 - beta), ratio if beta > 0.5 else -ratio
    gap = gap.clamp(max=-LEAST_LOGPROB).where(gap > LEAST_LOGPROB, LEAST_LOGPROB)
    growth = gap.clamp(-1, 1).expm1().where(gap.abs() < 1, gap.clamp(max=_STEEP).exp() - 1)  # expm1's slope cancels
    of_u, of_v = -(share * growth).log1p(), -(share + (1 - share) * (-gap.clamp(min=0)).exp()).log()
    of_u, of_v = of_u.where(gap < _STEEP, of_v - gap), (of_u + gap).where(gap < 1, of_v)
    return (of_v, of_u) if beta > 0.5 else (of_u, of_v)


def _remainder(p: Tensor, q: Tensor, ratio: Tensor) -> Tensor:
    """p * log(p / q) + q - p, where `ratio` is log(q / p)."""
    near = ratio.abs() < _NEAR
    return (p * k3(ratio.where(near, 0))).where(near, q - p - weighted(p, ratio))


def k3(gap: Tensor) -> Tensor:
    """exp(gap) - gap - 1. Near 0 those cancel, and so do the terms of its slope, so there it is a Taylor series."""
    x, degree = gap.clamp(-_NEAR, _NEAR), 15 if gap.dtype == torch.float64 else 9  # the next term is below a rounding
    series = x / math.factorial(degree)
    for power in range(degree - 1, 1, -1):
        series = (series + 1 / math.factorial(power)) * x
    return (series * x).where(gap.abs() < _NEAR, gap.expm1() - gap)
