"""What a recording leaves: a straight list of calls, and the values that pass between them."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Source:
    """The Python expression that reads a real object, such as a child module or a setting."""

    replay: str  # for a plan; it starts at `self` or at a constant
    guard: str  # for the guards; it may start at one of their local variables
    is_shared: bool = False  # it is reached from a function or a class, and not from the module
    traced: bool = True  # Dynamo can evaluate the expression
    name: str | None = None  # if it is a module, its name within the recorded one

    def at(self, suffix: str, name: str | None = None) -> "Source":
        return Source(self.replay + suffix, self.guard + suffix, self.is_shared, self.traced, name)


class Varies(enum.IntEnum):
    """What a value depends on, from the least to the most that changes between calls."""

    DTYPE = 0  # or the device
    WIDTH = 1  # the last axis, or the count of axes
    SHAPE = 2
    DATA = 3


@dataclass(eq=False)
class Value:
    """A tensor or other object that only a real call has: an argument, a weight, or a node's result."""

    known: type | None  # its type; `object` for anything but None; None if nothing is known
    varies: Varies = Varies.DATA
    expression: str | None = None  # of an argument or a weight; any other value is a node's
    node: "Node | None" = None
    axes: "list[tuple[Value, int]] | None" = None  # for each axis, the earliest tensor that has its size
    weight: Any = None  # what the expression gives now


class Effect(enum.Enum):
    NONE = enum.auto()  # it reads a size or an item, and can be left out if nothing uses that
    PURE = enum.auto()  # it writes to nothing that exists, and calls no other code
    UNKNOWN = enum.auto()


@dataclass(eq=False)
class Node:
    """One recorded call."""

    callee: Any  # a method's name, a function, a `Source` or a `Value`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Value]
    effect: Effect
    caller: str  # the name of the module that made the call
    leaf: Any = None  # what the call is known to compute, as a class of `layer/leaves.py`
    inputs: list[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs = list(values_in((self.callee, self.args, self.kwargs)))


def values_in(tree: Any) -> Iterator[Value]:
    if isinstance(tree, Value):
        yield tree
    elif isinstance(tree, (tuple, list, dict, slice)):
        parts = (tree.start, tree.stop, tree.step) if isinstance(tree, slice) else tree
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from values_in(part)
