"""Rotary position embedding in plain PyTorch."""

import torch
from torch import Tensor


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rotate(q, cos[:, None], sin[:, None]), _rotate(k, cos[:, None], sin[:, None])


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turning = cos.shape[-1]
    quarter_turn = torch.cat((-x[..., turning // 2 : turning], x[..., : turning // 2]), -1)
    turned = x[..., :turning] * cos + quarter_turn * sin
    return torch.cat((turned.to(x.dtype), x[..., turning:]), -1)
