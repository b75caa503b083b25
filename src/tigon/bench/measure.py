"""Times rivals in turns. A card throttles as it warms, so only times taken side by side can be compared."""

import contextlib
import dataclasses
import gc
import random
import statistics
from collections.abc import Callable, Iterator, Mapping

import torch

Run = Callable[[], object]

FLOOR = "floor"
TIGON = "Tigon"


@contextlib.contextmanager
def if_installed() -> Iterator[None]:
    """Passes over a peer that is absent, but not over one that is broken."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "liger_kernel":
            raise


@dataclasses.dataclass(frozen=True)
class Figure:
    """One rival's median time and peak memory. Both are None if it ran out of memory."""

    milliseconds: float | None
    peak_bytes: int | None = None


class Meter:
    """Measures calls on one accelerator."""

    def __init__(self, device: torch.device, rounds: int) -> None:
        self.device, self.rounds = device, rounds

    def compare(
        self, rivals: Mapping[str, Run], *, calls: int = 1, before: Run | None = None, count_resident: bool = False
    ) -> dict[str, Figure]:
        """Each round gives each rival `calls` calls in a row, in a new order. `before` precedes each turn, untimed.

        Memory is the peak above what was allocated beforehand, or with `count_resident` the whole peak.
        """
        peaks = {name: self._peak(run, count_resident) for name, run in rivals.items()}
        fitting = {name: run for name, run in rivals.items() if peaks[name] is not None}
        medians = self.time(fitting, calls=calls, before=before)
        return {name: Figure(medians.get(name), peak) for name, peak in peaks.items()}

    def time(self, rivals: Mapping[str, Run], *, calls: int = 1, before: Run | None = None) -> dict[str, float]:
        """The median milliseconds of a call, for rivals that have run before."""
        order, shuffle = list(rivals), random.Random(0).shuffle
        turns = []
        for _ in range(self.rounds):
            shuffle(order)
            for name in order:
                start, stop = (torch.Event(self.device, enable_timing=True) for _ in range(2))
                if before is not None:
                    before()
                start.record()
                for _ in range(calls):
                    rivals[name]()
                stop.record()
                turns.append((name, start, stop))
        torch.accelerator.synchronize()
        return {
            name: statistics.median(start.elapsed_time(stop) / calls for who, start, stop in turns if who == name)
            for name in order
        }

    def _peak(self, run: Run, count_resident: bool) -> int | None:
        try:
            run()  # compiles, and allocates what stays: workspaces, optimizer state
            gc.collect()  # a compiler's garbage may hold tensors
            resident = torch.accelerator.memory_allocated()
            torch.accelerator.reset_peak_memory_stats()
            run()
        except torch.OutOfMemoryError:
            return None
        return torch.accelerator.max_memory_allocated() - (0 if count_resident else resident)
