"""The linear losses' cases, workloads and peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.ops.cross_entropy.spec import (
    BAD_OPTIONS,
    BAD_TARGETS,
    EVERY_OPTION,
    LIGER_STATS,
    likely_targets,
    with_options,
)
from tigon.ops.linear_loss import op, reference
from tigon.ops.spec import HALVES, Arguments, Case, Draw, Spec, Workload
from tigon.runtime.device import CRAMPED

_NO_DESCRIPTORS = {**CRAMPED, "descriptors": False}
_EIGHT_TOKENS = {**CRAMPED, "logit_tile": (8, 64)}
BAD_HEADS: tuple[tuple[str, Callable[[Arguments], Any]], ...] = (
    ("linear_weight", lambda given: given["linear_weight"].T),
    ("linear_weight", lambda given: given["linear_weight"][:0]),
    ("linear_weight", lambda given: given["linear_weight"].double()),
    ("linear_bias", lambda given: given["linear_bias"][1:]),
    ("logit_scale", lambda _: 0.0),
    ("memory_budget", lambda _: -1),
    ("memory_budget", lambda _: "1GB"),
)


def inputs(
    tokens: int,
    hidden_size: int,
    classes: int,
    *,
    spread: float = 3.0,
    bias: bool = False,
    frozen: tuple[str, ...] = (),
    weight_dtype: torch.dtype | None = None,
    rank: int = 0,
    **options: Any,
) -> Callable[[Draw], Arguments]:
    """The logits have a standard deviation of `spread`, and the targets are drawn from their softmax."""

    def build(draw: Draw) -> Arguments:
        hidden = draw.normal(tokens, hidden_size, grad="hidden" not in frozen)
        weight = draw.normal(
            classes, hidden_size, scale=spread / hidden_size**0.5, dtype=weight_dtype, grad="head" not in frozen
        )
        head = weight.detach().to(hidden.dtype).T
        target = torch.cat([likely_targets(draw, rows @ head) for rows in hidden.detach().split(2048)])
        given = {"hidden": hidden, "linear_weight": weight, **with_options(draw, target, classes, **options)}
        if bias:
            given["linear_bias"] = draw.normal(classes, scale=0.5, dtype=weight_dtype, grad="head" not in frozen)
        if rank:  # LoRA, in fp32 as PEFT keeps it
            given["lora_hidden"] = draw.normal(tokens, rank, dtype=torch.float32)
            given["lora_weight"] = draw.normal(classes, rank, scale=0.5 * rank**-0.5, dtype=torch.float32)
        return given

    return build


def with_competitors(tokens: int, hidden_size: int, classes: int, gaps: tuple[float, ...], **options: Any) -> Callable:
    """Each token has one class whose logit lies about one of the `gaps` above the others'."""

    def build(draw: Draw) -> Arguments:
        given = inputs(tokens, hidden_size, classes, spread=1.0, **options)(draw)
        hidden, weight = given["hidden"].detach(), given["linear_weight"].detach()
        # The first channels pick the competitors: token t raises class competitors[t % 8] through channel t % 8.
        token, channel = torch.arange(tokens, device=draw.device), torch.arange(8, device=draw.device)
        hidden[:, :8], weight[:, :8] = 0, 0
        hidden[token, token % 8] = hidden.new_tensor(gaps)[token % len(gaps)] / 4
        weight[draw.integers(8, below=classes), channel] = 4
        return given

    return build


def confident(draw: Draw) -> Arguments:
    given = inputs(24, 64, 200, spread=1.0, reduction="none")(draw)
    given["hidden"].detach().add_(given["linear_weight"].detach()[given["target"]], alpha=16)
    return given


def masked_classes(draw: Draw) -> Arguments:
    given = inputs(12, 16, 200, bias=True)(draw)
    given["linear_bias"].detach()[:130] = -torch.inf
    return {**given, "target": 130 + draw.integers(12, below=70)}


def _in_fp16(*shape: int) -> Callable[[Draw], Arguments]:
    return lambda draw: inputs(*shape)(Draw(torch.float16, draw.device, draw.generator.initial_seed()))


def bare_matmuls(given: Arguments) -> Callable[[], object]:
    """Returns the benchmark's floor: cuBLAS's matmuls for the logits and the wanted gradients, on realistic values.

    The width and the classes are padded to multiples of 8. At other sizes cuBLAS is several times slower.
    """
    classes, width = given["linear_weight"].shape
    hidden = F.pad(given["hidden"].detach(), (0, -width % 8))
    weight = F.pad(given["linear_weight"].detach().to(hidden.dtype), (0, -width % 8, 0, -classes % 8))
    logits, d_hidden, d_weight = hidden @ weight.T, torch.empty_like(hidden), torch.empty_like(weight)
    d_logits = logits.softmax(-1)

    def run() -> None:
        torch.mm(hidden, weight.T, out=logits)
        torch.mm(d_logits, weight, out=d_hidden)
        if given["linear_weight"].requires_grad:
            torch.mm(d_logits.T, hidden, out=d_weight)

    return run


