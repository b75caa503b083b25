"""Changes the code of one module, by making it an instance of a subclass. No class or other instance changes."""

import contextlib
import dataclasses
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from torch import nn

from tigon.patching import hub_kernels

# Pickles hold these names, and each class's fields.
_STORED = {
    "norms": "tigon.patching.modules.norms:Norms",
    "mlp": "tigon.patching.modules.mlp:MLP",
    "rope": "tigon.patching.modules.rope:Rope",
    "attention": "tigon.patching.batch.attention:Attention",
    "linear_attention": "tigon.patching.mixers.fusion:LinearAttention",
    "hyper_connections": "tigon.patching.modules.hyper_connections:HyperConnections",
    "batches": "tigon.patching.batch.calls:Batches",
    "tokenwise": "tigon.patching.batch.layers:Tokenwise",
    "offload": "tigon.patching.offload:Offload",
    "experts": "tigon.patching.modules.experts:Experts",
    "experts_lora": "tigon.patching.modules.experts_lora:ExpertsLoRA",
    "embedding": "tigon.patching.modules.embedding:Embedding",
    "layer": "tigon.patching.layer.plan:Layer",
    "loss": "tigon.patching.loss.owner:Owner",
    "logprobs_only": "tigon.patching.loss.logprobs:LogprobsOnly",
    "head": "tigon.patching.loss.head:Head",
    "head_wrapper": "tigon.patching.loss.head:HeadWrapper",
    "liger_loss": "tigon.compat.liger.forward_arguments:LigerOwner",
    "liger_relu_squared": "tigon.compat.liger.switches:_ReLUSquared",
}
_replaced: WeakKeyDictionary[Callable[..., Any], type] = WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Fusion:
    """How to fuse one kind of module. Its fields are options of `patch`, as plain values."""

    name: ClassVar[str]
    is_reported: ClassVar[bool] = True

    def members(self, base: Any) -> dict[str, Any]:
        """What the subclass of `base` overrides."""
        raise NotImplementedError

    def beneath(self, base: Any) -> tuple[type, ...]:
        """Classes to put after `base` in the subclass's MRO, where a `super()` call within `base` finds them."""
        return ()

    def attach(self, module: Any) -> None:
        """Prepares a newly fused instance. Attributes whose names start with `_tigon` need no `detach`."""

    def detach(self, attributes: dict[str, Any]) -> None:
        """Undoes `attach` in `attributes`, a copy of the instance's `__dict__`."""


def fusions_of(module: nn.Module) -> tuple[Fusion, ...]:
    return getattr(type(module), "_tigon_origin", (None, ()))[1]  # on the class, since wrappers forward attributes


def fusion_of(module: nn.Module) -> Fusion | None:
    """The fusion that was applied to the module last, or None."""
    return fusions[-1] if (fusions := fusions_of(module)) else None


def fuse(module: nn.Module, fusion: Fusion) -> None:
    """Applies the fusion on top of any earlier ones, whose members it then finds in its `base`."""
    _set_class(module, _with_fusion(type(module), fusion))
    hub_kernels.set_aside(module)
    fusion.attach(module)


def unfuse(module: nn.Module) -> None:
    if fusions_of(module):
        module.__dict__ = plain_attributes(module, vars(module))
        cls: type = type(module)
        _set_class(module, plain_class(cls))


