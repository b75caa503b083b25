"""A gated delta net or Mamba-2, from its projections' results to its norm's input, as one autograd node.

Compared with `causal_conv1d` and the scan, that has three benefits. The gates take one kernel each way. The scan writes
the gradients of q, k and v side by side, where the convolution's backward reads them. And the convolution's result need
not be saved.
"""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.causal_conv.op import convolve
from tigon.ops.delta_rule.op import allocate_results, scan
from tigon.ops.mixer.reference import Form, as_heads, recur
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import Values, kernel_operator, new_gradients, require_grad
from tigon.runtime.precision import matmul_dtype
from tigon.runtime.sequences import checked_bounds
from tigon.runtime.sharding import refuse_dtensors

_Optional = Tensor | None


def recurrent_mixer(
    x: Tensor, a: Tensor, b: Tensor | None, weight: Tensor, bias: Tensor | None, A_log: Tensor, dt_bias: Tensor,
    D: Tensor | None, cu_seqlens: Tensor | None, *, keep: bool = False, **form: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The scan of `silu(conv(x))`, with `step = clamp(softplus(a + dt_bias))` and the decay `exp(-exp(A_log) * step)`.

    With `b`, it is the gated delta rule on normalised q and k, and `beta = max_beta * sigmoid(b)`. Else it is Mamba-2.

    Args:
        x: [batch, tokens, channels], which hold q, k and v, or Mamba-2's x, B and C.
        a: [batch, tokens, heads], as is `b`.
        weight: [channels, taps], of the convolution, whose `bias` is [channels].
        A_log: [heads], as are `dt_bias` and `D`.
        keep: Save the convolution's result. By default, backward computes it again.
        form: The fields of `Form`.

    Returns:
        [batch, tokens, heads, value_width], and the last states, of [sequences, heads, width, value_width].
    """
    refuse_dtensors(x=x, a=a, b=b, weight=weight, bias=bias, A_log=A_log, dt_bias=dt_bias, D=D, cu_seqlens=cu_seqlens)
    return mix(x, a, b, weight, bias, A_log, dt_bias, D, checked_bounds(cu_seqlens, x), Form(**form), keep)


def mix(
    x: Tensor, a: Tensor, b: Tensor | None, weight: Tensor, bias: Tensor | None, A_log: Tensor, dt_bias: Tensor,
    D: Tensor | None, bounds: Tensor | None, form: Form, keep: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`recurrent_mixer` with int32 bounds that are known to be right."""
    x, value_width = x.to(matmul_dtype(x)), (x.shape[2] - 2 * form.key_heads * form.width) // a.shape[2]
    is_aligned = form.width % 8 == 0 and value_width % 8 == 0  # the scan pads other heads
    if is_aligned and runs_kernels(x, a, b, weight, bias, A_log, dt_bias, D):
        return _forward(x, a, b, weight, bias, A_log, dt_bias, D, bounds, *form, keep)[:2]
    return recur(scan, convolve(x, weight, bias, "silu", bounds), a, b, A_log, dt_bias, D, bounds, form)


@kernel_operator("recurrent_mixer", "tigon.ops.mixer.kernels:forward", replay=True)
def _forward(
    x: Tensor, a: Tensor, b: Tensor | None, weight: Tensor, bias: Tensor | None, A_log: Tensor, dt_bias: Tensor,
    D: Tensor | None, cu_seqlens: Tensor | None,
    key_heads: int, width: int, min_step: float, max_step: float, max_beta: float, keep: bool,
) -> tuple[Tensor, Tensor, _Optional, _Optional, _Optional, _Optional]:  # fmt: skip
    """The scan's results with what it keeps of each chunk, and the convolution's result if that is kept."""
    q, _, v = as_heads(x, a.shape[2], Form(key_heads, width), b is not None)
    return *allocate_results(q, v, cu_seqlens, b is not None, True), x.new_empty(x.shape) if keep else None


@kernel_operator("recurrent_mixer_backward", "tigon.ops.mixer.kernels:backward", replay=True)
def _backward(
    d_out: Tensor, d_final: Tensor | None,
    x: Tensor, a: Tensor, b: Tensor | None, weight: Tensor, bias: Tensor | None, A_log: Tensor, dt_bias: Tensor,
    D: Tensor | None, cu_seqlens: Tensor | None,
    factors: Tensor, scores: Tensor, inverses: Tensor | None, mixed: Tensor | None,
    key_heads: int, width: int, min_step: float, max_step: float, max_beta: float, wanted: list[bool],
) -> tuple[_Optional, _Optional, _Optional, _Optional, _Optional, _Optional, _Optional, _Optional]:  # fmt: skip
    return new_gradients((x, a, b, weight, bias, A_log, dt_bias, D), wanted)


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    ctx.options = *inputs[9:-1], require_grad(inputs[:8])
    ctx.shape = outputs[0].shape
    ctx.mark_non_differentiable(*[x for x in outputs[2:] if x is not None])
    ctx.save_for_backward(*inputs[:9], *outputs[2:])


def _gradients(ctx: Any, d_out: Tensor | None, d_final: Tensor | None, *_: None) -> Values:
    saved = ctx.saved_tensors
    if d_out is None:
        d_out = torch.zeros(ctx.shape, dtype=saved[0].dtype, device=saved[0].device)
    return _backward(d_out, d_final, *saved, *ctx.options)


_forward.differentiate(_save, _gradients)
