"""The steps of a layer other than its matmuls: norms, rotary embedding, residual adds and views."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from tigon.ops.fp8.operands import DeferredGradient
from tigon.ops.layer.step import BoundStep, CallState, is_trained, on_meta
from tigon.ops.norm import op as norm
from tigon.ops.norm.reference import Form, cast_dtypes, promoted
from tigon.ops.norm_rope import op as norm_rope
from tigon.ops.rope import op as rope
from tigon.ops.rope.reference import HALVES
from tigon.runtime.layout import empty_heads
from tigon.runtime.operator import Values, lazy_import, wanted_dtypes
from tigon.runtime.precision import autocast_widens

# Each row is the dtypes of the input, the weight and autocast (if it widens norms), then `Form.dtype` and `.rounding`.
DtypeTable = tuple[tuple[torch.dtype | None, ...], ...]
_WIDEST_IN_FP8 = 16384  # the FP8 norm kernel holds a whole row in one block

_norm_fp8_kernels = lazy_import("tigon.ops.norm.fp8_kernels")
_rope_fp8_kernels = lazy_import("tigon.ops.rope.fp8_kernels")


@dataclass(frozen=True)
class Norm:
    """`x, [other], [weight], [bias] -> norm(total), total`, where `total` is `x + other`, or else `x` again.

    A residual branch starts from `total`, so that the backward kernel adds the branch's gradient.
    """

    eps: float
    offset: float
    cast: norm.Cast | DtypeTable
    centred: bool = False
    has_weight: bool = True
    has_bias: bool = False
    has_other: bool = False

    def _unpack(self, x: Tensor, *rest: Tensor) -> tuple[Any, ...]:
        """Returns x, other, weight and bias, with None for those that are absent."""
        given = iter(rest)
        return x, *[next(given) if has else None for has in (self.has_other, self.has_weight, self.has_bias)]

    def _form(self, autocast: torch.dtype | None, x: Tensor, other: Any, weight: Any) -> Form | None:
        dtype = x.dtype if other is None else promoted(x.dtype, other.dtype)
        if isinstance(self.cast, str):
            return Form(self.eps, *cast_dtypes(dtype, weight, self.cast), self.offset, join="add")
        for row in self.cast:
            if row[:3] == (dtype, None if weight is None else weight.dtype, autocast):
                return Form(self.eps, row[3], row[4], self.offset, self.centred, join="add")  # type: ignore[arg-type]
        return None

    def suits(self, state: CallState, *inputs: Tensor) -> bool:
        x, other, weight, bias = self._unpack(*inputs)
        return (
            x.is_contiguous()  # as the results are; PyTorch's would follow the layout of x
            and (other is None or other.shape == x.shape)
            and (weight is None or weight.shape == x.shape[-1:])
            and (bias is None or (weight is not None and bias.shape == weight.shape and bias.dtype == weight.dtype))
            and self._form(state.autocast if state.widens else None, x, other, weight) is not None
        )

    def apply(self, *inputs: Tensor) -> Values:
        x, other, weight, bias = self._unpack(*inputs)
        autocast = torch.get_autocast_dtype(x.device.type) if autocast_widens(x) else None
        form = self._form(autocast, x, other, weight)
        assert form is not None
        return norm.add_and_normalize(x, other, as_saved(weight, self.offset), bias, form)

    def bind(self, state: CallState, *inputs: Tensor) -> BoundStep | None:
        x, other, weight, bias = self._unpack(*inputs)
        form = self._form(state.autocast if state.widens else None, x, other, weight)
        if not state.kernels or form is None:
            return None
        declared = form.dtype  # which its gradient keeps
        if state.feeds_matmuls and state.autocast is not None and declared == torch.float32:
            form = form._replace(dtype=state.autocast)
        of_x, of_other, of_weight, of_bias = wanted_dtypes((x, other, weight, bias))
        shared = of_x == of_other  # both terms of a sum have one gradient
        present = [at for at, tensor in enumerate((x, other, weight, bias)) if tensor is not None]
        unpack, shape, recomputed, offset = self._unpack, x.shape, state.recomputed, self.offset
        in_fp8 = state.feeds_fp8 and form.dtype == state.matmul_dtype(on_meta((), declared))
        in_fp8 = in_fp8 and x.numel() > 0 and shape[-1] <= _WIDEST_IN_FP8

        def forward(*inputs: Tensor) -> Any:
            x, other, weight, bias = unpack(*inputs)
            if in_fp8:
                y, total, mean, inverse_rms = _norm_fp8_kernels().forward(x, other, weight, bias, form)
            else:
                y, total, mean, inverse_rms = norm.forward_op.run(x, other, weight, bias, *form)
            saved = total, weight.detach() if offset and weight is not None else weight, mean, inverse_rms
            if recomputed:  # from copies, since a write through `.data` leaves no trace
                return (y, total), (*saved, *[None if t is None else t.clone() for t in (weight, bias)])
            return (y, total), saved

        def backward(saved: Sequence[Any], _: object, d_y: Tensor | None, d_total: Tensor | None) -> Values:
            if d_y is None:
                grads = _cast(d_total, of_x), _cast(d_total, of_other), None, None
            else:
                d_x, d_other, d_weight, d_bias = norm.backward_op.run(
                    d_y, saved[0], d_total, *saved[1:4], offset, "add", form.activation,
                    of_x, None if shared else of_other, of_weight, of_bias,
                )  # fmt: skip
                grads = d_x, d_x if shared else d_other, d_weight, d_bias
            return tuple([grads[at] for at in present])

        def recompute(saved: Sequence[Any]) -> Any:
            if in_fp8:
                return _norm_fp8_kernels().recompute(saved[0], *saved[2:], form)
            return norm.forward_op.run(saved[0], None, *saved[4:], *form)[0]

        total = x if other is None else on_meta(shape, promoted(x.dtype, other.dtype), x, other)
        return BoundStep(
            (on_meta(shape, declared, *inputs), total), forward, backward, recompute if recomputed else None
        )


def as_saved(weight: Any, offset: float) -> Any:
    """The weight as PyTorch would save it: the parameter, or with an offset a view of the storage that forward read."""
    return weight.view_as(weight) if offset and weight is not None else weight


@dataclass(frozen=True)
class Rope:
    """`q, k, cos, sin, [q's weight], [k's weight] -> q, k`, half-split and on whole heads, after the `norms` if any.

    With `transposed`, q and k come as [batch, tokens, heads, channels].
    """

    norms: tuple[Norm, Norm] | None = None  # RMS norms with one offset and cast
    transposed: bool = False

    def _unpack(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *weights: Tensor) -> tuple[Any, ...]:
        """Returns the tensors in the order and layout that `norm_rope` takes, with None for an absent weight."""
        given = iter(weights)
        scales = [next(given) if each.has_weight else None for each in self.norms] if self.norms else (None, None)
        return *((q.transpose(1, 2), k.transpose(1, 2)) if self.transposed else (q, k)), *scales, cos, sin

    def suits(self, state: CallState, *inputs: Tensor) -> bool:
        if inputs[0].ndim != 4 or inputs[1].ndim != 4:
            return False
        q, k, q_weight, k_weight, cos, sin = self._unpack(*inputs)
        batch, _, tokens, channels = q.shape
        dtypes = [q.dtype, k.dtype]
        if self.norms is not None:
            if channels > norm_rope.MAX_CHANNELS or any(x.shape != (channels,) for x in inputs[4:]):
                return False
            cast: Any = self.norms[0].cast
            dtypes = [cast_dtypes(q.dtype, q_weight, cast)[0], cast_dtypes(k.dtype, k_weight, cast)[0]]
        return (
            (channels % 2 == 0 and k.shape[0] == batch and k.shape[2:] == (tokens, channels) and k.dtype == q.dtype)
            and (cos.shape[1:] == (tokens, channels) and (cos.shape[0] == 1 or cos.shape[0] == batch))
            and (sin.shape == cos.shape and sin.dtype == cos.dtype and not (cos.requires_grad or sin.requires_grad))
            # Wider tables promote the results, unless autocast rounds them back before attention.
            and all(dtype in (cos.dtype, state.autocast, torch.float32) for dtype in dtypes)
            and (cos.dtype != torch.float64 or q.dtype == torch.float64)
        )

    def apply(self, *inputs: Tensor) -> Values:
        q, k, q_weight, k_weight, cos, sin = self._unpack(*inputs)
        if self.norms is None:
            return rope.rotate(q, k, cos, sin, HALVES, bool(q.stride(1) < q.stride(2)))
        of_q, of_k = self.norms
        cast: Any = of_q.cast
        weights = as_saved(q_weight, of_q.offset), as_saved(k_weight, of_q.offset)
        return norm_rope.norm_rope(
            q, k, *weights, cos, sin, q_eps=of_q.eps, k_eps=of_k.eps, offset=of_q.offset, cast=cast
        )

    def bind(self, state: CallState, *inputs: Tensor) -> BoundStep | None:
        if not state.kernels:
            return None
        unpack, transposed = self._unpack, self.transposed
        q, k, q_weight, k_weight, _, _ = unpack(*inputs)
        token_major, wanted = q.stride(1) < q.stride(2), [is_trained(x) for x in (*inputs[:2], q_weight, k_weight)]
        if self.norms is None:
            in_fp8 = state.fp8_sources[:2] == tuple([_row_width(x) for x in (q, k)]) and all(state.fp8_sources[:2])

            def forward(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
                return rope.rotate_op.run(q, k, cos, sin, HALVES, False, token_major), (cos, sin)

            def backward(saved: Sequence[Any], _: object, d_q: Tensor | None, d_k: Tensor | None) -> Values:
                d_q, d_k = d_q if wanted[0] else None, d_k if wanted[1] else None
                if in_fp8:
                    return _deferred_rope_gradient(d_q, *saved), _deferred_rope_gradient(d_k, *saved), None, None
                return *rope.rotate_op.run(d_q, d_k, *saved, HALVES, True, token_major), None, None

            outputs = [empty_heads(x.detach(), token_major).requires_grad_(wanted[at]) for at, x in enumerate((q, k))]
            return BoundStep(outputs, forward, backward)

        of_q, of_k = self.norms
        cast: Any = of_q.cast
        options = of_q.eps, of_k.eps, of_q.offset, token_major
        weighted = [2 + at for at, each in enumerate(self.norms) if each.has_weight]

        def normed_forward(*inputs: Tensor) -> Any:
            tensors = unpack(*inputs)
            saved = [x.detach() if at in weighted else x for at, x in enumerate(tensors)] if of_q.offset else tensors
            return norm_rope.forward_op.run(*tensors, *options, cast), saved

        def normed_backward(saved: Sequence[Any], _: object, *upstream: Tensor | None) -> Values:
            now = [wanted[at] and upstream[at % 2] is not None for at in range(4)]
            grads = norm_rope.backward_op.run(*upstream, *saved, *options, now)
            heads = [x if x is None or not transposed else x.transpose(1, 2) for x in grads[:2]]
            return *heads, None, None, *[grads[at] for at in weighted]

        outputs = [
            empty_heads(x.detach(), token_major, cast_dtypes(x.dtype, weight, cast)[0]).requires_grad_(
                wanted[at] or wanted[at + 2]
            )
            for at, (x, weight) in enumerate(((q, q_weight), (k, k_weight)))
        ]
        return BoundStep(outputs, normed_forward, normed_backward)


def _row_width(heads: Tensor) -> int | None:
    """`heads * channels` if the tensor has a row for each token in memory, as a projection's result does. Else None."""
    return heads.shape[1] * heads.shape[3] if heads.transpose(1, 2).is_contiguous() else None


