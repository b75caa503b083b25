"""Hashable descriptions of a layer's arguments, without the batch's sizes. A probe makes its inputs from them.

`tokenwise.Tokens` describes a tensor of tokens, and a tuple of kinds describes a tuple.
"""

import contextlib
import enum
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Other(enum.Enum):
    """The kinds of argument beside `Tokens`, constants and tuples."""

    BOOL_MASK = enum.auto()
    FLOAT_MASK = enum.auto()
    CACHE = enum.auto()
    TENSOR = enum.auto()  # one with no axis of tokens
    OBJECT = enum.auto()


class Constant(NamedTuple):
    value: Hashable


class RealTokens(NamedTuple):
    """The batch's own [rows, length] padding mask, which convolutions and recurrences are given."""

    is_one_row: bool
    has_padding: bool = True


class Shared(NamedTuple):
    """A dict in which layers leave keys and values of [rows, heads, length, width] for later ones."""

    items: tuple[tuple[Hashable, tuple[tuple[int, int], ...]], ...]  # each key, with its tensors' heads and widths


class Table(NamedTuple):
    """An argument that is not made of the layers' results, such as a bias. None stands for the batch's length."""

    shape: tuple[int | None, ...]
    dtype: torch.dtype

    @staticmethod
    def of(x: Tensor, rows: int, length: int) -> "Table":
        """The kind of `x`. A first axis that may be the batch's rows becomes 1, so that all batches have one kind."""
        shape: list[int | None] = [*x.shape]
        if x.ndim > 1 and len(x) % rows == 0:
            shape[0] = 1
        with contextlib.suppress(ValueError):
            shape[shape.index(length, x.ndim > 2)] = None
        return Table(tuple(shape), x.dtype)


def map_arguments(function: Callable[[Any, Any], Any], x: Any, kind: Any) -> Any:
    """`x`, with `function(argument, kind)` for each argument within its tuples."""
    if type(kind) is not tuple:
        return function(x, kind)
    return tuple([map_arguments(function, *pair) for pair in zip(x, kind, strict=True)])


def leaf_kinds(kind: Any) -> Iterator[Any]:
    if type(kind) is tuple:
        for each in kind:
            yield from leaf_kinds(each)
    else:
        yield kind
