"""Divergences between given probabilities or log-probabilities. With no softmax, each term depends on one class."""

import math
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from tigon.ops.cross_entropy.objective import REDUCTIONS
from tigon.ops.cross_entropy.op import Reduction, check_logits
from tigon.ops.divergence.objective import check_constant, check_scoring
from tigon.ops.divergence.reference import reduce
from tigon.ops.pointwise_divergence import reference
from tigon.runtime.checks import check_choice, check_floats, check_number, check_shape
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import Values, kernel_operator
from tigon.runtime.sharding import refuse_dtensors

Form = Literal["total_variation", "kl", "kl_of_logs"]
FORMS = get_args(Form)


def pointwise_divergence(
    student: Tensor,
    teacher: Tensor,
    *,
    form: Form,
    mask: Tensor | None = None,
    eps: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """A divergence between two [..., classes] tensors, in fp32. Only the student gets a gradient.

        form               student    teacher    a class's term
        total_variation    q          p          abs(q - p) / 2
        kl                 log(q)     p          p * (log(max(p, eps)) - log(q)), and 0 where p is 0
        kl_of_logs         log(q)     log(p)     p * (log(p) - log(q)), likewise

    A token whose `mask`, of shape [...], is 0 gives 0. The "mean" is over the other tokens, and "none" gives the terms.
    """
    check_logits(student, "student")
    check_floats("teacher", teacher, student)
    check_shape("teacher", teacher, student.shape, "as student has")
    check_constant(teacher=teacher)
    check_scoring(student, mask, None, 0)
    refuse_dtensors(student=student, teacher=teacher, mask=mask)
    check_choice("form", form, FORMS)
    check_number("eps", eps, least=0)
    check_choice("reduction", reduction, REDUCTIONS)
    if not runs_kernels(student, teacher):
        return reference.pointwise_divergence(student, teacher, form=form, mask=mask, eps=eps, reduction=reduction)
    scored = None if mask is None else (mask != 0).flatten().contiguous()
    signed = form == "total_variation" and student.requires_grad and torch.is_grad_enabled()
    found, _ = _forward(student, teacher, scored, form, float(eps), reduction == "none", signed)
    return reduce(found, scored, reduction)


@kernel_operator("pointwise_divergence", "tigon.ops.pointwise_divergence.kernels:forward")
def _forward(
    student: Tensor, teacher: Tensor, scored: Tensor | None, form: str, eps: float, by_class: bool, signed: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the terms or their sums and, if `signed`, the signs of `student - teacher`, packed 8 to an int16."""
    tokens, classes = math.prod(student.shape[:-1]), student.shape[-1]
    signs = student.new_empty((tokens, (classes + 7) // 8), dtype=torch.int16) if signed else None
    return student.new_empty(student.shape if by_class else tokens, dtype=torch.float32), signs


@kernel_operator("pointwise_divergence_backward", "tigon.ops.pointwise_divergence.kernels:backward")
def _backward(
    upstream: Tensor, kept: Tensor, scored: Tensor | None, form: str, by_class: bool, shape: list[int],
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """`kept` is the packed signs for total variation. For a KL it is the teacher, since the gradient is -p."""
    return kept.new_empty(shape, dtype=dtype)


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    student, teacher, scored, form, _eps, by_class, _signed = inputs
    ctx.options = form, by_class, list(student.shape), student.dtype
    ctx.save_for_backward(outputs[1] if form == "total_variation" else teacher, scored)


_forward.differentiate(_save, lambda ctx, upstream, _: (_backward(upstream, *ctx.saved_tensors, *ctx.options),))
