"""Records work in a CUDA graph, which the device then repeats with no help from the host."""

import functools
import gc
from collections.abc import Callable

import torch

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
