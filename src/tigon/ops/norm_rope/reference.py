"""The norm of each head, then the rotary embedding, in plain PyTorch."""

import torch
from torch import Tensor

from tigon.ops.norm.reference import rms_norm


def norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    q_eps: float = 1e-6,
    k_eps: float = 1e-6,
    offset: float = 0.0,
    cast: str = "late",
) -> tuple[Tensor, Tensor]:
    def turned(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        x = rms_norm(x, weight, eps=eps, offset=offset, cast=cast)
        a, b = x.chunk(2, -1)
        return (x * cos[:, None] + torch.cat((-b, a), -1) * sin[:, None]).to(x.dtype)

    return turned(q, q_weight, q_eps), turned(k, k_weight, k_eps)
