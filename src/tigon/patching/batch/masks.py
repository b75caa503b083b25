"""Learns a mask's meaning from what transformers would build it of, and leaves it unbuilt.

transformers describes a mask by a 2D padding mask and a predicate on positions, and hands both to the builder of the
model's attention implementation. Standing in for that builder, Tigon sees just what the model's own attention would.
This is the only place that knows those predicates.
"""

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tigon.patching.batch.bounds import Bounds, Padding, has_holes
from tigon.patching.batch.lazy import Lazy
from tigon.patching.guards import Unrecognised, is_original
from tigon.runtime.device import is_capturing

IMPLEMENTATIONS = "sdpa", "eager"
_HOME = "transformers.masking_utils"
_FIND_SAMPLES = "find_packed_sequence_indices"
_INEXPRESSIBLE = "it is more than padding, packing, a window and causality"
_KEPT = Tensor.detach, Tensor.contiguous


class LazyMask(Lazy):
    """[rows, 1, length, length]. With `bounds`, attention may go by those and leave it unread."""

    bounds: Bounds | None = None
    padding: Padding | None = None  # to drop before attention, whose results there are then zeros
    offered: "Offer | None" = None
    has_samples: bool = False  # its bounds are those of the samples in a row, which mixers must keep apart too
    built: list[tuple[Tensor, int]]  # its value and those of its copies, each with its first version

    def __init__(self, *_: Any) -> None:
        self.built = []

    @functools.cached_property
    def value(self) -> Tensor:
        with torch.inference_mode(False):  # or it would have no version
            value = self.make()
        self.built.append((value, value._version))
        return value

    def is_written(self) -> bool:
        """Then its bounds no longer say what it hides."""
        return bool(self.built) and any(value._version != version for value, version in self.built)

    @staticmethod
    def of_row(tokens: int, like: Tensor, bounds: Bounds) -> "LazyMask":
        """For one row of tokens, in the form of another mask."""
        dtype = like.dtype
        mask = LazyMask((1, 1, tokens, tokens), dtype, like.device, lambda: as_dtype(bounds.as_mask(tokens), dtype))
        mask.bounds = bounds
        return mask

    def but(self, dtype: torch.dtype | None = None, device: torch.device | None = None, **fields: Any) -> "LazyMask":
        dtype, device = dtype or self.dtype, device or self.device
        mask = type(self)(self.shape, dtype, device, lambda: self.value.to(device, dtype))
        vars(mask).update({name: getattr(self, name) for name in ("bounds", "padding", "offered", "built")} | fields)
        return mask

    @classmethod
    def use(cls, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Checkpoints, FSDP and device maps handle every tensor that a layer is given."""
        if args and isinstance(mask := args[0], LazyMask):
            if func in _KEPT or (func is Tensor.__getitem__ and _is_whole(args[1], mask.shape)):
                return mask
            if getattr(getattr(func, "__self__", None), "__name__", None) == "requires_grad" and not any(args[1:]):
                return False
            if func is Tensor.to and set(kwargs) <= {"dtype", "device", "non_blocking"}:
                like = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
                if like.is_floating_point() == mask.is_floating_point():
                    return mask.but(like.dtype, like.device)
                if like.dtype == torch.bool and mask.offered is not None and mask.bounds is None:
                    return InvertedMask.of(mask.but(like.dtype, like.device))
        return super().use(func, args, kwargs)


class InvertedMask(LazyMask):
    """A padded batch's additive mask as bool, so it is true where a key is hidden."""

    @staticmethod
    def of(mask: LazyMask) -> "InvertedMask":
        inverted = InvertedMask(mask.shape, mask.dtype, mask.device, mask.make)
        inverted.offered, inverted.built = mask.offered, mask.built
        return inverted


class Sequences(LazyMask):
    """In place of a mixer's [rows, length] padding mask. It hides nothing, and has the sequences' bounds."""

    bounds: Bounds

    @staticmethod
    def of(shape: tuple[int, ...], bounds: Bounds, is_unpadded: bool = False) -> "Sequences":
        device = bounds.cu_seqlens.device

        def ones() -> Tensor:
            if is_unpadded:  # the layer's proof rules this out
                raise RuntimeError(
                    "Tigon has dropped this batch's padding, but its mask is read. Patch with unpad=False."
                )
            return torch.ones(shape, dtype=torch.bool, device=device)

        mask = Sequences(shape, torch.bool, device, ones)
        mask.bounds = bounds
        return mask


def _is_whole(index: Any, shape: torch.Size) -> bool:
    if type(index) is not tuple or len(index) > len(shape):
        return False
    return all(type(x) is slice and x.indices(size) == (0, size, 1) for x, size in zip(index, shape, strict=False))


@dataclasses.dataclass(frozen=True)
class Offer:
    """What a padded batch's mask comes to, if nothing reads the padding's results."""

    padding: Padding
    bounds: Bounds  # in the unpadded row
    replaces_none: bool  # the plain model has no mask here, and neither have layers that decline the offer


def as_dtype(sees: Tensor, dtype: torch.dtype) -> Tensor:
    """[queries, keys] -> [1, 1, queries, keys], which `eager` attention adds to its scores if it is floating."""
    if dtype != torch.bool:
        sees = torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min)
    return sees[None, None]


