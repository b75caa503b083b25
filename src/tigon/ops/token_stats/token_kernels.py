"""The per-token steps of `sums.py`, each as one kernel. All tensors but the upstream gradients are contiguous."""

import torch
import triton
import triton.language as tl

from tigon.ops.cross_entropy.token_kernels import token_block
from tigon.ops.cross_entropy.triton_utils import Softcap, log_total
from tigon.ops.token_stats.kernels import FIELDS, VANISHED
from tigon.ops.token_stats.sums import Outputs, Reduced, Request, Slopes
from tigon.runtime.device import limits
from tigon.runtime.launch import kernel
from tigon.runtime.sizes import ceil_div
from tigon.runtime.triton_utils import LOWEST, exp, load_or, span


def start(found: Reduced) -> None:
    """Fills `found` with the values of `Reduced.initial`."""
    tokens, listed = found.picked.shape
    entries, warps = token_block(limits(found.sums.device))
    tigon_token_stats_start[(ceil_div(tokens * listed, entries),)](*found, tokens, listed, entries, num_warps=warps)


def write_outputs(request: Request, found: Reduced, outputs: Outputs) -> None:
    tokens, listed = request.ids.shape
    entries, warps = token_block(limits(found.sums.device))
    tigon_token_stats_outputs[(ceil_div(tokens * listed, entries),)](
        request.ids, *found, *outputs, tokens, listed, request.normalise, entries, num_warps=warps
    )


def target_slopes(request: Request, found: Reduced, upstream: Outputs) -> Slopes:
    """Computes `sums.slopes` for the case that the targets are the only ids, and `of_ids` has no gradient."""
    tokens, given = request.ids.shape[0], (upstream.logprobs, upstream.logsumexp, upstream.entropy)
    slopes = Slopes(found.sums.new_empty(tokens, 3), request.ids, torch.empty_like(found.picked), request.ids)
    rows, warps = token_block(limits(found.sums.device))
    tigon_token_stats_slopes[(ceil_div(tokens, rows),)](
        request.ids, *found, *given, *[0 if x is None else x.stride(0) for x in given], slopes.line, slopes.at_ids,
        tokens, *Softcap.of(request.softcap, request.scale, request.temperature), rows, num_warps=warps,
    )  # fmt: skip
    return slopes


@triton.jit
def _load_token(sums, picked, row, listed, scored):
    """Returns the shift, the target's t, `rest`, and the mean of t under the softmax."""
    at = sums + row * FIELDS
    shift, rest, moment = tl.load(at, scored, 0.0), tl.load(at + 1, scored, 0.0), tl.load(at + 2, scored, 0.0)
    return shift, tl.load(picked + row * listed, scored, 0.0) - shift, rest, moment / (1 + rest)


@kernel(do_not_specialize=["tokens", "listed"])
def tigon_token_stats_start(sums, picked, tokens, listed, ENTRIES: tl.constexpr):
    entry = span(tl.program_id(0), ENTRIES)
    tl.store(picked + entry, 0.0, entry // listed < tokens)
    for field in tl.static_range(FIELDS):
        tl.store(sums + entry * FIELDS + field, LOWEST if field == 0 else -1.0 if field % 2 else 0.0, entry < tokens)


@kernel(do_not_specialize=["tokens", "listed"])
def tigon_token_stats_outputs(
    ids, sums, picked, logprobs, of_ids, logsumexp, entropy, tokens, listed,
    NORMALISE: tl.constexpr, ENTRIES: tl.constexpr,
):  # fmt: skip
    """Each lane handles one id. A target's lane also writes its token's other results."""
    entry = span(tl.program_id(0), ENTRIES)
    row = entry // listed
    live = row < tokens
    present, is_target = tl.load(ids + entry, live, -1) >= 0, live & (entry == row * listed)
    shift, _, rest, mean_t = _load_token(sums, picked, row, listed, present)
    log_sum, logit = log_total(tl.zeros_like(rest), rest), tl.load(picked + entry, present, 0.0)
    logprob = tl.where(present, logit - shift - log_sum, 0.0)
    tl.store(of_ids + entry, logprob if NORMALISE else logit, live)
    tl.store(logprobs + row, logprob, is_target)
    tl.store(logsumexp + row, tl.where(present, shift + log_sum, 0.0), is_target)
    if entropy is not None:
        tl.store(entropy + row, tl.where(present, log_sum - mean_t, 0.0), is_target)


@kernel(
    do_not_specialize=["logprobs_stride", "logsumexp_stride", "entropy_stride", "tokens"],
    do_not_specialize_on_alignment=["d_logprobs", "d_logsumexp", "d_entropy"],
)
def tigon_token_stats_slopes(
    ids, sums, picked, d_logprobs, d_logsumexp, d_entropy, logprobs_stride, logsumexp_stride, entropy_stride,
    line, at_ids, tokens, inner, outer, ROWS: tl.constexpr,
):  # fmt: skip
    row = span(tl.program_id(0), ROWS)
    live, zero = row < tokens, tl.zeros((ROWS,), tl.float32)
    scored = tl.load(ids + row, live, -1) >= 0  # an ignored token's upstream gradient may be infinite
    shift, t, rest, mean_t = _load_token(sums, picked, row, 1, scored)
    direct = load_or(zero, d_logprobs, row * logprobs_stride, scored)
    constant = load_or(zero, d_logsumexp, row * logsumexp_stride, scored)
    linear = -load_or(zero, d_entropy, row * entropy_stride, scored)
    if d_entropy is not None:
        constant -= linear * mean_t
    own, total = exp(t), 1 + rest
    at_target = ((constant + linear * tl.maximum(t, VANISHED)) * own + direct * (rest + (1 - own))) / total
    if outer is not None:
        tanh_x = tl.load(picked + row, scored, 0.0) / outer
        at_target *= tl.maximum(1 - tanh_x * tanh_x, 0.0) * (inner * outer)
    elif inner is not None:
        at_target *= inner
    tl.store(at_ids + row, at_target, live)
    tl.store(line + row * 3, shift, live)
    tl.store(line + row * 3 + 1, (constant - direct) / total, live)
    tl.store(line + row * 3 + 2, linear / total, live)
