"""The options of a distillation loss, and the per-token sums from which its value and its gradient follow.

Let q and p be the student's and the teacher's softmax, and m = (1 - beta) * q + beta * p. The gradient with respect to
a student logit, after the temperature, is:

    forward_kl         q - p
    reverse_kl         q * (log(q / p) - mean)
    jsd                q * (log(q / m) - mean) * (1 - beta)
    total_variation    q * (sign(q - p) - mean) / 2

`mean` is the expectation under q of the term that it is subtracted from. For logits s and t, the cosine's gradient is
`(s * mean - t) / (|s| * |t|)`, with `mean = s . t / |s|^2`. So once a row is reduced to its `sums`, the gradient is
elementwise. The columns of `sums` are:

    0, 1      divergence, mean
    2, 3      s_shift, s_log_total     log(q) = (s - s_shift) / temperature - s_log_total
    4, 5      t_shift, offset          offset = s_log_total - t_log_total; for the cosine, 1 / (|s| * |t|)
    6, 7      own, rest                for the hard loss: s[target] - s_shift, and the other classes' exponentials
    8, 9      sure_logit, at_sure      if one class has nearly all of q: its logit, and its term - mean, or its q - p
    10, 11    s_top, t_top             only if the models `share_softcap`: their largest raw scores
"""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from tigon.ops.cross_entropy.objective import check_target, class_indices
from tigon.ops.divergence.reference import effective_kind
from tigon.runtime.checks import check_choice, check_integers, check_number, check_positive, check_shape

Kind = Literal["forward_kl", "reverse_kl", "jsd", "total_variation", "cosine"]
KINDS = get_args(Kind)
UNBOUNDED = ("reverse_kl", "cosine")  # the kinds whose gradient has no bound
SUMS = 10


class ScaleAndSoftcap(NamedTuple):
    """A model's logit is `softcap(scale * score)`, before the temperature."""

    scale: float
    softcap: float | None


def share_softcap(of_student: ScaleAndSoftcap, of_teacher: ScaleAndSoftcap) -> bool:
    """Whether both models have one scale and softcap. Then `s - t` comes from the raw scores, before any rounding."""
    return of_student.softcap is not None and of_student == of_teacher


def count_sums(shared_softcap: bool) -> int:
    return SUMS + 2 * shared_softcap


class Pair(NamedTuple):
    """Both models' raw scores for the same tokens and classes, as matrices with contiguous rows."""

    student: Tensor
    teacher: Tensor
    of_student: ScaleAndSoftcap
    of_teacher: ScaleAndSoftcap
    target: Tensor  # -1 where a token is not scored
    # The low 16 bits of each score, if `scores_kernel.py` has stored fp32 scores in two halves:
    student_low: Tensor | None = None
    teacher_low: Tensor | None = None
    # Each block's part of the softmax, if that kernel has summed it:
    student_totals: Tensor | None = None
    teacher_totals: Tensor | None = None

    @property
    def shared_softcap(self) -> bool:
        return share_softcap(self.of_student, self.of_teacher)


class Objective(NamedTuple):
    """The loss's options, after their checks."""

    kind: str  # "jsd" only with a `beta` between 0 and 1
    beta: float
    temperature: float
    soft_weight: float
    hard_weight: float
    hard: bool  # the hard loss is computed, if only to be reported
    normalize: bool = True

    @staticmethod
    def checked(
        kind: str, beta: float, temperature: float, soft_weight: float, hard_weight: float, target: Tensor | None
    ) -> "Objective":
        check_choice("kind", kind, KINDS)
        check_number("beta", beta, 0, 1)
        check_positive("temperature", temperature)
        check_number("soft_weight", soft_weight, least=0)
        check_number("hard_weight", hard_weight, least=0)
        if hard_weight > 0 and target is None:
            raise ValueError(f"hard_weight is {hard_weight}; expected 0, since there is no target")
        weights = float(soft_weight), float(hard_weight)
        return Objective(effective_kind(kind, beta), float(beta), float(temperature), *weights, hard_weight > 0)

    def losses(self, sums: Tensor) -> Tensor:
        soft = sums[:, 0] * self.soft_weight
        return soft.add_(hard_losses(sums), alpha=self.hard_weight) if self.hard_weight else soft

    @property
    def max_slope(self) -> float:
        """A bound on the loss's derivative with respect to a logit, unless the kind is `UNBOUNDED`."""
        return self.soft_weight / self.temperature + self.hard_weight


def hard_losses(sums: Tensor) -> Tensor:
    """Returns each token's cross entropy with its target."""
    own, rest = sums[:, 6], sums[:, 7]
    return own.expm1().add_(rest).log1p_().sub_(own)  # either `own` is 0 or `rest` is at least 1: nothing cancels


def scored_targets(
    scores: Tensor, classes: int, mask: Tensor | None, target: Tensor | None, ignore_index: int
) -> Tensor:
    """Returns int64 [tokens]: -1 for a token that is not scored, and else its target, or 0 if there are no targets.

    `scores` are the student's logits or hidden states.
    """
    check_scoring(scores, mask, target, ignore_index)
    if target is not None:
        target = target if mask is None else target.long().masked_fill(mask == 0, ignore_index)
        return class_indices(target, classes, ignore_index)
    indices = scores.new_zeros(scores.shape[:-1], dtype=torch.int64)
    return (indices if mask is None else indices.masked_fill_(mask == 0, -1)).view(-1)


def check_scoring(scores: Tensor, mask: Tensor | None, target: Tensor | None, ignore_index: int) -> None:
    if mask is not None:
        if isinstance(mask, Tensor) and mask.is_floating_point():  # it could hold weights, which would be lost
            raise TypeError(f"mask has dtype {mask.dtype}; expected booleans or integers, such as mask != 0")
        check_integers("mask", mask.byte() if isinstance(mask, Tensor) and mask.dtype == torch.bool else mask, scores)
        check_shape("mask", mask, scores.shape[:-1], "one flag a token")
    if target is not None:
        check_target(target, scores, ignore_index, None)


def check_constant(**tensors: Tensor | None) -> None:
    for name, value in tensors.items():
        if value is not None and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} is a tensor that requires a gradient; expected a constant teacher, so detach it")
