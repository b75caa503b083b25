"""A layer of experts: checks and the public function."""

import torch
from torch import Tensor

from tigon.ops.gated.activation import SILU, Activation
from tigon.ops.gated.op import checked_silu
from tigon.ops.moe import reference
from tigon.ops.moe.lora import LoRA, for_kernels, lora_of
from tigon.ops.moe.operators import layer
from tigon.ops.moe.routing import route
from tigon.runtime.checks import check_choice, check_flag, check_floats, check_integers, check_number, check_shape
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.indices import safe_indices
from tigon.runtime.layout import dense_vector
from tigon.runtime.precision import matmul_dtype
from tigon.runtime.sharding import refuse_dtensors

_MOST_CHOICES = 2**31 - 2**10  # rows are numbered in 32 bits, and a tile may end past the last


def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_a: Tensor | None = None,
    gate_up_b: Tensor | None = None,
    down_a: Tensor | None = None,
    down_b: Tensor | None = None,
    lora_scale: float = 1.0,
    activation: str = "swiglu",
    interleaved: bool = False,
    alpha: float = 1.0,
    limit: float | None = None,
    clamp: str = "before",
    up_offset: float = 0.0,
) -> Tensor:
    """A mixture-of-experts layer: each token's weighted sum of `down @ activation(gate_up @ x)` over its experts.

    No token is dropped. Below, E is the number of experts, H the hidden size, I the intermediate size, K the experts
    per token and R the LoRA rank.

    Args:
        x: [..., H], floats. The weights and biases have its dtype, unless autocast casts them all.
        gate_up: [E, 2I, H], with the gate's rows first. For weights stored as [E, H, 2I], pass their `.mT`. Ungated
            experts have only the up projection: [E, I, H].
        down: [E, H, I], which may also be a transposed view.
        expert_ids: [..., K], integers. The id E marks a choice that another rank serves: it adds nothing here.
        expert_weights: [..., K], in any float dtype: the routing weights.
        gate_up_bias, down_bias: [E, 2I] and [E, H].
        gate_up_a, gate_up_b: [E, R, H] and [E, 2I, R], in any float dtype: LoRA's factors.
        down_a, down_b: [E, R, I] and [E, H, R], likewise. They may have another rank.
        lora_scale: A weight counts as `weight + lora_scale * b @ a`, which is never formed.
        activation: "swiglu", "geglu" in its tanh form, or "relu_squared", which has no gate.
        interleaved: The gate has the even rows of `gate_up`, and not the first half.
        alpha, limit, clamp, up_offset: As in `swiglu`. gpt-oss has `alpha=1.702, limit=7.0, up_offset=1.0`.

    Returns:
        [..., H], in the dtype of `x`, or in autocast's.
    """
    check_choice("activation", activation, ("swiglu", *reference.WITHOUT_OPTIONS))
    check_flag("interleaved", interleaved)
    check_number("lora_scale", lora_scale)
    gating = checked_silu(alpha, limit, clamp, up_offset)
    if activation != "swiglu":
        if gating != SILU:
            raise ValueError(f"activation is {activation!r}; expected 'swiglu', as alpha, limit or up_offset is given")
        gating = reference.WITHOUT_OPTIONS[activation]
    if interleaved and gating.projections == 1:
        raise ValueError(f"interleaved is True; expected False, since {activation!r} has no gate")
    adapters = lora_of("gate_up", gate_up_a, gate_up_b, lora_scale), lora_of("down", down_a, down_b, lora_scale)
    return experts(
        x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias, gating, interleaved, *adapters
    )


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
    interleaved: bool,
    gate_up_lora: LoRA | None = None,
    down_lora: LoRA | None = None,
) -> Tensor:
    """`moe` with any activation."""
    _check(x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias, activation.projections)
    _check_lora("gate_up", gate_up, gate_up_lora)
    _check_lora("down", down, down_lora)
    count, tokens, dtype = gate_up.shape[0], x.shape[:-1].numel(), matmul_dtype(x)
    ids = safe_indices("expert_ids", expert_ids, count, count, "the mark of another rank").view(expert_ids.shape)
    if not (runs_kernels(x) or x.is_meta):
        return reference.experts(
            x, gate_up, down, ids, expert_weights, gate_up_bias, down_bias, activation, interleaved,
            gate_up_lora, down_lora,
        )  # fmt: skip

    ids = ids.view(tokens, expert_ids.shape[-1])
    factors = *for_kernels(gate_up_lora, dtype), *for_kernels(down_lora, dtype)
    scales = [1.0 if adapter is None else float(adapter.scale) for adapter in (gate_up_lora, down_lora)]
    keep = torch.is_grad_enabled() and any(
        given is not None and given.requires_grad
        for given in (x, gate_up, down, expert_weights, gate_up_bias, *factors[:3])
    )
    y, *_ = layer(
        x.reshape(tokens, x.shape[-1]).to(dtype), gate_up.to(dtype), down.to(dtype),
        expert_weights.reshape(ids.shape).contiguous(), dense_vector(gate_up_bias), dense_vector(down_bias),
        *factors, ids, *route(ids, count), activation, interleaved, *scales, keep,
    )  # fmt: skip
    return y.view(x.shape)


