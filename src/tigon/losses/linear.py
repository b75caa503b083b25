"""Each loss composed with a linear head, as a training loop would write it. `spec.py` checks and times these.

`hidden` is [sequences, tokens, hidden_size], and a masked token's target is -100. In a batch of pairs, the chosen
sequences come first. Options go to the head if it takes them, and else to the formula.
"""

from typing import Any

import torch
from torch import Tensor

from tigon.losses.distillation import top_k_divergence
from tigon.losses.policy import policy_loss
from tigon.losses.preference import cpo_loss, dpo_loss, kto_loss, orpo_loss, simpo_loss
from tigon.losses.score_centering import score_centering_loss
from tigon.ops.linear_loss.op import linear_logprobs
from tigon.ops.token_stats.op import linear_token_stats

IGNORED = -100
_LOGIT_OPTIONS = ("logit_scale", "softcap", "temperature")


def linear_policy_loss(
    hidden: Tensor, linear_weight: Tensor, target: Tensor, *, with_entropy: bool = False, **options: Any
) -> tuple[Tensor | None, ...]:
    """`with_entropy` appends each token's entropy, as a metric."""
    head, options = _prepare(target, options)
    if not with_entropy:
        return policy_loss(linear_logprobs(hidden, linear_weight, target, **head), mask=target != IGNORED, **options)
    stats = linear_token_stats(hidden, linear_weight, target, stats=("entropy",), **head)
    assert stats.entropy is not None
    return *policy_loss(stats.logprobs, mask=target != IGNORED, **options), stats.entropy.detach()


def linear_score_centering_loss(
    hidden: Tensor, linear_weight: Tensor, target: Tensor, *, token_ids: Tensor, **options: Any
) -> Any:
    head, options = _prepare(target, options)
    stats = linear_token_stats(hidden, linear_weight, target, token_ids=token_ids, **head)
    assert stats.token_logprobs is not None
    options |= {"mask": target != IGNORED, "token_ids": token_ids, "entropy": stats.entropy}
    return score_centering_loss(stats.logprobs, stats.token_logprobs, **options)


def linear_dpo_loss(hidden: Tensor, linear_weight: Tensor, target: Tensor, **options: Any) -> Any:
    head, options = _prepare(target, options)
    ref_chosen, ref_rejected = _halves(options.pop("ref_logprobs").sum(-1))
    pairs = _pairs(hidden, linear_weight, target, head)
    return dpo_loss(**pairs, ref_chosen=ref_chosen, ref_rejected=ref_rejected, **options)


def linear_orpo_loss(hidden: Tensor, linear_weight: Tensor, target: Tensor, **options: Any) -> Any:
    head, options = _prepare(target, options)
    return orpo_loss(**_pairs(hidden, linear_weight, target, head), **options)


def linear_cpo_loss(hidden: Tensor, linear_weight: Tensor, target: Tensor, **options: Any) -> Any:
    head, options = _prepare(target, options)
    return cpo_loss(**_pairs(hidden, linear_weight, target, head), **options)


def linear_simpo_loss(hidden: Tensor, linear_weight: Tensor, target: Tensor, **options: Any) -> Any:
    head, options = _prepare(target, options)
    return simpo_loss(**_pairs(hidden, linear_weight, target, head), **options)


def linear_kto_loss(hidden: Tensor, linear_weight: Tensor, target: Tensor, **options: Any) -> Any:
    head, options = _prepare(target, options)
    sums, ref_sums = linear_logprobs(hidden, linear_weight, target, **head).sum(-1), options.pop("ref_logprobs").sum(-1)
    return kto_loss(sums, ref_sums, lengths=(target != IGNORED).sum(-1), **options)


def linear_top_k_divergence(
    hidden: Tensor, linear_weight: Tensor, target: Tensor, *, token_ids: Tensor, **options: Any
) -> Tensor:
    head, options = _prepare(target, options)
    student = linear_token_stats(hidden, linear_weight, target, stats=(), token_ids=token_ids, **head).token_logprobs
    assert student is not None
    return top_k_divergence(student, token_ids=token_ids, mask=target != IGNORED, **options)


def _prepare(target: Tensor, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits the head's options from the formula's, and turns a reference head into `ref_logprobs`.

    That head runs first, so that its tiles are freed before the policy's logits are kept.
    """
    head = {name: options.pop(name) for name in (*_LOGIT_OPTIONS, "memory_budget") if name in options}
    if "ref_hidden" in options:
        hidden, weight, bias = options.pop("ref_hidden"), options.pop("ref_weight"), options.pop("ref_bias", None)
        with torch.no_grad():
            options["ref_logprobs"] = linear_logprobs(hidden, weight, target, linear_bias=bias, **head)
    return {**head, "linear_bias": options.pop("linear_bias", None)}, options


def _pairs(hidden: Tensor, linear_weight: Tensor, target: Tensor, head: dict[str, Any]) -> dict[str, Any]:
    chosen, rejected = _halves(linear_logprobs(hidden, linear_weight, target, **head).sum(-1))
    lengths = _halves((target != IGNORED).sum(-1))
    return {"chosen": chosen, "rejected": rejected, "chosen_lengths": lengths[0], "rejected_lengths": lengths[1]}


def _halves(x: Tensor) -> tuple[Tensor, ...]:
    return x.view(2, x.shape[0] // 2).unbind()
