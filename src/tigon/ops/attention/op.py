"""Attention over packed sequences: checks, autograd, the choice of kernels, and the public function."""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.attention import flash, plain
from tigon.ops.attention.settings import fits_fp32
from tigon.runtime.checks import check_cu_seqlens, check_flag, check_floats, check_integer, check_positive, check_shape
from tigon.runtime.device import limits
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.indices import safe_bounds
from tigon.runtime.operator import Operator, Values, lazy_import, new_gradients, on_device_of, require_grad
from tigon.runtime.precision import matmul_dtype, without_autocast
from tigon.runtime.replay import replayed
from tigon.runtime.sharding import refuse_dtensors
from tigon.runtime.tiles import matmul_precision

MAX_WIDTH = 512

_launchers = lazy_import("tigon.ops.attention.launchers")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.T) @ v` within each of the sequences that are packed end to end in one row of tokens.

    `q`, `k` and `v` have one float dtype. Under autocast they are cast as for `F.scaled_dot_product_attention`.

    Args:
        q: [tokens, heads, width], for a width of up to 512.
        k: [tokens, kv_heads, width]. Each of its heads serves `heads // kv_heads` neighbouring heads of `q`.
        v: [tokens, kv_heads, value_width].
        cu_seqlens: [sequences + 1], integers. Sequence s has the tokens from `cu_seqlens[s]` up to `cu_seqlens[s + 1]`.
        max_seqlen: At least the length of the longest sequence.
        causal: The query at i sees only keys j <= i.
        scale: By default `width ** -0.5`.
        window: The query at i sees only keys with |i - j| < window.
        softcap: The scaled scores become `softcap * tanh(scores / softcap)`.
        sinks: [heads], of any float dtype. One more logit in each softmax, which has no value vector.

    Returns:
        [tokens, heads, value_width], contiguous, in the dtype of `q` or in autocast's.
    """
    _check_tensors(q, k, v, cu_seqlens, sinks)
    check_integer("max_seqlen", max_seqlen)
    if max_seqlen < 0:
        raise ValueError(f"max_seqlen is {max_seqlen}; expected 0 or more")
    check_flag("causal", causal)
    if window is not None:
        check_integer("window", window)
    for name, value in (("scale", scale), ("window", window), ("softcap", softcap)):
        if value is not None:
            check_positive(name, value)
    bounds, dtype = safe_bounds(cu_seqlens, q.shape[0], max_seqlen), matmul_dtype(q)
    scale = q.shape[2] ** -0.5 if scale is None else float(scale)
    softcap = None if softcap is None else float(softcap)
    return attend(q.to(dtype), k.to(dtype), v.to(dtype), bounds, max_seqlen, causal, scale, window, softcap, sinks)


def attend(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int, causal: bool, scale: float,
    window: int | None, softcap: float | None, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """`attention` with no checks and no casts. `q`, `k` and `v` have one dtype, and `cu_seqlens` is int32."""
    width = v.shape[2]
    if q.shape[2] % 8 or width % 8:  # the kernels load 16 bytes at a time, and zeros change no score
        q, k, v = (torch.nn.functional.pad(x, (0, -x.shape[2] % 8)) for x in (q, k, v))
        return attend(q, k, v, cu_seqlens, max_seqlen, causal, scale, window, softcap, sinks)[..., :width].contiguous()
    return _forward(q, k, v, sinks, cu_seqlens, max_seqlen, causal, scale, window, softcap)[0]


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, sinks: Tensor | None) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_floats(name, x, q if name != "q" else None)
        if matmul_dtype(x) != matmul_dtype(q):
            raise TypeError(f"{name} has dtype {x.dtype}; expected {q.dtype}, as q has")
        if x.ndim != 3 or x.shape[1] == 0 or not 0 < x.shape[2] <= MAX_WIDTH:
            expected = f"[tokens, heads, width], with a head or more, and a width from 1 to {MAX_WIDTH}"
            raise ValueError(f"{name} has shape {list(x.shape)}; expected {expected}")
    tokens, heads, width = q.shape
    if k.shape[0] != tokens or heads % k.shape[1] != 0 or k.shape[2] != width:
        raise ValueError(f"k has shape {list(k.shape)}; expected [{tokens}, a divisor of {heads}, {width}], to match q")
    check_shape("v", v, (tokens, k.shape[1], v.shape[2]), "with the tokens and heads of k")
    check_cu_seqlens(cu_seqlens, q)
    if sinks is not None:
        check_floats("sinks", sinks, q)
        check_shape("sinks", sinks, (heads,), "one logit a head of q")
    refuse_dtensors(q=q, k=k, v=v, cu_seqlens=cu_seqlens, sinks=sinks)


def _runs_kernels(q: Tensor, v: Tensor) -> bool:
    return runs_kernels(q) and (q.dtype != torch.float32 or fits_fp32(max(q.shape[2], v.shape[2]), limits(q.device)))


def _fake_forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, cu_seqlens: Tensor, max_seqlen: int,
    causal: bool, scale: float, window: int | None, softcap: float | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return _new_results(q, v)


def _new_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Allocates the result and `lse`: the natural logarithm of each softmax's denominator, as [heads, tokens]."""
    tokens, heads, _ = q.shape
    wide = torch.float64 if q.dtype == torch.float64 else torch.float32
    return q.new_empty((tokens, heads, v.shape[2])), q.new_empty((heads, tokens), dtype=wide)


