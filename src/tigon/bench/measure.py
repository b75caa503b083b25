"""Times implementations in turns. A card throttles as it warms, so only times taken side by side can be compared."""

import collections
import itertools
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tigon.bench.comparison import Comparison, Figures
from tigon.bench.meter import Meter
from tigon.bench.results import Pass, Spread

# A run calls this as each of its parts ends, and lastly at its own end. None is a part that is neither pass.
Mark = Callable[[Pass | None], None]
Run = Callable[[Mark], object]

FLOOR = "floor"
FEWEST_TURNS = 3
_TURNS_TO_AN_IDLE_CALL = 4
_TICK = 1e-6  # milliseconds, for two moments that a clock cannot tell apart


def unmarked(part: Pass | None) -> None:
    """For a run that nobody times."""


def in_one_piece(call: Callable[[], object]) -> Run:
    def run(mark: Mark) -> None:
        call()
        mark(None)

    return run


class Lap:
    """Follows `calls` calls of a run: the device's time, the host's time, and if asked the peak memory, by pass."""

    def __init__(self, meter: Meter, run: Run, calls: int = 1, memory: bool = False) -> None:
        self._meter, self._calls, self._memory = meter, calls, memory
        self.host_ms: dict[Pass, float] = collections.defaultdict(float)
        self.peak_bytes: dict[Pass, int] = collections.defaultdict(int)
        if memory:
            meter.take_peak()
        self._stamps: list[tuple[Pass | None, Any]] = [(None, meter.stamp())]
        self._resumed = time.perf_counter()
        for _ in range(calls):
            run(self._mark)

    def _mark(self, part: Pass | None) -> None:
        spent = 1000 * (time.perf_counter() - self._resumed) / self._calls
        self._stamps.append((part, self._meter.stamp()))
        peak = self._meter.take_peak() if self._memory else 0
        for counted in _counted_in(part):
            self.host_ms[counted] += spent
            self.peak_bytes[counted] = max(self.peak_bytes[counted], peak)
        self._resumed = time.perf_counter()

    def gpu_ms(self) -> dict[Pass, float]:
        """The device's time in each pass. Call this once the device has finished."""
        found: dict[Pass, float] = collections.defaultdict(float)
        for (_, start), (part, stop) in itertools.pairwise(self._stamps):
            for counted in _counted_in(part):
                found[counted] += max(self._meter.milliseconds(start, stop), _TICK) / self._calls
        return found


def _counted_in(part: Pass | None) -> tuple[Pass, ...]:
    return (Pass.BOTH,) if part is None else (part, Pass.BOTH)


def time_implementations(
    comparison: Comparison,
    runs: Mapping[str, Run],
    *,
    turn_ms: float,
    calls: int = 1,
    restore: Callable[[str], object] = lambda name: None,
    lead_in: Callable[[], object] = lambda: None,
    count_resident: bool = False,
) -> None:
    """Fills in the figures of those that have run before. Each round has a new order, and a turn is `calls` calls.

    An implementation whose turn takes over `turn_ms` sits out rounds in proportion. `restore` precedes every call from
    the device's idle state and every turn, and `lead_in` every turn; neither is timed. The host's time comes from those
    single calls, since in a turn an implementation that waits for the device would also wait for `lead_in`. Memory is
    the peak above what was allocated beforehand, or with `count_resident` the whole peak.
    """
    meter = comparison.meter

    def from_idle(name: str, run: Run, memory: bool = False) -> Lap:
        restore(name)
        meter.wait()
        return Lap(meter, run, memory=memory)

    def probe(name: str, run: Run) -> Lap:
        resident = 0 if count_resident else meter.allocated()
        lap = from_idle(name, run, memory=True)
        comparison.figures.setdefault(name, Figures()).peak_bytes = {p: n - resident for p, n in lap.peak_bytes.items()}
        return lap

    def turn(name: str, run: Run) -> Lap:
        restore(name)
        lead_in()
        return Lap(meter, run, calls)

    # An untimed call allocates what stays, such as the optimizer's state. `torch.compile` may also compile again in it.
    comparison.each(runs, from_idle)
    probes = comparison.each(runs, probe)
    counts = {
        name: turns_for(calls * lap.gpu_ms()[Pass.BOTH], turn_ms, comparison.rounds) for name, lap in probes.items()
    }
    idle, turns = {name: [lap] for name, lap in probes.items()}, {name: list[Lap]() for name in probes}
    for name, count in counts.items():
        for _ in range(count // _TURNS_TO_AN_IDLE_CALL):
            idle[name] += comparison.each({name: runs[name]}, from_idle).values()
    for name in schedule(counts, comparison.rounds):
        turns[name] += comparison.each({name: runs[name]}, turn).values()
    for name in filter(comparison.is_in, probes):
        figures, times = comparison.figures[name], [lap.gpu_ms() for lap in turns[name]]
        figures.turns = len(times)
        for part in times[0]:
            figures.gpu[part] = Spread(*np.percentile([found[part] for found in times], (20, 50, 80)).tolist())
            figures.host_ms[part] = statistics.median(lap.host_ms[part] for lap in idle[name])


def turns_for(milliseconds: float, turn_ms: float, rounds: int) -> int:
    return min(rounds, max(FEWEST_TURNS, round(rounds * turn_ms / milliseconds)))


def schedule(counts: Mapping[str, int], rounds: int) -> list[str]:
    """The order of all turns. Each one's are spread evenly over the rounds, since the card's speed drifts."""
    playing: list[list[str]] = [[] for _ in range(rounds)]
    for name, count in counts.items():
        for index in range(count):
            playing[(2 * index + 1) * rounds // (2 * count)].append(name)
    shuffle = random.Random(0).shuffle
    for names in playing:
        shuffle(names)
    return list(itertools.chain.from_iterable(playing))
