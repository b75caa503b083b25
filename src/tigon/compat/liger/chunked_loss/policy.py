"""GRPO and its variants: `tigon.linear_logprobs` and `tigon.losses.policy_loss`."""

from torch import Tensor

from tigon.compat.heads import cast_to_hidden
from tigon.compat.liger.chunked_loss.chunk_loop import Result
from tigon.compat.liger.chunked_loss.preference import reference_logprobs
from tigon.compat.liger.losses.base import Loss, keeps_options
from tigon.compat.liger.losses.grpo import (
    check_binary,
    check_completion_length,
    check_kind,
    items_per_process,
    masked_targets,
)
from tigon.losses.policy import Level, PolicyKind, policy_loss
from tigon.ops.linear_loss.op import linear_logprobs


def liger_fused_linear_grpo(
    _input: Tensor, weight: Tensor, selected_token_ids: Tensor, attention_mask: Tensor, advantages: Tensor,
    bias: Tensor | None = None, ref_per_token_logps: Tensor | None = None, old_per_token_logps: Tensor | None = None,
    ref_input: Tensor | None = None, ref_weight: Tensor | None = None, ref_bias: Tensor | None = None,
    beta: float = 0.04, epsilon_low: float = 0.2, epsilon_high: float = 0.2, loss_type: PolicyKind = "dapo",
    max_completion_length: int | None = None, importance_sampling_level: Level = "token",
    sapo_temperature_pos: float = 1.0, sapo_temperature_neg: float = 1.05, temperature: float = 1.0,
    compiled: bool = True, use_ref_model: bool = True, chunk_size: int = 1, vllm_is_ratio: Tensor | None = None,
    delta: float | None = None, use_bias_correction_kl: bool = False, vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0, vespo_k_neg: float = 3.0, vespo_lambda_neg: float = 2.0,
    num_items_in_batch: float | Tensor | None = None,
) -> Result:  # fmt: skip
    """`tigon.losses.policy_loss`. The metrics are the KL, unless `beta` is 0, and the share of clipped tokens."""
    check_kind(loss_type, importance_sampling_level)
    check_completion_length(loss_type, max_completion_length)
    target = masked_targets("selected_token_ids", selected_token_ids, "attention_mask", attention_mask)
    check_binary("attention_mask", attention_mask)
    ref, weight = ref_per_token_logps, cast_to_hidden(weight, _input)
    if beta and use_ref_model and ref is None:
        ref_weight = cast_to_hidden(ref_weight, ref_input)
        ref = reference_logprobs(ref_input, ref_weight, ref_bias, target, temperature=temperature)
    logprobs = linear_logprobs(_input, weight, target, linear_bias=bias, temperature=temperature)
    if not use_ref_model:  # the policy is then its own reference, and the KL is 0
        ref = logprobs
    loss, kl, clip_fraction = policy_loss(
        logprobs, advantages, attention_mask, kind=loss_type, old_logprobs=old_per_token_logps, beta=beta,
        ref_logprobs=ref if beta else None, epsilon=epsilon_low,
        epsilon_high=epsilon_high, delta=delta, importance_sampling_level=importance_sampling_level,
        use_bias_correction_kl=bool(use_bias_correction_kl), bias_correction_level=importance_sampling_level,
        inference_ratio=vllm_is_ratio, max_completion_length=max_completion_length,
        num_items_in_batch=items_per_process(loss_type, num_items_in_batch, attention_mask),
        sapo_temperature_pos=sapo_temperature_pos, sapo_temperature_neg=sapo_temperature_neg, vespo_k_pos=vespo_k_pos,
        vespo_lambda_pos=vespo_lambda_pos, vespo_k_neg=vespo_k_neg, vespo_lambda_neg=vespo_lambda_neg,
    )  # fmt: skip
    return loss, (clip_fraction,) if kl is None else (kl, clip_fraction)


class LigerFusedLinearGRPOLoss(Loss):
    @keeps_options
    def __init__(
        self, beta: float = 0.04, compiled: bool = True, use_ref_model: bool = True, chunk_size: int = 1,
        epsilon_low: float = 0.2, epsilon_high: float = 0.2, loss_type: str = "dapo",
        max_completion_length: int | None = None, importance_sampling_level: str = "token",
        sapo_temperature_pos: float = 1.0, sapo_temperature_neg: float = 1.05, temperature: float = 1.0,
        delta: float | None = None, use_bias_correction_kl: bool = False, vespo_k_pos: float = 2.0,
        vespo_lambda_pos: float = 3.0, vespo_k_neg: float = 3.0, vespo_lambda_neg: float = 2.0,
    ) -> None:  # fmt: skip
        check_kind(loss_type, importance_sampling_level)

    def forward(
        self, _input: Tensor, lin_weight: Tensor, selected_token_ids: Tensor, attention_mask: Tensor,
        advantages: Tensor, bias: Tensor | None = None, ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None, ref_input: Tensor | None = None, ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None, vllm_is_ratio: Tensor | None = None,
        num_items_in_batch: float | Tensor | None = None,
    ) -> Result:  # fmt: skip
        return liger_fused_linear_grpo(
            _input, lin_weight, selected_token_ids, attention_mask, advantages, bias, ref_per_token_logps,
            old_per_token_logps, ref_input, ref_weight, ref_bias, vllm_is_ratio=vllm_is_ratio,
            num_items_in_batch=num_items_in_batch, **self._options(),
        )  # fmt: skip