def plain_attributes(module: nn.Module, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the module's `attributes`, as they would be without the patch."""
    found = dict(attributes)
    for fusion in reversed(fusions_of(module)):
        fusion.detach(found)
    hub_kernels.give_back(module, found)
    return {name: value for name, value in found.items() if not name.startswith("_tigon")}


@functools.cache
def plain_class(cls: type) -> Any:
    """The class as it would be without the patch."""
    if not hasattr(cls, "_tigon_origin"):
        return cls
    if "_tigon_origin" in vars(cls):
        return vars(cls)["_tigon_origin"][0]
    # FSDP and parametrizations put a subclass of their own on top of ours, and that one must stay.
    return type(cls.__name__, tuple(plain_class(base) for base in cls.__bases__), dict(vars(cls)))


def replaced_class(member: object) -> type | None:
    """If a fusion has defined this method or property, the class whose member it overrides. Else None."""
    function = member.fget if isinstance(member, property) else member
    return _replaced.get(function) if inspect.isfunction(function) else None


def is_overridden(fused: Any) -> bool:
    """Whether other code has replaced the `forward` or `__call__` of a fused module's class since it was fused."""
    cls: Any = type(fused)
    return cls.forward is not cls._tigon_fused_forward or cls.__call__ is not cls._tigon_fused_call


def was_added(cls: type, name: str) -> bool:
    """Whether other code has set this attribute on a fused class, which it got from `type(module)`."""
    members = [vars(each)[name] for each in cls.__mro__ if "_tigon_origin" in vars(each) and name in vars(each)]
    return not name.startswith("__") and any(replaced_class(member) is None for member in members)


@contextlib.contextmanager
def rebinding(model: nn.Module) -> Iterator[None]:
    """On exit, binds again each `forward` that one module holds of another, as some PEFT wrappers do.

    It would otherwise go on running the code of that module's old class.
    """
    held = [
        (holder, name, value.__self__)
        for holder in model.modules()
        for name, value in vars(holder).items()
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module) and value.__self__ is not holder
        if value.__func__ is type(value.__self__).forward
    ]
    try:
        yield
    finally:
        for holder, name, module in held:
            vars(holder)[name] = MethodType(type(module).forward, module)


def restore(cls: type, fusions: Mapping[str, Mapping[str, Any]]) -> nn.Module:
    """The instance into which `pickle` loads a patched module's attributes. Saved files name this function."""
    made = [pkgutil.resolve_name(_STORED[name])(**options) for name, options in fusions.items()]
    return object.__new__(_subclass(cls, *made))


restore.__module__ = "tigon.patching"


@functools.cache
def _subclass(base: Any, *fusions: Fusion) -> type[nn.Module]:
    """The subclass of `base` with these fusions applied in order. All modules of one kind share it."""
    parent = _subclass(base, *fusions[:-1]) if fusions[:-1] else base

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        options = {fusion.name: dataclasses.asdict(fusion) for fusion in fusions}
        return restore, (base, options), plain_attributes(self, self.__getstate__())

    def __setstate__(self: nn.Module, state: dict[str, Any]) -> None:
        base.__setstate__(self, state)
        hub_kernels.set_aside(self)
        for fusion in fusions:
            fusion.attach(self)

    def __setattr__(self: nn.Module, name: str, value: Any) -> None:
        parent.__setattr__(self, name, value)
        if name == "forward":
            hub_kernels.set_aside(self)
        elif name == "qconfig" and value is not None:  # torch.ao will look the module up by its exact class
            unfuse(self)

    own = fusions[-1].members(parent)
    for name, member in own.items():
        if inspect.isfunction(function := member.fget if isinstance(member, property) else member):
            function.__name__, _replaced[function] = name, parent
    if "forward" in own:  # Trainer, `generate` and the `kernels` package read the signature
        vars(own["forward"])["__signature__"] = inspect.signature(parent.forward)
    # transformers looks things up by a class's name and module, and writes the name into checkpoints.
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__reduce_ex__": __reduce_ex__, "__setstate__": __setstate__, "_tigon_origin": (base, fusions)}
    if hasattr(base, "kernel_layer_name") or base.__module__.startswith("torch.nn."):
        members["__setattr__"] = __setattr__
    beneath = fusions[-1].beneath(parent)
    bases = beneath if any(issubclass(each, parent) for each in beneath) else (parent, *beneath)
    cls: Any = type(base.__name__, bases, members | own)
    cls._tigon_fused_forward, cls._tigon_fused_call = cls.forward, cls.__call__
    return cls


def _with_fusion(cls: type, fusion: Fusion) -> type:
    if cls.__name__ == f"Parametrized{cls.__bases__[0].__name__}":  # `remove_parametrizations` needs it on top
        return type(cls.__name__, (_with_fusion(cls.__bases__[0], fusion),), dict(vars(cls)))
    base, earlier = vars(cls).get("_tigon_origin", (cls, ()))
    return _subclass(base, *earlier, fusion)


def _set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    old = MethodType(type(module).forward, module)
    object.__setattr__(module, "__class__", cls)
    # Wrappers such as accelerate's keep the bound method on the instance, and would go on calling the old one.
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value == old:
            vars(module)[name] = MethodType(cls.forward, module)
