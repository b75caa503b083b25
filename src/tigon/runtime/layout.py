"""Brings tensors into the layouts that the kernels address, with a copy only where no view will do."""

from torch import Tensor


def dense_last_axis(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()


def as_rows(x: Tensor) -> Tensor:
    """`x` as a matrix whose rows are dense, and any distance apart."""
    return dense_last_axis(x.flatten(0, -2) if x.ndim > 1 else x.view(1, -1))
