"""Softmax in PyTorch code that stays accurate where one entry holds nearly all of a row's probability.

PyTorch finds that entry's gradient as a difference of nearly equal numbers. Here the other entries are taken relative
to it, so its gradient is minus the sum of theirs.
"""

import torch
from torch import Tensor

from tigon.runtime.precision import autocast_widens, widen


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    if x.numel() <= 1:
        return x.softmax(dim)
    dtype = torch.float32 if autocast_widens(x) and x.itemsize == 2 else x.dtype
    return _below_top(widen(x), dim)[0].softmax(dim).to(dtype)


def log_softmax(x: Tensor) -> Tensor:
    below, top = _below_top(x, -1)
    others = below.scatter(-1, top, -torch.inf).exp().sum(-1, keepdim=True)
    return below - (others + below.gather(-1, top).expm1()).log1p()


def _below_top(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Returns `x` minus its maximum, and the argmax.

    The gradient flows through the maximum only if that entry dominates. In a flat row, the others' sum would cancel.
    """
    top = x.detach().argmax(dim, keepdim=True)
    largest = x.gather(dim, top)
    below, step = x - largest.detach(), largest - largest.detach()  # 0 with a gradient; NaN if it is not finite
    dominant = below.detach().exp().sum(dim, keepdim=True) < 2
    return (below - step.where(dominant, 0)).scatter(dim, top, step.masked_fill(dominant, 0)), top