def _run_forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    q, k, v, sinks, cu_seqlens, max_seqlen, causal, scale, window, softcap = inputs
    kernels = _runs_kernels(q, v)
    if kernels and flash.serves(q, v, sinks, cu_seqlens, softcap):
        with without_autocast(q):
            return flash.forward(q, k, v, cu_seqlens, max_seqlen, causal, scale, window)
    if kernels:
        return _launch_forward(matmul_precision(q), q, k, v, sinks, cu_seqlens, causal, scale, window, softcap)
    outputs = _new_results(q, v)
    if not q.is_meta:
        with without_autocast(q):
            plain.forward(q, k, v, sinks, cu_seqlens, max_seqlen, causal, scale, window, softcap, *outputs)
    return outputs


@replayed
def _launch_forward(precision: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The launchers look `precision` up themselves. It is an argument so that each value gets its own replay."""
    outputs = _new_results(q, v)
    with on_device_of(q):
        _launchers().forward(q, k, v, *rest, *outputs)
    return outputs


def _fake_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, cu_seqlens: Tensor, out: Tensor, lse: Tensor,
    max_seqlen: int, causal: bool, scale: float, window: int | None, softcap: float | None, wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    return new_gradients((q, k, v, sinks), wanted)


def _run_backward(*inputs: Any) -> Values:
    *tensors, max_seqlen, causal, scale, window, softcap, wanted = inputs
    d_out, q, k, v, sinks, cu_seqlens, out, lse = tensors
    kernels = _runs_kernels(q, v)
    # Flash sums the queries' gradient with atomics. The Triton kernels read the same `lse`, and use none.
    if kernels and flash.serves(q, v, sinks, cu_seqlens, softcap) and not torch.are_deterministic_algorithms_enabled():
        with without_autocast(q):
            found = flash.backward(d_out, q, k, v, cu_seqlens, out, lse, max_seqlen, causal, scale, window)
        return tuple([x if want else None for x, want in zip((*found, None), wanted, strict=True)])
    if kernels:
        return _launch_backward(matmul_precision(q), wanted, *tensors, causal, scale, window, softcap)
    outputs = new_gradients((q, k, v, sinks), wanted)
    if not q.is_meta:
        with without_autocast(q):
            plain.backward(*inputs[:-1], *outputs)
    return outputs


@replayed
def _launch_backward(precision: str, wanted: list[bool], d_out: Tensor, *rest: Any) -> Values:
    """`rest` starts with q, k, v and the sinks."""
    outputs = new_gradients(rest[:4], wanted)
    with on_device_of(d_out):
        _launchers().backward(d_out, *rest, *outputs)
    return outputs


_forward = Operator("attention", _run_forward, _fake_forward)
_backward = Operator("attention_backward", _run_backward, _fake_backward)


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    ctx.options = *inputs[5:], require_grad(inputs[:4])
    ctx.mark_non_differentiable(outputs[1])
    ctx.save_for_backward(*inputs[:5], *outputs)


_forward.differentiate(_save, lambda ctx, d_out, _: _backward(d_out, *ctx.saved_tensors, *ctx.options))
