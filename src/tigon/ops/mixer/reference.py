"""A recurrent mixer between its projections and its norm, in plain PyTorch."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import softplus

from tigon.ops.causal_conv.reference import causal_conv1d
from tigon.ops.delta_rule.reference import by_chunks
from tigon.runtime.precision import matmul_dtype, widen


class Form(NamedTuple):
    """What a mixer computes, apart from its tensors."""

    key_heads: int  # Mamba-2's groups
    width: int  # of a key: Mamba-2's state size
    min_step: float = 0.0
    max_step: float = math.inf
    max_beta: float = 1.0


def recurrent_mixer(
    x: Tensor, a: Tensor, b: Tensor | None, weight: Tensor, bias: Tensor | None, A_log: Tensor, dt_bias: Tensor,
    D: Tensor | None, cu_seqlens: Tensor | None, *, keep: bool = False, **form: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    mixed = causal_conv1d(x.to(matmul_dtype(x)), weight, bias, activation="silu", cu_seqlens=cu_seqlens)
    return recur(by_chunks, mixed, a, b, A_log, dt_bias, D, cu_seqlens, Form(**form))


def recur(
    scan: Callable[..., tuple[Tensor, Tensor]], mixed: Tensor, a: Tensor, b: Tensor | None, A_log: Tensor,
    dt_bias: Tensor, D: Tensor | None, cu_seqlens: Tensor | None, form: Form,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gates and the `scan`, on the convolution's result."""
    step = softplus(widen(a) + dt_bias)
    if form.min_step > 0 or form.max_step < math.inf:
        step = step.clamp(form.min_step, form.max_step)
    g, beta = -widen(A_log).exp() * step, step if b is None else form.max_beta * widen(b).sigmoid()
    delta = b is not None
    return scan(*as_heads(mixed, a.shape[2], form, delta), g, beta, D, None, cu_seqlens, *scan_options(form, delta))


def as_heads(x: Tensor, heads: int, form: Form, delta: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Views of q, k and v. A delta net's channels have that order, and Mamba-2's (x, B, C) the reverse."""
    keys = form.key_heads * form.width
    values = x.shape[2] - 2 * keys
    q, k, v = x.split([keys, keys, values], 2) if delta else x.split([values, keys, keys], 2)[::-1]
    shape = form.key_heads, form.width
    return q.unflatten(2, shape), k.unflatten(2, shape), v.unflatten(2, (heads, values // heads))


def scan_options(form: Form, delta: bool) -> tuple[float, bool, bool]:
    """The scale, whether q and k are normalised, and whether the update has the delta correction."""
    return form.width**-0.5 if delta else 1.0, delta, delta
