"""Helpers for the kernels of every loss over classes. `objective.py` defines `sums` and `coefficients`."""

from typing import NamedTuple

import triton
import triton.language as tl

from tigon.runtime.device import Limits
from tigon.runtime.sizes import row_tile, warps_for
from tigon.runtime.triton_utils import exp, tanh

NO_CLASS = tl.constexpr(2**31 - 1)


class Softcap(NamedTuple):
    """The logit scale, softcap and temperature, combined into the two constants that a kernel takes.

    A raw score u (the head's output) becomes the logit `outer * tanh(inner * u)`. Without a softcap, `outer` is None
    and the logit is `inner * u`. If `inner` is None too, the logit is u.
    """

    inner: float | None
    outer: float | None

    @classmethod
    def of(cls, softcap: float | None, scale: float = 1.0, temperature: float = 1.0) -> "Softcap":
        if softcap is not None:
            return cls(scale / softcap, softcap / temperature)
        return cls(None if scale == temperature else scale / temperature, None)

    @property
    def may_fuse(self) -> bool:
        """Whether the compiler may form fused multiply-adds.

        The shift is a rounded `inner * u`. An FMA would subtract it from the unrounded product, and without a softcap
        that difference has no bound.
        """
        return self.inner is None or self.outer is not None


def tile_settings(classes: int, device: Limits) -> tuple[int, int, int]:
    """Returns the rows, columns and warps of a tile of logits."""
    elements = min(16 * device.max_block, 4096) * device.tile_growth
    return *row_tile(classes, elements, min(elements, device.max_block)), warps_for(elements, 32, device)


@triton.jit
def apply_softcap(score, inner, outer):
    """Returns the logit, and its derivative with respect to the score (its "slope")."""
    logit, slope = score, 1.0
    if outer is not None:
        tanh_x = tanh(score * inner)
        logit, slope = tanh_x * outer, (1 - tanh_x * tanh_x) * (inner * outer)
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
    """Returns the maximum along an axis, and the smallest `index` that holds it."""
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
    """Loads the four columns of `sums` or of `coefficients` for these rows."""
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


@triton.jit
def log_total(own, rest):
    """Returns `log(exp(own) + rest)`, accurate for a tiny `rest`. Either `own` is 0, or `rest` is about 1 or more."""
    excess = exp(own) - 1 + rest
    total = 1 + excess
    return tl.log(total) + (excess - (total - 1)) / tl.maximum(total, 0.5)  # the second term undoes total's rounding


@triton.jit
def excess_with_top(excess, shrink, powers, block, largest, shift):
    """Adds a block that may hold a new maximum to a softmax's running denominator, and returns the new `excess`.

    The denominator is kept as `excess = sum(exp(logit - shift)) - 1`, which starts at -1. Leaving out the maximum's
    term of 1 preserves the small terms of a confident row.

    `powers` are the block's exponentials under the new shift, `block` is their sum, and `largest` is the block's
    maximum logit. `shift` is the previous maximum, and `shrink` rescales the old terms to the new one.
    """
    small = tl.sum(tl.where(powers < 1, powers, 0.0), 1)
    ones = tl.floor(block - small + 0.5)
    return tl.where(largest > shift, tl.fma(excess, shrink, shrink) + (ones - 1), excess + ones) + small


@triton.jit
def add_to_excess(excess, shrink, powers, largest, shift):
    """`excess_with_top`, with a fast path for blocks below the maximum so far, as most of a long row's are."""
    block = tl.sum(powers, 1)
    more = excess + block
    if tl.max((largest >= shift).to(tl.int32), 0) > 0:
        more = excess_with_top(excess, shrink, powers, block, largest, shift)
    return more
