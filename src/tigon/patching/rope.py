"""Recognises rotary position embeddings.

An attention module applies them through a global function, in the middle of its `forward`. That function is
probed, and the `forward` is rebuilt with the fused op under the function's name.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from tigon.ops.rope import reference
from tigon.ops.rope.op import rope
from tigon.patching.probe import FLOATS, OnlyOps, Unrecognised, agree, sample
from tigon.patching.rebind import check_rebindable, globals_read, rebind

_OPS = "add", "mul", "neg", "sub"
_HEAD_DIM = 24
_ROTARY_NAME = re.compile("rotary|rope")


@dataclass(frozen=True)
class Rotation:
    """What one global function was seen to do."""

    name: str
    partial: bool  # it takes tables narrower than the head, and passes the other channels through
    keeps_dtype: bool  # with wider tables, its results still have the dtype of q and k

    def replace(self, original: Callable[..., Any]) -> Callable[..., Any]:
        partial, keeps_dtype = self.partial, self.keeps_dtype

        def apply_rotary(*args: Any, **kwargs: Any) -> Any:
            if len(args) == 4 and not kwargs:
                q, k, cos, sin = args
                if _fits(q, k, cos, sin, partial) and (keeps_dtype or cos.dtype == q.dtype or _under_autocast(q)):
                    return rope(q, k, cos, sin)
            return original(*args, **kwargs)

        return apply_rotary


@dataclass(frozen=True)
class Attention:
    rotations: tuple[Rotation, ...]
    snapshot: tuple[int, ...]  # identifies the forward and its globals, so that a rebuilt one is not reused once stale

    def members(self, base: type[nn.Module]) -> dict[str, Any]:
        originals = globals_read(base.forward)
        replacements = {rotation.name: rotation.replace(originals[rotation.name]) for rotation in self.rotations}
        return {"forward": rebind(base.forward, replacements)}


def _fits(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, partial: bool) -> bool:
    if not (type(q) is type(k) is type(cos) is type(sin) is Tensor and q.ndim == k.ndim == 4 and cos.ndim == 3):
        return False
    batch, _, length, width = q.shape
    k_batch, _, k_length, k_width = k.shape
    table_batch, table_length, turned = table_shape = cos.shape
    return (
        (k_batch == batch and k_length == length and k_width == width)
        and (table_batch == 1 or table_batch == batch)
        and (table_length == length and sin.shape == table_shape)
        and (turned == width or (partial and 0 < turned < width))
        and turned % 2 == 0
        and (q.dtype == k.dtype and cos.dtype == sin.dtype and q.dtype in FLOATS and cos.dtype in FLOATS)
        and not (cos.requires_grad or sin.requires_grad)
    )


def _under_autocast(q: Tensor) -> bool:
    """Whether attention will round q and k back to their dtype, so that promoting them would gain nothing."""
    device = q.device.type
    return not q.is_meta and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == q.dtype


fingerprint = type  # only code is probed, and no setting of the instance


def is_candidate(module: nn.Module) -> bool:
    return bool(_rotary_functions(type(module).forward))


def recognise(module: nn.Module) -> Attention:
    forward = type(module).forward
    check_rebindable(forward)
    rotations = tuple(_probe(name, function, forward) for name, function in _rotary_functions(forward).items())
    return Attention(rotations, snapshot=tuple(id(value) for value in (forward, *globals_read(forward).values())))


def _rotary_functions(forward: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    # With the `kernels` package installed, transformers turns these functions into modules.
    return {
        name: value
        for name, value in globals_read(forward).items()
        if isinstance(value, (FunctionType, nn.Module)) and _ROTARY_NAME.search(name)
    }


def _probe(name: str, function: Callable[..., Any], forward: Callable[..., Any]) -> Rotation:
    parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    # Keywords appear as tuples among the constants. A call that has one is never fused, so do not report it as such.
    constants = inspect.unwrap(forward).__code__.co_consts
    keywords = {keyword for constant in constants if isinstance(constant, tuple) for keyword in constant}
    if keywords.intersection(list(parameters)[4:]):
        raise Unrecognised(f"it passes options to {name}")
    if not _rotates_halves(function, _HEAD_DIM):
        raise Unrecognised(f"{name} is not a rotation of (q, k, cos, sin) that pairs the two halves of a head")
    q, k, cos, sin = _inputs(_HEAD_DIM)
    keeps_dtype = all(y.dtype == torch.bfloat16 for y in function(q.bfloat16(), k.bfloat16(), cos, sin))
    return Rotation(name, partial=_rotates_halves(function, _HEAD_DIM // 3), keeps_dtype=keeps_dtype)


def _rotates_halves(function: Callable[..., Any], turned: int) -> bool:
    q, k, cos, sin = _inputs(turned)
    try:
        with OnlyOps(*_OPS):
            actual = function(q, k, cos, sin)
    except Exception:  # it wants other arguments or shapes
        return False
    if not isinstance(actual, tuple) or len(actual) != 2:
        return False
    return all(agree(a, b, (q, k)) for a, b in zip(actual, reference.rope(q, k, cos, sin), strict=True))


def _inputs(turned: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """No two axes have one size and the tables have no structure, so only the same formula can match."""
    q, k = sample(2, 6, 5, _HEAD_DIM, seed=1), sample(2, 3, 5, _HEAD_DIM, seed=2)
    return q.requires_grad_(), k.requires_grad_(), sample(2, 5, turned, seed=3), sample(2, 5, turned, seed=4)
