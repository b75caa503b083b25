"""The JSD, the KL divergence and the total variation distance."""

from typing import Any

import torch
from torch import Tensor, nn

from tigon.compat.liger.adapting import function_class
from tigon.compat.liger.losses.base import Loss, detached, keeps_options
from tigon.ops.cross_entropy.op import check_logits, cross_entropy
from tigon.ops.divergence.linear import to_probabilities
from tigon.ops.divergence.op import divergence, linear_divergence
from tigon.ops.divergence.reference import mean_divisor
from tigon.ops.pointwise_divergence.op import pointwise_divergence
from tigon.patching import materialised
from tigon.runtime.checks import check_choice, check_floats, check_number, check_shape
from tigon.runtime.precision import widen

_REDUCTIONS = ("batchmean", "mean", "sum", "none")
_ELEMENTS_AT_ONCE = 2**24  # bounds the fp32 temporaries of `_eps_correction`


def _jsd(
    _input: Tensor, target: Tensor, shift_labels: Tensor | None = None, beta: float = 0.5, ignore_index: int = -100,
    jsd_impl: str | None = None, jsd_mode: str | None = None,
) -> Tensor:  # fmt: skip
    """`tigon.divergence` of log-probabilities, in the dtype of `_input`."""
    mask = _scored(shift_labels, ignore_index, _input)
    return divergence(_input, detached(target), beta=beta, mask=mask, normalize=False).to(_input.dtype)


def _linear_jsd(
    student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
    shift_labels: Tensor | None = None, jsd_beta: float = 0.5, ignore_index: int = -100, temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None, jsd_impl: str | None = None, jsd_mode: str | None = None,
) -> Tensor:  # fmt: skip
    """`tigon.linear_divergence`."""
    return linear_divergence(
        student_input, student_weight, detached(teacher_input), detached(teacher_weight), beta=jsd_beta,
        mask=_scored(shift_labels, ignore_index, student_input), temperature=temperature,
    )  # fmt: skip


def _kl_div(
    y_pred: Tensor, y_true: Tensor, reduction: str = "batchmean", log_target: bool = False, eps: float = 1e-10
) -> Tensor:
    """`F.kl_div` in fp32, with a probability of at least `eps` under the logarithm."""
    _check_pair("y_pred", y_pred, "y_true", y_true, reduction)
    check_number("eps", eps, least=0)
    if log_target and reduction != "none":
        terms = divergence(y_pred, y_true.detach(), kind="forward_kl", reduction="sum", normalize=False)
    else:
        terms = pointwise_divergence(
            y_pred, y_true.detach(), form="kl_of_logs" if log_target else "kl", eps=eps,
            reduction="none" if reduction == "none" else "sum",
        )  # fmt: skip
    return _reduced(terms, y_pred.shape, None, reduction)


