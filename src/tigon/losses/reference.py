"""The losses as their papers state them, on full logits. They share no code with the formulas that they check."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.runtime.precision import widen


def log_softmax(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    **_: Any,
) -> Tensor:
    logits = widen(F.linear(hidden, weight, bias))
    logits = logits if logit_scale == 1 else logits * logit_scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def pick(everything: Tensor, target: Tensor) -> Tensor:
    return everything.gather(-1, target.clamp(min=0)[..., None])[..., 0] * (target >= 0)


def k3(x: Tensor) -> Tensor:
    """exp(x) - x - 1, as a sum of squares: k3(x) = expm1(x / 2)^2 + 2 k3(x / 2), until k3(y) is y^2 / 2."""
    powers = 2 ** torch.arange(1, 31, device=x.device)
    halved = (x[..., None] / powers).expm1()
    return (powers // 2 * halved * halved).sum(-1) + x.square() / 2**31


def policy_loss(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    advantages: Tensor,
    linear_bias: Tensor | None = None,
    kind: str = "dapo",
    old_logprobs: Tensor | None = None,
    beta: float = 0.0,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    delta: float | None = None,
    importance_sampling_level: str = "token",
    use_bias_correction_kl: bool = True,
    inference_ratio: Tensor | None = None,
    num_items_in_batch: int | None = None,
    max_completion_length: int | None = None,
    with_entropy: bool = False,
    **head: Any,
) -> tuple[Tensor | None, ...]:
    """SAPO and VESPO have their papers' constants."""
    ref = _ref_logprobs(target, head)
    everything = log_softmax(hidden, linear_weight, linear_bias, **head)
    logprobs = pick(everything, target)
    mask, advantage = (target >= 0).to(logprobs.dtype), advantages[:, None]
    lengths, tokens = mask.sum(1, keepdim=True).clamp(min=1), mask.sum().clamp(min=1)
    log_ratio = (logprobs - (logprobs.detach() if old_logprobs is None else old_logprobs)) * mask
    ratio = (log_ratio if importance_sampling_level == "token" else log_ratio.sum(1, keepdim=True) / lengths).exp()
    correction = torch.ones_like(mask) if inference_ratio is None else inference_ratio

    clipped = torch.zeros_like(mask)
    if kind == "cispo":
        limit = 5.0 if epsilon_high is None else epsilon_high
        objective = ratio.detach().clamp(max=limit) * advantage * logprobs * correction
        clipped = (ratio > limit) & (advantage > 0)
    elif kind == "sapo":
        up, down = (4 / tau * torch.sigmoid(tau * (ratio - 1)) for tau in (1.0, 1.05))
        objective = torch.where(advantage > 0, up, down) * advantage * correction
    elif kind == "vespo":
        w = (log_ratio.detach() + correction.log() * mask).sum(1, keepdim=True).exp().clamp(min=1e-8)
        objective = torch.where(advantage > 0, w**2 * (3 - 3 * w).exp(), w**3 * (2 - 2 * w).exp())
        objective = objective * advantage * logprobs
    else:
        low, high = 1 - epsilon, 1 + (epsilon if epsilon_high is None else epsilon_high)
        capped = ratio if delta is None else ratio.clamp(max=delta)
        objective = torch.minimum(capped * advantage, ratio.clamp(low, high) * advantage) * correction
        clipped = ((capped < low) & (advantage < 0)) | ((capped > high) & (advantage > 0))
    kl = None
    if ref is not None:
        estimate = k3(ref - logprobs) * (log_ratio.exp() if use_bias_correction_kl else 1)
        objective, kl = objective - beta * estimate, (estimate.detach() * mask).sum() / tokens

    totals = -(objective * mask).sum(1, keepdim=True)
    if kind in ("grpo", "sapo"):
        loss = (totals / lengths).mean()
    elif kind in ("dr_grpo", "luspo"):
        loss = totals.mean() / ((max_completion_length or target.shape[1]) if kind == "dr_grpo" else 1)
    else:
        loss = totals.sum() / (tokens if kind == "bnpo" or num_items_in_batch is None else num_items_in_batch)
    result = (loss, kl, (clipped * mask).sum() / tokens)
    if not with_entropy:
        return result
    return *result, -(everything.detach().exp() * everything.detach()).sum(-1) * mask


