"""Runs a linear loss under autograd: picks its schedule, and carries the schedule's cache from forward to backward."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from tigon.ops.cross_entropy.objective import loss_from
from tigon.ops.linear_loss import plain
from tigon.ops.linear_loss import plan as planner
from tigon.ops.linear_loss.plan import ByToken, ByVocabulary
from tigon.ops.linear_loss.problem import Cache, Gradients, Measured, Problem
from tigon.runtime.device import limits
from tigon.runtime.operator import Operator, Values, is_traced, on_device_of, refuse_second_order, schema

Plan = ByVocabulary | ByToken | None  # None is PyTorch code

_PROBLEM = {field.name: field.type for field in dataclasses.fields(Problem)}
_TENSORS = 6  # a Problem's fields are its tensors, and then plain values


def run(problem: Problem, weight: Tensor, predict: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The loss, the sums and the predicted classes. `weight` receives the gradient of `problem.weight`."""
    fields = _fields(problem)
    if is_traced(*fields[:_TENSORS]):
        return _traced_forward(weight, predict, *fields)[:3]
    return LinearLoss.apply(weight, predict, *fields)


def _fields(problem: Problem) -> Values:
    return tuple([getattr(problem, name) for name in _PROBLEM])


def _forward(problem: Problem, plan: Plan, predict: bool) -> tuple[Measured, Cache]:
    if plan is None:
        return plain.forward(problem, predict), []
    from tigon.ops.linear_loss import by_token, by_vocabulary  # these need Triton

    with on_device_of(problem.hidden):
        if isinstance(plan, ByToken):
            return by_token.forward(problem, plan, predict)
        return by_vocabulary.forward(problem, plan, predict)


def _backward(problem: Problem, plan: Plan, sums: Tensor, cache: Cache, upstream: Tensor, overwrite: bool) -> Gradients:
    if plan is None:
        return plain.backward(problem, sums, upstream)
    from tigon.ops.linear_loss import by_token, by_vocabulary

    with on_device_of(problem.hidden):
        if isinstance(plan, ByToken):
            return by_token.backward(problem, sums, cache, upstream, overwrite)
        return by_vocabulary.backward(problem, plan, sums, cache, upstream)


def _launches_kernels(problem: Problem) -> bool:
    return problem.kernels and problem.hidden.numel() > 0


def _in_input_order(gradients: Gradients) -> Values:
    d_hidden, d_weight, d_bias = gradients
    return d_weight, None, d_hidden, None, d_bias


class LinearLoss(torch.autograd.Function):
    """The eager form. Backward consumes the cache, so a second backward first repeats the forward."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, predict: bool, *fields: Any) -> Values:
        problem = Problem(*fields)
        plan = planner.choose(problem, limits(weight.device)) if _launches_kernels(problem) else None
        (sums, predicted), cache = _forward(problem, plan, predict)
        ctx.plan, ctx.values, ctx.spent = plan, fields[_TENSORS:], False
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(sums)
        # Saved like any activation, the cache is dropped by checkpointing and moved by offloading.
        ctx.save_for_backward(*fields[:_TENSORS], sums, *cache)
        return loss_from(sums, problem.coefficients, problem.target, problem.summed), sums, predicted

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> Values:
        refuse_second_order("linear loss")
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        problem, sums = Problem(*saved[:_TENSORS], *ctx.values), saved[_TENSORS]
        # Writes through `.data` leave the version counters alone, which a second backward would check.
        cache = [None if buffer is None else buffer.data for buffer in saved[_TENSORS + 1 :]]
        del saved
        ctx.maybe_clear_saved_tensors()
        if ctx.spent and cache:
            cache = _forward(problem, ctx.plan, False)[1]
        ctx.spent = True
        found = _in_input_order(_backward(problem, ctx.plan, sums, cache, upstream, overwrite=True))
        return found + (None,) * (len(ctx.needs_input_grad) - len(found))


# The traced form. An operator may not write to its inputs or return them, and which outputs it has may not depend on
# the token count. So it keeps no logits: it forms the gradients in forward where it can, and else recomputes.


def _traced_plan(problem: Problem) -> Plan:
    if not _launches_kernels(problem):
        return None
    device = limits(problem.hidden.device)
    return planner.by_token(problem, device) or planner.recompute_all(problem, device)


def _new_traced_cache(problem: Problem) -> Cache:
    early = problem.kernels and planner.longest_chunk(problem, limits(problem.hidden.device)) > 0
    return list(problem.new_gradient_sums()) if early else [None, None, None]


def _run_traced_forward(weight: Tensor, predict: bool, *fields: Any) -> Values:
    problem = Problem(*fields)
    plan = _traced_plan(problem)
    (sums, predicted), cache = _forward(problem, plan, predict)
    if not isinstance(plan, ByToken):  # there are buffers only if there was nothing to compute
        cache = [None if buffer is None else buffer.zero_() for buffer in _new_traced_cache(problem)]
    return loss_from(sums, problem.coefficients, problem.target, problem.summed), sums, predicted, *cache


def _fake_traced_forward(weight: Tensor, predict: bool, *fields: Any) -> Values:
    problem = Problem(*fields)
    loss = problem.coefficients.new_empty(() if problem.summed else problem.target.shape)
    predicted = torch.empty_like(problem.target) if predict else None
    return loss, torch.empty_like(problem.coefficients), predicted, *_new_traced_cache(problem)


def _run_traced_backward(upstream: Tensor, sums: Tensor, *rest: Any) -> Gradients:
    problem = Problem(*rest[3:])
    plan = _traced_plan(problem)
    cache = list(rest[:3]) if isinstance(plan, ByToken) else [None, None]
    return _backward(problem, plan, sums, cache, upstream, overwrite=False)


def _fake_traced_backward(upstream: Tensor, sums: Tensor, *rest: Any) -> Gradients:
    problem = Problem(*rest[3:])
    d_hidden, d_weight, d_bias = problem.new_gradient_sums()
    return (
        None if d_hidden is None else d_hidden.to(problem.hidden.dtype),
        None if d_weight is None else d_weight.to(problem.weight_dtype),
        d_bias,
    )


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    _, sums, _, *cache = outputs
    ctx.values = inputs[2 + _TENSORS :]
    ctx.mark_non_differentiable(sums, *[buffer for buffer in cache if buffer is not None])
    ctx.save_for_backward(sums, *cache, *inputs[2 : 2 + _TENSORS])


def _gradients(ctx: Any, upstream: Tensor, *_: None) -> Values:
    return _in_input_order(_traced_backward(upstream, *ctx.saved_tensors, *ctx.values))


_CACHE = dict.fromkeys(("hidden_sum", "weight_sum", "bias_sum"), Tensor | None)
_traced_forward = Operator(
    "linear_loss",
    _run_traced_forward,
    _fake_traced_forward,
    schema({"parameter": Tensor, "predict": bool, **_PROBLEM}, outputs=6),
)
_traced_backward = Operator(
    "linear_loss_backward",
    _run_traced_backward,
    _fake_traced_backward,
    schema({"upstream": Tensor, "sums": Tensor, **_CACHE, **_PROBLEM}, outputs=3),
)
_traced_forward.differentiate(_save, _gradients)
