"""Brings a language-model head, as another library passes it, into the form that Tigon's losses take."""

from typing import Any

from torch import Tensor

from tigon.runtime.precision import matmul_dtype
from tigon.runtime.sharding import any_dtensor


def cast_to_hidden(weight: Any, hidden: Tensor | None) -> Any:
    """`weight` in the dtype of the hidden states. TRL, and Liger's policy losses, take a head of any dtype."""
    if weight is None or hidden is None or matmul_dtype(weight) == matmul_dtype(hidden):
        return weight
    return weight.to(matmul_dtype(hidden))


def first_classes(x: Any, count: int | None) -> Any:
    """The first `count` rows of a head's weight or bias, which may be padded past the vocabulary."""
    return x if x is None or count is None else x[:count]


def gathered(x: Any) -> Any:
    """The whole tensor if `x` is a DTensor, and else `x`."""
    return x.full_tensor() if any_dtensor(x) else x
