"""Writes a layer's matched dataflow as one Python function, which Dynamo can trace too.

For a Llama layer that is a segment, attention, and a segment. Where a segment is not suited to a call, its steps are
tried one by one, and a step that is not suited either gives way to the calls that it stands for.
"""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import nn

from tigon.ops.layer.segment import Link, Segment
from tigon.ops.layer.steps import Norm
from tigon.ops.linear.mlp import GatedMLP
from tigon.ops.linear.projections import Projections
from tigon.patching.adapters import sizes_of
from tigon.patching.guards import Guards, Unrecognised
from tigon.patching.layer import fp8, record
from tigon.patching.layer.leaves import GatingLeaf, RopeLeaf, draws
from tigon.patching.layer.match import Match, Matcher
from tigon.patching.layer.record import LayerRecorder
from tigon.patching.layer.streams import UNMIXED
from tigon.patching.modules import rotation
from tigon.patching.recording.graph import Node, Source, Value, values_in
from tigon.patching.variants import Guarded, Variant, note_unsuited, state_of

_NEED_A_PLAN = "residuals", "qk_norms", "projections", "hyper_connections", "fp8"
_APART = {
    ("projections",): "its projections run one by one",
    ("residuals", "qk_norms"): "its norms run apart from the steps beside them",
}


@dataclass(frozen=True)
class Layer(Guarded):
    """The fusion that runs a module by a plan. Its fields are the options of `patch` with the same names."""

    residuals: bool
    qk_norms: bool
    projections: bool
    recompute: bool
    epilogues: bool
    mlp_tile: int | None
    fp8: bool = False

    name: ClassVar[str] = "layer"
    is_probed: ClassVar[bool] = False
    may_draw: ClassVar[bool] = True
    kind_of_call = staticmethod(record.kind_of_call)  # type: ignore[assignment]

    def recognise(self, module: Any, base: Any, guards: Guards, call: Hashable) -> Variant:
        recorder = LayerRecorder(module, guards, ahead=call is record.AHEAD, tiles=self.mlp_tile is not None)
        if self.fp8:
            guards.require(f"{guards.constant(fp8.least_width)}() == {fp8.least_width()}", traced=False)
        try:
            output = recorder.record(base, call)
            if recorder.reads_grad_mode and any(draws(node.leaf) for node in recorder.nodes):
                raise Unrecognised("it asks for the grad mode, so a checkpoint's passes might draw other masks")
        except Unrecognised as why:
            variant = Variant(reason=f"its calls are not fused with each other, because {why}" if str(why) else "")
        except Exception:
            if call is not record.AHEAD:
                raise
            variant = Variant(reason="")  # its real arguments may be others than those guessed
        else:
            # The norms after a user's hook are called, so a residual stream through it is not fused from end to end.
            matcher = Matcher(recorder.nodes, output, replace(self, residuals=False) if recorder.is_stale else self)
            writer = _Writer(guards, matcher)
            plan = writer.function(matcher.segments(), output)
            variant = Variant(plan, fused=writer.fused, skipped=matcher.in_16_bits | matcher.unmixed)
            variant.draws = tuple(writer.draws) if variant.run else ()
            variant.bypassed = set(recorder.entered) if variant.run else set()
            for name in recorder.entered:
                has_rope = state_of(module.get_submodule(name), "rope") is not None
                if has_rope and not any(type(x.leaf) is RopeLeaf and x.caller == name for x in recorder.nodes):
                    variant.skipped[name] = rotation.IDLE
        self._explain_children(module, recorder.reasons, variant)
        return variant

    def _explain_children(self, module: nn.Module, reasons: dict[str, str], variant: Variant) -> None:
        """Adds to the report, for each module that lacks a fusion, the first child that has to be called and why."""
        for name, reason in reasons.items():
            (parent, _, own), child = name.rpartition("."), module.get_submodule(name)
            if reason and state_of(child, "hyper_connections"):
                variant.skipped.setdefault(parent, f"{UNMIXED}, because {own} {reason.removeprefix('it ')}")
            for features, outcome in _APART.items():
                is_projection = (
                    sizes_of(child) and sum(map(bool, map(sizes_of, module.get_submodule(parent).children()))) > 1
                )
                applies = is_projection if "projections" in features else state_of(child, "norms")
                is_missing = not any(feature in features and of == parent for feature, of, _ in variant.fused)
                is_wanted = any(getattr(self, feature) for feature in features)
                if reason and applies and is_missing and is_wanted and outcome not in variant.skipped.get(parent, ""):
                    text = f"{outcome}, because {own} {reason.removeprefix('it ')}"
                    variant.skipped[parent] = "; ".join(filter(None, (variant.skipped.get(parent), text)))


