"""Gives each layer of a stack, and the norm after it, only the real tokens.

This is done around the layer's `__call__`. So hooks that place weights, and checkpoints, see plain tensors, and a
checkpoint's second pass finds all that it needs in its arguments.
"""

import functools
import inspect
import weakref
from collections import UserDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from tigon.patching.batch import cache, layer_probe, padded_layers
from tigon.patching.batch.argument_kinds import Constant, Other, RealTokens, Shared, Table, map_arguments
from tigon.patching.batch.bounds import has_holes
from tigon.patching.batch.calls import CHECKPOINTS, Call, current_call
from tigon.patching.batch.layer_graph import LayerCall
from tigon.patching.batch.lazy import computed
from tigon.patching.batch.masked_scores import Role
from tigon.patching.batch.masks import InvertedMask, LazyMask, Sequences
from tigon.patching.batch.outputs import UNSHOWN
from tigon.patching.batch.passes import History, Mode, Pass, autograd_modes
from tigon.patching.batch.tokenwise import Tokens
from tigon.patching.batch.unpadded import Unpadded
from tigon.patching.guards import Guards, class_of
from tigon.patching.mixers import fusion as mixers
from tigon.patching.swap import plain_class
from tigon.patching.variants import Guarded, Variant, current, state_of
from tigon.runtime.modes import saving_hooks

_MOST_KINDS = 64  # kinds of call whose history is kept for one model
_MOST_KINDS_BY_PARTS = 8  # kinds that are probed. Each length of an encoder's states makes a new one.
_MASK = "attention_mask"  # the end of the name of a layer's mask argument
_AHEAD = "hooks alone"  # the kind of call for a layer that has had none yet, where only its hooks can be checked
_BY_PARTS = "by parts"  # ends the kind of a call that keeps the batch's layout


