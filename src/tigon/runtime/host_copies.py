"""Offloads saved tensors to pinned host memory between forward and backward. Both copies overlap the compute.

Every dependency is an event between two streams, so the host never waits, and memory does not depend on how far ahead
it runs:

- The side stream waits for the compute stream before each copy: for the values on the way out, and on the way back for
  earlier users of the block that it writes.
- The compute stream waits for the copy before the tensor on the device is read or freed.
- A pinned chunk is only ever used on one side stream, whose order makes it safe to hand out again at once.
"""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

DEVICES = ("cuda", "xpu")  # those with streams and pinned memory
# PyTorch pins in powers of two, and keeps each size apart. Chunks of one such size serve any token count, and waste
# less than one chunk a tensor.
CHUNK_BYTES = 2**24


class SideStream:
    """The stream that runs the copies. Every device call of this module goes through it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._backend = device, torch.get_device_module(device)
        self._stream = self._backend.Stream(device)

    def compute_stream(self) -> Any:
        return self._backend.current_stream(self.device)

    def allocate(self, size: int, stream: Any) -> Tensor:
        with self._backend.stream(stream):
            return torch.empty(size, dtype=torch.uint8, device=self.device)

    def pin(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, targets: Iterable[Tensor], sources: Iterable[Tensor], after: Any) -> Any:
        """Queues copies behind the work now queued on the stream `after`. Returns an event for their end."""
        self._stream.wait_stream(after)
        with self._backend.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()


class HostCopy:
    """One dense tensor's bytes on the host. Its chunks go back to the pool when autograd drops it."""

    def __init__(self, pool: "HostPool", x: Tensor, chunks: list[Tensor], previous: Any) -> None:
        self.pool, self.previous, self._chunks = pool, previous, chunks
        self._shape, self._strides, self._dtype, self._size = x.shape, x.stride(), x.dtype, x.nbytes
        self._on_device: Tensor | None = None  # with a copy under way, to or from it, that ends at `_copied`
        self._stream = pool.side.compute_stream()
        flat = x.detach().as_strided((x.numel(),), (1,)).view(torch.uint8)
        self._copied = pool.side.copy(self._on_host(), flat.split(CHUNK_BYTES), after=self._stream)
        self._on_device = flat

    def _on_host(self) -> list[Tensor]:
        *whole, last = self._chunks
        return [*whole, last[: self._size - len(whole) * CHUNK_BYTES]]

    def prefetch(self) -> None:
        """Starts the copy back to the device, unless the tensor is there already."""
        if self._on_device is None:
            flat = self.pool.side.allocate(self._size, self._stream)
            self._copied = self.pool.side.copy(flat.split(CHUNK_BYTES), self._on_host(), after=self._stream)
            self._on_device = flat

    def release(self) -> None:
        """Frees the tensor on the device. `_stream` may reuse the memory, so it first waits for the copy."""
        if self._on_device is not None:
            self._stream.wait_event(self._copied)
            self._on_device = None

    def take(self) -> Tensor:
        """Returns the tensor on the device, safe to read on the current stream."""
        self.prefetch()
        flat = self._on_device
        assert flat is not None
        self.release()
        if (reader := self.pool.side.compute_stream()) != self._stream:
            reader.wait_event(self._copied)
            flat.record_stream(reader)
        return flat.view(self._dtype).as_strided(self._shape, self._strides)

    def __del__(self) -> None:
        self.release()
        self.pool.free.extend(self._chunks)


class HostPool:
    """A device's pinned chunks. Of the tensors stored in them, only the one needed next is also kept on the device."""

    def __init__(self, device: torch.device) -> None:
        self.side, self.pinned_bytes = SideStream(device), 0
        self.free: list[Tensor] = []
        self._next: weakref.ref[HostCopy] | None = None
        self._lock = threading.RLock()

    def store(self, x: Tensor) -> HostCopy:
        """Starts to offload `x`, and frees the previous tensor, whose copy has had a layer's time to finish."""
        with self._lock:
            copy = HostCopy(self, x, self._take_chunks(x.nbytes), previous=self._next)
            self._keep_only(copy)
            return copy

    def load(self, copy: HostCopy) -> Tensor:
        """Returns the tensor, and prefetches the one stored before it, since backward asks in reverse order."""
        with self._lock:
            x = copy.take()
            self._keep_only(previous := copy.previous and copy.previous())
            if previous is not None:
                previous.prefetch()
            return x

    def _keep_only(self, copy: HostCopy | None) -> None:
        kept = None if self._next is None else self._next()
        if kept is not None and kept is not copy:
            kept.release()
        self._next = None if copy is None else weakref.ref(copy)

    def _take_chunks(self, size: int) -> list[Tensor]:
        count = -(-size // CHUNK_BYTES)
        while len(self.free) < count:
            try:
                self.free.append(self.side.pin(CHUNK_BYTES))
            except RuntimeError as error:
                if "out of memory" not in str(error):
                    raise
                raise torch.OutOfMemoryError(
                    f"offload=True ran out of pinned host memory, not of the GPU's. It holds "
                    f"{self.pinned_bytes / 1e9:.2f} GB, and each checkpoint's input takes {size / 1e9:.2f} GB. "
                    "Free some of the host's memory, use fewer tokens, or patch with offload=False."
                ) from error
            self.pinned_bytes += CHUNK_BYTES
        return [self.free.pop() for _ in range(count)]


_pools: weakref.WeakValueDictionary[torch.device, HostPool] = weakref.WeakValueDictionary()


def pool_for(device: torch.device) -> HostPool:
    """The device's pool. Once nothing refers to it, its chunks return to PyTorch's cache of pinned memory."""
    return _pools.get(device) or _pools.setdefault(device, HostPool(device))
