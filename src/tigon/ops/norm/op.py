"""The norms: checks, autograd and the public functions. One operator serves them all."""

from typing import Any, Literal

import torch
from torch import Tensor

from tigon.ops.norm import reference
from tigon.ops.norm.reference import Form, cast_dtypes, promoted
from tigon.runtime.checks import (
    check_choice,
    check_divisor,
    check_flag,
    check_floats,
    check_number,
    check_one_float,
    check_shape,
)
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import Values, kernel_operator, wanted_dtypes
from tigon.runtime.sharding import any_dtensor, on_shards

Cast = Literal["late", "early"]


def rms_norm(
    x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6, offset: float = 0.0, cast: Cast = "late"
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * (weight + offset)` over the last axis, computed in fp32.

    Args:
        x: [..., hidden], of any float dtype.
        weight: [hidden], of any float dtype. With None, nothing is scaled.
        eps: Added to the mean square.
        offset: Added to the weight. Gemma uses 1.
        cast: `"late"` rounds once, as Gemma does. `"early"` also rounds to the dtype of `x` before scaling, as Llama.

    Returns:
        [..., hidden], in the dtype of `x`. With `cast="early"`, in the wider of that and the weight's.
    """
    _check(x, weight, eps, offset, cast)
    form = Form(float(eps), *cast_dtypes(x.dtype, weight, cast), float(offset))
    if x.ndim == 4 and x.stride(1) < x.stride(2):  # attention heads, transposed: go in memory order, with no copy
        return normalize(x.transpose(1, 2), None, weight, None, form).transpose(1, 2)
    return normalize(x, None, weight, None, form)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    cast: Cast = "late",
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual, ...)` and `x + residual`, in one pass.

    Args:
        x, residual: [..., hidden], each of any float dtype.
        weight: [hidden], of any float dtype.
        eps, offset, cast: As in `rms_norm`.

    Returns:
        normed: [..., hidden], in the dtype that `rms_norm` gives for the sum.
        sum: [..., hidden], in the wider of the two inputs' dtypes. It is rounded to that before it is normed.
    """
    _check(x, weight, eps, offset, cast)
    _check_second_input("residual", residual, x)
    if any_dtensor(x, residual, weight):
        return on_shards(add_rms_norm, (x, residual), (weight,), eps=eps, offset=offset, cast=cast)
    form = Form(float(eps), *cast_dtypes(promoted(x.dtype, residual.dtype), weight, cast), float(offset), join="add")
    return add_and_normalize(x, residual, weight, None, form)


def add_and_normalize(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, form: Form
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum, on arguments that the caller has checked."""
    if residual is not None and runs_kernels(x, residual, weight, bias):
        return forward_op(x, residual, weight, bias, *form)[:2]
    total = x if residual is None else x + residual
    y = normalize(total, None, weight, bias, form._replace(join="none"))
    # As with the kernel, a hook on the returned sum sees the caller's gradient, without the norm's.
    return y, x if residual is None else total.view_as(total)


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` over the last axis, computed in fp32.

    Args:
        x: [..., hidden], of any float dtype.
        weight, bias: [hidden], of any float dtype.
        eps: Added to the variance.

    Returns:
        [..., hidden], in the dtype of `x`. Under autocast on an accelerator it is fp32, as that of `F.layer_norm` is.
    """
    _check(x, weight, eps)
    _check_channels("bias", bias, x)
    return normalize(x, None, weight, bias, reference.layer_form(x, float(eps)))


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    activation: Literal["silu", "sigmoid"] = "silu",
    gate_first: bool = False,
    groups: int = 1,
    cast: Cast = "late",
) -> Tensor:
    """`rms_norm(x, weight) * activation(gate)`, as in Qwen3-Next.

    Args:
        x, gate: [..., hidden], each of any float dtype.
        weight: [hidden], of any float dtype.
        eps, cast: As in `rms_norm`.
        activation: `"silu"` or `"sigmoid"`.
        gate_first: Compute `rms_norm(x * activation(gate), weight)` instead, as in Mamba-2.
        groups: The last axis is split into this many equal parts, and each is normed by itself.

    Returns:
        [..., hidden], in the dtype of `x`. With `gate_first`, in the dtype that `rms_norm` gives for `x`.
    """
    _check(x, weight, eps, cast=cast)
    _check_second_input("gate", gate, x)
    check_choice("activation", activation, ("silu", "sigmoid"))
    check_flag("gate_first", gate_first)
    check_divisor("groups", groups, x.shape[-1], "the last axis of x")
    form = reference.gated_form(x, weight, float(eps), activation, gate_first, groups, cast)
    return normalize(x, gate, weight, None, form)


def modulated_rms_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    cast: Cast = "late",
) -> Tensor:
    """`rms_norm(x, weight) * (1 + scale) + shift`, as in diffusion transformers.

    Args:
        x: [..., hidden], of any float dtype.
        scale: For `x` of [batch, tokens, hidden]: [hidden], [batch, 1, hidden] or the shape of `x`. Any float dtype.
        shift: The shape of `scale`, and any float dtype.
        weight: [hidden], of any float dtype.
        eps, offset, cast: As in `rms_norm`.

    Returns:
        [..., hidden], in the dtype of `x`.
    """
    _check(x, weight, eps, offset, cast)
    _check_modulation(scale, x)
    if shift is not None:
        check_floats("shift", shift, x)
        check_shape("shift", shift, scale.shape, "as scale has")
    options: dict[str, Any] = {"eps": eps, "offset": offset, "cast": cast}
    if any_dtensor(x, scale, shift, weight):
        return on_shards(modulated_rms_norm, (x,), (scale, shift, weight), **options)
    if not runs_kernels(x, scale, shift, weight):
        return reference.modulated_rms_norm(x, scale, shift, weight, **options)
    rounding = cast_dtypes(x.dtype, weight, cast)[1]
    form = Form(float(eps), x.dtype, rounding, float(offset), join="modulate", activation="one_plus")
    return forward_op(x, scale, weight, shift, *form)[0]


def dyt(x: Tensor, alpha: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """Dynamic tanh: `tanh(alpha * x) * weight + bias`, computed in fp32.

    Args:
        x: [..., hidden], of any float dtype.
        alpha: A tensor of one element, of any float dtype.
        weight, bias: [hidden], of any float dtype.

    Returns:
        [..., hidden], in the dtype of `x`.
    """
    _check(x, weight, 0.0)
    _check_channels("bias", bias, x)
    check_one_float("alpha", alpha, x)
    if any_dtensor(x, alpha, weight, bias):
        return on_shards(dyt, (x,), (alpha, weight, bias))
    if not runs_kernels(x, alpha, weight, bias):
        return reference.dyt(x, alpha, weight, bias)
    return forward_op(x, alpha, weight, bias, *Form(0.0, x.dtype, join="tanh"))[0]


def normalize(x: Tensor, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None, form: Form) -> Tensor:
    """A plain or a gated norm of any form. Its caller has checked the arguments."""
    if any_dtensor(x, gate, weight, bias):
        return on_shards(normalize, (x, gate), (weight, bias), form=form)
    if not runs_kernels(x, gate, weight, bias):
        return reference.normalize(x, gate, weight, bias, form)
    return forward_op(x, gate, weight, bias, *form)[0]


def _check(x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0, cast: str = "late") -> None:
    check_floats("x", x, min_axes=1)
    _check_channels("weight", weight, x)
    check_number("eps", eps, least=0)
    check_number("offset", offset)
    check_choice("cast", cast, ("late", "early"))


def _check_channels(name: str, value: Tensor | None, x: Tensor) -> None:
    if value is not None:
        check_floats(name, value, x)
        check_shape(name, value, x.shape[-1:], "the last axis of x")


def _check_second_input(name: str, value: Tensor, x: Tensor) -> None:
    check_floats(name, value, x)
    check_shape(name, value, x.shape, "as x has")


def _check_modulation(scale: Tensor, x: Tensor) -> None:
    check_floats("scale", scale, x, min_axes=1)
    leading = [1] * (x.ndim - scale.ndim) + list(scale.shape[:-1])
    while leading and leading[-1] == 1:
        leading.pop()
    if scale.ndim > x.ndim or scale.shape[-1] != x.shape[-1] or leading != list(x.shape[: len(leading)]):
        raise ValueError(
            f"scale has shape {list(scale.shape)}; expected the first axes of x, then axes of 1, then its last axis, "
            f"such as [batch, 1, channels], where x has shape {list(x.shape)}"
        )


@kernel_operator("norm", "tigon.ops.norm.kernels:forward", replay=True)
def forward_op(
    x: Tensor, other: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    eps: float, dtype: torch.dtype, rounding: torch.dtype | None, offset: float, centred: bool, groups: int,
    join: str, activation: str,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:  # fmt: skip
    """Allocates the result, the sum, and each group's mean and inverse rms. For `other`, see `Form.join`."""
    shape, total = x.shape, None
    if join == "add":
        total = x if other is None else x.new_empty(shape, dtype=promoted(x.dtype, other.dtype))
    inverse_rms = x.new_empty((*shape[:-1], groups), dtype=torch.float32)
    return x.new_empty(shape, dtype=dtype), total, torch.empty_like(inverse_rms) if centred else None, inverse_rms


@kernel_operator("norm_backward", "tigon.ops.norm.kernels:backward", replay=True)
def backward_op(
    d_y: Tensor, x: Tensor, other: Tensor | None, weight: Tensor | None, mean: Tensor | None, inverse_rms: Tensor,
    offset: float, join: str, activation: str,
    d_x: torch.dtype | None, d_other: torch.dtype | None, d_weight: torch.dtype | None, d_bias: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """Allocates the gradients whose dtype is not None. After an add, `x` is the sum and `other` its gradient."""
    shape = x.shape
    other_shape = shape if other is None else other.shape
    return (
        None if d_x is None else x.new_empty(shape, dtype=d_x),
        None if d_other is None else x.new_empty(other_shape, dtype=d_other),
        None if d_weight is None else x.new_empty(shape[-1], dtype=d_weight),
        None if d_bias is None else x.new_empty(other_shape if join == "modulate" else shape[-1:], dtype=d_bias),
    )


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    x, other, weight, _, _, _, _, ctx.offset, _, _, ctx.join, ctx.activation = inputs
    _, total, mean, inverse_rms = outputs
    ctx.wanted = wanted = wanted_dtypes(inputs[:4])
    constants = [inverse_rms] if mean is None else [mean, inverse_rms]
    if total is not None:
        x, other = total, None
        if wanted[0] is None and wanted[1] is None:
            constants.append(total)
    ctx.mark_non_differentiable(*constants)
    ctx.save_for_backward(x, other, weight, mean, inverse_rms)


def _gradients(ctx: Any, d_y: Tensor | None, d_total: Tensor | None, *_: None) -> Values:
    x_dtype, other_dtype, weight_dtype, bias_dtype = ctx.wanted
    if d_y is None:
        return d_total if x_dtype else None, d_total if other_dtype else None
    x, gate, *saved = ctx.saved_tensors
    shared = ctx.join == "add" and x_dtype == other_dtype  # both terms of a sum have one gradient
    # With a row for each token, a modulation is a gate, and the shift's gradient is d_y.
    by_row = ctx.join == "modulate" and gate.shape == x.shape and x.ndim > 1 and x.shape[-2] > 1
    d_x, d_other, d_weight, d_bias = backward_op(
        d_y, x, d_total if ctx.join == "add" else gate, *saved, ctx.offset, "gate_after" if by_row else ctx.join,
        ctx.activation, x_dtype, None if shared else other_dtype, weight_dtype, None if by_row else bias_dtype,
    )  # fmt: skip
    return d_x, d_x if shared else d_other, d_weight, d_y if by_row and bias_dtype else d_bias


forward_op.differentiate(_save, _gradients)
