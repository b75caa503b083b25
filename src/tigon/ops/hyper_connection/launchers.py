"""The launches of hyper-connections. None of their tiles depends on the count of tokens.

The passes over the streams, where the coefficients' own kernels read only a few numbers a token:

    before the layer    read for the projection; read for the weighted sum
    after it            read and write
    backward of that    read them and their gradient, and write the residual branch's gradient
    backward, last      read for pre's gradient; read them and that branch's gradient, and write the whole gradient
"""

import torch
from torch import Tensor

from tigon.ops.hyper_connection import coefficient_kernels, mixing_kernels, projection_kernels
from tigon.ops.norm.column_sums import sum_columns
from tigon.runtime.device import Limits, limits
from tigon.runtime.layout import dense_vector, zero
from tigon.runtime.sizes import ceil_div, power_of_two_above, row_tile, warps_for

_WAVES = 8  # of programs that each sum a part of the weight's gradient, so that the last wave matters little


def connect(
    x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, returns_x: bool,
    eps: float, iterations: int, sinkhorn_eps: float, pre_eps: float, post_scale: float, post_eps: float,
    collapse: bool,
    h: Tensor | None, pre: Tensor, post: Tensor | None, res: Tensor | None, again: object,
    projected: Tensor, inverse_rms: Tensor,
) -> None:  # fmt: skip
    if not (tokens := inverse_rms.numel()):
        return
    x, device, n, (count, width) = x.contiguous(), limits(x.device), x.shape[-2], weight.shape
    block_m, block_n = device.matmul_tile[0], _padded_count(count)
    block_k = _shrunk(device.matmul_tile[2], block_n > 32)
    chunk = max(device.max_block // 8, 2 * block_k)
    chunks = ceil_div(width, chunk)
    products, squares = pre.new_empty((chunks, tokens, count)), pre.new_empty((chunks, tokens))
    stage_bytes = block_k * (block_m * x.element_size() + block_n * weight.element_size())
    projection_kernels.tigon_hyper_projection[(ceil_div(tokens, block_m), chunks)](
        x, weight.contiguous(), products, squares, tokens, width, count, chunk, block_m, block_n, block_k,
        num_warps=warps_for(block_m * 64, 32, device), num_stages=_stages(stage_bytes, device),
    )  # fmt: skip
    rows, padded, warps = _coefficient_tile(n, device)
    coefficient_kernels.tigon_hyper_coefficients[(ceil_div(tokens, rows),)](
        products, squares, bias.contiguous(), scale.contiguous(), projected, inverse_rms, pre, post, res,
        tokens, width, chunks, eps, sinkhorn_eps, pre_eps, post_scale, post_eps, iterations, count, n, padded, rows,
        num_warps=warps,
    )  # fmt: skip
    if h is not None:
        mix(x, pre.view(tokens, 1, n), None, None, h.view(tokens, 1, -1))


def connect_backward(
    d_h: Tensor | None, d_pre: Tensor | None, d_post: Tensor | None, d_res: Tensor | None, d_residual: Tensor | None,
    x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, pre: Tensor, projected: Tensor, inverse_rms: Tensor,
    iterations: int, sinkhorn_eps: float, post_scale: float,
    x_dtype: object, weight_dtype: object, bias_dtype: object, scale_dtype: object,
    d_x: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None, d_scale: Tensor | None,
) -> None:  # fmt: skip
    if not (tokens := inverse_rms.numel()):
        zero(d_weight, d_bias, d_scale)
        return
    x, d_h, device = x.contiguous(), dense_vector(d_h), limits(x.device)
    pre, (n, channels), (count, width), parts = pre.contiguous(), x.shape[-2:], weight.shape, scale.shape[0]
    if d_h is not None:
        d_pre = pre.new_empty((tokens, 1, n))
        _mix_backward(d_h.view(tokens, 1, channels), x, None, None, None, None, d_pre, None, None, n)

    rows, padded, warps = _coefficient_tile(n, device)
    programs = ceil_div(tokens, rows)
    d_products, shrink = pre.new_empty((tokens, count)), pre.new_empty(tokens)
    bias_sums = None if d_bias is None else pre.new_empty((programs, count))
    scale_sums = None if d_scale is None else pre.new_empty((programs, parts))
    coefficient_kernels.tigon_hyper_coefficients_backward[(programs,)](
        *map(dense_vector, (d_pre, d_post, d_res, projected, inverse_rms, bias, scale)), d_products, shrink,
        bias_sums, scale_sums, tokens, width, sinkhorn_eps, post_scale, iterations, parts, count, n, padded, rows,
        num_warps=warps,
    )  # fmt: skip
    sum_columns(bias_sums, d_bias, None, None, programs, count, device)
    sum_columns(scale_sums, d_scale, None, None, programs, parts, device)
    if d_x is None and d_weight is None:
        return

    # Each tile splits its tokens' d_products into bf16 terms again, so it is wide. With so few tokens, Hopper's wgmma
    # has at most one operand in shared memory; ptxas before 13.1 can miscompile two that are swizzled differently.
    block_m, block_n = 16, _padded_count(count)
    block_k = _shrunk(min(device.max_block // 2 // block_n, 256), x.dtype != torch.bfloat16)
    across = n * ceil_div(channels, block_k)
    workers = max(min(_WAVES * device.processors // across, ceil_div(tokens, block_m)), 1)
    weight_sums = None if d_weight is None else pre.new_empty((workers, count * width))
    stage_bytes = block_m * (3 * block_k * x.element_size() + 4 * block_n)
    projection_kernels.tigon_hyper_projection_backward[(across, workers)](
        d_products, shrink, x, weight.contiguous(), pre, d_h, dense_vector(d_residual), d_x, weight_sums,
        tokens, workers, channels, n, count, block_m, block_n, block_k, min(_stages(stage_bytes, device), 3),
        num_warps=4,
    )  # fmt: skip
    sum_columns(weight_sums, d_weight, None, None, workers, count * width, device, tallest=_WAVES)


def mix(x: Tensor, res: Tensor | None, y: Tensor | None, post: Tensor | None, mixed: Tensor) -> None:
    if not mixed.numel():
        return
    (outputs, channels), device = mixed.shape[-2:], limits(x.device)
    tokens = mixed.numel() // (outputs * channels)
    rows, columns, _, warps = _stream_tile(channels, 16 // x.element_size(), device)
    mixing_kernels.tigon_mix_streams[(ceil_div(tokens, rows) * ceil_div(channels, columns),)](
        x.contiguous(), *_matrices(res), dense_vector(y), dense_vector(post), mixed, tokens, channels,
        x.shape[-2], outputs, rows, columns, num_warps=warps,
    )  # fmt: skip


def mix_backward(
    d_mixed: Tensor, x: Tensor | None, res: Tensor | None, y: Tensor | None, post: Tensor | None,
    x_dtype: object, res_dtype: object, y_dtype: object, post_dtype: object,
    d_x: Tensor | None, d_res: Tensor | None, d_y: Tensor | None, d_post: Tensor | None,
) -> None:  # fmt: skip
    if d_mixed.numel() and any(grad is not None for grad in (d_x, d_res, d_y, d_post)):
        _mix_backward(d_mixed, x, res, y, post, d_x, d_res, d_y, d_post, 0 if res is None else res.shape[-1])


def _mix_backward(
    d_mixed: Tensor, x: Tensor | None, res: Tensor | None, y: Tensor | None, post: Tensor | None,
    d_x: Tensor | None, d_res: Tensor | None, d_y: Tensor | None, d_post: Tensor | None, inputs: int,
) -> None:  # fmt: skip
    (outputs, channels), device = d_mixed.shape[-2:], limits(d_mixed.device)
    tokens = d_mixed.numel() // (outputs * channels)
    # Each coefficient and its gradient take a register, so with many streams a thread takes fewer channels.
    vector = 2 if inputs * outputs > 25 else 16 // d_mixed.element_size()
    rows, columns, vector, warps = _stream_tile(channels, vector, device)
    mixing_kernels.tigon_mix_streams_backward[(ceil_div(tokens, rows),)](
        d_mixed.contiguous(), dense_vector(x), *_matrices(res), dense_vector(y), dense_vector(post),
        d_x, d_res, d_y, d_post, tokens, channels, inputs, outputs, rows, columns, vector, num_warps=warps,
    )  # fmt: skip


def _matrices(res: Tensor | None) -> tuple[Tensor | None, bool]:
    """`res` with dense matrices, and whether they are stored transposed, as in DeepSeek-V4."""
    if res is None or res.is_contiguous() or not res.transpose(-1, -2).is_contiguous():
        return dense_vector(res), False
    return res, True


def _stream_tile(channels: int, vector: int, device: Limits) -> tuple[int, int, int, int]:
    """Rows, columns, a thread's columns, and warps. A thread has the same columns of every stream."""
    elements = min(4 * device.warp_size * vector, device.max_block)
    rows, columns = row_tile(channels, elements, elements)
    return rows, columns, min(vector, columns), warps_for(elements, vector, device)


def _coefficient_tile(n: int, device: Limits) -> tuple[int, int, int]:
    """Tokens, padded streams and warps, so that a thread has one entry of one matrix."""
    padded, elements = power_of_two_above(n), min(256, device.max_block)
    return max(elements // padded**2, 1), padded, warps_for(elements, 1, device)


def _padded_count(count: int) -> int:
    return max(power_of_two_above(count), 16)


def _shrunk(size: int, *reasons: bool) -> int:
    """`size`, halved for each reason that holds, such as more coefficients or more bf16 terms to keep in registers."""
    return max(size >> sum(reasons), 16)


def _stages(stage_bytes: int, device: Limits) -> int:
    """The stages that fit in half of the shared memory. The rest is for the bf16 terms and for changes of layout."""
    return max(min(1 + device.shared_memory // 2 // stage_bytes, 4), 1)
