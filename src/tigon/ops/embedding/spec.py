"""The embedding's cases, workloads and peers."""

from collections.abc import Callable
from typing import Any

import torch

from tigon.ops.embedding import op, reference
from tigon.ops.spec import Arguments, Case, Draw, Spec, Workload
from tigon.runtime.device import CRAMPED


def _inputs(
    tokens: tuple[int, ...], rows: int, width: int, share: float = 0.0, kind: torch.dtype = torch.int64, **options: Any
) -> Callable[[Draw], Arguments]:
    """The last row but one takes `share` of the tokens."""

    def build(draw: Draw) -> Arguments:
        ids = draw.integers(*tokens, below=rows).masked_fill_(draw.uniform(*tokens) < share, rows - 2)
        return {"ids": ids.to(kind), "weight": draw.normal(rows, width), **options}

    return build


def _bytes(given: Arguments) -> tuple[int, int]:
    """Forward reads and writes the tokens' rows. Backward reads them, and writes the table."""
    rows = given["ids"].numel() * given["weight"][0].nbytes
    return 2 * rows, rows + given["weight"].nbytes


def _workload(label: str, share: float = 0.0) -> Workload:
    return Workload(label, lambda ids, rows, width: _inputs((ids,), rows, width, share), (32768, 128256, 4096), _bytes)


def _liger() -> Callable[..., Any]:
    from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction

    return lambda ids, weight: LigerEmbeddingFunction.apply(weight, ids)


SPECS = (
    Spec(
        op.embedding,
        reference.embedding,
        cases=(
            Case("odd-sizes", _inputs((3, 13), 23, 131), quick=True),
            Case("padding", _inputs((20,), 9, 40, share=0.3, padding_idx=-2), limits=CRAMPED),
            Case("long-runs", _inputs((45,), 6, 70, share=0.5), quick=True, limits=CRAMPED),
            Case("no-axes", _inputs((), 5, 24)),
            Case("narrow-ids", _inputs((9,), 300, 8, kind=torch.int16)),
            Case("many-rows", _inputs((9,), 2**15 + 9, 2, share=0.5, kind=torch.int32), dtypes=(torch.bfloat16,)),
            Case("loss-scale", _inputs((12,), 4, 64), dtypes=(torch.float16,), loss_scale=256.0),
            Case("model-sized", _inputs((4, 2048), 40000, 1024, share=0.5), large=True),
        ),
        sample=lambda draw, tokens: _inputs((tokens,), 24, 144, padding_idx=3)(draw),
        bad_arguments=(
            ("ids", lambda given: given["ids"].float()),
            ("weight", lambda given: given["weight"][0]),
            ("padding_idx", lambda given: 24),
            ("padding_idx", lambda given: -25),
            ("padding_idx", lambda given: 1.0),
        ),
        workloads=(_workload("{} ids into {} x {}"), _workload("{} ids, half the same, into {} x {}", 0.5)),
        peers={"Liger": _liger},
    ),
)