def _deferred_rope_gradient(d_y: Tensor | None, cos: Tensor, sin: Tensor) -> DeferredGradient | None:
    """The gradient before the rotation, to be written straight into the projection's FP8 operand."""
    if d_y is None:
        return None
    write = functools.partial(_rope_fp8_kernels().backward, d_y.transpose(1, 2), cos, sin)
    return DeferredGradient(len(d_y) * d_y.shape[2], d_y.dtype, write)


@dataclass(frozen=True)
class Add:
    """`x, y -> x + y`."""

    def suits(self, state: CallState, x: Tensor, y: Tensor) -> bool:
        return x.shape == y.shape and x.is_contiguous() and y.is_contiguous()

    def apply(self, x: Tensor, y: Tensor) -> Values:
        return (x + y,)

    def bind(self, state: CallState, x: Tensor, y: Tensor) -> BoundStep:
        of_x, of_y = wanted_dtypes((x, y))
        return BoundStep(
            (on_meta(x.shape, promoted(x.dtype, y.dtype), x, y),),
            lambda x, y: ((x.add(y),), ()),
            lambda saved, _, d_total: (_cast(d_total, of_x), _cast(d_total, of_y)),
        )


@dataclass(frozen=True)
class View:
    """`x, *sizes -> x.method(*some).method(*more)...`, of a contiguous tensor that nothing else reads."""

    methods: tuple[tuple[str, int], ...]  # each with the count of its arguments

    is_view: ClassVar[bool] = True

    def suits(self, state: CallState, x: Tensor, *sizes: int) -> bool:
        return x.is_contiguous()

    def apply(self, x: Tensor, *sizes: int) -> Values:
        for method, count in self.methods:
            x, sizes = getattr(x, method)(*sizes[:count]), sizes[count:]
        return (x,)

    def bind(self, state: CallState, x: Tensor, *sizes: int) -> BoundStep | None:
        base = torch.empty(x.shape, dtype=x.dtype, device="meta")
        try:
            (y,) = self.apply(base, *sizes)
        except (IndexError, RuntimeError, TypeError):  # the model's own code will say what is wrong
            return None
        if y._base is not base or y.dtype != x.dtype or not x.numel():
            return None
        shape, strides, rows, width = y.shape, y.stride(), x.numel() // x.shape[-1], x.shape[-1]

        def backward(saved: object, _: object, d_y: Tensor | DeferredGradient) -> Values:
            if isinstance(d_y, DeferredGradient):
                return (d_y,)
            if d_y.stride() == strides:
                return (d_y.as_strided((rows, width), (width, 1)),)
            d_x = d_y.new_empty(rows, width)
            d_x.as_strided(shape, strides).copy_(d_y if d_y.ndim == len(shape) else d_y.reshape(shape))
            return (d_x,)

        like = y.detach().requires_grad_(x.requires_grad)
        return BoundStep((like,), lambda x: ((x.as_strided(shape, strides),), ()), backward)


def _cast(grad: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
    return None if grad is None or dtype is None else grad if grad.dtype == dtype else grad.to(dtype)
