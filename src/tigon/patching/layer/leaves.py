"""Labels for the recorded calls that Tigon has recognised. `match.py` builds its steps from these."""

from typing import Any, NamedTuple

from tigon.ops.layer.steps import Norm
from tigon.ops.layer.streams import Connect
from tigon.ops.linear.gating import Gating
from tigon.ops.linear.operands import Parts
from tigon.patching.recording.graph import Value


class LinearLeaf(NamedTuple):
    """A linear layer, with any LoRA adapters or 4-bit weight."""

    parts: Parts
    tensors: tuple[Value, ...]
    scales: tuple[float, ...] = ()
    name: str = ""  # of its module


class DropoutLeaf(NamedTuple):
    """The dropout of a LoRA adapter. It ends up as a part of that layer's `LinearLeaf`."""

    rate: Any


class NormLeaf(NamedTuple):
    step: Norm
    tensors: tuple[Value, ...]
    name: str


class ConnectionLeaf(NamedTuple):
    """A hyper-connection. Its node returns h, post and res, or as many of them as the module has."""

    step: Connect
    tensors: tuple[Value, ...]
    fused: tuple[tuple[str, str], ...]  # for the report: the module, and its norm


class GatingLeaf(NamedTuple):
    gating: Gating
    gate_first: bool


class RopeLeaf(NamedTuple):
    is_whole_half_split: bool


def draws(leaf: object) -> bool:
    """Whether the call draws random numbers, as a LoRA adapter with dropout does."""
    return type(leaf) is LinearLeaf and any(leaf.parts.dropouts)
