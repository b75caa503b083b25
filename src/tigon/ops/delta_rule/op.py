"""The gated delta rule and Mamba-2's scan: checks, autograd and the public functions. One operator serves both."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tigon.ops.delta_rule import plain, reference, settings
from tigon.runtime.checks import check_flag, check_floats, check_positive, check_shape
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.operator import Operator, Values, lazy_import, new_gradients, on_device_of, require_grad
from tigon.runtime.precision import matmul_dtype, without_autocast
from tigon.runtime.sequences import checked_bounds, count_sequences
from tigon.runtime.sharding import refuse_dtensors

MAX_KEY_WIDTH = 256

_launchers = lazy_import("tigon.ops.delta_rule.launchers")


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For each token in turn: `S = exp(g) S`, `S += beta k (v - S^T k)^T`, and `out = scale S^T q`.

    `q`, `k` and `v` have one float dtype, and follow autocast. The other tensors may have any float dtype.

    Args:
        q, k: [batch, tokens, key_heads, width], for a width of up to 256.
        v: [batch, tokens, heads, value_width]. Each key head serves `heads // key_heads` neighbouring heads.
        g: [batch, tokens, heads], the logarithm of the decay, at most 0.
        beta: [batch, tokens, heads], the strength of each token's write.
        scale: By default `width ** -0.5`.
        normalize_qk: q and k are first divided by `sqrt(sum(x ** 2) + 1e-6)`.
        initial_state: [sequences, heads, width, value_width]. By default zeros.
        cu_seqlens: [sequences + 1], integer bounds among all `batch * tokens`. By default each row is a sequence.

    Returns:
        out: [batch, tokens, heads, value_width], in the dtype of `v` or in autocast's.
        final_state: [sequences, heads, width, value_width], in fp32, or in float64 for float64 inputs.
    """
    _check_heads(("q", q), ("k", k), ("v", v), q)
    for name, x in (("g", g), ("beta", beta)):
        _check_beside(name, x, q, v.shape[:3], "one value a head of v")
    check_flag("normalize_qk", normalize_qk)
    if scale is not None:
        check_positive("scale", scale)
    refuse_dtensors(q=q, k=k, v=v, g=g, beta=beta, initial_state=initial_state, cu_seqlens=cu_seqlens)
    bounds = checked_bounds(cu_seqlens, q)
    if initial_state is not None:
        shape = count_sequences(bounds, q), v.shape[2], q.shape[3], v.shape[3]
        _check_beside("initial_state", initial_state, q, shape, "[sequences, heads, width, value_width]")
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    return scan(q, k, v, g, beta, None, initial_state, bounds, scale, normalize_qk, True)


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For each token in turn: `S = exp(dt A) S + dt x B^T`, and `out = S C + D x`.

    `x`, `B` and `C` have one float dtype, and follow autocast. The other tensors may have any float dtype.

    Args:
        x: [batch, tokens, heads, width].
        dt: [batch, tokens, heads], the step size, after its bias and softplus.
        A: [heads], at most 0.
        B, C: [batch, tokens, groups, state_size], up to 256 wide. A group serves `heads // groups` neighbouring heads.
        D: [heads], the weight of the skip connection.
        initial_state: [sequences, heads, width, state_size]. By default zeros.
        cu_seqlens: [sequences + 1], integer bounds among all `batch * tokens`. By default each row is a sequence.

    Returns:
        out: [batch, tokens, heads, width], in the dtype of `x` or in autocast's.
        final_state: [sequences, heads, width, state_size], in fp32, or in float64 for float64 inputs.
    """
    check_floats("x", x)
    _check_heads(("B", B), ("C", C), ("x", x), x)
    _check_beside("dt", dt, x, x.shape[:3], "one value a head of x")
    _check_beside("A", A, x, x.shape[2:3], "one value a head of x")
    if D is not None:
        _check_beside("D", D, x, x.shape[2:3], "one value a head of x")
    refuse_dtensors(x=x, dt=dt, A=A, B=B, C=C, D=D, initial_state=initial_state, cu_seqlens=cu_seqlens)
    bounds = checked_bounds(cu_seqlens, x)
    if initial_state is not None:
        shape = count_sequences(bounds, x), *x.shape[2:], B.shape[3]
        _check_beside("initial_state", initial_state, x, shape, "[sequences, heads, width, state_size]")
    return reference.as_mamba2(scan, x, dt, A, B, C, D, initial_state, bounds)


def scan(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, skip: Tensor | None, initial: Tensor | None,
    cu_seqlens: Tensor | None, scale: float, normalize: bool, delta: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Both ops, with no checks. `cu_seqlens` is int32, and `skip * v` is added. Without `delta` it is Mamba-2."""
    dtype, width, value_width = matmul_dtype(q), q.shape[3], v.shape[3]
    q, k, v, kernels = q.to(dtype), k.to(dtype), v.to(dtype), runs_kernels(q, g, beta, skip, initial)
    if kernels and (width % 8 or value_width % 8):  # they load 16 bytes at a time, and zeros change nothing
        q, k, v = (pad(x, (0, -x.shape[3] % 8)) for x in (q, k, v))
        initial = None if initial is None else pad(initial, (0, -value_width % 8, 0, -width % 8))
        out, final = scan(q, k, v, g, beta, skip, initial, cu_seqlens, scale, normalize, delta)
        return out[..., :value_width].contiguous(), final[..., :width, :value_width].contiguous()
    return _forward(q, k, v, g, beta, skip, initial, cu_seqlens, scale, normalize, delta, kernels)[:2]


