"""The skinny matmul and fp8 quantisation: checks and the public functions. Neither has a gradient."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tigon.ops.skinny import reference
from tigon.ops.skinny.reference import FP8
from tigon.runtime.checks import MissingDtype, check_axis, check_device_has, check_dtype, check_floats
from tigon.runtime.device import limits
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import kernel_operator
from tigon.runtime.sharding import refuse_dtensors

_RESULTS = (torch.bfloat16, torch.float16, torch.float32)


def skinny_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(x @ weight.T) * x_scale * weight_scale + bias`, summed in fp32 and rounded once. Forward only.

    It is made for the 1 to 16 rows of decoding. More rows take PyTorch's matmul.

    Args:
        x: [..., K], floats. It may be fp8 if the weight is.
        weight: [N, K], in the dtype of `x` or in fp8.
        bias: [N] or [..., N], floats.
        x_scale: fp32: one number, or one for each row, as [...] or [..., 1].
        weight_scale: fp32: one number, or one for each output channel, as [N], [N, 1] or [1, N].
        out_dtype: bfloat16, float16 or float32. By default it is the dtype of `x`, or bfloat16 if `x` is fp8.

    Returns:
        [..., N], in `out_dtype`.
    """
    refuse_dtensors(x=x, weight=weight, bias=bias, x_scale=x_scale, weight_scale=weight_scale)
    x, weight = _operands(x, weight)
    _check_rest(x, weight.shape[0], bias, x_scale, weight_scale, out_dtype)
    refuse_gradients(x=x, weight=weight, bias=bias, x_scale=x_scale, weight_scale=weight_scale)
    if runs_kernels(x, bias):
        return _matmul(x, weight, bias, x_scale, weight_scale, out_dtype or reference.result_dtype(x))
    return reference.skinny_linear(x, weight, bias, x_scale=x_scale, weight_scale=weight_scale, out_dtype=out_dtype)


def quantize_fp8(x: Tensor, *, dim: int | None = None) -> tuple[Tensor, Tensor]:
    """Quantises `x` to fp8, so that `values.float() * scale` is close to `x`.

    The largest finite magnitude becomes the type's largest number. NaN and infinity become NaN, since the type has no
    infinity, and do not affect the scale.

    Args:
        x: Floats of any shape.
        dim: Elements along this axis share a scale. So -1 gives one scale for each row of activations, or for each
            output channel of a weight. With None, all elements share one.

    Returns:
        `values`, in the shape of `x` and the device's e4m3 type, and an fp32 `scale`. That is a scalar, or has the
        shape of `x` with size 1 along `dim`. Both are detached.
    """
    refuse_dtensors(x=x)
    check_floats("x", x, min_axes=0 if dim is None else 1)
    dim = None if dim is None else check_axis("dim", dim, x)
    x = x.detach()
    if not runs_kernels(x):
        return reference.quantize_fp8(x, dim, torch.float8_e4m3fn)
    if dim is None or dim == x.ndim - 1:
        return _quantize(x, dim is not None)
    values, scale = _quantize(x.movedim(dim, -1), True)
    return values.movedim(-1, dim), scale.movedim(-1, dim)


def _operands(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Checks both operands, and casts them as autocast asks."""
    for name, value in (("x", x), ("weight", weight)):
        if not (isinstance(value, Tensor) and value.itemsize == 1 and value.is_floating_point()):
            check_floats(name, value)
        elif value.dtype not in FP8:
            raise TypeError(f"{name} has dtype {value.dtype}; expected an e4m3 type, as quantize_fp8 gives")
    if x.ndim == 0:
        raise ValueError("x has shape []; expected 1 or more axes")
    if weight.device != x.device:
        raise ValueError(f"weight is on {weight.device}; expected {x.device}, where the first argument is")
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight has shape {list(weight.shape)}; expected [N, {x.shape[-1]}], to match x")
    x, weight = reference.as_operand(x), reference.as_operand(weight)
    if weight.dtype not in FP8 or x.dtype in FP8:
        check_dtype("weight", weight, x.dtype, "as x has" if x.dtype in FP8 else "as x has, or fp8")
    return x, weight


def _check_rest(
    x: Tensor, columns: int, bias: Tensor | None, x_scale: Tensor | None, weight_scale: Tensor | None, out_dtype: object
) -> None:
    rows = x.shape[:-1]
    if bias is not None:
        check_floats("bias", bias, x)
        if bias.shape != (columns,) and bias.shape != (*rows, columns):
            raise ValueError(f"bias has shape {list(bias.shape)}; expected [{columns}] or {[*rows, columns]}")
    if x_scale is not None:
        _check_scale("x_scale", x_scale, x, (*rows, 1), tuple(rows))
    if weight_scale is not None:
        _check_scale("weight_scale", weight_scale, x, (columns, 1), (columns,), (1, columns))
    if out_dtype is not None and out_dtype not in _RESULTS:
        raise TypeError(f"out_dtype is {out_dtype!r}; expected None or one of {list(_RESULTS)}")


def _check_scale(name: str, scale: Tensor, x: Tensor, *shapes: tuple[int, ...]) -> None:
    check_floats(name, scale, x)
    check_dtype(name, scale, torch.float32, "as all scales have")
    for shape in shapes:
        if scale.ndim == len(shape) and scale.shape == shape:
            return
    if scale.numel() != 1:
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} has shape {list(scale.shape)}; expected one element, or {expected}")


def refuse_gradients(**tensors: Tensor | None) -> None:
    backward, forward = torch.is_grad_enabled(), forward_ad._current_level >= 0
    for name, x in tensors.items() if backward or forward else ():
        if x is None:
            continue
        if backward and x.requires_grad:
            raise RuntimeError(
                f"skinny_linear is forward only, and {name} requires grad; call it under torch.no_grad()"
            )
        if forward and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(f"skinny_linear has no jvp, and {name} has a tangent")


@kernel_operator("skinny_linear", "tigon.ops.skinny.kernels:forward")
def _matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    check_device_has("weight", weight.dtype, x.device)
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=out_dtype)


@kernel_operator("quantize_fp8", "tigon.ops.skinny.quantize_kernels:forward")
def _quantize(x: Tensor, by_row: bool) -> tuple[Tensor, Tensor]:
    if (fp8 := limits(x.device).fp8) is None:
        raise MissingDtype(f"x is on {x.device}, which has no 8-bit float; expected a device that has one")
    return x.new_empty(x.shape, dtype=fp8), x.new_empty((*x.shape[:-1], 1) if by_row else (), dtype=torch.float32)
