"""The embedding: checks, autograd and the public function."""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.embedding import reference
from tigon.runtime.checks import check_floats, check_integer, check_integers
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.modes import is_traced
from tigon.runtime.operator import Values, kernel_operator, on_device_of, refuse_second_order
from tigon.runtime.sharding import refuse_dtensors


def embedding(ids: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """`weight[ids]`. Each row of the dense gradient is summed in fp32, in a fixed order, and rounded once.

    Args:
        ids: [...], integers from 0 to `rows - 1`.
        weight: [rows, width], floats.
        padding_idx: This row gets no gradient. A negative one counts from the end.

    Returns:
        [..., width], in the dtype of `weight`.
    """
    padding = _check(ids, weight, padding_idx)
    return _forward(ids, weight, padding) if runs_kernels(weight) else reference.embedding(ids, weight, padding_idx)


def tied_embedding(ids: Tensor, weight: Tensor, padding_idx: int | None = None) -> tuple[Tensor, Tensor]:
    """Returns `embedding(ids, weight)`, and an alias of the weight for its other uses, such as a tied head.

    The alias's gradient then arrives in this op's backward, which adds the embedding's rows to it in place. That saves
    two passes over the table. So that gradient must be a tensor that nothing else holds, as a matmul's or a linear
    loss's is.
    """
    if is_traced(ids, weight):
        return embedding(ids, weight, padding_idx), weight
    padding = _check(ids, weight, padding_idx)
    if not runs_kernels(weight):
        return reference.embedding(ids, weight, padding_idx), weight
    return TiedEmbedding.apply(ids, weight, padding)


def _check(ids: Tensor, weight: Tensor, padding_idx: int | None) -> int:
    """Returns the padding's row, or -1."""
    refuse_dtensors(ids=ids, weight=weight)
    check_integers("ids", ids, ids)
    check_floats("weight", weight, ids)
    if weight.ndim != 2:
        raise ValueError(f"weight has shape {list(weight.shape)}; expected [rows, width]")
    if padding_idx is None:
        return -1
    check_integer("padding_idx", padding_idx)
    rows = weight.shape[0]
    if not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx is {padding_idx}; expected a row from {-rows} to {rows - 1}")
    return padding_idx + rows if padding_idx < 0 else padding_idx


@kernel_operator("embedding", "tigon.ops.embedding.kernels:forward")
def _forward(ids: Tensor, weight: Tensor, padding: int) -> Tensor:
    return weight.new_empty((*ids.shape, weight.shape[1]))


@kernel_operator("embedding_backward", "tigon.ops.embedding.kernels:backward")
def _backward(d_y: Tensor, ids: Tensor, rows: int, padding: int) -> Tensor:
    return d_y.new_empty((rows, d_y.shape[-1]))


def _save(ctx: Any, inputs: Values, y: Tensor) -> None:
    ids, weight, ctx.padding = inputs
    ctx.rows = weight.shape[0]
    ctx.save_for_backward(ids)


def _gradients(ctx: Any, d_y: Tensor) -> Values:
    return None, _backward(d_y, *ctx.saved_tensors, ctx.rows, ctx.padding)


_forward.differentiate(_save, _gradients)


class TiedEmbedding(torch.autograd.Function):
    """The autograd of `tied_embedding`. It saves what `_forward` saves, so a checkpoint may recompute with either."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int) -> tuple[Tensor, Tensor]:
        y = _forward.run(ids, weight, padding)
        ctx.set_materialize_grads(False)
        _save(ctx, (ids, weight, padding), y)
        return y, weight.detach()

    @staticmethod
    def backward(ctx: Any, d_y: Tensor | None, d_weight: Tensor | None) -> Values:
        refuse_second_order("embedding")
        if d_y is None or d_y._is_zerotensor():
            return None, d_weight, None
        if d_weight is None or d_weight._is_zerotensor():
            return *_gradients(ctx, d_y), None
        if is_traced(d_y, d_weight):
            return None, d_weight + _gradients(ctx, d_y)[1], None
        from tigon.ops.embedding import kernels  # it needs Triton

        (ids,), d_weight = ctx.saved_tensors, d_weight.contiguous()
        with on_device_of(d_y):
            kernels.add_rows(d_y, ids, ctx.padding, d_weight)
        return None, d_weight, None