def _check_heads(key: tuple[str, Tensor], twin: tuple[str, Tensor], value: tuple[str, Tensor], first: Tensor) -> None:
    """Checks two named tensors with the keys' shape, and the values. `first` sets the device and the dtype."""
    for name, x in (key, twin, value):
        check_floats(name, x, None if x is first else first)
        if matmul_dtype(x) != matmul_dtype(first):
            raise TypeError(f"{name} has dtype {x.dtype}; expected {first.dtype}, as the first argument has")
        if x.ndim != 4 or x.shape[2] == 0 or x.shape[3] == 0:
            expected = "[batch, tokens, heads, width], with a head and a channel or more"
            raise ValueError(f"{name} has shape {list(x.shape)}; expected {expected}")
    (name, k), (value_name, v) = key, value
    if k.shape[:2] != v.shape[:2] or v.shape[2] % k.shape[2] != 0 or k.shape[3] > MAX_KEY_WIDTH:
        expected = f"[{v.shape[0]}, {v.shape[1]}, a divisor of {v.shape[2]}, at most {MAX_KEY_WIDTH}]"
        raise ValueError(f"{name} has shape {list(k.shape)}; expected {expected}, to match {value_name}")
    check_shape(*twin, k.shape, f"as {name} has")


def _check_beside(name: str, x: Tensor, first: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    check_floats(name, x, first)
    check_shape(name, x, shape, meaning)


def _fill(name: str, kernels: bool, first: Tensor, *arguments: Any) -> None:
    """Runs `forward` or `backward`, by `name`, from the launchers or from the PyTorch code."""
    if not first.is_meta:
        with on_device_of(first) if kernels else without_autocast(first):
            getattr(_launchers() if kernels else plain, name)(first, *arguments)


def _allocate(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, skip: Tensor | None, initial: Tensor | None,
    cu_seqlens: Tensor | None, scale: float, normalize: bool, delta: bool, kernels: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    return allocate_results(q, v, cu_seqlens, delta, kernels)


def allocate_results(
    q: Tensor, v: Tensor, cu_seqlens: Tensor | None, delta: bool, kernels: bool
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Allocates the result, the final states, and what the kernels save of each chunk: its factors, P and T."""
    (batch, length, heads, value_width), sequences = v.shape, count_sequences(cu_seqlens, q)
    wide = torch.float64 if q.dtype == torch.float64 else torch.float32
    results = v.new_empty(v.shape), v.new_empty((sequences, heads, q.shape[3], value_width), dtype=wide)
    if not kernels:
        return *results, None, None, None
    chosen = settings.plan(q, v)
    chunk, dtype = chosen.settings.chunk, chosen.operands
    chunks = (batch * length // chunk + sequences) * heads
    factors = v.new_empty((chunks, settings.FACTORS, chunk), dtype=wide)
    inverses = v.new_empty((chunks, 4 // dtype.itemsize, chunk, chunk), dtype=dtype) if delta else None
    return *results, factors, v.new_empty((chunks, chunk, chunk), dtype=dtype), inverses


def _run(*inputs: Any) -> Values:
    outputs = _allocate(*inputs)
    _fill("forward", inputs[-1], *inputs[:-1], *outputs)
    return outputs


_Gradient = Tensor | None


def _allocate_gradients(
    d_out: Tensor, d_final: Tensor | None,
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, skip: Tensor | None, initial: Tensor | None,
    cu_seqlens: Tensor | None, factors: Tensor | None, scores: Tensor | None, inverses: Tensor | None,
    scale: float, normalize: bool, delta: bool, kernels: bool, wanted: list[bool],
) -> tuple[_Gradient, _Gradient, _Gradient, _Gradient, _Gradient, _Gradient, _Gradient]:  # fmt: skip
    return new_gradients((q, k, v, g, beta, skip, initial), wanted)


def _run_backward(*inputs: Any) -> Values:
    outputs = _allocate_gradients(*inputs)
    _fill("backward", inputs[-2], *inputs[:-2], *outputs)
    return outputs


_forward = Operator("delta_rule", _run, _allocate)
_backward = Operator("delta_rule_backward", _run_backward, _allocate_gradients)


def _save(ctx: Any, inputs: Values, outputs: Values) -> None:
    ctx.options = *inputs[8:], require_grad(inputs[:7])
    ctx.mark_non_differentiable(*(x for x in outputs[2:] if x is not None))
    ctx.save_for_backward(*inputs[:8], *outputs[2:])


def _gradients(ctx: Any, d_out: Tensor | None, d_final: Tensor | None, *_: None) -> Values:
    saved = ctx.saved_tensors
    return _backward(torch.zeros_like(saved[2]) if d_out is None else d_out, d_final, *saved, *ctx.options)


_forward.differentiate(_save, _gradients)
