"""Liger's modules for Megatron-Core's layer specs. They need no Megatron themselves."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tigon.compat.liger.losses.parallel import LigerVocabParallelCrossEntropy
from tigon.ops.gated.op import swiglu
from tigon.ops.norm.op import rms_norm
from tigon.runtime.checks import check_choice, check_integers

__all__ = ["LigerMegatronCrossEntropy", "LigerMegatronRMSNorm", "LigerMegatronSwiGLU"]


class LigerMegatronRMSNorm(nn.Module):
    """`tigon.rms_norm` of [..., hidden_size]. It rounds once, to the input's dtype, as Megatron's own norms do."""

    returns_residual = False

    def __init__(
        self, config: Any, hidden_size: int | Sequence[int], eps: float = 1e-5, persist_layer_norm: bool = False,
        zero_centered_gamma: bool = False, normalization: str = "RMSNorm",
    ) -> None:  # fmt: skip
        super().__init__()
        check_choice("config.normalization", getattr(config, "normalization", "RMSNorm"), ("RMSNorm",))
        self.config, self.eps = config, eps
        self.zero_centered_gamma = zero_centered_gamma or getattr(config, "layernorm_zero_centered_gamma", False)
        self.weight = nn.Parameter(torch.empty(hidden_size))
        self.hidden_size = self.weight.shape
        if len(self.hidden_size) != 1:
            raise ValueError(f"hidden_size is {hidden_size}; expected the size of one axis")
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Also sets Megatron's attributes on the weight, since leaving the meta device makes it a new object."""
        nn.init.constant_(self.weight, 0 if self.zero_centered_gamma else 1)
        # `sequence_parallel` makes Megatron sum the ranks' gradients, and `is_rmsnorm_weight` picks the weight decay.
        is_split = getattr(self.config, "sequence_parallel", False)
        vars(self.weight).update(sequence_parallel=is_split, is_rmsnorm_weight=True)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, eps=self.eps, offset=float(self.zero_centered_gamma))

    def extra_repr(self) -> str:
        return f"{tuple(self.hidden_size)}, eps={self.eps}, zero_centered_gamma={self.zero_centered_gamma}"


class LigerMegatronCrossEntropy(LigerVocabParallelCrossEntropy):
    """Each token's loss, from this rank's logits [..., classes / ranks], with Megatron's label smoothing."""

    def __init__(
        self, ignore_index: int = -100, label_smoothing: float = 0.0, reduction: str = "none",
        label_smoothing_formula: str = "megatron", label_smoothing_mode: str = "partition",
    ) -> None:  # fmt: skip
        super().__init__(ignore_index, label_smoothing, reduction, label_smoothing_formula, label_smoothing_mode)

    def forward(self, vocab_parallel_logits: Tensor, target: Tensor, tp_group: Any = None) -> Tensor:
        """Any negative target is ignored: Megatron's BERT and T5 pad with -1, and mask the loss afterwards."""
        check_integers("target", target, target)
        target = target.long().masked_fill(target < 0, self._options()["ignore_index"])
        return super().forward(vocab_parallel_logits, target, tp_group)


class LigerMegatronSwiGLU(nn.Module):
    """`tigon.swiglu` of [..., 2 * width], as Megatron's `bias_swiglu_impl`. `fallback_impl` gets all other calls."""

    def __init__(self, fallback_impl: Callable[..., Tensor] | None = None, in_place: bool = False) -> None:
        super().__init__()
        self.fallback_impl, self.in_place = fallback_impl, in_place

    def forward(
        self, input: Tensor, bias: Tensor | None = None, fp8_input_store: bool = False, cpu_offload_input: bool = False
    ) -> Tensor:
        if self.fallback_impl is not None and (bias is not None or fp8_input_store or cpu_offload_input):
            return self.fallback_impl(input, bias, fp8_input_store, cpu_offload_input)
        if fp8_input_store or cpu_offload_input:
            name = "fp8_input_store" if fp8_input_store else "cpu_offload_input"
            raise RuntimeError(f"{name} is true, which needs a fallback_impl, such as Megatron's bias_swiglu_impl")
        return swiglu(input if bias is None else input + bias)
