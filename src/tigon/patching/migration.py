"""Loads the pickles of release 0.1.0, which hold what its probes had found, under the names of its private modules.

Only the options are taken from them. The modules are recognised anew, as after any other pickle.
"""

import dataclasses
import sys
from types import ModuleType
from typing import Any

from torch import nn

from tigon.patching import loss, swap
from tigon.patching.modules.experts import ConfigView

_HOME = "tigon.patching"
_PARTS = {
    f"{_HOME}.norms": "RMSNorm Norm",
    f"{_HOME}.norm_probe": "Formula",
    f"{_HOME}.mlp": "GatedMLP",
    f"{_HOME}.chains": "Call Scale Dropout",
    f"{_HOME}.rope": "Attention Replacement",
    f"{_HOME}.rotation": "Rotation",
    f"{_HOME}.experts": "RoutedExperts StackedExperts",
    f"{_HOME}.experts_probe": "Layer",
    f"{_HOME}.embedding": "Embedding",
    f"{_HOME}.head": "Head LoraHead",
    f"{_HOME}.blocks.rewriting": "Rewritten",
    f"{_HOME}.blocks.whole_mlp": "WholeMLP",
    "tigon.compat.liger.later_patches": "",
}
_WITHOUT_OPTIONS = {
    "RMSNorm": "norms", "Norm": "norms", "Attention": "rope", "RoutedExperts": "experts", "StackedExperts": "experts",
    "Embedding": "embedding", "LoraHead": "head_wrapper", "_ReLUSquared": "liger_relu_squared",
}  # fmt: skip


class _Stored:
    """Receives the attributes of an object whose class no longer exists."""

    def __new__(cls, *_: object) -> Any:  # a named tuple's items come here
        return object.__new__(cls)


def register() -> None:
    """Makes the modules and names that those pickles import resolve, to `_Stored` classes."""
    for home, names in _PARTS.items():
        module = sys.modules[home] = ModuleType(home)
        vars(module).update({name: type(name, (_Stored,), {}) for name in names.split()})
    vars(sys.modules[f"{_HOME}.experts"])["_ConfigView"] = ConfigView
    vars(sys.modules["tigon.compat.liger.later_patches"])["_before_first_call"] = idle_hook
    vars(loss)["Owner"], vars(swap)["_blank"] = type("Owner", (_Stored,), {}), _blank


def idle_hook(module: nn.Module, args: object) -> None:
    """Does nothing. It replaces a hook that the Liger adapter left on a backbone until its first call."""


def _blank(cls: type, *stored: Any) -> nn.Module:
    """Translates the stored fusions to today's, and returns the instance into which `pickle` loads the module."""
    fusions: dict[str, Any] = {}
    for old in stored:
        kind, fields = type(old).__name__, vars(old)
        if kind in _WITHOUT_OPTIONS:
            fusions[_WITHOUT_OPTIONS[kind]] = {}
        elif kind in ("Head", "Owner", "LigerOwner"):
            fusions[{"Head": "head", "Owner": "loss", "LigerOwner": "liger_loss"}[kind]] = fields
        elif kind == "GatedMLP":
            fusions["mlp"] = {"mlp_tile": getattr(stored[-1], "tile", None)}
        else:
            features = fields.get("features", ("projections",))
            fusions["layer"] = {name: name in features for name in ("residuals", "qk_norms", "projections")} | {
                "recompute": fields["recompute"], "epilogues": fields.get("epilogues", True),
                "mlp_tile": fields.get("tile"),
            }  # fmt: skip
    blank = swap.restore(cls, fusions)
    if "layer" not in fusions:
        return blank

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        """Each module stored only the options that it used itself, and a layer's plan now does its children's work."""
        own = fusions["layer"]
        for module in (each for child in state["_modules"].values() if child is not None for each in child.modules()):
            for inner in (dataclasses.asdict(x) for x in swap.fusions_of(module) if x.name == "layer"):
                epilogues = own["epilogues"] and inner["epilogues"]
                own = {name: own[name] or inner[name] for name in own} | {"epilogues": epilogues}
        object.__setattr__(self, "__class__", type(swap.restore(cls, fusions | {"layer": own})))
        self.__setstate__(state)

    return object.__new__(type(cls.__name__, (type(blank),), {"__setstate__": __setstate__}))
