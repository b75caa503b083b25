"""The preference losses: `tigon.linear_logprobs`, and a formula of `tigon.losses`."""

from typing import Any

import torch
from torch import Tensor

from tigon import losses
from tigon.compat.liger.chunked_loss.chunk_loop import Result
from tigon.compat.liger.losses.base import Loss, keeps_options
from tigon.losses.preference import KINDS, DPOKind
from tigon.ops.linear_loss.op import linear_logprobs
from tigon.ops.token_stats.op import linear_token_stats
from tigon.runtime.checks import check_choice, check_floats, check_shape
from tigon.runtime.precision import widen


def liger_fused_linear_dpo(
    _input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, ref_input: Tensor | None = None,
    ref_weight: Tensor | None = None, ref_bias: Tensor | None = None, ignore_index: int = -100, beta: float = 0.1,
    compute_nll_loss: bool = False, compiled: bool = True, use_ref_model: bool = True, average_log_prob: bool = False,
    chunk_size: int = 1, loss_type: DPOKind = "sigmoid", label_smoothing: float = 0.0, discopop_tau: float = 0.05,
    alpha: float = 1.0,
) -> Result:  # fmt: skip
    """`tigon.losses.dpo_loss`. As in Liger, only "exo_pair" and "robust" use `label_smoothing`."""
    check_choice("loss_type", loss_type, KINDS)
    check_pairs(_input)
    ref_chosen = ref_rejected = None
    if use_ref_model:
        ref = reference_logprobs(ref_input, ref_weight, ref_bias, target, ignore_index=ignore_index)
        ref_chosen, ref_rejected = ref.sum(-1).tensor_split(2)
    logprobs = linear_logprobs(_input, weight, target, linear_bias=bias, ignore_index=ignore_index)
    found = losses.dpo_loss(
        **_pairs(logprobs, target, ignore_index), ref_chosen=ref_chosen, ref_rejected=ref_rejected, kind=loss_type,
        beta=beta, label_smoothing=label_smoothing if loss_type in ("exo_pair", "robust") else None,
        discopop_tau=discopop_tau, nll_weight=alpha if compute_nll_loss else 0.0, average=bool(average_log_prob),
    )  # fmt: skip
    return _result(found, compute_nll_loss, _input, weight, bias)


def liger_fused_linear_cpo(
    _input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, ignore_index: int = -100,
    beta: float = 0.1, alpha: float = 1.0, label_smoothing: float = 0.0, compute_nll_loss: bool = True,
    compiled: bool = True, average_log_prob: bool = False, chunk_size: int = 1,
) -> Result:  # fmt: skip
    """`tigon.losses.cpo_loss`."""
    check_pairs(_input)
    logprobs = linear_logprobs(_input, weight, target, linear_bias=bias, ignore_index=ignore_index)
    found = losses.cpo_loss(
        **_pairs(logprobs, target, ignore_index), beta=beta, label_smoothing=label_smoothing,
        nll_weight=alpha if compute_nll_loss else 0.0, average=bool(average_log_prob),
    )  # fmt: skip
    return _result(found, compute_nll_loss, _input, weight, bias)


def liger_fused_linear_simpo(
    _input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, ignore_index: int = -100,
    beta: float = 0.1, alpha: float = 1.0, label_smoothing: float = 0.0, compute_nll_loss: bool = False,
    compiled: bool = True, gamma: float = 0.5, chunk_size: int = 1,
) -> Result:  # fmt: skip
    """`tigon.losses.simpo_loss`."""
    check_pairs(_input)
    logprobs = linear_logprobs(_input, weight, target, linear_bias=bias, ignore_index=ignore_index)
    found = losses.simpo_loss(
        **_pairs(logprobs, target, ignore_index), beta=beta, gamma=gamma, label_smoothing=label_smoothing,
        nll_weight=alpha if compute_nll_loss else 0.0,
    )  # fmt: skip
    return _result(found, compute_nll_loss, _input, weight, bias)


def liger_fused_linear_orpo(
    _input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, ignore_index: int = -100,
    beta: float = 0.1, compute_nll_loss: bool = True, nll_target: Tensor | None = None, compiled: bool = True,
    chunk_size: int = 1,
) -> Result:  # fmt: skip
    """`tigon.losses.orpo_loss`. With `nll_target`, the NLL term is over those labels of the chosen sequences."""
    check_pairs(_input)
    if nll_target is None or not compute_nll_loss:
        logprobs = linear_logprobs(_input, weight, target, linear_bias=bias, ignore_index=ignore_index)
        nll_weight = 1.0 if compute_nll_loss else 0.0
        found = losses.orpo_loss(**_pairs(logprobs, target, ignore_index), beta=beta, nll_weight=nll_weight)
        return _result(found, compute_nll_loss, _input, weight, bias)

    logprobs, shares = logprobs_and_nll(_input, weight, bias, target, nll_target, ignore_index)
    found = losses.orpo_loss(**_pairs(logprobs, target, ignore_index), beta=beta, nll_weight=0)
    nll = shares.sum()
    return _result(found._replace(loss=found.loss + nll, nll_loss=nll.detach()), True, _input, weight, bias)


