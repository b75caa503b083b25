"""One pass of a padded batch through a stack of layers."""

import enum
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from tigon.patching.batch import cache
from tigon.patching.batch.bounds import Bounds, Padding
from tigon.patching.batch.lazy import Lazy
from tigon.patching.batch.masks import LazyMask, Sequences
from tigon.patching.batch.tokenwise import Tokens
from tigon.patching.batch.unpadded import READ, Unpadded
from tigon.patching.variants import Variant
from tigon.runtime.modes import inside_autograd_function, saving_hooks


class PaddingIsRead(BaseException):
    """The call must start again, with its padding. It is no `Exception`, which a model could catch."""


class Mode(enum.Enum):
    DROP = enum.auto()  # the layers get one row of real tokens
    KEEP = enum.auto()  # they get the padded batch, and only attention leaves the padding out
    PARTS = enum.auto()  # they get the padded batch, and their projections and MLPs the real tokens
    WATCH = enum.auto()  # all is computed, to learn whether anything reads it


def autograd_modes() -> tuple[Any, bool, bool]:
    """The saved-tensor hooks, the grad mode, and whether an `autograd.Function` is running.

    If they change within a call, the model may have opened a checkpoint, whose second pass runs outside the call.
    """
    return saving_hooks(), torch.is_grad_enabled(), inside_autograd_function()


@dataclass
class History:
    """What earlier passes through a stack have shown of one kind of call."""

    # What each layer was given. Weak, since DataParallel makes new layers for every call.
    calls: weakref.WeakKeyDictionary[nn.Module, Hashable] = field(default_factory=weakref.WeakKeyDictionary)
    refusal: str | None = None
    is_confirmed: bool = False  # a pass has ended, and nothing read its padding


