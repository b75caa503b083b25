"""Gated activations: checks, autograd and the public functions."""

from typing import Any

from torch import Tensor

from tigon.ops.gated import reference
from tigon.runtime.checks import check_dtype, check_floats, check_shape
from tigon.runtime.gate import runs_kernels
from tigon.runtime.operator import Values, kernel_operator


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, computed in fp32 and rounded once."""
    _check(gate, up)
    return _forward(gate, up, "silu") if runs_kernels(gate) else reference.swiglu(gate, up)


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """`gelu(gate, approximate="tanh") * up`, computed in fp32 and rounded once."""
    _check(gate, up)
    return _forward(gate, up, "gelu_tanh") if runs_kernels(gate) else reference.geglu(gate, up)


def _check(gate: Tensor, up: Tensor) -> None:
    check_floats("gate", gate)
    check_floats("up", up, gate)
    check_shape("up", up, gate.shape, "as gate has")
    check_dtype("up", up, gate.dtype, "as gate has")


@kernel_operator("gated", "tigon.ops.gated.kernels:forward")
def _forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return gate.new_empty(gate.shape)


@kernel_operator("gated_backward", "tigon.ops.gated.kernels:backward")
def _backward(
    d_y: Tensor, gate: Tensor, up: Tensor, activation: str, want_gate: bool, want_up: bool
) -> tuple[Tensor | None, Tensor | None]:
    return gate.new_empty(gate.shape) if want_gate else None, up.new_empty(up.shape) if want_up else None


def _save(ctx: Any, inputs: Values, y: Tensor) -> None:
    gate, up, ctx.activation = inputs
    ctx.save_for_backward(gate, up)


def _gradients(ctx: Any, d_y: Tensor) -> Values:
    return _backward(d_y, *ctx.saved_tensors, ctx.activation, *ctx.needs_input_grad[:2])


_forward.differentiate(_save, _gradients)
