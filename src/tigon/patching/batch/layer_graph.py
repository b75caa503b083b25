"""One layer's forward and backward as two CUDA graphs, for a row of up to so many tokens.

Nothing that a graph writes is handed out: inputs are copied into buffers, and results out of the pool. So a replay
overwrites nothing that the user holds. It may overwrite another call's saved activations, and that call's backward then
replays its forward first.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from tigon.patching.batch import cache
from tigon.patching.batch.argument_kinds import Other, RealTokens, Shared, map_arguments
from tigon.patching.batch.graph_memory import Input, Row, SharedMemory
from tigon.patching.batch.graph_weights import Weights, set_until
from tigon.patching.batch.masks import LazyMask, Sequences
from tigon.patching.batch.tokenwise import Tokens
from tigon.patching.guards import Unrecognised
from tigon.patching.modules.code_guards import noting_code
from tigon.patching.modules.rebind import home_of
from tigon.patching.variants import Variant, noting_variants
from tigon.runtime.graphs import borrowed
from tigon.runtime.modes import keeps_graph
from tigon.runtime.operator import direct_apply, refuse_second_order

# Their layers keep their settings on modules and configs, where the guards see them.
_LIBRARIES: tuple[str, ...] = "torch.", "transformers.", "peft.", "bitsandbytes.", "triton.", "numpy.", "packaging."
_LIBRARIES += "kernels.", "typing_extensions.", "namedtuple_"
_CHECKPOINT = "_gradient_checkpointing_func"
_TOLERANCE = 0.02  # of a replay against the layer's own run. Only sums by atomics may differ.


class LayerCall(NamedTuple):
    """One call of a layer, with the batch as one row of tokens."""

    layer: nn.Module
    run: Callable[..., Any]
    kind: tuple[Any, ...]  # those of the positional arguments, the keywords' names, and their kinds
    proof: Variant  # that the layer goes token by token
    given: tuple[Any, ...]  # the positional arguments, and the keywords' values

    def __call__(self, given: tuple[Any, ...]) -> Any:
        return self.run(self.layer, *given[0], **dict(zip(self.kind[1], given[1], strict=True)))

    def mapped(self, function: Callable[[Any, Any], Any]) -> Any:
        """`given`, with `function(argument, kind)` for each argument."""
        return map_arguments(function, self.given, self.kind[::2])

    def inputs(self) -> tuple[list[Tensor], list[tuple[Any, ...]], dict[Any, Callable[..., Any]]]:
        """The tensors that a graph reads, and each one's axis of tokens with what else a graph fixes.

        Then, by their kind, the functions `store(k, v, key)` of the cache and of the dict that layers share.
        """
        tensors, traits, stores = [], list[tuple[Any, ...]](), dict[Any, Callable[..., Any]]()

        def add(x: Any, kind: Any) -> None:
            if type(kind) is Tokens:
                tensors.append(x)
                traits.append((len(kind.before) + 1, x.requires_grad))
            elif _is_mask(kind):
                tensors.append(x.bounds.cu_seqlens)
                traits.append((None, x.dtype, x.bounds.causal, x.bounds.window))
            elif kind is Other.CACHE:
                stores[kind] = x.update
            elif type(kind) is Shared:
                stores[Shared] = lambda k, v, key: x.__setitem__(key, (k, v))
                tensors.extend(heads := [y for pair in x.values() for y in pair])
                traits.extend([(2, y.requires_grad, y.dtype) for y in heads])

        self.mapped(add)
        return tensors, traits, stores


def _is_mask(kind: Any) -> bool:
    return kind is Other.BOOL_MASK or kind is Other.FLOAT_MASK or type(kind) is RealTokens


def _checkpoint_of(layer: nn.Module) -> tuple[Any, dict[str, Any]] | None:
    """A layer's checkpoint function and its options. TRL wraps them in a new partial after each generation."""
    own = getattr(layer, _CHECKPOINT, None) if layer.__dict__.get("gradient_checkpointing") else None
    return own and (getattr(own, "func", own), getattr(own, "keywords", {}))


class _Pass(NamedTuple):
    """A layer's forward on the graph's buffers."""

    leaves: list[Tensor]  # the inputs that have a gradient, and then the trained weights
    outputs: list[Tensor]  # the layer's own, and then the keys and values that it stores, as [1, tokens, heads, width]


