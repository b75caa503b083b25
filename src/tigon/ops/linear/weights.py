"""The kinds of weight that a linear layer may have. Each gives its layer's three matmuls, on matrices."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.ops.four_bit import op as four_bit
from tigon.ops.linear.sums import GradientSum
from tigon.runtime.device import limits
from tigon.runtime.matmuls import add_matmul
from tigon.runtime.replay import as_one_call


class Dense(NamedTuple):
    """A weight that is held in the dtype of its matmuls."""

    weight: Tensor  # [outputs, inputs]

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.weight, bias)

    def adds_in_matmul(self, x: Tensor) -> bool:
        """Whether `add_forward` may be used for this input."""
        return True

    def add_forward(self, x: Tensor, total: Tensor) -> Tensor:
        """`total += x @ weight.T`, in one matmul."""
        return total.addmm_(x, self.weight.t())

    def input_gradient(self, d_y: Tensor, total: Tensor | None, dtype: torch.dtype) -> Tensor:
        """`d_y @ weight`, added to any `total` inside the matmul."""
        return add_matmul(total, d_y, self.weight, dtype)

    def weight_gradient(self, d_y: Tensor, x: Tensor, into: GradientSum) -> None:
        into.add_matmul(d_y.t(), x)


class Quantisation(NamedTuple):
    """The settings of one of bitsandbytes' 4-bit layers."""

    shape: tuple[int, int]  # [outputs, inputs]
    kind: str  # "nf4" or "fp4"
    block: int  # weights that share a scale
    nested_block: int | None  # under double quantisation, scales that share a scale
    dtype: torch.dtype  # that the weight had before it was quantised
    compute_dtype: torch.dtype

    @property
    def tensors(self) -> int:
        return 3 if self.nested_block is None else 6


class FourBit(NamedTuple):
    """A frozen 4-bit weight. It is dequantised for one matmul at a time, so all layers reuse one block of memory."""

    quantisation: Quantisation
    tensors: tuple[Tensor, ...]  # the packed weight, its scales and its code; then the scales' offset, scales and code

    @property
    def shape(self) -> tuple[int, int]:
        return self.quantisation.shape

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self._for_forward(x.dtype), bias) if self.adds_in_matmul(x) else _matmul(self, x, bias)

    def adds_in_matmul(self, x: Tensor) -> bool:
        return len(x) > limits(x.device).four_bit_tokens

    def add_forward(self, x: Tensor, total: Tensor) -> Tensor:
        return total.addmm_(x, self._for_forward(x.dtype).t())

    def input_gradient(self, d_y: Tensor, total: Tensor | None, dtype: torch.dtype) -> Tensor:
        return add_matmul(total, d_y, self.dequantised(d_y.dtype), dtype)

    def weight_gradient(self, d_y: Tensor, x: Tensor, into: Any) -> None:
        pass

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        (shape, kind, block, nested_block, rounding, _), (packed, scales, _, *nested) = self
        if not four_bit.has_kernel(packed, shape, dtype):
            return _by_bitsandbytes(self, dtype)
        offset, nested_scales, nested_code = nested or (None, None, None)
        options = shape, kind, block, nested_block, rounding, dtype
        return four_bit.dequantise_four_bits(packed, scales, offset, nested_scales, nested_code, *options)

    def _for_forward(self, dtype: torch.dtype) -> Tensor:
        """The weight unpacked straight to `dtype`, as bitsandbytes' forward does. Its backward rounds twice."""
        if self.quantisation.dtype == dtype:
            return self.dequantised(dtype)
        return FourBit(self.quantisation._replace(dtype=dtype), self.tensors).dequantised(dtype)

    def by_bitsandbytes(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.tensors[0], self.state()).to(dtype)

    def matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The layer's output as bitsandbytes computes it, with autograd."""
        import bitsandbytes

        return bitsandbytes.matmul_4bit(x, self.tensors[0].t(), quant_state=self.state(), bias=bias)

    def state(self) -> Any:
        from bitsandbytes.functional import QuantState

        (shape, kind, block, nested_block, dtype, _), (_, scales, code, *nested) = self
        offset = inner = None
        if nested:
            offset, inner = nested[0], QuantState(nested[1], None, nested[2], nested_block, dtype=torch.float32)
        return QuantState(scales, torch.Size(shape), code, block, kind, dtype, offset, inner)


_matmul, _by_bitsandbytes = as_one_call(FourBit.matmul), as_one_call(FourBit.by_bitsandbytes)


def kind_of(weight: Tensor | FourBit) -> Dense | FourBit:
    return weight if isinstance(weight, FourBit) else Dense(weight)
