"""Group norm: checks, autograd and the public function."""

import torch
from torch import Tensor

from tigon.ops.group_norm import reference
from tigon.ops.norm.op import normalize
from tigon.ops.norm.reference import layer_form
from tigon.runtime.checks import check_divisor, check_floats, check_number, check_shape
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import differentiate_with_statistics, kernel_operator
from tigon.runtime.sharding import refuse_dtensors


def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    """`F.group_norm`, computed in fp32.

    Args:
        x: [batch, channels, ...], of any float dtype.
        num_groups: A divisor of `channels`.
        weight, bias: [channels], of any float dtype.
        eps: Added to each group's variance.

    Returns:
        [batch, channels, ...], contiguous, in the dtype of `x`. Under autocast on an accelerator it is fp32.
    """
    check_floats("x", x, min_axes=2)
    check_divisor("num_groups", num_groups, x.shape[1], "the channels of x")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_floats(name, parameter, x)
            check_shape(name, parameter, x.shape[1:2], "the channels of x")
    check_number("eps", eps, least=0)
    refuse_dtensors(x=x, weight=weight, bias=bias)
    form = layer_form(x, float(eps))
    if x.ndim == 2:  # with no positions, it is a layer norm in groups
        return normalize(x, None, weight, bias, form._replace(groups=num_groups))
    if not runs_kernels(x, weight, bias):
        return reference.group_norm(x, num_groups, weight, bias, eps=eps)
    return _forward(x.contiguous(), weight, bias, num_groups, form.eps, form.dtype)[0]


@kernel_operator("group_norm", "tigon.ops.group_norm.kernels:forward")
def _forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Allocates the result, and each group's mean and inverse rms."""
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((x.shape[0], groups, 2), dtype=torch.float32)


@kernel_operator("group_norm_backward", "tigon.ops.group_norm.kernels:backward")
def _backward(
    d_y: Tensor, x: Tensor, weight: Tensor | None, statistics: Tensor,
    d_x: torch.dtype | None, d_weight: torch.dtype | None, d_bias: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """Allocates the gradients whose dtype is not None."""
    return (
        None if d_x is None else x.new_empty(x.shape, dtype=d_x),
        None if d_weight is None else x.new_empty(x.shape[1], dtype=d_weight),
        None if d_bias is None else x.new_empty(x.shape[1], dtype=d_bias),
    )


differentiate_with_statistics(_forward, _backward)
