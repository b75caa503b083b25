"""Checks and times a whole training step: forward, backward and fused AdamW, in bf16."""

import copy
import dataclasses
import functools
import gc
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tigon.bench import ragged
from tigon.bench.adapting import with_lora, without_dropout
from tigon.bench.architectures import build_model, enable_checkpointing, has_delta_nets, has_recurrences, has_windows
from tigon.bench.comparison import Comparison
from tigon.bench.fla_peer import FLA, with_fla, with_fla_and_tigon, without_packages
from tigon.bench.implementations import (
    IMPLEMENTATIONS,
    TORCHAO,
    SetUp,
    as_it_is,
    with_tigon,
    with_tigon_and_a_cache,
    with_tigon_compiled,
)
from tigon.bench.judging import Judge, check_implementations
from tigon.bench.measure import Mark, in_one_piece, time_implementations, unmarked
from tigon.bench.results import FIRST_PASS, TIGON, Pass, Spread
from tigon.bench.scenarios import Scenario
from tigon.bench.step_oracle import LOSS, judge_for, judged_weights
from tigon.patching.batch.graphs import graph_bytes

# Batches in a turn. More than one lets the host run ahead of the device, as it does in training.
_BATCHES = 3
_TURN_MS = 200  # so a model of a billion weights gets about half the rounds
# Liger's loss waits for the device, which a graph forbids. Eager stays out because all pools are held at once.
_NOT_IN_GRAPHS = ("eager", "Liger")
_REPLAYED = f"{TIGON}, graphs=True"
_CAPTURING_PASSES = 4  # over its batches: two that wait, one that captures, and one after the largest has come


class Step:
    """One implementation's step. All share the weights and the optimizer, or they would not fit side by side."""

    def __init__(
        self, model: Any, optimizer: torch.optim.Optimizer, scenario: Scenario, set_up: SetUp | None = None
    ) -> None:
        """With no `set_up`, the model is this step's alone, and is run as it is."""
        self._optimizer, self._scenario, self._judged = optimizer, scenario, judged_weights(model)
        self._device_type = next(model.parameters()).device.type
        if set_up is not None:
            model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
            if scenario.checkpointing:
                enable_checkpointing(model)
        self._model, self._scope = model, (set_up or as_it_is)(model)

    def __call__(self, mark: Mark = unmarked, /, **inputs: Any) -> Tensor:
        try:
            loss = self._passes(mark, inputs)
            self._optimizer.step()
        finally:  # an implementation that runs out of memory must leave the next one no gradients
            self._optimizer.zero_grad()
        mark(None)
        return loss

    def results(self, **inputs: Any) -> dict[str, Tensor]:
        """The loss and the gradients, of the weights that are judged. The weights stay as they are."""
        try:
            loss = self._passes(unmarked, inputs)
            return {LOSS: loss} | {name: x.grad for name, x in self._judged.items() if x.grad is not None}
        finally:
            self._optimizer.zero_grad()

    def judged(self, **inputs: Any) -> dict[str, Tensor]:
        with without_dropout(self._model):
            return self.results(**inputs)

    def graph_bytes(self) -> int:
        """The memory that its CUDA graphs hold, almost none of which PyTorch counts as allocated."""
        return graph_bytes(self._model)

    def _passes(self, mark: Mark, inputs: dict[str, Any]) -> Tensor:
        batches = self._scenario.accumulation
        with self._scope():  # backward too, since checkpointing runs forward again there
            for _ in range(batches):
                with torch.autocast(self._device_type, torch.bfloat16, enabled=self._scenario.autocast):
                    loss = self._model(**inputs).loss
                mark(Pass.FORWARD)
                (loss / batches if batches > 1 else loss).backward()
                mark(Pass.BACKWARD)
        return loss.detach()


