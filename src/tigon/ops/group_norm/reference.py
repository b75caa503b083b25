"""Group norm in plain PyTorch."""

import math

from torch import Tensor

from tigon.ops.norm.reference import layer_form, normalize
from tigon.runtime.precision import widen


def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    form, wide = layer_form(x, eps), widen(x)
    groups = wide.reshape(x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups)
    y = normalize(groups, None, None, None, form._replace(dtype=wide.dtype)).view(x.shape)
    by_channel = (x.shape[1], *[1] * (x.ndim - 2))
    y = y if weight is None else y * widen(weight).reshape(by_channel)
    return (y if bias is None else y + widen(bias).reshape(by_channel)).to(form.dtype)
