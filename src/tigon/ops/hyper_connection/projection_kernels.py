"""The projection of the streams, with their norm's sums in the same pass.

Models keep this weight in fp32 beside 16-bit streams. So the matmuls split each operand into bf16 terms, which gives
fp32's accuracy on the matrix units, with no fp32 copy of the streams.
"""

import triton
import triton.language as tl

from tigon.runtime.launch import kernel
from tigon.runtime.triton_utils import load_tile, span, store_tile


@triton.jit
def _terms(x):
    """bf16 tiles whose sum is `x`, each at most 2^-8 of the one before."""
    terms = (x.to(tl.bfloat16),)
    if x.dtype != tl.bfloat16:
        rest = x.to(tl.float32) - terms[0].to(tl.float32)
        terms += (rest.to(tl.bfloat16),)
        if x.dtype == tl.float32:
            terms += ((rest - terms[1].to(tl.float32)).to(tl.bfloat16),)
    return terms


@triton.jit
def _dot(left, right, ORDERS: tl.constexpr):
    """The matmul of two tuples of `_terms`, accurate to 8 bits for each order. The smallest products come first."""
    total = tl.zeros((left[0].shape[0], right[0].shape[1]), tl.float32)
    for order in tl.static_range(ORDERS - 1, -1, -1):
        for i in tl.static_range(len(left)):
            if i <= order and order - i < len(right):
                total = tl.dot(left[i], right[order - i], total)
    return total


@kernel(do_not_specialize=["tokens"])
def tigon_hyper_projection(
    x, weight, products, squares, tokens, width, COUNT: tl.constexpr, CHUNK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One chunk's part of `x @ weight.T` and of the squares' sum. Whole rows would leave most processors idle."""
    token, chunk, output = span(tl.program_id(0), BLOCK_M), tl.program_id(1).to(tl.int64), span(0, BLOCK_N)
    total, square = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for start in range(0, tl.minimum(CHUNK, width - tl.program_id(1) * CHUNK), BLOCK_K):
        column = chunk * CHUNK + start + tl.arange(0, BLOCK_K)
        values = tl.load(x + token[:, None] * width + column, (token < tokens)[:, None] & (column < width), 0.0)
        weights = tl.load(weight + output * width + column[:, None], (output < COUNT) & (column < width)[:, None], 0.0)
        total += _dot(_terms(values), _terms(weights), 3)
        square += values.to(tl.float32) * values.to(tl.float32)
    row = chunk * tokens + token
    store_tile(products, COUNT, row, output, total, (token < tokens)[:, None] & (output < COUNT))
    tl.store(squares + row, tl.sum(square, 1), token < tokens)


@kernel(do_not_specialize=["tokens", "workers"])
def tigon_hyper_projection_backward(
    d_products, shrink, x, weight, pre, d_h, d_residual, d_x, weight_sums, tokens, workers, channels,
    N: tl.constexpr, COUNT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """A program keeps a block of one stream's columns of the weight and of its gradient, and loops over the tokens.

    d_x = d_products @ weight - shrink * x + pre * d_h + d_residual        d_weight = d_products.T @ x
    """
    stream, worker = tl.program_id(0) % N, tl.program_id(1)  # neighbours share a tile of d_h in the cache
    column, output = tl.program_id(0) // N * BLOCK_K + tl.arange(0, BLOCK_K), span(0, BLOCK_N)
    of_weight = (output < COUNT)[:, None] & (column < channels)
    weights = _terms(tl.load(weight + (output[:, None] * N + stream) * channels + column, of_weight, 0.0))
    d_weight = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for block in tl.range(worker, tl.cdiv(tokens, BLOCK_M), workers, num_stages=STAGES):
        token = span(block, BLOCK_M)
        live, row = (token < tokens)[:, None], token * N + stream
        mask = live & (column < channels)
        upstream = _terms(load_tile(d_products, COUNT, token, output, live & (output < COUNT)))
        values = tl.load(x + row[:, None] * channels + column, mask, 0.0)
        if weight_sums is not None:
            d_weight += _dot((tl.trans(upstream[0]), tl.trans(upstream[1]), tl.trans(upstream[2])), _terms(values), 3)
        if d_x is not None:
            total = _dot(upstream, weights, 3 if values.dtype == tl.float32 else 2)
            total -= tl.load(shrink + token[:, None], live, 0.0) * values.to(tl.float32)
            if d_h is not None:
                total += tl.load(pre + row[:, None], live, 0.0) * load_tile(d_h, channels, token, column, mask)
            if d_residual is not None:
                total += load_tile(d_residual, channels, row, column, mask)
            store_tile(d_x, channels, row, column, total, mask)
    if weight_sums is not None:
        store_tile(weight_sums, channels, (worker * COUNT + output) * N + stream, column, d_weight, of_weight)