class LayerGraph:
    def __init__(self, call: LayerCall, row: Row, memory: SharedMemory, first: int) -> None:
        """The activations of the graphs from number `first` on are still allocated. Raises `Unrecognised`."""
        self._memory, self._first, self._number = memory, first, memory.graphs
        memory.graphs += 1
        self._proof, self._checkpoint = call.proof, _checkpoint_of(call.layer)
        self._weights = Weights(call.layer, memory.pool.device)
        tensors, self._traits, _ = call.inputs()
        self._inputs = [memory.input(at, x, self._traits[at][0], row) for at, x in enumerate(tensors)]
        self._load([x.detach() for x in tensors], row)
        with self._on_trial(call, tensors):
            start = memory.pool.generator.get_state()
            expected = self._warm_up(call, row, start)
            self._capture(call, row)
            self._check(expected, start)

    @contextlib.contextmanager
    def _on_trial(self, call: LayerCall, tensors: list[Tensor]) -> Iterator[None]:
        """Runs that leave no trace: in the generator, in buffers, or among autocast's copies of weights."""
        generator, (layer, *inner) = self._memory.pool.generator, self._weights.modules
        with contextlib.ExitStack() as undo:
            undo.callback(generator.set_state, generator.get_state())
            undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            for buffer in layer.buffers():
                undo.callback(buffer.data.copy_, buffer.clone())
            function, options = self._checkpoint or (checkpoint, {})
            if function is not checkpoint or set(options) - {"use_reentrant"} or any(map(_checkpoint_of, inner)):
                raise Unrecognised("its checkpoints offload, are nested, or have options of their own")
            if self._checkpoint:
                if options.get("use_reentrant", True) is not False and not any(x.requires_grad for x in tensors):
                    raise Unrecognised("a reentrant checkpoint has no input with a gradient")
                # A capture cannot set the generator back. `backward` does that around the replay.
                again = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
                set_until(undo, vars(layer), _CHECKPOINT, again)
            yield

    def _run(self, call: LayerCall, row: Row, trained: list[Tensor]) -> _Pass:
        inputs, leaves, stored = iter(self._inputs), list[Tensor](), list[tuple[Tensor, Tensor, Any, Any]]()
        shared: list[tuple[Any, dict[Any, Any]]] = []  # the dict that the layer gets, and what it held before

        def refuse(*_: object) -> None:
            raise Unrecognised("its cache would hold a recurrence's states, which use_cache=False avoids")

        def leaf(x: Tensor) -> Tensor:
            leaves.append(next(inputs).view.detach().requires_grad_(x.requires_grad))
            return leaves[-1]

        def stand_in(x: Any, kind: Any) -> Any:
            if type(kind) is Tokens:
                return leaf(x)
            if _is_mask(kind):
                bounds = x.bounds._replace(cu_seqlens=next(inputs).view, max_seqlen=(bucket := row.bucket))
                is_mixers = type(kind) is RealTokens
                return Sequences.of((1, bucket), bounds, True) if is_mixers else LazyMask.of_row(bucket, x, bounds)
            if type(kind) is Shared:
                before = {key: tuple(map(leaf, pair)) for key, pair in x.items()}
                shared.append((type(x)(before), before))
                return shared[-1][0]
            if kind is Other.CACHE:
                return cache.collector(lambda k, v, layer: stored.append((k, v, kind, layer)), refuse)
            return x

        results, self._structure = tree_flatten(call(call.mapped(stand_in)))
        if any((x is None) != (place is None) for x, place in zip(results, call.proof.found, strict=True)):
            raise Unrecognised("a layer returns more than its tokens")
        if len(shared) > 1:
            raise Unrecognised("its layers share several dicts")
        for after, before in shared:
            stored += [(pair[0], pair[1], Shared, key) for key, pair in after.items() if pair is not before.get(key)]
        self._axes = [len(place.before) + (not place.is_flat) for place in call.proof.found if place is not None]
        self._axes += [1, 1] * len(stored)
        self._stored = [each[2:] for each in stored]
        outputs = [x for x in results if x is not None] + [x.transpose(1, 2) for each in stored for x in each[:2]]
        return _Pass([x for x in leaves if x.requires_grad] + trained, outputs)

    def _differentiate(self, done: _Pass) -> list[Tensor | None]:
        """It leaves the activations as they are, so that a second backward may follow."""
        pairs = [(y, place.view) for y, place in zip(done.outputs, self._upstream, strict=True) if place is not None]
        if not pairs:
            return []
        outputs, upstream = zip(*pairs, strict=True)
        with torch.autocast(self._memory.pool.device.type, enabled=False):
            found = torch.autograd.grad(outputs, done.leaves, upstream, retain_graph=True, allow_unused=True)
        return [x if x is None else x.contiguous() for x in found]

    def _warm_up(self, call: LayerCall, row: Row, start: Tensor) -> list[Tensor | None]:
        """Compiles the kernels, and finds what a graph could not repeat. Returns the outputs and the gradients."""
        pool, (_, weights) = self._memory.pool, self._weights.of(call.layer) or ((), ())
        read = [*weights, *[each.view for each in self._inputs]]
        versions, on_host = [x._version for x in read], torch.get_rng_state()
        noise = torch.Generator(pool.device).manual_seed(0)
        with self._weights.standing_in() as trained, pool.counting_waits() as waits:
            done, self._upstream = self._run(call, row, trained), list[Input | None]()
            for at, (y, axis) in enumerate(zip(done.outputs, self._axes, strict=True)):
                self._upstream.append(place := self._memory.input(-1 - at, y, axis, row) if y.requires_grad else None)
                if place is not None:
                    place.load_noise(noise)
            drawn = pool.generator.get_state()
            pool.generator.set_state(start)  # for a checkpoint's second pass
            gradients = self._differentiate(done)
            if waits():
                raise Unrecognised("a layer waits for the device")
        self._draws = not torch.equal(start, drawn)
        if versions != [x._version for x in read]:
            raise Unrecognised("a layer writes to its inputs, its weights or its buffers")
        if pool.generator is not torch.default_generator and not torch.equal(on_host, torch.get_rng_state()):
            raise Unrecognised("a layer draws random numbers on the host")
        return [*[y.detach() for y in done.outputs], *gradients]

    def _capture(self, call: LayerCall, row: Row) -> None:
        states = [x for part in self._weights.modules for x in vars(part).get("_tigon", {}).values()]
        times, pool = [x.time for x in states], self._memory.pool

        def forward() -> _Pass:
            with noting_code() as code:
                done = self._run(call, row, trained)
            for each, scope in code.items():
                if not (name := f"{home_of(scope)}.{each.co_qualname}").startswith(_LIBRARIES):
                    raise Unrecognised(f"a layer runs {name}, and Tigon cannot guard all that this reads")
            return done

        with self._weights.standing_in() as trained:
            with noting_variants() as variants:
                self._forward, done = pool.capture(forward)
            self._backward, gradients = (
                pool.capture(lambda: self._differentiate(done)) if any(self._upstream) else _NONE
            )
        self._variants = list(dict.fromkeys(variants))
        if any(variant.holds is None for _, variant in self._variants):
            raise Unrecognised("its code or its settings change too often")
        self._reports = [(x, x.last, x.unsuited) for x, time in zip(states, times, strict=True) if x.time != time]
        self._outputs = [borrowed(y) for y in done.outputs]
        self._gradients = [x if x is None else borrowed(x) for x in gradients]
        # Empty tensors that keep the activations allocated, but not the outputs, while later layers are captured.
        self.anchors = [y.narrow(0, 0, 0).clone() for y in done.outputs]

    def _check(self, expected: list[Tensor | None], start: Tensor) -> None:
        self._replay(self._forward, start)
        agree = _agree(self._outputs, expected[: len(self._outputs)])
        self._replay(self._backward, start)
        if not (agree and _agree(self._gradients, expected[len(self._outputs) :])):
            raise Unrecognised("a layer's graph did not give what the layer gives")

    def __call__(self, call: LayerCall, row: Row) -> Any:
        """The layer's result, or None if anything that the capture depended on has changed."""
        tensors, traits, stores = call.inputs()
        if call.proof is not self._proof or traits != self._traits or _checkpoint_of(call.layer) != self._checkpoint:
            return None
        if (weights := self._weights.of(call.layer)) is None or not all(v.holds(part) for part, v in self._variants):
            return None
        for state, last, unsuited in self._reports:
            state.begin(last)
            state.unsuited = unsuited
        outputs = iter(_apply(self, row, weights[1], *tensors, *weights[0]))
        results = [place and next(outputs) for place in self._proof.found]
        for kind, key in self._stored:
            stores[kind](next(outputs).transpose(1, 2), next(outputs).transpose(1, 2), key)
        return tree_unflatten(results, self._structure)

    def _load(self, tensors: Sequence[Tensor], row: Row) -> None:
        for place, x in zip(self._inputs, tensors, strict=False):
            place.load(x, row)

    def _replay(self, graph: Callable[[], None], random_state: Tensor | None = None) -> None:
        """A graph may write wherever nothing was allocated when it was captured."""
        memory, is_backward = self._memory, graph is self._backward
        kept = range(self._first, self._number + is_backward)
        memory.saved = {number: owner for number, owner in memory.saved.items() if number in kept}
        if random_state is None:
            return graph()
        later = memory.pool.generator.get_state()
        memory.pool.generator.set_state(random_state)
        graph()
        memory.pool.generator.set_state(later)

    def forward(self, ctx: Any, row: Row, weights: list[Tensor], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        ctx.graph, ctx.row, ctx.addresses = self, row, [x.data_ptr() for x in weights]
        ctx.random_state = self._memory.pool.generator.get_state() if self._draws else None
        ctx.save_for_backward(*tensors[: len(self._inputs)], *weights)
        self._load(tensors, row)
        self._replay(self._forward)
        ctx.token = self._memory.saved[self._number] = object()
        outputs = [y.narrow_copy(axis, 0, row.tokens) for y, axis in zip(self._outputs, self._axes, strict=True)]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[y for y, place in zip(outputs, self._upstream, strict=True) if place is None])
        return tuple(outputs)

    def backward(self, ctx: Any, upstream: Sequence[Tensor | None]) -> list[Tensor | None]:
        row, saved = ctx.row, ctx.saved_tensors
        if [x.data_ptr() for x in saved[len(self._inputs) :]] != ctx.addresses:
            raise RuntimeError("A weight's memory has moved since forward, which ran from a graph. Pass graphs=False.")
        self._load(saved, row)
        if self._memory.saved.get(self._number) is not ctx.token:
            self._replay(self._forward, ctx.random_state)
            self._memory.saved[self._number] = ctx.token
        for place, x in zip(self._upstream, upstream, strict=True):
            if place is not None:
                place.load_gradient(x, row)
        self._replay(self._backward, ctx.random_state)
        gradients, found = iter(self._gradients), list[Tensor | None]()
        for axis, *traits in self._traits:
            x = next(gradients) if axis is not None and traits[0] else None
            found.append(x if x is None else x.narrow_copy(axis, 0, row.tokens))
        of_weights = list(gradients)
        present = [x for x in of_weights if x is not None]
        copies = iter(torch._foreach_mul(present, 1) if present else ())  # in one launch
        return found + [x if x is None else next(copies) for x in of_weights]


_NONE: tuple[Callable[[], None], list[Tensor | None]] = (lambda: None), []  # the backward of a frozen layer


def _agree(found: Sequence[Tensor | None], expected: Sequence[Tensor | None]) -> bool:
    pairs = [(a.float(), b.float()) for a, b in zip(found, expected, strict=True) if a is not None and b is not None]
    return not pairs or bool(torch.stack([(a - b).norm() <= _TOLERANCE * b.norm() for a, b in pairs]).all())


class TigonGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: LayerGraph, row: Row, weights: list[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        return graph.forward(ctx, row, weights, tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_order("graph of a layer")
        if ctx.graph is None:
            return ctx.saved_tensors  # raises PyTorch's error for a second backward
        gradients = ctx.graph.backward(ctx, upstream)
        if not keeps_graph():  # a loss that the user keeps must not keep graphs that were given up
            ctx.graph = None
        return None, None, None, *gradients


_apply = direct_apply(TigonGraph)
