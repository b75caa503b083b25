"""Normalisation layers, and DyT, which replaces one."""

import torch
from torch import Tensor, nn

from tigon.ops.group_norm.op import group_norm
from tigon.ops.norm.op import Cast, dyt, layer_norm, modulated_rms_norm, rms_norm
from tigon.ops.poly_norm.op import poly_norm
from tigon.runtime.checks import check_floats

Device = torch.device | str | None


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`, with the same arguments and state, on `tigon.rms_norm`.

    Args:
        normalized_shape: The last axes of the input, and the shape of `weight`.
        eps, elementwise_affine, device, dtype: As in `torch.nn.RMSNorm`.

    Returns:
        When called on floats of [..., *normalized_shape], the same shape and dtype.
    """

    def forward(self, x: Tensor) -> Tensor:
        rows = _merged_axes("x", x, self.normalized_shape)
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if self.eps is None else self.eps
        y = rms_norm(rows, _flat(self.weight), eps=eps)
        return y if rows is x else y.reshape(x.shape)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, with the same arguments and state, on `tigon.layer_norm`.

    Args:
        normalized_shape: The last axes of the input, and the shape of `weight` and `bias`.
        eps, elementwise_affine, bias, device, dtype: As in `torch.nn.LayerNorm`.

    Returns:
        When called on floats of [..., *normalized_shape], the same shape and dtype. Under autocast on an accelerator it
        is fp32.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows = _merged_axes("input", input, self.normalized_shape)
        y = layer_norm(rows, _flat(self.weight), _flat(self.bias), eps=self.eps)
        return y if rows is input else y.reshape(input.shape)


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm`, with the same arguments and state, on `tigon.group_norm`.

    Args:
        num_groups: It must divide `num_channels`.
        num_channels: `weight` and `bias` are [num_channels].
        eps, affine, device, dtype: As in `torch.nn.GroupNorm`.

    Returns:
        When called on floats of [batch, num_channels, ...], the same shape and dtype. Under autocast on an accelerator
        it is fp32.
    """

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, eps=self.eps)


class ModulatedRMSNorm(nn.Module):
    """`rms_norm(x, weight) * (1 + scale) + shift`, on `tigon.modulated_rms_norm`.

    Args:
        hidden_size: `weight` is [hidden_size], and starts at `1 - offset`.
        elementwise_affine: If False, there is no weight.
        eps, offset, cast: As in `tigon.rms_norm`.
        device, dtype: Those of the weight.

    Returns:
        When called as `norm(x, scale, shift)`, the shape and dtype of `x`. For `x` of [batch, tokens, hidden_size],
        `scale` and the optional `shift` are [hidden_size], [batch, 1, hidden_size] or the shape of `x`.
    """

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        *,
        offset: float = 0.0,
        cast: Cast = "late",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.eps, self.offset, self.cast = hidden_size, eps, offset, cast
        self.weight = _parameter(hidden_size, device, dtype) if elementwise_affine else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _fill(self, weight=1 - self.offset)

    def forward(self, x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
        return modulated_rms_norm(x, scale, shift, self.weight, eps=self.eps, offset=self.offset, cast=self.cast)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, offset={self.offset}, cast={self.cast!r}"


class PolyNorm(nn.Module):
    """`weight[0] * norm(x ** 3) + weight[1] * norm(x ** 2) + weight[2] * norm(x) + bias`, on `tigon.poly_norm`.

    Args:
        eps: That of `norm`, an RMS norm over the last axis.
        bias: Whether there is a bias. It is [1] and starts at 0, and `weight` is [3] and starts at 1/3.
        device, dtype: Those of the parameters.

    Returns:
        When called on floats of [..., hidden_size], the same shape and dtype.
    """

    def __init__(
        self, eps: float = 1e-6, *, bias: bool = True, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.eps = eps
        self.weight = _parameter(3, device, dtype)
        self.bias = _parameter(1, device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _fill(self, weight=1 / 3, bias=0.0)

    def forward(self, x: Tensor) -> Tensor:
        return poly_norm(x, self.weight, self.bias, eps=self.eps)

    def extra_repr(self) -> str:
        return f"eps={self.eps}"


class DyT(nn.Module):
    """Dynamic tanh, `tanh(alpha * x) * weight + bias`, on `tigon.dyt`.

    Args:
        hidden_size: `weight` and `bias` are [hidden_size], and start at 1 and at 0.
        init_alpha: The initial value of `alpha`, which is [1].
        bias: Whether there is a bias.
        device, dtype: Those of the parameters.

    Returns:
        When called on floats of [..., hidden_size], the same shape and dtype.
    """

    def __init__(
        self,
        hidden_size: int,
        init_alpha: float = 0.5,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.init_alpha = hidden_size, init_alpha
        self.alpha = _parameter(1, device, dtype)
        self.weight = _parameter(hidden_size, device, dtype)
        self.bias = _parameter(hidden_size, device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _fill(self, alpha=self.init_alpha, weight=1.0, bias=0.0)

    def forward(self, x: Tensor) -> Tensor:
        return dyt(x, self.alpha, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, init_alpha={self.init_alpha}"


def _parameter(size: int, device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(torch.empty(size, device=device, dtype=dtype))


def _fill(module: nn.Module, **values: float) -> None:
    for name, value in values.items():
        if (parameter := getattr(module, name)) is not None:
            nn.init.constant_(parameter, value)


def _merged_axes(name: str, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Checks that `x` ends in this shape, and flattens those axes into one."""
    check_floats(name, x)
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"{name} has shape {list(x.shape)}; expected it to end in {list(shape)}, the normalized shape")
    return x if len(shape) == 1 else x.flatten(-len(shape))


def _flat(parameter: Tensor | None) -> Tensor | None:
    return parameter if parameter is None or parameter.ndim == 1 else parameter.flatten()
