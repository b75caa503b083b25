"""The linear loss under eager autograd. It drops ignored tokens, and keeps logits for one backward."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from tigon.ops.linear_loss import engine, plan
from tigon.ops.linear_loss.ignored_tokens import TooManyIgnored, start_count
from tigon.ops.linear_loss.problem import TENSORS, Problem, writable
from tigon.runtime.operator import Values, direct_apply, refuse_second_order


class LinearLoss(torch.autograd.Function):
    """Returns the loss, the sums and the predicted classes.

    Its arguments are the tensor that receives the weight's gradient, whether to predict, the fields of a `Problem`, and
    the number of scored tokens, as a device tensor or None.
    """

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, predict: bool, *fields: Any) -> Values:
        whole = problem = Problem(*fields[:-1])
        counter = start_count(whole.target, fields[-1])
        found = running = engine.start(whole, predict)
        ctx.plan, cache, scored = plan.choose(whole), None, None
        with contextlib.suppress(TooManyIgnored):
            cache = engine.forward(whole, ctx.plan, found._replace(counter=counter))
        if cache is None:
            assert counter is not None
            scored = counter.kept_positions()
            problem = whole.rows(scored)
            ctx.plan, running = plan.choose(problem), engine.start(problem, predict)
            cache = engine.forward(problem, ctx.plan, running)
            found.sums[scored] = running.sums  # the other rows hold anything, and are masked wherever they are used
            if found.predicted is not None and running.predicted is not None:
                found.predicted[scored] = running.predicted

        ctx.tokens, ctx.options, ctx.cache_used = whole.target.shape[0], whole[TENSORS:], False
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(found.sums)
        # Saved like any activation, the cache is dropped by checkpointing and moved by offloading.
        ctx.save_for_backward(*problem[:TENSORS], scored, running.sums, *cache)
        return engine.loss(whole, found.sums), found.sums, found.predicted

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> Values:
        refuse_second_order("linear loss")
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        problem, (scored, sums) = Problem(*saved[:TENSORS], *ctx.options), saved[TENSORS : TENSORS + 2]
        cache = writable(saved[TENSORS + 2 :])
        del saved
        ctx.maybe_clear_saved_tensors()
        if ctx.cache_used and cache:  # the first backward wrote over the cache
            cache = engine.forward(problem, ctx.plan, engine.start(problem, predict=False))
        ctx.cache_used = True

        if scored is not None and not problem.summed:
            upstream = upstream[scored]
        d_hidden, d_weight, d_bias = engine.backward(
            problem, ctx.plan, sums, cache, upstream, overwrite=True,
            has_gradient=lambda factor: (factor != 0) | sums[:, 2].isnan(),  # 0 times NaN is NaN
        )  # fmt: skip
        if scored is not None and d_hidden is not None:
            d_hidden = d_hidden.new_zeros(ctx.tokens, d_hidden.shape[1]).index_copy_(0, scored, d_hidden)
        return d_weight, None, d_hidden, None, d_bias, *[None] * (len(problem) - 2)


linear_loss = direct_apply(LinearLoss)
