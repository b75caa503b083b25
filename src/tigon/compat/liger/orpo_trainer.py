"""TRL's ORPO trainer, on the log-probabilities of a model with a fused head."""

import math
from importlib import import_module
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tigon.compat.heads import gathered
from tigon.losses.preference import orpo_loss
from tigon.patching import Owner, find_owners, fuse, fusion_of, head_layer

__all__ = ["LigerORPOTrainer"]

_IGNORED = -100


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
    A mean of logits is the mean hidden state times the head's mean row. A softcap is left out.
    """

    def __init__(self, sequences: int, positions: int) -> None:
        self.sequences, self.positions = sequences, positions
        self.found = torch.full((2,), math.nan)  # of the chosen and the rejected

    def __call__(self, hidden: Tensor, head: Tensor, *, linear_bias: Tensor | None, **options: Any) -> Tensor:
        if len(hidden) % self.sequences == 0:  # else the model has picked tokens by itself
            with torch.no_grad():
                found = self._product(hidden, head) + (0 if linear_bias is None else _mean_row(linear_bias))
                if "lora_hidden" in options:
                    found = found + self._product(options["lora_hidden"], options["lora_weight"])
                self.found = found * options["logit_scale"]
        return hidden.new_zeros((), dtype=torch.float32)

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        x = x.unflatten(0, (2, self.sequences // 2, -1))[:, :, : self.positions]
        return (x.mean((1, 2), dtype=torch.float32) * _mean_row(weight)).sum(-1)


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
