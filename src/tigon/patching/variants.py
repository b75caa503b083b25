"""Chooses how each call of a fused module runs.

A *variant* is the result of recognising a module once: the fused code to run, or the reason why there is none, with the
guards under which that holds. A call takes a variant whose guards hold, or recognises the module again.
"""

import contextlib
import functools
import itertools
import logging
import sys
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.utils._python_dispatch import BaseTorchDispatchMode, _disable_current_modes

from tigon.patching.guards import Guards, Unrecognised, class_of, interference
from tigon.patching.swap import Fusion, fusions_of, is_overridden
from tigon.runtime.checkpoints import checkpoint_pass
from tigon.runtime.modes import inside_autograd_function, is_traced, run_while_compiling

UNSUITED = "the call's arguments, dtypes or shapes do not suit the kernel"
_MOST_VARIANTS = 8  # variants of one module for one kind of call
_clock = itertools.count(1)
_Found = TypeVar("_Found")


class Obstacle(Unrecognised):
    """A refusal whose cause, such as a hook, may be gone by the next call. The module therefore stays patched."""


@dataclass(eq=False)
class Variant:
    # `(module, args, kwargs) -> result`, or None to have the module's own code run after all.
    run: Callable[..., Any] | None = None
    reason: str | None = None  # why there is no `run`
    found: Any = None  # what the module was recognised as
    is_temporary: bool = False  # the reason is an `Obstacle`
    # For the report, with names relative to the module. In `fused`: a feature, a name, and the number of a plan's step.
    fused: list[tuple[str, str, int | None]] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    bypassed: set[str] = field(default_factory=set)  # the children whose work `run` does without calling them
    draws: tuple[Any, ...] = ()  # the steps whose dropout has other masks than the module's own code would draw
    key: Hashable = None  # modules with the same key may share the variant
    holds: Any = None  # the compiled guards, `module -> bool`
    holds_in_dynamo: Any = None


_TOO_CHANGEABLE = Variant(reason="its code or its settings change too often")


class State:
    """One module's variants of one fusion, and what its last call did."""

    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        self.variants: dict[Hashable, list[Variant]] = {}  # by kind of call, the latest first
        self.compiled: dict[int, Variant] = {}
        self.calls = self.recordings = 0
        self.time = self.end = 0  # when the last call began and returned, by a counter that all modules share
        self.last, self.unsuited = Variant(), frozenset[int | None]()

    def begin(self, variant: Variant) -> None:
        self.last, self.unsuited, self.time = variant, frozenset(), next(_clock)

    def finish(self, variant: Variant) -> None:
        self.last, self.end = variant, next(_clock)


def state_of(module: nn.Module, name: str) -> State | None:
    return module.__dict__.get("_tigon", {}).get(name)


def attach_state(module: nn.Module, fusion: Fusion, name: str | None = None) -> None:
    vars(module)["_tigon"] = {**vars(module).get("_tigon", {}), name or fusion.name: State(fusion)}
    _attached.add(module)


def note_call(module: nn.Module, name: str, reason: str | None, inner: str = "", is_end: bool = False) -> None:
    """Notes for `explain` that a fusion ran, or the `reason` why not. An empty reason reports nothing.

    This is for fusions that decide without a variant. `inner` names the child concerned, and `is_end` marks a call's
    return.
    """
    if torch.compiler.is_compiling():
        _note_for_dynamo(type(module), name, reason, inner, is_end)
    elif (state := state_of(module, name)) is not None:
        (state.finish if is_end else state.begin)(_outcome(name, reason, inner))


def note_first_pass(module: nn.Module, name: str, reason: str | None) -> None:
    """`note_call`, unless this runs within backward, as a checkpoint's second pass does."""
    if torch.compiler.is_compiling() or torch._C._current_graph_task_id() == -1:
        note_call(module, name, reason)


@run_while_compiling
def _note_for_dynamo(cls: type, name: str, reason: str | None, inner: str, is_end: bool) -> bool:
    for _, state in _instances(cls, name):
        (state.finish if is_end else state.begin)(_outcome(name, reason, inner))
    return True


@functools.lru_cache(maxsize=256)
def _outcome(name: str, reason: str | None, inner: str) -> Variant:
    return Variant(skipped={inner: reason}) if reason is not None else Variant(fused=[(name, inner, None)])


def _instances(cls: type, name: str) -> list[tuple[nn.Module, State]]:
    return [(each, state) for each in list(_attached) if type(each) is cls and (state := state_of(each, name))]


