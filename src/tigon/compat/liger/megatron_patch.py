"""Puts Tigon's norm, cross entropy and SwiGLU into Megatron-Core, for the whole process."""

import functools
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from tigon.compat.liger.megatron_modules import LigerMegatronCrossEntropy, LigerMegatronRMSNorm
from tigon.ops.gated.op import swiglu

__all__ = ["apply_liger_kernel_to_megatron"]

_originals: dict[Callable[..., Any], Callable[..., Any]] = {}  # Megatron's function, by the one in its place


def apply_liger_kernel_to_megatron(rms_norm: bool = True, cross_entropy: bool = False, swiglu: bool = False) -> None:
    """Patches Megatron-Core, but not Transformer Engine. Call it before building a model; a second call adds to it."""
    if find_spec("megatron") is None or find_spec("megatron.core") is None:
        raise ImportError("apply_liger_kernel_to_megatron needs Megatron-Core: pip install megatron-core")
    import_module("megatron.core.models.gpt")
    if rms_norm:
        _patch_norms()
    if cross_entropy:
        _replace("tensor_parallel", "vocab_parallel_cross_entropy", _cross_entropy)
        _replace("fusions.fused_cross_entropy", "fused_vocab_parallel_cross_entropy", _cross_entropy)
    if swiglu:
        _replace("fusions.fused_bias_swiglu", "bias_swiglu_impl", _swiglu)


def stop() -> None:
    """Gives Megatron its own code back. Models keep the norms that they were built with."""
    if _originals and (builder := _norm_builder()).__new__ in _originals:
        builder.__new__ = _originals[builder.__new__]
    while _originals:
        _rebind(*_originals.popitem())


def _norm_builder() -> Any:
    """Without Transformer Engine, every spec's RMS norms come from this class, and so does the final one."""
    return import_module("megatron.core.transformer.torch_norm").WrappedTorchNorm


def _patch_norms() -> None:
    builder = _norm_builder()
    if (original := builder.__new__) in _originals:
        return

    @functools.wraps(original)
    def build(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        if config.normalization != "RMSNorm" or getattr(config, "batch_invariant_mode", False):
            return original(cls, config, *args, **kwargs)
        return LigerMegatronRMSNorm(config, *args, **kwargs)

    builder.__new__, _originals[build] = build, original


def _cross_entropy(
    vocab_parallel_logits: Tensor, target: Tensor, label_smoothing: float = 0.0, tp_group: Any = None
) -> Tensor:
    if tp_group is None:
        tp_group = import_module("megatron.core.parallel_state").get_tensor_model_parallel_group()
    return LigerMegatronCrossEntropy(label_smoothing=label_smoothing)(vocab_parallel_logits, target, tp_group)


def _swiglu(input: Tensor) -> Tensor:
    return swiglu(input)


def _replace(path: str, name: str, ours: Callable[..., Tensor]) -> None:
    """Replaces a function of Megatron's by `ours`. A call that sets an argument that `ours` lacks runs the original."""
    if (original := getattr(import_module(f"megatron.core.{path}"), name)) in _originals:
        return
    signature, served = inspect.signature(original), inspect.signature(ours).parameters

    @functools.wraps(original)
    def chosen(*args: Any, **kwargs: Any) -> Tensor:
        given = signature.bind(*args, **kwargs).arguments
        given = {key: value for key, value in given.items() if value is not None and value is not False}
        return ours(**given) if given.keys() <= served.keys() and not _batch_invariant() else original(*args, **kwargs)

    _originals[chosen] = original
    _rebind(original, chosen)


def _batch_invariant() -> bool:
    """Whether Megatron is in the mode where it must match its inference engine bit for bit."""
    module = sys.modules.get("megatron.core.transformer.custom_layers.batch_invariant_kernels")
    return module is not None and module.is_batch_invariant_mode_enabled()


def _rebind(old: object, new: object) -> None:
    """Replaces `old` in every module of Megatron's that has imported it, under any name."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("megatron."):
            names = getattr(module, "__dict__", {})
            names.update({name: new for name, value in names.items() if value is old})
