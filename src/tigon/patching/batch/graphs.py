"""Decides when a model's layers are replayed from CUDA graphs, and when those are captured or given up.

A batch that runs as one row has no shape but its token count, which is rounded up to a bucket. A bucket is captured
once steps of its size, and most others, have waited for the host. All its layers are captured in one call.
"""

import functools
import re
import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from tigon.patching.batch.bounds import Bounds, Padding
from tigon.patching.batch.graph_memory import Row, SharedMemory
from tigon.patching.batch.host_waits import HostWaits
from tigon.patching.batch.layer_graph import LayerCall, LayerGraph
from tigon.patching.batch.masks import IMPLEMENTATIONS
from tigon.patching.batch.unpadded import Unpadded
from tigon.patching.guards import Unrecognised
from tigon.runtime import replay
from tigon.runtime.device import is_capturing
from tigon.runtime.graphs import Pool
from tigon.runtime.modes import inside_autograd_function, is_traced, saving_hooks
from tigon.runtime.sizes import power_of_two_above, round_up

NOT_REPLAYED = "it runs without graphs, because "
NOT_UNPADDED = "its batch is not run as one row of tokens"
HINT = "its last steps waited for the host, which tigon.patch(model, graphs=True) avoids"
SHORT = "memory is short"
RECURRENCES = 2  # steps in a row of one bucket that wait for the host, before it is captured
HINT_AFTER = 8  # steps in a row of any size
BUCKETS = 16  # that are captured, at most
_CAPTURE_COST = 8  # in replays. It runs the layers' Python twice, and waits for the device.
_USABLE = 0.95  # of the device's memory


def bucket_of(tokens: int) -> int:
    return round_up(tokens, 128 if tokens <= 1024 else 256)


class Graphs:
    """One model's CUDA graphs. Without `is_enabled` it captures none, and only finds out whether they would help."""

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self._waits = HostWaits()
        self._memory: SharedMemory | None = None
        self._captured: dict[Hashable, list[LayerGraph]] = {}
        self._credit = 0  # replays, less what the captures have cost
        self._calls = self._pause = self._resumes = 0
        self._cause = ""  # of the pause
        self._peak = self._longest = self._bytes = 0  # the most allocated, the most tokens trained, the graphs' memory
        self._unmade, self._has_warned = 0, False
        if is_enabled:
            _steps()
        self.begin_call()

    @property
    def bytes(self) -> int:
        """The memory that the graphs hold."""
        return 0 if self._memory is None else self._memory.bytes

    def begin_call(self) -> None:
        self._calls += 1
        self._reason: str | None = ""  # why this call runs without graphs. None if it has them.

    def outcome(self) -> str | None:
        """For `explain`: why the last call was not replayed, or None if it was."""
        if not self.is_enabled:
            return HINT if self._reason and self._waits.in_a_row[None] >= HINT_AFTER else ""
        return self._reason and NOT_REPLAYED + self._reason

    def watch_forward(self, hidden: Any) -> Callable[[], None] | None:
        """Given the last layer's input. Call the result once that layer has returned."""
        if self._reason is not None and isinstance(hidden, Tensor):
            self._reason = self._reason or NOT_UNPADDED
        if (row := self._watched(hidden)) is None:
            return None
        return self._waits.watch_forward(row, bucket_of(row.shape[:2].numel()), Pool.mark)

    def watch_backward(self, hidden: Any) -> None:
        """Given the first layer's result."""
        if (row := self._watched(hidden)) is not None:
            self._waits.watch_backward(row, Pool.mark)

    def _watched(self, hidden: Any) -> Tensor | None:
        """The tensor that the layers run on, in a call that could be replayed but is not."""
        if self._reason is None or not isinstance(hidden, Tensor):
            return None
        hidden = hidden.held if type(hidden) is Unpadded else hidden
        return hidden if _obstacle(hidden.device) is None else None

    def wants(self, tokens: int, device: torch.device, require_replayable: Callable[[], None]) -> bool:
        """Whether a call on so many tokens is to be replayed. `require_replayable` raises `Unrecognised` if not."""
        if not self.is_enabled:
            return False
        self._make_room(tokens)
        try:
            if reason := _obstacle(device):
                raise Unrecognised(reason)
            require_replayable()
            if self._calls < self._resumes:
                raise Unrecognised(self._cause)
            if self._waits.in_a_row[bucket := bucket_of(tokens)] < RECURRENCES:
                raise Unrecognised(f"steps of up to {bucket} tokens have not been waiting for the host")
            if self._memory is None and not self._waits.are_usual:  # the pool would add to the other steps' peak
                raise Unrecognised("most steps have not been waiting for the host")
        except Unrecognised as why:
            self._reason = str(why)
            return False
        return True

    def refuse(self, padding: Padding, reason: str) -> None:
        """Notes that this call's batch does not run as one row."""
        if padding.is_full:  # it was offered as one only for the graphs' sake
            self.give_up(reason)
        elif self.is_enabled:
            self._make_room(padding.is_real.size)
            self._reason = NOT_UNPADDED

    def replay(
        self, model: nn.Module, tokens: int, device: torch.device, masks: Sequence[Bounds], kind: Hashable
    ) -> "Replay | None":
        """The graphs for a call that `wants` them, or None if it gets none. `kind` describes a layer's arguments."""
        bucket, sequences = bucket_of(tokens), max(16, *[power_of_two_above(len(x.cu_seqlens)) for x in masks])
        key = bucket, sequences, kind, device, tuple([(x.causal, x.window) for x in masks]), _settings(device)
        if is_new := key not in self._captured:
            # Captured first, the largest bucket leaves blocks that suit all others. The other way, they would add up.
            if self._memory is not None and (bucket > self._memory.largest or device != self._memory.pool.device):
                self._memory, self._captured = None, {}
            if len(self._captured) >= BUCKETS:
                self._reason = f"{BUCKETS} other sizes of batch have them"
                return None
            self._peak = max(self._peak, Pool.memory(device).peak)
            # With accumulation, a capture can come before the optimizer has made its state, as large as Adam's.
            self._unmade = 0 if _steps() else 2 * sum(x.nbytes for x in model.parameters() if x.requires_grad)
            if not self.has_room(device):
                self.give_up(SHORT)
                return None
            self._memory, self._captured[key] = self._memory or SharedMemory(Pool(device), bucket), []
        assert self._memory is not None
        self._waits.note_replay()
        self._reason, self._credit = None, self._credit + (-_CAPTURE_COST if is_new else 1)
        row = Row(tokens, bucket, torch.arange(bucket, device=device) % tokens, sequences)
        return Replay(self, self._captured[key], row, self._memory if is_new else None)

    def give_up(self, reason: str) -> None:
        """Frees the graphs, and pauses captures. Each pause is twice the last, unless the graphs have paid off."""
        self._pause = 1 if self._credit > 0 else max(2 * self._pause, 2)
        self._resumes, self._credit = self._calls + self._pause, 0
        self._reason = self._cause = reason
        self._memory, self._captured = None, {}
        if reason == SHORT and not self._has_warned:
            self._has_warned = True
            warnings.warn("Tigon gives up its CUDA graphs, because the GPU's memory is short.", stacklevel=2)

    def has_room(self, device: torch.device, growth: float = 0) -> bool:
        """Steps without graphs cannot use the graphs' memory, so it comes on top of their peak."""
        self._bytes = max(self._bytes, self.bytes)
        return self._peak + growth + self._unmade + self._bytes <= _USABLE * Pool.memory(device).capacity

    def _make_room(self, tokens: int) -> None:
        """Gives the graphs up if this batch is longer than any so far, and might not fit beside them."""
        if self._memory is not None and tokens > self._longest:
            allocated, peak, _ = Pool.memory(device := self._memory.pool.device)
            self._peak = max(self._peak, peak)
            if not self.has_room(device, (self._peak - allocated) * (tokens / self._longest - 1)):
                self.give_up(SHORT)
        if torch.is_grad_enabled():
            self._longest = max(self._longest, tokens)


