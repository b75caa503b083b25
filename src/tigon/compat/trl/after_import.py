"""Calls a function once a module has been imported, without importing it."""

import copy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_waiting: dict[str, Callable[[ModuleType], None]] = {}


def call(name: str, then: Callable[[ModuleType], None]) -> None:
    """Calls `then(module)` now if the module is imported already, and else as the last step of its import."""
    if (module := sys.modules.get(name)) is not None:
        return then(module)
    _waiting[name] = then
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def cancel(name: str) -> None:
    _waiting.pop(name, None)
    if not _waiting and _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _waiting else None
        if spec is None or spec.loader is None:
            return None
        loader = spec.loader

        def exec_module(module: ModuleType) -> None:
            loader.exec_module(module)
            if then := _waiting.pop(name, None):
                then(module)

        spec.loader = copy.copy(loader)  # the modules of a zip archive share one loader
        spec.loader.exec_module = exec_module
        return spec


_FINDER = _Finder()
