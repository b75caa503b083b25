"""The norm of each head, then the rotary embedding, in plain PyTorch."""

from torch import Tensor

from tigon.ops.norm.reference import rms_norm
from tigon.ops.rope.reference import rope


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
    q = rms_norm(q, q_weight, eps=q_eps, offset=offset, cast=cast)
    k = rms_norm(k, k_weight, eps=k_eps, offset=offset, cast=cast)
    return rope(q, k, cos, sin)
