"""Cross entropy, on logits and on a linear head."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tigon.compat.liger.adapting import REPLACED, function_class
from tigon.compat.liger.losses.base import Loss, detached, keeps_options
from tigon.ops.cross_entropy.op import Reduction, cross_entropy, cross_entropy_stats
from tigon.ops.cross_entropy.reference import CrossEntropyStats
from tigon.ops.linear_loss.op import linear_cross_entropy, linear_cross_entropy_stats
from tigon.ops.token_stats.op import linear_token_stats
from tigon.patching import materialised
from tigon.runtime.checks import check_choice

Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


@dataclass
class CrossEntropyOutput:
    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


def _on_logits(
    _input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int = -100, lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0, reduction: Reduction = "mean", softcap: float | None = None,
    return_z_loss: bool = False, return_token_accuracy: bool = False, return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None, in_place: bool = False,
) -> Results:  # fmt: skip
    """`tigon.cross_entropy`. The loss has the logits' dtype, unless `loss_dtype` is fp32."""
    _check_loss_dtype(loss_dtype)
    wanted = return_z_loss, return_token_accuracy, return_predicted_tokens
    found = (cross_entropy_stats if any(wanted) else cross_entropy)(
        materialised(_input), target, weight=detached(weight), ignore_index=ignore_index, reduction=reduction,
        label_smoothing=label_smoothing, z_loss=lse_square_scale, softcap=softcap,
    )  # fmt: skip
    dtype = loss_dtype or _input.dtype
    loss, *by_products = _results(found, target, dtype, *wanted)
    return loss.to(dtype), by_products[0], by_products[1], by_products[2]


def _on_head(
    _input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, ce_weight: Tensor | None = None,
    ignore_index: int = -100, lse_square_scale: float = 0.0, label_smoothing: float = 0.0,
    reduction: Reduction = "mean", softcap: float | None = None, return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None, use_token_scaling: bool = False, return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False, ce_impl: str | None = None, ce_mode: str | None = None,
    chunk_mem_const: int = 1,
) -> Results:  # fmt: skip
    """`tigon.linear_cross_entropy`. The loss is fp32, and the z-loss has the dtype of `_input`."""
    wanted = return_z_loss, return_token_accuracy, return_predicted_tokens
    found = (linear_cross_entropy_stats if any(wanted) else linear_cross_entropy)(
        _input, weight, target, linear_bias=bias, weight=detached(ce_weight), ignore_index=ignore_index,
        reduction=reduction, label_smoothing=label_smoothing, z_loss=lse_square_scale, softcap=softcap,
        scale_by_probability=bool(use_token_scaling),
    )  # fmt: skip
    return _results(found, target, _input.dtype, *wanted)


