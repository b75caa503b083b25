"""Follows one call of a model: which masks are left unbuilt, and whether its padding may be dropped.

Padding is dropped on the strength of the labels and of each layer's proof. What the model's code does around its layers
shows only as it runs. If that reads a dropped position after all, the call starts again with its padding, and so do
later calls of that kind from the outset.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from tigon.patching.batch import flash_samples, masks, outputs
from tigon.patching.batch.bounds import Bounds, Padding
from tigon.patching.batch.graphs import NOT_UNPADDED, Graphs, graphs_of, is_sharded
from tigon.patching.batch.layer_probe import WATCHED, is_watched
from tigon.patching.batch.own_positions import OwnPositions, is_one_range
from tigon.patching.batch.passes import Mode, PaddingIsRead, Pass, autograd_modes
from tigon.patching.batch.scored import Scored, trl_labels
from tigon.patching.collectives import may_communicate
from tigon.patching.guards import Unrecognised, has_global_hooks, interference, runs_users_code
from tigon.patching.loss import logprobs
from tigon.patching.swap import Fusion
from tigon.patching.variants import attach_state, note_call, state_of
from tigon.runtime.checkpoints import checkpoint_pass
from tigon.runtime.device import is_capturing
from tigon.runtime.modes import is_symbolic

_Result = TypeVar("_Result")
KEPT = "its padding is kept, because "
CHECKPOINTS = "the model checkpoints its layers by code of its own"


@dataclass(frozen=True)
class Batches(Fusion):
    """The fusion for a transformers model around a stack of layers. A language model has the loss's instead."""

    unpad: bool | None
    stacks: tuple[str, ...]  # looked up at every call, because wrappers replace layers
    graphs: bool = False
    has_own_attention: bool = False  # none is fused, so only a padded batch has anything to gain

    name: ClassVar[str] = "batches"

    def members(self, base: Any) -> dict[str, Any]:
        fusion, is_free = self, logprobs.is_keyword_free(base)

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if logprobs.KEYWORD in kwargs and kwargs[logprobs.KEYWORD] and is_free:  # transformers would ignore it
                raise RuntimeError(logprobs.NOT_TAKEN)
            if torch.compiler.is_compiling() or state_of(self, "unpad") is None:
                return base.forward(self, *args, **kwargs)
            scope = Scope(self, fusion, kwargs)
            if (call := current_call.get()) is not None and call.modes == autograd_modes():
                return call.enter(scope, lambda: base.forward(self, *args, **kwargs))
            scored = trl_labels() if kwargs.get("attention_mask") is not None else None
            call = Call(scored, (*args, *kwargs.values()), is_trls=True)
            return call.run(lambda: call.enter(scope, lambda: base.forward(self, *args, **kwargs)))

        return {"forward": forward}

    def attach(self, module: Any) -> None:
        attach_state(module, self, "unpad")
        attach_state(module, self, "graphs")
        module._tigon_history, module._tigon_graphs = {}, Graphs(self.graphs)
        module._tigon_positions = OwnPositions()


class Scope:
    """One of the nested transformers models that a call has entered, with the keywords that it was given."""

    def __init__(self, model: Any, fusion: Batches, kwargs: dict[str, Any]) -> None:
        self.model, self.fusion, self.kwargs = model, fusion, kwargs
        self.graphs = graphs_of(model)
        stacks = [stack for stack in self.stacks() if isinstance(stack, nn.ModuleList) and len(stack)]
        self.last_layer = stacks[-1][-1] if stacks and not fusion.has_own_attention else None
        self._second_layer = stacks[-1][1] if self.last_layer is not None and len(stacks[-1]) > 1 else None

    def watch(self, layer: nn.Module, hidden: Any) -> Callable[[], None] | None:
        """Before each layer, for the graphs to learn whether the host is the limit. Call the result after it."""
        if layer is self._second_layer:
            self.graphs.watch_backward(hidden)
        return self.graphs.watch_forward(hidden) if layer is self.last_layer else None

    @functools.cached_property
    def is_sharded(self) -> bool:
        return self.last_layer is not None and is_sharded(self.last_layer)

    def stacks(self) -> Iterator[Any]:
        for path in self.fusion.stacks:
            with contextlib.suppress(AttributeError):
                yield self.model.get_submodule(path)

    def backbones(self) -> Iterator[nn.Module]:
        """The innermost model around each stack. A multimodal model may make the masks for one within it."""
        for path in self.fusion.stacks:
            steps = [*itertools.accumulate(path.split("."), _child, initial=self.model)]
            yield next(part for part in reversed(steps) if part is not None and state_of(part, "graphs"))

    def asks_for(self, name: str) -> bool:
        return bool(self.kwargs.get(option := f"output_{name}", getattr(self.model.config, option, False)))


