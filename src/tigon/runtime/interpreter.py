"""Makes Triton's interpreter round bf16 as a GPU does, and spares it some repeated work.

Left alone it truncates on casts, and does bf16 arithmetic on the raw bits. This is the only place that touches its
private API.
"""

import dataclasses
import functools
import warnings
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


@functools.cache
def mend_interpreter() -> None:
    _mend_arithmetic()
    _skip_repeated_work()


def _mend_arithmetic() -> None:
    builder = interpreter.InterpreterBuilder
    cast, convert, binary, unary = builder.cast_impl, builder.create_fp_to_fp, builder.binary_op, builder.unary_op
    dot, patch_tensor = builder.create_dot, interpreter._patch_lang_tensor

    def mended_cast(self: Any, source: Any, dtype: Any) -> Any:
        return _narrow(_widen(source).data) if dtype.scalar == tl.bfloat16 else cast(self, _widen(source), dtype)

    def mended_convert(self: Any, source: Any, dtype: Any, rounding: Any) -> Any:
        truncates = rounding == interpreter._ir.ROUNDING_MODE.RTZ
        return convert(self, source, dtype, rounding) if truncates else mended_cast(self, source, dtype)

    def mended_binary(self: Any, left: Any, right: Any, operation: Any) -> Any:
        return _like(left, binary(self, _widen(left), _widen(right), operation))

    def mended_unary(self: Any, operand: Any, operation: Any) -> Any:
        return _like(operand, unary(self, _widen(operand), operation))

    def mended_patch_tensor(tensor: Any, scope: Any) -> None:
        # NumPy 2.4 refuses int() of a one-element array, which Triton 3.6 uses for a loop's run-time bound.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.cast_impl, builder.create_fp_to_fp = mended_cast, mended_convert
    builder.binary_op, builder.unary_op = mended_binary, mended_unary
    builder.create_dot = lambda self, left, right, *rest: dot(self, _widen(left), _widen(right), *rest)
    builder.get_bf16 = lambda self, value: _narrow([value])
    interpreter._patch_lang_tensor = mended_patch_tensor


def _skip_repeated_work() -> None:
    """Half its time goes to patching the language anew at each nested call, and to overflow checks that it discards."""
    function, builder = interpreter.InterpretedFunction, interpreter.interpreter_builder
    launch, call = function.run, function.__call__
    patched_modules: set[str] = set()

    def fresh_launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        patched_modules.clear()
        # A GPU makes infinities and NaN in silence, often in lanes that are masked off afterwards.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return launch(self, *args, **kwargs)

    def quick_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.fn.__module__ in patched_modules:
            return self.rewrite()(*args, **kwargs)
        patched_modules.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    function.run, function.__call__ = fresh_launch, quick_call
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _is_bf16(handle: Any) -> bool:
    return handle.dtype.scalar == tl.bfloat16


def _widen(handle: Any) -> Any:
    if not _is_bf16(handle):
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(values: Any) -> Any:
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _like(operand: Any, result: Any) -> Any:
    if not _is_bf16(operand):
        return result
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else _narrow(result.data)
