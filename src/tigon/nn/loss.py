"""A head and its loss, as one module."""

import torch
from torch import Tensor, nn

from tigon.ops.cross_entropy.op import Reduction
from tigon.ops.linear_loss.op import linear_cross_entropy


class LinearCrossEntropyLoss(nn.Module):
    """A linear head and its cross entropy, on `tigon.linear_cross_entropy`.

    The head is `self.linear`, which may be tied to an embedding or replaced by another `nn.Linear`. Only its weight and
    bias are read: it is never called.

    Args:
        in_features, num_classes: The head's weight is [num_classes, in_features].
        bias, device, dtype: As in `nn.Linear`.
        weight: [num_classes], floats: a constant weight for each class. It is not the head's weight.
        reduction, ignore_index, label_smoothing, z_loss, softcap: As in `tigon.cross_entropy`.
        logit_scale, memory_budget, scale_by_probability: As in `tigon.linear_cross_entropy`.

    Returns:
        When called on floats of [..., in_features] and integer targets of [...], an fp32 scalar, or [...] with
        `reduction="none"`.
    """

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: Reduction = "mean",
        weight: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        logit_scale: float = 1.0,
        memory_budget: int | None = None,
        scale_by_probability: bool = False,
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.register_buffer("weight", weight)
        self.reduction, self.ignore_index, self.label_smoothing = reduction, ignore_index, label_smoothing
        self.z_loss, self.softcap, self.logit_scale, self.memory_budget = z_loss, softcap, logit_scale, memory_budget
        self.scale_by_probability = scale_by_probability

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if type(self.linear).forward is not nn.Linear.forward:  # an adapter around it would be silently skipped
            raise TypeError(f"linear is a {type(self.linear).__qualname__}; expected a plain torch.nn.Linear")
        # Pruning and the hook forms of weight_norm and spectral_norm refresh a plain attribute before each call.
        if self.linear._forward_pre_hooks and ("weight" in self.linear.__dict__ or "bias" in self.linear.__dict__):
            raise TypeError("linear has a weight or bias that a hook computes; expected torch.nn.utils.parametrize")
        return linear_cross_entropy(
            input, self.linear.weight, target, linear_bias=self.linear.bias, logit_scale=self.logit_scale,
            memory_budget=self.memory_budget, weight=self.weight, ignore_index=self.ignore_index,
            reduction=self.reduction, label_smoothing=self.label_smoothing, z_loss=self.z_loss, softcap=self.softcap,
            scale_by_probability=self.scale_by_probability,
        )  # fmt: skip