@dataclass(frozen=True)
class Tokenwise(Guarded):
    """The fusion for a layer or a final norm. Its variants hold the proof that it can do without the padding."""

    name: ClassVar[str] = "tokenwise"
    is_probed: ClassVar[bool] = False
    is_reported: ClassVar[bool] = False

    def members(self, base: Any) -> dict[str, Any]:
        def __call__(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (call := current_call.get()) is None:
                return base.__call__(self, *args, **kwargs)
            if _has_mixer(self) and call.scopes:
                args, kwargs = _with_samples(call, self, args, kwargs)
            after = call.scopes[-1].watch(self, _hidden_states(args, kwargs)) if call.scopes else None
            if call.has_lazy_masks:
                result = _call_layer(call, self, base.__call__, args, kwargs)
            else:
                result = base.__call__(self, *args, **kwargs)
            if after is not None:
                after()
            return result

        return {"__call__": __call__}

    def attach(self, module: Any) -> None:
        super().attach(module)
        if any(state_of(part, mixers.NAME) for part in module.modules()):
            parameters = [*inspect.signature(plain_class(class_of(module)).forward).parameters][1:]
            module._tigon_mask_places = tuple(at for at, name in enumerate(parameters) if name.endswith(_MASK))

    def recognise(self, module: Any, base: Any, guards: Guards, call: Any) -> Variant:
        if call is _AHEAD:
            layer_probe.require_unwatched(module, guards)
            return Variant(found=[])
        find = padded_layers.find_parts if call[-1] is _BY_PARTS else layer_probe.find_results
        return Variant(found=find(module, guards, call))


def _call_layer(call: Call, layer: nn.Module, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls the layer without the padding if the pass allows it, and else with plain tensors."""
    hidden = _hidden_states(args, kwargs)
    source = hidden.source if type(hidden) is Unpadded else _begin(call, layer, args, kwargs)
    if source is not None:
        kind = _kind_of_call(source, layer, args, kwargs)
        variant = source.checked.pop((layer, kind), None) or _variant(source, layer, kind)
        source.history.calls[layer] = kind
        if variant.found is None:
            source.fail(_reason(call, layer, variant), lasts=False)
        elif call.modes != autograd_modes():
            source.fail(CHECKPOINTS)
        elif source.by_parts:
            return _call_by_parts(source, layer, run, kind, variant.found, (args, tuple(kwargs.values())))
        else:
            given = map_arguments(functools.partial(_held, source), (args, tuple(kwargs.values())), kind[::2])
            layer_call = LayerCall(layer, run, kind, variant, given)
            is_replayed = source.replay is not None and not source.is_through
            result = source.wrapped(source.replay(layer_call) if is_replayed else layer_call(given), variant.found)
            source.show_shared()
            source.is_through |= layer is source.last_layer
            return result
    args = tuple(map(_as_plain, args))
    if call.modes[0] is not None and call.modes == autograd_modes():
        args = computed(args)  # a checkpoint saves these, and the hooks would hand its second pass a built mask
    return run(layer, *args, **{name: _as_plain(x) for name, x in kwargs.items()})


def _call_by_parts(
    source: Pass, layer: nn.Module, run: Callable[..., Any], kind: Any, found: padded_layers.Finding, given: Any
) -> Any:
    """Calls a layer that keeps the batch's layout, and drops the padding only in its projections and MLP."""
    args, values = map_arguments(functools.partial(_held, source), given, kind[::2])
    twin = padded_layers.twin_of(layer, found, source.padding) if source.mode is Mode.PARTS and found.parts else layer
    leaves, structure = tree_flatten(run(twin, *args, **dict(zip(kind[1], values, strict=True))))
    source.is_through |= layer is source.last_layer
    for at, (x, place) in enumerate(zip(leaves, found.results, strict=True)):
        if place is not None:
            leaves[at] = Unpadded.of(source, x, place) if type(place) is Tokens else source.unread(x)
    return tree_unflatten(leaves, structure)


def _hidden_states(args: Any, kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


def _has_mixer(layer: nn.Module) -> bool:
    return "_tigon_mask_places" in layer.__dict__


def _masks_given(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[int | str, Any]:
    """By position or by name, the arguments in which a layer may get the padding mask for its mixer."""
    if not _has_mixer(layer):
        return {}
    found: dict[int | str, Any] = {at: args[at] for at in layer.__dict__["_tigon_mask_places"] if at < len(args)}
    return found | {name: x for name, x in kwargs.items() if name.endswith(_MASK)}


def _replaced(args: Any, kwargs: dict[str, Any], new: dict[int | str, Any]) -> tuple[Any, dict[str, Any]]:
    return tuple([new.get(at, x) for at, x in enumerate(args)]), {name: new.get(name, x) for name, x in kwargs.items()}


def _mask_beside(call: Call, layer: nn.Module) -> LazyMask | None:
    """The padded mask of the model's attention, for a layer with a convolution or a recurrence, which gets another."""
    return call.padded.get(call.scopes[-1].model) if _has_mixer(layer) and call.scopes else None


def _with_samples(call: Call, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Passes packed samples' bounds in place of the layer's absent padding mask, so a checkpoint keeps them too."""
    hidden, masks = _hidden_states(args, kwargs), _masks_given(layer, args, kwargs)
    is_whole = type(hidden) is Tensor or (type(hidden) is Unpadded and hidden.source.padding.is_full)
    if not is_whole or hidden.ndim < 3 or any(type(x) is Tensor for x in masks.values()):
        return args, kwargs
    if (samples := call.samples(hidden, kwargs)) is None or samples.shape != hidden.shape[:2]:
        return args, kwargs
    places = [place for place, x in masks.items() if x is None]
    if places and call.modes == autograd_modes():
        return _replaced(args, kwargs, dict.fromkeys(places, samples))
    reason = CHECKPOINTS if places else "its layers take no padding mask"
    call.outcomes[call.scopes[-1].model] = f"its recurrences run on through packed samples, because {reason}"
    return args, kwargs


def _as_plain(x: Any) -> Any:
    if type(x) is LazyMask and x.offered is not None and x.offered.replaces_none:
        return None
    return x.value if type(x) is Unpadded or (type(x) in (LazyMask, InvertedMask) and x.bounds is None) else x


def _begin(call: Call, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Pass | None:
    """Starts a pass at a stack's first layer, if its mask has padding that no layer is known to need. Else None."""
    given = *args, *kwargs.values(), _mask_beside(call, layer)
    mask = next((x for x in given if isinstance(x, LazyMask) and x.offered is not None), None)
    if mask is None or mask.offered is None or not call.scopes:
        return None
    scope = call.scopes[-1]
    if (stack := next((each for each in scope.stacks() if len(each) and each[0] is layer), None)) is None:
        if not any(each is layer for stack in scope.stacks() for each in stack):
            call.keep(mask.offered.padding, "other code has wrapped its layers")
        return None
    padding = mask.offered.padding
    source = Pass(padding, stack[-1], scope.fusion.unpad is True or padding.is_full, scope.fusion.has_own_attention)
    reason = _obstacle(call, source, stack, mask, args, kwargs)
    # If the first layer cannot take one row, its parts may.
    if reason is not None and len(source.checked) == 1 and not source.by_parts and scope.fusion.unpad is not False:
        source = Pass(padding, stack[-1], source.gives_zeros, by_parts=True)
        if (other := _obstacle(call, source, stack, mask, args, kwargs)) is None:
            reason = None
        elif len(source.checked) != 1:  # else the first layer has refused this too, and its first reason says more
            reason = f"{other} (the layers cannot run on one unpadded row, since {reason})"
    if reason is not None:
        call.keep(padding, reason)
        return None
    source.mode = call.mode(source)
    if source.mode is Mode.PARTS:  # ahead of any checkpoint, whose passes must call the same operators
        padding.index(mask.device)
    call.begin(source, source.history.calls[layer], mask.device)
    return source


def _obstacle(call: Call, source: Pass, stack: Any, mask: LazyMask, args: Any, kwargs: dict[str, Any]) -> str | None:
    """Why this pass must keep its padding, or None, judging by the first layer's arguments.

    It also gives the pass its history, and the variants of the layers that it has checked.
    """
    layer, padding, given = stack[0], source.padding, (*args, *kwargs.values())
    if source.by_parts and not padded_layers.is_worth_dropping(layer, padding, mask.device):
        return "it is too little to pay for the copies around each projection"
    kind, known = _kind_of_call(source, layer, args, kwargs), call.scopes[-1].model._tigon_history
    if len(known) >= _MOST_KINDS:
        known.clear()
    source.history = history = known.setdefault((call.kind, padding.is_full, weakref.ref(layer), kind), History())
    history.calls[layer] = kind
    reason = history.refusal
    if call.modes != autograd_modes():
        reason = CHECKPOINTS
    elif saving_hooks() is not None and any(x is mask for x in args):
        reason = "hooks on saved tensors would copy its mask"
    elif mask.is_written():
        reason = "the model's code writes to its mask"
    elif any(map(_has_mixer, stack)) and has_holes(source.padding.is_real):
        reason = "its mask has holes, which a convolution or a recurrence counts"
    elif any(map(_has_mixer, stack)) and any(map(cache.records_past, given)):
        reason = "its cache records past states"
    elif not (reason or history.is_confirmed or torch.is_grad_enabled()) and call.has_auxiliary_loss():
        reason = UNSHOWN
    for each in () if reason else dict.fromkeys((*stack, *history.calls)):
        if state_of(each, "tokenwise") is None:
            return f"{_name(call, each)} is wrapped, or was added after tigon.patch"
        own = history.calls.get(each, _AHEAD)
        if (variant := source.checked.setdefault((each, own), _variant(source, each, own))).found is None:
            return _reason(call, each, variant)
    return reason


def _variant(source: Pass, layer: nn.Module, kind: Hashable) -> Variant:
    if (state := state_of(layer, "tokenwise")) is None:
        return Variant(reason="it is no longer patched")
    state.calls += 1
    if not source.by_parts or kind is _AHEAD:
        return current(layer, state, kind)
    probed = [each for each in state.variants if type(each) is tuple and each[-1] is _BY_PARTS]
    if kind not in state.variants and len(probed) >= _MOST_KINDS_BY_PARTS:
        return Variant(reason="it takes arguments whose sizes change too often")
    variant, (rows, length) = current(layer, state, kind), source.padding.shape
    if variant.found is not None and (rows < variant.found.fewest_rows or length > variant.found.longest):
        return Variant(reason="it may take another path for a batch of this shape")
    return variant


def _reason(call: Call, layer: nn.Module, variant: Variant) -> str:
    name, reason = _name(call, layer), variant.reason or ""
    return f"{name} {reason[3:]}" if reason.startswith("it ") else f"in {name}, {reason}"


def _name(call: Call, layer: nn.Module) -> str:
    modules = call.scopes[-1].model.named_modules() if call.scopes else ()
    return next((name for name, each in modules if each is layer), type(layer).__name__)


def _kind_of_call(source: Pass, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The kinds of the arguments, the keywords' names, and their kinds.

    A collator's `max_length_q` and the like change with each batch. They count as opaque, and a layer that reads one
    keeps its padding.
    """
    if source.by_parts:
        kind = functools.partial(_kind_by_parts, source, _hidden_states(args, kwargs))
        own = [Other.OBJECT if name.startswith(("max_", "num_items")) else kind(x) for name, x in kwargs.items()]
        return kind(args), tuple(kwargs), tuple(own), _BY_PARTS
    if masks := {at: x for at, x in _masks_given(layer, args, kwargs).items() if source.is_padding_mask(x)}:
        args, kwargs = _replaced(args, kwargs, {at: RealTokens(len(x) == 1) for at, x in masks.items()})
    kinds = [Other.OBJECT if name.startswith(("max_", "num_items")) else _kind(source, x) for name, x in kwargs.items()]
    return _kind(source, args), tuple(kwargs), tuple(kinds)


def _kind(source: Pass, x: Any) -> Hashable:
    cls = type(x)
    if x is None or cls in (bool, int, float, str):
        return Constant(x)
    if cls is RealTokens:
        return x
    if cls is Sequences and source.padding.is_full:
        return RealTokens(len(x) == 1, has_padding=False)
    if cls is LazyMask and x.offered is not None and x.offered.padding is source.padding and not x.is_written():
        return Other.BOOL_MASK if x.dtype == torch.bool else Other.FLOAT_MASK
    if isinstance(x, Tensor):
        return source.tokens_in(x) or Other.TENSOR
    if cls is tuple:
        return tuple([_kind(source, each) for each in x])
    if (cls is dict or isinstance(x, UserDict)) and (shared := source.shared_for(x)) is not None:
        return Shared(tuple([(key, tuple([(y.shape[1], y.shape[3]) for y in pair])) for key, pair in shared.items()]))
    return Other.CACHE if cache.is_cache(x) or cache.is_cache(cache.self_attention_cache(x)) else Other.OBJECT


def _kind_by_parts(source: Pass, hidden: Any, x: Any) -> Hashable:
    if type(x) is tuple:
        return tuple([_kind_by_parts(source, hidden, each) for each in x])
    if isinstance(x, LazyMask) and x.offered is not None and x.offered.padding is source.padding and not x.is_written():
        return Role.HIDES if type(x) is InvertedMask else Role.SEES if x.dtype == torch.bool else Role.ADDS
    if type(x) in (Tensor, nn.Parameter) and x is not hidden:
        return Table.of(x, *source.padding.shape)
    return Other.OBJECT if isinstance(x, (dict, UserDict)) else _kind(source, x)


def _held(source: Pass, x: Any, kind: Any) -> Any:
    """What the layer gets for the argument `x` in this pass, such as a tensor's real tokens."""
    if type(kind) is Tokens:
        return source.held(x, kind)
    if kind is Other.BOOL_MASK or kind is Other.FLOAT_MASK or type(kind) is Role:
        return source.mask_for(x)
    if type(kind) is RealTokens:
        return source.sequences_for(x)
    if type(kind) is Shared:
        return source.shared_for(x)
    return source.cache_for(x) if kind is Other.CACHE else x
