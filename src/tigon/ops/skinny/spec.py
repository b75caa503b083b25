"""The cases, workloads and peers of the skinny matmul and of fp8 quantisation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.ops.skinny import op, reference
from tigon.ops.spec import HALVES, Arguments, Case, Draw, Spec, Workload
from tigon.runtime.device import CRAMPED, limits

_BF16, _FP32 = (torch.bfloat16,), (torch.float32,)
_SPLIT = {**CRAMPED, "processors": 12}
_PORTABLE = {"dependent_launch": False}


def quantize_fp8(x: Tensor, *, dim: int | None = None) -> tuple[Tensor, Tensor]:
    """The reference, in the device's own type."""
    return reference.quantize_fp8(x, dim, (not x.is_meta and limits(x.device).fp8) or torch.float8_e4m3fn)


def _matmul(
    rows: tuple[int, ...],
    k_size: int,
    width: int,
    fp8: tuple[str, ...] = (),
    dim: int | None = -1,
    bias: tuple[int, ...] | None = None,
    padding: int = 0,
) -> Callable[[Draw], Arguments]:
    """The operands named in `fp8` are quantised along `dim`. Rows lie `padding` elements further apart than needed."""

    def build(draw: Draw) -> Arguments:
        given: dict[str, Any] = {
            "x": draw.normal(*rows, k_size + padding, grad=False),
            "weight": draw.normal(width, k_size + padding, scale=max(k_size, 1) ** -0.5, grad=False),
            "out_dtype": draw.dtype if "x" in fp8 else None,
        }
        for name in fp8:
            given[name], given[f"{name}_scale"] = quantize_fp8(given[name], dim=dim)
        if bias is not None:
            given["bias"] = draw.normal(*bias, width, scale=0.5, grad=False)
        return given | {name: given[name][..., :k_size] for name in ("x", "weight")}

    return build


def _matmul_sample(draw: Draw, tokens: int) -> Arguments:
    rows = tokens if tokens <= 16 else 2 + tokens % 15  # more would not reach the kernels
    scales = {"x_scale": draw.uniform(rows, 1) + 0.5, "weight_scale": draw.uniform(48) + 0.5}
    return _matmul((rows,), 144, 48, bias=())(draw) | scales


def _rows(*shape: int, dim: int | None) -> Callable[[Draw], Arguments]:
    return lambda draw: {"x": draw.normal(*shape, scale=3.0, grad=False), "dim": dim}


def _decoding(rows: int, width: int, k_size: int, fp8: bool) -> Workload:
    """In fp8 each operand has one scale, which is the fastest form of the vendor's matmul."""
    return Workload(
        "batch of {}, weight {} x {}" + (", fp8" if fp8 else ""),
        lambda rows, width, k_size: _matmul((rows,), k_size, width, _BOTH if fp8 else (), dim=None),
        (rows, width, k_size),
        lambda given: given["weight"].nbytes,
        unit="rows",
        rotated="weight",
        without=("eager", "compile"),  # the reference multiplies in fp32
    )


def _native() -> Callable[..., Any]:
    def matmul(x: Tensor, weight: Tensor, out_dtype: Any, x_scale: Any = None, weight_scale: Any = None) -> Tensor:
        if x_scale is None:
            return F.linear(x, weight)
        return torch._scaled_mm(x, weight.T, x_scale, weight_scale, out_dtype=out_dtype)

    return matmul


def _read_and_written(given: Arguments) -> int:
    """One scale for all must be known before the first value is written, which takes a second read."""
    return given["x"].numel() + given["x"].nbytes * (2 if given["dim"] is None else 1)


_LAYERS = ((4096, 4096), (4096, 14336), (28672, 4096), (256, 65536))
_WEIGHT, _BOTH = ("weight",), ("x", "weight")

