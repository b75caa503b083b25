"""Fuses a language model's head with its cross entropy.

Two modules change. The owner, which takes `labels`, tells the head to defer; the head then returns `LazyLogits`.
Shifting, `num_items_in_batch` and auxiliary losses stay the model's own code.
"""

import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from tigon.ops.linear_loss.op import linear_cross_entropy
from tigon.patching.lazy import LazyLogits
from tigon.patching.swap import fuse, fusion_of, hooks_of, runs_class_forward

# Hooks from these packages only move weights and inputs into place, which the fused loss needs too.
_PLACEMENT_PACKAGES = ("torch.distributed.fsdp", "deepspeed.runtime.zero", "accelerate.hooks")


@dataclass(frozen=True)
class Head:
    memory_budget: int | None

    def members(self, base: type[nn.Module]) -> dict[str, Any]:
        memory_budget = self.memory_budget

        def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self._tigon_defers and len(args) == 1 and not kwargs and type(args[0]) is Tensor and not args[0].is_meta:
                return LazyLogits.of(self, args[0])
            return base.__call__(self, *args, **kwargs)

        def forward(self: Any, input: Tensor, target: Tensor | None = None, classes: int = 0, **options: Any) -> Any:
            if target is None:
                return base.forward(self, input)
            weight, bias = self.weight, self.bias
            if type(weight) not in (nn.Parameter, Tensor) or weight.shape[0] != self.out_features:
                return None  # quantised or sharded, which shows only here, inside the hooks
            if classes != self.out_features:
                weight, bias = weight[:classes], None if bias is None else bias[:classes]
            return linear_cross_entropy(input, weight, target, linear_bias=bias, memory_budget=memory_budget, **options)

        return {"__call__": __call__, "forward": forward, "_tigon_defers": False}


@dataclass(frozen=True)
class Owner:
    head_path: tuple[str, ...]  # looked up at every call, because resizing and adapters replace the head
    memory_budget: int | None

    def members(self, base: Any) -> dict[str, Any]:
        def set_output_embeddings(self: nn.Module, *args: Any, **kwargs: Any) -> None:
            base.set_output_embeddings(self, *args, **kwargs)
            _prepare_head(self)  # now and not at the next call, which may be compiled and cannot change a class

        return {"forward": _owner_forward(base, base.forward), "set_output_embeddings": set_output_embeddings}


def find_owners(module: Any, prefix: str = "") -> Iterator[tuple[str, nn.Module, tuple[str, ...]]]:
    """For each outermost model that takes labels: the full name of its head, the model, and the path between."""
    if (
        hasattr(type(module), "set_output_embeddings")
        and "labels" in inspect.signature(type(module).forward).parameters
    ):
        head = module.get_output_embeddings()
        head = getattr(module, "lm_head", None) if head is None else head
        for name, descendant in module.named_modules():
            if descendant is head:
                yield prefix + name, module, tuple(name.split("."))
                return
    for name, child in module.named_children():
        yield from find_owners(child, f"{prefix}{name}.")


def fuse_loss(owner: nn.Module, head_path: tuple[str, ...], memory_budget: int | None) -> str | None:
    """Fuse, or return the reason not to."""
    if isinstance(reason := _find_head(owner, head_path), str):
        return reason
    fuse(owner, Owner(head_path, memory_budget))
    _prepare_head(owner)
    if not runs_class_forward(owner) and inspect.unwrap(owner.forward).__module__ != __name__:
        # A wrapper on the instance, such as accelerate's autocast, hides the class: go around it.
        forward = _owner_forward(type(owner), _call_wrapper)
        vars(forward)["__wrapped__"] = type(owner).forward  # what accelerate's `unwrap_model` is to arrive at
        vars(owner).update(_tigon_wrapper=owner.forward, forward=MethodType(forward, owner))
    return None


def release(module: nn.Module) -> None:
    """Remove what this file put on the instance."""
    attributes = vars(module)
    attributes.pop("_tigon_defers", None)
    if "_tigon_wrapper" in attributes and getattr(module.forward, "__globals__", None) is globals():
        attributes["forward"] = attributes.pop("_tigon_wrapper")


def _call_wrapper(owner: Any, *args: Any, **kwargs: Any) -> Any:
    return owner._tigon_wrapper(*args, **kwargs)


