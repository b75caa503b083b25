"""Attention in PyTorch, for the CPU, float64 and cards with no kernels. It holds the scores of one block at a time."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tigon.ops.attention.reference import visible
from tigon.runtime.device import limits
from tigon.runtime.precision import widen


class _Block(NamedTuple):
    """Queries and the keys that they may see. Both are split evenly among `batch` sequences."""

    queries: slice
    keys: slice
    batch: int
    masked: Tensor | None  # [queries, keys]. None for whole sequences that PyTorch's fused CPU kernel serves.


def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, cu_seqlens: Tensor, max_seqlen: int,
    causal: bool, scale: float, window: int | None, softcap: float | None, out: Tensor, lse: Tensor,
) -> None:  # fmt: skip
    for block in _blocks(q, v, cu_seqlens, max_seqlen, causal, window, softcap):
        if block.masked is None:
            inputs = (_batched(x, block) for x in (q, k, v))
            found, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, causal, scale=scale)
            found, sums = _unbatched(found), _unbatched(sums)
        else:
            keys, values = (_grouped(x[block.keys], k) for x in (k, v))
            scores = _scores(_grouped(q[block.queries], k), keys, scale, softcap)
            peak = _mask(scores, block.masked).amax(-1, keepdim=True)
            total = scores.sub_(peak).exp_().sum(-1, keepdim=True)
            found = _ungrouped((scores @ values).div_(total), q.shape[1])
            sums = _ungrouped(total.log_().add_(peak), q.shape[1])[..., 0]
        if sinks is not None:  # a sink only enlarges the softmax's denominator
            with_sinks = torch.logaddexp(sums, sinks.to(sums.dtype))
            found, sums = found * (sums - with_sinks).exp_()[..., None], with_sinks
        out[block.queries], lse[:, block.queries] = found, sums.T


def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, cu_seqlens: Tensor, out: Tensor, lse: Tensor,
    max_seqlen: int, causal: bool, scale: float, window: int | None, softcap: float | None,
    d_q: Tensor | None, d_k: Tensor | None, d_v: Tensor | None, d_sinks: Tensor | None,
) -> None:  # fmt: skip
    if sinks is not None and d_sinks is not None:
        delta = (widen(d_out) * out).sum(-1).T
        d_sinks.copy_(-((sinks.to(lse.dtype)[:, None] - lse).exp_() * delta).sum(-1))
    if d_q is None and d_k is None and d_v is None:
        return
    k_sum, v_sum = (None if x is None else torch.zeros_like(x, dtype=lse.dtype) for x in (d_k, d_v))
    for block in _blocks(q, v, cu_seqlens, max_seqlen, causal, window, softcap):
        if block.masked is None:
            inputs = (_batched(x, block) for x in (d_out, q, k, v, out, lse.T))
            fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
            for target, found in zip((d_q, k_sum, v_sum), fused(*inputs, 0.0, causal, scale=scale), strict=True):
                if target is not None:
                    target[block.queries] = _unbatched(found)
            continue
        upstream, queries, result, sums = (_grouped(x[block.queries], k) for x in (d_out, q, out, lse.T[..., None]))
        keys, values = (_grouped(x[block.keys], k) for x in (k, v))
        scores = _scores(queries, keys, scale, softcap)
        slope = scale if softcap is None else scale * (1 - (scores / softcap).square_())
        weights = _mask(scores, block.masked).sub_(sums).exp_()
        if v_sum is not None:
            v_sum[block.keys] += (weights.mT @ upstream).transpose(0, 1)
        if d_q is None and k_sum is None:
            continue
        d_scores = (upstream @ values.mT).sub_((upstream * result).sum(-1, keepdim=True)).mul_(weights).mul_(slope)
        if d_q is not None:
            d_q[block.queries] = _ungrouped(d_scores @ keys, q.shape[1])
        if k_sum is not None:
            k_sum[block.keys] += (d_scores.mT @ queries).transpose(0, 1)
    for target, total in ((d_k, k_sum), (d_v, v_sum)):
        if target is not None and total is not None:
            target.copy_(total)


def _blocks(
    q: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int, causal: bool, window: int | None, softcap: float | None
) -> Iterator[_Block]:
    if not q.is_cpu:
        yield from _blocks_without_waiting(q, cu_seqlens, max_seqlen, causal, window)
        return
    start, fusable = 0, softcap is None and q.shape[2] == v.shape[2]
    for length, run in itertools.groupby(filter(None, cu_seqlens.diff().tolist())):
        stop = start + length * (batch := len(list(run)))
        if fusable and (window is None or window >= length):
            yield _Block(slice(start, stop), slice(start, stop), batch, None)
        else:
            for first in range(start, stop, length):
                yield from _bands(q, first, first + length, causal, min(window or length, length))
        start = stop


def _blocks_without_waiting(
    q: Tensor, cu_seqlens: Tensor, max_seqlen: int, causal: bool, window: int | None
) -> Iterator[_Block]:
    """Blocks that need no read of the bounds on the host. Each takes all keys in reach, and masks other sequences'."""
    position = torch.arange(len(q), device=q.device, dtype=cu_seqlens.dtype)
    sequence = torch.searchsorted(cu_seqlens.contiguous(), position, right=True)
    for block in _bands(q, 0, len(q), causal, min(window or max_seqlen, max_seqlen)):
        others = sequence[block.queries, None] != sequence[block.keys]
        yield block._replace(masked=others if block.masked is None else others | block.masked)


def _bands(q: Tensor, start: int, stop: int, causal: bool, window: int) -> Iterator[_Block]:
    """Blocks of the queries from `start` to `stop`, each with the keys in its window."""
    rows = limits(q.device).matmul_tile[0]
    for first in range(start, stop, rows):
        last = min(first + rows, stop)
        low, high = max(first - window + 1, start), last if causal else min(last + window - 1, stop)
        distance = torch.arange(first, last, device=q.device)[:, None] - torch.arange(low, high, device=q.device)
        yield _Block(slice(first, last), slice(low, high), 1, ~visible(distance, causal, window))


def _scores(queries: Tensor, keys: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = queries @ keys.mT
    return scores.mul_(scale) if softcap is None else scores.mul_(scale / softcap).tanh_().mul_(softcap)


def _mask(scores: Tensor, masked: Tensor) -> Tensor:
    scores.unflatten(1, (-1, len(masked))).masked_fill_(masked, -torch.inf)
    return scores


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    """[tokens, heads, width] as [kv_heads, group * tokens, width], in fp32 or wider."""
    return widen(x).transpose(0, 1).reshape(k.shape[1], -1, x.shape[2])


def _ungrouped(x: Tensor, heads: int) -> Tensor:
    return x.reshape(heads, -1, x.shape[2]).transpose(0, 1)


def _batched(x: Tensor, block: _Block) -> Tensor:
    """The block's [tokens, heads, ...] as [batch, heads, length, ...]. The fused kernel needs dense, distinct rows."""
    x = x[block.queries]
    if x.stride(-1) != 1 or x.stride(0) < x.shape[-1]:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.unflatten(0, (block.batch, -1)).transpose(1, 2)


def _unbatched(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)
