"""Tests a formula against a mixer's own PyTorch code, in values, gradients and cached states.

The stand-in has the real heads, and small stubs for its projections and its norm. It never runs the kernels of another
package, which by their contract compute what that code does.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tigon.patching.adapters import sizes_of
from tigon.patching.guards import Guards, Unrecognised, class_of, is_original
from tigon.patching.mixers import states
from tigon.patching.mixers.formulas import Formula, Recurrence
from tigon.patching.mixers.packages import in_pytorch
from tigon.patching.modules.code_guards import noting_code, require_unchanged
from tigon.patching.modules.probe import OnlyOps, sample, settings, stand_in, unchanged
from tigon.patching.swap import plain_class
from tigon.runtime.dispatch import kernels_on_cpu

_HIDDEN = 8
DIFFERS = "it is not a gated delta net, Mamba-2 or a gated short convolution as Tigon knows them"
_FOREIGN = "it runs code that is not transformers' own, whose branches on the length a probe would miss"
_PACKAGES = "fla.", "causal_conv1d."
# No comparison, and no reading of a value: so nothing can depend on how large an input is.
_OPS = (
    "add", "add_", "sub", "mul", "div", "neg", "exp", "rsqrt", "pow", "sum", "cumsum", "sigmoid", "silu", "softplus",
    "bmm", "mm", "convolution", "linalg_solve_triangular", "constant_pad_nd", "tril", "triu", "bitwise_not",
    "masked_fill", "ones", "zeros", "zeros_like", "new_zeros", "eye", "copy_", "lift_fresh", "repeat_interleave",
    "clamp",
)  # fmt: skip


class _Ops(OnlyOps):
    """Allows a recurrence's operators, and one clamp: that of the time step, right after its softplus."""

    def __init__(self) -> None:
        super().__init__(*_OPS)
        self.step: Tensor | None = None
        self.limits: dict[str, Any] = _limits()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := func.overloadpacket.__name__) == "clamp":
            if args[0] is not self.step:
                raise Unrecognised("it calls clamp, which the kernel does not")
            self.limits, self.step = _limits(*args[1:]), None
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.step = result if name == "softplus" else self.step
        return result


def _limits(low: float | None = None, high: float | None = None) -> dict[str, float]:
    return {"min_step": float(low or 0), "max_step": math.inf if high is None else float(high)}


class _Stub(nn.Module):
    """Stands in for a projection or, with no `matrix`, for the gated norm. Its bias shows where a mask is applied."""

    def __init__(self, real: nn.Module, matrix: Tensor | None, calls: list[Any]) -> None:
        super().__init__()
        vars(self).update({name: x for name, x in settings(real).items() if type(x) is float})
        self.weight, self.bias, self.matrix, self.calls = torch.empty(0), None, matrix, calls

    def forward(self, x: Tensor, gate: Any = None) -> Tensor:
        self.calls.append((self, x.shape))
        return x * (gate + x.sigmoid()).sigmoid() if self.matrix is None else x @ self.matrix + self.matrix[0]


def check_formula(
    module: nn.Module, formula: Formula, names: tuple[str, str], guards: Guards
) -> tuple[Formula, set[str]]:
    """Returns the formula, completed with what only a run shows, and the keywords that the module's code may read.

    `names` are those of its arguments for the mask and the cache. Raises `Unrecognised` if the results differ.
    """
    forward, scope = _without_packages(plain_class(class_of(module)).forward, guards)
    calls: list[Any] = []
    double, code = _double(module, formula, scope, calls), dict[CodeType, Any]()
    weights = [x for x in formula.weights(double).values() if x is not None]

    def outcome(run: Callable[..., Tensor], x: Tensor, mask: Tensor | None) -> tuple[list[Any], list[Any]]:
        calls.clear()
        cache = None if mask is None else states.cache_of_one_layer()
        y = run(x, mask, cache)
        gradients = torch.autograd.grad(y, [x, *weights], sample(*y.shape, seed=9), materialize_grads=True)
        return [y, *gradients, *tree_leaves(() if cache is None else vars(cache.layers[0]))], list(calls)

    def own(x: Tensor, mask: Tensor | None, cache: Any) -> Tensor:
        nonlocal formula
        with unchanged([double]), noting_code() as noted, _Ops() as ops:
            try:
                return forward(double, x, **dict(zip(names, (mask, cache), strict=True)))
            finally:
                code.update(noted)
                if isinstance(formula, Recurrence):
                    formula = replace(formula, form=formula.form._replace(**ops.limits))

    def fused(x: Tensor, mask: Tensor | None, cache: Any) -> Tensor:
        with kernels_on_cpu(False):
            return formula.run(double, x, mask, None if cache is None else states.Empty(cache), mask is not None)

    length = 11 if "chunk_size" in vars(double) else 67  # more than one chunk
    padding = torch.tensor([[0, 0, 1, 1, 1, 1, 0], [1, 1, 1, 0, 1, 1, 1]])
    try:
        for mask in (None, padding[:1], padding):
            x = sample(*((1, length) if mask is None else mask.shape), _HIDDEN, seed=0).requires_grad_()
            expected = outcome(own, x, mask)
            if _agree(outcome(fused, x, mask), expected):
                continue
            formula = replace(formula, masks_one_row=False, masks_rows=len(x) == 1)
            if mask is None or not _agree(outcome(fused, x, mask), expected):
                raise Unrecognised(DIFFERS)
    finally:  # a refusal needs its guards too
        real = inspect.unwrap(plain_class(class_of(module)).forward).__globals__
        code = {each: real if home is scope else home for each, home in code.items()}
        parts = [("", module, "self")]
        parts += [(formula.conv, getattr(module, formula.conv), guards.bind(f"self._modules[{formula.conv!r}]"))]
        require_unchanged(guards, parts, code)
    if not all(home["__name__"].startswith(("transformers.", "torch.")) for home in code.values()):
        raise Unrecognised(_FOREIGN)
    arguments = {name for each in code for name in each.co_varnames[: each.co_argcount + each.co_kwonlyargcount]}
    return formula, arguments | {x for each in code for x in each.co_consts if type(x) is str}


