"""Multi-token attention in plain PyTorch: the convolution after the softmax, of Golovneva et al. (2025)."""

import torch.nn.functional as F
from torch import Tensor

from tigon.ops.softmax.reference import causal
from tigon.runtime.precision import matmul_dtype, without_autocast

Pair = tuple[int, int]  # along the queries, and along the keys


def multi_token_attention(
    scores: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: int | Pair = 1, padding: int | Pair = 0,
    dilation: int | Pair = 1, groups: int = 1, sparse: bool = False,
) -> Tensor:  # fmt: skip
    dtype = matmul_dtype(scores)
    with without_autocast(scores):
        attention = causal(scores, sparse).to(dtype)
    return convolve(attention, weight.to(dtype), bias, pair(stride), pair(padding), pair(dilation), groups)


def convolve(
    attention: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> Tensor:
    above, beside = reach(weight, dilation)
    with without_autocast(attention):
        if attention.shape[2]:
            attention = F.pad(attention, (0, 0, above, 2 * padding[0] - above))  # below, a negative count drops rows
            mixed = F.conv2d(attention, weight, None, stride, (0, padding[1]), dilation, groups)
        else:  # PyTorch convolves no empty matrix, so this takes a corner of the result for a larger one
            rows, columns = result_size(0, weight, stride, padding, dilation)
            attention = F.pad(attention, (0, beside + 1, 0, above + 1))
            mixed = F.conv2d(attention, weight, None, stride, padding, dilation, groups)[:, :, :rows, :columns]
        return (mixed if bias is None else (mixed + bias[:, None, None]).to(mixed.dtype)).tril()


def pair(value: int | Pair) -> Pair:
    return (value[0], value[1]) if isinstance(value, (tuple, list)) else (value, value)


def reach(weight: Tensor, dilation: Pair) -> Pair:
    """Returns the distance from the kernel's first tap to its last, along each axis."""
    return dilation[0] * (weight.shape[2] - 1), dilation[1] * (weight.shape[3] - 1)


def result_size(length: int, weight: Tensor, stride: Pair, padding: Pair, dilation: Pair) -> Pair:
    """Returns the rows and columns that `F.conv2d` would give, or 0 where the kernel does not fit."""
    spans = reach(weight, dilation)
    rows, columns = (max((length + 2 * padding[axis] - spans[axis] - 1) // stride[axis] + 1, 0) for axis in (0, 1))
    return rows, columns
