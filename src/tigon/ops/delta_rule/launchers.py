"""Launches the scan kernels."""

from typing import Any

from torch import Tensor

from tigon.ops.delta_rule import gradient_kernels, kernels
from tigon.ops.delta_rule.settings import Plan, Tile, plan
from tigon.ops.delta_rule.triton_utils import TERMS
from tigon.runtime.layout import dense_vector, zero
from tigon.runtime.sequences import bounds_for_kernels
from tigon.runtime.varlen import with_strides


def forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, skip: Tensor | None, initial: Tensor | None,
    cu_seqlens: Tensor | None, scale: float, normalize: bool, delta: bool,
    out: Tensor, final: Tensor, factors: Tensor, scores: Tensor, inverses: Tensor | None,
) -> None:  # fmt: skip
    if not out.numel():
        return _pass_on(initial, final)
    chosen, _, shared = _arguments(q, k, v, cu_seqlens, factors, scores, inverses)
    g, beta, tile = g.flatten(0, 1), beta.flatten(0, 1), chosen.settings.prepare
    kernels.tigon_delta_rule_prepare[(len(factors),)](
        g, *g.stride(), beta, *beta.stride(), scale, normalize, *shared, tile.block, **_options(tile)
    )
    tile = chosen.settings.forward
    kernels.tigon_delta_rule_forward[(len(final) * _scans(chosen, tile),)](
        out, final, dense_vector(initial), dense_vector(skip), *shared, tile.block, tile.stages, **_options(tile)
    )


def backward(
    d_out: Tensor, d_final: Tensor | None,
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, skip: Tensor | None, initial: Tensor | None,
    cu_seqlens: Tensor | None, factors: Tensor, scores: Tensor, inverses: Tensor | None,
    scale: float, normalize: bool, delta: bool,
    d_q: Tensor | None, d_k: Tensor | None, d_v: Tensor | None, d_g: Tensor | None, d_beta: Tensor | None,
    d_skip: Tensor | None, d_initial: Tensor | None,
) -> None:  # fmt: skip
    if not d_out.numel():
        zero(d_skip)
        return _pass_on(d_final, d_initial)
    gradients(
        d_out, d_final, q, k, v, skip, initial, cu_seqlens, factors, scores, inverses, normalize, delta,
        d_q, d_k, d_v, d_g, d_beta, d_skip, d_initial,
    )  # fmt: skip


def gradients(
    d_out: Tensor, d_final: Tensor | None, q: Tensor, k: Tensor, v: Tensor, skip: Tensor | None, initial: Tensor | None,
    cu_seqlens: Tensor | None, factors: Tensor, scores: Tensor, inverses: Tensor | None, normalize: bool, delta: bool,
    d_q: Tensor | None, d_k: Tensor | None, d_v: Tensor | None, d_g: Tensor | None, d_beta: Tensor | None,
    d_skip: Tensor | None, d_initial: Tensor | None,
) -> None:  # fmt: skip
    """Fills the gradients that are not None. `d_q`, `d_k` and `d_v` may be slices of one tensor's channels.

    It needs neither g nor beta, since `factors` holds what it uses of them.
    """
    chosen, bounds, shared = _arguments(q, k, v, cu_seqlens, factors, scores, inverses)
    (chunks, chunk, _), upstream = scores.shape, _strided(d_out)
    for_gates = d_g is not None or d_beta is not None or d_skip is not None
    for_keys = for_gates or d_q is not None or d_k is not None
    for_values = for_keys or d_v is not None

    def buffer(needed: bool, *shape: int) -> Tensor | None:
        return scores.new_empty((chunks, *shape)) if needed else None

    states, d_states = (buffer(for_keys, chosen.padded_value_width, chosen.padded_width) for _ in range(2))
    updates, d_updates = (buffer(needed, chunk, chosen.padded_value_width) for needed in (for_keys, for_values))
    tile, initial, d_final = chosen.settings.states, dense_vector(initial), dense_vector(d_final)
    kernels.tigon_delta_rule_backward_states[(bounds[2] * _scans(chosen, tile) * (1 + for_keys),)](
        states, updates, initial, d_states, d_updates, d_initial, d_final, *upstream,
        *shared, tile.block, tile.stages, **_options(tile),
    )  # fmt: skip
    if not for_values:
        return

    d_qk, d_kk = buffer(for_keys, chunk, chunk), buffer(for_keys and delta, chunk, chunk)
    terms, tile = factors.new_empty((chunks, TERMS.value, chunk)) if for_gates else None, chosen.settings.pairs
    gradient_kernels.tigon_delta_rule_backward_pairs[(chunks,)](
        d_v, _token_stride(d_v), d_qk, d_kk, terms, dense_vector(skip), updates, d_updates, *upstream, *shared,
        tile.block, **_options(tile),
    )  # fmt: skip
    on_q, on_k = (
        d_q is not None or d_g is not None,
        d_k is not None or d_g is not None or (d_beta is not None and delta),
    )
    if sides := on_q + on_k:
        tile = chosen.settings.keys
        gradient_kernels.tigon_delta_rule_backward_keys[(chunks // chosen.group * sides,)](
            d_q, _token_stride(d_q), d_k, _token_stride(d_k), terms, int(not on_q), sides, normalize, d_qk, d_kk,
            states, d_states, updates, d_updates, *upstream, *shared, tile.block, **_options(tile),
        )  # fmt: skip
    if for_gates:
        skip_terms = None if d_skip is None else factors.new_empty(v.shape[:3])
        gradient_kernels.tigon_delta_rule_backward_gates[(chunks,)](
            d_g, d_beta, skip_terms, terms, factors, initial, d_final, *bounds, chosen.heads, chunk, delta,
            chosen.width, chosen.value_width, num_warps=1,
        )  # fmt: skip
        if d_skip is not None and skip_terms is not None:
            d_skip.copy_(skip_terms.sum((0, 1)))


def _pass_on(source: Tensor | None, target: Tensor | None) -> None:
    """Copies a state, or zeros if there is none: with no tokens, the state and its gradient go through unchanged."""
    if source is not None and target is not None:
        target.copy_(source)
    else:
        zero(target)


def _token_stride(x: Tensor | None) -> int:
    """The stride between the tokens of [batch, tokens, ...]. An axis of size 1 may have any stride."""
    return 0 if x is None else x.stride(1) if x.shape[1] > 1 else x.stride(0) if len(x) > 1 else x[0, 0].numel()


def _scans(chosen: Plan, tile: Tile) -> int:
    """The number of scan programs for one sequence."""
    return chosen.heads * chosen.padded_value_width // tile.block


def _options(tile: Tile) -> dict[str, int]:
    return {"num_warps": tile.warps, "num_stages": tile.stages}


def _arguments(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, factors: Tensor, scores: Tensor, inverses: Tensor | None
) -> tuple[Plan, tuple[Tensor, int, int, int], tuple[Any, ...]]:
    """The plan, the bounds, and the arguments that all the large kernels take."""
    chosen, bounds = plan(q, v), bounds_for_kernels(cu_seqlens, q)
    constants = *chosen[:6], chosen.settings.chunk, chosen.precision
    return chosen, bounds, (factors, scores, inverses, *_strided(q), *_strided(k), *_strided(v), *bounds, *constants)


def _strided(x: Tensor) -> tuple[Tensor, int, int]:
    return with_strides(x.flatten(0, 1))