def liger_fused_linear_kl_div(
    student_input: Tensor, student_weight: Tensor, target: Tensor, shift_labels: Tensor | None = None,
    reduction: str = "batchmean", ignore_index: int = -100, temperature: float = 1.0, eps: float = 1e-10,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """The KL divergence of a linear head's softmax from the probabilities in `target`."""
    check_choice("reduction", reduction, _REDUCTIONS[:-1])
    check_number("eps", eps, least=0)
    scored = _scored(shift_labels, ignore_index, student_input)
    losses = to_probabilities(student_input, student_weight, detached(target), scored, temperature)
    if eps:
        correction = _eps_correction(target, eps)
        losses = losses + (correction if scored is None else correction.where(scored, 0))
    return _reduced(losses, target.shape, scored, reduction)


def _eps_correction(target: Tensor, eps: float) -> Tensor:
    """What clamping p to `eps` under the logarithm adds to each row's KL: sum(p * log(eps / p)) where p < eps."""
    rows = target.detach().reshape(-1, target.shape[-1])
    parts = rows.split(max(_ELEMENTS_AT_ONCE // rows.shape[1], 1))
    sums = [torch.special.entr(widen(part).div(eps).clamp_(max=1)).sum(1) for part in parts]
    return torch.cat(sums).view(target.shape[:-1]) * eps


def _tvd(
    p: Tensor, q: Tensor, shift_labels: Tensor | None = None, reduction: str = "batchmean", ignore_index: int = -100
) -> Tensor:
    """Half the distance between two tensors of probabilities, in fp32."""
    _check_pair("p", p, "q", q, reduction)
    scored = _scored(shift_labels, ignore_index, p)
    terms = pointwise_divergence(
        p, q.detach(), form="total_variation", mask=scored, reduction="none" if reduction == "none" else "sum"
    )
    return _reduced(terms, p.shape, scored, reduction)


def _cross_entropy_and_tvd(
    student_logits: Tensor, teacher_logits: Tensor, target: Tensor, ignore_index: int = -100
) -> tuple[Tensor, Tensor]:
    """Each token's `tigon.cross_entropy`, and its total variation by `tigon.divergence`."""
    student_logits = materialised(student_logits)
    distances = divergence(
        student_logits, detached(teacher_logits), kind="total_variation", reduction="none", target=target,
        ignore_index=ignore_index,
    )  # fmt: skip
    return cross_entropy(student_logits, target, ignore_index=ignore_index, reduction="none"), distances


LigerJSDFunction = function_class("LigerJSDFunction", _jsd)
LigerFusedLinearJSDFunction = function_class("LigerFusedLinearJSDFunction", _linear_jsd)
LigerKLDivLossFunction = function_class("LigerKLDivLossFunction", _kl_div)
LigerFusedLinearKLDivFunction = function_class("LigerFusedLinearKLDivFunction", liger_fused_linear_kl_div)
LigerTVDLossFunction = function_class("LigerTVDLossFunction", _tvd)
LigerFusedCETVDFunction = function_class("LigerFusedCETVDFunction", _cross_entropy_and_tvd)


def liger_jsd(
    input: Tensor, target: Tensor, shift_labels: Tensor | None = None, beta: float = 0.5, ignore_index: int = -100
) -> Tensor:
    return _jsd(input, target, shift_labels, beta, ignore_index)


def liger_fused_linear_jsd(
    student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
    shift_labels: Tensor | None = None, jsd_beta: float = 0.5, ignore_index: int = -100, temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    return _linear_jsd(
        student_input, student_weight, teacher_input, teacher_weight, shift_labels, jsd_beta, ignore_index, temperature
    )


def liger_kl_div(
    input: Tensor, target: Tensor, size_average: bool = True, reduce: bool = True, reduction: str = "mean",
    log_target: bool = False, eps: float = 1e-10,
) -> Tensor:  # fmt: skip
    """As in Liger, `size_average` and `reduce` are ignored."""
    return _kl_div(input, target, reduction, log_target, eps)


def liger_tvd(
    input: Tensor, target: Tensor, shift_labels: Tensor | None = None, reduction: str = "mean", ignore_index: int = -100
) -> Tensor:
    return _tvd(input, target, shift_labels, reduction, ignore_index)


class LigerJSD(Loss):
    @keeps_options
    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        pass

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return _jsd(log_q, log_p, shift_labels, **self._options())


class LigerFusedLinearJSD(Loss):
    @keeps_options
    def __init__(
        self, jsd_beta: float = 0.5, ignore_index: int = -100, temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        pass

    def forward(
        self, student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
        shift_labels: Tensor | None,
    ) -> Tensor:  # fmt: skip
        heads = student_input, student_weight, teacher_input, teacher_weight
        return _linear_jsd(*heads, shift_labels, **self._options())


class LigerKLDIVLoss(nn.KLDivLoss):
    def __init__(self, eps: float = 1e-10, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.eps = eps

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        return _kl_div(y_pred, y_true, self.reduction, self.log_target, self.eps)


class LigerFusedLinearKLDivLoss(Loss):
    @keeps_options
    def __init__(
        self, reduction: str = "batchmean", ignore_index: int = -100, temperature: float = 1.0, eps: float = 1e-10,
        accum_dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        pass

    def forward(
        self, student_input: Tensor, student_weight: Tensor, target: Tensor, shift_labels: Tensor | None = None
    ) -> Tensor:
        return liger_fused_linear_kl_div(student_input, student_weight, target, shift_labels, **self._options())


class LigerTVDLoss(Loss):
    @keeps_options
    def __init__(self, reduction: str = "batchmean", ignore_index: int = -100) -> None:
        pass

    def forward(self, p: Tensor, q: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return _tvd(p, q, shift_labels, **self._options())


class LigerFusedCETVDLoss(Loss):
    @keeps_options
    def __init__(self, ignore_index: int = -100) -> None:
        pass

    def forward(self, student_logits: Tensor, teacher_logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return _cross_entropy_and_tvd(student_logits, teacher_logits, target, **self._options())


def _scored(shift_labels: Tensor | None, ignore_index: int, scores: Tensor) -> Tensor | None:
    """The mask of the tokens that count. The labels say nothing else, so they need not be classes."""
    if shift_labels is None:
        return None
    check_shape("shift_labels", shift_labels, scores.shape[:-1], "one label a token")
    return shift_labels != ignore_index


def _check_pair(name: str, first: Tensor, other_name: str, other: Tensor, reduction: str) -> None:
    check_logits(first, name)
    check_floats(other_name, other, first)
    check_shape(other_name, other, first.shape, f"as {name} has")
    check_choice("reduction", reduction, _REDUCTIONS)


def _reduced(terms: Tensor, shape: torch.Size, scored: Tensor | None, reduction: str) -> Tensor:
    """A "batchmean" is over the scored tokens, and a "mean" over their classes too."""
    if reduction in ("none", "sum"):
        return terms if reduction == "none" else terms.sum()
    mean = terms.sum() / mean_divisor(scored, shape[:-1].numel())
    return mean / shape[-1] if reduction == "mean" else mean
