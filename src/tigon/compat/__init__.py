"""Adapters for Liger Kernel and TRL. Neither library is imported before its adapter is used."""

from importlib import import_module
from types import ModuleType

from tigon.compat import trl

__all__ = ["liger", "trl"]


def __getattr__(name: str) -> ModuleType:
    if name == "liger":  # on demand, because it adds a finder for its own import paths
        return import_module(f"{__name__}.liger")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
