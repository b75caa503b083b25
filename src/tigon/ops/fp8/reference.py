"""A linear layer with FP8 operands, in plain PyTorch. float64 is not quantised, so that the oracle is the exact layer.

Each of the three matmuls rounds both operands to e4m3, in blocks of 128 along its own sum:

    y = x W^T            x: 1 token x 128 inputs          W: 128 x 128
    d_x = d_y W          d_y: 1 token x 128 outputs       W: the same values
    d_W = d_y^T x        d_y: those values, again in 128 x 128      x: 128 tokens x 1 input

A block's scale maps its largest magnitude to the format's. The format has no infinity, so one becomes NaN.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.ops.skinny.reference import LEAST_SCALE
from tigon.runtime.operator import Values, refuse_second_order
from tigon.runtime.precision import matmul_dtype, without_autocast

BLOCK = 128


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (dtype := matmul_dtype(x)) == torch.float64:
        return F.linear(x, weight, bias)
    y = _Linear.apply(x.to(dtype).reshape(x.shape[:-1].numel(), x.shape[-1]), weight)
    return (y if bias is None else y + bias.to(dtype)).view(*x.shape[:-1], len(weight))


def quantise(x: Tensor, height: int, dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    """In blocks of `height` x 128, with zeros to fill the last. Gives [down, height, across, 128], and their scales."""
    blocks = F.pad(x.float(), (0, -x.shape[1] % BLOCK, 0, -x.shape[0] % height))
    blocks = blocks.reshape(blocks.shape[0] // height, height, blocks.shape[1] // BLOCK, BLOCK)
    scales = (blocks.abs().amax((1, 3), keepdim=True) * (1 / torch.finfo(dtype).max)).clamp(min=LEAST_SCALE)
    return (blocks * scales.reciprocal()).to(dtype), scales


def rounded(x: Tensor, height: int = 1, again: bool = False) -> Tensor:
    """The values that an FP8 matmul sees of a matrix, in fp32. `again` rounds a second time, to square blocks."""
    values, scales = in_squares(*quantise(x, height)) if again else quantise(x, height)
    return (values.float() * scales).flatten(2).flatten(0, 1)[: x.shape[0], : x.shape[1]]


def in_squares(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds 1 x 128 blocks from `quantise` again to 128 x 128 blocks, each at the largest scale among its rows."""
    wide, scales = (F.pad(x.float(), (0, 0) * 3 + (0, -len(x) % BLOCK)) for x in (values, scales))
    wide, scales = (x[:, 0].unflatten(0, (len(x) // BLOCK, BLOCK)) for x in (wide, scales))
    shared = scales.amax(1, keepdim=True)
    return (wide * (scales * shared.reciprocal())).to(values.dtype), shared


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        with without_autocast(x):
            return (rounded(x) @ rounded(weight, BLOCK).T).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Values:
        refuse_second_order("fp8_linear")
        x, weight = ctx.saved_tensors
        with without_autocast(d_y):
            d_x = (rounded(d_y) @ rounded(weight, BLOCK)).to(d_y.dtype) if ctx.needs_input_grad[0] else None
            return d_x, None if x is None else (rounded(d_y, again=True).T @ rounded(x.T).T).to(weight.dtype)
