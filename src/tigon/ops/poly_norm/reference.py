"""PolyNorm in plain PyTorch."""

import torch
from torch import Tensor

from tigon.runtime.precision import widen


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
    wide = widen(x)
    cubic, square, linear = (  # not `rsqrt`, whose derivative would hold a ninth power
        factor * power / torch.sqrt(power.square().mean(-1, keepdim=True) + eps)
        for factor, power in zip(widen(weight), (wide * wide * wide, wide * wide, wide), strict=True)
    )
    y = cubic + square + linear
    return (y if bias is None else y + widen(bias).reshape(())).to(x.dtype)
