"""Divergences between a student and a teacher in plain PyTorch, with all logits in memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tigon.ops.cross_entropy.reference import cap, cross_entropy
from tigon.ops.linear_loss.reference import head_logits
from tigon.runtime.precision import widen

# Stands in for a log-probability of -inf where the divergence stays finite, so that 0 times it is 0.
LEAST_LOGPROB = -1e30
# Added to a row's squared length, so that a row of zeros has a cosine of 0.
LEAST_SQUARE = 1e-16


def divergence(
    student_logits: Tensor,
    teacher_logits: Tensor,
    *,
    kind: str = "jsd",
    beta: float = 0.5,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    reduction: str = "mean",
    target: Tensor | None = None,
    ignore_index: int = -100,
    hard_weight: float = 0.0,
    soft_weight: float = 1.0,
    softcap: float | None = None,
    normalize: bool = True,
    exact: Callable[..., Tensor] | None = None,
) -> Tensor:
    """The reference of `tigon.divergence`. `exact` replaces `per_token`, and makes the hard loss exact too."""
    scored = student_logits.new_ones(student_logits.shape[:-1], dtype=torch.bool) if mask is None else mask != 0
    if target is not None:
        scored = scored & (target.long() != ignore_index)
    student, teacher = (widen(x).where(scored[..., None], 0) for x in (student_logits, teacher_logits))
    losses = soft_weight * (exact or per_token)(student, teacher, kind, beta, temperature, normalize, softcap)
    if target is not None and hard_weight:
        hard = cross_entropy(
            student, target.where(scored, 0), reduction="none", softcap=softcap, exact=exact is not None
        )
        losses = losses + hard_weight * hard
    return reduce(losses.where(scored, 0), None if mask is None and target is None else scored, reduction)


def linear_divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_softcap: float | None = None,
    teacher_softcap: float | None = None,
    memory_budget: int | None = None,
    **options: Any,
) -> Tensor:
    student = head_logits(student_hidden, student_weight, student_bias, student_logit_scale)
    teacher = head_logits(teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale)
    return divergence(cap(student, student_softcap), cap(teacher, teacher_softcap), **options)


def per_token(
    student: Tensor, teacher: Tensor, kind: str, beta: float, temperature: float, normalize: bool = True,
    softcap: float | None = None,
) -> Tensor:  # fmt: skip
    student, teacher = cap(student, softcap), cap(teacher, softcap)
    if kind == "cosine":
        return 1 - (student * teacher).sum(-1) / (squared_length(student) * squared_length(teacher)).sqrt()
    log_q, log_p = ((x / temperature).log_softmax(-1) if normalize else x for x in (student, teacher))
    kind = effective_kind(kind, beta)
    if kind == "forward_kl":
        return weighted(log_p.exp(), log_p - log_q).sum(-1)
    if kind == "reverse_kl":
        return weighted(log_q.exp(), log_q - log_p).sum(-1)
    if kind == "total_variation":
        return (log_q.exp() - log_p.exp()).abs().sum(-1) / 2
    q_over_m, p_over_m = over_mixture(log_q, log_p, beta)
    return (beta * log_p.exp() * p_over_m + (1 - beta) * log_q.exp() * q_over_m).sum(-1)


def effective_kind(kind: str, beta: float) -> str:
    """Returns the kind to compute. At a `beta` of 0 or 1 the JSD vanishes, and by convention a KL takes its place."""
    return "forward_kl" if kind == "jsd" and beta == 0 else "reverse_kl" if kind == "jsd" and beta == 1 else kind


def over_mixture(log_q: Tensor, log_p: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """log(q / m) and log(p / m), for m = (1 - beta) * q + beta * p."""
    log_q, log_p = log_q.clamp(min=LEAST_LOGPROB), log_p.clamp(min=LEAST_LOGPROB)
    larger = log_q.maximum(log_p).detach()
    log_q, log_p = log_q - larger, log_p - larger
    log_m = (((1 - beta) * log_q.exp() + beta * log_p.exp()) / (log_q.new_full((), 1 - beta) + beta)).log()
    return log_q - log_m, log_p - log_m


def weighted(probability: Tensor, value: Tensor) -> Tensor:
    """Returns `probability * value`, or 0 where the probability is 0, even if the value is not finite."""
    return probability * value.where(probability != 0, 0)


def squared_length(x: Tensor) -> Tensor:
    return (x * x).sum(-1) + LEAST_SQUARE


def reduce(losses: Tensor, scored: Tensor | None, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / mean_divisor(scored, losses.numel()) if reduction == "mean" else losses.sum()


def mean_divisor(scored: Tensor | None, tokens: int) -> Tensor | int:
    """Returns the number of scored tokens, but at least 1. None means that all `tokens` are scored.

    That case has no mask of ones, because Triton 3.6 cannot always compile Inductor's sum of a constant.
    """
    return max(tokens, 1) if scored is None else scored.sum().clamp(min=1)
