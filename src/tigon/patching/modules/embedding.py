"""Recognises `nn.Embedding` and the subclasses that call it, and links a tied head to it.

A tied weight has two dense gradients, which autograd would add. While a model runs under `with_tied_weights`, each
embedding passes its weight on through its own autograd node, and the head asks for that with `passed_on`. The head's
gradient then goes through the embedding's backward, which adds its few rows in place.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tigon.ops.embedding.op import embedding, tied_embedding
from tigon.patching.adapters import is_dense
from tigon.patching.guards import CONVERTED, awaits_conversion, interference, is_original, runs_class_forward
from tigon.patching.modules.probe import FLOATS
from tigon.patching.swap import Fusion
from tigon.patching.variants import UNSUITED, attach_state, note_call

# For the forward that is running: each weight that an embedding has used, and the tensor that now stands for it.
_passed: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("tigon_passed_weights", default=None)


def with_tied_weights(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `forward`, during which `passed_on` links a tied head to its embedding."""
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    before = _passed.set({})
    try:
        return forward(*args, **kwargs)
    finally:
        _passed.reset(before)


def passed_on(weight: Tensor) -> Tensor:
    """The tensor that the head should use for `weight`, so that its gradient goes through the embedding's backward.

    The op's gradient for it must be a new tensor, since the embedding adds to it in place.
    """
    passed = None if torch.compiler.is_compiling() else _passed.get()
    again = passed.get(weight, weight) if passed else weight
    # Sharding and offloading may have given the parameter other memory since.
    return again if again is weight or again.is_set_to(weight) else weight


class _Lookup(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        fits = type(input) is Tensor and input.dtype in (torch.int64, torch.int32) and input.device == weight.device
        reason = interference() or obstacle(self, weight)
        if reason is None and not (fits and is_dense(weight) and weight.dtype in FLOATS and weight.ndim == 2):
            reason = UNSUITED
        if reason is None and not torch.is_grad_enabled():  # PyTorch's lookup costs the host less
            reason = "the call has no gradients, and Tigon speeds up only those"
        note_call(self, "embedding", reason)
        if reason is not None:
            return nn.Embedding.forward(self, input)
        passed = None if torch.compiler.is_compiling() else _passed.get()
        if passed is None or hasattr(weight, "ds_id"):  # under ZeRO-3, the link would keep a gathered table alive
            return embedding(input, weight, self.padding_idx)
        rows, passed[weight] = tied_embedding(input, passed_on(weight), self.padding_idx)
        return rows


@dataclass(frozen=True)
class Embedding(Fusion):
    name: ClassVar[str] = "embedding"

    def members(self, base: type[nn.Module]) -> dict[str, Any]:
        return {}

    def beneath(self, base: type[nn.Module]) -> tuple[type, ...]:
        """`_Lookup` comes just before `nn.Embedding`, where a subclass's `super().forward` finds it too."""
        return (_Lookup,)

    def attach(self, module: Any) -> None:
        attach_state(module, self)


def obstacle(module: Any, weight: Tensor | None = None) -> str | None:
    """Why the kernel could not run a training call of this embedding now, or None."""
    is_own = is_original(nn.Embedding.forward, "torch.nn.modules.sparse.Embedding.forward")
    if not (is_own and is_original(nn.functional.embedding, "torch.nn.functional.embedding")):
        return "other code has replaced PyTorch's embedding"
    if not (module.weight if weight is None else weight).requires_grad:
        return "its weight is frozen, and Tigon speeds up only its gradient"
    return _refused_option(module)


def refusal(module: nn.Module) -> str | None:
    """Why `patch` leaves this embedding alone, or None."""
    if awaits_conversion(module):
        return CONVERTED
    classes = type(module).__mro__
    for cls in classes[: classes.index(nn.Embedding)]:
        forward = vars(cls).get("forward")
        if forward and not {"super", "forward"} <= set(inspect.unwrap(forward).__code__.co_names):
            return "its forward does not call nn.Embedding's"
    return _refused_option(module) if runs_class_forward(module) else "other code has replaced its forward"


def _refused_option(module: Any) -> str | None:
    options = {"max_norm": module.max_norm is not None, "sparse": module.sparse}
    for option, is_set in (options | {"scale_grad_by_freq": module.scale_grad_by_freq}).items():
        if is_set:
            return f"it sets {option}, which the kernel does not have"
    return None
