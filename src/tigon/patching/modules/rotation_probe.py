"""Finds the `Rotation` that a function computes, by calling it on made-up tensors.

No two axes have one size and the tables have no structure, so only the same formula can match.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tigon.ops.rope.reference import Layout
from tigon.patching.guards import Unrecognised
from tigon.patching.modules.call_sites import UNKNOWN, Site
from tigon.patching.modules.memory_order import order_of
from tigon.patching.modules.probe import OnlyOps, agree, sample
from tigon.patching.modules.rotation import Rotation, kind_of_call
from tigon.runtime.dispatch import kernels_on_cpu

_OPS = "add", "mul", "neg", "sub", "view_as_complex", "view_as_real"
_CHANNELS = 24
_NARROW, _WIDE = torch.bfloat16, torch.float32
# Of q, k and the tables. In the last two, q and k differ.
_DTYPES = (
    (_NARROW, _NARROW, _WIDE), (_NARROW, _NARROW, _NARROW), (_WIDE, _WIDE, _NARROW),
    (_NARROW, _WIDE, _NARROW), (_WIDE, _NARROW, _WIDE),
)  # fmt: skip
_ROLES = (
    ("q", "k", "cos", "sin"),
    ("q", "k", "sin", "cos"),
    ("q", "k", "cos", "sin", "sections"),
    ("q", "k", "phases"),
    ("q", "cos", "sin"),
    ("q", "sin", "cos"),
    ("q", "phases"),
    ("sin_and_cos", "q", "k"),
    ("sin_and_cos", "q", "k", "v"),
)
# Of q, and of the tables. Where two have the same ranks, the first that a function takes is the one served.
_AXES = (
    ("bht", "bt"), ("bth", "bt"), ("bht", "1t"), ("bth", "t1"),
    ("th", "t"), ("bt", "bt"), ("bht", "t"), ("bth", "t"),
    ("bht", "b1t"), ("bth", "bt1"), ("bht", "11t"),
)  # fmt: skip


def rotations_of(function: Callable[..., Any], site: Site) -> dict[Hashable, Rotation]:
    """What the function does at this call, for each rank of tensors that it takes. Empty if it is no rotation."""
    probe = _Probe(function, site)
    found: dict[Hashable, Rotation] = {}
    with kernels_on_cpu(False):
        guess = next(probe.guesses(), None)
        if guess is None or (guess := probe.with_dtypes(guess)) is None:
            return found
        for axes, table_axes in _AXES:  # the source does not say which ranks a model passes
            rotation = replace(guess, axes=axes, table_axes=table_axes)
            kind = kind_of_call(probe.arguments(rotation, _columns(rotation, _CHANNELS)), site.keywords)
            if kind not in found and (confirmed := probe.confirmed(rotation)):
                found[kind] = confirmed if site.any_order else probe.with_orders(confirmed)
    return found


@dataclass
class _Probe:
    function: Callable[..., Any]
    site: Site

    def guesses(self) -> Iterator[Rotation]:
        """Rotations of whole heads that give the function's values."""
        orders = [self.site.filled(roles) for roles in _ROLES if len(roles) == self.site.values.count(UNKNOWN)]
        for (axes, table_axes), order, columns in itertools.product(_AXES, orders, (_CHANNELS, _CHANNELS // 2)):
            roles = tuple(role if value is UNKNOWN else "" for role, value in zip(order, self.site.values, strict=True))
            values = self.arguments(Rotation(roles, axes, table_axes), columns)
            if (actual := self.call(values)) is None:
                continue
            for backwards, halves_tables, reads, writes in itertools.product((False, True), repeat=4):
                layout = Layout(reads, writes, column_per_pair=halves_tables or columns < _CHANNELS)
                guess = Rotation(roles, axes, table_axes, layout, halves_tables, backwards, isinstance(actual, tuple))
                if _each(actual, guess.apply(values), _close):
                    yield guess

    def confirmed(self, rotation: Rotation) -> Rotation | None:
        """The rotation if its gradients agree too, else None. It is marked `partial` if narrower tables also agree."""
        if not self.agrees(rotation, _CHANNELS):
            return None
        wider = (replace(rotation, partial=True, layout=rotation.layout._replace(trailing=x)) for x in (False, True))
        return next((each for each in wider if self.agrees(each, _CHANNELS // 3)), rotation)

    def with_dtypes(self, rotation: Rotation) -> Rotation | None:
        """The rotation that keeps or promotes dtypes as the function does."""
        calls = [self.arguments(rotation, _columns(rotation, _CHANNELS), dtypes) for dtypes in _DTYPES]
        results = [(self.call(values), values) for values in calls]
        for mixes, keeps in itertools.product((True, False), (False, True)):
            each = replace(rotation, keeps_dtype=keeps, mixes_dtypes=mixes)
            served = results if mixes else results[:-2]
            if all(_each(actual, each.apply(values), lambda a, b: a.dtype == b.dtype) for actual, values in served):
                return each
        return None

    def with_orders(self, rotation: Rotation) -> Rotation:
        widths = (_CHANNELS, _CHANNELS // 3) if rotation.partial else (_CHANNELS,)
        return replace(rotation, orders=tuple(self.order(rotation, turning) for turning in widths))

    def order(self, rotation: Rotation, turning: int) -> tuple[int, ...]:
        """The order of the result's axes in memory. Empty if that follows the order of the input's."""
        values = self.arguments(rotation, _columns(rotation, turning))
        swapped = tuple(
            x.transpose(-2, -3).contiguous().transpose(-2, -3) if role in ("q", "k", "v") else x
            for role, x in zip(rotation.roles, values, strict=True)
        )
        results = filter(lambda y: y is not None, (self.call(values), self.call(swapped)))
        orders = {order_of(y[0] if rotation.returns_tuple else y) for y in results}
        return orders.pop() if len(orders) == 1 else ()

    def agrees(self, rotation: Rotation, turning: int) -> bool:
        values = self.arguments(rotation, _columns(rotation, turning))
        inputs = [value.requires_grad_() for value in values if isinstance(value, Tensor)]
        actual = self.call(values)
        return actual is not None and _each(actual, rotation.apply(values), lambda a, b: agree(a, b, inputs))

    def call(self, values: tuple[Any, ...]) -> Any:
        try:
            with OnlyOps(*_OPS):
                return self.site.call(self.function, values)
        except (Exception, Unrecognised):  # it wants other arguments or shapes, or does more than rotate
            return None

    def arguments(
        self, rotation: Rotation, columns: int, dtypes: tuple[torch.dtype, ...] = (_WIDE,) * 3
    ) -> tuple[Any, ...]:
        q_dtype, k_dtype, table_dtype = dtypes

        def argument(seed: int, role: str) -> Any:
            sizes = {"b": 2, "h": 6 if role == "q" else 3, "t": 5, "1": 1}
            if role in ("q", "k", "v"):
                dtype = q_dtype if role == "q" else k_dtype
                return sample(*(sizes[axis] for axis in rotation.axes), _CHANNELS, seed=seed, dtype=dtype)
            if role == "sections":
                return [1, 2, columns // 2 - 3]
            rows = [3] * ("sections" in rotation.roles) + [sizes[axis] for axis in rotation.table_axes]
            if role == "phases":
                return torch.view_as_complex(sample(*rows, columns, 2, seed=seed))
            return sample(*rows, 2 * columns if role == "sin_and_cos" else columns, seed=seed, dtype=table_dtype)

        return self.site.filled(argument(seed, role) for seed, role in enumerate(rotation.roles) if role)


def _columns(rotation: Rotation, turning: int) -> int:
    """The width of the tables that rotate this many channels."""
    return turning // 2 if rotation.layout.column_per_pair and not rotation.halves_tables else turning


def _each(actual: Any, expected: Any, same: Callable[[Tensor, Tensor], bool]) -> bool:
    """Whether two results have one structure, and `same` holds of their tensors."""
    if isinstance(expected, Tensor):
        return isinstance(actual, Tensor) and actual.shape == expected.shape and same(actual, expected)
    if expected is None or type(actual) is not tuple or len(actual) != len(expected):
        return False
    return all(a is None if b is None else _each(a, b, same) for a, b in zip(actual, expected, strict=True))


def _close(actual: Tensor, expected: Tensor) -> bool:
    return actual.dtype == expected.dtype and torch.allclose(actual, expected, atol=1e-4)
