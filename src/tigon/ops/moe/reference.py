"""A layer of experts in plain PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.ops.gated.activation import GELU_TANH, UNGATED, Activation, clamped_silu
from tigon.ops.gated.reference import gated, relu_squared
from tigon.ops.moe.lora import LoRA, lora_of
from tigon.runtime.precision import matmul_dtype

WITHOUT_OPTIONS = {"geglu": GELU_TANH, "relu_squared": UNGATED}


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
    gating = clamped_silu(alpha, limit, clamp, up_offset) if activation == "swiglu" else WITHOUT_OPTIONS[activation]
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
    """`moe` with any activation. An id outside the range of the experts adds nothing."""
    tokens, choices, count = x.shape[:-1].numel(), expert_ids.shape[-1], gate_up.shape[0]
    ids, slots = expert_ids.flatten().long().sort(stable=True)
    bounds = torch.searchsorted(ids, torch.arange(count + 1, device=x.device))
    slots, sizes = slots[bounds[0] : bounds[-1]], bounds.diff().tolist()
    # One copy of a token for each choice, so that its gradients are added by a sum, and in one order.
    rows = x.reshape(tokens, 1, x.shape[-1]).expand(-1, choices, -1).flatten(0, 1)

    def activate(packed: Tensor) -> Tensor:
        return relu_squared(packed) if activation.projections == 1 else gated(packed, None, activation, interleaved)

    first, second = _linears(gate_up, gate_up_bias, gate_up_lora), _linears(down, down_bias, down_lora)
    outputs = [second(expert, activate(first(expert, own))) for expert, own in enumerate(rows[slots].split(sizes))]
    wide = torch.promote_types(matmul_dtype(x), torch.float32)
    weighted = torch.cat(outputs).to(wide) * expert_weights.flatten()[slots, None].to(wide)
    terms = weighted.new_zeros(rows.shape).index_copy(0, slots, weighted)
    return terms.view(*expert_ids.shape, x.shape[-1]).sum(-2).to(matmul_dtype(x))


def _linears(weight: Tensor, bias: Tensor | None, adapter: LoRA | None) -> Callable[[int, Tensor], Tensor]:
    """Returns a function that applies one expert's linear layer. With `unbind`, backward stacks the gradients once."""
    weights, biases = weight.unbind(), [None] * len(weight) if bias is None else bias.unbind()
    if adapter is None:
        return lambda expert, x: F.linear(x, weights[expert], biases[expert])
    a, b = (factor.to(matmul_dtype(weight)).unbind() for factor in (adapter.a, adapter.b))

    def linear(expert: int, x: Tensor) -> Tensor:
        base = F.linear(x, weights[expert], biases[expert])
        return torch.addmm(base, F.linear(x, a[expert]), b[expert].T, alpha=adapter.scale)

    return linear
