"""Hyper-connections in plain PyTorch."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.runtime.precision import widen, without_autocast

Connection = tuple[Tensor, Tensor | None, Tensor | None, Tensor]


class Form(NamedTuple):
    """The options of `hyper_connection`, with their defaults."""

    eps: float = 1e-6
    iterations: int = 20
    sinkhorn_eps: float = 1e-6
    pre_eps: float = 0.0
    post_scale: float = 2.0
    post_eps: float = 0.0
    collapse: bool = True


def coefficient_counts(streams: int) -> tuple[int, int, int]:
    """The number of coefficients for pre alone, for pre and post, and for all three."""
    return streams, 2 * streams, streams * (streams + 2)


def hyper_connection(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, **options: Any) -> Connection:
    return connect(x, weight, bias, scale, Form(**options))


def connect(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, form: Form) -> Connection:
    n, parts = x.shape[-2], scale.shape[0]
    with without_autocast(x):
        wide = widen(x)
        flat, dtype = wide.flatten(-2), wide.dtype
        projected = F.linear(flat, weight.to(dtype)) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + form.eps)
        sizes = [n, n, n * n][:parts]
        pieces = zip(projected.split(sizes, -1), scale.to(dtype), bias.to(dtype).split(sizes), strict=True)
        logits = [piece * factor + shift for piece, factor, shift in pieces]
        pre = logits[0].sigmoid() + form.pre_eps
        post = form.post_scale * logits[1].sigmoid() + form.post_eps if parts > 1 else None
        res = sinkhorn(logits[2].unflatten(-1, (n, n)), form.iterations, form.sinkhorn_eps) if parts > 2 else None
        return (pre[..., None] * wide).sum(-2).to(x.dtype) if form.collapse else pre, post, res, x.view_as(x)


def sinkhorn(logits: Tensor, iterations: int, eps: float) -> Tensor:
    """Rows and then columns are brought to a sum of 1, so many times. The first step is a softmax."""
    res = logits.softmax(-1) + eps
    for step in range(1, 2 * iterations):
        res = res / (res.sum(-2 if step % 2 else -1, keepdim=True) + eps)
    return res


def mix_streams(x: Tensor, res: Tensor | None, y: Tensor | None = None, post: Tensor | None = None) -> Tensor:
    with without_autocast(x):
        mixed = widen(x)
        if res is not None:
            mixed = res.to(mixed.dtype) @ mixed
        if y is not None and post is not None:
            mixed = mixed + post.to(mixed.dtype)[..., None] * y.to(mixed.dtype)[..., None, :]
        return mixed.to(x.dtype)