def _agree(actual: tuple[list[Any], list[Any]], expected: tuple[list[Any], list[Any]]) -> bool:
    def is_close(a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return type(a) is type(b) and a == b
        return (a.shape, a.dtype) == (b.shape, b.dtype) and bool((a - b).abs().max() <= 1e-4 * b.abs().max())

    return (
        actual[1] == expected[1] and len(actual[0]) == len(expected[0]) and all(map(is_close, actual[0], expected[0]))
    )


def _double(module: Any, formula: Formula, scope: dict[str, Any], calls: list[Any]) -> Any:
    """A stand-in for the mixer, with stubs for its projections and its norm, and made-up weights."""
    double = stand_in(module, training=module.training)
    for seed, name in enumerate((*formula.inputs, formula.output), 10):
        if (sizes := sizes_of(child := getattr(module, name))) is None:
            raise Unrecognised(f"{name} is not a linear layer")
        shape = (sizes[0], _HIDDEN) if name == formula.output else (_HIDDEN, sizes[1])
        double._modules[name] = _Stub(child, sample(*shape, seed=seed) / shape[0] ** 0.5, calls)
    if formula.norm is not None:
        double._modules[formula.norm] = _Stub(getattr(module, formula.norm), None, calls)
    conv, made = getattr(module, formula.conv), getattr(double, formula.conv)
    made.weight = nn.Parameter(sample(conv.out_channels, 1, formula.taps, seed=1))
    made.bias = nn.Parameter(sample(conv.out_channels, seed=2)) if conv.bias is not None else None
    for seed, name in enumerate(formula.per_head, 3):
        setattr(double, name, nn.Parameter(sample(vars(formula)["heads"], seed=seed) / 2 - 1))
    for name, x in module._buffers.items():
        double._buffers[name] = None if x is None else sample(*x.shape, seed=7).requires_grad_()
    vars(double).update(layer_idx=0, **{"chunk_size": 4} if "chunk_size" in vars(double) else {})
    for name, x in settings(module).items():  # early releases of transformers 5 keep another package's functions here
        if f"{getattr(x, '__module__', '')}.".startswith(_PACKAGES):
            vars(double)[name] = scope.get(f"torch_{name}")
    return double


def _without_packages(forward: Any, guards: Guards) -> tuple[FunctionType, dict[str, Any]]:
    """A copy of `forward`, and its globals, without the decorators that hand a function's work to another package."""
    while hasattr(forward, "__wrapped__"):
        if not (is_original(forward, "transformers.") or is_original(forward, "kernels.")):
            raise Unrecognised(_FOREIGN)
        forward = forward.__wrapped__
    scope = dict(forward.__globals__)

    def copy(function: FunctionType) -> FunctionType:
        made = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
        made.__kwdefaults__ = function.__kwdefaults__
        return made

    for name, x in forward.__globals__.items():
        if type(x := in_pytorch(x)) is FunctionType and x.__globals__ is forward.__globals__:
            scope[name] = copy(x)
    guards.require(f"{guards.constant(forward)}.__code__ is {guards.constant(forward.__code__)}")
    return copy(forward), scope
