"""An op's reference at a workload's full size. It takes a few examples at a time, so that float64 logits fit."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.bench.calls import Upstream, forward, output_name, trained
from tigon.bench.judging import Judge
from tigon.ops.spec import Arguments, Workload
from tigon.testing.call import gradient_name
from tigon.testing.perturbation import Float64

PIECE = 1024  # tokens, where the examples allow


class Results(NamedTuple):
    tensors: dict[str, Tensor]  # floats are in fp32
    extras: set[str]  # the outputs that have no gradient, beside some that do


def judge_for(
    reference: Callable[..., Any], workload: Workload, given: Arguments, upstream: Upstream, device: torch.device
) -> Judge:
    own = in_pieces(reference, given, workload.by_row, upstream, autocast_on=device if workload.autocast else None)
    exact = in_pieces(reference, given, workload.by_row, upstream, wide=True)
    return Judge(exact.tensors, own.tensors, exact.extras)


def in_pieces(
    reference: Callable[..., Any],
    given: Arguments,
    by_row: tuple[str, ...],
    upstream: Upstream,
    *,
    wide: bool = False,
    autocast_on: torch.device | None = None,
) -> Results:
    """A piece is every so many-th example, which keeps a chosen sequence with its rejected one half a batch later."""
    split = [name for name in by_row if name in given]
    examples, count = (len(given[split[0]]), _count_pieces(given[split[0]])) if split else (1, 1)
    shared = {name: _leaf(value, wide) for name, value in given.items() if name not in split}
    split_gradients = {gradient_name(name) for name in split}
    results = Results({}, set())

    def whole_shape(x: Tensor, rows: slice) -> tuple[int, ...]:
        return len(x) * examples // len(range(examples)[rows]), *x.shape[1:]

    def gather(name: str, x: Tensor, rows: slice | None) -> None:
        """Puts `x` in its rows of the whole, or adds it to the whole."""
        if name not in results.tensors:
            shape = x.shape if rows is None else whole_shape(x, rows)
            results.tensors[name] = x.new_zeros(shape, dtype=torch.float32 if x.is_floating_point() else x.dtype)
        whole = results.tensors[name]
        (whole if rows is None else whole[rows]).add_(x.detach().to(whole.dtype))

    def add_piece(rows: slice) -> None:
        part = shared | {name: _leaf(given[name][rows], wide) for name in split}
        share = len(range(examples)[rows]) / examples
        if "target" in split:
            share = _scored(part["target"]) / _scored(given["target"])
        inputs = trained(part)
        with _precision(wide):
            outputs = forward(reference, part, autocast_on)
        roots = {}
        for index, y in enumerate(outputs):
            if y.requires_grad and y.ndim:
                roots[index] = upstream.of(index, whole_shape(y, rows))[rows].to(y.dtype)
            elif y.requires_grad:
                roots[index] = torch.full_like(y, share)
            elif inputs:
                results.extras.add(output_name(index))
            gather(output_name(index), y if y.ndim else share * y.double(), rows if y.ndim else None)
        if inputs:
            with _precision(wide):
                gradients = torch.autograd.grad([outputs[i] for i in roots], [*inputs.values()], [*roots.values()])
            for name, gradient in zip(inputs, gradients, strict=True):
                gather(name, gradient, rows if name in split_gradients else None)

    for first in range(count):
        add_piece(slice(first, None, count))
    # A metric that is one number, such as an accuracy, moves in jumps, so PyTorch's error in it predicts nothing.
    return results._replace(tensors={n: x for n, x in results.tensors.items() if x.ndim or n not in results.extras})


def _count_pieces(x: Tensor) -> int:
    """Tokens are split anyhow. Pieces of sequences are equal, and hold an even number of them if the batch does."""
    groups, wanted = len(x) // math.gcd(len(x), 2), math.ceil(x.shape[:-1].numel() / PIECE)
    if x.ndim == 2:
        return wanted
    return next(count for count in range(min(wanted, groups), groups + 1) if groups % count == 0)


def _leaf(value: Any, wide: bool) -> Any:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return value
    return (value.detach().double() if wide else value.detach()).requires_grad_(value.requires_grad)


def _scored(target: Tensor) -> int:
    return int((target >= 0).sum())


def _precision(wide: bool) -> contextlib.AbstractContextManager[Any]:
    return Float64() if wide else contextlib.nullcontext()
