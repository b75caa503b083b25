"""Records a layer's dataflow. It enters the children that hold something to fuse, and calls the others as they are."""

import functools
import inspect
import re
import sys
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tigon.ops.linear.gating import Gating
from tigon.ops.linear.operands import Parts
from tigon.patching import hub_kernels
from tigon.patching.adapters import is_dense, is_lora, sizes_of
from tigon.patching.batch.attention import attend, is_interface
from tigon.patching.batch.masks import Sequences
from tigon.patching.four_bit import QUANTISED
from tigon.patching.guards import HOOKED, Guards, Unrecognised, class_of, runs_users_code
from tigon.patching.layer import linears
from tigon.patching.layer.leaves import ConnectionLeaf, DropoutLeaf, GatingLeaf, LinearLeaf, NormLeaf, RopeLeaf
from tigon.patching.mixers.states import is_empty
from tigon.patching.recording.graph import Effect, Node, Source, Value
from tigon.patching.recording.recorder import Recorder
from tigon.patching.recording.stand_ins import Proxy, StandIn, held, value_of
from tigon.patching.swap import fusions_of
from tigon.patching.variants import Variant, current, state_of
from tigon.runtime.sharding import any_dtensor

AHEAD = "a training call to come"  # the kind of call that `patch` records, with guessed arguments
_USUALLY_GIVEN = re.compile("position_emb|rotary|rope|freqs|cos|sin")
_OPENS_CHECKPOINTS = "forward_with_checkpointing"  # transformers' wrapper, which is idle within a checkpoint
_ENTERED = frozenset({"norms", "mlp", "rope", "attention", "linear_attention", "hyper_connections", "layer"})


def kind_of_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """All that a recording may know of a call: the arguments' names, tensors' ranks, flags, strings and other types."""
    return tuple([_kind(x) for x in args]), tuple(kwargs), tuple([_kind(x) for x in kwargs.values()])


def _kind(x: Any) -> Hashable:
    cls: Any = type(x)
    if cls is Tensor:
        return x.ndim
    if x is None or cls is bool or cls is str:
        return (x,)
    return (tuple, *[_kind(item) for item in x]) if cls is tuple else cls


