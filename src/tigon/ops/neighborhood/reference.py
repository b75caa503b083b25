"""Neighbourhood attention in plain PyTorch, with a mask over all pairs of tokens."""

import torch
from torch import Tensor

from tigon.runtime.precision import matmul_dtype, widen, without_autocast


def neighborhood_attention(
    q: Tensor, k: Tensor, v: Tensor, window: int, *, dilation: int = 1, scale: float | None = None
) -> Tensor:
    """As in `attention`'s reference, the softmax's division follows the matmul."""
    dtype, position = matmul_dtype(q), torch.arange(q.shape[2], device=q.device)
    distance = (position[:, None] - position).abs()
    masked = (distance % dilation != 0) | (distance >= window * dilation)
    with without_autocast(q):
        scores = widen(q.to(dtype) @ k.to(dtype).mT) * (q.shape[3] ** -0.5 if scale is None else scale)
        scores = scores.masked_fill(masked, -torch.inf)
        weights = (scores - scores.detach().amax(-1, keepdim=True)).exp() if scores.numel() else scores
        return (weights.to(dtype) @ v.to(dtype) / weights.sum(-1, keepdim=True)).to(dtype)
