"""The gated delta rule and Mamba-2's scan, in plain PyTorch.

`recurrence` is the definition, token by token. The others are the same function by chunks, in the notation of
`kernels.py`. The ops are tested against those, since their large matmuls run in the inputs' dtype, and their
autograd graph stays small enough for a long sequence.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tigon.ops.delta_rule.chunks import CHUNK, Chunks
from tigon.runtime.precision import matmul_dtype, widen, without_autocast

EPS = 1e-6  # under the root of a norm


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, scale: float | None = None, normalize_qk: bool = False,
    initial_state: Tensor | None = None, cu_seqlens: Tensor | None = None, delta: bool = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (batch, length, heads, value_width), width = v.shape, q.shape[3]
    bounds = [row * length for row in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    queries, keys = (_per_value_head(x, heads, normalize_qk) for x in (q, k))
    queries = queries * (width**-0.5 if scale is None else scale)
    tokens = list(zip(*(widen(x).flatten(0, 1).unbind() for x in (queries, keys, v, g, beta)), strict=True))
    results, finals = [], []
    for sequence, (start, stop) in enumerate(itertools.pairwise(bounds)):
        state = keys.new_zeros(heads, width, value_width) if initial_state is None else widen(initial_state[sequence])
        for query, key, value, gate, rate in tokens[start:stop]:
            state = state * gate.exp()[:, None, None]
            update = value - (key[..., None] * state).sum(1) if delta else value
            state = state + key[..., None] * (rate[:, None] * update)[:, None]
            results.append((query[..., None] * state).sum(1))
        finals.append(state)
    return torch.stack(results).view(v.shape).to(v.dtype), torch.stack(finals)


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
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return by_chunks(q, k, v, g, beta, None, initial_state, cu_seqlens, scale, normalize_qk, True)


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
    return as_mamba2(by_chunks, x, dt, A, B, C, D, initial_state, cu_seqlens)


def as_mamba2(
    scan: Callable[..., tuple[Tensor, Tensor]], x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor | None, initial_state: Tensor | None, cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Runs Mamba-2 on a delta-rule `scan`: q = C, k = B, v = x, beta = dt and g = dt * A. The state is transposed."""
    dt, initial = widen(dt), None if initial_state is None else initial_state.mT
    out, final = scan(C, B, x, dt * A, dt, D, initial, cu_seqlens, 1.0, False, False)
    return out, final.mT


def by_chunks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, skip: Tensor | None, initial: Tensor | None,
    cu_seqlens: Tensor | None, scale: float, normalize: bool, delta: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    dtype, chunks = matmul_dtype(q), Chunks(q, cu_seqlens)
    with without_autocast(q):
        v = widen(v.to(dtype))
        c = chunked(chunks, q.to(dtype), k.to(dtype), v, g, beta, initial, normalize, delta)
        within = _matmul(c.q @ c.k.mT * c.decays, c.updates, dtype)
        out = chunks.join(c.read * _matmul(c.q, c.states, dtype) + within) * scale
        return (out if skip is None else out + skip[:, None] * v).to(dtype), c.final


class Chunked(NamedTuple):
    """The values of every chunk. The shapes of all but `final` start with [rows, slots, heads]."""

    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor  # [CHUNK, 1], as are the next two
    read: Tensor  # exp(G)
    write: Tensor  # exp(G_end - G)
    decays: Tensor  # D
    inverses: Tensor | None  # T
    states: Tensor  # S
    updates: Tensor  # U
    final: Tensor


def chunked(
    chunks: Chunks, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor | None, normalize: bool,
    delta: bool,
) -> Chunked:  # fmt: skip
    """Scans the chunks. Matmuls with a state are in the dtype of q, and results in that of v: fp32 or wider."""
    dtype, heads = q.dtype, v.shape[2]
    initial = v.new_zeros(chunks.sequences, heads, q.shape[3], v.shape[3]) if initial is None else initial.to(v.dtype)
    q, k = (_rounded(_per_value_head(x, heads, normalize), dtype) for x in (q, k))
    q, k, v, g, beta = (chunks.split(x.to(v.dtype)) for x in (q, k, v, g[..., None], beta[..., None]))
    # Each G_i - G_j is a sum of its own, since a difference would lose a gentle decay that follows a steep one.
    decays = g.expand(*g.shape[:-1], CHUNK).tril(-1).cumsum(-2).exp().tril()
    read, write = g.cumsum(-2).exp(), decays[..., -1:, :].mT
    inverses = None
    if delta:
        identity = torch.eye(CHUNK, dtype=v.dtype, device=v.device)
        lower = (beta * (k @ k.mT) * decays).tril(-1)
        inverses = torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)

    def step(
        state: Tensor, k: Tensor, v: Tensor, beta: Tensor, read: Tensor, write: Tensor, inverse: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        update = beta * v
        if inverse is not None:
            update = inverse @ _rounded(update - beta * read * _matmul(k, state, dtype), dtype)
        return read[..., -1:, :] * state + _matmul(k.mT, write * update, dtype), update

    inputs = [x for x in (k, v, beta, read, write, inverses) if x is not None]
    return Chunked(q, k, v, beta, read, write, decays, inverses, *chunks.scan(step, initial, inputs))


def inverse_norms(x: Tensor) -> Tensor:
    return (x.square().sum(-1, keepdim=True) + EPS).rsqrt()


def _per_value_head(x: Tensor, heads: int, normalize: bool) -> Tensor:
    x = widen(x)
    return (x * inverse_norms(x) if normalize else x).repeat_interleave(heads // x.shape[2], 2)


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).to(x.dtype)


def _matmul(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return (left.to(dtype) @ right.to(dtype)).to(left.dtype)
