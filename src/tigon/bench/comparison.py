"""One workload's implementations, and what has become of each. One that fails drops out, and the others go on."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

import torch

from tigon.bench.meter import Meter
from tigon.bench.results import TIGON, UNSLOTH, Pass, Spread, Status, family
from tigon.runtime.checks import MissingDtype

T = TypeVar("T")
U = TypeVar("U")

# The module behind each peer that need not be installed.
LIBRARIES = {
    "Liger": "liger_kernel",
    "CCE": "cut_cross_entropy",
    "TRL": "trl",
    "fla": "fla",
    "torchao": "torchao",
    "grouped_mm": "transformers",
    UNSLOTH: "unsloth",
}
_NOTE_LENGTH = 300


@dataclasses.dataclass
class Figures:
    status: Status = Status.OK
    note: str = ""
    error: float | None = None
    turns: int | None = None
    gpu: dict[Pass, Spread] = dataclasses.field(default_factory=dict)
    host_ms: dict[Pass, float] = dataclasses.field(default_factory=dict)
    peak_bytes: dict[Pass, int] = dataclasses.field(default_factory=dict)


class Inaccurate(Exception):
    def __init__(self, message: str, error: float | None = None) -> None:
        super().__init__(message)
        self.error = error


class DeviceLost(Exception):
    """After a fault such as a stray address, the device does nothing more for this process."""

    def __init__(self, implementations: Collection[str], cause: Exception) -> None:
        super().__init__(_describe(cause))
        self.implementations = implementations


class Comparison:
    def __init__(self, meter: Meter, rounds: int, without: Collection[str] = ()) -> None:
        """`without` names the peers to leave out, in lower case."""
        self.meter, self.rounds, self._without = meter, rounds, without
        self.figures: dict[str, Figures] = {}
        self.floors: dict[Pass, Spread] = {}

    def admit(self, implementations: Mapping[str, T]) -> dict[str, T]:
        """Returns the implementations that are wanted, and gives each its empty figures."""
        wanted = {
            name: implementation
            for name, implementation in implementations.items()
            if family(name).lower() not in self._without
        }
        self.figures |= {name: Figures() for name in wanted}
        return wanted

    def enter(self, makers: Mapping[str, Callable[[], T]]) -> dict[str, T]:
        """Makes the implementations. One whose library is absent leaves no trace, unlike one that is broken."""

        def make(name: str, maker: Callable[[], T]) -> T | None:
            try:
                return maker()
            except ModuleNotFoundError as error:
                if error.name is None or error.name != LIBRARIES.get(family(name)):
                    raise
            del self.figures[name]
            return None

        return {
            name: implementation
            for name, implementation in self.each(makers, make).items()
            if implementation is not None
        }

    def each(self, implementations: Mapping[str, T], action: Callable[[str, T], U]) -> dict[str, U]:
        """The results of the implementations that are still in after `action`."""
        results = {}
        for name, implementation in list(implementations.items()):
            if self.is_in(name):
                results[name] = self.attempt([name], lambda: action(name, implementation))  # noqa: B023, as it is called at once
        return {name: result for name, result in results.items() if self.is_in(name)}  # type: ignore[misc]

    def for_all(self, doing: str, action: Callable[[], T]) -> T | None:
        """Runs work that every implementation depends on. If it fails, all drop out."""
        return self.attempt(self.figures, action, f"while {doing}: ")

    def is_in(self, name: str) -> bool:
        return name not in self.figures or self.figures[name].status is Status.OK

    @property
    def is_unsupported(self) -> bool:
        """Whether Tigon does not offer this workload."""
        return TIGON in self.figures and self.figures[TIGON].status is Status.UNSUPPORTED

    def attempt(self, implementations: Iterable[str], action: Callable[[], T], context: str = "") -> T | None:
        """What `action` returns, or None if it fails. That puts `implementations` out."""
        try:
            result = action()
            self.meter.wait()  # so that a fault on the device is blamed on the right implementation
            return result
        except DeviceLost:
            raise
        except Exception as error:  # other libraries' code, which can fail in any way
            implementations = list(filter(self.is_in, implementations))
            for name in implementations:
                size = error.error if isinstance(error, Inaccurate) else None
                self.figures[name] = Figures(_status_of(error), context + _describe(error), size)
            try:
                self.meter.wait()
            except RuntimeError:
                raise DeviceLost(implementations, error) from error
        self.meter.release()
        return None


def _status_of(error: Exception) -> Status:
    if isinstance(error, Inaccurate):
        return Status.INACCURATE
    if isinstance(error, (NotImplementedError, MissingDtype)):
        return Status.UNSUPPORTED
    # Triton and the compiler allocate too, and raise errors of their own.
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
        return Status.OUT_OF_MEMORY
    return Status.FAILED


def _describe(error: Exception) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, torch.OutOfMemoryError):
        text = ". ".join(text.split(". ")[:2])  # the rest is advice
    return (f"{type(error).__name__}: {text}" if _status_of(error) is Status.FAILED else text)[:_NOTE_LENGTH]
