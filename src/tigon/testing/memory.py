"""Exposes a kernel that reads memory it has not written, or writes memory that is not its own."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
import torch.utils.deterministic
from torch import Tensor


def replica(x: Tensor) -> Tensor:
    """A new leaf on a copy of the whole storage of `x`, so with the same strides, offset and alignment."""
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def same_bits(original: Tensor, copy: Tensor) -> bool:
    """Whether a replica is untouched, gaps between its rows included. Kernels do not bump version counters."""
    return torch.equal(_bytes(original), _bytes(copy))


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Fill uninitialised tensors with NaN, or the largest integer, on every thread.

    PyTorch does so in its deterministic mode. A dispatch mode could too, but would change the route that ops take.
    """
    settings = torch.utils.deterministic
    mode, fill = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.set_deterministic_debug_mode(mode or "warn")
    settings.fill_uninitialized_memory = True  # type: ignore[attr-defined]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*deterministic")
            yield
    finally:
        # Unlike the call above, this also resets Inductor's copy of the mode, which any compilation sets.
        torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)
        settings.fill_uninitialized_memory = fill  # type: ignore[attr-defined]


def _bytes(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