class _Writer:
    """Generates the source of a plan."""

    def __init__(self, guards: Guards, matcher: Matcher) -> None:
        self.constant, self.matcher = guards.constant, matcher
        self.names: dict[Value, str] = {}
        self.fused: list[tuple[str, str, int | None]] = []
        self.draws: list[Any] = []
        self.parts = 0

    def function(self, units: Sequence[Node | list[Match]], output: Any) -> Any:
        """The plan, as a function `(module, args, kwargs)`.

        None if it would gain nothing over the module's own code.
        """
        lines: list[str] = []
        reads = [[x for item in (unit if isinstance(unit, list) else [unit]) for x in item.inputs] for unit in units]
        alive: list[Value] = []
        for at, unit in enumerate(units):
            later = {*values_in(output), *[x for each in reads[at + 1 :] for x in each]}
            if isinstance(unit, list):
                results = [x for match in unit for x in match.results if x in later]
                lines += self._segment(unit, results)
            else:
                lines += self._node(unit)
            alive += results if isinstance(unit, list) else unit.results
            lines += self._delete([x for x in alive if x not in later])  # as the model's own variables would go
            alive = [x for x in alive if x in later]
        if not any(feature in _NEED_A_PLAN for feature, _, _ in self.fused):
            self.fused = []
            return None
        lines.append(f"return {self._text(output)}")
        return self.constant.define("plan", "self, args, kwargs", lines)

    def _segment(self, matches: list[Match], results: list[Value]) -> list[str]:
        lines: list[str] = []
        for match in matches:
            if any(draws(node.leaf) for node in match.nodes):
                self.draws.append((tuple(match.fused), match.step))
            plain = [line for node in match.nodes for line in self._node(node)]
            plain += self._delete([x for node in match.nodes for x in node.results if x not in match.results])
            lines += self._attempt([match], match.results, [self._part(match.fused), *plain]) if match.fused else plain
        lines += self._delete([x for match in matches for x in match.results if x not in results])
        return self._attempt(matches, results, lines) if len(matches) > 1 and results else lines

    def _part(self, fused: Sequence[tuple[str, str]]) -> str:
        """Lists the features as fused. Returns the statement that a fallback runs to take them out of the report."""
        self.parts += 1
        self.fused += [(feature, name, self.parts) for feature, name in fused]
        return f"{self.constant(note_unsuited)}(self, 'layer', {self.parts})"

    def _attempt(self, matches: list[Match], results: list[Value], otherwise: list[str]) -> list[str]:
        """The lines that run the matches as one segment, and run `otherwise` if the inputs do not suit it."""
        made = [x for match in matches for x in match.results]
        tensors = list(dict.fromkeys(x for match in matches for x in match.tensors if x not in made))
        slots, links = [*tensors, *made], []
        numbers: list[Any] = []
        for match in matches:
            first, own = slots.index(match.results[0]), slice(len(numbers), len(numbers) + len(match.numbers))
            inputs, outputs = tuple(map(slots.index, match.tensors)), slice(first, first + len(match.results))
            links.append(Link(match.step, inputs, own, outputs, self._recomputes(match, matches, results)))
            numbers += match.numbers
        segment = self.constant(Segment(links, list(map(slots.index, results))))
        return [
            f"found = {segment}({self._text(tuple(tensors))}, {self._text(tuple(numbers))})",
            "if found is not None:",
            f"    {self._text(tuple(results))}, found = found, None",
            "else:",
            *[f"    {line}" for line in otherwise],
        ]

    def _recomputes(self, match: Match, matches: list[Match], results: list[Value]) -> int | None:
        """The index of the norm that backward can run again to get this step's input, or None."""
        x, readers = match.tensors[0], (Projections, GatedMLP)
        if not self.matcher.options.recompute or type(match.step) not in readers or x in results:
            return None
        return next((at for at, each in enumerate(matches) if type(each.step) is Norm and each.results[0] is x), None)

    def _node(self, node: Node) -> list[str]:
        callee, args = node.callee, [self._text(x) for x in node.args]
        args += [f"**{self._text(node.kwargs)}"] if node.kwargs else []
        if type(callee) is str:
            call = f"{args[0]}.{callee}({', '.join(args[1:])})"
        else:
            call = f"{args[0]}[{args[1]}]" if callee is operator.getitem else f"{self._text(callee)}({', '.join(args)})"
        lines = [f"{', '.join(map(self._text, node.results))} = {call}"]
        if type(node.leaf) is GatingLeaf:
            self.fused.append(("mlp", node.caller, None))
        elif type(node.leaf) is RopeLeaf:
            lines += [f"if not {self.constant(rotation.was_served)}(): {self._part([('rope', node.caller)])}"]
        return lines

    def _delete(self, values: Sequence[Value]) -> list[str]:
        return [f"del {', '.join(map(self._text, values))}"] if values else []

    def _text(self, x: Any) -> str:
        if type(x) is Value:
            return x.expression or self.names.setdefault(x, f"v{len(self.names)}")
        if type(x) is Source:
            return x.replay
        if type(x) in (tuple, list):
            items = "".join(f"{self._text(item)}, " for item in x)
            return f"({items})" if type(x) is tuple else f"[{items}]"
        if type(x) is dict:
            return f"{{{', '.join(f'{self._text(key)}: {self._text(item)}' for key, item in x.items())}}}"
        if type(x) is slice:
            return f"slice{self._text((x.start, x.stop, x.step))}"
        return repr(x) if type(x) in (int, str, bool, type(None)) else self.constant(x)
