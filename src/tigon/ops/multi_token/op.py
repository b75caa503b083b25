"""Multi-token attention: the causal form of softmax's kernels, and then a convolution of lower triangles."""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.multi_token import reference
from tigon.ops.multi_token.reference import Pair, pair
from tigon.ops.softmax.op import causal_kernels
from tigon.runtime.checks import check_divisor, check_flag, check_floats, check_shape
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import Values, kernel_operator, wanted_dtypes
from tigon.runtime.precision import matmul_dtype
from tigon.runtime.sharding import refuse_dtensors


def multi_token_attention(
    scores: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | Pair = 1,
    padding: int | Pair = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
    sparse: bool = False,
) -> Tensor:
    """Attention weights that mix nearby queries, keys and heads: `tril(conv2d(softmax(masked scores)))`.

    The convolution is causal along the queries: row i of the result reads the rows up to `i * stride`. On that axis,
    `padding` only sets the count of rows.

    Args:
        scores: [batch, heads, length, length], floats, queries by keys. What lies above the diagonal is ignored.
        weight: [out_heads, heads // groups, kernel_queries, kernel_keys], in the dtype of `scores`.
        bias: [out_heads], in the dtype of `scores`.
        stride, padding, dilation: As in `F.conv2d`: an int, or one for the queries and one for the keys.
        groups: As in `F.conv2d`.
        sparse: Sparsemax takes the place of softmax.

    Returns:
        [batch, out_heads, rows, columns], the shape that `F.conv2d` would give, in the dtype of `scores` or autocast's.
    """
    _check_tensors(scores, weight, bias, groups)
    check_flag("sparse", sparse)
    stride, padding = _checked_pair("stride", stride, 1), _checked_pair("padding", padding, 0)
    dilation, length, dtype = _checked_pair("dilation", dilation, 1), scores.shape[2], matmul_dtype(scores)
    rows, columns = reference.result_size(length, weight, stride, padding, dilation)
    if length and not (rows and columns):
        raise ValueError(f"scores has shape {list(scores.shape)}; expected a padded length that the kernel fits in")
    if not runs_kernels(scores) or scores.numel() == 0:
        return reference.multi_token_attention(
            scores, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups, sparse=sparse
        )
    attention, weight = causal_kernels(scores, sparse).to(dtype), weight.to(dtype)
    if stride != (1, 1):
        return reference.convolve(attention, weight, bias, stride, padding, dilation, groups)
    top = -reference.reach(weight, dilation)[0]
    return _convolve(attention, weight, bias, rows, columns, top, -padding[1], *dilation)


def _check_tensors(scores: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> None:
    check_floats("scores", scores)
    if scores.ndim != 4 or scores.shape[1] == 0 or scores.shape[2] != scores.shape[3]:
        expected = "[batch, heads, length, length], with a head or more"
        raise ValueError(f"scores has shape {list(scores.shape)}; expected {expected}")
    for name, x in (("weight", weight),) if bias is None else (("weight", weight), ("bias", bias)):
        check_floats(name, x, scores)
        if matmul_dtype(x) != matmul_dtype(scores):
            raise TypeError(f"{name} has dtype {x.dtype}; expected {scores.dtype}, as scores has")
    check_divisor("groups", groups, scores.shape[1], "the heads of scores")
    share = scores.shape[1] // groups
    if weight.ndim != 4 or weight.numel() == 0 or weight.shape[0] % groups or weight.shape[1] != share:
        expected = f"[a multiple of {groups}, {share}, kernel_queries, kernel_keys], by groups and the heads of scores"
        raise ValueError(f"weight has shape {list(weight.shape)}; expected {expected}")
    if bias is not None:
        check_shape("bias", bias, weight.shape[:1], "one for each head of the result")
    refuse_dtensors(scores=scores, weight=weight, bias=bias)


def _checked_pair(name: str, value: int | Pair, least: int) -> Pair:
    both = value if isinstance(value, (tuple, list)) else (value, value)
    if len(both) != 2 or any(isinstance(x, bool) or not isinstance(x, (int, torch.SymInt)) for x in both):
        raise TypeError(f"{name} is {value!r}; expected an int or a pair of ints")
    if both[0] < least or both[1] < least:
        raise ValueError(f"{name} is {value!r}; expected {least} or more")
    return pair(value)


@kernel_operator("multi_token_convolve", "tigon.ops.multi_token.kernels:forward")
def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, rows: int, columns: int, top: int, left: int, down: int, across: int
) -> Tensor:
    """`x` is 0 above its diagonal. The taps start at `top` and `left`, and lie `down` and `across` apart."""
    return x.new_empty((x.shape[0], weight.shape[0], rows, columns))


@kernel_operator("multi_token_convolve_backward", "tigon.ops.multi_token.kernels:backward")
def _convolve_backward(
    d_y: Tensor, x: Tensor, weight: Tensor, top: int, left: int, down: int, across: int,
    x_dtype: torch.dtype | None, weight_dtype: torch.dtype | None, bias_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    wanted = (x.shape, x_dtype), (weight.shape, weight_dtype), (weight.shape[:1], bias_dtype)
    d_x, d_weight, d_bias = [None if dtype is None else x.new_empty(shape, dtype=dtype) for shape, dtype in wanted]
    return d_x, d_weight, d_bias


def _save(ctx: Any, inputs: Values, y: Tensor) -> None:
    ctx.options = *inputs[5:], *wanted_dtypes(inputs[:3])
    ctx.save_for_backward(*inputs[:2])


_convolve.differentiate(_save, lambda ctx, d_y: _convolve_backward(d_y, *ctx.saved_tensors, *ctx.options))
