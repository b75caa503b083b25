"""Times the first training step as a new user meets it: in a new process, whose compilers' caches are empty."""

import importlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from tigon.bench import ragged, unsloth_process
from tigon.bench.comparison import LIBRARIES, Comparison, Figures
from tigon.bench.measure import Lap
from tigon.bench.meter import Meter
from tigon.bench.results import COLD_START, FIRST_PASS, UNSLOTH, Spread
from tigon.bench.scenarios import Scenario
from tigon.bench.step import Step, draw_inputs, implementations_in, optimizer_for, prepare
from tigon.bench.unsloth_peer import OFFLINE, UnslothPeer
from tigon.patching import patch

_Result = TypeVar("_Result")
_CACHES = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH"


def measure_cold_starts(comparison: Comparison, scenario: Scenario, unsloth: UnslothPeer | None) -> None:
    """Adds a figure for each implementation that has been checked and timed."""
    meter = comparison.meter

    def measure(name: str) -> None:
        saved = unsloth.save_model(scenario, meter.device) if unsloth and name == UNSLOTH else None
        meter.release()
        comparison.figures[f"{name}, {COLD_START}"] = with_empty_caches(first_step, scenario, name, meter, saved)

    for name in [name for name, found in comparison.figures.items() if found.gpu and not name.endswith(FIRST_PASS)]:
        comparison.attempt([f"{name}, {COLD_START}"], lambda: measure(name))  # noqa: B023, as it is called at once


def with_empty_caches(function: Callable[..., _Result], *args: Any) -> _Result:
    """Calls it in a new process, which runs in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="tigon-bench-") as folder:
        variables = OFFLINE | {name: os.path.join(folder, name) for name in _CACHES}
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.chdir, (folder,))
        with mock.patch.dict(os.environ, variables), process:
            return process.submit(function, *args).result()


def first_step(scenario: Scenario, implementation: str, meter: Meter, saved: Path | None = None) -> Figures:
    """From a loaded model to the end of its first update. Unsloth loads the model from `saved`."""
    if saved is None:
        model, optimizer = prepare(scenario, meter.device)
        set_up = implementations_in(scenario, patch)[implementation]
    else:
        model = unsloth_process.load(importlib.import_module(LIBRARIES[UNSLOTH]), scenario, saved)
        optimizer, set_up = optimizer_for(model, scenario), None
    if scenario.ragged:
        batch = ragged.draw_batches(scenario, [], model.config.vocab_size, meter.device).warm_up[0]
    else:
        batch = draw_inputs(model, scenario)
    meter.wait()
    lap = Lap(meter, lambda mark: Step(model, optimizer, scenario, set_up)(mark, **batch))
    meter.wait()
    return Figures(turns=1, gpu={part: Spread(ms, ms, ms) for part, ms in lap.gpu_ms().items()})