class Replay:
    """One call's way through a bucket's graphs. Given `memory`, it captures them first."""

    def __init__(self, owner: Graphs, graphs: list[LayerGraph], row: Row, memory: SharedMemory | None) -> None:
        self._owner, self._graphs, self._row, self._memory = owner, graphs, row, memory
        self._first = 0 if memory is None else memory.graphs
        self._anchors: list[Any] = []
        self._position, self._is_over = 0, False

    def __call__(self, call: LayerCall) -> Any:
        if not self._is_over:
            try:
                if (result := self._next(call)) is not None:
                    return result
                reason = "the model has changed since they were captured"
            except Unrecognised as why:
                reason = str(why)
            self._is_over, self._graphs, self._memory, self._anchors = True, [], None, []
            self._owner.give_up(reason)
        return call(call.given)

    def _next(self, call: LayerCall) -> Any:
        if self._memory is not None:
            try:
                self._graphs.append(graph := LayerGraph(call, self._row, self._memory, self._first))
            except RuntimeError as error:  # if it is the layer's own, the call without graphs raises it again
                cause = str(error).partition("\n")[0]
                is_short = isinstance(error, torch.OutOfMemoryError) or re.search("out of memory|ALLOC_FAILED", cause)
                raise Unrecognised(SHORT if is_short else f"a capture failed with {cause!r}") from None
            self._anchors.append(vars(graph).pop("anchors"))
            if not self._owner.has_room(self._memory.pool.device):
                raise Unrecognised(SHORT)
        self._position += 1
        return self._graphs[self._position - 1](call, self._row) if self._position <= len(self._graphs) else None


@functools.cache
def _steps() -> set[type]:
    """The kinds of optimizer that have stepped since the first call of this."""
    found = set[type]()
    register_optimizer_step_post_hook(lambda optimizer, *_: found.add(type(optimizer)))
    return found


def graphs_of(model: nn.Module) -> Graphs:
    return vars(model)["_tigon_graphs"]


def graph_bytes(model: nn.Module) -> int:
    return sum(graphs_of(part).bytes for part in model.modules() if "_tigon_graphs" in vars(part))


def is_sharded(layer: nn.Module) -> bool:
    """FSDP marks the modules that it manages, and ZeRO the weights."""
    for part in layer.modules():
        weights = [vars(x) for x in part._parameters.values() if x is not None]
        if "_is_fsdp_managed_module" in vars(part) or any("ds_id" in x or "_hp_mapping" in x for x in weights):
            return True
    return False


def _obstacle(device: torch.device) -> str | None:
    if not Pool.serves(device):
        return "it is not on a GPU with CUDA graphs"
    if not torch.is_grad_enabled() or inside_autograd_function():
        return "the call has no gradients"
    if is_traced() or is_capturing(device):
        return "the call is traced, or captured whole"
    if saving_hooks() is not None or torch.is_anomaly_enabled() or torch._C._current_graph_task_id() != -1:
        return "hooks on saved tensors, anomaly detection or an outer checkpoint must see each operation"
    return None


def _settings(device: torch.device) -> Hashable:
    """The process's settings that choose kernels. A graph is valid only under those of its capture."""
    matmul, functions = torch.backends.cuda.matmul, sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    return (
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.are_deterministic_algorithms_enabled(),
        matmul.fp32_precision,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_fp16_accumulation,
        replay.generation,
        *map(functions.get, IMPLEMENTATIONS),
    )
