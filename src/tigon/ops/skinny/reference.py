"""The skinny matmul and fp8 quantisation in plain PyTorch: the CPU path, and the oracle in float64."""

import torch
from torch import Tensor

from tigon.runtime.precision import matmul_dtype, widen, without_autocast

FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
LEAST_SCALE = torch.finfo(torch.float32).tiny  # so that zeros are not divided by zero


def skinny_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    x, weight = as_operand(x), as_operand(weight)
    with without_autocast(x):
        total = (wide := widen(x)) @ weight.to(wide.dtype).T
    return finish(total, bias, x_scale, weight_scale).to(out_dtype or result_dtype(x))


def finish(total: Tensor, bias: Tensor | None, x_scale: Tensor | None, weight_scale: Tensor | None) -> Tensor:
    """Applies the scales and the bias to the matmul's sums."""
    if x_scale is not None:
        total = total * x_scale.reshape(() if x_scale.numel() == 1 else (*total.shape[:-1], 1))
    if weight_scale is not None:
        total = total * weight_scale.reshape(-1)
    return total if bias is None else total + bias


def as_operand(x: Tensor) -> Tensor:
    """Casts `x` as autocast would. fp8 stays as it is."""
    return x if x.dtype in FP8 or (dtype := matmul_dtype(x)) == x.dtype else x.to(dtype)


def result_dtype(x: Tensor) -> torch.dtype:
    return torch.bfloat16 if x.dtype in FP8 else x.dtype


def quantize_fp8(x: Tensor, dim: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x, largest = x.float(), torch.finfo(dtype).max
    sizes = x.abs().nan_to_num(0.0, 0.0)
    reduce = torch.amax if x.numel() else torch.sum  # only a sum is defined over nothing
    peak = reduce(sizes.flatten(), 0) if dim is None else reduce(sizes, dim, keepdim=True)
    scale = (peak * (1 / largest)).clamp(min=LEAST_SCALE)
    return (x / scale).clamp(-largest, largest).where(x.isfinite(), torch.nan).to(dtype), scale
