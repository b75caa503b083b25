"""Spares a call the wait in which transformers asks the device whether its rows are packed.

It asks even where the model has just counted the positions itself. The device then has to finish the last step before
the host may queue this one's first layer, and idles through much of forward. Here the answer is taken to be no, and is
read at the end of the call, which starts again if it was yes.
"""

from collections.abc import Callable

from torch import Tensor

from tigon.runtime.device import read_later


class OwnPositions:
    """What is known of the positions that one model makes for a call that gives it none."""

    def __init__(self) -> None:
        self.are_consecutive: bool | None = None  # None until a call has waited for the answer

    def ask_now(self, find: Callable[[Tensor], Tensor | None], positions: Tensor, may_repeat: bool) -> Tensor | None:
        """`find` is transformers' function. `may_repeat` is whether a call of this model could start again."""
        samples = find(positions)
        self.are_consecutive = samples is None and may_repeat
        return samples

    def ask_later(self, positions: Tensor) -> Callable[[], bool]:
        """Returns what tells whether `positions`, [rows, length], were packed after all."""
        count_jumps = read_later((positions.diff() != 1).sum())

        def were_packed() -> bool:
            if jumps := count_jumps():
                self.are_consecutive = False
            return jumps > 0  # not the attribute, which calls on other threads write too

        return were_packed


def is_one_range(positions: Tensor) -> bool:
    """Whether all rows view one vector, as those of `arange` do. Positions that depend on the tokens do not."""
    return type(positions) is Tensor and positions._base is not None and positions._base.shape == positions.shape[1:]
