"""The policy losses on logits, and what the chunked form shares with them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tigon.compat.liger.adapting import function_class
from tigon.losses import policy
from tigon.ops.token_stats.op import token_stats
from tigon.patching import materialised
from tigon.runtime.checks import check_choice, check_integers, check_shape

_IGNORED = -100
_UNCLIPPED = ("cispo", "sapo", "vespo")


def check_kind(loss_type: str, importance_sampling_level: str) -> None:
    check_choice("loss_type", loss_type, policy.KINDS)
    if loss_type in _UNCLIPPED and importance_sampling_level != "token":
        level = importance_sampling_level
        raise ValueError(f"importance_sampling_level is {level!r}; expected 'token' with loss_type {loss_type!r}")


def check_completion_length(loss_type: str, max_completion_length: int | None) -> None:
    if loss_type == "dr_grpo" and max_completion_length is None:
        raise ValueError("max_completion_length is None; expected a number, since loss_type is 'dr_grpo'")


def masked_targets(ids_name: str, ids: Tensor, mask_name: str, mask: Tensor | None) -> Tensor:
    """The ids, with masked tokens ignored, so that they cost no work."""
    check_integers(ids_name, ids, ids)
    if mask is None:
        return ids
    check_shape(mask_name, mask, ids.shape, f"as {ids_name} has")
    return ids.long().masked_fill(mask == 0, _IGNORED)


def check_binary(name: str, mask: Tensor) -> None:
    """Liger's GRPO would weigh a token by any other value, and `policy_loss` would only select it."""
    if mask.dtype == torch.bool:
        return
    is_binary = ((mask == 0) | (mask == 1)).all()
    complaint = f"{name} has values other than 0 and 1; weigh tokens by their advantages instead"
    if not mask.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(is_binary, complaint)
    elif not is_binary:
        raise ValueError(complaint)


def items_per_process(loss_type: str, num_items_in_batch: float | Tensor | None, mask: Tensor) -> float | Tensor | None:
    """One process's share of the batch's tokens, which `policy_loss` takes. Liger's count is over all processes."""
    if loss_type not in ("dapo", "cispo", "vespo") or not (dist.is_available() and dist.is_initialized()):
        return num_items_in_batch
    if num_items_in_batch is None:
        num_items_in_batch = mask.sum(dtype=torch.float32)
        dist.all_reduce(num_items_in_batch)
    return num_items_in_batch / dist.get_world_size()


@torch.no_grad()
def fused_selective_log_softmax(
    logits: Tensor, input_ids: Tensor, temperature: float = 0.9, mask: Tensor | None = None
) -> Tensor:
    """The log-probabilities of the last ids, under the logits of all positions but the last."""
    start = input_ids.shape[1] - (logits.shape[1] - 1)
    mask = None if mask is None else mask[:, mask.shape[1] - (logits.shape[1] - 1) :]
    return _logprobs(logits, masked_targets("input_ids", input_ids[:, start:], "mask", mask), temperature)


def triton_grpo_loss(
    logits: Tensor, old_logp: Tensor | None, ref_logp: Tensor | None, completion_ids: Tensor, advantages: Tensor,
    completion_mask: Tensor | None = None, temperature: float = 0.9, beta: float = 0.04, eps_low: float = 0.2,
    eps_high: float = 0.4, inplace: bool = True, loss_type: str = "dapo", max_completion_length: int | None = None,
    importance_sampling_level: str = "token", reduce: bool = False, sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05, vllm_is_ratio: Tensor | None = None, delta: float | None = None,
    use_bias_correction_kl: bool = False, num_items_in_batch: float | Tensor | None = None, vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0, vespo_k_neg: float = 3.0, vespo_lambda_neg: float = 2.0,
) -> tuple[Any, ...]:  # fmt: skip
    """Each token's loss, KL and whether it is clipped; or with `reduce`, the loss and a list of the metrics."""
    loss, kl, clipped = _compute(
        logits, old_logp, ref_logp, completion_ids, advantages, completion_mask, temperature=temperature, beta=beta,
        eps_low=eps_low, eps_high=eps_high, kind=loss_type, max_length=max_completion_length, reduce=reduce,
        level=importance_sampling_level, inference_ratio=vllm_is_ratio, delta=delta, items=num_items_in_batch,
        vespo_weights=None, sapo_temperature_pos=sapo_temperature_pos, sapo_temperature_neg=sapo_temperature_neg,
        use_bias_correction_kl=bool(use_bias_correction_kl), vespo_k_pos=vespo_k_pos, vespo_lambda_pos=vespo_lambda_pos,
        vespo_k_neg=vespo_k_neg, vespo_lambda_neg=vespo_lambda_neg,
    )  # fmt: skip
    return (loss, [clipped] if kl is None else [kl, clipped]) if reduce else (loss, kl, clipped)


