"""The statistics of a linear head, as a `TileConsumer` on the linear loss's schedules.

The targets' log-probabilities come from the linear loss itself, so they have the bits of `linear_logprobs`. The eager
and the traced form both take the tensor that receives the weight's gradient, whether to predict, the fields of a
`Request`, and those of a `Problem`.
"""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.linear_loss import engine, plan
from tigon.ops.linear_loss.problem import TENSORS, Cache, Gradients, Problem, no_logits, writable
from tigon.ops.linear_loss.tiles import with_padding
from tigon.ops.token_stats.passes import UPSTREAM, empty_results, passes_for
from tigon.ops.token_stats.sums import Outputs, Reduced, Request, Slopes, compute_outputs, join, slopes
from tigon.runtime.operator import Operator, Values, refuse_second_order, schema

_REQUEST_FIELDS = len(Request._fields)


class _TileConsumer:
    """Accumulates the statistics. Without `slopes`, its gradient is that of the targets' log-probabilities alone."""

    def __init__(self, request: Request, problem: Problem, found: Reduced, slopes: Slopes | None = None) -> None:
        self.request, self.found, self.slopes = request, found, slopes
        self.groups, self.offset = problem.groups, problem.offset

    def read(self, rows: slice, classes: slice, scores: Tensor) -> None:
        request, tile = self.request.rows(rows), self._padded(scores)
        passes_for(request).read(request, self.found.rows(rows), tile, self._among_all(classes))

    def finish(self, rows: slice | Tensor) -> None:
        """All-reduces these tokens' sums on a sharded head. Call it after all their classes are read."""
        if self.groups:
            join(self.found.rows(rows), self.groups)

    def to_gradient(self, rows: slice | Tensor, classes: slice, scores: Tensor, upstream: Tensor) -> None:
        request, tile = self.request.rows(rows), self._padded(scores)
        if self.slopes is None:
            self.finish(rows)
            own = slopes(request, self.found.rows(rows), Outputs(logprobs=upstream))
        else:
            own = self.slopes.rows(rows)
        passes_for(request).write_gradient(request, own, tile, self._among_all(classes), tile)

    def _among_all(self, classes: slice) -> slice:
        """Converts this rank's classes to indices into the whole vocabulary, as the ids are."""
        return slice(classes.start + self.offset, classes.stop + self.offset)

    def _padded(self, scores: Tensor) -> Tensor:
        return with_padding(scores) if self.request.kernels else scores


def _unpack(fields: Values) -> tuple[Request, Problem]:
    return Request(*fields[:_REQUEST_FIELDS]), Problem(*fields[_REQUEST_FIELDS:])


def _forward(request: Request, problem: Problem, chosen: plan.Plan, predict: bool) -> tuple[Values, Cache]:
    running, found = engine.start(problem, predict), Reduced.initial(request.ids, problem.coefficients.dtype)
    cache = engine.forward(problem, chosen, running, consumer := _TileConsumer(request, problem, found))
    if not isinstance(chosen, plan.ByToken):  # which has finished each chunk, to form its gradient
        consumer.finish(slice(None))
    logprobs = engine.loss(problem, running.sums)
    return (logprobs, *compute_outputs(request, found)[1:], *found, running.predicted), cache


def _backward(
    request: Request, problem: Problem, chosen: plan.Plan, found: Reduced, cache: Cache, upstream: Outputs, eager: bool
) -> Gradients:
    sums = torch.zeros_like(problem.coefficients)  # raw tiles are recomputed the same under any shift
    if isinstance(chosen, plan.ByToken):
        assert upstream.logprobs is not None
        return engine.backward(problem, chosen, sums, cache, upstream.logprobs, overwrite=True)
    consumer = _TileConsumer(request, problem, found, own := slopes(request, found, upstream))
    has_gradient = (lambda _: own.has_gradient()) if eager else None
    return engine.backward(problem, chosen, sums, cache, sums[:, 0], True, consumer, has_gradient)


