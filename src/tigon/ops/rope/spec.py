"""The rotary embedding's cases, workloads and peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tigon.ops.rope import op, reference
from tigon.ops.spec import HALVES, Arguments, Case, Draw, Spec, Workload, passes
from tigon.runtime.device import CRAMPED


def _inputs(
    batch: int,
    heads: tuple[int, int],
    tokens: int,
    channels: int,
    *,
    turning: int | None = None,
    tables: int = 1,
    learned: bool = False,
    transposed: bool = True,
    table_dtype: torch.dtype | None = None,
    **options: bool,
) -> Callable[[Draw], Arguments]:
    def build(draw: Draw) -> Arguments:
        if transposed:
            q, k = (draw.normal(batch, tokens, count, channels).transpose(1, 2) for count in heads)
        else:
            q, k = (draw.normal(batch, count, tokens, channels) for count in heads)
        # Each channel has an angle of its own, so that a mix-up between the halves shows.
        angles = draw.uniform(tables, tokens, channels if turning is None else turning) * (2 * torch.pi)
        cos, sin = (x.to(table_dtype or draw.dtype).requires_grad_(learned) for x in (angles.cos(), angles.sin()))
        return {"q": q, "k": k, "cos": cos, "sin": sin} | options

    return build


def _as_in_a_model(
    batch: int, tokens: int, queries: int, keys: int, channels: int, **options: Any
) -> Callable[[Draw], Arguments]:
    """The two channels of a pair share their angle, which peers take for granted."""

    def build(draw: Draw) -> Arguments:
        given = _inputs(batch, (queries, keys), tokens, channels, **options)(draw)
        for name in ("cos", "sin"):
            half = given[name][..., : channels // 2]
            given[name] = half.repeat_interleave(2, -1) if options.get("interleaved") else half.repeat(1, 1, 2)
        return given

    return build


def _liger() -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_rope
    from liger_kernel.transformers.llama4_rope import liger_llama4_text_rotary_pos_emb

    def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Any:
        if not interleaved:
            return liger_rope(q, k, cos, sin)
        # Its interleaved kernel takes tokens before heads, and one complex number for each pair.
        phases = torch.complex(cos[..., ::2].float(), sin[..., ::2].float())
        turned = liger_llama4_text_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), phases)
        return tuple(y.transpose(1, 2) for y in turned)

    return rope


HEADS = "{} x {}, {} + {} heads of {}"
workload = partial(Workload, varies=1, unit="tokens a sequence")
_workload = partial(workload, shape=(8, 4096, 32, 8, 128), bytes_moved=passes(2, 2, "q", "k"))

SPECS = (
    Spec(
        op.rope,
        reference.rope,
        cases=(
            Case("grouped-heads", _inputs(2, (6, 2), 3, 64), quick=True),
            Case("tables-for-each-sequence", _inputs(3, (2, 2), 3, 32, tables=3, transposed=False)),
            Case("partial", _inputs(2, (5, 3), 2, 16, turning=12), quick=True),
            Case("nothing-turns", _inputs(1, (2, 1), 2, 16, turning=0)),
            Case("fp32-tables", _inputs(2, (4, 1), 3, 32, table_dtype=torch.float32), dtypes=HALVES, autocast=True),
            Case("learned-tables", _inputs(3, (3, 2), 4, 24, turning=20, learned=True)),
            Case("learned-for-each-sequence", _inputs(2, (3, 2), 3, 24, tables=2, learned=True)),
            Case("loss-scale", _inputs(1, (4, 2), 3, 32), dtypes=(torch.float16,), loss_scale=1024.0),
            Case("several-blocks", _inputs(1, (3, 2), 2, 210, turning=140, learned=True), limits=CRAMPED),
            Case("model-sized", _inputs(2, (32, 8), 1024, 128), large=True),
            Case("interleaved", _inputs(2, (5, 2), 3, 32, tables=2, interleaved=True), quick=True),
            Case(
                "interleaved-learned-in-several-blocks",
                _inputs(2, (3, 2), 2, 210, turning=140, learned=True, interleaved=True),
                limits=CRAMPED,
            ),
            Case("interleaved-model-sized", _inputs(2, (32, 8), 1024, 128, interleaved=True), large=True),
        ),
        sample=lambda draw, tokens: _inputs(1, (3, 2), tokens, 48, turning=32, learned=True)(draw),
        bad_arguments=(
            ("q", lambda given: given["q"][0]),
            ("k", lambda given: given["k"][..., 1:]),
            ("cos", lambda given: given["cos"][..., 1:]),
            ("cos", lambda given: given["cos"].repeat(1, 1, 2)),
            ("cos", lambda given: given["cos"][0]),
            ("sin", lambda given: given["sin"][:, 1:]),
            ("interleaved", lambda given: "yes"),
        ),
        workloads=(
            _workload(HEADS, _as_in_a_model),
            _workload(f"{HEADS}, interleaved", partial(_as_in_a_model, interleaved=True)),
        ),
        peers={"Liger": _liger},
    ),
)
