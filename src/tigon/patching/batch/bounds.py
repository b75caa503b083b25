"""Where a batch's real tokens are, and where its sequences start."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tigon.runtime.sizes import recurring


class Padding:
    """Where the real tokens are in a [rows, length] batch.

    Unpadded, the batch is one row of `kept` positions: its real tokens, and then a few pads that round the count up to
    one that recurs. In the methods, `axis` is that of the rows, and the next is that of the positions.
    """

    def __init__(self, is_real: np.ndarray) -> None:
        self.is_real, self.shape, self.tokens = is_real, is_real.shape, int(is_real.sum())
        self.is_full = self.tokens == is_real.size  # such a batch becomes one row only to be replayed from graphs
        # At least one pad is dropped, so that a tensor's shape tells which layout it is in.
        self.kept = self.tokens if self.is_full else min(recurring(self.tokens), is_real.size - 1)
        self._index: dict[torch.device, Tensor] = {}

    def index(self, device: torch.device) -> Tensor:
        """The [kept] positions, as indices into the flattened batch. There is one copy a device, for device maps."""
        if device not in self._index:
            self._index[device] = to_device(np.argsort(~self.is_real.ravel(), kind="stable")[: self.kept], device)
        return self._index[device]

    def sequences(self, sequence: np.ndarray) -> np.ndarray:
        """Each position's sequence number, [rows, length] -> [kept]. The pads that are kept form one more sequence."""
        return np.append(sequence[self.is_real], np.full(self.kept - self.tokens, sequence.size))

    def drop(self, x: Tensor, axis: int = 0) -> Tensor:
        """[..., rows or 1, length, ...] -> [..., 1, kept, ...]"""
        if x.shape[axis] != self.shape[0]:
            return x.index_select(axis + 1, self.index(x.device) % self.shape[1])
        return x.flatten(axis, axis + 1).index_select(axis, self.index(x.device)).unsqueeze(axis)

    def restore(self, x: Tensor, axis: int = 0) -> Tensor:
        """[..., 1, kept, ...] -> [..., rows, length, ...], with zeros for all padding."""
        zeros = x.new_zeros(*x.shape[:axis], self.is_real.size, *x.shape[axis + 2 :])
        real = x.squeeze(axis) if self.kept == self.tokens else x.squeeze(axis).narrow(axis, 0, self.tokens)
        return zeros.index_copy_(axis, self.index(x.device)[: self.tokens], real).unflatten(axis, self.shape)

    def spread(self, x: Tensor) -> Tensor:
        """[1, kept, ...] -> [rows, length, ...]. Each dropped pad gets a copy of the first token, with no gradient."""
        filled = x.detach()[0, :1].expand(self.is_real.size, *x.shape[2:])
        return filled.index_copy(0, self.index(x.device), x.squeeze(0)).unflatten(0, self.shape)


class Bounds(NamedTuple):
    """The arguments of `attention` that a mask stands for."""

    cu_seqlens: Tensor  # int32 [sequences + 1]
    max_seqlen: int
    causal: bool
    window: int | None

    @staticmethod
    def of_rows(rows: int, length: int, device: torch.device, causal: bool, window: int | None = None) -> "Bounds":
        ends = torch.arange(0, (rows + 1) * length, length, dtype=torch.int32, device=device)
        return Bounds(ends, length, causal, window)

    @staticmethod
    def of_sequences(sequence: np.ndarray, device: torch.device, causal: bool, window: int | None) -> "Bounds":
        """The bounds for [tokens] sequence numbers in ascending order."""
        ends = np.append(np.flatnonzero(np.diff(sequence, prepend=-1)), len(sequence))
        return Bounds(to_device(ends.astype(np.int32), device), int(np.diff(ends).max()), causal, window)

    def as_mask(self, tokens: int) -> Tensor:
        """Bool [tokens, tokens], true where a query sees a key."""
        at = torch.arange(tokens, device=self.cu_seqlens.device)
        sequence, distance = torch.bucketize(at, self.cu_seqlens, right=True), at[:, None] - at
        sees = (sequence[:, None] == sequence) & (distance.abs() < (self.window or tokens))
        return sees & (distance >= 0) if self.causal else sees


def has_holes(is_real: np.ndarray) -> bool:
    """Whether any row has padding between two real tokens."""
    return bool((np.diff(is_real.astype(np.int8), prepend=0) == 1).sum(1).max() > 1)


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)
