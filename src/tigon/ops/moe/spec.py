"""The expert layer's cases, workloads and peers."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.ops.gated import spec as gated
from tigon.ops.moe import op, reference
from tigon.ops.spec import HALVES, Arguments, Case, Draw, Spec, Workload
from tigon.runtime.device import CRAMPED

GPT_OSS: dict[str, Any] = {**gated.GPT_OSS, "interleaved": True}


def inputs(
    tokens: int,
    hidden: int,
    experts: int,
    width: int,
    top: int,
    *,
    skew: float = 0.0,
    elsewhere: float = 0.0,
    scale: float = 1.0,
    bias: bool = False,
    transposed: bool = False,
    frozen: bool = False,
    weight_dtype: torch.dtype | None = None,
    ranks: tuple[int, int] = (0, 0),
    lora_dtype: torch.dtype | None = None,
    **options: Any,
) -> Callable[[Draw], Arguments]:
    """Expert e is chosen in proportion to (e + 1) ** -skew, and a share of the choices is served `elsewhere`.

    `ranks` are those of LoRA on the two weights, or 0 for none. Its factors have PEFT's layout.
    """

    def build(draw: Draw) -> Arguments:
        def weight(rows: int, columns: int) -> Tensor:
            shape = (columns, rows) if transposed else (rows, columns)
            values = draw.normal(experts, *shape, scale=columns**-0.5, dtype=weight_dtype, grad=False)
            return (values.mT if transposed else values).requires_grad_(not frozen)

        outputs = width if options.get("activation") == "relu_squared" else 2 * width
        gumbel = draw.uniform(tokens, experts).log_().neg_().log_().neg_()
        scores, ids = (gumbel - skew * torch.arange(1, experts + 1, device=draw.device).log()).topk(top)
        given = {
            "x": draw.normal(tokens, hidden, scale=scale),
            "gate_up": weight(outputs, hidden),
            "down": weight(hidden, width),
            "expert_ids": ids.masked_fill(draw.uniform(tokens, top) < elsewhere, experts),
            "expert_weights": scores.softmax(-1).to(weight_dtype or draw.dtype).requires_grad_(),
        }
        for name, size in (("gate_up_bias", outputs), ("down_bias", hidden)) if bias else ():
            given[name] = draw.normal(experts, size, scale=0.3, dtype=weight_dtype, grad=not frozen)
        for name, rank in zip(("gate_up", "down"), ranks, strict=True):
            if rank:
                _, rows, columns = given[name].shape
                b = draw.normal(rows, rank, experts, scale=0.5 * rank**-0.5, dtype=lora_dtype, grad=False)
                given[f"{name}_a"] = draw.normal(experts, rank, columns, scale=columns**-0.5, dtype=lora_dtype)
                given[f"{name}_b"] = b.permute(2, 0, 1).requires_grad_()
        return given | options

    return build


def _one_expert(draw: Draw) -> Arguments:
    """Routes every choice of every token to the same expert."""
    given = inputs(40, 16, 4, 16, 2, bias=True)(draw)
    return given | {"expert_ids": torch.full_like(given["expert_ids"], 2)}


def _small_shares(draw: Draw, **options: Any) -> Arguments:
    """Builds routing weights as small as with hundreds of experts. Times a small activation, they underflow fp16."""
    given = inputs(20, 32, 3, 32, 2, scale=0.03, **options)(draw)
    given["expert_weights"].detach().mul_(0.01)
    return given


def _clear_of_the_clamps(draw: Draw) -> Arguments:
    """Biases put each gate and up well inside its limit, or well past it.

    A clamp's gradient jumps, and the kernel rounds a sum with LoRA once where PyTorch does twice. At the limit, either
    side is right, and among millions of elements some would fall on one that no run of the reference took.
    """
    given = _lora(1024, 720, 8, 720, 4, ranks=(24, 80), scale=0.8, bias=True, transposed=True, **GPT_OSS)(draw)
    sides = draw.integers(*given["gate_up_bias"].shape, below=4)
    given["gate_up_bias"] += 2 * GPT_OSS["limit"] * ((sides == 0).int() - (sides == 1).int())
    return given


def _dense_matmuls(given: Arguments) -> Callable[[], object]:
    """Returns the benchmark's floor: the same arithmetic with one expert, by cuBLAS."""
    rows = given["x"].detach().repeat(given["expert_ids"].shape[1], 1)
    first, second = given["gate_up"].detach()[0], given["down"].detach()[0]
    packed = rows @ first.T
    activated = packed[:, : second.shape[1]].contiguous()

    def run() -> None:
        for x, weight, d_y in ((rows, first, packed), (activated, second, rows)):
            x @ weight.T, d_y @ weight, d_y.T @ x

    return run


