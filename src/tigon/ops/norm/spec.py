"""The norms' cases, workloads and peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tigon.ops.norm import op, reference
from tigon.ops.spec import HALVES, Arguments, Case, Draw, Spec, Workload, passes
from tigon.runtime.device import CRAMPED

Build = Callable[[Draw], Arguments]


def _inputs(
    *shape: int,
    scale: float = 1.0,
    mean: float = 0.2,
    x_dtype: torch.dtype | None = None,
    weight_dtype: torch.dtype | None = None,
    **options: Any,
) -> Build:
    def build(draw: Draw) -> Arguments:
        weight = draw.normal(shape[-1], scale=0.3, mean=1.0 - options.get("offset", 0.0), dtype=weight_dtype)
        return {"x": draw.normal(*shape, scale=scale, mean=mean * scale, dtype=x_dtype), "weight": weight, **options}

    return build


def _paired(name: str, *shape: int, dtype: torch.dtype | None = None, **options: Any) -> Build:
    """The inputs, with a second one of the shape of `x` under this name."""
    build, scale = _inputs(*shape, **options), options.get("scale", 1.0)
    return lambda draw: build(draw) | {name: draw.normal(*shape, scale=2 * scale, dtype=dtype)}


def _biased(*shape: int, **options: Any) -> Build:
    build = _inputs(*shape, **options)
    return lambda draw: build(draw) | {"bias": draw.normal(shape[-1], scale=0.3, dtype=options.get("weight_dtype"))}


_added, _gated = partial(_paired, "residual"), partial(_paired, "gate")


def _modulated(*shape: int, by: tuple[int, ...], shift: bool = True, **options: Any) -> Build:
    """`by` are the leading axes of the scale and the shift, which are slices of one projection's result."""
    build = _inputs(*shape, **options)

    def with_modulation(draw: Draw) -> Arguments:
        parts = draw.normal(*by, 2 * shape[-1], scale=0.5, grad=False).chunk(2, -1)
        names = ("scale", "shift") if shift else ("scale",)
        return build(draw) | {name: part.requires_grad_() for name, part in zip(names, parts, strict=False)}

    return with_modulation


def _with_alpha(*shape: int, **options: Any) -> Build:
    build = _biased(*shape, **options)
    return lambda draw: build(draw) | {"alpha": draw.normal(1, scale=0.1, mean=0.5, dtype=options.get("weight_dtype"))}


def _transposed_heads(draw: Draw) -> Arguments:
    return {"x": draw.normal(2, 9, 3, 64).transpose(1, 2), "weight": draw.normal(64, scale=0.3), "offset": 1.0}


def _liger() -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_rms_norm

    return lambda x, weight, cast: liger_rms_norm(x, weight, 1e-6, 0.0, "llama" if cast == "early" else "gemma")


def _liger_added() -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_fused_add_rms_norm

    return lambda x, residual, weight, cast: liger_fused_add_rms_norm(x, residual, weight, 1e-6, 0.0, "llama")


def _liger_layer_norm() -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_layer_norm

    return lambda x, weight, bias: liger_layer_norm(x, weight, bias, 1e-5)


def _liger_modulated() -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_modulated_rms_norm

    return lambda x, weight, scale, shift: liger_modulated_rms_norm(x, weight, scale, shift, 1e-6, 0.0, "gemma")


def _liger_dyt() -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_dyt

    return lambda x, alpha, weight, bias: liger_dyt(x, alpha, weight, bias)


def _native_layer_norm() -> Callable[..., Any]:
    return lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias)


def _workload(
    label: str, inputs: Callable[..., Build], *shape: int, moved: tuple[int, int] = (2, 3), **options: Any
) -> Workload:
    """`moved` are forward's and backward's passes over `x`."""
    return Workload(label, partial(inputs, **options), shape, passes(*moved, "x"))


def _in_groups(tokens: int, groups: int, width: int) -> Build:
    return _gated(tokens, groups * width, gate_first=True, groups=groups)


def _by_sequence(*shape: int) -> Workload:
    def inputs(*numbers: int) -> Build:
        return _modulated(*numbers, by=(numbers[0], 1))

    return Workload("{} x {} x {}, by sequence", inputs, shape, passes(2, 3, "x"), varies=1, unit="tokens a sequence")


