"""Runs consecutive steps of a decoder layer as one autograd node.

Each autograd node and each argument check costs host time. So the steps are bound once to each set of shapes and
dtypes, and forward and backward are then replayed as straight lists of launches.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from tigon.ops.fp8.op import has_fp8
from tigon.ops.layer.step import BoundStep, CallState, Step
from tigon.runtime import replay
from tigon.runtime.checkpoints import bundle, checkpoint_pass, unbundle
from tigon.runtime.device import limits
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.modes import is_traced, keeps_graph, saving_hooks
from tigon.runtime.operator import Values, direct_apply, in_memory, refuse_second_order
from tigon.runtime.replay import Replay

_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_MAX_SCHEDULES = 1024  # sets of shapes; each new token count adds one
_NO_CONTEXT = contextlib.nullcontext()


class Link(NamedTuple):
    """A step, with the slots that it reads and writes. Slots number the segment's tensors, then each step's outputs."""

    step: Step
    inputs: tuple[int, ...]
    numbers: slice  # the step's share of the segment's non-tensor arguments
    outputs: slice
    recomputes: int | None = None  # the index of the link that can recompute this one's first input


class _Task(NamedTuple):
    bound: BoundStep
    link: Link
    dead: tuple[int, ...]  # the slots that no later step reads
    dtype: torch.dtype  # of the first output; reading it from the meta tensor would spoil a recording


class _Schedule:
    """The steps, bound to one set of shapes and dtypes."""

    def __init__(self, tasks: Sequence[_Task], slots: Sequence[Tensor], segment: "Segment", autocast: bool) -> None:
        self.tasks, self.outputs, self.packed, self.autocast = tasks, segment.outputs, segment.packed, autocast
        self.shapes = [x.shape for x in slots]
        self.constants = [at for at, slot in enumerate(self.outputs) if not slots[slot].requires_grad]
        self._replays: dict[Hashable, Replay] = {}

    def replay(self, function: Callable[..., Any], options: tuple[Any, ...], layout: Hashable, args: list[Any]) -> Any:
        """Runs `function` through a cached `Replay`, which a model's second layer already records."""
        if (replay := self._replays.get(key := (function, options, layout))) is None:
            replay = self._replays[key] = Replay(functools.partial(function, self.tasks, self.shapes, *options), 1)
        with torch._C._DisableAutocast() if self.autocast or function is _backward else _NO_CONTEXT:
            return replay(args)


