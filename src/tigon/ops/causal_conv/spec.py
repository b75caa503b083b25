"""The convolution's cases and workloads."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from tigon.ops.causal_conv import op, reference
from tigon.ops.spec import HALVES, Arguments, Case, Draw, Spec, Workload, passes, two_lengths
from tigon.runtime.device import CRAMPED


def inputs(
    batch: int,
    tokens: int | Sequence[int],
    channels: int,
    width: int = 4,
    *,
    bias: bool = True,
    activation: str | None = "silu",
    spread: float = 1.0,
    weight_dtype: torch.dtype | None = None,
) -> Callable[[Draw], Arguments]:
    """`tokens` is the length of each row, or the lengths of the sequences that fill the rows."""

    def build(draw: Draw) -> Arguments:
        length = tokens if isinstance(tokens, int) else sum(tokens) // batch
        given = {
            "x": draw.normal(batch, length, channels, scale=spread),
            "weight": draw.normal(channels, width, scale=width**-0.5, dtype=weight_dtype),
            "bias": draw.normal(channels, dtype=weight_dtype) if bias else None,
            "activation": activation,
        }
        if not isinstance(tokens, int):
            given["cu_seqlens"] = draw.cu_seqlens(tokens)
        return given

    return build


def _sample(draw: Draw, tokens: int) -> Arguments:
    return inputs(1, two_lengths(tokens), 96)(draw)


def _workload(label: str, channels: int, width: int, bias: bool, activation: str | None) -> Workload:
    rows = partial(inputs, width=width, bias=bias, activation=activation)
    return Workload(f"{{}} x {{}} x {{}}, {label}", rows, (4, 2048, channels), passes(2, 3, "x"), varies=1)


_RAGGED = (700, 1, 0, 129, 1024, 255)
_cramped = partial(Case, limits=CRAMPED)

SPECS = (
    Spec(
        op.causal_conv1d,
        reference.causal_conv1d,
        cases=(
            Case("rows", inputs(2, 13, 48), quick=True),
            _cramped("many-blocks", inputs(1, (37, 18), 70), quick=True),
            _cramped("rows-of-many-blocks", inputs(3, 35, 70), dtypes=(torch.bfloat16,)),
            _cramped("empty-and-one-token", inputs(1, (0, 1, 0, 0, 17, 1, 2, 3, 0), 8)),
            Case("bounds-across-rows", inputs(2, (3, 9, 2), 8), dtypes=(torch.bfloat16,)),
            _cramped("lfm2", inputs(1, 35, 24, 3, bias=False, activation=None), quick=True),
            Case("two-taps", inputs(2, 6, 17, 2)),
            Case("one-tap", inputs(2, 3, 17, 1)),
            Case("saturated", inputs(1, 9, 64, spread=60.0)),
            Case("autocast", inputs(1, 9, 32, weight_dtype=torch.float32), dtypes=HALVES, autocast=True),
            Case("loss-scale", inputs(1, 9, 32), dtypes=(torch.float16,), loss_scale=1024.0),
            Case("model-sized", inputs(1, _RAGGED, 6144, bias=False), large=True),
            Case("model-sized-mamba2", inputs(2, 1000, 1800), large=True),
        ),
        sample=_sample,
        bad_arguments=(
            ("x", lambda given: given["x"][0]),
            ("weight", lambda given: given["weight"][1:]),
            ("weight", lambda given: given["weight"][:, None]),
            ("weight", lambda given: given["weight"][:, :0]),
            ("weight", lambda given: given["weight"].repeat(1, 2)),
            ("bias", lambda given: given["bias"][1:]),
            ("activation", lambda _: "gelu"),
            ("cu_seqlens", lambda given: given["cu_seqlens"][None]),
            ("cu_seqlens", lambda given: given["cu_seqlens"].float()),
        ),
        workloads=(_workload("4 taps, SiLU", 6144, 4, False, "silu"), _workload("3 taps", 2048, 3, False, None)),
    ),
)
