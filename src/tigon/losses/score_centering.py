"""Score centring (arXiv 2609.20807): REINFORCE, minus the score function's expectation under the sampler.

With p the policy, q the sampler and w an importance weight, a token y with the advantage A has the loss

    -A * (w_y * log p_y - sum over all classes v of q_v * w_v * log p_v),

and only the logarithms take a gradient. The sampler lists its top k. In the tail, q is taken to be rho * p, so there q
* w is alpha * p. As p * grad(log p) sums to 0 over all classes, the tail's gradient is that of -alpha * p_v * log p_v
over the top k. So k log-probabilities per token are enough.
"""

import math
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from tigon.losses.common import checked_constant, checked_counts, checked_per_token, token_divisor
from tigon.runtime.checks import check_choice, check_flag, check_floats, check_integers, check_number, check_shape
from tigon.runtime.precision import widen

Correction = Literal["none", "clamp", "drop"]
_PER_TOKEN, _PER_ID = "that of logprobs", "that of token_logprobs"


class ScoreCenteringLoss(NamedTuple):
    """What `score_centering_loss` returns: three scalars. The last two are means over tokens, with no gradient."""

    loss: Tensor
    kl: Tensor  # KL(sampler || policy), with all classes outside the top k as one
    drop_fraction: Tensor  # the fraction of tokens whose importance weight is 0


def score_centering_loss(
    logprobs: Tensor,
    token_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    token_ids: Tensor,
    sampler_logprobs: Tensor,
    sampler_token_logprobs: Tensor,
    entropy: Tensor | None = None,
    correction: Correction = "none",
    low: float = 0.0,
    high: float | None = None,
    one_sided: bool = False,
    center: bool = True,
    eps: float = 1e-6,
    num_items_in_batch: float | Tensor | None = None,
) -> ScoreCenteringLoss:
    """An off-policy REINFORCE loss whose expected gradient under the sampler is 0 if all advantages are equal.

    Args:
        logprobs: [..., T], floats: the policy's log-probabilities of the sampled tokens.
        token_logprobs: [..., T, K], floats: the policy's log-probabilities of `token_ids`.
        advantages: [...] or [..., T], floats: one per sequence or one per token.
        mask: [..., T], any dtype. Tokens count where it is not 0; elsewhere the other inputs may hold anything.
        token_ids: [..., T, K], integers: the sampler's top k, each once. An id of -1, or a sampler's -inf, is padding.
        sampler_logprobs: [..., T], floats: the sampler's log-probabilities of the sampled tokens.
        sampler_token_logprobs: [..., T, K], floats: the sampler's of `token_ids`, not renormalised over the K.
        entropy: [..., T], floats: the policy's entropy. It completes the loss's value, and changes no gradient.
        correction: "none" gives each class the weight 1. The others give it its ratio p / q between the bounds, and
            beyond them the nearer bound ("clamp") or 0 ("drop").
        low, high: Those bounds.
        one_sided: As in PPO, `low` binds only where the advantage is negative, and `high` only elsewhere.
        center: False subtracts nothing, which leaves REINFORCE with these weights.
        eps: A floor on the policy's mass outside the top k.
        num_items_in_batch: Divides the sum in place of this call's count of tokens.

    Returns:
        A `ScoreCenteringLoss` of fp32 scalars.
    """
    check_floats("logprobs", logprobs, min_axes=1)
    check_floats("token_logprobs", token_logprobs, logprobs, min_axes=2)
    check_shape("token_logprobs", token_logprobs, (*logprobs.shape, token_logprobs.shape[-1]), "K numbers a token")
    check_integers("token_ids", token_ids, logprobs)
    check_shape("token_ids", token_ids, token_logprobs.shape, _PER_ID)
    check_correction(correction, low, high, one_sided)
    check_flag("center", center)
    check_number("eps", eps, 0, 1)

    # Each input is masked before any product or exponential, so a masked token's terms and slopes are exactly 0.
    mask = checked_counts("mask", mask, logprobs, _PER_TOKEN).bool()
    logprobs = widen(logprobs).where(mask, 0)
    advantages = checked_per_token("advantages", advantages, logprobs).where(mask, 0)
    sampler_logprobs = checked_constant("sampler_logprobs", sampler_logprobs, logprobs, _PER_TOKEN).where(mask, 0)
    log_q = checked_constant("sampler_token_logprobs", sampler_token_logprobs, token_logprobs, _PER_ID)
    if entropy is not None:
        entropy = checked_constant("entropy", entropy, logprobs, _PER_TOKEN).where(mask, 0)
    listed = mask[..., None] & (token_ids >= 0) & (log_q != -math.inf)
    log_p, log_q = widen(token_logprobs).where(listed, 0), log_q.where(listed, 0)
    p, q = log_p.detach().exp() * listed, log_q.exp() * listed
    q_tail = (1 - q.sum(-1)).clamp(min=0)
    rho = q_tail / (1 - p.sum(-1)).clamp(min=max(eps, 1e-30))

    def weighted(p: Tensor, q: Tensor, advantages: Tensor) -> Tensor:
        """q * w(p / q), with no division: q may be 0."""
        if correction == "none":
            return q
        least, most = low * q, p if high is None else high * q
        below, above = p < least, p > most
        if one_sided:
            below, above = below & (advantages < 0), above & (advantages >= 0)
        return p.where(~(below | above), 0 if correction == "drop" else least.where(below, most))

    one = torch.ones_like(rho)
    weight = weighted((logprobs.detach() - sampler_logprobs).exp(), one, advantages)
    scores = weight * logprobs
    if center:
        alpha = weighted(one, rho, advantages)
        scores = scores - ((weighted(p, q, advantages[..., None]) - alpha[..., None] * p) * log_p).sum(-1)
        scores = scores if entropy is None else scores + alpha * entropy
    loss = (-advantages * scores).sum() / token_divisor(mask, num_items_in_batch, scores)
    kl = (q * (log_q - log_p.detach())).sum(-1) + q_tail.xlogy(rho)
    tokens = mask.sum().clamp(min=1)
    return ScoreCenteringLoss(loss, kl.sum() / tokens, (mask & (weight == 0)).sum(dtype=loss.dtype) / tokens)


def check_correction(correction: str, low: float, high: float | None, one_sided: bool) -> None:
    check_choice("correction", correction, get_args(Correction))
    check_number("low", low, least=0)
    if high is not None:
        check_number("high", high, least=low)
    check_flag("one_sided", one_sided)
    if correction == "none" and (low or high is not None or one_sided):
        raise ValueError("correction is 'none'; expected 'clamp' or 'drop', since low, high or one_sided is given")
