"""RMSNorm in plain PyTorch."""

import torch
from torch import Tensor

from tigon.runtime.precision import widen


def rms_norm(
    x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6, offset: float = 0.0, cast: str = "late"
) -> Tensor:
    wide = widen(x)
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if weight is None:
        return normed.to(x.dtype)
    scaled = (widen(normed.to(x.dtype)) if cast == "early" else normed) * (widen(weight) + offset)
    return scaled.to(result_dtype(x, weight, cast == "early"))


def result_dtype(x: Tensor, weight: Tensor | None, early: bool) -> torch.dtype:
    """After an early cast the last step is a product with the weight, which promotes."""
    return torch.promote_types(x.dtype, weight.dtype) if early and weight is not None else x.dtype
