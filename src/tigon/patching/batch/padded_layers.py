"""Unpadding for a layer whose attention must run its own code. It keeps the batch's layout, but its matmuls do not.

Its mask, biases and positions stay as they are. Its *parts*, which are the projections and the MLP, get only the real
tokens. In their results each pad is a copy of a real token, so that it stays finite. `masked_scores.py` proves that no
real token reads one.
"""

import contextlib
import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tigon.patching.batch import cache, layer_probe
from tigon.patching.batch.argument_kinds import Constant, Other, Table, leaf_kinds, map_arguments
from tigon.patching.batch.bounds import Padding
from tigon.patching.batch.masked_scores import Flow, Role
from tigon.patching.batch.masks import IMPLEMENTATIONS
from tigon.patching.batch.passes import autograd_modes
from tigon.patching.batch.tokenwise import LAYOUT, LONG, Tokens, meta, primes_beside, results_of
from tigon.patching.guards import Guards, Unrecognised
from tigon.patching.modules.code_guards import noting_code, require_unchanged
from tigon.patching.modules.probe import unchanged
from tigon.patching.variants import note_call, state_of
from tigon.runtime.device import limits

_LEAST_PADDING = 0.2  # of a batch. The copies around each part must cost less than the matmuls that they spare.
_MANY_ROWS = 1009  # with `LONG` tokens each, the scores of 1024 heads still have a size in 64 bits
_NO_PLAN = "its calls are not fused with each other, because only its projections and MLP drop the padding"


class Finding(NamedTuple):
    """What the probe has found of a layer."""

    results: list[Tokens | Role | None]  # for each leaf. One with a role is of scores.
    parts: frozenset[str]  # the outermost modules that go token by token, and hold a matrix
    around: frozenset[str]  # the modules that hold those
    longest: int  # up to this length, the layer's code takes the path that was proved
    fewest_rows: int  # and from this many rows on


def is_worth_dropping(layer: nn.Module, padding: Padding, device: torch.device) -> bool:
    """Whether the matmuls on the padding cost more than the copies that would leave it out."""
    if (dropped := padding.is_real.size - padding.kept) < _LEAST_PADDING * padding.is_real.size:
        return False
    return dropped * sum(x.numel() for x in layer.parameters()) >= limits(device).worth_unpadding


