"""Records the steps of a module's forward that take one tensor to another, so that a fused forward can repeat them."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from tigon.patching.guards import Unrecognised
from tigon.patching.modules.probe import OnlyOps, run_forward, sample, stand_in, unchanged


@dataclass(frozen=True)
class Call:
    child: str

    def __call__(self, module: Any, x: Tensor) -> Tensor:
        return getattr(module, self.child)(x)


@dataclass(frozen=True)
class Scale:
    factor: float | str  # a number, or the name of one of the module's tensors

    def __call__(self, module: Any, x: Tensor) -> Tensor:
        return x * (getattr(module, self.factor) if isinstance(self.factor, str) else self.factor)


@dataclass(frozen=True)
class Dropout:
    p: float

    def __call__(self, module: Any, x: Tensor) -> Tensor:
        return F.dropout(x, self.p, module.training)


Step = Call | Scale | Dropout


class Link(NamedTuple):
    """One recorded step, with its input and its output."""

    step: Step
    given: Tensor
    result: Tensor


class Recording(TorchFunctionMode):
    """One run of a stand-in, whose children are stubs that return made-up tensors.

    Args:
        widths: The width of the result, for the children that change it.
        real: The children that run after all.
        scales: A made-up tensor has one row of each of these sizes.
        dtype: Of what the stubs return.
    """

    def __init__(
        self,
        module: nn.Module,
        widths: Mapping[str, int],
        real: Collection[str],
        scales: Sequence[float],
        dtype: torch.dtype,
        training: bool,
    ) -> None:
        super().__init__()
        self.links: list[Link] = []
        self.weights_seen: set[str] = set()  # the children whose weight the forward looked at
        self.widths, self.scales, self.dtype, self.seeds = widths, scales, dtype, itertools.count()
        self.double = stand_in(module, training=training)
        self.parts = list(self.double.modules())[1:]
        for name, child in self.double._modules.items():
            if child is not None:
                self.double._modules[name] = _Stub(self, name, child if name in real else None)
        # An arbitrary value, so that any other use of these tensors than as a `Scale` changes the result.
        own = {**vars(module), **module._parameters, **module._buffers}
        self.tensors = {name: torch.tensor(0.37).expand(x.shape) for name, x in own.items() if isinstance(x, Tensor)}
        vars(self.double).update(self.tensors)

    def run(self, x: Tensor, ops: OnlyOps) -> Any:
        try:
            with unchanged(self.parts), self:
                return run_forward(self.double, x, ops)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise Unrecognised("it needs more than one [batch, tokens, width] tensor and its own layers") from error

    def make_up(self, width: int) -> Tensor:
        """A new test tensor of [1, len(scales), width]."""
        with _disable_current_modes():
            values = sample(1, len(self.scales), width, seed=next(self.seeds)) * torch.tensor(self.scales)[:, None]
            return values.to(self.dtype).requires_grad_()

    def users(self, x: Tensor) -> list[Link]:
        return [link for link in self.links if link.given is x]

    def chain_from(self, x: Tensor) -> list[Link]:
        """The steps that follow from `x`, until the path forks or ends."""
        users = self.users(x)
        return [users[0], *self.chain_from(users[0].result)] if len(users) == 1 else []

    def chain_to(self, y: Tensor) -> list[Link]:
        """The steps that lead to `y`, in order."""
        producer = next((link for link in self.links if link.result is y), None)
        return [] if producer is None else [*self.chain_to(producer.given), producer]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.dropout:
            return self._dropout(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if func in (torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__) and len(args) == 2:
            names = {id(tensor): name for name, tensor in self.tensors.items()}
            for x, factor in (args, args[::-1]):
                if isinstance(factor, (int, float)) or id(factor) in names:
                    self.links.append(Link(Scale(names.get(id(factor), factor)), x, result))
                    break
        return result

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if p == 0:
            return input
        if training != self.double.training:
            raise Unrecognised("its dropout does not follow its training mode")
        self.links.append(Link(Dropout(p), input, self.make_up(input.shape[-1])))
        return self.links[-1].result


class _Stub:
    def __init__(self, recording: Recording, name: str, real: nn.Module | None) -> None:
        self._recording, self._name, self._real = recording, name, real
        self._weight = torch.empty((), dtype=recording.dtype, device="meta")

    @property
    def weight(self) -> Tensor:
        """It has only a dtype to give."""
        self._recording.weights_seen.add(self._name)
        return self._weight

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or kwargs:
            raise Unrecognised(f"it gives its {self._name} more than one tensor")
        recording, (x,) = self._recording, args
        if self._real is None:
            result = recording.make_up(recording.widths.get(self._name, x.shape[-1]))
        else:
            result = self._real(x)
            result = result.view_as(result)  # a tensor of its own, even from an identity
        recording.links.append(Link(Call(self._name), x, result))
        return result
