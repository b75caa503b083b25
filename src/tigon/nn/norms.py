"""The norms, and what stands in for them."""

import torch
from torch import Tensor, nn

from tigon.ops.group_norm.op import group_norm
from tigon.ops.norm.op import Cast, dyt, layer_norm, modulated_rms_norm, rms_norm
from tigon.ops.poly_norm.op import poly_norm
from tigon.runtime.checks import check_floats

Device = torch.device | str | None


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`, with the same arguments and state, on `tigon.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        rows = _merged_axes("x", x, self.normalized_shape)
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if self.eps is None else self.eps
        y = rms_norm(rows, _flat(self.weight), eps=eps)
        return y if rows is x else y.reshape(x.shape)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, with the same arguments and state, on `tigon.layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        rows = _merged_axes("input", input, self.normalized_shape)
        y = layer_norm(rows, _flat(self.weight), _flat(self.bias), eps=self.eps)
        return y if rows is input else y.reshape(input.shape)


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm`, with the same arguments and state, on `tigon.group_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, eps=self.eps)


class ModulatedRMSNorm(nn.Module):
    """`tigon.modulated_rms_norm`, called as `norm(x, scale, shift)`. The weight starts at `1 - offset`."""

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
    """`tigon.poly_norm`. Its three weights start at 1/3, and its bias at 0."""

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
    """`tigon.dyt`. Its weight starts at 1, and its bias at 0."""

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
    """`x`, whose last axes must have this shape, with those axes as one."""
    check_floats(name, x)
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"{name} has shape {list(x.shape)}; expected it to end in {list(shape)}, the normalized shape")
    return x if len(shape) == 1 else x.flatten(-len(shape))


def _flat(parameter: Tensor | None) -> Tensor | None:
    return parameter if parameter is None or parameter.ndim == 1 else parameter.flatten()
