"""The divergence between two linear heads: checks, and autograd in eager mode and under torch.compile.

Both forms take the tensor that receives the weight's gradient, and the fields of a `Task`'s three parts.
"""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.cross_entropy.collectives import ClassShard
from tigon.ops.cross_entropy.objective import REDUCTIONS
from tigon.ops.divergence import schedule
from tigon.ops.divergence.objective import Objective, check_constant, scored_targets
from tigon.ops.divergence.reference import mean_divisor
from tigon.ops.divergence.schedule import Head, Task
from tigon.ops.linear_loss import vocab_parallel
from tigon.ops.linear_loss.ignored_tokens import tokens_to_keep
from tigon.ops.linear_loss.problem import (
    GRADIENT_SUMS,
    TENSORS,
    Cache,
    Gradients,
    Problem,
    aligned,
    check_head,
    check_head_weight,
    make_problem,
    writable,
)
from tigon.runtime.checks import check_choice, check_floats, check_number, check_positive, check_shape
from tigon.runtime.modes import is_traced
from tigon.runtime.operator import Operator, Values, refuse_second_order, schema
from tigon.runtime.precision import matmul_dtype
from tigon.runtime.sharding import refuse_dtensors

_HEAD_TENSORS = 3


def compute(
    student: Head,
    teacher: Head,
    objective: Objective,
    mask: Tensor | None,
    target: Tensor | None,
    ignore_index: int,
    reduction: str,
    memory_budget: int | None,
) -> tuple[Tensor, Tensor]:
    """Checks the arguments, and returns the loss and the `sums`. Unscored tokens' rows are 0, or are left out."""
    check(student, teacher, reduction, memory_budget)
    for role, (hidden, weight, bias, *_) in (("student", student), ("teacher", teacher)):
        refuse_dtensors(**{f"{role}_hidden": hidden, f"{role}_weight": weight, f"{role}_bias": bias})
    refuse_dtensors(mask=mask, target=target)
    indices = scored_targets(student.hidden, student.weight.shape[0], mask, target, ignore_index)
    return run(student, teacher, objective, indices, mask is None and target is None, reduction, memory_budget, None)


def run(
    student: Head,
    teacher: Head,
    objective: Objective,
    indices: Tensor,
    all_scored: bool,
    reduction: str,
    memory_budget: int | None,
    shard: ClassShard | None,
) -> tuple[Tensor, Tensor]:
    """`compute` on checked local tensors and their `scored_targets`. With a `shard`, the heads are this rank's."""
    shape = student.hidden.shape[:-1]
    hidden, teacher_hidden = (x.reshape(indices.shape[0], x.shape[-1]) for x in (student.hidden, teacher.hidden))
    traced = is_traced(*student[:_HEAD_TENSORS], *teacher[:_HEAD_TENSORS]) or hidden.is_meta
    kept = None if traced or all_scored else tokens_to_keep(indices)
    if kept is not None:
        indices, hidden, teacher_hidden = (x.index_select(0, kept) for x in (indices, hidden, teacher_hidden))

    parameter, problem = make_problem(
        hidden, student.weight, indices, student.bias, student.logit_scale, student.softcap, 1.0, memory_budget,
        reduction="none" if reduction == "none" else "sum",
    )  # fmt: skip
    problem = problem._replace(
        coefficients=problem.coefficients * objective.max_slope,  # used only to choose fp16's internal loss scale
        kernels=problem.kernels and teacher_hidden.shape[1] > 0,
        raw=True,
    )
    if shard is not None:
        problem = vocab_parallel.for_shard(problem, shard)
    dtype = matmul_dtype(teacher_hidden)
    teacher = Head(
        *aligned(teacher_hidden.to(dtype).contiguous(), teacher.weight.detach().to(dtype)),
        None if teacher.bias is None else teacher.bias.detach().to(problem.coefficients.dtype).contiguous(),
        float(teacher.logit_scale),
        None if teacher.softcap is None else float(teacher.softcap),
    )
    loss, sums = (_operator.registered if traced else _Eager.apply)(parameter, *problem, *teacher, *objective)[:2]
    if reduction == "mean":
        return loss / mean_divisor(None if all_scored else indices >= 0, shape.numel()), sums
    if reduction == "none":
        loss = (loss if kept is None else loss.new_zeros(shape.numel()).index_copy(0, kept, loss)).view(shape)
    return loss, sums


