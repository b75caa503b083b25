"""The steps of a layer with hyper-connections: before each branch, and after it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tigon.ops.hyper_connection import op
from tigon.ops.hyper_connection.reference import Form
from tigon.ops.layer.step import BoundStep, CallState, on_meta
from tigon.runtime.operator import Values, wanted_dtypes

# Maps a `_key`, which is the inputs' dtypes and the autocast state, to the dtypes of the model's own results.
DtypeTable = dict[tuple[Any, ...], tuple[torch.dtype, ...]]


@dataclass(frozen=True, eq=False)
class Connect:
    """`x, weight, bias, scale -> h, [post], [res], x`. `Mix` reads the returned x, so backward adds that gradient."""

    form: Form
    shapes: tuple[tuple[int, ...], ...]  # of a token's streams, and of the parameters
    dtypes: DtypeTable

    def suits(self, state: CallState, x: Tensor, *parameters: Tensor) -> bool:
        shapes = tuple([tuple(shape) for shape in (x.shape[2:], *[each.shape for each in parameters])])
        return shapes == self.shapes and x.is_contiguous() and _key(state, x, *parameters) in self.dtypes

    def apply(self, *inputs: Any) -> Values:
        *results, again = op.connect(inputs[0], inputs[1], inputs[2], inputs[3], self.form)
        return *_cast(results, self.dtypes[_key(call_state_of(inputs[0]), *inputs)]), again

    def bind(self, state: CallState, *inputs: Tensor) -> BoundStep | None:
        x, form = inputs[0], self.form
        if not (state.kernels and op.fits_kernels(x, form.iterations)):
            return None
        dtypes = self.dtypes[_key(state, *inputs)]
        options = form.iterations, form.sinkhorn_eps, form.post_scale, *wanted_dtypes(inputs)

        def forward(*inputs: Tensor) -> Any:
            h, pre, post, res, _, *statistics = op.connect_op.run(*inputs, False, *form)
            return (*_cast((h, post, res), dtypes), inputs[0]), (*inputs, pre, *statistics)

        def backward(saved: Sequence[Any], _: object, *upstream: Tensor | None) -> Values:
            d_h, d_post, d_res = (*upstream[:-1], None, None)[:3]
            if d_h is None and d_post is None and d_res is None:
                return upstream[-1], None, None, None
            return op.connect_backward_op.run(d_h, None, d_post, d_res, upstream[-1], *saved, *options)

        *tokens, n, channels = x.shape
        shapes = (*tokens, channels), (*tokens, n), (*tokens, n, n)
        outputs = [on_meta(shape, dtype, *inputs) for shape, dtype in zip(shapes, dtypes, strict=False)]
        return BoundStep((*outputs, x), forward, backward)


@dataclass(frozen=True, eq=False)
class Mix:
    """`x, y, post, [res], *dtypes -> mix_streams(x, res, y, post)`. The dtypes are those that the model casts to."""

    shapes: tuple[tuple[int, ...], ...]  # of a token's part of each tensor
    transposed: bool  # the model multiplies by res.T
    dtypes: DtypeTable  # only where the result has the dtype of x

    def _unpack(self, x: Tensor, y: Tensor, post: Tensor, *rest: Any) -> tuple[Any, ...]:
        """Returns the tensors in the order that `mix_streams` takes."""
        res = (rest[0].transpose(-1, -2) if self.transposed else rest[0]) if len(self.shapes) == 4 else None
        return x, res, y, post

    def suits(self, state: CallState, *inputs: Any) -> bool:
        x, y = inputs[:2]
        return (
            all(inputs[at].shape == (*x.shape[:2], *shape) for at, shape in enumerate(self.shapes))
            and (x.is_contiguous() and y.is_contiguous())  # as the result is; PyTorch's would follow their layouts
            and _key(state, *inputs) in self.dtypes
        )

    def apply(self, *inputs: Any) -> Values:
        return (op.mix(*self._unpack(*inputs)),)

    def bind(self, state: CallState, *inputs: Any) -> BoundStep | None:
        unpack, x = self._unpack, inputs[0]
        if not (state.kernels and op.fits_kernels(x)):
            return None
        wanted, shape, transposed = wanted_dtypes(unpack(*inputs)), x.shape, self.transposed

        def forward(*inputs: Tensor) -> Any:
            tensors = unpack(*inputs)
            return (op.mix_op.run(*tensors),), op.saved_by_mix(tensors, wanted)

        def backward(saved: Sequence[Any], _: object, d_mixed: Tensor) -> Values:
            d_x, d_res, d_y, d_post = op.mix_backward_op.run(d_mixed.reshape(shape), *saved, *wanted)
            if saved[1] is None:
                return d_mixed if wanted[0] else None, d_y, d_post
            return d_x, d_y, d_post, d_res.transpose(-1, -2) if transposed and d_res is not None else d_res

        return BoundStep((on_meta(shape, x.dtype, *unpack(*inputs)),), forward, backward)


def call_state_of(x: Tensor) -> CallState:
    """The parts of a `CallState` that these steps' `suits` read, for a call on the device of `x`."""
    is_on = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return CallState(torch.get_autocast_dtype(x.device.type) if is_on else None, False, not x.is_cpu)


def _key(state: CallState, *inputs: Any) -> tuple[Any, ...]:
    dtypes = [x.dtype if isinstance(x, Tensor) else x for x in inputs]
    return *dtypes, state.autocast, state.autocast is not None and state.widens


def _cast(results: Sequence[Any], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    return [x if x.dtype == dtype else x.to(dtype) for x, dtype in zip(results, dtypes, strict=False)]
