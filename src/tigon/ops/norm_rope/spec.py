"""The cases and workloads of the norm fused with the rotary embedding."""

from collections.abc import Callable
from typing import Any

import torch

from tigon.ops.norm.op import rms_norm
from tigon.ops.norm_rope import op, reference
from tigon.ops.rope.op import rope
from tigon.ops.rope.spec import HEADS, workload
from tigon.ops.spec import HALVES, Arguments, Case, Draw, Spec, Workload, passes
from tigon.runtime.device import CRAMPED


def _inputs(
    batch: int,
    heads: tuple[int, int],
    tokens: int,
    channels: int,
    *,
    scale: float = 1.0,
    tables: int = 1,
    transposed: bool = True,
    constant_dtype: torch.dtype | None = None,
    **options: Any,
) -> Callable[[Draw], Arguments]:
    def build(draw: Draw) -> Arguments:
        if transposed:
            q, k = (draw.normal(batch, tokens, count, channels, scale=scale).transpose(1, 2) for count in heads)
        else:
            q, k = (draw.normal(batch, count, tokens, channels, scale=scale) for count in heads)
        mean = 1.0 - options.get("offset", 0.0)
        q_weight, k_weight = (draw.normal(channels, scale=0.3, mean=mean, dtype=constant_dtype) for _ in heads)
        # Each channel has an angle of its own, so that a mix-up between the halves shows.
        angles = draw.uniform(tables, tokens, channels) * (2 * torch.pi)
        cos, sin = (x.to(constant_dtype or draw.dtype) for x in (angles.cos(), angles.sin()))
        return {"q": q, "k": k, "q_weight": q_weight, "k_weight": k_weight, "cos": cos, "sin": sin, **options}

    return build


def _unfused() -> Callable[..., Any]:
    return lambda q, k, q_weight, k_weight, cos, sin, **options: rope(
        rms_norm(q, q_weight, **options), rms_norm(k, k_weight, **options), cos, sin
    )


def _workload(*shape: int, **options: Any) -> Workload:
    def inputs(batch: int, tokens: int, queries: int, keys: int, channels: int) -> Callable[[Draw], Arguments]:
        return _inputs(batch, (queries, keys), tokens, channels, **options)

    return workload(HEADS, inputs, shape, passes(2, 3, "q", "k"))


_FP32 = torch.float32

SPECS = (
    Spec(
        op.norm_rope,
        reference.norm_rope,
        cases=(
            Case("early-cast", _inputs(2, (6, 2), 5, 64, cast="early"), quick=True),
            Case("late-cast-with-offset", _inputs(3, (3, 1), 3, 80, tables=3, transposed=False, offset=1.0)),
            Case("small-values", _inputs(1, (2, 2), 5, 128, scale=3e-3, q_eps=1e-5, k_eps=1e-4), quick=True),
            Case("no-weights", _inputs(2, (3, 2), 3, 32, q_weight=None, k_weight=None)),
            Case("no-eps", _inputs(1, (3, 2), 3, 32, q_eps=0.0, k_eps=0.0)),
            Case("no-key-heads", _inputs(1, (3, 0), 3, 32)),
            Case("fp32-early", _inputs(2, (4, 1), 3, 32, constant_dtype=_FP32, cast="early"), dtypes=HALVES),
            Case("fp32-late", _inputs(2, (4, 1), 3, 32, constant_dtype=_FP32), dtypes=HALVES, autocast=True),
            Case("loss-scale", _inputs(1, (4, 2), 3, 32), dtypes=(torch.float16,), loss_scale=1024.0),
            Case("widest-heads", _inputs(1, (2, 1), 3, 512)),
            Case("several-blocks", _inputs(2, (3, 2), 2, 6, tables=2), limits=CRAMPED),
            Case("model-sized", _inputs(2, (16, 8), 1024, 128, cast="early"), large=True),
        ),
        sample=lambda draw, tokens: _inputs(1, (3, 2), tokens, 48)(draw),
        bad_arguments=(
            ("q", lambda given: given["q"][0]),
            ("q", lambda given: given["q"][..., 1:]),
            ("q", lambda given: given["q"].repeat(1, 1, 1, 11)),
            ("k", lambda given: given["k"][..., 2:]),
            ("q_weight", lambda given: given["q_weight"][1:]),
            ("k_weight", lambda given: given["k_weight"][None]),
            ("cos", lambda given: given["cos"][..., 2:]),
            ("cos", lambda given: given["cos"].repeat(2, 1, 1)),
            ("sin", lambda given: given["sin"][:, 1:]),
            ("sin", lambda given: given["sin"].clone().requires_grad_()),
            ("q_eps", lambda _: -1.0),
            ("k_eps", lambda _: -1.0),
            ("offset", lambda _: float("nan")),
            ("cast", lambda _: "llama"),
        ),
        workloads=(_workload(4, 2048, 16, 8, 128, cast="early"), _workload(4, 4096, 8, 4, 256, offset=1.0)),
        peers={"unfused": _unfused},
    ),
)
