"""Finds out which options of `attention` give what one of transformers' attention functions gives."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tigon.ops.attention import reference
from tigon.patching.batch.bounds import Bounds
from tigon.patching.batch.masks import as_dtype
from tigon.patching.guards import Guards, Unrecognised, is_original
from tigon.patching.modules.probe import OnlyOps, agree, parameter_shapes, sample, stand_in, unchanged
from tigon.patching.recording import bytecode
from tigon.patching.recording.paths import Paths
from tigon.patching.recording.stand_ins import Proxy

_SDPA = "transformers.integrations.sdpa_attention.sdpa_attention_forward"
_OPS = "_softmax", "add", "amax", "bmm", "div", "max", "mul", "sub", "logsumexp", "sigmoid", "repeat"
_ENDS = 0, 2, 7, 8  # of the probe's sequences


class Signature(NamedTuple):
    """All that a probe knows of `function(module, q, k, v, mask, **options)`."""

    function: Callable[..., Any]
    sizes: tuple[int, int, int, int]  # heads, kv_heads, width, value_width
    is_additive: bool  # the mask is added to the scores, and is not bool
    options: tuple[tuple[str, Hashable], ...]  # only those that the function's code names


class Weight(NamedTuple):
    """An option that is one of the module's parameters."""

    name: str


class Formula(NamedTuple):
    """The options of `attention` that give the function's result."""

    scale: float
    softcap: float | None
    sinks: str | None  # the module's parameter that holds them
    has_weights: bool  # its second result is the attention weights, and not None


def is_sdpa(function: Any) -> bool:
    inner = torch.nn.functional.scaled_dot_product_attention
    return is_original(function, _SDPA) and is_original(inner, "torch._C._nn.scaled_dot_product_attention")


def call_of(
    function: Any, module: nn.Module, q: Tensor, v: Tensor, is_additive: bool, options: dict[str, Any]
) -> Signature:
    named = _names_in(function.__code__)
    kinds = [(name, _kind(module, x)) for name, x in options.items() if name in named]
    return Signature(function, (q.shape[1], v.shape[1], q.shape[3], v.shape[3]), is_additive, tuple(kinds))


@functools.cache
def _names_in(code: Any) -> frozenset[str]:
    """The keywords that the code may read: its parameters, and its strings, which may be keys of `kwargs`."""
    texts = [x for each in bytecode.nested_code(code) for x in each.co_consts if type(x) is str]
    return frozenset((*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *texts))


def _kind(module: nn.Module, x: Any) -> Any:
    if x is None or type(x) in (bool, int, float, str):
        return x
    return next((Weight(name) for name, weight in module._parameters.items() if weight is x), type(x))


def find_formula(module: nn.Module, guards: Guards, call: Signature) -> Formula:
    """Runs the function on test inputs and finds its formula. Raises `Unrecognised` if the op cannot compute it."""
    options = dict(call.options)
    if options.get("dropout") and (module.training or is_sdpa(call.function)):
        raise Unrecognised("it has attention dropout")
    if unknown := [name for name, kind in call.options if isinstance(kind, type)]:
        raise Unrecognised(f"its attention takes {unknown[0]}, which bounds cannot express")
    guards.require(f"self.training is {module.training}")
    guards.require(f"{guards.constant(is_sdpa)}({guards.constant(call.function)}) is {is_sdpa(call.function)}")
    if not is_sdpa(call.function):
        _explore(module, guards, call)

    heads, kv_heads, width, value_width = call.sizes
    scale, cap = options.get("scaling"), options.get("softcap")
    scale = width**-0.5 if scale is None else float(scale)  # type: ignore[arg-type]
    if not scale > 0:
        raise Unrecognised("its scores have no positive scale")
    cap = float(cap) if isinstance(cap, (int, float)) and cap > 0 else None
    double = stand_in(module, training=module.training)
    for at, (name, shape) in enumerate(parameter_shapes(module).items()):
        double._parameters[name] = sample(*shape, seed=4 + at).requires_grad_()
    given = {name: double._parameters[x.name] if type(x) is Weight else x for name, x in options.items()}
    sinks = [name for name, shape in parameter_shapes(module).items() if shape == (heads,)]

    tokens, spread = _ENDS[-1], max(1.0, (cap or 0) / 10) / (scale * width**0.5)  # the scores reach the cap
    leaves = [
        sample(tokens, *sizes, seed=seed).requires_grad_()
        for seed, sizes in enumerate(((heads, width), (kv_heads, width), (kv_heads, value_width)))
    ]
    q, k, v = leaves[0] * spread, *leaves[1:]
    leaves += [x for x in double._parameters.values() if x is not None]
    # With keys ahead of a query in the mask, a function that is causal by itself shows.
    bounds = Bounds(torch.tensor(_ENDS, dtype=torch.int32), 5, False, None)
    mask = as_dtype(bounds.as_mask(tokens), torch.float32 if call.is_additive else torch.bool)
    ops = contextlib.nullcontext() if is_sdpa(call.function) else OnlyOps(*_OPS, *["tanh"] * bool(cap))
    with unchanged([double]), ops:
        found, weights = call.function(double, *[x.transpose(0, 1)[None] for x in (q, k, v)], mask, **given)
    for softcap, name in itertools.product(dict.fromkeys((cap, None)), (*sinks, None)):
        expected = reference.attention(
            q, k, v, *bounds[:2], causal=False, scale=scale, softcap=softcap, sinks=double._parameters.get(name)
        )
        if agree(found, expected[None], leaves):
            return Formula(scale, softcap, name, weights is not None)
    raise Unrecognised("its attention function is not a softmax over scaled scores, with a softcap or sinks")


def _explore(module: nn.Module, guards: Guards, call: Signature) -> None:
    """Follows every path through the attention function, to guard all that it reads."""
    paths = Paths(module, guards, autocast=True)

    def run() -> None:
        given: dict[str, Proxy | Hashable] = {
            name: getattr(paths.root, x.name) if type(x) is Weight else x for name, x in call.options
        }
        paths.inline(call.function, (paths.root, *[paths.tensor(4) for _ in range(4)]), given)

    paths.explore(run)
