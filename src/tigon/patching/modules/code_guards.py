"""Guards for a probe that runs code which the recorder cannot follow: whatever that code names must stay as it is."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from tigon.patching.guards import Guards, class_of
from tigon.patching.modules.probe import settings
from tigon.patching.recording.objects import is_constant
from tigon.patching.swap import plain_class


@contextlib.contextmanager
def noting_code() -> Iterator[dict[CodeType, dict[str, Any]]]:
    """Collects the code objects of the model's functions that run within the context, each with its globals."""
    code: dict[CodeType, dict[str, Any]] = {}
    depth = 0  # within PyTorch's, Triton's or Tigon's handling of an operator

    def note(frame: FrameType, event: str, _: object) -> None:
        nonlocal depth
        if frame.f_code.co_name in ("__torch_dispatch__", "attend", "_launch_afresh"):
            depth += (event == "call") - (event == "return")
        elif event == "call" and not depth and frame.f_code not in code:
            home = frame.f_globals.get("__name__", "")
            is_layer = home.startswith("torch.nn.modules.") and home != "torch.nn.modules.module"
            if is_layer or home.partition(".")[0] not in ("torch", "tigon", *sys.stdlib_module_names):
                code[frame.f_code] = frame.f_globals

    before, was_collecting = sys.getprofile(), gc.isenabled()
    gc.disable()  # or its callbacks, and the finalisers of any garbage, would pass for the model's code
    sys.setprofile(note)
    try:
        yield code
    finally:
        sys.setprofile(before)
        if was_collecting:
            gc.enable()


def require_unchanged(guards: Guards, parts: list[tuple[str, nn.Module, str]], code: dict[CodeType, Any]) -> None:
    """Guards every name that the `code` mentions: among its globals, and on the modules, their classes and configs.

    `parts` has each module's name, the module, and its variable in the guards.
    """
    names = {"forward", "__call__"}
    for each, scope in code.items():
        names.update(each.co_names, (x for x in each.co_consts if type(x) is str and x.isidentifier()))
        for name in each.co_names:
            if callable(x := scope.get(name)) or isinstance(x, ModuleType) or (name in scope and is_constant(x)):
                guards.require(f"{guards.constant(scope)}[{name!r}] is {guards.constant(x)}")
    names -= {"layer_idx", "gradient_checkpointing", "_gradient_checkpointing_func", "_kernel_funcs"}
    configs: dict[int, str] = {}
    for _, part, at in parts:
        for cls in {class_of(part), plain_class(class_of(part))}:
            for name in names:
                if isinstance(getattr(cls, name, None), (FunctionType, property)) and (
                    name in ("forward", "__call__") or not hasattr(nn.Module, name)
                ):
                    guards.require_member(cls, name)
        own = settings(part) | {"training": part.training}
        _require_settings(guards, at, own, names - vars(part).keys() - {"forward"}, names)
        if hasattr(config := own.get("config"), "__dict__") and "config" in names:
            read = f"{at}.config" if config is part.config else f"{at}.config._config"  # fused experts have a view
            if id(config) not in configs:
                configs[id(config)] = guards.bind(read)
                _require_settings(guards, configs[id(config)], vars(config), names - vars(config).keys(), names)
            guards.require(f"{read} is {configs[id(config)]}")


def _require_settings(guards: Guards, at: str, present: dict[str, Any], absent: set[str], names: set[str]) -> None:
    guards.require(f"{guards.constant(frozenset(absent))}.isdisjoint({at}.__dict__)")
    for name in sorted(names & present.keys()):
        x, read = present[name], f"{at}.__dict__[{name!r}]"
        if is_constant(x) or (type(x) in (list, dict, set) and all(map(is_constant, _items(x)))):
            guards.require(f"{read} == {guards.constant(x if is_constant(x) else x.copy())}")
        elif callable(x) and not isinstance(x, MethodType):
            guards.require(f"{read} is {guards.constant(x)}")


def _items(container: Any) -> Any:
    return container.values() if type(container) is dict else container