class Segment:
    """Steps that run as one autograd node. `outputs` are the slots that it returns."""

    def __init__(self, links: Sequence[Link], outputs: Sequence[int]) -> None:
        self.links, self.outputs = tuple(links), tuple(outputs)
        self._schedules: dict[tuple[Any, ...], _Schedule | None] = {}
        self.packed = tuple([link.inputs[at] for link in links for at in getattr(link.step, "packed", ())])

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any] = ()) -> Sequence[Tensor] | None:
        """The outputs, or None if a step does not take these inputs or a tracer must see several steps one by one."""
        if not is_traced():
            try:
                kind = tensors[0].device.type
                traits = [(type(x), x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in tensors]
                autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
                with_grad = torch.is_grad_enabled()
                key = (replay.generation, runs_kernels(tensors[0]), autocast, with_grad, *numbers, *traits)
                schedule = self._schedules.get(key, self)
            except (AttributeError, RuntimeError, TypeError):  # not a tensor, or a nested or a meta one
                return None
            if schedule is self:
                if len(self._schedules) >= _MAX_SCHEDULES:
                    self._schedules.clear()
                schedule = self._schedules[key] = self._schedule(tensors, numbers)
            if type(schedule) is _Schedule:
                return _run(schedule, tensors)
        if len(self.links) > 1 or (state := _call_state(tensors, self.packed)) is None:
            return None
        link = self.links[0]
        inputs = [*[tensors[slot] for slot in link.inputs], *numbers]
        if not link.step.suits(state, *inputs):
            return None
        results = link.step.apply(*inputs)
        return [results[slot - link.outputs.start] for slot in self.outputs]

    def _schedule(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> _Schedule | None:
        """Binds every step to meta tensors like these inputs. None if one of them cannot be bound."""
        state = _call_state(tensors, self.packed)
        if state is None or any(isinstance(number, Tensor) for number in numbers):
            return None
        slots = [_meta_like(x) for x in tensors]
        least = limits(tensors[0].device).worth_rebuilding
        sources = {link.recomputes for link in self.links}
        tasks: list[_Task] = []
        for at, link in enumerate(self.links):
            inputs = [*[slots[slot] for slot in link.inputs], *numbers[link.numbers]]
            if link.recomputes is None:
                recomputed = at in sources and inputs[0].nbytes >= least and torch.is_grad_enabled()
            else:
                recomputed = tasks[link.recomputes].bound.recompute is not None
            feeds_fp8 = (recomputed or not torch.is_grad_enabled()) and self._feeds(link, "takes_fp8_input")
            own = state._replace(recomputed=recomputed, feeds_matmuls=self._feeds(link, "is_matmul"))
            own = own._replace(
                feeds_fp8=feeds_fp8, fp8_sources=tuple([self._fp8_source(x, slots) for x in link.inputs])
            )
            if not link.step.suits(own, *inputs) or (bound := link.step.bind(own, *inputs)) is None:
                return None
            slots += bound.outputs
            later = {*self.outputs, *[slot for other in self.links[at + 1 :] for slot in other.inputs]}
            tasks.append(_Task(bound, link, tuple(set(link.inputs) - later), bound.outputs[0].dtype))
        return _Schedule(tasks, slots, self, state.autocast is not None)

    def _fp8_source(self, slot: int, slots: Sequence[Tensor]) -> int | None:
        """The width of the matmul result that this slot is a view of, if that matmul takes a deferred gradient."""
        maker = next((x for x in self.links if x.outputs.start <= slot < x.outputs.stop), None)
        if maker is None or slot in self.outputs or sum(link.inputs.count(slot) for link in self.links) != 1:
            return None
        if getattr(maker.step, "is_view", False):
            return self._fp8_source(maker.inputs[0], slots)
        return slots[slot].shape[-1] if getattr(maker.step, "takes_deferred_gradient", False) else None

    def _feeds(self, link: Link, trait: str) -> bool:
        """Whether the link's first output is read only as the first input of steps that have this attribute set."""
        slot = link.outputs.start
        readers = [each for each in self.links if slot in each.inputs]
        have_it = all(getattr(each.step, trait, False) and slot not in each.inputs[1:] for each in readers)
        return bool(readers) and have_it and slot not in self.outputs


def _call_state(tensors: Sequence[Any], packed: Sequence[int]) -> CallState | None:
    """The call's state, or None unless all are plain tensors on one device, and floats but for `packed` ones."""
    first, floats = tensors[0], [x for slot, x in enumerate(tensors) if slot not in packed]
    if any(type(x) not in (Tensor, nn.Parameter) or x.device != first.device for x in tensors):
        return None
    if any(x.dtype not in _FLOATS or x.ndim == 0 for x in floats):
        return None
    kind = first.device.type
    autocast = not first.is_meta and torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if autocast else None
    return CallState(dtype, runs_kernels(*floats), not first.is_cpu, has_fp8(first.device))


def _meta_like(x: Tensor) -> Tensor:
    is_trained = x.requires_grad and torch.is_grad_enabled()
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta", requires_grad=is_trained)


def _run(schedule: _Schedule, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    # Forward-mode differentiation ignores `no_grad`. The Function refuses it, where a replay would drop the tangent.
    if len(schedule.constants) == len(schedule.outputs) and forward_ad._current_level < 0:
        with torch.no_grad():
            return schedule.replay(_forward, (schedule.outputs, False, False), None, list(tensors))[0]
    if saving_hooks() is None:
        return _apply(schedule, None, *tensors)
    # A checkpoint stops repeating forward once it has all that was saved, and a node saves only when it returns. So
    # the node returns first, and leaves for later the work that backward has no use for.
    later: list[functools.partial[Tensor] | None] = []
    outputs = _apply(schedule, later, *tensors)
    if (finish := later[0]) is not None:
        with torch.no_grad():
            outputs[0].data = schedule.replay(_finish, (finish.func,), None, list(finish.args))
    return outputs


def _finish(tasks: object, shapes: object, function: Callable[..., Tensor], args: list[Any]) -> Tensor:
    """Runs a step's deferred work. It has this signature so that `_Schedule.replay` can call it."""
    return function(*args)


def _forward(
    tasks: Sequence[_Task],
    shapes: Sequence[torch.Size],
    outputs: Sequence[int],
    saves: bool,
    defers: bool,
    values: list[Any],
) -> tuple[Any, ...]:
    """Returns the outputs, the saved tensors, how many of those each step saved, and any work that was deferred."""
    saved: list[Any] = []
    tensors, counts = tuple(values), []
    values += [None] * (len(shapes) - len(values))
    for bound, link, dead, dtype in tasks:
        results, kept = bound.forward(*[values[slot] for slot in link.inputs])
        saved += kept if saves else ()
        counts.append(len(kept))
        if type(results) is functools.partial:
            if defers and link is tasks[-1].link and len(outputs) == 1:
                shape = shapes[link.outputs.start]
                return (tensors[0].new_empty_strided(shape, (0,) * len(shape), dtype=dtype),), saved, counts, results
            results = (results(),)
        values[link.outputs] = results
        del results, kept
        for slot in dead:
            values[slot] = None
    # Autograd refuses a model's in-place write to a view that a node has made.
    found = [values[slot] for slot in outputs]
    return (
        tuple([y.detach() if all(y is not x for x in tensors) and y._is_view() else y for y in found]),
        saved,
        counts,
        None,
    )


def _backward(
    tasks: Sequence[_Task], shapes: Sequence[torch.Size], outputs: Sequence[int], counts: Sequence[int], args: list[Any]
) -> list[Tensor | None]:
    """`args` are the outputs' gradients and then the saved tensors. Each step's are freed once that step is done."""
    grads: list[Any] = [None] * len(shapes)
    for slot in outputs:
        grads[slot] = args.pop(0)
    saved = [[args.pop(0) for _ in range(count)] for count in counts]
    for bound, link, *_ in reversed(tasks):
        kept, d_outputs = saved.pop(), grads[link.outputs]
        grads[link.outputs] = [None] * len(d_outputs)
        if all(grad is None for grad in d_outputs):
            continue
        make = None if link.recomputes is None else tasks[link.recomputes].bound.recompute
        recompute = None if make is None or link.recomputes is None else functools.partial(make, saved[link.recomputes])
        for slot, grad in zip(link.inputs, bound.backward(kept, recompute, *d_outputs), strict=True):
            if grad is not None:
                grads[slot] = grad if grads[slot] is None else grads[slot].add(grad.reshape(grads[slot].shape))
    pairs = zip(grads[: tasks[0].link.outputs.start], shapes, strict=False)
    return [grad if grad is None or grad.ndim == len(shape) else grad.view(shape) for grad, shape in pairs]


class TigonSegment(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, schedule: _Schedule, later: list[Any] | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        options = schedule.outputs, True, later is not None
        outputs, saved, counts, finish = schedule.replay(_forward, options, None, list(tensors))
        ctx.schedule, ctx.counts, ctx.is_hooked = schedule, tuple(counts), later is not None
        ctx.set_materialize_grads(False)
        ctx.packed, ctx.is_bundled = {}, False
        if later is not None and (in_checkpoint := checkpoint_pass()) is not None:
            ctx.is_bundled, saved = True, [bundle(saved, is_second_pass=in_checkpoint[1])]
        elif schedule.packed:  # like bitsandbytes, it keeps these from hooks, which would offload them
            packed = {id(tensors[slot]) for slot in schedule.packed}
            ctx.packed = {at: x for at, x in enumerate(saved) if id(x) in packed}
            saved = [None if at in ctx.packed else x for at, x in enumerate(saved)]
        ctx.save_for_backward(*saved)
        if schedule.constants:
            ctx.mark_non_differentiable(*[outputs[at] for at in schedule.constants])
        if later is not None:
            later.append(finish)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Values:
        refuse_second_order("fused layer")
        args = [None if grad is None else in_memory(grad) for grad in upstream]
        args += unbundle(*ctx.saved_tensors) if ctx.is_bundled else ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()
        for at, x in ctx.packed.items():
            args[len(upstream) + at] = x
        options = ctx.schedule.outputs, ctx.counts
        if is_traced(*args):
            with torch._C._DisableAutocast():
                return None, None, *_backward(ctx.schedule.tasks, ctx.schedule.shapes, *options, args)
        # A hook may give saved tensors back in another layout. Steps overwrite them unless the graph is kept.
        varying = args if ctx.is_hooked else args[: len(upstream)]
        layout = keeps_graph(), *[None if x is None else (x.stride(), x.dtype) for x in varying]
        del varying
        return None, None, *ctx.schedule.replay(_backward, options, layout, args)


_apply = direct_apply(TigonSegment)


def chain(*steps: tuple[Step, int, int]) -> Segment:
    """A segment in which each step reads the first output of the one before. The non-tensor arguments go to the last.

    Each argument is a step, the number of its other input tensors, and the number of its outputs.
    """
    links: list[Link] = []
    start, slot = 1, 1 + sum(count for _, count, _ in steps)
    for step, count, outputs in steps:
        inputs = (links[-1].outputs.start if links else 0, *range(start, start + count))
        numbers = slice(None if len(links) == len(steps) - 1 else 0)
        links.append(Link(step, inputs, numbers, slice(slot, slot + outputs), len(links) - 1 if links else None))
        start, slot = start + count, slot + outputs
    return Segment(links, range(links[-1].outputs.start, slot))