def _save(ctx: Any, inputs: Values, outputs: Values, *cache: Tensor | None) -> None:
    (request, problem), (*_, sums, picked, _) = _unpack(inputs[2:]), outputs
    ctx.options = request[1:], problem[TENSORS:]
    ctx.mark_non_differentiable(sums, picked)
    ctx.save_for_backward(sums, picked, request.ids, *problem[:TENSORS], *cache)


def _restore(ctx: Any) -> tuple[Request, Problem, Reduced, Cache]:
    sums, picked, ids, *rest = ctx.saved_tensors
    request, problem = Request(ids, *ctx.options[0]), Problem(*rest[:TENSORS], *ctx.options[1])
    return request, problem, Reduced(sums, picked), rest[TENSORS:]


def _by_input(d_hidden: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None) -> Values:
    return d_weight, None, *[None] * _REQUEST_FIELDS, d_hidden, None, d_bias


class Eager(torch.autograd.Function):
    """Keeps logits for one backward. With a frozen head, forward already forms the log-probabilities' gradient."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, predict: bool, *fields: Any) -> Values:
        request, problem = _unpack(fields)
        only_targets = request.normalise and request.ids.shape[1] == 1
        ctx.plan = plan.choose(problem) if only_targets else plan.choose_by_vocabulary(problem, keep=True)
        outputs, cache = _forward(request, problem, ctx.plan, predict)
        ctx.cache_used = False
        ctx.set_materialize_grads(False)
        _save(ctx, (parameter, predict, *fields), outputs, *cache)
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Values:
        refuse_second_order("linear_token_stats")
        upstream, chosen = Outputs(*given[: len(UPSTREAM)]), ctx.plan
        if all(grad is None for grad in upstream):
            return (None,) * len(ctx.needs_input_grad)
        request, problem, found, cache = _restore(ctx)
        cache = writable(cache)
        ctx.maybe_clear_saved_tensors()
        if isinstance(chosen, plan.ByToken) and any(grad is not None for grad in upstream[1:]):
            chosen, cache = plan.choose_by_vocabulary(problem, keep=False), no_logits()
        elif ctx.cache_used and cache:  # the first backward wrote over the cache
            _, cache = _forward(request, problem, chosen, predict=False)
        ctx.cache_used = True
        gradients = _by_input(*_backward(request, problem, chosen, found, cache, upstream, eager=True))
        return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))


# The registered operators keep no logits: an operator may not write to its inputs.


def _traced_forward(parameter: Tensor, predict: bool, *fields: Any) -> Values:
    request, problem = _unpack(fields)
    return _forward(request, problem, plan.choose_by_vocabulary(problem, keep=False), predict)[0]


def _fake_forward(parameter: Tensor, predict: bool, *fields: Any) -> Values:
    request, problem = _unpack(fields)
    return empty_results(request, problem.coefficients.dtype, predict)


def _traced_backward(sums: Tensor, picked: Tensor, *rest: Any) -> Gradients:
    request, problem = _unpack(rest[len(UPSTREAM) :])
    chosen, upstream = plan.choose_by_vocabulary(problem, keep=False), Outputs(*rest[: len(UPSTREAM)])
    return _backward(request, problem, chosen, Reduced(sums, picked), no_logits(), upstream, eager=False)


def _fake_backward(sums: Tensor, picked: Tensor, *rest: Any) -> Gradients:
    return _unpack(rest[len(UPSTREAM) :])[1].new_gradients()


def _gradients(ctx: Any, *upstream: Tensor | None) -> Values:
    request, problem, found, _ = _restore(ctx)
    return _by_input(*_backward_operator(*found, *upstream[: len(UPSTREAM)], *request, *problem))


_FIELDS = {f"request_{name}": kind for name, kind in Request.__annotations__.items()} | Problem.__annotations__
_FORWARD = schema({"parameter": Tensor, "predict": bool, **_FIELDS}, outputs=7)
_BACKWARD = schema({**Reduced.__annotations__, **UPSTREAM, **_FIELDS}, outputs=3)

_operator = Operator("linear_token_stats", _traced_forward, _fake_forward, _FORWARD)
_operator.differentiate(_save, _gradients)
_backward_operator = Operator("linear_token_stats_backward", _traced_backward, _fake_backward, _BACKWARD)
traced = _operator.registered
