"""The two gradients' matmuls, from a tile of the scores' gradient.

cuBLAS's fast kernels want the tile's dense axis in whole runs of 16 bytes, so a few last classes get their own matmul.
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
    last = out.new_empty(_RUN, out.shape[1], dtype=torch.float32)  # cuBLAS may split so thin a sum, and round each part
    multiply(with_padding(tile)[:, body : body + _RUN].T, hidden, last)
    (out[body:].add_ if add else out[body:].copy_)(last[: len(out) - body])


def _body(tile: Tensor) -> int:
    """The classes before the last few, or 0 if one matmul serves."""
    return tile.shape[1] // _RUN * _RUN if tile.shape[1] % _RUN else 0
