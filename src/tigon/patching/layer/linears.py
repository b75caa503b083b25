"""Recognises a linear layer that is more than `F.linear`: one under PEFT's LoRA, or with a 4-bit weight.

It gets the recorder's stand-ins, so all that it reads becomes a guard.
"""

import sys
from typing import Any

from torch import Tensor, nn

from tigon.ops.linear.operands import Parts
from tigon.patching import adapters, four_bit
from tigon.patching.guards import HOOKED, Unrecognised, class_of, is_original
from tigon.patching.layer.leaves import DropoutLeaf, LinearLeaf
from tigon.patching.recording.graph import Value
from tigon.patching.recording.stand_ins import Proxy, held, value_of

NOT_PLAIN = "is not a plain nn.Linear"
_VARIANT = "has a variant of LoRA other than DoRA"
_QUANTISERS = "bitsandbytes", "torchao"


def leaf_of(recorder: Any, layer: Any, x: Proxy) -> LinearLeaf | None:
    """The leaf for a LoRA or 4-bit layer that is called on `x`, or None for any other layer. No node is recorded."""
    if "lora_A" in (module := held(layer).real)._modules:
        for name in ("forward", "_cast_input_dtype"):  # a refusal holds only as long as these, too
            getattr(recorder.shared(class_of(module)), name, None)
    if adapters.is_lora(module):
        return _lora(recorder, layer, x)
    return _four_bit(recorder, layer) if four_bit.is_four_bit(module) else None


def require_plain(module: Any) -> None:
    """Raises `Unrecognised`, with the most specific reason, unless the module is an unquantised `nn.Linear`."""
    if isinstance(module, nn.Linear) and not type(module).__module__.startswith(_QUANTISERS):
        return
    base = module._modules.get("base_layer", module)
    if "_fsdp_wrapped_module" in base._modules:
        raise Unrecognised(HOOKED)
    is_dense = not type(base).__module__.startswith(_QUANTISERS) and adapters.is_dense(getattr(base, "weight", None))
    if not (is_dense or four_bit.is_four_bit(base)):
        raise Unrecognised(four_bit.QUANTISED)
    raise Unrecognised(NOT_PLAIN if base is module else "has an adapter other than PEFT's own LoRA")


def _four_bit(recorder: Any, layer: Any) -> LinearLeaf:
    _, module, source = held(layer)
    quantisation, found = four_bit.recognise(module, recorder.guards, source.guard)
    tensors = [Value(Tensor, expression=text.format(source.replay), weight=x) for text, x in found.items()]
    tensors += [] if layer.bias is None else [_parameter(layer.bias)]
    return LinearLeaf(Parts(bias=len(tensors) > len(found), quantisation=quantisation), tuple(tensors))


def _lora(recorder: Any, layer: Any, x: Proxy) -> LinearLeaf:
    """The leaf for PEFT's LoRA layer. Casts are not recorded, since the fused step makes the same ones as PEFT."""
    if (names := adapters.applied_adapters(layer, with_variants=True)) is None:
        raise Unrecognised("has adapters that must be unmerged, or that do not cast their input")
    parts, tensors, *_ = _linear(recorder, layer.base_layer, x, may_be_packed=True)
    for name in names:
        drops = name not in layer.lora_variant or layer.training  # or else DoRA does not call its dropout
        rate = _dropout_rate(recorder, layer.lora_dropout[name], x) if drops else 0.0
        a, b = _linear(recorder, layer.lora_A[name], x), _linear(recorder, layer.lora_B[name], x)
        if a.parts.bias or b.parts.bias or type(layer.scaling[name]) not in (int, float):
            raise Unrecognised("has lora_bias, or a scale that is not a number")
        parts, tensors = parts._replace(dropouts=(*parts.dropouts, rate)), (*tensors, *a.tensors, *b.tensors)
    for name in names:
        if name in layer.lora_variant:
            tensors = (*tensors, _magnitude(recorder, layer, name))
            if len(names) > 1:
                raise Unrecognised("has DoRA with another active adapter")
            parts = parts._replace(magnitude=True)
    return LinearLeaf(parts, tensors, tuple([layer.scaling[name] for name in names]))


def _magnitude(recorder: Any, layer: Any, name: str) -> Value:
    if not is_original(held(layer.lora_variant[name].forward).real, adapters.DORA_FORWARD):
        raise Unrecognised(_VARIANT)
    _, module, source = held(dora := layer.lora_magnitude_vector[name])
    if reason := recorder.why_called(module, source):
        raise Unrecognised(reason)
    for method in adapters.DORA_METHODS:
        recorder.guards.require(f"({method!r} in {source.guard}.__dict__) is {method in vars(module)}")
        member = recorder.guards.require_member(class_of(module), method)
        if method in vars(module) or not is_original(member, adapters.DORA_HOME):
            raise Unrecognised(_VARIANT)
    if dora.fan_in_fan_out:
        raise Unrecognised(_VARIANT)
    if getattr(recorder.shared(sys.modules[adapters.DORA_HOME]), adapters.DORA_CACHING, False) and not dora.training:
        raise Unrecognised("has DoRA, whose norms PEFT caches")
    return _parameter(dora.weight)


def _parameter(x: Any) -> Value:
    if type(x) is not Proxy or value_of(x).weight is None:  # parametrized
        raise Unrecognised(NOT_PLAIN)
    return value_of(x)


def _linear(recorder: Any, module: Any, x: Proxy, may_be_packed: bool = False) -> LinearLeaf:
    leaf = _only_call(recorder, module, x, LinearLeaf, NOT_PLAIN)
    if leaf is None or leaf.parts.dropouts or (leaf.parts.packed and not may_be_packed):
        raise Unrecognised(NOT_PLAIN)
    return leaf


def _dropout_rate(recorder: Any, module: Any, x: Proxy) -> float:
    if (leaf := _only_call(recorder, module, x, DropoutLeaf, reason := "has a dropout of its own")) is None:
        return 0.0
    if type(leaf.rate) is not float or not 0 < leaf.rate < 1:
        raise Unrecognised(reason)
    return leaf.rate


def _only_call(recorder: Any, module: Any, x: Proxy, kind: type, otherwise: str) -> Any:
    """Runs the module on `x`, and returns the leaf of the one call that it makes, which must be of this `kind`.

    Returns None if the module returns `x` itself, and raises `Unrecognised` if it does anything else.
    """
    first, y = len(recorder.nodes), module(x)
    nodes, recorder.nodes[first:] = recorder.nodes[first:], []
    if y is x and not nodes:
        return None
    if [type(node.leaf) for node in nodes] == [kind] and type(y) is Proxy:
        (node,) = nodes
        if node.inputs[0] is value_of(x) and node.results == [value_of(y)]:
            return node.leaf
    reason = recorder.reasons.get(held(module).source.name or "")
    raise Unrecognised(otherwise if reason in (None, NOT_PLAIN) else reason)