def _grouped_mm() -> Callable[..., Any]:
    from transformers.integrations.moe import grouped_mm_experts_forward

    def run(
        x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, expert_weights: Tensor, activation: str = "swiglu"
    ) -> Tensor:
        layer: Any = SimpleNamespace(
            gate_up_proj=gate_up, up_proj=gate_up, down_proj=down, num_experts=len(down), has_bias=False,
            has_gate=activation == "swiglu", act_fn=lambda up: up.relu().square(),
            is_transposed=False, has_post_expert_norm=False, _is_expert_parallel=False,
            _apply_gate=lambda packed: F.silu((halves := packed.chunk(2, -1))[0]) * halves[1],
        )  # fmt: skip
        return grouped_mm_experts_forward(layer, x, expert_ids, expert_weights)

    return run


def _workload(tokens: int, layer: tuple[int, int, int, int], skew: float = 0.0, **options: Any) -> Workload:
    """The reference reads each expert's count on the host, so the compiler would build anew for every routing."""
    label = "{0} x {1}, top {4} of {2} x {3}" + (", skewed" if skew else "") + (", ungated" if options else "")
    build = partial(inputs, skew=skew, **options)
    return Workload(label, build, (tokens, *layer), matmuls=_dense_matmuls, without=("compile",))


_QWEN, _MIXTRAL, _NEMOTRON = (2048, 128, 768, 8), (4096, 8, 14336, 2), (2688, 128, 1856, 6)
_lora = partial(inputs, frozen=True, lora_dtype=torch.float32, lora_scale=0.7)
_ungated = partial(inputs, activation="relu_squared")
_cramped = partial(Case, limits=CRAMPED)
_structural = partial(Case, dtypes=(torch.bfloat16,))  # what these reach does not depend on the dtype

