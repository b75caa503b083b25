"""Cross entropy as a function of a few numbers per token, shared by the losses on logits and on a linear head.

Kernels reduce a token's logits z, with target y, to a row of `sums`:

    target_logit = z[y]
    shift        = any number near enough to the largest logit that no exponential overflows
    rest         = sum over c != y of exp(z[c] - shift)
    logit_sum    = sum over c of class_weight[c] * z[c]      (under label smoothing; else 0)

The target stays out of `rest`, so that a confident token keeps its small loss and gradient. A row of `coefficients` (a,
b, c, q) then defines the token's loss:

    lse     = shift + log(exp(target_logit - shift) + rest)
    logprob = target_logit - lse
    loss    = a * logprob + b * lse + c * logit_sum + q * lse ** 2

Class weights, label smoothing, z-loss, a mean's denominator and ignored tokens all end up in these four, so the kernels
need no case for any of them. A token is "scored" unless it is ignored.
"""

import torch
from torch import Tensor

from tigon.ops.cross_entropy.reference import CrossEntropyStats
from tigon.runtime.checks import (
    check_choice,
    check_floats,
    check_integer,
    check_integers,
    check_number,
    check_positive,
    check_shape,
)
from tigon.runtime.indices import safe_indices

REDUCTIONS = ("mean", "sum", "none")


def check_target(target: Tensor, scores: Tensor, ignore_index: int, softcap: float | None) -> None:
    """Checks the targets against `scores`, which are the logits or the hidden states."""
    check_integers("target", target, scores)
    check_shape("target", target, scores.shape[:-1], "one class index a token")
    check_integer("ignore_index", ignore_index)
    if softcap is not None:
        check_positive("softcap", softcap)


def check_options(
    scores: Tensor, classes: int, weight: Tensor | None, reduction: str, label_smoothing: float, z_loss: float
) -> None:
    if weight is not None:
        check_floats("weight", weight, scores)
        check_shape("weight", weight, (classes,), "one number a class")
        if weight.requires_grad and torch.is_grad_enabled():
            raise ValueError("weight requires a gradient; expected constant class weights, so detach it")
    check_choice("reduction", reduction, REDUCTIONS)
    check_number("label_smoothing", label_smoothing, 0, 1)
    check_number("z_loss", z_loss, least=0)


def class_indices(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Returns the checked targets as int64 [tokens], with -1 where ignored."""
    return safe_indices("target", target, classes, ignore_index, "ignore_index")


def coefficients_for(
    target: Tensor,
    classes: int,
    weight: Tensor | None,
    reduction: str,
    label_smoothing: float,
    z_loss: float,
    dtype: torch.dtype,
) -> Tensor:
    """Returns the [tokens, 4] coefficients. A mean divides by the targets' total weight, but z-loss by their count."""
    scored = (target >= 0).to(dtype)
    mass = scored if weight is None else weight[target] * scored
    total = torch.ones((), dtype=dtype, device=target.device)
    if reduction == "mean":
        total = mass.sum()
        total = total.masked_fill(total == 0, 1)
    a = mass * ((label_smoothing - 1) / total)
    b = c = q = torch.zeros_like(a)
    if label_smoothing:  # the sum over classes of weight * -logprob is sum(weight) * lse - logit_sum
        c = scored * (-label_smoothing / classes / total)
        b = c * -(classes if weight is None else weight.sum())
    if z_loss:
        q = scored * (z_loss / scored.sum().clamp(min=1) if reduction == "mean" else z_loss)
    return torch.stack((a, b, c, q), 1)


def by_probability(coefficients: Tensor, sums: Tensor) -> Tensor:
    """Scales each token's coefficients by its target's probability, which thereby gets no gradient."""
    scaled = coefficients * _logprob_and_lse(sums)[0].exp_()[:, None]
    return scaled.masked_fill_(coefficients == 0, 0)  # an ignored token's sums may hold anything


def loss_from(sums: Tensor, coefficients: Tensor, target: Tensor, summed: bool) -> Tensor:
    """Evaluates the formula above for each token, or with `summed` its sum over the tokens."""
    logprob, lse = _logprob_and_lse(sums)
    a, b, c, q = coefficients.unbind(1)
    losses = (a * logprob).addcmul_(b.addcmul(q, lse), lse).addcmul_(c, sums[:, 3]).masked_fill_(target < 0, 0)
    return losses.sum() if summed else losses


def result(
    loss: Tensor,
    sums: Tensor,
    predicted: Tensor | None,
    coefficients: Tensor,
    target: Tensor,
    shape: torch.Size,
    summed: bool,
) -> Tensor | CrossEntropyStats:
    """Builds the public result in the caller's `shape`: the loss, or a `CrossEntropyStats` if `predicted` is given."""
    loss = loss if summed else loss.view(shape)
    if predicted is None:
        return loss
    scored, z_loss, lse = target >= 0, coefficients[:, 3], _logprob_and_lse(sums)[1]
    z_terms = (z_loss * lse * lse).where(z_loss != 0, 0)
    accuracy = (scored & (predicted == target)).sum().to(sums.dtype) / scored.sum().clamp(min=1)
    z_term = z_terms.sum() if summed else z_terms.view(shape)
    return CrossEntropyStats(loss, z_term, accuracy, predicted.where(scored, -1).view(shape))


def _logprob_and_lse(sums: Tensor) -> tuple[Tensor, Tensor]:
    target_logit, shift, rest, _ = sums.unbind(1)
    own = target_logit - shift
    # Either the shift is the target's logit, or `rest` is at least 1: this sum never cancels.
    log_total = own.expm1().add_(rest).log1p_()
    return own - log_total, shift + log_total
