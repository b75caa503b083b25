"""Finishes the output of a model whose head may have put off its logits."""

from collections import OrderedDict
from dataclasses import InitVar, fields, make_dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tigon.patching.loss.lazy import LazyLogits
from tigon.runtime.modes import run_while_compiling

_ROUNDED = torch.bfloat16, torch.float16
_classes = ModuleType("classes")  # Dynamo can neither make a class, nor guard one that a constant function returns


def with_shifted_loss(owner: Any, output: Any, kwargs: dict[str, Any]) -> Any:
    """The output with a loss, for a call that has `shift_labels` but no `labels`, where the model computes none."""
    if not isinstance(output, dict) or "logits" not in output or "loss" in output or "aux_loss" in output:
        return output
    logits, shift_labels = output["logits"], kwargs["shift_labels"]
    if not hasattr(output, "loss") or logits.shape[:-1] != shift_labels.shape:
        return output
    options = {name: kwargs[name] for name in ("num_items_in_batch", "ignore_index") if name in kwargs}
    loss = owner.loss_function(logits, None, logits.shape[-1], shift_labels=shift_labels, **options)
    return _rebuilt(output, {"loss": loss, **output})


def without_lazy_logits(output: Any) -> Any:
    """The output with real logits, or None if only the loss used them. Lazy ones would go stale at the next update."""
    if isinstance(output, LazyLogits):
        return None if output.tape.fused and output.tape.tensors is None else output.materialise()
    if type(output) in (tuple, list):
        return type(output)([without_lazy_logits(item) for item in output])
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        return type(output)(*[without_lazy_logits(item) for item in output])
    if type(output) in (dict, OrderedDict):
        return type(output)({key: without_lazy_logits(item) for key, item in output.items()})
    if isinstance(output, dict) and hasattr(output, "to_tuple"):
        return _rebuilt(output, {key: without_lazy_logits(item) for key, item in output.items()})
    if hasattr(type(output), "__dataclass_fields__"):
        for field in fields(output):
            if isinstance(item := getattr(output, field.name, None), LazyLogits):
                object.__setattr__(output, field.name, without_lazy_logits(item))  # it may be frozen
    return output


def with_logprobs(output: Any, logprobs: Tensor) -> Any:
    """The output with `logprobs` as its last item, so that all others keep their positions."""
    if type(output) in (tuple, list):
        return type(output)([*output, logprobs])
    if type(output) in (dict, OrderedDict):
        return type(output)({**output, "logprobs": logprobs})
    if isinstance(output, dict) and hasattr(output, "to_tuple"):
        cls = getattr(_classes, _register_with_logprobs(type(output)))
        return _rebuilt(output, {**output, "logprobs": logprobs}, cls)
    raise TypeError(
        f"Tigon cannot return logprobs, because the model returns a {type(output).__name__}, which has no place for "
        "them. It must return a ModelOutput, a dict or a tuple."
    )


def _rebuilt(output: Any, items: dict[str, Any], cls: Any = None) -> Any:
    """A transformers `ModelOutput` with these items, and with what the model has added beyond its fields."""
    declared = {field.name for field in fields(output)} | ({"logprobs"} if cls else set())
    cls = cls or (keeping_positions(type(output)) if items.get("logits", 0) is None else type(output))
    rebuilt = cls(**{key: item for key, item in items.items() if key in declared})
    for key, item in items.items():
        if key not in declared and item is not None:
            rebuilt[key] = item
    if not torch.compiler.is_compiling():  # Dynamo in torch 2.11 cannot list an object's attributes
        for name, value in vars(output).items():
            if name not in declared and name not in items:
                setattr(rebuilt, name, without_lazy_logits(value))
    return rebuilt


def keeping_positions(cls: type) -> Any:
    """A subclass of this `ModelOutput` in which `logits=None` keeps its position, so later items do not move."""
    return getattr(_classes, _register(cls))


@run_while_compiling
def _register(cls: Any) -> str:
    if not hasattr(_classes, name := f"class_{id(cls)}"):
        setattr(_classes, name, cls if "_tigon_plain" in vars(cls) else _with_position(cls))
    return name


def _with_position(cls: Any) -> type:
    def to_tuple(self: Any) -> tuple[Any, ...]:
        declared = [field.name for field in fields(self) if field.name in self or field.name == "logits"]
        return tuple([getattr(self, name) for name in declared] + [self[key] for key in self if key not in declared])

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return cls, *cls.__reduce__(self)[1:]

    members = {"to_tuple": to_tuple, "__reduce__": __reduce__, "__module__": __name__, "_tigon_plain": cls}
    return type(cls.__name__, (cls,), members)


@run_while_compiling
def _register_with_logprobs(cls: Any) -> str:
    """Makes a subclass with a `logprobs` field, and returns its name in `_classes`.

    It has to be a declared field, since accelerate, DDP and FSDP take an output apart and build it again.
    """

    def __post_init__(self: Any, _unrounded: Tensor | None) -> None:
        self._plain_post_init()  # Dynamo in torch 2.11 takes `cls.__post_init__` for a method of dict's
        # FSDP2 casts each field to its `output_dtype` through `dataclasses.replace`, which hands an `InitVar` on.
        if _unrounded is not None and self.logprobs is not None and self.logprobs.dtype in _ROUNDED:
            self.logprobs = _unrounded
        self._unrounded = self.logprobs

    def __reduce__(self: Any) -> tuple[Any, ...]:
        rest = cls(**{field.name: getattr(self, field.name) for field in fields(cls)})
        return with_logprobs, (rest, self.logprobs), vars(self), None, iter(self.items())

    if not hasattr(_classes, name := f"logprobs_{id(cls)}"):
        members = {"__post_init__": __post_init__, "__reduce__": __reduce__, "__module__": __name__}
        members["_plain_post_init"] = cls.__post_init__
        added: Any = [("logprobs", Tensor | None, None), ("_unrounded", InitVar, None)]
        setattr(_classes, name, make_dataclass(cls.__name__, added, bases=(cls,), namespace=members))
    return name
