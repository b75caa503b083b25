"""Rotary position embedding: checks, autograd and the public function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tigon.ops.rope import reference
from tigon.ops.rope.reference import HALVES, INTERLEAVED, Layout
from tigon.runtime.checks import check_flag, check_floats, check_shape
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.layout import empty_heads
from tigon.runtime.operator import Values, kernel_operator
from tigon.runtime.sharding import any_dtensor, on_shards


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """Applies the rotary position embedding to queries and keys. Each tensor may have any float dtype.

    Args:
        q: [batch, heads, tokens, channels].
        k: [batch, kv_heads, tokens, channels].
        cos, sin: [batch or 1, tokens, R], for an even R up to `channels`. Channels from R on pass through unchanged.
        interleaved: Channel 2i rotates with 2i + 1. By default, channel i rotates with i + R/2.

    Returns:
        The rotated `q` and `k`, each with its input's shape and dtype.
    """
    _check(q, k, cos, sin, interleaved)
    return rotate(q, k, cos, sin, INTERLEAVED if interleaved else HALVES, bool(q.stride(1) < q.stride(2)))


def rotate(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, layout: Layout, token_major: bool) -> Values:
    """`rope` in any layout, of one tensor or two, for a caller that has checked its arguments."""
    if any_dtensor(q, k, cos, sin):  # with an axis for the heads, the tables broadcast
        tables = cos.unsqueeze(1), sin.unsqueeze(1)
        return on_shards(lambda q, k, c, s: rotate(q, k, c[:, 0], s[:, 0], layout, token_major), (q, k), tables)
    if not runs_kernels(q, k, cos, sin):
        return tuple(None if x is None else reference.rotate(x, cos, sin, layout) for x in (q, k))
    return rotate_op(q, k, cos, sin, layout, False, token_major)


def _check(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    check_floats("q", q)
    check_floats("k", k, q)
    check_floats("cos", cos, q)
    check_floats("sin", sin, q)
    if q.ndim != 4:
        raise ValueError(f"q has shape {list(q.shape)}; expected [batch, heads, tokens, channels]")
    batch, _, tokens, channels = q.shape
    if k.ndim != 4 or k.shape[0] != batch or k.shape[2] != tokens or k.shape[3] != channels:
        raise ValueError(f"k has shape {list(k.shape)}; expected [{batch}, heads, {tokens}, {channels}], as q has")
    fits = cos.ndim == 3 and (cos.shape[0] == 1 or cos.shape[0] == batch) and cos.shape[1] == tokens
    if not fits or cos.shape[2] % 2 != 0 or cos.shape[2] > channels:
        raise ValueError(
            f"cos has shape {list(cos.shape)}; expected [{batch} or 1, {tokens}, an even number up to {channels}]"
        )
    check_shape("sin", sin, cos.shape, "as cos has")
    check_flag("interleaved", interleaved)


@kernel_operator("rope", "tigon.ops.rope.kernels:rotate", replay=True)
def rotate_op(
    q: Tensor | None,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    layout: Sequence[bool],
    transposed: bool,
    token_major: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Allocates the rotated q and k. The rotation is linear, so its backward is the same op, `transposed`."""
    return None if q is None else empty_heads(q, token_major), None if k is None else empty_heads(k, token_major)


@kernel_operator("rope_table_gradients", "tigon.ops.rope.kernels:table_gradients", replay=True)
def _table_gradients(left: Tensor, right: Tensor, cos: Tensor, layout: Sequence[bool]) -> tuple[Tensor, Tensor]:
    return cos.new_empty(cos.shape, dtype=torch.float32), cos.new_empty(cos.shape, dtype=torch.float32)


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    q, k, cos, sin, ctx.layout, ctx.transposed, ctx.token_major = inputs
    if cos.requires_grad or sin.requires_grad:
        ctx.save_for_backward(cos, sin, q, k)
    else:
        ctx.save_for_backward(cos, sin)
        frozen = [y for x, y in zip((q, k), outputs, strict=True) if x is not None and not x.requires_grad]
        ctx.mark_non_differentiable(*frozen)


def _gradients(ctx: Any, d_q: Tensor | None, d_k: Tensor | None) -> Values:
    cos, sin, *heads = ctx.saved_tensors
    want_q, want_k, want_cos, want_sin = ctx.needs_input_grad[:4]
    wanted = d_q if want_q else None, d_k if want_k else None
    found = rotate_op(*wanted, cos, sin, ctx.layout, not ctx.transposed, ctx.token_major)
    if not heads:
        return found
    pairs = [(d_y, x) for d_y, x in zip((d_q, d_k), heads, strict=True) if d_y is not None]
    d_cos, d_sin = zip(
        *[_table_gradients(*(pair[::-1] if ctx.transposed else pair), cos, ctx.layout) for pair in pairs], strict=True
    )
    return *found, sum(d_cos) if want_cos else None, sum(d_sin) if want_sin else None


rotate_op.differentiate(_save, _gradients)
