"""Recognises a module with a depthwise convolution as one of the formulas, and chooses the calls that it serves."""

import inspect
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tigon.ops.causal_conv.op import MAX_WIDTH
from tigon.patching.adapters import sizes_of
from tigon.patching.batch.masks import Sequences
from tigon.patching.guards import Guards, Unrecognised, class_of
from tigon.patching.mixers import convolution, probe, states
from tigon.patching.mixers.formulas import NAME, Formula
from tigon.patching.mixers.guess import guess
from tigon.patching.modules.probe import FLOATS, settings
from tigon.patching.recording.objects import is_constant
from tigon.patching.swap import plain_class
from tigon.patching.variants import UNSUITED, Guarded, Obstacle, Variant, choose, current, note_first_pass, state_of

_BOUNDS = frozenset({"cu_seq_lens_q", "cu_seqlens", "seq_idx"})  # keywords for the kernels of other packages
_CACHED = "the cache holds tokens, or is of another kind than a plain call's"
_CACHES = frozenset({"cache", "cache_params", "past_key_values"})


@dataclass(frozen=True)
class LinearAttention(Guarded):
    recompute: bool

    name: ClassVar[str] = NAME

    def is_candidate(self, module: nn.Module) -> bool:
        return bool(_convolutions(module)) and _parameter_names(type(module)) is not None

    def fingerprint(self, module: nn.Module) -> Hashable:
        return tuple([(name, None if child is None else sizes_of(child)) for name, child in module._modules.items()])

    def members(self, base: Any) -> dict[str, Any]:
        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            variant = choose(self, NAME, None)
            y = variant.reason or "" if variant.run is None else variant.run(self, args, kwargs)
            if type(y) is not str:
                return y
            note_first_pass(self, NAME, y)
            return base.forward(self, *args, **kwargs)

        return {"forward": forward}

    def recognise(self, module: Any, base: Any, guards: Guards, call: None) -> Variant:
        forward = guards.require_member(plain_class(base), "forward")
        if (names := _parameter_names(base)) is None or not (convolutions := _convolutions(module)):
            raise Obstacle("it no longer has a convolution, a mask and a cache")
        for name in convolutions:
            _require_plain(module, name, guards)
        for name, x in settings(module).items():  # Dynamo cannot follow the probe's own guards
            if name != "layer_idx" and is_constant(x):
                guards.require(f"self.{name} == {guards.constant(x)}")
        order, probed = tuple(inspect.signature(forward).parameters)[1:4], Guards()
        with torch.enable_grad():
            try:
                if len(convolutions) > 1 or (guessed := guess(module, convolutions[0], self.recompute)) is None:
                    raise Unrecognised(probe.DIFFERS)
                formula, keywords = probe.check_formula(module, guessed, names[1:], probed)
            except Unrecognised as why:
                return _convolution_alone(module, forward, guards, Arguments(names, order, _CACHES), str(why))
            finally:
                guards.require(f"{guards.constant(probed.compile(for_dynamo=False))}(self)", traced=False)
        mixer = Mixer(formula, Arguments(names, order, _CACHES | keywords))
        return Variant(mixer.run, found=mixer)


def _require_plain(module: Any, name: str, guards: Guards) -> None:
    conv, at = module._modules[name], guards.bind(f"self._modules[{name!r}]")
    guards.require_class(conv, at)
    if class_of(conv) is not nn.Conv1d:
        raise Obstacle(f"{name} is not a plain nn.Conv1d")
    if (reason := guards.require_bypassable(conv, at)) is not None:
        raise Obstacle(f"{name} {reason}")
    guards.require(f"({at}.bias is None) is {conv.bias is None}")
    guards.require(f"{at}.kernel_size == {conv.kernel_size} and {at}.dilation == {conv.dilation}")
    if conv.kernel_size[0] > MAX_WIDTH or conv.dilation != (1,):
        raise Unrecognised(f"{name} is dilated, or wider than {MAX_WIDTH}")


