"""Preference losses over each sequence's summed log-probability. Numbers in comments are arXiv papers."""

import math
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tigon.losses.common import checked_constant, checked_counts, checked_scalar, log1mexp, mean
from tigon.runtime.checks import check_choice, check_flag, check_floats, check_number, check_positive, check_shape
from tigon.runtime.precision import widen

DPOKind = Literal[
    "sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "apo_zero", "apo_down",
    "discopop",
]  # fmt: skip
KINDS = get_args(DPOKind)

_PER_SEQUENCE = "one number a sequence"
_LEAST_COMPLEMENT = 1e-20  # a floor under 1 - p, since the slope of the log-odds is its reciprocal


class PreferenceLoss(NamedTuple):
    """What `dpo_loss`, `cpo_loss` and `simpo_loss` return. Only the scalar `loss` has a gradient."""

    loss: Tensor
    chosen_rewards: Tensor  # [pairs], as are the next three
    rejected_rewards: Tensor
    chosen_logprobs: Tensor  # summed or averaged over the tokens, as in the rewards
    rejected_logprobs: Tensor
    nll_loss: Tensor | None  # the mean over the chosen tokens, before `nll_weight`; None in DPO without lengths


class ORPOLoss(NamedTuple):
    """What `orpo_loss` returns: the fields of `PreferenceLoss`, and two more scalars without a gradient."""

    loss: Tensor
    chosen_rewards: Tensor
    rejected_rewards: Tensor
    chosen_logprobs: Tensor
    rejected_logprobs: Tensor
    nll_loss: Tensor | None
    log_odds_ratio: Tensor  # the mean of logsigmoid(log(chosen odds / rejected odds))
    log_odds_chosen: Tensor  # the mean of log(chosen odds / rejected odds)


class KTOLoss(NamedTuple):
    """What `kto_loss` returns. Only the scalar `loss` has a gradient, and the others are [sequences]."""

    loss: Tensor
    rewards: Tensor
    logprobs: Tensor  # summed or averaged over the tokens, as in the rewards


class _Side(NamedTuple):
    """The chosen or the rejected sequences, after their checks. `lengths_name` is for error messages."""

    sums: Tensor
    lengths: Tensor | None
    lengths_name: str

    def needed_lengths(self) -> Tensor:
        if self.lengths is None:
            raise ValueError(f"{self.lengths_name} is None; expected a tensor, since this loss averages over tokens")
        return self.lengths

    def per_token(self, x: Tensor) -> Tensor:
        return x / self.needed_lengths().clamp(min=1)

    def logprobs(self, average: bool) -> Tensor:
        check_flag("average", average)
        return self.per_token(self.sums) if average else self.sums

    def log_ratios(self, name: str, reference: Tensor | None, average: bool) -> Tensor:
        sums = (
            self.sums if reference is None else self.sums - checked_constant(name, reference, self.sums, _PER_SEQUENCE)
        )
        return self.per_token(sums) if average else sums


