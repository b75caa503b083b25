"""Starts the first matmul before the host knows whether ignored tokens should be dropped.

The host needs their count to size the matmuls, and the device would stand idle from the moment it has counted until
the host has launched one. So the host bets that too few are ignored to matter, launches, and only then waits. The
kernel reads the count too, and does nothing if the bet is lost.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from tigon.runtime.device import is_capturing, read_later
from tigon.runtime.operator import saving_hooks
from tigon.runtime.sizes import recurring

# Gathering the scored tokens and scattering their gradients costs about as much as scoring this share more.
_WORTH_DROPPING = 1 / 64
_few_labels_ignored: ContextVar[Callable[[], bool] | None] = ContextVar("tigon_few_ignored", default=None)


class TooManyIgnored(Exception):
    """Enough tokens are ignored to start again without them."""


class TokenCounter:
    """That at least `least` tokens are scored. `count` is how many are, on the device."""

    def __init__(self, target: Tensor, count: Tensor | None = None) -> None:
        self._target = target
        self.count = (target >= 0).sum() if count is None else count
        self.least = math.ceil((1 - _WORTH_DROPPING) * target.shape[0])
        self._wait_for_count = read_later(self.count)

    def should_drop(self) -> bool:
        return self._known_count < self.least

    def raise_if_dropping(self) -> None:
        if self.should_drop():
            raise TooManyIgnored

    def scored_positions(self) -> Tensor:
        return torch.nonzero_static(self._target >= 0, size=self._known_count)[:, 0]

    def kept_positions(self) -> Tensor:
        """The scored ones, and as many others as make their count one that recurs."""
        count = self._known_count
        if (kept := min(recurring(count), len(self._target))) == count:
            return self.scored_positions()
        is_ignored = self._target < 0
        return torch.nonzero_static(~is_ignored | (is_ignored.cumsum(0) <= kept - count), size=kept)[:, 0]

    @functools.cached_property
    def _known_count(self) -> int:
        return self._wait_for_count()


def start_count(target: Tensor, count: Tensor | None = None) -> TokenCounter | None:
    """None if no token is to be dropped: as foreseen, or since a graph is captured and the host cannot read a count."""
    few_are_ignored = _few_labels_ignored.get() if saving_hooks() is None else None  # a second pass would not see it
    return (
        None if is_capturing(target.device) or (few_are_ignored and few_are_ignored()) else TokenCounter(target, count)
    )


@contextlib.contextmanager
def counting_labels(labels: Tensor) -> Iterator[None]:
    """Around a model's call, counts its labels before its layers are queued.

    Waiting for the loss's own count would let the device catch up with the host, and then idle through backward. A
    loss that drops no token is right whatever its targets are, so the labels need only resemble them.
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
    """The scored tokens' positions, if dropping the others is worth it. It waits for their count at once."""
    counter = start_count(target)
    return counter.scored_positions() if counter is not None and counter.should_drop() else None
