"""Repeats what a function did for arguments of the same layout, without running its Python again.

Checks, launch settings and the choice of compiled kernels follow from shapes, strides, dtypes and alignments, and cost
the host more than the launches do. So one call is recorded, and written out as a straight list of allocations, matmuls
and launches. A call that uses a tensor in a way the recorder does not know, such as reading a value or an address, is
never replayed.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from tigon.runtime.recorder import MISSED, Recorder, recording, this_thread

_Function = TypeVar("_Function", bound=Callable[..., Any])

ORDINARY_CALLS = 2  # before a layout is recorded, since recording costs as much as several calls
LAYOUTS = 1024  # the most replays cached for one function; each new token count adds some


_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, list, tuple)


_caches: list[dict[tuple[Any, ...], Any]] = []
generation = 0  # counts the calls of `forget`


def forget() -> None:
    """Drops all replays. Call it after changing anything that launchers read beside their arguments, such as limits."""
    global generation
    generation += 1
    for cache in _caches:
        cache.clear()


class Replay:
    """Calls `function(args)` a few times, then records it, and from then on replays the recording.

    The caller must always pass a list with the same tensor layouts and the same constants. The function must run with
    no autograd and read no setting but `device.limits`. It may empty the list to free tensors early.
    """

    def __init__(self, function: Callable[[list[Any]], Any], ordinary_calls: int = ORDINARY_CALLS) -> None:
        self._function, self._calls_left = function, ordinary_calls
        self._run: Callable[[list[Any]], Any] | None = None

    def __call__(self, args: list[Any]) -> Any:
        if this_thread.recorder is None:
            if self._run is not None and (found := self._run(args)) is not MISSED:
                return found
            if not torch._C._is_torch_function_all_disabled():  # or else a recorder would see nothing
                self._calls_left -= 1
                if self._calls_left == -1:
                    found, self._run = Recorder().record(self._function, args)
                    return found
        return self._function(args)


def replayed(function: _Function) -> _Function:
    """Keeps a `Replay` for each layout of a function's tensors and constants. A call with keywords is not replayed."""
    cache: dict[tuple[Any, ...], Replay] = {}
    _caches.append(cache)

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        types = tuple(map(type, args))
        if keywords or this_thread.recorder is not None or (positions := _positions(types)) is None:
            return function(*args, **keywords)
        traits = [*args, types]
        for position in positions[0]:
            x = args[position]
            traits[position] = x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16
        for position in positions[1]:
            traits[position] = tuple(args[position])
        if (replay := cache.get(key := tuple(traits))) is None:
            if len(cache) >= LAYOUTS:
                cache.clear()
            replay = cache[key] = Replay(lambda args: function(*args))
        return replay(list(args))

    return cast(_Function, call)


def as_one_call(function: _Function) -> _Function:
    """Makes a function opaque to the recorder: a replay simply calls it, so it may read addresses and settings.

    It must return new tensors, whose layout is the same at every call.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if (recorder := this_thread.recorder) is None:
            return function(*args)
        with recording(None), torch._C.DisableTorchFunction():
            result = function(*args)
            recorder.add_call(function, args, {}, result)
        return result

    return cast(_Function, call)


def is_aligned(x: Tensor) -> bool:
    """Whether `x` starts at a multiple of 16 bytes. This is the only read of an address that a replay checks again."""
    if (recorder := this_thread.recorder) is None:
        return x.data_ptr() % 16 == 0
    recorder.guard_alignment(x)
    with torch._C.DisableTorchFunction():
        return x.data_ptr() % 16 == 0


@functools.cache
def _positions(types: tuple[type, ...]) -> tuple[list[int], list[int]] | None:
    """The positions of the tensors and of the lists, or None if an argument's type cannot be replayed."""
    tensors = [at for at, kind in enumerate(types) if kind in (Tensor, torch.nn.Parameter)]
    if len(tensors) + sum(issubclass(kind, _CONSTANTS) for kind in types) < len(types):
        return None
    return tensors, [at for at, kind in enumerate(types) if issubclass(kind, list)]
