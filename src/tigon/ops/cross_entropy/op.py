"""Cross entropy on logits: checks, autograd and the public functions."""

from typing import Any, Literal

import torch
from torch import Tensor

from tigon.ops.cross_entropy import objective, reference
from tigon.ops.cross_entropy.reference import CrossEntropyStats
from tigon.runtime.checks import check_floats
from tigon.runtime.gate import runs_kernels
from tigon.runtime.operator import Values, kernel_operator

Reduction = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy` in fp32, with the classes on the last axis. The logits are left as they are.

    `softcap` first maps the logits to `softcap * tanh(logits / softcap)`. `z_loss` adds that factor times each scored
    token's squared log-sum-exp, which class weights do not affect. A mean over no tokens is 0.
    """
    return _compute(logits, target, weight, ignore_index, reduction, label_smoothing, z_loss, softcap, False)


def cross_entropy_stats(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> CrossEntropyStats:
    """`cross_entropy` with its z-loss term, token accuracy and predicted tokens, from the same pass."""
    return _compute(logits, target, weight, ignore_index, reduction, label_smoothing, z_loss, softcap, True)


def _compute(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
    with_stats: bool,
) -> Any:
    check_floats("logits", logits, min_axes=1)
    classes = logits.shape[-1]
    if classes == 0:
        raise ValueError(f"logits has shape {list(logits.shape)}; expected at least one class on the last axis")
    objective.check_target(target, logits, ignore_index, softcap)
    objective.check_options(logits, classes, weight, reduction, label_smoothing, z_loss)
    if not runs_kernels(logits):
        return (reference.cross_entropy_stats if with_stats else reference.cross_entropy)(
            logits, target, weight=weight, ignore_index=ignore_index, reduction=reduction,
            label_smoothing=label_smoothing, z_loss=z_loss, softcap=softcap,
        )  # fmt: skip

    indices = objective.class_indices(target, classes, ignore_index)
    weight = None if weight is None else weight.float().contiguous()
    coefficients = objective.coefficients_for(
        indices, classes, weight, reduction, label_smoothing, z_loss, torch.float32
    )
    cap = None if softcap is None else float(softcap)
    summed = reduction != "none"
    loss, sums, predicted = _forward(
        logits, indices, coefficients, weight, label_smoothing > 0, cap, summed, with_stats
    )
    return objective.result(loss, sums, predicted, coefficients, indices, target.shape, summed)


@kernel_operator("cross_entropy", "tigon.ops.cross_entropy.kernels:forward")
def _forward(
    logits: Tensor,
    target: Tensor,
    coefficients: Tensor,
    class_weight: Tensor | None,
    smoothed: bool,
    softcap: float | None,
    summed: bool,
    predict: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    loss = coefficients.new_empty(() if summed else target.shape)
    return loss, torch.empty_like(coefficients), torch.empty_like(target) if predict else None


@kernel_operator("cross_entropy_backward", "tigon.ops.cross_entropy.kernels:backward")
def _backward(
    d_loss: Tensor,
    logits: Tensor,
    target: Tensor,
    coefficients: Tensor,
    class_weight: Tensor | None,
    sums: Tensor,
    smoothed: bool,
    softcap: float | None,
) -> Tensor:
    return logits.new_empty(logits.shape)


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    ctx.options = inputs[4:6]
    ctx.mark_non_differentiable(outputs[1])
    ctx.save_for_backward(*inputs[:4], outputs[1])


def _gradients(ctx: Any, d_loss: Tensor, *_: None) -> Values:
    return (_backward(d_loss, *ctx.saved_tensors, *ctx.options),)


_forward.differentiate(_save, _gradients)