class LayerRecorder(Recorder):
    """Records a layer, and labels the calls that a fused step could replace."""

    refused_opcodes = Recorder.refused_opcodes | {"PUSH_EXC_INFO"}

    def __init__(self, module: nn.Module, guards: Guards, ahead: bool, tiles: bool) -> None:
        super().__init__(module, guards, ahead)
        self.tiles = tiles
        self.reasons: dict[str, str] = {}  # why a child is called as it is
        self.entered: list[str] = []
        self._stack: list[StandIn] = []
        self._ropes: dict[int, Any] = {}  # by id, the replacements of the running module's rotary functions
        self._mixers: set[Value] = set()  # the functions that were taken from the attention interface
        self.is_stale = False  # a user's hook has run since the guards were checked
        self.reads_grad_mode = False

    def record(self, base: type, call: Any) -> Any:
        """Records the `forward` of `base` for this kind of call. Returns its result, with `Value`s for tensors."""
        args, kwargs = self._guess_arguments(base) if call is AHEAD else self._arguments(*call)
        with self.watching():
            result = self._enter(self.root, base, args, kwargs)
        if result is None:
            raise Unrecognised("it returns nothing")
        return self.plain(result)

    def _arguments(self, args: Any, names: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def argument(kind: Any, expression: str) -> Any:
            if type(kind) is int:
                return self.tensor(kind, expression)
            if type(kind) is not tuple:
                return Proxy(self, Value(kind, expression=expression))
            parts = (argument(each, f"{expression}[{at}]") for at, each in enumerate(kind[1:]))
            return tuple(parts) if kind[0] is tuple else kind[0]

        keywords = {name: argument(kind, f"kwargs[{name!r}]") for name, kind in zip(names, kwargs, strict=True)}
        return argument((tuple, *args), "args"), keywords

    def _guess_arguments(self, base: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        named = [x for x in inspect.signature(base.forward).parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
        given = [x for x in named[2:] if x.default is x.empty or (x.default is None and _USUALLY_GIVEN.search(x.name))]
        is_cache = re.compile("cache|past").search
        return (self.tensor(3, "args[0]"),), {
            x.name: None if is_cache(x.name) else Proxy(self, Value(object, expression=f"kwargs[{x.name!r}]"))
            for x in given
        }

    def call_module(self, stand_in: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _, module, source = held(stand_in)
        if source.name is None:
            return self.call_later(self._with_hub_kernel(stand_in), args, kwargs)
        is_listed = source.name.rpartition(".")[2].isdigit() and state_of(module, "layer") is not None
        if is_listed or not _ENTERED.issuperset(fusion.name for fusion in fusions_of(module)):
            return self.call_later(stand_in, args, kwargs)  # each layer of a stack has a plan of its own
        reason = self.why_called(module, source)
        if reason is None and self.is_stale:
            reason = ""  # the hook may have changed it, so its own call must look again
        elif reason is None:
            nodes, touched, entered = len(self.nodes), len(self.touched), len(self.entered)
            guards, seen, refusal = dict(self.guards.lines), dict(self.seen), self.refusal
            try:
                result = self._enter(stand_in, class_of(module), args, kwargs)
                self.check()
                if _is_worth_entering(self.nodes[nodes:]):
                    return result
                reason = linears.NOT_PLAIN
            except Unrecognised as why:
                reason = str(why)
            except Exception:  # foreign code on stand-ins
                reason = "it does not run on test inputs"
            del self.nodes[nodes:], self.touched[touched:], self.entered[entered:]
            self.refusal = refusal
            # What a large child reads, or a count that one keeps, would only cause needless recordings.
            is_large = module._modules and not (fusions_of(module) or sizes_of(module) or self.is_stale)
            if "changes its" in reason or is_large:
                self.guards.lines, self.seen = guards, seen
        self.reasons[source.name] = reason
        self.touched += ["self"] if self.is_stale else []
        return self.call_later(stand_in, args, kwargs)

    def why_called(self, module: nn.Module, source: Source) -> str | None:
        """Why a plan cannot do this module's work in its place, if it cannot."""
        if (reason := self.guards.require_bypassable(module, source.guard)) == HOOKED:
            is_users = runs_users_code(module)
            self.guards.require(f"{self.guards.constant(runs_users_code)}({source.guard}) is {is_users}", traced=False)
            self.is_stale |= is_users
        return reason

    def _enter(self, stand_in: StandIn, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _, module, source = held(stand_in)
        takes_one = len(args) == 1 and not kwargs and type(args[0]) is Proxy
        if state_of(module, "norms") is not None:
            return self._norm(stand_in, args[0] if takes_one else None)
        if state_of(module, "hyper_connections") is not None:
            return self._connection(stand_in, args[0] if takes_one else None)
        before = self.caller, self._ropes
        self._stack.append(stand_in)
        self.entered.append(source.name or "")
        try:
            if sizes_of(module) is not None:
                if takes_one and (leaf := linears.leaf_of(self, stand_in, args[0])) is not None:
                    return self._leaf(stand_in, args, leaf, value_of(args[0]).axes, widens=True)
                linears.require_plain(module)
            else:
                self.caller = source.name or ""
            if state_of(module, "mlp") is not None:
                return self._mlp(stand_in, args[0] if takes_one else None)
            if state_of(module, "linear_attention") is not None:
                return self._linear_attention(stand_in, args, kwargs)
            rope = self._variant(stand_in, "rope") if state_of(module, "rope") is not None else None
            self._ropes = rope.found.replaced if rope is not None and rope.run is not None else {}
            return self.bound(cls, "forward", stand_in)(*args, **kwargs)
        finally:
            self.caller, self._ropes = before
            self._stack.pop()

    def _variant(self, stand_in: StandIn, name: str) -> Variant:
        """The child's current variant of this fusion. Its guards become a part of this recording's."""
        _, module, source = held(stand_in)
        variant = current(module, state_of(module, name))
        if variant.holds is not None:
            self.guards.require(f"{self.guards.constant(variant.holds)}({source.guard})", traced=False)
            self.guards.require(f"{self.guards.constant(variant.holds_in_dynamo)}({source.guard})", traced=None)
        return variant

    def _norm(self, stand_in: StandIn, x: Proxy | None) -> Proxy:
        found = self._variant(stand_in, "norms").found
        if x is None or found is None or (step := found.step()) is None:
            raise Unrecognised("")  # the norm's own call will say why
        weights = [getattr(stand_in, name) for name in (found.formula.weight_name, found.formula.bias_name) if name]
        if any(value_of(weight).weight is None for weight in weights):  # parametrized
            raise Unrecognised("")
        leaf = NormLeaf(step, tuple(map(value_of, weights)), held(stand_in).source.name or "")
        return self._leaf(stand_in, (x,), leaf, value_of(x).axes)

    def _connection(self, stand_in: StandIn, x: Proxy | None) -> Any:
        variant, name = self._variant(stand_in, "hyper_connections"), held(stand_in).source.name or ""
        if x is None or (found := variant.found) is None or found.order is None:
            raise Unrecognised("")  # its own call will say why, or is all that there is to fuse
        weights = tuple(value_of(getattr(stand_in, each)) for each in found.names)
        call = self.guards.constant(found.in_order)
        fused = tuple((feature, f"{name}.{inner}".rstrip(".")) for feature, inner, _ in variant.fused)
        self._leaf(Source(call, call), (stand_in, x), ConnectionLeaf(found.step, weights, fused), None)
        results = self._results_of_last_node(*(3, 3, 4)[: len(found.order)])
        self.entered += [f"{name}.{inner}" for inner in variant.bypassed]
        return found.as_returned(results)

    def _mlp(self, stand_in: StandIn, x: Proxy | None) -> Any:
        found, first = self._variant(stand_in, "mlp").found, len(self.nodes)
        if x is None or found is None or found.same_dtype:
            raise Unrecognised("")
        name = self.guards.constant(found.gating())
        leaf = GatingLeaf(Gating(found.activation, found.interleaved), found.gate_first)
        y = found.run(stand_in, x, lambda *halves: self._leaf(Source(name, name), halves, leaf, None))
        if self.tiles and not (found.is_plain and all(node.leaf for node in self.nodes[first:])):
            raise Unrecognised("")  # its own call takes it tile by tile
        return y

    def _linear_attention(self, stand_in: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Records a mixer's formula. Its projections become leaves, and the work between them a few opaque calls."""

        def class_of_argument(x: Any) -> Any:
            return value_of(x).known if type(x) is Proxy else type(x)

        def emit(function: Any, *given: Any) -> Proxy:
            name = self.guards.constant(function)
            return self.emit(Source(name, name), given, {}, Effect.UNKNOWN, Tensor)

        mixer = self._variant(stand_in, "linear_attention").found
        given = "" if mixer is None else mixer.arguments.of(args, kwargs, lambda x: class_of_argument(x) is Sequences)
        if isinstance(given, str):
            raise Unrecognised("")  # its own call will say why
        x, mask, cache = given
        ranks = [len(value_of(each).axes or ()) if type(each) is Proxy else None for each in (x, mask)]
        is_masked = mask is not None and class_of_argument(mask) is not Sequences and not self.ahead
        if ranks[0] != 3 or (is_masked and ranks[1] != 2) or not (cache is None or is_empty(class_of_argument(cache))):
            raise Unrecognised("")
        return mixer.formula.run(stand_in, x, mask, cache, is_masked, emit)

    def _leaf(self, callee: Any, args: Any, leaf: Any, axes: Any, widens: bool = False) -> Proxy:
        """Records a recognised call whose result has these `axes`, but for a new last one if it `widens`."""
        y = self.emit(callee, args, {}, Effect.PURE, Tensor)
        if type(leaf) is LinearLeaf:
            leaf = leaf._replace(name=held(self._stack[-1]).source.name or "")
        self.nodes[-1].leaf, value = leaf, value_of(y)
        value.axes = [*axes[:-1], (value, -1)] if axes and widens else axes
        return y

    def _results_of_last_node(self, *ranks: int) -> tuple[Proxy, ...]:
        """Declares that the last call returns a tuple of tensors with these ranks."""
        results, node = tuple(map(self.tensor, ranks)), self.nodes[-1]
        node.results = [value_of(each) for each in results]
        for value in node.results:
            value.node = node
        return results

    def call(self, stand_in: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if held(stand_in).real is torch.is_grad_enabled:  # the frame between is the stand-in's
            self.reads_grad_mode |= sys._getframe(2).f_code.co_name != _OPENS_CHECKPOINTS
        if (rope := self._ropes.get(id(held(stand_in).real))) is None:
            return super().call(stand_in, args, kwargs)
        name, rotations = self.guards.constant(rope[0]), dict(rope[1].rotations)
        result = self.emit(Source(name, name), args, kwargs, Effect.PURE if rotations else Effect.UNKNOWN)
        rotation = rotations.get((4, 4, 3, 3)) if [type(x) for x in args] == [Proxy] * 4 and not kwargs else None
        self.nodes[-1].leaf = RopeLeaf(rotation is not None and rotation.is_half_split() and not rotation.partial)
        return self._results_of_last_node(4, 4) if rotation is not None and rotation.is_half_split() else result

    def call_torch(self, stand_in: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if held(stand_in).real is F.dropout and any(is_lora(held(each).real) for each in self._stack):
            given = dict(zip(("input", "p", "training", "inplace"), args, strict=False)) | kwargs
            if (y := super().call_torch(stand_in, args, kwargs)) is not given["input"] and not given.get("inplace"):
                self.nodes[-1].leaf = DropoutLeaf(given.get("p"))
            return y
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        tensors = [x for x in (given.get("weight"), given.get("bias")) if x is not None]
        is_linear = held(stand_in).real is torch._C._nn.linear and type(given.get("input")) is Proxy
        if not (is_linear and tensors and all(type(x) is Proxy and value_of(x).weight is not None for x in tensors)):
            return super().call_torch(stand_in, args, kwargs)
        for value in map(value_of, tensors):
            self.guards.require(f"type({value.expression}) is {self.guards.constant(type(value.weight))}")
            # FSDP will have gathered the weights of a call to come.
            if not is_dense(value.weight._local_tensor if self.ahead and any_dtensor(value.weight) else value.weight):
                raise Unrecognised("is sharded" if any_dtensor(value.weight) else QUANTISED)
        leaf = LinearLeaf(Parts(bias=len(tensors) == 2), tuple(map(value_of, tensors)))
        return self._leaf(torch._C._nn.linear, (given["input"], *tensors), leaf, value_of(given["input"]).axes, True)

    def call_later(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Proxy:
        given = [*args, *kwargs.values()]
        if any(type(x) is list and id(x) not in self.copies for x in given):
            raise Unrecognised("it hands on a list that the call may fill")
        real = held(callee).real if type(callee) is StandIn else None
        if isinstance(real, type) and real.__module__.startswith(("torch.autograd", "torch.amp")):
            raise Unrecognised("it changes grad mode or autocast")
        is_mixer = type(callee) is Proxy and value_of(callee) in self._mixers
        if is_mixer and args and type(args[0]) is StandIn and state_of(held(args[0]).real, "attention"):
            callee, args = self.shared(attend), (callee, *args)
        result = self.emit(callee, args, kwargs, Effect.UNKNOWN, None)
        # The functions of transformers' attention interface are given the module only to read it.
        if is_interface(getattr(real, "__self__", None)):
            self._mixers.add(value_of(result))
        elif not is_mixer:
            self.touched += [held(x).source.replay for x in given if type(x) is StandIn]
            if type(callee) is StandIn:
                path = held(callee).source.replay
                self.touched.append(path if isinstance(real, nn.Module) else path.rpartition(".")[0] or path)
        return result

    def _with_hub_kernel(self, function: StandIn) -> Any:
        """What the plan calls for a function that may have a Hub kernel: the running module's route to it."""
        constant, real = self.guards.constant, held(function).real
        for _, module, source in map(held, reversed(self._stack)):
            if (route := hub_kernels.routing(type(module), real)) is not None:
                text = f"{constant(functools.partial)}({constant(route)}, {source.replay}, {constant(real)})"
                return Source(text, text)
        return function


def _is_worth_entering(nodes: list[Node]) -> bool:
    """Whether a child has something to fuse: a norm or the like, several linear layers, or nothing but one."""
    working = [node for node in nodes if node.effect is not Effect.NONE]
    count = sum(type(node.leaf) is LinearLeaf for node in working)
    has_other_leaf = any(node.leaf for node in working if type(node.leaf) is not LinearLeaf)
    return has_other_leaf or count > 1 or count == len(working)
