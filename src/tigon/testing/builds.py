"""Builds ops' real launches for a target, and judges what the compiler made of them."""

import dataclasses
import traceback
from collections.abc import Iterator

import torch

from tigon.ops.spec import FLOATS, Spec
from tigon.runtime.checks import MissingDtype
from tigon.runtime.hardware import DEVICES
from tigon.testing.compiling import Launch, Usage, launches_for, usage
from tigon.testing.model_calls import ModelCall, corner_calls, model_calls, switches


@dataclasses.dataclass(frozen=True)
class Build:
    """One variant of a kernel, and the first call that needs it."""

    op: str
    call: str
    dtype: str
    kernel: str | None  # None if the call failed on the host
    usage: Usage | None = None
    fault: str | None = None


class Builder:
    """Builds no variant twice, whichever ops share it.

    In full, that is every variant of a model-sized call, and one for each switch that only a small case sets.
    `quick` keeps to bf16, to one variant for each switch, and to the small cases that reach another kernel.
    """

    def __init__(self, target: str, quick: bool) -> None:
        self.target, self.quick = target, quick
        self.left_out: list[tuple[str, str]] = []  # ops and calls that need a dtype that the target lacks
        self._variants: set[object] = set()
        self._switches: set[tuple[str, str, object]] = set()

    def build(self, spec: Spec) -> Iterator[Build]:
        for call in (*model_calls(spec, (torch.bfloat16,) if self.quick else FLOATS), *corner_calls(spec)):
            yield from self._build_call(call)

    def _build_call(self, call: ModelCall) -> list[Build]:
        launches: list[Launch] = []
        labels = call.spec.name, call.name, str(call.dtype).removeprefix("torch.")
        with launches_for(self.target, launches.append):
            try:
                call.run()
            except MissingDtype:
                self.left_out.append(labels[:2])
                return []
            except Exception:
                return [Build(*labels, None, fault=traceback.format_exc())]
            if self.quick and not call.large and {x.name for x in launches} <= {x[0] for x in self._switches}:
                return []
            every = call.large and not self.quick
            return [Build(*labels, x.name, *self._judge(x)) for x in launches if self._is_new(x, every)]

    def _is_new(self, launch: Launch, every_variant: bool) -> bool:
        found = switches(launch.name, launch.arguments)
        if launch.variant in self._variants or (found <= self._switches and not every_variant):
            return False
        self._variants.add(launch.variant)
        self._switches |= found
        return True

    def _judge(self, launch: Launch) -> tuple[Usage | None, str | None]:
        try:
            kernel = launch.compile()
        except Exception as error:
            return None, f"does not compile: {_causes(error)}"
        found, room = usage(kernel), DEVICES[self.target].shared_memory
        if found.shared_bytes > room:
            return found, f"needs {found.shared_bytes} bytes of shared memory, and {self.target} has {room}"
        if found.has_product and not found.matrix_instructions:
            return found, "has a product, and no matrix instruction"
        return found, None


def _causes(error: BaseException) -> str:
    """Triton raises anew in each function that led to the fault."""
    own = "".join(traceback.format_exception_only(error))
    return own + _causes(error.__cause__) if error.__cause__ else own
