"""Converts between linear layers and the flat list of inputs in which a step takes them.

Each layer gives its weight's tensors, [its bias], each adapter's a and b, and [its magnitude]. All the scales follow.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.ops.layer.step import CallState, is_trained
from tigon.ops.linear.group import Group, Layer
from tigon.ops.linear.inputs import Recompute, Saved, Unneeded, as_dtype
from tigon.ops.linear.lora.adapters import Adapters, Lora
from tigon.ops.linear.reference import Projection
from tigon.ops.linear.sums import GradientSum
from tigon.ops.linear.weights import FourBit, Quantisation


class Parts(NamedTuple):
    """Describes a linear layer: which tensors it has beside its weight, and how that weight is stored."""

    bias: bool = False
    dropouts: tuple[float, ...] = ()  # one for each adapter
    magnitude: bool = False
    quantisation: Quantisation | None = None
    fp8: bool = False  # all layers of a step agree on it

    @property
    def packed(self) -> int:
        """The number of tensors that hold its quantised weight, or 0 for a dense one."""
        return 0 if self.quantisation is None else self.quantisation.tensors

    @property
    def tensors(self) -> int:
        """The number of its tensors in the flat list."""
        return (self.packed or 1) + self.bias + 2 * len(self.dropouts) + self.magnitude


def packed_positions(layers: Sequence[Parts], start: int) -> list[int]:
    """The positions of the tensors that hold quantised weights, if the layers' tensors begin at `start`."""
    found: list[int] = []
    for parts in layers:
        found += range(start, start + parts.packed)
        start += parts.tensors
    return found


def projections_of(layers: Sequence[Parts], inputs: Sequence[Any]) -> list[Projection]:
    """Rebuilds the layers from the flat list."""
    count = sum([parts.tensors for parts in layers])
    tensors, scales, found = iter(inputs[:count]), iter(inputs[count:]), []
    for parts in layers:
        if parts.quantisation is None:
            weight = next(tensors)
        else:
            weight = FourBit(parts.quantisation, tuple([next(tensors) for _ in range(parts.packed)]))
        bias = next(tensors) if parts.bias else None
        adapters = tuple([Lora(next(tensors), next(tensors), next(scales), rate) for rate in parts.dropouts])
        found.append(Projection(weight, bias, adapters, next(tensors) if parts.magnitude else None, parts.fp8))
    return found


def parts_of(projection: Projection) -> Parts:
    weight, bias, adapters, magnitude, fp8 = projection
    quantisation = weight.quantisation if isinstance(weight, FourBit) else None
    return Parts(bias is not None, tuple([each.dropout for each in adapters]), magnitude is not None, quantisation, fp8)


def tensors_of(projection: Projection) -> list[Tensor]:
    weight, bias, adapters, magnitude, _ = projection
    weights = weight.tensors if isinstance(weight, FourBit) else (weight,)
    return [x for x in (*weights, bias, *[x for each in adapters for x in each[:2]], magnitude) if x is not None]


def scales_of(projections: Sequence[Projection]) -> list[float]:
    return [adapter.scale for each in projections for adapter in each.adapters]


def are_fusable(state: CallState, x: Tensor, width: int, projections: Sequence[Projection]) -> bool:
    """Whether the layers take rows of this width, their matmuls have the dtype of `x`'s, and all adapters share one."""
    dtype, low_dtypes = state.matmul_dtype(x), set()
    for weight, bias, adapters, magnitude, _ in projections:
        if isinstance(weight, FourBit):
            if not _suits_four_bits(state, x, weight.quantisation.compute_dtype):
                return False
        elif any(each is not None and state.matmul_dtype(each) != dtype for each in (weight, bias)):
            return False
        outputs = weight.shape[0]
        if tuple(weight.shape) != (outputs, width):
            return False
        if any(vector is not None and vector.shape != (outputs,) for vector in (bias, magnitude)):
            return False
        for a, b, _, _ in adapters:
            low_dtypes |= {state.matmul_dtype(a), state.matmul_dtype(b)}
            if (a.shape[1:], b.shape) != ((width,), (outputs, len(a))):
                return False
    return len(low_dtypes) == 0 or low_dtypes == {dtype} or (low_dtypes == {torch.float32} and dtype.itemsize == 2)


def _suits_four_bits(state: CallState, x: Tensor, compute_dtype: torch.dtype) -> bool:
    """Whether bitsandbytes would multiply in the same dtype. It casts to its compute dtype, and autocast then applies.

    An empty input is refused, since bitsandbytes guesses the result's width for it.
    """
    dtype = state.matmul_dtype(x)
    is_own = compute_dtype == dtype or (compute_dtype == torch.float32 and state.autocast == dtype)
    return is_own and x.dtype in (dtype, torch.float32) and 0 not in x.shape


def lacks_fp8_kernels(state: CallState, x: Tensor, projections: Sequence[Projection]) -> bool:
    """Whether these are FP8 layers that the kernels cannot run. `fp8_linear` then emulates them, or raises."""
    if not projections[0].fp8:
        return False
    return not (state.kernels and state.has_fp8 and x.numel() and all(each.weight.numel() for each in projections))


def result_dtype(projection: Projection, x_dtype: torch.dtype, dtype: torch.dtype) -> torch.dtype:
    """The dtype of a layer's output: that of its matmul, or for a 4-bit layer the input's, as in bitsandbytes."""
    return x_dtype if isinstance(projection.weight, FourBit) else dtype