class Call:
    """One call of the outermost model, through its first attempt and, if that was wrong, its second."""

    def __init__(
        self, scored: Scored | None, inputs: Iterable[Any], kind: Hashable = None, is_trls: bool = False
    ) -> None:
        """`kind` is what else the model's own code may branch on. TRL reads the outermost model's output itself."""
        self.scored, self.kind, self.is_trls = scored, kind, is_trls and scored is not None
        self.modes = autograd_modes()
        self.versions = [(x, x._version) for x in inputs if type(x) is torch.Tensor and not x.is_inference()]
        self.scopes: list[Scope] = []
        self.passes: list[tuple[nn.Module, Pass]] = []
        self.outcomes: dict[nn.Module, str | None] = {}  # for the report
        self.paddings: list[Padding] = []
        self.offered: list[Bounds] = []  # of each mask, in the unpadded row
        self.has_lazy_masks = False
        # For the mixers of each model that the call is in: its attention's padded mask, and its packed samples.
        self.padded: dict[nn.Module, masks.LazyMask] = {}
        self.packed: dict[nn.Module, masks.Sequences | None] = {}
        self.refusal: str | None = None  # why there is a second attempt
        self._packing_checks: list[Callable[[], bool]] = []  # of positions that were taken to be unpacked

    def run(self, attempt: Callable[[], _Result], check: Callable[[Pass, _Result], None] | None = None) -> _Result:
        outer = current_call.set(self)
        try:
            return self._run(attempt, check)
        finally:
            current_call.reset(outer)
            for model, outcome in self.outcomes.items():
                note_call(model, "unpad", outcome)
                note_call(model, "graphs", graphs_of(model).outcome())

    def _run(self, attempt: Callable[[], _Result], check: Callable[[Pass, _Result], None] | None) -> _Result:
        rewind, is_kept = _saved_generators(None if self.scored is None else self.scored.labels.device), False
        try:
            result = attempt()
            if any(were_packed() for were_packed in self._packing_checks):
                self.refusal = "the model's own positions turned out to be packed"
            else:
                result, is_kept = self._checked(result, check), True
                return result
        except PaddingIsRead:
            if not any(source.reason for _, source in self.passes):  # it is that of a call around this one
                raise
        finally:
            for model, source in self.passes:
                source.end(is_kept)
                self._note_outcome(model, source.padding, source.outcome())
        result = None  # type: ignore[assignment]  # its activations are freed before the second attempt
        self.refusal = self.refusal or next(source.reason for _, source in self.passes if source.reason)
        if any(may_communicate(model) for model, _ in self.passes):  # the other ranks would not start again
            raise RuntimeError(
                f"Tigon has dropped this batch's padding, as earlier calls allowed, but now {self.refusal}. Later "
                "calls keep their padding, and so do all with tigon.patch(model, attention=False)."
            )
        self.passes = []
        rewind()
        return attempt()

    def _checked(self, result: _Result, check: Callable[[Pass, _Result], None] | None) -> _Result:
        """Raises `PaddingIsRead` if the result shows a position that was dropped."""
        for _, source in self.passes:
            if check is not None:
                check(source, result)
            if source.has_escaped() and not source.gives_zeros:
                source.fail("the model returns or keeps hidden states")
                result = outputs.computed_in(result)
        return result

    def enter(self, scope: Scope, forward: Callable[[], Any]) -> Any:
        first = len(self.passes)
        self.scopes.append(scope)
        if scope.model not in self.outcomes:
            self.outcomes[scope.model] = ""
            scope.graphs.begin_call()
        try:
            with masks.intercepting(_mask, _packed_samples):
                output = forward()
        finally:
            self.scopes.pop()
            self.padded.pop(scope.model, None)
            self.packed.pop(scope.model, None)
        for _, source in self.passes[first:]:
            source.is_through = True
            output = outputs.finished(
                output, source, with_zeros=source.gives_zeros or (self.is_trls and not self.scopes)
            )
        return output

    def mask(self, build: Callable[..., Any], given: dict[str, Any]) -> masks.LazyMask | None:
        """An unbuilt mask in place of `build(**given)`, or None if that must be built. Raises `Unrecognised`."""
        scope = self.scopes[-1]
        if scope.fusion.has_own_attention and given.get("attention_mask") is None:
            return None
        if reason := interference():
            raise Unrecognised(reason)
        if is_symbolic() or torch.device(given.get("device", "meta")).type == "meta":
            raise Unrecognised("the call is traced")
        wants_one_row = functools.partial(self._wants_one_row, torch.device(given["device"]))
        if (mask := masks.describe(build, given, self.paddings, wants_one_row)) is None:
            return None
        if scope.fusion.has_own_attention and mask.offered is None:
            return None
        if self.modes != autograd_modes():
            raise Unrecognised(CHECKPOINTS)
        if any(each.asks_for("attentions") for each in self.scopes):
            raise Unrecognised("the call asks for attention weights")
        if any(_is_compiled(layer) for stack in scope.stacks() for layer in stack):
            raise Unrecognised("its layers are compiled")
        if mask.offered is not None and not mask.offered.padding.is_full:
            try:
                self._require_unread(mask.offered.padding, scope.fusion.unpad)
            except Unrecognised as reason:
                self.keep(mask.offered.padding, str(reason))
                return None
        self.has_lazy_masks = True
        if mask.offered is not None:
            self.padded[scope.model] = mask
            self.offered.append(mask.offered.bounds)
        if mask.has_samples and mask.bounds is not None:
            self.packed[scope.model] = masks.Sequences.of((mask.shape[0], mask.shape[2]), mask.bounds)
        return mask

    def packed_samples(self, find: Callable[[torch.Tensor], Any], positions: torch.Tensor) -> Any:
        """What transformers' `find(positions)` gives, with no wait for the device if the model has counted them."""
        scope = self.scopes[-1]
        own = scope.model._tigon_positions
        is_own = scope.kwargs.get("position_ids") is None and is_one_range(positions)
        if self.scored is None or not is_own or own.are_consecutive is False or self._obstacle_to_repeating():
            return find(positions)
        if interference() or is_symbolic() or positions.is_meta or is_capturing(positions.device):
            return find(positions)
        if own.are_consecutive is None:
            return own.ask_now(find, positions, may_repeat=not self._has_side_effects())
        self._packing_checks.append(own.ask_later(positions))
        return None

    def samples(self, hidden: torch.Tensor, kwargs: dict[str, Any]) -> masks.Sequences | None:
        """Given a layer's arguments: the packed samples that the innermost model's attention sees."""
        scope = self.scopes[-1]
        if scope.model not in self.packed and flash_samples.uses_flash(scope.model):
            is_compiled = any(_is_compiled(layer) for stack in scope.stacks() for layer in stack)
            self.packed[scope.model] = None if is_compiled else flash_samples.samples_in(hidden, kwargs)
        return self.packed.get(scope.model)

    def _wants_one_row(self, device: torch.device, tokens: int, causal: bool | None) -> bool:
        """Whether a batch with no padding is to run as one row, which lets it share graphs with other shapes."""
        if not (scope := self.scopes[-1]).fusion.graphs:
            return False

        def require_replayable() -> None:
            self._require_replayable()
            layers = [*scope.stacks()][-1] if causal is not None else ()
            if any(bool(getattr(part, "is_causal", True)) != causal for layer in layers for part in _attentions(layer)):
                raise Unrecognised("with no mask its attention goes by is_causal, which differs from the mask's rule")

        return any(graphs_of(model).wants(tokens, device, require_replayable) for model in scope.backbones())

    def _require_replayable(self) -> None:
        if (last := self.scopes[-1].last_layer) is None or vars(last).get("_is_replica"):
            raise Unrecognised("its layers are wrapped, or are copies that DataParallel has made")
        if self.scopes[-1].is_sharded:
            raise Unrecognised("FSDP or ZeRO shards it")
        self._require_repeatable()
        for each in self.scopes:
            for name in filter(each.asks_for, {"hidden_states", *each.model.can_record_outputs}):
                raise Unrecognised(f"the call asks for {name.replace('_', ' ')}")

    def _obstacle_to_repeating(self) -> str | None:
        if self.refusal is not None:
            return self.refusal
        if checkpoint_pass() is not None:  # it would count what an abandoned attempt has saved
            return "the whole call is checkpointed"
        if any(x._version != version for x, version in self.versions):  # a second attempt would do so again
            return "the model's code writes to its inputs"
        return None

    def _require_repeatable(self) -> None:
        if reason := self._obstacle_to_repeating():
            raise Unrecognised(reason)

    def _has_side_effects(self) -> bool:
        """Whether a second attempt would repeat collectives, a user's hooks, or an update of running statistics."""
        parts = self.scopes[0].model.modules()
        return may_communicate(self.scopes[-1].model) or any(runs_users_code(x) or _keeps_statistics(x) for x in parts)

    def _require_unread(self, padding: Padding, unpad: bool | None) -> None:
        self._require_repeatable()
        if self.scored is not None and self.scored.labels.shape == padding.shape:
            if self.scored.reads(padding):
                raise Unrecognised("a padded position predicts a label that is scored")
        elif not unpad:
            raise Unrecognised("the call has no fused loss, so its padding can be read")
        if has_global_hooks() or (not unpad and any(is_watched(each.model) for each in self.scopes)):
            raise Unrecognised(f"it {WATCHED}")
        known = {"router_logits", "hidden_states"} if unpad else {"router_logits"}
        for each in self.scopes:
            for name in {"hidden_states", *each.model.can_record_outputs}:
                is_tuple = not each.kwargs.get("return_dict", getattr(each.model.config, "return_dict", True))
                if (name not in known or is_tuple) and each.asks_for(name):
                    raise Unrecognised(f"the call asks for {name.replace('_', ' ')}")

    def has_auxiliary_loss(self) -> bool:
        return self.scored is not None and not self.is_trls and self.scopes[-1].asks_for("router_logits")

    def keep(self, padding: Padding, reason: str) -> None:
        self._note_outcome(self.scopes[-1].model, padding, reason)

    def _note_outcome(self, model: nn.Module, padding: Padding, reason: str | None) -> None:
        """`reason` is as in `Pass.outcome`. A batch with no padding has none to keep, so only the graphs hear of it."""
        if reason:
            graphs_of(model).refuse(padding, reason)
        if not padding.is_full:
            self.outcomes[model] = reason and KEPT + reason

    def begin(self, source: Pass, kind: Hashable, device: torch.device) -> None:
        """Starts a pass through a stack, from graphs if it may. `kind` describes the first layer's arguments."""
        scope, tokens = self.scopes[-1], source.padding.kept
        self.passes.append((scope.model, source))
        if source.mode is Mode.DROP and scope.graphs.wants(tokens, device, self._require_replayable):
            source.replay = scope.graphs.replay(scope.model, tokens, device, self.offered, kind)
        elif source.by_parts:
            scope.graphs.refuse(source.padding, NOT_UNPADDED)

    def mode(self, source: Pass) -> Mode:
        """Where a second attempt would have side effects, a first call is only watched."""
        if not source.history.is_confirmed and self._has_side_effects():
            return Mode.WATCH
        return Mode.KEEP if self.scopes[-1].fusion.unpad is False else Mode.PARTS if source.by_parts else Mode.DROP


