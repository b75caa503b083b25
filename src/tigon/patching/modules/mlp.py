"""Recognises gated MLPs, `down(activation(gate(x)) * up(x))`, with two input projections or a packed one.

Only the gating is replaced. The projections are still called, so biases, adapters, quantisation and hooks on them keep
working. So are the norms, dropouts and multipliers around it.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tigon.ops.gated import reference
from tigon.ops.gated.activation import Activation
from tigon.ops.gated.op import gated
from tigon.patching.adapters import sizes_of
from tigon.patching.guards import Guards, Unrecognised
from tigon.patching.modules.chains import Call, Recording, Step
from tigon.patching.modules.gating import GatingOps, find_gating
from tigon.patching.modules.probe import FLOATS, describe, takes_one_input
from tigon.patching.modules.tiles import call_in_tiles
from tigon.patching.recording.paths import Paths
from tigon.patching.variants import Guarded, Variant


@dataclass(frozen=True)
class MLP(Guarded):
    mlp_tile: int | None

    name: ClassVar[str] = "mlp"

    def is_candidate(self, module: nn.Module) -> bool:
        """Judges by the projections' widths, which rule out an MLP with no gate."""
        shapes = [] if "base_layer" in module._modules else list(_projections(module).values())  # an adapter's parts
        if not 2 <= len(shapes) <= (4 if takes_one_input(module) else 3):  # attention has four, and more arguments
            return False
        if not _needs_one_input(module) or any(hasattr(child, "kernel_size") for child in module.children()):
            return False  # it mixes tokens, or is a container
        packed = any(inner == 2 * down for (_, inner), (down, _) in itertools.permutations(shapes, 2))
        separate = any(gate == up and gate[1] == down for gate, up, (down, _) in itertools.permutations(shapes, 3))
        return packed or separate or (shapes == [shapes[0]] * 2 and shapes[0][0] != shapes[0][1])

    def fingerprint(self, module: nn.Module) -> Hashable:
        return describe(module)

    def recognise(self, module: Any, base: Any, guards: Guards, call: None) -> Variant:
        paths = Paths(module, guards)
        paths.explore_forward(base, 3)
        with torch.enable_grad():
            found, tile = _probe(module), self.mlp_tile
        paths.require_bypassed(found.bypassed)
        gating = found.gating()

        def run(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
            if len(args) != 1 or kwargs:
                return None
            if any(getattr(module._modules[name].weight, "dtype", None) != args[0].dtype for name in found.same_dtype):
                return None
            if tile is None or torch.compiler.is_compiling():
                return found.run(module, args[0], gating)
            return call_in_tiles(module, functools.partial(found.run, module, gating=gating), args[0], tile)

        return Variant(run, found=found)


@dataclass(frozen=True)
class GatedMLP:
    """A recognised MLP. It runs `before`, `inputs`, the gating, `between`, `output` and `after`, in that order."""

    inputs: tuple[str, ...]  # two, or a packed one; the order of calls decides what an adapter's dropout draws
    output: str | None
    before: tuple[Step, ...]
    between: tuple[Step, ...]
    after: tuple[Step, ...]
    bypassed: tuple[str, ...]  # the children that are no longer called, such as the activation
    same_dtype: tuple[str, ...]  # the forward asks for these children's dtype, and was probed where it is the input's
    activation: Activation
    gate_first: bool  # the gate is the first input, or a packed one's first half or even columns
    interleaved: bool

    @property
    def is_plain(self) -> bool:
        """Whether it is exactly `output(gating(inputs(x)))`."""
        return self.output is not None and not (self.before or self.between or self.after)

    def run(self, module: Any, x: Any, gating: Callable[[Any, Any], Any]) -> Any:
        """Runs the MLP with this `gating`. The module and `x` may also be a recording's stand-ins."""
        for step in self.before:
            x = step(module, x)
        first, *second = [getattr(module, name)(x) for name in self.inputs]
        x = gating(first, second.pop() if second else None)
        del first
        for step in (*self.between, *([Call(self.output)] if self.output else []), *self.after):
            x = step(module, x)
        return x

    def gating(self) -> Callable[[Tensor, Tensor | None], Tensor]:
        """The fused gating, as a function of the input projections' results. The second is None if they are packed."""
        activation, gate_first, interleaved = self.activation, self.gate_first, self.interleaved

        def gating(gate: Tensor, up: Tensor | None) -> Tensor:
            if not gate_first:
                up, gate = reference.unpack(gate, interleaved) if up is None else (gate, up)
            if not _suits_kernel(gate, up):
                return reference.gated(gate, up, activation, interleaved)
            return gated(gate, up, activation, interleaved and up is None)

        return gating


def _suits_kernel(gate: Tensor, up: Tensor | None) -> bool:
    if type(gate) is not Tensor or gate.dtype not in FLOATS:
        return False
    if up is None:
        return gate.shape[-1] % 2 == 0
    return type(up) is Tensor and up.dtype == gate.dtype and up.shape == gate.shape and up.device == gate.device


def _needs_one_input(module: nn.Module) -> bool:
    """Whether `forward` can be called with one tensor, and takes no attention mask.

    A call that passes optional arguments runs the module's own code.
    """
    try:
        (signature := inspect.signature(type(module).forward)).bind(module, None)
    except (TypeError, ValueError):
        return False
    return type(module).forward is not nn.Module.forward and "attention_mask" not in signature.parameters


def _probe(module: nn.Module) -> GatedMLP:
    # With stubs for all children, a run shows which belong to the gating. Running those shows its constants.
    real = _trace(module, (), GatingOps().scales()).outline.bypassed
    scales = _trace(module, real, GatingOps().scales()).ops.scales()
    runs = [_trace(module, real, scales, training=training) for training in (True, False)]
    found = {GatedMLP(*run.outline, *find_gating(run.projected, run.product, run.ops)) for run in runs}
    if len(found) != 1:
        raise Unrecognised("it differs between training and evaluation")
    for input_dtype in (torch.bfloat16, torch.float32):  # the second is as under autocast
        run = _trace(module, real, scales, input_dtype, torch.bfloat16)
        if run.product.dtype != torch.bfloat16 or run.outline != runs[0].outline:
            raise Unrecognised("it changes dtype between its projections")
    return found.pop()


def _projections(module: nn.Module) -> dict[str, tuple[int, int]]:
    """The widths of each child that is a projection, or wraps just one."""
    found = {}
    for name, child in module.named_children():
        inner = list(child.children())
        if sizes := sizes_of(child) or (sizes_of(inner[0]) if len(inner) == 1 else None):
            found[name] = sizes
    return found


class _Outline(NamedTuple):
    """The leading fields of `GatedMLP`."""

    inputs: tuple[str, ...]
    output: str | None
    before: tuple[Step, ...]
    between: tuple[Step, ...]
    after: tuple[Step, ...]
    bypassed: tuple[str, ...]
    same_dtype: tuple[str, ...]


class _Run(NamedTuple):
    outline: _Outline
    projected: list[Tensor]  # what the gating was given
    product: Tensor  # and what it made of that
    ops: GatingOps


def _trace(
    module: nn.Module,
    real: Collection[str],
    scales: Sequence[float],
    input_dtype: torch.dtype = torch.float32,
    dtype: torch.dtype = torch.float32,
    training: bool = True,
) -> _Run:
    """Runs a stand-in once, and follows single steps from its input and back from its output.

    The rest is the gating.
    """
    projections = _projections(module)
    widths = {name: width for name, (_, width) in projections.items()}
    recording, ops = Recording(module, widths, real, scales, dtype, training), GatingOps()
    x = recording.make_up(next(iter(projections.values()))[0]).to(input_dtype)
    y = recording.run(x, ops)

    head, tail = recording.chain_from(x), recording.chain_to(y)
    if head and tail and head[0] is tail[0]:
        raise Unrecognised("its forward does no gating")
    inputs = recording.users(head[-1].result if head else x) or head[-1:]
    before = [link for link in head if link is not inputs[-1]]
    repeated = {id(link) for link in (*before, *inputs, *tail)}
    inner = [link.step.child for link in recording.links if id(link) not in repeated and isinstance(link.step, Call)]
    names = tuple(link.step.child for link in inputs if isinstance(link.step, Call) and link.step.child in projections)
    children: dict[str, Any] = module._modules
    if (
        not isinstance(y, Tensor)
        or not len(inputs) == len(names) in (1, 2)
        or any(name in projections or list(children[name].parameters()) for name in inner)
    ):
        raise Unrecognised("it does more than gate between its projections")

    steps = tuple(link.step for link in tail)
    output = next((step.child for step in steps if isinstance(step, Call) and step.child in projections), None)
    at = steps.index(Call(output)) if output else len(steps)
    bypassed = tuple(dict.fromkeys(inner))
    outline = _Outline(
        names, output, tuple(link.step for link in before), steps[:at], steps[at + 1 :],
        bypassed, tuple(sorted(recording.weights_seen)),
    )  # fmt: skip
    return _Run(outline, [link.result for link in inputs], tail[0].given if tail else y, ops)
