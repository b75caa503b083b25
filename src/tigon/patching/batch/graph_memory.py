"""The memory that a model's graphs share: one pool, and the buffers that their inputs are copied into.

A row is filled up to its bucket with copies of its own tokens, which are as finite as those. They are a sequence of
their own, and their upstream gradient is zero, so they add nothing to any gradient.
"""

import math
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.runtime.graphs import Pool
from tigon.runtime.operator import in_memory

_ZEROS = ("zeros",)


class Row(NamedTuple):
    tokens: int
    bucket: int
    sources: Tensor  # [bucket]: the token that each place gets
    sequences: int  # that a graph has room for, the filler's included


class _Buffer:
    def __init__(self, memory: Tensor) -> None:
        self.memory = memory
        self.content: tuple[Any, ...] = ()  # so that what all layers are given is copied once


class Input:
    """Where one bucket's graphs read a tensor. `axis` is that of its tokens, and None for the sequences' bounds."""

    def __init__(self, buffer: _Buffer, shape: tuple[int, ...], axis: int | None) -> None:
        self._buffer, self._axis, self._name = buffer, axis, object()
        self.view = self._real = buffer.memory[: math.prod(shape)].view(shape)

    def load(self, x: Tensor, row: Row) -> None:
        content = self._buffer.content
        if content[1:] == (x._version, self._name) and content[0]() is x:
            return
        if self._axis is None:
            self.view.fill_(row.bucket)[: len(x)] = x
        else:
            torch.index_select(x, self._axis, row.sources, out=self.view)
        self._buffer.content = weakref.ref(x), x._version, self._name

    def load_gradient(self, x: Tensor | None, row: Row) -> None:
        assert self._axis is not None
        buffer, content = self._buffer, _ZEROS if x is None else (self._name, row.tokens)
        if buffer.content != content:  # else the layer above has left the zeros
            (buffer.memory if x is None else self.view).zero_()
            buffer.content, self._real = content, self.view.narrow(self._axis, 0, row.tokens)
        if x is not None:
            self._real.copy_(in_memory(x))

    def load_noise(self, generator: torch.Generator) -> None:
        self.view.normal_(std=2**-6, generator=generator)
        self._buffer.content = ()


class SharedMemory:
    def __init__(self, pool: Pool, largest: int) -> None:
        self.pool, self.largest = pool, largest  # tokens
        self.graphs = 0
        self.saved: dict[int, object] = {}  # by a graph's number: the call whose activations the pool holds
        self._buffers: dict[Hashable, _Buffer] = {}
        self._inputs: dict[Hashable, Input] = {}

    @property
    def bytes(self) -> int:
        return self.pool.bytes + sum(each.memory.nbytes for each in self._buffers.values())

    def input(self, role: Hashable, like: Tensor, axis: int | None, row: Row) -> Input:
        if axis is None:
            shape: tuple[int, ...] = (size := row.sequences + 1,)
        else:
            shape = *like.shape[:axis], row.bucket, *like.shape[axis + 1 :]
            size = math.prod(shape) // row.bucket * self.largest
        if (key := (role, axis, size, like.dtype)) not in self._buffers:
            self._buffers[key] = _Buffer(torch.empty(size, dtype=like.dtype, device=self.pool.device))
        return self._inputs.setdefault((key, shape, row.bucket), Input(self._buffers[key], shape, axis))
