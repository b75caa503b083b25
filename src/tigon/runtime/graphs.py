"""Records work in a CUDA graph, which the device then repeats with no help from the host."""

import collections
import contextlib
import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")
_WARM_UPS = 3


class Graph:
    """Calling it repeats `run`, on the same tensors. `run` must not wait for the device."""

    def __init__(self, run: Callable[[], object], device: torch.device) -> None:
        self._run = run  # the graph knows only addresses, so whatever it reads must be kept alive here
        stream = _side_stream(device)
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):  # compiles, and allocates what outlives a call: optimizer state, workspaces
            for _ in range(_WARM_UPS):
                run()
        torch.cuda.synchronize(device)
        gc.collect()
        torch.cuda.empty_cache()

        before = torch.cuda.memory_reserved(device)
        self._graph = torch.cuda.CUDAGraph()
        # Relaxed, because a kernel that only captured calls use is compiled and loaded in here.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="relaxed"):
            self._result = run()
        # The graph holds all of this for as long as it lives, though PyTorch counts almost none as allocated.
        self.pool_bytes = torch.cuda.memory_reserved(device) - before

    def __call__(self) -> object:
        self._graph.replay()
        return self._result


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since each stream gets workspaces of its own."""
    return torch.cuda.Stream(device)


class Memory(NamedTuple):
    """A device's memory, in bytes."""

    allocated: int
    peak: int
    capacity: int  # the most that this process could hold


class Pool:
    """Graphs that share their memory. What one frees during its capture, any later one may write to.

    Nothing but its captures runs on its stream, so the end of another graph cannot take away cuBLAS's workspace.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.cuda.default_generators[device.index]
        self.bytes = 0
        idle = _idle_streams[device]
        self._handle, self._stream = torch.cuda.graph_pool_handle(), idle.pop() if idle else torch.cuda.Stream(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []  # the memory is returned with the last of them
        weakref.finalize(self, _release, self._graphs, idle, self._stream).atexit = False
        torch.cuda.empty_cache()  # a capture can neither use cached blocks nor free them

    @staticmethod
    def serves(device: torch.device) -> bool:
        """Whether the device has graphs. Any allocator but the native one would really free what a capture frees."""
        return device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"

    @staticmethod
    def mark(device: torch.device) -> Callable[[], bool]:
        """Returns what tells, with no wait, whether the device has finished all that is queued now."""
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(device))
        return event.query

    @staticmethod
    def memory(device: torch.device) -> Memory:
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        capacity = min(free + torch.cuda.memory_reserved(device), allowed)
        return Memory(torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device), capacity)

    @contextlib.contextmanager
    def counting_waits(self) -> Iterator[Callable[[], int]]:
        """Counts the host's waits for the device. One in a capture would leave the allocator unusable."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield lambda: sum("called a synchronizing" in str(each.message) for each in caught)
            finally:
                torch.cuda.set_sync_debug_mode(before)

    def capture(self, run: Callable[[], _Result]) -> tuple[Callable[[], None], _Result]:
        """Returns what replays it, and its result, which holds no values until then."""
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        torch.cuda.synchronize(self.device)  # a capture resets the random offset that queued replays may yet read
        before = torch.cuda.memory_reserved(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            # Relaxed, so that other threads, such as a data loader's, may go on using the driver.
            graph.capture_begin(pool=self._handle, capture_error_mode="relaxed")
            try:
                result = run()
            finally:
                graph.capture_end()
        torch.cuda.synchronize(self.device)
        self.bytes += torch.cuda.memory_reserved(self.device) - before
        return functools.partial(self._replay, len(self._graphs) - 1), result

    def _replay(self, number: int) -> None:
        self._graphs[number].replay()


_idle_streams = collections.defaultdict[torch.device, list[torch.cuda.Stream]](list)


def _release(graphs: list[torch.cuda.CUDAGraph], idle: list[torch.cuda.Stream], stream: torch.cuda.Stream) -> None:
    """torch 2.11 keeps a stream's workspaces for good, so streams are reused. 2.14 frees them with its graphs."""
    graphs.clear()
    idle.append(stream)


def borrowed(x: Tensor) -> Tensor:
    """The same memory, which the allocator may give away as if this tensor did not exist."""
    own = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), x.device, own.nbytes())
    return torch.empty(0, dtype=x.dtype, device=x.device).set_(storage, x.storage_offset(), x.shape, x.stride())
