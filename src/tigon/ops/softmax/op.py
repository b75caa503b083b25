"""Softmax and sparsemax: checks, autograd and the public functions. One operator serves both."""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.softmax import exact, reference
from tigon.runtime.checks import check_axis, check_floats
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import Values, kernel_operator
from tigon.runtime.precision import autocast_widens
from tigon.runtime.sharding import any_dtensor, on_shards


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`torch.softmax`, computed in fp32.

    Args:
        x: Floats of any shape.
        dim: The axis that sums to 1.

    Returns:
        The shape and dtype of `x`. Under autocast on an accelerator it is fp32, as PyTorch's is. Backward keeps the
        result, or `x` in place of an fp16 result.
    """
    return _to_simplex(x, dim, sparse=False)


def sparsemax(x: Tensor, dim: int = -1) -> Tensor:
    """The Euclidean projection of `x` onto the probability simplex: like softmax, but with exact zeros.

    Args:
        x: Floats of any shape.
        dim: The axis that sums to 1.

    Returns:
        The shape and dtype of `x`.
    """
    return _to_simplex(x, dim, sparse=True)


def causal_kernels(x: Tensor, sparse: bool) -> Tensor:
    """`reference.causal` on the kernels, with no checks."""
    return _forward(x, x.ndim - 1, sparse, True, x.dtype)


def _to_simplex(x: Tensor, dim: int, sparse: bool) -> Tensor:
    check_floats("x", x)
    axis = check_axis("dim", dim, x)
    if any_dtensor(x):
        return on_shards(_to_simplex, (x,), whole=x.ndim - axis, dim=dim, sparse=sparse)
    if not runs_kernels(x):
        return (reference.sparsemax if sparse else exact.softmax)(x, dim)
    return _forward(x, axis, sparse, False, torch.float32 if not sparse and autocast_widens(x) else x.dtype)


@kernel_operator("softmax", "tigon.ops.softmax.kernels:forward")
def _forward(x: Tensor, axis: int, sparse: bool, causal: bool, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@kernel_operator("softmax_backward", "tigon.ops.softmax.kernels:backward")
def _backward(
    d_y: Tensor, saved: Tensor, axis: int, sparse: bool, causal: bool, dtype: torch.dtype, from_x: bool
) -> Tensor:
    return saved.new_empty(saved.shape, dtype=dtype)


def _save(ctx: Any, inputs: Values, y: Tensor) -> None:
    x, axis, sparse, causal, _ = inputs
    from_x = y.dtype == torch.float16 and not (sparse or causal)  # small probabilities underflow in such a y
    ctx.options = axis, sparse, causal, x.dtype, from_x
    ctx.save_for_backward(x if from_x else y)


def _gradients(ctx: Any, d_y: Tensor) -> Values:
    return (_backward(d_y, *ctx.saved_tensors, *ctx.options),)


_forward.differentiate(_save, _gradients)
