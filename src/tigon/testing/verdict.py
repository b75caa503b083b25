"""What an accuracy check found."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The finding on one tensor. A figure is None where it does not apply, as to a tensor of the wrong shape."""

    name: str
    message: str = ""  # why it failed
    error: float | None = None  # relative L2 error against float64; for integers, the share that differs
    reference_error: float | None = None  # the same for PyTorch's own result
    max_z: float | None = None
    size: float | None = None
    bias: float | None = None
    limits: dict[str, float] = dataclasses.field(default_factory=dict)  # on max_z, size and bias

    @property
    def passed(self) -> bool:
        return not self.message


@dataclasses.dataclass(frozen=True)
class Result:
    """The findings on every output and gradient of one call."""

    verdicts: tuple[Verdict, ...]

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.verdicts)

    @property
    def message(self) -> str:
        return "\n".join(f"{verdict.name}: {verdict.message}" for verdict in self.verdicts if not verdict.passed)

    def raise_if_failed(self) -> None:
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(self.message)
