"""Cross entropy in plain PyTorch. With `exact`, a confident token keeps its small loss and gradient."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy as _torch_cross_entropy  # bound now: callers may monkeypatch it
from torch.nn.functional import nll_loss

from tigon.ops.softmax.exact import log_softmax
from tigon.runtime.precision import widen


class CrossEntropyStats(NamedTuple):
    """What `cross_entropy_stats` returns. Only `loss` has a gradient."""

    loss: Tensor  # fp32, a scalar or [...] by the reduction; includes the z-loss term
    z_loss: Tensor  # that term alone, in the shape of `loss`
    accuracy: Tensor  # a scalar: the fraction of scored tokens whose largest logit is the target's
    predicted: Tensor  # int64 [...]: each token's argmax, or -1 if the token is ignored


def cross_entropy_stats(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    scale_by_probability: bool = False,
    exact: bool = False,
) -> CrossEntropyStats:
    loss, z_term, logits, scored = _terms(
        logits, target, weight, ignore_index, reduction, label_smoothing, z_loss, softcap, scale_by_probability, exact
    )
    predicted = logits.argmax(-1).where(scored, -1)
    accuracy = (scored & (predicted == target)).sum().to(loss.dtype) / scored.sum().clamp(min=1)
    return CrossEntropyStats(loss, z_term.detach(), accuracy, predicted)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    scale_by_probability: bool = False,
    exact: bool = False,
) -> Tensor:
    return _terms(
        logits, target, weight, ignore_index, reduction, label_smoothing, z_loss, softcap, scale_by_probability, exact
    )[0]


def cap(logits: Tensor, softcap: float | None) -> Tensor:
    """Applies the softcap, if there is one."""
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def _terms(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
    scale_by_probability: bool,
    exact: bool,
) -> tuple[Tensor, ...]:
    """Returns the loss, its z-loss term, the softcapped logits, and the mask of scored tokens."""
    logits, target = cap(widen(logits), softcap), target.long()
    scored = target != ignore_index
    weight = None if weight is None else weight.to(logits.dtype)
    if exact:
        losses = _exact_losses(logits, target, weight, ignore_index, label_smoothing)
    else:
        losses = _torch_cross_entropy(
            logits.reshape(-1, logits.shape[-1]),
            target.reshape(-1),
            weight,
            ignore_index=ignore_index,
            reduction="none",
            label_smoothing=label_smoothing,
        ).view(target.shape)
    z_terms = (z_loss * logits.logsumexp(-1).square()).where(scored, 0) if z_loss else torch.zeros_like(losses)
    if scale_by_probability:
        probability = logits.detach().log_softmax(-1).gather(-1, target.where(scored, 0)[..., None])[..., 0].exp()
        losses, z_terms = losses * probability, z_terms * probability
    if reduction == "none":
        return losses + z_terms, z_terms, logits, scored
    loss, z_term = losses.sum(), z_terms.sum()
    if reduction == "mean":
        count = scored.sum()
        mass = count if weight is None else (weight[target.where(scored, 0)] * scored).sum()
        loss, z_term = loss / mass.where(mass != 0, 1), z_term / count.clamp(min=1)
    return loss + z_term, z_term, logits, scored


def _exact_losses(logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float) -> Tensor:
    logprobs, flat = log_softmax(logits.reshape(-1, logits.shape[-1])), target.reshape(-1)
    losses = nll_loss(logprobs, flat, weight, ignore_index=ignore_index, reduction="none")
    if smoothing:
        spread = (logprobs if weight is None else logprobs * weight).mean(-1).where(flat != ignore_index, 0)
        losses = (1 - smoothing) * losses - smoothing * spread
    return losses.view(target.shape)