def note_unsuited(module: nn.Module, name: str, part: int | None = None) -> None:
    """Notes for `explain` that the call's arguments did not suit the kernel, or did not suit this step of a plan."""
    if not torch.compiler.is_compiling() and (state := state_of(module, name)) is not None:
        state.unsuited |= {part}


@dataclass(frozen=True)
class Guarded(Fusion):
    """A fusion whose module is recognised again whenever its guards fail."""

    is_probed: ClassVar[bool] = True  # a probe runs the class's `forward`, so that must be the one that is replaced
    may_draw: ClassVar[bool] = False  # its variants may draw dropout masks of their own

    def recognise(self, module: Any, base: Any, guards: Guards, call: Any) -> Variant:
        """Finds out what the module computes, and adds all that it read to `guards`. May raise `Unrecognised`."""
        raise NotImplementedError

    def fingerprint(self, module: nn.Module) -> Hashable:
        """What a probe depends on beyond the guards. Only modules with equal fingerprints share a variant."""
        return None

    def kind_of_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """What a recognition may know of a call's arguments. Each kind of call has its own variants."""
        return None

    def members(self, base: Any) -> dict[str, Any]:
        return {"forward": self.guarded(base, lambda module, args, kwargs: base.forward(module, *args, **kwargs))}

    def attach(self, module: Any) -> None:
        attach_state(module, self)

    def guarded(self, base: Any, plain: Callable[..., Any]) -> Callable[..., Any]:
        """A `forward` that runs the current variant, and else `plain(module, args, kwargs)`."""
        name, kind_of_call = self.name, self.kind_of_call

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if (run := choose(self, name, kind_of_call(args, kwargs)).run) is not None:
                if (result := run(self, args, kwargs)) is not None:
                    return result
                note_unsuited(self, name)
            return plain(self, args, kwargs)

        return forward


_attached: WeakSet[nn.Module] = WeakSet()
_known: WeakKeyDictionary[type, WeakSet[Variant]] = WeakKeyDictionary()  # a deep model has few distinct layers
_first_passes: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()  # by checkpoint, the variants that it took
_compiled_calls: dict[Hashable, int] = {}
_notes: list[list[tuple[nn.Module, Variant]]] = []
_PLAIN = Variant()


def choose(module: Any, name: str, call: Hashable, begins: bool = True) -> Variant:
    """The variant for this call, which in a checkpoint's second pass is that of its first.

    If the call `begins` here, it is noted for `explain`.
    """
    if torch.compiler.is_compiling():
        if interference() or not hasattr(type(module), "_tigon_origin"):
            return _PLAIN
        index = _choose_for_dynamo(type(module), name, call)
        variant = module._tigon[name].compiled[index]
        return variant if variant.run is not None and variant.holds_in_dynamo(module) else _PLAIN
    if (state := state_of(module, name)) is None:  # unpatched, but still called by a wrapper that came in between
        return _PLAIN
    state.calls += 1
    taken: list[Variant] = []
    if (found := checkpoint_pass()) is not None:
        # A second pass must save what the first did, whatever has changed since.
        taken, was_traced = _first_passes.setdefault(found[0], {}).setdefault((state, call), ([], is_traced()))
        if found[1] and len(taken) == 1:
            return _as_traced(taken[0], was_traced)
    variant = Variant(reason=reason) if (reason := interference()) else current(module, state, call)
    if getattr(state.fusion, "may_draw", False):
        variant = _with_the_same_masks(variant, (state, call))
    if found is not None and found[1]:
        return _as_traced(variant if variant in taken or not taken else taken[0], was_traced)
    taken.append(variant)
    if begins and torch._C._current_graph_task_id() == -1:  # else it is the second pass of a reentrant checkpoint
        state.begin(variant)
    return variant


def _with_the_same_masks(variant: Variant, key: Hashable) -> Variant:
    """A reentrant checkpoint's second pass may take another path than its first, but must drop the same inputs."""
    node, firsts = _reentrant_passes()
    if (known := getattr(node, "_tigon_first_pass", {}).get(key)) is not None:
        taken, was_traced = known
        variant = variant if any(each.draws == variant.draws for each in taken) else taken[0]
        variant = _as_traced(variant, was_traced) if variant.draws else variant
    for first in firsts:
        vars(first).setdefault("_tigon_first_pass", {}).setdefault(key, ([], is_traced()))[0].append(variant)
    return variant


