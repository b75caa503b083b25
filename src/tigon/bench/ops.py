"""Checks and times an op on one workload, beside its floor, PyTorch and its peers."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tigon.bench.calls import DTYPE, ImplementationCall, Upstream
from tigon.bench.comparison import Comparison
from tigon.bench.judging import Judge, check_implementations
from tigon.bench.measure import FLOOR, Run, in_one_piece, time_implementations, unmarked
from tigon.bench.oracle import judge_for
from tigon.bench.results import TIGON, Pass, Spread
from tigon.ops.spec import Arguments, Draw, Spec, Workload
from tigon.testing.memory import poisoned_allocations, replica

Op = Callable[..., Any]

_TURN_MS = 40  # a little over a model-sized linear loss


def makers_of(spec: Spec, workload: Workload, ours: Callable[[], Op]) -> dict[str, Callable[[], Op]]:
    plain = {"eager": lambda: spec.reference, "compile": lambda: torch.compile(spec.reference)}
    return {name: make for name, make in {TIGON: ours, **plain, **spec.peers}.items() if name not in workload.without}


def measure_op(
    comparison: Comparison, spec: Spec, workload: Workload, ours: Callable[[], Op], warm_up: bool = False
) -> None:
    """With `warm_up`, each implementation only runs once, which fills the compilers' caches."""
    torch.compiler.reset()  # each workload gets code specialised to its shapes
    ops = comparison.enter(comparison.admit(makers_of(spec, workload, ours)))
    if comparison.is_unsupported:
        return
    if (trial := comparison.for_all("building the inputs", lambda: _Trial(comparison, workload, ops))) is None:
        return
    if warm_up:
        comparison.each(trial.calls, lambda name, _: len(trial.first(name)))
        return
    check_implementations(comparison, lambda: trial.judge(spec.reference), trial.first)
    if any(map(comparison.is_in, ops)) and not comparison.is_unsupported:
        comparison.for_all("preparing the rounds", trial.time)


class _Trial:
    """The implementations share one copy of the inputs. Some write over it, so it is restored before every call."""

    def __init__(self, comparison: Comparison, workload: Workload, ops: Mapping[str, Op]) -> None:
        self._comparison, self._workload, self._ops, self._device = comparison, workload, ops, comparison.meter.device
        self._given = workload.build(Draw(DTYPE, self._device))
        self._copy: Arguments = {name: replica(x) if isinstance(x, Tensor) else x for name, x in self._given.items()}
        self._upstream = Upstream(self._device)
        autocast_on = self._device if workload.autocast else None
        self.calls = {name: ImplementationCall(op, self._copy, self._upstream, autocast_on) for name, op in ops.items()}

    def first(self, name: str) -> dict[str, Tensor]:
        self._restore(name)
        # What a kernel fails to write might else still hold the reference's result.
        with poisoned_allocations() if name == TIGON else contextlib.nullcontext():
            return self.calls[name].first()

    def judge(self, reference: Op) -> Judge:
        return judge_for(reference, self._workload, self._given, self._upstream, self._device)

    def time(self) -> None:
        comparison, meter = self._comparison, self._comparison.meter
        source = torch.randn(meter.beyond_cache // 4, device=self._device)
        copy = functools.partial(torch.empty_like(source).copy_, source)

        def keep_busy() -> None:
            """Empties the cache, and lets the host queue the call meanwhile, so that only the device's time counts."""
            for _ in range(3):
                copy()

        timer = functools.partial(
            time_implementations, comparison, turn_ms=_TURN_MS, restore=self._restore, lead_in=keep_busy
        )
        floor_run = comparison.attempt([], lambda: self._floor(copy))  # its buffers may not fit
        runs: dict[str, Run] = {**self.calls} if floor_run is None else {FLOOR: floor_run, **self.calls}
        timer(runs)
        if self._workload.rotated is not None:
            self._time_in_graphs(timer, runs, self._workload.rotated)
        if (floor := comparison.figures.pop(FLOOR, None)) and floor.gpu:
            comparison.floors = self._floors(floor.gpu[Pass.BOTH])

    def _floor(self, copy: Callable[[], object]) -> Run:
        run = in_one_piece(copy if self._workload.matmuls is None else self._workload.matmuls(self._given))
        run(unmarked)
        return run

    def _floors(self, measured: Spread) -> dict[Pass, Spread]:
        """A loss may form its gradients in forward, so its floor holds only for both passes together."""
        if self._workload.bytes_moved is None:
            return {Pass.BOTH: measured}
        moved = self._workload.bytes_moved(self._given)
        if isinstance(moved, tuple):
            sizes = {Pass.FORWARD: moved[0], Pass.BACKWARD: moved[1], Pass.BOTH: sum(moved)}
        else:
            sizes = {Pass.BOTH: moved}
        return {part: measured.scaled(size / (2 * self._comparison.meter.beyond_cache)) for part, size in sizes.items()}

    def _time_in_graphs(self, timer: Callable[..., None], runs: dict[str, Run], rotated: str) -> None:
        """Replaces the device's time with that of one call among many in a graph, none of which finds a cache warm."""
        comparison, weight = self._comparison, self._given[rotated]
        weights = [weight.clone() for _ in range(1 + comparison.meter.beyond_cache // weight.nbytes)]

        def capture(name: str, op: Op) -> Run:
            def run() -> None:
                for weight in weights:
                    op(**self._copy | {rotated: weight})

            return in_one_piece(comparison.meter.graph(run))

        graphs = comparison.each(self._ops, capture)
        single = {
            name: (dict(comparison.figures[name].host_ms), comparison.figures[name].peak_bytes) for name in graphs
        }
        timer({name: run for name, run in runs.items() if name == FLOOR} | graphs)
        for name in filter(comparison.is_in, graphs):
            figures = comparison.figures[name]
            figures.gpu = {Pass.BOTH: figures.gpu[Pass.BOTH].scaled(1 / len(weights))}
            figures.host_ms, figures.peak_bytes = single[name]

    def _restore(self, name: str) -> None:
        if name in self.calls:
            for argument, x in self._given.items():
                if isinstance(x, Tensor):
                    self._copy[argument].detach().copy_(x.detach())
            self.calls[name].restore_upstream()
