"""What an op needs to take DTensors. Their package is slow to import, so `dtensors.py` loads when the first arrives."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def any_dtensor(*values: object) -> bool:
    for value in values:  # noqa: SIM110, since a generator would triple the cost to plain tensors
        if type(value).__name__ == "DTensor":
            return True
    return False


def refuse_dtensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if any_dtensor(value):
            raise TypeError(f"{name} is a DTensor; expected a plain tensor here, such as its full_tensor()")


def on_shards(
    op: Callable[..., Any],
    activations: tuple[Tensor | None, ...],
    operands: tuple[Tensor | None, ...] = (),
    whole: int = 1,
    **options: Any,
) -> Any:
    """Runs `op(*activations, *operands, **options)` on each rank's shards. The last `whole` axes must not be sharded.

    The first activation keeps its sharding on the other axes, and the others follow it. Result i is laid out as
    activation i. Operands, such as weights, broadcast against the activations.
    """
    from tigon.runtime import dtensors

    lead = activations[0]
    if not isinstance(lead, dtensors.DTensor):
        raise TypeError("the first argument is a plain tensor; expected a DTensor, since another argument is one")
    mesh = dtensors.common_mesh(*activations, *operands)
    layout = dtensors.shards_of(lead, mesh, range(lead.ndim - whole))
    shards = [dtensors.local(x, mesh, layout) for x in activations]
    for x in operands:
        shards.append(None if x is None else dtensors.local(x, mesh, dtensors.broadcast(x, lead, layout), layout))
    found = op(*map(dtensors.always_with_gradient, shards), **options)
    if isinstance(found, Tensor):
        return dtensors.distributed(found, mesh, layout, lead)
    pairs = zip(found, activations, strict=True)
    return tuple([None if y is None else dtensors.distributed(y, mesh, layout, x) for y, x in pairs])
