"""Describes a gated activation."""

import math
from typing import NamedTuple

import torch

# An activation is x * curve(x), and the curve rises from 0 to 1: SiLU, GELU in its tanh form, and exact GELU.
SIGMOID, TANH, ERF = range(3)
RELU_SQUARED = 3  # not gated: it has no up projection, and ignores the other fields


class Activation(NamedTuple):
    """What turns a gate and an up projection into one value:

        x = min(gate_scale * gate, gate_limit)
        min(x * curve(x), value_limit) * (clamp(up, -up_limit, up_limit) + up_offset)

    The kernels take it as a compile-time constant. Every field is a number, so that a registered operator can take it
    as a list of floats.
    """

    curve: int = SIGMOID
    alpha: float = 1.0  # the sigmoid's steepness; the other curves have none
    gate_scale: float = 1.0
    gate_limit: float = math.inf
    value_limit: float = math.inf
    up_limit: float = math.inf
    up_offset: float = 0.0

    @property
    def projections(self) -> int:
        """How many projections it reads: the gate and up, or one alone."""
        return 1 if self.curve == RELU_SQUARED else 2


SILU, GELU_TANH, GELU = Activation(SIGMOID), Activation(TANH), Activation(ERF)
UNGATED = Activation(RELU_SQUARED)


def clamped_silu(alpha: float, limit: float | None, clamp: str, up_offset: float) -> Activation:
    """The `Activation` for these options of `swiglu`."""
    bound = math.inf if limit is None else float(limit)
    gate_limit, value_limit = (bound, math.inf) if clamp == "before" else (math.inf, bound)
    return Activation(SIGMOID, float(alpha), 1.0, gate_limit, value_limit, bound, float(up_offset))


def _edge_has_gradient() -> bool:
    with torch.inference_mode(False), torch.enable_grad():
        one = torch.ones((), device="cpu")
        backward = one.clone().requires_grad_().clamp(max=1.0).grad_fn
    return bool(backward(one))  # type: ignore[misc, operator]


# Whether `clamp` passes a gradient to a value that equals its limit, as many 16-bit values do. PyTorch 2.11 does, and
# 2.14 does not.
EDGE_HAS_GRADIENT = _edge_has_gradient()
