"""TRL's ORPO trainer, on the log-probabilities of a model with a fused head."""

import math
from importlib import import_module
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tigon.compat.heads import gathered
from tigon.losses.preference import orpo_loss
from tigon.ops.linear_loss.lora import with_lora
from tigon.ops.token_stats.op import linear_token_stats
from tigon.patching import Owner, find_owners, fuse, fusion_of, head_layer

__all__ = ["LigerORPOTrainer"]

_IGNORED = -100
_COPIED_CLASSES = 2**14  # of the head at a time, to join them with an adapter's


def _base_trainer() -> Any:
    """TRL's `ORPOTrainer`. If TRL has none, a class that raises when it is used, so that the import still works."""
    reasons = []
    for path in ("trl.experimental.orpo", "trl"):
        try:
            return import_module(path).ORPOTrainer
        except (ImportError, AttributeError) as error:
            reasons.append(f"{path}: {error}")

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ImportError(f"LigerORPOTrainer needs a release of TRL that has an ORPOTrainer ({'; '.join(reasons)})")

    return type("NoORPOTrainer", (), {"__new__": refuse})


class _MeanLogits:
    """Records the mean chosen and rejected logits, which TRL logs.

    The fused head calls this in place of its loss, which is not needed, and only then is a sharded weight gathered.
    Dropped padding reaches the head as zeros, and does not count.
    """

    def __init__(self, sequences: int, positions: int) -> None:
        self.sequences, self.positions = sequences, positions
        self.found = torch.full((2,), math.nan)  # of the chosen and the rejected

    @torch.no_grad()
    def __call__(self, hidden: Tensor, head: Tensor, **options: Any) -> Tensor:
        if len(hidden) % self.sequences == 0:  # else the model has picked tokens by itself
            means = _mean_logits(hidden, head, **options)
            is_computed = self._by_side(hidden.any(-1))
            self.found = self._by_side(means).where(is_computed, 0).sum(-1) / is_computed.sum(-1)
        return hidden.new_zeros((), dtype=torch.float32)

    def _by_side(self, x: Tensor) -> Tensor:
        """[tokens] as [2, the positions that TRL averages], for the chosen and the rejected."""
        return x.view(2, self.sequences // 2, -1)[:, :, : self.positions].flatten(1)


def _mean_logits(
    hidden: Tensor, head: Tensor, *, linear_bias: Tensor | None, logit_scale: float, softcap: float | None,
    lora_hidden: Tensor | None = None, lora_weight: Tensor | None = None, memory_budget: int | None = None, **_: Any,
) -> Tensor:  # fmt: skip
    """Each token's mean logit. Without a softcap that is linear in the head, so its mean row stands for it."""
    adapters = [] if lora_hidden is None or lora_weight is None else [(lora_hidden, lora_weight)]
    if softcap is None:
        means = torch.stack([x @ _mean_row(w).to(x.dtype) for x, w in [(hidden, head), *adapters]]).float().sum(0)
        return logit_scale * (means if linear_bias is None else means + _mean_row(linear_bias))

    def capped(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        any_target = x.new_zeros(len(x), dtype=torch.long)
        stats = linear_token_stats(
            x, weight, any_target, stats=("mean_logit",), linear_bias=bias, logit_scale=logit_scale, softcap=softcap,
            memory_budget=memory_budget,
        )  # fmt: skip
        return gathered(stats.mean_logit)

    if lora_weight is None:
        return capped(hidden, head, linear_bias)
    total = hidden.new_zeros(len(hidden), dtype=torch.float32)
    for first in range(0, len(head), _COPIED_CLASSES):
        part = slice(first, first + _COPIED_CLASSES)
        x, weight, _frozen = with_lora(hidden, head[part], lora_hidden, lora_weight[part], copy=True)
        total += len(weight) * capped(x, weight, None if linear_bias is None else linear_bias[part])
    return total / len(head)


def _mean_row(x: Tensor) -> Tensor:
    return gathered(x.sum(0, dtype=torch.float32) / len(x))


class LigerORPOTrainer(_base_trainer()):  # type: ignore[misc]
    """TRL's `ORPOTrainer`, with no logits. It fuses the model's head with its loss, if no patch has."""

    def concatenated_forward(self, model: nn.Module, batch: dict[str, Any]) -> tuple[Tensor, ...]:
        """As TRL's, with the mean of the chosen and of the rejected logits in their place."""
        owner = self._fused_owner()
        if owner is None:
            return super().concatenated_forward(model, batch)
        joined = self.concatenated_inputs(
            batch, self.is_encoder_decoder, padding_value=self.padding_value, device=self.accelerator.device
        )
        ids, attention_mask, labels = (joined[f"concatenated_{x}"] for x in ("input_ids", "attention_mask", "labels"))
        pairs, first = len(ids) // 2, int(not self.is_encoder_decoder)  # nothing predicts a decoder's first token
        scored, extras = labels, {"output_router_logits": True} if self.aux_loss_enabled else {}
        if not self.is_encoder_decoder:  # TRL's NLL term covers the chosen prompts too
            scored = torch.cat([ids[:pairs].where(attention_mask[:pairs] == 1, _IGNORED), labels[pairs:]])

        means, head = _MeanLogits(len(ids), labels.shape[1] - first), head_layer(owner) or nn.Identity()
        vars(head)["_tigon_loss"] = means
        try:
            output = model(
                ids, attention_mask=attention_mask, labels=scored, use_cache=False, return_logprobs=True, **extras
            )
        finally:
            vars(head)["_tigon_loss"] = None
        if output.logits is not None:  # the head could not defer
            means.found = output.logits.detach()[:, : means.positions].unflatten(0, (2, -1)).mean((1, 2, 3))

        logprobs, completion = output.logprobs[:, first:].to(ids.device), labels[:, first:] != _IGNORED
        averages = logprobs.where(completion, 0).sum(-1) / completion.sum(-1).clamp(min=1)
        nll = -logprobs[:pairs].sum() / (scored[:pairs, first:] != _IGNORED).sum().clamp(min=1)
        auxiliary = [output.aux_loss] if self.aux_loss_enabled else []
        return *averages.chunk(2), *means.found.to(ids.device), nll, *auxiliary

    def odds_ratio_loss(self, policy_chosen_logps: Tensor, policy_rejected_logps: Tensor) -> tuple[Tensor, ...]:
        """As TRL's, but its first result is already a mean, and stays finite for an answer of probability 1."""
        found = orpo_loss(policy_chosen_logps, policy_rejected_logps, beta=1.0, nll_weight=0.0)  # TRL takes beta=0
        scaled = [self.beta * x for x in (-found.loss, found.chosen_rewards, found.rejected_rewards)]
        return *scaled, found.log_odds_ratio, found.log_odds_chosen

    def _fused_owner(self) -> nn.Module | None:
        """The module that owns the head, with its loss fused. `train` may rebuild the model, so each step asks."""
        for _, owner, head_path in find_owners(self.model):
            if fusion_of(owner) is None:
                fuse(owner, Owner(head_path, None))
            return owner
        return None
