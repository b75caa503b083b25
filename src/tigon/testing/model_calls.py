"""Calls of an op that are made only to collect its kernel launches. Their results mean nothing."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from tigon.ops.spec import FLOATS, Arguments, Draw, Spec
from tigon.runtime.device import force_limits
from tigon.testing.shape_only import shape_only_tensors

_TOKENS = 4096


class ModelCall(NamedTuple):
    spec: Spec
    name: str
    build: Callable[[Draw], Arguments]
    dtype: torch.dtype
    autocast: bool = False
    limits: Mapping[str, Any] = {}
    large: bool = True

    def run(self) -> None:
        """Forward and backward, on CPU tensors. No kernel may really run on them."""
        with shape_only_tensors() if self.large else contextlib.nullcontext(), force_limits(**self.limits):
            given = self.build(Draw(self.dtype, torch.device("cpu")))
            narrow = self.autocast and self.dtype != torch.float32
            with torch.autocast("cpu", self.dtype) if narrow else contextlib.nullcontext():
                outputs = [y for y in tree_leaves(self.spec.op(**given)) if y is not None and y.requires_grad]
            if outputs:
                torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])


def model_calls(spec: Spec, dtypes: tuple[torch.dtype, ...] = FLOATS) -> Iterator[ModelCall]:
    """An op's model-sized calls: its workloads, its large cases, and its sample, which sets more options."""
    for workload in spec.workloads:
        yield ModelCall(spec, workload.name, workload.build, torch.bfloat16, workload.autocast)
    for dtype, case in itertools.product(dtypes, spec.cases):
        if case.large and dtype in case.dtypes:
            yield ModelCall(spec, case.name, case.build, dtype, case.autocast, case.limits)
    yield ModelCall(spec, "sample", lambda draw: spec.sample(draw, _TOKENS), torch.bfloat16)


def corner_calls(spec: Spec) -> Iterator[ModelCall]:
    """An op's small cases that force no hardware limits. They reach rare paths, such as very wide rows."""
    for case in spec.cases:
        if not (case.large or case.limits):
            dtype = torch.bfloat16 if torch.bfloat16 in case.dtypes else case.dtypes[0]
            yield ModelCall(spec, case.name, case.build, dtype, case.autocast, large=False)


def switches(kernel: str, arguments: Mapping[str, Any]) -> set[tuple[str, str, object]]:
    """The arguments that choose paths in a kernel's source: flags, modes, which are None, and which are in fp8."""
    return {(kernel, "fp8", fp8_operands(arguments))} | {(kernel, name, _switch(x)) for name, x in arguments.items()}


def fp8_operands(arguments: Mapping[str, Any]) -> frozenset[str]:
    floats = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor) and x.is_floating_point()}
    return frozenset(name for name, x in floats.items() if x.itemsize == 1)


def _switch(value: Any) -> object:
    return value if value is None or isinstance(value, (bool, str)) else ...
