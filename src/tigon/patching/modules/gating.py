"""Finds the gated activation that a piece of a model's code computes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tigon.ops.gated import reference
from tigon.ops.gated.activation import ERF, SIGMOID, TANH, Activation
from tigon.patching.guards import Unrecognised
from tigon.patching.modules.probe import OnlyOps, agree


class GatingOps(OnlyOps):
    """Allows what gatings are made of, and notes their constants."""

    def __init__(self) -> None:
        super().__init__("add", "clamp", "div", "erf", "gelu", "mul", "pow", "sigmoid", "silu", "tanh")
        self.constants: dict[str, list[float]] = {"mul": [1.0], "add": [0.0]}
        self.clamps: list[tuple[float, float]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in self.constants and isinstance(args[1], (int, float)) and args[1] not in self.constants[name]:
            self.constants[name].append(float(args[1]))
        elif name == "clamp":
            low, high = (*args, None, None)[1:3]
            if isinstance(low, Tensor) or isinstance(high, Tensor):
                raise Unrecognised("it clamps to a tensor, which the kernel does not")
            clamp = -math.inf if low is None else float(low), math.inf if high is None else float(high)
            if clamp != (-math.inf, math.inf):
                self.clamps.append(clamp)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def scales(self) -> list[float]:
        """Sizes of input that show an activation's shape, and reach past every clamp seen."""
        bounds = {abs(bound) for clamp in self.clamps for bound in clamp} - {math.inf}
        return [0.3, 1.0, 8.0, *(4 * bound / factor for bound in sorted(bounds) for factor in self._factors())]

    def _factors(self) -> list[float]:
        return [factor for factor in self.constants["mul"] if factor > 0]

    def activations(self) -> Iterator[Activation]:
        """Every activation that can be made of the constants seen, and that has each of the clamps seen."""
        caps = [high for low, high in self.clamps if low == -math.inf and high > 0]
        bands = [high for low, high in self.clamps if -math.inf < low == -high < 0]
        if len(caps) > 1 or len(bands) > 1 or len(caps) + len(bands) < len(self.clamps):
            raise Unrecognised("it calls clamp in a way that the kernel does not")
        cap, band = min(caps, default=math.inf), min(bands, default=math.inf)
        curves = [*((SIGMOID, alpha) for alpha in self._factors()), (TANH, 1.0), (ERF, 1.0)]
        limits = dict.fromkeys([(cap, math.inf), (math.inf, cap)])
        choices = itertools.product(self._factors(), self.constants["add"], curves, limits)
        for scale, offset, (curve, alpha), (gate_limit, value_limit) in choices:
            yield Activation(curve, alpha, scale, gate_limit, value_limit, band, offset)


def find_gating(projected: Sequence[Tensor], product: Tensor, ops: GatingOps) -> tuple[Activation, bool, bool]:
    """Returns the activation, whether the gate comes first, and whether its columns are interleaved.

    `product` is the gating's result. It was computed under `ops` from `projected`: two fp32 leaves or one packed leaf,
    with rows of each of the sizes in `ops.scales()`.
    """

    def compute(activation: Activation, gate_first: bool, interleaved: bool) -> Tensor:
        first, second = projected if len(projected) == 2 else reference.unpack(projected[0], interleaved)
        return reference.gated(first, second, activation) if gate_first else reference.gated(second, first, activation)

    def distance(candidate: tuple[Activation, bool, bool]) -> float:
        with torch.no_grad():
            return float(((compute(*candidate) - product) / (1 + product.abs())).abs().sum().nan_to_num(math.inf))

    if sum(x.numel() for x in projected) != 2 * product.numel() or projected[0].shape[:-1] != product.shape[:-1]:
        raise Unrecognised("it is not gated")
    # The nearest, and not the first to agree: a clamp at 10 before SiLU differs from one after it by only 5e-5.
    layouts = (False,) if len(projected) == 2 else (False, True)
    distances = {}
    for candidate in itertools.product(ops.activations(), (True, False), layouts):
        distances[candidate] = distance(candidate)
        if distances[candidate] == 0:  # none can be nearer, and a GELU is slow to start in a new thread
            break
    nearest = min(distances, key=distances.__getitem__)
    if not agree(product, compute(*nearest), projected):
        raise Unrecognised("its gating is not a SwiGLU or GeGLU that the kernel has")
    return nearest
