"""RMSNorm's cases, workloads and peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tigon.ops.norm import op, reference
from tigon.ops.spec import HALVES, Arguments, Case, Draw, Spec, Workload
from tigon.runtime.device import CRAMPED


def _inputs(*shape: int, scale: float = 1.0, weight_dtype: torch.dtype | None = None, **options: Any) -> Callable:
    def build(draw: Draw) -> Arguments:
        mean = 1.0 - options.get("offset", 0.0)
        weight = draw.normal(shape[-1], scale=0.3, mean=mean, dtype=weight_dtype)
        return {"x": draw.normal(*shape, scale=scale, mean=0.2 * scale), "weight": weight, **options}

    return build


def _transposed_heads(draw: Draw) -> Arguments:
    return {"x": draw.normal(2, 9, 3, 64).transpose(1, 2), "weight": draw.normal(64, scale=0.3), "offset": 1.0}


def _liger() -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_rms_norm

    return lambda x, weight, cast: liger_rms_norm(x, weight, 1e-6, 0.0, "llama" if cast == "early" else "gemma")


_workload = partial(Workload, bytes_moved=lambda given: 5 * given["x"].nbytes)

SPECS = (
    Spec(
        op.rms_norm,
        reference.rms_norm,
        cases=(
            Case("early-cast", _inputs(3, 11, 200, cast="early"), quick=True),
            Case("late-cast-with-offset", _inputs(33, 64, offset=1.0)),
            Case("no-weight", _inputs(17, 100, weight=None)),
            Case("small-values", _inputs(9, 256, scale=3e-3, eps=1e-5), quick=True),
            Case("large-values", _inputs(9, 256, scale=3e3)),
            Case("fp32-weight", _inputs(9, 96, weight_dtype=torch.float32, cast="early"), dtypes=HALVES, autocast=True),
            Case("loss-scale", _inputs(9, 96), dtypes=(torch.float16,), loss_scale=1024.0),
            Case("transposed-heads", _transposed_heads),
            Case("one-column", _inputs(5, 1, scale=1e-3)),
            Case("many-rows", _inputs(2048, 64)),
            Case("long-rows", _inputs(3, 8192)),
            Case("rows-past-65536", _inputs(2, 70001)),
            Case("several-blocks", _inputs(5, 75, cast="early"), quick=True, limits=CRAMPED),
            Case("many-steps", _inputs(256, 32), limits=CRAMPED),
            Case("model-sized", _inputs(4096, 4096, cast="early"), large=True),
            Case("head-sized", _inputs(65536, 128), large=True),
        ),
        sample=lambda draw, tokens: _inputs(tokens, 144)(draw),
        bad_arguments=(
            ("weight", lambda given: given["weight"][1:]),
            ("x", lambda given: given["x"][0, 0]),
            ("eps", lambda _: -1.0),
            ("offset", lambda _: float("nan")),
            ("cast", lambda _: "llama"),
        ),
        workloads=(
            _workload("32768 x 4096", _inputs(32768, 4096, cast="early")),
            _workload("524288 x 128", _inputs(524288, 128, cast="early")),
        ),
        peers={"Liger": _liger},
    ),
)