def dpo_loss(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor | None,
    ref_rejected: Tensor | None,
    *,
    kind: DPOKind = "sigmoid",
    beta: float = 0.1,
    label_smoothing: float | None = None,
    discopop_tau: float = 0.05,
    nll_weight: float = 0.0,
    average: bool = False,
    chosen_lengths: Tensor | None = None,
    rejected_lengths: Tensor | None = None,
) -> PreferenceLoss:
    """Direct preference optimisation (arXiv 2305.18290) and its variants.

    Args:
        chosen, rejected: [pairs], floats: the policy's log-probability of each sequence, summed over its tokens.
        ref_chosen, ref_rejected: [pairs], floats: the reference model's. With both None, the loss is reference-free.
        kind: "sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "apo_zero",
            "apo_down" or "discopop".
        beta: Multiplies the log-ratios to the reference, which gives the rewards.
        label_smoothing: Only for "exo_pair", where it defaults to 1e-3, and "robust", where it defaults to 0.
        discopop_tau: The temperature of the gate in "discopop".
        nll_weight: Adds this times the chosen tokens' mean cross entropy. It needs the lengths.
        average: Divides each sum by its length.
        chosen_lengths, rejected_lengths: [pairs], any dtype: the tokens in each sum. With them, "ipo" averages.

    Returns:
        A `PreferenceLoss` in fp32: a scalar loss, and [pairs] rewards and log-probabilities.
    """
    good, bad = _pair(chosen, rejected, chosen_lengths, rejected_lengths, beta)
    check_choice("kind", kind, KINDS)
    if label_smoothing is None:
        label_smoothing = 1e-3 if kind == "exo_pair" else 0.0
    _check_smoothing(kind, label_smoothing)
    check_positive("discopop_tau", discopop_tau)
    if (ref_chosen is None) != (ref_rejected is None):
        missing = "ref_chosen" if ref_chosen is None else "ref_rejected"
        raise ValueError(f"{missing} is None; expected a tensor, since the other reference is one")
    won = beta * good.log_ratios("ref_chosen", ref_chosen, average)
    lost = beta * bad.log_ratios("ref_rejected", ref_rejected, average)
    margin = won - lost
    if kind == "ipo" and not average and (chosen_lengths is not None or rejected_lengths is not None):
        margin = good.per_token(won) - bad.per_token(lost)  # TRL reports that IPO's authors averaged too

    if kind == "sigmoid":  # 2305.18290
        losses = -logsigmoid(margin)
    elif kind == "hinge":  # 2305.10425
        losses = (1 - margin).relu()
    elif kind == "ipo":  # 2310.12036
        losses = ((margin - 0.5) / beta).square()
    elif kind == "exo_pair":  # 2402.00856: KL(the model's preference || the smoothed label)
        agree, differ = logsigmoid(margin), logsigmoid(-margin)
        losses = agree.exp() * (agree - math.log1p(-label_smoothing))
        losses = losses + differ.exp() * (differ - math.log(label_smoothing))
    elif kind == "nca_pair":  # 2402.05369
        losses = -logsigmoid(won) - (logsigmoid(-won) + logsigmoid(-lost)) / 2
    elif kind == "robust":  # 2403.00409: unbiased where that share of the labels is flipped
        losses = _logistic(margin, -label_smoothing / (1 - 2 * label_smoothing))
    elif kind == "bco_pair":  # 2404.04656
        losses = -logsigmoid(won) - logsigmoid(-lost)
    elif kind == "sppo_hard":  # 2405.00675
        losses = ((won - 0.5) / beta).square() + ((lost + 0.5) / beta).square()
    elif kind == "apo_zero":  # 2408.06266
        losses = (-won).sigmoid() + lost.sigmoid()
    elif kind == "apo_down":  # 2408.06266
        losses = won.sigmoid() + (-margin).sigmoid()
    else:  # DiscoPOP, 2406.08414. The gate joins exp(-margin) in the exponent, where it stops an overflow.
        gate = margin / discopop_tau
        losses = (logsigmoid(gate) - margin).exp() - (-gate).sigmoid() * logsigmoid(margin)
    return _result(mean(losses), good, nll_weight, won, lost, good.logprobs(average), bad.logprobs(average))


def cpo_loss(
    chosen: Tensor,
    rejected: Tensor,
    *,
    chosen_lengths: Tensor | None = None,
    rejected_lengths: Tensor | None = None,
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    nll_weight: float = 1.0,
    average: bool = False,
) -> PreferenceLoss:
    """Contrastive preference optimisation (arXiv 2401.08417).

    Args:
        chosen, rejected: [pairs], floats: the policy's log-probability of each sequence, summed over its tokens.
        chosen_lengths, rejected_lengths: [pairs], any dtype: the tokens in each sum. With them the NLL term is a mean
            over tokens, and without them a mean over sequences.
        beta: Multiplies the log-probabilities, which gives the rewards.
        label_smoothing: The assumed probability that a preference is flipped.
        nll_weight: The weight of the chosen sequences' NLL term.
        average: Divides each sum by its length.

    Returns:
        A `PreferenceLoss` in fp32: a scalar loss, and [pairs] rewards and log-probabilities.
    """
    good, bad = _pair(chosen, rejected, chosen_lengths, rejected_lengths, beta, lengths_optional=not average)
    return _contrast(good, bad, beta, 0.0, label_smoothing, nll_weight, average)


