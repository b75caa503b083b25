"""Cases for the fusions of linear layers. The ops are wrapped, so that every tensor is an argument with a name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tigon.ops.gated import reference as gated_reference
from tigon.ops.gated.activation import GELU, SILU, Activation, clamped_silu
from tigon.ops.linear import op, reference
from tigon.ops.linear.gating import Gating
from tigon.ops.linear.lora.adapters import Lora
from tigon.ops.linear.reference import Projection
from tigon.ops.norm import reference as norm_reference
from tigon.ops.norm.op import rms_norm
from tigon.ops.rope import reference as rope_reference
from tigon.ops.spec import HALVES, Arguments, Case, Draw, Spec, Workload
from tigon.runtime.device import CRAMPED

Rates = tuple[float, ...]

_LORA_SCALES = 1.5, 0.25
_ALL = "gate", "up", "down"


def normed_projections(x: Tensor, norm: Tensor, dropout: Rates = (), **parameters: Any) -> tuple[Tensor, ...]:
    if "cos" in parameters:
        layers = _projections(parameters, "qk", dropout)
        return tuple(op.rotated_projections(rms_norm(x, norm), layers, parameters["cos"], parameters["sin"]))
    return tuple(_seeded(dropout, op.normed_projections, x, norm, _projections(parameters, "qkv", dropout)))


def _plain_projections(x: Tensor, norm: Tensor, dropout: Rates = (), **parameters: Tensor) -> tuple[Tensor, ...]:
    layers = _projections(parameters, "qkv", dropout)
    found = _seeded(dropout, reference.project, norm_reference.rms_norm(x, norm), layers, True)
    if (cos := parameters.get("cos")) is None:
        return found
    q, k = (y.unflatten(2, (-1, cos.shape[2])).transpose(1, 2) for y in found)
    return rope_reference.rope(q, k, cos, parameters["sin"])


def gated_mlp(
    x: Tensor, activation: Activation = SILU, interleaved: bool = False, tile: int | None = None, dropout: Rates = (),
    **parameters: Tensor,
) -> Tensor:  # fmt: skip
    layers = _projections(parameters, _ALL, dropout)
    return _seeded(dropout, op.gated_mlp, x, layers, Gating(activation, interleaved), tile)


def _plain_mlp(
    x: Tensor, activation: Activation = SILU, interleaved: bool = False, tile: int | None = None, dropout: Rates = (),
    **parameters: Tensor,
) -> Tensor:  # fmt: skip
    gate = partial(gated_reference.gated, activation=activation, interleaved=interleaved)
    return _seeded(dropout, reference.gated_mlp, x, _projections(parameters, _ALL, dropout), gate, True)


def _seeded(dropout: Rates, function: Callable[..., Any], x: Tensor, *rest: Any) -> Any:
    """Calls the function from a fixed seed, so that the op and its reference draw the same dropout masks."""
    if not dropout:
        return function(x, *rest)
    with torch.random.fork_rng([] if x.is_cpu else [x.device], device_type=x.device.type):
        (torch.default_generator if x.is_cpu else torch.get_device_module(x.device)).manual_seed(0)
        return function(x, *rest)


def _projections(given: dict[str, Any], names: Any, dropout: Rates) -> list[Projection]:
    """A layer's first adapter has the first scale and rate, and its second the second."""

    def adapters(name: str) -> tuple[Lora, ...]:
        own = [at for at in range(2) if f"{name}_a{at}" in given]
        rates = (*dropout, 0.0, 0.0)
        return tuple([Lora(given[f"{name}_a{at}"], given[f"{name}_b{at}"], _LORA_SCALES[at], rates[at]) for at in own])

    fp8 = given.get("fp8", False)
    return [
        Projection(given[name], given.get(f"{name}_bias"), adapters(name), given.get(f"{name}_magnitude"), fp8)
        for name in names
        if name in given
    ]


def _parameters(
    draw: Draw,
    shapes: dict[str, tuple[int, int]],
    bias: bool = False,
    adapted: tuple[str, ...] = (),
    frozen: tuple[str, ...] = (),
    dtype: torch.dtype | None = None,
    lora_dtype: torch.dtype | None = None,
    dora: tuple[str, ...] = (),
    least_rank: int = 6,
    dropout: Rates = (),
    fp8: bool = False,
) -> Arguments:
    """A layer has as many adapters as it has places in `adapted`."""
    lora_dtype = lora_dtype or dtype
    found: Arguments = {name: x for name, x in (("dropout", dropout), ("fp8", fp8)) if x}
    for rank, (name, (outputs, inputs)) in enumerate(shapes.items(), start=least_rank):
        found[name] = draw.normal(outputs, inputs, scale=inputs**-0.5, dtype=dtype, grad=name not in frozen)
        if bias:
            found[f"{name}_bias"] = draw.normal(outputs, scale=0.3, dtype=dtype)
        for at in range(adapted.count(name)):
            found[f"{name}_a{at}"] = draw.normal(rank + at, inputs, scale=inputs**-0.5, dtype=lora_dtype)
            found[f"{name}_b{at}"] = draw.normal(outputs, rank + at, scale=0.2, dtype=lora_dtype)
        if name in dora:
            found[f"{name}_magnitude"] = draw.normal(outputs, scale=0.3, mean=1.0, dtype=lora_dtype)
    return found


