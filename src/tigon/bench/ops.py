"""Times an op's forward plus backward beside its floor, PyTorch and its peers."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tigon.bench.measure import FLOOR, TIGON, Figure, Meter, Run, if_installed
from tigon.ops.spec import Arguments, Draw, Spec, Workload

_COPY_BYTES = 2**30


def rivals_of(spec: Spec, without: Collection[str] = ()) -> dict[str, Callable[..., Any]]:
    """The op, and every other form of it that is installed. A peer's variants are named "peer, setting"."""
    torch.compiler.reset()  # each workload gets code specialised to its shapes
    makers = {"eager": lambda: spec.reference, "compile": lambda: torch.compile(spec.reference), **spec.peers}
    rivals = {TIGON: spec.op}
    for name, make in makers.items():
        if name.partition(",")[0].lower() not in without:
            with if_installed():
                rivals[name] = make()
    return rivals


def time_workload(meter: Meter, workload: Workload, rivals: dict[str, Callable[..., Any]]) -> dict[str, Figure]:
    given = workload.build(Draw(torch.bfloat16, meter.device))
    runs = {name: forward_and_backward(op, _copy_of(given), workload.autocast) for name, op in rivals.items()}
    source = torch.randn(_COPY_BYTES // 4, device=meter.device)
    destination = torch.empty_like(source)

    def copy() -> None:
        destination.copy_(source)

    def keep_busy() -> None:
        """Empties the cache, and lets the host queue the call meanwhile, so that the figure is the device's time."""
        for _ in range(3):
            copy()

    floor = copy if workload.products is None else workload.products(given)
    figures = meter.compare({FLOOR: floor, **runs}, before=keep_busy)
    milliseconds = figures[FLOOR].milliseconds
    if milliseconds is not None and workload.bytes_moved is not None:
        milliseconds *= workload.bytes_moved(given) / (2 * _COPY_BYTES)
    return {**figures, FLOOR: Figure(milliseconds)}


def forward_and_backward(op: Callable[..., Any], given: Arguments, autocast: bool) -> Run:
    """A call that returns the gradients. Its random upstream gradient is made once, so it counts as an input."""
    inputs = [value for value in given.values() if isinstance(value, Tensor) and value.requires_grad]
    upstream: list[Tensor] = []

    def run() -> tuple[Tensor, ...]:
        with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=autocast):
            result = op(**given)
        outputs = [y for y in tree_leaves(result) if y is not None and y.requires_grad]
        if not upstream:
            upstream.extend(torch.randn_like(y) if y.ndim else torch.ones_like(y) for y in outputs)
        return torch.autograd.grad(outputs, inputs, upstream)

    return run


def _copy_of(given: Arguments) -> Arguments:
    """Some peers overwrite their inputs."""
    return {
        name: value.detach().clone().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value
        for name, value in given.items()
    }
