"""The three matmuls of linear layers that read one input, with no autograd and no checks. No size is 0.

A weight is cast for one matmul at a time, so no FP8 copy can be stale.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.ops.fp8.operands import DeferredGradient, Operand, new_operand
from tigon.ops.fp8.reference import BLOCK
from tigon.runtime.device import limits
from tigon.runtime.operator import lazy_import
from tigon.runtime.replay import as_one_call
from tigon.runtime.sizes import round_up

_kernels = lazy_import("tigon.ops.fp8.kernels")


def by_rows(x: Tensor | Operand) -> Operand:
    """Casts [tokens, channels] to FP8 for a matmul that sums over the channels. An `Operand` is returned as it is."""
    if isinstance(x, Operand):
        return x
    _kernels().cast(x, found := new_operand(x, *x.shape), False)
    return found


def by_columns(x: Tensor | Operand) -> Operand:
    """Casts its transpose to FP8, for a matmul that sums over the tokens. An `Operand` is returned as it is."""
    if isinstance(x, Operand):
        return x
    _kernels().cast(x, found := new_operand(x, x.shape[1], x.shape[0]), True)
    return found


def forward(x: Operand, weight: Tensor) -> Tensor:
    """`x @ weight.T`, in the dtype that `x` was cast from."""
    _kernels().cast_weight(weight, cast := new_operand(weight, *weight.shape, is_square=True), False)  # type: ignore[misc]
    return matmul(x, cast, x.dtype)


class Gradients:
    """The layers' output gradients in FP8, side by side, so that d_x takes one matmul and all d_weights another."""

    def __init__(self, weights: Sequence[Tensor], trained: Sequence[bool], tokens: int) -> None:
        self.weights, self.trained = weights, trained
        self._starts = _starts(weights)
        self.by_rows = new_operand(weights[0], tokens, self._starts[-1])

    def put(self, at: int, d_y: Tensor | DeferredGradient) -> None:
        """Casts the output gradient of layer `at` into its place."""
        place = self.by_rows.from_column(self._starts[at])
        if isinstance(d_y, DeferredGradient):
            d_y.write(place)
        else:
            _kernels().cast(d_y, place, False)

    def of_input(self, dtype: torch.dtype) -> Tensor:
        """The gradient of the layers' input."""
        stacked = new_operand(first := self.weights[0], first.shape[1], self._starts[-1], is_square=True)
        for weight, start in zip(self.weights, self._starts, strict=False):
            _kernels().cast_weight(weight, stacked.from_column(start), True)
        return matmul(self.by_rows, stacked, dtype)

    def of_weights(self, x: Tensor | Operand, dtype: torch.dtype) -> list[Tensor]:
        """The gradients of the weights that are trained."""
        weights = list(itertools.compress(self.weights, self.trained))
        columns = itertools.compress(self._starts, self.trained)
        *rows, height = _starts(weights)
        d_ys = new_operand(weights[0], height, self.by_rows.rows, is_square=True)
        for weight, column, row in zip(weights, columns, rows, strict=True):
            _kernels().transpose(self.by_rows.from_column(column), len(weight), d_ys.from_row(row))
        stacked = matmul(d_ys, by_columns(x), dtype)
        return [stacked[row : row + len(weight)] for weight, row in zip(weights, rows, strict=True)]


def _starts(weights: Sequence[Tensor]) -> list[int]:
    """Where each weight's outputs start among all, padded to whole blocks, and last where they end."""
    return [0, *itertools.accumulate(round_up(len(weight), BLOCK) for weight in weights)]


def matmul(left: Operand, right: Operand, dtype: torch.dtype) -> Tensor:
    """`left @ right.T`, contiguous. One has square blocks: with thin ones on both sides, cuBLAS is a quarter slower."""
    if not (left.values.is_cuda and limits(left.values.device).scaled_blocks):
        return _kernels().matmul(left, right, dtype)
    out = _by_cublas(left.values, right.values.t(), left.scales.t(), right.scales.t(), left.is_square, dtype)
    return out if out.shape == (left.rows, right.rows) else out[: left.rows, : right.rows].contiguous()


@as_one_call
def _by_cublas(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, square_a: bool, dtype: torch.dtype) -> Tensor:
    thin, square = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    of_a, of_b = (square, thin) if square_a else (thin, square)
    return F.scaled_mm(a, b, a_scales, of_a, b_scales, of_b, output_dtype=dtype)
