"""A gated MLP's activation and its backward: in a matmul's epilogue where that is faster, or else on their own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.ops.fp8.operands import Operand, new_operand
from tigon.ops.fp8.reference import BLOCK
from tigon.ops.gated import reference as gated_reference
from tigon.ops.gated.activation import Activation
from tigon.ops.gated.op import gated
from tigon.ops.linear import group
from tigon.ops.linear.group import Group, Kept, Upstream
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.layout import describable
from tigon.runtime.operator import lazy_import, on_device_of
from tigon.runtime.replay import as_one_call, replayed

_matmul_kernels = lazy_import("tigon.ops.linear.kernels")
_gated_kernels = lazy_import("tigon.ops.gated.kernels")
_fp8_kernels = lazy_import("tigon.ops.gated.fp8_kernels")


class Gating(NamedTuple):
    """How an MLP gates. Its "halves" are the results of the gate and up layers: two matrices, or one packed one."""

    activation: Activation
    interleaved: bool = False
    epilogues: bool = True

    @property
    def _may_fuse(self) -> bool:
        return self.epilogues and not self.interleaved

    def apply(self, halves: Sequence[Tensor]) -> Tensor:
        return gated(*_pair(halves), self.activation, self.interleaved)

    def forward(self, x: Any, ins: Group, down: Group, key: Tensor | None = None) -> tuple[Any, list[Tensor], Kept]:
        """Runs the gate and up layers on a matrix. Returns the activation, the halves, and what else backward needs."""
        kept, weights = group.low_ranks(x, ins, key), [layer.weight for layer in ins.layers]
        is_plain = self._may_fuse and ins.is_plain and all(layer.bias is None for layer in ins.layers)
        if is_plain and runs_kernels(x) and _matmul_kernels().pays(x, sum(map(len, weights))):
            activated, *halves = _matmul_and_gate(self, x, *weights)
            return activated, halves, kept
        halves = group.results(x, kept, ins)
        casts = down.fp8 and not self.interleaved
        return self._cast_forward(halves, down.adapters is not None) if casts else self.apply(halves), halves, kept

    def _cast_forward(self, halves: Sequence[Tensor], plain_too: bool) -> Operand:
        """The activation as the down projection's FP8 operand. `plain_too` also keeps it unquantised, for adapters."""
        gate, up = _split_halves(halves, 1)
        activated = new_operand(gate, *gate.shape)._replace(plain=gate.new_empty(gate.shape) if plain_too else None)
        with on_device_of(gate):
            _fp8_kernels().forward(gate, up, self.activation, activated)
        return activated

    def casts_backward(self, ins: Group) -> bool:
        """Whether `cast_backward` applies. In a packed FP8 layer, up's gradient must start at a block's edge."""
        return (
            ins.fp8 and not self.interleaved and (len(ins.layers) == 2 or len(ins.layers[0].weight) % (2 * BLOCK) == 0)
        )

    def cast_backward(
        self, down: Upstream, halves: Sequence[Tensor], ins: Group, cast: Operand, overwrite: bool
    ) -> tuple[Sequence[Any], Any]:
        """As `backward`, but it writes the FP8 operand `cast`, and plain tensors only for a bias or an adapter."""
        d_activated, halves = group.input_gradient(down, halves[0].dtype), [half.contiguous() for half in halves]
        again = new_operand(d_activated, *d_activated.shape[::-1]) if any(down.cast.trained) else None
        activated = None if down.group.adapters is None else d_activated
        d_halves: Sequence[Any] = [None] * len(halves)
        if reads_plain := ins.adapters is not None or any(layer.bias is not None for layer in ins.layers):
            d_halves = halves if overwrite and again is None else [torch.empty_like(half) for half in halves]
        with on_device_of(d_activated):
            _fp8_kernels().backward(
                d_activated, *_split_halves(halves, 1), self.activation, cast, again,
                *(_split_halves(d_halves, 1) if reads_plain else (None, None)), activated,
            )  # fmt: skip
        return d_halves, activated if again is None else again._replace(plain=activated)

    def backward(
        self, down: Upstream, halves: Sequence[Tensor], want_activated: bool, overwrite: bool
    ) -> tuple[list[Tensor], Tensor | None]:
        """Returns the halves' gradients, with `overwrite` in their place, and the recomputed activation."""
        d_y: Any = down.d_ys[0]
        weight = down.group.layers[0].weight
        if not runs_kernels(d_y):
            d_activated = group.input_gradient(down, d_y.dtype)
            with torch.enable_grad():
                leaves = [half.detach().requires_grad_() for half in halves]
                again = gated_reference.gated(*_pair(leaves), self.activation, self.interleaved)
            return list(torch.autograd.grad(again, leaves, d_activated)), again.detach()

        halves = [half.contiguous() for half in halves]  # a hook on saved tensors may have changed their layout
        d_halves = halves if overwrite else [torch.empty_like(half) for half in halves]
        if self._may_fuse and down.group.is_plain and _matmul_kernels().pays(d_y, weight.shape[1]):
            return d_halves, _matmul_and_gate_backward(self, d_y, weight, halves, d_halves, want_activated)
        d_activated = group.input_gradient(down, d_y.dtype)
        return d_halves, self.activation_backward(d_activated, halves, d_halves, want_activated)

    def activation_backward(
        self, d_activated: Any, halves: Sequence[Tensor], d_halves: Sequence[Tensor], again: bool
    ) -> Any:
        """Fills `d_halves`. With `again`, it also recomputes the activation over `d_activated`, and returns that."""
        activated, options = d_activated if again else None, (self.activation, self.interleaved, True, len(halves) == 2)
        with on_device_of(d_activated):
            _gated_kernels().backward(d_activated, *_pair(halves), *options, *_pair(d_halves), activated)
        return activated


@as_one_call
def _matmul_and_gate(gating: Gating, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """Returns the activation and the halves. It reads the weights' addresses, which differ between layers."""
    gate, up = _split_halves(weights, 0)
    return _matmul_and_gate_at(gating, up.data_ptr() - gate.data_ptr(), x, *weights)


@replayed
def _matmul_and_gate_at(gating: Gating, distance: int, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    kernels, apart = _matmul_kernels(), _split_halves(weights, 0)
    if not kernels.can_load(x, *apart, distance):
        halves = [x.mm(weight.t()) for weight in weights]
        return gating.apply(halves), *halves
    halves, activated = [x.new_empty(len(x), len(weight)) for weight in weights], x.new_empty(len(x), len(apart[0]))
    with on_device_of(x):
        kernels.forward(x, *apart, distance, gating.activation, *_split_halves(halves, 1), activated)
    return activated, *halves


def _matmul_and_gate_backward(
    gating: Gating, d_y: Tensor, weight: Tensor, halves: Sequence[Tensor], d_halves: Sequence[Tensor], again: bool
) -> Tensor | None:
    if not (describable(d_y) and describable(weight)):
        return gating.activation_backward(d_y.mm(weight), halves, d_halves, again)
    activated = d_y.new_empty(len(d_y), weight.shape[1]) if again else None
    with on_device_of(d_y):
        _matmul_kernels().backward(
            d_y, weight, *_split_halves(halves, 1), gating.activation, *_split_halves(d_halves, 1), activated
        )
    return activated


def _pair(halves: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    """The halves as `gate, up`, where `up` is None if they are packed in one."""
    return halves[0], halves[1] if len(halves) == 2 else None


def _split_halves(halves: Sequence[Tensor], axis: int) -> Sequence[Tensor]:
    """The halves as two tensors, also if they are packed along this axis."""
    return halves if len(halves) == 2 else halves[0].tensor_split(2, axis)
