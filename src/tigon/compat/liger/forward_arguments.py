"""The arguments that Liger adds to a language model's `forward`, on top of Tigon's fused loss."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from tigon.compat.liger.adapting import NotProvidedError
from tigon.compat.liger.losses.cross_entropy import (
    divide_by_items,
    fused_cross_entropy,
    liger_fused_linear_cross_entropy,
    next_tokens,
    unpack_cross_entropy_result,
)
from tigon.compat.liger.outputs import STATS, add_stats, by_position, has_loss
from tigon.ops.cross_entropy.op import cross_entropy, cross_entropy_stats
from tigon.ops.cross_entropy.reference import CrossEntropyStats
from tigon.ops.linear_loss.lora import with_lora
from tigon.ops.linear_loss.op import linear_cross_entropy, linear_cross_entropy_stats
from tigon.patching import Owner, head_layer, inherited_forward, is_deferring, names_read, trl_hint

# For each option of the loss, by Liger's name: Tigon's name, and the value that changes nothing.
_OPTIONS = {
    "ce_weight": ("weight", None),
    "label_smoothing": ("label_smoothing", 0),
    "lse_square_scale": ("z_loss", 0),
    "use_token_scaling": ("scale_by_probability", False),
}
_WITHOUT_EFFECT = ("accum_dtype", "chunk_mem_const", "return_z_loss")  # Liger's models drop the z-loss that they get
_REFUSED = ("bias", "final_logit_softcapping")
_ARGUMENTS = (*_OPTIONS, *STATS, *_WITHOUT_EFFECT, *_REFUSED)


class _Forward(NamedTuple):
    """What this file needs to know about a model class's own `forward`."""

    arguments: tuple[str, ...]  # those of Liger's that it does not declare, and so has no use of its own for
    calls_loss_function: bool

    @staticmethod
    def of(cls: type[nn.Module]) -> "_Forward":
        declared = inspect.signature(cls.forward).parameters
        arguments = tuple(name for name in _ARGUMENTS if name not in declared)
        return _Forward(arguments, "loss_function" in names_read(cls.forward))


