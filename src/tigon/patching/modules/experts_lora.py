"""PEFT's LoRA on experts' weights (`target_parameters`), with no delta and no gradient of a weight's size.

PEFT's wrapper adds its delta to the weight, and then calls the experts. A fused one only names itself in a keyword of
that call. The experts give its factors to the op, or, if their own code must run after all, have it add the delta then.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from tigon.ops.moe.lora import LoRA
from tigon.patching import adapters
from tigon.patching.guards import Guards, has_foreign_hooks, has_global_hooks, has_plain_call, is_wrapped
from tigon.patching.modules.experts_probe import WEIGHTS
from tigon.patching.swap import fuse, fusions_of, is_overridden
from tigon.patching.variants import Guarded, Obstacle, Variant, state_of

KEYWORD = "_tigon_adapters"
IMPLEMENTATION = "tigon"  # on transformers' experts interface


class Pending:
    """The PEFT wrappers whose adapters the experts still have to apply.

    It is no tuple or list, because hooks that move a call's inputs would look inside one.
    """

    def __init__(self, *wrappers: nn.Module) -> None:
        self.wrappers = wrappers

    def on(self, name: str, transposed: bool) -> list[LoRA]:
        """The adapters of one weight. A `transposed` one is stored as [experts, inputs, outputs]."""
        found = [
            factors
            for wrapper in self.wrappers
            if adapters.wrapped_parameter(wrapper)[0] == name
            for factors in adapters.weight_factors(wrapper)
        ]
        return [LoRA(x.mT, y.mT, scale) if transposed else LoRA(y, x, scale) for x, y, scale in found]


def with_deltas(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps the experts' own code, so that pending adapters are added to the weights as PEFT would add them."""

    def run(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if KEYWORD not in kwargs:
            return plain(module, args, kwargs)
        with contextlib.ExitStack() as stack:
            for wrapper in kwargs[KEYWORD].wrappers:
                stack.enter_context(adapters.added_to_parameter(wrapper))
            return plain(module, args, {name: x for name, x in kwargs.items() if name != KEYWORD})

    return run


@dataclass(frozen=True)
class ExpertsLoRA(Guarded):
    name: ClassVar[str] = "experts_lora"

    def recognise(self, module: Any, base: Any, guards: Guards, call: None) -> Variant:
        guards.require(f"{guards.constant(_obstacle)}(self) == {(reason := _obstacle(module))!r}")
        if reason is not None:
            raise Obstacle(f"PEFT adds its adapter to the weight, because {reason}")
        return Variant(functools.partial(_call_experts, base), found=_without_adapters)


def wraps_fused_experts(module: Any) -> bool:
    return adapters.is_parameter_wrapper(module) and state_of(_layers_within(module)[-1], "experts") is not None


@functools.cache
def fuse_later_wrappers() -> None:
    """Registers a global hook that fuses a PEFT wrapper of fused experts when it is assigned to its parent.

    PEFT may be applied after `patch`, and the experts cannot see that they have been wrapped.
    """

    def on_assignment(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if module is not None and wraps_fused_experts(module) and not fusions_of(module):
            fuse(module, ExpertsLoRA())

    nn.modules.module.register_module_module_registration_hook(on_assignment)


def _call_experts(base: Any, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    if not args or "adapter_names" in kwargs:
        return None
    if not adapters.adapts_parameter(wrapper):
        return base.forward(wrapper, *args, **kwargs)
    outer = kwargs[KEYWORD].wrappers if KEYWORD in kwargs else ()
    return wrapper.base_layer(*args, **{**kwargs, KEYWORD: Pending(*outer, wrapper)})


def _without_adapters(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """The wrapper's `forward` for the proof that a layer goes token by token, to which adapters make no difference."""
    return wrapper.base_layer(*args, **kwargs)


def _layers_within(wrapper: Any) -> list[Any]:
    """Any further wrappers, and then the module that has the parameter."""
    layers = [wrapper.base_layer]
    while adapters.is_parameter_wrapper(layers[-1]):
        layers.append(layers[-1].base_layer)
    return layers


def _obstacle(wrapper: Any) -> str | None:
    """Why the adapters cannot be left to the fused experts, or None. No code on the way there may read the weights."""
    layers, (name, count) = _layers_within(wrapper), adapters.wrapped_parameter(wrapper)
    if name not in WEIGHTS or count == 1:
        return f"{name} is not a stack of the experts' matrices"
    if any(not hasattr(type(layer), "_tigon_origin") or is_overridden(layer) for layer in layers):
        return "the experts do not run Tigon's code"
    if not all(adapters.runs_pefts_code(each, each._tigon_origin[0]) for each in (wrapper, *layers[:-1])):
        return "its code is not that of a release of PEFT that Tigon knows"
    if has_global_hooks() or any(has_foreign_hooks(x) or is_wrapped(x) or not has_plain_call(x) for x in layers):
        return "a hook or a wrapper on the experts may read that"
    if hasattr(layers[-1], "_tigon_forward") and layers[-1].config._experts_implementation != IMPLEMENTATION:
        return "the experts' implementation was changed after tigon.patch"
    return None
