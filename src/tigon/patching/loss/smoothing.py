"""Fuses `Trainer`'s label smoothing.

`Trainer.compute_loss` keeps the labels from the model, and gives them to its `LabelSmoother` with the model's output.
By then FSDP has sharded the head again. So the model's call takes the labels from that frame, and returns the summed
loss in the place of its logits. For that one output, the trainer gets a smoother that only divides.
"""

import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.patching.guards import is_original
from tigon.patching.loss.callers import trainer_call, trainer_wants_only_loss
from tigon.patching.loss.lazy import LazyLogits
from tigon.runtime.checkpoints import checkpoint_pass


@dataclass
class Smoothing:
    """One call's fused label smoothing. It briefly takes the place of the trainer's smoother."""

    trainer: Any
    smoother: Any  # the trainer's own
    target: Tensor  # what each position predicts
    is_causal: bool
    total: Tensor | None = None

    @staticmethod
    def of_caller() -> "Smoothing | str | None":
        """None unless `Trainer` calls the model to smooth its labels. A string says why that needs the logits."""
        if (found := trainer_call()) is None:
            return None
        arguments, is_hooked = found
        trainer, labels = arguments["self"], arguments.get("labels")
        if labels is None or trainer.compute_loss_func is not None:
            return None
        if isinstance(smoother := trainer.label_smoother, Smoothing):  # an error came between the model and the loss
            smoother = trainer.label_smoother = smoother.smoother
        is_own = is_original(type(smoother).__call__, "transformers.trainer_pt_utils.LabelSmoother.__call__")
        if not (is_own and 0 <= smoother.epsilon <= 1 and type(labels) is Tensor):
            return "Trainer's label smoother is not transformers' own, with a factor from 0 to 1"
        if is_hooked:
            return "a hook on the model may read the logits before Trainer smooths the labels"
        if checkpoint_pass() is not None:
            return "Trainer smooths the labels, and a checkpoint calls the model again without them"
        if arguments["return_outputs"] and not trainer_wants_only_loss():
            return "Trainer smooths the labels, and its compute_loss is asked for the model's outputs"
        ignored = smoother.ignore_index
        target = labels.where(labels == ignored, labels.clamp(min=0)).long()  # as the smoother reads them
        if is_causal := _is_shifted_by(trainer, arguments["model"]):
            target = F.pad(target[..., 1:], (0, 1), value=ignored)
        return Smoothing(trainer, smoother, target, is_causal)

    def options(self) -> dict[str, Any]:
        """The keywords by which a model's call would name the same targets."""
        return {"shift_labels": self.target, "ignore_index": self.smoother.ignore_index}

    def score(self, output: Any) -> Any:
        """The output, with the summed loss for its logits if those are still lazy."""
        logits, self.total = _logits_in(output), None
        if not isinstance(logits, LazyLogits) or logits.shape[:-1] != self.target.shape:
            return output
        if isinstance(rows := logits.flatten(0, -2), LazyLogits):
            target, smoother = self.target.to(logits.device).flatten(), self.smoother
            self.total = rows.fused_cross_entropy(target, smoother.ignore_index, "sum", smoother.epsilon)
        if self.total is None:
            return output
        if not isinstance(output, dict):
            return (self.total, *output[1:])
        output["logits"] = self.total
        return output

    def hand_over(self) -> None:
        """Makes this object the trainer's smoother for its next call, if the loss was fused."""
        if self.total is not None:
            self.trainer.label_smoother = self

    def __call__(self, output: Any, labels: Tensor, shift_labels: bool = False, **options: Any) -> Tensor:
        """Divides the summed loss, and puts the trainer's smoother back. transformers 5.6 passes no count."""
        self.trainer.label_smoother = self.smoother
        if (total := _logits_in(output)).ndim:
            return self.smoother(output, labels, shift_labels, **options)
        count = options.pop("num_items_in_batch", None)
        if options or shift_labels != self.is_causal:
            raise RuntimeError("This Trainer smooths labels in a way that Tigon does not know. Patch with loss=False.")
        assert self.total is not None
        total = total if total.dtype == self.total.dtype else self.total  # FSDP's `output_dtype` is meant for logits
        count = (self.target != self.smoother.ignore_index).sum().clamp(min=1) if count is None else count
        return total / (count.to(total.device) if torch.is_tensor(count) else count)


def _logits_in(output: Any) -> Any:
    """The item of the output that the smoother takes for the logits."""
    return output.get("logits") if isinstance(output, dict) else output[0] if type(output) is tuple else None


def _is_shifted_by(trainer: Any, model: Any) -> bool:
    """Whether the trainer shifts this model's labels, which it decides by the name of the model's class."""
    source = sys.modules["transformers.trainer"]
    model = trainer.accelerator.unwrap_model(model)
    name = (model.base_model.model if source._is_peft_model(model) else model)._get_name()
    return name in source.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
