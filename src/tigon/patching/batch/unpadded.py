"""The hidden states between a model's layers, while those compute no padding.

The model's own code sees a tensor of the padded shape. What it does to each token by itself is done to the real tokens.
Anything else would read results that were never computed, so the tensor tells its `Pass`.
"""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from tigon.patching.batch.lazy import Lazy
from tigon.patching.batch.tokenwise import Tokens, meta, results_of
from tigon.patching.guards import Unrecognised
from tigon.patching.recording.objects import is_constant
from tigon.patching.variants import in_own_thread
from tigon.runtime.modes import inside_autograd_function

if TYPE_CHECKING:
    from tigon.patching.batch.passes import Pass

READ = "the model's code reads the results at its padding"


class Unpadded(Lazy):
    """A tensor of the padded shape, of which only the real tokens were computed."""

    source: "Pass"
    held: Tensor  # the data, in the layout that the layers use in this pass
    tokens: Tokens

    @staticmethod
    def of(source: "Pass", held: Tensor, tokens: Tokens) -> "Unpadded":
        rows, length = source.padding.shape
        shape = (*tokens.before, *((rows * length,) if tokens.is_flat else (rows, length)), *tokens.after)
        read = functools.partial(source.read, held, tokens, READ)
        if source.only_watches:  # the call goes on after a read, so autograd must know this tensor
            self = held.as_subclass(Unpadded)
            self.make = read
        else:
            self = Unpadded(shape, held.dtype, held.device, read)
        self.source, self.held, self.tokens = source, held, tokens._replace(dtype=held.dtype)
        source.made.append(weakref.ref(self))
        return self

    @classmethod
    def use(cls, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        own = [x for x in leaves if type(x) is Unpadded]
        source, is_whole = own[0].source, not any("value" in vars(x) or x.tokens.is_flat for x in own)
        if is_whole and all(x.source is source for x in own) and not inside_autograd_function():
            if func in (Tensor.__getitem__, Tensor.__setitem__) and (index := source.real_part(args[0], args[1])):
                return func(args[0].held, index, *args[2:])
            if func is Tensor.__getitem__ and not (source.only_watches or source.gives_zeros) and _picks_one(*args):
                return Pooled.of(func, args)
            if func in (Tensor.view, Tensor.reshape) and args[0] is own[0] and _keeps_shape(func, args, kwargs):
                return own[0]
            if func is Tensor.to and len(own) == 1 and args[0] is own[0]:  # the meta device cannot be left
                return Unpadded.of(source, own[0].held.to(*args[1:], **kwargs), own[0].tokens)
            kinds = tuple(_kind(source, x) for x in leaves)
            if None not in kinds and (results := _results(func, structure, kinds, leaves[0] is own[0])) is not None:
                held = [source.held(x, k) if type(k) is Tokens else x for x, k in zip(leaves, kinds, strict=True)]
                args, kwargs = tree_unflatten(held, structure)
                if (result := func(*args, **kwargs)) is held[0] and leaves[0] is own[0]:
                    return own[0]
                return source.wrapped(result, results)
        return super().use(func, args, kwargs)


class Pooled(Lazy):
    """One position of each row, and what a pooler makes of it. A language model may compute that, and never use it."""

    @staticmethod
    def of(func: Callable[..., Any], args: Any) -> "Pooled":
        shape = func(*[meta(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in args]).shape
        return Pooled(shape, args[0].dtype, args[0].device, lambda: Lazy.use(func, args, {}))

    @classmethod
    def use(cls, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func in (torch.nn.functional.linear, torch.tanh) and not kwargs and type(args[0]) is Pooled:
            return Pooled.of(func, args)
        return super().use(func, args, kwargs)


def _picks_one(x: Any, index: Any) -> bool:
    if type(x) is not Unpadded or type(index) is not tuple:
        return False
    return [type(each) for each in index] in ([slice, int], [slice, int, slice]) and not x.tokens.before


def _keeps_shape(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    like = torch.empty(args[0].shape, dtype=args[0].dtype, device="meta")
    return (found := func(like, *args[1:], **kwargs)).shape == like.shape and found.dtype == like.dtype


def _kind(source: "Pass", x: Any) -> Any:
    """A hashable description of an argument. None if it cannot be made on the meta device."""
    if isinstance(x, Tensor):
        if (tokens := source.tokens_in(x)) is not None:
            return tokens
        return None if isinstance(x, Lazy) else (Tensor, x.shape, x.dtype)
    if type(x) is slice:
        return (slice, x.start, x.stop, x.step) if is_constant((x.start, x.stop, x.step)) else None
    return (type(x), x) if is_constant(x) else None


@functools.lru_cache(maxsize=256)
def _results(func: Any, structure: Any, kinds: tuple[Any, ...], may_write: bool) -> list[Tokens | None] | None:
    """Where the tokens are in the results of `func`. None unless it goes token by token and returns only such tensors.

    `may_write` allows it to write to its first argument.
    """

    def made(kind: Any, rows: int, length: int) -> Any:
        if type(kind) is Tokens:
            return kind.made(rows, length)
        return meta(*kind[1:]) if kind[0] is Tensor else slice(*kind[1:]) if kind[0] is slice else kind[1]

    def run(rows: int, length: int) -> Any:
        leaves = [made(kind, rows, length) for kind in kinds]
        args, kwargs = tree_unflatten(leaves, structure)
        result = func(*args, **kwargs)
        if any(x._version for x in leaves[may_write:] if isinstance(x, Tensor)):
            raise Unrecognised(READ)
        return result

    sizes = [size for kind in kinds for part in kind if isinstance(part, tuple) for size in part if type(size) is int]
    try:
        results = in_own_thread(results_of, run, sizes)
    except (Unrecognised, Exception):  # any function of PyTorch's, on made-up input
        return None
    return results if results and None not in results else None
