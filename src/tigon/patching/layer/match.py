"""Finds fused steps in a recorded dataflow, and gathers neighbouring steps into segments.

A call moves only past calls that write to nothing, and the order of random draws and of foreign code stays.
"""

import dataclasses
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tigon.ops.layer.step import Step
from tigon.ops.layer.steps import Add, Norm, Rope, View
from tigon.ops.linear.mlp import GatedMLP
from tigon.ops.linear.projections import Projections
from tigon.patching.guards import Unrecognised
from tigon.patching.layer import fp8
from tigon.patching.layer.leaves import ConnectionLeaf, GatingLeaf, LinearLeaf, NormLeaf, RopeLeaf, draws
from tigon.patching.layer.streams import UNMIXED, find_mixing, substitute
from tigon.patching.recording.graph import Effect, Node, Value, Varies, values_in

_VIEWS = "view", "reshape", "transpose", "permute"
_RANDOM = re.compile("dropout|rand|bernoulli|binomial|multinomial|normal(?!ize)|poisson|gumbel|rrelu|attention")


@dataclass(eq=False)
class Match:
    """A fused step, with the recorded values that it takes and gives."""

    step: Step
    tensors: list[Value]
    numbers: list[Any]
    results: list[Value]
    nodes: list[Node]  # the calls that it stands for, which run where it is not suited
    fused: list[tuple[str, str]] = field(default_factory=list)  # each feature, and the module that has it
    effect = Effect.PURE

    @property
    def inputs(self) -> list[Value]:
        return [*self.tensors, *values_in(self.numbers)]


Item = Node | Match


def identity(x: Any) -> Any:
    return x


