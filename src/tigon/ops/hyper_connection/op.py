"""Hyper-connections: checks, autograd and the public functions."""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.hyper_connection import reference
from tigon.ops.hyper_connection.reference import Connection, Form, coefficient_counts
from tigon.runtime.checks import check_flag, check_floats, check_integer, check_number, check_shape
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.modes import is_traced
from tigon.runtime.operator import Values, kernel_operator, new_gradient, wanted_dtypes
from tigon.runtime.sharding import refuse_dtensors

# The kernels keep a token's coefficients, and each step of Sinkhorn's, in registers.
MAX_STREAMS, MAX_ITERATIONS = 8, 50


def hyper_connection(
    x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, *, eps: float = 1e-6, iterations: int = 20,
    sinkhorn_eps: float = 1e-6, pre_eps: float = 0.0, post_scale: float = 2.0, post_eps: float = 0.0,
    collapse: bool = True,
) -> Connection:  # fmt: skip
    """What a hyper-connection (mHC) computes before its layer: the layer's input, and the mixing coefficients.

    `rms_norm(x.flatten(-2)) @ weight.T` has up to three parts. Each, times its `scale` plus its `bias`, gives logits:

        pre = sigmoid(logits) + pre_eps
        post = post_scale * sigmoid(logits) + post_eps
        res = sinkhorn(logits)

    Args:
        x: [..., n, hidden], the n residual streams, of any float dtype.
        weight: [m, n * hidden], of any float dtype, where m is n, 2n or 2n + n * n.
        bias: [m], of any float dtype.
        scale: [1], [2] or [3], of any float dtype: a factor for each part.
        eps: Added to the norm's mean square.
        iterations: How often Sinkhorn normalises the rows and then the columns. Its first step is a softmax.
        sinkhorn_eps: Added to that softmax, and to each later sum.
        pre_eps, post_scale, post_eps: As in the formulas above.
        collapse: If false, `pre`, of [..., n] in fp32, is returned in place of `h`.

    Returns:
        h: [..., hidden], in the dtype of `x`. The layer's input: the streams' sum, weighted by `pre`.
        post: [..., n] in fp32, or None if that part is absent.
        res: [..., n, n] in fp32, or None if that part is absent.
        x: The streams again. Give these to `mix_streams`, and backward adds that gradient without another pass.
    """
    check_floats("x", x, min_axes=2)
    for name, value in (("weight", weight), ("bias", bias), ("scale", scale)):
        check_floats(name, value, x)
    if scale.ndim != 1 or not 1 <= scale.shape[0] <= 3:
        raise ValueError(f"scale has shape {list(scale.shape)}; expected [1], [2] or [3], for pre, post and res")
    count = coefficient_counts(x.shape[-2])[scale.shape[0] - 1]
    check_shape("weight", weight, (count, x.shape[-2] * x.shape[-1]), "by the streams of x and the parts of scale")
    check_shape("bias", bias, (count,), "one for each row of weight")
    check_integer("iterations", iterations)
    check_number("iterations", iterations, least=1)
    for name, number in (("eps", eps), ("sinkhorn_eps", sinkhorn_eps)):
        check_number(name, number, least=0)
    for name, number in (("pre_eps", pre_eps), ("post_scale", post_scale), ("post_eps", post_eps)):
        check_number(name, number)
    check_flag("collapse", collapse)
    refuse_dtensors(x=x, weight=weight, bias=bias, scale=scale)
    numbers = float(sinkhorn_eps), float(pre_eps), float(post_scale), float(post_eps)
    return connect(x, weight, bias, scale, Form(float(eps), iterations, *numbers, collapse))


def mix_streams(x: Tensor, res: Tensor | None, y: Tensor | None = None, post: Tensor | None = None) -> Tensor:
    """What a hyper-connection computes after its layer: `res @ x + post[..., None] * y[..., None, :]`.

    Each tensor may have any float dtype.

    Args:
        x: [..., n, hidden], the residual streams.
        res: [..., m, n], for a result of m streams. None stands for the identity.
        y: [..., hidden], the layer's output. With None, nothing is added.
        post: [..., m], given together with `y`.

    Returns:
        [..., m, hidden], summed in fp32 and rounded to the dtype of `x`, also under autocast.
    """
    check_floats("x", x, min_axes=2)
    tokens, outputs = x.shape[:-2], x.shape[-2]
    if res is not None:
        check_floats("res", res, x, min_axes=2)
        outputs = res.shape[-2]
        check_shape("res", res, (*tokens, outputs, x.shape[-2]), "with a column for each stream of x")
    if y is not None and post is not None:
        check_floats("y", y, x)
        check_shape("y", y, (*tokens, x.shape[-1]), "that of one stream of x")
        check_floats("post", post, x)
        check_shape("post", post, (*tokens, outputs), "one for each stream of the result")
    elif y is not None or post is not None or res is None:
        raise ValueError(f"{'y' if y is None else 'post'} is None; expected both y and post, or res alone")
    refuse_dtensors(x=x, res=res, y=y, post=post)
    return mix(x, res, y, post)


def fits_kernels(x: Tensor, iterations: int = 1) -> bool:
    has_tuples = x.device.type != "npu"  # Ascend's Triton cannot pass one to a function, or through a loop
    return has_tuples and 0 < x.shape[-2] <= MAX_STREAMS and x.shape[-1] > 0 and iterations <= MAX_ITERATIONS