def _attention(*shape: int, outputs: tuple[int, ...] = (48, 24, 24), **options: Any) -> Callable[[Draw], Arguments]:
    def build(draw: Draw) -> Arguments:
        dtype, shapes = options.get("dtype"), {name: (n, shape[-1]) for name, n in zip("qkv", outputs, strict=False)}
        x, norm = draw.normal(*shape, dtype=dtype), draw.normal(shape[-1], scale=0.3, mean=1.0, dtype=dtype)
        return {"x": x, "norm": norm, **_parameters(draw, shapes, **options)}

    return build


def _rotated(batch: int, tokens: int, width: int, heads: int, channels: int) -> Callable[[Draw], Arguments]:
    def build(draw: Draw) -> Arguments:
        tables = {name: draw.normal(batch, tokens, channels, grad=False) for name in ("cos", "sin")}
        return _attention(batch, tokens, width, outputs=(heads * channels, 2 * channels), fp8=True)(draw) | tables

    return build


def _mlp(
    *shape: int, inner: int = 72, packed: bool = False, given: Arguments | None = None, **options: Any
) -> Callable[[Draw], Arguments]:
    def build(draw: Draw) -> Arguments:
        width = shape[-1]
        ins = {"gate": (2 * inner, width)} if packed else {"gate": (inner, width), "up": (inner, width)}
        x = draw.normal(*shape, dtype=options.get("dtype"), grad="x" not in options.get("frozen", ()))
        return {"x": x, **_parameters(draw, {**ins, "down": (width, inner)}, **options), **(given or {})}

    return build


def _cublas_matmuls(given: Arguments) -> Callable[[], object]:
    """A call that runs only each layer's three matmuls, by the vendor's library."""
    x, layers = given["x"].detach(), []
    for name in ("q", "k", "v", "gate", "up"):
        if name in given:
            layers.append((x, weight := given[name].detach(), x @ weight.T))
    if "down" in given:
        layers.append((layers[0][2], given["down"].detach(), x))

    def run() -> None:
        for rows, weight, d_y in layers:
            rows @ weight.T, d_y @ weight, d_y.T @ rows

    return run


def _qkv(tokens: int, width: int, *outputs: int) -> Callable[[Draw], Arguments]:
    return _attention(tokens, width, outputs=outputs)


