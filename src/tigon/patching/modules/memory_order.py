"""Lays a fused result out in memory as the model's own code would have, since that code may go on to `view` it."""

from torch import Tensor


def order_of(x: Tensor) -> tuple[int, ...]:
    """The axes of an elementwise result of `x`, outermost in memory first. An expanded axis stays in its place."""
    strides, order = x.stride(), list(range(x.ndim))
    for i in range(x.ndim):  # by hand, because Dynamo cannot sort by symbolic strides
        for j in range(i + 1, x.ndim):
            if 0 < strides[order[i]] < strides[order[j]]:
                order[i], order[j] = order[j], order[i]
    return tuple(order)


def in_order(y: Tensor, order: tuple[int, ...]) -> Tensor:
    """`y`, copied only if it is not yet dense in this order."""
    permuted = y.permute(order)
    return y if permuted.is_contiguous() else permuted.contiguous().movedim(tuple(range(y.ndim)), order)


def reversed_in_memory(x: Tensor) -> Tensor:
    """`x` with the order of its strides reversed. A probe uses it to see whether a result follows its input."""
    return in_order(x, tuple(range(x.ndim))[::-1])
