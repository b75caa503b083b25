"""The stages of `stages.py` and the gradient in PyTorch code, for linear heads on devices where no kernel runs."""

import torch
from torch import Tensor

from tigon.ops.cross_entropy.reference import cap
from tigon.ops.divergence import exact
from tigon.ops.divergence.objective import SUMS, Objective, Pair
from tigon.ops.divergence.reference import weighted
from tigon.ops.divergence.stages import Terms, Totals


def totals(pair: Pair, objective: Objective, classes: int) -> Totals:
    s, t = _logits(pair)
    s_shift, t_shift = (x.amax(1).clamp(min=torch.finfo(x.dtype).min) for x in (s, t))
    found = Totals(s_shift, t_shift, *[torch.zeros_like(s_shift)] * 9)
    if pair.shared_softcap:
        found = found._replace(s_top=pair.student.amax(1), t_top=pair.teacher.amax(1))
    if objective.hard:
        is_target = torch.arange(classes, device=s.device) == pair.target[:, None]
        rest = (s - s_shift[:, None]).exp_().masked_fill_(is_target, 0).sum(1)
        found = found._replace(rest=rest, at_target=s.where(is_target, 0).sum(1))
    if objective.kind == "cosine":
        return found._replace(s_square=(s * s).sum(1), t_square=(t * t).sum(1), product=(s * t).sum(1))

    def excess(logits: Tensor, shift: Tensor) -> Tensor:
        powers = (logits - shift[:, None]).div_(objective.temperature).exp_()
        return (powers.floor().sum(1) - 1) + powers.frac_().sum(1)

    return found._replace(s_excess=excess(s, s_shift), t_excess=excess(t, t_shift))


def terms(pair: Pair, objective: Objective, classes: int, sums: Tensor, only_mass: bool) -> Terms:
    (s, t), (scale, softcap), kind = _logits(pair), pair.of_student, objective.kind
    found = Terms(*[torch.zeros_like(sums[:, 0])] * 5)
    if kind == "cosine":
        gap = exact.capped_difference(*pair[:2], softcap, scale) if softcap and pair.shared_softcap else s - t
        return found._replace(value=exact.squared_distance(s, t, gap, sums[:, 5:6]))
    log_q, log_p, ratio = _logprobs(pair, s, t, sums, objective.temperature)
    if only_mass:
        return found._replace(mass=exact.difference(log_q, log_p, ratio).sum(1))
    found = found._replace(value=exact.terms(log_q, log_p, ratio, kind, objective.beta).sum(1))
    is_top = s == sums[:, 2:3]
    if kind == "forward_kl":  # the likeliest class's q - p is minus that of the others
        return found._replace(of_others=exact.difference(log_q, log_p, ratio).masked_fill_(is_top, 0).sum(1))
    term = _term(ratio, objective)
    under_q = weighted(log_q.exp(), term)
    return found._replace(
        mean=under_q.sum(1), of_top=term.where(is_top, 0).sum(1), of_others=under_q.masked_fill(is_top, 0).sum(1)
    )


def write_gradient(
    pair: Pair, objective: Objective, sums: Tensor, upstream: Tensor, first_class: int, gradient: Tensor
) -> None:
    (s, t), (scale, softcap) = _logits(pair), pair.of_student
    _, mean, s_shift, _, _, offset, own, rest, sure_logit, at_sure = sums[:, :SUMS].split(1, 1)
    if objective.kind == "cosine":
        d_logits = (s * mean - t) * (offset * objective.soft_weight)
    else:
        log_q, log_p, ratio = _logprobs(pair, s, t, sums, objective.temperature)
        # Forward's matmul may have rounded this logit another way. All others lie over 0.69 temperatures below it.
        is_sure = s >= sure_logit - objective.temperature / 4
        if objective.kind == "forward_kl":
            d_logits = at_sure.where(is_sure, exact.difference(log_q, log_p, ratio))
        else:
            d_logits = weighted(log_q.exp(), at_sure.where(is_sure, _term(ratio, objective) - mean))
        d_logits *= objective.soft_weight / objective.temperature
    if objective.hard_weight:
        is_target = torch.arange(first_class, first_class + s.shape[1], device=s.device) == pair.target[:, None]
        d_logits += (-rest).where(is_target, (s - s_shift).exp()) * (objective.hard_weight / (own.exp() + rest))
    if softcap is not None:
        d_logits *= 1 - (s / softcap).square()
    gradient.copy_(d_logits.mul_(upstream[:, None] * scale).masked_fill_(pair.target[:, None] < 0, 0))


def _logits(pair: Pair) -> tuple[Tensor, Tensor]:
    student, teacher, of_student, of_teacher = pair[:4]
    return cap(student * of_student.scale, of_student.softcap), cap(teacher * of_teacher.scale, of_teacher.softcap)


def _logprobs(pair: Pair, s: Tensor, t: Tensor, sums: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns log(q), log(p) and log(q / p), for the pair's logits `s` and `t`."""
    (s_shift, s_log_total, t_shift, offset), (scale, softcap) = sums[:, 2:6].split(1, 1), pair.of_student
    if pair.shared_softcap:
        gap = exact.shifted_difference(pair.student, pair.teacher, sums[:, -2:-1], sums[:, -1:], softcap, scale)
    else:
        gap = exact.shifted_difference(s, t, s_shift, t_shift)
    log_q, log_p = (s - s_shift) / temperature - s_log_total, (t - t_shift) / temperature - (s_log_total - offset)
    return log_q, log_p, gap / temperature - offset


def _term(ratio: Tensor, objective: Objective) -> Tensor:
    """Returns the divergence's derivative with respect to q, up to a constant."""
    if objective.kind == "jsd":
        return exact.over_mixture(ratio, objective.beta)[0] * (1 - objective.beta)
    return ratio if objective.kind == "reverse_kl" else ratio.nan_to_num(0).sign() / 2
