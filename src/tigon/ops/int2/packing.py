"""Small integer weights, several to a byte, in the layout of Liger Kernel's `pack_weights`.

A weight is stored plus 1. The first axis is cut into equal parts, and part i lies in field i of the bytes, counted from
the low bits. So a tile of bytes unpacks into whole tiles of weights, with a shift and a mask each.
"""

import torch
from torch import Tensor

from tigon.runtime.checks import check_dtype, check_integers
from tigon.runtime.sizes import ceil_div


def pack_int2(weight: Tensor) -> Tensor:
    """Packs 2-bit weights, four to a byte, for `int2_matmul`. It waits for the device to check their range.

    Args:
        weight: [K, ...], integers from -1 to 2.

    Returns:
        [ceil(K / 4), ...], uint8.
    """
    check_integers("weight", weight, weight)
    return pack("weight", weight, 2)


def unpack_int2(packed: Tensor) -> Tensor:
    """The inverse of `pack_int2`.

    Args:
        packed: [R, ...], uint8.

    Returns:
        [4 * R, ...], int8. Rows past the K that were packed are -1.
    """
    check_integers("packed", packed, packed)
    check_dtype("packed", packed, torch.uint8, "as pack_int2 gives")
    return unpack(packed, 2, torch.int8)


def pack(name: str, weight: Tensor, bits: int) -> Tensor:
    _check_axes(name, weight)
    fields, most = 8 // bits, 2**bits - 2
    stored = weight.to(torch.int16)
    if (wrong := (stored < -1) | (stored > most) | (stored != weight)).any():
        raise ValueError(f"{name} has the value {weight[wrong][0].item()}; expected integers from -1 to {most}")
    rows = ceil_div(len(weight), fields)
    parts = weight.new_zeros((fields, rows, *weight.shape[1:]), dtype=torch.uint8)
    parts.flatten(0, 1)[: len(weight)] = stored + 1
    return torch.stack([part << bits * field for field, part in enumerate(parts)]).sum(0, dtype=torch.uint8)


def unpack(packed: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    _check_axes("packed", packed)
    return torch.cat([(packed >> bits * field) & (2**bits - 1) for field in range(8 // bits)]).to(dtype) - 1


def _check_axes(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}; expected a tensor")
    if x.ndim == 0:
        raise ValueError(f"{name} has shape []; expected 1 or more axes")
