"""A linear layer in FP8: checks, autograd and the public function."""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.fp8 import matmuls, reference
from tigon.runtime.checks import MissingDtype, check_dtype, check_floats, check_shape
from tigon.runtime.device import limits
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.hardware import ACCELERATORS
from tigon.runtime.modes import run_while_compiling
from tigon.runtime.operator import Operator, Values
from tigon.runtime.precision import matmul_dtype
from tigon.runtime.replay import replayed
from tigon.runtime.sharding import refuse_dtensors


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with the operands of all three matmuls rounded to e4m3 in blocks of 128, and sums in fp32.

    Args:
        x: [..., in_features], in fp32, bf16 or fp16. float64 is not rounded.
        weight: [out_features, in_features], in the dtype of `x` unless autocast is on.
        bias: [out_features], in the dtype of `x` unless autocast is on.

    Returns:
        [..., out_features], in the dtype of `x` or in autocast's.
    """
    refuse_dtensors(x=x, weight=weight, bias=bias)
    check_floats("x", x, min_axes=1)
    check_floats("weight", weight, x)
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight has shape {list(weight.shape)}; expected [outputs, {x.shape[-1]}]")
    if bias is not None:
        check_floats("bias", bias, x)
        check_shape("bias", bias, weight.shape[:1], "one for each row of weight")
    dtype = matmul_dtype(x)
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None and matmul_dtype(value) != dtype:
            check_dtype(name, value, x.dtype, "as x has")
    require_fp8(x.device)
    if not runs_kernels(x, weight):
        return reference.fp8_linear(x, weight, bias)
    y = _forward(x.to(dtype).reshape(x.shape[:-1].numel(), x.shape[-1]), weight)
    return (y if bias is None else y + bias.to(dtype)).view(*x.shape[:-1], len(weight))


def require_fp8(device: torch.device) -> None:
    if not has_fp8(device):
        raise MissingDtype(
            f"{device} has no FP8 matrix units. FP8 needs an NVIDIA GPU from sm89 (RTX 40, L4, H100) on, or an AMD "
            "MI300 or RDNA4; a CPU emulates it."
        )


@run_while_compiling
def has_fp8(device: torch.device) -> bool:
    return device.type in ("cpu", "meta", *ACCELERATORS) and limits(device).fp8 is not None


def _new_result(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _result(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_meta or not (x.numel() and weight.numel()):
        return _new_result(x, weight).zero_()
    return matmuls.forward(matmuls.by_rows(x), weight).detach()  # autograd refuses writes to a node's view


def _new_gradients(
    d_y: Tensor, x: Tensor | None, weight: Tensor, x_wanted: bool
) -> tuple[Tensor | None, Tensor | None]:
    """`x` is given only if the weight's gradient is wanted."""
    d_x = d_y.new_empty(d_y.shape[0], weight.shape[1]) if x_wanted else None
    return d_x, None if x is None else weight.new_empty(weight.shape)


def _gradients(d_y: Tensor, x: Tensor | None, weight: Tensor, x_wanted: bool) -> Values:
    if d_y.is_meta or not (d_y.numel() and weight.numel()):
        return tuple([grad if grad is None else grad.zero_() for grad in _new_gradients(d_y, x, weight, x_wanted)])
    (given := matmuls.Gradients([weight], [x is not None], len(d_y))).put(0, d_y)
    d_x = given.of_input(d_y.dtype) if x_wanted else None
    return d_x, None if x is None else given.of_weights(x, weight.dtype)[0].detach()


_forward = Operator("fp8_linear", replayed(_result), _new_result)
_backward = Operator("fp8_linear_backward", replayed(_gradients), _new_gradients)


def _save(ctx: Any, inputs: Values, _: Tensor) -> None:
    x, weight = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


_forward.differentiate(_save, lambda ctx, d_y: _backward(d_y, *ctx.saved_tensors, ctx.needs_input_grad[0]))
