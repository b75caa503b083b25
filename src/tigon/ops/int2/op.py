"""The int8 x int2 matmul: checks and the public function. It has no gradient."""

import torch
from torch import Tensor

from tigon.ops.int2 import reference
from tigon.runtime.checks import check_dtype, check_integers
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import kernel_operator
from tigon.runtime.sharding import refuse_dtensors

_LONGEST_K = 2**23  # a term is at least -256, so this many cannot leave int32


def int2_matmul(x: Tensor, packed: Tensor) -> Tensor:
    """`x @ unpack_int2(packed)`, exactly. The weight is unpacked only in registers.

    Args:
        x: [..., K], int8, for K up to 2^23.
        packed: [ceil(K / 4), N], uint8: what `pack_int2` gives for a weight of [K, N].

    Returns:
        [..., N], int32.
    """
    refuse_dtensors(x=x, packed=packed)
    for name, value, dtype in (("x", x, torch.int8), ("packed", packed, torch.uint8)):
        check_integers(name, value, x)
        check_dtype(name, value, dtype, "for the int8 x int2 matmul")
    if x.ndim == 0 or x.shape[-1] > _LONGEST_K:
        raise ValueError(f"x has shape {list(x.shape)}; expected [..., K], with K up to {_LONGEST_K}")
    if packed.ndim != 2 or packed.shape[0] != (x.shape[-1] + 3) // 4:
        raise ValueError(f"packed has shape {list(packed.shape)}; expected [{(x.shape[-1] + 3) // 4}, N], to match x")
    return _int2_matmul(x, packed) if runs_kernels(x) else reference.int2_matmul(x, packed)


@kernel_operator("int2_matmul", "tigon.ops.int2.kernels:forward")
def _int2_matmul(x: Tensor, packed: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], packed.shape[1]), dtype=torch.int32)
