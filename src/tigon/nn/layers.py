"""The norms and the gated MLP."""

import functools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from tigon.ops.gated.op import geglu, swiglu
from tigon.ops.norm.op import layer_norm, rms_norm
from tigon.runtime.checks import check_choice, check_floats

_GATINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": swiglu,
    "gelu": functools.partial(geglu, approximate="none"),
    "gelu_tanh": geglu,
}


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


class GatedMLP(nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`. The projections may be wrapped or replaced, as by LoRA."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: Literal["silu", "gelu", "gelu_tanh"] = "silu",
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("activation", activation, tuple(_GATINGS))
        self.activation = activation
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(_GATINGS[self.activation](self.gate_proj(x), self.up_proj(x)))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


def _merged_axes(name: str, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`x`, whose last axes must have this shape, with those axes as one."""
    check_floats(name, x)
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"{name} has shape {list(x.shape)}; expected it to end in {list(shape)}, the normalized shape")
    return x if len(shape) == 1 else x.flatten(-len(shape))


def _flat(parameter: Tensor | None) -> Tensor | None:
    return parameter if parameter is None or parameter.ndim == 1 else parameter.flatten()
