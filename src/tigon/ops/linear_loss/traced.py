"""The linear loss as registered operators, for `torch.compile` and other tracers.

An operator may not write to its inputs or return them, and its set of outputs may not depend on the token count. So
this form keeps no logits: it forms the gradients in forward where it can, and otherwise recomputes.
"""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.linear_loss import engine, plan
from tigon.ops.linear_loss.problem import GRADIENT_SUMS, TENSORS, Gradients, Problem, no_logits
from tigon.runtime.operator import Operator, Values, schema


def _forward(parameter: Tensor, predict: bool, *fields: Any) -> Values:
    problem = Problem(*fields)
    chosen, running = plan.choose_without_keeping(problem), engine.start(problem, predict)
    cache = engine.forward(problem, chosen, running)
    if not isinstance(chosen, plan.ByToken):  # it has buffers only if the input is empty
        cache = [None if buffer is None else buffer.zero_() for buffer in _new_cache(problem)]
    return engine.loss(problem, running.sums), running.sums, running.predicted, *cache


def _fake_forward(parameter: Tensor, predict: bool, *fields: Any) -> Values:
    problem = Problem(*fields)
    loss = problem.coefficients.new_empty(() if problem.summed else problem.target.shape)
    predicted = torch.empty_like(problem.target) if predict else None
    return loss, torch.empty_like(problem.coefficients), predicted, *_new_cache(problem)


def _new_cache(problem: Problem) -> Gradients:
    return problem.new_gradient_sums() if problem.kernels and plan.longest_chunk(problem) else (None, None, None)


def _backward(upstream: Tensor, sums: Tensor, *cache_and_fields: Any) -> Gradients:
    problem = Problem(*cache_and_fields[len(GRADIENT_SUMS) :])
    chosen = plan.choose_without_keeping(problem)
    cache = list(cache_and_fields[: len(GRADIENT_SUMS)]) if isinstance(chosen, plan.ByToken) else no_logits()
    return engine.backward(problem, chosen, sums, cache, upstream, overwrite=False)


def _fake_backward(upstream: Tensor, sums: Tensor, *cache_and_fields: Any) -> Gradients:
    return Problem(*cache_and_fields[len(GRADIENT_SUMS) :]).new_gradients()


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    (_, _, *fields), (_, sums, _, *cache) = inputs, outputs
    ctx.options = fields[TENSORS:]
    ctx.mark_non_differentiable(sums, *[buffer for buffer in cache if buffer is not None])
    ctx.save_for_backward(sums, *cache, *fields[:TENSORS])


def _gradients(ctx: Any, upstream: Tensor, *_: None) -> Values:
    d_hidden, d_weight, d_bias = _linear_loss_backward(upstream, *ctx.saved_tensors, *ctx.options)
    return d_weight, None, d_hidden, None, d_bias


_FORWARD = {"parameter": Tensor, "predict": bool, **Problem.__annotations__}
_BACKWARD = {"upstream": Tensor, "sums": Tensor, **GRADIENT_SUMS, **Problem.__annotations__}

_linear_loss = Operator("linear_loss", _forward, _fake_forward, schema(_FORWARD, outputs=6))
_linear_loss.differentiate(_save, _gradients)
_linear_loss_backward = Operator("linear_loss_backward", _backward, _fake_backward, schema(_BACKWARD, outputs=3))
linear_loss = _linear_loss.registered
