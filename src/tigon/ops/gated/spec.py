"""The gated activations' cases, workloads and peers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tigon.ops.gated import op, reference
from tigon.ops.spec import Arguments, Case, Draw, Spec, Workload, liger_peer, passes
from tigon.runtime.device import CRAMPED

GPT_OSS = {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0}


def _inputs(*shape: int, scale: float = 2.0, mean: float = 0.0, **options: Any) -> Callable[[Draw], Arguments]:
    return lambda draw: {"gate": draw.normal(*shape, scale=scale, mean=mean), "up": draw.normal(*shape), **options}


def _packed(*shape: int, scale: float = 2.0, **options: Any) -> Callable[[Draw], Arguments]:
    return lambda draw: {"gate": draw.normal(*shape, scale=scale), **options}


def _alone(*shape: int, scale: float = 2.0) -> Callable[[Draw], Arguments]:
    return lambda draw: {"x": draw.normal(*shape, scale=scale)}


def _halves(draw: Draw) -> Arguments:
    gate, up = draw.normal(2, 5, 2 * 72, scale=2.0).chunk(2, -1)
    return {"gate": gate, "up": up}


_CASES = {
    "swiglu": (
        Case("quick-gelu", _inputs(8, 128, alpha=1.702)),
        Case("clamped", _inputs(8, 131, limit=1.5)),
        Case("clamped-after", _inputs(8, 131, limit=1.5, clamp="after")),
        Case("gpt-oss", _packed(3, 5, 2 * 131, scale=5.0, interleaved=True, **GPT_OSS), quick=True),
        Case("interleaved-blocks", _packed(3, 2 * 150, interleaved=True), limits=CRAMPED),
        Case("gpt-oss-sized", _packed(1024, 2 * 2880, scale=5.0, interleaved=True, **GPT_OSS), large=True),
    ),
    "geglu": (
        Case("exact", _inputs(3, 5, 131, approximate="none"), quick=True),
        Case("exact-small-values", _inputs(8, 128, scale=3e-3, approximate="none")),
        Case("exact-negative-tail", _inputs(8, 128, scale=1.0, mean=-5.0, approximate="none")),
        Case("exact-saturated", _inputs(8, 128, scale=60.0, approximate="none")),
        Case("exact-interleaved", _packed(5, 2 * 72, approximate="none", interleaved=True)),
    ),
}
_BAD_OPTIONS: dict[str, tuple[tuple[str, Any], ...]] = {
    "swiglu": (("alpha", 0.0), ("limit", -1.0), ("limit", "7"), ("clamp", "both"), ("up_offset", math.nan)),
    "geglu": (("approximate", "exact"),),
}


def _constant(value: Any) -> Callable[[Arguments], Any]:
    return lambda given: value


_GATED = tuple(
    Spec(
        getattr(op, name),
        getattr(reference, name),
        cases=(
            Case("odd-sizes", _inputs(3, 5, 131), quick=True),
            Case("halves-of-one-projection", _halves),
            Case("packed", _packed(2, 5, 2 * 131)),
            Case("small-values", _inputs(8, 128, scale=3e-3)),
            Case("saturated", _inputs(8, 128, scale=60.0)),
            Case("loss-scale", _inputs(8, 128), dtypes=(torch.float16,), loss_scale=256.0),
            Case("no-axes", _inputs()),
            Case("several-blocks", _inputs(3, 150), quick=True, limits=CRAMPED),
            Case("model-sized", _inputs(1024, 14336), large=True),
            *_CASES[name],
        ),
        sample=lambda draw, tokens: _inputs(tokens, 144)(draw),
        bad_arguments=(
            ("up", lambda given: given["up"][:1]),
            ("up", lambda given: given["up"].double()),
            ("interleaved", _constant(True)),
            *((option, _constant(value)) for option, value in _BAD_OPTIONS[name]),
        ),
        workloads=(Workload("{} x {}", _inputs, (16384, 14336), passes(3, 5, "gate")),),
        peers={"Liger": partial(liger_peer, name)},
    )
    for name in ("swiglu", "geglu")
)

SPECS = (
    *_GATED,
    Spec(
        op.relu_squared,
        reference.relu_squared,
        cases=(
            Case("odd-sizes", _alone(3, 5, 131), quick=True),
            Case("small-values", _alone(8, 128, scale=3e-3)),
            Case("loss-scale", _alone(8, 128), dtypes=(torch.float16,), loss_scale=256.0),
            Case("no-axes", _alone()),
            Case("several-blocks", _alone(3, 150), limits=CRAMPED),
            Case("model-sized", _alone(1024, 14336), large=True),
        ),
        sample=lambda draw, tokens: _alone(tokens, 144)(draw),
        bad_arguments=(("x", _constant(1.0)),),
        workloads=(Workload("{} x {}", _alone, (16384, 14336), passes(2, 3, "x")),),
        peers={"Liger": partial(liger_peer, "relu_squared")},
    ),
)
