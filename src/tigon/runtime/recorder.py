"""Records the allocations, views, matmuls and launches of one call, and writes them out as a function. See `replay`."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tigon.runtime.codegen import Constants

STREAM = object()  # stands for the current stream among a recorded launch's arguments
MISSED = object()  # what a replay returns, having done nothing, if an alignment, the device or Triton's hooks differ

_LAYOUT_READS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "is_meta")),
    *(Tensor.stride, Tensor.numel, Tensor.element_size, Tensor.is_contiguous, Tensor.get_device, Tensor.__len__),
    Tensor._is_view,
}
_ALLOCATIONS = {Tensor.new_empty, Tensor.new_empty_strided, torch.empty_like}
_VIEWS = {  # or copies, for some layouts
    *(Tensor.view, Tensor.expand, Tensor.reshape, Tensor.flatten, Tensor.contiguous, Tensor.__getitem__, Tensor.to),
    *(Tensor.t, Tensor.transpose, Tensor.as_strided, Tensor.split, Tensor.split_with_sizes, Tensor.tensor_split),
    Tensor.unflatten,
}
_OPS = {
    *(Tensor.mm, Tensor.addmm, Tensor.addmm_, torch.addmm, torch._C._nn.linear, Tensor.add, Tensor.add_, Tensor.sum),
    *(Tensor.clone, Tensor.copy_, Tensor.detach, torch.cat, Tensor.random_, Tensor.zero_),
}


class _Thread(threading.local):
    recorder: "Recorder | None" = None


this_thread = _Thread()


@contextlib.contextmanager
def recording(recorder: "Recorder | None") -> Iterator[None]:
    """Makes this the thread's recorder, or with None pauses recording."""
    before, this_thread.recorder = this_thread.recorder, recorder
    try:
        yield
    finally:
        this_thread.recorder = before


class _Seen(NamedTuple):
    """A tensor that the recorder knows, and its variable in the generated function."""

    tensor: weakref.ref[Tensor]  # a recording must not keep what the call would have freed
    name: str
    root: str  # the tensor that it is a view of, or its own name
    offset: int  # from there, in bytes


class _Line(NamedTuple):
    """A line of the generated function, with the variables that it reads and makes."""

    text: str
    reads: set[str]
    makes: list[str]
    has_effect: bool


