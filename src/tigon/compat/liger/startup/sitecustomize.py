"""Makes `import liger_kernel` find Tigon's adapters.

`install()` puts this folder on PYTHONPATH, so that every Python that the process starts runs this file first. Some of
them need no PyTorch, or are other installations, so it imports nothing heavy before `liger_kernel` is asked for.
"""

from __future__ import annotations

import os
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType

PACKAGE = "liger_kernel"
RELEASE = "0.8.7"  # of Liger Kernel, whose interface the adapters have
FOLDER = os.path.dirname(os.path.abspath(__file__))


class StandIn:
    """A finder of modules and distributions, and a loader. Ahead of all others, it hides an installed Liger."""

    stands_in_for = PACKAGE  # this file can be loaded under two names, so `isinstance` would not tell

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != PACKAGE:
            return None
        if find_spec("tigon") is None:
            warnings.warn(f"{sys.executable} cannot import Tigon, so it keeps its own Liger Kernel.", stacklevel=1)
            return None
        if name == PACKAGE:
            return ModuleSpec(name, self, origin=__file__, is_package=True)  # type: ignore[arg-type]
        from tigon.compat.liger import paths

        return paths.spec_for(name, PACKAGE)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        from tigon.compat.liger import paths

        paths.Loader("").exec_module(module)
        vars(module)["__version__"] = RELEASE

    def find_distributions(self, context: object = None) -> list[object]:
        """Answers only a query for Liger by name, such as a version check. Lists of packages do not change."""
        if (getattr(context, "name", None) or "").lower().replace("-", "_") != PACKAGE or find_spec("tigon") is None:
            return []
        from importlib.metadata import Distribution
        from pathlib import Path

        class Release(Distribution):
            def read_text(self, filename: str) -> str | None:
                fields = f"Metadata-Version: 2.1\nName: liger-kernel\nVersion: {RELEASE}\nSummary: Served by Tigon\n"
                return fields if filename == "METADATA" else None

            def locate_file(self, path: str | os.PathLike[str]) -> Path:
                return Path(FOLDER, path)

        return [Release()]


def is_stand_in(finder: object) -> bool:
    return getattr(finder, "stands_in_for", None) == PACKAGE


def remove_finder() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not is_stand_in(finder)]


def add_finder() -> None:
    remove_finder()
    sys.meta_path.insert(0, StandIn())


def _run_hidden_sitecustomize() -> None:
    """Runs the user's own `sitecustomize`, since Python runs only the first on its path."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    add_finder()
    _run_hidden_sitecustomize()
