"""Divergences between a student and a teacher: checks and the public functions."""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.cross_entropy.objective import REDUCTIONS
from tigon.ops.cross_entropy.op import Reduction, check_logits
from tigon.ops.divergence import exact, linear, reference
from tigon.ops.divergence.objective import Kind, Objective, check_constant, count_sums, scored_targets
from tigon.ops.divergence.schedule import Head
from tigon.runtime.checks import check_choice, check_flag, check_floats, check_positive, check_shape
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import Values, kernel_operator
from tigon.runtime.sharding import any_dtensor, refuse_dtensors


def divergence(
    student_logits: Tensor,
    teacher_logits: Tensor,
    *,
    kind: Kind = "jsd",
    beta: float = 0.5,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    reduction: Reduction = "mean",
    target: Tensor | None = None,
    ignore_index: int = -100,
    hard_weight: float = 0.0,
    soft_weight: float = 1.0,
    softcap: float | None = None,
    normalize: bool = True,
) -> Tensor:
    """The divergence of a student's softmax from a teacher's, computed in fp32. Only the student gets a gradient.

    A token's loss is `soft_weight * divergence + hard_weight * cross_entropy(student_logits, target)`.

    Args:
        student_logits: [..., classes], floats.
        teacher_logits: [..., classes], floats that do not require a gradient.
        kind: "jsd", "forward_kl", "reverse_kl", "total_variation", or "cosine", which compares the logits themselves.
        beta: The teacher's weight in the JSD's mixture. 0 gives the forward KL, and 1 the reverse KL.
        mask: [...], booleans or integers. Tokens where it is 0 are not scored.
        temperature: Divides both models' logits in the divergence, but not in the cross entropy.
        reduction: "mean" over the scored tokens, "sum" or "none".
        target: [...], integers: each token's class. Tokens where it is `ignore_index` are not scored.
        hard_weight, soft_weight: The weights in the formula above. A `hard_weight` needs a `target`.
        softcap: First maps both models' logits to `softcap * tanh(logits / softcap)`.
        normalize: If False, both inputs are log-probabilities, and no softmax is applied.

    Returns:
        A scalar, or [...] with `reduction="none"`. It is fp32, or float64 for float64 logits.
    """
    check_logits(student_logits, "student_logits")
    shape = student_logits.shape
    check_floats("teacher_logits", teacher_logits, student_logits)
    check_shape("teacher_logits", teacher_logits, shape, "as student_logits has")
    check_constant(teacher_logits=teacher_logits)
    refuse_dtensors(student_logits=student_logits, teacher_logits=teacher_logits, mask=mask, target=target)
    check_choice("reduction", reduction, REDUCTIONS)
    if softcap is not None:
        check_positive("softcap", softcap)
    objective = Objective.checked(kind, beta, temperature, soft_weight, hard_weight, target)
    check_flag("normalize", normalize)
    if not normalize and (kind == "cosine" or temperature != 1 or softcap is not None or objective.hard):
        raise ValueError("normalize is False; expected True with a cosine, a temperature, a softcap or a hard loss")
    indices = scored_targets(student_logits, shape[-1], mask, target, ignore_index)

    if not runs_kernels(student_logits, teacher_logits):
        return exact.divergence(
            student_logits, teacher_logits, kind=kind, beta=beta, temperature=temperature, reduction=reduction,
            target=indices.view(shape[:-1]), ignore_index=-1, hard_weight=hard_weight, soft_weight=soft_weight,
            softcap=softcap, normalize=normalize,
        )  # fmt: skip
    cap = None if softcap is None else float(softcap)
    losses, _ = _forward(student_logits, teacher_logits, indices, cap, *objective[:-1], normalize)
    scored = None if mask is None and target is None else indices >= 0
    return reference.reduce(losses.view(shape[:-1]), scored, reduction)


def linear_divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    kind: Kind = "jsd",
    beta: float = 0.5,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    reduction: Reduction = "mean",
    target: Tensor | None = None,
    ignore_index: int = -100,
    hard_weight: float = 0.0,
    soft_weight: float = 1.0,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_softcap: float | None = None,
    teacher_softcap: float | None = None,
    memory_budget: int | None = None,
) -> Tensor:
    """`divergence` of each model's `softcap(logit_scale * (hidden @ weight.T + bias))`, within a memory budget.

    The models share their classes, and may differ in hidden size and in dtype. The teacher's tensors must not require a
    gradient. The heads may be DTensors that are sharded by class.

    Args:
        student_hidden, teacher_hidden: [..., student_size] and [..., teacher_size], floats.
        student_weight, teacher_weight: [classes, student_size] and [classes, teacher_size], each in the dtype of its
            hidden states unless autocast casts both.
        mask: [...], booleans or integers. Tokens where it is 0 are not scored.
        target: [...], integers: each token's class, or `ignore_index`.
        kind, beta, temperature, reduction, ignore_index, hard_weight, soft_weight: As in `divergence`.
        student_bias, teacher_bias: [classes], floats.
        student_logit_scale, teacher_logit_scale, student_softcap, teacher_softcap: Each model's, in the formula above.
        memory_budget: The bytes that the call may spend on logits and accumulators. None is a fast default, and 0 takes
            the least memory.

    Returns:
        A scalar, or [...] with `reduction="none"`. It is fp32, or float64 for float64 inputs.
    """
    student = Head(student_hidden, student_weight, student_bias, student_logit_scale, student_softcap)
    teacher = Head(teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale, teacher_softcap)
    objective = Objective.checked(kind, beta, temperature, soft_weight, hard_weight, target)
    if any_dtensor(*student, *teacher, mask, target):
        from tigon.ops.divergence import dtensor

        return dtensor.linear_divergence(
            student, teacher, objective, mask, target, ignore_index, reduction, memory_budget
        )
    return linear.compute(student, teacher, objective, mask, target, ignore_index, reduction, memory_budget)[0]


@kernel_operator("divergence", "tigon.ops.divergence.kernels:forward")
def _forward(
    student: Tensor,
    teacher: Tensor,
    target: Tensor,
    softcap: float | None,
    kind: str,
    beta: float,
    temperature: float,
    soft_weight: float,
    hard_weight: float,
    hard: bool,
    normalize: bool,
) -> tuple[Tensor, Tensor]:
    losses = torch.empty_like(target, dtype=torch.float32)
    return losses, losses.new_empty(target.shape[0], count_sums(softcap is not None))


@kernel_operator("divergence_backward", "tigon.ops.divergence.kernels:backward")
def _backward(
    upstream: Tensor,
    student: Tensor,
    teacher: Tensor,
    target: Tensor,
    sums: Tensor,
    softcap: float | None,
    kind: str,
    beta: float,
    temperature: float,
    soft_weight: float,
    hard_weight: float,
    hard: bool,
    normalize: bool,
) -> Tensor:
    return student.new_empty(student.shape)


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    ctx.options = inputs[3:]
    ctx.mark_non_differentiable(outputs[1])
    ctx.save_for_backward(*inputs[:3], outputs[1])


def _gradients(ctx: Any, upstream: Tensor, _: None) -> Values:
    return (_backward(upstream, *ctx.saved_tensors, *ctx.options),)


_forward.differentiate(_save, _gradients)