@dataclasses.dataclass
class _Predicate:
    """A conjunction of transformers' own."""

    causal: bool = False
    window: int | None = None
    is_one_sided: bool = False  # the window ends only behind a query
    is_grouped: bool = False  # positions see only their own packed sample, or chunk
    is_chunked: bool = False

    def add(self, function: Any) -> None:
        if not is_original(function, _HOME):
            raise Unrecognised(_INEXPRESSIBLE)
        held = _closure(function)
        match function.__code__.co_qualname.partition(".")[0]:
            case "and_masks":
                for part in held["mask_functions"]:
                    self.add(part)
            case "or_masks" if len(parts := held["mask_functions"]) == 2 and _has_no_blocks(parts[1]):
                self.add(parts[0])
            case "remap_positions_for_packed_sequence":  # within a sample, positions and indices differ by a constant
                self.add(held["mask_function"])
            case "causal_mask_function":
                self.causal = True
            case "bidirectional_mask_function":
                pass
            case "sliding_window_overlay" | "sliding_window_bidirectional_overlay" as name if self.window is None:
                self.window, self.is_one_sided = held["sliding_window"], "bidirectional" not in name
                self.window += not self.is_one_sided
            case "packed_sequence_mask_function" | "chunked_overlay" as name:
                self.is_grouped, self.is_chunked = True, self.is_chunked or name == "chunked_overlay"
            case _:
                raise Unrecognised(_INEXPRESSIBLE)


