"""Connects kernels to autograd and to PyTorch's tracers.

A registered custom op costs about four times the host time of an `autograd.Function`, and host time limits the speed of
small models. So each op has both forms, made from the same functions. A call takes the registered one only when a
compiler, a dispatch mode or a tensor subclass has to see it.
"""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import typing
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tigon.runtime.compile_cache import tagging_the_cache
from tigon.runtime.modes import is_traced
from tigon.runtime.replay import replayed

Values = tuple[Any, ...]

_NO_SWITCH = contextlib.nullcontext()


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the Python wrapper that serves only `torch.func`."""
    apply = super(torch.autograd.Function, function).apply  # type: ignore[attr-defined]
    return lambda *args: (function.apply if torch._C._are_functorch_transforms_active() else apply)(*args)


def on_device_of(x: Tensor) -> contextlib.AbstractContextManager[None]:
    """Makes the device of `x` current, since Triton launches there wherever its arguments are."""
    if x.is_cpu or x.is_meta or x.get_device() == torch.accelerator.current_device_index():
        return _NO_SWITCH
    return torch.accelerator.device_index(x.get_device())


def refuse_second_order(name: str) -> None:
    """In backward: raises under `create_graph=True`, which is the only case with grad mode on."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"Tigon's {name} has no second derivative; call backward without create_graph=True")


def wanted_dtypes(inputs: Values) -> list[torch.dtype | None]:
    """The dtype of each input's gradient, or None where it has none."""
    return [x.dtype if x is not None and x.requires_grad else None for x in inputs]


def require_grad(inputs: Values) -> list[bool]:
    """Whether each input needs a gradient. An absent one is None, and needs none."""
    return [x is not None and x.requires_grad for x in inputs]


def new_gradient(x: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
    """An empty contiguous tensor with the shape of `x`, for one of `wanted_dtypes`. None if that is None."""
    return None if x is None or dtype is None else x.new_empty(x.shape, dtype=dtype)


def new_gradients(inputs: Sequence[Tensor | None], wanted: Sequence[bool]) -> Values:
    """An empty contiguous tensor for each input whose gradient is wanted, and None for the others."""
    return tuple(
        [x.new_empty(x.shape) if want and x is not None else None for x, want in zip(inputs, wanted, strict=True)]
    )


def lazy_import(name: str) -> Callable[[], ModuleType]:
    """A function that returns this module, and imports it at the first call. Importing Tigon must not need Triton."""
    return functools.cache(lambda: importlib.import_module(name))


class Operator:
    """`torch.ops.tigon.<name>`. `fake` allocates outputs for tracers, and its annotations are the default schema.

    An op returns a tensor, or a tuple of tensors with None for those not asked for.
    """

    def __init__(self, name: str, run: Callable[..., Any], fake: Callable[..., Any], schema: str = "") -> None:
        self.name, self.run = name, run
        schema = schema or _schema_of(fake)
        self._definition = torch.library.custom_op(f"tigon::{name}", run, mutates_args=(), schema=schema)
        self._definition.register_fake(tagging_the_cache(fake))
        self.registered = getattr(torch.ops.tigon, name).default
        self._apply: Callable[..., Any] | None = None

    def __call__(self, *args: Any) -> Any:
        if is_traced(*args):
            return self.registered(*args)
        # Forward-mode differentiation ignores `no_grad`. The Function refuses it, where `run` would drop the tangent.
        if self._apply is not None and (torch.is_grad_enabled() or forward_ad._current_level >= 0):
            return self._apply(*args)
        return self.run(*args)

    def differentiate(self, save: Callable[[Any, Values, Any], None], gradients: Callable[..., Values]) -> None:
        """Defines autograd: `save(ctx, inputs, outputs)` follows forward, and `gradients(ctx, *upstream)` is backward.

        `gradients` may leave out trailing inputs that have no gradient. The upstream gradient of an unused output is
        None.
        """

        def setup_context(ctx: Any, inputs: Values, output: Any) -> None:
            ctx.set_materialize_grads(False)
            save(ctx, inputs, output)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self.run(*inputs)
            setup_context(ctx, inputs, output)
            return output

        def backward(ctx: Any, *upstream: Tensor | None) -> Values:
            refuse_second_order(self.name)
            given = [grad if grad is None else in_memory(grad) for grad in upstream]
            found = gradients(ctx, *given) if [grad for grad in given if grad is not None] else ()
            return found + (None,) * (len(ctx.needs_input_grad) - len(found))

        self._definition.register_autograd(backward, setup_context=setup_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(f"Tigon{self.name.title().replace('_', '')}", (torch.autograd.Function,), methods)
        self._apply = direct_apply(function)


def kernel_operator(name: str, launcher: str, replay: bool = False) -> Callable[[Callable[..., Any]], Operator]:
    """Makes an operator of a function that allocates its outputs, and a `launcher(*inputs, *outputs)` that fills them.

    The allocator is also the op's fake, so the two cannot disagree. The launcher is named as "module:function" and
    imported at the first call, because importing Tigon must not need Triton. With `replay`, both are `replayed`.
    """
    find_launcher = functools.cache(lambda: pkgutil.resolve_name(launcher))

    def decorate(allocate: Callable[..., Any]) -> Operator:
        def run(*inputs: Any) -> Any:
            outputs = allocate(*inputs)
            first = next(x for x in inputs if x is not None)
            if not first.is_meta:
                with on_device_of(first):
                    find_launcher()(*inputs, *(outputs if isinstance(outputs, tuple) else (outputs,)))
            return outputs

        return Operator(name, replayed(run) if replay else run, allocate)

    return decorate


def differentiate_with_statistics(forward: Operator, backward: Operator) -> None:
    """Defines the backward of a `forward(x, weight, bias, ...)` that returns its result and statistics for backward.

    `backward` takes the upstream gradient, `x`, the weight, the statistics, and the three `wanted_dtypes`.
    """

    def save(ctx: Any, inputs: Values, outputs: Values) -> None:
        ctx.wanted = wanted_dtypes(inputs[:3])
        ctx.mark_non_differentiable(outputs[1])
        ctx.save_for_backward(*inputs[:2], outputs[1])

    forward.differentiate(save, lambda ctx, d_y, _: backward(d_y, *ctx.saved_tensors, *ctx.wanted))


def schema(arguments: Mapping[str, Any], outputs: int) -> str:
    """The schema for arguments of these types. PyTorch can infer that part, but not outputs that may be None."""

    def prototype() -> None: ...

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind, annotation=type_) for name, type_ in arguments.items()]
    prototype.__signature__ = inspect.Signature(parameters, return_annotation=None)  # type: ignore[attr-defined]
    inputs = torch.library.infer_schema(prototype, mutates_args=()).rpartition(" -> ")[0]
    return f"{inputs} -> ({', '.join(['Tensor'] * outputs)})"


def in_memory(grad: Tensor) -> Tensor:
    """`grad`, with real storage. Autograd can send a zero tensor that has none."""
    if not grad._is_zerotensor():
        return grad
    return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)


def _schema_of(function: Callable[..., Any]) -> str:
    types = typing.get_type_hints(function)
    outputs = len(typing.get_args(types.pop("return"))) or 1
    return schema(types, outputs)
