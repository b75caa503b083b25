"""Tells what a call of a linear layer would compute right now, so that a fusion can read its weights in its place.

Adapters are switched, merged and hooked between calls, so ask at every call. All of it traces under Dynamo.
"""

import sys
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from tigon.ops.projection.reference import Projection

_PEFT_LORA = "peft.tuners.lora.layer"


def projection_of(module: Any) -> Projection | None:
    """What `module(x)` computes, if it is a plain `nn.Linear` or a LoRA layer over one, and no hook of its own waits.

    An adapter may be wider than its layer, such as fp32 on bf16. One that drops inputs now is refused.
    """
    if type(module) is nn.Linear:
        return _linear(module)
    if not is_lora(module) or is_hooked(module):
        return None
    parts = module._modules  # several times quicker than `nn.Module.__getattr__`
    base, names = _linear(parts["base_layer"]), applied_adapters(module)
    if base is None or names is None or len(names) > 1:
        return None
    if not names:
        return base
    (name,) = names
    a, b, scale = _linear(parts["lora_A"][name]), _linear(parts["lora_B"][name]), module.scaling[name]
    if a is None or b is None or a.bias is not None or b.bias is not None:
        return None
    if not _drops_nothing(parts["lora_dropout"][name]) or not isinstance(scale, (int, float)):
        return None
    return Projection(base.weight, base.bias, a.weight, b.weight, scale)


def is_lora(module: nn.Module) -> bool:
    """Whether its class runs the code of PEFT's LoRA layer for `nn.Linear`."""
    # Where PEFT is not in `sys.modules`, Dynamo guards on their count, and would compile again after any import.
    layers = sys.modules.get(_PEFT_LORA) if "lora_A" in module._modules else None
    return layers is not None and type(module).forward is layers.Linear.forward and has_plain_call(module)


def applied_adapters(layer: Any) -> list[str] | None:
    """The adapters that a call of this LoRA layer adds to its base layer's result. None if it does anything else."""
    if layer.disable_adapters:
        return None if layer.merged else []  # that call would unmerge them first
    if layer.merged:
        return []
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    variants = getattr(layer, "lora_variant", None)  # DoRA and its like; an old PEFT has no such table
    if variants is None or any(name in variants for name in names) or not layer.cast_input_dtype_enabled:
        return None
    return names


def has_plain_call(module: nn.Module) -> bool:
    """Whether its class leaves `__call__` as PyTorch has it."""
    return type(module).__call__ is nn.Module.__call__


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_dense(weight: Tensor) -> bool:
    """Quantised and sharded weights are subclasses."""
    return type(weight) is nn.Parameter or type(weight) is Tensor


def _linear(module: Any) -> Projection | None:
    if type(module) is not nn.Linear or is_hooked(module):
        return None
    own: Any = module._parameters  # FSDP1 and pruning set plain attributes in their place
    weight, bias = (own["weight"], own["bias"]) if len(own) == 2 and "weight" in own else (module.weight, module.bias)
    return Projection(weight, bias) if is_dense(weight) and (bias is None or is_dense(bias)) else None


def _drops_nothing(dropout: nn.Module) -> bool:
    idle = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not (dropout.training and dropout.p))
    return idle and not is_hooked(dropout)


def is_hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__  # accelerate's hooks
    )
