"""Runs the calls of a model's rotary function on the kernel.

Every such function makes each output channel `cos * one channel +- sin * its partner`. They differ in the order of
their arguments, of their axes and of their channels, and a `Rotation` holds those three orders.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tigon.ops.rope.op import rotate
from tigon.ops.rope.reference import HALVES, Layout
from tigon.patching.modules.call_sites import CONSTANTS
from tigon.patching.modules.memory_order import in_order, order_of
from tigon.patching.modules.probe import FLOATS

IDLE = "its settings switch rotary off"
_served = [False]


@dataclass(frozen=True)
class Rotation:
    """What a function was seen to do with one kind of call. The defaults describe Tigon's own `rope`."""

    # What each argument is: "q", "k" and "v" are rotated, `_tables` reads the others, and a constant has "".
    roles: tuple[str, ...] = ("q", "k", "cos", "sin")
    axes: str = "bht"  # the axes of q before its channels, in order: batch, heads and tokens
    table_axes: str = "bt"  # those of cos and sin before their columns; "1" is an axis of size 1
    layout: Layout = HALVES
    halves_tables: bool = False  # it reads only the first half of their columns
    backwards: bool = False  # it negates sin
    returns_tuple: bool = True
    partial: bool = False  # it takes tables narrower than the head, and passes the other channels through
    keeps_dtype: bool = False  # with wider tables, its results still have the dtype of q
    mixes_dtypes: bool = False  # the dtype of q has no say in that of k's result
    # The order of its results' axes in memory, for whole heads and for partial ones; empty if it is the input's.
    orders: tuple[tuple[int, ...], ...] | None = None  # None where no order matters

    def is_half_split(self) -> bool:
        """Whether it has the arguments, axes and channel order of Llama's `apply_rotary_pos_emb`."""
        plain = replace(self, partial=False, keeps_dtype=False, mixes_dtypes=False, orders=None)
        return plain == Rotation() and not any((self.orders or ())[:1])

    def apply(self, values: tuple[Any, ...]) -> Any:
        """The function's result, or None if these arguments are not for the kernel."""
        given = dict(zip(self.roles, values, strict=True))
        q, k, v, axes = given["q"], given.get("k"), given.get("v"), self.axes
        cos, sin = self._tables(given)
        if axes != "bht":
            q, k, v = (_to_kernel_axes(x, axes) for x in (q, k, v))
        if cos is None or not (self._fits(q, cos, sin) and _alike(q, k) and _alike(q, v)):
            return None
        mixed = (k is not None and k.dtype != q.dtype) or (v is not None and v.dtype != q.dtype)
        if mixed and not self.mixes_dtypes:
            return None
        if not self.keeps_dtype and (mixed or not (cos.dtype == q.dtype or _under_autocast(q))):
            q, k, v = (None if x is None else x.to(torch.promote_types(x.dtype, cos.dtype)) for x in (q, k, v))
        order = None if self.orders is None else self.orders[1 if self._turning(cos) < q.shape[-1] else 0]
        token_major = axes != "bht" or (order[1] == 2 if order else bool(q.stride(1) < q.stride(2)))
        turned = rotate(q, k, cos, sin, self.layout, token_major)
        if v is not None:
            turned += rotate(v, None, cos, sin, self.layout, token_major)[:1]
        if axes != "bht":
            turned = tuple(_from_kernel_axes(y, axes) for y in turned)
        if order is not None:
            pairs = zip(turned, "qkv", strict=False)
            turned = tuple(None if y is None else in_order(y, order or order_of(given[role])) for y, role in pairs)
        return turned if self.returns_tuple else turned[0]

    def _tables(self, given: dict[str, Any]) -> tuple[Any, Any]:
        """cos and sin as [batch or 1, tokens, columns]. They are small, so PyTorch prepares them."""
        if "cos" in given:
            tables = [given["cos"], given["sin"]]
        elif "sin_and_cos" in given:
            tables = list(given["sin_and_cos"].chunk(2, -1))[::-1]
        elif given["phases"].is_complex():
            tables = list(torch.view_as_real(given["phases"].resolve_conj()).movedim(-1, 0).contiguous().unbind())
        else:
            return None, None
        if "sections" in given:  # runs of columns take turns among the tables for time, height and width
            runs = [x.split(given["sections"] * 2, -1) for x in tables]
            tables = [torch.cat([run[i % 3] for i, run in enumerate(parts)], -1) for parts in runs]
        if self.table_axes != "bt":
            ones = [i for i, axis in enumerate(self.table_axes) if axis == "1"]
            tables = [x.squeeze(ones) for x in tables] if ones else tables
            tables = tables if "b" in self.table_axes else [x[None] for x in tables]
        if self.halves_tables:
            tables = [x[..., : x.shape[-1] // 2] for x in tables]
        cos, sin = tables
        return cos, -sin if self.backwards else sin

    def _turning(self, cos: Tensor) -> int:
        """How many channels of each head this table rotates."""
        return 2 * cos.shape[-1] if self.layout.column_per_pair else cos.shape[-1]

    def _fits(self, q: Tensor, cos: Tensor, sin: Tensor) -> bool:
        if cos.ndim != 3:
            return False
        batch, _, tokens, channels = q.shape
        tables, rows, _ = table_shape = cos.shape
        turning = self._turning(cos)
        return (
            (tables == 1 or tables == batch)
            and (rows == tokens and sin.shape == table_shape)
            and (turning == channels or (self.partial and 0 < turning < channels))
            and turning % 2 == 0
            and (q.dtype in FLOATS and cos.dtype in FLOATS and cos.dtype == sin.dtype)
            and q.device == cos.device == sin.device
        )


def kind_of_call(values: Iterable[Any], keywords: Iterable[str]) -> tuple[Any, ...]:
    """A key of the keywords, the tensors' ranks and the constants. A tensor subclass gives a key that no probe has."""
    return *keywords, *[x.ndim if type(x) is Tensor else (x,) if type(x) in CONSTANTS else type(x) for x in values]


def fused_function(original: Callable[..., Any], rotations: Mapping[Hashable, Rotation]) -> Callable[..., Any]:
    """A function that runs the kernel for the kinds of call that were probed, and `original` for all others."""

    def apply_rotary(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values()) if kwargs else args
        rotation = rotations.get(kind_of_call(values, kwargs))
        turned = None if rotation is None else rotation.apply(values)
        if turned is not None and not torch.compiler.is_compiling():
            _served[0] = True
        return original(*args, **kwargs) if turned is None else turned

    return apply_rotary


def was_served() -> bool:
    """Whether the kernel has run since this function was last called. Only the report depends on it."""
    if torch.compiler.is_compiling():
        return True
    found, _served[0] = _served[0], False
    return found


def _to_kernel_axes(x: Tensor | None, axes: str) -> Tensor | None:
    if x is None:
        return None
    if "h" not in axes:
        return x.unsqueeze(1)
    return (x if "b" in axes else x.unsqueeze(0)).transpose(1, 2)


def _from_kernel_axes(y: Tensor | None, axes: str) -> Tensor | None:
    if y is None:
        return None
    if "h" not in axes:
        return y.squeeze(1)
    return y.transpose(1, 2) if "b" in axes else y.transpose(1, 2).squeeze(0)


def _alike(q: Tensor, x: Tensor | None) -> bool:
    """Whether `x` is absent, or differs from `q` only in its number of heads and its precision."""
    if x is None:
        return True
    (batch, _, tokens, channels), (x_batch, _, x_tokens, x_channels) = q.shape, x.shape
    same_sizes = x_batch == batch and x_tokens == tokens and x_channels == channels
    return same_sizes and x.dtype in FLOATS and x.device == q.device


def _under_autocast(q: Tensor) -> bool:
    """Whether attention will round q and k back to their dtype, so that promoting them would gain nothing."""
    device = q.device.type
    return not q.is_meta and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == q.dtype