class Recorder(TorchFunctionMode):
    """Records one call. `exact` turns false once the call does something that a replay could not repeat.

    It follows tensors by identity and not by address, since arguments that share memory now may not next time.
    """

    def __init__(self) -> None:
        super().__init__()
        self.exact, self._constant = True, Constants()
        self._seen: dict[int, _Seen] = {}
        self._lines: list[_Line] = []
        self._count = 0
        self._device: int | None = None  # that must be current
        self._pointed: set[str] = set()  # the roots whose addresses launches take
        self._find_stream: Callable[[], int | None] | None = None

    def record(self, function: Callable[[list[Any]], Any], args: list[Any]) -> tuple[Any, Callable[..., Any] | None]:
        """Makes the call. Returns its result, and the function that replays it or None."""
        own = [x.detach() if isinstance(x, Tensor) else x for x in args]
        names = [self._add(x).name if isinstance(x, Tensor) else "_" for x in own]
        aligned = {name: x.data_ptr() % 16 for name, x in zip(names, own, strict=True) if name != "_"}
        with recording(self), self:
            result = function(list(own))
        reads: set[str] = set()
        last = _Line(f"return {self._text(result, reads)}", reads, [], True)
        # An argument that is returned must be the caller's own, and not its alias.
        result = _replaced(result, {id(alias): x for alias, x in zip(own, args, strict=True)})
        if not self.exact or _holds_tensor([x for x in args if not isinstance(x, Tensor)]):
            return result, None
        lines = [
            f"{', '.join(names)}, = args",
            *[f"p{name} = {name}.data_ptr()" for name in names if name in self._pointed],
        ]
        misses = [f"p{name} % 16 != {aligned[name]}" for name in names if name in self._pointed]
        if self._device is not None and self._find_stream is None:
            misses.append(f"{self._constant(torch.accelerator.current_device_index)}() != {self._device}")
        if self._find_stream is not None:  # it gives None on another device, or while launches must go through Triton
            misses.append(f"(stream := {self._constant(self._find_stream)}()) is None")
        lines += [f"if {' or '.join(misses)}: return {self._constant(MISSED)}"] if misses else []
        return result, self._constant.define("replay", "args", [*lines, "args.clear()", *self._body(last)])

    def _body(self, last: _Line) -> list[str]:
        """The generated lines, without the unused ones, and with a `del` after each tensor's last use."""
        body, needed = [last.text], set(last.reads)
        for line in reversed(self._lines):
            if line.has_effect or needed.intersection(line.makes):
                freed = sorted({*line.reads, *line.makes} - needed)
                pointers = [f"p{name} = {name}.data_ptr()" for name in line.makes if name in self._pointed]
                body += [*([f"del {', '.join(freed)}"] if freed else []), *pointers, line.text]
                needed |= line.reads
        return body[::-1]

    def guard_alignment(self, x: Tensor) -> None:
        """Makes the replay check that the argument which `x` is a view of is aligned as it is now."""
        if (seen := self._find(x)) is None:
            self.exact = False
        else:
            self._pointed.add(seen.root)

    def add_launch(self, launch: Callable[..., None], args: list[Any], find_stream: Callable[[], int | None]) -> None:
        """Records `launch(*args)`. The replay passes each tensor's address, and each partial's result."""
        reads: set[str] = set()
        texts = []
        for x in args:
            if isinstance(x, Tensor) and (seen := self._find(x)) is not None:
                reads.add(seen.root)
                self._pointed.add(seen.root)
                texts.append(f"p{seen.root} + {self._constant(seen.offset)}" if seen.offset else f"p{seen.root}")
            elif type(x) is functools.partial:
                texts.append(self._call(x.func, x.args, {}, reads))
            elif _holds_tensor(x):  # as a constant, it would stay allocated until the call ends
                self.exact = False
            else:
                texts.append("stream" if x is STREAM else self._constant(x))
        self._lines.append(_Line(f"{self._constant(launch)}({', '.join(texts)})", reads, [], True))
        self._find_stream = find_stream

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.promote_types:  # it reads no tensor
            return result
        source = self._find(args[0]) if args and isinstance(args[0], Tensor) else None
        if func in _LAYOUT_READS or not self.exact:
            self.exact = self.exact and source is not None
        elif func in _ALLOCATIONS and source is not None:
            layout = tuple(result.shape), result.stride(), result.dtype, result.device
            self._make(f"{self._constant(self._allocator(*layout))}()", set(), result)
        elif func in _VIEWS and source is not None and not _holds_tensor([*args[1:], *(kwargs or {}).values()]):
            self._add_view(func, source, args, kwargs or {}, result)
        elif func in _OPS:
            self.add_call(func, args, kwargs or {}, result)
        else:
            self.exact = False
        return result

    def add_call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Records a call that the replay repeats as it is."""
        reads: set[str] = set()
        self._make(self._call(func, args, kwargs, reads), reads, result, has_effect=func is not Tensor.detach)

    def _add_view(
        self, func: Callable[..., Any], source: _Seen, args: Any, kwargs: dict[str, Any], result: Any
    ) -> None:
        parts = result if isinstance(result, (tuple, list)) else [result]
        if result is args[0]:
            return
        if any(x.untyped_storage() is not args[0].untyped_storage() for x in parts):
            return self.add_call(func, args, kwargs, result)
        self.exact = all(x.numel() for x in parts)  # an empty view has no address
        offsets = [source.offset + x.data_ptr() - args[0].data_ptr() for x in parts]
        reads = {source.root}
        if source.name != source.root and offsets == [0] and result is parts[0] and result.dtype == args[0].dtype:
            layout = self._constant(tuple(result.shape)), self._constant(result.stride())
            text = f"{source.root}.as_strided({', '.join(layout)})"  # one view in place of a chain
        else:
            text = self._call(func, args, kwargs, reads)
        names = [self._add(x, source.root, offset).name for x, offset in zip(parts, offsets, strict=True)]
        self._lines.append(_Line(f"{', '.join(names)}{',' * (parts is result)} = {text}", reads, names, False))

    def _call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], reads: set[str]) -> str:
        given = [*(self._text(x, reads) for x in args), *(f"{key}={self._text(x, reads)}" for key, x in kwargs.items())]
        return f"{self._constant(func)}({', '.join(given)})"

    def _make(self, text: str, reads: set[str], result: Any, has_effect: bool = False) -> None:
        parts = result if isinstance(result, (tuple, list)) else [result]
        names = [self._add(x).name if isinstance(x, Tensor) and self._find(x) is None else "_" for x in parts]
        target = f"{', '.join(names)}{',' * (parts is result)} = " if set(names) != {"_"} else ""
        self._lines.append(_Line(target + text, reads, [name for name in names if name != "_"], has_effect))

    def _allocator(self, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
        """A function that allocates such a tensor. Inductor's is faster, but only serves the current device."""
        if device.type != "cuda" or device.index != torch.accelerator.current_device_index():
            return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
        self._device = device.index
        allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        return functools.partial(allocate, shape, strides, dtype)

    def _add(self, x: Tensor, root: str | None = None, offset: int = 0) -> _Seen:
        self._count += 1
        seen = self._seen[id(x)] = _Seen(weakref.ref(x), name := f"t{self._count}", root or name, offset)
        return seen

    def _find(self, x: Tensor) -> _Seen | None:
        seen = self._seen.get(id(x))
        return seen if seen is not None and seen.tensor() is x else None

    def _text(self, x: Any, reads: set[str]) -> str:
        """The source text for a value. The variables that it names are added to `reads`."""
        if not _holds_tensor(x):
            return self._constant(x)
        if isinstance(x, Tensor) and (seen := self._find(x)) is not None:
            reads.add(seen.name)
            return seen.name
        if type(x) is functools.partial:
            return f"{self._constant(functools.partial)}(*{self._text((x.func, *x.args), reads)})"
        if not isinstance(x, (tuple, list)):
            self.exact = False
            return "None"
        items = "".join(f"{self._text(item, reads)}, " for item in x)
        return (
            f"[{items}]"
            if type(x) is list
            else f"({items})"
            if type(x) is tuple
            else f"{self._constant(type(x))}({items})"
        )


def _replaced(x: Any, others: dict[int, Any]) -> Any:
    """`x`, with each tensor whose id is in `others` replaced, also inside tuples and lists."""
    if isinstance(x, Tensor):
        return others.get(id(x), x)
    return type(x)([_replaced(item, others) for item in x]) if type(x) in (tuple, list) else x


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, (slice, functools.partial)):
        value = value.args if isinstance(value, functools.partial) else (value.start, value.stop, value.step)
    return any(map(_holds_tensor, value)) if isinstance(value, (tuple, list)) else isinstance(value, Tensor)
