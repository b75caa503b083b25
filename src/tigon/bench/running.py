"""Works through the jobs, and saves each one's rows before the next begins."""

import dataclasses
from collections.abc import Collection

from tigon.bench.comparison import Comparison, DeviceLost
from tigon.bench.jobs import Job
from tigon.bench.kernels import Kernels
from tigon.bench.measure import FLOOR
from tigon.bench.meter import Meter
from tigon.bench.recording import Record, rows_of
from tigon.bench.results import Row, Status
from tigon.bench.revisions import Revision
from tigon.bench.unsloth_peer import UnslothPeer


@dataclasses.dataclass(frozen=True)
class Runner:
    meter: Meter
    rounds: int
    without: Collection[str]
    kernels: Kernels
    revision: Revision
    environment: dict[str, object]
    record: Record | None
    unsloth: UnslothPeer | None = None
    cold_start: bool = False

    def measure(self, job: Job) -> list[Row]:
        comparison = Comparison(self.meter, self.rounds, self.without)
        try:
            job.measure(comparison, self.kernels, self.unsloth if job.suits_unsloth else None, False)
            if self.cold_start and job.measure_cold_starts is not None:
                job.measure_cold_starts(comparison, self.unsloth)
        except DeviceLost as lost:  # the culprit's rows say so, and a resumed run goes past it
            if lost.implementations:
                self._save(job, comparison)
            raise
        rows = self._save(job, comparison)
        self.meter.settle()
        return rows

    def warm_up(self, job: Job) -> dict[str, str]:
        """Fills the compilers' caches. Returns what went wrong, by implementation."""
        comparison = Comparison(self.meter, self.rounds, self.without)
        job.measure(comparison, self.kernels, None, True)
        self.meter.settle()
        return {name: f"{found.status}: {found.note}" for name, found in comparison.figures.items() if found.note}

    def _save(self, job: Job, comparison: Comparison) -> list[Row]:
        # Left over are those that never got a turn: the device was lost, or Tigon does not offer the workload.
        comparison.figures = {n: f for n, f in comparison.figures.items() if f.gpu or f.status is not Status.OK}
        comparison.figures.pop(FLOOR, None)
        rows = list(rows_of(job, comparison, self.revision, {**self.environment, "tigon": self.kernels.version}))
        if self.record is not None:
            self.record.save(job, rows)
        return rows