def implementations_in(scenario: Scenario, patch: Callable[..., object]) -> dict[str, SetUp]:
    ours: dict[str, SetUp] = {TIGON: functools.partial(with_tigon, patch=patch)}
    if scenario.compiled:
        return {**ours, f"{TIGON}, compiled": functools.partial(with_tigon_compiled, patch=patch)}
    if scenario.fp8:
        ours = {TIGON: functools.partial(with_tigon, patch=patch, fp8=True), f"{TIGON}, bf16": ours[TIGON]}
        return ours if scenario.lora_rank else ours | TORCHAO
    if scenario.long:  # eager's logits alone would fill the card
        return {**ours, f"{TIGON}, offload=True": functools.partial(with_tigon, patch=patch, offload=True)}
    if scenario.replayed:
        ours[_REPLAYED] = functools.partial(with_tigon, patch=patch, graphs=True)
    if scenario.cache:
        ours[f"{TIGON}, with a cache"] = functools.partial(with_tigon_and_a_cache, patch=patch)
    if has_recurrences(scenario.architecture):  # the compiler would unroll eager's loop over the chunks
        peers: dict[str, SetUp] = {FLA: with_fla}
        peers[f"{FLA}, with {TIGON}"] = functools.partial(with_fla_and_tigon, patch=patch)
        return {**ours, "eager": without_packages, **(peers if has_delta_nets(scenario.architecture) else {})}
    return {
        name: implementation
        for name, implementation in (IMPLEMENTATIONS | ours).items()
        if not (scenario.graph and name in _NOT_IN_GRAPHS)
    }


@dataclasses.dataclass(frozen=True)
class Trial:
    """All that an implementation in another process needs for the same check and the same steps."""

    scenario: Scenario
    adapters: dict[str, Tensor]  # as they were at the check
    judged: ragged.Batch
    timed: ragged.Batch | ragged.Batches


def measure_step(
    comparison: Comparison,
    scenario: Scenario,
    patch: Callable[..., object],
    warm_up: bool = False,
    wait_for_peer: Callable[[], object] | None = None,
) -> tuple[Trial, Judge] | None:
    """With `warm_up`, each implementation only runs each batch once on two layers, to fill the compilers' caches.

    The result is for a peer in another process, if there is one to wait for.
    """
    offered, device = implementations_in(scenario, patch), comparison.meter.device
    implementations = comparison.admit(offered)
    if (prepared := comparison.for_all("building the model", lambda: prepare(scenario, device, warm_up))) is None:
        return None
    model, optimizer = prepared
    steps = comparison.enter(
        {n: functools.partial(Step, model, optimizer, scenario, r) for n, r in implementations.items()}
    )
    if comparison.is_unsupported:
        return None
    timed: ragged.Batch | ragged.Batches
    if scenario.ragged:  # batches are drawn for those left out too, so that the others' stay the same
        timed = ragged.draw_batches(scenario, offered, model.config.vocab_size, device)
        judged = timed.warm_up[-1]  # it runs the code for any length, and has none of the timed shapes
    else:
        timed = draw_inputs(model, scenario)
        judged = {name: x[:, : scenario.judged_tokens] for name, x in timed.items()}

    def run(step: Callable[..., Any], batch: ragged.Batch) -> Any:
        call = functools.partial(step, **batch)
        return (comparison.meter.graph(call) if scenario.graph else call)()

    def run_once(name: str, step: Step) -> None:
        if isinstance(timed, ragged.Batches):
            batches = [*timed.warm_up, *timed.timed[name]] if warm_up else timed.warm_up[:-1]
        else:
            batches = [judged, *[timed] * bool(scenario.judged_tokens)] if warm_up else []
        for batch in batches:
            run(step.results, batch)
            if warm_up:
                comparison.meter.return_blocks()  # other processes are warming up on this device

    comparison.each(steps, run_once)
    if warm_up:
        return None
    judge = check_implementations(
        comparison,
        lambda: judge_for(model, judged, scenario.autocast, scenario.fp8),
        lambda name: run(steps[name].judged, judged),
    )
    adapters = {name: x.detach().to("cpu", copy=True) for name, x in model.named_parameters() if "lora_" in name}
    if wait_for_peer is None:
        judge = None  # its gradients would count towards every peak
    else:
        wait_for_peer()
    time_steps(comparison, scenario, steps, timed)
    return None if judge is None else (Trial(scenario, adapters, judged, timed), judge)


