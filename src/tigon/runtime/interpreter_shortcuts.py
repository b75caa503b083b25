"""Makes Triton's interpreter several times faster, with the same results.

It spends most of its time checking types and building them, for every value of every program. Here Triton does that
once for each combination of operand types, and raises its usual errors. Later operations reuse the type that it found,
and go straight to NumPy.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_semantic = interpreter.interpreter_semantic
_numpy_dtype = interpreter._get_np_dtype
# In the order of promotion. NumPy computes in these as a GPU does; any other type takes Triton's own code.
_PLAIN = ("int1", "int32", "int64", "fp32")
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": lambda x, y, order: np.floor_divide(x - np.fmod(x, y), y, order=order),  # towards zero, as in C
    "mod": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}


def add_shortcuts() -> None:
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # it would discard these checks
    _patch_the_language_once()
    _remember_types()
    _remember_constants()
    _shorten_broadcasts()
    _shorten_indexing()
    _shorten_casts()
    for name, function in (_ARITHMETIC | _COMPARISONS).items():
        _shorten_operator(f"__{name}__", function, reflected=False)
        if name in _ARITHMETIC:
            _shorten_operator(f"__r{name}__", function, reflected=True)


def _patch_the_language_once() -> None:
    """Triton patches it at each launch and each nested call. A process that interprets has no use for the original."""
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function: Any) -> Any:
        if function.__module__ not in patched:  # what it patches depends on the module's imports
            patch(function)
            patched.add(function.__module__)
        return interpreter._LangPatchScope()  # which has nothing to restore

    def patch_builtin(owner: Any, name: str, member: Any, builder: Any, scope: Any) -> None:
        def builtin(*args: Any, **kwargs: Any) -> Any:
            kwargs["_semantic"] = _semantic
            return member(*args, **kwargs)

        scope.set_attr(owner, name, builtin)

    interpreter._patch_lang, interpreter._patch_attr = patch_once, patch_builtin
    interpreter.InterpretedFunction.__call__ = _call_nested


def _call_nested(self: Any, *args: Any, **kwargs: Any) -> Any:
    interpreter._patch_lang(self.fn)
    return self.rewrite()(*args, **kwargs)


def _remember_types() -> None:
    make_block, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    blocks: dict[tuple[Any, ...], dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    numpy_dtypes: dict[str, np.dtype] = {}

    def quick_block(self: Any, element: Any, shape: Any) -> None:
        if (key := (element.name, *[getattr(size, "value", size) for size in shape])) not in blocks:
            make_block(self, element, shape)
            blocks[key] = dict(vars(self))
        self.__dict__ = blocks[key].copy()

    def quick_tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        self.__dict__ = tensors[type.name].copy()
        self.handle = handle

    def quick_numpy_dtype(dtype: Any) -> np.dtype:
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = _numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = quick_block, quick_tensor, quick_numpy_dtype


def _remember_constants() -> None:
    usual = interpreter.TritonSemantic.scalar_constant
    remembered = functools.lru_cache(4096, typed=True)(functools.partial(usual, _semantic))

    def constant(self: Any, value: Any, dtype: Any) -> Any:
        is_simple = type(value) in (int, float) and type(dtype) is tl.dtype
        return remembered(value, dtype) if is_simple else usual(self, value, dtype)

    interpreter.TritonSemantic.scalar_constant = constant


def _maker_like(example: Any) -> Callable[[np.ndarray], Any]:
    """Returns a function that wraps an array as a tensor of the example's type."""
    fields, dtype, new = vars(example) | {"handle": None}, example.handle.dtype, object.__new__
    tensor_class, handle_class = tl.tensor, interpreter.TensorHandle

    def make(data: np.ndarray) -> Any:
        tensor, handle = new(tensor_class), new(handle_class)
        handle.data, handle.dtype, handle.attr = data, dtype, {}
        tensor.__dict__ = fields.copy()
        tensor.handle = handle
        return tensor

    return make


@functools.lru_cache(4096, typed=True)
def _constant(number: float) -> Any:
    return _semantic.to_tensor(number)