def score_centering_loss(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    advantages: Tensor,
    token_ids: Tensor,
    sampler_logprobs: Tensor,
    sampler_token_logprobs: Tensor,
    linear_bias: Tensor | None = None,
    correction: str = "none",
    low: float = 0.0,
    high: float = math.inf,
    one_sided: bool = False,
    center: bool = True,
    eps: float = 1e-6,
    num_items_in_batch: int | None = None,
    **head: Any,
) -> tuple[Tensor, ...]:
    """The expected score is summed over the whole vocabulary, with the sampler's tail written out."""
    everything = log_softmax(hidden, linear_weight, linear_bias, **head)
    p, logprobs, mask = everything.detach().exp(), pick(everything, target), target >= 0
    advantage, tokens = advantages.reshape(len(target), -1, 1), mask.sum().clamp(min=1)

    def weight(ratio: Tensor) -> Tensor:
        if correction == "none":
            return torch.ones_like(ratio)
        bounded = ratio.clamp(low, high)
        if one_sided:
            bounded = torch.where(advantage < 0, ratio.clamp(min=low), ratio.clamp(max=high))
        return bounded if correction == "clamp" else ratio * (bounded == ratio)

    classes = p.shape[-1]  # padding goes to one more class
    top = F.pad(torch.zeros_like(p), (0, 1))
    top = top.scatter(-1, token_ids.where(token_ids >= 0, classes), sampler_token_logprobs.exp())[..., :classes]
    p_tail = 1 - (p * (top > 0)).sum(-1, keepdim=True)
    q = top.where(top > 0, p * (1 - top.sum(-1, keepdim=True)) / p_tail.clamp(min=eps))
    w = weight((logprobs.detach() - sampler_logprobs).exp()[..., None])[..., 0]
    score = w * logprobs - center * (q * weight(p / q) * everything).sum(-1)
    loss = -(advantage[..., 0] * score * mask).sum() / (num_items_in_batch or tokens)
    return loss, ((q * (q / p).log()).sum(-1) * mask).sum() / tokens, ((w == 0) * mask).to(p.dtype).sum() / tokens


def dpo_loss(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    kind: str = "sigmoid",
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    nll_weight: float = 0.0,
    **head: Any,
) -> tuple[Tensor, ...]:
    ref = _ref_logprobs(target, head)
    sums, lengths, nll = _sequences(hidden, linear_weight, target, head)
    log_ratios = sums - ref.sum(1)
    w, v = log_ratios.chunk(2)  # chosen, rejected
    h, e = beta * (w - v), label_smoothing
    p, gate = torch.sigmoid(h), torch.sigmoid(h / 0.05)
    losses = {
        "sigmoid": lambda: F.softplus(-h),
        "hinge": lambda: (1 - h).clamp(min=0),
        "ipo": lambda: (torch.sub(*(log_ratios / lengths).chunk(2)) - 1 / (2 * beta)) ** 2,
        "exo_pair": lambda: p * (p / (1 - e)).log() + (1 - p) * ((1 - p) / e).log(),
        "nca_pair": lambda: F.softplus(-beta * w) + 0.5 * F.softplus(beta * w) + 0.5 * F.softplus(beta * v),
        "robust": lambda: ((1 - e) * F.softplus(-h) - e * F.softplus(h)) / (1 - 2 * e),
        "bco_pair": lambda: F.softplus(-beta * w) + F.softplus(beta * v),
        "sppo_hard": lambda: (w - 0.5 / beta) ** 2 + (v + 0.5 / beta) ** 2,
        "apo_zero": lambda: 1 - torch.sigmoid(beta * w) + torch.sigmoid(beta * v),
        "apo_down": lambda: torch.sigmoid(beta * w) + 1 - p,
        "discopop": lambda: (1 - gate) * F.softplus(-h) + gate * (-h).exp(),
    }[kind]()
    return losses.mean() + nll_weight * nll, *_metrics(beta * log_ratios, sums, nll)


