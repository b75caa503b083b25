"""Brings tensors into the layouts that the kernels address, with a copy only where no view will do."""

from torch import Tensor


def dense_last_axis(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()


def as_rows(x: Tensor) -> Tensor:
    """`x` as a matrix whose rows are dense, and any distance apart."""
    return dense_last_axis(x.flatten(0, -2) if x.ndim > 1 else x.view(1, -1))


def describable(matrix: Tensor) -> bool:
    """The copy engine takes dense rows that start at multiples of 16 bytes."""
    row_bytes = matrix.stride(0) * matrix.element_size()
    dense = matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1]
    return dense and row_bytes % 16 == 0 and matrix.data_ptr() % 16 == 0