def simpo_loss(
    chosen: Tensor,
    rejected: Tensor,
    *,
    chosen_lengths: Tensor | None = None,
    rejected_lengths: Tensor | None = None,
    beta: float = 0.1,
    gamma: float = 0.5,
    label_smoothing: float = 0.0,
    nll_weight: float = 0.0,
) -> PreferenceLoss:
    """Simple preference optimisation (arXiv 2405.14734).

    Args:
        chosen, rejected: [pairs], floats: each sequence's summed log-probability if lengths are given, else its mean.
        chosen_lengths, rejected_lengths: [pairs], any dtype: the tokens in each sum.
        beta: Multiplies the means, which gives the rewards. The default is TRL's and Liger's; the authors use 2.
        gamma: The target margin between the rewards. The authors' `gamma_beta_ratio` is `gamma / beta`.
        label_smoothing, nll_weight: As in `cpo_loss`.

    Returns:
        A `PreferenceLoss` in fp32: a scalar loss, and [pairs] rewards and log-probabilities.
    """
    good, bad = _pair(chosen, rejected, chosen_lengths, rejected_lengths, beta, lengths_optional=True)
    check_number("gamma", gamma)
    return _contrast(good, bad, beta, gamma, label_smoothing, nll_weight, average=True)


def orpo_loss(
    chosen: Tensor,
    rejected: Tensor,
    *,
    chosen_lengths: Tensor | None = None,
    rejected_lengths: Tensor | None = None,
    beta: float = 0.1,
    nll_weight: float = 1.0,
) -> ORPOLoss:
    """Odds-ratio preference optimisation (arXiv 2403.07691).

    Args:
        chosen, rejected: [pairs], floats: each sequence's summed log-probability if lengths are given, else its mean.
        chosen_lengths, rejected_lengths: [pairs], any dtype: the tokens in each sum. With them the NLL term is a mean
            over tokens, as in the authors' code. Without them it is a mean over sequences, as in the paper.
        beta: The weight of the odds-ratio term, which the paper calls lambda.
        nll_weight: The weight of the chosen sequences' NLL term.

    Returns:
        An `ORPOLoss` in fp32: a scalar loss, [pairs] rewards and log-probabilities, and scalar metrics.
    """
    good, bad = _pair(chosen, rejected, chosen_lengths, rejected_lengths, beta, lengths_optional=True)
    chosen, rejected = good.logprobs(average=True), bad.logprobs(average=True)
    whole = good.needed_lengths().minimum(bad.needed_lengths()) > 0  # an empty sequence has no odds
    log_odds = (chosen - rejected) - (log1mexp(chosen, _LEAST_COMPLEMENT) - log1mexp(rejected, _LEAST_COMPLEMENT))
    fit = mean(logsigmoid(log_odds).where(whole, 0))
    result = _result(-beta * fit, good, nll_weight, beta * chosen, beta * rejected, chosen, rejected)
    return ORPOLoss(*result, fit.detach(), mean(log_odds.detach().where(whole, 0)))


def kto_loss(
    logprobs: Tensor,
    ref_logprobs: Tensor | None,
    desirable: Tensor,
    *,
    kl: float | Tensor = 0.0,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
    average: bool = False,
    lengths: Tensor | None = None,
) -> KTOLoss:
    """Kahneman-Tversky optimisation (arXiv 2402.01306), for unpaired sequences with a label each.

    Args:
        logprobs: [sequences], floats: the policy's log-probability of each sequence, summed over its tokens.
        ref_logprobs: [sequences], floats: the reference model's, or None for a reference-free loss.
        desirable: [sequences], any dtype: not 0 for a desirable sequence.
        kl: A number or one-element tensor: the reference point, an estimate of the KL from the reference model. It gets
            no gradient and is used as given, so clamp it at 0 as the paper does.
        beta: Multiplies the log-ratios to the reference, which gives the rewards.
        desirable_weight, undesirable_weight: The weights of the two kinds of sequence.
        average: Divides each sum by its length.
        lengths: [sequences], any dtype: the tokens in each sum.

    Returns:
        A `KTOLoss` in fp32: a scalar loss, and [sequences] rewards and log-probabilities.
    """
    side = _side("logprobs", logprobs, "lengths", lengths, logprobs)
    desirable = checked_counts("desirable", desirable, logprobs, _PER_SEQUENCE).bool()
    check_positive("beta", beta)
    check_number("desirable_weight", desirable_weight, least=0)
    check_number("undesirable_weight", undesirable_weight, least=0)
    log_ratios = side.log_ratios("ref_logprobs", ref_logprobs, average)
    gain = beta * (log_ratios - checked_scalar("kl", kl, log_ratios))
    losses = (desirable_weight * (-gain).sigmoid()).where(desirable, undesirable_weight * gain.sigmoid())
    return KTOLoss(mean(losses), beta * log_ratios.detach(), side.logprobs(average).detach())


