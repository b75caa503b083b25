"""A gated MLP as a step of a layer. Of its activations it saves only the gate and up, and in tiles not even those."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from tigon.ops.fp8.operands import Operand
from tigon.ops.layer.step import BoundStep, CallState, is_trained, on_meta
from tigon.ops.linear import group, reference, traced
from tigon.ops.linear.gating import Gating
from tigon.ops.linear.group import Group, Kept
from tigon.ops.linear.inputs import as_dtype, rows_of
from tigon.ops.linear.lora import masks
from tigon.ops.linear.operands import (
    Operands,
    Parts,
    are_fusable,
    lacks_fp8_kernels,
    needs_input,
    packed_positions,
    projections_of,
    result_dtype,
    tensors_of,
)
from tigon.ops.linear.reference import Projection
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.modes import is_traced, keeps_graph
from tigon.runtime.precision import matmul_dtype
from tigon.runtime.sizes import ceil_div


@dataclass(frozen=True)
class GatedMLP:
    """`x, [residual], *the layers' tensors, *their adapters' scales -> [residual +] down(gating(gate(x), up(x)))`.

    The layers are the gate, up and down; or a packed one and down. Only an eager call works in tiles of tokens.
    """

    layers: tuple[Parts, ...]
    gating: Gating
    tile: int | None = None
    has_residual: bool = False

    is_matmul: ClassVar[bool] = True

    @property
    def packed(self) -> list[int]:
        return packed_positions(self.layers, 1 + self.has_residual)

    @property
    def takes_fp8_input(self) -> bool:
        return self.tile is None and all(parts.fp8 and not parts.dropouts for parts in self.layers[:-1])

    def suits(self, state: CallState, x: Tensor, *inputs: Any) -> bool:
        *ins, down = projections_of(self.layers, inputs[self.has_residual :])
        if not are_fusable(state, x, x.shape[-1], ins):
            return False
        widths = [each.weight.shape[0] for each in ins]
        if sum(widths) % 2 or widths[0] != widths[-1] or not are_fusable(state, x, sum(widths) // 2, [down]):
            return False
        return not self.has_residual or (
            inputs[0].shape == (*x.shape[:-1], down.weight.shape[0]) and inputs[0].is_contiguous()
        )

    def apply(self, x: Tensor, *inputs: Any) -> Sequence[Tensor]:
        if self.tile and not torch.compiler.is_compiling():
            reason = "a dispatch mode, such as selective checkpointing, must see its matmuls"
            reason = reason if runs_kernels(x) or not self.layers[0].fp8 else "FP8 is emulated here"
            warnings.warn(f"Tigon ignores mlp_tile in an MLP, because {reason}.", stacklevel=1)
        projections = projections_of(self.layers, inputs[self.has_residual :])
        if self.layers == (Parts(),) * 3 and self.gating.epilogues and runs_kernels(x):
            operands = [tensor.to(matmul_dtype(x)) for tensor in (rows_of(x), *[p.weight for p in projections])]
            y = traced.gated_mlp(*operands, self.gating.activation)[0]
            y = y.view(*x.shape[:-1], y.shape[1])
        else:
            halves = reference.project(x, projections[:-1], keyed := not is_traced())
            (y,) = reference.project(self.gating.apply(halves), projections[-1:], keyed)
        return (inputs[0] + y if self.has_residual else y,)

    def bind(self, state: CallState, x: Tensor, *inputs: Any) -> BoundStep | None:
        residual = inputs[0] if self.has_residual else None
        *ins, down = projections = projections_of(self.layers, inputs[self.has_residual :])
        if lacks_fp8_kernels(state, x, projections):
            return None
        tile = self.tile if self.tile and x.shape[:-1].numel() > self.tile else None
        halves = [result_dtype(each, x.dtype, state.matmul_dtype(x)) for each in ins]
        inner = functools.reduce(torch.promote_types, halves)
        operands = Operands(state, x, [ins, [down]], wide=tile is not None)
        dtype = result_dtype(down, inner, operands.dtype)
        dtype = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
        tensors = [tensor for each in projections for tensor in tensors_of(each)]
        y = on_meta((*x.shape[:-1], down.weight.shape[0]), dtype, x, residual, *tensors)
        passes = _Passes(operands, projections, self.gating, tile, y, residual)
        return BoundStep((y,), passes.forward, passes.backward)


class _Passes:
    """The forward and backward of a bound `GatedMLP`."""

    def __init__(
        self, operands: Operands, projections: Sequence[Projection], gating: Gating, tile: int | None, y: Tensor,
        residual: Tensor | None,
    ) -> None:  # fmt: skip
        self.operands, self.gating, self.tile, self.shape, self.dtype = operands, gating, tile, y.shape, y.dtype
        self.has_residual = residual is not None
        self.residual_wanted = residual.dtype if residual is not None and residual.requires_grad else None
        *ins, down = projections
        self.source = operands.source(needs_input(ins) or tile is not None)  # tiles repeat the gate and up
        self.wants_activated = needs_input([down])
        self.only_down = operands.x_wanted is None and not is_trained(*[x for each in ins for x in tensors_of(each)])

    def forward(self, x: Tensor, *tensors: Tensor) -> Any:
        residual = tensors[0] if self.has_residual else None
        x, cast = self.operands.cast(x, tensors[self.has_residual :])
        ins, down = self.operands.groups(cast)
        if self.tile is not None:  # backward repeats each tile's forward, with the same masks
            keys = (
                masks.new_keys(x, 2 * ceil_div(len(rows_of(x)), self.tile))
                if ins.has_dropout or down.has_dropout
                else None
            )
            return functools.partial(self._in_tiles, x, keys, residual, *cast), (self.source.keep(x), *cast, keys)
        activated, halves, kept = self.gating.forward(rows_of(x), ins, down)
        of_down = group.low_ranks(activated, down)
        if down.layers[0].magnitude is None:
            given = activated[:2] if isinstance(activated, Operand) else (activated, None)  # a replay takes tensors
            results: Any = functools.partial(self._deferred_down, *given, of_down.low, residual, *cast)
        else:  # DoRA's backward reads the last matmul's result
            results = (self._down(activated, of_down, down, residual),)
        return results, (self.source.keep(x), *cast, *group.flattened(kept), *group.flattened(of_down), *halves)

    def _deferred_down(
        self, values: Tensor, scales: Tensor | None, low: Any, residual: Tensor | None, *cast: Any
    ) -> Tensor:
        """The down projection, as work that a checkpoint's recomputation can skip."""
        activated = values if scales is None else Operand(values, scales, self.shape[:-1].numel(), self.operands.dtype)
        return self._down(activated, Kept(low, None, {}), self.operands.groups(cast)[1], residual)

    def _down(self, activated: Any, kept: Kept, down: Group, residual: Tensor | None) -> Tensor:
        return self._add_residual(group.results(activated, kept, down)[0].view(self.shape), residual)

    def _tiles(self, tokens: int, keys: Tensor | None) -> Iterator[tuple[slice, Any]]:
        """Each tile's rows, and the keys of its two groups."""
        for at, start in enumerate(range(0, tokens, size := self.tile or 1)):
            yield slice(start, start + size), (None, None) if keys is None else keys[2 * at : 2 * at + 2].split(1)

    def _in_tiles(self, x: Tensor, keys: Tensor | None, residual: Tensor | None, *cast: Any) -> Tensor:
        y, x, (ins, down) = x.new_empty(self.shape), rows_of(x), self.operands.groups(cast)
        for rows, own in self._tiles(len(x), keys):
            activated = self.gating.forward(x[rows], ins, down, own[0])[0]
            rows_of(y)[rows].copy_(group.results(activated, group.low_ranks(activated, down, own[1]), down)[0])
        return self._add_residual(y, residual)

    def _add_residual(self, y: Tensor, residual: Tensor | None) -> Tensor:
        if residual is None:
            return as_dtype(y, self.dtype)
        return y.add_(residual) if y.dtype == self.dtype else as_dtype(residual, self.dtype).add(y)

    def backward(self, saved: Sequence[Any], recompute: Any, d_total: Tensor) -> Sequence[Tensor | None]:
        operands, x_rows = self.operands, functools.partial(self.source.restore, saved[0], recompute)
        groups, (sums, into) = operands.groups(saved[1 : 1 + operands.count]), operands.new_sums()
        d_y, rest = rows_of(as_dtype(d_total, operands.dtype)).contiguous(), iter(saved[1 + operands.count :])
        if self.tile is None:
            kept = [group.unflattened(rest, each) for each in groups]
            # The halves are ours, and with no second backward to come their gradients can take their place.
            d_x = self._backward_rows(d_y, x_rows, groups, kept, list(rest), into, overwrite=not keeps_graph())
        else:
            x = x_rows()
            d_x = None if operands.x_wanted is None else torch.empty_like(x, dtype=operands.x_wanted)
            for rows, keys in self._tiles(len(x), next(rest)):
                d_x_tile = self._backward_tile(d_y[rows], x[rows], groups, keys, into)
                if d_x is not None and d_x_tile is not None:
                    d_x[rows] = d_x_tile
        grads = operands.gradients(d_x, sums)
        if self.has_residual:
            grads.insert(1, None if self.residual_wanted is None else d_total.to(self.residual_wanted))
        return grads

    def _backward_tile(self, d_y: Tensor, x: Tensor, groups: Sequence[Group], keys: Any, sums: Any) -> Tensor | None:
        """Recomputes one tile's forward, and runs its backward."""
        ins, down = groups
        activated, halves, kept = self.gating.forward(x, ins, down, keys[0])
        of_down = group.low_ranks(activated, down, keys[1])
        if down.layers[0].magnitude is not None:
            group.results(activated, of_down, down)
        del activated
        return self._backward_rows(d_y, lambda: x, groups, [kept, of_down], halves, sums, overwrite=True)

    def _backward_rows(
        self, d_y: Tensor, x_rows: Callable[[], Tensor | None], groups: Sequence[Group], kept: Sequence[Kept],
        halves: Sequence[Tensor], sums: Any, overwrite: bool,
    ) -> Tensor | None:  # fmt: skip
        """Adds to the parameters' sums, and returns the input's gradient."""
        down, x_wanted = group.upstream(groups[1], kept[1], [d_y], sums[1]), self.operands.x_wanted
        if self.only_down:
            group.weight_gradients(self.gating.apply(halves) if self.wants_activated else None, down)
            return None
        cast = None
        if self.gating.casts_backward(groups[0]):
            cast = group.Fp8Gradients(groups[0].layers, sums[0], len(d_y))
            d_halves, activated = self.gating.cast_backward(down, halves, groups[0], cast.by_rows, overwrite)
        else:
            d_halves, activated = self.gating.backward(down, halves, self.wants_activated, overwrite)
        group.weight_gradients(activated, down)
        del activated, down
        ins = group.upstream(groups[0], kept[0], d_halves, sums[0], cast)
        d_x = None if x_wanted is None else group.input_gradient(ins, x_wanted)
        group.weight_gradients(x_rows(), ins)
        return d_x
