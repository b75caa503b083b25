"""The globals and builtins that recorded code sees."""

import builtins
import sys
from importlib.util import resolve_name
from types import FunctionType
from typing import Any

from torch import Tensor

from tigon.patching.guards import Guards, Unrecognised
from tigon.patching.recording.graph import Source
from tigon.patching.recording.stand_ins import LayerIndex, Proxy, Shape, StandIn, held, value_of

# These read nothing but their arguments, and reach a stand-in only through its special methods.
_PURE = frozenset({
    "abs", "all", "any", "bool", "dict", "divmod", "enumerate", "filter", "float", "frozenset", "int", "iter", "list",
    "map", "max", "min", "next", "range", "reversed", "round", "set", "slice", "sorted", "str", "sum", "tuple", "zip",
})  # fmt: skip


class Scope(dict[str, Any]):
    """The globals of a recorded function. The dict is empty, so `__missing__` sees every name that is read."""

    def __init__(self, recorder: Any, function: FunctionType) -> None:
        super().__init__(__builtins__={"__import__": self._import})
        self.recorder, self.function = recorder, function

    def _import(self, name: str, _: object, __: object, parts: Any, level: int) -> Any:
        if resolve_name("." * level + name, self.function.__globals__.get("__package__")) not in sys.modules:
            raise Unrecognised("its forward imports a module")
        return self.recorder.shared(__import__(name, self.function.__globals__, None, parts, level))

    def __missing__(self, name: str) -> Any:
        if name in self.function.__globals__:
            return self.recorder.wrap(
                self.function.__globals__[name], global_source(self.recorder.guards, self.function, name)
            )
        if hasattr(_Builtins, name):
            return getattr(_Builtins(self.recorder), name)
        found = getattr(builtins, name, None)
        if name in _PURE or (isinstance(found, type) and issubclass(found, Exception)):
            return found
        raise Unrecognised(f"it calls {name}")


def global_source(guards: Guards, function: FunctionType, name: str) -> Source:
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    is_module = getattr(home, "__dict__", None) is function.__globals__
    start = guards.constant(home if is_module else function.__globals__)
    return Source(start, start, is_shared=True, traced=is_module).at(f".{name}" if is_module else f"[{name!r}]")


class _Builtins:
    """Replacements for the builtins that would otherwise tell a stand-in from the real object."""

    def __init__(self, recorder: Any) -> None:
        self._recorder = recorder

    def isinstance(self, x: Any, classes: Any) -> bool:
        found, real = _type_of(x), _real(classes)
        if type(x) is Proxy and (found is None or found is object):
            raise Unrecognised("it branches on the type of a result")
        wanted = real if type(real) is tuple else (real,)
        if found is Tensor and any(cls is not Tensor and issubclass(cls, Tensor) for cls in wanted):
            raise Unrecognised("it branches on the type of a tensor")
        return issubclass(found, real)

    def issubclass(self, cls: Any, classes: Any) -> bool:
        return issubclass(_real(cls), _real(classes))

    def type(self, x: Any) -> Any:
        if type(x) is Proxy:
            raise Unrecognised("it branches on the type of a result")
        return x.__class__ if type(x) is StandIn else _type_of(x)

    def callable(self, x: Any) -> bool:
        return self.hasattr(x, "__call__") if type(x) is Proxy else callable(_real(x))

    def hasattr(self, x: Any, name: str) -> bool:
        if type(x) is Proxy and not hasattr(value_of(x).known or object, name):
            raise Unrecognised(f"it asks a result for {name}")
        return type(x) is Proxy or hasattr(x, name)

    def getattr(self, x: Any, name: str, *default: Any) -> Any:
        return getattr(x, name) if not default or self.hasattr(x, name) else default[0]

    def len(self, x: Any) -> Any:
        return self._recorder.length(x) if type(x) is Proxy else len(x)

    def super(self, *args: Any) -> Any:
        frame = sys._getframe(1)
        cls, instance = args or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
        return _Super(self._recorder, instance, _real(cls))


class _Super:
    def __init__(self, recorder: Any, instance: StandIn, cls: type) -> None:
        vars(self)["found"] = recorder, instance, cls

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__"):
            return object.__getattribute__(self, name)
        recorder, instance, cls = vars(self)["found"]
        classes = type(held(instance).real).__mro__
        home = next(each for each in classes[classes.index(cls) + 1 :] if name in vars(each))
        return recorder.bound(home, name, instance)


def _type_of(x: Any) -> Any:
    if type(x) is Proxy:
        return value_of(x).known
    return int if type(x) is LayerIndex else tuple if type(x) is Shape else type(_real(x))


def _real(x: Any) -> Any:
    return held(x).real if type(x) is StandIn else tuple(map(_real, x)) if type(x) is tuple else x