def _closure(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _has_no_blocks(function: Any) -> bool:
    """As in a multimodal model's call with no image."""
    if not is_original(function, f"{_HOME}.blockwise_overlay."):
        return False
    blocks = _closure(function)["block_sequence_ids"]
    return not is_capturing(blocks.device) and not (blocks >= 0).any()


def describe(
    build: Callable[..., Any], given: dict[str, Any], paddings: list[Padding], wants_one_row: Callable[..., bool]
) -> LazyMask | None:
    """The mask that `build(**given)` gives, or None if that is no tensor. Raises `Unrecognised`.

    The masks of one call share its `paddings`. A batch with no padding gets an offer too if
    `wants_one_row(tokens, causal)`. `causal` is None unless the offer takes the place of no mask.
    """
    inner: Any = build
    while is_original(inner, "transformers.utils.deprecation."):
        inner = inner.__wrapped__
    if not (is_eager := is_original(inner, f"{_HOME}.eager_mask")) and not is_original(inner, f"{_HOME}.sdpa_mask"):
        raise Unrecognised("other code has replaced transformers' builder")
    rows, length, device = given["batch_size"], given["q_length"], torch.device(given["device"])
    offsets = given.get("q_offset", 0), given.get("kv_offset", 0)
    if any(type(offset) is not int or offset for offset in offsets) or given["kv_length"] != length:
        raise Unrecognised("the cache holds tokens, or the keys are not the queries' own")
    if length < 2 or not rows:
        return None
    (predicate := _Predicate()).add(given["mask_function"])
    if predicate.is_one_sided and not predicate.causal:
        raise Unrecognised(_INEXPRESSIBLE)
    window = predicate.window if predicate.window is not None and predicate.window < length else None
    if (padded := given.get("attention_mask")) is not None and padded.shape != (rows, length):
        raise Unrecognised("attention_mask has another shape than the batch")
    if (padded is not None or predicate.is_grouped) and is_capturing(device):
        raise Unrecognised("a graph is being captured, so the host cannot read the sequences' lengths")

    is_real = None if padded is None else padded.cpu().numpy()
    is_padded = is_real is not None and not is_real.all()
    sequence = _sequences(given["mask_function"] if predicate.is_grouped else None, rows, length, device)
    is_cut = bool(sequence[-1, -1] >= rows)
    is_none = not (is_padded or is_cut or window or is_eager) and _skips(given, predicate.causal, length)
    is_offered = is_padded or wants_one_row(rows * length, predicate.causal if is_none else None)
    if is_none and not is_offered:
        return None
    whole = functools.partial(build, **given | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
    mask = LazyMask((rows, 1, length, length), given["dtype"] if is_eager else torch.bool, device, whole)
    if is_offered:
        is_real = np.ones((rows, length), bool) if is_real is None else is_real
        if not is_real.any():
            raise Unrecognised("the batch is all padding")
        if window and has_holes(is_real):
            raise Unrecognised("it has holes, which a window counts")
        if (padding := next((each for each in paddings if np.array_equal(each.is_real, is_real)), None)) is None:
            paddings.append(padding := Padding(is_real.copy()))
        bounds = Bounds.of_sequences(padding.sequences(sequence), device, predicate.causal, window)
        mask.offered, mask.bounds = Offer(padding, bounds, is_none), None if is_padded else bounds
    elif is_cut:
        mask.bounds = Bounds.of_sequences(sequence.reshape(-1), device, predicate.causal, window)
    else:
        mask.bounds = Bounds.of_rows(rows, length, device, predicate.causal, window)
    mask.has_samples = not is_padded and (is_cut or is_offered) and not predicate.is_chunked
    return mask


def _skips(given: dict[str, Any], causal: bool, length: int) -> bool:
    """Whether `sdpa` gets None for a mask that hides nothing more."""
    is_allowed = given.get("allow_is_causal_skip", True) if causal else given.get("allow_is_bidirectional_skip")
    return bool(is_allowed) and length < (given.get("local_size") or sys.maxsize)


def _sequences(predicate: Callable[..., Tensor] | None, rows: int, length: int, device: torch.device) -> np.ndarray:
    """[rows, length]: each position's sequence, counted through the batch. One starts where the last is not seen."""
    starts = np.zeros((rows, length), bool)
    starts[:, 0] = True
    if predicate is not None:
        row, at = torch.arange(rows, device=device)[:, None], torch.arange(1, length, device=device)[None]
        starts[:, 1:] = ~predicate(row, row.new_zeros(()), at, at - 1).cpu().numpy()
    return starts.cumsum().reshape(rows, length) - 1


_lock = threading.Lock()
_open = 0  # calls, on all threads


@contextlib.contextmanager
def intercepting(make_mask: Callable[..., Any], find_samples: Callable[..., Any]) -> Iterator[None]:
    """Stands in for three of transformers' functions. All uses must give the same stand-ins.

    `make_mask(build, arguments)` is called in place of the builders of `sdpa` and `eager`, and
    `find_samples(find, position_ids)` in place of the search for packed samples.
    """
    global _open
    home = vars(sys.modules[_HOME])
    builders = home["ALL_MASK_ATTENTION_FUNCTIONS"]
    with _lock:
        for name in () if _open else IMPLEMENTATIONS:
            if name not in builders._local_mapping:
                builders[name] = _intercepted(make_mask, builders[name])
        if is_original(home[_FIND_SAMPLES], f"{_HOME}.{_FIND_SAMPLES}"):
            home[_FIND_SAMPLES] = _intercepted_search(find_samples, home[_FIND_SAMPLES])
        _open += 1
    try:
        yield
    finally:
        with _lock:
            _open -= 1
            for name in () if _open else IMPLEMENTATIONS:
                if getattr(builders[name], "__module__", None) == __name__:
                    del builders[name]
            if not _open and getattr(home[_FIND_SAMPLES], "__module__", None) == __name__:
                home[_FIND_SAMPLES] = home[_FIND_SAMPLES].original


@functools.cache
def _intercepted(stand_in: Callable[..., Any], build: Callable[..., Any]) -> Callable[..., Any]:
    def intercepted(*args: Any, **given: Any) -> Any:
        return build(*args, **given) if args or torch.compiler.is_compiling() else stand_in(build, given)

    return intercepted


@functools.cache
def _intercepted_search(stand_in: Callable[..., Any], find: Callable[..., Any]) -> Callable[..., Any]:
    def intercepted(position_ids: Tensor) -> Any:
        return find(position_ids) if torch.compiler.is_compiling() else stand_in(find, position_ids)

    vars(intercepted)["original"] = find
    return intercepted
