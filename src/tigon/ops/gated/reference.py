"""Gated activations in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.ops.gated.activation import GELU, GELU_TANH, SIGMOID, TANH, Activation, clamped_silu


def swiglu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    alpha: float = 1.0,
    limit: float | None = None,
    clamp: str = "before",
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    return gated(gate, up, clamped_silu(alpha, limit, clamp, up_offset), interleaved)


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: str = "tanh", interleaved: bool = False) -> Tensor:
    return gated(gate, up, GELU_TANH if approximate == "tanh" else GELU, interleaved)


def relu_squared(x: Tensor) -> Tensor:
    positive = x.relu()
    return positive * positive  # autocast would widen a power


def gated(gate: Tensor, up: Tensor | None, activation: Activation, interleaved: bool = False) -> Tensor:
    if up is None:
        gate, up = unpack(gate, interleaved)
    curve, alpha, gate_scale, gate_limit, value_limit, up_limit, up_offset = activation
    if gate_scale != 1:
        gate = gate * gate_scale
    if gate_limit < math.inf:
        gate = gate.clamp(max=gate_limit)
    if curve == SIGMOID:
        value = F.silu(gate) if alpha == 1 else gate * torch.sigmoid(alpha * gate)
    else:
        value = F.gelu(gate, approximate="tanh" if curve == TANH else "none")
    if value_limit < math.inf:
        value = value.clamp(max=value_limit)
    if up_limit < math.inf:
        up = up.clamp(-up_limit, up_limit)
    return value * (up + up_offset if up_offset else up)


def unpack(packed: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    if interleaved:
        return packed[..., ::2], packed[..., 1::2]
    gate, up = packed.chunk(2, -1)
    return gate, up
