"""Runs TRL's trainers on Tigon's kernels, by replacing three functions that TRL looks up at each call.

`logprobs.py` replaces the two that compute per-token statistics, so the losses built on those stay TRL's.
`distillation.py` replaces the one loss that needs more than such statistics.
"""

import functools
from importlib import import_module
from types import ModuleType

from packaging.version import Version

from tigon.compat.trl import after_import
from tigon.compat.trl.distillation import Divergence
from tigon.compat.trl.logprobs import FusedHead, LogitsKernel
from tigon.compat.trl.stand_in import INSTALLED, StandIn
from tigon.patching import trl_hint

__all__ = ["install", "uninstall"]

_FIRST_WITH_FUSED_HEAD = "1.15.0.dev0"


def install() -> None:
    """Run the per-token statistics and the distillation loss of TRL's trainers on Tigon, also in those already built.

    This imports TRL, and a second call changes nothing. If one of TRL's functions has other arguments or gives other
    values than Tigon's version of it, TRL keeps its own, and there is a warning.
    """
    if trl_hint.install_was_called:
        return
    utils = import_module("trl.trainer.utils")
    trl_hint.install_was_called = True
    _replace(FusedHead, utils)
    _replace(LogitsKernel, utils)
    # Importing that trainer imports vLLM too, which a program that does not distil should not pay for.
    after_import.call(Divergence.home, functools.partial(_replace, Divergence))


def uninstall() -> None:
    """Undo `install()`, so that TRL runs its own code again."""
    trl_hint.install_was_called = False
    after_import.cancel(Divergence.home)
    while INSTALLED:
        name, stand_in = INSTALLED.popitem()
        setattr(stand_in.module, name, stand_in.original)


def _replace(cls: type[StandIn], module: ModuleType) -> None:
    version, original = import_module("trl").__version__, getattr(module, cls.name, None)
    if original is not None and cls.knows_arguments(original):
        INSTALLED[cls.name] = cls(module, original)
        setattr(module, cls.name, INSTALLED[cls.name])
    elif Version(version) < Version(_FIRST_WITH_FUSED_HEAD):
        return  # its trainers call the model's own head, which `tigon.patch` fuses
    elif original is not None:
        cls.warn(f"{cls.title} in TRL {version} takes arguments that Tigon does not know")
    elif cls is not LogitsKernel and not hasattr(module, cls.name):  # without Triton, TRL itself may lack a kernel
        cls.warn(f"Tigon does not find {cls.title} in TRL {version}")
