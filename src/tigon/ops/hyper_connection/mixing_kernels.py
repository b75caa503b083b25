"""Mixes each token's streams: `mixed[o] = sum over i of res[o, i] * x[i] + post[o] * y`.

A stream is a tile of its own, in a tuple. So no axis is padded, and a thread needs no other's values.
"""

import triton
import triton.language as tl

from tigon.runtime.launch import kernel
from tigon.runtime.triton_utils import load_tile, span, store_tile, tile_positions


@triton.jit
def _load_streams(x, token, column, mask, channels, STREAMS: tl.constexpr):
    streams = ()
    for i in tl.static_range(STREAMS):
        streams += (load_tile(x, channels, token * STREAMS + i, column, mask),)  # type: ignore[assignment]
    return streams


@triton.jit
def _load_coefficients(matrices, token, tokens, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr):
    """A [tokens, 1] tile for each entry, in reading order."""
    entries = ()
    for o in tl.static_range(HEIGHT):
        for i in tl.static_range(WIDTH):
            at = token[:, None] * (HEIGHT * WIDTH) + (i * HEIGHT + o if TRANSPOSED else o * WIDTH + i)
            entries += (tl.load(matrices + at, token[:, None] < tokens, 0.0).to(tl.float32),)  # type: ignore[assignment]
    return entries


@kernel(do_not_specialize=["tokens"])
def tigon_mix_streams(
    x, res, TRANSPOSED: tl.constexpr, y, post, mixed, tokens, channels,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, column, mask = tile_positions(tokens, channels, ROWS, COLUMNS)
    streams = _load_streams(x, token, column, mask, channels, INPUTS)
    if res is not None:
        weights = _load_coefficients(res, token, tokens, OUTPUTS, INPUTS, TRANSPOSED)
    if y is not None:
        update = load_tile(y, channels, token, column, mask)
        gates = _load_coefficients(post, token, tokens, OUTPUTS, 1, False)
    for o in tl.static_range(OUTPUTS):
        if res is None:
            total = streams[o]
        else:
            total = weights[o * INPUTS] * streams[0]
            for i in tl.static_range(1, INPUTS):
                total += weights[o * INPUTS + i] * streams[i]
        if y is not None:
            total += gates[o] * update
        store_tile(mixed, channels, token * OUTPUTS + o, column, total, mask)


@triton.jit
def _zeros(COUNT: tl.constexpr, ROWS: tl.constexpr, THREADS: tl.constexpr):
    sums = ()
    for _ in tl.static_range(COUNT):
        sums += (tl.zeros((ROWS, THREADS), tl.float32),)  # type: ignore[assignment]
    return sums


@triton.jit
def _add_products(sums, left, right, VECTOR: tl.constexpr):
    """Adds each pair of streams' products to `sums`. Each thread sums only its own columns until the last block."""
    grown = ()
    for o in tl.static_range(len(left)):
        for i in tl.static_range(len(right)):
            terms = tl.reshape(left[o] * right[i], (left[o].shape[0], left[o].shape[1] // VECTOR, VECTOR))
            grown += (sums[o * len(right) + i] + tl.sum(terms, 2),)  # type: ignore[assignment]
    return grown


@triton.jit
def _store_sums(matrices, sums, token, tokens):
    for at in tl.static_range(len(sums)):
        tl.store(matrices + token * len(sums) + at, tl.sum(sums[at], 1).to(matrices.dtype.element_ty), token < tokens)


@triton.jit
def _store_inputs(d_x, weights, upstream, token, column, mask, channels, INPUTS: tl.constexpr):
    """Stores the inputs' gradients: the upstream streams, mixed by the transposed coefficients."""
    for i in tl.static_range(INPUTS):
        total = weights[i] * upstream[0]
        for o in tl.static_range(1, len(upstream)):
            total += weights[o * INPUTS + i] * upstream[o]
        store_tile(d_x, channels, token * INPUTS + i, column, total, mask)


@kernel(do_not_specialize=["tokens"])
def tigon_mix_streams_backward(
    d_mixed, x, res, TRANSPOSED: tl.constexpr, y, post, d_x, d_res, d_y, d_post, tokens, channels,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    token = span(tl.program_id(0), ROWS)
    if d_x is not None:
        weights = _load_coefficients(res, token, tokens, OUTPUTS, INPUTS, TRANSPOSED)
    if d_y is not None:
        gates = _load_coefficients(post, token, tokens, OUTPUTS, 1, False)
    if d_res is not None:
        res_sums = _zeros(OUTPUTS * INPUTS, ROWS, COLUMNS // VECTOR)
    if d_post is not None:
        post_sums = _zeros(OUTPUTS, ROWS, COLUMNS // VECTOR)
    for start in tl.range(0, channels, COLUMNS, num_stages=2):
        column = start + tl.arange(0, COLUMNS)
        mask = (token < tokens)[:, None] & (column < channels)
        upstream = _load_streams(d_mixed, token, column, mask, channels, OUTPUTS)
        if d_res is not None:
            res_sums = _add_products(
                res_sums, upstream, _load_streams(x, token, column, mask, channels, INPUTS), VECTOR
            )
        if d_post is not None:
            post_sums = _add_products(post_sums, upstream, _load_streams(y, token, column, mask, channels, 1), VECTOR)
        if d_x is not None:
            _store_inputs(d_x, weights, upstream, token, column, mask, channels, INPUTS)
        if d_y is not None:
            _store_inputs(d_y, gates, upstream, token, column, mask, channels, 1)
    if d_res is not None:
        _store_sums(d_res, res_sums, token, tokens)
    if d_post is not None:
        _store_sums(d_post, post_sums, token, tokens)
