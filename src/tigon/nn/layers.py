"""Activations, and the gated MLP."""

import functools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from tigon.ops.gated.op import geglu, relu_squared, swiglu
from tigon.ops.softmax.op import softmax, sparsemax
from tigon.runtime.checks import check_choice

_GATINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": swiglu,
    "gelu": functools.partial(geglu, approximate="none"),
    "gelu_tanh": geglu,
}


class Softmax(nn.Softmax):
    """`torch.nn.Softmax` on `tigon.softmax`. Its axis is the last unless one is given."""

    dim: int

    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim)

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim)


class Sparsemax(nn.Module):
    """`tigon.sparsemax`."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return sparsemax(input, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class ReLUSquared(nn.Module):
    """`tigon.relu_squared`."""

    def forward(self, input: Tensor) -> Tensor:
        return relu_squared(input)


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
