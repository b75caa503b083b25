"""Replaces the two functions in `trl.trainer.utils` that compute per-token statistics, such as log-probabilities.

One starts from the hidden states and the head, and the other from logits.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tigon.compat.heads import cast_to_hidden, first_classes
from tigon.compat.trl import check
from tigon.compat.trl.stand_in import StandIn, agrees, argument_names, why_unsupported
from tigon.ops.token_stats import reference
from tigon.ops.token_stats.op import linear_token_stats, token_stats
from tigon.ops.token_stats.reference import TokenStats

# TRL's optional outputs, in the order in which it returns them, and the statistic that gives each.
_STATS = {
    "entropy": "entropy",
    "log_sum_sq_probs": "log_sum_squared_probs",
    "mean_logits": "mean_logit",
    "is_top1": "predicted",
}


class FusedHead(StandIn):
    """Replaces the `autograd.Function` that starts from the hidden states. TRL calls only its `apply`."""

    name, title = "_ChunkedLogProbFunction", "the fused head"

    def __init__(self, module: ModuleType, original: Any) -> None:
        super().__init__(module, original)
        self.argument_count = len(argument_names(original.forward)) - 1
        self.takes_ids = "score_ids" in argument_names(original.forward)

    @classmethod
    def knows_arguments(cls, original: Any) -> bool:
        ours = argument_names(cls.apply)[1:]
        is_function = isinstance(original, type) and issubclass(original, torch.autograd.Function)
        # TRL 1.17 added `support_ids` and `score_ids`, and 1.21 added `vocab_size`.
        return is_function and argument_names(original.forward)[1:] in (ours, ours[:-1], ours[:-3])

    def difference(self, device: torch.device) -> check.Difference | None:
        def cases() -> list[check.Arguments]:
            return [case for case in check.head_cases(tuple(_STATS)) if len(case) <= self.argument_count]

        # `Function.apply` runs TRL's own `forward` and `backward`, even if something has wrapped its `apply`.
        theirs = super(self.original, self.original).apply  # type: ignore[misc]
        ours = functools.partial(self._compute, reference.linear_token_stats)
        return check.difference(theirs, ours, cases, device)

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1.0,
        outputs: tuple[str, ...] = tuple(_STATS),
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor | None, ...]:
        softcap, added = final_logit_softcapping, (support_ids, score_ids, vocab_size)
        arguments: Any = hidden, weight, bias, targets, temperature, chunk_size, softcap, logit_scale, outputs, *added
        arguments = arguments[: self.argument_count]
        if not agrees(self.name, hidden.device):
            return self.original.apply(*arguments)
        numbers = {"temperature": temperature, "softcap": softcap, "logit_scale": logit_scale}
        if reason := _unknown_output(outputs) or why_unsupported({"head": weight}, numbers):
            self.warn_once(reason)
            return self.original.apply(*arguments)
        return self._compute(linear_token_stats, *arguments)

    def _compute(
        self, op: Callable[..., TokenStats], hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
        temperature: float, chunk_size: int, softcap: float | None = None, logit_scale: float = 1.0,
        outputs: tuple[str, ...] = tuple(_STATS), support_ids: Tensor | None = None, score_ids: Tensor | None = None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        """`op` is `linear_token_stats` or, for the check, its PyTorch reference, which compiles no kernel."""
        weight, bias = first_classes(weight, vocab_size), first_classes(bias, vocab_size)
        found = op(
            hidden,
            cast_to_hidden(weight, hidden),
            targets,
            stats=tuple(stat for output, stat in _STATS.items() if output in outputs),
            token_ids=score_ids,
            support=support_ids,
            # ZeRO-3 empties the parameters when this call ends. The op saves an alias of the weight, which stays.
            linear_bias=None if bias is None else bias.clone(),
            logit_scale=logit_scale,
            softcap=softcap,
            temperature=temperature,
        )
        is_top1 = None if found.predicted is None else found.predicted == targets
        results = found.logprobs, found.entropy, found.log_sum_squared_probs, found.mean_logit, is_top1
        return (*results, found.token_logprobs) if self.takes_ids else results


class LogitsKernel(StandIn):
    """Replaces the function that computes log-probabilities and entropy from logits."""

    name, title = "_fused_logprob_entropy", "the kernel on logits"

    def difference(self, device: torch.device) -> check.Difference | None:
        ours = functools.partial(self._compute, reference.token_stats)
        return check.difference(self.original, ours, check.logits_cases, device)

    def __call__(
        self, logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if not agrees(self.name, logits.device):
            return self.original(logits, index, temperature, row_mask)
        return self._compute(token_stats, logits, index, temperature, row_mask)

    def _compute(
        self, op: Callable[..., TokenStats], logits: Tensor, index: Tensor, temperature: float = 1.0,
        row_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        target = index if row_mask is None else index.masked_fill(row_mask == 0, -100)
        found = op(logits, target, stats=("entropy",), temperature=temperature)
        return found.logprobs, found.entropy


def _unknown_output(outputs: tuple[str, ...]) -> str | None:
    for output in outputs:
        if output != "log_probs" and output not in _STATS:
            return f"Tigon does not know the output {output!r}"
    return None