def time_steps(
    comparison: Comparison, scenario: Scenario, steps: Mapping[str, Step], timed: ragged.Batch | ragged.Batches
) -> None:
    def capture(name: str, step: Step) -> int:
        for batch in (timed.timed[name] if isinstance(timed, ragged.Batches) else [timed]) * _CAPTURING_PASSES:
            step(**batch)
        return step.graph_bytes()

    pools = comparison.each({name: step for name, step in steps.items() if name == _REPLAYED}, capture)
    if isinstance(timed, ragged.Batches):
        ragged.time_passes(comparison, steps, timed)
    else:
        _time_one_batch(comparison, scenario, steps, timed)
    for name, size in pools.items():
        comparison.figures.pop(f"{name}, {FIRST_PASS}", None)  # it has met those lengths
        peaks = comparison.figures[name].peak_bytes
        peaks.update({part: peak + size for part, peak in peaks.items()})


def _time_one_batch(comparison: Comparison, scenario: Scenario, steps: Mapping[str, Step], timed: ragged.Batch) -> None:
    runs = {name: functools.partial(step, **timed) for name, step in steps.items()}
    if scenario.graph:
        _time_graphs(comparison, runs)
    else:
        calls = 1 if scenario.long else max(1, _BATCHES // scenario.accumulation)
        time_implementations(comparison, runs, turn_ms=_TURN_MS, calls=calls, count_resident=True)
        # Or eager's attention, or its recurrence, does work that others avoid.
        if not (has_windows(scenario.architecture) or has_recurrences(scenario.architecture)):
            _find_floor(comparison, runs)


def _find_floor(comparison: Comparison, runs: Mapping[str, Callable[..., object]]) -> None:
    if "eager" not in runs or not comparison.is_in("eager"):
        return
    if floor := comparison.attempt([], lambda: comparison.meter.unavoidable_milliseconds(runs["eager"])):
        comparison.floors = {Pass.BOTH: Spread(floor, floor, floor)}


def _time_graphs(comparison: Comparison, runs: Mapping[str, Callable[..., object]]) -> None:
    """An implementation's memory is what all share, the weights and the optimizer's state, and its own graph's pool."""
    graphs = comparison.each(runs, lambda name, run: comparison.meter.graph(run))
    shared = comparison.meter.allocated()
    time_implementations(
        comparison, {name: in_one_piece(g) for name, g in graphs.items()}, turn_ms=_TURN_MS, calls=_BATCHES
    )
    for name in filter(comparison.is_in, graphs):
        comparison.figures[name].peak_bytes = {Pass.BOTH: shared + graphs[name].pool_bytes}


def prepare(scenario: Scenario, device: torch.device, shallow: bool = False) -> tuple[Any, torch.optim.Optimizer]:
    torch.compiler.reset()
    gc.collect()  # an earlier model would count towards this one's peak
    model = base_model(scenario, device, shallow)
    if scenario.graph or scenario.compiled:
        _drop_masks(model)
    if scenario.lora_rank:
        model = with_lora(model, scenario)
    return model, optimizer_for(model, scenario)


def base_model(scenario: Scenario, device: torch.device, shallow: bool = False) -> Any:
    """With the same weights at every call."""
    torch.manual_seed(0)
    return build_model(scenario.architecture, device, torch.float32 if scenario.mixed else torch.bfloat16, shallow)


def optimizer_for(model: nn.Module, scenario: Scenario) -> torch.optim.Optimizer:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.optim.AdamW(trained, lr=1e-6, fused=True, capturable=scenario.graph)


def draw_inputs(model: Any, scenario: Scenario) -> dict[str, Any]:
    ids = torch.randint(model.config.vocab_size, scenario.batch, device=model.device)
    return {"input_ids": ids, "labels": ids}


def _drop_masks(model: Any) -> None:
    """transformers asks the device whether rows are packed. Under a capture or a compiler it cannot, and builds a dense
    mask, which takes attention off its fast kernel. For attention under a name that it does not know, it builds none.
    """
    from transformers import AttentionInterface

    AttentionInterface.register("unmasked", AttentionInterface()["sdpa"])
    model.set_attn_implementation("unmasked")
