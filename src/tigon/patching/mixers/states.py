"""Leaves a mixer's last inputs and its recurrent state in transformers' cache. Only this file knows that layout."""

import inspect
import sys
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from tigon.patching.batch.cache import is_cache, is_collector_class


class Empty:
    """Wraps a cache that holds no token of this layer. A plan sees only an argument's class, so this tells it that."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache


def is_empty(cls: Any) -> bool:
    return cls is Empty or is_collector_class(cls)


def can_start(cache: Any, layer: Any) -> bool:
    """Whether the cache holds no token of this layer, and wants only its last states."""
    if not is_cache(cache) or type(layer) is not int or layer >= len(cache.layers) or cache.has_previous_state(layer):
        return False
    return not getattr(cache.layers[layer], "record_past", False)


def store(cache: Any, layer: int, x: Tensor, state: Tensor | None, taps: int, cuts: bool) -> None:
    """`x` is the convolution's input, of [rows, length, channels]. If the cache `cuts`, it picks the last tokens."""
    if cuts:
        cache.update_conv_state(x.mT, layer, conv_kernel_size=taps)
    else:
        cache.update_conv_state(pad(x.mT, (taps - x.shape[1], 0)), layer)
    if state is not None:
        cache.update_recurrent_state(state.contiguous(), layer)


def cache_cuts() -> bool:
    """Early releases of transformers 5 leave it to the mixer to cut out the last tokens."""
    return "conv_kernel_size" in inspect.signature(_home().LinearAttentionLayer.update_conv_state).parameters


def cache_of_one_layer() -> Any:
    cache = _home().DynamicCache()
    cache.layers = [_home().LinearAttentionLayer()]
    return cache


def _home() -> Any:
    return sys.modules["transformers.cache_utils"]