class Matcher:
    """Rewrites a recording's `items`, by one rule for each kind of step."""

    def __init__(self, nodes: Sequence[Node], output: Any, options: Any) -> None:
        self.items: list[Any] = []
        self.returned, self.options = list(values_in(output)), options
        self.in_16_bits: dict[str, str] = {}  # with `fp8`, why each such linear layer is left out
        self.unmixed: dict[str, str] = {}  # why a layer mixes its streams by its own code
        needed = set(self.returned)
        for node in reversed(nodes):
            if node.effect is not Effect.NONE or needed.intersection(node.results):
                needed.update(node.inputs)
                self.items.insert(0, node)

    def segments(self) -> list[Node | list[Match]]:
        """Applies the rules.

        Returns the plan in order: single calls, and lists of steps that form one autograd node.
        """
        options = self.options
        rules = [
            (ConnectionLeaf, self._connection, True),
            (GatingLeaf, self._mlp, options.projections and (options.recompute or options.mlp_tile)),
            (LinearLeaf, self._projections, options.projections),
            (RopeLeaf, self._rope, True),
            (NormLeaf, self._norm, True),
            (type(None), self._add, options.residuals),
            (type(None), self._view, True),
        ]
        for kind, rule, is_on in rules:
            for item in list(self.items) if is_on else ():
                if type(item) is Node and type(item.leaf) is kind and item in self.items:
                    rule(item)
        return list(self._gather())

    def users(self, value: Value) -> list[Any]:
        """The items that read this value, and None for each time that the module returns it."""
        inside = [item for item in self.items for each in item.inputs if each is value]
        return inside + [None] * self.returned.count(value)

    def _producer(self, value: Any) -> Any:
        """The item that produces this value, if the value has exactly one reader. Else None."""
        if type(value) is not Value or len(self.users(value)) != 1:
            return None
        return next((item for item in self.items if value in item.results), None)

    def _replace(self, old: Sequence[Item], match: Match, at: Item) -> None:
        """Replaces the `old` items by the match, at the position of `at`.

        Does nothing if unknown code runs between them, or if the order of random draws would change.
        """
        positions = [self.items.index(item) for item in old]
        between, drawing = self.items[min(positions) : max(positions) + 1], list(filter(_draws, old))
        keeps_draws = not drawing or drawing == list(filter(_draws, between))
        if keeps_draws and all(item.effect is not Effect.UNKNOWN for item in between[:-1]):
            self.items = [match if item is at else item for item in self.items if item is at or item not in old]

    def _connection(self, call: Node) -> None:
        x, (step, weights, fused), again = call.args[1], call.leaf, Value(torch.Tensor)
        try:
            mix, tensors, dtypes, nodes = find_mixing(self, call)
        except Unrecognised as why:
            self.unmixed[call.caller] = f"{UNMIXED}, because {why}"
        else:
            for node in nodes:
                node.args, node.kwargs = substitute((node.args, node.kwargs), {x: again})
                node.inputs = substitute(node.inputs, {x: again})
            own = [("hyper_connections", call.caller)]
            self._replace(nodes, Match(mix, [again, *tensors[1:]], dtypes, nodes[-1].results, nodes, own), nodes[-1])
        nodes = [call, Node(identity, (x,), {}, [again], Effect.NONE, call.caller)]
        self._replace([call], Match(step, [x, *weights], [], [*call.results, again], nodes, list(fused)), call)

    def _mlp(self, gating: Node) -> None:
        ins = [self._producer(half) for half in gating.args if half is not None]
        down = self.users(gating.results[0])
        if (
            len(down) != 1
            or not all(_is(x, LinearLeaf) for x in (*ins, *down))
            or ins[0].args[0] is not ins[-1].args[0]
        ):
            return
        if gating.leaf.gate_first or len(ins) == 2:
            layers, options = [*(ins if gating.leaf.gate_first else ins[::-1]), *down], self.options
            reasons = self._not_in_fp8(layers[:-1]) + self._not_in_fp8(down)
            reasons = [own or fp8.BESIDE for own in reasons] if any(reasons) else reasons
            parts, tensors, scales, in_fp8 = self._operands(layers, reasons)
            step = GatedMLP(parts, gating.leaf.gating._replace(epilogues=options.epilogues), options.mlp_tile)
            nodes, fused = [*ins, gating, *down], [("mlp", gating.caller), ("projections", gating.caller), *in_fp8]
            match = Match(step, [ins[0].args[0], *tensors], scales, down[0].results, nodes, fused)
            self._replace([*layers, gating], match, *down)

    def _projections(self, first: Node) -> None:
        group = []
        for item in self.items[self.items.index(first) :]:
            if item.effect is Effect.UNKNOWN:
                break
            if _is(item, LinearLeaf) and item.args[0] is first.args[0]:
                group.append(item)
            elif _draws(item):
                break
        reasons = self._not_in_fp8(group)
        alike = [at for at, reason in enumerate(reasons) if bool(reason) == bool(reasons[0])]
        group, reasons = [group[at] for at in alike], [reasons[at] for at in alike]
        parts, tensors, scales, in_fp8 = self._operands(group, reasons)
        fused = [("projections", node.caller) for node in group if len(group) > 1 or scales] + in_fp8
        results = [node.results[0] for node in group]
        self._replace(group, Match(Projections(parts), [first.args[0], *tensors], scales, results, group, fused), first)

    def _not_in_fp8(self, layers: Sequence[Node]) -> list[str | None]:
        return fp8.obstacles([node.leaf for node in layers]) if self.options.fp8 else ["not asked for"] * len(layers)

    def _operands(self, layers: Sequence[Node], reasons: Sequence[str | None]) -> tuple[Any, ...]:
        """For a step over these linear layers: their `Parts`, tensors and LoRA scales, and the report's FP8 entries."""
        leaves, in_fp8 = [node.leaf for node in layers], not reasons[0]
        if self.options.fp8:
            self.in_16_bits |= {leaf.name: reason for leaf, reason in zip(leaves, reasons, strict=True) if reason}
        tensors, scales = [x for leaf in leaves for x in leaf.tensors], [x for leaf in leaves for x in leaf.scales]
        parts = tuple(leaf.parts._replace(fp8=in_fp8) for leaf in leaves)
        return parts, tensors, scales, [("fp8", leaf.name) for leaf in leaves if in_fp8]

    def _rope(self, rope: Node) -> None:
        if not rope.leaf.is_whole_half_split:
            return
        of_q, of_k = chains = [self._head_norm(x) if self.options.qk_norms else [] for x in rope.args[:2]]
        norms = [chain[0].leaf for chain in chains if chain]
        if len(norms) == 2 and len(of_q) == len(of_k) and len({(x.step.cast, x.step.offset) for x in norms}) == 1:
            step, nodes = Rope((norms[0].step, norms[1].step), transposed=len(of_q) == 2), [*of_q, *of_k, rope]
            tensors = [of_q[0].args[0], of_k[0].args[0], *rope.args[2:], *norms[0].tensors, *norms[1].tensors]
            fused = [("rope", rope.caller), ("qk_norms", rope.caller), *[("norms", norm.name) for norm in norms]]
            self._replace(nodes, Match(step, tensors, [], rope.results, nodes, fused), rope)
        else:
            self._replace(
                [rope], Match(Rope(), list(rope.args), [], rope.results, [rope], [("rope", rope.caller)]), rope
            )

    def _head_norm(self, heads: Value) -> list[Node]:
        """The nodes of the RMS norm that produces `heads`, and of any transpose after it. Empty if there is none."""
        last = self._producer(heads)
        is_transpose = type(last) is Node and last.callee == "transpose" and last.args[1:] in ((1, 2), (2, 1))
        chain = [self._producer(last.args[0]), last] if is_transpose else [last]
        return chain if _is(chain[0], NormLeaf) and isinstance(chain[0].leaf.step.cast, str) else []

    def _norm(self, norm: Node) -> None:
        x, (step, weights, name), total = norm.args[0], norm.leaf, Value(torch.Tensor)
        is_slice = x.node is not None and x.node.callee is operator.getitem and x.known is not None
        if is_slice or (x.node is not None and x.node.callee in ("transpose", "permute")):
            return  # the step takes only contiguous rows
        others = [item for item in self.users(x) if item is not norm and not _only_measures(item)]
        fused = [("norms", name), ("residuals", norm.caller)]
        # A hook on the sum, which only foreign code could add, would miss the norm's part of its gradient.
        is_private = all(item is not None and item.effect is not Effect.UNKNOWN for item in others)
        if self.options.residuals and is_private and x.node in self.items and _is_add(add := x.node):
            step, nodes = dataclasses.replace(step, has_other=True), [add, norm]
            self._replace(nodes, Match(step, [*add.args, *weights], [], [*norm.results, x], nodes, fused), add)
            return
        position = self.items.index(norm)
        branches = others if all(_is_add(item) and self.items.index(item) > position for item in others) else []
        for add in branches if self.options.residuals else ():
            add.args = tuple(total if term is x else term for term in add.args)
            add.inputs = list(add.args)
        nodes = [norm, Node(identity, (x,), {}, [total], Effect.NONE, norm.caller)]
        fused = fused[: 2 if branches and self.options.residuals else 1]
        self._replace([norm], Match(step, [x, *weights], [], [*norm.results, total], nodes, fused), norm)

    def _add(self, add: Node) -> None:
        if not _is_add(add):
            return
        for y, residual in (add.args[::-1], add.args):
            if type(mlp := self._producer(y)) is Match and type(mlp.step) is GatedMLP and not mlp.step.has_residual:
                tensors = [mlp.tensors[0], residual, *mlp.tensors[1:]]
                step = dataclasses.replace(mlp.step, has_residual=True)
                self._replace(
                    [mlp, add], Match(step, tensors, mlp.numbers, add.results, [*mlp.nodes, add], mlp.fused), add
                )
                return
        self._replace([add], Match(Add(), list(add.args), [], add.results, [add]), add)

    def _view(self, view: Node) -> None:
        sizes = list(view.args[1] if len(view.args) == 2 and type(view.args[1]) is tuple else view.args[1:])
        if view.callee not in _VIEWS or view.kwargs or not all(getattr(x, "known", type(x)) is int for x in sizes):
            return
        if type(producer := self._producer(view.args[0])) is not Match:
            return
        method, kind = (view.callee, len(sizes)), type(producer.step)
        if type(producer.step) is View:
            step, nodes = View((*producer.step.methods, method)), [*producer.nodes, view]
            match = Match(step, producer.tensors, producer.numbers + sizes, view.results, nodes)
            self._replace([producer, view], match, view)
        elif kind is Projections or (kind is Norm and producer.results[0] is view.args[0]):
            self._replace([view], Match(View((method,)), [view.args[0]], sizes, view.results, [view]), view)

    def _gather(self) -> Iterator[Node | list[Match]]:
        """Groups neighbouring steps. A segment ends where a call outside it needs one of its results."""
        steps: list[Match] = []
        for item in self.items:
            made = [x for x in item.inputs if any(x in step.results for step in steps)]
            is_step = type(item) is Match and (type(item.step) is not View or item.tensors[0] in made)
            is_shown = any(user is None or user.effect is Effect.UNKNOWN for x in made for user in self.users(x))
            is_sized = is_step and any(x in made for x in values_in(item.numbers))
            must_wait = not is_step and (made or (_draws(item) and any(map(_draws, steps))))
            if is_shown or is_sized or item.effect is Effect.UNKNOWN or must_wait:
                yield from _as_segment(steps)
                steps, is_step = [], is_step and type(item.step) is not View
            if is_step:
                steps.append(item)
            else:  # ahead of the steps so far, which it does not depend on
                yield from item.nodes if type(item) is Match else [item]
        yield from _as_segment(steps)


def _as_segment(steps: list[Match]) -> Iterator[Node | list[Match]]:
    if any(step.fused for step in steps):
        yield steps
    else:  # only adds and views, for which PyTorch takes less host time
        yield from (node for step in steps for node in step.nodes)


def _is(item: Any, kind: type) -> bool:
    return type(item) is Node and type(item.leaf) is kind


def _draws(item: Any) -> bool:
    """Whether it may draw random numbers."""
    if type(item) is Match:
        return any(map(_draws, item.nodes))
    if item.leaf is not None:
        return draws(item.leaf)
    return bool(_RANDOM.search(item.callee if type(item.callee) is str else getattr(item.callee, "__name__", "")))


def _only_measures(item: Any) -> bool:
    return type(item) is Node and item.effect is Effect.NONE


def _is_add(item: Any) -> bool:
    if type(item) is not Node or item.callee not in (operator.add, torch.add, "add") or item.kwargs:
        return False
    return len(item.args) == 2 and all(
        type(x) is Value and x.varies is Varies.DATA and x.weight is None for x in item.args
    )