class Pass:
    """Converts the layers' arguments and results between the batch and one row, and notices reads of the padding."""

    def __init__(self, padding: Padding, last_layer: nn.Module, gives_zeros: bool, by_parts: bool = False) -> None:
        """With `gives_zeros`, code after the last layer may read the padding.

        `by_parts` is as in `padded_layers.py`.
        """
        self.by_parts = by_parts
        self.padding, self.last_layer, self.gives_zeros = padding, last_layer, gives_zeros
        self.mode, self.history = Mode.WATCH, History()
        self.checked: dict[tuple[nn.Module, Hashable], Variant] = {}  # under guards that held as it began
        self.misses: list[Callable[[], int]] = []  # each loss's count of scored positions that were dropped
        self.router_logits: list[Tensor] = []
        self.made: list[weakref.ref[Any]] = []  # the objects that hold hidden states, to see if any outlives the call
        self.replay: Any = None  # a `graphs.Replay`, if the layers run from graphs
        self.reason: str | None = None  # why the padding turned out to be needed
        self.is_through = False  # the last layer has returned
        self.is_over = False  # the model's call has returned
        self._given: dict[int, tuple[Any, int, Any]] = {}  # by id: an argument, its version, and what layers get for it
        self._shared: dict[int, tuple[Any, Any]] = {}  # by id: a dict of the model's, and the layers' own
        self._cached: dict[Any, tuple[Tensor, Tensor]] = {}
        self._states: dict[Any, Callable[..., Any]] = {}  # by layer, the `find` of `cache.collector`
        self._is_inference = torch.is_inference_mode_enabled()  # as the cache's own tensors then are
        self._masks: dict[int, tuple[Tensor, int, bool]] = {}  # by id: a tensor, its version, and `is_padding_mask`
        self._sequences: Sequences | None = None
        self._caches: list[cache.PendingLayers] = []

    @property
    def only_watches(self) -> bool:
        return self.mode is Mode.WATCH

    def fail(self, reason: str, lasts: bool = True) -> None:
        """Notes why the padding is needed, and raises unless this pass has computed it anyway.

        If the reason `lasts`, later calls of this kind keep their padding from the start.
        """
        if lasts and self.reason is None:  # a later read may only follow from the first failure
            self.history.refusal = self.history.refusal or reason
        self.reason = self.reason or reason
        if self.mode is Mode.WATCH:
            return
        if self.is_over:
            raise RuntimeError(f"Tigon has dropped this batch's padding, but {reason}. Patch with attention=False.")
        raise PaddingIsRead

    def read(self, held: Tensor, tokens: Tokens, reason: str) -> Tensor:
        """The padded tensor for code that reads every position. That fails the pass, unless zeros are allowed there."""
        if not (self.gives_zeros and self.is_through):
            self.fail(reason)
        return self.padded(held, tokens)

    def padded(self, held: Tensor, tokens: Tokens) -> Tensor:
        """`held` in the batch's shape, with zeros at the padding unless this pass only watches."""
        if self.mode is Mode.WATCH:
            return held
        axis, is_dropped = len(tokens.before), self.mode is Mode.DROP
        if tokens.is_flat:
            held = held.unflatten(axis, (1, -1) if is_dropped else self.padding.shape)
        padded = self.padding.restore(held if is_dropped else self.padding.drop(held, axis), axis)
        return padded.flatten(axis, axis + 1) if tokens.is_flat else padded

    def tokens_in(self, x: Tensor) -> Tokens | None:
        """Where the tokens are in `x`, or None. A table may have one row for the whole batch, or an axis in front."""
        if type(x) is Unpadded:
            return x.tokens if x.source is self and not x.tokens.is_flat else None
        (rows, length), shape = self.padding.shape, tuple(x.shape)
        for axis in range(min(2, len(shape) - 1)) if type(x) in (Tensor, nn.Parameter) else ():
            # A mask is [rows, 1, length, keys].
            if axis and len(shape) == 4 and shape[0] in (1, rows) and shape[1:3] == (1, length) and shape[3] != length:
                return Tokens((1,), shape[3:], x.dtype, spans_heads=True)
            if shape[axis + 1] == length and (shape[axis] == rows or (shape[axis] == 1 and rows not in shape[:axis])):
                return Tokens(shape[:axis], shape[axis + 2 :], x.dtype)
        return None

    def held(self, x: Any, tokens: Tokens) -> Tensor:
        """A tensor of tokens in the layout that the layers get in this pass."""
        if type(x) is Unpadded:
            return x.held
        if self.mode is not Mode.DROP:
            return x
        version = 0 if x.is_inference() else x._version
        if (known := self._given.get(id(x))) is None or known[1] != version:
            row = self.padding.drop(x.transpose(0, 1) if tokens.spans_heads else x, len(tokens.before))
            known = self._given[id(x)] = x, version, row
        return known[2]

    def wrapped(self, result: Any, places: list[Tokens | None]) -> Any:
        """The result with each tensor of tokens wrapped as `Unpadded`. `places` has an entry for each of its leaves."""
        if type(result) is Tensor and places[0] is not None:
            return Unpadded.of(self, result, places[0])
        leaves, structure = tree_flatten(result)
        pairs = zip(leaves, places, strict=True)
        return tree_unflatten([x if at is None else Unpadded.of(self, x, at) for x, at in pairs], structure)

    def unread(self, scores: Tensor) -> Tensor:
        """Wraps attention weights that a layer returns although the call has not asked for them.

        A read fails the pass.
        """

        def read() -> Tensor:
            self.fail(READ)
            return scores

        self.made.append(weakref.ref(found := Lazy(scores.shape, scores.dtype, scores.device, read)))
        return found

    def real_part(self, x: Any, index: Any) -> tuple[Any, ...] | None:
        """For `x[chosen]` with a bool [rows, length] that chooses only real tokens: the index into `x.held`.

        Else None.
        """
        chosen, *rest = index if type(index) is tuple and index else (index,)
        if type(x) is not Unpadded or x.tokens.before or any(each is not ... and each != slice(None) for each in rest):
            return None
        if type(chosen) is not Tensor or chosen.dtype != torch.bool or chosen.shape != self.padding.shape:
            return None
        real = self.padding.drop(chosen)
        if real[:, : self.padding.tokens].sum() != chosen.sum():
            return None
        return (real if self.mode is Mode.DROP else chosen,)

    def mask_for(self, mask: LazyMask) -> Tensor | None:
        """What the layers get for the attention mask in this pass."""
        assert mask.offered is not None
        if self.mode is Mode.WATCH and mask.offered.replaces_none:
            return None
        if self.mode is Mode.WATCH or (self.by_parts and mask.dtype != torch.float16):
            return mask.value
        if id(mask) not in self._given:
            bounds = mask.offered.bounds
            if self.by_parts:
                # A pad sees itself. Else its scores and the mask could all add up to -inf, and their softmax be NaN.
                self._given[id(mask)] = mask, 0, mask.value.clone()
                self._given[id(mask)][2].diagonal(0, -2, -1).zero_()
            elif self.mode is Mode.DROP:
                self._given[id(mask)] = mask, 0, LazyMask.of_row(self.padding.kept, mask, bounds)
            else:
                self._given[id(mask)] = mask, 0, mask.but(bounds=bounds, padding=self.padding, offered=None)
        return self._given[id(mask)][2]

    def is_padding_mask(self, x: Any) -> bool:
        if type(x) is not Tensor or x.shape != self.padding.shape or x.requires_grad:
            return False
        version = 0 if x.is_inference() else x._version
        if (known := self._masks.get(id(x))) is None or known[1] != version:
            known = self._masks[id(x)] = x, version, np.array_equal(x.cpu().float().numpy(), self.padding.is_real)
        return known[2]

    def sequences_for(self, mask: Tensor) -> Tensor:
        """What a convolution or a recurrence gets for the padding mask."""
        if self.mode is not Mode.DROP:
            return mask
        if type(mask) is Sequences:
            return Sequences.of((1, self.padding.kept), mask.bounds)
        if self._sequences is None:
            rows = self.padding.sequences(np.indices(self.padding.shape)[0])
            bounds = Bounds.of_sequences(rows, mask.device, True, None)
            self._sequences = Sequences.of((1, self.padding.kept), bounds, is_unpadded=True)
        return self._sequences

    def shared_for(self, given: Any) -> Any:
        """The layers' own copy of a dict that was empty when they first got it. None for any other."""
        if id(given) not in self._shared and not given:
            self._shared[id(given)] = given, type(given)()
        return self._shared.get(id(given), (None, None))[1]

    def show_shared(self) -> None:
        """Gives the model's dict a lazy tensor for each new entry of the layers' copy, so that a read is noticed."""
        for given, own in self._shared.values():
            for key in own.keys() - given.keys():
                given[key] = tuple([self._stand_in(x) for x in own[key]])

    def _stand_in(self, heads: Tensor) -> Tensor:
        def read() -> Tensor:
            return self.read(heads.transpose(1, 2), Tokens((), (), heads.dtype), READ).transpose(1, 2)

        (rows, length), (_, count, _, width) = self.padding.shape, heads.shape
        self.made.append(weakref.ref(found := Lazy((rows, count, length, width), heads.dtype, heads.device, read)))
        return found

    def cache_for(self, real: Any) -> Any:
        """What the layers get for the cache. The real one is filled only when it is read."""
        if self.mode is Mode.WATCH:
            return real
        if not self._caches:
            self._caches.append(cache.PendingLayers(cache.self_attention_cache(real), self._fill, self._is_to_come))
            length = self._cached_length if self.by_parts else None
            self._given[id(real)] = real, 0, cache.collector(self._note_cached, self._note_states, length)
        elif id(real) not in self._given:
            self.fail("its layers have several caches")
        return self._given[id(real)][2]

    def _cached_length(self, layer_idx: int = 0) -> int:
        return self.padding.shape[1] if layer_idx in self._cached else 0

    def _is_to_come(self, layer: int) -> bool:
        return not (self.is_over or layer in self._cached or layer in self._states)

    def _note_cached(self, k: Tensor, v: Tensor, layer: Any) -> None:
        if not self.is_over and self._cached.setdefault(layer, (k, v))[0] is not k:
            self.fail("a layer extends its cache within a call")

    def _note_states(self, layer: Any, find: Callable[..., Callable[[Any], None]]) -> None:
        if self.is_over:
            return
        if layer in self._states:
            self.fail("a layer extends its cache within a call")
        # `find` holds the results of the layer's projections, which only a backward to come would keep anyway.
        store = None if torch.is_grad_enabled() else self._found(find)
        self._states[layer] = find if store is None else lambda *_: store

    def _found(self, find: Callable[..., Callable[[Any], None]]) -> Callable[[Any], None]:
        return find(lambda x: self.padded(x, Tokens((), (), x.dtype)), torch.from_numpy(self.padding.is_real))

    def _fill(self, real: Any) -> None:
        if not self.is_over:
            self.fail("the model reads its cache within a call")
        with torch.inference_mode(self._is_inference), torch.enable_grad():
            for layer, pair in self._cached.items():
                heads = [x.transpose(1, 2) for x in pair]
                real.update(*[self.padded(x, Tokens((), (), x.dtype)).transpose(1, 2) for x in heads], layer)
            for find in self._states.values():
                self._found(find)(real)
        self._cached.clear()
        self._states.clear()

    def outcome(self) -> str | None:
        """For the report: None if the padding was dropped, and else the reason, which is "" with `unpad=False`."""
        watched = "this first padded call shows whether anything reads it"
        return self.reason or {Mode.DROP: None, Mode.PARTS: None, Mode.KEEP: "", Mode.WATCH: watched}[self.mode]

    def has_escaped(self) -> bool:
        """Whether anything still holds hidden states, now that the model has returned."""
        self._shared.clear()
        return any(reference() is not None for reference in self.made)

    def end(self, is_kept: bool) -> None:
        """Ends the pass, whose result `is_kept` or abandoned.

        It lets go of the cache, which is then freed with the output.
        """
        for pending in () if is_kept else self._caches:
            pending.withdraw()
        self.is_over, self._given, self._shared, self._caches, self.router_logits = True, {}, {}, [], []
        self.replay = None
        self.history.is_confirmed |= is_kept and self.reason is None
