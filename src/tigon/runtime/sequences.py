"""For ops over [batch, tokens, ...] whose sequences are the rows, or else lie between the bounds in `cu_seqlens`."""

import torch
from torch import Tensor

from tigon.runtime.checks import check_cu_seqlens
from tigon.runtime.indices import safe_bounds
from tigon.runtime.replay import as_one_call


def checked_bounds(cu_seqlens: Tensor | None, x: Tensor) -> Tensor | None:
    """A checked int32 copy of `cu_seqlens`, whose bounds count the tokens of all rows of `x`, end to end."""
    if cu_seqlens is None:
        return None
    check_cu_seqlens(cu_seqlens, x)
    tokens = x.shape[0] * x.shape[1]
    return safe_bounds(cu_seqlens, tokens, tokens)


def count_sequences(cu_seqlens: Tensor | None, x: Tensor) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def bounds_for_kernels(cu_seqlens: Tensor | None, x: Tensor) -> tuple[Tensor, int, int, int]:
    """The bounds, the counts of tokens and of sequences, and the steps of a binary search among those.

    Rows get bounds too, so that one compiled kernel serves padded and packed batches.
    """
    batch, length = x.shape[:2]
    cu_seqlens = _bounds_of_rows(batch, max(length, 1), x.device) if cu_seqlens is None else cu_seqlens
    sequences = cu_seqlens.shape[0] - 1
    return cu_seqlens.contiguous(), batch * length, sequences, (sequences - 1).bit_length()


@as_one_call
def _bounds_of_rows(batch: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(0, batch * length + 1, length, dtype=torch.int32, device=device)
