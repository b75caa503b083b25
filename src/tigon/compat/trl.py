"""Runs TRL's trainers on Tigon's kernels.

TRL computes every per-token statistic in two functions, one from hidden states and one from logits, which it looks up
in `trl.trainer.utils` at each call. This module stands in for those two. The losses stay TRL's.
"""

import inspect
import warnings
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tigon.ops.token_stats.op import linear_token_stats, token_stats
from tigon.patching import trl_hint
from tigon.patching.adapters import is_dense
from tigon.runtime.precision import product_dtype

__all__ = ["install", "uninstall"]

_VERSIONS = ("1.15", "1.16", "1.17", "1.20")
_FROM_HIDDEN, _FROM_LOGITS = "_ChunkedLogProbFunction", "_fused_logprob_entropy"
# TRL's optional outputs, in the order in which it returns them, and the statistic that gives each.
_STATS = {
    "entropy": "entropy",
    "log_sum_sq_probs": "log_sum_squared_probs",
    "mean_logits": "mean_logit",
    "is_top1": "predicted",
}

_originals: dict[str, Any] = {}


def install() -> None:
    """Make TRL's trainers compute their per-token statistics with Tigon, also those that are already built.

    This imports TRL. A second call changes nothing. With a TRL that Tigon does not know, it only warns.
    """
    if trl_hint.install_was_called:
        return
    version, utils = import_module("trl").__version__, import_module("trl.trainer.utils")
    trl_hint.install_was_called = True
    if ".".join(version.split(".")[:2]) not in _VERSIONS:
        _warn(f"Tigon knows TRL {', '.join(_VERSIONS)}, and this is {version}")
    elif not _FromHidden.can_replace(original := getattr(utils, _FROM_HIDDEN, None)):
        _warn(f"the fused head of this TRL {version} takes arguments that Tigon does not know")
    else:
        for name, stand_in in {_FROM_HIDDEN: _FromHidden(original), _FROM_LOGITS: _from_logits}.items():
            if hasattr(utils, name):  # the second needs Triton
                _originals[name] = getattr(utils, name)
                setattr(utils, name, stand_in)


def uninstall() -> None:
    """Give TRL its own code back."""
    trl_hint.install_was_called = False
    while _originals:
        setattr(import_module("trl.trainer.utils"), *_originals.popitem())


class _FromHidden:
    """Takes the place of an `autograd.Function`, of which TRL calls only `apply`."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self.takes_ids = "score_ids" in _arguments(original.forward)
        self.warned: set[str] = set()

    @classmethod
    def can_replace(cls, original: Any) -> bool:
        ours = _arguments(cls.apply)
        return hasattr(original, "forward") and _arguments(original.forward) in (ours, ours[:-2])  # before 1.17, no ids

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
    ) -> tuple[Tensor | None, ...]:
        softcap = final_logit_softcapping
        if reason := _obstacle(weight, outputs, temperature=temperature, softcap=softcap, logit_scale=logit_scale):
            if not torch.compiler.is_compiling() and reason not in self.warned:
                self.warned.add(reason)
                _warn(reason)
            ids = (support_ids, score_ids) if self.takes_ids else ()
            return self.original.apply(
                hidden, weight, bias, targets, temperature, chunk_size, softcap, logit_scale, outputs, *ids
            )

        if product_dtype(weight) != product_dtype(hidden):  # in TRL, the hidden states decide
            weight = weight.to(product_dtype(hidden))
        found = linear_token_stats(
            hidden,
            weight,
            targets,
            stats=tuple(stat for output, stat in _STATS.items() if output in outputs),
            token_ids=score_ids,
            support=support_ids,
            # ZeRO-3 empties the parameters when this call ends. The engine saves an alias of the weight, which stays.
            linear_bias=None if bias is None else bias.clone(),
            logit_scale=logit_scale,
            softcap=softcap,
            temperature=temperature,
        )
        is_top1 = None if found.predicted is None else found.predicted == targets
        results = found.logprobs, found.entropy, found.log_sum_squared_probs, found.mean_logit, is_top1
        return (*results, found.token_logprobs) if self.takes_ids else results


def _from_logits(
    logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    target = index if row_mask is None else index.masked_fill(row_mask == 0, -100)
    found = token_stats(logits, target, stats=("entropy",), temperature=temperature)
    return found.logprobs, found.entropy


def _obstacle(weight: Tensor, outputs: tuple[str, ...], **numbers: float | None) -> str | None:
    """Why Tigon cannot serve this call, if it cannot."""
    for output in outputs:
        if output != "log_probs" and output not in _STATS:
            return f"Tigon does not know the output {output!r}"
    for name, number in numbers.items():
        if number is not None and not number > 0:
            return f"{name} is {number}, and Tigon needs it above 0"
    return None if is_dense(weight) else f"the head's weight is a {type(weight).__name__}, and not a plain tensor"


def _arguments(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _warn(reason: str) -> None:
    warnings.warn(f"TRL keeps its own code for log-probabilities, because {reason}.", stacklevel=3)
