"""Compiles the kernels that the ops launch for a target GPU, and checks that each fits it."""

import dataclasses
import traceback
from collections.abc import Iterator

import torch

from tigon.ops.spec import FLOATS, Spec
from tigon.runtime.checks import MissingDtype
from tigon.runtime.hardware import DEVICES
from tigon.testing.cases import dtype_name
from tigon.testing.compiling import Launch, Usage, launches_for, usage
from tigon.testing.model_calls import ModelCall, corner_calls, fp8_operands, model_calls, switches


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
    """Compiles the kernels of one op after another, and no variant twice.

    A switch is an argument that chooses a path in a kernel's source. The full run compiles every variant that a
    model-sized call launches, and one more for each switch that only a small case sets. `quick` keeps to bf16, and to
    each op's first variant of a kernel that sets a new switch. Matmuls are slow to compile, so for them it takes one
    variant for each family of ops and each choice of fp8 operands.
    """

    def __init__(self, target: str, quick: bool) -> None:
        self.target, self.quick = target, quick
        self.left_out: list[tuple[str, str]] = []  # ops and calls that need a dtype that the target lacks
        self._variants: set[object] = set()
        self._matmuls: set[str] = set()
        self._owners: set[tuple[object, ...]] = set()
        self._switches: set[tuple[str, str, object]] = set()

    def build(self, spec: Spec) -> Iterator[Build]:
        for call in (*model_calls(spec, (torch.bfloat16,) if self.quick else FLOATS), *corner_calls(spec)):
            yield from self._build_call(call)

    def _build_call(self, call: ModelCall) -> list[Build]:
        launches: list[Launch] = []
        labels = call.spec.name, call.name, dtype_name(call.dtype)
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
            return [Build(*labels, x.name, *self._judge(x)) for x in launches if self._take(x, call)]

    def _take(self, launch: Launch, call: ModelCall) -> bool:
        """Whether to compile this launch. If so, it is noted as done."""
        found, fp8 = switches(launch.name, launch.arguments), fp8_operands(launch.arguments)
        op, family = ((launch.name, fp8, owner) for owner in (call.spec.name, call.spec.op.__module__))
        if self.quick:
            owner = family if launch.name in self._matmuls else op
            wanted = owner not in self._owners and not found <= self._switches
        else:
            wanted = launch.variant not in self._variants and (call.large or not found <= self._switches)
        if wanted:
            self._variants.add(launch.variant)
            self._switches |= found
            self._owners |= {op, family}
        return wanted

    def _judge(self, launch: Launch) -> tuple[Usage | None, str | None]:
        try:
            kernel = launch.compile()
        except Exception as error:
            return None, f"does not compile: {_causes(error)}"
        found, room = usage(kernel), DEVICES[self.target].shared_memory
        if found.has_matmul:
            self._matmuls.add(launch.name)
        if found.shared_bytes > room:
            return found, f"needs {found.shared_bytes} bytes of shared memory, and {self.target} has {room}"
        if found.has_matmul and not found.matrix_instructions:
            return found, "has a matmul, and no matrix instruction"
        return found, None


def _causes(error: BaseException) -> str:
    """The messages of an exception and all its causes. Triton wraps an error once for each calling function."""
    own = "".join(traceback.format_exception_only(error))
    return own + _causes(error.__cause__) if error.__cause__ else own
