"""Attention within each sequence, in plain PyTorch."""

import itertools

import torch
from torch import Tensor

from tigon.runtime.precision import matmul_dtype, widen, without_autocast


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    dtype, group = matmul_dtype(q), q.shape[1] // k.shape[1]
    scale = q.shape[2] ** -0.5 if scale is None else scale
    lengths = [stop - start for start, stop in itertools.pairwise(cu_seqlens.tolist())] or [0]
    with without_autocast(q):
        q, k, v = q.to(dtype), k.to(dtype).repeat_interleave(group, 1), v.to(dtype).repeat_interleave(group, 1)
        sequences = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (q, k, v)), strict=True)
        results = [_sequence(q, k, v, causal, scale, window, softcap, sinks) for q, k, v in sequences]
        return torch.cat([x.transpose(0, 1) for x in results])


def visible(distance: Tensor, causal: bool, window: int | None) -> Tensor:
    """Whether a query sees the key that lies `distance` tokens before it."""
    seen = distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
    return seen if window is None else seen & (distance.abs() < window)


def _sequence(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, window: int | None, softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """Attention within one sequence. q, k and v are [heads, length, width].

    The softmax's division follows the matmul, as in `F.scaled_dot_product_attention`'s kernels. So here too the
    gradient takes its mean over the keys from the rounded result.
    """
    heads, length, _ = q.shape
    scores = widen(q @ k.mT) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    position = torch.arange(length, device=q.device)
    scores = scores.masked_fill(~visible(position[:, None] - position, causal, window), -torch.inf)
    sink = scores.new_full((heads,), -torch.inf) if sinks is None else sinks.to(scores.dtype)
    scores = torch.cat([scores, sink[:, None, None].expand(heads, length, 1)], -1)
    weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    return (weights[..., :-1].to(v.dtype) @ v / weights.sum(-1, keepdim=True)).to(v.dtype)
