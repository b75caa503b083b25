"""An op's call on a workload's inputs, forward and backward, for any implementation."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tigon.bench.measure import Mark
from tigon.bench.results import Pass
from tigon.ops.spec import Arguments, Draw
from tigon.testing.call import gradient_name

DTYPE = torch.bfloat16


def output_name(index: int) -> str:
    return f"output {index}"


def forward(op: Callable[..., Any], given: Arguments, autocast_on: torch.device | None) -> list[Tensor]:
    with torch.autocast(autocast_on.type, DTYPE) if autocast_on else contextlib.nullcontext():
        return [y for y in tree_leaves(op(**given)) if y is not None]


def trained(given: Arguments) -> dict[str, Tensor]:
    """The inputs whose gradients are wanted, under those gradients' names."""
    return {gradient_name(name): x for name, x in given.items() if isinstance(x, Tensor) and x.requires_grad}


class Upstream:
    """The gradient of each output, the same for every implementation: random, or 1 for a loss."""

    def __init__(self, device: torch.device) -> None:
        self._draw = Draw(DTYPE, device, seed=1)
        self._drawn: dict[tuple[int, tuple[int, ...]], Tensor] = {}

    def of(self, index: int, shape: tuple[int, ...]) -> Tensor:
        if (index, shape) not in self._drawn:
            values = self._draw.normal(*shape, grad=False)
            self._drawn[index, shape] = values if shape else values.fill_(1)
        return self._drawn[index, shape]


class ImplementationCall:
    """One implementation's forward and backward. Its upstream gradients are made once, so they count as inputs."""

    def __init__(
        self, op: Callable[..., Any], given: Arguments, upstream: Upstream, autocast_on: torch.device | None
    ) -> None:
        self._op, self._given, self._source, self._autocast_on = op, given, upstream, autocast_on
        self._inputs = trained(given)
        self._upstream: dict[int, Tensor] = {}

    def __call__(self, mark: Mark) -> None:
        outputs = forward(self._op, self._given, self._autocast_on)
        mark(Pass.FORWARD)
        if self._inputs:
            self._backward(outputs)
            mark(Pass.BACKWARD)

    def first(self) -> dict[str, Tensor]:
        """The outputs and gradients. This call comes before all others."""
        outputs = forward(self._op, self._given, self._autocast_on)
        found = {output_name(i): y.detach().clone() for i, y in enumerate(outputs)}  # backward may write over them
        self._upstream = {i: torch.empty_like(y) for i, y in enumerate(outputs) if y.requires_grad}
        if not self._upstream:
            return found
        self.restore_upstream()
        return found | {name: x for name, x in zip(self._inputs, self._backward(outputs), strict=True) if x is not None}

    def restore_upstream(self) -> None:
        for index, gradient in self._upstream.items():
            gradient.detach().copy_(self._source.of(index, tuple(gradient.shape)))

    def _backward(self, outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
        roots, inputs = [outputs[index] for index in self._upstream], list(self._inputs.values())
        return torch.autograd.grad(roots, inputs, list(self._upstream.values()), allow_unused=True)