def find_parts(module: nn.Module, guards: Guards, call: Any) -> Finding:
    """Proves that no pad reaches a real token in this layer, and finds its parts. Raises `Unrecognised`."""
    if (plan := state_of(module, "layer")) is not None and getattr(plan.fusion, "fp8", False):
        raise Unrecognised("it would lose its FP8 projections")
    parts, double, originals = layer_probe.meta_stand_in(module, guards, fusions=("experts", "experts_lora"))
    functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    for name in IMPLEMENTATIONS:
        guards.require(f"{guards.constant(functions)}.get({name!r}) is {guards.constant(functions.get(name))}")
    args, names, kwargs, _ = call
    sizes = layer_probe.sizes_in(originals, (args, kwargs))
    sizes += [size for x in double.buffers() for size in x.shape]
    sizes += [size for x in leaf_kinds((args, kwargs)) if type(x) is Table for size in x.shape if size]
    rows, length = primes_beside(sizes)
    flow, calls = Flow(rows, length, proves=True), dict[str, set[Any]]()

    def noted(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        kinds = tuple([_kind_in(flow, x) for x in (*args, *kwargs.values())])
        calls.setdefault(name, set()).add((forward, kinds[: len(args)], tuple(kwargs), kinds[len(args) :]))
        return forward(*args, **kwargs)

    def run(flow: Flow) -> Any:
        given = map_arguments(lambda kind, _: _make_argument(flow, kind), (args, kwargs), (args, kwargs))
        with unchanged(list(originals)), torch.enable_grad(), flow:
            return double.forward(*given[0], **dict(zip(names, given[1], strict=True)))

    def goes_alike(rows: int, length: int) -> bool:
        with contextlib.suppress(Unrecognised, Exception):  # as past the end of a table
            run(other := Flow(rows, length, proves=False))
            return other.calls == flow.calls if rows > 1 else _without_layout_ops(other) == _without_layout_ops(flow)
        return False

    for name, inner in double.named_modules():
        if name and _has_matrix(inner):
            inner.forward = functools.partial(noted, name, inner.forward)
    try:
        with noting_code() as code:
            results = [_place(flow, x) for x in tree_leaves(run(flow))]
            chosen: list[str] = []
            for name, kinds in [(name, [*kinds]) for name, kinds in calls.items()]:  # outer ones come first
                if not any(name.startswith(f"{each}.") for each in chosen) and all(_is_part(sizes, *x) for x in kinds):
                    chosen.append(name)
            lengths = sorted({size for size in (LONG, length, *sizes) if length <= size <= LONG}, reverse=True)
            longest = next((size for size in lengths if goes_alike(_MANY_ROWS, size)), 0)
            fewest_rows = 1 if goes_alike(1, length) else 2
    finally:
        require_unchanged(guards, parts, code)
    if not chosen and _has_matrix(double):
        raise Unrecognised("it has no projection that goes token by token")
    around = frozenset(name[:at].rstrip(".") for name in chosen for at in range(len(name)) if name[at] == "." or not at)
    for name, part, at in parts:
        if name in around:
            guards.require(f"('forward' in {at}.__dict__) is {'forward' in vars(part)}")
            if "forward" in vars(part):  # it is bound to the module, so no twin could take its place
                raise Unrecognised(f"{name or 'it'} {layer_probe.WATCHED}")
    return Finding(results, frozenset(chosen), around, longest, fewest_rows)


def _without_layout_ops(flow: Flow) -> list[tuple[Any, ...]]:
    """The operators without views and copies, of which one row needs fewer than several."""
    return [call for call in flow.calls if call[0] not in LAYOUT]


def _has_matrix(double: nn.Module) -> bool:
    return any(x.ndim > 1 for x in double.parameters())


def _make_argument(flow: Flow, kind: Any) -> Any:
    rows, length = flow.primes
    if type(kind) is Tokens:
        return flow.given(kind.made(rows, length), Role.TOKENS)
    if type(kind) is Table:
        return meta([length if size is None else size for size in kind.shape], kind.dtype)
    if type(kind) is Role:
        return flow.given(meta((rows, 1, length, length), torch.float32 if kind is Role.ADDS else torch.bool), kind)
    if kind is Other.CACHE:

        def note(k: Tensor, v: Tensor, layer: object) -> None:
            layer_probe.check_cached(rows, length, k, v, layer)
            if not flow.role(k) is flow.role(v) is Role.TOKENS:
                raise Unrecognised("its keys or values are not made of its hidden states")

        # Its length is 0 or the batch's, as other layers have run or not. The code must take one path for both.
        return cache.collector(note, layer_probe.refuse_argument, lambda layer_idx=0: 0 if flow.proves else length)
    return layer_probe.make_argument(kind, rows, length, {})


def _kind_in(flow: Flow, x: Any) -> Any:
    """The kind of a part's argument. None if the padding cannot be taken out of it."""
    if x is None or type(x) is bool:
        return Constant(x)
    is_tokens = flow.role(x) is Role.TOKENS and x.shape[:2] == flow.primes
    return Tokens((), tuple(x.shape[2:]), x.dtype) if is_tokens else None


def _place(flow: Flow, x: Any) -> Tokens | Role | None:
    return flow.tokens_of(x) if (role := flow.role(x)) is Role.TOKENS else role


def _is_part(sizes: list[int], forward: Callable[..., Any], args: Any, names: Any, kwargs: Any) -> bool:
    """Whether this call of a module goes token by token, and returns one tensor of [rows, length, ...]."""

    def run(rows: int, length: int) -> Any:
        given = layer_probe.make_argument((args, kwargs), rows, length, {})
        result = forward(*given[0], **dict(zip(names, given[1], strict=True)))
        if type(result) is not Tensor or any(x._version for x in tree_leaves(given) if type(x) is Tensor):
            raise Unrecognised("it returns more than a tensor, or writes to one that would be a copy")
        return result

    kinds = *args, *kwargs
    if None not in kinds and any(type(kind) is Tokens for kind in kinds):
        with contextlib.suppress(Unrecognised, Exception):
            place = results_of(run, sizes + [size for x in kinds if type(x) is Tokens for size in x.after])[0]
            return place is not None and not place.before and not place.is_flat
    return False


def twin_of(layer: nn.Module, found: Finding, padding: Padding) -> nn.Module:
    """A shallow copy of the layer whose parts drop this batch's padding.

    A checkpoint holds on to the copy, so its second pass drops the same tokens.
    """

    def copy_back(twin: nn.Module, *_: Any) -> None:
        vars(layer).update({name: x for name, x in vars(twin).items() if name.startswith("_tigon_")})

    twin = _twin(layer, "", found, _PartCaller(padding))
    twin.register_forward_hook(copy_back)
    return twin


class _PartCaller:
    """Calls a part on the real tokens, and spreads its result over the batch.

    Parts that read one input, as the projections of q, k and v do, share its real tokens and so save one tensor. That
    tensor is held only while the module around them runs: a checkpoint's graph refers to this object, so any longer
    reference would be a cycle that Python's collector cannot see.
    """

    def __init__(self, padding: Padding) -> None:
        self.padding = padding
        self.modes: object = None  # the `autograd_modes` in which the running outer module was entered
        self.last: tuple[Tensor, int, Tensor] | None = None  # an input, its version and its real tokens

    def call_outer(self, reference: weakref.ref[Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the twin of a module that holds parts."""
        twin: Any = reference()
        before, self.modes, self.last = (self.modes, self.last), autograd_modes(), None
        try:
            return type(twin)._call_impl(twin, *args, **kwargs)
        finally:  # a checkpoint ends its second pass with an exception
            self.modes, self.last = before

    def call_part(self, part: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        return self.padding.spread(part(*map(self._real, args), **{key: self._real(x) for key, x in kwargs.items()}))

    def _real(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        # An inference tensor has no version. In other modes, a checkpoint may repeat this call without the outer one.
        if x.is_inference() or autograd_modes() != self.modes:
            return self.padding.drop(x)
        if self.last is None or self.last[0] is not x or self.last[1] != x._version:
            self.last = x, x._version, self.padding.drop(x)
        return self.last[2]


def _twin(module: Any, name: str, found: Finding, caller: _PartCaller) -> Any:
    """A shallow copy of a module that is a part or holds one. Any other module is returned as it is."""
    if name not in found.parts and name not in found.around:
        return module
    own = vars(twin := object.__new__(type(module)))
    own.update(vars(module))
    if name in found.parts:
        own["_call_impl"] = functools.partial(caller.call_part, module)
        return twin
    own["_call_impl"] = functools.partial(caller.call_outer, weakref.ref(twin))
    children = module._modules.items()
    own["_modules"] = {key: _twin(child, f"{name}.{key}".lstrip("."), found, caller) for key, child in children}
    note_call(module, "layer", _NO_PLAN)  # it would not call the parts
    own["_tigon"] = {key: state for key, state in own.get("_tigon", {}).items() if key != "layer"}
    for table in ("_forward_pre_hooks", "_forward_hooks"):  # FSDP knows a module by its identity
        own[table] = OrderedDict({key: functools.partial(_run_hook, x, module) for key, x in own[table].items()})
    return twin


def _run_hook(hook: Callable[..., Any], module: nn.Module, _: nn.Module, *args: Any) -> Any:
    return hook(module, *args)
