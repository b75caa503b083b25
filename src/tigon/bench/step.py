"""Times a whole training step: forward, backward and fused AdamW, in bf16 with SDPA attention."""

import contextlib
import copy
import gc
import sys
from collections.abc import Callable, Collection
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from tigon.bench.architectures import build_model
from tigon.bench.measure import FLOOR, TIGON, Figure, Meter, Run, if_installed
from tigon.patching import patch

STEP_MODELS = ("Llama-3.2-1B", "Qwen3-0.6B", "Llama-3-8B-16-layers")
BATCH = (4, 2048)

# Steps in a turn. More than one lets the host run ahead of the device, as it does in training.
_STEPS = 3
_FLOOR_OPS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::_fused_adamw_")

Scope = Callable[[], contextlib.AbstractContextManager[Any]]


def time_step(meter: Meter, architecture: str, without: Collection[str] = ()) -> dict[str, Figure]:
    torch.compiler.reset()
    gc.collect()  # an earlier model would count towards this one's peak
    model: Any = build_model(architecture, meter.device, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    ids = torch.randint(model.config.vocab_size, BATCH, device=meter.device)
    steps = rival_steps(model, optimizer, ids, without)
    figures = meter.compare(steps, calls=_STEPS, before=torch.accelerator.synchronize, count_resident=True)
    if "eager" not in steps or figures["eager"].milliseconds is None:
        return figures
    return {FLOOR: Figure(_floor(steps["eager"])), **figures}


def rival_steps(
    model: nn.Module, optimizer: torch.optim.Optimizer, ids: Tensor, without: Collection[str] = ()
) -> dict[str, Run]:
    """A step for each rival. They share the weights and the optimizer, or they would not fit side by side."""
    setups = {TIGON: _with_tigon, "eager": _as_it_is, "compile": _compiled, "Liger": _with_liger}
    steps = {}
    for name, set_up in setups.items():
        if name.lower() not in without:
            twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
            with if_installed():
                steps[name] = _step(twin, set_up(twin), optimizer, ids)
    return steps


def _step(model: nn.Module, scope: Scope, optimizer: torch.optim.Optimizer, ids: Tensor) -> Run:
    def step() -> Tensor:
        try:
            with scope():
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            optimizer.step()
        finally:  # a rival that runs out of memory must leave the next one no gradients
            optimizer.zero_grad()
        return loss.detach()

    return step


def _as_it_is(model: nn.Module) -> Scope:
    return contextlib.nullcontext


def _with_tigon(model: nn.Module) -> Scope:
    patch(model)
    return contextlib.nullcontext


def _compiled(model: Any) -> Scope:
    """Layer by layer, plus the loss: the usual recipe, and the quickest to compile."""
    for layer in model.model.layers:
        layer.compile()
    model.loss_function = torch.compile(model.loss_function)
    return contextlib.nullcontext


def _with_liger(model: nn.Module) -> Scope:
    """Liger also replaces names in the model's Python module. Those hold only during its own turn."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    module = sys.modules[type(model).__module__]
    before = dict(vars(module))
    _apply_liger_kernel_to_instance(model=model)
    replaced = {name: value for name, value in vars(module).items() if before.get(name, value) is not value}
    vars(module).update(before)
    return lambda: mock.patch.multiple(module, **replaced)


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