def to_probabilities(
    hidden: Tensor, weight: Tensor, probabilities: Tensor, mask: Tensor | None, temperature: float
) -> Tensor:
    """Returns each token's sum(p * log(p / q)), for given probabilities p and a head's softmax q at `temperature`.

    A row of p may have any sum m. The kernels normalise it, so the result is m * KL(p / m || q) + m * log(m).
    """
    check_head(hidden, weight, None, 1.0, None)
    check_floats("probabilities", probabilities, hidden)
    check_shape("probabilities", probabilities, (*hidden.shape[:-1], weight.shape[0]), "one a token and class")
    check_constant(probabilities=probabilities)
    check_positive("temperature", temperature)
    refuse_dtensors(hidden=hidden, weight=weight, probabilities=probabilities, mask=mask)
    mass = probabilities.sum(-1, dtype=torch.promote_types(hidden.dtype, torch.float32))
    scored = mass != 0 if mask is None else (mass != 0) & (mask != 0)
    indices, mass = scored_targets(hidden, weight.shape[0], scored, None, 0), mass.where(scored, 0)
    parameter, problem = make_problem(hidden, weight, indices, None, 1 / temperature, None, 1.0, None)
    given = probabilities.reshape(indices.shape[0], weight.shape[0])
    fields = *problem._replace(raw=True), *Head(given, given.new_empty(0, 0), None, 1.0, None)
    apply = _operator.registered if is_traced(hidden, weight, given) or hidden.is_meta else _Eager.apply
    losses = apply(parameter, *fields, *Objective.checked("forward_kl", 0.0, 1.0, 1.0, 0.0, None))[0]
    return mass * losses.view(mass.shape) + mass.xlogy(mass)


def check(student: Head, teacher: Head, reduction: str, memory_budget: int | None) -> None:
    for role, (hidden, weight, bias, logit_scale, softcap) in (("student", student), ("teacher", teacher)):
        check_floats(f"{role}_hidden", hidden, student.hidden, min_axes=1)
        check_shape(f"{role}_hidden", hidden, (*student.hidden.shape[:-1], hidden.shape[-1]), "the student's tokens")
        if (hidden.dtype == torch.float64) != (student.hidden.dtype == torch.float64):
            raise TypeError(f"{role}_hidden has dtype {hidden.dtype}; expected float64 in both models or in neither")
        check_head_weight(f"{role}_weight", weight, f"{role}_hidden", hidden)
        check_shape(f"{role}_weight", weight, (student.weight.shape[0], weight.shape[1]), "the student's classes")
        if bias is not None:
            check_floats(f"{role}_bias", bias, hidden)
            check_shape(f"{role}_bias", bias, weight.shape[:1], "one number a class")
        check_positive(f"{role}_logit_scale", logit_scale)
        if softcap is not None:
            check_positive(f"{role}_softcap", softcap)
    check_constant(teacher_hidden=teacher.hidden, teacher_weight=teacher.weight, teacher_bias=teacher.bias)
    check_choice("reduction", reduction, REDUCTIONS)
    if memory_budget is not None:
        check_number("memory_budget", memory_budget, least=0)


def _unpack(fields: Values) -> Task:
    first, second = len(Problem._fields), len(Problem._fields) + len(Head._fields)
    return Task(Problem(*fields[:first]), Head(*fields[first:second]), Objective(*fields[second:]))


def _loss(task: Task, sums: Tensor) -> Tensor:
    losses = task.objective.losses(sums)
    return losses.sum() if task.student.summed else losses


def _save(ctx: Any, task: Task, sums: Tensor, cache: Cache) -> None:
    ctx.options = task.student[TENSORS:], task.teacher[_HEAD_TENSORS:], task.objective
    ctx.mark_non_differentiable(sums)
    ctx.save_for_backward(*task.student[:TENSORS], *task.teacher[:_HEAD_TENSORS], sums, *cache)


