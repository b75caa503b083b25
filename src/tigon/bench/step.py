"""Times a whole training step: forward, backward and fused AdamW, in bf16 with SDPA attention."""

import copy
import functools
import gc
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tigon.bench.architectures import build_model
from tigon.bench.measure import FLOOR, TIGON, Figure, Meter, Run, if_installed
from tigon.bench.rivals import RIVALS, Scope, SetUp, with_tigon_compiled
from tigon.bench.scenarios import Scenario
from tigon.runtime.graphs import Graph

# Batches in a turn. More than one lets the host run ahead of the device, as it does in training.
_BATCHES = 3
_FLOOR_OPS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::_grouped_mm", "aten::_fused_adamw_")
# Liger's loss waits for the device, which a graph forbids. Eager stays out because all pools are held at once.
_NOT_IN_GRAPHS = ("eager", "liger")

Step = Callable[..., Tensor]


def time_step(meter: Meter, scenario: Scenario, without: Collection[str] = ()) -> dict[str, Figure]:
    model, optimizer = prepare(scenario, meter.device)
    inputs = draw_inputs(model, scenario)
    left_out = [*without, *(_NOT_IN_GRAPHS if scenario.graph else ())]
    rivals = {TIGON: RIVALS[TIGON], f"{TIGON}, compiled": with_tigon_compiled} if scenario.compiled else RIVALS
    steps = rival_steps(model, optimizer, scenario, rivals, left_out)
    runs: dict[str, Run] = {name: functools.partial(step, **inputs) for name, step in steps.items()}
    if scenario.graph:
        return _time_graphs(meter, runs)
    calls = max(1, _BATCHES // scenario.accumulation)
    figures = meter.compare(runs, calls=calls, before=torch.accelerator.synchronize, count_resident=True)
    if "eager" not in runs or figures["eager"].milliseconds is None:
        return figures
    return {FLOOR: Figure(_floor(runs["eager"])), **figures}


def prepare(scenario: Scenario, device: torch.device) -> tuple[Any, torch.optim.Optimizer]:
    torch.compiler.reset()
    gc.collect()  # an earlier model would count towards this one's peak
    model: Any = build_model(scenario.architecture, device, torch.bfloat16)
    if scenario.graph or scenario.compiled:
        _drop_masks(model)
    if scenario.lora_rank:
        import peft

        config = peft.LoraConfig(r=scenario.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return model, torch.optim.AdamW(trained, lr=1e-6, fused=True, capturable=scenario.graph)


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


def rival_steps(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    scenario: Scenario,
    rivals: Mapping[str, SetUp],
    without: Collection[str] = (),
) -> dict[str, Step]:
    """A step for each rival. They share the weights and the optimizer, or they would not fit side by side."""
    steps = {}
    for name, set_up in rivals.items():
        if name.lower() not in without:
            twin: Any = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
            if scenario.checkpointing:
                twin.gradient_checkpointing_enable()
            with if_installed():
                steps[name] = _step(twin, set_up(twin), optimizer, scenario)
    return steps


def _step(model: Any, scope: Scope, optimizer: torch.optim.Optimizer, scenario: Scenario) -> Step:
    device_type = model.device.type

    def step(**inputs: Any) -> Tensor:
        try:
            with scope():  # backward too, since checkpointing runs forward again there
                for _ in range(scenario.accumulation):
                    with torch.autocast(device_type, torch.bfloat16, enabled=scenario.lora_rank > 0):
                        loss = model(**inputs).loss
                    (loss / scenario.accumulation if scenario.accumulation > 1 else loss).backward()
            optimizer.step()
        finally:  # a rival that runs out of memory must leave the next one no gradients
            optimizer.zero_grad()
        return loss.detach()

    return step


def _time_graphs(meter: Meter, runs: dict[str, Run]) -> dict[str, Figure]:
    """A rival's memory is what all share, the weights and the optimizer's state, and its own graph's pool."""
    graphs = {name: Graph(run, meter.device) for name, run in runs.items()}
    shared = torch.accelerator.memory_allocated()
    figures = meter.compare(graphs, calls=_BATCHES, before=torch.accelerator.synchronize)
    return {name: Figure(figures[name].milliseconds, shared + graph.pool_bytes) for name, graph in graphs.items()}


def _floor(eager_step: Run) -> float:
    """The eager step's device time in products, attention and the optimizer."""
    with torch.profiler.profile() as profile:
        eager_step()
        torch.accelerator.synchronize()
    events = profile.key_averages()
    counted = [
        event
        for event in events
        if event.key in _FLOOR_OPS or (event.key.startswith("aten::") and "attention" in event.key)
    ]
    # Self time, because the profiler's notices of a full queue nest inside ops and repeat their kernels.
    return sum(event.self_device_time_total for event in counted) / 1000