def connect(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, form: Form) -> Connection:
    """`hyper_connection`, for a caller that has checked the arguments."""
    if not (runs_kernels(x, weight, bias, scale) and fits_kernels(x, form.iterations)):
        return reference.connect(x, weight, bias, scale, form)
    # A registered op may not return its input.
    returns_x = x.requires_grad and not is_traced(x, weight, bias, scale)
    h, pre, post, res, again, _, _ = connect_op(x, weight, bias, scale, returns_x, *form)
    return h if form.collapse else pre, post, res, again if returns_x else x.view_as(x)


def mix(x: Tensor, res: Tensor | None, y: Tensor | None, post: Tensor | None) -> Tensor:
    """`mix_streams`, for a caller that has checked the arguments."""
    if not (runs_kernels(x, res, y, post) and fits_kernels(x) and (res is None or fits_kernels(res))):
        return reference.mix_streams(x, res, y, post)
    return mix_op(x, res, y, post)


@kernel_operator("hyper_connection", "tigon.ops.hyper_connection.launchers:connect", replay=True)
def connect_op(
    x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, returns_x: bool,
    eps: float, iterations: int, sinkhorn_eps: float, pre_eps: float, post_scale: float, post_eps: float,
    collapse: bool,
) -> tuple[Tensor | None, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor, Tensor]:  # fmt: skip
    """Allocates h, pre, post and res, then returns x itself, then the normed projection and the inverse rms."""
    tokens, n, parts = x.shape[:-2], x.shape[-2], scale.shape[0]

    def floats(*sizes: int) -> Tensor:
        return x.new_empty((*tokens, *sizes), dtype=torch.float32)

    h = x.new_empty((*tokens, x.shape[-1])) if collapse else None
    post, res = floats(n) if parts > 1 else None, floats(n, n) if parts > 2 else None
    return h, floats(n), post, res, x if returns_x else None, floats(weight.shape[0]), floats()


@kernel_operator("hyper_connection_backward", "tigon.ops.hyper_connection.launchers:connect_backward", replay=True)
def connect_backward_op(
    d_h: Tensor | None, d_pre: Tensor | None, d_post: Tensor | None, d_res: Tensor | None, d_residual: Tensor | None,
    x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, pre: Tensor, projected: Tensor, inverse_rms: Tensor,
    iterations: int, sinkhorn_eps: float, post_scale: float,
    d_x: torch.dtype | None, d_weight: torch.dtype | None, d_bias: torch.dtype | None, d_scale: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """Allocates the gradients whose dtype is not None. Only one of `d_h` and `d_pre` is given."""
    return (
        new_gradient(x, d_x),
        new_gradient(weight, d_weight),
        new_gradient(bias, d_bias),
        new_gradient(scale, d_scale),
    )


@kernel_operator("mix_streams", "tigon.ops.hyper_connection.launchers:mix", replay=True)
def mix_op(x: Tensor, res: Tensor | None, y: Tensor | None, post: Tensor | None) -> Tensor:
    return x.new_empty(x.shape if res is None else (*res.shape[:-1], x.shape[-1]))


@kernel_operator("mix_streams_backward", "tigon.ops.hyper_connection.launchers:mix_backward", replay=True)
def mix_backward_op(
    d_mixed: Tensor, x: Tensor | None, res: Tensor | None, y: Tensor | None, post: Tensor | None,
    d_x: torch.dtype | None, d_res: torch.dtype | None, d_y: torch.dtype | None, d_post: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """Allocates the gradients whose dtype is not None. `x` is only read for `d_res`, and `y` for `d_post`."""
    tokens, channels = d_mixed.shape[:-2], d_mixed.shape[-1]
    return (
        None if d_x is None or res is None else res.new_empty((*tokens, res.shape[-1], channels), dtype=d_x),
        new_gradient(res, d_res),
        None if d_y is None else d_mixed.new_empty((*tokens, channels), dtype=d_y),
        new_gradient(post, d_post),
    )


def _save_connection(ctx: Any, inputs: Values, outputs: Values) -> None:
    form = Form(*inputs[5:])
    ctx.options = form.iterations, form.sinkhorn_eps, form.post_scale, *wanted_dtypes(inputs[:4])
    ctx.mark_non_differentiable(*outputs[5:], *outputs[1:2] * form.collapse)
    ctx.save_for_backward(*inputs[:4], outputs[1], *outputs[5:])


def _connection_gradients(ctx: Any, *upstream: Tensor | None) -> Values:
    if all(grad is None for grad in upstream[:4]):
        return (upstream[4],)
    return connect_backward_op(*upstream[:5], *ctx.saved_tensors, *ctx.options)


def saved_by_mix(inputs: Values, wanted: list[torch.dtype | None]) -> Values:
    """What `mix_streams` saves for these `wanted_dtypes`."""
    x, res, y, post = inputs
    return x if wanted[1] else None, res, y if wanted[3] else None, post


def _save_mix(ctx: Any, inputs: Values, _: Tensor) -> None:
    ctx.wanted = wanted_dtypes(inputs)
    ctx.save_for_backward(*saved_by_mix(inputs, ctx.wanted))


def _mix_gradients(ctx: Any, d_mixed: Tensor) -> Values:
    saved = ctx.saved_tensors
    d_x, *others = mix_backward_op(d_mixed, *saved, *ctx.wanted)
    return d_mixed if saved[1] is None and ctx.wanted[0] else d_x, *others


connect_op.differentiate(_save_connection, _connection_gradients)
mix_op.differentiate(_save_mix, _mix_gradients)
