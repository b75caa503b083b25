"""The forms that the divergence kernels cannot take, in plain PyTorch: probabilities in, or a term for each class out.

Each works in place on one fp32 tensor of its own, and only its first argument gets a gradient.
"""

import torch
from torch import Tensor

from tigon.runtime.precision import widen

_ELEMENTS_AT_ONCE = 2**24


def kl_terms(logprobs: Tensor, target: Tensor, log_target: bool, eps: float) -> Tensor:
    """`F.kl_div`'s terms, with a probability of at least `eps` under the logarithm. A probability of 0 gives 0."""
    target = target.detach()
    gaps = widen(target).clone() if log_target else widen(target).clamp(min=eps).log_()
    probabilities = gaps.exp() if log_target else target
    return gaps.sub_(logprobs).masked_fill_(probabilities == 0, 0).mul_(probabilities)


def total_variation_terms(p: Tensor, q: Tensor, scored: Tensor | None) -> Tensor:
    gaps = p.to(torch.promote_types(p.dtype, torch.float32), copy=True).sub_(q.detach())
    if scored is not None:
        gaps.masked_fill_(~scored[..., None], 0)
    return gaps.mul_(gaps.detach().to(torch.bfloat16).sign_().mul_(0.5))  # backward keeps the signs, in 16 bits


def raised_by_floor(target: Tensor, eps: float) -> Tensor:
    """What the floor of `eps` under the logarithm adds to each row's KL: sum(p * log(eps / p)) where p < eps."""
    rows = target.detach().reshape(-1, target.shape[-1])
    sums = []
    for part in rows.split(max(_ELEMENTS_AT_ONCE // rows.shape[1], 1)):
        sums.append(torch.special.entr(widen(part).div(eps).clamp_(max=1)).sum(1))
    return torch.cat(sums).view(target.shape[:-1]) * eps
