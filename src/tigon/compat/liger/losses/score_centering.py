"""Score centring: `tigon.linear_token_stats` and `tigon.losses.score_centering_loss`."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from tigon.compat.liger.adapting import function_class
from tigon.compat.liger.losses.base import Loss, keeps_options
from tigon.compat.liger.losses.grpo import items_per_process, masked_targets
from tigon.losses.score_centering import check_correction, score_centering_loss
from tigon.ops.token_stats.op import linear_token_stats
from tigon.runtime.checks import check_choice

Result = tuple[Tensor, dict[str, Tensor]]


class ISCorrection(NamedTuple):
    """Bounds the importance weight. A ratio outside [low, high] becomes 0 ("drop") or the nearer bound ("clamp").

    With `sign="ppo"`, only one bound applies, and the advantage's sign picks it.
    """

    low: float = 0.0
    high: float = math.inf
    outside: str = "drop"
    sign: str = "both"

    def check(self) -> "ISCorrection":
        _weighting(self)
        return self


def _weighting(correction: ISCorrection | None) -> dict[str, Any]:
    if correction is None:
        return {}
    if not isinstance(correction, ISCorrection):
        raise TypeError(f"correction is {correction!r}; expected an ISCorrection or None")
    low, high, outside, sign = correction
    check_choice("outside", outside, ("drop", "clamp"))
    check_choice("sign", sign, ("both", "ppo"))
    options: dict[str, Any] = {"low": low, "high": None if high == math.inf else high, "one_sided": sign == "ppo"}
    check_correction(outside, **options)
    return {"correction": outside, **options}


def _score_centering(
    _input: Tensor, weight: Tensor, selected_token_ids: Tensor, attention_mask: Tensor, advantages: Tensor,
    sampler_token_logps: Tensor, sampler_topk_ids: Tensor, sampler_topk_logps: Tensor, bias: Tensor | None = None,
    score_center: bool = True, correction: ISCorrection | None = None, temperature: float = 1.0, eps: float = 1e-6,
    num_items_in_batch: float | Tensor | None = None, chunk_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The loss, and the means of the entropy, of the KL from the sampler, and of whether a token's weight is 0."""
    options = _weighting(correction)
    target = masked_targets("selected_token_ids", selected_token_ids, "attention_mask", attention_mask)
    stats: Any = linear_token_stats(
        _input, weight, target, token_ids=sampler_topk_ids, linear_bias=bias, temperature=temperature
    )
    loss, kl, dropped = score_centering_loss(
        stats.logprobs, stats.token_logprobs, advantages, attention_mask, token_ids=sampler_topk_ids,
        sampler_logprobs=sampler_token_logps, sampler_token_logprobs=sampler_topk_logps, entropy=stats.entropy,
        center=bool(score_center), eps=eps,
        num_items_in_batch=items_per_process("dapo", num_items_in_batch, attention_mask != 0), **options,
    )  # fmt: skip
    return loss, stats.entropy.detach().sum() / attention_mask.count_nonzero().clamp(min=1), kl, dropped


LigerFusedLinearScoreCenteringFunction = function_class("LigerFusedLinearScoreCenteringFunction", _score_centering)


def fused_linear_score_centering(
    _input: Tensor, weight: Tensor, selected_token_ids: Tensor, attention_mask: Tensor, advantages: Tensor,
    sampler_token_logps: Tensor, sampler_topk_ids: Tensor, sampler_topk_logps: Tensor, bias: Tensor | None = None,
    score_center: bool = True, correction: ISCorrection | None = None, temperature: float = 1.0, eps: float = 1e-6,
    num_items_in_batch: float | Tensor | None = None, chunk_size: int | None = None,
) -> Result:  # fmt: skip
    """`tigon.losses.score_centering_loss` of a head, and its metrics by name."""
    loss, entropy, kl, dropped = _score_centering(
        _input, weight, selected_token_ids, attention_mask, advantages, sampler_token_logps, sampler_topk_ids,
        sampler_topk_logps, bias, score_center, correction, temperature, eps, num_items_in_batch,
    )  # fmt: skip
    return loss, {"entropy": entropy, "kl_head": kl, "frac_masked": dropped}


liger_fused_linear_score_centering = fused_linear_score_centering


class LigerFusedLinearScoreCenteringLoss(Loss):
    @keeps_options
    def __init__(
        self, score_center: bool = True, correction: ISCorrection | None = None, temperature: float = 1.0,
        eps: float = 1e-6, chunk_size: int | None = None,
    ) -> None:  # fmt: skip
        _weighting(correction)

    def forward(
        self, _input: Tensor, lin_weight: Tensor, selected_token_ids: Tensor, attention_mask: Tensor,
        advantages: Tensor, sampler_token_logps: Tensor, sampler_topk_ids: Tensor, sampler_topk_logps: Tensor,
        bias: Tensor | None = None, num_items_in_batch: float | Tensor | None = None,
    ) -> Result:  # fmt: skip
        return fused_linear_score_centering(
            _input, lin_weight, selected_token_ids, attention_mask, advantages, sampler_token_logps, sampler_topk_ids,
            sampler_topk_logps, bias, num_items_in_batch=num_items_in_batch, **self._options(),
        )  # fmt: skip
