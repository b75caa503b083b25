"""Distillation from a teacher's stored top-k log-probabilities."""

import math
from typing import Literal, get_args

import torch
from torch import Tensor

from tigon.losses.common import checked_constant, checked_counts, log1mexp
from tigon.ops.cross_entropy.objective import REDUCTIONS
from tigon.ops.cross_entropy.op import Reduction
from tigon.ops.divergence import exact
from tigon.ops.divergence.reference import effective_kind, reduce
from tigon.ops.softmax.exact import log_softmax
from tigon.runtime.checks import check_choice, check_flag, check_floats, check_integers, check_number, check_shape
from tigon.runtime.precision import widen

TopKKind = Literal["jsd", "forward_kl", "reverse_kl", "total_variation"]
KINDS = get_args(TopKKind)

_LOG_ZERO = -1e30  # finite, so that 0 * log(0 / 0) is 0
_LEAST_TAIL = 1e-7  # the smallest gap to 1 that a sum of fp32 probabilities resolves


def top_k_divergence(
    student_logprobs: Tensor,
    teacher_logprobs: Tensor,
    token_ids: Tensor,
    *,
    kind: TopKKind = "jsd",
    beta: float = 0.5,
    mask: Tensor | None = None,
    add_tail: bool = True,
    reduction: Reduction = "mean",
) -> Tensor:
    """A divergence between a student and a teacher, from their log-probabilities of the same K classes.

    Args:
        student_logprobs: [..., K], floats. Only these get a gradient.
        teacher_logprobs: [..., K], floats. A -inf is padding.
        token_ids: [..., K], integers: the classes that both belong to. An id of -1 is padding.
        kind: "jsd", "forward_kl", "reverse_kl" or "total_variation".
        beta: The teacher's weight in the JSD's mixture. 0 gives the forward KL, and 1 the reverse KL.
        mask: [...], any dtype. Tokens count where it is not 0. By default all count but those with only padding, and
            those that `linear_token_stats` has ignored. It is required if K is 1.
        add_tail: If True, all other classes together form one more. If False, both models are renormalised over the K.
        reduction: "mean" over the tokens that count, "sum" or "none".

    Returns:
        An fp32 scalar, or [...] with `reduction="none"`.
    """
    check_floats("student_logprobs", student_logprobs, min_axes=1)
    teacher = checked_constant("teacher_logprobs", teacher_logprobs, student_logprobs, "that of student_logprobs")
    check_integers("token_ids", token_ids, student_logprobs)
    check_shape("token_ids", token_ids, student_logprobs.shape, "that of student_logprobs")
    check_choice("kind", kind, KINDS)
    check_number("beta", beta, 0, 1)
    check_flag("add_tail", add_tail)
    check_choice("reduction", reduction, REDUCTIONS)
    if not student_logprobs.shape[-1]:
        raise ValueError(f"student_logprobs has shape {list(student_logprobs.shape)}; expected one or more ids a token")

    given = (token_ids >= 0) & (teacher != -math.inf)
    if mask is None:
        if student_logprobs.shape[-1] == 1:
            raise ValueError(
                "mask is None; expected the tokens to score, such as target != -100, since with one id a token, "
                "an ignored token looks like one of probability 1"
            )
        mask = given.any(-1) & student_logprobs.any(-1)  # an ignored token has only zeros
    else:
        mask = checked_counts("mask", mask, token_ids[..., 0], "one number a token").bool()
    given = given & mask[..., None]
    student, teacher = (x.where(given, _LOG_ZERO).clamp(min=_LOG_ZERO) for x in (widen(student_logprobs), teacher))
    if add_tail:  # the mixture is GKD's, arXiv 2306.13649
        (student, s_surplus), (teacher, t_surplus) = _with_tail(student), _with_tail(teacher)
        effective = effective_kind(kind, beta)
        losses = exact.terms(student, teacher, student - teacher, effective, beta).sum(-1)
        if effective.endswith("_kl"):  # those terms sum to a KL between equal masses
            losses = losses + (t_surplus - s_surplus if effective == "forward_kl" else s_surplus - t_surplus)
    else:
        losses = exact.per_token(student, teacher, kind, beta, 1.0)
    return reduce(losses.where(given.any(-1), 0), mask, reduction)


def _with_tail(logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """Appends one class for all the others. Also returns by how much that class's floor lifts the total above 1."""
    top = logprobs.detach().argmax(-1, keepdim=True)
    log_mass = logprobs.gather(-1, top) - log_softmax(logprobs).gather(-1, top)
    surplus = (log_mass[..., 0].expm1() + _LEAST_TAIL).relu()
    return torch.cat([logprobs, log1mexp(log_mass, _LEAST_TAIL)], -1), surplus
