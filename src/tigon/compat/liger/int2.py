"""Liger's int8 x int2 matmul, and its packing."""

import torch
from torch import Tensor

from tigon.ops.int2 import packing
from tigon.ops.int2.op import int2_matmul
from tigon.runtime.checks import check_integer, check_integers, check_number

__all__ = ["matmul", "pack_weights", "unpack_weights"]


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """int8 [M, K] by the packed [K / 4, N], as int32 [M, N]."""
    return int2_matmul(a, _as_bytes("b", b))


def pack_weights(intweights: Tensor, bits: int = 2) -> Tensor:
    """Packs whole numbers of -1 or more, in any dtype, into bytes along their first axis."""
    return packing.pack("intweights", intweights, _checked(bits))


def unpack_weights(packed: Tensor, bits: int = 2) -> Tensor:
    return packing.unpack(_as_bytes("packed", packed), _checked(bits), torch.int32)


def _as_bytes(name: str, packed: Tensor) -> Tensor:
    check_integers(name, packed, packed)
    return packed.to(torch.uint8)


def _checked(bits: int) -> int:
    check_integer("bits", bits)
    check_number("bits", bits, 1, 8)
    return bits
