"""Fills the cache that a call returns only if something reads it, since a training loop never does."""

import collections
import copy
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tigon.patching.guards import Unrecognised

_HOME = "transformers.cache_utils"


def is_cache(x: object) -> bool:
    """Whether it is a `DynamicCache`, which is what a plain call of a model makes."""
    return type(x).__name__ == "DynamicCache" and type(x).__module__ == _HOME


def self_attention_cache(x: Any) -> Any:
    """The self-attention half of an `EncoderDecoderCache`, or else `x`. With no encoder, only that is filled."""
    return x.self_attention_cache if type(x).__name__ == "EncoderDecoderCache" and type(x).__module__ == _HOME else x


def records_past(x: Any) -> bool:
    """Whether it is a cache that wants earlier states too, so that it can be rolled back."""
    return is_cache(x) and any(getattr(layer, "record_past", False) for layer in x.layers)


def collector(
    note: Callable[[Tensor, Tensor, Any], None],
    note_states: Callable[..., None],
    length: Callable[..., int] | None = None,
) -> Any:
    """A stand-in that the layers get for an empty cache. Its `update` only calls `note(k, v, layer)`.

    A fused convolution or recurrence calls `note_states(layer, find)` instead. Later, `find(padded, is_real)` gets a
    function that restores a tensor's padding, and the padding mask. It returns a function that stores the states in a
    cache.

    `length`, if given, serves as `get_seq_length` for layers that keep the batch's layout.
    """
    found = object.__new__(_collector_class())
    found.note, found.note_states = note, note_states
    if length is not None:
        found.get_seq_length = length
    return found


def is_collector(x: object) -> bool:
    return is_collector_class(type(x))


def is_collector_class(cls: Any) -> bool:
    return getattr(cls, "only_collects", False)


@functools.cache
def _collector_class() -> Any:
    def update(self: Any, k: Tensor, v: Tensor, layer_idx: Any, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.note(k, v, layer_idx)
        return k, v

    def layers(self: Any) -> None:
        raise Unrecognised("it reads its cache, as for a token's index")

    members = {"update": update, "layers": property(layers), "__repr__": object.__repr__, "only_collects": True}
    return type("DynamicCache", (sys.modules[_HOME].DynamicCache,), members)


class PendingLayers(collections.UserList[Any]):
    """Stands in for a cache's `layers`, until their first use calls `fill(cache)`."""

    def __init__(self, cache: Any, fill: Callable[[Any], None], is_to_come: Callable[[int], bool]) -> None:
        """`is_to_come(index)` tells whether the call is running, and has nothing for that layer yet."""
        self._is_to_come = is_to_come
        self._twin = copy.copy(cache)  # has the same list, and can fill it after the cache is gone
        self._cache = weakref.ref(cache)
        self._fill: Callable[[Any], None] | None = fill
        cache.layers = self

    def withdraw(self) -> None:
        """Gives the cache its own list back."""
        self._fill = None
        if (cache := self._cache()) is not None:
            cache.layers = self._twin.layers

    @property
    def data(self) -> list[Any]:  # type: ignore[override]
        if (fill := self._fill) is not None:
            self.withdraw()
            fill(self._twin)
        return self._twin.layers

    def __len__(self) -> int:
        return len(self._twin.layers if self._twin.layer_class_to_replicate is None else self.data)

    def __getitem__(self, index: Any) -> Any:
        return _LayerToCome(self, index) if self.is_untouched(index) else self.data[index]

    def is_untouched(self, index: Any) -> bool:
        if self._fill is None or type(index) is not int or not 0 <= index < len(self._twin.layers):
            return False
        return self._is_to_come(index) and getattr(self._twin.layers[index], "is_initialized", None) is False

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (self.data,)


class _LayerToCome:
    """Stands in for an empty cache layer. It answers `is_initialized`, and any other use fills the cache."""

    def __init__(self, layers: PendingLayers, index: int) -> None:
        object.__setattr__(self, "place", (layers, index))

    def __getattribute__(self, name: str) -> Any:
        layers, index = object.__getattribute__(self, "place")
        return False if name == "is_initialized" and layers.is_untouched(index) else getattr(layers.data[index], name)

    def __setattr__(self, name: str, value: Any) -> None:
        layers, index = object.__getattribute__(self, "place")
        setattr(layers.data[index], name, value)
