"""RMSNorm: checks, autograd and the public function."""

from typing import Any, Literal

import torch
from torch import Tensor

from tigon.ops.norm import reference
from tigon.runtime.checks import check_choice, check_floats, check_number, check_shape
from tigon.runtime.gate import runs_kernels
from tigon.runtime.operator import Values, kernel_operator


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    cast: Literal["late", "early"] = "late",
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * (weight + offset)` over the last axis, computed in fp32.

    `cast="late"` rounds once, to the dtype of `x`, as Gemma does. `cast="early"` rounds to it before scaling, as
    Llama does, and the result has the wider of the two dtypes. With no weight nothing is scaled.
    """
    check_floats("x", x, min_axes=1)
    if weight is not None:
        check_floats("weight", weight, x)
        check_shape("weight", weight, x.shape[-1:], "the last axis of x")
    check_number("eps", eps, least=0)
    check_number("offset", offset)
    check_choice("cast", cast, ("late", "early"))
    if not runs_kernels(x, weight):
        return reference.rms_norm(x, weight, eps=eps, offset=offset, cast=cast)
    options = (float(eps), float(offset), cast == "early")
    if x.ndim == 4 and x.stride(1) < x.stride(2):  # attention heads, transposed: go in memory order, with no copy
        return _forward(x.transpose(1, 2), weight, *options)[0].transpose(1, 2)
    return _forward(x, weight, *options)[0]


@kernel_operator("rms_norm", "tigon.ops.norm.kernels:forward")
def _forward(x: Tensor, weight: Tensor | None, eps: float, offset: float, early: bool) -> tuple[Tensor, Tensor]:
    y = x.new_empty(x.shape, dtype=reference.result_dtype(x, weight, early))
    inverse_rms = x.new_empty(x.shape[:-1], dtype=torch.float32)
    return y, inverse_rms


@kernel_operator("rms_norm_backward", "tigon.ops.norm.kernels:backward")
def _backward(
    d_y: Tensor, x: Tensor, weight: Tensor | None, inverse_rms: Tensor, offset: float, want_x: bool, want_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    d_x = x.new_empty(x.shape) if want_x else None
    d_weight = weight.new_empty(weight.shape) if want_weight and weight is not None else None
    return d_x, d_weight


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    x, weight, _, ctx.offset, _ = inputs
    ctx.mark_non_differentiable(outputs[1])
    ctx.save_for_backward(x, weight, outputs[1])


def _gradients(ctx: Any, d_y: Tensor, _: None) -> Values:
    return _backward(d_y, *ctx.saved_tensors, ctx.offset, *ctx.needs_input_grad[:2])


_forward.differentiate(_save, _gradients)
