"""Computes pre, post and res from the projection's sums, and their backward.

A tile is [tokens, rows, streams], where only res has more than one row.

With z = x @ weight.T, the inverse rms r and p = z * r, the logits are p * scale + bias. Backward gives d_z = d_p * r,
and the factor by which x itself enters its gradient through the norm: -r^2 * sum(d_p * p) / width.
"""

import triton
import triton.language as tl

from tigon.runtime.launch import kernel
from tigon.runtime.triton_utils import exp, load_or, span


@triton.jit
def _entries(PART: tl.constexpr, N: tl.constexpr, PADDED: tl.constexpr):
    """The positions within pre, post or res, and which of them exist."""
    row, column = tl.arange(0, PADDED if PART == 2 else 1)[None, :, None], tl.arange(0, PADDED)[None, None, :]
    return row * N + column, (row < N) & (column < N)


@triton.jit
def _softmax(logits, exists):
    logits = tl.where(exists, logits, float("-inf"))
    weights = exp(logits - tl.max(logits, 2, keep_dims=True))
    return tl.where(exists, weights / tl.sum(weights, 2, keep_dims=True), 0.0)


@triton.jit
def _normalize(res, exists, eps, AXIS: tl.constexpr):
    total = tl.sum(res, AXIS, keep_dims=True) + eps
    return tl.where(exists, res / total, 0.0), total


@kernel(do_not_specialize=["tokens"])
def tigon_hyper_coefficients(
    products, squares, bias, scale, projected, inverse_rms, pre, post, res, tokens, width, chunks,
    eps, sinkhorn_eps, pre_eps, post_scale, post_eps, iterations,
    COUNT: tl.constexpr, N: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    token = span(tl.program_id(0), ROWS)[:, None, None]
    live = token < tokens
    inverse = tl.rsqrt(_sum_chunks(squares, token, 0, live, tokens, chunks, 1) / width + eps)
    tl.store(inverse_rms + token, inverse, live)
    given = products, bias, scale, projected, inverse, token, tokens, chunks

    logits, at, exists = _project(given, 0, COUNT, N, PADDED)
    tl.store(pre + token * N + at, tl.sigmoid(logits) + pre_eps, live & exists)
    if post is not None:
        logits, at, exists = _project(given, 1, COUNT, N, PADDED)
        tl.store(post + token * N + at, post_scale * tl.sigmoid(logits) + post_eps, live & exists)
    if res is not None:
        square, entry, inside = _project(given, 2, COUNT, N, PADDED)
        square, _ = _normalize(tl.where(inside, _softmax(square, inside) + sinkhorn_eps, 0.0), inside, sinkhorn_eps, 1)
        for _iteration in range(1, iterations):
            square = _normalize(_normalize(square, inside, sinkhorn_eps, 2)[0], inside, sinkhorn_eps, 1)[0]
        tl.store(res + token * (N * N) + entry, square, live & inside)


@triton.jit
def _sum_chunks(sums, token, at, mask, tokens, chunks, COUNT: tl.constexpr):
    total = tl.zeros(mask.shape, tl.float32)
    for chunk in range(chunks):
        total += tl.load(sums + (tl.cast(chunk, tl.int64) * tokens + token) * COUNT + at, mask, 0.0)
    return total


@triton.jit
def _project(given, PART: tl.constexpr, COUNT: tl.constexpr, N: tl.constexpr, PADDED: tl.constexpr):
    """Saves one part of p. Returns its logits and its `_entries`."""
    products, bias, scale, projected, inverse, token, tokens, chunks = given
    at, exists = _entries(PART, N, PADDED)
    mask = (token < tokens) & exists
    p = _sum_chunks(products, token, PART * N + at, mask, tokens, chunks, COUNT) * inverse
    tl.store(projected + token * COUNT + PART * N + at, p, mask)
    return p * tl.load(scale + PART).to(tl.float32) + load_or(0.0, bias, PART * N + at, exists), at, exists


@triton.jit
def _through_sinkhorn(d_res, logits, exists, eps, ITERATIONS: tl.constexpr):
    """The backward of Sinkhorn. It recomputes the steps, keeps them in registers, and goes back through them."""
    softmax = _softmax(logits, exists)
    res = tl.where(exists, softmax + eps, 0.0)
    steps = ()
    for step in tl.static_range(2 * ITERATIONS - 1):
        res, total = _normalize(res, exists, eps, 1 + step % 2)
        steps += ((res, total),)  # type: ignore[assignment]
    for step in tl.static_range(2 * ITERATIONS - 2, -1, -1):
        res, total = steps[step]
        d_res = tl.where(exists, (d_res - tl.sum(d_res * res, 1 + step % 2, keep_dims=True)) / total, 0.0)
    return softmax * (d_res - tl.sum(d_res * softmax, 2, keep_dims=True))


@kernel(do_not_specialize=["tokens"])
def tigon_hyper_coefficients_backward(
    d_pre, d_post, d_res, projected, inverse_rms, bias, scale, d_products, shrink, bias_sums, scale_sums,
    tokens, width, sinkhorn_eps, post_scale, ITERATIONS: tl.constexpr, PARTS: tl.constexpr,
    COUNT: tl.constexpr, N: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    token = span(program, ROWS)[:, None, None]
    inverse = tl.load(inverse_rms + token, token < tokens, 0.0)
    along = tl.zeros((ROWS, 1, 1), tl.float32)  # sum(d_p * p)
    for part in tl.static_range(PARTS):
        at, exists = _entries(part, N, PADDED)
        mask, factor = (token < tokens) & exists, tl.load(scale + part).to(tl.float32)
        p = tl.load(projected + token * COUNT + part * N + at, mask, 0.0)
        logits = p * factor + load_or(0.0, bias, part * N + at, exists)
        if part == 2:
            d_logits = load_or(tl.zeros_like(p), d_res, token * (N * N) + at, mask)
            d_logits = _through_sinkhorn(d_logits, logits, exists, sinkhorn_eps, ITERATIONS)
        elif part == 1:
            d_logits = load_or(0.0, d_post, token * N + at, mask) * post_scale * _sigmoid_slope(logits)
        else:
            d_logits = load_or(0.0, d_pre, token * N + at, mask) * _sigmoid_slope(logits)
        d_logits = tl.where(mask, d_logits, 0.0)
        tl.store(d_products + token * COUNT + part * N + at, d_logits * factor * inverse, mask)
        d_factor = tl.sum(tl.sum(d_logits * p, 2, keep_dims=True), 1, keep_dims=True)
        along += d_factor * factor
        if bias_sums is not None:
            tl.store(bias_sums + program * COUNT + part * N + at, tl.sum(d_logits, 0, keep_dims=True), exists)
        if scale_sums is not None:
            tl.store(scale_sums + program * PARTS + part, tl.sum(d_factor))
    tl.store(shrink + token, along / width * inverse * inverse, token < tokens)


@triton.jit
def _sigmoid_slope(x):
    return tl.sigmoid(x) * tl.sigmoid(-x)
