"""Gives recorded code a stand-in for each object that it reaches, and guards all that it reads.

Each Python function runs as a copy whose globals, closure and defaults are stand-ins too. So nothing real is written.
"""

import copy
import enum
import functools
import inspect
import operator
from collections import OrderedDict
from dataclasses import replace
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from tigon.patching import hub_kernels, swap
from tigon.patching.guards import Guards, Unrecognised, class_of
from tigon.patching.recording import bytecode
from tigon.patching.recording.graph import Source, Value
from tigon.patching.recording.scope import Scope
from tigon.patching.recording.stand_ins import LayerIndex, Proxy, StandIn, held

_SINGLETONS = type(None), bool, type(...), enum.Enum, torch.dtype, torch.memory_format, torch.layout
_CONTAINERS = tuple, list, dict, OrderedDict, set, frozenset, torch.Size
_MODULE_TABLES = "_parameters", "_buffers", "_modules"
_LARGEST = 1024  # items of a container
_MISSING = object()


def is_constant(x: object) -> bool:
    if type(x) in (tuple, frozenset, torch.Size):
        return all(map(is_constant, x))  # type: ignore[call-overload]
    return type(x) in (int, float, str, torch.device) or issubclass(type(x), _SINGLETONS)


class Objects:
    """Makes the stand-ins for one recording of a module, and adds a guard for each thing that is read through them."""

    refused_opcodes = frozenset({"STORE_GLOBAL", "DELETE_GLOBAL", "CHECK_EXC_MATCH"})

    def __init__(self, module: nn.Module, guards: Guards, ahead: bool = False) -> None:
        """With `ahead`, it records a future training call, so `training` reads as True whatever the module's mode."""
        self.guards, self.ahead = guards, ahead
        self.seen: dict[int, tuple[Any, Any, Source]] = {}  # by a real object's id: it, its stand-in, and where it is
        self.copies: dict[int, tuple[Any, Any, Source]] = {}  # by the id of a container's copy: it, its first state
        self.touched: list[str] = []  # the sources that a replayed call may have changed by now
        self.root = self.wrap(module, Source("self", "self", name=""))

    def wrap(self, real: Any, source: Source) -> Any:
        """What recorded code gets for `real`: a `Proxy` for a tensor, a constant itself, or else a stand-in."""
        guards, cls = self.guards, type(real)
        if isinstance(real, Tensor):
            guards.require(f"isinstance({source.guard}, {guards.constant(Tensor)})", source.traced)
            return Proxy(self, Value(Tensor, expression=source.replay, weight=real))
        if is_constant(real):
            return self.constant(real, source)
        if cls in (MethodType, BuiltinFunctionType) and not isinstance(real.__self__, (ModuleType, type(None))):
            guards.require(f"type({source.guard}) is {guards.constant(cls)}", False)  # each read makes a new one
            return StandIn(self, real, source)
        if source.is_shared or isinstance(real, (FunctionType, BuiltinFunctionType, type, ModuleType)):
            guards.require(f"{source.guard} is {(name := guards.constant(real))}", source.traced)
            source = Source(name, name, True, source.traced)
        elif id(real) in self.seen:
            guards.require(f"{source.guard} is {self.seen[id(real)][2].guard}", source.traced)
        else:
            if not source.guard.isidentifier():
                source = replace(source, guard=guards.bind(source.guard, source.traced))
            guards.require_class(real, source.guard, source.traced)
        if id(real) not in self.seen:
            stand_in = self._copy(real, source) if cls in _CONTAINERS else StandIn(self, real, source)
            self.seen[id(real)] = real, stand_in, source
        return self.seen[id(real)][1]

    def constant(self, real: Any, source: Source) -> Any:
        """Returns `real`, and requires that the source keeps this value."""
        self._check_untouched(source)
        name, read = self.guards.constant(real), source.guard
        if isinstance(real, _SINGLETONS):
            self.guards.require(f"{read} is {name}", source.traced)
        else:
            is_typed = source.traced and type(real) is not tuple  # Dynamo in torch 2.11 mistakes a partial's `args`
            self.guards.require(f"type({read}) is {self.guards.constant(type(real))}", is_typed)
            self.guards.require(f"{read} == {name}", source.traced)
        return real

    def _copy(self, real: Any, source: Source) -> Any:
        """A copy of a container, filled with stand-ins. `check_copies` finds any write to it."""
        if len(real) > _LARGEST or not (isinstance(real, (tuple, list)) or all(map(is_constant, real))):
            raise Unrecognised("it reads a container that is too large to guard, or whose keys may change")
        self._check_untouched(source)
        if all(map(is_constant, real.values() if isinstance(real, dict) else real)):
            self.guards.require(f"{source.guard} == {self.guards.constant(copy.copy(real))}", source.traced)
            made = copy.copy(real)
        elif isinstance(real, dict):
            self.guards.require(f"list({source.guard}) == {self.guards.constant(list(real))}", source.traced)
            prefix = source.name if source.replay.endswith("._modules") else None
            made = {
                key: self.wrap(x, source.at(f"[{self.guards.constant(key)}]", _child_name(prefix, key)))
                for key, x in real.items()
            }
        else:
            self.guards.require(f"len({source.guard}) == {len(real)}", source.traced)
            made = type(real)(self.wrap(x, source.at(f"[{at}]")) for at, x in enumerate(real))
        self.copies[id(made)] = made, _items(made), source
        return made

    def check_copies(self) -> None:
        for made, before, _ in self.copies.values():
            if len(now := _items(made)) != len(before) or not all(map(operator.is_, now, before)):
                raise Unrecognised("its forward changes its attributes, or other state")

    def _check_untouched(self, source: Source) -> None:
        if any(source.replay.startswith((f"{other}.", f"{other}[")) for other in self.touched):
            raise Unrecognised("it reads a setting that a call before may have changed")

    def attribute(self, stand_in: StandIn, name: str) -> Any:
        """`getattr` on a stand-in."""
        _, real, source = held(stand_in)
        cls = class_of(real)
        if cls is not type(real) and name in real.parametrizations:
            return self.computed(stand_in, name)
        if name == "__class__":
            return self.shared(cls)
        if name == "__dict__":
            raise Unrecognised("it reads all of an object's attributes")
        if not isinstance(real, (type, ModuleType, FunctionType)) and name not in getattr(real, "__dict__", ()):
            member = inspect.getattr_static(cls, name, None)
            if isinstance(real, nn.Module) and isinstance(member, (FunctionType, staticmethod, classmethod, property)):
                self.guards.require(f"{name!r} not in {source.guard}.__dict__", source.traced)
                return self.bound(cls, name, stand_in)
            for table in _MODULE_TABLES if isinstance(real, nn.Module) and member is None else ():
                if name in (found := getattr(real, table)):  # several times quicker than `nn.Module.__getattr__`
                    return self.wrap(found[name], source.at(f".{table}[{name!r}]", _child_name(source.name, name)))
        if (found := getattr(real, name, _MISSING)) is _MISSING:
            self._check_untouched(source.at(f".{name}"))
            self.guards.require(f"not hasattr({source.guard}, {name!r})", source.traced)
            raise AttributeError(name)
        if name == "layer_idx" and type(found) is int:
            self.guards.require(f"type({source.guard}.{name}) is int", source.traced)
            return LayerIndex(self, found, source.at(f".{name}"))
        if name == "__name__" or isinstance(real, enum.EnumType):
            return found if is_constant(found) else self.shared(found)
        wrapped = self.wrap(found, source.at(f".{name}", source.name if name == "_modules" else None))
        return True if self.ahead and name == "training" else wrapped

    def computed(self, module: StandIn, name: str) -> Any:
        """Reads a parametrized tensor, which is computed at each access."""
        raise NotImplementedError

    def shared(self, real: Any) -> Any:
        """The stand-in for a function or a class that Tigon holds itself, so that no guard is needed to find it."""
        name = self.guards.constant(real)
        return self.seen.setdefault(id(real), (real, StandIn(self, real, at := Source(name, name, True)), at))[1]

    def bound(self, cls: type, name: str, instance: StandIn) -> Any:
        """A member of the class, bound to the instance. If a fusion has overridden the member, it is the original."""
        member = inspect.getattr_static(cls, name)
        if (base := swap.replaced_class(member)) is not None:
            self.guards.require(f"{self.guards.constant(cls)}.{name} is {self.guards.constant(member)}", False)
            return self.bound(base, name, instance)
        if isinstance(member, property):
            self.guards.require(f"{self.guards.constant(cls)}.{name} is {self.guards.constant(member)}", False)
            return self.inline(member.fget, (instance,), {})
        if isinstance(member, classmethod):
            return functools.partial(self.inline_with, member.__func__, self.shared(cls))
        function = self.attribute(self.shared(cls), name)
        if isinstance(member, staticmethod) or not isinstance(held(function).real, FunctionType):
            return function
        return functools.partial(self.inline_with, held(function).real, instance)

    def inline_with(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.inline(function, args, kwargs)

    def inline(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a copy of a Python function whose globals, closure and defaults are stand-ins."""
        if (base := swap.replaced_class(function)) is not None:  # reached through a wrapper's closure
            return self.bound(base, function.__name__, args[0])(*args[1:], **kwargs)
        function = hub_kernels.undecorated(function)
        code, name = function.__code__, self.guards.constant(function)
        if refused := bytecode.opnames(code) & self.refused_opcodes:
            is_write = any(opname.endswith("_GLOBAL") for opname in refused)
            raise Unrecognised("its forward writes to a global" if is_write else "it has a try or a with statement")
        self.guards.require(f"{name}.__code__ is {self.guards.constant(code)}", False)
        source = Source(name, name, is_shared=True, traced=False)
        # The libraries' decorators never rebind what they close over, so only the functions there need guards.
        is_library = function.__globals__.get("__name__", "").startswith(("transformers.utils.", "torch."))
        closure = [
            cell
            if is_library and is_constant(cell.cell_contents)
            else CellType(self.wrap(cell.cell_contents, source.at(f".__closure__[{at}].cell_contents")))
            for at, cell in enumerate(function.__closure__ or ())
        ]
        defaults = function.__defaults__ and self.wrap(function.__defaults__, source.at(".__defaults__"))
        made = FunctionType(code, Scope(self, function), function.__name__, defaults, tuple(closure))
        if function.__kwdefaults__:
            made.__kwdefaults__ = self.wrap(function.__kwdefaults__, source.at(".__kwdefaults__"))
        return made(*args, **kwargs)


def _child_name(parent: str | None, name: object) -> str | None:
    return None if parent is None else f"{parent}.{name}".lstrip(".")


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
