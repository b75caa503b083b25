"""The token mixers that Tigon knows, written on its ops. Channels stay last, and slices of a projection are not copied.

The projections and the norm stay the module's own children, so their adapters, hooks and fusions apply.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from tigon.ops.causal_conv.op import convolve
from tigon.ops.delta_rule.op import scan
from tigon.ops.mixer.op import mix
from tigon.ops.mixer.reference import Form, recur
from tigon.patching.batch.masks import Sequences
from tigon.patching.mixers import states
from tigon.patching.variants import note_first_pass

NAME = "linear_attention"
Weights = dict[str, Any]


class Mixed(NamedTuple):
    y: Tensor  # [rows, length, channels]
    gate: Tensor
    conv_input: Tensor
    state: Tensor | None


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


@dataclass(frozen=True, kw_only=True)
class Formula:
    """`output(norm(y, gate))`, where a subclass's `mix` makes `y` and the gate from the results of the `inputs`."""

    inputs: tuple[str, ...]  # the names of children, in the order of their calls
    conv: str
    norm: str | None
    output: str
    taps: int  # the convolution's kernel size
    channels: int  # the width of `y`
    norm_width: int | None = None  # if the norm is given one head a row
    scale: float = 1.0  # multiplies the hidden states
    masks_one_row: bool = True  # whether the padding mask is applied to a batch of one row or one column
    masks_rows: bool = True  # whether it is applied to any other batch
    cache_cuts: bool  # see `states.store`

    per_head: ClassVar[tuple[str, ...]] = ()  # the names of the parameters with one value a head
    masks_convolved: ClassVar[bool] = False  # the padding mask is applied again after the convolution

    def run(self, module: Any, x: Any, mask: Any, cache: Any, is_masked: bool, call: Any = _call) -> Any:
        """The mixer's `forward`.

        The module and tensors may be a recording's stand-ins; `call` then records each call.
        """
        if is_masked or self.scale != 1:
            x = call(self._prepare, x, mask if is_masked else None)
        mixed = call(self._between, module, tuple([getattr(module, name)(x) for name in self.inputs]), mask, cache)
        return self._finish(module, mixed[0], mixed[1], mixed[2], call)

    def by_token(self, module: Any, x: Tensor) -> Tensor:
        """Calls the same children on the same shapes, but mixes no tokens. It is for the proof that unpadding needs."""
        projected = [getattr(module, name)(x) for name in self.inputs]
        like = projected[0][..., :1]
        y = self._for_norm(like * like.new_empty(self.channels))
        return self._finish(module, y, y, (*x.shape[:2], self.channels), _call)

    def weights(self, module: Any) -> Weights:
        conv = getattr(module, self.conv)
        return {"weight": conv.weight, "bias": conv.bias, **{name: getattr(module, name) for name in self.per_head}}

    def mix(self, weights: Weights, projected: Sequence[Tensor], mask: Tensor | None, bounds: Tensor | None) -> Mixed:
        """Mixes the `projected` tokens. `mask` is a [rows, length] padding mask, and `bounds` is `cu_seqlens`."""
        raise NotImplementedError

    def _prepare(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = _masked(x, self._applied(mask))
        return x if self.scale == 1 else x * self.scale

    def _between(self, module: Any, projected: Sequence[Tensor], mask: Any, cache: Any) -> tuple[Any, ...]:
        """All the work between the input projections and the norm, including the update of the cache."""
        note_first_pass(module, NAME, None)
        weights = self.weights(module)
        bounds = mask.bounds.cu_seqlens.to(projected[0].device) if type(mask) is Sequences else None
        mixed = self.mix(weights, projected, self._applied(mask), bounds)
        if type(cache) is states.Empty:
            if bounds is not None and mixed.state is not None:  # one packed row, which its last sample would continue
                mixed = mixed._replace(state=mixed.state[-1:])
            states.store(cache.cache, module.layer_idx, mixed.conv_input, mixed.state, self.taps, self.cache_cuts)
        elif cache is not None:  # an optimizer may step before the cache is read
            weights = {name: None if x is None else x.clone() for name, x in weights.items()}
            layer = module.layer_idx
            cache.note_states(layer, functools.partial(self._last_states, layer, weights, projected))
        return self._for_norm(mixed.y), self._for_norm(mixed.gate), mixed.y.shape

    def _finish(self, module: Any, y: Any, gate: Any, shape: Any, call: Any) -> Any:
        if self.norm is not None:
            y = call(_as_rows, getattr(module, self.norm)(y, gate), gate, shape)
        return getattr(module, self.output)(y)

    def _last_states(self, layer: int, weights: Weights, projected: Any, padded: Any, is_real: Tensor) -> Any:
        """Computes the states that the plain model would cache, and returns a function that stores them in a cache.

        A state decays through the padding after its row's last token, so the padded batch is mixed again. The function
        keeps only the last few tokens alive.
        """
        with torch._C._DisableAutocast():  # the projections' results have the dtype of their own call's
            _, _, x, state = self.mix(weights, [padded(x) for x in projected], is_real.to(projected[0].device), None)
        last, before = x[:, -self.taps :].clone(), (0, 0, max(x.shape[1] - self.taps, 0), 0)  # a cache counts tokens
        return lambda cache: states.store(cache, layer, pad(last, before), state, self.taps, self.cache_cuts)

    def _applied(self, mask: Tensor | None) -> Tensor | None:
        """The padding mask if the module's own code would apply it to a batch of this shape, and else None."""
        if mask is None or type(mask) is Sequences:
            return None
        return mask if (self.masks_rows if mask.shape[0] > 1 and mask.shape[1] > 1 else self.masks_one_row) else None

    def _for_norm(self, x: Tensor) -> Tensor:
        return x if self.norm_width is None else x.reshape(-1, self.norm_width)

    def _filter(self, weights: Weights, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The convolution's weight and bias."""
        bias = weights["bias"]
        return _sized(weights["weight"], x.shape[2], self.taps), None if bias is None else _sized(bias, x.shape[2])


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(Formula):
    """`C * conv(B * x)`, as in LFM2."""

    def mix(self, weights: Weights, projected: Sequence[Tensor], mask: Tensor | None, bounds: Tensor | None) -> Mixed:
        B, C, x = projected[0].chunk(3, 2)
        x = B * x
        return Mixed(C * convolve(x, *self._filter(weights, x), None, bounds), C, x, None)


@dataclass(frozen=True, kw_only=True)
class Recurrence(Formula):
    heads: int
    form: Form
    keeps_convolved: bool  # backward has the convolution's result saved, and does not compute it again

    def _per_head(self, weights: Weights) -> list[Tensor]:
        return [_sized(weights[name], self.heads) for name in self.per_head]


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Recurrence):
    per_head: ClassVar[tuple[str, ...]] = "A_log", "dt_bias"

    def mix(self, weights: Weights, projected: Sequence[Tensor], mask: Tensor | None, bounds: Tensor | None) -> Mixed:
        qkv, z, b, a = self._by_role(projected)
        rows, keys = qkv.shape[:2], self.form.key_heads * self.form.width
        qkv, a, b = (
            _sized(qkv, *rows, 2 * keys + self.channels),
            _sized(a, *rows, self.heads),
            _sized(b, *rows, self.heads),
        )
        A_log, dt_bias = self._per_head(weights)
        y, state = mix(
            qkv, a, b, *self._filter(weights, qkv), A_log, dt_bias, None, bounds, self.form, self.keeps_convolved
        )
        return Mixed(y.flatten(2), z, qkv, state)

    def _by_role(self, projected: Sequence[Tensor]) -> Sequence[Tensor]:
        """The convolution's input, the norm's gate, and the inputs of beta and of the step."""
        if len(projected) == 4:  # Qwen3.5
            return projected
        if len(projected) == 6:  # OLMo Hybrid
            q, k, v, b, a, z = projected
            return torch.cat([q, k, v], 2), z, b, a
        # Qwen3-Next holds all of one key head's channels together.
        (key_heads, width), values = self.form[:2], self.channels // self.form.key_heads
        q, k, v, z = projected[0].unflatten(2, (key_heads, -1)).split([width, width, values, values], 3)
        b, a = projected[1].unflatten(2, (key_heads, -1)).chunk(2, 3)
        qkv = torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], 2)
        return qkv, z.flatten(2), b.flatten(2), a.flatten(2)


