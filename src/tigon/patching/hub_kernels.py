"""Keeps fused modules and the Hub kernels of the `kernels` package out of each other's way.

That package sets a `forward` on the instance, at loading and at each switch between training and evaluation. By its
contract that one computes what the class's does. So a fused module holds its Hub kernel aside until it is unfused, and
a fusion may bypass a module that has one. This is the only place that reads the package's private names.
"""

import inspect
import sys
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from tigon.runtime.modes import run_while_compiling

_ASIDE = "_tigon_hub_kernel"
_REPOSITORY = "_kernel_repo"  # from 0.19 on, a reset deletes this attribute and assigns nothing


def is_hub_kernel(forward: object, module: nn.Module) -> bool:
    return isinstance(forward, MethodType) and forward.__self__ is module and _is_loaded(forward.__func__)


@run_while_compiling
def _is_loaded(function: object) -> bool:
    if (package := sys.modules.get("kernels")) is None or not hasattr(package, "replace_kernel_forward_from_hub"):
        return False
    layers = sys.modules[package.replace_kernel_forward_from_hub.__module__]._CACHED_LAYER
    return any(function is layer.forward for layer in layers.values())


def pytorch_function(function: Any) -> Any:
    """The plain function inside a module that the package has made of it. Anything else is returned as it is."""
    is_made = isinstance(function, nn.Module) and _is_packages(type(function).forward)
    # A layer that calls such functions has a `forward` of the package's too, but with no `func`.
    return inspect.getclosurevars(type(function).forward).nonlocals.get("func", function) if is_made else function


def undecorated(forward: Any) -> Any:
    """`forward` without the package's decorator, which redirects calls of such functions to their Hub kernels."""
    return forward.__wrapped__ if _is_packages(forward) and hasattr(forward, "__wrapped__") else forward


def routing(cls: type, function: nn.Module) -> Callable[..., Any] | None:
    """A callable `(module, function, *args, **kwargs)` that calls `function` under that decorator of the class.

    None if the decorator does not cover this function. Calling the module's own copy of it would not be enough, since a
    function may call others that have Hub kernels.
    """
    forward: Any
    for forward in (vars(each).get("forward") for each in cls.__mro__):
        while (inner := getattr(forward, "__wrapped__", None)) is not None:
            held = inspect.getclosurevars(forward).nonlocals if _is_packages(forward) else {}
            if function in held.get("decorator_args", ()):
                cells = [CellType(_call) if cell.cell_contents is inner else cell for cell in forward.__closure__]
                return FunctionType(forward.__code__, forward.__globals__, closure=tuple(cells))
            forward = inner
    return None


def _call(module: nn.Module, function: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _is_packages(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("kernels.")


def set_aside(module: nn.Module) -> None:
    """Stores a fused module's Hub kernel under a private name, so that the fused `forward` runs."""
    if not hasattr(type(module), "kernel_layer_name"):
        return
    attributes, own = vars(module), MethodType(type(module).forward, module)
    for name in ("_old_forward", "forward"):  # accelerate's hooks call the first
        if is_hub_kernel(attributes.get(name), module):
            attributes[_ASIDE], attributes[name] = attributes[name], own
            attributes.setdefault(_REPOSITORY, None)
        elif name == "forward" and attributes.get(name) == own:  # a reset, before 0.19
            attributes.pop(_ASIDE, None)
    if attributes.get("forward") == own:
        del attributes["forward"]


def give_back(module: nn.Module, attributes: dict[str, Any]) -> None:
    """Undoes `set_aside` in `attributes`, a copy of the module's `__dict__`."""
    if (kernel := attributes.pop(_ASIDE, None)) is None or _REPOSITORY not in attributes:
        return
    if attributes[_REPOSITORY] is None:
        del attributes[_REPOSITORY]
    name, own = "_old_forward" if "_old_forward" in attributes else "forward", MethodType(type(module).forward, module)
    if attributes.get(name, own) == own:
        attributes[name] = kernel
