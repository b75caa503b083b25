"""Keeps the hidden states that each layer's checkpoint saves in pinned host memory.

transformers calls a layer through its `_gradient_checkpointing_func`, which may be set at any time. Here that attribute
is a property, and gives the same function under hooks on the tensors that the checkpoint saves.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tigon.patching.batch.lazy import Lazy
from tigon.patching.guards import interference
from tigon.patching.report import Findings
from tigon.patching.swap import Fusion, fuse
from tigon.patching.variants import attach_state, note_first_pass
from tigon.runtime.device import is_capturing
from tigon.runtime.host_copies import DEVICES, pool_for
from tigon.runtime.modes import saving_hooks

_FUNCTION, _OWN = "_gradient_checkpointing_func", "_tigon_checkpoint"
_NOT_OFFLOADED = "its input is not offloaded, since "
_OFF = "gradient checkpointing is off"
_NO_GRADIENTS = "the call has no gradients"
_NO_GPU = "it is not on a GPU"


@dataclass(frozen=True)
class Offload(Fusion):
    name: ClassVar[str] = "offload"

    def members(self, base: Any) -> dict[str, Any]:
        def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not (self.gradient_checkpointing and self.training):
                _note(self, "it is in eval mode" if self.gradient_checkpointing else _OFF)
            elif not torch.is_grad_enabled():
                _note(self, _NO_GRADIENTS)
            return base.__call__(self, *args, **kwargs)

        def function_of(self: Any) -> Any:
            if torch.compiler.is_compiling():
                _note(self, "its checkpoint is compiled")
                return self._tigon_checkpoint
            return functools.partial(_checkpoint, self, self._tigon_checkpoint)

        def set_function(self: Any, function: Any) -> None:
            is_ours = type(function) is functools.partial and function.func is _checkpoint
            self.__dict__[_OWN] = function.args[1] if is_ours else function

        return {"__call__": __call__, _FUNCTION: property(function_of, set_function)}

    def attach(self, module: Any) -> None:
        attach_state(module, self)
        if _FUNCTION in vars(module):  # Dynamo would take the entry for the property
            vars(module)[_OWN] = vars(module).pop(_FUNCTION)

    def detach(self, attributes: dict[str, Any]) -> None:
        if _OWN in attributes:
            attributes[_FUNCTION] = attributes.pop(_OWN)


def patch_checkpoints(model: nn.Module, findings: Findings) -> None:
    layers = {name: module for name, module in model.named_modules() if _can_checkpoint(module)}
    if not layers:
        findings.leave_alone("", "nothing is offloaded, since no layer has transformers' gradient checkpointing")
    for name, layer in layers.items():
        fuse(layer, Offload())
        is_on_gpu = any(weight.device.type in DEVICES for weight in layer.parameters())
        reason = _OFF if not layer.gradient_checkpointing else None if is_on_gpu else _NO_GPU
        findings.add(name, Offload.name, reason and _NOT_OFFLOADED + reason)


def _can_checkpoint(module: nn.Module) -> bool:
    return any(cls.__name__ == "GradientCheckpointingLayer" for cls in type(module).__mro__)


def _note(layer: nn.Module, reason: str | None) -> None:
    note_first_pass(layer, Offload.name, reason and _NOT_OFFLOADED + reason)


def _obstacle(x: object) -> str | None:
    """Why the checkpoint's first argument `x` cannot be offloaded, or None."""
    if not torch.is_grad_enabled():
        return _NO_GRADIENTS
    if reason := interference():
        return reason
    if saving_hooks() is not None:
        return "other hooks take the saved tensors"
    if type(x) is not Tensor or x.layout is not torch.strided or x.is_nested or x.is_inference() or not x.numel():
        return "its first positional argument is no plain tensor"
    if x.device.type not in DEVICES:
        return _NO_GPU
    if is_capturing(x.device):
        return "a graph is being captured"
    if x.is_leaf and x.requires_grad:
        return "it is a leaf, which autograd keeps anyway"
    if not x.is_contiguous() and torch.empty_like(x, device="meta").stride() != x.stride():
        return "it is a view with gaps or overlaps"
    return None


def _checkpoint(layer: Any, checkpoint: Callable[..., Any], run: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Runs the checkpoint with its first argument offloaded. The others, such as masks, are shared by all layers."""
    if reason := _obstacle(args[0] if args else None):
        _note(layer, reason)
        return checkpoint(run, *args, **options)
    pool = layer.__dict__["_tigon_pool"] = pool_for(args[0].device)
    moved = [id(args[0])]  # autograd keeps the hooks, which must not keep the tensor

    def pack(x: Tensor) -> _Saved:
        if id(x) not in moved:
            return _Saved(x, x.detach().detach)
        moved.clear()
        return _Saved(x, functools.partial(pool.load, pool.store(x)))

    # Under hooks, autograd would build a lazy mask in order to save it.
    if lazy := {index: x for index, x in enumerate(args) if isinstance(x, Lazy)}:
        run = functools.partial(_with_arguments, run, lazy)
        args = tuple(None if index in lazy else x for index, x in enumerate(args))
    with torch.autograd.graph.saved_tensors_hooks(pack, _Saved.unpack):
        result = checkpoint(run, *args, **options)
    _note(layer, "its checkpoint does not save it, or does so by hooks of its own" if moved else None)
    return result


def _with_arguments(run: Callable[..., Any], held: dict[int, Any], *args: Any, **kwargs: Any) -> Any:
    return run(*(held.get(index, x) for index, x in enumerate(args)), **kwargs)


class _Saved:
    """A tensor that a checkpoint has saved. It checks for in-place writes, which autograd does not do under hooks."""

    def __init__(self, x: Tensor, load: Callable[[], Tensor]) -> None:
        self._load, self._version, self._counter = load, x._version, x.detach()
        if type(x) is Tensor and x.layout is torch.strided:
            self._counter.data = x.new_empty(0)  # it still shares the version, but not the memory

    def unpack(self) -> Tensor:
        if self._counter._version != self._version:
            raise RuntimeError("An input of a checkpointed layer has been modified by an inplace operation.")
        return self._load()
