"""Reads the linear layers of Liger's MLP classes, so that one op can take the place of their calls."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from tigon.ops.linear.lora.adapters import Lora
from tigon.ops.linear.operands import tensors_of
from tigon.ops.linear.reference import Projection
from tigon.patching import (
    applied_adapters,
    has_global_hooks,
    interference,
    is_dense,
    is_lora,
    is_plain_linear,
    must_be_called,
)
from tigon.runtime.precision import matmul_dtype


def projections_of(layers: Sequence[nn.Module], x: Any) -> list[Projection] | None:
    """The layers' weights and LoRA adapters; or None if a layer must be called, as one with a hook must."""
    if type(x) is not Tensor or not x.is_floating_point() or x.ndim == 0 or has_global_hooks() or interference():
        return None
    found = []
    for layer in layers:
        if (seen := _lora(layer) if is_lora(layer) else _linear(layer)) is None or seen.weight.device != x.device:
            return None
        if any(matmul_dtype(tensor) != matmul_dtype(x) for tensor in tensors_of(seen)):
            return None
        found.append(seen)
    return found


def _linear(layer: Any) -> Projection | None:
    if type(layer) is not nn.Linear or must_be_called(layer) or not is_plain_linear(nn.Linear):
        return None
    weight, bias = layer.weight, layer.bias
    return Projection(weight, bias) if is_dense(weight) and (bias is None or is_dense(bias)) else None


def _lora(layer: Any) -> Projection | None:
    base, names = _linear(layer.base_layer), applied_adapters(layer)
    if base is None or names is None or len(names) > 1 or must_be_called(layer):
        return None
    if not names:
        return base
    (name,) = names
    a, b, dropout = _linear(layer.lora_A[name]), _linear(layer.lora_B[name]), layer.lora_dropout[name]
    is_idle = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not (dropout.training and dropout.p))
    if a is None or b is None or a.bias is not None or b.bias is not None or not is_idle or must_be_called(dropout):
        return None
    scale = layer.scaling[name]
    return base._replace(adapters=(Lora(a.weight, b.weight, scale),)) if isinstance(scale, (int, float)) else None
