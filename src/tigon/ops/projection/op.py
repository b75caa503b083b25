"""Linear layers that share an input, and whole gated MLPs. `tigon.patch` calls these, on arguments it has checked.

A tracer gets the plain composition, and decides for itself what to save.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tigon.ops.gated.activation import Activation
from tigon.ops.gated.op import gated
from tigon.ops.projection import group, reference, saving
from tigon.ops.projection.mlp import GatedMLP, Options
from tigon.ops.projection.reference import Projection
from tigon.ops.projection.saving import Recipe
from tigon.runtime.operator import Values, is_traced, refuse_second_order


def project(x: Tensor, projections: Sequence[Projection], recipe: Recipe | None = None) -> tuple[Tensor, ...]:
    """Each projection of `x`. With a recipe for `x`, backward makes it again."""
    if is_traced(x):
        return reference.project(x, projections)
    return _Project.apply(x, recipe, *[field for projection in projections for field in projection])


def gated_mlp(
    x: Tensor,
    projections: Sequence[Projection],
    activation: Activation,
    interleaved: bool = False,
    tile: int | None = None,
    recipe: Recipe | None = None,
) -> Tensor:
    """The projections are the gate's, up and down; or a packed one and down. It takes `tile` tokens at a time."""
    if is_traced(x):
        return reference.gated_mlp(x, projections, lambda gate, up: gated(gate, up, activation, interleaved))
    fields = [field for projection in projections for field in projection]
    return GatedMLP.apply(x, (Options(activation, interleaved, tile), recipe), *fields)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, recipe: Recipe | None, *fields: Any) -> tuple[Tensor, ...]:
        rows, projections = saving.operands(x, fields)
        # Autograd would refuse a model's in-place write to a view that was made in here.
        ys = tuple(rows.new_empty(*x.shape[:-1], projection.weight.shape[0]) for projection in projections)
        low = group.forward(rows, projections, [saving.rows_of(y, y.dtype) for y in ys])
        source = (recipe or rows) if saving.wants_product_with_input(ctx, len(projections)) else None
        saving.save(ctx, (x, *fields), source, projections, low)
        if not ctx.needs_input_grad[0]:
            starts = range(saving.LEADING, len(ctx.needs_input_grad), saving.FIELDS)
            trained = [any(ctx.needs_input_grad[at : at + saving.FIELDS]) for at in starts]
            ctx.mark_non_differentiable(*[y for y, wanted in zip(ys, trained, strict=True) if not wanted])
        return ys

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Values:
        refuse_second_order("linear layers")
        x_rows, projections, (low,) = saving.restore(ctx)
        d_ys = {i: saving.rows_of(d_y, d_y.dtype).contiguous() for i, d_y in enumerate(upstream) if d_y is not None}
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if not d_ys:
            return tuple(found)
        if len(d_ys) < len(projections):  # an unused result gives its parameters no gradient
            low = group.low_ranks_of(low, projections, list(d_ys))
        used, given = [projections[i] for i in d_ys], list(d_ys.values())
        found[0] = d_x = saving.new_input_gradient(ctx, given[0])
        d_low = group.backward_to_input(used, given, None if d_x is None else saving.rows_of(d_x, d_x.dtype))
        sums = [saving.new_sums(ctx, i, projections[i]) for i in d_ys]
        rows = x_rows() if any(into.need_input for into in sums) else None
        group.backward_to_parameters(rows, low, used, given, d_low, sums, add=False)
        for i, into in zip(d_ys, sums, strict=True):
            at = saving.LEADING + i * saving.FIELDS
            found[at : at + len(into)] = into
        return tuple(found)
