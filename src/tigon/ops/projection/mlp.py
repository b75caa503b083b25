"""A gated MLP as one autograd node. It saves the two projections and nothing else, or in tiles not even those."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.ops.gated import reference as gated_reference
from tigon.ops.gated.activation import Activation
from tigon.ops.gated.op import gated
from tigon.ops.projection import group, saving
from tigon.ops.projection.reference import Projection
from tigon.ops.projection.saving import Recipe
from tigon.runtime.gate import runs_kernels
from tigon.runtime.operator import Values, on_device_of, refuse_second_order


class Options(NamedTuple):
    activation: Activation
    interleaved: bool
    tile: int | None  # tokens at a time


class GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, settings: tuple[Options, Recipe | None], *fields: Any) -> Tensor:
        ctx.options, recipe = settings
        rows, projections = saving.operands(x, fields)
        *ins, down = projections
        y = rows.new_empty(*x.shape[:-1], down.weight.shape[0])
        y_rows, ctx.tiled = saving.rows_of(y, y.dtype), rows.shape[0] > (ctx.options.tile or rows.shape[0])
        if ctx.tiled:
            for x_tile, y_tile in zip(rows.split(ctx.options.tile), y_rows.split(ctx.options.tile), strict=True):
                group.forward(_activated(_projected(x_tile, ins)[1], ctx.options), [down], [y_tile])
            saving.save(ctx, (x, *fields), recipe or rows, projections)
            return y
        low, halves = _projected(rows, ins)
        down_low = group.forward(_activated(halves, ctx.options), [down], [y_rows])
        source = (recipe or rows) if saving.wants_product_with_input(ctx, len(ins)) else None
        saving.save(ctx, (x, *fields), source, projections, low, down_low, *halves)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor | None) -> Values:
        refuse_second_order("gated MLP")
        if d_y is None:
            return (None,) * len(ctx.needs_input_grad)
        x_rows, projections, kept = saving.restore(ctx)
        d_y, d_x = saving.rows_of(d_y, d_y.dtype).contiguous(), saving.new_input_gradient(ctx, d_y)
        d_rows = None if d_x is None else saving.rows_of(d_x, d_x.dtype)
        sums = [saving.new_sums(ctx, i, projection, ctx.tiled) for i, projection in enumerate(projections)]
        *ins, down = projections
        *in_sums, down_sums = sums
        want_halves = d_x is not None or any(total is not None for into in in_sums for total in into)
        # The halves are ours, and with no second backward to come their gradients can take their place.
        overwrite = ctx.tiled or not torch._C._autograd._get_current_graph_task_keep_graph()
        rows = x_rows() if ctx.tiled else None

        for start in range(0, d_y.shape[0], ctx.options.tile) if ctx.tiled else (0,):
            if rows is None:
                x_tile, d_y_tile, d_x_tile, (low, down_low, *halves) = None, d_y, d_rows, kept
            else:
                tile = slice(start, start + ctx.options.tile)
                x_tile, d_y_tile, d_x_tile = rows[tile], d_y[tile], None if d_rows is None else d_rows[tile]
                down_low, (low, halves) = None, _projected(x_tile, ins)

            activated = d_y.new_empty(d_y_tile.shape[0], down.weight.shape[1]) if want_halves else None
            d_down_low = group.backward_to_input([down], [d_y_tile], activated)
            want_activated = down_sums.need_input or (down_sums.b is not None and down_low is None)
            if activated is not None:
                halves = _gradients_of_halves(activated, halves, ctx.options, want_activated, overwrite)
            elif want_activated:
                activated = _activated(halves, ctx.options)
            if down_sums.b is not None and down_low is None and activated is not None:
                down_low = group.low_ranks(activated, [down])
            group.backward_to_parameters(activated, down_low, [down], [d_y_tile], d_down_low, [down_sums], start > 0)
            del activated

            if want_halves:
                d_low = group.backward_to_input(ins, halves, d_x_tile)
                if x_tile is None and any(into.need_input for into in in_sums):
                    x_tile = x_rows()
                group.backward_to_parameters(x_tile, low, ins, halves, d_low, in_sums, start > 0)
            del halves
        return d_x, None, *[gradient for into in sums for gradient in (*into, None)]


def _projected(rows: Tensor, ins: Sequence[Projection]) -> tuple[Tensor | None, list[Tensor]]:
    halves = [rows.new_empty(rows.shape[0], projection.weight.shape[0]) for projection in ins]
    return group.forward(rows, ins, halves), halves


def _pair(halves: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    return halves[0], halves[1] if len(halves) == 2 else None


def _activated(halves: Sequence[Tensor], options: Options) -> Tensor:
    return gated(*_pair(halves), options.activation, options.interleaved)


def _gradients_of_halves(
    d_activated: Tensor, halves: Sequence[Tensor], options: Options, want_activated: bool, overwrite: bool
) -> list[Tensor]:
    """With `want_activated`, the same pass leaves forward's activation in place of its gradient."""
    if not runs_kernels(d_activated):
        with torch.enable_grad():
            leaves = [half.detach().requires_grad_() for half in halves]
            activated = gated_reference.gated(*_pair(leaves), options.activation, options.interleaved)
        d_halves = list(torch.autograd.grad(activated, leaves, d_activated))
        d_activated.copy_(activated)
        return d_halves
    from tigon.ops.gated import kernels

    halves = [half.contiguous() for half in halves]  # a hook on saved tensors may have changed their layout
    d_halves = halves if overwrite else [torch.empty_like(half) for half in halves]
    with on_device_of(d_activated):
        kernels.backward(
            d_activated, *_pair(halves), options.activation, options.interleaved, True, len(halves) == 2,
            *_pair(d_halves), d_activated if want_activated else None,
        )  # fmt: skip
    return d_halves
