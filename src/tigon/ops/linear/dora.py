"""DoRA: `y = z * magnitude / norms + bias`, where `z` is a LoRA layer's result without its bias.

`norms` are those of the rows of `weight + scale * b @ a`. Backward takes them for constants (Liu et al. 2024, 4.3).

With dropout, PEFT's `z` reads the dropped input in the base's matmul too, and `y` is the LoRA layer's usual result plus
`z * (magnitude / norms - 1)`.
"""

import torch
from torch import Tensor

from tigon.ops.linear.lora.adapters import Lora
from tigon.runtime.matmuls import add_matmul
from tigon.runtime.precision import widen
from tigon.runtime.replay import as_one_call


@as_one_call
def forward(z: Tensor, weight: Tensor, adapter: Lora, magnitude: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns `y` and the norms, for an adapter with no dropout."""
    norms, y = _norms(weight, adapter, magnitude), torch.empty_like(z)
    factors = magnitude / norms
    return torch.mul(z, factors, out=y) if bias is None else torch.addcmul(bias, z, factors, out=y), norms


@as_one_call
def add_excess(y: Tensor, z: Tensor, weight: Tensor, adapter: Lora, magnitude: Tensor) -> Tensor:
    """Under dropout: adds `z * (magnitude / norms - 1)` to `y`, and returns the norms."""
    norms = _norms(weight, adapter, magnitude)
    y.addcmul_(z, magnitude / norms - 1)
    return norms


def _norms(weight: Tensor, adapter: Lora, magnitude: Tensor) -> Tensor:
    """The row norms, rounded to the magnitudes' dtype. Those start as the norms, so a new adapter changes nothing."""
    return widen(_row_norms(weight, adapter).to(magnitude.dtype))


def _row_norms(weight: Tensor, adapter: Lora) -> Tensor:
    """|w + u a|^2 = |w|^2 + u (2 a w + a a^T u), for rows w of the weight and u of scale b, with no merged copy."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    a, u = adapter.a.to(dtype), adapter.b.to(dtype) * adapter.scale
    inner = add_matmul(u @ (a @ a.t()), weight, adapter.a.to(weight.dtype).t(), dtype, 2.0)
    return torch.linalg.vector_norm(weight, dim=1, dtype=dtype).square_().add_(torch.linalg.vecdot(u, inner)).sqrt_()


@as_one_call
def unscaled_gradient(d_y: Tensor, magnitude: Tensor, norms: Tensor) -> Tensor:
    """The gradient of `z`."""
    return torch.mul(d_y, magnitude / norms, out=d_y.new_empty(d_y.shape))


@as_one_call
def excess_gradient(d_y: Tensor, magnitude: Tensor, norms: Tensor, scale: float) -> Tensor:
    """The gradient of `z` in `add_excess`, times dropout's `scale`."""
    return torch.mul(d_y, (magnitude / norms - 1) * scale, out=d_y.new_empty(d_y.shape))


@as_one_call
def magnitude_gradient(d_y: Tensor, z: Tensor, norms: Tensor) -> Tensor:
    """The magnitudes' gradient, as [1, outputs]. It is computed in fp32, since the products may overflow fp16."""
    return z.to(norms.dtype, copy=True).mul_(d_y).sum(0, keepdim=True).div_(norms)
