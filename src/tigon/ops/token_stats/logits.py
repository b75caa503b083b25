"""The statistics of materialised logits, as a forward and a backward operator."""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.token_stats.passes import UPSTREAM, empty_results, passes_for
from tigon.ops.token_stats.sums import Outputs, Reduced, Request, Slopes, compute_outputs, slopes
from tigon.runtime.operator import Operator, Values, on_device_of, schema
from tigon.runtime.replay import replayed
from tigon.runtime.runs import in_runs


def _forward(logits: Tensor, predict: bool, *fields: Any) -> Values:
    request = Request(*fields)
    if request.kernels and logits.numel():
        return _launch_forward(logits, predict, *fields)
    found = Reduced.initial(request.ids, torch.promote_types(logits.dtype, torch.float32))
    predicted = request.ids.new_empty(len(request.ids)) if predict else None
    if logits.numel():
        _read(request, found, logits, predicted)
    return *compute_outputs(request, found), *found, predicted


@replayed
def _launch_forward(logits: Tensor, predict: bool, *fields: Any) -> Values:
    from tigon.ops.token_stats import token_kernels

    request = Request(*fields)
    *given, sums, picked, predicted = results = empty_results(request, torch.float32, predict)
    with on_device_of(logits):
        token_kernels.start(found := Reduced(sums, picked))
        _read(request, found, logits, predicted)
        token_kernels.write_outputs(request, found, Outputs(*given))
    return results


def _read(request: Request, found: Reduced, logits: Tensor, predicted: Tensor | None) -> None:
    for rows, (scores,) in in_runs(logits):
        best = None if predicted is None else predicted[rows]
        passes_for(request).read(request.rows(rows), found.rows(rows), scores, slice(0, scores.shape[1]), best)


def _fake_forward(logits: Tensor, predict: bool, *fields: Any) -> Values:
    return empty_results(Request(*fields), torch.promote_types(logits.dtype, torch.float32), predict)


@replayed
def _backward(logits: Tensor, sums: Tensor, picked: Tensor, *upstream_and_fields: Any) -> Tensor:
    upstream, request = Outputs(*upstream_and_fields[: len(UPSTREAM)]), Request(*upstream_and_fields[len(UPSTREAM) :])
    d_logits = _fake_backward(logits)
    if logits.numel():
        with on_device_of(logits):
            classes, own = slice(0, logits.shape[-1]), _slopes(request, Reduced(sums, picked), upstream)
            for rows, (scores, gradient) in in_runs(logits, d_logits):
                passes_for(request).write_gradient(request.rows(rows), own.rows(rows), scores, classes, gradient)
    return d_logits


def _slopes(request: Request, found: Reduced, upstream: Outputs) -> Slopes:
    """Uses one kernel if the targets are the only ids. Further ids may repeat, and merging them takes a sort."""
    if not (request.kernels and request.normalise and request.ids.shape[1] == 1 and upstream.of_ids is None):
        return slopes(request, found, upstream)
    from tigon.ops.token_stats import token_kernels

    return token_kernels.target_slopes(request, found, upstream)


def _fake_backward(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    (logits, _, ids, *ctx.options), (*_, sums, picked, _) = inputs, outputs
    ctx.mark_non_differentiable(sums, picked)
    ctx.save_for_backward(logits, sums, picked, ids)


def _gradients(ctx: Any, *upstream: Tensor | None) -> Values:
    *saved, ids = ctx.saved_tensors
    return (_on_logits_backward(*saved, *upstream[: len(UPSTREAM)], ids, *ctx.options),)


_FORWARD = {"logits": Tensor, "predict": bool, **Request.__annotations__}
_BACKWARD = {"logits": Tensor, **Reduced.__annotations__, **UPSTREAM, **Request.__annotations__}

on_logits = Operator("token_stats", _forward, _fake_forward, schema(_FORWARD, outputs=7))
on_logits.differentiate(_save, _gradients)
_on_logits_backward = Operator("token_stats_backward", _backward, _fake_backward, schema(_BACKWARD, outputs=1))
