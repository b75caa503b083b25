"""Finds out whether a layer mixes tokens only through code that can go by bounds, and guards that finding."""

import functools
from collections.abc import Hashable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from tigon.patching.adapters import sizes_of
from tigon.patching.batch import attention, cache
from tigon.patching.batch.argument_kinds import Constant, Other, RealTokens, Shared, leaf_kinds
from tigon.patching.batch.lazy import Lazy
from tigon.patching.batch.masked_scores import OWN_MASK
from tigon.patching.batch.masks import LazyMask, Sequences
from tigon.patching.batch.tokenwise import Tokens, meta, results_of
from tigon.patching.guards import (
    Guards,
    Unrecognised,
    has_foreign_hooks,
    hooks_of,
    is_original,
    is_wrapped,
    signs_of_wrapping,
)
from tigon.patching.mixers import fusion as mixers
from tigon.patching.mixers.fusion import Mixer
from tigon.patching.modules.code_guards import noting_code, require_unchanged
from tigon.patching.modules.probe import stand_in, unchanged
from tigon.patching.recording.graph import Source
from tigon.patching.recording.objects import Objects
from tigon.patching.recording.stand_ins import LayerIndex
from tigon.patching.variants import Obstacle, current, state_of

WATCHED = "has a hook or a wrapper, or is compiled"
_QUANTISED = "bitsandbytes.", "torchao."
_LINEAR = "torch.nn.", "peft.tuners.lora.", *_QUANTISED  # their layers take zeros to their bias


def is_watched(module: nn.Module) -> bool:
    """Whether other code sees its inputs or outputs. transformers' own hooks only collect what a call asks for."""
    collecting = tuple(hook for hook in hooks_of(module) if is_original(hook, "transformers.utils.output_capturing"))
    return module._compiled_call_impl is not None or is_wrapped(module) or has_foreign_hooks(module, collecting)


def require_unwatched(module: nn.Module, guards: Guards) -> list[tuple[str, nn.Module, str]]:
    """Raises `Obstacle` if a module within has a hook or a wrapper.

    Returns each one's name, itself and its variable.
    """
    names, parts = {"": "self"}, []
    for name, part in module.named_modules(remove_duplicate=False):
        parent, _, own = name.rpartition(".")
        if name:
            names[name] = guards.bind(f"{names[parent]}._modules[{own!r}]")
            guards.require_class(part, names[name])
        at, watched = names[name], guards.constant(is_watched)
        guards.require(f"len({at}._modules) == {len(part._modules)}")
        if is_watched(part):
            guards.require(f"{watched}({at})")
            raise Obstacle(f"{name or 'it'} {WATCHED}")
        guards.require(f"not ({signs_of_wrapping(at)}) or not {watched}({at})")
        parts.append((name, part, at))
    return parts


def meta_stand_in(
    module: nn.Module, guards: Guards, fusions: tuple[str, ...]
) -> tuple[list[tuple[str, nn.Module, str]], Any, dict[nn.Module, nn.Module]]:
    """Makes a stand-in for the layer on the meta device, with stubs for the modules that have these `fusions`.

    Returns the parts as `require_unwatched` does, the stand-in, and a map from each of its modules to the real one.
    """
    parts = require_unwatched(module, guards)
    double, originals, reader = stand_in(module, training=module.training), {}, Objects(module, guards)
    for name, part, at in parts:
        originals[double.get_submodule(name)] = part
        _prepare(double.get_submodule(name), part, at, reader, fusions)
    return parts, double, originals


def sizes_in(originals: dict[nn.Module, nn.Module], kinds: Any) -> list[int]:
    """All sizes in the modules and arguments. The probe's rows and length must be primes that divide none of them."""
    sizes = [size for each in originals for x in each.parameters(recurse=False) for size in x.shape]
    sizes += [x for each in originals for x in vars(each).values() if type(x) is int and 0 < x < 2**20]
    return sizes + [size for kind in leaf_kinds(kinds) if type(kind) is Tokens for size in (*kind.before, *kind.after)]


