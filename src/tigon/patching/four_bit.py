"""Reads bitsandbytes' 4-bit linear layers. Only this file knows their attributes."""

import operator
import sys
from typing import Any

from torch import nn

from tigon.ops.linear.weights import Quantisation
from tigon.patching.guards import Guards, Unrecognised, class_of, is_original
from tigon.runtime.codegen import Constants
from tigon.runtime.sizes import ceil_div

QUANTISED = "is quantised"
_IN_STATE = "absmax", "code", "offset", "state2.absmax", "state2.code"  # in the order of `FourBit.tensors`


def is_four_bit(module: nn.Module) -> bool:
    return any(
        cls.__name__ == "Linear4bit" and cls.__module__ == "bitsandbytes.nn.modules" for cls in type(module).mro()
    )


def recognise(module: Any, guards: Guards, name: str) -> tuple[Quantisation, dict[str, Any]]:
    """The layer's quantisation settings and its tensors. Raises `Unrecognised` if bitsandbytes must run it.

    Each tensor's key is the Python expression that reads it, with `{}` in place of the module. `name` is the module's
    variable in the guards.
    """
    library = sys.modules["bitsandbytes"]
    forward, matmul = guards.require_member(class_of(module), "forward"), library.matmul_4bit
    guards.require(f"{guards.constant(library)}.matmul_4bit is {guards.constant(matmul)}", traced=False)
    found = _quantisation(module)
    guards.require(f"{guards.constant(_quantisation)}({name}) == {guards.constant(found)}", traced=False)
    if not (is_original(forward, "bitsandbytes.nn.modules.Linear4bit.") and is_original(matmul, "bitsandbytes.")):
        raise Unrecognised("runs other code than bitsandbytes' own")
    if isinstance(found, str):
        raise Unrecognised(found)
    packed = {f"{guards.constant(_weight_of)}({{}}).data": _weight_of(module).data}
    return found, packed | state_tensors(module, guards.constant)


def state_tensors(module: Any, constant: Constants) -> dict[str, Any]:
    """The quantisation's scales and codes, which are neither parameters nor buffers, keyed as in `recognise`."""
    state = _state_of(module)
    paths = () if state is None else _IN_STATE if state.nested else _IN_STATE[:2]
    return {f"{constant(_state_of)}({{}}).{path}": operator.attrgetter(path)(state) for path in paths}


def _weight_of(module: Any) -> Any:
    """`module.weight`, read more quickly than by `nn.Module.__getattr__`. In backward FSDP1 holds it in `__dict__`."""
    weight = module._parameters.get("weight")
    return module.__dict__.get("weight") if weight is None else weight


def _state_of(module: Any) -> Any:
    """The weight's `quant_state`, or else the module's, as when FSDP has replaced the weight by a plain parameter."""
    state = getattr(_weight_of(module), "quant_state", None)
    return getattr(module, "quant_state", None) if state is None else state


def _quantisation(module: Any) -> Quantisation | str:
    """The layer's quantisation settings, or the reason why bitsandbytes must run it."""
    weight, state, bias = _weight_of(module), _state_of(module), module._parameters.get("bias")
    if weight is None or state is None or len(state.shape) != 2 or getattr(state, "packing_format_for_cpu", False):
        return QUANTISED
    # The bytes may be stored as any dtype, since FSDP shards only floats.
    if weight.shape[1:] != (1,) or weight.nbytes != ceil_div(state.shape[0] * state.shape[1], 2):
        return "has 4-bit weights that were sharded or cast"
    dtype = module.compute_dtype if module.compute_type_is_set else None
    if dtype is None or (bias is not None and bias.requires_grad and bias.dtype != dtype):
        return "has a compute dtype, or a trained bias, that bitsandbytes sets when it is called"
    nested_block = state.state2.blocksize if state.nested else None
    return Quantisation(tuple(state.shape), state.quant_type, state.blocksize, nested_block, state.dtype, dtype)
