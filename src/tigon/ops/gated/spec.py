"""The gated activations' cases, workloads and peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tigon.ops.gated import op, reference
from tigon.ops.spec import Arguments, Case, Draw, Spec, Workload
from tigon.runtime.device import CRAMPED


def _inputs(*shape: int, scale: float = 2.0) -> Callable[[Draw], Arguments]:
    return lambda draw: {"gate": draw.normal(*shape, scale=scale), "up": draw.normal(*shape)}


def _packed(draw: Draw) -> Arguments:
    gate, up = draw.normal(2, 5, 2 * 72, scale=2.0).chunk(2, -1)
    return {"gate": gate, "up": up}


def _liger(name: str) -> Callable[..., Any]:
    from liger_kernel.transformers import functional

    return lambda gate, up: getattr(functional, f"liger_{name}")(gate, up)


SPECS = tuple(
    Spec(
        getattr(op, name),
        getattr(reference, name),
        cases=(
            Case("odd-sizes", _inputs(3, 5, 131), quick=True),
            Case("halves-of-one-projection", _packed),
            Case("small-values", _inputs(8, 128, scale=3e-3)),
            Case("saturated", _inputs(8, 128, scale=60.0)),
            Case("loss-scale", _inputs(8, 128), dtypes=(torch.float16,), loss_scale=256.0),
            Case("no-axes", _inputs()),
            Case("several-blocks", _inputs(3, 150), quick=True, limits=CRAMPED),
            Case("model-sized", _inputs(1024, 14336), large=True),
        ),
        sample=lambda draw, tokens: _inputs(tokens, 144)(draw),
        bad_arguments=(("up", lambda given: given["up"][:1]), ("up", lambda given: given["up"].double())),
        workloads=(Workload("16384 x 14336", _inputs(16384, 14336), lambda given: 8 * given["gate"].nbytes),),
        peers={"Liger": partial(_liger, name)},
    )
    for name in ("swiglu", "geglu")
)
