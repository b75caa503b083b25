"""The matmuls of a group: linear layers that read the same input matrix. Where possible, a matmul also does the add.

Forward is `low_ranks` and `results`. Backward is `upstream`, `input_gradient` and `weight_gradients`, and only the last
needs the input. A layer's `sums` are a `Projection` with a `GradientSum` in each tensor's place.

In an FP8 group, the kernel that made the input may have cast it already, and `x` is then its `Operand`.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.ops.fp8 import matmuls as fp8
from tigon.ops.fp8.operands import plain
from tigon.ops.linear import dora
from tigon.ops.linear.lora import masks
from tigon.ops.linear.weights import kind_of
from tigon.runtime.matmuls import add_matmul


class Layer(NamedTuple):
    weight: Any  # a tensor of [outputs, inputs], or a `FourBit`
    bias: Tensor | None = None
    magnitude: Tensor | None = None
    adapters: range = range(0)  # the indices of its adapters among the group's


class Group(NamedTuple):
    layers: Sequence[Layer]
    adapters: Any = None  # `Adapters`, if a layer has any
    fp8: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether each layer is one dense matmul, but for its bias."""
        return self.adapters is None and not self.fp8 and all(isinstance(layer.weight, Tensor) for layer in self.layers)

    @property
    def has_dropout(self) -> bool:
        return self.adapters is not None and self.adapters.has_dropout


class Kept(NamedTuple):
    """What a group keeps for backward, beside its input and its parameters."""

    low: Any  # [adapters, tokens, rank]
    key: Tensor | None  # the Philox key of dropout's masks
    unscaled: dict[int, tuple[Tensor, Tensor]]  # DoRA's `z` and norms, by layer


class Upstream(NamedTuple):
    """The output gradients of a group's matmuls, from which its input's and its weights' gradients follow."""

    group: Group
    d_ys: Sequence[Tensor | None]  # None for a result that was not used, which gives its parameters no gradient
    d_low: Any = None
    key: Tensor | None = None
    sums: Any = None
    d_dropped: Sequence[tuple[int, Tensor]] = ()  # (layer index, gradient) for each DoRA matmul of a dropped-out input
    cast: Any = None  # in an FP8 group, the `Fp8Gradients` that the weights' matmuls read


def low_ranks(x: Any, group: Group, key: Tensor | None = None) -> Kept:
    """Computes each adapter's `dropout(x) @ a.T`. Given the key of an earlier call, it repeats that call's masks."""
    key = None if not group.has_dropout else masks.new_keys(plain(x), 1) if key is None else key
    return Kept(None if group.adapters is None else group.adapters.low_ranks(plain(x), key), key, {})


def results(x: Any, kept: Kept, group: Group) -> list[Tensor]:
    """Each layer's output. For a DoRA layer it also adds to `kept` what backward needs."""
    found, x = [], fp8.by_rows(x) if group.fp8 else x
    for at, (weight, bias, magnitude, places) in enumerate(group.layers):
        if group.fp8:
            y = fp8.forward(x, weight) if bias is None else fp8.forward(x, weight).add_(bias)
            for place in places:
                group.adapters.update(place, kept.low, y, add=True)
        elif magnitude is None:
            y = _result(x, weight, bias, group.adapters, places, kept.low)
        else:
            weight = weight if isinstance(weight, Tensor) else weight.dequantised(x.dtype)  # the norms read it too
            y, kept.unscaled[at] = _dora(x, Layer(weight, bias, magnitude, places), group.adapters, kept)
        found.append(y)
    return found


def _dora(x: Tensor, layer: Layer, adapters: Any, kept: Kept) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """A DoRA layer's output, and its `z` and norms."""
    (weight, bias, magnitude, places), at = layer, layer.adapters[0]
    assert magnitude is not None
    lora, threshold = adapters.unpacked(at), adapters.thresholds[at]
    if not threshold:
        z = _result(x, weight, None, adapters, places, kept.low)
        y, norms = dora.forward(z, weight, lora, magnitude, bias)
        return y, (z, norms)
    z = add_matmul(None, adapters.masked(at, x, kept.key), weight.t(), x.dtype, masks.keep_scale(threshold))
    adapters.update(at, kept.low, z, add=True)
    y = _result(x, weight, bias, adapters, places, kept.low)
    return y, (z, dora.add_excess(y, z, weight, lora, magnitude))


def _result(x: Tensor, weight: Any, bias: Tensor | None, adapters: Any, places: range, low: Tensor) -> Tensor:
    """One layer's output: its base matmul, its bias and its adapters' updates."""
    if not places or adapters.dtype != x.dtype or not kind_of(weight).adds_in_matmul(x):
        y = kind_of(weight).forward(x, bias)
        for at in places:
            adapters.update(at, low, y, add=True)
        return y
    # The updates come first, since the wide matmul reads their sum at no cost.
    y = x.new_empty(len(x), weight.shape[0])
    adapters.update(places[0], low, y, add=False, bias=bias)
    for at in places[1:]:
        adapters.update(at, low, y, add=True)
    return kind_of(weight).add_forward(x, y)


def flattened(kept: Kept) -> list[Tensor | None]:
    """The tensors of `kept`, to be saved for backward."""
    return [kept.low, kept.key, *[x for pair in kept.unscaled.values() for x in pair]]


