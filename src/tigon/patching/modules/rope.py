"""Recognises rotary position embeddings.

An attention module applies them through a function, in the middle of its `forward`. That function is probed, and the
`forward` is rebuilt with the fused op under the function's name. A static method is overridden instead.
"""

import inspect
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from tigon.patching.batch.attention import interfaces_in
from tigon.patching.guards import Guards, Unrecognised, class_of
from tigon.patching.hub_kernels import pytorch_function
from tigon.patching.modules import rotation
from tigon.patching.modules.call_sites import call_sites
from tigon.patching.modules.rebind import check_rebindable, globals_read, names_read, rebuilt, require_globals
from tigon.patching.modules.rotation import Rotation
from tigon.patching.modules.rotation_probe import rotations_of
from tigon.patching.recording.graph import Value, Varies
from tigon.patching.recording.paths import Paths
from tigon.patching.recording.stand_ins import Proxy
from tigon.patching.swap import plain_class
from tigon.patching.variants import Guarded, Variant, choose, note_unsuited, state_of

_ROTARY_NAME = re.compile("rotary|rope")


class Replacement(NamedTuple):
    """How to replace one function: it is a rotation itself, or it is rebuilt around the `inner` ones that it calls."""

    name: str
    rotations: tuple[tuple[Hashable, Rotation], ...] = ()  # by kind of call
    inner: tuple["Replacement", ...] = ()


@dataclass(frozen=True)
class Rope(Guarded):
    name: ClassVar[str] = "rope"
    is_probed: ClassVar[bool] = False

    def is_candidate(self, module: nn.Module) -> bool:
        cls = plain_class(class_of(module))
        return bool(_rotary_functions(cls.forward) or _rotary_methods(cls))

    def members(self, base: Any) -> dict[str, Any]:
        return super().members(base) | {name: _method(base, name) for name in _rotary_methods(plain_class(base))}

    def recognise(self, module: Any, base: Any, guards: Guards, call: None) -> Variant:
        try:
            found = _Attention(module, base, guards)
        except Unrecognised:  # for as long as the functions that were probed stay
            forward = plain_class(base).forward
            for caller in (forward, *map(pytorch_function, _rotary_functions(forward).values())):
                require_globals(guards, caller)
            raise

        def run(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            rotation.was_served()
            result = found.forward(module, *args, **kwargs)
            if not rotation.was_served():
                note_unsuited(module, "rope")
            return result

        return Variant(run, found=found)


def _method(base: type, name: str) -> property:
    """A property for a rotary method, which gives the fused one while its guards hold, and else the original."""
    is_static = _is_static(base, name)

    def get(module: nn.Module) -> Any:
        found = choose(module, "rope", None, begins=False).found
        function = getattr(base, name) if found is None else found.methods.get(name, getattr(base, name))
        return function if is_static else MethodType(function, module)

    return property(get)


class _Attention:
    """A class's `forward` and its rotary methods, rebuilt around the kernel."""

    def __init__(self, module: nn.Module, base: Any, guards: Guards) -> None:
        self._module, self._guards, cls = module, guards, plain_class(base)
        self.replaced: dict[int, tuple[Callable[..., Any], Replacement]] = {}  # by the id of the function replaced
        forward = guards.require_member(cls, "forward")
        replacements = [_replacement(name, each, forward) for name, each in _rotary_functions(forward).items()]
        self.forward, self.methods = self._rebuilt(forward, replacements) if replacements else base.forward, {}
        for name in _rotary_methods(cls):
            method = guards.require_member(cls, name)
            replacement = _replacement(name, method, forward) if _is_static(cls, name) else _around(name, method)
            self.methods[name] = self._build(method, replacement)
            if not _is_static(cls, name):
                del self.replaced[id(method)]  # a layer plan follows it to the functions inside
        del self._module, self._guards
        if not self.replaced:
            raise Unrecognised("its code no longer calls a rotary function")

    def _build(self, original: Callable[..., Any], replacement: Replacement) -> Callable[..., Any]:
        for kind, _ in replacement.rotations:
            self._explore(pytorch_function(original), kind)
        rotations = dict(replacement.rotations)
        built = (
            rotation.fused_function(original, rotations) if rotations else self._rebuilt(original, replacement.inner)
        )
        self.replaced[id(original)] = built, replacement
        return built

    def _rebuilt(self, function: Callable[..., Any], replacements: Sequence[Replacement]) -> Callable[..., Any]:
        originals = globals_read(function)
        served = {each.name: self._build(originals[each.name], each) for each in replacements}
        interfaces = interfaces_in(function) if state_of(self._module, "attention") else {}
        return rebuilt(self._guards, function, served | interfaces)

    def _explore(self, function: Callable[..., Any], kind: Any) -> None:
        """Follows the function's code for its guards. It may branch on ranks and widths, which the probe has varied."""
        paths = Paths(self._module, self._guards, probed=(Varies.DTYPE, Varies.WIDTH), autocast=True)
        keywords = [part for part in kind if type(part) is str]

        def argument(part: Any) -> Any:
            """From a tensor's rank, a constant in a tuple, or a class: see `rotation.kind_of_call`."""
            if type(part) is int:
                return paths.tensor(part)
            return part[0] if type(part) is tuple else Proxy(paths, Value(part, Varies.WIDTH))

        def run() -> None:
            values = [argument(part) for part in kind[len(keywords) :]]
            count = len(values) - len(keywords)
            paths.inline(function, tuple(values[:count]), dict(zip(keywords, values[count:], strict=True)))

        paths.explore(run)


def _rotary_functions(caller: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    # With the `kernels` package installed, transformers turns these functions into modules.
    return {
        name: value
        for name, value in globals_read(caller).items()
        if isinstance(value, (FunctionType, nn.Module)) and _ROTARY_NAME.search(name)
    }


def _rotary_methods(cls: type[nn.Module]) -> dict[str, Callable[..., Any]]:
    """The rotary methods that `forward` calls. One that takes `self` counts only if it calls a rotary function."""
    named = {name: getattr(cls, name, None) for name in names_read(cls.forward) if _ROTARY_NAME.search(name)}
    return {
        name: method
        for name, method in named.items()
        if isinstance(method, FunctionType) and (_is_static(cls, name) or _rotary_functions(method))
    }


def _is_static(cls: type, name: str) -> bool:
    return isinstance(inspect.getattr_static(cls, name), staticmethod)


def _replacement(name: str, function: Callable[..., Any], caller: Callable[..., Any]) -> Replacement:
    """How to replace the function: by the kernel if it is a rotation, and else by a copy with fused ones inside."""
    try:
        return _probed(name, function, caller)
    except Unrecognised:
        if not _rotary_functions(function):
            raise
    return _around(name, function)


def _probed(name: str, function: Callable[..., Any], caller: Callable[..., Any]) -> Replacement:
    """Probes each call of the function in `caller`.

    All must match, or the report could name a kernel that never runs.
    """
    with torch.enable_grad():
        plain = pytorch_function(function)
        found = [rotations_of(plain, site) for site in call_sites(caller, name, plain)]
    if not all(found):
        raise Unrecognised(f"{name} is not a rotation of pairs of channels that the kernel has")
    return Replacement(name, tuple(item for rotations in found for item in rotations.items()))


def _around(name: str, function: Callable[..., Any]) -> Replacement:
    """The replacement for a function that is no rotation itself, but calls some."""
    check_rebindable(function)
    inner = _rotary_functions(function).items()
    return Replacement(name, inner=tuple(_probed(key, value, function) for key, value in inner))