class _Request:
    """The options that one call gives its loss, and the results that the loss records.

    Where a subclass calls `super().forward`, that inner call has the subclass's request as its `outer`.
    """

    def __init__(self, given: dict[str, Any], wants_stats: bool, shifted: bool, outer: "_Request | None") -> None:
        self.outer, self.given, self.wants_stats = outer, given, wants_stats
        self.shifted = shifted  # `labels` only stand in for `shift_labels`
        self.found: list[Any] = []
        self.called_replacement = False
        if outer is not None:
            self.given, self.wants_stats = {**outer.given, **given}, wants_stats or outer.wants_stats
            self.shifted = shifted or outer.shifted

    def __call__(self, hidden: Tensor, head: Tensor, **options: Any) -> Tensor:
        """The fused head calls this in place of `linear_cross_entropy`."""
        if (function := fused_cross_entropy()) is liger_fused_linear_cross_entropy:
            function = linear_cross_entropy_stats if self.wants_stats else linear_cross_entropy
            return self.score(function, hidden, head, **options)
        hidden, head, _ = with_lora(hidden, head, options.get("lora_hidden"), options.get("lora_weight"), copy=True)
        scale, bias = options["logit_scale"], options["linear_bias"]
        kept = {name: options[name] for name in ("ignore_index", "reduction", "label_smoothing", "softcap")}
        found = function(
            hidden * scale, head, options["target"], bias=None if bias is None else bias * scale,
            **{**kept, **self.given}, **dict.fromkeys(STATS, self.wants_stats),
        )  # fmt: skip
        return self._record(CrossEntropyStats(*unpack_cross_entropy_result(found)), by_replacement=True)

    def score(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
        options = {_OPTIONS[name][0]: value for name, value in self.given.items()}
        return self._record(function(*args, **{**kwargs, **options}))

    def _record(self, found: Any, by_replacement: bool = False) -> Tensor:
        self.found.append(found)
        self.called_replacement |= by_replacement
        if self.outer is not None:
            self.outer._record(found, by_replacement)
        return found if isinstance(found, Tensor) else found.loss


def _around(forward: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the model's `forward`, and decides as Liger would whether the call skips its logits."""
    if not hasattr(model, "_liger_forward"):  # the model was unpatched, but a wrapper still calls this
        return forward(model, *args, **kwargs)
    if (skip_logits := kwargs.get("skip_logits")) is None:
        skip_logits = model.training
        if model._liger_keeps_logits:
            kwargs["skip_logits"] = False
        elif model.training and kwargs.get("shift_labels") is not None:
            kwargs["skip_logits"] = True
    elif model._liger_keeps_logits and not any(kwargs.get(switch) for switch in STATS):
        # Trainer passes `skip_logits=True` whatever the switches, and its subclass may still read a metric from them.
        kwargs["skip_logits"] = False
    return _with_arguments(forward, model._liger_forward, skip_logits, model, args, kwargs)


def _with_arguments(
    forward: Callable[..., Any], own: _Forward, with_stats: bool, model: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Calls `forward` without Liger's arguments, applies them to its loss, and adds any statistics to its output.

    As in Liger, `with_stats` is false in evaluation, where Trainer would hand them to `compute_metrics` as logits.
    """
    taken = {name: kwargs.pop(name) for name in own.arguments if name in kwargs}
    for name in _REFUSED:
        if taken.get(name) is not None:
            raise NotProvidedError(f"{name} as an argument of a model's forward, where the model's own is used")
    given = _options_in(taken)
    stats = [names for switch, names in STATS.items() if with_stats and taken.get(switch)]
    if shifted := own.calls_loss_function and _needs_labels(model, args, kwargs):
        kwargs["labels"] = kwargs["shift_labels"]
    is_replaced = fused_cross_entropy() is not liger_fused_linear_cross_entropy
    if not (given or stats or shifted or is_replaced):
        return add_stats(forward(model, *args, **kwargs), {})

    outer, head = model._tigon_loss, head_layer(model)
    request = _Request(given, bool(stats), shifted, outer)
    holders: list[Any] = [model] if head is None else [model, head]
    for holder in holders:
        holder._tigon_loss = request
    try:
        output = forward(model, *args, **kwargs)
    finally:
        for holder in holders:
            holder._tigon_loss = outer
    if not request.found and given and has_loss(output):
        raise NotProvidedError(f"{', '.join(given)} in a call where the model builds its logits and scores them itself")
    should_fuse = outer is None and with_stats and kwargs.get("skip_logits") is not False
    if is_replaced and should_fuse and not request.called_replacement and has_loss(output):
        raise NotProvidedError("a replaced liger_fused_linear_cross_entropy in a call that must build its logits")
    found = {name: getattr(request.found[0], ours) for name, ours in stats} if request.found else {}
    if "predicted_tokens" in found and (labels := kwargs.get("labels")) is not None:
        found["predicted_tokens"] = by_position(found["predicted_tokens"], labels, kwargs.get("attention_mask"))
    return add_stats(output, found)


def _options_in(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments whose values change the loss."""
    given = {name: arguments[name] for name, (_, idle) in _OPTIONS.items() if _differs(arguments.get(name), idle)}
    return {**given, "use_token_scaling": True} if "use_token_scaling" in given else given


def _needs_labels(model: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether `shift_labels` must be passed as `labels` too, without which a model computes no loss."""
    if (
        kwargs.get("shift_labels") is None
        or kwargs.get("labels") is not None
        or kwargs.get(trl_hint.OWN_HEAD)
        or len(args) > 1
    ):
        return False
    return getattr(model.loss_function, "func", None) is _causal_loss


@dataclass(frozen=True)
class LigerOwner(Owner):
    """Fuses a model's head with its loss, and makes its `forward` take Liger's arguments."""

    keeps_logits: bool  # unless a call skips them and asks for the loss's statistics instead

    name: ClassVar[str] = "liger_loss"
    around = _around

    def members(self, base: Any) -> dict[str, Any]:
        members = {**super().members(base), "_liger_keeps_logits": self.keeps_logits, "_tigon_loss": None}
        members["_liger_forward"] = _Forward.of(base)
        if isinstance(own := getattr(base, "loss_function", None), property):
            members["loss_function"] = own.getter(lambda model: _loss_function(model, own.fget(model)))  # type: ignore[misc]
        return members

    def beneath(self, base: type[nn.Module]) -> tuple[type, ...]:
        """Liger replaces the `forward` of transformers' class, so a subclass can pass its arguments to `super()`."""
        if (extended := _extended(base)) is None:
            return ()
        inherited, own = inherited_forward(extended), _Forward.of(extended)

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if (skip_logits := kwargs.get("skip_logits")) is None:
                skip_logits = self.training or is_deferring(self)
            return _with_arguments(inherited, own, skip_logits, self, args, kwargs)

        vars(forward)["__signature__"] = inspect.signature(extended.forward)
        return (type(extended.__name__, (extended,), {"forward": forward, "__module__": extended.__module__}),)


def _extended(cls: type[nn.Module]) -> type[nn.Module] | None:
    """The transformers model class whose `forward` this class overrides, if there is one."""
    overridden = [base for base in cls.__mro__ if "forward" in vars(base)][1:]
    return next((base for base in overridden if base.__module__.startswith("transformers.models.")), None)


def _loss_function(model: nn.Module, own: Callable[..., Any]) -> Callable[..., Any]:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return functools.partial(_causal_loss, model, own) if own is ForCausalLMLoss else own


def _causal_loss(
    model: Any, own: Callable[..., Any], logits: Any, labels: Tensor, vocab_size: int,
    num_items_in_batch: Tensor | int | None = None, ignore_index: int = -100, shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:  # fmt: skip
    """transformers' loss. Logits that exist go to Tigon's cross entropy as they are, with no copy in fp32."""
    if missed := [*_options_in(kwargs), *[name for name in STATS if kwargs.get(name)]]:
        raise NotProvidedError(f"{', '.join(missed)} in a call that goes through neither the model nor super().forward")
    request = _Request({}, False, False, None) if model._tigon_loss is None else model._tigon_loss
    if request.shifted and shift_labels is None:
        shift_labels = labels
    if type(logits) is not Tensor:
        return own(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    loss = request.score(
        functools.partial(_on_logits, cross_entropy_stats if request.wants_stats else cross_entropy),
        logits.reshape(-1, vocab_size),
        next_tokens(labels, shift_labels, ignore_index).to(logits.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
    )
    return divide_by_items(loss, num_items_in_batch)


def _on_logits(
    function: Callable[..., Any], logits: Tensor, target: Tensor, scale_by_probability: bool = False, **options: Any
) -> Any:
    """Calls a cross entropy on logits, and adds `scale_by_probability`, which only the linear loss has."""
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