def _check_lora(name: str, weight: Tensor, adapter: LoRA | None) -> None:
    if adapter is None:
        return
    (count, outputs, inputs), (a, b, _) = weight.shape, adapter
    check_floats(f"{name}_a", a, weight)
    check_floats(f"{name}_b", b, weight)
    refuse_dtensors(**{f"{name}_a": a, f"{name}_b": b})
    if a.ndim != 3 or a.shape[0] != count or a.shape[1] == 0 or a.shape[2] != inputs:
        raise ValueError(f"{name}_a has shape {list(a.shape)}; expected [{count}, a rank of 1 or more, {inputs}]")
    check_shape(f"{name}_b", b, (count, outputs, a.shape[1]), f"to match {name} and {name}_a")


def _check(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    projections: int,
) -> None:
    check_floats("x", x, min_axes=1)
    parameters = {"gate_up": gate_up, "down": down}
    parameters |= {name: b for name, b in (("gate_up_bias", gate_up_bias), ("down_bias", down_bias)) if b is not None}
    for name, value in parameters.items():
        check_floats(name, value, x)
        if matmul_dtype(value) != matmul_dtype(x):
            raise TypeError(f"{name} has dtype {value.dtype}; expected {x.dtype}, as x has")
    check_integers("expert_ids", expert_ids, x)
    check_floats("expert_weights", expert_weights, x)
    refuse_dtensors(x=x, expert_ids=expert_ids, expert_weights=expert_weights, **parameters)

    if gate_up.ndim != 3 or gate_up.numel() == 0 or gate_up.shape[1] % projections or gate_up.shape[2] != x.shape[-1]:
        expected = f"[experts, {'twice ' * (projections - 1)}their width, {x.shape[-1]}], with no empty axis"
        raise ValueError(f"gate_up has shape {list(gate_up.shape)}; expected {expected}")
    count, outputs, hidden = gate_up.shape
    check_shape("down", down, (count, hidden, outputs // projections), "to match gate_up")
    if gate_up_bias is not None:
        check_shape("gate_up_bias", gate_up_bias, (count, outputs), "one number a row of gate_up")
    if down_bias is not None:
        check_shape("down_bias", down_bias, (count, hidden), "one number a row of down")
    if expert_ids.ndim != x.ndim or expert_ids.shape[:-1] != x.shape[:-1] or expert_ids.numel() > _MOST_CHOICES:
        expected = f"{list(x.shape[:-1])} and one more axis, of each token's experts, with fewer than 2^31 in all"
        raise ValueError(f"expert_ids has shape {list(expert_ids.shape)}; expected {expected}")
    check_shape("expert_weights", expert_weights, expert_ids.shape, "as expert_ids has")
