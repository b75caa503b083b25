"""Per-token statistics: checks and the public functions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tigon.ops.cross_entropy import objective, targets
from tigon.ops.cross_entropy.collectives import ClassShard
from tigon.ops.cross_entropy.op import check_logits
from tigon.ops.linear_loss import op as linear_loss
from tigon.ops.linear_loss import vocab_parallel
from tigon.ops.linear_loss.ignored_tokens import tokens_to_keep
from tigon.ops.linear_loss.problem import check_head, make_problem
from tigon.ops.softmax.exact import log_softmax
from tigon.ops.token_stats import linear, sums
from tigon.ops.token_stats.logits import on_logits
from tigon.ops.token_stats.reference import STATS, TokenStats
from tigon.ops.token_stats.sums import Reduced, Request
from tigon.runtime.checks import check_integers, check_positive
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.indices import safe_indices
from tigon.runtime.modes import is_traced
from tigon.runtime.operator import Values
from tigon.runtime.sharding import any_dtensor, refuse_dtensors


def token_stats(
    logits: Tensor,
    target: Tensor,
    *,
    stats: Sequence[str] = ("entropy",),
    token_ids: Tensor | None = None,
    support: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: float = 1.0,
) -> TokenStats:
    """Each target's log-probability under `softcap(logits) / temperature`, with other statistics from the same pass.

    Args:
        logits: [..., classes], floats.
        target: [...], integers: each token's class, or `ignore_index`.
        stats: Any of "entropy", "logsumexp", "predicted", "mean_logit" and "log_sum_squared_probs".
        token_ids: [..., K], integers padded with -1: more classes whose log-probabilities are wanted.
        support: [..., S], integers padded with -1: the classes that a top-k or top-p sampler kept. Log-probabilities
            are then normalised over these and the target. The `stats` still cover all classes.
        ignore_index, softcap: As in `cross_entropy`.
        temperature: A positive divisor of the logits, applied last.

    Returns:
        A `TokenStats` of [...] tensors, and `token_logprobs` of [..., K]. They are fp32, or float64 for float64 logits,
        except that `predicted` is int64. `logprobs`, `token_logprobs`, `entropy` and `logsumexp` are differentiable.
    """
    check_logits(logits)
    _check(logits, target, stats, token_ids, support, ignore_index, softcap, temperature)
    refuse_dtensors(logits=logits, target=target, token_ids=token_ids, support=support)
    classes, kernels = logits.shape[-1], runs_kernels(logits)
    ids = _listed(targets.class_indices(target, classes, ignore_index, kernels), token_ids, support, classes)
    request = _request(ids, stats, support, 1.0, softcap, temperature, kernels)
    results = on_logits(logits, "predicted" in stats, *request)
    return _shaped(_stats(request, results, stats, token_ids, classes), target.shape, None)


def linear_token_stats(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    stats: Sequence[str] = ("entropy",),
    token_ids: Tensor | None = None,
    support: Tensor | None = None,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    memory_budget: int | None = None,
) -> TokenStats:
    """`token_stats` of `logit_scale * (hidden @ linear_weight.T + linear_bias)`, within a memory budget.

    Without `support`, `logprobs` has the bits of `linear_logprobs`, whatever else is asked for.

    Args:
        hidden: [..., hidden_size], floats.
        linear_weight: [classes, hidden_size], in the dtype of `hidden` unless autocast casts both. It may be a DTensor
            that is sharded by class.
        target: [...], integers: each token's class, or `ignore_index`.
        token_ids, support: [..., K] and [..., S], integers padded with -1, as in `token_stats`.
        linear_bias: [classes], floats.
        stats, ignore_index, softcap, temperature: As in `token_stats`.
        logit_scale, memory_budget: As in `linear_cross_entropy`.

    Returns:
        A `TokenStats` of [...] tensors, and `token_logprobs` of [..., K], as `token_stats` gives.
    """
    check_head(hidden, linear_weight, linear_bias, logit_scale, memory_budget)
    _check(hidden, target, stats, token_ids, support, ignore_index, softcap, temperature)
    predict = "predicted" in stats
    if token_ids is None and support is None and all(name == "predicted" for name in stats):  # no pass over the logits
        found = linear_loss.compute(
            hidden, linear_weight, target, linear_bias, logit_scale, softcap, memory_budget, ignore_index,
            temperature=temperature, with_stats=predict,
        )  # fmt: skip
        return TokenStats(0.0 - found.loss, predicted=found.predicted) if predict else TokenStats(0.0 - found)
    tensors = hidden, linear_weight, linear_bias, target, token_ids, support
    options: Values = stats, ignore_index, logit_scale, softcap, temperature, memory_budget
    if not any_dtensor(*tensors):
        return _on_head(*tensors, None, *options)
    from tigon.ops.token_stats import dtensor

    return dtensor.linear_token_stats(lambda *parts: _on_head(*parts, *options), *tensors)


def _on_head(
    hidden: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    token_ids: Tensor | None,
    support: Tensor | None,
    shard: ClassShard | None,
    stats: Sequence[str],
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
    temperature: float,
    memory_budget: int | None,
) -> TokenStats:
    """Computes the statistics on local tensors. With a `shard`, the head and its bias hold only this rank's classes."""
    classes = linear_weight.shape[0] if shard is None else shard.classes
    traced = is_traced(hidden, linear_weight, linear_bias) or hidden.is_meta
    indices = targets.class_indices(target, classes, ignore_index, runs_kernels(hidden))
    ids = _listed(indices, token_ids, support, classes)
    kept = None if traced else tokens_to_keep(ids[:, 0])
    if kept is not None:
        ids, hidden = ids[kept], hidden.reshape(len(ids), hidden.shape[-1]).index_select(0, kept)
    parameter, problem = make_problem(
        hidden, linear_weight, ids[:, 0].contiguous(), linear_bias, logit_scale, softcap, temperature, memory_budget
    )
    problem = problem._replace(coefficients=-problem.coefficients, raw=True)  # its loss is the log-probability
    if shard is not None:
        problem = vocab_parallel.for_shard(problem, shard)
    request = _request(ids, stats, support, logit_scale, softcap, temperature, problem.kernels)
    results = (linear.traced if traced else linear.Eager.apply)(parameter, "predicted" in stats, *request, *problem)
    return _shaped(_stats(request, results, stats, token_ids, classes), target.shape, kept)


