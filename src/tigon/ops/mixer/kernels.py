"""Launches a mixer's convolution and scan, and has the kernels for the gates between them:

step = clamp(softplus(a + dt_bias))        g = -exp(A_log) * step        beta = max_beta * sigmoid(b), or the step
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.causal_conv import kernels as convolution
from tigon.ops.delta_rule import launchers as scan
from tigon.ops.mixer.reference import Form, as_heads, scan_options
from tigon.ops.norm.column_sums import sum_columns
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import strided_rows, zero
from tigon.runtime.sequences import bounds_for_kernels
from tigon.runtime.sizes import ceil_div, row_tile
from tigon.runtime.triton_utils import exp, load_tile, store_tile, tile_positions

_TILE = 512  # gates of a program


def forward(
    x: Tensor, a: Tensor, b: Tensor | None, weight: Tensor, bias: Tensor | None, A_log: Tensor, dt_bias: Tensor,
    D: Tensor | None, cu_seqlens: Tensor | None,
    key_heads: int, width: int, min_step: float, max_step: float, max_beta: float, keep: bool,
    out: Tensor, final: Tensor, factors: Tensor, scores: Tensor, inverses: Tensor | None, mixed: Tensor | None,
) -> None:  # fmt: skip
    if not x.numel():
        return zero(final)
    form, delta = Form(key_heads, width, min_step, max_step, max_beta), b is not None
    bounds, mixed = bounds_for_kernels(cu_seqlens, x)[0], x.new_empty(x.shape) if mixed is None else mixed
    convolution.forward(x, weight, bias, bounds, True, mixed)
    g, beta = _like_gates(a), _like_gates(a)
    down, across, arguments = _plan(a, b, A_log, dt_bias, form)
    tigon_mixer_gates_forward[(down * across,)](g, beta, *arguments)
    scan.forward(
        *as_heads(mixed, a.shape[2], form, delta), g, beta, D, None, bounds, *scan_options(form, delta),
        out, final, factors, scores, inverses,
    )  # fmt: skip


def backward(
    d_out: Tensor, d_final: Tensor | None,
    x: Tensor, a: Tensor, b: Tensor | None, weight: Tensor, bias: Tensor | None, A_log: Tensor, dt_bias: Tensor,
    D: Tensor | None, cu_seqlens: Tensor | None,
    factors: Tensor, scores: Tensor, inverses: Tensor | None, mixed: Tensor | None,
    key_heads: int, width: int, min_step: float, max_step: float, max_beta: float, wanted: list[bool],
    d_x: Tensor | None, d_a: Tensor | None, d_b: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None,
    d_A_log: Tensor | None, d_dt_bias: Tensor | None, d_D: Tensor | None,
) -> None:  # fmt: skip
    if not x.numel():
        return zero(d_weight, d_bias, d_A_log, d_dt_bias, d_D)
    form, delta, heads = Form(key_heads, width, min_step, max_step, max_beta), b is not None, a.shape[2]
    bounds = bounds_for_kernels(cu_seqlens, x)[0]
    if mixed is None:
        convolution.forward(x, weight, bias, bounds, True, mixed := x.new_empty(x.shape))
    d_mixed = x.new_empty(x.shape) if _any(d_x, d_weight, d_bias) else None
    d_q, d_k, d_v = (None, None, None) if d_mixed is None else as_heads(d_mixed, heads, form, delta)
    d_g, d_beta = (_like_gates(a), _like_gates(a)) if _any(d_a, d_b, d_A_log, d_dt_bias) else (None, None)
    scan.gradients(
        d_out, d_final, *as_heads(mixed, heads, form, delta), D, None, bounds, factors, scores, inverses, delta, delta,
        d_q, d_k, d_v, d_g, d_beta, d_D, None,
    )  # fmt: skip
    if d_mixed is not None:
        convolution.backward(d_mixed, x, weight, bias, bounds, True, None, None, None, d_x, d_weight, d_bias)
    if d_g is not None:
        down, across, arguments = _plan(a, b, A_log, dt_bias, form)
        A_sums, bias_sums = (None if total is None else d_g.new_empty(down, heads) for total in (d_A_log, d_dt_bias))
        tigon_mixer_gates_backward[(down * across,)](d_a, d_b, A_sums, bias_sums, d_g, d_beta, *arguments)
        sum_columns(A_sums, d_A_log, bias_sums, d_dt_bias, down, heads, limits(x.device))


def _any(*gradients: Tensor | None) -> bool:
    return any(x is not None for x in gradients)


def _like_gates(a: Tensor) -> Tensor:
    return a.new_empty(a.shape, dtype=torch.float32)


def _plan(a: Tensor, b: Tensor | None, A_log: Tensor, dt_bias: Tensor, form: Form) -> tuple[int, int, tuple[Any, ...]]:
    """The tiles along the tokens and across the heads, and the arguments of both kernels."""
    (batch, length, heads), elements = a.shape, min(limits(a.device).max_block, _TILE)
    rows, columns = row_tile(heads, elements, elements)
    tensors = *strided_rows(a), *strided_rows(b), A_log.contiguous(), dt_bias.contiguous()
    numbers = float(form.min_step), float(form.max_step), float(form.max_beta), batch * length, heads, rows, columns
    return ceil_div(batch * length, rows), ceil_div(heads, columns), (*tensors, *numbers)


@kernel(do_not_specialize=["tokens"])
def tigon_mixer_gates_forward(
    g, beta, a, a_stride, b, b_stride, A_log, dt_bias, min_step, max_step, max_beta, tokens, heads,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, head, mask = tile_positions(tokens, heads, ROWS, COLUMNS)
    step, _ = _step(load_tile(a, a_stride, row, head, mask) + _per_head(dt_bias, head, heads), min_step, max_step)
    store_tile(g, heads, row, head, -exp(_per_head(A_log, head, heads)) * step, mask)
    if b is None:
        store_tile(beta, heads, row, head, step, mask)
    else:
        store_tile(beta, heads, row, head, max_beta / (1 + exp(-load_tile(b, b_stride, row, head, mask))), mask)


@kernel(do_not_specialize=["tokens"])
def tigon_mixer_gates_backward(
    d_a, d_b, A_sums, bias_sums, d_g, d_beta,
    a, a_stride, b, b_stride, A_log, dt_bias, min_step, max_step, max_beta, tokens, heads,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each of the sums has a row for each tile of tokens."""
    row, head, mask = tile_positions(tokens, heads, ROWS, COLUMNS)
    step, slope = _step(load_tile(a, a_stride, row, head, mask) + _per_head(dt_bias, head, heads), min_step, max_step)
    through_g = -exp(_per_head(A_log, head, heads)) * load_tile(d_g, heads, row, head, mask)
    upstream = load_tile(d_beta, heads, row, head, mask)
    d_input = (through_g + upstream if b is None else through_g) * slope
    if d_a is not None:
        store_tile(d_a, heads, row, head, d_input, mask)
    if d_b is not None:
        small = exp(-tl.abs(load_tile(b, b_stride, row, head, mask)))  # the sigmoid's slope is even
        store_tile(d_b, heads, row, head, upstream * max_beta * small / ((1 + small) * (1 + small)), mask)
    own = (tl.program_id(0) // tl.cdiv(heads, COLUMNS)).to(tl.int64) * heads + head
    if A_sums is not None:
        tl.store(A_sums + own, tl.sum(through_g * step, 0), head < heads)
    if bias_sums is not None:
        tl.store(bias_sums + own, tl.sum(d_input, 0), head < heads)


@triton.jit
def _per_head(parameter, head, heads):
    return tl.load(parameter + head, head < heads, 0.0).to(tl.float32)[None, :]


@triton.jit
def _step(z, min_step, max_step):
    """The clamped softplus and its derivative. NaN stays NaN."""
    small = exp(-tl.abs(z))
    rounded = 1 + small
    # log(1 + small), with the rounding of the sum divided out. A step of 1e-4 would else keep three digits.
    tail = tl.log(rounded) * (small / tl.where(rounded == 1, 1.0, rounded - 1))
    step = tl.where(z < 0, 0.0, z) + tl.where(rounded == 1, small, tail)
    slope = tl.where((step < min_step) | (step > max_step), 0.0, tl.where(z < 0, small, 1.0) / rounded)
    return tl.where(step < min_step, min_step, tl.where(step > max_step, max_step, step)), slope
