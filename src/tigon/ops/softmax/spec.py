"""The cases, workloads and peers of softmax and sparsemax."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tigon.ops.softmax import exact, op, reference
from tigon.ops.spec import HALVES, Arguments, Case, Draw, Spec, Workload, liger_peer, passes
from tigon.runtime.device import CRAMPED


def _inputs(*shape: int, scale: float = 2.0, mean: float = 0.0, **options: Any) -> Callable[[Draw], Arguments]:
    return lambda draw: {"x": draw.normal(*shape, scale=scale, mean=mean), **options}


def _masked(draw: Draw) -> Arguments:
    """Builds rows with masked entries, which start with whole blocks of -inf."""
    masked = (draw.uniform(5, 200) < 0.5) | (torch.arange(200, device=draw.device) < 130)
    return {"x": draw.normal(5, 200, grad=False).masked_fill(masked, -torch.inf).requires_grad_()}


def dominant(draw: Draw, rows: int, width: int) -> Tensor:
    """In each row, one entry lies 8 to 31 above the others' mean."""
    lead = torch.linspace(8, 31, rows, device=draw.device)[:, None].to(draw.dtype)
    return draw.normal(rows, width, grad=False).scatter_(1, draw.integers(rows, 1, below=width), lead).requires_grad_()


def _untied(*shape: int) -> Callable[[Draw], Arguments]:
    """Builds multiples of 3/16. They never sum to 1, so none lies at sparsemax's threshold, where it has a kink."""
    return lambda draw: {"x": (draw.normal(*shape, scale=2 / (3 / 16), grad=False).round() * (3 / 16)).requires_grad_()}


_workload = partial(Workload, "{} x {}", bytes_moved=passes(2, 3, "x"), unit="rows")
_WORKLOADS = {
    "softmax": tuple(
        _workload(_inputs, shape)
        for shape in ((16384, 16384), (262144, 512), (8192, 32000), (4096, 50304), (2048, 128256))
    ),
    "sparsemax": (_workload(_untied, (32768, 4096)),),
}
_dominant = partial(Case, build=lambda draw: {"x": dominant(draw, 12, 150)}, reference=exact.softmax)
_OWN_CASES = {"softmax": (_dominant("dominant"), _dominant("dominant-several-blocks", limits=CRAMPED)), "sparsemax": ()}

SPECS = tuple(
    Spec(
        getattr(op, name),
        getattr(reference, name),
        cases=(
            Case("odd-sizes", _inputs(3, 5, 131), quick=True),
            Case("middle-axis", _inputs(2, 37, 3, 5, dim=1), quick=True),
            Case("nearly-equal", _inputs(8, 128, scale=3e-3)),
            Case("far-apart", _inputs(8, 128, scale=60.0, mean=-1000.0)),
            Case("autocast", _inputs(8, 128), dtypes=HALVES, autocast=True),
            Case("loss-scale", _inputs(8, 128), dtypes=(torch.float16,), loss_scale=1024.0),
            Case("no-axes", _inputs()),
            Case("several-blocks", _inputs(3, 200, scale=0.3), quick=True, limits=CRAMPED),
            Case("several-blocks-first-axis", _inputs(9, 40, dim=0), limits=CRAMPED),
            Case("masked", _masked, limits=CRAMPED),
            *_OWN_CASES[name],
            Case("model-sized", _inputs(1024, 16384), large=True),
            Case("widest-block", _inputs(256, 32000, scale=0.1), large=True),
            Case("vocabulary-sized", _inputs(64, 128256, scale=0.1), large=True),
        ),
        sample=lambda draw, tokens: _inputs(tokens, 144)(draw),
        bad_arguments=(("dim", lambda _: 2), ("dim", lambda _: -3), ("dim", lambda _: None)),
        workloads=_WORKLOADS[name],
        peers={"Liger": partial(liger_peer, name)},
    )
    for name in ("softmax", "sparsemax")
)
