"""A model's output, with the fields that Liger adds for the statistics of its loss."""

import functools
from dataclasses import field, fields, make_dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tigon.patching import keeping_positions
from tigon.runtime.modes import run_while_compiling

# For each of Liger's switches: the field that it fills, and that statistic's name in Tigon.
STATS = {
    "return_token_accuracy": ("token_accuracy", "accuracy"),
    "return_predicted_tokens": ("predicted_tokens", "predicted"),
}

_classes = ModuleType("classes")  # Dynamo reads a module's attributes as it needs them, and a dict's all at once


def has_loss(output: Any) -> bool:
    if isinstance(output, tuple):
        return isinstance(output[0], Tensor) and output[0].ndim == 0
    return getattr(output, "loss", None) is not None


def by_position(predicted: Tensor, labels: Tensor, attention_mask: Any) -> Tensor:
    """Spreads the predicted tokens out to one for each label, as in Liger, with -1 where there is none.

    A model with a loss of its own drops the last position, and maybe the padding.
    """
    if predicted.numel() == labels.numel():
        return predicted
    kept = torch.ones_like(labels[..., 1:], dtype=torch.bool, device=predicted.device)
    if predicted.numel() != kept.numel():
        if not isinstance(attention_mask, Tensor) or attention_mask.shape != labels.shape:
            return predicted
        kept = attention_mask[..., 1:].to(predicted.device) != 0
        if kept.sum() != predicted.numel():
            return predicted
    kept = torch.nn.functional.pad(kept, (0, 1)).flatten()
    return predicted.new_full(kept.shape, -1).masked_scatter(kept, predicted)


def add_stats(output: Any, stats: dict[str, Tensor]) -> Any:
    """`output` with these statistics as further fields. One that was not asked for reads as None."""
    if isinstance(output, tuple):
        return (*output, *stats.values()) if stats else output
    if not hasattr(output, "to_tuple"):
        return output
    if not stats:
        if not torch.compiler.is_compiling():
            for name, _ in STATS.values():
                vars(output).setdefault(name, None)
        return output
    # Wrappers such as DDP's rebuild an output from its fields, so these must be fields.
    declared = {part.name for part in fields(output)}
    cls = getattr(_classes, _register(type(output)))
    cls = keeping_positions(cls) if hasattr(output, "_tigon_plain") else cls
    extended = cls(**{**{key: output[key] for key in output if key in declared}, **stats})
    for key in output:
        if key not in declared:
            extended[key] = output[key]
    return extended


@run_while_compiling
def _register(cls: type) -> str:
    """The extended class's name in `_classes`. Dynamo can neither make a class nor guard one that this would return."""
    extended = with_stat_fields(getattr(cls, "_tigon_plain", cls))
    setattr(_classes, name := f"class_{id(extended)}", extended)
    return name


@functools.cache
def with_stat_fields(cls: type) -> Any:
    """A subclass of this output class that has Liger's fields."""
    if hasattr(cls, "token_accuracy"):
        return cls
    added = [(name, Tensor | None, field(default=None)) for name, _ in STATS.values()]
    extended = make_dataclass(f"Liger{cls.__name__}", added, bases=(cls,), namespace={"__module__": __name__})
    extended.__module__ = __name__
    globals().setdefault(extended.__name__, extended)  # where pickle looks
    return extended
