"""A parameter's gradient, which backward may add up over tiles of tokens."""

import torch
from torch import Tensor

from tigon.runtime.matmuls import add_matmul


class GradientSum:
    def __init__(self, dtype: torch.dtype | None) -> None:
        """A dtype of None means that the gradient is not wanted, and `total` stays None."""
        self.dtype = dtype
        self.total: Tensor | None = None

    def add_matmul(self, left: Tensor, right: Tensor) -> None:
        if self.dtype is not None:
            self.total = add_matmul(self.total, left, right, self.dtype)

    def add_rows(self, x: Tensor) -> None:
        if self.dtype is not None:
            self.add(x.sum(0, dtype=self.dtype))

    def add(self, term: Tensor) -> None:
        """Adds a term. The first is not copied: it becomes the total."""
        if self.dtype is not None:
            self.total = term if self.total is None else self.total.add_(term)
