"""Puts `attention` under the function that a module takes from transformers' attention interface.

The module's `forward` is rebuilt around a stand-in for that interface, and a layer's plan calls `attend` directly.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from tigon.ops.attention import op
from tigon.patching.batch import attention_probe
from tigon.patching.batch.attention_probe import Formula, is_sdpa
from tigon.patching.batch.bounds import Bounds
from tigon.patching.batch.kernel_choice import KernelChoice
from tigon.patching.batch.lazy import Lazy
from tigon.patching.batch.masks import IMPLEMENTATIONS, LazyMask
from tigon.patching.guards import Guards, Unrecognised, interference
from tigon.patching.modules.probe import FLOATS
from tigon.patching.modules.rebind import globals_read, rebuilt
from tigon.patching.swap import plain_class
from tigon.patching.variants import Guarded, Variant, choose, current, note_first_pass, state_of
from tigon.runtime.dispatch import runs_kernels
from tigon.runtime.precision import matmul_dtype


@dataclass(frozen=True)
class Attention(Guarded):
    """The fusion for a module that uses transformers' attention interface.

    The variant for the kind of call None holds the rebuilt `forward`. That for an `attention_probe.Signature` holds the
    attention function's formula.
    """

    name: ClassVar[str] = "attention"
    is_probed: ClassVar[bool] = False

    def is_candidate(self, module: nn.Module) -> bool:
        return bool(interfaces_in(type(module).forward))

    def members(self, base: Any) -> dict[str, Any]:
        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            own = None if torch.compiler.is_compiling() else choose(self, "attention", None, begins=False).found
            return (own or base.forward)(self, *args, **kwargs)

        return {"forward": forward}

    def attach(self, module: Any) -> None:
        super().attach(module)
        module._tigon_kernels = KernelChoice()

    def recognise(self, module: Any, base: Any, guards: Guards, call: attention_probe.Signature | None) -> Variant:
        if call is not None:
            with torch.enable_grad():
                return Variant(found=attention_probe.find_formula(module, guards, call))
        forward = guards.require_member(plain_class(base), "forward")
        if not (interfaces := interfaces_in(forward)):
            raise Unrecognised("its code no longer uses transformers' attention interface")
        own = rebuilt(guards, forward, interfaces)
        return Variant(lambda module, args, kwargs: own(module, *args, **kwargs), found=own)


def obstacle(module: nn.Module) -> str | None:
    """Why the module's attention implementation cannot be fused, or None. `patch` can tell this before any call."""
    name = getattr(getattr(module, "config", None), "_attn_implementation", None)
    return None if name in (None, *IMPLEMENTATIONS) else f"its attention implementation is {name}"


