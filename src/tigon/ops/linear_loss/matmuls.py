"""The two gradient matmuls, which take a tile of the scores' gradient.

cuBLAS's fast kernels need a multiple of 8 classes, so any remainder gets a small matmul of its own.
"""

import torch
from torch import Tensor

from tigon.ops.linear_loss.tiles import with_padding
from tigon.runtime.matmuls import multiply

_RUN = 8  # classes


def to_hidden_gradient(tile: Tensor, head: Tensor, out: Tensor, add: bool = False) -> None:
    """`out = tile @ head`, or with `add` `out +=` that. `out` is fp32."""
    if not (body := _body(tile)):
        return multiply(tile, head, out, add)
    multiply(tile[:, :body], head[:body], out, add)
    multiply(tile[:, body:], head[body:], out, add=True)


def to_weight_gradient(tile: Tensor, hidden: Tensor, out: Tensor, add: bool) -> None:
    """`out = tile.T @ hidden`, or with `add` `out +=` that."""
    if not (body := _body(tile)):
        return multiply(tile.T, hidden, out, add)
    multiply(tile[:, :body].T, hidden, out[:body], add)
    last = out.new_empty(_RUN, out.shape[1], dtype=torch.float32)  # fp32: cuBLAS may split K and round each part
    multiply(with_padding(tile)[:, body : body + _RUN].T, hidden, last)
    (out[body:].add_ if add else out[body:].copy_)(last[: len(out) - body])


def _body(tile: Tensor) -> int:
    """Returns the tile's width rounded down to a multiple of 8, or 0 if the tile needs no split."""
    return tile.shape[1] // _RUN * _RUN if tile.shape[1] % _RUN else 0
