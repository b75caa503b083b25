"""Cross entropy where each rank of a process group holds an equal shard of the classes, as a plain tensor."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tigon.compat.liger.adapting import function_class
from tigon.compat.liger.losses.base import Loss, keeps_options
from tigon.compat.liger.losses.cross_entropy import scaled_cross_entropy
from tigon.ops.cross_entropy.op import check_logits, cross_entropy
from tigon.ops.linear_loss.op import linear_logprobs
from tigon.ops.token_stats.op import linear_token_stats
from tigon.patching import materialised
from tigon.runtime.checks import check_choice, check_number


def _vocab_parallel(
    vocab_parallel_logits: Tensor, target: Tensor, tp_group: Any, ignore_index: int, label_smoothing: float,
    label_smoothing_formula: str, label_smoothing_mode: str,
) -> Tensor:  # fmt: skip
    """Each token's `tigon.cross_entropy`, with the logits as a DTensor. With no `tp_group` they are whole."""
    check_logits(logits := materialised(vocab_parallel_logits), "vocab_parallel_logits")
    _check_smoothing(label_smoothing, label_smoothing_formula, label_smoothing_mode)
    ranks = 1 if tp_group is None else tp_group.size()
    if label_smoothing and label_smoothing_formula == "megatron":  # it smooths over the other classes only
        classes = logits.shape[-1] * (ranks if label_smoothing_mode == "global" else 1)
        check_number("label_smoothing", label_smoothing, 0, 1 - 1 / classes)
        label_smoothing = min(label_smoothing * classes / (classes - 1), 1.0)
    losses: Any = cross_entropy(
        logits if ranks == 1 else _sharded(logits, tp_group, logits.ndim - 1), target, ignore_index=ignore_index,
        reduction="none", label_smoothing=label_smoothing,
    )  # fmt: skip
    if ranks == 1:
        return losses
    if not label_smoothing or label_smoothing_mode == "global":
        return losses.to_local()
    # Smoothing takes the mean logit off the loss. Here that is the mean of this rank's logits, and not of all.
    own = logits.mean(-1, dtype=losses.dtype).masked_fill(target == ignore_index, 0)
    return losses.to_local() + label_smoothing * (_sharded(own[None], tp_group, 0).full_tensor().mean(0) - own)


def liger_fused_linear_scaled_cross_entropy_tp(
    input: Tensor, weight: Tensor, target: Tensor, tp_group: Any, temperature: float = 1.0, ignore_index: int = -100,
    tiles_per_reduce: int = 1, return_entropy: bool = False, accum_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:  # fmt: skip
    return _scaled(input, weight, target, tp_group, temperature, ignore_index, return_entropy=return_entropy)


def _scaled(
    _input: Tensor, weight: Tensor, target: Tensor, tp_group: Any, temperature: float = 1.0, ignore_index: int = -100,
    tiles_per_reduce: int = 1, return_entropy: bool = False, accum_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:  # fmt: skip
    """Each token's loss, and its entropy if asked for, with the head as a DTensor. No `tp_group` means all ranks."""
    if dist.get_world_size(tp_group) == 1:
        return scaled_cross_entropy(_input, weight, target, temperature, ignore_index, return_entropy=return_entropy)
    head = _sharded(weight, dist.group.WORLD if tp_group is None else tp_group, 0)
    if not return_entropy:
        return 0.0 - linear_logprobs(_input, head, target, ignore_index=ignore_index, temperature=temperature)
    found = linear_token_stats(_input, head, target, ignore_index=ignore_index, temperature=temperature)
    assert found.entropy is not None
    return 0.0 - found.logprobs, found.entropy


LigerVocabParallelCEFunction = function_class("LigerVocabParallelCEFunction", _vocab_parallel)
LigerFusedLinearScaledCrossEntropyTPFunction = function_class("LigerFusedLinearScaledCrossEntropyTPFunction", _scaled)


class LigerVocabParallelCrossEntropy(Loss):
    @keeps_options
    def __init__(
        self, ignore_index: int = -100, label_smoothing: float = 0.0, reduction: str = "none",
        label_smoothing_formula: str = "pytorch", label_smoothing_mode: str = "global",
    ) -> None:  # fmt: skip
        check_choice("reduction", reduction, ("none",))
        _check_smoothing(label_smoothing, label_smoothing_formula, label_smoothing_mode)

    def forward(self, vocab_parallel_logits: Tensor, target: Tensor, tp_group: Any = None) -> Tensor:
        options = self._options()
        check_choice("reduction", options.pop("reduction"), ("none",))
        return _vocab_parallel(vocab_parallel_logits, target, tp_group, **options)


def _check_smoothing(label_smoothing: float, formula: str, mode: str) -> None:
    check_number("label_smoothing", label_smoothing, 0, 1)
    check_choice("label_smoothing_formula", formula, ("pytorch", "megatron"))
    check_choice("label_smoothing_mode", mode, ("global", "partition"))


def _sharded(part: Tensor, group: Any, axis: int) -> Any:
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard  # slow to import

    return DTensor.from_local(part, DeviceMesh.from_group(group, part.device.type), [Shard(axis)], run_check=False)