SPECS = (
    Spec(
        op.moe,
        reference.moe,
        cases=(
            Case("swiglu", inputs(37, 64, 4, 48, 2), quick=True),
            _cramped("many-tiles", inputs(24, 48, 3, 40, 2, bias=True), quick=True),
            Case("odd-sizes", inputs(19, 37, 3, 21, 3, activation="geglu", bias=True)),
            _cramped("gpt-oss", inputs(12, 24, 3, 36, 2, scale=4.0, bias=True, transposed=True, **GPT_OSS)),
            _cramped("ungated", _ungated(19, 24, 3, 37, 2, bias=True, elsewhere=0.2), quick=True),
            _structural("ungated-lora", _lora(12, 24, 3, 21, 2, ranks=(4, 8), activation="relu_squared")),
            _structural("transposed", inputs(20, 32, 3, 48, 2, transposed=True)),
            _structural("idle-experts", inputs(30, 32, 6, 16, 1, skew=3.0, bias=True)),
            _structural("one-expert", _one_expert, limits=CRAMPED),
            _structural("other-ranks", inputs(40, 16, 3, 16, 2, elsewhere=0.6, bias=True), limits=CRAMPED),
            _structural("no-token-here", inputs(5, 16, 2, 16, 2, elsewhere=1.0, bias=True)),
            _structural("frozen-experts", inputs(20, 32, 3, 32, 2, bias=True, frozen=True)),
            Case("small-values", inputs(20, 32, 2, 32, 2, scale=3e-3)),
            Case("long-runs", inputs(512, 16, 2, 16, 1)),
            Case("deep", inputs(8, 2048, 1, 16, 1)),
            Case(
                "fp32-weights",
                inputs(20, 32, 3, 32, 2, bias=True, weight_dtype=torch.float32),
                dtypes=HALVES,
                autocast=True,
            ),
            Case("loss-scale", _small_shares, dtypes=(torch.float16,), loss_scale=1024.0),
            Case("lora", _lora(37, 64, 3, 48, 2, ranks=(16, 8)), quick=True),
            _structural("lora-odd-sizes", _lora(19, 37, 3, 21, 3, ranks=(1, 24), elsewhere=0.3), limits=CRAMPED),
            _structural("lora-on-gate-up", _lora(12, 24, 4, 36, 1, ranks=(72, 0), skew=3.0, frozen=False)),
            _structural(
                "lora-on-down",
                _lora(12, 24, 3, 36, 2, ranks=(0, 4), lora_dtype=None, bias=True, transposed=True, **GPT_OSS),
            ),
            Case(
                "lora-loss-scale",
                partial(_small_shares, frozen=True, ranks=(4, 4), lora_dtype=torch.float32),
                dtypes=(torch.float16,),
                autocast=True,
                loss_scale=1024.0,
            ),
            Case("model-sized", inputs(2048, 1024, 16, 384, 4, skew=1.0, elsewhere=0.1), large=True),
            Case(
                "model-sized-gpt-oss",
                inputs(1024, 720, 8, 720, 4, scale=3.0, bias=True, transposed=True, **GPT_OSS),
                large=True,
            ),
            Case(
                "model-sized-lora",
                _lora(2048, 1024, 16, 384, 4, ranks=(16, 16), skew=1.0, elsewhere=0.1),
                dtypes=(torch.bfloat16,),
                large=True,
            ),
            Case("model-sized-lora-gpt-oss", _clear_of_the_clamps, dtypes=(torch.bfloat16,), large=True),
            Case("model-sized-ungated", _ungated(2048, 672, 16, 464, 6, skew=1.0), dtypes=HALVES, large=True),
            Case("hundreds-of-experts", inputs(300, 64, 260, 32, 8), large=True),
        ),
        sample=lambda draw, tokens: inputs(tokens, 48, 2, 32, 2, elsewhere=0.1)(draw),
        bad_arguments=(
            ("gate_up", lambda given: given["gate_up"].mT),
            ("gate_up", lambda given: given["gate_up"][:, 1:]),
            ("gate_up", lambda given: given["gate_up"][0]),
            ("gate_up", lambda given: given["gate_up"].float()),
            ("down", lambda given: given["down"].mT),
            ("gate_up_bias", lambda given: given["gate_up"][:, 0]),
            ("down_bias", lambda given: given["down"][:, 0]),
            ("lora_scale", lambda _: "1"),
            ("expert_ids", lambda given: given["expert_ids"][1:]),
            ("expert_ids", lambda given: given["expert_ids"][:, 0]),
            ("expert_weights", lambda given: given["expert_weights"][:, :1]),
            ("activation", lambda _: "relu"),
            ("interleaved", lambda _: 1),
            ("limit", lambda _: -1.0),
        ),
        workloads=(
            _workload(16384, _QWEN),
            _workload(16384, _QWEN, skew=1.5),
            _workload(512, _QWEN),
            _workload(8192, _MIXTRAL),
            _workload(8192, _MIXTRAL, skew=3.0),
            _workload(512, _MIXTRAL),
            _workload(8192, _NEMOTRON, activation="relu_squared"),
        ),
        peers={"grouped_mm": _grouped_mm},
    ),
)