@dataclass(frozen=True, kw_only=True)
class Mamba2(Recurrence):
    has_multipliers: bool  # one for each channel of the projection

    per_head: ClassVar[tuple[str, ...]] = "A_log", "dt_bias", "D"
    masks_convolved: ClassVar[bool] = True

    def weights(self, module: Any) -> Weights:
        return {**Formula.weights(self, module), "mup_vector": module.mup_vector if self.has_multipliers else None}

    def mix(self, weights: Weights, projected: Sequence[Tensor], mask: Tensor | None, bounds: Tensor | None) -> Mixed:
        packed, keys = projected[0], self.form.key_heads * self.form.width
        if self.has_multipliers:
            packed = (packed * weights["mup_vector"]).to(packed.dtype)
        gate, xBC, dt = packed.split([self.channels, self.channels + 2 * keys, self.heads], 2)
        (weight, bias), (A_log, dt_bias, D) = self._filter(weights, xBC), self._per_head(weights)
        if mask is None:
            y, state = mix(xBC, dt, None, weight, bias, A_log, dt_bias, D, bounds, self.form, self.keeps_convolved)
        else:
            convolved = _masked(convolve(xBC, weight, bias, "silu", bounds), mask)
            y, state = recur(scan, convolved, dt, None, A_log, dt_bias, D, bounds, self.form)
        return Mixed(y.flatten(2) if self.norm else y.flatten(2) * silu(gate), gate, xBC, state.mT)


def _sized(x: Tensor, *shape: int) -> Tensor:
    """`x` in this shape. Kernels trust their sizes, so a tensor that was resized after the probe must raise here."""
    return x if x.shape == shape else x.view(shape)


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else (x * mask[:, :, None]).to(x.dtype)


def _as_rows(y: Tensor, like: Tensor, shape: Sequence[int]) -> Tensor:
    return y.reshape(shape).to(like.dtype)