class Interface:
    """Stands in for transformers' `AttentionInterface`, and wraps each function that it gives in `attend`."""

    def __init__(self, functions: Any) -> None:
        self.functions = functions

    def get_interface(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return functools.partial(attend, self.functions.get_interface(*args, **kwargs))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return functools.partial(attend, self.functions[name])

    def __contains__(self, name: str) -> bool:
        return name in self.functions

    def __getattr__(self, name: str) -> Any:
        return getattr(self.functions, name)


def is_interface(x: object) -> bool:
    return type(x).__name__ == "AttentionInterface"


def interfaces_in(function: Any) -> dict[str, Interface]:
    """A stand-in for each attention interface among the function's globals, by name."""
    return {name: Interface(x) for name, x in globals_read(function).items() if is_interface(x)}


def attend(function: Any, module: Any, /, *args: Any, **options: Any) -> Any:
    """`function(module, q, k, v, mask, **options)`, run on the op if possible.

    q, k and v are [rows, heads, length, width].
    """
    if torch.compiler.is_compiling() or not isinstance(module, nn.Module) or not state_of(module, "attention"):
        return function(module, *args, **options)
    if len(args) == 3 and "attention_mask" in options:
        *given, mask = *args, options["attention_mask"]
    else:
        *given, mask = args or (False,)
    found: Any = ""
    if len(given) == 3 and (mask is None or (isinstance(mask, LazyMask) and not mask.is_written())):
        own = {name: x for name, x in options.items() if name != "attention_mask"} if len(args) == 3 else options
        q, k, v = given
        found = getattr(mask, "attend", _by_bounds)(function, module, q, k, v, mask, own)
    note_first_pass(module, "attention", found if type(found) is str else None)
    return function(module, *args, **options) if type(found) is str else found


def formula_for(function: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Any) -> Formula | str:
    """What the attention function computes for these arguments, or the reason why it must run itself."""
    if type(function) is not FunctionType or inspect.unwrap(function) is not function:
        return "other code has wrapped its attention function"
    if any(type(x) is not Tensor or x.ndim != 4 or x.dtype not in FLOATS for x in (q, k, v)):
        return "q, k and v are not plain tensors of heads"
    (rows, heads, length, width), kv_heads = q.shape, k.shape[1]
    if k.shape != (rows, kv_heads, length, width) or v.shape[:3] != k.shape[:3] or not kv_heads or heads % kv_heads:
        return "the cache holds tokens, or the keys are not the queries' own"
    if mask is not None and mask.shape != (rows, 1, length, length):
        return "its mask has another shape than its scores"
    if not (0 < width <= op.MAX_WIDTH and 0 < v.shape[3] <= op.MAX_WIDTH):
        return f"its heads are wider than {op.MAX_WIDTH}"
    state = state_of(module, "attention")
    assert state is not None
    state.calls += 1
    is_additive = mask is not None and mask.dtype != torch.bool
    variant = current(module, state, attention_probe.call_of(function, module, q, v, is_additive, options))
    return variant.found or variant.reason or ""


def _by_bounds(function: Any, module: Any, q: Any, k: Any, v: Any, mask: Any, options: dict[str, Any]) -> Any:
    """The function's results from the op, or the reason why it must run itself: "" if there is nothing to gain."""
    if (bounds := _bounds_of_full_rows(function, module, q, k, v, options) if mask is None else mask.bounds) is None:
        return ""
    if type(formula := formula_for(function, module, q, k, v, mask, options)) is not Formula:
        return formula
    if not (dtype := matmul_dtype(q)) == matmul_dtype(k) == matmul_dtype(v):
        return "q, k and v differ in dtype"
    padding = None if mask is None else mask.padding
    heads = [(x if x.dtype == dtype else x.to(dtype)).transpose(1, 2) for x in (q, k, v)]
    row_q, row_k, row_v = [(x if padding is None else padding.drop(x)).flatten(0, 1) for x in heads]
    y = op.attend(
        row_q, row_k, row_v, bounds.cu_seqlens.to(q.device), bounds.max_seqlen, bounds.causal, formula.scale,
        bounds.window, formula.softcap, None if formula.sinks is None else getattr(module, formula.sinks),
    )  # fmt: skip
    y = y.unflatten(0, (q.shape[0], q.shape[2])) if padding is None else padding.restore(y[None])
    if not formula.has_weights:
        return y, None
    return y, Lazy((*q.shape[:3], q.shape[2]), dtype, q.device, _weights(function, module, (q, k, v, mask), options))


def _weights(function: Any, module: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Callable[[], Tensor]:
    """A function that computes the attention weights with the model's own code, in case something reads them."""
    kind, with_grad = args[0].device.type, torch.is_grad_enabled()
    autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def make() -> Tensor:
        with torch.set_grad_enabled(with_grad), torch.autocast(kind, *autocast):
            return function(module, *args, **options)[1]

    return make


def _bounds_of_full_rows(function: Any, module: Any, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Bounds | None:
    """For a call with no mask: bounds if the op should run to spare cuDNN the planning of a new shape, else None."""
    if type(q) is not Tensor or not has_cudnn(q) or len(shape := q.shape) != 4 or not 1 < shape[2] == k.shape[-2]:
        return None
    if module._tigon_kernels.prefers_cudnn(module, shape) or not is_sdpa(function) or interference():
        return None
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    if not (runs_kernels(q) and would_plan(q, k, v, bool(causal))):
        return None
    return Bounds.of_rows(q.shape[0], q.shape[2], q.device, bool(causal))


def has_cudnn(q: Tensor) -> bool:
    return q.is_cuda and not torch.version.hip


def would_plan(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> bool:
    """Whether PyTorch gives this call to cuDNN. Whether gradients are wanted plays no part, so that passes agree."""
    dtype = matmul_dtype(q)
    q, k, v = (x.new_empty(1, 1, 1, x.shape[3], dtype=dtype).expand(x.shape) for x in (q, k, v))
    return torch._fused_sdp_choice(q, k, v, is_causal=causal, enable_gqa=True) == SDPBackend.CUDNN_ATTENTION.value
