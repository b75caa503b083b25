"""The recurrent mixer's cases and workloads. The convolution's and the scans' own specs have their hard inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tigon.ops.mixer import op, reference
from tigon.ops.spec import Arguments, Case, Draw, Spec, Workload, two_lengths
from tigon.runtime.device import CRAMPED


def inputs(
    batch: int,
    tokens: int | Sequence[int],
    heads: int,
    width: int,
    value_width: int | None = None,
    *,
    group: int = 1,
    delta: bool = True,
    dt_bias: float = -2.0,
    frozen: bool = False,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Callable[[Draw], Arguments]:
    """`tokens` is the length of each row, or the lengths of the sequences that fill the rows.

    Mamba-2's inputs are slices of one projection, as in a model.
    """

    def build(draw: Draw) -> Arguments:
        rows = batch, tokens if isinstance(tokens, int) else sum(tokens) // batch
        channels = 2 * heads // group * width + heads * (value_width or width)
        parameter = partial(draw.normal, dtype=dtype, grad=not frozen)
        if delta:
            x, a, b = (draw.normal(*rows, size, dtype=dtype) for size in (channels, heads, heads))
        else:
            packed = draw.normal(*rows, channels + heads, dtype=dtype, grad=False)
            x, a = (part.requires_grad_() for part in packed.split([channels, heads], 2))
        return {
            "x": x,
            "a": a,
            "b": b if delta else None,
            "weight": parameter(channels, 4, scale=0.5),
            "bias": None if delta else parameter(channels, scale=0.3),
            "A_log": parameter(heads, scale=0.5),
            "dt_bias": parameter(heads, scale=0.5, mean=dt_bias),
            "D": None if delta else parameter(heads),
            "cu_seqlens": None if isinstance(tokens, int) else draw.cu_seqlens(tokens),
            "key_heads": heads // group,
            "width": width,
        } | options

    return build


def _bytes_moved(given: Arguments) -> tuple[int, int]:
    x = given["x"]
    result = x.nbytes * (x.shape[2] - 2 * given["key_heads"] * given["width"]) // x.shape[2]
    return x.nbytes + result, 2 * x.nbytes + result


_mamba2 = partial(inputs, delta=False)
_RAGGED, _BF16 = (300, 1, 0, 129, 512, 63), (torch.bfloat16,)
_workload = partial(Workload, bytes_moved=_bytes_moved, varies=1, without=("compile",))

SPECS = (
    Spec(
        op.recurrent_mixer,
        reference.recurrent_mixer,
        cases=(
            Case("delta-net", inputs(2, 21, 4, 16, 8, group=2, max_beta=2.0), quick=True),
            Case(
                "mamba2",
                _mamba2(1, (21, 0, 14), 4, 16, 8, group=4, min_step=0.05, max_step=0.4),
                quick=True,
                limits=CRAMPED,
            ),
            Case("small-steps", _mamba2(1, 9, 4, 16, dt_bias=-12.0), dtypes=(torch.float32,)),
            Case("frozen-and-kept", inputs(1, 9, 2, 16, frozen=True, keep=True), dtypes=_BF16),
            Case("odd-widths", inputs(1, 9, 4, 12, 5), dtypes=_BF16),
            Case("autocast", inputs(1, 9, 4, 16, dtype=torch.float32), dtypes=_BF16, autocast=True),
            Case("model-sized", inputs(1, _RAGGED, 16, 128), dtypes=_BF16, large=True),
            Case("model-sized-grouped", inputs(2, 500, 16, 128, group=2), dtypes=_BF16, large=True),
            Case("model-sized-mamba2", _mamba2(1, _RAGGED, 32, 128, 64, group=16), dtypes=_BF16, large=True),
        ),
        sample=lambda draw, tokens: inputs(1, two_lengths(tokens), 2, 32, 16, group=2)(draw),
        workloads=(
            _workload("{} x {}, {} delta heads of {}", inputs, (4, 2048, 16, 128)),
            _workload(
                "{} x {}, {} Mamba-2 heads in groups of 16, state {} x {}",
                partial(_mamba2, group=16),
                (4, 2048, 128, 128, 64),
            ),
        ),
    ),
)
