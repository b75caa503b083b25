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
        self._bucket: int | None = None  # of the last forward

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
            self._bucket = bucket
            self._recent.append(True)
            self.in_a_row.update((bucket, None))
            if not has_finished():
                self._note_no_wait()

        return after

    def watch_backward(self, hidden: Tensor, mark: Mark) -> None:
        """Given the first layer's result. With frozen lower layers it has no gradient, and forward alone decides."""
        device = hidden.device

        def before_first_layer(_: object) -> None:
            if not (torch.compiler.is_compiling() or is_capturing(device)):
                has_finished = mark(device)
                torch.autograd.Variable._execution_engine.queue_callback(lambda: has_finished() or self._note_no_wait())

        if hidden.grad_fn is not None:
            hidden.grad_fn.register_prehook(before_first_layer)

    def _note_no_wait(self) -> None:
        if self._recent:
            self._recent[-1] = False
            self.in_a_row[self._bucket] = self.in_a_row[None] = 0
