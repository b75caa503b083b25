"""The pointwise divergences in plain PyTorch."""

import torch
from torch import Tensor

from tigon.ops.divergence.reference import reduce
from tigon.runtime.precision import widen


def pointwise_divergence(
    student: Tensor, teacher: Tensor, *, form: str, mask: Tensor | None = None, eps: float = 0.0,
    reduction: str = "mean",
) -> Tensor:  # fmt: skip
    """Works in place on one fp32 copy, so that it needs little memory where it runs in place of the kernels."""
    if form == "total_variation":
        gaps = student.to(torch.promote_types(student.dtype, torch.float32), copy=True).sub_(teacher)
        factors = gaps.detach().to(torch.bfloat16).sign_().mul_(0.5)  # backward keeps the signs, in 16 bits
    else:
        gaps = widen(teacher).clone() if form == "kl_of_logs" else widen(teacher).clamp(min=eps).log_()
        factors = gaps.exp() if form == "kl_of_logs" else teacher
        gaps.sub_(student).masked_fill_(factors == 0, 0)
    scored = None if mask is None else mask != 0
    if scored is None:
        terms = gaps.mul_(factors)
    else:  # on both sides, since in either pass 0 times a masked NaN would be NaN
        terms = gaps.masked_fill_(~scored[..., None], 0).mul_(factors).masked_fill_(~scored[..., None], 0)
    return terms if reduction == "none" else reduce(terms.sum(-1), scored, reduction)
