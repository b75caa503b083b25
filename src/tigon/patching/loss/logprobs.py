"""`return_logprobs=True`: each label's log-probability, from the cross entropy that the model itself takes.

Only that call shows which position predicts which label, and the logits as they are once scaled and capped. Lazy logits
report it themselves. On real ones a `TorchFunctionMode` sees it.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tigon.ops.cross_entropy.op import cross_entropy
from tigon.patching.guards import interference
from tigon.patching.loss.alignment import align, by_label
from tigon.patching.loss.callers import labels_given_to_peft
from tigon.patching.loss.lazy import LazyLogits, materialised, unwrapped
from tigon.patching.loss.outputs import with_logprobs
from tigon.patching.loss.tape import Deferral
from tigon.patching.modules.rebind import forwards_of, names_read
from tigon.patching.swap import Fusion
from tigon.runtime.device import is_capturing, read_later
from tigon.runtime.modes import is_symbolic, run_while_compiling
from tigon.runtime.sharding import any_dtensor

KEYWORD = "return_logprobs"
_FAILED = "Tigon cannot return logprobs, because "
_OTHER_TARGETS = f"{_FAILED}the targets of the model's cross entropy are not the call's labels, in their order."
NOT_TAKEN = (
    f"{_FAILED}no patched language model took {KEYWORD} from this call. Pass it to the model that has the head, and "
    "not to its backbone or to super().forward. That model must not be patched with loss=False."
)


# Each label's row of a cross entropy, and whether its targets are the labels: a tensor where the host cannot read it.
_Alignment = tuple[Tensor, Callable[[], int] | Tensor]


class Request(TorchFunctionMode):
    """One call's request for logprobs. Entered, it looks for a cross entropy of real logits."""

    spares_fusions = True

    def __init__(self, labels: Any, kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.is_shifted = kwargs.get("shift_labels") is not None
        self.labels = kwargs["shift_labels"] if self.is_shifted else labels
        if not isinstance(self.labels, Tensor):
            raise ValueError(f"{KEYWORD} is True, which needs a tensor as labels or shift_labels")
        self.attention_mask, self.ignore_index = kwargs.get("attention_mask"), kwargs.get("ignore_index", -100)
        self.call = Deferral()
        self.found: list[tuple[Tensor, Tensor, Any]] = []  # of each cross entropy: logprobs [rows], and alignment
        self.is_watching, self.modes = False, torch._C._len_torch_function_stack()

    @staticmethod
    def taken_from(kwargs: dict[str, Any], labels: Any) -> "Request | None":
        """Removes the keyword from `kwargs`, and returns a request if it was True."""
        if (is_asked := kwargs.pop(KEYWORD)) is not None and not isinstance(is_asked, bool):
            raise TypeError(f"{KEYWORD} is {is_asked!r}; expected True or False")
        return Request(labels, kwargs) if is_asked else None

    def on_head(self) -> None:
        """Enters the mode when the head is called, in case its logits become real.

        The layers thus do not pay for it.
        """
        if torch.compiler.is_compiling() or self.is_watching:
            return
        if torch._C._len_torch_function_stack() == self.modes:  # a mode of the model's would end before this one
            self.is_watching = True
            self.__enter__()

    def stop(self) -> None:
        if self.is_watching:
            self.is_watching = False
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, count = kwargs or {}, len(self.found)
        if func is Tensor.unflatten and torch.compiler.is_compiling():  # Dynamo in torch 2.11 cannot enter it
            return torch.unflatten(*args, **kwargs)
        result = unwrapped(func)(*args, **kwargs)
        if func is F.cross_entropy and len(self.found) == count:
            given = {**dict(zip(("input", "target"), args, strict=False)), **kwargs}
            logits, target = materialised(given["input"]), given["target"]
            if logits.ndim > 1 and not target.is_floating_point():
                self._score(logits.movedim(1, -1), target, given.get("ignore_index", -100))
        return result

    def align(self, target: Tensor, ignore_index: int) -> _Alignment:
        """Matches the labels to `target`. Call it before the loss, so that the device has work while the host reads."""
        rows, agrees = align(self.labels, self.attention_mask, _local(target).flatten(), ignore_index)
        is_unread = torch.compiler.is_compiling() or is_symbolic() or agrees.is_meta or is_capturing(agrees.device)
        return rows, agrees if is_unread else read_later(agrees)

    def record(self, logprobs: Tensor, alignment: _Alignment) -> None:
        self.found.append((_local(logprobs).flatten(), *alignment))

    def _score(self, logits: Tensor, target: Tensor, ignore_index: int) -> None:
        """Records the log-probabilities of real `logits` [..., classes]."""
        if not self.call.is_open():  # a teacher's pass, or a checkpoint whose second pass would not repeat this
            return
        alignment, target = self.align(target, ignore_index), target.long()
        if interference() is None:  # it saves no second tensor of the logits' size
            logprobs = 0.0 - cross_entropy(logits, target, ignore_index=ignore_index, reduction="none")
        else:
            wide, ids = torch.promote_types(logits.dtype, torch.float32), target.masked_fill(target == ignore_index, 0)
            logprobs = logits.log_softmax(-1, dtype=wide).gather(-1, ids[..., None])
        self.record(logprobs, alignment)

    def score_output(self, output: Any) -> None:
        """With `shift_labels`, scores the output's logits if the model has taken no cross entropy of them."""
        if self.found or not self.is_shifted:
            return
        items = output[:3] if isinstance(output, tuple) else [output.get("logits")] if isinstance(output, dict) else []
        for logits in items:
            if isinstance(logits, (Tensor, LazyLogits)) and logits.shape[:-1] == self.labels.shape:
                target = self.labels.to(logits.device).flatten()
                if isinstance(rows := logits.flatten(0, -2), LazyLogits):
                    rows.fused_cross_entropy(target, self.ignore_index, "none")
                if not self.found:
                    self._score(materialised(rows), target, self.ignore_index)
                return

    def run_on_logits(self, forward: Callable[[], Any], cls: type) -> Any:
        """Runs `forward`, the call of a model of class `cls` whose head does not defer, under this mode."""
        if torch.compiler.is_compiling() and not self.is_shifted and names_loss_module(cls):
            return torch.compiler.disable(self.run_on_logits)(forward, cls)
        with self:
            output = forward()
        self.score_output(output)
        return output

    def added_to(self, output: Any, was_deferred: bool) -> Any:
        """The output with its `logprobs`. Raises unless exactly one cross entropy was of the call's labels."""
        if not self.found:
            remedy = "skip_logits=False or shift_labels" if was_deferred else "shift_labels"
            raise RuntimeError(
                f"{_FAILED}it saw no F.cross_entropy of the model's logits, which tells what each position predicts. "
                f"The model or its loss_function computes another loss, or does so in a checkpoint. Pass {remedy}."
            )
        found = [each for each in self.found if isinstance(each[2], Tensor) or each[2]()]
        if not found:
            raise RuntimeError(_OTHER_TARGETS)
        if len(found) > 1:
            raise RuntimeError(f"{_FAILED}the model takes {len(found)} cross entropies that may be of its labels.")
        logprobs, rows, agrees = found[0]
        if isinstance(agrees, Tensor):
            torch._assert_async(agrees, _OTHER_TARGETS)
        if not self.is_shifted and (given := labels_given_to_peft()) is not None:
            rows = rows[..., -given.shape[-1] :]  # prompt tuning puts its virtual tokens in front
        return with_logprobs(output, by_label(logprobs, rows))


@dataclass(frozen=True)
class LogprobsOnly(Fusion):
    """Gives `return_logprobs` to a model whose loss cannot be fused."""

    labels_position: int

    name: ClassVar[str] = "logprobs_only"

    def members(self, base: Any) -> dict[str, Any]:
        position, is_free = self.labels_position, is_keyword_free(base)

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if is_free and KEYWORD in kwargs:
                labels = args[position] if position < len(args) else kwargs.get("labels")
                if (request := Request.taken_from(kwargs, labels)) is not None:
                    output = request.run_on_logits(lambda: base.forward(self, *args, **kwargs), base)
                    return request.added_to(output, False)
            return base.forward(self, *args, **kwargs)

        return {"forward": forward}


def is_keyword_free(cls: type) -> bool:
    """Whether the model's own `forward` has no parameter named `return_logprobs`."""
    return not any(KEYWORD in inspect.signature(forward).parameters for forward in forwards_of(cls))


@run_while_compiling
def names_loss_module(cls: type) -> bool:
    """Whether `forward` names `CrossEntropyLoss`. Dynamo traces that itself, hidden from lazy logits and modes."""
    return any("CrossEntropyLoss" in names_read(forward) for forward in forwards_of(cls))


def _local(x: Any) -> Tensor:
    return x.full_tensor() if any_dtensor(x) else x