def _convolution_alone(module: Any, forward: Any, guards: Guards, arguments: "Arguments", reason: str) -> Variant:
    """A variant that fuses only the convolution, for a mixer whose recurrence is unknown for this `reason`."""
    if packages := sorted(set(convolution.packages(forward))):
        reason += f"; {' or '.join(packages)} speeds up its recurrence"
    is_served = getattr(module, "activation", None) in (None, "silu")
    if not is_served or (own := convolution.with_fused_convolution(forward, guards)) is None:
        raise Unrecognised(reason)

    def run(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(given := arguments.of(args, kwargs, lambda mask: False), str):
            return given
        is_fresh = given[2] is None or states.can_start(given[2], getattr(module, "layer_idx", None))
        return own(module, *args, **kwargs) if is_fresh else _CACHED

    return Variant(run, skipped={"": f"only its convolution is fused, because {reason}"})


@dataclass(frozen=True, eq=False)
class Arguments:
    """The signature of a mixer's `forward`."""

    names: tuple[str, str, str]  # of the arguments for the hidden states, the mask and the cache
    order: tuple[str, ...]  # the same, by position
    keywords: frozenset[str]  # the others that its code may read

    def of(self, args: Any, kwargs: dict[str, Any], has_bounds: Callable[[Any], bool]) -> tuple[Any, ...] | str:
        """The hidden states, the mask and the cache, or why the module's own code must run."""
        given = {**{self.order[at]: x for at, x in enumerate(args[:3])}, **kwargs}
        if len(given) != len(args) + len(kwargs):
            return UNSUITED
        for name, x in given.items():
            if x is not None and name not in self.names:
                if name in _BOUNDS and not has_bounds(given.get(self.names[1])):
                    return f"it is given {name}, and its model's attention is given no such bounds"
                if name in self.keywords and name not in _BOUNDS:
                    return f"it is given {name}"
        return tuple([given.get(name) for name in self.names])


@dataclass(frozen=True, eq=False)
class Mixer:
    """A recognised mixer. Its `run` returns the result, or the reason why the module's own code must run."""

    formula: Formula
    arguments: Arguments

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | str:
        if isinstance(given := self.arguments.of(args, kwargs, _has_bounds), str):
            return given
        x, mask, cache = given
        is_masked = mask is not None and not _has_bounds(mask)
        if type(x) is not Tensor or x.ndim != 3 or x.dtype not in FLOATS:
            return UNSUITED
        if mask is not None and (mask.shape != x.shape[:2] or (is_masked and type(mask) is not Tensor)):
            return UNSUITED
        if cache is not None and not states.is_empty(type(cache)):
            if not states.can_start(cache, module.layer_idx):
                return _CACHED
            cache = states.Empty(cache)
            if not torch.compiler.is_compiling() and state_of(module, "layer") is not None:  # its plan can serve now
                return module._tigon_fused_forward(x, **dict(zip(self.arguments.names[1:], (mask, cache), strict=True)))
        return self.formula.run(module, x, mask, cache, is_masked)


def takes_bounds(module: nn.Module) -> bool:
    """Whether it is a fused mixer, which can start afresh at each sequence in a row."""
    return (state := state_of(module, NAME)) is not None and current(module, state).found is not None


def _has_bounds(mask: Any) -> bool:
    return type(mask) is Sequences


def _convolutions(module: nn.Module) -> list[str]:
    """The names of the module's depthwise convolutions, including any under an adapter."""
    inner = {name: getattr(child, "base_layer", child) for name, child in module._modules.items()}
    return [name for name, x in inner.items() if isinstance(x, nn.Conv1d) and 1 < x.groups == x.in_channels]


def _parameter_names(cls: Any) -> tuple[str, str, str] | None:
    """The names of the hidden states, the mask and the cache in the class's `forward`. None if it lacks one."""
    first, *others = [*inspect.signature(cls.forward).parameters][1:4] or [""]
    mask, cache = (next((x for x in others if re.search(role, x)), None) for role in ("mask", "cache|past"))
    return None if mask is None or cache is None else (first, mask, cache)
