"""Recognises gated MLPs, `down(activation(gate(x)) * up(x))`, with two input projections or a packed one.

Only the activation and the product are replaced. The projections are still called, so biases, adapters,
quantisation and hooks on them keep working.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tigon.ops.gated.op import geglu, swiglu
from tigon.patching.probe import (
    FLOATS,
    OnlyOps,
    Unrecognised,
    agree,
    describe,
    run_forward,
    sample,
    stand_in,
    takes_one_input,
)

_OPS = "add", "div", "gelu", "mul", "pow", "sigmoid", "silu", "tanh"
# The fused op, and the activation that it applies to the gate.
_GATINGS: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "swiglu": (swiglu, F.silu),
    "geglu": (geglu, functools.partial(F.gelu, approximate="tanh")),
}


@dataclass(frozen=True)
class GatedMLP:
    inputs: tuple[str, ...]  # in the module's order of calls, which decides what an adapter's dropout draws
    output: str
    gate_first: bool
    gating: str
    bypassed: tuple[tuple[str, type], ...]  # the children that are no longer called, such as the activation

    def members(self, base: type[nn.Module]) -> dict[str, Any]:
        first, second = self.inputs[0], self.inputs[1] if len(self.inputs) == 2 else None
        output, gate_first, bypassed = self.output, self.gate_first, self.bypassed
        fused, activation = _GATINGS[self.gating]

        def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
            children = self._modules
            if len(args) != 1 or kwargs or not _can_bypass(children, bypassed):
                return base.forward(self, *args, **kwargs)
            projected = children[first](*args)
            gate, up = (projected, children[second](*args)) if second else projected.chunk(2, -1)
            if not gate_first:
                gate, up = up, gate
            if type(gate) is Tensor and gate.dtype == up.dtype and gate.dtype in FLOATS:
                return children[output](fused(gate, up))
            return children[output](activation(gate) * up)

        return {"forward": forward}


def _can_bypass(children: dict[str, nn.Module], bypassed: tuple[tuple[str, type], ...]) -> bool:
    """Whether these children are still what was probed, and no hook waits for their call."""
    for name, cls in bypassed:
        child = children[name]
        hooked = child._forward_hooks or child._forward_pre_hooks or child._backward_hooks or child._backward_pre_hooks
        if hooked or type(child) is not cls:
            return False
    return True


fingerprint = describe


def is_candidate(module: nn.Module) -> bool:
    return len(_projections(module)) in (2, 3) and takes_one_input(module)


def recognise(module: nn.Module) -> GatedMLP:
    projections = _projections(module)
    others = {name: child for name, child in module.named_children() if name not in projections}
    if any(name.split(".")[0] not in projections for name, _ in module.named_parameters()):
        raise Unrecognised("it has parameters outside its projections")
    bypassed = tuple((name, type(child)) for name, child in others.items())

    found = set()
    for training in (True, False):
        inputs, output, projected, product = _trace(module, training, torch.float32)
        found.add(GatedMLP(inputs, output, *_find_gating(projected, product), bypassed))
    if len(found) != 1:
        raise Unrecognised("it differs between training and evaluation")
    *_, product = _trace(module, True, torch.bfloat16)
    if product.dtype != torch.bfloat16:
        raise Unrecognised("it changes dtype between its projections")
    return found.pop()


def _projections(module: nn.Module) -> dict[str, Any]:
    """By attributes and not by class, because adapters and quantised layers are no `nn.Linear`."""
    children = module.named_children()
    return {name: child for name, child in children if hasattr(child, "in_features") and hasattr(child, "out_features")}


def _trace(module: nn.Module, training: bool, dtype: torch.dtype) -> tuple[tuple[str, ...], str, list[Tensor], Tensor]:
    """Run with stubs for projections.

    Returns the names of the input and output projections, what the former gave, and what the latter was given.
    """
    projections = _projections(module)
    scales = torch.tensor([[0.3], [1.0], [8.0]], dtype=dtype)
    results = {
        name: (sample(1, 3, projection.out_features, seed=seed, dtype=dtype) * scales).requires_grad_()
        for seed, (name, projection) in enumerate(projections.items())
    }
    calls: list[tuple[str, Tensor]] = []

    def stub(name: str, x: Tensor) -> Tensor:
        calls.append((name, x))
        return results[name]

    double = stand_in(module, training=training)
    double._modules.update({name: functools.partial(stub, name) for name in projections})
    x = sample(1, 3, next(iter(projections.values())).in_features, seed=10, dtype=dtype).requires_grad_()
    y = run_forward(double, x, OnlyOps(*_OPS))

    if sorted(name for name, _ in calls) != sorted(projections):
        raise Unrecognised("it does not call each projection once")
    *input_calls, (output, product) = calls
    if y is not results[output] or any(given is not x for _, given in input_calls):
        raise Unrecognised("it does more than gate between its projections")
    inputs = tuple(name for name, _ in input_calls)
    return inputs, output, [results[name] for name in inputs], product


def _find_gating(projected: Sequence[Tensor], product: Tensor) -> tuple[bool, str]:
    """Whether the gate comes first, and the name of the gating."""
    halves = projected if len(projected) == 2 else projected[0].chunk(2, -1)
    if [half.shape for half in halves] != [product.shape] * 2:
        raise Unrecognised("it is not gated")
    for gate_first, (gating, (_, activation)) in itertools.product((True, False), _GATINGS.items()):
        gate, up = halves if gate_first else halves[::-1]
        if agree(product, activation(gate) * up, projected):
            return gate_first, gating
    raise Unrecognised("its gating is neither SwiGLU nor GeGLU in the tanh form")
