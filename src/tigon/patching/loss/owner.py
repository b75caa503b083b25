"""Fuses a language model's head with its cross entropy.

Two modules change. The owner, which takes `labels`, tells the head to defer; the head then returns `LazyLogits`.
Shifting, `num_items_in_batch` and auxiliary losses stay the model's own code.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import nn

from tigon.ops.linear_loss.ignored_tokens import counting_labels
from tigon.patching.batch.calls import with_loss
from tigon.patching.batch.scored import Scored
from tigon.patching.guards import (
    has_foreign_hooks,
    has_global_hooks,
    hooks_of,
    interference,
    is_original,
    runs_class_forward,
)
from tigon.patching.loss import trl_hint
from tigon.patching.loss.callers import CPT, peft_reads_logits, trainer_wants_only_loss
from tigon.patching.loss.head import HOOKED, fuse_head, is_fused, linear_of, obstacle
from tigon.patching.loss.logprobs import KEYWORD, LogprobsOnly, Request, is_keyword_free, names_loss_module
from tigon.patching.loss.outputs import with_shifted_loss, without_lazy_logits
from tigon.patching.loss.smoothing import Smoothing
from tigon.patching.loss.tape import Deferral
from tigon.patching.loss.warn import is_training_step, warn_of_logits
from tigon.patching.modules.embedding import with_tied_weights
from tigon.patching.modules.rebind import forwards_of, globals_read, names_read
from tigon.patching.swap import Fusion, fuse, fusion_of, unfuse
from tigon.patching.variants import attach_state, note_call
from tigon.runtime.modes import run_while_compiling

_ONLY_SHIFTED = (
    "the call has shift_labels but no labels",
    "Pass skip_logits=True to fuse the loss, or False to accept this.",
)
_EVAL_MODE = (
    "the model is in eval mode, as from_pretrained leaves it, although this call has labels and gradients",
    "To train, call model.train(), or pass skip_logits=True. To evaluate, use torch.no_grad() or skip_logits=False.",
)
_NO_LABELS = (
    "a training call has no labels",
    "Pass labels to the model; Trainer keeps them from it if given compute_loss_func. For a loss of your own, also "
    "pass return_logprobs=True, and compute it from the output's logprobs, as in an override of Trainer.compute_loss. "
    "To accept this, pass skip_logits=False or patch with loss=False.",
)


@dataclass(frozen=True)
class Owner(Fusion):
    """The fusion for the model that takes `labels` and holds the head."""

    head_path: tuple[str, ...]  # looked up at every call, because resizing and adapters replace the head
    memory_budget: int | None

    name: ClassVar[str] = "loss"
    # A subclass that takes further arguments sets this to `around(forward, model, *args, **kwargs)`.
    around: ClassVar[Callable[..., Any] | None] = None

    def members(self, base: Any) -> dict[str, Any]:
        head_path = self.head_path

        # A new head is prepared at once: the next call may be compiled, and then cannot change a class.
        def set_output_embeddings(self: nn.Module, *args: Any, **kwargs: Any) -> None:
            base.set_output_embeddings(self, *args, **kwargs)
            _prepare_head(self)

        def __setattr__(self: nn.Module, name: str, value: Any) -> None:
            base.__setattr__(self, name, value)
            if (name,) == head_path and isinstance(value, nn.Module):
                _prepare_head(self)
            elif name == "qconfig":  # torch.ao goes on to the children, and looks each up by its exact class
                for module in self.modules():
                    if type(module).__module__.startswith("torch.nn."):
                        unfuse(module)

        def inner(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return base.forward(self, *args, **kwargs)  # as it is now: other code may have replaced it

        def get_output_embeddings(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if is_training_step(self):
                trl_hint.on_head_request(self, sys._getframe(1))
            return base.get_output_embeddings(self, *args, **kwargs)

        return {
            "forward": _owner_forward(base, inner, type(self).around, self.head_path),
            "get_output_embeddings": get_output_embeddings,
            "set_output_embeddings": set_output_embeddings,
            "__setattr__": __setattr__,
        }

    def attach(self, module: Any) -> None:
        """Fuses the present head. Each call checks the head again, since it may be replaced."""
        attach_state(module, self, "loss")
        _prepare_head(module)
        if not runs_class_forward(module) and inspect.unwrap(module.forward).__module__ != __name__:
            # A wrapper on the instance, such as accelerate's autocast, hides the class: go around it.
            forward = _owner_forward(type(module), _call_wrapper, type(self).around, self.head_path)
            vars(forward)["__wrapped__"] = type(module).forward  # what accelerate's `unwrap_model` is to arrive at
            vars(module).update(_wrapper_beneath_tigon=module.forward, forward=MethodType(forward, module))

    def detach(self, attributes: dict[str, Any]) -> None:
        if "_wrapper_beneath_tigon" in attributes and getattr(attributes["forward"], "__globals__", None) is globals():
            attributes["forward"] = attributes.pop("_wrapper_beneath_tigon")


def find_owners(module: Any, prefix: str = "") -> Iterator[tuple[str, nn.Module, tuple[str, ...]]]:
    """For each outermost model that takes labels: the full name of its head, the model, and the path between."""
    is_model = hasattr(type(module), "set_output_embeddings") and _labels_position(type(module)) is not None
    if is_model:
        head = module.get_output_embeddings()
        head = getattr(module, "lm_head", None) if head is None else head
        for name, descendant in module.named_modules():
            if descendant is head:
                yield prefix + name, module, tuple(name.split("."))
                return
    inner = [owner for name, child in module.named_children() for owner in find_owners(child, f"{prefix}{name}.")]
    if is_model and len(inner) == 1:  # it may keep the labels, and take only logits from the language model inside it
        name = inner[0][0]
        inner = [(name, module, tuple(name.removeprefix(prefix).split(".")))]
    yield from inner


def fuse_loss(owner: nn.Module, head_path: tuple[str, ...], memory_budget: int | None) -> str | None:
    """Fuses the model's loss and returns None, or returns the reason why it cannot."""
    if isinstance(head := _find_head(owner, head_path), str):
        reason = head
    elif any(type(p).__module__.partition(".")[0] != "torch" for p in linear_of(head).parameters()):
        reason = "the head's weight is quantised"
    else:
        fuse(owner, Owner(head_path, memory_budget))
        return None
    position = _labels_position(type(owner))
    assert position is not None
    fuse(owner, LogprobsOnly(position))
    return reason