def _adapted_qkv(tokens: int, width: int, rank: int, rate: float) -> Callable[[Draw], Arguments]:
    options: Arguments = {"adapted": tuple("qkv"), "frozen": tuple("qkv"), "least_rank": rank - 2, "dropout": (rate,)}
    return _attention(tokens, width, outputs=(width, width // 4, width // 4), **options)


def _whole_mlp(tokens: int, width: int, inner: int) -> Callable[[Draw], Arguments]:
    return _mlp(tokens, width, inner=inner)


_workload = partial(Workload, matmuls=_cublas_matmuls)
_CLAMPED = {"activation": clamped_silu(1.702, 7.0, "before", 1.0), "interleaved": True}
_in_epilogues = partial(Case, dtypes=HALVES, limits=CRAMPED)
_autocast = partial(Case, dtypes=HALVES, autocast=True)
_in_16_bits = partial(Case, dtypes=HALVES)
_in_fp8 = partial(Case, dtypes=(torch.bfloat16,), fp8=True)
_DROPS: dict[str, Any] = {"dropout": (0.3,), "bias": True}
_WIDE: dict[str, Any] = {"lora_dtype": torch.float32}

SPECS = (
    Spec(
        normed_projections,
        _plain_projections,
        cases=(
            Case("three", _attention(2, 19, 40), quick=True),
            Case("biases", _attention(37, 33, bias=True)),
            Case("lora-on-two", _attention(37, 40, adapted=("q", "v"), frozen=("q", "k", "v"), bias=True)),
            Case("several-adapters", _attention(37, 40, adapted=("q", "q", "k", "v", "v"), bias=True)),
            Case("dora", _attention(37, 40, adapted=("q", "k", "v"), dora=("q", "v"), frozen=("q",), bias=True)),
            Case("dora-dropout", _attention(37, 40, adapted=("q", "k", "v"), dora=("k", "v"), **_DROPS), quick=True),
            _in_16_bits("fp32-adapters", _attention(37, 40, adapted=("q", "v"), frozen=("q", "k", "v"), **_WIDE)),
            _autocast("fp32-weights", _attention(37, 40, adapted=("k",), bias=True, dtype=torch.float32)),
            Case("dropout", _attention(2, 19, 40, adapted=("q", "q", "k", "v"), dropout=(0.3,)), quick=True),
            Case("dropout-split", _attention(83, 170, adapted=("q", "v"), dropout=(0.1,)), limits=CRAMPED),
            _in_16_bits("dropout-rank-130", _attention(37, 40, adapted=("q",), least_rank=130, dropout=(0.5,))),
            _in_16_bits("rank-70", _attention(37, 40, adapted=("q", "v"), least_rank=70, bias=True)),
            _in_fp8("fp8", _attention(2, 70, 136, outputs=(144, 24, 24), frozen=("k",), fp8=True), quick=True),
            _in_fp8("fp8-rotated", _rotated(2, 19, 40, 7, 24), quick=True),
            _in_fp8("fp8-rotated-model-sized", _rotated(2, 2050, 1024, 16, 128), large=True),
            _in_fp8("fp8-lora", _attention(37, 40, adapted=("q", "v"), frozen=("q", "v"), fp8=True, **_DROPS)),
            Case("fp8-model-sized", _attention(4100, 2048, outputs=(2048, 512, 512), fp8=True), large=True, fp8=True),
            Case("model-sized", _attention(4096, 2048, outputs=(2048, 512, 512)), large=True),
            *[
                Case(f"model-sized-rank-{rank}", _adapted_qkv(4100, 2048, rank, rate), large=True)
                for rank, rate in ((16, 0.0), (8, 0.05), (32, 0.05), (64, 0.1))
            ],
        ),
        sample=lambda draw, tokens: _attention(tokens, 48, outputs=(40, 24))(draw),
        workloads=(_workload("{} x {} to {} + {} + {}", _qkv, (8192, 4096, 4096, 1024, 1024)),),
    ),
    Spec(
        gated_mlp,
        _plain_mlp,
        cases=(
            Case("swiglu", _mlp(2, 19, 40), quick=True),
            Case("biases-and-odd-sizes", _mlp(37, 33, inner=51, bias=True, given={"activation": GELU})),
            Case("packed", _mlp(37, 40, packed=True)),
            Case("interleaved", _mlp(37, 40, packed=True, given=_CLAMPED)),
            Case("lora", _mlp(37, 40, adapted=_ALL, frozen=_ALL)),
            Case("lora-on-the-last", _mlp(37, 40, adapted=("down",), frozen=("x", *_ALL))),
            Case("dora", _mlp(37, 40, adapted=_ALL, frozen=_ALL, dora=_ALL)),
            _in_16_bits("dora-dropout", _mlp(37, 136, adapted=_ALL, frozen=_ALL, dora=_ALL, **_DROPS, **_WIDE)),
            Case("dora-in-tiles", _mlp(37, 40, adapted=_ALL, dora=_ALL, bias=True, given={"tile": 16})),
            _in_16_bits("fp32-adapters", _mlp(37, 40, adapted=(*_ALL, "up"), frozen=_ALL, dora=("gate",), **_WIDE)),
            _autocast("fp32-weights", _mlp(37, 40, adapted=("up",), bias=True, dtype=torch.float32)),
            Case("loss-scale", _mlp(37, 40), dtypes=(torch.float16,), loss_scale=256.0),
            Case("many-tiles", _mlp(250, 24, inner=32, bias=True, given={"tile": 8}), quick=True),
            Case("tiles-with-lora", _mlp(37, 40, adapted=_ALL, frozen=_ALL, given={"tile": 16})),
            _in_epilogues("epilogues", _mlp(27, 40, inner=112), quick=True),
            _in_epilogues("epilogues-packed", _mlp(27, 40, inner=112, packed=True, given={"activation": GELU})),
            _in_epilogues("epilogues-frozen", _mlp(59, 40, inner=112, frozen=_ALL, given={"tile": 32})),
            Case("dropout", _mlp(37, 40, adapted=(*_ALL, "up"), frozen=_ALL, dropout=(0.1, 0.5))),
            _in_16_bits("fp32-adapters-dropout", _mlp(37, 40, adapted=_ALL, frozen=_ALL, dropout=(0.3,), **_WIDE)),
            _in_fp8("fp8", _mlp(140, 40, inner=136, fp8=True), quick=True),
            _in_fp8("fp8-packed", _mlp(37, 40, inner=128, packed=True, bias=True, fp8=True)),
            _in_fp8("fp8-interleaved", _mlp(37, 40, packed=True, given={"interleaved": True}, fp8=True)),
            _in_fp8("fp8-lora", _mlp(37, 40, adapted=_ALL, frozen=_ALL, fp8=True, **_WIDE)),
            _in_fp8(
                "fp8-weights-in-fp32", _mlp(37, 40, adapted=("down",), dtype=torch.float32, fp8=True), autocast=True
            ),
            Case("fp8-model-sized", _mlp(4200, 1024, inner=3072, fp8=True), large=True, fp8=True),
            _in_fp8(
                "fp8-model-sized-lora", _mlp(4201, 1024, inner=2880, adapted=_ALL, frozen=_ALL, fp8=True), large=True
            ),
            Case("model-sized", _mlp(4200, 1024, inner=3072), large=True),
            Case("model-sized-tiles", _mlp(5000, 512, inner=3072, given={"tile": 2176}), large=True),
        ),
        sample=lambda draw, tokens: _mlp(tokens, 48)(draw),
        workloads=(_workload("{} x {} x {}", _whole_mlp, (8192, 4096, 14336)),),
    ),
)