def _contrast(
    good: _Side, bad: _Side, beta: float, gamma: float, smoothing: float, nll_weight: float, average: bool
) -> PreferenceLoss:
    check_number("label_smoothing", smoothing, 0, 1)
    chosen, rejected = good.logprobs(average), bad.logprobs(average)
    loss = mean(_logistic(beta * (chosen - rejected) - gamma, smoothing))
    return _result(loss, good, nll_weight, beta * chosen, beta * rejected, chosen, rejected)


def _logistic(margin: Tensor, flipped: float) -> Tensor:
    """-(1 - flipped) * logsigmoid(margin) - flipped * logsigmoid(-margin)"""
    return flipped * margin - logsigmoid(margin)


def _result(loss: Tensor, good: _Side, nll_weight: float, *metrics: Tensor) -> PreferenceLoss:
    """Adds the NLL term to the loss, and detaches the metrics."""
    check_number("nll_weight", nll_weight, least=0)
    won, lost, chosen, rejected = (x.detach() for x in metrics)
    if good.lengths is None and not nll_weight:
        return PreferenceLoss(loss, won, lost, chosen, rejected, None)
    nll = -good.sums.sum() / good.needed_lengths().sum().clamp(min=1)
    return PreferenceLoss(loss + nll_weight * nll if nll_weight else loss, won, lost, chosen, rejected, nll.detach())


def _pair(
    chosen: Tensor,
    rejected: Tensor,
    chosen_lengths: Tensor | None,
    rejected_lengths: Tensor | None,
    beta: float,
    lengths_optional: bool = False,
) -> tuple[_Side, _Side]:
    """Checks both sides. With `lengths_optional` and no lengths, each sequence counts as one token."""
    check_positive("beta", beta)
    good = _side("chosen", chosen, "chosen_lengths", chosen_lengths, chosen)
    bad = _side("rejected", rejected, "rejected_lengths", rejected_lengths, chosen)
    if lengths_optional and chosen_lengths is None and rejected_lengths is None:
        ones = torch.ones_like(good.sums)
        return _Side(good.sums, ones, good.lengths_name), _Side(bad.sums, ones, bad.lengths_name)
    return good, bad


def _side(name: str, sums: Tensor, lengths_name: str, lengths: Tensor | None, first: Tensor) -> _Side:
    check_floats(name, sums, first)
    if sums.ndim > 1:  # per-token values would give a loss too, and a wrong one
        raise ValueError(f"{name} has shape {list(sums.shape)}; expected [sequences], summed over each one's tokens")
    check_shape(name, sums, first.shape, _PER_SEQUENCE)
    sums = widen(sums)
    if lengths is not None:
        lengths = checked_counts(lengths_name, lengths, sums, _PER_SEQUENCE).to(sums.dtype)
    return _Side(sums, lengths, lengths_name)


def _check_smoothing(kind: str, value: float) -> None:
    check_number("label_smoothing", value, 0, 1)
    if kind == "exo_pair":
        valid, expected = 0 < value < 1, "above 0 and below 1, such as 1e-3"
    elif kind == "robust":
        valid, expected = value < 0.5, "below 0.5"
    else:
        valid, expected = value == 0, "0, since only 'exo_pair' and 'robust' use it"
    if not valid:
        raise ValueError(f"label_smoothing is {value} with kind {kind!r}; expected {expected}")