def head_layer(owner: nn.Module) -> nn.Module | None:
    """The linear layer that would compute this model's fused loss, if there is one."""
    head = _prepare_head(owner) if isinstance(fusion_of(owner), Owner) else None
    return linear_of(head) if isinstance(head, nn.Module) else None


def is_deferring(owner: nn.Module) -> bool:
    """Whether the running call of this model has told its head to defer."""
    return isinstance(fusion_of(owner), Owner) and bool(getattr(_prepare_head(owner), "_tigon_defers", None))


def inherited_forward(cls: type[nn.Module]) -> Callable[..., Any]:
    """`cls.forward`, for a subclass to call through `super()`. Its `skip_logits` overrules the outer call's."""

    def inner(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return cls.forward(self, *args, **kwargs)

    choosing = _owner_forward(cls, inner, None, None)

    def forward(self: nn.Module, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        if skip_logits is None or bool(skip_logits) == is_deferring(self):
            return inner(self, *args, **kwargs)
        if skip_logits:
            return choosing(self, *args, skip_logits=True, **kwargs)
        head: Any = _prepare_head(self)
        deferral, head._tigon_defers = head._tigon_defers, None
        try:
            return inner(self, *args, **kwargs)
        finally:
            head._tigon_defers = deferral

    return forward


def _call_wrapper(owner: Any, *args: Any, **kwargs: Any) -> Any:
    return owner._wrapper_beneath_tigon(*args, **kwargs)


def _owner_forward(
    cls: type[nn.Module], inner: Callable[..., Any], around: Callable[..., Any] | None, head_path: Sequence[str] | None
) -> Callable[..., Any]:
    """A `forward` that takes `skip_logits` and `return_logprobs`, and runs `inner` with the loss fused if it can.

    If `head_path` is given, each call's outcome is noted for `explain`.
    """
    position, head_name = _labels_position(cls), None if head_path is None else ".".join(head_path)
    assert position is not None
    takes_request = is_keyword_free(cls)

    def forward(self: nn.Module, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        if not isinstance(fusion_of(self), Owner):  # unpatched, but still called by a wrapper that was added in between
            return inner(self, *args, **kwargs)
        if head_name is not None:
            note_call(self, "loss", "the call did not finish", head_name)
        has_labels = (labels := args[position] if position < len(args) else kwargs.get("labels")) is not None
        only_shifted = not has_labels and kwargs.get("shift_labels") is not None and not kwargs.get(trl_hint.OWN_HEAD)
        request = Request.taken_from(kwargs, labels) if takes_request and KEYWORD in kwargs else None
        if request is not None and skip_logits is None and not peft_reads_logits():
            skip_logits = True
        smoothing, refusal = None, None
        if not has_labels and request is None:
            smoothing, refusal = _smoothing(self, skip_logits, kwargs)
        if smoothing is not None:
            skip_logits, has_labels, labels = True, True, smoothing.target
        head: Any = refusal or _head_to_defer(self, cls, skip_logits, has_labels, only_shifted, kwargs)

        def run() -> Any:
            output = inner(self, *args, **kwargs)
            if smoothing is not None:
                return smoothing.score(output)
            return with_shifted_loss(self, output, kwargs) if only_shifted else output

        reason: str | None
        if isinstance(head, str):
            output, reason = run() if request is None else request.run_on_logits(run, cls), head
        elif torch.compiler.is_compiling():
            output, reason = _run_deferring(run, head, None, request)
        else:
            scored = Scored.of(labels, kwargs if smoothing is None else smoothing.options())
            counted = None if "shift_labels" in kwargs else labels
            output, reason = with_loss(lambda: _run_deferring(run, head, counted, request), scored, args, kwargs)
        if smoothing is not None:
            smoothing.hand_over()
        if head_name is not None:
            note_call(self, "loss", reason or None, head_name, is_end=True)
        return output if request is None else request.added_to(output, not isinstance(head, str))

    def extended(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        assert around is not None
        return around(forward, self, *args, **kwargs)

    # Trainer and `generate` read the signature. With `functools.wraps`, accelerate would peel this function off.
    outermost = forward if around is None else extended
    vars(outermost)["__signature__"] = inspect.signature(cls.forward)
    return outermost


def _run_deferring(run: Callable[[], Any], head: Any, labels: Any, request: Request | None) -> tuple[Any, str | None]:
    """Runs the model once with a deferring head. Returns the output, and why it built logits after all, or None."""
    outer = head._tigon_defers  # a wrapper from before the last `patch` makes a call within the call
    head._tigon_defers = deferral = Deferral(outer.request if request is None and outer else request)
    if request is not None:
        request.found = []
    try:
        if type(labels) is not torch.Tensor:
            output = with_tied_weights(run)
        else:
            with counting_labels(labels):
                output = with_tied_weights(run)
    finally:
        head._tigon_defers = outer
        if request is not None:
            request.stop()
    if request is not None:
        request.score_output(output)
    return without_lazy_logits(output), deferral.why_real


def _smoothing(owner: nn.Module, skip_logits: bool | None, kwargs: Any) -> tuple[Smoothing | None, str | None]:
    """For a call without labels: `Trainer`'s label smoothing if it can be fused, or else why not."""
    has_options = getattr(owner, "_tigon_loss", None) is not None  # Liger's, which are for the model's own loss
    if not (skip_logits is None or skip_logits) or kwargs.get(trl_hint.OWN_HEAD) or has_options:
        return None, None
    if not isinstance(found := Smoothing.of_caller(), str):
        return found, None
    if is_training_step(owner):
        warn_of_logits(owner, found)
    return None, found


def _head_to_defer(
    owner: nn.Module, cls: type, skip_logits: bool | None, has_labels: bool, only_shifted: bool, kwargs: dict[str, Any]
) -> nn.Module | str:
    """The head if this call's loss can be fused, and else the reason. Warns a training call of logits not asked for."""
    if kwargs.get(trl_hint.OWN_HEAD):
        return "" if trl_hint.install_was_called else trl_hint.NOT_INSTALLED
    if skip_logits is None:
        skip_logits = has_labels and (owner.training or trainer_wants_only_loss())
        if skip_logits and peft_reads_logits():
            warn_of_logits(owner, CPT)
            return CPT
        if not has_labels and is_training_step(owner):
            warn_of_logits(owner, *(_ONLY_SHIFTED if only_shifted else _NO_LABELS))
        elif has_labels and not skip_logits and torch.is_grad_enabled():
            warn_of_logits(owner, *_EVAL_MODE)
        if has_labels and not skip_logits:
            return "the model is in eval mode"
    if not (skip_logits and (has_labels or only_shifted)):
        return "the call asks for logits" if has_labels or only_shifted else "the call has no labels"
    if torch.compiler.is_compiling() and _sees_through_lazy_logits(cls):
        return "compiled, its forward would not take lazy logits for a tensor"
    if isinstance(head := interference() or replaced_cross_entropy() or _prepare_head(owner), str):
        warn_of_logits(owner, head)
    return head


def replaced_cross_entropy() -> str | None:
    is_own = is_original(nn.functional.cross_entropy, "torch.nn.functional.cross_entropy")
    return None if is_own else "other code has replaced PyTorch's cross_entropy"


@run_while_compiling
def _sees_through_lazy_logits(cls: type[nn.Module]) -> bool:
    """Whether the model's code could tell, when compiled, that lazy logits are no tensor."""
    functions = [inspect.unwrap(forward) for forward in forwards_of(cls)]
    own = [each for each in functions if not each.__module__.startswith(("transformers.", "torch.", "tigon."))]
    own += [x for each in own for x in globals_read(each).values() if getattr(x, "__module__", "") == each.__module__]
    if any({"is_tensor", "Tensor"}.intersection(names_read(each)) for each in own):
        return True
    return names_loss_module(cls)


def _labels_position(cls: type[nn.Module]) -> int | None:
    """Where `labels` stands among a call's positional arguments. None if the class takes no labels."""
    for forward in forwards_of(cls):
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        for position, parameter in enumerate(parameters):
            if parameter.name == "labels":
                return sys.maxsize if parameter.kind is parameter.KEYWORD_ONLY else position
        if not any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters):
            break
    return None


def _find_head(owner: nn.Module, path: tuple[str, ...]) -> nn.Module | str:
    """The layer that makes the logits, or the reason why it cannot defer them."""
    if owner.__dict__.get("_loss_function") is not None:
        return "the model has a loss_function of its own"
    modules: list[Any] = [owner]
    for name in path:
        modules.append(getattr(modules[-1], name))
    _, *between, head = modules
    if has_global_hooks() or any(has_foreign_hooks(module) or "forward" in module.__dict__ for module in between):
        return HOOKED
    if any(hooks_of(module) for module in between):
        return "the head is sharded with a module around it"
    return obstacle(head) or head


def _prepare_head(owner: nn.Module) -> nn.Module | str:
    """The head, ready to defer, or the reason why it is not."""
    fusion = fusion_of(owner)
    assert isinstance(fusion, Owner)
    head = _find_head(owner, fusion.head_path)
    if isinstance(head, nn.Module) and not is_fused(head):
        if torch.compiler.is_compiling():
            return "the head was replaced after tigon.patch"
        fuse_head(head, fusion.memory_budget)
    return head
