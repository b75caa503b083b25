"""The layer's operators and their autograd.

Forward saves only each choice's gate and up. Backward is several operators, so that each one's buffers are freed before
the next allocates a weight's gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tigon.runtime.layout import as_rows
from tigon.runtime.operator import Values, kernel_operator

_KERNELS = "tigon.ops.moe.kernels"


@kernel_operator("moe", f"{_KERNELS}:forward")
def layer(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    ids: Tensor,
    slots: Tensor,
    tokens: Tensor,
    bounds: Tensor,
    activation: Sequence[float],
    interleaved: bool,
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    return x.new_empty(x.shape), x.new_empty(slots.shape[0], gate_up.shape[1]) if keep else None


@kernel_operator("moe_gating_backward", f"{_KERNELS}:gating_backward")
def _gating_backward(
    d_y: Tensor,
    down: Tensor,
    down_bias: Tensor | None,
    packed: Tensor,
    weights: Tensor,
    ids: Tensor,
    slots: Tensor,
    tokens: Tensor,
    bounds: Tensor,
    activation: Sequence[float],
    interleaved: bool,
    want_packed: bool,
    want_activated: bool,
    want_weights: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    return (
        torch.empty_like(packed) if want_packed else None,
        packed.new_empty(packed.shape[0], down.shape[2]) if want_activated else None,
        weights.new_empty(weights.shape, dtype=torch.float32) if want_weights else None,
    )


@kernel_operator("moe_input_gradient", f"{_KERNELS}:input_gradient")
def _input_gradient(
    d_packed: Tensor, gate_up: Tensor, ids: Tensor, slots: Tensor, tokens: Tensor, bounds: Tensor
) -> Tensor:
    return d_packed.new_empty(ids.shape[0], gate_up.shape[2])


@kernel_operator("moe_weight_gradient", f"{_KERNELS}:weight_gradient")
def _weight_gradient(
    by_choice: Tensor,
    by_token: Tensor,
    weights: Tensor | None,
    slots: Tensor,
    tokens: Tensor,
    bounds: Tensor,
    transposed: bool,
) -> Tensor:
    experts, height, width = bounds.shape[0] - 1, by_choice.shape[1], by_token.shape[1]
    return by_choice.new_empty(experts, width, height).mT if transposed else by_choice.new_empty(experts, height, width)


@kernel_operator("moe_bias_gradient", f"{_KERNELS}:bias_gradient")
def _bias_gradient(rows: Tensor, weights: Tensor | None, slots: Tensor, tokens: Tensor, bounds: Tensor) -> Tensor:
    return rows.new_empty(bounds.shape[0] - 1, rows.shape[1], dtype=torch.float32)


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    (x, gate_up, down, weights, _, down_bias, *routing, ctx.activation, ctx.interleaved, _), packed = inputs, outputs[1]
    if packed is not None:
        ctx.mark_non_differentiable(packed)
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, gate_up, down, weights, down_bias, packed, *routing)


def _gradients(ctx: Any, d_y: Tensor, _: None) -> Values:
    x, gate_up, down, weights, down_bias, packed, ids, *routes = ctx.saved_tensors
    want_x, want_gate_up, want_down, want_weights, want_gate_up_bias, want_down_bias = ctx.needs_input_grad[:6]
    ctx.maybe_clear_saved_tensors()
    d_y, d_packed, activated, d_weights = as_rows(d_y), None, None, None
    if packed is not None:
        d_packed, activated, d_weights = _gating_backward(
            d_y, down, down_bias, packed, weights, ids, *routes, ctx.activation, ctx.interleaved,
            want_x or want_gate_up or want_gate_up_bias, want_down, want_weights,
        )  # fmt: skip
    del packed
    # A gradient with its weight's strides becomes `.grad` with no copy.
    d_down = _weight_gradient(activated, d_y, weights, *routes, down.stride(1) != 1).mT if want_down else None
    del activated
    return (
        _input_gradient(d_packed, gate_up, ids, *routes) if want_x else None,
        _weight_gradient(d_packed, x, None, *routes, gate_up.stride(1) == 1) if want_gate_up else None,
        d_down,
        d_weights,
        _bias_gradient(d_packed, None, *routes) if want_gate_up_bias else None,
        _bias_gradient(d_y, weights, *routes) if want_down_bias else None,
    )


layer.differentiate(_save, _gradients)
