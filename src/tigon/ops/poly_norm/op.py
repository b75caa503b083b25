"""PolyNorm: checks, autograd and the public function."""

import torch
from torch import Tensor

from tigon.ops.poly_norm import reference
from tigon.runtime.checks import check_floats, check_number, check_one_float, check_shape
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import differentiate_with_statistics, kernel_operator
from tigon.runtime.sharding import any_dtensor, on_shards


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
    """`weight[0] * norm(x ** 3) + weight[1] * norm(x ** 2) + weight[2] * norm(x) + bias`, computed in fp32.

    `norm` is `rms_norm` with no weight.

    Args:
        x: [..., hidden], of any float dtype.
        weight: [3], of any float dtype.
        bias: A tensor of one element, of any float dtype.
        eps: Added to each power's mean square.

    Returns:
        [..., hidden], in the dtype of `x`.
    """
    check_floats("x", x, min_axes=1)
    check_floats("weight", weight, x)
    check_shape("weight", weight, (3,), "for the cube, the square and x")
    if bias is not None:
        check_one_float("bias", bias, x)
    check_number("eps", eps, least=0)
    if any_dtensor(x, weight, bias):
        return on_shards(poly_norm, (x,), (weight, bias), eps=eps)
    if not runs_kernels(x, weight, bias):
        return reference.poly_norm(x, weight, bias, eps=eps, exact=True)
    return _forward(x, weight, None if bias is None else bias.reshape(()), float(eps))[0]


@kernel_operator("poly_norm", "tigon.ops.poly_norm.kernels:forward")
def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """Allocates the result, and for each row the inverse rms of its three powers and the scale applied first."""
    return x.new_empty(x.shape), x.new_empty((*x.shape[:-1], 4), dtype=torch.float32)


@kernel_operator("poly_norm_backward", "tigon.ops.poly_norm.kernels:backward")
def _backward(
    d_y: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor,
    d_x: torch.dtype | None, d_weight: torch.dtype | None, d_bias: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """Allocates the gradients whose dtype is not None."""
    return (
        None if d_x is None else x.new_empty(x.shape, dtype=d_x),
        None if d_weight is None else x.new_empty(3, dtype=d_weight),
        None if d_bias is None else x.new_empty((), dtype=d_bias),
    )


differentiate_with_statistics(_forward, _backward)