def find_results(module: nn.Module, guards: Guards, call: Any) -> list[Tokens | None]:
    """Proves that the layer can run on one unpadded row. Returns where the tokens are in each leaf of its result."""
    parts, double, originals = meta_stand_in(module, guards, ("attention", "experts", "experts_lora"))
    for name, part, at in parts:
        if (state := state_of(part, mixers.NAME)) is not None:
            guards.require(f"{guards.constant((variant := current(part, state)).holds)}({at})")
            if variant.found is not None:
                is_inert = _keeps_zeros(variant.found, name, parts, guards)
                double.get_submodule(name).forward = functools.partial(
                    _mixer, variant.found, double.get_submodule(name), is_inert
                )
    args, names, kwargs = call

    def run(rows: int, length: int) -> Any:
        make = functools.partial(make_argument, rows=rows, length=length, originals=originals)
        given = make(args), dict(zip(names, make(kwargs), strict=True))
        hidden = given[0][0] if args else given[1].get("hidden_states")
        if not (type(hidden) is Tensor and hidden.is_floating_point()):
            raise Unrecognised("its first argument is not the hidden states")
        hidden.requires_grad_()  # marks what comes from them
        with unchanged(list(originals)), torch.enable_grad():
            return double.forward(*given[0], **given[1])

    sizes = sizes_in(originals, (args, kwargs))
    sizes += [size for kind in kwargs if type(kind) is Shared for _, pair in kind.items for size in sum(pair, ())]
    try:
        with noting_code() as code:
            return results_of(run, sizes)
    finally:  # a refusal needs its guards too
        require_unchanged(guards, parts, code)


def _prepare(double: Any, part: Any, at: str, reader: Objects, fusions: tuple[str, ...]) -> None:
    """Gives the stand-in meta weights, and stubs in place of code that is known to go token by token."""
    double.training = part.training
    for table in ("_parameters", "_buffers"):
        for name, x in getattr(part, table).items():
            getattr(double, table)[name] = None if x is None else meta(getattr(x, "ds_shape", x.shape), x.dtype)
    vars(double).update({name: meta(x.shape, x.dtype) for name, x in vars(part).items() if type(x) is Tensor})
    if vars(double).get("gradient_checkpointing"):
        double.gradient_checkpointing = False
    if type(index := vars(double).get("layer_idx")) is int:  # so that layers which only pass it on share a finding
        double.layer_idx = LayerIndex(reader, index, Source(f"{at}.layer_idx", f"{at}.layer_idx"))
    for fusion in fusions:
        if (state := state_of(part, fusion)) is not None:
            variant = current(part, state)
            reader.guards.require(f"{reader.guards.constant(variant.holds)}({at})")
            if variant.run is not None:
                double.forward = MethodType(_experts if fusion == "experts" else variant.found, double)
                double._tigon = {fusion: state}
    if type(part).__module__.startswith(_QUANTISED) and not part._modules and (sizes := sizes_of(part)):
        double.forward = lambda x: x @ meta(sizes, x.dtype)
        double._parameters["weight"] = meta(sizes[::-1], torch.float32)  # as DoRA unpacks it


def _experts(module: nn.Module, x: Tensor, *routing: Tensor) -> Tensor:
    if len(routing) != 2:
        raise Unrecognised("its experts are given the tokens in another layout")
    return x * (routing[0] * routing[1]).sum(-1, keepdim=True)


def _keeps_zeros(mixer: Mixer, name: str, parts: list[tuple[str, nn.Module, str]], guards: Guards) -> bool:
    """Whether masked hidden states leave the mixer's state empty. A bias would fill it."""
    names = [*mixer.formula.inputs, *([] if mixer.formula.masks_convolved else [mixer.formula.conv])]
    starts = tuple(f"{name}.{each}.".lstrip(".") for each in names)
    inner = [(part, at) for path, part, at in parts if f"{path}.".startswith(starts)]
    for part, at in inner:
        guards.require(f"({at}._parameters.get('bias') is None) is {part._parameters.get('bias') is None}")
    is_linear = all(sizes_of(part) for path, part, _ in parts if f"{path}." in starts[: len(mixer.formula.inputs)])
    is_known = all(type(part).__module__.startswith(_LINEAR) for part, _ in inner)
    return is_linear and is_known and all(part._parameters.get("bias") is None for part, _ in inner)