def liger_fused_linear_kto(
    _input: Tensor, weight: Tensor, target: Tensor, preference_labels: Any, bias: Tensor | None = None,
    ref_input: Tensor | None = None, ref_weight: Tensor | None = None, ref_bias: Tensor | None = None,
    kl: Tensor | None = None, ignore_index: int = -100, beta: float = 0.1, compiled: bool = True,
    use_ref_model: bool = True, average_log_prob: bool = False, chunk_size: int = 1,
) -> Result:  # fmt: skip
    """`tigon.losses.kto_loss`. The metrics are sums over the chosen and over the rejected sequences."""
    check_labels(_input, preference_labels)
    ref = None
    if use_ref_model:
        ref = reference_logprobs(ref_input, ref_weight, ref_bias, target, ignore_index=ignore_index).sum(-1)
    sums = linear_logprobs(_input, weight, target, linear_bias=bias, ignore_index=ignore_index).sum(-1)
    lengths = (target != ignore_index).sum(-1)
    per_sequence = isinstance(kl, Tensor) and kl.numel() != 1
    options: dict[str, Any] = {"beta": beta, "average": bool(average_log_prob), "lengths": lengths}
    loss, rewards, logprobs = losses.kto_loss(
        sums, ref, preference_labels, kl=0.0 if kl is None or per_sequence else kl, **options
    )
    if kl is not None and per_sequence:  # each KL shifts its sequence's reference in the loss, but not in the rewards
        check_shape("kl", kl, sums.shape, "or one number")
        shift = kl * lengths.clamp(min=1) if average_log_prob else kl
        loss = losses.kto_loss(sums, shift if ref is None else ref + shift, preference_labels, **options).loss
    return loss, sums_by_label(preference_labels, logprobs, summed_logits(_input, weight, bias), rewards)


class LigerFusedLinearDPOLoss(Loss):
    @keeps_options
    def __init__(
        self, ignore_index: int = -100, beta: float = 0.1, alpha: float = 1.0, compute_nll_loss: bool = False,
        compiled: bool = True, use_ref_model: bool = True, average_log_prob: bool = False, chunk_size: int = 1,
        loss_type: str = "sigmoid", label_smoothing: float = 0.0, discopop_tau: float = 0.05,
    ) -> None:  # fmt: skip
        check_choice("loss_type", loss_type, KINDS)

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None,
        ref_input: Tensor | None = None, ref_weight: Tensor | None = None, ref_bias: Tensor | None = None,
    ) -> Result:  # fmt: skip
        reference = ref_input, ref_weight, ref_bias
        return liger_fused_linear_dpo(_input, lin_weight, target, bias, *reference, **self._options())


class LigerFusedLinearCPOLoss(Loss):
    @keeps_options
    def __init__(
        self, ignore_index: int = -100, beta: float = 0.1, alpha: float = 1.0, label_smoothing: float = 0.0,
        compute_nll_loss: bool = True, compiled: bool = True, average_log_prob: bool = False, chunk_size: int = 1,
    ) -> None:  # fmt: skip
        pass

    def forward(self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None) -> Result:
        return liger_fused_linear_cpo(_input, lin_weight, target, bias, **self._options())


class LigerFusedLinearSimPOLoss(Loss):
    @keeps_options
    def __init__(
        self, ignore_index: int = -100, beta: float = 0.1, alpha: float = 1.0, label_smoothing: float = 0.0,
        compute_nll_loss: bool = True, compiled: bool = True, gamma: float = 0.5, chunk_size: int = 1,
    ) -> None:  # fmt: skip
        pass

    def forward(self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None) -> Result:
        return liger_fused_linear_simpo(_input, lin_weight, target, bias, **self._options())


class LigerFusedLinearORPOLoss(Loss):
    @keeps_options
    def __init__(
        self, ignore_index: int = -100, beta: float = 0.1, compute_nll_loss: bool = True, compiled: bool = True,
        chunk_size: int = 1,
    ) -> None:  # fmt: skip
        pass

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None,
        nll_target: Tensor | None = None,
    ) -> Result:  # fmt: skip
        return liger_fused_linear_orpo(_input, lin_weight, target, bias, nll_target=nll_target, **self._options())


