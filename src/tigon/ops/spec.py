"""How an op describes itself to the tests, `tigon verify` and `tigon bench`."""

import dataclasses
import importlib
import importlib.resources
from collections.abc import Callable, Mapping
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


@dataclasses.dataclass(frozen=True)
class Workload:
    """One input on which an op is timed, forward plus backward. It gives one of the two floors."""

    name: str
    build: Callable[[Draw], Arguments]
    bytes_moved: Callable[[Arguments], int] | None = None  # the fewest bytes, to divide by the copy rate
    products: Callable[[Arguments], Callable[[], object]] | None = None  # makes a call that runs the bare products
    autocast: bool = False


@dataclasses.dataclass(frozen=True)
class Spec:
    """An op, its definition in plain PyTorch, and its inputs. `op`, `reference` and peers take the same arguments."""

    op: Callable[..., Any]
    reference: Callable[..., Any]
    cases: tuple[Case, ...]
    sample: Callable[[Draw, int], Arguments]  # an everyday input with this many tokens, and rows of a few hundred
    # A name, and a value for it that is refused. An op that only `tigon.patch` calls has none.
    bad_arguments: tuple[tuple[str, Callable[[Arguments], Any]], ...] = ()
    workloads: tuple[Workload, ...] = ()
    # Each imports another library and returns its form of the op.
    peers: Mapping[str, Callable[[], Callable[..., Any]]] = dataclasses.field(default_factory=dict)
    differentiable: bool = True

    @property
    def name(self) -> str:
        return self.op.__name__

    @property
    def composite(self) -> bool:
        """A formula in plain PyTorch over other ops. It adds no kernel, so it inherits most of their promises."""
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
    return {name: spec for name, spec in all_specs().items() if not spec.composite}
