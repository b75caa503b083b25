"""Linear layers that share an input, as a step of a layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from tigon.ops.layer.step import BoundStep, CallState, on_meta
from tigon.ops.linear import group, reference
from tigon.ops.linear.inputs import as_dtype, rows_of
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
from tigon.runtime.modes import is_traced


@dataclass(frozen=True)
class Projections:
    """`x, *the layers' tensors, *their adapters' scales -> each layer's result`."""

    layers: tuple[Parts, ...]

    is_matmul: ClassVar[bool] = True

    @property
    def packed(self) -> list[int]:
        return packed_positions(self.layers, 1)

    @property
    def takes_fp8_input(self) -> bool:
        return all(parts.fp8 and not parts.dropouts for parts in self.layers)

    @property
    def takes_deferred_gradient(self) -> bool:
        return self.takes_fp8_input and not any(parts.bias for parts in self.layers)

    def suits(self, state: CallState, x: Tensor, *inputs: Any) -> bool:
        return are_fusable(state, x, x.shape[-1], projections_of(self.layers, inputs))

    def apply(self, x: Tensor, *inputs: Any) -> Sequence[Tensor]:
        return reference.project(x, projections_of(self.layers, inputs), keyed=not is_traced())

    def bind(self, state: CallState, x: Tensor, *inputs: Any) -> BoundStep | None:
        if lacks_fp8_kernels(state, x, projections := projections_of(self.layers, inputs)):
            return None
        operands = Operands(state, x, [projections])
        source, outputs = operands.source(needs_input(projections)), []
        for each in projections:
            dtype = result_dtype(each, x.dtype, operands.dtype)
            outputs.append(on_meta((*x.shape[:-1], each.weight.shape[0]), dtype, x, *tensors_of(each)))
        layouts = [(y.shape, y.dtype) for y in outputs]

        def forward(x: Tensor, *tensors: Tensor) -> Any:
            x, cast = operands.cast(x, tensors)
            (layers,) = operands.groups(cast)
            kept = group.low_ranks(rows := rows_of(x), layers)
            ys = zip(group.results(rows, kept, layers), layouts, strict=True)
            saved = source.keep(x), *cast, *group.flattened(kept)
            return [as_dtype(y, dtype).view(shape) for y, (shape, dtype) in ys], saved

        def backward(saved: Sequence[Any], recompute: Any, *d_ys: Tensor | None) -> Sequence[Tensor | None]:
            (layers,), (sums, (into,)) = operands.groups(saved[1 : 1 + operands.count]), operands.new_sums()
            kept = group.unflattened(iter(saved[1 + operands.count :]), layers)
            rows = [None if d_y is None else as_dtype(rows_of(d_y), operands.dtype) for d_y in d_ys]
            used = group.upstream(layers, kept, rows, into)
            d_x = None if operands.x_wanted is None else group.input_gradient(used, operands.x_wanted)
            group.weight_gradients(source.restore(saved[0], recompute), used)
            return operands.gradients(d_x, sums)

        return BoundStep(outputs, forward, backward)
