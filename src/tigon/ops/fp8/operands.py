"""The FP8 form of a matrix, in the layout that cuBLAS asks for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tigon.ops.fp8.reference import BLOCK
from tigon.runtime.device import limits
from tigon.runtime.sizes import round_up


class Operand(NamedTuple):
    """A matrix in FP8 with its scales. Its rows run along the matmul's sum, and both axes are zero-padded to blocks.

    It may be passed between two layer steps in place of the matrix, so it has that matrix's `dtype` and `ndim`.
    """

    values: Tensor  # [rows, sum]
    scales: Tensor  # fp32: [sum / 128, rows] for thin blocks, or [rows / 128, sum / 128 up to a multiple of 4]
    rows: int  # without the zeros
    dtype: torch.dtype
    is_square: bool = False  # its blocks are 128 x 128, and not thin: 1 x 128
    plain: Tensor | None = None  # the matrix itself, where adapters read it too

    @property
    def ndim(self) -> int:
        return 2

    def from_column(self, start: int) -> "Operand":
        """A view from column `start` on, for a kernel to write to. `start` is a multiple of 128."""
        scales = self.scales[:, start // BLOCK :] if self.is_square else self.scales[start // BLOCK :]
        return self._replace(values=self.values[:, start:], scales=scales)

    def from_row(self, start: int) -> "Operand":
        """A view from row `start` on, of an operand with square blocks."""
        return self._replace(values=self.values[start:], scales=self.scales[start // BLOCK :])


@dataclass(frozen=True)
class DeferredGradient:
    """A gradient that is not computed yet. Once the next step has allocated an `Operand`, `write` fills it, by rows."""

    rows: int
    dtype: torch.dtype
    write: Callable[[Operand], None]

    ndim: ClassVar[int] = 2

    def __len__(self) -> int:
        return self.rows


def new_operand(like: Tensor, rows: int, size: int, is_square: bool = False, dtype: Any = None) -> Operand:
    """Allocates the operand for a [rows, size] matrix, on the device of `like` and by default of its dtype."""
    height, width = round_up(rows, BLOCK), round_up(size, BLOCK)
    shape = (height // BLOCK, round_up(width // BLOCK, 4)) if is_square else (width // BLOCK, height)
    values = like.new_empty(height, width, dtype=limits(like.device).fp8)
    return Operand(values, like.new_empty(shape, dtype=torch.float32), rows, dtype or like.dtype, is_square)


def plain(x: Any) -> Any:
    """The unquantised matrix of an `Operand`. Anything else is returned as it is."""
    return x.plain if type(x) is Operand else x


def arguments(operand: Operand | None) -> tuple[Any, ...]:
    """The four kernel arguments for an optional operand: its values and scales, each with its row stride."""
    if operand is None:
        return None, None, None, None
    return operand.values, operand.values.stride(0), operand.scales, operand.scales.stride(0)
