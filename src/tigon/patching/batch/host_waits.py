"""Finds out, with no wait of its own, whether the device waits for the host in a model's training steps.

A pass waits for the host if, by the time the host has launched its last layer, the device has finished all before it.
A step waits if both passes do. Where only forward does, graphs would save little, and cost a pool of memory.
"""

import collections
from collections.abc import Callable

import torch
from torch import Tensor

from tigon.runtime.device import is_capturing

Mark = Callable[[torch.device], Callable[[], bool]]  # see `Pool.mark`
_RECENT = 16  # steps


class HostWaits:
    def __init__(self) -> None:
        self.in_a_row = collections.Counter[int | None]()  # steps that waited, by bucket and under None for all
        self._recent = collections.deque[bool](maxlen=_RECENT)
        self._expects_backward = False  # whether the running forward has a hook on its backward
        self._undecided: list[int] = []  # the buckets of the forwards that have waited since the last backward
        self._backward_mark: Callable[[], bool] | None = None  # the latest, since a backward may serve several forwards

    @property
    def are_usual(self) -> bool:
        """Whether most recent steps have waited."""
        return 2 * sum(self._recent) > len(self._recent)

    def note_replay(self) -> None:
        """A step from graphs counts as one that would have waited."""
        self._recent.append(True)

    def watch_forward(self, hidden: Tensor, bucket: int, mark: Mark) -> Callable[[], None]:
        """Given the last layer's input. Call the result once that layer has returned."""
        has_finished = mark(hidden.device)

        def after() -> None:
            expects_backward, self._expects_backward = self._expects_backward, False
            if (has_waited := has_finished()) and expects_backward:
                self._undecided = [*self._undecided[-_RECENT:], bucket]
            else:
                self._note_step(bucket, has_waited)

        return after

    def watch_backward(self, hidden: Tensor, mark: Mark) -> None:
        """Given the first layer's result. With frozen lower layers it has no gradient, and forward alone decides."""
        device = hidden.device

        def before_first_layer(_: object) -> None:
            if not (torch.compiler.is_compiling() or is_capturing(device)):
                self._backward_mark = mark(device)
                torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)

        self._expects_backward = hidden.grad_fn is not None
        if hidden.grad_fn is not None:
            hidden.grad_fn.register_prehook(before_first_layer)

    def _end_backward(self) -> None:
        has_finished, self._backward_mark = self._backward_mark, None
        if has_finished is not None:
            has_waited, buckets, self._undecided = has_finished(), self._undecided, []
            for bucket in buckets:
                self._note_step(bucket, has_waited)

    def _note_step(self, bucket: int, has_waited: bool) -> None:
        self._recent.append(has_waited)
        for key in (bucket, None):
            self.in_a_row[key] = self.in_a_row[key] + 1 if has_waited else 0
