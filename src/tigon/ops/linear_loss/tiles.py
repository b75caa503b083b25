"""Tiles of logits: how they are cut and laid out, and the interface by which other losses read them."""

from typing import Protocol

from torch import Tensor

from tigon.ops.linear_loss.problem import ALIGNMENT, Problem
from tigon.runtime.sizes import round_up


class TileConsumer(Protocol):
    """A loss that needs more than cross entropy's four sums, and so makes its own passes over the tiles.

    A tile holds `hidden[rows] @ weight[classes].T + bias[classes]`, before scale, softcap and temperature. The kernels
    round it to the dtype of `hidden`, and pad its rows to `ALIGNMENT`. PyTorch code keeps it in at least fp32.
    """

    def read(self, rows: slice, classes: slice, scores: Tensor) -> None:
        """Takes a tile in forward. Each score arrives once, and a token's classes arrive in order."""

    def to_gradient(self, rows: slice | Tensor, classes: slice, scores: Tensor, upstream: Tensor) -> None:
        """Overwrites a tile with its gradient. It is called after all classes of these tokens have been read.

        `upstream` is a scalar or has one value per row. The schedule by token calls this in forward, with a loss scale
        that assumes gradients no larger than the `coefficients`. `rows` is a tensor of positions only if backward has
        dropped the tokens that have no gradient.
        """


def split(start: int, stop: int, size: int) -> list[slice]:
    """Cuts the range from `start` to `stop` into slices of at most `size`."""
    return [slice(at, min(at + size, stop)) for at in range(start, stop, size)]


def rows_of(x: Tensor, rows: slice) -> Tensor:
    """Returns `x[rows]`, but makes no view of the whole tensor, which would cost microseconds of host time."""
    return x if rows.start == 0 and rows.stop == x.shape[0] else x[rows]


def new_tile(problem: Problem, tokens: int, classes: slice) -> Tensor:
    """Allocates a flat buffer for one tile of logits."""
    return problem.hidden.new_empty(tokens * round_up(classes.stop - classes.start, ALIGNMENT))


def tile_in(buffer: Tensor, offset: int, tokens: int, classes: slice) -> Tensor:
    """Returns a [tokens, classes] view of a flat buffer, with its rows padded to `ALIGNMENT`."""
    width = classes.stop - classes.start
    return buffer.as_strided((tokens, width), (round_up(width, ALIGNMENT), 1), buffer.storage_offset() + offset)


def with_padding(tile: Tensor) -> Tensor:
    """Widens a tile's view to include its padding, so that kernels can vectorise at any number of classes."""
    return tile.as_strided((len(tile), tile.stride(0)), tile.stride())
