"""Remembers a deferred call of the head, so that the head can run later as it would have run then."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tigon.patching.adapters import applied_adapters, is_dense, saved_copy
from tigon.patching.batch.outputs import HeadWatch
from tigon.patching.guards import hooks_of
from tigon.patching.loss.warn import warn_of_logits
from tigon.runtime.modes import inside_autograd_function, saving_hooks

Step = Callable[[Tensor], Tensor]

UNFUSE = "Use tigon.patch(model, loss=False)."


class Deferral:
    """The state of one call of a model that has told its head to return lazy logits."""

    def __init__(self, request: Any = None) -> None:
        self.request = request  # a `logprobs.Request`, if the call has `return_logprobs=True`
        self.with_grad, self.hooks = torch.is_grad_enabled(), None if torch.compiler.is_compiling() else saving_hooks()
        self.why_real: str | None = "the model does not call its head as it can defer"  # None once a loss is fused
        self.watches: list[HeadWatch] = []  # for an input whose padding was dropped

    def is_open(self) -> bool:
        """Whether the head may defer at this point of the call.

        It may not under a `no_grad` that began within the call: that is a teacher's pass, whose weights may be gone by
        the next line. Nor may it in a checkpoint that began within the call, whose second pass runs when the head no
        longer defers.
        """
        if self.with_grad and not torch.is_grad_enabled():
            return False
        return torch.compiler.is_compiling() or saving_hooks() == self.hooks


class Tape:
    """One call of the head, and the steps that lead from its logits to every `LazyLogits` made from them."""

    def __init__(self, head: Any, hidden: Tensor) -> None:
        self.head, self.hidden, self.deferral = head, hidden, head._tigon_defers or Deferral()
        # Hooks put weights in place by themselves.
        parts = [] if any(hooks_of(x) or "forward" in x.__dict__ for x in head.modules()) else head.modules()
        self.weights = [(x._parameters, name, p) for x in parts for name, p in x._parameters.items() if is_dense(p)]
        self.data = [] if torch.compiler.is_compiling() else [(p, p.detach()) for _, _, p in self.weights]
        self.grad_enabled = torch.is_grad_enabled()
        self.autocast_dtype = _autocast_dtype(hidden)
        self.state = self._state()
        self.steps: list[tuple[int, Step]] = []  # the position of the operand, and what was done to it
        self.tensors: list[Tensor] | None = None
        self.fused = False
        self.why_real = "the model uses them for more than a cross entropy"
        for watch in self.deferral.watches:
            watch.on_call(self)

    def is_open(self) -> bool:
        return self.tensors is None and torch.is_grad_enabled() == self.grad_enabled

    def call_head(self, call: Callable[..., Any], hidden: Tensor, **arguments: Any) -> Any:
        """Runs `call(head, hidden, ...)` with the weights and the autocast state of the model's original call."""
        if self.state is not None and self._state() not in (None, self.state):
            raise RuntimeError(
                "This model writes to its head's input or weight, or switches the head's adapters, before it uses the "
                f"logits. The fused loss cannot follow that. {UNFUSE}"
            )
        dtype = self.autocast_dtype
        with self._own_weights():
            if dtype == _autocast_dtype(hidden):
                return call(self.head, hidden, **arguments)
            with torch.autocast(hidden.device.type, dtype, enabled=dtype is not None):
                return call(self.head, hidden, **arguments)

    @contextlib.contextmanager
    def _own_weights(self) -> Iterator[None]:
        """Puts back the original call's weights, which `functional_call` or a write to `.data` may have swapped."""
        tables = [(table, name, then, table[name]) for table, name, then in self.weights if table[name] is not then]
        data = [(p, then, p.data) for p, then in self.data if not p.is_set_to(then)]
        for table, name, then, _ in tables:
            table[name] = then
        for p, then, _ in data:
            p.data = then
        try:
            yield
        finally:
            for table, name, _, now in tables:
                table[name] = now
            for p, _, now in data:
                p.data = now

    def replay(self) -> list[Tensor]:
        """Computes the real logits and each step's result.

        Doing all at once lets a later write reach just its views.
        """
        if self.grad_enabled and inside_autograd_function():
            raise RuntimeError(
                "This model hands its logits to a custom autograd.Function, which the fused loss cannot follow. "
                f"{UNFUSE}"
            )
        if self.tensors is None:
            for watch in self.deferral.watches:
                watch.on_logits()
            warn_of_logits(self.head, self.why_real)
            self.deferral.why_real = self.why_real
            with self._outside_inference_mode(), torch.set_grad_enabled(self.grad_enabled):
                tensors = [self.call_head(nn.Module.__call__, self.hidden)]
                for operand, step in self.steps:
                    tensors.append(step(tensors[operand]))
            self.tensors = tensors
        return self.tensors

    def _state(self) -> tuple[Any, ...] | None:
        """What must stay as it was when the model called the head. Compiled code cannot read it."""
        if torch.compiler.is_compiling():
            return None
        versions = [x._version for x in (self.hidden, *[data for _, data in self.data]) if not x.is_inference()]
        return versions, applied_adapters(self.head) if "lora_A" in self.head._modules else saved_copy(self.head)

    def _outside_inference_mode(self) -> contextlib.AbstractContextManager[Any]:
        """Leaves inference mode if the original call had gradients, since no graph is recorded in it."""
        is_inside = self.grad_enabled and not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
        return torch.inference_mode(False) if is_inside else contextlib.nullcontext()


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None
