"""The loss of TRL's `DistillationTrainer`, on `linear_divergence`.

It replaces the function that returns the summed loss, and not the per-token one under it. Forward can then form the
gradients, which takes four matmuls and not six. The entropy that TRL logs takes one more.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tigon.compat.heads import cast_to_hidden, first_classes, gathered
from tigon.compat.trl import check
from tigon.compat.trl.stand_in import StandIn, agrees, argument_names, why_unsupported
from tigon.ops.divergence import reference as divergence_reference
from tigon.ops.divergence.op import linear_divergence
from tigon.ops.divergence.schedule import Head
from tigon.ops.token_stats import reference as stats_reference
from tigon.ops.token_stats.op import linear_token_stats

Result = tuple[Tensor, Tensor, Tensor]  # the loss, the sum of the student's entropies, and the count of scored tokens


class Divergence(StandIn):
    home, name = "trl.trainer.distillation_trainer", "_chunked_divergence_loss"
    title, purpose = "the distillation loss", "distillation"
    newer_arguments = 1

    def __init__(self, module: ModuleType, original: Any) -> None:
        super().__init__(module, original)
        self.zero3_gather, self.argument_count = _zero3_gatherer(), len(argument_names(original))

    @classmethod
    def knows_arguments(cls, original: Any) -> bool:
        return super().knows_arguments(original) and _zero3_gatherer() is not None

    def difference(self, device: torch.device) -> check.Difference | None:
        # The ops' PyTorch references compile no kernel.
        loss = functools.partial(_loss, divergence_reference.linear_divergence, stats_reference.linear_token_stats)

        def cases() -> list[check.Arguments]:
            return [case for case in check.divergence_cases() if len(case) <= self.argument_count]

        return check.difference(self.original, lambda *x: loss(*_by_model(*x)), cases, device)

    def __call__(
        self, student_hidden_states: Tensor, teacher_hidden_states: Tensor, student_lm_head_weight: Tensor,
        teacher_lm_head_weight: Tensor, completion_mask: Tensor, beta: float,
        num_items_in_batch: Tensor | int | None = None, student_lm_head_bias: Tensor | None = None,
        teacher_lm_head_bias: Tensor | None = None, student_logit_scale: float = 1.0, teacher_logit_scale: float = 1.0,
        student_final_logit_softcapping: float | None = None, teacher_final_logit_softcapping: float | None = None,
        temperature: float = 1.0, vocab_size: int | None = None,
    ) -> Result:  # fmt: skip
        arguments: Any = (
            student_hidden_states, teacher_hidden_states, student_lm_head_weight, teacher_lm_head_weight,
            completion_mask, beta, num_items_in_batch, student_lm_head_bias, teacher_lm_head_bias, student_logit_scale,
            teacher_logit_scale, student_final_logit_softcapping, teacher_final_logit_softcapping, temperature,
            vocab_size,
        )  # fmt: skip
        if agrees(self.name, student_hidden_states.device):
            student, teacher, *options = _by_model(*arguments)
            with self.zero3_gather(student.weight, student.bias), self.zero3_gather(teacher.weight, teacher.bias):
                if (reason := _why_unsupported(student, teacher, beta, temperature, vocab_size)) is None:
                    return _loss(linear_divergence, linear_token_stats, student, teacher, *options)
            del student, teacher  # TRL gathers the heads again
            self.warn_once(reason)
        return self.original(*arguments[: self.argument_count])


def _zero3_gatherer() -> Any:
    """TRL's context manager that gathers a head under ZeRO-3. The trainer expects the loss to enter it."""
    return getattr(import_module("trl.trainer.utils"), "maybe_gather_lm_head_ctx", None)


def _by_model(
    hidden: Tensor, teacher_hidden: Tensor, weight: Tensor, teacher_weight: Tensor, mask: Tensor, beta: float,
    items: Tensor | int | None = None, bias: Tensor | None = None, teacher_bias: Tensor | None = None,
    scale: float = 1.0, teacher_scale: float = 1.0, softcap: float | None = None, teacher_softcap: float | None = None,
    temperature: float = 1.0, vocab_size: int | None = None,
) -> tuple[Head, Head, Any, Any, Any, Any, Any]:  # fmt: skip
    """Regroups TRL's arguments as those of `_loss`, and gathers any head that FSDP2 has sharded."""
    student = Head(hidden, gathered(weight), gathered(bias), scale, softcap)
    with torch.no_grad():
        teacher = Head(teacher_hidden, gathered(teacher_weight), gathered(teacher_bias), teacher_scale, teacher_softcap)
    return student, teacher, mask, beta, items, temperature, vocab_size


def _why_unsupported(
    student: Head, teacher: Head, beta: float, temperature: float, vocab_size: int | None
) -> str | None:
    numbers = {
        "temperature": temperature,
        "the student's logit scale": student.logit_scale,
        "the teacher's logit scale": teacher.logit_scale,
        "the student's softcap": student.softcap,
        "the teacher's softcap": teacher.softcap,
    }
    if not 0 <= beta <= 1:
        return f"beta is {beta}, and Tigon needs it from 0 to 1"
    if torch.float64 in (student.hidden.dtype, teacher.hidden.dtype):
        return "a model is in float64, which TRL narrows and Tigon does not"
    if len({min(len(head.weight), vocab_size or len(head.weight)) for head in (student, teacher)}) > 1:
        return f"the student's head has {len(student.weight)} classes, and the teacher's {len(teacher.weight)}"
    return why_unsupported({"student head": student.weight, "teacher head": teacher.weight}, numbers)


def _loss(
    divergence: Callable[..., Tensor], stats: Callable[..., Any], student: Head, teacher: Head, mask: Tensor,
    beta: float, items: Tensor | int | None, temperature: float, vocab_size: int | None,
) -> Result:  # fmt: skip
    """The hidden states are [B, T, hidden size], each model with a size of its own, and `mask` is [B, T]."""
    student, teacher = (
        head._replace(weight=first_classes(head.weight, vocab_size), bias=first_classes(head.bias, vocab_size))
        for head in (student, teacher)
    )
    scored, weight = mask != 0, cast_to_hidden(student.weight, student.hidden)
    with torch.no_grad():  # first, so that its logits are freed before the gradients' sums exist
        entropy = stats(
            student.hidden, weight, torch.where(scored, 0, -100), stats=("entropy",), linear_bias=student.bias,
            logit_scale=student.logit_scale, softcap=student.softcap, temperature=temperature,
        ).entropy.sum()  # fmt: skip
    total = divergence(
        student.hidden,
        weight,
        teacher.hidden.detach(),
        cast_to_hidden(teacher.weight.detach(), teacher.hidden),
        kind="jsd",
        beta=beta,
        mask=scored,
        temperature=temperature,
        reduction="sum",
        # ZeRO-3 empties the parameters when this call ends. The op saves aliases of the other three, which stay.
        student_bias=None if student.bias is None else student.bias.clone(),
        teacher_bias=None if teacher.bias is None else teacher.bias.detach(),
        student_logit_scale=student.logit_scale,
        teacher_logit_scale=teacher.logit_scale,
        student_softcap=student.softcap,
        teacher_softcap=teacher.softcap,
    )
    tokens = scored.sum()
    items = tokens.clamp(min=1) if items is None else items
    return total / (items.to(total.device) if isinstance(items, Tensor) else items), entropy, tokens
