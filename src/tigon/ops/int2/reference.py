"""The int8 x int2 matmul in plain PyTorch."""

from torch import Tensor

from tigon.ops.int2.packing import unpack_int2
from tigon.runtime.precision import without_autocast

_EXACT_K = 2**16  # int8 x int2 terms whose sum fp32 holds exactly


def int2_matmul(x: Tensor, packed: Tensor) -> Tensor:
    """Multiplies in fp32, since PyTorch has an integer matmul of any shape only on the CPU, where it is slow."""
    parts = zip(x.split(_EXACT_K, -1), unpack_int2(packed)[: x.shape[-1]].split(_EXACT_K), strict=True)
    with without_autocast(x):  # the sums are whole; rounding keeps them so under the accuracy rule's noise
        sums = [(left.float() @ right.float()).round().int() for left, right in parts]
    return sum(sums[1:], sums[0])
