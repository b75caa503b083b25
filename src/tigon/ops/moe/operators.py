"""The layer's operators and their autograd.

Forward saves only each choice's gate and up, and its `low` for each adapter (`lora.py`). Backward is several operators,
so that each one's buffers are freed before the next allocates a weight's gradient.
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
    gate_up_a: Tensor | None,
    gate_up_b: Tensor | None,
    down_a: Tensor | None,
    down_b: Tensor | None,
    ids: Tensor,
    slots: Tensor,
    tokens: Tensor,
    bounds: Tensor,
    activation: Sequence[float],
    interleaved: bool,
    gate_up_scale: float,
    down_scale: float,
    keep: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    return (
        x.new_empty(x.shape),
        x.new_empty(slots.shape[0], gate_up.shape[1]) if keep else None,
        None if gate_up_a is None else x.new_empty(slots.shape[0], gate_up_a.shape[1]),
        None if down_a is None else x.new_empty(slots.shape[0], down_a.shape[1]),
    )


@kernel_operator("moe_gating_backward", f"{_KERNELS}:gating_backward")
def _gating_backward(
    d_y: Tensor,
    down: Tensor,
    down_bias: Tensor | None,
    packed: Tensor,
    weights: Tensor,
    d_low: Tensor | None,
    down_a: Tensor | None,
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
    d_packed: Tensor,
    gate_up: Tensor,
    d_low: Tensor | None,
    gate_up_a: Tensor | None,
    ids: Tensor,
    slots: Tensor,
    tokens: Tensor,
    bounds: Tensor,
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


@kernel_operator("moe_to_rank", f"{_KERNELS}:to_rank")
def _to_rank(
    source: Tensor, by_token: bool, factor: Tensor, scale: float, slots: Tensor, tokens: Tensor, bounds: Tensor
) -> Tensor:
    return source.new_empty(slots.shape[0], factor.shape[1])


@kernel_operator("moe_lora_gradient", f"{_KERNELS}:lora_gradient")
def _lora_gradient(
    low: Tensor, source: Tensor, by_token: bool, weights: Tensor | None, slots: Tensor, tokens: Tensor, bounds: Tensor
) -> Tensor:
    return low.new_empty(bounds.shape[0] - 1, low.shape[1], source.shape[1])


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    x, gate_up, down, weights, _, down_bias, *factors_and_routing = inputs[:-5]
    ctx.activation, ctx.interleaved, ctx.gate_up_scale, ctx.down_scale, _ = inputs[-5:]
    ctx.mark_non_differentiable(*[kept for kept in outputs[1:] if kept is not None])
    reads_x = ctx.needs_input_grad[1] or ctx.needs_input_grad[6]
    ctx.save_for_backward(x if reads_x else None, gate_up, down, weights, down_bias, *outputs[1:], *factors_and_routing)


def _gradients(ctx: Any, d_y: Tensor, *_: None) -> Values:
    x, gate_up, down, weights, down_bias, packed, gate_up_low, down_low, *rest = ctx.saved_tensors
    gate_up_a, gate_up_b, down_a, down_b, ids, *routes = rest
    want_x, want_gate_up, want_down, want_weights, want_gate_up_bias, want_down_bias = ctx.needs_input_grad[:6]
    want_gate_up_a, want_gate_up_b, want_down_a, want_down_b = ctx.needs_input_grad[6:10]
    ctx.maybe_clear_saved_tensors()
    d_y, d_packed, activated, d_weights, d_low = as_rows(d_y), None, None, None, None
    if packed is not None:
        d_low = None if down_b is None else _to_rank(d_y, True, down_b, ctx.down_scale, *routes)
        d_packed, activated, d_weights = _gating_backward(
            d_y, down, down_bias, packed, weights, d_low, down_a, ids, *routes, ctx.activation, ctx.interleaved,
            want_x or want_gate_up or want_gate_up_bias or want_gate_up_a or want_gate_up_b,
            want_down or want_down_a, want_weights,
        )  # fmt: skip
    del packed
    # A gradient with its weight's strides becomes `.grad` with no copy.
    d_down = _weight_gradient(activated, d_y, weights, *routes, down.stride(1) != 1).mT if want_down else None
    d_down_a = _lora_gradient(d_low, activated, False, weights, *routes) if want_down_a else None
    del activated
    has_low = gate_up_b is not None and (want_x or want_gate_up_a)
    d_low = _to_rank(d_packed, False, gate_up_b, ctx.gate_up_scale, *routes) if has_low else None
    return (
        _input_gradient(d_packed, gate_up, d_low, gate_up_a, ids, *routes) if want_x else None,
        _weight_gradient(d_packed, x, None, *routes, gate_up.stride(1) == 1) if want_gate_up else None,
        d_down,
        d_weights,
        _bias_gradient(d_packed, None, *routes) if want_gate_up_bias else None,
        _bias_gradient(d_y, weights, *routes) if want_down_bias else None,
        _lora_gradient(d_low, x, True, None, *routes) if want_gate_up_a else None,
        _lora_gradient(gate_up_low, d_packed, False, None, *routes) if want_gate_up_b else None,
        d_down_a,
        _lora_gradient(down_low, d_y, True, weights, *routes) if want_down_b else None,
    )


layer.differentiate(_save, _gradients)
