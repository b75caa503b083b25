"""Matrix products by the vendor's library, with sums and wider results."""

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


def add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    """`total += scale * left @ right`, where None stands for zeros of this dtype. Call it outside autocast."""
    if scale == 1 and dtype == left.dtype:  # the forms that cost the host least
        return left.mm(right) if total is None else total.addmm_(left, right)
    out = left.new_empty(left.shape[0], right.shape[1], dtype=dtype) if total is None else total
    multiply(left, right, out, total is not None, scale)
    return out
