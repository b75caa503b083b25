"""Makes Triton's interpreter round bf16 and fp8 as a GPU does.

Left alone it truncates on casts, loses fp8's carries and subnormals, does bf16 arithmetic on the raw bits, and
mistypes comparisons. Only this module and `interpreter_shortcuts.py` touch its private API.
"""

import functools
import warnings
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tigon.runtime.interpreter_shortcuts import add_shortcuts

# NumPy has none of these, so the interpreter holds their bits as integers.
_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e4b8": torch.float8_e4m3fnuz}


def mend_interpreter() -> None:
    if hasattr(interpreter, "mended_by_tigon"):  # `tigon bench` may load a second copy of this package
        return
    interpreter.mended_by_tigon = True
    _mend_arithmetic()
    _silence_warnings()
    add_shortcuts()


def _mend_arithmetic() -> None:
    builder = interpreter.InterpreterBuilder
    cast, convert, binary, unary = builder.cast_impl, builder.create_fp_to_fp, builder.binary_op, builder.unary_op
    dot, patch_tensor, patch_core = builder.create_dot, interpreter._patch_lang_tensor, interpreter._patch_lang_core

    def mended_cast(self: Any, source: Any, dtype: Any) -> Any:
        wide = _widen(source)
        return _narrow(wide.data, dtype.scalar) if dtype.scalar.name in _NARROW else cast(self, wide, dtype)

    def mended_convert(self: Any, source: Any, dtype: Any, rounding: Any) -> Any:
        mended = source.dtype.scalar.name in _NARROW or dtype.scalar.name in _NARROW
        if mended and rounding != interpreter._ir.ROUNDING_MODE.RTZ:
            return mended_cast(self, source, dtype)
        return convert(self, source, dtype, rounding)

    def mended_binary(self: Any, left: Any, right: Any, operation: Any) -> Any:
        return _like(left, binary(self, _widen(left), _widen(right), operation))

    def mended_unary(self: Any, operand: Any, operation: Any) -> Any:
        return _like(operand, unary(self, _widen(operand), operation))

    def mended_patch_tensor(tensor: Any, scope: Any) -> None:
        # NumPy 2.4 refuses int() of a one-element array, which Triton 3.6 uses for a loop's run-time bound.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def mended_patch_core(language: Any, scope: Any) -> None:
        # Triton 3.6 forgets AMD's fp8 here.
        patch_core(language, scope)
        to_ir = language.dtype.to_ir
        scope.set_attr(language.dtype, "to_ir", lambda self, at: self if self.name == "fp8e4b8" else to_ir(self, at))

    builder.cast_impl, builder.create_fp_to_fp = mended_cast, mended_convert
    builder.binary_op, builder.unary_op = mended_binary, mended_unary
    builder.create_dot = lambda self, left, right, *rest: dot(self, _widen(left), _widen(right), *rest)
    builder.get_bf16 = lambda self, value: _narrow([value], tl.bfloat16)
    interpreter._patch_lang_tensor, interpreter._patch_lang_core = mended_patch_tensor, mended_patch_core


def _silence_warnings() -> None:
    """A GPU makes infinities and NaN in silence, often in lanes that are masked off afterwards."""
    launch = interpreter.InterpretedFunction.run

    def silent_launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return launch(self, *args, **kwargs)

    interpreter.InterpretedFunction.run = silent_launch


def _widen(handle: Any) -> Any:
    name = handle.dtype.scalar.name
    if name not in _NARROW:
        return handle
    if name == "bf16":
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return interpreter.TensorHandle(_every_value(_NARROW[name])[handle.data], tl.float32)


@functools.cache
def _every_value(fp8: torch.dtype) -> np.ndarray:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(fp8).float().numpy()


def _narrow(values: Any, dtype: Any) -> Any:
    target, wide = _NARROW[dtype.name], torch.from_numpy(np.array(values, dtype=np.float32))
    if target == torch.bfloat16:
        return interpreter.TensorHandle(wide.bfloat16().view(torch.uint16).numpy(), dtype)
    largest = torch.finfo(target).max  # a GPU saturates, where PyTorch may give NaN
    return interpreter.TensorHandle(wide.clamp(-largest, largest).to(target).view(torch.uint8).numpy(), dtype)


def _like(operand: Any, result: Any) -> Any:
    # Triton gives a comparison its operands' type, so a broadcast scalar one would become a mask of numbers.
    if result.data.dtype == bool:
        return interpreter.TensorHandle(result.data, tl.int1)
    return _narrow(result.data, operand.dtype.scalar) if operand.dtype.scalar.name in _NARROW else result
