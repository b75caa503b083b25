"""Launches the attention kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from tigon.ops.attention import kernels
from tigon.ops.attention.band import tigon_attention_backward_band
from tigon.ops.attention.settings import MAX_BAND_WINDOW, Settings, Tile, settings
from tigon.runtime import device as devices
from tigon.runtime.layout import dense_vector, zero
from tigon.runtime.sizes import ceil_div, power_of_two_above, row_tile
from tigon.runtime.tiles import matmul_precision
from tigon.runtime.varlen import with_strides

_MAX_WINDOW = 2**30  # fits 32 bits. Capping at the token count would make a sequence's rounding depend on the batch.


def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, cu_seqlens: Tensor,
    causal: bool, scale: float, window: int | None, softcap: float | None, out: Tensor, lse: Tensor,
) -> None:  # fmt: skip
    if q.shape[0] == 0:
        return
    chosen, shared = _arguments((q, k, v), cu_seqlens, causal, scale, window, softcap)
    programs = _programs(chosen.forward, q, cu_seqlens, q.shape[1])
    _launch(kernels.tigon_attention_forward, programs, chosen.forward, (out, lse, dense_vector(sinks), *shared))


def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, cu_seqlens: Tensor, out: Tensor, lse: Tensor,
    causal: bool, scale: float, window: int | None, softcap: float | None,
    d_q: Tensor | None, d_k: Tensor | None, d_v: Tensor | None, d_sinks: Tensor | None,
) -> None:  # fmt: skip
    heads, tokens = lse.shape
    if tokens == 0:
        return zero(d_sinks)
    chosen, shared = _arguments((d_out, q, k, v), cu_seqlens, causal, scale, window, softcap)
    for_keys = d_k is not None or d_v is not None
    steps = _band_steps(q, chosen, causal, window) if for_keys else None
    statistics = lse.new_empty(lse.shape, dtype=torch.int64) if for_keys and steps is None else None
    bands = [
        None if x is None or steps is None else q.new_empty((heads, steps, tokens, chosen.backward_q.step))
        for x in (d_k, d_v)
    ]
    sink_terms, sinks = (None, None) if d_sinks is None else (lse.new_empty(lse.shape), dense_vector(sinks))
    own = d_q, *bands, steps, statistics, sink_terms, out.contiguous(), lse.contiguous(), sinks
    programs = _programs(chosen.backward_q, q, cu_seqlens, heads)
    _launch(kernels.tigon_attention_backward_q, programs, chosen.backward_q, (*own, *shared))
    if d_sinks is not None and sink_terms is not None:
        d_sinks.copy_(sink_terms.sum(1))
    if steps is not None and chosen.band is not None:
        programs, q_tile = _programs(chosen.band, q, cu_seqlens, 2 * k.shape[1]), chosen.backward_q[:2]
        _launch(tigon_attention_backward_band, programs, chosen.band, (d_k, d_v, *bands, steps, *shared, *q_tile))
    if statistics is None:
        return

    tile, splits, parts = chosen.backward_kv, chosen.splits, k.shape[1] * chosen.splits
    k_sums, v_sums = [x if x is None or splits == 1 else lse.new_empty((tokens, parts, x.shape[2])) for x in (d_k, d_v)]
    apart = tile.apart and d_k is not None and d_v is not None
    programs = _programs(tile, q, cu_seqlens, parts)
    for sums in ((k_sums, None), (None, v_sums)) if apart else ((k_sums, v_sums),):
        _launch(kernels.tigon_attention_backward_kv, programs, tile, (*sums, statistics, *shared), splits, tile.branch)
    for found, total in ((k_sums, d_k), (v_sums, d_v)) if splits > 1 else ():
        if total is not None:
            count, width = tokens * k.shape[1], total.shape[2]
            rows, columns = row_tile(width, 1024, 1024)
            kernels.tigon_attention_sum_splits[(ceil_div(count, rows),)](
                found, total, count, splits, width, rows, columns
            )


def _band_steps(q: Tensor, chosen: Settings, causal: bool, window: int | None) -> int | None:
    """The most steps that a block of queries takes, if dK and dV are to come from stored bands. Else None."""
    if chosen.band is None or not causal or window is None or window > MAX_BAND_WINDOW:
        return None
    steps = ceil_div(window - 1 + chosen.backward_q.block, chosen.backward_q.step)
    # Both bands count, so that freezing k or v does not change how the other's gradient is rounded.
    size = 2 * q.shape[0] * q.shape[1] * steps * chosen.backward_q.step * q.element_size()
    return steps if size <= devices.limits(q.device).max_band_bytes else None


def _programs(tile: Tile, q: Tensor, cu_seqlens: Tensor, heads: int) -> int:
    """The size of the grid. Heads are its fastest index, so that a group finds its keys and values in the cache."""
    return (q.shape[0] // (tile.block * tile.rounds) + cu_seqlens.shape[0] - 1) * tile.rounds * heads


def _launch(function: Any, programs: int, tile: Tile, arguments: tuple[Any, ...], *last: int) -> None:
    cap = {"maxnreg": tile.registers} if tile.registers else {}
    function[(programs,)](
        *arguments, tile.block, tile.step, tile.rounds, *last, num_warps=tile.warps, num_stages=tile.stages, **cap
    )


def _arguments(
    tensors: tuple[Tensor, ...], cu_seqlens: Tensor, causal: bool, scale: float, window: int | None,
    softcap: float | None,
) -> tuple[Settings, list[Any]]:  # fmt: skip
    """The settings, and the arguments that all kernels take. `tensors` end with q, k and v."""
    q, v = tensors[-3], tensors[-1]
    (tokens, heads, width), (_, kv_heads, value_width) = q.shape, v.shape
    found: list[Any] = []
    for x in tensors:
        found += with_strides(x)
    sequences, behind = cu_seqlens.shape[0] - 1, None if window is None else min(window, _MAX_WINDOW) - 1
    found += cu_seqlens.contiguous(), tokens, sequences, (sequences - 1).bit_length()
    found += behind, 0 if causal else behind, scale, softcap
    chosen, constants = _plan(heads, kv_heads, width, value_width, q.element_size(), q.device, devices.changes)
    found += *constants, matmul_precision(q)
    return chosen, found


@functools.lru_cache(256)
def _plan(
    heads: int, kv_heads: int, width: int, value_width: int, element_size: int, device: torch.device, changes: int
) -> tuple[Settings, tuple[int, ...]]:
    """The launch settings and the kernels' constants. `changes` is only a cache key, which `force_limits` advances."""
    group, padded = heads // kv_heads, [max(power_of_two_above(x), 16) for x in (width, value_width)]
    # On Hopper, the assembler of Triton 3.6 can miscompile a kernel whose tiles are swizzled in two ways.
    padded = [max(x, min(max(padded), 64)) for x in padded]
    chosen = settings(padded, element_size, kv_heads, group, devices.limits(device))
    return chosen, (heads, group, width, value_width, *padded)