current_call: ContextVar[Call | None] = ContextVar("tigon_call", default=None)


def _mask(build: Callable[..., Any], given: dict[str, Any]) -> Any:
    if (call := current_call.get()) is not None and call.scopes:
        try:
            if (mask := call.mask(build, given)) is not None:
                return mask
        except Unrecognised as reason:
            call.outcomes[call.scopes[-1].model] = f"its mask is built, because {reason}"
    return build(**given)


def _packed_samples(find: Callable[[torch.Tensor], Any], positions: torch.Tensor) -> Any:
    call = current_call.get()
    return call.packed_samples(find, positions) if call is not None and call.scopes else find(positions)


def _child(module: Any, name: str) -> Any:
    return None if module is None else module._modules.get(name)


def _attentions(module: nn.Module) -> Iterator[nn.Module]:
    """A layer's attention modules. The search stops at the first level that has any, above all adapters."""
    children = [x for x in module._modules.values() if x is not None]
    if found := [x for x in children if state_of(x, "attention")]:
        yield from found
    else:
        yield from itertools.chain.from_iterable(map(_attentions, children))


def _keeps_statistics(module: nn.Module) -> bool:
    return module.training and bool(module.__dict__.get("track_running_stats"))


def _is_compiled(layer: nn.Module) -> bool:
    parts: list[Any] = [layer, *filter(None, layer._modules.values())]
    return any(
        part._compiled_call_impl is not None or hasattr(part.__dict__.get("forward"), "_torchdynamo_orig_callable")
        for part in parts
    )


def _saved_generators(device: torch.device | None) -> Callable[[], None]:
    """Returns what rewinds the random generators, so that a second attempt draws what the plain model would."""
    if device is None or device.type == "meta" or is_capturing(device):
        return lambda: None
    module: Any = None if device.type == "cpu" else torch.get_device_module(device.type)
    on_host, on_device = torch.get_rng_state(), module and module.get_rng_state(device)

    def rewind() -> None:
        torch.set_rng_state(on_host)
        if module:
            module.set_rng_state(on_device, device)

    return rewind


def with_loss(attempt: Callable[[], tuple[Any, str | None]], scored: Scored | None, args: Any, kwargs: Any) -> Any:
    """Runs a language model's call with a fused loss. It gives the output, and why that had to build its logits."""
    if scored is None:
        return attempt()
    flags = [(name, x is None or (type(x) in (bool, int) and not x)) for name, x in kwargs.items()]
    call = Call(scored, (*args, *kwargs.values()), tuple(flags))
    return call.run(attempt, lambda source, result: outputs.check_loss(source, result[0]))
