"""The checks that `tigon verify` makes, and their record."""

import dataclasses
import math
import shlex
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tigon.ops.spec import Case, Spec
from tigon.testing.cases import TooLarge, check_case, dtype_name
from tigon.testing.verdict import Result

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Trial:
    """One case of one op, in one dtype and with one seed."""

    spec: Spec
    case: Case
    dtype: torch.dtype
    seed: int
    device: torch.device

    @property
    def dtype_name(self) -> str:
        return dtype_name(self.dtype)

    @property
    def labels(self) -> tuple[str, str, str]:
        return self.spec.name, self.case.name, self.dtype_name

    @property
    def command(self) -> str:
        """The shell command that repeats this trial alone."""
        words = [self.spec.name, "--case", self.case.name, "--dtype", self.dtype_name, "--seed", str(self.seed)]
        interpreter = "TRITON_INTERPRET=1 " if self.device.type == "cpu" else ""
        return f"{interpreter}tigon verify {shlex.join(words)}"

    def run(self) -> "Outcome | None":
        """The outcome, or None if the device has too little memory to judge this case."""
        try:
            return Outcome(self, check_case(self.spec, self.case, self.dtype, self.device, self.seed))
        except TooLarge:
            return None
        except Exception as error:  # a kernel that does not compile or launch fails this trial, and the run goes on
            summary = "".join(traceback.format_exception_only(error)).strip()
            return Outcome(self, Result(()), exception=summary, traceback=traceback.format_exc())


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a trial ended. An exception is kept as text, since its frames would keep their tensors alive."""

    trial: Trial
    result: Result
    exception: str | None = None
    traceback: str | None = None

    @property
    def passed(self) -> bool:
        return self.exception is None and self.result.passed

    @property
    def message(self) -> str:
        return self.exception or self.result.message


def report(outcomes: Sequence[Outcome], left_out: Sequence[Trial], environment: Mapping[str, Any]) -> dict[str, Any]:
    """A whole bug report, in values that strict JSON can hold."""
    document = {
        "format_version": FORMAT_VERSION,
        "passed": bool(outcomes) and all(outcome.passed for outcome in outcomes),
        "environment": dict(environment),
        "checks": [_record(outcome) for outcome in outcomes],
        "left_out": [_identify(trial) for trial in left_out],
    }
    return tree_map_only(float, lambda x: x if math.isfinite(x) else None, document)


def _identify(trial: Trial) -> dict[str, Any]:
    return {"op": trial.spec.name, "case": trial.case.name, "dtype": trial.dtype_name, "seed": trial.seed}


def _record(outcome: Outcome) -> dict[str, Any]:
    return {
        **_identify(outcome.trial),
        "passed": outcome.passed,
        "command": outcome.trial.command,
        "traceback": outcome.traceback,
        "tensors": [{**dataclasses.asdict(verdict), "passed": verdict.passed} for verdict in outcome.result.verdicts],
    }