def _restore(ctx: Any) -> tuple[Task, Tensor, Cache]:
    (*tensors, sums, d_hidden, d_weight, d_bias), (of_student, of_teacher, objective) = ctx.saved_tensors, ctx.options
    task = Task(Problem(*tensors[:TENSORS], *of_student), Head(*tensors[TENSORS:], *of_teacher), objective)
    return task, sums, [d_hidden, d_weight, d_bias]


class _Eager(torch.autograd.Function):
    """Autograd in eager mode. Backward frees each fp32 sum once it is rounded, or else scales it in place."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, *fields: Any) -> Values:
        task = _unpack(fields)
        ctx.plan, ctx.cache_used = task.eager_plan, False
        sums, cache = schedule.forward(task, ctx.plan)
        ctx.set_materialize_grads(False)
        _save(ctx, task, sums, cache)
        return _loss(task, sums), sums

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, d_sums: None) -> Values:
        refuse_second_order("linear_divergence")
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        task, sums, cache = _restore(ctx)
        cache = writable(cache)
        ctx.maybe_clear_saved_tensors()
        if ctx.cache_used and task.forms_gradients:  # the first backward wrote over the cache
            _, cache = schedule.forward(task, ctx.plan)
        ctx.cache_used = True
        d_hidden, d_weight, d_bias = schedule.backward(task, ctx.plan, sums, cache, upstream, overwrite=True)
        return d_weight, d_hidden, None, d_bias, *[None] * (len(ctx.needs_input_grad) - 4)


def _traced_forward(parameter: Tensor, *fields: Any) -> Values:
    task = _unpack(fields)
    sums, cache = schedule.forward(task, task.plan)
    if task.forms_gradients and task.plan is None:  # the input is empty, and an operator's outputs cannot vary
        cache = [None if buffer is None else buffer.zero_() for buffer in task.student.new_gradient_sums()]
    return _loss(task, sums), sums, *cache


def _fake_forward(parameter: Tensor, *fields: Any) -> Values:
    task = _unpack(fields)
    sums, cache = task.new_sums(), task.student.new_gradient_sums() if task.forms_gradients else (None, None, None)
    return sums.new_empty(() if task.student.summed else sums.shape[:1]), sums, *cache


def _traced_backward(upstream: Tensor, sums: Tensor, *cache_and_fields: Any) -> Gradients:
    cache, task = list(cache_and_fields[: len(GRADIENT_SUMS)]), _unpack(cache_and_fields[len(GRADIENT_SUMS) :])
    return schedule.backward(task, task.plan, sums, cache, upstream, overwrite=False)


def _fake_backward(upstream: Tensor, sums: Tensor, *cache_and_fields: Any) -> Gradients:
    return _unpack(cache_and_fields[len(GRADIENT_SUMS) :]).student.new_gradients()


def _traced_save(ctx: Any, inputs: Values, outputs: Values) -> None:
    _, sums, *cache = outputs
    _save(ctx, _unpack(inputs[1:]), sums, cache)
    ctx.mark_non_differentiable(sums, *[buffer for buffer in cache if buffer is not None])


def _gradients(ctx: Any, upstream: Tensor, *_: None) -> Values:
    (student, teacher, objective), sums, cache = _restore(ctx)
    d_hidden, d_weight, d_bias = _backward_operator(upstream, sums, *cache, *student, *teacher, *objective)
    return d_weight, d_hidden, None, d_bias


_FIELDS = {
    **Problem.__annotations__,
    **{f"teacher_{name}": kind for name, kind in Head.__annotations__.items()},
    **{f"loss_{name}": kind for name, kind in Objective.__annotations__.items()},
}
_FORWARD = schema({"parameter": Tensor, **_FIELDS}, outputs=5)
_BACKWARD = schema({"upstream": Tensor, "sums": Tensor, **GRADIENT_SUMS, **_FIELDS}, outputs=3)

_operator = Operator("linear_divergence", _traced_forward, _fake_forward, _FORWARD)
_operator.differentiate(_traced_save, _gradients)
_backward_operator = Operator("linear_divergence_backward", _traced_backward, _fake_backward, _BACKWARD)
