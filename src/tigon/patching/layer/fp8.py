"""Decides which linear layers run in FP8. Token counts and devices play no part, so two passes always agree."""

import re
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from tigon.patching.adapters import sizes_of
from tigon.patching.layer.leaves import LinearLeaf
from tigon.runtime.device import limits

_STAYS = "it is not in FP8, since "
BESIDE = f"{_STAYS}another projection of its MLP is not"
_IS_ROUTER = f"{_STAYS}it is a router"
_CALLED = f"{_STAYS}no fused step ran it, as with a hook, or with code that Tigon cannot follow"
_ROUTER = re.compile(r"router|(^|\.|expert_)gate($|\.)")
_SHARE = 8  # each layer of a group needs 1/8 of the least width. Narrower ones compute a gate or decay for each head.


def least_width() -> int:
    return limits(torch.device("cpu")).fp8_width


def is_eligible(name: str) -> bool:
    """Whether the module of this name is within a numbered layer and is no router. The head is thus left out."""
    return any(map(str.isdigit, name.split("."))) and not _ROUTER.search(name)


def default_reasons(module: nn.Module, name: str = "") -> Iterator[tuple[nn.Module, str]]:
    """Each linear layer in the model's stacks, with the reason to report if no plan runs it in FP8 or says why not."""
    if not (sizes_of(module) or hasattr(module, "nf")):  # transformers' `Conv1D`
        for own, child in module.named_children():
            yield from default_reasons(child, f"{name}.{own}")
    elif _ROUTER.search(name):
        yield module, _IS_ROUTER
    elif is_eligible(name):
        yield module, _CALLED if sizes_of(module) else f"{_STAYS}it is not an nn.Linear"


def obstacles(layers: Sequence[LinearLeaf]) -> list[str | None]:
    """For layers that share an input, and so its cast to FP8: why each stays in its own dtype, or None."""
    found = [_obstacle(layer) for layer in layers]
    shapes = [layer.tensors[0].weight.shape for layer, reason in zip(layers, found, strict=True) if reason is None]
    if shapes and min(shapes[0][1], sum(shape[0] for shape in shapes)) < least_width():
        return [
            reason or f"{_STAYS}it has under {least_width()} inputs or outputs, too few to gain" for reason in found
        ]
    return found


def _obstacle(layer: LinearLeaf) -> str | None:
    if layer.parts.quantisation is not None:
        return f"{_STAYS}it is quantised"
    if layer.parts.magnitude:
        return f"{_STAYS}it has DoRA"
    if _ROUTER.search(layer.name):
        return _IS_ROUTER
    shape = layer.tensors[0].weight.shape
    return f"{_STAYS}it is too narrow to gain" if len(shape) != 2 or shape[0] * _SHARE < least_width() else None