def unflattened(saved: Iterator[Any], group: Group) -> Kept:
    """The inverse of `flattened`. It takes only this group's tensors from the iterator."""
    scaled = [at for at, layer in enumerate(group.layers) if layer.magnitude is not None]
    return Kept(next(saved), next(saved), {at: (next(saved), next(saved)) for at in scaled})


class Fp8Gradients(fp8.Gradients):
    """The FP8 output gradients of the layers whose results were used, with the sums for their weights' gradients."""

    def __init__(self, layers: Sequence[Layer], sums: Any, tokens: int) -> None:
        super().__init__([x.weight for x in layers], [x.weight.dtype is not None for x in sums], tokens)
        self._sums = [into.weight for into in sums if into.weight.dtype is not None]

    def add_to_weights(self, x: Any) -> None:
        if self._sums:
            dtype = functools.reduce(torch.promote_types, [into.dtype for into in self._sums])
            for into, d_weight in zip(self._sums, self.of_weights(x, dtype), strict=True):
                into.add(d_weight)


def upstream(group: Group, kept: Kept, d_ys: Sequence[Tensor | None], sums: Any, cast: Any = None) -> Upstream:
    """Starts backward, and adds to the gradients that need no input: those of the biases, the magnitudes and each `b`.

    If a filled `cast` is given, `d_ys` are read only for biases and adapters.
    """
    if group.fp8 and cast is None:
        layers, given, into = zip(*[x for x in zip(group.layers, d_ys, sums) if x[1] is not None])  # noqa: B905
        cast = Fp8Gradients(layers, into, len(given[0]))
        for at, d_y in enumerate(given):
            cast.put(at, d_y)
    d_low, found, d_dropped = None if kept.low is None else kept.low.new_empty(kept.low.shape), [], []
    if d_low is not None and any(d_y is None for d_y in d_ys):
        d_low.zero_()
    for at, (layer, d_y, into) in enumerate(zip(group.layers, d_ys, sums, strict=True)):
        if d_y is not None:
            d_z = _unscaled(layer, d_y, kept.unscaled.get(at), into)
            for place, own in zip(layer.adapters, into.adapters, strict=True):
                own.b.add(group.adapters.b_gradient(place, d_z, kept.low, d_low, own.b.dtype))
            if layer.magnitude is not None and (threshold := group.adapters.thresholds[layer.adapters[0]]):
                norms, scale = kept.unscaled[at][1], masks.keep_scale(threshold)
                d_dropped.append((at, dora.excess_gradient(d_y, layer.magnitude, norms, scale)))
            else:
                d_y = d_z
        found.append(d_y)
    return Upstream(group, found, d_low, kept.key, sums, d_dropped, cast)


def _unscaled(layer: Layer, d_y: Tensor, unscaled: Any, sums: Any) -> Tensor:
    """Adds to the bias's and the magnitude's gradients, and returns the gradient before DoRA's scaling."""
    if layer.bias is not None:
        sums.bias.add_rows(d_y)
    if layer.magnitude is None:
        return d_y
    z, norms = unscaled
    if sums.magnitude.dtype is not None:
        sums.magnitude.add_rows(dora.magnitude_gradient(d_y, z, norms))
    return dora.unscaled_gradient(d_y, layer.magnitude, norms)


def input_gradient(given: Upstream, dtype: torch.dtype) -> Any:
    (layers, adapters, _), d_ys, d_low, key, _, d_dropped, cast = given
    if cast is not None:
        d_x = cast.of_input(dtype)
        return d_x if adapters is None else adapters.input_gradient(d_low, key, dtype, d_x)
    d_x = None if adapters is None else adapters.input_gradient(d_low, key, dtype)
    for layer, d_y in zip(layers, d_ys, strict=True):
        if d_y is not None:
            d_x = kind_of(layer.weight).input_gradient(d_y, d_x, dtype)
    for at, d_z in d_dropped:
        adapters.masked(layers[at].adapters[0], kind_of(layers[at].weight).input_gradient(d_z, None, dtype), key, d_x)
    return d_x


def weight_gradients(x: Any, given: Upstream) -> None:
    """Adds to the sums of each weight and each `a`. `x` may be None if none of them is wanted."""
    if x is None:
        return
    (layers, adapters, _), d_ys, d_low, key, sums, d_dropped, cast = given
    if cast is not None:
        cast.add_to_weights(x)
    of_a: dict[int, Any] = {}
    for layer, d_y, into in zip(layers, d_ys, sums, strict=True):
        if d_y is not None:
            if cast is None:
                kind_of(layer.weight).weight_gradient(d_y, x, into.weight)
            of_a |= {at: own.a for at, own in zip(layer.adapters, into.adapters, strict=True) if own.a.dtype}
    for at, d_z in d_dropped:
        if isinstance(layers[at].weight, Tensor) and sums[at].weight.dtype is not None:
            sums[at].weight.add_matmul(d_z.t(), adapters.masked(layers[at].adapters[0], x, key))
    if of_a:
        dtype = functools.reduce(torch.promote_types, [into.dtype for into in of_a.values()])
        d_a = adapters.a_gradients(plain(x), d_low, key, dtype)
        for at, into in of_a.items():
            into.add(d_a[at])