def needs_input(projections: Sequence[Projection]) -> bool:
    """Whether backward needs the layers' input, because a weight that reads it is trained."""
    dense = [each.weight for each in projections if isinstance(each.weight, Tensor)]
    return is_trained(*dense, *[adapter.a for each in projections for adapter in each.adapters])


class Operands:
    """Casts a call's tensors as `F.linear` would, and knows which gradients are wanted, and in which dtype.

    A matmul gives its operands' dtype, or fp32: for a tensor that is fp32, and with `wide` for every parameter.
    """

    def __init__(self, state: CallState, x: Tensor, groups: Sequence[Sequence[Projection]], wide: bool = False) -> None:
        """Each of the `groups` is a list of layers that read the same input."""
        self.dtype = dtype = state.matmul_dtype(x)
        widest, projections = (
            torch.float32 if dtype.itemsize == 2 else dtype,
            [each for group in groups for each in group],
        )

        def wanted(tensor: Tensor, own: torch.dtype, wide: bool) -> torch.dtype | None:
            return None if not tensor.requires_grad else widest if wide or tensor.dtype == widest else own

        self.x_wanted, self._x_dtype, self._recomputed = wanted(x, dtype, False), x.dtype, state.recomputed
        self._layers, self._scales = [parts_of(each) for each in projections], scales_of(projections)
        self._sizes, self._adapters = [len(group) for group in groups], [_adapters(state, x, each) for each in groups]
        self._bases = [parts._replace(dropouts=()) for parts in self._layers]
        self._wanted: list[torch.dtype | None] = []
        for parts, each in zip(self._layers, projections, strict=True):
            own = [dtype] * ((parts.packed or 1) + parts.bias)
            own += [state.matmul_dtype(half) for adapter in each.adapters for half in adapter[:2]]
            own += [] if each.magnitude is None else [each.magnitude.dtype]
            self._wanted += [wanted(*pair, wide) for pair in zip(tensors_of(each), own, strict=True)]
        self.count = len(groups) + sum(parts.tensors for parts in self._bases)

    def source(self, is_needed: bool) -> Any:
        """The object that keeps `x` for backward: see `inputs.py`."""
        return Unneeded() if not is_needed else Recompute(self.dtype) if self._recomputed else Saved()

    def cast(self, x: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Any]]:
        """`x`, and what backward needs of the layers: each group's packed adapters, and then the other tensors."""
        groups = self._grouped(projections := projections_of(self._layers, [*tensors, *self._scales]))
        found: list[Any] = [
            adapters and adapters.pack([lora for each in group for lora in each.adapters])
            for adapters, group in zip(self._adapters, groups, strict=True)
        ]
        for weight, bias, _, magnitude, fp8 in projections:  # an FP8 operand is cast straight from an fp32 weight
            found += (
                weight.tensors if isinstance(weight, FourBit) else [weight.detach() if fp8 else self._operand(weight)]
            )
            found += [] if bias is None else [self._operand(bias)]
            found += [] if magnitude is None else [magnitude.detach()]
        return as_dtype(x, self.dtype), found

    def _operand(self, x: Tensor) -> Tensor:
        """A parameter in the matmuls' dtype. It is detached, so that backward reads the storage that forward did."""
        return x.detach() if x.dtype == self.dtype else x.to(self.dtype)

    def groups(self, cast: Sequence[Any]) -> list[Group]:
        """Rebuilds the groups from the list that `cast` returned."""
        found, bases = [], projections_of(self._bases, cast[len(self._sizes) :])
        groups = self._grouped(zip(bases, self._layers, strict=True))
        for adapters, packed, group in zip(self._adapters, cast, groups, strict=False):
            layers, first = [], 0
            for base, parts in group:
                layers.append(Layer(base.weight, base.bias, base.magnitude, range(first, first + len(parts.dropouts))))
                first += len(parts.dropouts)
            found.append(Group(layers, adapters and adapters._replace(packed=packed.contiguous()), group[0][1].fp8))
        return found

    def new_sums(self) -> tuple[list[GradientSum], list[list[Projection]]]:
        """A `GradientSum` for each parameter: as a flat list in input order, and arranged as each group's layers."""
        sums = [GradientSum(dtype) for dtype in self._wanted]
        return sums, self._grouped(projections_of(self._layers, [*sums, *self._scales]))

    def _grouped(self, layers: Iterable[Any]) -> list[list[Any]]:
        rest = iter(layers)
        return [list(itertools.islice(rest, size)) for size in self._sizes]

    def gradients(self, d_x: Tensor | None, sums: Sequence[GradientSum]) -> list[Tensor | None]:
        """The gradients, in the order of the step's inputs."""
        d_x = None if d_x is None else as_dtype(d_x, self._x_dtype)
        return [d_x, *[each.total for each in sums]]


def _adapters(state: CallState, x: Tensor, group: Sequence[Projection]) -> Adapters | None:
    if not (loras := [lora for each in group for lora in each.adapters]):
        return None
    has_work = all(0 not in each.shape for each in (x, *[half for lora in loras for half in lora[:2]]))
    return Adapters.of(loras, state.matmul_dtype(loras[0].a), state.kernels and has_work)
