"""Liger's `chunked_loss`: post-training losses on a linear head. `compiled` does nothing here."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tigon.compat.liger.adapting import NotProvidedError, function_class
from tigon.compat.liger.chunked_loss import bases, distillation, policy, preference
from tigon.compat.liger.chunked_loss.distillation import LigerFusedLinearCosineSimilarityLoss, LigerFusedLinearJSDLoss
from tigon.compat.liger.chunked_loss.policy import LigerFusedLinearGRPOLoss
from tigon.compat.liger.chunked_loss.preference import (
    LigerFusedLinearCPOLoss,
    LigerFusedLinearDPOLoss,
    LigerFusedLinearKTOLoss,
    LigerFusedLinearORPOLoss,
    LigerFusedLinearSimPOLoss,
)

__all__ = [
    "LigerFusedLinearCPOLoss",
    "LigerFusedLinearCosineSimilarityLoss",
    "LigerFusedLinearDPOLoss",
    "LigerFusedLinearGRPOLoss",
    "LigerFusedLinearJSDLoss",
    "LigerFusedLinearKTOLoss",
    "LigerFusedLinearORPOLoss",
    "LigerFusedLinearSimPOLoss",
]

# Liger has a submodule for each loss, with its module and its `*Function`.
_LOSSES: dict[str, tuple[type, Callable[..., Any]]] = {
    "cosine_similarity_loss": (LigerFusedLinearCosineSimilarityLoss, distillation.liger_fused_linear_cosine),
    "cpo_loss": (LigerFusedLinearCPOLoss, preference.liger_fused_linear_cpo),
    "dpo_loss": (LigerFusedLinearDPOLoss, preference.liger_fused_linear_dpo),
    "grpo_loss": (LigerFusedLinearGRPOLoss, policy.liger_fused_linear_grpo),
    "jsd_loss": (LigerFusedLinearJSDLoss, distillation.liger_fused_linear_jsd),
    "kto_loss": (LigerFusedLinearKTOLoss, preference.liger_fused_linear_kto),
    "orpo_loss": (LigerFusedLinearORPOLoss, preference.liger_fused_linear_orpo),
    "simpo_loss": (LigerFusedLinearSimPOLoss, preference.liger_fused_linear_simpo),
}
_BASES = {
    "fused_linear_distillation": bases.LigerFusedLinearDistillationBase,
    "fused_linear_ppo": bases.LigerFusedLinearPPOBase,
    "fused_linear_preference": bases.LigerFusedLinearPreferenceBase,
    "fused_linear_unpaired_preference": bases.LigerFusedLinearUnpairedPreferenceBase,
}


def _add_submodule(name: str, members: dict[str, Any]) -> None:
    module = ModuleType(f"{__name__}.{name}")
    vars(module).update(members, __all__=list(members), __spec__=ModuleSpec(module.__name__, None))
    sys.modules[module.__name__] = globals()[name] = module


def _refuse_subclass(cls: type, **_: Any) -> None:
    """Raises, since `apply` would silently ignore a subclass's formula."""
    raise NotProvidedError(f"subclasses of {cls.__mro__[1].__name__}; subclass a LigerFusedLinear*Base in its place")


def _add_submodules() -> None:
    final: dict[str, Any] = {"__init_subclass__": classmethod(_refuse_subclass)}
    functional: dict[str, Any] = {}
    for name, (module, apply) in _LOSSES.items():
        function = function_class(module.__name__.removesuffix("Loss") + "Function", apply)
        function = type(function.__name__, (function,), {**final, "__module__": f"{__name__}.{name}"})
        _add_submodule(name, {module.__name__: module, function.__name__: function})
        functional |= {function.__name__: function, apply.__name__: apply}
    _add_submodule("functional", functional)
    for name, base in _BASES.items():
        _add_submodule(name, {base.__name__: base})


_add_submodules()
