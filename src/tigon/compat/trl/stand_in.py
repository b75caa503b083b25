"""Decides when Tigon may replace a function of TRL's: the arguments must be known, and the values must match."""

import inspect
import warnings
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tigon.compat.trl import check
from tigon.patching import is_dense
from tigon.runtime.modes import run_while_compiling

INSTALLED: dict[str, "StandIn"] = {}


class StandIn:
    """Replaces one function of TRL's, and calls the original wherever Tigon cannot give the same result.

    The two are compared at the first call, since TRL's function may need a GPU, and only a call tells which one.
    """

    name: str  # the function's name in TRL's module
    title: str  # what a warning calls the function
    purpose = "log-probabilities"  # what a warning says that it computes
    newer_arguments = 0  # how many of the last arguments of `__call__` an older TRL lacks

    def __init__(self, module: ModuleType, original: Any) -> None:
        self.module, self.original = module, original
        self.agrees: bool | None = None
        self.warned: set[str] = set()

    @classmethod
    def knows_arguments(cls, original: Any) -> bool:
        """Whether `original` has the arguments of `__call__`, with the same defaults, which TRL's calls rely on."""
        ours = _defaults(cls.__call__)[1:]
        return callable(original) and _defaults(original) in (ours, ours[: len(ours) - cls.newer_arguments])

    def difference(self, device: torch.device) -> check.Difference | None:
        """How TRL's function differs from Tigon's on small tensors, or None if it does not."""
        raise NotImplementedError

    @classmethod
    def warn(cls, reason: str) -> None:
        warnings.warn(f"TRL keeps its own code for {cls.purpose}, because {reason}.", stacklevel=4)

    def warn_once(self, reason: str) -> None:
        if not torch.compiler.is_compiling() and reason not in self.warned:
            self.warned.add(reason)
            self.warn(reason)


@run_while_compiling
def agrees(name: str, device: torch.device) -> bool:
    """Whether the stand-in called `name` gives TRL's values and gradients. It is checked once.

    Dynamo runs this function without tracing it, and can pass it only constants, such as a name.
    """
    if (stand_in := INSTALLED.get(name)) is None:  # someone kept it after `uninstall()`
        return False
    if stand_in.agrees is None:
        difference = stand_in.difference(device)
        stand_in.agrees = difference is None
        if difference is not None:
            stand_in.warn(f"{stand_in.title} in TRL {import_module('trl').__version__} {difference}")
    return stand_in.agrees


def why_unsupported(weights: dict[str, Tensor], numbers: dict[str, float | None]) -> str | None:
    """Why Tigon cannot take these heads, or these temperatures, scales and softcaps; or None if it can."""
    for name, number in numbers.items():
        if number is not None and not number > 0:
            return f"{name} is {number}, and Tigon needs it above 0"
    for name, weight in weights.items():
        if not is_dense(weight):
            return f"the {name}'s weight is a {type(weight).__name__}, and not a plain tensor"
    return None


def argument_names(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _defaults(function: Any) -> list[tuple[str, object]]:
    return [(name, parameter.default) for name, parameter in inspect.signature(function).parameters.items()]
