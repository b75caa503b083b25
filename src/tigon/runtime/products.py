"""Matrix products by the vendor's library, into memory that the caller has chosen. Autocast leaves them alone."""

import torch
from torch import Tensor


def multiply(left: Tensor, right: Tensor, out: Tensor, add: bool = False, scale: float = 1.0) -> None:
    """`out = scale * left @ right`, or with `add` `out +=` that. `out` may be wider than they are."""
    if out.dtype == left.dtype:
        torch.addmm(out, left, right, beta=int(add), alpha=scale, out=out)
    elif left.is_cuda:
        torch.addmm(out, left, right, beta=int(add), alpha=scale, out=out, out_dtype=out.dtype)
    else:  # only CUDA's library gives an fp32 result from 16-bit operands
        torch.addmm(out, left.float(), right.float(), beta=int(add), alpha=scale, out=out)
