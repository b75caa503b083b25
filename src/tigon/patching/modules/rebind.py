"""Rebuilds a function from its own code object, so that some of its global names mean something else."""

import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

from tigon.patching.guards import Guards, Unrecognised
from tigon.patching.recording.bytecode import nested_code, opnames
from tigon.patching.recording.scope import global_source

_serial = itertools.count()


def forwards_of(cls: Any) -> list[Any]:
    """The class's `forward`, and those that it may hand its arguments on to."""
    return [base.forward for base in cls.__mro__ if "forward" in vars(base)]


def globals_read(function: Any) -> dict[str, Any]:
    """The globals that the function, under its decorators, refers to."""
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return {}
    return {name: function.__globals__[name] for name in names_read(function) if name in function.__globals__}


def names_read(function: Any) -> Iterator[str]:
    """The globals and attributes that the function names, under its decorators and in its comprehensions too."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return iter(()) if code is None else (name for each in nested_code(code) for name in each.co_names)


def check_rebindable(function: Any) -> None:
    """Raises `Unrecognised` if `rebind` could not make a faithful copy of the function."""
    *decorators, innermost = _layers(function)
    for decorator in decorators:
        if not any(_holds(cell, decorator.__wrapped__) for cell in getattr(decorator, "__closure__", None) or ()):
            raise Unrecognised("its forward has a decorator that cannot be rebuilt")
    if opnames(innermost.__code__) & {"STORE_GLOBAL", "DELETE_GLOBAL"}:
        raise Unrecognised("its forward writes to a global")


def rebuilt(guards: Guards, function: Any, replacements: dict[str, Any]) -> FunctionType:
    """`rebind`, with a guard on each global that the function names, since the copy would not see one change."""
    check_rebindable(function)
    inner = inspect.unwrap(function)
    guards.require(f"{guards.constant(inner)}.__code__ is {guards.constant(inner.__code__)}", traced=False)
    require_globals(guards, function)
    return rebind(function, replacements)


def require_globals(guards: Guards, function: Any) -> None:
    for name, value in globals_read(function).items():
        source = global_source(guards, inspect.unwrap(function), name)
        guards.require(f"{source.guard} is {guards.constant(value)}", source.traced and callable(value))


def rebind(function: Any, replacements: dict[str, Any]) -> FunctionType:
    """A copy of the function and its decorators that sees `replacements`, and other globals as they are now."""
    inner = inspect.unwrap(function)
    return _with_innermost(function, _copy(inner, _namespace(inner.__globals__ | replacements), inner.__closure__))


def _with_innermost(function: Any, innermost: FunctionType) -> FunctionType:
    """A copy of the function's decorators, around another function."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return innermost
    rebuilt = _with_innermost(inner, innermost)
    closure = tuple(CellType(rebuilt) if _holds(cell, inner) else cell for cell in function.__closure__)
    copy = _copy(function, function.__globals__, closure)
    vars(copy)["__wrapped__"] = rebuilt
    return copy


def _layers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # an empty cell
        return False


def _copy(function: FunctionType, namespace: dict[str, Any], closure: tuple[CellType, ...] | None) -> FunctionType:
    # A code object of its own, because Dynamo and the interpreter cache what they learn about globals on it.
    copy = FunctionType(function.__code__.replace(), namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    vars(copy).update(vars(function))
    return copy


def _namespace(names: dict[str, Any]) -> dict[str, Any]:
    """Globals that belong to a real module: Dynamo finds those of an inlined function through `sys.modules`."""
    module = ModuleType(f"_tigon_rebound_{next(_serial)}")
    vars(module).update({name: value for name, value in names.items() if name not in ("__name__", "__spec__")})
    vars(module)["_tigon_home"] = home_of(names)
    sys.modules[module.__name__] = module
    return vars(module)


def home_of(scope: dict[str, Any]) -> str:
    """The module that a function's code comes from, given its globals."""
    return scope.get("_tigon_home") or scope.get("__name__", "")
