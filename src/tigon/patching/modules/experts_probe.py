"""Finds what a layer of experts computes: its gating, and then that the whole layer does what the op would."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tigon.ops.gated.activation import UNGATED, Activation
from tigon.ops.gated.reference import relu_squared
from tigon.ops.moe import reference
from tigon.patching.guards import Unrecognised
from tigon.patching.modules.gating import GatingOps, find_gating
from tigon.patching.modules.probe import OnlyOps, agree, sample, stand_in, unchanged

GATED_WEIGHTS, _UNGATED_WEIGHTS = ("gate_up_proj", "down_proj"), ("up_proj", "down_proj")
WEIGHTS = frozenset(GATED_WEIGHTS + _UNGATED_WEIGHTS)
BIAS = "{}_bias"  # of a weight

_EXPERTS, _HIDDEN, _WIDTH = 3, 12, 8  # a grouped matmul needs multiples of 16 bytes
_SIZES = 0.5, 2.0, 30.0  # of the tokens, so that a clamp outside the gating shows


class Layer(NamedTuple):
    """What a layer of experts computes, and how it stores its weights."""

    activation: Activation
    interleaved: bool
    transposed: bool  # the weights are [experts, inputs, outputs]
    biased: bool

    @property
    def weights(self) -> tuple[str, str]:
        return _UNGATED_WEIGHTS if self.activation == UNGATED else GATED_WEIGHTS

    @property
    def biases(self) -> list[str]:
        return [BIAS.format(name) for name in self.weights if self.biased]


def routed_layer(module: Any) -> Layer:
    """Probes a module that takes tokens, their experts' ids and their routing weights."""
    layers = set()
    for training in (True, False):
        double = stand_in(module, training=training)
        double.num_experts = _EXPERTS
        gating = _gating(double._apply_gate, _WIDTH) if module.has_gate else (_ungated(double.act_fn), False)
        layer = Layer(*gating, module.is_transposed, module.has_bias)
        ids = torch.tensor([[0, 2], [2, 1], [1, 0]])
        _check_whole(double, layer, _HIDDEN, ids, routed=True)
        layers.add(layer)
    return _only(layers)


def stacked_layer(module: nn.Module, hidden: int) -> Layer:
    """Probes a module that takes an equal block of rows for each expert, and has transposed weights."""
    width = min(_WIDTH, hidden // 2)
    layers = set()
    for training in (True, False):
        double = stand_in(module, training=training)

        def gate(packed: Tensor, double: Any = double) -> Tensor:
            double.gate_up_proj, double.down_proj = torch.eye(hidden, 2 * width)[None], torch.eye(width, hidden)[None]
            return double.forward(F.pad(packed, (0, hidden - 2 * width)))[:, :width]

        layer = Layer(*_gating(gate, width, "bmm", "constant_pad_nd", "eye"), transposed=True, biased=False)
        _check_whole(double, layer, hidden, torch.arange(_EXPERTS).repeat_interleave(2)[:, None], routed=False)
        layers.add(layer)
    return _only(layers)


def _only(layers: set[Layer]) -> Layer:
    if len(layers) != 1:
        raise Unrecognised("it differs between training and evaluation")
    return layers.pop()


def _gating(gate: Callable[[Tensor], Tensor], width: int, *also_allowed: str) -> tuple[Activation, bool]:
    ops = GatingOps()
    for _ in range(2):  # the first run shows the clamps, and the second reaches past them
        scales = torch.tensor(ops.scales()).repeat(4)[:, None]
        packed = (sample(len(scales), 2 * width, seed=0) * scales).requires_grad_()
        ops = GatingOps()
        ops.allowed = ops.allowed.union(also_allowed)
        with ops:
            product = gate(packed)
    activation, gate_first, interleaved = find_gating([packed], product, ops)
    if not gate_first:
        raise Unrecognised("its gate comes after its up projection, which the kernel does not take")
    return activation, interleaved


def _ungated(activate: Callable[[Tensor], Tensor]) -> Activation:
    up = sample(4, _WIDTH, seed=0).requires_grad_()
    with OnlyOps("relu", "mul", "pow"):
        activated = activate(up)
    if not agree(activated, relu_squared(up), [up]):
        raise Unrecognised("its experts have no gate, and their activation is not a squared ReLU")
    return UNGATED


def _check_whole(double: Any, layer: Layer, hidden: int, ids: Tensor, routed: bool) -> None:
    """Raises `Unrecognised` unless the stand-in, with small weights, has the op's values and gradients."""
    shapes = [(layer.activation.projections * _WIDTH, hidden), (hidden, _WIDTH)]
    weights = [sample(_EXPERTS, *shape, seed=1 + at) * hidden**-0.5 for at, shape in enumerate(shapes)]
    biases = [sample(_EXPERTS, rows, seed=3 + at) for at, (rows, _) in enumerate(shapes) if layer.biased]
    tokens, shares = sample(len(ids), hidden, seed=5), sample(*ids.shape, seed=6)
    leaves = [x.requires_grad_() for x in (tokens, shares, *weights, *biases)]
    stored = [weight.mT.contiguous() if layer.transposed else weight for weight in weights]
    vars(double).update(zip((*layer.weights, *layer.biases), stored + biases, strict=True))

    sizes = torch.tensor(_SIZES).repeat(len(ids) // len(_SIZES))[:, None]
    x = tokens * sizes
    with unchanged(list(double.modules())), torch.random.fork_rng(devices=[]):
        actual = double.forward(x, ids, shares) if routed else double.forward(x)
    gate_up_bias, down_bias = biases or (None, None)
    expected = reference.experts(
        x, weights[0], weights[1], ids, shares if routed else torch.ones(ids.shape), gate_up_bias, down_bias,
        layer.activation, layer.interleaved,
    )  # fmt: skip
    scale = sizes.clamp(min=1) ** 2
    if not (isinstance(actual, Tensor) and actual.shape == x.shape and agree(actual / scale, expected / scale, leaves)):
        raise Unrecognised("its forward does more than its gating and two products")