def _grpo(
    logits: Tensor, old_logp: Tensor | None, ref_logp: Tensor | None, completion_ids: Tensor, advantages: Tensor,
    completion_mask: Tensor | None, temperature: float, beta: float, eps_low: float, eps_high: float, inplace: bool,
    loss_type: str = "grpo", max_completion_length: int | None = None, reduce: bool = True,
    importance_sampling_level: str = "token", sapo_temperature_pos: float = 1.0, sapo_temperature_neg: float = 1.05,
    vllm_is_ratio: Tensor | None = None, delta: float | None = None, use_bias_correction_kl: bool = False,
    num_items_in_batch: float | Tensor | None = None, phi_seq: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
    """`tigon.token_stats` and `tigon.losses.policy_loss`. VESPO takes each sequence's weight from `phi_seq`."""
    if loss_type == "vespo" and phi_seq is None:
        raise ValueError("phi_seq is None; expected each sequence's weight, since loss_type is 'vespo'")
    return _compute(
        logits, old_logp, ref_logp, completion_ids, advantages, completion_mask, temperature=temperature, beta=beta,
        eps_low=eps_low, eps_high=eps_high, kind=loss_type, max_length=max_completion_length, reduce=reduce,
        level=importance_sampling_level, inference_ratio=vllm_is_ratio, delta=delta, items=num_items_in_batch,
        vespo_weights=phi_seq if loss_type == "vespo" else None, sapo_temperature_pos=sapo_temperature_pos,
        sapo_temperature_neg=sapo_temperature_neg, use_bias_correction_kl=bool(use_bias_correction_kl),
    )  # fmt: skip


GrpoLossFunction = function_class("GrpoLossFunction", _grpo)


def _compute(
    logits: Tensor, old: Tensor | None, ref: Tensor | None, ids: Tensor, advantages: Tensor, mask: Tensor | None, *,
    temperature: float, beta: float, eps_low: float, eps_high: float, kind: str, max_length: int | None, reduce: bool,
    level: str, inference_ratio: Tensor | None, delta: float | None, items: float | Tensor | None,
    vespo_weights: Tensor | None, **options: Any,
) -> tuple[Tensor, Tensor | None, Tensor]:  # fmt: skip
    check_kind(kind, level)
    if delta is not None and kind in _UNCLIPPED:
        raise ValueError(f"delta is {delta}; expected None with loss_type {kind!r}, which has no two-sided clip")
    logprobs = _logprobs(logits, masked_targets("completion_ids", ids, "completion_mask", mask), temperature)
    mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
    check_binary("completion_mask", mask)
    options |= {"kind": kind, "epsilon": eps_low, "epsilon_high": eps_high, "delta": delta}
    options |= {"importance_sampling_level": level, "bias_correction_level": level}
    if reduce:
        options |= {"max_completion_length": max_length, "num_items_in_batch": items_per_process(kind, items, mask)}
    formula: Any = policy.policy_loss if reduce else policy.policy_terms
    penalty = {"old_logprobs": old, "ref_logprobs": ref if beta else None, "beta": beta}
    if vespo_weights is None:
        loss, kl, clipped = formula(logprobs, advantages, mask, inference_ratio=inference_ratio, **penalty, **options)
    else:
        # The given weights scale the advantages of an on-policy call, where VESPO's own weight is 1. A second call,
        # with no advantages, gives the KL penalty alone.
        policy_term = formula(logprobs, advantages * vespo_weights.reshape(advantages.shape), mask, **options)[0]
        loss, kl, clipped = formula(logprobs, torch.zeros_like(advantages), mask, **penalty, **options)
        loss = loss + policy_term
    return loss, kl, clipped.to(loss.dtype)


def _logprobs(logits: Tensor, target: Tensor, temperature: float) -> Tensor:
    """The targets' log-probabilities. The last position is ignored, since slicing it off would copy the logits."""
    logits, target = materialised(logits), torch.nn.functional.pad(target.long(), (0, 1), value=_IGNORED)
    check_shape("logits", logits, (*target.shape, logits.shape[-1]), "one position more than there are ids")
    return token_stats(logits, target, stats=(), temperature=temperature).logprobs[..., :-1].contiguous()
