"""Turns what recorded code does to its tensors into nodes, and refuses what a list of nodes cannot repeat."""

import contextlib
import functools
import operator
import re
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from tigon.patching.guards import Guards, Unrecognised
from tigon.patching.recording import bytecode
from tigon.patching.recording.graph import Effect, Node, Source, Value, Varies
from tigon.patching.recording.objects import Objects, is_constant
from tigon.patching.recording.scope import Scope
from tigon.patching.recording.stand_ins import LayerIndex, Proxy, Shape, StandIn, held, value_of

BRANCHES_ON = dict(zip(Varies, ("a dtype or a device", "a shape", "a shape", "a value"), strict=True))
_DEVICE_READS = frozenset({"dtype", "device", "is_cuda", "is_cpu", "is_meta", "type"})
_KEEP_AXES = frozenset({"to", "float", "type_as", "contiguous", "clone", "dropout"})
_SPLITS = "split", "chunk", torch.split, torch.chunk
_SWITCHES_MODE = re.compile(r"_?set_|manual_seed")
_TENSOR_HOOKS = re.compile(r"register_\w*hook|retain_grad")


class Recorder(Objects):
    """Appends a node to `nodes` for each operation on a `Proxy`."""

    def __init__(self, module: nn.Module, guards: Guards, ahead: bool = False) -> None:
        super().__init__(module, guards, ahead)
        self.nodes: list[Node] = []
        self.caller = ""
        self.refusal: str | None = None  # raised later, since an exception in a trace function switches tracing off

    def tensor(self, rank: int | None, expression: str | None = None) -> Proxy:
        value = Value(Tensor, expression=expression)
        if rank is not None:
            _set_rank(value, rank)
        return Proxy(self, value)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Refuses code that applies `is` to a result. A proxy cannot intercept `is`, so this uses `sys.settrace`."""

        def on_line(frame: FrameType, event: str, _: object) -> Any:
            for test in bytecode.identity_tests(frame.f_code) if event == "line" else ():
                if test.line == frame.f_lineno:
                    for value in _values_held([frame.f_locals.get(name) for name in test.names]):
                        self._check_identity(value, test)
            return on_line

        before = sys.gettrace()
        sys.settrace(lambda frame, *_: on_line if type(frame.f_globals) is Scope else None)
        try:
            yield
        finally:
            sys.settrace(before)
        self.check()

    def check(self) -> None:
        self.check_copies()
        if self.refusal is not None:
            raise Unrecognised(self.refusal)

    def _check_identity(self, value: Value, test: bytecode.IdentityTest) -> None:
        if value.known is None or not test.with_none:
            self.refusal = "it branches on whether a result is None, or is another"

    def emit(
        self, callee: Any, args: Any, kwargs: dict[str, Any], effect: Effect, known: type | None = object,
        varies: Varies | None = None,
    ) -> Proxy:  # fmt: skip
        """Appends a node for the call, and returns the proxy for its result, whose type is `known`."""
        node = Node(self.plain(callee), self.plain(tuple(args)), self.plain(kwargs), [], effect, self.caller)
        value = Value(known, max((x.varies for x in node.inputs), default=Varies.DTYPE) if varies is None else varies)
        value.node, node.results = node, [value]
        for frame in _recorded_frames():
            for test in bytecode.identity_tests(frame.f_code):
                if frame.f_lasti in test.offsets:
                    self._check_identity(value, test)
        self.nodes.append(node)
        return Proxy(self, value)

    def plain(self, x: Any) -> Any:
        """`x` as a node stores it: with a `Value` for each proxy, and a `Source` for each stand-in."""
        if type(x) is Proxy:
            return value_of(x)
        if type(x) is StandIn or type(x) is LayerIndex:
            return held(x).source  # type: ignore[arg-type]
        if id(x) in self.copies:
            return self.copies[id(x)][2]
        if type(x) in (tuple, Shape, list):
            return (list if type(x) is list else tuple)(map(self.plain, x))
        if type(x) is dict and all(map(is_constant, x)):
            return {key: self.plain(item) for key, item in x.items()}
        if type(x) is slice:
            return slice(*self.plain((x.start, x.stop, x.step)))
        is_real = type(x) in (type, BuiltinFunctionType) or (type(x) is FunctionType and type(x.__globals__) is dict)
        if is_constant(x) or (is_real and "<locals>" not in x.__qualname__) or type(x) is Source:
            return x
        raise Unrecognised("it hands on a function or an object that it has made")

    def read(self, proxy: Proxy, name: str) -> Any:
        """Records the reading of a proxy's attribute."""
        value = value_of(proxy)
        if value.axes is not None and name in ("shape", "ndim"):
            return Shape(map(self._size, value.axes)) if name == "shape" else len(value.axes)
        if name in _DEVICE_READS:
            return self.emit(getattr, (proxy, name), {}, Effect.NONE, varies=Varies.DTYPE)
        if name in ("shape", "ndim"):
            varies = Varies.SHAPE if name == "shape" and value.weight is None else Varies.WIDTH
            return self.emit(getattr, (proxy, name), {}, Effect.NONE, tuple if name == "shape" else int, varies)
        return self.emit(getattr, (proxy, name), {}, Effect.PURE, None, Varies.DATA)

    def computed(self, module: StandIn, name: str) -> Proxy:
        return self.emit(getattr, (module, name), {}, Effect.UNKNOWN, Tensor, Varies.DATA)

    def _size(self, axis: tuple[Value, int]) -> Proxy:
        varies = Varies.WIDTH if axis[1] == -1 else Varies.SHAPE
        return self.emit("size", (Proxy(self, axis[0]), axis[1]), {}, Effect.NONE, int, varies)

    def method(self, proxy: Proxy, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _TENSOR_HOOKS.fullmatch(name):
            raise Unrecognised("it puts a hook on a tensor")
        if name in ("size", "dim") and not kwargs:
            return functools.reduce(operator.getitem, args, self.read(proxy, "shape" if name == "size" else "ndim"))
        known = value_of(proxy).known
        if not (known in (None, object) or issubclass(known, Tensor)):
            return self.call_later(self.read(proxy, name), args, kwargs)
        return self._torch_call(name, name, (proxy, *args), kwargs)

    def _torch_call(self, callee: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Proxy:
        writes = name.endswith("_") or "out" in kwargs or kwargs.get("inplace") or any(x is True for x in args[1:])
        varies = Varies.SHAPE if name == "numel" else Varies.DATA if "rand" in name else None
        result = self.emit(callee, args, kwargs, Effect.UNKNOWN if writes else Effect.PURE, object, varies)
        value, rank = value_of(result), None
        if name in _KEEP_AXES and args and type(args[0]) is Proxy:
            value.known, value.axes = Tensor, value_of(args[0]).axes
        elif name in ("view", "reshape") and type(callee) is str and len(args) > 1:
            sizes = args[1] if type(args[1]) in (tuple, Shape, list) else args[1:]
            rank = (
                len(sizes) if all(type(x) is int or getattr(self.plain(x), "known", 0) is int for x in sizes) else None
            )
        elif name in ("transpose", "permute") and type(args[0]) is Proxy:
            rank = len(value_of(args[0]).axes or ()) or None
        if rank is not None:
            _set_rank(value, rank)
        return result

    def operate(self, function: Callable[..., Any], *args: Any, effect: Effect | None = None) -> Proxy:
        """Records a Python operator or a function of `math`."""
        values = [value_of(x) for x in args if type(x) is Proxy]
        if all(value.varies < Varies.DATA for value in values):
            is_int = all(x.known is int for x in values) and function in (operator.mul, operator.floordiv, operator.add)
            return self.emit(function, args, {}, effect or Effect.NONE, int if is_int else object)
        result = self.emit(function, args, {}, effect or Effect.PURE)
        tensors = [value for value in values if value.varies is Varies.DATA]
        if all(value.axes for value in tensors):
            _set_rank(value_of(result), max(len(x.axes or ()) for x in tensors))
        return result

    def item(self, proxy: Proxy, index: Any) -> Proxy:
        value = value_of(proxy)
        if value.known is tuple and value.varies < Varies.DATA:  # a shape
            varies = Varies.WIDTH if type(index) is int and index == -1 else None
            known = tuple if type(index) is slice else int
            return self.emit(operator.getitem, (proxy, index), {}, Effect.NONE, known, varies)
        is_torchs = value.known is Tensor or (value.known is object and value.node is not None)
        return self.emit(operator.getitem, (proxy, index), {}, Effect.PURE, object if is_torchs else None)

    def length(self, proxy: Proxy) -> Proxy:
        varies = Varies.SHAPE if value_of(proxy).varies is Varies.DATA else Varies.WIDTH
        return self.emit(len, (proxy,), {}, Effect.NONE, int, varies)

    def unpack(self, proxy: Proxy) -> Iterator[Any]:
        instruction = bytecode.current_instruction(next(_recorded_frames()))
        if instruction.opname != "UNPACK_SEQUENCE":
            raise Unrecognised("it loops over a result, or over a shape whose length is not known")
        value = value_of(proxy)
        whole = self.emit(_unpack, (proxy, instruction.argval), {}, Effect.PURE, tuple)
        known = None if value.known is None or value.node is None else int if value.known is tuple else object
        parts = range(-instruction.argval, 0)
        varies = [Varies.WIDTH if at == -1 and value.varies is Varies.SHAPE else None for at in parts]
        items = [self.emit(operator.getitem, (whole, at), {}, Effect.NONE, known, varies[at]) for at in parts]
        if value.node is not None and value.node.callee in _SPLITS and (axes := value.node.inputs[0].axes):
            for item in items:
                _set_rank(value_of(item), len(axes))
        return iter(items)

    def branch(self, value: Value) -> bool:
        raise Unrecognised(f"it branches on {BRANCHES_ON[value.varies]}")

    def number(self, value: Value) -> int:
        raise Unrecognised(f"it computes in Python with {BRANCHES_ON[value.varies]}")

    def text(self, value: Value) -> str:
        raise Unrecognised("it makes a text of a result")

    def call(self, stand_in: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handles a call of a stand-in. PyTorch's functions become nodes, and other Python functions are followed."""
        real = held(stand_in).real
        if isinstance(real, nn.Module):
            return self.call_module(stand_in, args, kwargs)
        if type(real) is functools.partial:
            return stand_in.func(*stand_in.args, *args, **stand_in.keywords | kwargs)
        if real is contextlib.nullcontext or real is torch.Size or (type(real) is type and issubclass(real, Exception)):
            return Shape(*args) if real is torch.Size else real(*args, **kwargs)
        if real is torch.is_tensor:
            return Scope(self, _unpack)["isinstance"](*args, Tensor)  # type: ignore[arg-type]
        if real is torch.is_grad_enabled or real is torch.compiler.is_compiling or real is torch.jit.is_tracing:
            name = self.guards.constant(real)
            return self.constant(real(), Source(f"{name}()", f"{name}()"))
        if type(real) not in (FunctionType, BuiltinFunctionType) or not held(stand_in).source.replay.isidentifier():
            return self.call_later(stand_in, args, kwargs)
        home = real.__globals__.get("__name__", "") if type(real) is FunctionType else real.__module__ or "torch"
        if home.partition(".")[0] == "torch":
            return self.call_torch(stand_in, args, kwargs)
        if home in ("math", "_operator"):
            has_proxies = any(type(x) is Proxy for x in args)
            return self.operate(real, *args) if has_proxies else real(*args, **kwargs)
        return (
            self.inline(real, args, kwargs) if type(real) is FunctionType else self.call_later(stand_in, args, kwargs)
        )

    def call_torch(self, stand_in: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        real = held(stand_in).real
        if _SWITCHES_MODE.match(real.__name__):
            raise Unrecognised("it changes a mode of PyTorch's, such as grad mode or autocast")
        if real is torch.nn.functional.dropout:
            given = {"p": 0.5, "training": True} | dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
            if is_constant((given["p"], given["training"])) and not (given["p"] and given["training"]):
                return given["input"]
        if any(type(x) is StandIn for x in (*args, *kwargs.values())):  # such as a function to checkpoint
            return self.call_later(stand_in, args, kwargs)
        return self._torch_call(real, real.__name__, args, kwargs)

    def call_module(self, stand_in: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def call_later(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Proxy:
        """Handles a call whose effect is unknown, which a plan could only repeat as it is."""
        raise NotImplementedError


def _set_rank(value: Value, rank: int) -> None:
    value.known, value.axes = Tensor, [(value, axis - rank) for axis in range(rank)]


def _unpack(iterable: Any, count: int) -> tuple[Any, ...]:
    if len(items := tuple(iterable)) != count:
        raise ValueError(f"{len(items)} values to unpack (expected {count})")
    return items


def _recorded_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if type(frame.f_globals) is Scope:
            yield frame
        frame = frame.f_back


def _values_held(x: Any) -> Iterator[Value]:
    if type(x) is Proxy:
        yield value_of(x)
    elif type(x) in (tuple, list, dict):
        for item in x.values() if type(x) is dict else x:
            yield from _values_held(item)
