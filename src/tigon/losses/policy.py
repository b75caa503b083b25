"""Policy-gradient losses over per-token log-probabilities. Numbers in comments are arXiv papers."""

import functools
import math
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from tigon.losses.common import (
    checked_constant,
    checked_counts,
    checked_per_token,
    largest_exponent,
    mean,
    token_divisor,
)
from tigon.losses.kl import k3_times_ratio
from tigon.ops.divergence.exact import k3
from tigon.runtime.checks import check_choice, check_flag, check_floats, check_number, check_positive
from tigon.runtime.precision import widen

PolicyKind = Literal["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]
Level = Literal["token", "sequence"]
KINDS, _LEVELS = get_args(PolicyKind), get_args(Level)

_PER_TOKEN = "that of logprobs"
_VESPO_LOG_RANGE = (math.log(1e-8), 20.0)  # as in TRL


class PolicyLoss(NamedTuple):
    """What `policy_loss` returns: three scalars. The last two are means over scored tokens, with no gradient."""

    loss: Tensor
    kl: Tensor | None  # None without `ref_logprobs`
    clip_fraction: Tensor  # the fraction of tokens whose ratio is out of bounds on the side the advantage favours


def policy_loss(
    logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    kind: PolicyKind = "dapo",
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    beta: float = 0.0,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    delta: float | None = None,
    importance_sampling_level: Level = "token",
    use_bias_correction_kl: bool = True,
    bias_correction_level: Level = "token",
    inference_ratio: Tensor | None = None,
    num_items_in_batch: float | Tensor | None = None,
    max_completion_length: int | None = None,
    sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05,
    vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0,
    vespo_k_neg: float = 3.0,
    vespo_lambda_neg: float = 2.0,
) -> PolicyLoss:
    """GRPO and its variants. Options that TRL's `GRPOConfig` has keep its names and defaults.

    Args:
        logprobs: [..., T], floats: the policy's log-probabilities of the sampled tokens. Only these get a gradient.
        advantages: [...] or [..., T], floats: one per sequence or one per token.
        mask: [..., T], any dtype. Tokens count where it is not 0; elsewhere the other inputs may hold anything.
        kind: "grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo" or "vespo". Each ignores the options that it
            does not use.
        old_logprobs: [..., T], floats: those of the policy that sampled. None is on-policy, with a ratio of 1.
        ref_logprobs: [..., T], floats: the reference model's, for the KL.
        beta: The weight of the KL penalty.
        epsilon, epsilon_high: The ratio is clipped to [1 - epsilon, 1 + epsilon_high], and None stands for `epsilon`.
            For "cispo", `epsilon_high` is the bound itself, 5 by default.
        delta: An upper bound on the ratio that holds for negative advantages too.
        importance_sampling_level: "token", or "sequence" for the geometric mean of a sequence's ratios (GSPO).
        use_bias_correction_kl, bias_correction_level: Whether the ratio weights the KL estimate, and at which level.
        inference_ratio: [...] or [..., T], floats: the old policy's probability over the inference engine's.
        num_items_in_batch: For "dapo", "cispo" and "vespo", divides the sum in place of this call's count of tokens.
        max_completion_length: For "dr_grpo", the constant that divides each sequence's sum. It defaults to T.
        sapo_temperature_pos, sapo_temperature_neg: The temperature of SAPO's gate, by the advantage's sign.
        vespo_k_pos, vespo_lambda_pos, vespo_k_neg, vespo_lambda_neg: The constants in VESPO's weight
            `w ** k * exp(lambda * (1 - w))`, by the advantage's sign.

    Returns:
        A `PolicyLoss` of fp32 scalars.
    """
    if num_items_in_batch is not None and not isinstance(num_items_in_batch, Tensor):
        check_number("num_items_in_batch", num_items_in_batch, least=0)
    if max_completion_length is not None:
        check_positive("max_completion_length", max_completion_length)
    terms, kl, clipped = policy_terms(
        logprobs, advantages, mask, kind=kind, old_logprobs=old_logprobs, ref_logprobs=ref_logprobs, beta=beta,
        epsilon=epsilon, epsilon_high=epsilon_high, delta=delta, importance_sampling_level=importance_sampling_level,
        use_bias_correction_kl=use_bias_correction_kl, bias_correction_level=bias_correction_level,
        inference_ratio=inference_ratio, sapo_temperature_pos=sapo_temperature_pos,
        sapo_temperature_neg=sapo_temperature_neg, vespo_k_pos=vespo_k_pos, vespo_lambda_pos=vespo_lambda_pos,
        vespo_k_neg=vespo_k_neg, vespo_lambda_neg=vespo_lambda_neg,
    )  # fmt: skip
    lengths, tokens = mask.bool().sum(-1, keepdim=True).clamp(min=1), mask.bool().sum().clamp(min=1)
    if kind in ("grpo", "sapo"):  # 2402.03300: sequences weigh the same
        loss = mean(terms.sum(-1, keepdim=True) / lengths)
    elif kind == "luspo":  # 2602.05261: a sequence weighs its length
        loss = mean(terms.sum(-1))
    elif kind == "dr_grpo":  # 2503.20783: the divisor is a constant
        loss = mean(terms) if max_completion_length is None else mean(terms.sum(-1)) / max_completion_length
    elif kind == "bnpo" or num_items_in_batch is None:
        loss = terms.sum() / tokens
    else:  # DAPO, 2503.14476: tokens weigh the same throughout the whole batch
        loss = terms.sum() / token_divisor(mask, num_items_in_batch, terms)
    return PolicyLoss(loss, None if kl is None else kl.sum() / tokens, clipped.sum(dtype=loss.dtype) / tokens)


def policy_terms(
    logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    kind: PolicyKind = "dapo",
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    beta: float = 0.0,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    delta: float | None = None,
    importance_sampling_level: Level = "token",
    use_bias_correction_kl: bool = True,
    bias_correction_level: Level = "token",
    inference_ratio: Tensor | None = None,
    sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05,
    vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0,
    vespo_k_neg: float = 3.0,
    vespo_lambda_neg: float = 2.0,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """`policy_loss` before its reduction. Returns each token's loss, KL estimate and clip flag, all 0 if masked."""
    check_floats("logprobs", logprobs, min_axes=1)
    check_choice("kind", kind, KINDS)
    check_choice("importance_sampling_level", importance_sampling_level, _LEVELS)
    check_choice("bias_correction_level", bias_correction_level, _LEVELS)
    check_flag("use_bias_correction_kl", use_bias_correction_kl)
    check_number("beta", beta, least=0)
    if beta and ref_logprobs is None:
        raise ValueError(f"ref_logprobs is None; expected a tensor, since beta is {beta}")
    check_number("epsilon", epsilon, least=0)
    if epsilon_high is None:
        epsilon_high = 5.0 if kind == "cispo" else epsilon
    check_number("epsilon_high", epsilon_high, least=0)
    if delta is not None:
        check_positive("delta", delta)

    # Each input is masked before any product or exponential, so a masked token's terms and slopes are exactly 0.
    mask = checked_counts("mask", mask, logprobs, _PER_TOKEN).bool()
    logprobs = widen(logprobs).where(mask, 0)
    advantages = checked_per_token("advantages", advantages, logprobs).where(mask, 0)
    old = (
        logprobs.detach()
        if old_logprobs is None
        else checked_constant("old_logprobs", old_logprobs, logprobs, _PER_TOKEN)
    )
    if inference_ratio is not None:
        inference_ratio = checked_per_token("inference_ratio", inference_ratio, logprobs)
    lengths = mask.sum(-1, keepdim=True).clamp(min=1)
    token_log_ratio = (logprobs - old).where(mask, 0)

    def at_level(x: Tensor, level: Level) -> Tensor:  # GSPO, 2507.18071: a sequence's ratio is the geometric mean
        return x if level == "token" else x.sum(-1, keepdim=True) / lengths

    log_ratio, largest = at_level(token_log_ratio, importance_sampling_level), largest_exponent(logprobs)
    clipped = None
    if kind == "cispo":  # 2506.13585: REINFORCE, under a truncated weight
        ratio = log_ratio.detach().exp()
        gain, clipped = ratio.clamp(max=epsilon_high) * logprobs, (ratio > epsilon_high) & (advantages > 0)
    elif kind == "sapo":  # 2511.20347: a sigmoid in place of the clip, with slope 1 on policy
        temperature = _by_sign(advantages, "sapo_temperature", sapo_temperature_pos, sapo_temperature_neg)
        gain = (temperature * log_ratio.clamp(max=largest).expm1()).sigmoid() * 4 / temperature
    elif kind == "vespo":
        power = _by_sign(advantages, "vespo_k", vespo_k_pos, vespo_k_neg)
        rate = _by_sign(advantages, "vespo_lambda", vespo_lambda_pos, vespo_lambda_neg)
        gain = _vespo_weight(token_log_ratio.detach(), inference_ratio, mask, power, rate) * logprobs
    else:
        ratio = log_ratio.masked_fill(log_ratio > largest, largest).exp()  # infinity would make a clipped slope NaN
        gain, clipped = _clipped_ratio(ratio, advantages, 1 - epsilon, 1 + epsilon_high, delta)
    if inference_ratio is not None and kind != "vespo":
        gain = gain * inference_ratio.where(mask, 0)
    terms, kl = -advantages * gain, None
    if kind not in ("cispo", "sapo", "vespo") and delta is None:  # undo the cap at `largest` where no clip applied
        terms = terms * (log_ratio - largest).where((log_ratio > largest) & (terms > 0), 0).exp()

    if ref_logprobs is not None:
        gap = (checked_constant("ref_logprobs", ref_logprobs, logprobs, _PER_TOKEN) - logprobs).where(mask, 0)
        if use_bias_correction_kl:  # 2512.02556: the tokens were drawn from the old policy
            pool = None if bias_correction_level == "token" else functools.partial(at_level, level="sequence")
            estimates = k3_times_ratio(logprobs, gap, at_level(token_log_ratio, bias_correction_level), pool)
        else:
            estimates = k3(gap)
        terms = terms + beta * estimates if beta else terms
        kl = estimates.detach()
    return terms, kl, torch.zeros_like(mask) if clipped is None else clipped


def _clipped_ratio(
    ratio: Tensor, advantages: Tensor, low: float, high: float, delta: float | None
) -> tuple[Tensor, Tensor]:
    """PPO's min(ratio * A, clip(ratio) * A) / A, and where it is clipped. `delta` caps the first ratio (2505.07291)."""
    bounded = ratio.clamp(low, high)
    ratio = ratio if delta is None else ratio.clamp(max=delta)
    capped = ratio.detach()
    takes_bounded = advantages * (capped - bounded.detach()) > 0
    # A `delta` below `high` can make the bounded term the smaller one, though the ratio is within its bounds.
    clipped = takes_bounded if delta is None else advantages * (capped - capped.clamp(low, high)) > 0
    return bounded.where(takes_bounded, ratio), clipped


def _vespo_weight(
    log_ratio: Tensor, inference_ratio: Tensor | None, mask: Tensor, power: Tensor, rate: Tensor
) -> Tensor:
    """2602.10693: w^power * exp(rate * (1 - w)), where w is the product of a sequence's ratios."""
    least, most = _VESPO_LOG_RANGE
    log_w: Tensor | float = 0.0
    if inference_ratio is not None:
        mask = mask & (inference_ratio > 0)  # a ratio of 0 leaves its token out
        counted = mask if inference_ratio.shape == mask.shape else mask.any(-1, keepdim=True)
        log_w = inference_ratio.log().clamp(least, most).where(counted, 0).sum(-1, keepdim=True)
    log_w = (log_ratio.clamp(-most, most).where(mask, 0).sum(-1, keepdim=True) + log_w).clamp(least, most)
    return (power * log_w - rate * log_w.expm1()).exp().where(mask, 0)


def _by_sign(advantages: Tensor, name: str, positive: float, negative: float) -> Tensor:
    check_positive(f"{name}_pos", positive)
    check_positive(f"{name}_neg", negative)
    return torch.full_like(advantages, negative).masked_fill(advantages > 0, positive)
