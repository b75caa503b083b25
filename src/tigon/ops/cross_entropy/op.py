"""Cross entropy on logits: checks, autograd and the public functions."""

from typing import Any, Literal

import torch
from torch import Tensor

from tigon.ops.cross_entropy import collectives, objective, reference, targets
from tigon.ops.cross_entropy.reference import CrossEntropyStats
from tigon.runtime.checks import check_floats
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import Values, kernel_operator, refuse_second_order
from tigon.runtime.sharding import any_dtensor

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
    """`F.cross_entropy`, computed in fp32, with the classes on the last axis. It does not modify the logits.

    Args:
        logits: [..., classes], floats.
        target: [...], integers: each token's class, or `ignore_index`.
        weight: [classes], floats: a constant weight for each class.
        ignore_index: Tokens with this target get no loss and no gradient.
        reduction: "mean", "sum" or "none". A mean over no tokens is 0.
        label_smoothing: From 0 to 1, as in `F.cross_entropy`.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` for each scored token. Class weights do not affect it.
        softcap: First maps the logits to `softcap * tanh(logits / softcap)`.

    Returns:
        A scalar, or [...] with `reduction="none"`. It is fp32, or float64 for float64 logits.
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
    """`cross_entropy` with its z-loss term, token accuracy and predicted tokens, from the same pass.

    Args:
        logits: [..., classes], floats.
        target: [...], integers: each token's class, or `ignore_index`.
        weight: [classes], floats: a constant weight for each class.
        ignore_index, reduction, label_smoothing, z_loss, softcap: As in `cross_entropy`.

    Returns:
        A `CrossEntropyStats`. `loss` and `z_loss` are fp32 scalars, or [...] with `reduction="none"`. `accuracy` is an
        fp32 scalar, and `predicted` is int64 [...].
    """
    return _compute(logits, target, weight, ignore_index, reduction, label_smoothing, z_loss, softcap, True)


def check_logits(logits: Tensor, name: str = "logits") -> None:
    check_floats(name, logits, min_axes=1)
    if logits.shape[-1] == 0:
        raise ValueError(f"{name} has shape {list(logits.shape)}; expected at least one class on the last axis")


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
    check_logits(logits)
    objective.check_target(target, logits, ignore_index, softcap)
    objective.check_options(logits, logits.shape[-1], weight, reduction, label_smoothing, z_loss)
    options: Values = (ignore_index, label_smoothing, z_loss, softcap, with_stats)
    if not any_dtensor(logits, target, weight):
        return _run(logits, target, weight, reduction, None, *options)
    from tigon.ops.cross_entropy import dtensor

    return dtensor.cross_entropy(lambda *parts: _run(*parts, *options), logits, target, weight, ignore_index, reduction)


def _run(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    shard: collectives.ClassShard | None,
    ignore_index: int,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
    with_stats: bool,
) -> Any:
    """Computes the loss on local tensors. With a `shard`, `logits` holds only this rank's classes."""
    if not runs_kernels(logits):
        return (reference.cross_entropy_stats if with_stats else reference.cross_entropy)(
            logits, target, weight=weight, ignore_index=ignore_index, reduction=reduction,
            label_smoothing=label_smoothing, z_loss=z_loss, softcap=softcap, exact=True,
        )  # fmt: skip

    classes = logits.shape[-1] if shard is None else shard.classes
    weight = None if weight is None else weight.float().contiguous()
    indices, coefficients, _ = targets.prepare(
        target, classes, ignore_index, weight, reduction, label_smoothing, z_loss, torch.float32, kernels=True
    )
    cap = None if softcap is None else float(softcap)
    summed = reduction != "none"
    inputs = (logits, indices, coefficients, weight, label_smoothing > 0, cap, summed, with_stats)
    loss, sums, predicted = (
        _forward(*inputs) if shard is None else _OverClasses.apply(shard.groups, shard.offset, *inputs)
    )
    return objective.result(loss, sums, predicted, coefficients, indices, target.shape, summed)


@kernel_operator("cross_entropy", "tigon.ops.cross_entropy.kernels:forward", replay=True)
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


@kernel_operator("cross_entropy_backward", "tigon.ops.cross_entropy.kernels:backward", replay=True)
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


class _OverClasses(torch.autograd.Function):
    """Runs `_forward` on this rank's classes and all-reduces the sums. Backward needs no communication."""

    @staticmethod
    def forward(
        ctx: Any,
        groups: str,
        offset: int,
        logits: Tensor,
        target: Tensor,
        coefficients: Tensor,
        weight: Tensor | None,
        smoothed: bool,
        softcap: float | None,
        summed: bool,
        predict: bool,
    ) -> Values:
        width = logits.shape[-1]
        weight = None if weight is None else weight[offset : offset + width].clone()  # a view might not be aligned
        own_target = collectives.local_target(target, offset, width, elsewhere=width)
        # The kernel needs a target. If another rank has it, the last class stands in, and is then added back to `rest`.
        _, sums, predicted = _forward(
            logits, own_target.clamp(max=width - 1), coefficients, weight, smoothed, softcap, summed, predict
        )
        elsewhere = own_target == width
        sums[:, 2] += (sums[:, 0] - sums[:, 1]).exp().where(elsewhere, 0)
        sums[:, 0] = collectives.all_reduce(sums[:, 0].masked_fill(elsewhere, 0), "sum", groups)
        best = None
        if predicted is not None:
            best = logits.gather(-1, predicted.view(*logits.shape[:-1], 1)).flatten().float()
            best = reference.cap(best, softcap)
        collectives.join(sums, best, predicted, groups, offset)
        ctx.options = (smoothed, softcap)
        ctx.mark_non_differentiable(sums)
        ctx.save_for_backward(logits, own_target, coefficients, weight, sums)
        return objective.loss_from(sums, coefficients, target, summed), sums, predicted

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, *_: Any) -> Values:
        refuse_second_order("cross_entropy")
        return None, None, _backward(d_loss.clone(), *ctx.saved_tensors, *ctx.options), *[None] * 7
