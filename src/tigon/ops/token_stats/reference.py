"""Per-token statistics in plain PyTorch, with all logits in memory. `exact` keeps confident tokens accurate."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.ops.cross_entropy.reference import cap
from tigon.ops.linear_loss.reference import head_logits
from tigon.ops.softmax.exact import log_softmax
from tigon.runtime.precision import widen


class TokenStats(NamedTuple):
    """What `token_stats` returns: fp32 [...] tensors, and None for what was not asked for. An ignored token gives 0."""

    logprobs: Tensor  # of the targets
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
    predicted: Tensor | None = None  # int64: the argmax, or -1 for an ignored token
    mean_logit: Tensor | None = None  # has no gradient
    log_sum_squared_probs: Tensor | None = None  # has no gradient
    token_logprobs: Tensor | None = None  # [..., K]: of `token_ids`, and 0 at their padding


STATS = TokenStats._fields[1:-1]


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
    exact: bool = False,
) -> TokenStats:
    scored = target != ignore_index
    logits = cap(widen(logits).where(scored[..., None], 0), softcap)
    logits = logits if temperature == 1 else logits / temperature
    label = target.long().where(scored, 0)[..., None]
    whole = sampled = log_softmax(logits) if exact else logits.log_softmax(-1)
    if support is not None:
        members = torch.cat([label, support.long().where(scored[..., None] & (support >= 0), label)], -1)
        inside = torch.zeros_like(logits, dtype=torch.bool).scatter(-1, members, True)
        sampled = logits - logits.where(inside, -torch.inf).logsumexp(-1, keepdim=True)
        sampled = log_softmax(logits.where(inside, -torch.inf)).where(inside, sampled) if exact else sampled
    formulas = {
        "entropy": lambda: -(whole.exp() * whole.masked_fill(whole.isneginf(), 0)).sum(-1).where(scored, 0),
        "logsumexp": lambda: logits.logsumexp(-1).where(scored, 0),
        "predicted": lambda: logits.argmax(-1).where(scored, -1),
        "mean_logit": lambda: logits.detach().mean(-1).where(scored, 0),
        "log_sum_squared_probs": lambda: _log_sum_squares(whole.detach(), exact).where(scored, 0),
    }
    found = {name: formulas[name]() for name in stats}
    if token_ids is not None:
        listed = scored[..., None] & (token_ids >= 0)
        found["token_logprobs"] = sampled.gather(-1, token_ids.long().where(listed, 0)).where(listed, 0)
    return TokenStats(sampled.gather(-1, label)[..., 0].where(scored, 0), **found)


def _log_sum_squares(logprobs: Tensor, exact: bool) -> Tensor:
    return 2 * logprobs.amax(-1) - log_softmax(2 * logprobs).amax(-1) if exact else (2 * logprobs).logsumexp(-1)


def linear_token_stats(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    memory_budget: int | None = None,
    **options: Any,
) -> TokenStats:
    return token_stats(head_logits(hidden, linear_weight, linear_bias, logit_scale), target, **options)
