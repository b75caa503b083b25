"""The `LigerFusedLinear*Base` classes: what each hands to its subclass's formula, and what it returns.

`forward` is static and takes the subclass as `cls`. As in Liger, it does not call a subclass's `chunk_forward`, which
is there for subclasses with a loop of their own.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.compat.heads import cast_to_hidden
from tigon.compat.liger.adapting import NotProvidedError
from tigon.compat.liger.chunked_loss import chunk_loop
from tigon.compat.liger.chunked_loss.chunk_loop import Result, chunk_slices, loss_and_metrics
from tigon.compat.liger.chunked_loss.preference import (
    check_labels,
    check_pairs,
    logprobs_and_nll,
    mean_logits_of_halves,
    reference_logprobs,
    summed_logits,
    sums_by_label,
)
from tigon.compat.liger.losses.grpo import check_completion_length, items_per_process
from tigon.ops.cross_entropy.op import cross_entropy
from tigon.ops.linear_loss.op import linear_logprobs
from tigon.ops.linear_loss.problem import check_head
from tigon.runtime.checks import check_positive, check_shape
from tigon.runtime.precision import matmul_dtype, widen

Gradients = tuple[Tensor | None, ...]


def _missing(name: str) -> Any:
    def formula(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"the subclass has no {name}; expected a static method that gives a chunk's loss")

    return staticmethod(formula)


class _Base(torch.autograd.Function):
    @staticmethod
    def _compute_loss(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotProvidedError("the private steps of a LigerFusedLinear*Base; call its forward or its chunk_forward")

    _compute_loss_from_logps = _compute_loss


class LigerFusedLinearDistillationBase(_Base):
    distillation_loss_fn = _missing("distillation_loss_fn")

    @staticmethod
    def forward(
        cls: Any, ctx: Any, student_input: Tensor, student_weight: Tensor, teacher_input: Tensor,
        teacher_weight: Tensor, target: Tensor, student_bias: Tensor | None = None, teacher_bias: Tensor | None = None,
        chunk_size: int = 1024, ignore_index: int = -100, weight_hard_loss: float = 0.5, weight_soft_loss: float = 0.5,
        beta: float = 0.5, compute_ce_loss: bool = True, temperature: float = 1.0, compiled: bool = True,
        return_soft_hard_loss: bool = False, **loss_kwargs: Any,
    ) -> Tensor | tuple[Tensor, ...]:  # fmt: skip
        """The formula sums over a chunk's tokens, and the result is divided by the whole batch's scored tokens."""
        check_head(student_input, student_weight, student_bias, 1.0, None)
        check_head(teacher_input, teacher_weight, teacher_bias, 1.0, None)
        check_shape("teacher_input", teacher_input, (*student_input.shape[:-1], teacher_input.shape[-1]), "by token")
        check_shape("target", target, student_input.shape[:-1], "one class a token")
        if not isinstance(temperature, Tensor):
            check_positive("temperature", temperature)
        with_hard = compute_ce_loss and (weight_hard_loss != 0 or return_soft_hard_loss)
        teacher_weight = teacher_weight.detach().to(matmul_dtype(teacher_input))  # once, and not for each chunk

        def formula(rows: slice, logits: Tensor) -> Result:
            with torch.no_grad():
                teacher = _logits(teacher_input[rows], teacher_weight, teacher_bias).div_(temperature)
            student = logits / temperature
            if (extra := teacher.shape[-1] - student.shape[-1]) > 0:  # the student's logit is 0 in those classes
                student = F.pad(student, (0, extra))
            options = {"target": target[rows], "ignore_index": ignore_index, "beta": beta, **loss_kwargs}
            soft = loss_and_metrics("distillation_loss_fn", cls.distillation_loss_fn(student, teacher, **options))[0]
            hard = torch.zeros_like(soft)
            if with_hard:
                hard = cross_entropy(logits, target[rows], ignore_index=ignore_index, reduction="sum")
            return weight_soft_loss * soft + weight_hard_loss * hard, (soft, hard)

        head, tokens = (student_input, student_weight, student_bias), (target != ignore_index).sum().clamp(min=1)
        loss, parts = chunk_loop.over_logits(ctx, head, chunk_slices(len(target), chunk_size), formula, tokens)
        return (loss, *parts) if return_soft_hard_loss else loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, *args: Any) -> Gradients:
        return chunk_loop.backward(ctx, grad_output, bias_at=5, count=6)

    @staticmethod
    def chunk_forward(
        student_input_chunk: Tensor, student_weight: Tensor, teacher_input_chunk: Tensor, teacher_weight: Tensor,
        target_chunk: Tensor, student_bias: Tensor | None = None, teacher_bias: Tensor | None = None,
        ignore_index: int = -100, compute_ce_loss: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor | float]:  # fmt: skip
        """Both models' logits, and the student's summed cross entropy."""
        student = _logits(student_input_chunk, student_weight, student_bias)
        teacher = _logits(teacher_input_chunk, teacher_weight, teacher_bias).detach()
        return student, teacher, -_logprobs(student, target_chunk, ignore_index).sum() if compute_ce_loss else 0.0


class LigerFusedLinearPreferenceBase(_Base):
    preference_loss_fn = _missing("preference_loss_fn")

    @staticmethod
    def forward(
        cls: Any, ctx: Any, _input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None,
        chunk_size: int = 1, ignore_index: int = -100, alpha: float = 1.0, beta: float = 0.1,
        compute_nll_loss: bool = True, nll_target: Tensor | None = None, compiled: bool = True,
        use_ref_model: bool = False, ref_input: Tensor | None = None, ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None, average_log_prob: bool = True, **loss_kwargs: Any,
    ) -> Result:  # fmt: skip
        """A chunk is `chunk_size` pairs. The chosen sequences come first in the batch."""
        check_pairs(_input)
        ref = None
        if use_ref_model:
            ref = reference_logprobs(ref_input, ref_weight, ref_bias, target, ignore_index=ignore_index)
            ref = _by_sequence(ref, target, ignore_index, average_log_prob).view(2, len(target) // 2)

        def project(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            """[pairs, 3]: the chosen and the rejected log-probability, and the pair's share of the NLL term."""
            learned = nll_target if compute_nll_loss else None
            logprobs, nll = logprobs_and_nll(hidden, weight, bias, target, learned, ignore_index)
            halves = _by_sequence(logprobs, target, ignore_index, average_log_prob).tensor_split(2)
            return torch.stack([*halves, nll], 1)

        def formula(rows: slice, scores: Tensor) -> Result:
            chosen, rejected, shares = (x.clone() for x in scores.unbind(1))  # the formula may write to them
            given = {} if ref is None else {"ref_chosen_logps": ref[0, rows], "ref_rejected_logps": ref[1, rows]}
            returned = cls.preference_loss_fn(chosen, rejected, target, beta=beta, **loss_kwargs | given)
            loss, metrics = loss_and_metrics("preference_loss_fn", returned)
            nll = shares.sum() if compute_nll_loss else torch.zeros_like(loss)
            return loss + alpha * nll, (chosen, rejected, nll, *metrics)

        head, chunks = (_input, weight, bias), chunk_slices(len(_input) // 2, chunk_size)
        loss, (chosen, rejected, *rest) = chunk_loop.over_logprobs(ctx, head, project, chunks, formula)
        return loss, (chosen, rejected, *mean_logits_of_halves(*head), *rest)

    @staticmethod
    def backward(ctx: Any, *grad_output: Any) -> Gradients:
        return chunk_loop.backward(ctx, _loss_gradient(grad_output), bias_at=3, count=8)

    @staticmethod
    def chunk_forward(
        input_chunk: Tensor, weight: Tensor, target_chunk: Tensor, bias: Tensor | None = None, ignore_index: int = -100,
        compute_nll_loss: bool = True, chosen_nll_target_chunk: Tensor | None = None, average_log_prob: bool = True,
    ) -> tuple[Tensor | float, ...]:  # fmt: skip
        """Each half's log-probabilities, each half's logits, and the first half's summed cross entropy."""
        logits, pairs = _logits(input_chunk, weight, bias), len(target_chunk) // 2
        logprobs = _logprobs(logits, target_chunk, ignore_index)
        own_labels = compute_nll_loss and chosen_nll_target_chunk is not None
        learned = _logprobs(logits[:pairs], chosen_nll_target_chunk, ignore_index) if own_labels else logprobs[:pairs]
        halves = _by_sequence(logprobs, target_chunk, ignore_index, average_log_prob).tensor_split([pairs])
        return *halves, *logits.tensor_split([pairs]), -learned.sum() if compute_nll_loss else 0.0


class LigerFusedLinearUnpairedPreferenceBase(_Base):
    preference_loss_fn = _missing("preference_loss_fn")

    @staticmethod
    def forward(
        cls: Any, ctx: Any, _input: Tensor, weight: Tensor, target: Tensor, preference_labels: Tensor,
        bias: Tensor | None = None, chunk_size: int = 1, ignore_index: int = -100, compiled: bool = True,
        use_ref_model: bool = False, ref_input: Tensor | None = None, ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None, average_log_prob: bool = False, **loss_kwargs: Any,
    ) -> Result:  # fmt: skip
        """A chunk is `chunk_size` sequences."""
        check_labels(_input, preference_labels)
        check_shape("preference_labels", preference_labels, _input.shape[:1], "one flag a sequence")
        ref = None
        if use_ref_model:
            ref = reference_logprobs(ref_input, ref_weight, ref_bias, target, ignore_index=ignore_index)
            ref = _by_sequence(ref, target, ignore_index, average_log_prob)

        def project(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            logprobs = linear_logprobs(hidden, weight, target, linear_bias=bias, ignore_index=ignore_index)
            return _by_sequence(logprobs, target, ignore_index, average_log_prob)

        def formula(rows: slice, logprobs: Tensor) -> Result:
            given = {} if ref is None else {"ref_log_prob_chunk": ref[rows]}
            returned = cls.preference_loss_fn(logprobs.clone(), preference_labels[rows], target, **loss_kwargs | given)
            loss, metrics = loss_and_metrics("preference_loss_fn", returned)
            return loss, (logprobs, *metrics)

        head, chunks = (_input, weight, bias), chunk_slices(len(_input), chunk_size)
        loss, (logprobs, *rest) = chunk_loop.over_logprobs(ctx, head, project, chunks, formula)
        return loss, (*sums_by_label(preference_labels, logprobs, summed_logits(*head)), *rest)

    @staticmethod
    def backward(ctx: Any, *grad_output: Any) -> Gradients:
        return chunk_loop.backward(ctx, _loss_gradient(grad_output), bias_at=4, count=5)

    @staticmethod
    def chunk_forward(
        input_chunk: Tensor, weight: Tensor, target_chunk: Tensor, preference_labels_chunk: Tensor,
        bias: Tensor | None = None, ignore_index: int = -100, average_log_prob: bool = False,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        """Each sequence's log-probability; then their sums and those of the logits, over the chosen and the rest."""
        logits = _logits(input_chunk, weight, bias)
        logprobs = _logprobs(logits, target_chunk, ignore_index)
        found = _by_sequence(logprobs, target_chunk, ignore_index, average_log_prob)
        return found, *sums_by_label(preference_labels_chunk, found, logits.sum((1, 2)))


class LigerFusedLinearPPOBase(_Base):
    ppo_loss_fn = _missing("ppo_loss_fn")

    @staticmethod
    def forward(
        cls: Any, ctx: Any, _input: Tensor, weight: Tensor, selected_token_ids: Tensor, attention_mask: Tensor,
        advantages: Tensor, bias: Tensor | None = None, ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None, ref_input: Tensor | None = None, ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None, epsilon_low: float = 0.2, epsilon_high: float = 0.2, beta: float = 0.04,
        loss_type: str = "dapo", max_completion_length: int | None = None, importance_sampling_level: str = "token",
        temperature: float = 1.0, compiled: bool = True, use_ref_model: bool = False, chunk_size: int = 1,
        sapo_temperature_pos: float = 1.0, sapo_temperature_neg: float = 1.05, vllm_is_ratio: Tensor | None = None,
        delta: float | None = None, use_bias_correction_kl: bool = False, vespo_k_pos: float = 2.0,
        vespo_lambda_pos: float = 3.0, vespo_k_neg: float = 3.0, vespo_lambda_neg: float = 2.0,
        num_items_in_batch: float | Tensor | None = None,
    ) -> Result:  # fmt: skip
        """A chunk is `chunk_size` sequences. Masked tokens are computed too, since the formula may read them."""
        check_completion_length(loss_type, max_completion_length)
        ids, ref = selected_token_ids, ref_per_token_logps if use_ref_model else None
        if use_ref_model and ref is None:
            ref_weight = cast_to_hidden(ref_weight, ref_input)
            ref = reference_logprobs(ref_input, ref_weight, ref_bias, ids, temperature=temperature)
        if vllm_is_ratio is not None and vllm_is_ratio.ndim == 1:
            vllm_is_ratio = vllm_is_ratio[:, None]
        by_row = {
            "attention_mask": attention_mask,
            "advantages": advantages,
            "ref_per_token_logps": None if ref is None else widen(ref),
            "old_per_token_logps": None if old_per_token_logps is None else widen(old_per_token_logps),
            "vllm_is_ratio": vllm_is_ratio,
        }
        for name, x in by_row.items():
            if x is not None:
                check_shape(name, x, (len(ids), *x.shape[1:]), "one row a sequence")

        def project(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return LigerFusedLinearPPOBase.chunk_forward(hidden, weight, ids, bias, temperature)

        def formula(rows: slice, logprobs: Tensor) -> Result:
            loss, metrics = cls.ppo_loss_fn(
                per_token_logps=logprobs.clone(), **{name: x if x is None else x[rows] for name, x in by_row.items()},
                full_attention_mask=attention_mask, epsilon_low=epsilon_low, epsilon_high=epsilon_high, beta=beta,
                loss_type=loss_type, max_completion_length=max_completion_length, delta=delta,
                importance_sampling_level=importance_sampling_level, use_bias_correction_kl=use_bias_correction_kl,
                sapo_temperature_pos=sapo_temperature_pos, sapo_temperature_neg=sapo_temperature_neg,
                vespo_k_pos=vespo_k_pos, vespo_lambda_pos=vespo_lambda_pos, vespo_k_neg=vespo_k_neg,
                vespo_lambda_neg=vespo_lambda_neg, num_items_in_batch=num_items_in_batch,
            )  # fmt: skip
            return loss_and_metrics("ppo_loss_fn", (loss, *metrics))

        head = _input.detach().requires_grad_(), weight, bias  # here Liger always gives the input its gradient
        return chunk_loop.over_logprobs(ctx, head, project, chunk_slices(len(ids), chunk_size), formula)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, *grad_metrics: Any) -> Gradients:
        return chunk_loop.backward(ctx, grad_output, bias_at=5, count=27)

    @staticmethod
    def chunk_forward(
        input_chunk: Tensor, weight: Tensor, selected_token_ids: Tensor, bias: Tensor | None = None,
        temperature: float = 1.0,
    ) -> Tensor:  # fmt: skip
        """The selected tokens' log-probabilities."""
        weight = cast_to_hidden(weight, input_chunk)
        return linear_logprobs(input_chunk, weight, selected_token_ids, linear_bias=bias, temperature=temperature)

    @staticmethod
    def _compute_dapo_normalizer(attention_mask: Tensor, num_items_in_batch: float | Tensor | None = None) -> Tensor:
        """A process's share of the batch's tokens, and at least 1. Subclasses' formulas divide by it."""
        items = items_per_process("dapo", num_items_in_batch, attention_mask)
        items = attention_mask.sum(dtype=torch.float32) if items is None else items
        return torch.as_tensor(items, dtype=torch.float32, device=attention_mask.device).clamp(min=1)


def _loss_gradient(upstream: Sequence[Any]) -> Tensor:
    """The loss's upstream gradient. A subclass may pass all its outputs' gradients as one tuple."""
    return upstream[0] if isinstance(upstream[0], Tensor) else upstream[0][0]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(hidden, weight, None if bias is None else bias.to(weight.dtype))


def _logprobs(logits: Tensor, target: Any, ignore_index: int) -> Tensor:
    """The targets' log-probabilities, in PyTorch code: a subclass's own loop may run under `torch.func`."""
    rows = widen(logits).flatten(0, -2)
    return -F.cross_entropy(rows, target.flatten(), ignore_index=ignore_index, reduction="none").view(target.shape)


def _by_sequence(logprobs: Tensor, target: Tensor, ignore_index: int, average: bool) -> Tensor:
    """Each sequence's sum of log-probabilities or, with `average`, their mean over its scored tokens."""
    return logprobs.sum(-1) / (target != ignore_index).sum(-1).clamp(min=1) if average else logprobs.sum(-1)
