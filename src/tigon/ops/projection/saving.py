"""What the autograd functions here keep between forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.ops.projection.group import Sums
from tigon.ops.projection.reference import Projection
from tigon.runtime.precision import product_dtype

FIELDS = len(Projection._fields)
LEADING = 2  # a function's inputs are x, its options, and then the fields of each projection


class Recipe(NamedTuple):
    """`make(*tensors)` gives an input again. These tensors are saved anyway, so the input itself need not be."""

    make: Callable[..., Tensor]
    tensors: tuple[Tensor | None, ...]


def operands(x: Tensor, fields: Sequence[Any]) -> tuple[Tensor, list[Projection]]:
    """The rows of `x` and the projections, in the dtype in which `F.linear` would take them."""
    dtype = product_dtype(x)
    cast = [field.to(dtype) if isinstance(field, Tensor) and field.dtype != dtype else field for field in fields]
    return rows_of(x, dtype), [Projection._make(cast[at : at + FIELDS]) for at in range(0, len(cast), FIELDS)]


def rows_of(x: Tensor, dtype: torch.dtype) -> Tensor:
    rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
    return rows if rows.dtype == dtype else rows.to(dtype)


def save(
    ctx: Any, inputs: Sequence[Any], source: Tensor | Recipe | None, group: Sequence[Projection], *more: Tensor | None
) -> None:
    """`inputs` are `x` and the fields, as they were given. `source` is the rows of `x`, or how to make them."""
    ctx.make, tensors = source if isinstance(source, Recipe) else (None, (source,))
    ctx.scales, ctx.sources = [projection.scale for projection in group], len(tensors)
    ctx.x_shape, ctx.dtypes = inputs[0].shape, [getattr(given, "dtype", None) for given in inputs]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *[tensor for projection in group for tensor in projection[:4]], *more)


def restore(ctx: Any) -> tuple[Callable[[], Tensor], list[Projection], list[Any]]:
    """A function that gives the rows of `x`, the projections, and whatever more was saved."""
    saved, sources = ctx.saved_tensors, ctx.sources
    group = [Projection._make((*saved[sources + 4 * i : sources + 4 * i + 4], s)) for i, s in enumerate(ctx.scales)]
    tensors, make, dtype = saved[:sources], ctx.make, group[0].weight.dtype
    rows = (lambda: tensors[0]) if make is None else (lambda: rows_of(make(*tensors), dtype))
    return rows, group, list(saved[sources + 4 * len(group) :])


def wants_product_with_input(ctx: Any, count: int) -> bool:
    """Whether the weight or the adapter of one of the first `count` projections is trained."""
    wanted = ctx.needs_input_grad[LEADING : LEADING + count * FIELDS]
    return any(wanted[::FIELDS]) or any(wanted[2::FIELDS])


def new_input_gradient(ctx: Any, like: Tensor) -> Tensor | None:
    return like.new_empty(ctx.x_shape, dtype=_sum_dtype(ctx.dtypes[0], like)) if ctx.needs_input_grad[0] else None


def new_sums(ctx: Any, position: int, projection: Projection, wide: bool = False) -> Sums:
    """With `wide`, in at least fp32. Autograd rounds each to its parameter's dtype."""
    at = position * FIELDS
    parts = zip(projection[:4], ctx.needs_input_grad[LEADING + at :], ctx.dtypes[1 + at :], strict=False)
    return Sums._make(
        x.new_empty(x.shape, dtype=_sum_dtype(torch.float32 if wide else dtype, x))
        if wanted and x is not None
        else None
        for x, wanted, dtype in parts
    )


def _sum_dtype(given: torch.dtype, operand: Tensor) -> torch.dtype:
    """A product gives its operands' dtype, or fp32."""
    return given if given == torch.float32 and operand.dtype != torch.float64 else operand.dtype
