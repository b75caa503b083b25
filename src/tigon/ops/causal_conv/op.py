"""The depthwise causal convolution: checks, autograd and the public function."""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.causal_conv import reference
from tigon.runtime.checks import check_floats, check_shape
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import Values, kernel_operator, new_gradient, wanted_dtypes
from tigon.runtime.sequences import checked_bounds
from tigon.runtime.sharding import refuse_dtensors

MAX_WIDTH = 4


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`activation(bias + sum(weight[:, -1 - i] * x[t - i] for i in range(width)))`, with zeros before each sequence.

    Args:
        x: [batch, tokens, channels], of any float dtype.
        weight: [channels, width], of any float dtype, for a width of up to 4: a depthwise `conv.weight.squeeze(1)`.
        bias: [channels], of any float dtype.
        activation: None or "silu".
        cu_seqlens: [sequences + 1], integer bounds among all `batch * tokens`. By default each row is a sequence.

    Returns:
        [batch, tokens, channels], computed in fp32 and rounded to the dtype of `x`.
    """
    check_floats("x", x)
    if x.ndim != 3:
        raise ValueError(f"x has shape {list(x.shape)}; expected [batch, tokens, channels]")
    check_floats("weight", weight, x)
    if weight.ndim != 2 or weight.shape[0] != x.shape[2] or not 0 < weight.shape[1] <= MAX_WIDTH:
        expected = f"[{x.shape[2]}, width], with the channels of x and a width from 1 to {MAX_WIDTH}"
        raise ValueError(f"weight has shape {list(weight.shape)}; expected {expected}")
    if bias is not None:
        check_floats("bias", bias, x)
        check_shape("bias", bias, x.shape[2:], "one value a channel of x")
    if activation not in (None, "silu"):
        raise ValueError(f"activation is {activation!r}; expected None or 'silu'")
    refuse_dtensors(x=x, weight=weight, bias=bias, cu_seqlens=cu_seqlens)
    return convolve(x, weight, bias, activation, checked_bounds(cu_seqlens, x))


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, bounds: Tensor | None) -> Tensor:
    """`causal_conv1d` with no checks. The bounds are int32."""
    if not runs_kernels(x, weight, bias):
        return reference.causal_conv1d(x, weight, bias, activation=activation, cu_seqlens=bounds)
    return _forward(x, weight, bias, bounds, activation is not None)


@kernel_operator("causal_conv1d", "tigon.ops.causal_conv.kernels:forward", replay=True)
def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, silu: bool) -> Tensor:
    return x.new_empty(x.shape)


@kernel_operator("causal_conv1d_backward", "tigon.ops.causal_conv.kernels:backward", replay=True)
def _backward(
    d_y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, silu: bool,
    x_dtype: torch.dtype | None, weight_dtype: torch.dtype | None, bias_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    return new_gradient(x, x_dtype), new_gradient(weight, weight_dtype), new_gradient(bias, bias_dtype)


def _save(ctx: Any, inputs: Values, _: Tensor) -> None:
    ctx.options = inputs[4], *wanted_dtypes(inputs[:3])
    ctx.save_for_backward(*inputs[:4])


_forward.differentiate(_save, lambda ctx, d_y: _backward(d_y, *ctx.saved_tensors, *ctx.options))
