"""A linear layer for decoding."""

from collections.abc import Callable
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from tigon.ops.skinny.op import quantize_fp8, refuse_gradients, skinny_linear
from tigon.ops.skinny.reference import FP8
from tigon.runtime.checks import check_floats
from tigon.runtime.precision import matmul_dtype


class SkinnyLinear(nn.Module):
    """An `nn.Linear` on `tigon.skinny_linear`: forward only, and fastest for 1 to 16 rows.

    Args:
        linear: The layer to copy, which is not modified. Its bias is shared, and without `fp8` so is its weight.
        fp8: "weight" keeps an fp8 copy of the weight, with a scale for each output channel. "both" also quantises each
            row of the input. `load_state_dict(linear.state_dict())` refreshes the copy in place.

    Returns:
        When called on floats of [..., in_features], [..., out_features] in the same dtype, or in autocast's.
    """

    weight: Tensor
    weight_scale: Tensor | None

    def __init__(self, linear: nn.Linear, *, fp8: Literal["weight", "both"] | None = None) -> None:
        super().__init__()
        if getattr(type(linear), "forward", None) is not nn.Linear.forward:  # a subclass's forward would be lost
            raise TypeError(f"linear is a {type(linear).__qualname__}; expected a plain torch.nn.Linear")
        if not isinstance(linear.weight, nn.Parameter) or nn.parameter.is_lazy(linear.weight):
            raise TypeError("linear has a weight that is computed, or not made yet; expected a plain torch.nn.Linear")
        if fp8 not in (None, "weight", "both"):
            raise ValueError(f"fp8 is {fp8!r}; expected None, 'weight' or 'both'")
        self.in_features, self.out_features, self.fp8 = linear.in_features, linear.out_features, fp8
        if fp8 is None:
            self.weight = linear.weight
            self.register_buffer("weight_scale", None)
        else:
            values, scale = quantize_fp8(linear.weight, dim=-1)
            self.register_buffer("weight", values)
            self.register_buffer("weight_scale", scale)
        self.bias = linear.bias

    def forward(self, input: Tensor) -> Tensor:
        if self.fp8 != "both":
            return skinny_linear(input, self.weight, self.bias, weight_scale=self.weight_scale)
        check_floats("input", input, min_axes=1)
        refuse_gradients(input=input)  # quantising would detach it
        values, scale = quantize_fp8(input, dim=-1)
        dtype: torch.dtype | None = matmul_dtype(input)
        if dtype == torch.float64:  # a matmul is float64 only if its input is
            values, dtype = values.double(), None
        return skinny_linear(
            values, self.weight, self.bias, x_scale=scale, weight_scale=self.weight_scale, out_dtype=dtype
        )

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, fp8={self.fp8!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The fp8 weight and its scales follow a move to another device, but not a cast."""

        def convert(x: Tensor) -> Tensor:
            changed = fn(x)
            fixed = self.fp8 is not None and (x is self.weight or x is self.weight_scale)
            return x.to(changed.device) if fixed and changed.dtype != x.dtype else changed

        return super()._apply(convert, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any) -> None:
        """Quantises or dequantises a weight of another dtype. A plain copy would ignore the scales."""
        weight_key, scale_key = f"{prefix}weight", f"{prefix}weight_scale"
        weight = state_dict.get(weight_key)
        if isinstance(weight, Tensor) and weight.dtype != self.weight.dtype:
            if weight.dtype in FP8 and scale_key in state_dict:
                weight = state_dict[weight_key] = weight.float() * state_dict.pop(scale_key).reshape(-1, 1)
            if self.fp8 is not None:
                weight = weight if self.weight.is_meta else weight.to(self.weight.device)
                state_dict[weight_key], state_dict[scale_key] = quantize_fp8(weight, dim=-1)
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)
