"""What a run measures: each op's workloads and each scenario of the training step, under one description."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from tigon.bench.cold_start import measure_cold_starts
from tigon.bench.comparison import Comparison
from tigon.bench.implementations import IMPLEMENTATIONS, TORCHAO
from tigon.bench.kernels import Kernels
from tigon.bench.ops import measure_op
from tigon.bench.results import TIGON, UNSLOTH, Pass, family
from tigon.bench.scenarios import SCENARIOS, Scenario
from tigon.bench.step import measure_step
from tigon.bench.unsloth_peer import UnslothPeer
from tigon.ops.spec import Spec, Workload, all_specs

STEP = "step"  # stands for all scenarios
_SERIES = (4, 16)  # an op's first workload is also timed at these fractions of its size


@dataclasses.dataclass(frozen=True)
class Job:
    op: str
    workload: str
    series: str
    size: int
    unit: str
    passes: tuple[Pass, ...]  # that get a row. The last is the whole call.
    measure: Callable[[Comparison, Kernels, UnslothPeer | None, bool], None]  # the flag asks only to warm up
    suits_unsloth: bool = False
    measure_cold_starts: Callable[[Comparison, UnslothPeer | None], None] | None = None  # an op has none

    def __str__(self) -> str:
        return f"{self.op}: {self.workload}"


def known_names() -> list[str]:
    return [*all_specs(), STEP, *SCENARIOS]


def known_peers() -> list[str]:
    """The names that `--peer` takes: each peer without its setting, in lower case."""
    names = [*IMPLEMENTATIONS, *TORCHAO, UNSLOTH, *(name for spec in all_specs().values() for name in spec.peers)]
    return list(dict.fromkeys(family(name).lower() for name in names if name != TIGON))


def choose_jobs(
    names: Collection[str], shapes: Collection[str] = (), sizes: Sequence[int] = (), series: bool = True
) -> list[Job]:
    """`shapes` are texts, one of which a workload's name must hold. `sizes` replace the workloads' own."""
    return list({(job.op, job.workload): job for job in _jobs(names, shapes, sizes, series)}.values())


def _jobs(names: Collection[str], shapes: Collection[str], sizes: Sequence[int], series: bool) -> Iterator[Job]:
    def wanted(name: str) -> bool:
        return not shapes or any(shape.lower() in name.lower() for shape in shapes)

    for spec in (spec for name, spec in all_specs().items() if name in names):
        first = spec.workloads[0]
        smaller = [first.resized(first.size // n) for n in _SERIES if series and first.size >= n]
        for workload in (w for w in (*spec.workloads, *smaller) if wanted(w.name)):
            yield from (_on_op(spec, workload.resized(size)) for size in sizes or [workload.size])
    for name, scenario in SCENARIOS.items():
        if (name in names or STEP in names) and wanted(str(scenario)):
            yield from (_on_step(name, scenario.resized(size)) for size in sizes or [scenario.size])


def _on_op(spec: Spec, workload: Workload) -> Job:
    def measure(comparison: Comparison, kernels: Kernels, unsloth: UnslothPeer | None, warm_up: bool) -> None:
        measure_op(comparison, spec, workload, partial(kernels.op, spec), warm_up)

    passes = tuple(Pass) if spec.differentiable else (Pass.FORWARD,)
    return Job(spec.name, workload.name, workload.series, workload.size, workload.unit, passes, measure)


def _on_step(name: str, scenario: Scenario) -> Job:
    def measure(comparison: Comparison, kernels: Kernels, unsloth: UnslothPeer | None, warm_up: bool) -> None:
        if unsloth is None:
            measure_step(comparison, scenario, kernels.patch, warm_up)
            return
        unsloth.start(scenario, comparison.meter.device)
        found = measure_step(comparison, scenario, kernels.patch, warm_up, unsloth.wait_for_imports)
        if found is not None:
            unsloth.measure(comparison, *found)

    passes = (Pass.BOTH,) if scenario.graph else tuple(Pass)  # a graph is replayed whole
    return Job(
        name,
        str(scenario),
        scenario.series,
        scenario.size,
        "tokens a sequence",
        passes,
        measure,
        suits_unsloth=scenario.lora_rank > 0 and not scenario.fp8,
        measure_cold_starts=lambda comparison, unsloth: measure_cold_starts(comparison, scenario, unsloth),
    )
