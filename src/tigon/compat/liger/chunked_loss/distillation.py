"""Distillation with a hard loss: `tigon.linear_divergence`."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from tigon.compat.liger.losses.base import Loss, detached, keeps_options
from tigon.ops.divergence import linear
from tigon.ops.divergence.objective import Objective, hard_losses
from tigon.ops.divergence.schedule import Head
from tigon.ops.linear_loss.op import linear_cross_entropy

Result = Tensor | tuple[Tensor, Tensor, Tensor]  # the loss, alone or with its unweighted soft and hard parts


def liger_fused_linear_jsd(
    student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor, true_labels: Tensor,
    student_bias: Tensor | None, teacher_bias: Tensor | None, weight_hard_loss: float = 0.5,
    weight_soft_loss: float = 0.5, beta: float = 0.5, ignore_index: int = -100, temperature: float = 1.0,
    compiled: bool = True, chunk_size: int = 1024, return_soft_hard_loss: bool = False,
) -> Result:  # fmt: skip
    """`tigon.linear_divergence` of the kind "jsd"."""
    objective = Objective.checked("jsd", beta, temperature, weight_soft_loss, weight_hard_loss, true_labels)
    student, teacher = (student_input, student_weight, student_bias), (teacher_input, teacher_weight, teacher_bias)
    return _distil(student, teacher, objective, true_labels, ignore_index, 1.0, return_soft_hard_loss)


def liger_fused_linear_cosine(
    student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor, true_labels: Tensor,
    student_bias: Tensor | None, teacher_bias: Tensor | None, weight_hard_loss: float = 0.5,
    weight_soft_loss: float = 0.5, beta: float = 0.5, ignore_index: int = -100, temperature: float = 1.0,
    compiled: bool = True, chunk_size: int = 1024, return_soft_hard_loss: bool = False,
) -> Result:  # fmt: skip
    """`tigon.linear_divergence` of the kind "cosine". Here `beta` is a factor of the soft loss."""
    objective = Objective.checked("cosine", 0.5, temperature, weight_soft_loss * beta, weight_hard_loss, true_labels)
    student, teacher = (student_input, student_weight, student_bias), (teacher_input, teacher_weight, teacher_bias)
    return _distil(student, teacher, objective, true_labels, ignore_index, beta, return_soft_hard_loss)


class _Distillation(Loss):
    _function: Any

    @keeps_options
    def __init__(
        self, weight_hard_loss: float = 0.5, weight_soft_loss: float = 0.5, beta: float = 0.5,
        ignore_index: int = -100, temperature: float = 1.0, compiled: bool = True, chunk_size: int = 1024,
        return_soft_hard_loss: bool = False,
    ) -> None:  # fmt: skip
        pass

    def forward(
        self, student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
        true_labels: Tensor, student_bias: Tensor | None = None, teacher_bias: Tensor | None = None,
    ) -> Result:  # fmt: skip
        heads = student_input, student_weight, teacher_input, teacher_weight
        return self._function(*heads, true_labels, student_bias, teacher_bias, **self._options())


class LigerFusedLinearJSDLoss(_Distillation):
    _function = staticmethod(liger_fused_linear_jsd)


class LigerFusedLinearCosineSimilarityLoss(_Distillation):
    _function = staticmethod(liger_fused_linear_cosine)


def _distil(
    student: tuple[Tensor, Tensor, Tensor | None], teacher: tuple[Any, ...], objective: Objective, target: Tensor,
    ignore_index: int, soft_factor: float, with_parts: bool,
) -> Result:  # fmt: skip
    """Each model is its hidden states, weight and bias. `soft_factor` scales only the soft loss that is reported."""
    hidden, weight, bias = student
    teacher_head = Head(detached(teacher[0]), detached(teacher[1]), detached(teacher[2]), 1.0, None)
    hard_weight, hard_wanted, hard = objective.hard_weight, objective.hard or with_parts, None
    objective = objective._replace(hard=hard_wanted)
    if (extra := len(teacher_head.weight) - len(weight)) > 0:  # the student's logit is 0 there, in the soft loss alone
        if hard_wanted:
            hard = linear_cross_entropy(hidden, weight, target, linear_bias=bias, ignore_index=ignore_index)
        weight, bias = pad(weight, (0, 0, 0, extra)), None if bias is None else pad(bias, (0, extra))
        objective = objective._replace(hard_weight=0.0, hard=False)
    student_head = Head(hidden, weight, bias, 1.0, None)
    # With no hard loss, the labels only say which tokens count, and need not be classes.
    scored, labels = target != ignore_index, target if objective.hard else None
    loss, sums = linear.compute(student_head, teacher_head, objective, scored, labels, ignore_index, "mean", None)
    if hard is not None and hard_weight:
        loss = loss + hard_weight * hard
    if not with_parts:
        return loss
    tokens = scored.sum().clamp(min=1)
    soft = soft_factor * sums[:, 0].sum() / tokens
    return loss, soft, hard_losses(sums).sum() / tokens if hard is None else hard.detach()
