"""The norm of each head fused with the rotary embedding: checks, autograd and the function that patching calls."""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.norm.op import Cast
from tigon.ops.norm.reference import cast_dtypes
from tigon.ops.norm_rope import reference
from tigon.runtime.checks import check_choice, check_floats, check_number, check_shape
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.layout import empty_heads
from tigon.runtime.operator import Values, kernel_operator, new_gradients, require_grad

MAX_CHANNELS = 512  # a warp then holds a whole head


def norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    q_eps: float = 1e-6,
    k_eps: float = 1e-6,
    offset: float = 0.0,
    cast: Cast = "late",
) -> tuple[Tensor, Tensor]:
    """`rope(rms_norm(q, q_weight), rms_norm(k, k_weight), cos, sin)` in one pass, which saves only its inputs.

    `q` and `k` are [batch, heads, tokens, channels]. `cos` and `sin` are [batch or 1, tokens, channels], and constant.
    Each result has the dtype that `rms_norm` gives, and the memory order of `q`.
    """
    _check_heads(q, k)
    _check_tables(cos, sin, q)
    for name, weight in (("q_weight", q_weight), ("k_weight", k_weight)):
        if weight is not None:
            check_floats(name, weight, q)
            check_shape(name, weight, q.shape[3:], "the last axis of q")
    check_number("q_eps", q_eps, least=0)
    check_number("k_eps", k_eps, least=0)
    check_number("offset", offset)
    check_choice("cast", cast, ("late", "early"))
    tensors = q, k, q_weight, k_weight, cos, sin
    if not runs_kernels(*tensors):
        return reference.norm_rope(*tensors, q_eps=q_eps, k_eps=k_eps, offset=offset, cast=cast)
    return forward_op(*tensors, float(q_eps), float(k_eps), float(offset), bool(q.stride(1) < q.stride(2)), cast)


def _check_heads(q: Tensor, k: Tensor) -> None:
    check_floats("q", q)
    check_floats("k", k, q)
    if q.ndim != 4 or q.shape[3] % 2 != 0 or not 0 < q.shape[3] <= MAX_CHANNELS:
        raise ValueError(
            f"q has shape {list(q.shape)}; expected [batch, heads, tokens, an even number from 2 to {MAX_CHANNELS}]"
        )
    batch, _, tokens, channels = q.shape
    if k.ndim != 4 or k.shape[0] != batch or k.shape[2:] != (tokens, channels):
        raise ValueError(f"k has shape {list(k.shape)}; expected [{batch}, heads, {tokens}, {channels}], as q has")


def _check_tables(cos: Tensor, sin: Tensor, q: Tensor) -> None:
    for name, table in (("cos", cos), ("sin", sin)):
        check_floats(name, table, q)
        if table.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} has requires_grad=True; expected a constant table")
    batch, _, tokens, channels = q.shape
    if cos.shape[1:] != (tokens, channels) or (cos.shape[0] != 1 and cos.shape[0] != batch):
        raise ValueError(f"cos has shape {list(cos.shape)}; expected [{batch} or 1, {tokens}, {channels}]")
    check_shape("sin", sin, cos.shape, "as cos has")


@kernel_operator("norm_rope", "tigon.ops.norm_rope.kernels:forward", replay=True)
def forward_op(
    q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, cos: Tensor, sin: Tensor,
    q_eps: float, k_eps: float, offset: float, token_major: bool, cast: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return (
        empty_heads(q, token_major, cast_dtypes(q.dtype, q_weight, cast)[0]),
        empty_heads(k, token_major, cast_dtypes(k.dtype, k_weight, cast)[0]),
    )


@kernel_operator("norm_rope_backward", "tigon.ops.norm_rope.kernels:backward", replay=True)
def backward_op(
    d_new_q: Tensor | None, d_new_k: Tensor | None,
    q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, cos: Tensor, sin: Tensor,
    q_eps: float, k_eps: float, offset: float, token_major: bool, wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    d_q_weight, d_k_weight = new_gradients((q_weight, k_weight), wanted[2:])
    return (
        empty_heads(q, token_major, q.dtype) if wanted[0] else None,
        empty_heads(k, token_major, k.dtype) if wanted[1] else None,
        d_q_weight,
        d_k_weight,
    )


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.options = inputs[6:10]
    trained = require_grad(inputs[:4])
    ctx.mark_non_differentiable(*[outputs[i] for i in (0, 1) if not (trained[i] or trained[i + 2])])


def _gradients(ctx: Any, d_new_q: Tensor | None, d_new_k: Tensor | None) -> Values:
    upstream = d_new_q, d_new_k
    wanted = [ctx.needs_input_grad[i] and upstream[i % 2] is not None for i in range(4)]
    return backward_op(*upstream, *ctx.saved_tensors, *ctx.options, wanted)


forward_op.differentiate(_save, _gradients)
