"""Runs a subclass's formula chunk by chunk, and forms the head's gradients while still in forward.

A formula maps one chunk to its loss and its metrics. The gradients of the hidden states, the weight and the bias are
saved on `ctx` in that order, which is where a subclass with a `backward` of its own looks for them.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from tigon.runtime.checks import check_integer, check_positive
from tigon.runtime.matmuls import multiply
from tigon.runtime.modes import saving_hooks
from tigon.runtime.operator import refuse_second_order
from tigon.runtime.precision import matmul_dtype, widen, without_autocast

Head = tuple[Tensor, Tensor, Tensor | None]  # the hidden states, the weight and the bias
Result = tuple[Tensor, tuple[Tensor, ...]]  # the loss, and metrics that carry no gradient
Formula = Callable[[slice, Tensor], Result]  # from a chunk's rows, and the scores of those rows


def chunk_slices(rows: int, chunk_size: int) -> list[slice]:
    """Splits the rows just as Liger does, since a formula may take a mean over its chunk. There is always a chunk."""
    check_integer("chunk_size", chunk_size)
    check_positive("chunk_size", chunk_size)
    step = max(-(-rows // max(rows // chunk_size, 1)), 1)
    return [slice(start, start + step) for start in range(0, max(rows, 1), step)]


def over_logprobs(
    ctx: Any, head: Head, project: Callable[..., Tensor], chunks: list[slice], formula: Formula
) -> Result:
    """Runs `formula` on the scores that `project(*head)` gives, such as log-probabilities.

    `project` is a fused op that builds no logits, so it takes the whole batch at once.
    """
    half, device = matmul_dtype(head[0]) == torch.float16, head[0].device.type
    leaves: list[Any] = [None if x is None else x.detach() for x in head]
    trained = [i for i, x in enumerate(head) if x is not None and x.requires_grad]
    with _own_graph():
        for i in trained:  # the loss scale comes later, and until then fp16 cannot hold the gradients
            leaves[i] = (widen(leaves[i]) if half else leaves[i]).requires_grad_()
        with torch.autocast(device, torch.float16) if half else contextlib.nullcontext():
            scores = project(*leaves)
        results, chunk_grads = zip(*[_with_gradient(formula, rows, scores[rows]) for rows in chunks], strict=True)
    gradients: dict[int, Tensor] = {}
    if scores.requires_grad:
        d_scores, scale = torch.cat(chunk_grads), None
        if half and d_scores.numel():  # scales the largest gradient to 1, so that fp16 does not underflow
            d_scores = d_scores / (scale := d_scores.abs().max().clamp(min=torch.finfo(d_scores.dtype).tiny))
        with without_autocast(scores):
            found = torch.autograd.grad(scores, [leaves[i] for i in trained], d_scores)
        gradients = {i: x if scale is None else x.mul_(scale) for i, x in zip(trained, found, strict=True)}
    ctx.save_for_backward(*map(gradients.get, range(len(head))))
    return _total(results)


def over_logits(ctx: Any, head: Head, chunks: list[slice], formula: Formula, divisor: Tensor) -> Result:
    """Runs `formula` on one chunk's logits at a time. It divides last, so that fp16 gradients do not underflow."""
    hidden, weight, bias = (None if x is None else x.detach().to(matmul_dtype(head[0])) for x in head)
    assert hidden is not None and weight is not None
    wide = torch.promote_types(hidden.dtype, torch.float32)
    # What a subclass's `forward` derives from an input requires no gradient, so only a parameter is known to be frozen.
    frozen = [x is None or (isinstance(x, nn.Parameter) and not x.requires_grad) for x in head]
    d_hidden, d_weight, d_bias = sums = [
        None if x is None or skip else x.new_zeros(x.shape, dtype=wide) for x, skip in zip(head, frozen, strict=True)
    ]
    results = []
    for rows in chunks:
        with _own_graph():
            result, d_scores = _with_gradient(formula, rows, linear(hidden[rows], weight, bias))
        results.append(result)
        d_scores = d_scores.flatten(0, -2)  # [tokens, classes]
        with without_autocast(hidden):
            if d_hidden is not None:
                multiply(d_scores, weight, d_hidden[rows].flatten(0, -2))
            if d_weight is not None:
                multiply(d_scores.T, hidden[rows].flatten(0, -2), d_weight, add=True)
            if d_bias is not None:
                d_bias += d_scores.sum(0, dtype=wide)
        del d_scores  # frees it before the next chunk's logits are made
    ctx.save_for_backward(*[_final_gradient(total, x, divisor) for total, x in zip(sums, head, strict=True)])
    loss, metrics = _total(results)
    return loss / divisor, tuple(x / divisor for x in metrics)


def backward(ctx: Any, upstream: Tensor, bias_at: int, count: int) -> tuple[Tensor | None, ...]:
    """Returns `count` gradients: the hidden states' first, then the weight's, and the bias's at index `bias_at`."""
    refuse_second_order("base of a chunked loss")
    d_hidden, d_weight, d_bias = (None if x is None else x * upstream for x in ctx.saved_tensors)
    return d_hidden, d_weight, *[d_bias if i == bias_at else None for i in range(2, count)]


def loss_and_metrics(name: str, returned: Any) -> Result:
    """Checks and unpacks what the formula called `name` returned: a loss, or a tuple of a loss and its metrics."""
    loss, *metrics = returned if isinstance(returned, tuple) else (returned,)
    for x in (loss, *metrics):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} returned a {type(x).__name__}; expected tensors")
    if loss.ndim:
        raise ValueError(f"{name} returned a loss of shape {list(loss.shape)}; expected one number for the chunk")
    return widen(loss), tuple(metrics)


@contextlib.contextmanager
def _own_graph() -> Iterator[None]:
    """An outer checkpoint must not see this graph's tensors: to unpack one, it would run this forward again."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    unhooked = hooks if saving_hooks() is not None else contextlib.nullcontext()
    with torch.set_grad_enabled(not torch.is_inference_mode_enabled()), unhooked:
        yield


def _with_gradient(formula: Formula, rows: slice, scores: Tensor) -> tuple[Result, Tensor]:
    """The formula's results, and the gradient of its loss with respect to the scores."""
    scores = scores.detach().requires_grad_()
    loss, metrics = formula(rows, scores)
    result = loss.detach(), tuple(x.detach() for x in metrics)
    if not loss.requires_grad:  # a constant, or inference mode
        return result, torch.zeros_like(scores)
    with without_autocast(scores):
        return result, torch.autograd.grad(loss, scores, materialize_grads=True)[0]


def _total(results: Sequence[Result]) -> Result:
    """Combines the chunks' results: scalars are summed, and other tensors are concatenated."""
    columns = zip(*[(loss, *metrics) for loss, metrics in results], strict=True)
    with without_autocast(results[0][0]):
        loss, *metrics = (torch.cat(x) if x[0].ndim else widen(torch.stack(x)).sum() for x in columns)
    return loss, tuple(metrics)


def _final_gradient(total: Tensor | None, x: Tensor | None, divisor: Tensor) -> Tensor | None:
    if x is None or total is None:  # a subclass's `backward` may scale a frozen parameter's too, so it gets zeros
        return None if x is None else x.new_zeros(()).expand(x.shape)
    return total.div_(divisor).to(total.dtype if x.dtype == torch.float16 else x.dtype)  # fp16 waits for the loss scale
