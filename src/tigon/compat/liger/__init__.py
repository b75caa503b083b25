"""Liger Kernel's import paths, names and signatures, over Tigon's ops.

`tigon.compat.liger.transformers` and the rest have no files: `paths.py` makes them. After `install()` they are also
there as `liger_kernel`.
"""

from typing import Any

from tigon.compat.liger import paths
from tigon.compat.liger.installing import install, uninstall

__all__ = ["install", "uninstall"]

paths.add_finder()


def __getattr__(name: str) -> Any:
    return paths.attribute(__name__, "", name)
