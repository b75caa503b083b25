"""Cross-entropy kernels: one read of the logits forward, one read and one write backward.

`objective.py` defines `sums` and `coefficients`. The linear losses share the pieces here, and `write_gradient`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.cross_entropy.objective import loss_from
from tigon.runtime.device import Limits, limits
from tigon.runtime.launch import kernel
from tigon.runtime.layout import as_rows
from tigon.runtime.pieces import exp, load_tile, span, store_tile, tanh, tile_positions
from tigon.runtime.sizes import ceil_div, row_tile, warps_for

# The least shift. It is finite, so that a logit of -inf gives exp(-inf) = 0 and not exp(NaN).
LOWEST = tl.constexpr(-3.4028234663852886e38)
NO_CLASS = tl.constexpr(2**31 - 1)


class Squash(NamedTuple):
    """Maps a raw score u to a logit: `inner * u`, or `outer * tanh(inner * u)`. None stands for a step left out."""

    inner: float | None
    outer: float | None

    @classmethod
    def of(cls, softcap: float | None, scale: float = 1.0, temperature: float = 1.0) -> "Squash":
        if softcap is not None:
            return cls(scale / softcap, softcap / temperature)
        return cls(None if scale == temperature else scale / temperature, None)

    @property
    def may_fuse(self) -> bool:
        """Fused into `inner * u - shift`, an unbounded logit would miss its own rounded shift by any amount."""
        return self.inner is None or self.outer is not None


def settings(classes: int, device: Limits) -> tuple[int, int, int]:
    """Rows, columns and warps of a tile."""
    elements = min(16 * device.max_block, 4096) * device.tile_growth
    return *row_tile(classes, elements, min(elements, device.max_block)), warps_for(elements, 32, device)


def forward(
    logits: Tensor,
    target: Tensor,
    coefficients: Tensor,
    class_weight: Tensor | None,
    smoothed: bool,
    softcap: float | None,
    summed: bool,
    predict: bool,
    loss: Tensor,
    sums: Tensor,
    predicted: Tensor | None,
) -> None:
    logits = as_rows(logits)
    rows, classes = logits.shape
    tile_rows, tile_columns, warps = settings(classes, limits(logits.device))
    if rows:
        _sums[(ceil_div(rows, tile_rows),)](
            logits, logits.stride(0), target, class_weight, sums, predicted, rows, classes,
            *Squash.of(softcap), smoothed, tile_rows, tile_columns, num_warps=warps,
        )  # fmt: skip
    loss.copy_(loss_from(sums, coefficients, target, summed))


def backward(
    d_loss: Tensor,
    logits: Tensor,
    target: Tensor,
    coefficients: Tensor,
    class_weight: Tensor | None,
    sums: Tensor,
    smoothed: bool,
    softcap: float | None,
    d_logits: Tensor,
) -> None:
    if logits.numel():
        write_gradient(
            as_rows(logits), as_rows(d_logits), 0, target, coefficients, sums, d_loss,
            class_weight, smoothed, Squash.of(softcap),
        )  # fmt: skip


def write_gradient(
    scores: Tensor,
    gradient: Tensor,
    first_class: int,
    target: Tensor,
    coefficients: Tensor,
    sums: Tensor,
    upstream: Tensor,
    class_weight: Tensor | None,
    smoothed: bool,
    squash: Squash,
) -> None:
    """The gradient of raw `scores` for the classes from `first_class` on. It may be written over them."""
    rows, width = scores.shape
    upstream = upstream.expand(rows)
    tile_rows, tile_columns, warps = settings(first_class + width, limits(scores.device))
    _gradient[(ceil_div(rows, tile_rows) * ceil_div(width, tile_columns),)](
        scores, scores.stride(0), gradient, gradient.stride(0), target, coefficients, sums,
        upstream, upstream.stride(0), class_weight, rows, width, first_class,
        *squash, smoothed, tile_rows, tile_columns, num_warps=warps, enable_fp_fusion=squash.may_fuse,
    )  # fmt: skip


@triton.jit
def squash(score, inner, outer):
    """The logit, and its derivative by the score."""
    logit, slope = score, 1.0
    if outer is not None:
        bent = tanh(score * inner)
        logit, slope = bent * outer, (1 - bent * bent) * (inner * outer)
    elif inner is not None:
        logit, slope = score * inner, inner
    return logit, slope


@triton.jit
def load_class_weights(class_weight, column, valid):
    if class_weight is None:
        return valid.to(tl.float32)
    else:
        return tl.load(class_weight + column, valid, 0.0)


@triton.jit
def first_largest(values, index, AXIS: tl.constexpr):
    """The largest value along an axis, and the least index that holds it."""
    best = tl.max(values, AXIS)
    return best, tl.min(tl.where(values == tl.expand_dims(best, AXIS), index, NO_CLASS), AXIS)


@triton.jit
def store_sums(sums, row, live, target_logit, shift, rest, logit_sum):
    tl.store(sums + row * 4, target_logit, live)
    tl.store(sums + row * 4 + 1, shift, live)
    tl.store(sums + row * 4 + 2, rest, live)
    tl.store(sums + row * 4 + 3, logit_sum, live)


@triton.jit
def load_four(table, row, live):
    """The fields of rows of `sums` or of `coefficients`."""
    at = table + row * 4
    return tl.load(at, live, 0.0), tl.load(at + 1, live, 0.0), tl.load(at + 2, live, 0.0), tl.load(at + 3, live, 0.0)


@triton.jit
def logit_slopes(sums, coefficients, row, live):
    """Returns shift, per_exp, at_target and per_weight, where the loss's derivative by logit c is

    per_weight * class_weight[c] + (at_target if c is the target else per_exp * exp(z[c] - shift)).
    """
    target_logit, shift, rest, _ = load_four(sums, row, live)
    d_logprob, d_lse, per_weight, z_loss = load_four(coefficients, row, live)
    own = exp(target_logit - shift)
    total = own + rest
    d_lse += 2 * z_loss * (shift + tl.log(total))
    return shift, (d_lse - d_logprob) / total, (d_logprob * rest + d_lse * own) / total, per_weight


@kernel(do_not_specialize=["rows"])
def _sums(
    scores, stride, target, class_weight, sums, predicted, rows, classes, inner, outer,
    SMOOTHED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = span(tl.program_id(0), ROWS)
    label = tl.load(target + row, row < rows, -1).to(tl.int32)
    scored = label >= 0  # the logits of an ignored token are never read
    target_logit = squash(tl.load(scores + row * stride + label, scored, 0.0).to(tl.float32), inner, outer)[0]
    shift = tl.maximum(target_logit, LOWEST)
    rest, logit_sum = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    best, best_class = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.int32)

    for start in range(0, classes, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        mask = scored[:, None] & (column < classes)
        logits = squash(load_tile(scores, stride, row, column, mask), inner, outer)[0]
        if SMOOTHED:
            logit_sum += tl.sum(logits * load_class_weights(class_weight, column, column < classes), 1)
        logits = tl.where(column < classes, logits, -float("inf"))
        if predicted is None:
            largest = tl.max(logits, 1)
        else:
            largest, largest_class = first_largest(logits, column[None, :], 1)
            best_class = tl.where(largest > best, largest_class, best_class)
            best = tl.maximum(best, largest)
        new_shift = tl.maximum(shift, largest)
        others = tl.where(column == label[:, None], 0.0, exp(logits - new_shift[:, None]))
        rest = rest * exp(shift - new_shift) + tl.sum(others, 1)
        shift = new_shift

    store_sums(sums, row, row < rows, target_logit, shift, rest, logit_sum)
    if predicted is not None:
        tl.store(predicted + row, best_class, row < rows)


@kernel(do_not_specialize=["upstream_stride", "rows", "first_class"], do_not_specialize_on_alignment=["upstream"])
def _gradient(
    scores, stride, gradient, gradient_stride, target, coefficients, sums, upstream, upstream_stride, class_weight,
    rows, width, first_class, inner, outer, SMOOTHED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_positions(rows, width, ROWS, COLUMNS)
    label = tl.load(target + row, row < rows, -1)
    scored = label >= 0
    shift, per_exp, at_target, per_weight = logit_slopes(sums, coefficients, row, scored)
    logits, slope = squash(load_tile(scores, stride, row, column, mask & scored[:, None]), inner, outer)
    is_target = column.to(tl.int32) == (label - first_class).to(tl.int32)[:, None]
    d_logits = tl.where(is_target, at_target[:, None], per_exp[:, None] * exp(logits - shift[:, None]))
    if SMOOTHED:
        d_logits += per_weight[:, None] * load_class_weights(class_weight, first_class + column, column < width)
    factor = tl.load(upstream + row * upstream_stride, scored, 0.0)
    store_tile(gradient, gradient_stride, row, column, d_logits * slope * factor[:, None], mask)