def _check(
    scores: Tensor,
    target: Tensor,
    stats: Sequence[str],
    token_ids: Tensor | None,
    support: Tensor | None,
    ignore_index: int,
    softcap: float | None,
    temperature: float,
) -> None:
    objective.check_target(target, scores, ignore_index, softcap)
    check_positive("temperature", temperature)
    if not isinstance(stats, (tuple, list, set, frozenset)) or any(name not in STATS for name in stats):
        raise ValueError(f"stats is {stats!r}; expected a tuple of names from {list(STATS)}")
    for name, ids in (("token_ids", token_ids), ("support", support)):
        if ids is not None:
            check_integers(name, ids, scores)
            if ids.ndim == 0 or ids.shape[:-1] != target.shape:
                expected = f"target's {list(target.shape)} and one more axis, of ids"
                raise ValueError(f"{name} has shape {list(ids.shape)}; expected {expected}")


def _listed(indices: Tensor, token_ids: Tensor | None, support: Tensor | None, classes: int) -> Tensor:
    """Returns each token's ids to gather: its target, its `token_ids`, and its support's other classes, once each."""
    first = indices.unsqueeze(1)
    if token_ids is None and support is None:
        return first

    def safe(name: str, ids: Tensor) -> Tensor:  # an ignored token's may be anything
        ids = ids.reshape(first.shape[0], ids.shape[-1]).long().masked_fill(first < 0, -1)
        return safe_indices(name, ids, classes, -1, "padding").view(ids.shape)

    parts = [first] if token_ids is None else [first, safe("token_ids", token_ids)]
    if support is not None:
        members, _, repeats = sums.sort_with_repeats(safe("support", support))
        parts.append(members.masked_fill(repeats | (members == first), -1))
    return torch.cat(parts, 1)


def _request(
    ids: Tensor,
    stats: Sequence[str],
    support: Tensor | None,
    scale: float,
    softcap: float | None,
    temperature: float,
    kernels: bool,
) -> Request:
    return Request(
        ids, support is None, "entropy" in stats, "log_sum_squared_probs" in stats, "mean_logit" in stats,
        float(scale), None if softcap is None else float(softcap), float(temperature), kernels,
    )  # fmt: skip


def _stats(
    request: Request, results: Values, stats: Sequence[str], token_ids: Tensor | None, classes: int
) -> TokenStats:
    """Builds the `TokenStats` from an operator's results, and normalises over the support if there is one."""
    logprobs, of_ids, logsumexp, entropy, found_sums, picked, predicted = results
    if request.normalise and token_ids is None and predicted is None and not (request.logit_sum or request.squares):
        return TokenStats(logprobs, entropy, logsumexp if "logsumexp" in stats else None)
    absent, end = request.ids < 0, 1 + (0 if token_ids is None else token_ids.shape[-1])
    if not request.normalise:  # these are logits, and the support's follow the others
        members = torch.cat([of_ids[:, :1], of_ids[:, end:].masked_fill(absent[:, end:], -torch.inf)], 1)
        inside, top = log_softmax(members), members.detach().argmax(1, keepdim=True)
        # Take logits relative to the likeliest member. Its own difference is set to 0, or its gradient would cancel.
        ids = request.ids
        is_top = ids[:, :end] == torch.cat([ids[:, :1], ids[:, end:]], 1).gather(1, top)
        below = (of_ids[:, :end] - members.gather(1, top)).masked_fill(is_top, 0)
        of_ids = (below + inside.gather(1, top)).masked_fill(absent[:, :end], 0)
        logprobs = of_ids[:, 0]
    squared = sums.log_sum_squared_probs(Reduced(found_sums, picked)) if request.squares else None
    return TokenStats(
        logprobs,
        entropy,
        logsumexp if "logsumexp" in stats else None,
        None if predicted is None else predicted.masked_fill(absent[:, 0], -1),
        (found_sums[:, 4] / classes).masked_fill(absent[:, 0], 0) if request.logit_sum else None,
        None if squared is None else squared.masked_fill(absent[:, 0], 0),
        None if token_ids is None else of_ids[:, 1:end],
    )


def _shaped(found: TokenStats, shape: torch.Size, kept: Tensor | None) -> TokenStats:
    """Puts the dropped tokens back, and gives every result the caller's `shape`."""

    def shaped(values: Tensor) -> Tensor:
        if kept is not None:
            nothing = values.new_full((shape.numel(), *values.shape[1:]), 0 if values.is_floating_point() else -1)
            values = nothing.index_copy(0, kept, values)
        return values.contiguous() if len(shape) == 1 else values.contiguous().view((*shape, *values.shape[1:]))

    return TokenStats(shaped(found.logprobs), *[None if values is None else shaped(values) for values in found[1:]])
