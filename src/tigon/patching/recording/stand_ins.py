"""The objects that recorded code gets in place of real ones. Each passes whatever is done to it on to the recorder."""

import operator
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from tigon.patching.guards import Unrecognised
from tigon.patching.recording.graph import Effect, Source, Value, Varies

_BINARY = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_UNARY = "neg", "pos", "abs", "invert"


def _refuse_writes(*_: Any) -> NoReturn:
    raise Unrecognised("its forward changes its attributes, or other state")


class Held(NamedTuple):
    recorder: Any
    real: Any
    source: Source


class StandIn:
    """Stands in for a module, a config, a function, a class or a Python module. Each read becomes a guard."""

    def __init__(self, recorder: Any, real: Any, source: Source) -> None:
        object.__setattr__(self, "held", Held(recorder, real, source))

    def __getattribute__(self, name: str) -> Any:
        return held(self).recorder.attribute(self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return held(self).recorder.call(self, args, kwargs)

    def __bool__(self) -> bool:
        cls = type(held(self).real)
        return bool(self.__bool__() if hasattr(cls, "__bool__") else self.__len__() if hasattr(cls, "__len__") else 1)

    def __eq__(self, other: object) -> bool:
        if type(held(self).real).__eq__ is not object.__eq__ and not callable(held(self).real):
            raise Unrecognised("it compares objects that may change")
        return self is other

    __hash__ = object.__hash__
    __setattr__ = __delattr__ = __setitem__ = __delitem__ = _refuse_writes


for _name in ("__getitem__", "__len__", "__iter__", "__contains__"):  # Python looks these up on the class
    setattr(StandIn, _name, lambda self, *args, name=_name: getattr(self, name)(*args))


def held(stand_in: StandIn) -> Held:
    """What a stand-in stands for. A plain attribute read would be recorded."""
    return object.__getattribute__(stand_in, "held")


class LayerIndex:
    """Stands in for `layer_idx`, and is guarded only if its value is used. Layers that only pass it on share a plan."""

    def __init__(self, recorder: Any, real: int, source: Source) -> None:
        self.held = Held(recorder, real, source)

    def __index__(self) -> int:
        return self.held.recorder.constant(self.held.real, self.held.source)


for _name in (
    *_BINARY[:7],
    *[f"r{name}" for name in _BINARY[:7]],
    *_COMPARISONS,
    "neg",
    "bool",
    "hash",
    "str",
    "format",
):
    setattr(LayerIndex, f"__{_name}__", lambda self, *args, name=_name: getattr(int(self), f"__{name}__")(*args))


class Proxy:
    """Stands in for a tensor, or anything else that only a real call has. Each operation on it becomes a node."""

    def __init__(self, recorder: Any, value: Value) -> None:
        vars(self).update(recorder=recorder, value=value)

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__"):
            return object.__getattribute__(self, name)
        is_method = callable(getattr(Tensor, name, None)) and name not in ("values", "indices")  # as of `max`
        if is_method and (name != "type" or value_of(self).varies is Varies.DATA):
            return lambda *args, **kwargs: _recorder(self).method(self, name, args, kwargs)
        return _recorder(self).read(self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _recorder(self).call_later(self, args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        return _recorder(self).item(self, index)

    def __setitem__(self, index: Any, item: Any) -> None:
        _recorder(self).operate(operator.setitem, self, index, item, effect=Effect.UNKNOWN)

    def __contains__(self, item: Any) -> bool:
        return bool(_recorder(self).operate(operator.contains, self, item))

    def __iter__(self) -> Any:
        return _recorder(self).unpack(self)

    def __bool__(self) -> bool:
        return _recorder(self).branch(value_of(self))

    def __index__(self) -> int:
        return _recorder(self).number(value_of(self))

    def __format__(self, spec: str) -> str:
        return _recorder(self).text(value_of(self))

    def __str__(self) -> str:
        return format(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Records a call by Tigon's own code, which uses PyTorch's real functions and not stand-ins for them."""
        recorder = _recorder(next(x for x in args if type(x) is Proxy))
        return recorder.call(recorder.shared(func), args, kwargs or {})

    def __enter__(self) -> NoReturn:
        raise Unrecognised("it enters a context, such as a change of grad mode or autocast")

    __exit__ = __enter__
    __repr__ = __str__
    __hash__ = object.__hash__
    __setattr__ = __delattr__ = _refuse_writes


def _operator(name: str, reflected: bool = False, effect: Effect | None = None) -> Any:
    function = getattr(operator, f"__{name}__")
    return lambda *args: _recorder(args[0]).operate(function, *(args[::-1] if reflected else args), effect=effect)


for _name in (*_BINARY, *_COMPARISONS, *_UNARY):
    setattr(Proxy, f"__{_name}__", _operator(_name))
for _name in _BINARY:
    setattr(Proxy, f"__r{_name}__", _operator(_name, reflected=True))
    setattr(Proxy, f"__i{_name}__", _operator(f"i{_name}", effect=Effect.UNKNOWN))


def value_of(proxy: Proxy) -> Value:
    return vars(proxy)["value"]


def _recorder(proxy: Proxy) -> Any:
    return vars(proxy)["recorder"]


class Shape(tuple[Any, ...]):
    """Stands in for the `torch.Size` of a tensor whose rank is known."""

    def __getitem__(self, index: Any) -> Any:
        return Shape(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)

    def numel(self) -> Any:
        return self[0] * self[1:].numel() if self else 1
