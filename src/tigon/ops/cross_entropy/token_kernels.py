"""Per-token kernels that run before and after the pass over the logits. `objective.py` has the formulas."""

import triton
import triton.language as tl
from torch import Tensor

from tigon.ops.cross_entropy.triton_utils import load_four, log_total
from tigon.runtime.device import Limits, limits
from tigon.runtime.launch import kernel
from tigon.runtime.replay import replayed
from tigon.runtime.sizes import ceil_div, warps_for
from tigon.runtime.triton_utils import span

_STEPS_ALONE = 16  # up to this many blocks, one program sums the losses faster than two launches would


def token_block(device: Limits) -> tuple[int, int]:
    """Returns the tokens and the warps of a block."""
    tokens = min(device.max_block // 4, 1024)
    return tokens, warps_for(tokens, 2, device)


def prepare_targets(
    target: Tensor, weight: Tensor | None, classes: int, ignore_index: int, mean: bool, label_smoothing: float,
    z_loss: float, indices: Tensor, coefficients: Tensor | None, count: Tensor, valid: Tensor,
) -> None:  # fmt: skip
    """Writes `indices`, `coefficients` and the `count` of scored tokens, from a contiguous `target`.

    If a target is out of bounds, `valid` gets 0 and the index is clamped, so that later kernels can still use it.
    """
    tokens, device = target.numel(), limits(target.device)
    rows, warps = token_block(device)
    weight_sum = weight.sum() if weight is not None and label_smoothing else None
    tigon_prepare_targets[(min(max(ceil_div(tokens, rows), 1), device.processors),)](
        target, weight, weight_sum, indices, coefficients, count, valid, tokens, classes, ignore_index,
        label_smoothing - 1, -label_smoothing / classes, z_loss, mean, rows, num_warps=warps,
    )  # fmt: skip


def write_loss(sums: Tensor, coefficients: Tensor, target: Tensor, summed: bool, loss: Tensor) -> None:
    """Computes `objective.loss_from` into `loss`. The float tensors are contiguous and fp32."""
    tokens, device = target.shape[0], limits(target.device)
    rows, warps = token_block(device)
    programs = min(max(ceil_div(tokens, rows * _STEPS_ALONE if summed else rows), 1), device.processors)
    out = loss.new_empty(programs) if summed and programs > 1 else loss
    tigon_token_losses[(programs,)](sums, coefficients, target, out, tokens, summed, rows, num_warps=warps)
    if out is not loss:
        loss.copy_(out.sum())


@replayed
def loss_from(sums: Tensor, coefficients: Tensor, target: Tensor, summed: bool) -> Tensor:
    loss = sums.new_empty(() if summed else target.shape)
    write_loss(sums, coefficients, target, summed, loss)
    return loss


@triton.jit
def _load_targets(target, weight, row, tokens, classes, ignore_index):
    """Returns each token's clamped index, its weight in a mean, and whether its target was out of bounds."""
    given = tl.load(target + row, row < tokens, 0).to(tl.int64)
    scored = (row < tokens) & (given != ignore_index)
    safe = tl.minimum(tl.maximum(given, 0), classes - 1)
    mass = scored.to(tl.float32)
    if weight is not None:
        mass = tl.load(weight + safe, scored, 0.0)
    return tl.where(scored, safe, -1), mass, scored & (safe != given)


@kernel(do_not_specialize=["tokens", "classes", "ignore_index"], do_not_specialize_on_alignment=["target", "weight"])
def tigon_prepare_targets(
    target, weight, weight_sum, indices, coefficients, count, valid, tokens, classes, ignore_index,
    per_logprob, per_logit, z_loss, MEAN: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A mean needs totals over all tokens. Each program computes them itself, in one order, so none has to wait."""
    blocks, first = tl.cdiv(tokens, ROWS), tl.program_id(0) == 0
    counts, faults = tl.zeros((ROWS,), tl.int32), tl.zeros((ROWS,), tl.int32)
    masses = tl.zeros((ROWS,), tl.float32)
    for block in range(blocks if MEAN else tl.where(first, blocks, 0)):
        index, mass, wrong = _load_targets(target, weight, span(block, ROWS), tokens, classes, ignore_index)
        counts += (index >= 0).to(tl.int32)
        faults |= wrong.to(tl.int32)
        masses += mass
    scored_tokens = tl.sum(counts)
    tl.store(count, scored_tokens.to(tl.int64), first)
    tl.store(valid, 1 - tl.max(faults), first)

    by_mass, by_count = 1.0, 1.0
    if MEAN:
        total = tl.sum(masses)
        by_mass = tl.div_rn(1.0, tl.where(total == 0, 1.0, total))
        by_count = tl.div_rn(1.0, tl.maximum(scored_tokens, 1).to(tl.float32))
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        row = span(block, ROWS)
        index, mass, _ = _load_targets(target, weight, row, tokens, classes, ignore_index)
        tl.store(indices + row, index, row < tokens)
        if coefficients is not None:
            scored, at = (index >= 0).to(tl.float32), coefficients + row * 4
            c = scored * (per_logit * by_mass)
            tl.store(at, mass * (per_logprob * by_mass), row < tokens)
            tl.store(at + 1, -c * (classes if weight_sum is None else tl.load(weight_sum)), row < tokens)
            tl.store(at + 2, c, row < tokens)
            tl.store(at + 3, scored * (z_loss * by_count), row < tokens)


@kernel(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["target"])
def tigon_token_losses(sums, coefficients, target, out, tokens, SUMMED: tl.constexpr, ROWS: tl.constexpr):
    """`out` gets each token's loss, or each program's sum of them."""
    total = tl.zeros((ROWS,), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0)):
        row = span(block, ROWS)
        scored = tl.load(target + row, row < tokens, -1) >= 0  # an ignored token's sums may hold anything
        target_logit, shift, rest, logit_sum = load_four(sums, row, scored)
        a, b, c, q = load_four(coefficients, row, scored)
        own = target_logit - shift
        log_sum = log_total(own, rest)
        lse = shift + log_sum
        losses = tl.where(scored, a * (own - log_sum) + (b + q * lse) * lse + c * logit_sum, 0.0)
        if SUMMED:
            total += losses
        else:
            tl.store(out + row, losses, row < tokens)
    if SUMMED:
        tl.store(out + tl.program_id(0), tl.sum(total))
