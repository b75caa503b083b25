"""Decides whether to drop ignored tokens before the matmuls, without leaving the device idle.

To drop them, the host needs their count, and the device would idle from the moment it has counted until the next
launch. So the host launches the first matmul speculatively, on all tokens, and only then waits for the count. The
kernel reads the count too, and does nothing if enough tokens are ignored. The host then starts again without them.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from tigon.runtime.device import is_capturing, read_later
from tigon.runtime.modes import saving_hooks
from tigon.runtime.sizes import recurring

# Gathering the scored tokens and scattering their gradients costs about as much as this fraction more tokens.
_WORTH_DROPPING = 1 / 64
_few_labels_ignored: ContextVar[Callable[[], bool] | None] = ContextVar("tigon_few_ignored", default=None)


class TooManyIgnored(Exception):
    """Abandons a speculative forward, since enough tokens are ignored to start again without them."""


class TokenCounter:
    """Counts the scored tokens on the device. If `count` is below `least`, the ignored ones are worth dropping."""

    def __init__(self, target: Tensor, count: Tensor | None = None) -> None:
        self._target = target
        self.count = (target >= 0).sum() if count is None else count
        self.least = math.ceil((1 - _WORTH_DROPPING) * target.shape[0])
        self._wait_for_count = read_later(self.count)

    def should_drop(self) -> bool:
        """Waits for the count, and returns whether to drop the ignored tokens."""
        return self._known_count < self.least

    def raise_if_dropping(self) -> None:
        if self.should_drop():
            raise TooManyIgnored

    def scored_positions(self) -> Tensor:
        return torch.nonzero_static(self._target >= 0, size=self._known_count)[:, 0]

    def kept_positions(self) -> Tensor:
        """Returns the scored positions, plus enough ignored ones to round their number up to a size that recurs."""
        count = self._known_count
        if (kept := min(recurring(count), len(self._target))) == count:
            return self.scored_positions()
        is_ignored = self._target < 0
        return torch.nonzero_static(~is_ignored | (is_ignored.cumsum(0) <= kept - count), size=kept)[:, 0]

    @functools.cached_property
    def _known_count(self) -> int:
        return self._wait_for_count()


def start_count(target: Tensor, count: Tensor | None = None) -> TokenCounter | None:
    """Starts counting the scored tokens, or returns None if none will be dropped.

    That is so during graph capture, when the host cannot read a count, and if `counting_labels` saw few ignored.
    """
    few_are_ignored = _few_labels_ignored.get() if saving_hooks() is None else None  # unset in a checkpoint's recompute
    return (
        None if is_capturing(target.device) or (few_are_ignored and few_are_ignored()) else TokenCounter(target, count)
    )


@contextlib.contextmanager
def counting_labels(labels: Tensor) -> Iterator[None]:
    """Wraps a model's call, and counts its labels before its layers are queued, so that the loss need not wait.

    Waiting for the loss's own count would let the device catch up with the host, and then idle through backward.
    Keeping all tokens is always correct, so the labels only need to resemble the loss's targets.
    """
    if is_capturing(labels.device) or labels.ndim == 0 or labels.is_meta:
        yield
        return
    count, least = read_later((labels >= 0).sum()), (1 - _WORTH_DROPPING) * labels.numel()
    rows = labels.shape[:-1].numel()  # a causal model scores no row's first label
    before = _few_labels_ignored.set(lambda: count() - rows >= least)
    try:
        yield
    finally:
        _few_labels_ignored.reset(before)


def tokens_to_keep(target: Tensor) -> Tensor | None:
    """Returns the scored tokens' positions, or None if dropping is not worth it. It waits for the count."""
    counter = start_count(target)
    return counter.scored_positions() if counter is not None and counter.should_drop() else None