class LigerFusedLinearKTOLoss(Loss):
    @keeps_options
    def __init__(
        self, ignore_index: int = -100, beta: float = 0.1, compiled: bool = True, use_ref_model: bool = False,
        average_log_prob: bool = False, chunk_size: int = 1,
    ) -> None:  # fmt: skip
        pass

    def forward(
        self, _input: Tensor, lin_weight: Tensor, target: Tensor, bias: Tensor | None = None,
        preference_labels: Tensor | None = None, ref_input: Tensor | None = None, ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None, kl: Tensor | None = None,
    ) -> Result:  # fmt: skip
        return liger_fused_linear_kto(
            _input, lin_weight, target, preference_labels, bias, ref_input, ref_weight, ref_bias, kl, **self._options()
        )


@torch.no_grad()
def reference_logprobs(
    hidden: Tensor | None, weight: Tensor | None, bias: Tensor | None, target: Tensor, **options: Any
) -> Tensor:
    if hidden is None or weight is None:
        missing = "ref_input" if hidden is None else "ref_weight"
        raise ValueError(f"{missing} is None; expected a tensor, since use_ref_model is True")
    return linear_logprobs(hidden, weight, target, linear_bias=bias, **options)


def logprobs_and_nll(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, nll_target: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """Each token's log-probability, and each chosen sequence's share of the mean cross entropy of `nll_target`."""
    pairs, scored = len(target) // 2, target != ignore_index
    if nll_target is None:
        logprobs = linear_logprobs(hidden, weight, target, linear_bias=bias, ignore_index=ignore_index)
        return logprobs, -logprobs[:pairs].sum(-1) / scored[:pairs].sum().clamp(min=1)
    check_shape("nll_target", nll_target, target.shape, "as target has")
    learned = nll_target != ignore_index
    learned[pairs:] = False
    nll_ids = nll_target.long().masked_fill(~learned, -1)
    stats: Any = linear_token_stats(  # one pass serves both sets of labels
        hidden, weight, nll_ids.where(learned & ~scored, target), stats=(), token_ids=nll_ids[..., None],
        linear_bias=bias, ignore_index=ignore_index,
    )  # fmt: skip
    return stats.logprobs.where(scored, 0), -stats.token_logprobs[:pairs].sum((1, 2)) / learned.sum().clamp(min=1)


def check_labels(hidden: Tensor, preference_labels: Any) -> None:
    check_floats("_input", hidden, min_axes=3)
    if preference_labels is None:
        raise ValueError("preference_labels is None; expected a flag for each sequence, true where it is chosen")


def check_pairs(hidden: Tensor) -> None:
    check_floats("_input", hidden)
    if hidden.ndim != 3 or len(hidden) % 2:
        expected = "[2 * pairs, tokens, hidden], with the chosen sequences first"
        raise ValueError(f"_input has shape {list(hidden.shape)}; expected {expected}")


def _pairs(logprobs: Tensor, target: Tensor, ignore_index: int) -> dict[str, Any]:
    halves = *logprobs.sum(-1).tensor_split(2), *(target != ignore_index).sum(-1).tensor_split(2)
    return dict(zip(("chosen", "rejected", "chosen_lengths", "rejected_lengths"), halves, strict=True))


def _result(found: Any, with_nll: bool, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Result:
    loss, chosen_rewards, rejected_rewards, chosen, rejected, nll, *odds = found
    means = mean_logits_of_halves(hidden, weight, bias)
    nll = nll if with_nll else torch.zeros_like(nll)
    return loss, (chosen, rejected, *means, nll, chosen_rewards, rejected_rewards, *odds)


def sums_by_label(labels: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
    """For each of `values` [batch], its sum over the chosen sequences and then its sum over the rejected ones."""
    chosen = labels != 0
    return tuple([x.where(side, 0).sum() for x in values for side in (chosen, ~chosen)])


def mean_logits_of_halves(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    return [half.sum() / max(len(half), 1) for half in _mean_logits(hidden, weight, bias).tensor_split(2)]


def summed_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _mean_logits(hidden, weight, bias) * (hidden.shape[1] * len(weight))


@torch.no_grad()
def _mean_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each sequence's mean logit, ignored tokens included. The head is linear, so it is mean(hidden) . mean(weight)."""
    wide = torch.promote_types(hidden.dtype, torch.float32)
    means = (hidden.mean(1, dtype=wide) * weight.mean(0, dtype=wide)).sum(-1)
    return means if bias is None else means + widen(bias).mean()
