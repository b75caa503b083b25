"""The helpers with which programs give single modules Liger's `forward`, for models that Liger does not know."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from tigon.compat.liger.layers import LigerLayerNorm
from tigon.compat.liger.mlps import LigerGEGLUMLP
from tigon.compat.liger.rms_norms import LigerRMSNorm

__all__ = [
    "_bind_method_to_module",
    "_patch_geglu_module",
    "_patch_layer_norm_module",
    "_patch_rms_norm_module",
    "_patch_swiglu_module",
]


def _bind_method_to_module(module: nn.Module, method_name: str, new_method: Callable[..., Any]) -> None:
    vars(module)[method_name] = MethodType(new_method, module)


def _patch_rms_norm_module(
    module: nn.Module, offset: float = 0.0, eps: float = 1e-6, casting_mode: str = "llama", in_place: bool = True,
    row_mode: bool | None = None,
) -> None:  # fmt: skip
    _patch_norm(module, LigerRMSNorm, eps, offset=offset, casting_mode=casting_mode)


def _patch_layer_norm_module(module: nn.Module, eps: float = 1e-6) -> None:
    _patch_norm(module, LigerLayerNorm, eps)


def _patch_swiglu_module(module: nn.Module, liger_module: type[nn.Module]) -> None:
    _bind_method_to_module(module, "forward", liger_module.forward)


def _patch_geglu_module(module: nn.Module) -> None:
    _patch_swiglu_module(module, LigerGEGLUMLP)


def _patch_norm(module: Any, cls: type[nn.Module], eps: float, **settings: Any) -> None:
    """Gives a norm the `forward` of `cls`, or each copy in PEFT's wrapper of it. A norm's own eps overrides `eps`."""
    is_wrapper = "modules_to_save" in module._modules
    for norm in [module.original_module, *module.modules_to_save.values()] if is_wrapper else [module]:
        own = [value for name in ("variance_epsilon", "eps") if (value := getattr(norm, name, None)) is not None]
        vars(norm).update(settings, variance_epsilon=own[0] if own else eps)
        _bind_method_to_module(norm, "forward", cls.forward)
