"""Reads PEFT's wrappers of layers and parameters. Only this file knows their attributes, and it traces under Dynamo."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from tigon.patching.guards import is_original
from tigon.runtime.sharding import any_dtensor

_LORA_FORWARDS = "peft.tuners.lora.layer.Linear.forward", "peft.tuners.lora.bnb.Linear4bit.forward"
_LORA_HOME = "peft.tuners.lora.layer"
_WRAPPER_METHODS = "_activate_lora", "get_delta_weight", "get_delta_factors"
DORA_FORWARD = "peft.tuners.lora.variants.DoraLinearVariant.forward"
DORA_HOME, DORA_CACHING = "peft.tuners.lora.dora", "ENABLE_DORA_CACHING"
DORA_METHODS = "forward", "get_weight_norm", "get_lora_weight"


def sizes_of(layer: Any) -> tuple[int, int] | None:
    """A linear layer's `(in_features, out_features)`, even if it has an adapter or is quantised. Else None."""
    while (inner := layer._modules.get("base_layer", saved_copy(layer))) is not None:
        layer = inner
    # Tying and pruning replace the weight, and leave the attributes behind. But ZeRO-3 empties a weight between its
    # uses, FSDP1 flattens it, and a quantised one may be packed.
    weight = layer._parameters.get("weight", vars(layer).get("weight"))
    if isinstance(layer, nn.Linear) and (is_dense(weight) or any_dtensor(weight)) and weight.is_floating_point():
        shape = getattr(weight, "ds_shape", weight.shape)
        if len(shape) == 2:
            return shape[1], shape[0]
    sizes = getattr(layer, "in_features", None), getattr(layer, "out_features", None)
    return (sizes[0], sizes[1]) if isinstance(sizes[0], int) and isinstance(sizes[1], int) else None


def is_lora(module: nn.Module, cls: Any = None) -> bool:
    """Whether its class, or else `cls`, runs the code of PEFT's LoRA layer for `nn.Linear` or for a 4-bit one."""
    cls = type(module) if cls is None else cls
    if "lora_A" not in module._modules or not any(is_original(cls.forward, name) for name in _LORA_FORWARDS):
        return False
    return is_original(cls._cast_input_dtype, "peft.") and is_original(cls.__call__, "torch.")


def applied_adapters(layer: Any, with_variants: bool = False) -> list[str] | None:
    """The adapters that a call of this LoRA layer adds to its base layer's result. None if it does anything else."""
    if layer.disable_adapters:
        return None if layer.merged else []  # that call would unmerge them first
    if layer.merged:
        return []
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    variants = getattr(layer, "lora_variant", None)  # DoRA and its like; an old PEFT has no such table
    if variants is None or not layer.cast_input_dtype_enabled:
        return None
    return names if with_variants or not any(name in variants for name in names) else None


def saved_copy(wrapper: Any) -> nn.Module | None:
    """The module that PEFT's wrapper for `modules_to_save` calls now. None for any other module."""
    if "modules_to_save" not in wrapper._modules or not hasattr(type(wrapper), "_forward_wrapped"):
        return None
    copies, active = wrapper._modules["modules_to_save"], [] if wrapper.disable_adapters else wrapper.active_adapters
    return copies[active[0]] if active and all(name in copies for name in active) else wrapper.original_module


def is_dense(weight: object) -> bool:
    """Whether it is a plain tensor or parameter. Quantised and sharded weights are subclasses."""
    return type(weight) is nn.Parameter or type(weight) is Tensor


def is_parameter_wrapper(module: object) -> bool:
    """Whether it is PEFT's LoRA layer for `target_parameters`. Those of one module's parameters wrap each other."""
    return (type(module).__module__, type(module).__name__) == (_LORA_HOME, "ParamWrapper")


def runs_pefts_code(wrapper: Any, cls: Any) -> bool:
    """Whether a `ParamWrapper` of this class runs PEFT's own methods, so that `weight_factors` describes it."""
    if any(name in wrapper.__dict__ for name in _WRAPPER_METHODS):
        return False
    own = f"{_LORA_HOME}.ParamWrapper."
    activate = getattr(cls._activate_lora, "__wrapped__", None)  # beneath `contextmanager`
    methods = cls.forward, activate, cls.get_delta_weight, getattr(cls, "get_delta_factors", None)
    return all(is_original(method, own) for method in methods)


def wrapped_parameter(wrapper: Any) -> tuple[str, int]:
    """The name of the parameter that a `ParamWrapper` adapts, and the number of experts stacked in it."""
    return wrapper.parameter_name, wrapper.num_experts


def adapts_parameter(wrapper: Any) -> bool:
    """Whether a call adds anything to the parameter. PEFT's own code for any other call forms no delta."""
    if wrapper.disable_adapters or wrapper.merged:
        return False
    return any(name in wrapper.lora_A for name in wrapper.active_adapters)


def weight_factors(wrapper: Any) -> list[tuple[Tensor, Tensor, float]]:
    """`(left, right, scale)` for each active adapter, which adds `scale * left @ right` to the stored parameter."""
    return [wrapper.get_delta_factors(name) for name in wrapper.active_adapters if name in wrapper.lora_A]


def added_to_parameter(wrapper: Any) -> AbstractContextManager[None]:
    """A context in which the parameter has the adapters added to it, which is how PEFT applies them."""
    return wrapper._activate_lora(wrapper.active_adapters)
