"""Finds out what a module computes, by running a stand-in on made-up CPU tensors.

The real module is never called, so its weights may be sharded, quantised or on the meta device.
"""

import collections
import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from tigon.patching.guards import Unrecognised, class_of
from tigon.patching.swap import plain_attributes, plain_class

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})

_BOOKKEEPING = frozenset(vars(nn.Module()))
_CONTAINERS = list, dict, set, collections.deque, collections.OrderedDict, collections.defaultdict
_LAYOUT_OPS = frozenset({
    "_to_copy", "_unsafe_view", "alias", "cat", "clone", "detach", "expand", "permute", "select", "slice", "split",
    "split_with_sizes", "squeeze", "stack", "transpose", "unbind", "unsqueeze", "view",
})  # fmt: skip


class OnlyOps(TorchDispatchMode):
    """Refuses any other operator before it runs.

    Matching numbers cannot rule out a rare clamp or a branch on the data; this can. It also keeps a probe from
    drawing random numbers or communicating.
    """

    def __init__(self, *names: str) -> None:
        super().__init__()
        self.allowed = _LAYOUT_OPS.union(names)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := func.overloadpacket.__name__) not in self.allowed:
            raise Unrecognised(f"it calls {name}, which the kernel does not")
        return func(*args, **(kwargs or {}))


def sample(*shape: int, seed: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Normally distributed values from a private generator, so that the global one does not move."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32).to(dtype)


def agree(actual: Tensor | Sequence[Tensor], expected: Tensor | Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether fp32 or float64 results have the same values and gradients: a `detach` shows only in the latter."""
    ours, theirs = ([y] if isinstance(y, Tensor) else y for y in (actual, expected))
    if not all(_is_close(a, b) and a.requires_grad for a, b in zip(ours, theirs, strict=True)):
        return False
    upstream = [sample(*y.shape, seed=seed, dtype=y.dtype) for seed, y in enumerate(theirs, 100)]
    gradients = (
        torch.autograd.grad(y, inputs, upstream, retain_graph=True, materialize_grads=True) for y in (ours, theirs)
    )
    return all(map(_is_close, *gradients))


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if expected.dtype == torch.float64:
        return bool((actual - expected).norm() <= 1e-11 * expected.norm())
    return torch.allclose(actual, expected, rtol=1e-4, atol=2e-5)


def stand_in(module: nn.Module, *, training: bool) -> Any:
    """A module with the same class, settings and children, but no tensors, parametrizations or hooks."""
    double: Any = object.__new__(_without_finaliser(plain_class(class_of(module))))
    nn.Module.__init__(double)
    own = {name: copy.copy(x) if type(x) in _CONTAINERS else x for name, x in settings(module).items()}
    vars(double).update(own, training=training)
    double._parameters.update({name: None for name, value in module._parameters.items() if value is None})
    for name, child in module._modules.items():
        double._modules[name] = None if child is None else stand_in(child, training=training)
    return double


@functools.cache
def _without_finaliser(cls: type) -> type:
    """A stand-in shares its original's handles, which `__del__` would close. PEFT's OSF would lose its hooks."""
    return type(cls.__name__, (cls,), {"__del__": lambda self: None}) if hasattr(cls, "__del__") else cls


def run_forward(double: nn.Module, x: Tensor, ops: OnlyOps) -> Any:
    with unchanged([double]), ops:
        return double.forward(x)


@contextlib.contextmanager
def unchanged(doubles: Sequence[nn.Module]) -> Iterator[None]:
    """Raises `Unrecognised` if a stand-in's attributes change within the context, as when it keeps an activation."""
    before = [held for double in doubles for held in _held(double)]
    yield
    after = [held for double in doubles for held in _held(double)]
    if list(map(id, before)) != list(map(id, after)):
        raise Unrecognised("its forward changes its attributes")


def _held(double: nn.Module) -> Iterator[object]:
    for value in vars(double).values():
        yield value
        if isinstance(value, _CONTAINERS):
            yield from value.values() if isinstance(value, dict) else value


def settings(module: nn.Module) -> dict[str, Any]:
    """The attributes that the module's own code put there, tensors aside."""
    return {
        name: value
        for name, value in plain_attributes(module, vars(module)).items()
        if name not in _BOOKKEEPING
        and name not in ("forward", "_old_forward", "_hf_hook", "_kernel_repo")
        and not isinstance(value, Tensor)
    }


def parameter_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """ZeRO-3 empties a parameter between its uses, and notes its shape."""
    present = {name: value for name, value in module._parameters.items() if value is not None}
    return {name: tuple(getattr(value, "ds_shape", value.shape)) for name, value in present.items()}


def describe(module: nn.Module) -> object:
    """All that a stand-in is made from, as a hashable value."""
    return (
        type(module),
        tuple((name, _identity(value)) for name, value in settings(module).items()),
        tuple((name, None if value is None else value.shape) for name, value in module._parameters.items()),
        tuple((name, describe(child)) for name, child in module.named_children()),
    )


def _identity(value: object) -> object:
    if isinstance(value, (tuple, list)):
        return tuple(_identity(item) for item in value)
    if isinstance(value, functools.partial):
        return value.func, _identity(value.args), _identity(list(value.keywords.items()))
    return (type(value), value) if isinstance(value, (int, float, str)) else id(value)


def takes_one_input(module: nn.Module) -> bool:
    return _parameter_count(type(module).forward) == 2


@functools.cache
def _parameter_count(function: Callable[..., Any]) -> int:
    try:
        return len(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return 0
