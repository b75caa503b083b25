"""Liger's subclasses of transformers' classes. This module is imported only when a program asks for one."""

from collections.abc import Callable
from typing import Any

from transformers import AutoModelForCausalLM
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast

from tigon.compat.liger.models import _apply_liger_kernel_to_instance
from tigon.compat.liger.outputs import with_stat_fields
from tigon.compat.liger.switches import NAMES, Switches

LigerCausalLMOutputWithPast = with_stat_fields(CausalLMOutputWithPast)
LigerMoeCausalLMOutputWithPast = with_stat_fields(MoeCausalLMOutputWithPast)


class AutoLigerKernelForCausalLM(AutoModelForCausalLM):
    """Loads a model and patches it, and no other. It also takes the switches of `apply_liger_kernel_to_*`."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Any:
        return _patched(super().from_pretrained, pretrained_model_name_or_path, *model_args, **kwargs)

    @classmethod
    def from_config(cls, config: Any, **kwargs: Any) -> Any:
        return _patched(super().from_config, config, **kwargs)


def _patched(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    switches = {name: kwargs.pop(name) for name in NAMES if name in kwargs}
    Switches.of({}, switches)  # refuses a contradiction before the weights are loaded
    built = build(*args, **kwargs)
    model = built[0] if isinstance(built, tuple) else built  # `output_loading_info=True` returns a tuple
    _apply_liger_kernel_to_instance(model, **switches)
    return built