def _mixer(mixer: Mixer, double: nn.Module, is_inert: bool, /, *args: Any, **kwargs: Any) -> Tensor:
    if isinstance(given := mixer.arguments.of(args, kwargs, lambda mask: type(mask) is _ProbeSequences), str):
        raise Unrecognised(given)
    (x, mask, states), formula = given, mixer.formula
    kind = mask.kind if type(mask) is _ProbeSequences else None
    masks = kind is not None and (formula.masks_one_row if kind.is_one_row else formula.masks_rows)
    if kind is None or (kind.has_padding and not (is_inert and masks)):
        raise Unrecognised("its padding would reach the state of a convolution or a recurrence")
    if states is not None and not cache.is_collector(states):
        refuse_argument()
    return formula.by_token(double, x)


class _ProbeSequences(Sequences):
    kind: RealTokens

    def but(self, *_: Any, **fields: Any) -> LazyMask:
        return self


def make_argument(kind: Any, rows: int, length: int, originals: dict[nn.Module, nn.Module]) -> Any:
    """A probe's argument of this kind, on the meta device."""
    if type(kind) is tuple:
        return tuple(make_argument(each, rows, length, originals) for each in kind)
    if type(kind) is Constant:
        return kind.value
    if type(kind) is Tokens:
        return kind.made(rows, length)
    if type(kind) is RealTokens:
        sequences = _ProbeSequences((rows, length), torch.bool, torch.device("meta"), _refuse_mask)
        sequences.kind = kind
        return sequences
    if type(kind) is Shared:
        return _SharedProbe(kind, rows, length)
    if kind is Other.CACHE:
        return cache.collector(functools.partial(check_cached, rows, length), refuse_argument)
    if kind is Other.OBJECT:
        return _Untouchable()
    if kind is Other.TENSOR:
        return _Unread((), torch.float32, torch.device("meta"), refuse_argument)
    dtype = torch.bool if kind is Other.BOOL_MASK else torch.float32
    mask = _ProbeMask((rows, 1, length, length), dtype, torch.device("meta"), _refuse_mask)
    mask.originals = originals
    return mask


def refuse_argument(*_: object) -> Any:
    raise Unrecognised("it reads an argument that Tigon cannot take the padding out of")


def _refuse_mask() -> Any:
    raise Unrecognised(OWN_MASK)


class _Untouchable:
    __getattr__ = __getitem__ = __setitem__ = __bool__ = __index__ = __eq__ = __contains__ = refuse_argument
    __hash__ = object.__hash__


class _Unread(Lazy):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return refuse_argument()


def check_cached(rows: int, length: int, k: Tensor, v: Tensor, _: object) -> None:
    """Raises `Unrecognised` unless the keys and values are [rows, heads, length, width]."""
    if any(x.ndim != 4 or (x.shape[0], x.shape[2]) != (rows, length) for x in (k, v)):
        raise Unrecognised("it caches its keys in another layout")


class _SharedProbe(dict[Hashable, Any]):
    def __init__(self, kind: Shared, rows: int, length: int) -> None:
        for key, sizes in kind.items:
            pair = [meta((rows, heads, length, width), torch.float32).requires_grad_() for heads, width in sizes]
            super().__setitem__(key, tuple(pair))
        self.check = functools.partial(check_cached, rows, length)

    def __setitem__(self, key: Hashable, pair: Any) -> None:
        k, v = pair
        self.check(k, v, key)
        super().__setitem__(key, pair)


class _ProbeMask(LazyMask):
    originals: dict[nn.Module, nn.Module]

    def but(self, *_: Any, **fields: Any) -> LazyMask:
        return self

    def attend(self, function: Any, double: Any, q: Any, k: Any, v: Any, mask: Any, options: dict[str, Any]) -> Any:
        module = self.originals[double]
        weights = {id(x): module._parameters[name] for name, x in double._parameters.items() if x is not None}
        options = {name: weights.get(id(x), x) for name, x in options.items()}
        if isinstance(formula := attention.formula_for(function, module, q, k, v, mask, options), str):
            raise Unrecognised(formula)
        if not (k.requires_grad and v.requires_grad):
            raise Unrecognised("its keys or values are not made of its hidden states")
        return (q[..., :1] * k[:, :1, :, :1] * v[:, :1]).transpose(1, 2).contiguous(), None
