"""cuBLAS matmuls that accumulate into a tensor, whose dtype may be wider than the operands'."""

import threading

import torch
from torch import Tensor

from tigon.runtime.device import limits
from tigon.runtime.replay import as_one_call

_switching = threading.RLock()  # PyTorch's switch is the process's, and backward has a thread for each device


def multiply(left: Tensor, right: Tensor, out: Tensor, add: bool = False, scale: float = 1.0) -> None:
    """`out = scale * left @ right`, or with `add` `out +=` that. Sums are in fp32 or wider, and `out` may be too."""
    if left.dtype != torch.float16:
        return _addmm(left, right, out, add, scale)
    return _addmm_with_fp32_sums(left, right, out, add, scale)


@as_one_call
def _addmm_with_fp32_sums(left: Tensor, right: Tensor, out: Tensor, add: bool, scale: float) -> None:
    with _switching:
        switches = torch.backends.cuda.matmul
        if not switches.allow_fp16_accumulation:
            return _addmm(left, right, out, add, scale)
        switches.allow_fp16_accumulation = False  # under it cuBLAS sums in fp16, and PyTorch refuses an fp32 result
        try:
            return _addmm(left, right, out, add, scale)
        finally:
            switches.allow_fp16_accumulation = True


def operand_dtype(x: Tensor) -> torch.dtype:
    """The narrowest dtype that holds `x`, and from which a matmul on its device gives fp32 or wider."""
    if x.is_cuda and (x.dtype != torch.bfloat16 or limits(x.device).bf16):
        return x.dtype
    return torch.promote_types(x.dtype, torch.float32)


def _addmm(left: Tensor, right: Tensor, out: Tensor, add: bool, scale: float) -> None:
    if out.dtype == left.dtype:
        torch.addmm(out, left, right, beta=int(add), alpha=scale, out=out)
    elif operand_dtype(left) == left.dtype:
        torch.addmm(out, left, right, beta=int(add), alpha=scale, out=out, out_dtype=out.dtype)
    else:
        torch.addmm(out, left.to(out.dtype), right.to(out.dtype), beta=int(add), alpha=scale, out=out)


def add_matmul(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    """`total += scale * left @ right`, where None stands for zeros of this dtype. Call it outside autocast."""
    if scale == 1 and dtype == left.dtype:  # the forms that cost the host least
        return left.mm(right) if total is None else total.addmm_(left, right)
    out = left.new_empty(left.shape[0], right.shape[1], dtype=dtype) if total is None else total
    multiply(left, right, out, total is not None, scale)
    return out