def _liger(**settings: Any) -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as fused

    return lambda hidden, linear_weight, target, softcap=None, memory_budget=None, scale_by_probability=False: fused(
        hidden, linear_weight, target, softcap=softcap, use_token_scaling=scale_by_probability, **settings
    )


def _liger_stats() -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as fused

    return lambda hidden, linear_weight, target, z_loss: (
        fused(hidden, linear_weight, target, lse_square_scale=z_loss, **LIGER_STATS).loss
    )


def _cut_cross_entropy() -> Callable[..., Any]:
    from cut_cross_entropy import linear_cross_entropy  # type: ignore[import-not-found]

    def loss(hidden: Tensor, linear_weight: Tensor, target: Tensor, softcap: Any = None, **options: Any) -> Tensor:
        _refuse(options)
        # Autocast does not reach its kernels, so an fp32 head is cast for them.
        return linear_cross_entropy(hidden, linear_weight.to(hidden.dtype), target, softcap=softcap)

    return loss


def trl_stats() -> Callable[..., Any]:
    """Returns TRL's chunked log-probabilities, with the chunk size that its trainers use."""
    from trl.kernels import ChunkedLogProbFunction

    return lambda hidden, linear_weight, target, stats=("entropy",), token_ids=None, softcap=None: (
        ChunkedLogProbFunction.apply(
            hidden, linear_weight, None, target, 1.0, 32768, softcap, 1.0, stats, None, token_ids
        )
    )


def _trl() -> Callable[..., Any]:
    logprobs = partial(trl_stats(), stats=())

    def loss(hidden: Tensor, linear_weight: Tensor, target: Tensor, softcap: Any = None, **options: Any) -> Tensor:
        _refuse(options)
        scored = target >= 0  # its trainers drop the others first
        return -logprobs(hidden[scored], linear_weight, target[scored], softcap=softcap)[0].mean()

    return loss


def _native(chunked: bool) -> Callable[..., Any]:
    recent: Any = torch.nn
    settings = recent.LinearCrossEntropyOptions() if chunked else None

    def loss(hidden: Tensor, linear_weight: Tensor, target: Tensor, **options: Any) -> Tensor:
        _refuse(options)
        return recent.functional.linear_cross_entropy(hidden, linear_weight.to(hidden.dtype), target, options=settings)

    return loss


def _refuse(options: Arguments) -> None:
    if lacking := options.keys() - {"memory_budget"}:
        raise NotImplementedError(f"it has no {', '.join(sorted(lacking))}")


_PEERS: dict[str, Callable[[], Callable[..., Any]]] = {
    "Liger": _liger,
    "Liger, chunk_mem_const=8": partial(_liger, chunk_mem_const=8),
    "CCE": _cut_cross_entropy,
    "TRL": _trl,
}
if hasattr(F, "linear_cross_entropy"):
    _PEERS |= {"native": partial(_native, False), "native, chunked": partial(_native, True)}

LLAMA = (8192, 4096, 128256)
# Sizes that are no multiple of 8, as after adding a token, each before the next that is.
_ODD_AND_NEXT = (
    (5003, 1600, 50257), (5003, 1600, 50264), (5003, 1601, 50264), (5003, 1608, 50264), (8192, 4096, 32001),
    (8192, 4096, 32008), (8192, 4096, 128257), (8192, 4096, 128264), (8192, 1024, 151665), (8192, 1024, 151672),
)  # fmt: skip
GAPS = (0.0, 12.0, 26.0, 30.0, 60.0, 80.0, 88.0, 100.0, 500.0)
_AMPLE = 2**30
_scaled = partial(inputs, scale_by_probability=True)
_lora = partial(inputs, frozen=("head",))
workload = partial(Workload, matmuls=bare_matmuls, by_row=("hidden", "target", "token_ids"))
_cramped = partial(Case, limits=CRAMPED)
_lora_case = partial(Case, dtypes=(torch.bfloat16,))
_folded = partial(Case, limits={"many_classes": 0})  # a small head, computed as a large one is

