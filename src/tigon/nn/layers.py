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
    """`torch.nn.Softmax` on `tigon.softmax`.

    Args:
        dim: The axis that sums to 1, by default the last.

    Returns:
        When called on floats of any shape, the same shape and dtype. Under autocast on an accelerator it is fp32.
    """

    dim: int

    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim)

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim)


class Sparsemax(nn.Module):
    """`tigon.sparsemax` as a module.

    Args:
        dim: The axis that sums to 1, by default the last.

    Returns:
        When called on floats of any shape, the same shape and dtype.
    """

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return sparsemax(input, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class ReLUSquared(nn.Module):
    """`relu(input) ** 2`, on `tigon.relu_squared`.

    Returns:
        When called on floats of any shape, the same shape and dtype.
    """

    def forward(self, input: Tensor) -> Tensor:
        return relu_squared(input)


class GatedMLP(nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`. The projections may be wrapped or replaced, as by LoRA.

    Args:
        hidden_size, intermediate_size: `gate_proj` and `up_proj` have weights of [intermediate_size, hidden_size], and
            `down_proj` of [hidden_size, intermediate_size].
        activation: "silu", "gelu", or "gelu_tanh" for GELU's tanh approximation.
        bias, device, dtype: As in `nn.Linear`, for all three projections.

    Returns:
        When called on floats of [..., hidden_size], the same shape.
    """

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
