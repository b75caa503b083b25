"""Brings tensors into the layouts that the kernels address, with a copy only where no view will do."""

import torch
from torch import Tensor

from tigon.runtime.replay import is_aligned


def dense_last_axis(x: Tensor) -> Tensor:
    """`x`, or a contiguous copy if its last axis has a stride other than 1."""
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()


def as_rows(x: Tensor) -> Tensor:
    """`x` as a matrix whose rows are dense, and any distance apart."""
    return dense_last_axis(x.flatten(0, -2) if x.ndim > 1 else x.view(1, -1))


def strided_rows(x: Tensor | None) -> tuple[Tensor | None, int | None]:
    """The tensor, or a copy with dense rows, and the distance between its rows."""
    if x is None:
        return None, None
    if x.is_contiguous():
        return x, x.shape[-1] if x.ndim else 1
    x = as_rows(x)
    return x, x.stride(0)


def dense_vector(x: Tensor | None) -> Tensor | None:
    """`x.contiguous()` for an optional tensor, of any shape."""
    return x if x is None else x.contiguous()


def strided_heads(x: Tensor | None) -> tuple[Tensor | None, int, int, int]:
    """`x` of [batch, heads, tokens, channels], or a copy whose channels are dense, and its first three strides."""
    if x is None:
        return None, 0, 0, 0
    batch_stride, head_stride, token_stride, channel_stride = x.stride()
    if channel_stride != 1 and x.shape[3] != 1:
        return strided_heads(x.contiguous())
    return x, batch_stride, head_stride, token_stride


def empty_heads(x: Tensor, token_major: bool, dtype: torch.dtype | None = None) -> Tensor:
    """An empty [batch, heads, tokens, channels] like `x`. `token_major` puts tokens before heads in memory.

    Models transpose [batch, tokens, heads, channels], so keeping that order saves them a copy.
    """
    _, heads, tokens, channels = shape = x.shape
    if token_major:
        return x.new_empty_strided(shape, (tokens * heads * channels, channels, heads * channels, 1), dtype=dtype)
    return x.new_empty(shape, dtype=dtype)


def zero(*outputs: Tensor | None) -> None:
    """Fills the outputs that a launch over no elements would leave unwritten."""
    for output in outputs:
        if output is not None:
            output.zero_()


def describable(matrix: Tensor) -> bool:
    """Whether a tensor descriptor (TMA) can load it, which needs dense rows that start at multiples of 16 bytes."""
    row_bytes = matrix.stride(0) * matrix.element_size()
    dense = matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1]
    return dense and row_bytes % 16 == 0 and is_aligned(matrix)
