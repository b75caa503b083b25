"""Attention residuals: checks, autograd and the public function."""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.attention_residual import reference
from tigon.runtime.checks import check_floats, check_number, check_shape
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import Values, kernel_operator, new_gradient, wanted_dtypes
from tigon.runtime.sharding import refuse_dtensors


def attention_residual(blocks: Tensor, query: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
    """Each token's softmax attention over the outputs of earlier layers, in place of their sum.

    The scores are `rms_norm(blocks, weight) @ query`, and the values are the blocks themselves.

    Args:
        blocks: [count, ..., hidden], of any float dtype, with at least one block.
        query: [hidden], of any float dtype.
        weight: [hidden], of any float dtype: the weight of the keys' RMS norm.
        eps: Added to that norm's mean square.

    Returns:
        [..., hidden], in the dtype of `blocks`.
    """
    check_floats("blocks", blocks, min_axes=2)
    if blocks.shape[0] == 0:
        raise ValueError(f"blocks has shape {list(blocks.shape)}; expected at least one block")
    check_floats("query", query, blocks)
    check_shape("query", query, blocks.shape[-1:], "the last axis of blocks")
    if weight is not None:
        check_floats("weight", weight, blocks)
        check_shape("weight", weight, blocks.shape[-1:], "the last axis of blocks")
    check_number("eps", eps, least=0)
    refuse_dtensors(blocks=blocks, query=query, weight=weight)
    if not runs_kernels(blocks, query, weight):
        return reference.attention_residual(blocks, query, weight, eps=eps)
    return _forward(blocks, query, weight, float(eps))[0]


@kernel_operator("attention_residual", "tigon.ops.attention_residual.kernels:forward")
def _forward(blocks: Tensor, query: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """Allocates the result, and for each token its blocks' scores and then their inverse rms."""
    statistics = blocks.new_empty((*blocks.shape[1:-1], 2, blocks.shape[0]), dtype=torch.float32)
    return blocks.new_empty(blocks.shape[1:]), statistics


@kernel_operator("attention_residual_backward", "tigon.ops.attention_residual.kernels:backward")
def _backward(
    d_y: Tensor, blocks: Tensor, query: Tensor, weight: Tensor | None, statistics: Tensor,
    d_blocks: torch.dtype | None, d_query: torch.dtype | None, d_weight: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """Allocates the gradients whose dtype is not None."""
    return new_gradient(blocks, d_blocks), new_gradient(query, d_query), new_gradient(weight, d_weight)


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    ctx.wanted = wanted_dtypes(inputs[:3])
    ctx.mark_non_differentiable(outputs[1])
    ctx.save_for_backward(*inputs[:3], outputs[1])


_forward.differentiate(_save, lambda ctx, d_y, _: _backward(d_y, *ctx.saved_tensors, *ctx.wanted))
