"""Gated activations: checks, autograd and the public functions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tigon.ops.gated import reference
from tigon.ops.gated.activation import GELU, GELU_TANH, SILU, Activation, clamped_silu
from tigon.runtime.checks import (
    check_choice,
    check_dtype,
    check_flag,
    check_floats,
    check_number,
    check_positive,
    check_shape,
)
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import Values, kernel_operator
from tigon.runtime.sharding import any_dtensor, on_shards


def swiglu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    alpha: float = 1.0,
    limit: float | None = None,
    clamp: str = "before",
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """`gate * sigmoid(alpha * gate) * (up + up_offset)`, by default `silu(gate) * up`, in fp32 and rounded once.

    Args:
        gate: [..., width], of any float dtype. Without `up` it is [..., 2 * width]: the gate's half, then up's.
        up: [..., width], in the dtype of `gate`.
        alpha: The sigmoid's steepness. 1.702 gives quick GELU.
        limit: Clamps `up` to `[-limit, limit]`, ahead of its offset, and the gate to at most `limit`.
        clamp: Whether the gate is clamped `"before"` or `"after"` its activation.
        up_offset: A number that is added to `up`.
        interleaved: Without `up`, the gate is in the even columns and up in the odd ones.

    Returns:
        [..., width], in the dtype of `gate`.
    """
    _check(gate, up, interleaved)
    return gated(gate, up, checked_silu(alpha, limit, clamp, up_offset), interleaved)


def checked_silu(alpha: float, limit: float | None, clamp: str, up_offset: float) -> Activation:
    """Checks the options of `swiglu`, and returns their `Activation`."""
    if limit is None and alpha == 1 and up_offset == 0 and clamp == "before":
        return SILU
    check_positive("alpha", alpha)
    if limit is not None:
        check_positive("limit", limit)
    check_choice("clamp", clamp, ("before", "after"))
    check_number("up_offset", up_offset)
    return clamped_silu(alpha, limit, clamp, up_offset)


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: str = "tanh", interleaved: bool = False) -> Tensor:
    """`gelu(gate, approximate) * up`, in fp32 and rounded once.

    Args:
        gate: [..., width], of any float dtype. Without `up` it is [..., 2 * width]: the gate's half, then up's.
        up: [..., width], in the dtype of `gate`.
        approximate: `"tanh"`, or `"none"` for exact GELU.
        interleaved: Without `up`, the gate is in the even columns and up in the odd ones.

    Returns:
        [..., width], in the dtype of `gate`.
    """
    _check(gate, up, interleaved)
    check_choice("approximate", approximate, ("tanh", "none"))
    return gated(gate, up, GELU_TANH if approximate == "tanh" else GELU, interleaved)


def relu_squared(x: Tensor) -> Tensor:
    """`relu(x) ** 2`. Only `x` is saved for backward.

    Args:
        x: Any shape and float dtype.

    Returns:
        A tensor with the shape and dtype of `x`, also under autocast.
    """
    check_floats("x", x)
    if any_dtensor(x):
        return on_shards(relu_squared, (x,), whole=0)
    return (_squared if runs_kernels(x) else reference.relu_squared)(x)


def gated(gate: Tensor, up: Tensor | None, activation: Activation, interleaved: bool = False) -> Tensor:
    """Applies any gated activation, to arguments that the caller has checked."""
    if any_dtensor(gate, up):
        return on_shards(gated, (gate, up), whole=int(up is None), activation=activation, interleaved=interleaved)
    return (_forward if runs_kernels(gate) else reference.gated)(gate, up, activation, interleaved)


def _check(gate: Tensor, up: Tensor | None, interleaved: bool) -> None:
    check_floats("gate", gate)
    check_flag("interleaved", interleaved)
    if up is None:
        if gate.ndim == 0 or gate.shape[-1] % 2:
            raise ValueError(f"gate has shape {list(gate.shape)}; expected an even last axis, since up is None")
        return
    if interleaved:
        raise ValueError("interleaved is True; expected False, since up is a tensor of its own")
    check_floats("up", up, gate)
    check_shape("up", up, gate.shape, "as gate has")
    check_dtype("up", up, gate.dtype, "as gate has")


@kernel_operator("gated", "tigon.ops.gated.kernels:forward", replay=True)
def _forward(gate: Tensor, up: Tensor | None, activation: Sequence[float], interleaved: bool) -> Tensor:
    return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2) if up is None else gate.shape)


@kernel_operator("gated_backward", "tigon.ops.gated.kernels:backward", replay=True)
def _backward(
    d_y: Tensor,
    gate: Tensor,
    up: Tensor | None,
    activation: Sequence[float],
    interleaved: bool,
    want_gate: bool,
    want_up: bool,
) -> tuple[Tensor | None, Tensor | None]:
    return gate.new_empty(gate.shape) if want_gate else None, gate.new_empty(gate.shape) if want_up else None


def _save(ctx: Any, inputs: Values, y: Tensor) -> None:
    gate, up, ctx.activation, ctx.interleaved = inputs
    ctx.save_for_backward(gate, up)


def _gradients(ctx: Any, d_y: Tensor) -> Values:
    return _backward(d_y, *ctx.saved_tensors, ctx.activation, ctx.interleaved, *ctx.needs_input_grad[:2])


_forward.differentiate(_save, _gradients)


@kernel_operator("relu_squared", "tigon.ops.gated.kernels:relu_squared_forward", replay=True)
def _squared(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@kernel_operator("relu_squared_backward", "tigon.ops.gated.kernels:relu_squared_backward", replay=True)
def _squared_backward(d_y: Tensor, x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


_squared.differentiate(
    lambda ctx, inputs, y: ctx.save_for_backward(*inputs),
    lambda ctx, d_y: (_squared_backward(d_y, *ctx.saved_tensors),),
)