def _reentrant_passes() -> tuple[Any, list[Any]]:
    """The autograd node in whose backward this call is, and those in whose forward it is.

    Reentrant checkpoints are such nodes, be they PyTorch's, DeepSpeed's or a trainer's own.
    """
    firsts, frame = [], sys._getframe(1) if inside_autograd_function() else None
    while frame is not None:
        if (code := frame.f_code).co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            node = frame.f_locals.get(code.co_varnames[0])
            firsts += [node] if isinstance(node, torch.autograd.function.FunctionCtx) else []
        frame = frame.f_back
    return torch._C._current_autograd_node(), firsts  # type: ignore[attr-defined]


def _as_traced(variant: Variant, was_traced: bool) -> Variant:
    """The variant, run with or without a dispatch mode as its first pass was. That decides what steps save and draw."""
    if variant.run is None or was_traced == is_traced():
        return variant
    return replace(variant, run=functools.partial(_run_in_mode, variant.run, was_traced))


def _run_in_mode(run: Callable[..., Any], has_mode: bool, *args: Any) -> Any:
    with BaseTorchDispatchMode() if has_mode else _disable_current_modes():
        return run(*args)


@run_while_compiling
def _choose_for_dynamo(cls: type, name: str, call: Hashable) -> int:
    """Stores the current variant of each instance of the class in its `compiled`, and returns their key there.

    Dynamo cannot pass the one module to this function, and may reuse the compiled code for the other instances.
    """
    index = _compiled_calls.setdefault(call, len(_compiled_calls))
    for module, state in _instances(cls, name):
        state.compiled[index] = current(module, state, call)
        state.begin(state.compiled[index])
    return index


@contextlib.contextmanager
def noting_variants() -> Iterator[list[tuple[nn.Module, Variant]]]:
    """Collects a `(module, variant)` pair for each variant that is chosen within the context."""
    _notes.append(found := list[tuple[nn.Module, Variant]]())
    try:
        yield found
    finally:
        _notes[:] = [each for each in _notes if each is not found]


def current(module: nn.Module, state: Any, call: Hashable = None) -> Variant:
    """The variant whose guards hold now. If there is none, it recognises the module again."""
    variant = _current(module, state, call)
    for found in _notes:
        found.append((module, variant))
    return variant


def _current(module: nn.Module, state: Any, call: Hashable) -> Variant:
    variants = state.variants.get(call, [])
    for variant in variants:
        if variant.holds(module):
            if variant is not variants[0]:
                state.variants[call] = [variant, *[other for other in variants if other is not variant]]
            return variant
    if state.recordings > 32 + state.calls // 64:  # a recording takes as long as many calls save
        return _TOO_CHANGEABLE
    fusion, known = state.fusion, _known.setdefault(class_of(module), WeakSet())
    assert isinstance(fusion, Guarded)
    key = fusion, call, fusion.fingerprint(module)
    if (found := next((each for each in list(known) if each.key == key and each.holds(module)), None)) is None:
        found = in_own_thread(_recognise, module, fusion, call, torch.is_grad_enabled())
        found.key, state.recordings = key, state.recordings + 1
        known.add(found)
    state.variants[call] = [found, *variants[: _MOST_VARIANTS - 1]]
    return found


def in_own_thread(probe: Callable[..., _Found], *args: Any) -> _Found:
    """Runs `probe(*args)` in a new thread, out of reach of the caller's autocast, modes, compiler and checkpoint."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(probe, *args).result()


def _recognise(module: nn.Module, fusion: Guarded, call: Hashable, with_grad: bool) -> Variant:
    guards, classes = Guards(), type(module).__mro__
    own = next(cls for cls in reversed(classes) if fusion in vars(cls).get("_tigon_origin", ((), ()))[1])
    guards.require_class(module, "self")
    guards.require_member(class_of(module), "forward")  # `type(module).forward = ...` changes the fused class
    torch.set_grad_enabled(with_grad)
    try:
        if fusion.is_probed and fusions_of(module) and is_overridden(module):
            raise Obstacle("its class has been given another forward")
        variant = fusion.recognise(module, own.__bases__[0], guards, call)
    except Unrecognised as reason:
        variant = Variant(reason=str(reason), is_temporary=isinstance(reason, Obstacle))
    except Exception:  # this runs foreign code on made-up input, so anything can go wrong
        logging.getLogger("tigon").debug("%s was not recognised", type(module).__name__, exc_info=True)
        variant = Variant(reason="it does not run on test inputs, so Tigon cannot tell what it computes")
    variant.holds, variant.holds_in_dynamo = guards.compile(for_dynamo=False), guards.compile(for_dynamo=True)
    return variant