def orpo_loss(
    hidden: Tensor, linear_weight: Tensor, target: Tensor, *, beta: float = 0.1, nll_weight: float = 1.0, **head: Any
) -> tuple[Tensor, ...]:
    sums, lengths, nll = _sequences(hidden, linear_weight, target, head)
    means = sums / lengths
    log_odds = torch.sub(*(means - torch.log1p(-means.exp())).chunk(2))
    fit = F.logsigmoid(log_odds).mean()
    return nll_weight * nll - beta * fit, *_metrics(beta * means, means, nll), fit.detach(), log_odds.detach().mean()


def cpo_loss(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    beta: float = 0.1,
    gamma: float = 0.0,
    label_smoothing: float = 0.0,
    nll_weight: float = 1.0,
    average: bool = False,
    **head: Any,
) -> tuple[Tensor, ...]:
    sums, lengths, nll = _sequences(hidden, linear_weight, target, head)
    logprobs = sums / lengths if average else sums
    h = beta * torch.sub(*logprobs.chunk(2)) - gamma
    losses = (1 - label_smoothing) * F.softplus(-h) + label_smoothing * F.softplus(h)
    return losses.mean() + nll_weight * nll, *_metrics(beta * logprobs, logprobs, nll)


def simpo_loss(hidden: Tensor, linear_weight: Tensor, target: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return cpo_loss(hidden, linear_weight, target, **{"gamma": 0.5, "nll_weight": 0.0, **options}, average=True)


def kto_loss(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    desirable: Tensor,
    kl: float = 0.0,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
    **head: Any,
) -> tuple[Tensor, ...]:
    ref = _ref_logprobs(target, head)
    sums = _sequences(hidden, linear_weight, target, head)[0]
    reward = sums - ref.sum(1)
    liked = desirable_weight * (1 - torch.sigmoid(beta * (reward - kl)))
    disliked = undesirable_weight * (1 - torch.sigmoid(beta * (kl - reward)))
    return torch.where(desirable, liked, disliked).mean(), beta * reward.detach(), sums.detach()


def top_k_divergence(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    token_ids: Tensor,
    teacher_logprobs: Tensor,
    linear_bias: Tensor | None = None,
    kind: str = "jsd",
    beta: float = 0.5,
    add_tail: bool = True,
    **head: Any,
) -> Tensor:
    student = log_softmax(hidden, linear_weight, linear_bias, **head).gather(-1, token_ids.clamp(min=0))
    s, t = (x.exp() * (token_ids >= 0) for x in (student, teacher_logprobs))
    if add_tail:
        s, t = (torch.cat([p, 1 - p.sum(-1, keepdim=True)], -1) for p in (s, t))
    else:
        s, t = (p / p.sum(-1, keepdim=True) for p in (s, t))

    def kl(p: Tensor, q: Tensor) -> Tensor:
        return (p * (p.clamp(min=1e-30).log() - q.clamp(min=1e-30).log())).sum(-1)

    m = beta * t + (1 - beta) * s
    losses = {
        "jsd": lambda: beta * kl(t, m) + (1 - beta) * kl(s, m),
        "forward_kl": lambda: kl(t, s),
        "reverse_kl": lambda: kl(s, t),
        "total_variation": lambda: 0.5 * (s - t).abs().sum(-1),
    }[kind]()
    return (losses * (target >= 0)).sum() / (target >= 0).sum().clamp(min=1)


def _ref_logprobs(target: Tensor, head: dict[str, Any]) -> Any:
    """Returns the reference model's log-probabilities: from its head if one is given, else as stored, else None."""
    if "ref_hidden" not in head:
        return head.get("ref_logprobs")
    with torch.no_grad():
        return pick(log_softmax(head["ref_hidden"], head["ref_weight"], head.get("ref_bias"), **head), target)


def _sequences(hidden: Tensor, weight: Tensor, target: Tensor, head: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Summed log-probabilities, lengths, and the cross entropy of the first half of the batch."""
    sums = pick(log_softmax(hidden, weight, head.get("linear_bias"), **head), target).sum(1)
    lengths = (target >= 0).sum(1)
    return sums, lengths.clamp(min=1), -sums.chunk(2)[0].sum() / lengths.chunk(2)[0].sum().clamp(min=1)


def _metrics(rewards: Tensor, logprobs: Tensor, nll: Tensor) -> tuple[Tensor, ...]:
    return *rewards.detach().chunk(2), *logprobs.detach().chunk(2), nll.detach()