SPECS = (
    Spec(
        op.skinny_linear,
        reference.skinny_linear,
        cases=(
            Case("odd-sizes", _matmul((3, 5), 531, 37, bias=()), quick=True),
            Case("one-row", _matmul((), 72, 520), dtypes=_BF16),
            Case("split", _matmul((13,), 616, 40, bias=(13,), padding=128), quick=True, limits=_SPLIT),
            Case("empty-k", _matmul((3,), 0, 20, bias=()), dtypes=_BF16),
            Case("many-rows", _matmul((17,), 96, 40, bias=())),
            Case("autocast", _matmul((8,), 96, 64, bias=()), dtypes=_BF16, autocast=True),
            Case("fp8", _matmul((16,), 1040, 40, _BOTH, bias=()), quick=True, fp8=True),
            Case("fp8-one-scale", _matmul((7,), 801, 72, _BOTH, None), limits=_SPLIT | _PORTABLE, fp8=True),
            Case("fp8-weight", _matmul((9,), 560, 56, _WEIGHT, padding=256), limits=_PORTABLE, fp8=True),
            Case("fp8-many-rows", _matmul((2, 9), 100, 30, _BOTH, bias=(2, 9)), fp8=True),
            Case("fp8-long-rows", _matmul((16,), 65552, 32, _BOTH), dtypes=_FP32, fp8=True),
            Case("long-rows", _matmul((4,), 65552, 1032), dtypes=HALVES, large=True),
            Case("few-columns", _matmul((16,), 65536, 256, bias=()), dtypes=_BF16, large=True),  # any device splits K
            Case("model-sized", _matmul((4,), 4096, 14336, bias=()), large=True),
            Case("fp8-model-sized", _matmul((16,), 14336, 4096, _BOTH), large=True, fp8=True),
            Case("fp8-weight-model-sized", _matmul((16,), 4096, 4096, _WEIGHT), large=True, fp8=True),
            Case("fp8-tails", _matmul((4,), 32784, 8193, _BOTH, None), dtypes=HALVES, large=True, fp8=True),
            Case("fp8-weight-odd", _matmul((4,), 8193, 4100, _WEIGHT), dtypes=HALVES, large=True, fp8=True),
        ),
        sample=_matmul_sample,
        bad_arguments=(
            ("x", lambda given: given["x"][0, 0]),
            ("weight", lambda given: given["weight"][:, 1:]),
            ("weight", lambda given: given["weight"][0]),
            ("weight", lambda given: given["weight"].half()),
            ("weight", lambda given: given["weight"].to(torch.float8_e5m2)),
            ("bias", lambda given: given["bias"][1:]),
            ("bias", lambda given: given["bias"].expand(2, -1)),
            ("x_scale", lambda given: given["x_scale"].T),
            ("x_scale", lambda given: given["x_scale"].bfloat16()),
            ("x_scale", lambda given: 2.0),
            ("weight_scale", lambda given: given["weight_scale"][1:]),
            ("out_dtype", lambda given: torch.int32),
        ),
        workloads=tuple(
            _decoding(rows, *layer, fp8) for fp8 in (False, True) for layer in _LAYERS for rows in (1, 4, 16)
        ),
        peers={"native": _native},
        differentiable=False,
    ),
    Spec(
        op.quantize_fp8,
        quantize_fp8,
        cases=(
            Case("by-row", _rows(3, 5, 131, dim=-1), quick=True, fp8=True),
            Case("long-rows", _rows(2, 700, dim=1), limits=_SPLIT | _PORTABLE, fp8=True),
            Case("by-column", _rows(40, 13, dim=0), dtypes=_BF16, fp8=True),
            Case("one-scale", _rows(5, 25, dim=None), limits=CRAMPED, fp8=True),
            Case("one-scale-in-two-passes", _rows(9, 131, dim=None), quick=True, limits=CRAMPED, fp8=True),
            Case("model-sized", _rows(4096, 4100, dim=None), dtypes=_BF16, large=True, fp8=True),
        ),
        sample=lambda draw, tokens: _rows(tokens, 144, dim=-1)(draw),
        bad_arguments=(("dim", lambda given: 2), ("dim", lambda given: -3), ("dim", lambda given: 1.0)),
        workloads=(
            Workload("{} x {}, by row", partial(_rows, dim=-1), (28672, 4096), _read_and_written, unit="rows"),
            Workload("{} x {}, one scale", partial(_rows, dim=None), (28672, 4096), _read_and_written, unit="rows"),
        ),
        differentiable=False,
    ),
)