def _owner_forward(cls: type[nn.Module], inner: Callable[..., Any]) -> Callable[..., Any]:
    # Dynamo traces this loss module by itself, without asking lazy logits.
    compiles_lazily = "CrossEntropyLoss" not in inspect.unwrap(cls.forward).__code__.co_names

    def forward(self: nn.Module, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        if fusion_of(self) is None:  # unpatched, but still called by a wrapper that was added in between
            return inner(self, *args, **kwargs)
        has_labels = kwargs.get("labels") is not None
        only_shifted = not has_labels and kwargs.get("shift_labels") is not None
        if skip_logits is None:
            skip_logits = has_labels and self.training
        head: Any = None
        if skip_logits and (has_labels or only_shifted) and (compiles_lazily or not torch.compiler.is_compiling()):
            head = _prepare_head(self)
        if isinstance(head, str):
            _warn_of_logits(head)
        if head is None or isinstance(head, str):
            output = inner(self, *args, **kwargs)
            return _with_shifted_loss(self, output, kwargs) if only_shifted else output
        head._tigon_defers = True
        try:
            output = inner(self, *args, **kwargs)
        finally:
            head._tigon_defers = False
        return _settled(_with_shifted_loss(self, output, kwargs) if only_shifted else output)

    # Trainer and `generate` read the signature. With `functools.wraps`, accelerate would peel this function off.
    vars(forward)["__signature__"] = inspect.signature(cls.forward)
    return forward


def _find_head(owner: nn.Module, path: tuple[str, ...]) -> nn.Module | str:
    """The linear layer that makes the logits, or the reason why it cannot defer them."""
    if owner.__dict__.get("_loss_function") is not None:
        return "the model has a loss_function of its own"
    modules: list[Any] = [owner]
    for name in path:
        modules.append(getattr(modules[-1], name))
    if hasattr(type(wrapper := modules[-1]), "_forward_wrapped") and hasattr(wrapper, "modules_to_save"):
        # PEFT trains a copy of the head, and calls it through this wrapper.
        active = [] if wrapper.disable_adapters else wrapper.active_adapters
        modules.append(wrapper.modules_to_save[active[0]] if active else wrapper.original_module)
    _, *between, head = modules

    is_linear = isinstance(fusion_of(head), Head) or type(head).forward is nn.Linear.forward
    if not is_linear or not runs_class_forward(head):
        return "the head is not a plain nn.Linear: it has an adapter, or code of its own"
    head_hooks = [hook for hook in (*hooks_of(head), head.__dict__.get("_hf_hook")) if hook is not None]
    if (
        any(not getattr(hook, "__module__", "").startswith(_PLACEMENT_PACKAGES) for hook in head_hooks)
        or any(hooks_of(module) or "forward" in module.__dict__ for module in between)
        or _global_forward_hooks
        or _global_forward_pre_hooks
    ):
        return "a hook expects to see the head's logits"
    return head


def _prepare_head(owner: nn.Module) -> nn.Module | str:
    """The head, ready to defer, or the reason why it is not."""
    fusion = fusion_of(owner)
    assert isinstance(fusion, Owner)
    head = _find_head(owner, fusion.head_path)
    if isinstance(head, nn.Module) and fusion_of(head) is None:
        if torch.compiler.is_compiling():
            return "the head was replaced after tigon.patch"
        fuse(head, Head(fusion.memory_budget))
    return head


def _with_shifted_loss(owner: Any, output: Any, kwargs: dict[str, Any]) -> Any:
    """A model computes no loss without `labels`, although `shift_labels` is all that its loss function reads."""
    if not isinstance(output, dict) or "logits" not in output or "loss" in output or "aux_loss" in output:
        return output
    logits, shift_labels = output["logits"], kwargs["shift_labels"]
    if not hasattr(output, "loss") or logits.shape[:-1] != shift_labels.shape:
        return output
    count = kwargs.get("num_items_in_batch")
    loss = owner.loss_function(logits, None, logits.shape[-1], shift_labels=shift_labels, num_items_in_batch=count)
    return _rebuilt(output, {"loss": loss, **output})


def _settled(output: Any) -> Any:
    """The output without lazy logits, which would go stale at the next update: None if only the loss used them."""
    if isinstance(output, LazyLogits):
        if output.tape.fused and output.tape.tensors is None:
            return None
        _warn_of_logits("the model uses them for more than a cross entropy")
        return output.materialise()
    if type(output) in (tuple, list):
        return type(output)([_settled(item) for item in output])
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        return type(output)(*[_settled(item) for item in output])
    if type(output) in (dict, OrderedDict):
        return type(output)({key: _settled(item) for key, item in output.items()})
    if isinstance(output, dict) and hasattr(output, "to_tuple"):
        return _rebuilt(output, {key: _settled(item) for key, item in output.items()})
    if hasattr(type(output), "__dataclass_fields__"):
        for field in fields(output):
            if isinstance(item := getattr(output, field.name, None), LazyLogits):
                object.__setattr__(output, field.name, _settled(item))  # it may be frozen
    return output


def _rebuilt(output: Any, items: dict[str, Any]) -> Any:
    """A transformers `ModelOutput` with these items, and with what the model has added beyond its fields."""
    declared = {field.name for field in fields(output)}
    rebuilt = type(output)(**{key: item for key, item in items.items() if key in declared})
    for key, item in items.items():
        if key not in declared and item is not None:
            rebuilt[key] = item
    if not torch.compiler.is_compiling():  # Dynamo in torch 2.11 cannot list an object's attributes
        for name, value in vars(output).items():
            if name not in declared and name not in items:
                setattr(rebuilt, name, _settled(value))
    return rebuilt


def _warn_of_logits(reason: str) -> None:
    if not torch.compiler.is_compiling():
        message = f"Tigon builds the full logits, because {reason}. Pass skip_logits=False to accept this."
        warnings.warn(message, stacklevel=1)  # from one place, so that Python shows it once
