"""Recognises the module that computes a hyper-connection's coefficients and its layer's input, as in DeepSeek-V4.

The mixing after the layer is the decoder layer's code, which `layer/streams.py` matches.
"""

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tigon.ops.hyper_connection import reference
from tigon.ops.hyper_connection.reference import Form, coefficient_counts
from tigon.ops.layer.streams import Connect, call_state_of
from tigon.patching.adapters import is_dense
from tigon.patching.batch.tokenwise import meta, results_of
from tigon.patching.guards import Guards, Unrecognised
from tigon.patching.modules.probe import agree, describe, parameter_shapes, run_forward, stand_in, takes_one_input
from tigon.patching.modules.stream_probe import TOKENS, InFloat64, leaves, result_dtypes
from tigon.patching.recording.paths import Paths
from tigon.patching.variants import Guarded, Obstacle, Variant, state_of

NAME = "hyper_connections"
_DIFFERS = "its values or gradients are not those of a hyper-connection as Tigon knows it"
_OPS = "add", "mul", "div", "pow", "mean", "sum", "rsqrt", "sigmoid", "_softmax", "t", "mm", "bmm"


@dataclass(frozen=True)
class HyperConnections(Guarded):
    name: ClassVar[str] = NAME

    def is_candidate(self, module: nn.Module) -> bool:
        return _layout(module) is not None and takes_one_input(module)

    def fingerprint(self, module: nn.Module) -> Hashable:
        return describe(module), tuple(parameter_shapes(module).values())

    def recognise(self, module: Any, base: Any, guards: Guards, call: None) -> Variant:
        guards.require(f"list(self._parameters) == {list(module._parameters)}")
        paths = Paths(module, guards, autocast=True)
        paths.explore_forward(base, 4)
        paths.require_bypassed(list(module._modules))
        if (layout := _layout(module)) is None:
            raise Obstacle("it has other parameters than a projection, its bias and its scales")
        with torch.enable_grad():
            found = _probe(module, *layout)
        inner = {name: child for name, child in module.named_modules() if name}
        norms = [("norms", name, None) for name, child in inner.items() if state_of(child, "norms")]
        return Variant(found.run, found=found, fused=[(NAME, "", None), *norms], bypassed=set(inner))


@dataclass(frozen=True, eq=False)
class Connection:
    """A recognised hyper-connection module."""

    step: Connect
    names: tuple[str, ...]  # of the weight, the bias and the scales
    order: tuple[int, ...] | None  # which of h, post and res each item of its tuple is. None if it returns h alone.

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 1 or type(x := args[0]) is not Tensor or x.is_nested:
            return None
        parameters = [getattr(module, name) for name in self.names]
        is_plain = all(is_dense(each) and each.device == x.device for each in parameters)
        if not (is_plain and self.step.suits(call_state_of(x), x, *parameters)):
            return None
        return self.as_returned(self.step.apply(x, *parameters))

    def in_order(self, module: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
        """Calls a module that returns a tuple, and gives h, post and res."""
        returned, order = module(x), self.order or ()
        return tuple([returned[order.index(at)] for at in range(len(order))])

    def as_returned(self, results: Any) -> Any:
        return results[0] if self.order is None else tuple([results[at] for at in self.order])


def _layout(module: nn.Module) -> tuple[tuple[str, ...], tuple[tuple[int, ...], ...]] | None:
    """The parameters' names, and the shapes of a token's streams and of each parameter. None if they do not fit."""
    shapes = parameter_shapes(module)
    if len(shapes) != 3 or any(True for child in module.children() for _ in child.parameters()):
        return None
    names = tuple(sorted(shapes, key=lambda name: (len(shapes[name]), shapes[name]), reverse=True))
    match [shapes[name] for name in names]:
        case [(count, width), (biases,), (1 | 2 | 3 as parts,)] if biases == count:
            n = math.isqrt(count + 1) - 1 if parts == 3 else count // parts
            if n > 1 and coefficient_counts(n)[parts - 1] == count and width % n == 0:
                return names, ((n, width // n), *[shapes[name] for name in names])
    return None


def _probe(module: nn.Module, names: tuple[str, ...], shapes: tuple[tuple[int, ...], ...]) -> Connection:
    double, (n, channels), parts = stand_in(module, training=module.training), shapes[0], shapes[3][0]

    def call(x: Tensor, *parameters: Tensor, ops: InFloat64 | None = None) -> Any:
        double._parameters.update(zip(names, parameters, strict=True))
        return double.forward(x) if ops is None else run_forward(double, x, ops)

    inputs = leaves([(*TOKENS, n, channels), *shapes[1:]])
    # Tokens near eps and far from it. The logits are so far apart that Sinkhorn's last step still shows.
    sizes = torch.tensor([1e-3, 1.0, 300.0], dtype=torch.float64)[:, None, None]
    given = inputs[0] * sizes, inputs[1] * 3 * (n * channels) ** -0.5, inputs[2] * 2, inputs[3] / 4 + 1
    result = call(*given, ops=(ops := InFloat64(*_OPS)))
    kinds = [(*TOKENS, channels), (*TOKENS, n), (*TOKENS, n, n)][:parts]
    returned = [getattr(y, "shape", None) for y in (result if type(result) is tuple else (result,))]
    if len(returned) != parts or any(returned.count(kind) != 1 for kind in kinds):  # type: ignore[arg-type]
        raise Unrecognised(_DIFFERS)

    def in_order(result: Any) -> list[Tensor]:
        return [result[returned.index(kind)] for kind in kinds] if type(result) is tuple else [result]  # type: ignore[arg-type]

    def matches(form: Form) -> bool:
        expected: Any = reference.connect(*given, form)
        return agree(in_order(result), expected[:parts], inputs)

    if (form := next(filter(matches, _guesses(ops, (*TOKENS, n, n))), None)) is None:
        raise Unrecognised(_DIFFERS)
    on_meta = [meta(shape, torch.float32) for shape in shapes[1:]]
    results_of(lambda *tokens: call(meta((*tokens, n, channels), torch.float32), *on_meta), [n, channels, *shapes[1]])
    dtypes = result_dtypes(lambda *dtypes: in_order(call(*map(Tensor.to, given, dtypes))), len(given))
    order = tuple(map(kinds.index, returned)) if type(result) is tuple else None  # type: ignore[arg-type]
    return Connection(Connect(form, shapes, dtypes), names, order)


def _guesses(ops: InFloat64, res_shape: tuple[int, ...]) -> Iterator[Form]:
    """The forms to try, made of the code's added and multiplied constants and its count of Sinkhorn steps."""
    steps = sum(name == "div" and shape == res_shape for name, shape, _ in ops.calls)
    added, factors = sorted(ops.numbers("add") | {0.0}, reverse=True), sorted(ops.numbers("mul") | {1.0}, reverse=True)
    if len(added) <= 5 and len(factors) <= 2:
        for eps, sinkhorn_eps, pre_eps, post_scale, post_eps in itertools.product(added, added, added, factors, added):
            yield Form(eps, steps // 2 + 1, sinkhorn_eps, pre_eps, post_scale, post_eps)
