"""How a linear layer's input gets from forward to the weight gradients.

Each class has `keep`, which returns what autograd saves, and `restore`, which gives the input back as a matrix.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


def rows_of(x: Tensor) -> Tensor:
    """`x` as a matrix, with its leading axes flattened."""
    return x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 2 else x[None]


def as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


class Saved:
    """The input itself is saved."""

    def keep(self, x: Tensor) -> Tensor | None:
        return x

    def restore(self, kept: Any, recompute: Any) -> Tensor | None:
        return rows_of(kept)


class Recompute(NamedTuple):
    """Backward recomputes the input from what the step before has saved."""

    dtype: torch.dtype

    def keep(self, x: Tensor) -> None:
        return None

    def restore(self, kept: None, recompute: Callable[[], Tensor]) -> Tensor:
        return rows_of(as_dtype(recompute(), self.dtype))


class Unneeded:
    """The input is not kept, since no weight that reads it is trained."""

    def keep(self, x: Tensor) -> None:
        return None

    def restore(self, kept: None, recompute: Any) -> None:
        return None
