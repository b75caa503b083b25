"""The norms in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.runtime.precision import autocast_widens, widen


class Form(NamedTuple):
    """What a norm computes, apart from its tensors."""

    eps: float
    dtype: torch.dtype  # of the result
    rounding: torch.dtype | None = None  # of the normed values, if they are rounded before they are scaled
    offset: float = 0.0
    centred: bool = False
    groups: int = 1
    # How a second input comes in: "add", "gate_before", "gate_after", "modulate" for a gate that rows may share, with
    # the bias after it, or "tanh" for DyT's alpha.
    join: str = "none"
    activation: str = "silu"  # of the gate; or "sigmoid", or "one_plus"


def normalize(x: Tensor, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None, form: Form) -> Tensor:
    y = widen(x)
    if gate is not None:
        gate = F.silu(widen(gate)) if form.activation == "silu" else widen(gate).sigmoid()
        y = y * gate if form.join == "gate_before" else y
    y = y.unflatten(-1, (form.groups, x.shape[-1] // form.groups))
    if form.centred:
        y = y - y.mean(-1, keepdim=True)
    y = (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + form.eps)).flatten(-2)
    if form.rounding is not None:
        y = widen(y.to(form.rounding))
    if weight is not None:
        y = y * (widen(weight) + form.offset)
        if weight.dtype == form.rounding:
            y = widen(y.to(weight.dtype))
    if bias is not None:
        y = y + widen(bias)
    if gate is not None and form.join == "gate_after":
        y = y * gate
    return y.to(form.dtype).contiguous()  # as the kernel's is, and `F.layer_norm`'s: models take views of it


def rms_norm(
    x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6, offset: float = 0.0, cast: str = "late"
) -> Tensor:
    return normalize(x, None, weight, None, Form(eps, *cast_dtypes(x.dtype, weight, cast), offset))


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    cast: str = "late",
) -> tuple[Tensor, Tensor]:
    total = x + residual
    # As with the kernel, a hook on the returned sum sees the caller's gradient, without the norm's.
    return rms_norm(total, weight, eps=eps, offset=offset, cast=cast), total.view_as(total)


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5) -> Tensor:
    return normalize(x, None, weight, bias, layer_form(x, eps))


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    gate_first: bool = False,
    groups: int = 1,
    cast: str = "late",
) -> Tensor:
    return normalize(x, gate, weight, None, gated_form(x, weight, eps, activation, gate_first, groups, cast))


def modulated_rms_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    cast: str = "late",
) -> Tensor:
    form = Form(eps, widen(x).dtype, cast_dtypes(x.dtype, weight, cast)[1], offset)
    y = normalize(x, None, weight, None, form) * (1 + widen(scale))
    return (y if shift is None else y + widen(shift)).to(x.dtype)


def dyt(x: Tensor, alpha: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    y = torch.tanh(widen(x) * widen(alpha).reshape(()))
    y = y if weight is None else y * widen(weight)
    return (y if bias is None else y + widen(bias)).to(x.dtype)


def cast_dtypes(dtype: torch.dtype, weight: Tensor | None, cast: str) -> tuple[torch.dtype, torch.dtype | None]:
    """A form's `dtype` and `rounding`. After an early cast comes a product with the weight, which promotes."""
    if cast == "late":
        return dtype, None
    return dtype if weight is None else promoted(dtype, weight.dtype), dtype


def promoted(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    return first if first == second else torch.promote_types(first, second)  # which goes through the dispatcher


def layer_form(x: Tensor, eps: float) -> Form:
    """The `Form` of a layer norm of `x`, under the current autocast state."""
    widened = x.dtype != torch.float64 and autocast_widens(x)
    return Form(eps, torch.float32 if widened else x.dtype, centred=True)


def gated_form(
    x: Tensor, weight: Tensor | None, eps: float, activation: str, gate_first: bool, groups: int, cast: str
) -> Form:
    dtype, rounding = cast_dtypes(x.dtype, weight, cast)
    if gate_first:
        return Form(eps, dtype, rounding, groups=groups, join="gate_before", activation=activation)
    return Form(eps, x.dtype, rounding, groups=groups, join="gate_after", activation=activation)