_FP32, _FP16 = torch.float32, (torch.float16,)
_REFUSED = (
    ("weight", lambda given: given["weight"][1:]),
    ("x", lambda given: given["x"][0, 0]),
    ("eps", lambda _: -1.0),
)
_REFUSED_BY_RMS = (*_REFUSED, ("offset", lambda _: float("nan")), ("cast", lambda _: "llama"))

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
            Case("fp32-weight", _inputs(9, 96, weight_dtype=_FP32, cast="early"), dtypes=HALVES, autocast=True),
            Case("loss-scale", _inputs(9, 96), dtypes=_FP16, loss_scale=1024.0),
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
        bad_arguments=_REFUSED_BY_RMS,
        workloads=(
            _workload("{} x {}", _inputs, 32768, 4096, cast="early"),
            _workload("{} x {}", _inputs, 524288, 128, cast="early"),
        ),
        peers={"Liger": _liger},
    ),
    Spec(
        op.add_rms_norm,
        reference.add_rms_norm,
        cases=(
            Case("early-cast", _added(3, 11, 200, cast="early"), quick=True),
            Case("late-cast-with-offset", _added(33, 64, offset=1.0)),
            Case("small-values", _added(9, 256, scale=3e-3, eps=1e-5, weight=None)),
            Case("fp32-stream", _added(9, 96, dtype=_FP32, weight_dtype=_FP32), dtypes=HALVES, autocast=True),
            Case("fp32-branch", _added(9, 96, x_dtype=_FP32, cast="early"), dtypes=HALVES),
            Case("loss-scale", _added(9, 96), dtypes=_FP16, loss_scale=1024.0),
            Case("several-blocks", _added(5, 75, cast="early"), quick=True, limits=CRAMPED),
            Case("model-sized", _added(4096, 4096, cast="early"), large=True),
        ),
        sample=lambda draw, tokens: _added(tokens, 144)(draw),
        bad_arguments=(*_REFUSED_BY_RMS, ("residual", lambda given: given["residual"][:1])),
        workloads=(_workload("{} x {}", _added, 32768, 4096, moved=(4, 4), cast="early"),),
        peers={"Liger": _liger_added},
    ),
    Spec(
        op.layer_norm,
        reference.layer_norm,
        cases=(
            Case("odd-sizes", _biased(3, 11, 200), quick=True),
            Case("no-bias", _inputs(33, 64)),
            Case("no-weight", _biased(17, 100, weight=None)),
            Case("small-values", _biased(9, 256, scale=3e-3)),
            Case("large-mean", _biased(9, 200, mean=1e3), quick=True),
            Case("fp32-weight", _biased(9, 96, weight_dtype=_FP32), dtypes=HALVES, autocast=True),
            Case("loss-scale", _biased(9, 96), dtypes=_FP16, loss_scale=1024.0),
            Case("many-rows", _biased(1024, 64)),
            Case("several-blocks", _biased(5, 75, mean=30.0), quick=True, limits=CRAMPED),
            Case("model-sized", _biased(4096, 4096), large=True),
        ),
        sample=lambda draw, tokens: _biased(tokens, 144)(draw),
        bad_arguments=(*_REFUSED, ("bias", lambda given: given["bias"][None])),
        workloads=(_workload("{} x {}", _biased, 32768, 4096),),
        peers={"native": _native_layer_norm, "Liger": _liger_layer_norm},
    ),
    Spec(
        op.gated_rms_norm,
        reference.gated_rms_norm,
        cases=(
            Case("gate-last", _gated(3, 11, 200, cast="early"), quick=True),
            Case("gate-first-in-groups", _gated(19, 240, gate_first=True, groups=3, cast="early"), quick=True),
            Case("sigmoid", _gated(33, 64, activation="sigmoid", groups=2)),
            Case("small-values", _gated(9, 256, scale=3e-3, gate_first=True, activation="sigmoid", weight=None)),
            Case("saturated-gate", _gated(9, 256, scale=30.0)),
            Case("fp32-weight", _gated(9, 96, weight_dtype=_FP32, cast="early"), dtypes=HALVES, autocast=True),
            Case("fp32-input", _gated(9, 96, x_dtype=_FP32, gate_first=True, cast="early"), dtypes=HALVES),
            Case("loss-scale", _gated(9, 96), dtypes=_FP16, loss_scale=1024.0),
            Case("several-blocks", _gated(3, 150, groups=2), limits=CRAMPED),
            Case("several-blocks-gate-first", _gated(3, 150, groups=2, gate_first=True), limits=CRAMPED),
            Case("model-sized", _gated(2048, 8192, gate_first=True, groups=8, cast="early"), large=True),
            Case("head-sized", _gated(65536, 128, cast="early"), large=True),
        ),
        sample=lambda draw, tokens: _gated(tokens, 144)(draw),
        bad_arguments=(
            *_REFUSED,
            ("gate", lambda given: given["gate"][:1]),
            ("activation", lambda _: "relu"),
            ("gate_first", lambda _: "yes"),
            ("groups", lambda _: 0),
            ("groups", lambda _: 5),
            ("cast", lambda _: "llama"),
        ),
        workloads=(
            _workload("{} x {} groups of {}", _in_groups, 16384, 8, 1024, moved=(3, 5)),
            _workload("{} x {}", _gated, 524288, 128, moved=(3, 5), cast="early"),
        ),
    ),
    Spec(
        op.modulated_rms_norm,
        reference.modulated_rms_norm,
        cases=(
            Case("by-sequence", _modulated(3, 11, 200, by=(3, 1), cast="early"), quick=True),
            Case("by-token", _modulated(2, 9, 100, by=(2, 9), offset=1.0), quick=True),
            Case("one-for-all", _modulated(33, 64, by=(), shift=False, weight=None)),
            Case("fp32-weight", _modulated(2, 5, 96, by=(2, 1), weight_dtype=_FP32), dtypes=HALVES, autocast=True),
            Case("loss-scale", _modulated(2, 5, 96, by=(2, 1)), dtypes=_FP16, loss_scale=256.0),
            Case("several-walkers", _modulated(2, 7, 16, by=(2, 1)), limits={**CRAMPED, "processors": 6}),
            Case("several-blocks", _modulated(2, 3, 75, by=(2, 1)), limits=CRAMPED),
            Case("several-blocks-by-token", _modulated(3, 75, by=(3,)), limits=CRAMPED),
            Case("model-sized", _modulated(4, 1023, 3072, by=(4, 1)), large=True),
        ),
        sample=lambda draw, tokens: _modulated(2, tokens, 144, by=(2, 1))(draw),
        bad_arguments=(
            ("weight", lambda given: given["weight"][1:]),
            ("scale", lambda given: given["scale"][:, 0]),
            ("scale", lambda given: given["x"][:1]),
            ("scale", lambda given: given["scale"][..., 1:]),
            ("scale", lambda given: given["scale"][None]),
            ("shift", lambda given: given["shift"][0]),
            ("cast", lambda _: "llama"),
        ),
        workloads=(
            _by_sequence(8, 4096, 4096),
            _by_sequence(256, 256, 1152),
            _workload("{} x {}, by token", lambda *n: _modulated(*n, by=n[:1]), 16384, 4096, moved=(4, 5)),
        ),
        peers={"Liger": _liger_modulated},
    ),
    Spec(
        op.dyt,
        reference.dyt,
        cases=(
            Case("odd-sizes", _with_alpha(3, 11, 200), quick=True),
            Case("small-values", _with_alpha(9, 256, scale=3e-3, weight=None)),
            Case("saturated", _with_alpha(9, 256, scale=30.0)),
            Case("fp32-weight", _with_alpha(9, 96, weight_dtype=_FP32), dtypes=HALVES, autocast=True),
            Case("loss-scale", _with_alpha(9, 96), dtypes=_FP16, loss_scale=256.0),
            Case("several-blocks", _with_alpha(5, 75), limits=CRAMPED),
            Case("model-sized", _with_alpha(4096, 4096), large=True),
        ),
        sample=lambda draw, tokens: _with_alpha(tokens, 144)(draw),
        bad_arguments=(*_REFUSED[:2], ("alpha", lambda given: given["bias"]), ("alpha", lambda _: 0.5)),
        workloads=(_workload("{} x {}", _with_alpha, 32768, 4096),),
        peers={"Liger": _liger_dyt},
    ),
)