SPECS = (
    Spec(
        op.linear_cross_entropy,
        reference.linear_cross_entropy,
        cases=(
            _folded("mean", inputs(37, 72, 300, ignored=0.2), quick=True),
            Case("sum", inputs(20, 32, 100, reduction="sum", ignore_index=0, ignored=0.3)),
            _folded("per-token", inputs(20, 32, 100, reduction="none", ignored=0.2, bias=True)),
            _folded("odd-sizes", inputs(19, 37, 101, logit_scale=0.7)),
            _folded("padded-hidden-size", inputs(19, 75, 101, bias=True)),
            Case("one-class", inputs(5, 16, 1)),
            _folded("weights-and-z-loss", inputs(20, 32, 100, weighted=True, z_loss=1e-2)),
            Case("small-head", inputs(512, 3, 40, spread=3e-3, bias=True)),
            Case("smoothing", inputs(20, 32, 100, label_smoothing=0.1)),
            _folded("softcap", inputs(20, 32, 100, softcap=5.0, logit_scale=2.0)),
            Case("every-option", inputs(24, 40, 300, bias=True, logit_scale=0.5, **EVERY_OPTION), quick=True),
            _folded("small-logits", inputs(512, 32, 40, spread=3e-3)),
            # Most classes are no token's target, and PyTorch's rounding of such logits costs it nothing.
            _folded("logits-near-zero", inputs(33, 64, 600, spread=3e-3, frozen=("hidden",))),
            _cramped("logits-near-zero-token-chunks", inputs(99, 16, 400, spread=3e-3, memory_budget=2**15)),
            _folded("few-classes", inputs(512, 32, 40, bias=True)),
            _folded("deep", inputs(8, 4096, 72, reduction="none")),
            _folded("confident", confident),
            _folded("confidently-wrong", with_competitors(256, 32, 40, (20.0,))),
            _folded("frozen-backbone", inputs(20, 32, 100, bias=True, frozen=("hidden",))),
            _folded(
                "fp32-head", inputs(20, 32, 100, bias=True, weight_dtype=torch.float32), dtypes=HALVES, autocast=True
            ),
            Case("loss-scale", inputs(128, 32, 2000), dtypes=(torch.float16,), loss_scale=1024.0),
            _cramped("masked-classes", masked_classes),
            _cramped("logits-in-the-gradient", inputs(32, 32, 330, memory_budget=_AMPLE)),
            _cramped("no-descriptors", inputs(20, 24, 150, bias=True), limits=_NO_DESCRIPTORS),
            _cramped("lean", inputs(80, 32, 200, bias=True, memory_budget=0, reduction="none")),
            _cramped("lean-every-option", inputs(72, 16, 140, memory_budget=0, reduction="none", **EVERY_OPTION)),
            Case("many-tiles", inputs(512, 16, 32, memory_budget=0, reduction="none"), limits=_EIGHT_TOKENS),
            _cramped("token-chunks", inputs(170, 16, 70, bias=True, weighted=True, memory_budget=0)),
            _cramped("token-chunks-every-option", inputs(100, 16, 90, memory_budget=0, **EVERY_OPTION)),
            _cramped("token-chunks-loss-scale", inputs(100, 16, 100), dtypes=(torch.float16,), loss_scale=1024.0),
            _cramped("frozen-head", inputs(100, 16, 100, frozen=("head",), reduction="none", softcap=8.0)),
            _cramped("unlikely-targets", with_competitors(27, 32, 100, GAPS), quick=True),
            _cramped("unlikely-targets-lean", with_competitors(72, 32, 140, GAPS, memory_budget=0, reduction="none")),
            _cramped("unlikely-targets-token-chunks", with_competitors(100, 32, 90, GAPS, memory_budget=0)),
            # Half the channels are nearly empty here, so an element in which heavy terms cancel is judged on its own.
            _cramped("heavy-terms-cancel", with_competitors(27, 16, 100, GAPS, frozen=("hidden",))),
            _cramped("heavy-terms-cancel-token-chunks", with_competitors(100, 16, 90, GAPS, frozen=("hidden",))),
            _folded("by-probability", _scaled(37, 32, 100, bias=True, ignored=0.2)),
            _cramped("by-probability-token-chunks", _scaled(100, 16, 90, memory_budget=0)),
            _cramped("by-probability-unlikely-targets", with_competitors(27, 32, 100, GAPS, scale_by_probability=True)),
            _folded("lora", _lora(37, 72, 300, rank=8, bias=True, ignored=0.2)),
            _cramped("lora-token-chunks", _lora(100, 16, 90, rank=1, memory_budget=0), dtypes=HALVES),
            _lora_case(
                "lora-lean-odd-sizes",
                _lora(40, 21, 140, rank=72, memory_budget=0, reduction="none"),
                limits=CRAMPED,
            ),
            _lora_case("lora-padded-hidden-size", _lora(19, 75, 101, rank=4)),
            _lora_case("lora-trained-head", inputs(20, 32, 100, rank=4)),
            _lora_case("model-sized-lora", _lora(6000, 256, 32000, rank=16), large=True),
            Case("model-sized", inputs(2048, 512, 50257, ignored=0.001), large=True),
            Case("model-sized-by-probability", _scaled(6000, 256, 32000), large=True),
            Case("model-sized-logits-near-zero", inputs(1056, 1024, 32000, spread=3e-3), large=True),
            Case("model-sized-lean", inputs(4096, 512, 32000, memory_budget=0, reduction="none"), large=True),
            Case("model-sized-token-chunks", inputs(6000, 256, 32000, softcap=30.0), large=True),
            Case("model-sized-unlikely-targets", with_competitors(4096, 1024, 24000, GAPS), large=True),
        ),
        sample=lambda draw, tokens: inputs(tokens, 48, 208, bias=True, ignored=0.2, z_loss=1e-3)(draw),
        bad_arguments=(*BAD_HEADS, *BAD_TARGETS, *BAD_OPTIONS, ("scale_by_probability", lambda _: 1)),
        workloads=(
            workload("{} x {} x {}", inputs, LLAMA),
            workload("{} x {} x {}", inputs, (2048, 4096, 128256)),
            workload("{} x {} x {}", inputs, (32768, 4096, 128256)),
            workload("{} x {} x {}", inputs, (8192, 1024, 151936)),
            workload("{} x {} x {}, softcap", partial(inputs, softcap=30.0), (8192, 2304, 256000)),
            workload("{} x {} x {}, memory_budget=0", partial(inputs, memory_budget=0), LLAMA),
            workload("{} x {} x {}, half ignored", partial(inputs, ignored=0.5), LLAMA),
            workload("{} x {} x {}, fp32 head", partial(inputs, weight_dtype=torch.float32), LLAMA, autocast=True),
            workload("{} x {} x {}, frozen head", partial(inputs, frozen=("head",)), LLAMA),
            workload("{} x {} x {}, scale_by_probability", _scaled, LLAMA),
            workload("{} x {} x {}, fp16", _in_fp16, LLAMA),
            *(workload("{} x {} x {}", inputs, shape) for shape in _ODD_AND_NEXT),
        ),
        peers=_PEERS,
    ),
    Spec(
        op.linear_cross_entropy_stats,
        reference.linear_cross_entropy_stats,
        cases=(
            Case("mean", inputs(37, 40, 300, ignored=0.2, z_loss=1e-3), quick=True),
            _cramped("every-option", inputs(20, 16, 200, bias=True, ignored=0.2, reduction="none", **EVERY_OPTION)),
            _cramped("lean", inputs(72, 16, 140, memory_budget=0, reduction="none", z_loss=1e-3)),
            _cramped("token-chunks", inputs(100, 16, 90, memory_budget=0)),
            _cramped("by-probability", _scaled(20, 16, 140, ignored=0.2, memory_budget=0, **EVERY_OPTION)),
            Case("model-sized", inputs(2048, 512, 50257, ignored=0.1, z_loss=1e-4), large=True),
        ),
        sample=lambda draw, tokens: inputs(tokens, 48, 208, bias=True, ignored=0.2, **EVERY_OPTION)(draw),
        bad_arguments=(*BAD_HEADS, *BAD_TARGETS, *BAD_OPTIONS),
        workloads=(workload("{} x {} x {}, z-loss", partial(inputs, z_loss=1e-4), LLAMA),),
        peers={"Liger": _liger_stats},
    ),
    Spec(
        op.linear_logprobs,
        reference.linear_logprobs,
        cases=(
            _folded("temperature", inputs(37, 40, 300, ignored=0.2, temperature=0.7), quick=True),
            _folded("every-option", inputs(20, 32, 100, bias=True, logit_scale=0.5, softcap=4.0, temperature=1.5)),
            _cramped("frozen-head", inputs(100, 16, 100, frozen=("head",), temperature=0.7)),
            _cramped("unlikely-targets", with_competitors(27, 32, 100, GAPS, temperature=0.5)),
            _lora_case("lora", _lora(20, 32, 330, rank=4, ignored=0.2, memory_budget=_AMPLE), limits=CRAMPED),
            _lora_case("model-sized-lora", _lora(4096, 200, 32000, rank=80, ignored=0.3), large=True),
            Case("model-sized", inputs(4096, 1024, 32000, ignored=0.3, temperature=0.8), large=True),
        ),
        sample=lambda draw, tokens: inputs(tokens, 48, 208, bias=True, ignored=0.2, temperature=0.8)(draw),
        bad_arguments=(*BAD_HEADS, *BAD_TARGETS, ("temperature", lambda _: 0.0)),
        workloads=(workload("{} x {} x {}", inputs, LLAMA),),
        peers={"TRL": lambda: partial(trl_stats(), stats=())},
    ),
)
