"""The arguments that Liger adds to a language model's `forward`, on top of Tigon's fused loss."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tigon.compat.liger.adapting import NotProvidedError
from tigon.ops.cross_entropy.op import cross_entropy, cross_entropy_stats
from tigon.ops.linear_loss.op import linear_cross_entropy, linear_cross_entropy_stats
from tigon.patching.loss import Owner, head_layer

# Liger's name of each option of the loss, Tigon's, and the value that changes nothing.
_OPTIONS = {
    "ce_weight": ("weight", None),
    "label_smoothing": ("label_smoothing", 0),
    "lse_square_scale": ("z_loss", 0),
    "use_token_scaling": ("scale_by_probability", False),
}
_STATS = {
    "return_token_accuracy": ("token_accuracy", "accuracy"),
    "return_predicted_tokens": ("predicted_tokens", "predicted"),
}
_WITHOUT_EFFECT = ("accum_dtype", "chunk_mem_const", "return_z_loss")  # Liger's models drop the z-loss that they get
_REFUSED = ("bias", "final_logit_softcapping")
_ARGUMENTS = (*_OPTIONS, *_STATS, *_WITHOUT_EFFECT, *_REFUSED)


class _Request:
    """What one call asks of its loss, and what the loss then found."""

    def __init__(self, options: dict[str, Any], wants_stats: bool) -> None:
        self.options, self.wants_stats = options, wants_stats
        self.found: list[Any] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """For the head, as `linear_cross_entropy`."""
        return self.score(linear_cross_entropy_stats if self.wants_stats else linear_cross_entropy, *args, **kwargs)

    def score(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
        result = function(*args, **{**kwargs, **self.options})
        self.found.append(result)
        return result.loss if self.wants_stats else result


def _around(forward: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    taken = {name: kwargs.pop(name) for name in getattr(model, "_liger_arguments", _ARGUMENTS) if name in kwargs}
    for name in _REFUSED:
        if taken.get(name) is not None:
            raise NotProvidedError(f"{name} as an argument of a model's forward, where the model's own is used")
    given = {name: taken[name] for name, (_, idle) in _OPTIONS.items() if _differs(taken.get(name), idle)}
    stats = [names for switch, names in _STATS.items() if taken.get(switch)]
    if (skip_logits := kwargs.get("skip_logits")) is None:
        skip_logits = model.training
        if getattr(model, "_liger_keeps_logits", False):
            kwargs["skip_logits"] = False
        elif model.training and kwargs.get("shift_labels") is not None:
            kwargs["skip_logits"] = True
    if not skip_logits:  # as in Liger: Trainer would hand them to `compute_metrics` as more logits
        stats = []
    if not given and not stats:
        return _with_stats(forward(model, *args, **kwargs), {})

    request, head = (
        _Request({_OPTIONS[name][0]: value for name, value in given.items()}, bool(stats)),
        head_layer(model),
    )
    holders: list[Any] = [model] if head is None else [model, head]
    for holder in holders:
        holder._tigon_loss = request
    try:
        output = forward(model, *args, **kwargs)
    finally:
        for holder in holders:
            holder._tigon_loss = None
    if not request.found and given and _has_loss(output):
        raise NotProvidedError(f"{', '.join(given)} in a call where the model builds its logits and scores them itself")
    return _with_stats(output, {name: getattr(request.found[0], ours) for name, ours in stats} if request.found else {})


@dataclass(frozen=True)
class LigerOwner(Owner):
    keeps_logits: bool  # unless a call skips them
    around = _around

    def members(self, base: Any) -> dict[str, Any]:
        members = {**super().members(base), "_liger_keeps_logits": self.keeps_logits, "_tigon_loss": None}
        declared = inspect.signature(base.forward).parameters  # a subclass may have its own use for such a name
        members["_liger_arguments"] = tuple(name for name in _ARGUMENTS if name not in declared)
        if isinstance(own := getattr(base, "loss_function", None), property):
            members["loss_function"] = own.getter(lambda model: _loss_function(model, own.fget(model)))  # type: ignore[misc]
        return members


def _loss_function(model: nn.Module, own: Callable[..., Any]) -> Callable[..., Any]:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return functools.partial(_causal_loss, model, own) if own is ForCausalLMLoss else own


def _causal_loss(
    model: Any, own: Callable[..., Any], logits: Any, labels: Tensor, vocab_size: int,
    num_items_in_batch: Tensor | int | None = None, ignore_index: int = -100, shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:  # fmt: skip
    """transformers' loss. Logits that exist go to Tigon's cross entropy as they are, with no copy in fp32."""
    if type(logits) is not Tensor:
        return own(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    request = _Request({}, False) if model._tigon_loss is None else model._tigon_loss
    loss = request.score(
        functools.partial(_on_logits, cross_entropy_stats if request.wants_stats else cross_entropy),
        logits.reshape(-1, vocab_size),
        target.reshape(-1).to(logits.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
    )
    if isinstance(num_items_in_batch, Tensor):
        return loss / num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _on_logits(
    function: Callable[..., Any], logits: Tensor, target: Tensor, scale_by_probability: bool = False, **options: Any
) -> Any:
    """Only the linear loss scales its tokens itself."""
    if not scale_by_probability:
        return function(logits, target, **options)
    ignore_index, weight = options["ignore_index"], options.get("weight")
    found = function(logits, target, **{**options, "reduction": "none"})
    probabilities = cross_entropy(logits.detach(), target, ignore_index=ignore_index, reduction="none").neg().exp()
    loss = ((found if isinstance(found, Tensor) else found.loss) * probabilities).sum()
    if options["reduction"] == "mean":
        if weight is not None:
            raise NotProvidedError("use_token_scaling with ce_weight in a call that builds its logits")
        loss = loss / (target != ignore_index).sum().clamp(min=1)
    return loss if isinstance(found, Tensor) else found._replace(loss=loss)


def _differs(value: Any, idle: Any) -> bool:
    return value is not None and (idle is None or value != idle)


def _has_loss(output: Any) -> bool:
    if isinstance(output, tuple):
        return isinstance(output[0], Tensor) and output[0].ndim == 0
    return getattr(output, "loss", None) is not None


def _with_stats(output: Any, stats: dict[str, Tensor]) -> Any:
    if isinstance(output, tuple):
        return (*output, *stats.values()) if stats else output
    if not hasattr(output, "to_tuple"):
        return output
    if not stats:
        if not torch.compiler.is_compiling():
            for name, _ in _STATS.values():
                vars(output).setdefault(name, None)
        return output
    # Wrappers such as DDP's rebuild an output from its fields, so these must be fields.
    declared = {part.name for part in fields(output)}
    extended = with_stat_fields(type(output))(**{**{key: output[key] for key in output if key in declared}, **stats})
    for key in output:
        if key not in declared:
            extended[key] = output[key]
    return extended


@torch.compiler.assume_constant_result
def with_stat_fields(cls: type) -> Any:
    return _with_stat_fields(cls)


@functools.cache
def _with_stat_fields(cls: type) -> type:
    if hasattr(cls, "token_accuracy"):
        return cls
    added = [(name, Tensor | None, field(default=None)) for name, _ in _STATS.values()]
    extended = make_dataclass(f"Liger{cls.__name__}", added, bases=(cls,), namespace={"__module__": __name__})
    extended.__module__ = __name__
    globals().setdefault(extended.__name__, extended)  # where pickle looks
    return extended
