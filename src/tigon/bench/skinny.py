"""Times the skinny product beside the vendor's library, as decoding runs it: from a graph, on weights out of cache."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.bench.measure import TIGON, Meter
from tigon.ops.skinny.op import quantize_fp8, skinny_linear
from tigon.runtime.device import limits
from tigon.runtime.graphs import Graph

NAME = "skinny_linear"
SHAPES = ((4096, 4096), (4096, 14336), (28672, 4096), (256, 65536))  # N x K
ROWS = (1, 4, 16)

_LIBRARY = "library"
_ROTATED_BYTES = 2**30  # of weights in one graph: many times any cache

Product = Callable[[Tensor], Tensor]  # of a fixed input and the weight given


@dataclasses.dataclass(frozen=True)
class Timing:
    shape: tuple[int, int]
    dtype: str
    rows: int
    microseconds: float
    library_microseconds: float

    @property
    def speed(self) -> float:
        return self.library_microseconds / self.microseconds


def time_products(meter: Meter) -> Iterator[Timing]:
    """Each graph runs one product for each of many weights, one after another."""
    for shape, dtype in itertools.product(SHAPES, ["bf16", "fp8"] if limits(meter.device).fp8 else ["bf16"]):
        weights = draw_weights(shape, dtype == "fp8", meter.device)
        for rows in ROWS:
            forms = products(torch.randn(rows, shape[1], device=meter.device, dtype=torch.bfloat16), dtype == "fp8")
            graphs = {
                name: Graph(functools.partial(_each, form, weights), meter.device) for name, form in forms.items()
            }
            times = meter.time(graphs, calls=2)
            yield Timing(shape, dtype, rows, *(1000 * times[name] / len(weights) for name in (TIGON, _LIBRARY)))


def draw_weights(shape: tuple[int, int], fp8: bool, device: torch.device) -> list[Tensor]:
    def draw() -> Tensor:
        weight = torch.randn(shape, device=device, dtype=torch.bfloat16)
        return quantize_fp8(weight)[0] if fp8 else weight

    weights = [draw()]
    return weights + [draw() for _ in range(_ROTATED_BYTES // weights[0].nbytes)]


def products(x: Tensor, fp8: bool) -> dict[str, Product]:
    """Both forms of one product. In fp8 each operand has one scale, which is the library's fastest form."""
    if not fp8:
        return {TIGON: functools.partial(skinny_linear, x), _LIBRARY: functools.partial(F.linear, x)}
    x, scale = quantize_fp8(x)
    return {
        TIGON: lambda weight: skinny_linear(x, weight, x_scale=scale, weight_scale=scale),
        _LIBRARY: lambda weight: torch._scaled_mm(x, weight.T, scale, scale, out_dtype=torch.bfloat16),
    }


def _each(product: Product, weights: list[Tensor]) -> None:
    for weight in weights:
        product(weight)
