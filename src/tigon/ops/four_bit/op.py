"""Unpacks a 4-bit weight, for the fused linear layers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tigon.ops.four_bit import reference
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import kernel_operator


def dequantise_four_bits(
    packed: Tensor, scales: Tensor, offset: Tensor | None, nested_scales: Tensor | None, nested_code: Tensor | None,
    shape: Sequence[int], kind: str, block: int, nested_block: int | None, rounding: torch.dtype, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """The weight of this shape, rounded to the dtype that it had, and then cast to `dtype`."""
    given = packed, scales, offset, nested_scales, nested_code, shape, kind, block, nested_block, rounding, dtype
    return _dequantise(*given) if has_kernel(packed, shape, dtype) else reference.dequantise_four_bits(*given)


def has_kernel(packed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether the kernel can unpack this weight. It reads eight weights at a time."""
    return shape[0] * shape[1] % 8 == 0 and dtype != torch.float64 and runs_kernels(packed)


@kernel_operator("dequantise_four_bits", "tigon.ops.four_bit.kernels:dequantise")
def _dequantise(
    packed: Tensor, scales: Tensor, offset: Tensor | None, nested_scales: Tensor | None, nested_code: Tensor | None,
    shape: Sequence[int], kind: str, block: int, nested_block: int | None, rounding: torch.dtype, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    return packed.new_empty(shape, dtype=dtype)
