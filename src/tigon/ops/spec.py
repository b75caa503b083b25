"""How an op describes itself to the tests, `tigon verify` and `tigon bench`."""

import dataclasses
import importlib
import importlib.resources
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, *HALVES)

# An op's arguments, by name. Gradients are wanted for the tensors that require them.
Arguments = dict[str, Any]


class Draw:
    """Makes seeded random inputs, and leaves the global random state alone."""

    def __init__(self, dtype: torch.dtype, device: torch.device, seed: int = 0) -> None:
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(
        self, *shape: int, scale: float = 1.0, mean: float = 0.0, dtype: torch.dtype | None = None, grad: bool = True
    ) -> Tensor:
        values = torch.empty(shape, device=self.device).normal_(mean, scale, generator=self.generator)
        return values.to(dtype or self.dtype).requires_grad_(grad)

    def uniform(self, *shape: int) -> Tensor:
        """fp32 values from 0 to 1."""
        return torch.rand(shape, device=self.device, generator=self.generator)

    def integers(self, *shape: int, below: int) -> Tensor:
        return torch.randint(below, shape, device=self.device, generator=self.generator)

    def cu_seqlens(self, lengths: Sequence[int]) -> Tensor:
        """The int32 bounds of sequences of these lengths, packed end to end."""
        return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=self.device)


def two_lengths(tokens: int) -> tuple[int, int]:
    """Splits a count of tokens into two sequences of unequal length."""
    return tokens // 3, tokens - tokens // 3


@dataclasses.dataclass(frozen=True)
class Case:
    """One input on which an op must pass the accuracy rule."""

    name: str
    build: Callable[[Draw], Arguments]
    quick: bool = False  # part of `tigon verify --quick`
    dtypes: tuple[torch.dtype, ...] = FLOATS
    autocast: bool = False  # the op and its reference run under autocast to the dtype
    loss_scale: float = 1.0  # multiplies the upstream gradient
    limits: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # for `force_limits`
    large: bool = False  # too slow for the interpreter
    fp8: bool = False  # only for a device that has an 8-bit float
    # Replaces the spec's reference, where that one cancels or overflows, and so would let any result pass.
    reference: Callable[..., Any] | None = None


@dataclasses.dataclass(frozen=True)
class Workload:
    """One input on which an op is timed. Stored results refer to it by its name.

    `bytes_moved` or `matmuls` gives its floor: the time that the memory traffic or the matmuls alone would take.
    """

    label: str  # has a {} for each number of `shape`
    inputs: Callable[..., Callable[[Draw], Arguments]]  # takes those numbers
    shape: tuple[int, ...]
    # The fewest bytes that forward and backward must each move, or their sum if work can shift between the two.
    bytes_moved: Callable[[Arguments], int | tuple[int, int]] | None = None
    matmuls: Callable[[Arguments], Callable[[], object]] | None = None  # makes a call that runs only the matmuls
    autocast: bool = False
    varies: int = 0  # the index in `shape` of the number that a sweep varies
    unit: str = "tokens"  # what that number counts
    # Arguments whose first axes run over independent examples, so that the float64 reference can take a few at a time.
    # An output has that axis too, or is a mean over the scored tokens.
    by_row: tuple[str, ...] = ()
    rotated: str | None = None  # timed as decoding runs it: from a graph, over many copies of this argument
    without: tuple[str, ...] = ()  # implementations that are not timed on it

    @property
    def name(self) -> str:
        return self.label.format(*self.shape)

    @property
    def size(self) -> int:
        return self.shape[self.varies]

    @property
    def series(self) -> str:
        """The name with N in place of the size, which it shares with its other sizes."""
        return self.label.format(*self.shape[: self.varies], "N", *self.shape[self.varies + 1 :])

    def resized(self, size: int) -> "Workload":
        return dataclasses.replace(self, shape=(*self.shape[: self.varies], size, *self.shape[self.varies + 1 :]))

    def build(self, draw: Draw) -> Arguments:
        return self.inputs(*self.shape)(draw)


def passes(forward: int, backward: int, *names: str) -> Callable[[Arguments], tuple[int, int]]:
    """The `bytes_moved` of an op whose forward and backward each move the named arguments' size so many times."""

    def bytes_moved(given: Arguments) -> tuple[int, int]:
        size = sum(given[name].nbytes for name in names)
        return forward * size, backward * size

    return bytes_moved


@dataclasses.dataclass(frozen=True)
class Spec:
    """An op, its definition in plain PyTorch, and its inputs. `op`, `reference` and peers take the same arguments."""

    op: Callable[..., Any]
    reference: Callable[..., Any]
    cases: tuple[Case, ...]
    sample: Callable[[Draw, int], Arguments]  # an everyday input with this many tokens, and rows of a few hundred
    # Pairs of an argument's name and a function that makes a bad value for it. Internal ops have none.
    bad_arguments: tuple[tuple[str, Callable[[Arguments], Any]], ...] = ()
    workloads: tuple[Workload, ...] = ()
    # Each imports another library and returns its form of the op, which raises NotImplementedError for what it lacks.
    # It gives the op's outputs in their order, and may stop after the last that has a gradient.
    peers: Mapping[str, Callable[[], Callable[..., Any]]] = dataclasses.field(default_factory=dict)
    differentiable: bool = True

    @property
    def name(self) -> str:
        return self.op.__name__

    @property
    def composite(self) -> bool:
        """Whether the op is a PyTorch formula over other ops, with no kernel of its own."""
        return self.op.__module__.startswith("tigon.losses.")


def liger_peer(name: str) -> Callable[..., Any]:
    """Liger's function of this name, for an op whose workloads give their arguments in Liger's order."""
    function = getattr(importlib.import_module("liger_kernel.transformers.functional"), f"liger_{name}")
    return lambda **given: function(*given.values())


def all_specs() -> dict[str, Spec]:
    """The `SPECS` of every family's `spec.py` and then of the losses, by the op's name."""
    families = sorted(f.name for f in importlib.resources.files("tigon.ops").iterdir() if (f / "spec.py").is_file())
    modules = [*(f"tigon.ops.{name}.spec" for name in families), "tigon.losses.spec"]
    return {spec.name: spec for module in modules for spec in importlib.import_module(module).SPECS}


def kernel_specs() -> dict[str, Spec]:
    """The specs of the ops that have kernels of their own."""
    return {name: spec for name, spec in all_specs().items() if not spec.composite}