def _shorten_operator(name: str, function: Callable[..., Any], reflected: bool) -> None:
    usual, tensor_class = getattr(tl.tensor, name), tl.tensor
    shortcuts: dict[tuple[str, str, bool], Callable[..., Any] | None] = {}

    def operate(self: Any, other: Any, _semantic: Any = _semantic) -> Any:
        operand = other.value if type(other) is tl.constexpr else other
        if is_number := type(operand) in (int, float):
            operand = _constant(operand)
        elif type(operand) is not tensor_class:
            return usual(self, other, _semantic=_semantic)
        key = self.type.name, operand.type.name, is_number  # a number is promoted by other rules than a tensor
        left, right = (operand, self) if reflected else (self, operand)
        if key not in shortcuts:
            shortcuts[key] = _operator_shortcut(function, left, right, usual(self, other, _semantic=_semantic))
        if shortcut := shortcuts[key]:
            return shortcut(left.handle.data, right.handle.data)
        return usual(self, other, _semantic=_semantic)

    setattr(tl.tensor, name, operate)


def _operator_shortcut(function: Callable[..., Any], left: Any, right: Any, result: Any) -> Callable[..., Any] | None:
    """Returns a function of two arrays that does what Triton did to `left` and `right`, or None if there is none."""
    make, names = _maker_like(result), (left.dtype.name, right.dtype.name)
    if left.dtype.is_ptr() and function is np.add and names[1] in _PLAIN:
        size = max(1, left.dtype.element_ty.primitive_bitwidth // 8)
        return lambda addresses, offsets: make(np.add(addresses, size * offsets.astype(np.uint64), order="C"))
    if not all(name in _PLAIN for name in names):
        return None
    wider = max(left.dtype, right.dtype, key=lambda dtype: _PLAIN.index(dtype.name))
    common = _numpy_dtype(wider if function in _COMPARISONS.values() else result.dtype)
    return lambda x, y: make(function(x.astype(common, copy=False), y.astype(common, copy=False), order="C"))


def _shorten_broadcasts() -> None:
    usual = interpreter.TritonSemantic.broadcast_impl_value
    shortcuts: dict[tuple[str, str], list[Callable[[Any], Any]]] = {}

    def broadcast(self: Any, left: Any, right: Any) -> Any:
        if (key := (left.type.name, right.type.name)) not in shortcuts:
            shortcuts[key] = list(map(_broadcast_shortcut, (left, right), usual(self, left, right)))
        widen_left, widen_right = shortcuts[key]
        return widen_left(left), widen_right(right)

    interpreter.TritonSemantic.broadcast_impl_value = broadcast


def _broadcast_shortcut(before: Any, after: Any) -> Callable[[Any], Any]:
    if after is before:
        return lambda x: x
    make, shape, dtype = _maker_like(after), after.handle.data.shape, _numpy_dtype(after.dtype)

    def widen(x: Any) -> Any:
        data = np.empty(shape, dtype)
        data[...] = x.handle.data
        return make(data)

    return widen


def _shorten_indexing() -> None:
    """A tensor's index can only add axes, as `x[:, None]` does."""
    usual, shortcuts = tl.tensor.__getitem__, {}

    def index(self: Any, slices: Any, _semantic: Any = _semantic) -> Any:
        if (key := (self.type.name, repr(slices))) not in shortcuts:
            result = usual(self, slices, _semantic=_semantic)
            shortcuts[key] = _maker_like(result), result.handle.data.shape
        make, shape = shortcuts[key]
        return make(self.handle.data.reshape(shape))

    tl.tensor.__getitem__ = index


def _shorten_casts() -> None:
    usual, builder = interpreter.TritonSemantic.cast, interpreter.interpreter_builder
    direct, makers = ("int32", "int64", "fp32"), {}

    def cast(self: Any, x: Any, dtype: Any, fp_downcast_rounding: Any = None) -> Any:
        source, target = x.dtype.name, dtype.scalar.name
        if source == target:
            return x
        is_direct = (source in _PLAIN and target in direct) or {source, target} in ({"fp32", "bf16"}, {"fp32", "fp16"})
        if fp_downcast_rounding is not None or not is_direct:
            return usual(self, x, dtype, fp_downcast_rounding)
        if (key := (x.type.name, target)) not in makers:
            makers[key] = _maker_like(usual(self, x, dtype))
        return makers[key](builder.cast_impl(x.handle, dtype).data)

    interpreter.TritonSemantic.cast = cast
