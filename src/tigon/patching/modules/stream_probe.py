"""What the probes of a hyper-connection and of its mixing share.

Their constants, such as 1e-6, would hide behind fp32's rounding. So the code runs in float64.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tigon.ops.layer.streams import DtypeTable
from tigon.patching.modules.dtype_probe import accelerator_autocast, in_fp16
from tigon.patching.modules.probe import OnlyOps, sample

TOKENS = 2, 3


class InFloat64(OnlyOps):
    """Turns casts to fp32 into casts to float64. It lists each operator with its input's shape and Python numbers."""

    def __init__(self, *names: str) -> None:
        super().__init__(*names)
        self.calls: list[tuple[str, Any, list[float]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and kwargs.get("dtype") == torch.float32:
            kwargs = kwargs | {"dtype": torch.float64}
        numbers = [float(x) for x in args if type(x) in (int, float)]
        self.calls.append((func.overloadpacket.__name__, getattr(args[0], "shape", None) if args else None, numbers))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def numbers(self, name: str) -> set[float]:
        return {number for each, _, numbers in self.calls if each == name for number in numbers}


def leaves(shapes: Iterable[Sequence[int]]) -> list[Tensor]:
    """A float64 test tensor that requires a gradient, for each shape."""
    return [sample(*shape, seed=seed).double().requires_grad_() for seed, shape in enumerate(shapes)]


def result_dtypes(run: Callable[..., Sequence[Tensor]], count: int) -> DtypeTable:
    """A table from `count` input dtypes and the autocast state to the dtypes of the results of `run(*dtypes)`.

    It leaves out the choices for which `run` raises, or whose first result does not have the first input's dtype.
    """
    table: DtypeTable = {}
    modes: dict[tuple[Any, bool], Callable[[], Any]] = {
        (None, False): contextlib.nullcontext,
        (torch.bfloat16, False): lambda: torch.autocast("cpu", torch.bfloat16),
        (torch.bfloat16, True): accelerator_autocast,
    }
    for dtypes, (autocast, mode) in itertools.product(
        itertools.product((torch.float32, torch.bfloat16), repeat=count), modes.items()
    ):
        with torch.no_grad(), contextlib.suppress(RuntimeError), mode():
            if (results := run(*dtypes))[0].dtype == dtypes[0]:
                table[(*dtypes, *autocast)] = tuple(y.dtype for y in results)
    return table | {in_fp16(key): in_fp16(found) for key, found in table.items()}