def scaled_cross_entropy(
    _input: Tensor, weight: Tensor, target: Tensor, temperature: float = 1.0, ignore_index: int = -100,
    m_tiles_per_cluster: int = 1, return_entropy: bool = False, selected_token_ids: Tensor | None = None,
    accum_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:  # fmt: skip
    """`tigon.linear_token_stats`: each token's loss and, if asked for, its entropy and the selected ids' logprobs."""
    if isinstance(selected_token_ids, Tensor) and selected_token_ids.ndim == 1:
        selected_token_ids = selected_token_ids.expand(*target.shape, -1)
    found = linear_token_stats(
        _input, weight, target, stats=("entropy",) if return_entropy else (), token_ids=selected_token_ids,
        ignore_index=ignore_index, temperature=temperature,
    )  # fmt: skip
    loss, others = 0.0 - found.logprobs, [x for x in (found.entropy, found.token_logprobs) if x is not None]
    return (loss, *others) if others else loss


LigerCrossEntropyFunction = function_class("LigerCrossEntropyFunction", _on_logits)
LigerFusedLinearCrossEntropyFunction = function_class("LigerFusedLinearCrossEntropyFunction", _on_head)
LigerFusedLinearScaledCrossEntropyFunction = function_class(
    "LigerFusedLinearScaledCrossEntropyFunction", scaled_cross_entropy
)


def liger_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, size_average: bool | None = None,
    ignore_index: int = -100, reduce: bool | None = None, reduction: Reduction = "mean", label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0, softcap: float | None = None, return_z_loss: bool = False,
    return_token_accuracy: bool = False, return_predicted_tokens: bool = False, loss_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Tensor | CrossEntropyOutput:  # fmt: skip
    """As in Liger, `size_average` and `reduce` are ignored."""
    return _output(_on_logits(
        input, target, weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap, return_z_loss,
        return_token_accuracy, return_predicted_tokens, loss_dtype,
    ))  # fmt: skip


def liger_fused_linear_cross_entropy(
    input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, ce_weight: Tensor | None = None,
    ignore_index: int = -100, lse_square_scale: float = 0.0, label_smoothing: float = 0.0,
    reduction: Reduction = "mean", softcap: float | None = None, return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None, use_token_scaling: bool = False, return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False, chunk_mem_const: int = 1,
) -> Tensor | CrossEntropyOutput:  # fmt: skip
    return _output(_on_head(
        input, weight, target, bias, ce_weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap,
        return_z_loss, accum_dtype, use_token_scaling, return_token_accuracy, return_predicted_tokens,
    ))  # fmt: skip


class LigerCrossEntropyLoss(Loss):
    @keeps_options
    def __init__(
        self, weight: Tensor | None = None, ignore_index: int = -100, lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0, reduction: Reduction = "mean", softcap: float | None = None,
        return_z_loss: bool = False, return_token_accuracy: bool = False, return_predicted_tokens: bool = False,
        loss_dtype: torch.dtype | None = None, in_place: bool = False,
    ) -> None:  # fmt: skip
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        _check_loss_dtype(loss_dtype)

    def forward(self, _input: Tensor, target: Tensor) -> Tensor | CrossEntropyOutput:
        return _output(_on_logits(_input, target, **self._options()))


class LigerFusedLinearCrossEntropyLoss(Loss):
    @keeps_options
    def __init__(
        self, ce_weight: Tensor | None = None, ignore_index: int = -100, lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0, reduction: Reduction = "mean", softcap: float | None = None,
        return_z_loss: bool = False, accum_dtype: torch.dtype | None = None, use_token_scaling: bool = False,
        return_token_accuracy: bool = False, return_predicted_tokens: bool = False,
    ) -> None:  # fmt: skip
        check_choice("reduction", reduction, ("mean", "sum", "none"))

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor | CrossEntropyOutput:
        return _output(_on_head(_input, lin_weight, target, bias, **self._options()))


_HEAD_OPTIONS = tuple(inspect.signature(liger_fused_linear_cross_entropy).parameters)


def fused_cross_entropy() -> Callable[..., Any]:
    """The function that a model's fused loss calls. A program may replace it to set an option, as axolotl does."""
    return REPLACED.get("liger_fused_linear_cross_entropy", liger_fused_linear_cross_entropy)


def LigerForCausalLMLoss(
    hidden_states: Tensor, lm_head_weight: Tensor, labels: Tensor, hidden_size: int,
    num_items_in_batch: int | Tensor | None = None, ignore_index: int = -100, shift_labels: Tensor | None = None,
    final_logit_softcapping: float | None = None, return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False, **kwargs: Any,
) -> Tensor | CrossEntropyOutput:  # fmt: skip
    """The next-token loss. A model hands on all its keywords, of which only the fused cross entropy's are taken."""
    target = next_tokens(labels, shift_labels, ignore_index).to(hidden_states.device)
    return fixed_fused_linear_cross_entropy(
        hidden_states.reshape(-1, hidden_size), lm_head_weight, target,
        num_items_in_batch, ignore_index, final_logit_softcapping, return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens, **{k: v for k, v in kwargs.items() if k in _HEAD_OPTIONS},
    )  # fmt: skip


def fixed_fused_linear_cross_entropy(
    hidden_states: Tensor, lm_head_weight: Tensor, target: Tensor, num_items_in_batch: int | Tensor | None = None,
    ignore_index: int = -100, final_logit_softcapping: float | None = None, accum_dtype: torch.dtype | None = None,
    return_token_accuracy: bool = False, return_predicted_tokens: bool = False, **kwargs: Any,
) -> Tensor | CrossEntropyOutput:  # fmt: skip
    """The summed loss divided by `num_items_in_batch`, or else by this call's count of scored tokens."""
    found = fused_cross_entropy()(
        hidden_states, lm_head_weight, target, ignore_index=ignore_index, softcap=final_logit_softcapping,
        reduction="mean" if num_items_in_batch is None else "sum", return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens, **kwargs,
    )  # fmt: skip
    loss, _, accuracy, predicted = unpack_cross_entropy_result(found)
    return _output((divide_by_items(loss, num_items_in_batch), None, accuracy, predicted))


def next_tokens(labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> Tensor:
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return shift_labels.flatten()


def divide_by_items(loss: Tensor, count: int | Tensor | None) -> Tensor:
    """`loss / count`, where a mean over no tokens is 0."""
    if count is None:
        return loss
    count = count.to(loss.device) if isinstance(count, Tensor) else count
    return loss / (count + (count == 0))


def unpack_cross_entropy_result(result: Any) -> tuple[Any, ...]:
    """The loss, z-loss, accuracy and predicted tokens of any form of result, with None for what it lacks."""
    if isinstance(result, CrossEntropyOutput):
        return result.loss, result.z_loss, result.token_accuracy, result.predicted_tokens
    return (*(result if isinstance(result, tuple) else (result,)), None, None, None)[:4]


def _results(
    found: Tensor | CrossEntropyStats, target: Tensor, z_dtype: torch.dtype, z_loss: bool, accuracy: bool, tokens: bool
) -> Results:
    if isinstance(found, Tensor):
        return found, None, None, None
    right = found.accuracy
    if accuracy and found.loss.ndim:  # unreduced, as the loss is. An ignored token is predicted as -1.
        right = ((found.predicted == target) & (found.predicted >= 0)).to(right.dtype)
    z_term = found.z_loss.to(z_dtype) if z_loss else None
    return found.loss, z_term, right if accuracy else None, found.predicted if tokens else None


def _output(results: Results) -> Tensor | CrossEntropyOutput:
    return results[0] if all(x is None for x in results[1:]) else CrossEntropyOutput(*results)


def _check_loss_dtype(loss_dtype: torch.dtype | None) -> None:
    if loss_dtype not in (None, torch.float32):
        raise ValueError(f"loss_dtype is {loss_dtype}; expected torch.float32, or None for the logits' dtype")
