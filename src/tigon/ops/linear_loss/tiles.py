"""Tiles."""

from typing import Protocol

from torch import Tensor

from tigon.ops.linear_loss.problem import ALIGNMENT, Problem
from tigon.runtime.sizes import round_up


class TileConsumer(Protocol):
    """A loss that needs more of the logits than the four sums, and brings its own passes over the tiles.

    A tile holds `hidden[rows] @ weight[classes].T + bias[classes]`, before scale, softcap and temperature. The kernels
    round it to the dtype of `hidden`, and pad its rows to the alignment. PyTorch code keeps it in at least fp32.
    """

    def read(self, rows: slice, classes: slice, scores: Tensor) -> None:
        """Forward shows each score once, and a token's classes in order."""

    def to_gradient(self, rows: slice | Tensor, classes: slice, scores: Tensor, upstream: Tensor) -> None:
        """Overwrites a tile with its gradient, once its tokens are wholly read. `upstream` is one number, or one a row.

        The schedule by token calls it in forward, with a gain that assumes slopes within the `coefficients`' size.
        `rows` are positions only in a backward that was told which tokens have a gradient.
        """


def split(start: int, stop: int, size: int) -> list[slice]:
    return [slice(at, min(at + size, stop)) for at in range(start, stop, size)]


def rows_of(x: Tensor, rows: slice) -> Tensor:
    """`x[rows]`. A small loss is one tile, and even a view of the whole would cost its host microseconds."""
    return x if rows.start == 0 and rows.stop == x.shape[0] else x[rows]


def new_tile(problem: Problem, tokens: int, classes: slice) -> Tensor:
    """A flat buffer for one tile of logits."""
    return problem.hidden.new_empty(tokens * round_up(classes.stop - classes.start, ALIGNMENT))


def tile_in(buffer: Tensor, offset: int, tokens: int, classes: slice) -> Tensor:
    """A [tokens, classes] view of a flat buffer, with its rows padded to the alignment."""
    width = classes.stop - classes.start
    return buffer.as_strided((tokens, width), (round_up(width, ALIGNMENT), 1), buffer.storage_offset() + offset)


def with_padding(tile: Tensor) -> Tensor:
    """The same rows, out to the alignment. A kernel's accesses are then wide for any number of classes."""
    return tile.as_strided((len(tile), tile.stride(0)), tile.stride())
