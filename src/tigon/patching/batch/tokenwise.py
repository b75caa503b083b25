"""Proves that code treats each token by itself, wherever it stands and however many there are.

The code runs on meta tensors whose rows and length are primes, so that those axes can be told from all others in every
tensor. Each operator must be of a kind that is known, and must keep them whole. A second run, on one very long row,
shows any branch on the length and any number computed from it.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tigon.patching.guards import Unrecognised

MIXES = "it mixes tokens in another way than attention"
COUNTS = "it reads the row's length, or a token's index in it"
LONG = 1_000_003

_RESHAPES = frozenset({"view", "_unsafe_view", "_reshape_alias"})
# Which of these a piece of code calls depends on the shapes, so they are left out when two runs are compared.
LAYOUT = _RESHAPES | {
    "alias", "detach", "clone", "expand", "permute", "transpose", "t", "squeeze", "unsqueeze", "lift_fresh",
    "mm", "addmm", "bmm", "baddbmm", "mv",
}  # fmt: skip
_FILLS = frozenset({
    "empty", "zeros", "ones", "full", "new_empty", "new_zeros", "new_ones", "new_full", "empty_like", "zeros_like",
    "ones_like", "full_like", "fill", "zero", "rand", "randn", "rand_like", "randn_like", "bernoulli", "uniform",
    "normal", "exponential",
})  # fmt: skip
# If these mixed tokens, one of their results would lack an axis. Beyond them, any operator that PyTorch tags pointwise.
_BY_TOKEN = frozenset({
    "_to_copy", "copy", "where", "masked_fill", "native_dropout", "view_as_complex", "view_as_real", "embedding",
    "native_layer_norm", "_fused_rms_norm", "gelu", "silu", "softplus", "floor_divide", "log_sigmoid_forward", "rsub",
    "hardtanh", "leaky_relu", "elu", "mish", "_prelu_kernel", "polar", "complex",
})  # fmt: skip


class Tokens(NamedTuple):
    """A tensor of [*before, rows, length, *after], or with the two flattened into one.

    If it `spans_heads`, it is [rows, 1, length, *after], and `before` is that 1.
    """

    before: tuple[int, ...]
    after: tuple[int, ...]
    dtype: torch.dtype
    is_flat: bool = False
    spans_heads: bool = False

    def made(self, rows: int, length: int) -> Tensor:
        return meta((*((rows, 1) if self.spans_heads else (*self.before, rows)), length, *self.after), self.dtype)


def meta(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor on the meta device. Any floating dtype becomes fp32, since autocast does not work there."""
    return torch.empty(tuple(shape), dtype=torch.float32 if dtype.is_floating_point else dtype, device="meta")


def primes_beside(sizes: Iterable[int]) -> tuple[int, int]:
    """Two primes, for a probe's rows and length, that divide none of these sizes."""
    taken = math.lcm(*filter(None, sizes))
    is_free = (n for n in itertools.count(7, 2) if taken % n and all(n % factor for factor in range(3, n, 2)))
    return next(is_free), next(is_free)


def results_of(run: Callable[[int, int], Any], sizes: Iterable[int]) -> list[Tokens | None]:
    """Proves that `run(rows, length)` goes token by token, and returns where the tokens are in each leaf of its result.

    Raises `Unrecognised`.
    """
    rows, length = primes_beside(sizes)
    with TokenAxes(rows, length) as padded:
        results = tree_leaves(run(rows, length))
    with TokenAxes(LONG) as unpadded:
        run(1, LONG)
    if padded.calls != unpadded.calls:
        raise Unrecognised(COUNTS)
    return [padded.tokens_of(x) for x in results]


class TokenAxes(TorchDispatchMode):
    """Follows the axes whose sizes are multiples of the `primes`, and refuses an operator that works along one."""

    def __init__(self, *primes: int) -> None:
        super().__init__()
        self.primes = primes
        # By a merged axis's size and a prime in it: the product of the factors ahead of that. Rows come first.
        self.ahead = {(math.prod(primes), prime): math.prod(primes[:at]) for at, prime in enumerate(primes)}
        self.calls: list[tuple[Any, ...]] = []

    def axes(self, x: Tensor) -> list[int]:
        """For each prime, the axis of `x` that holds it. Empty if `x` has no tokens."""
        found = [[at for at, size in enumerate(x.shape) if size and size % prime == 0] for prime in self.primes]
        if not any(found):
            return []
        if any(len(axes) != 1 for axes in found) or any(x.numel() % prime**2 == 0 < x.numel() for prime in self.primes):
            raise Unrecognised(MIXES)
        return [axes[0] for axes in found]

    def tokens_of(self, x: Any) -> Tokens | None:
        if not isinstance(x, Tensor) or not (axes := self.axes(x)):
            return None
        first, last = axes
        if tuple(x.shape[first : last + 1]) not in (self.primes, (math.prod(self.primes),)):
            raise Unrecognised("it returns its tokens in another layout")
        return Tokens(tuple(x.shape[:first]), tuple(x.shape[last + 1 :]), x.dtype, first == last)

    @staticmethod
    def result_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return func(*args, **kwargs)
        except (NotImplementedError, RuntimeError) as error:
            name = func.overloadpacket.__name__.removesuffix("_")
            raise Unrecognised(f"it calls {name}, whose result depends on more than shapes") from error

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        given = tree_leaves((args, kwargs))
        tensors = [x for x in given if isinstance(x, Tensor)]
        inputs = [x for x in tensors if self.axes(x)]
        result = self.result_of(func, args, kwargs)
        outputs = [x for x in tree_leaves(result) if isinstance(x, Tensor) and x.numel()]
        if name == "arange" and any(size % prime == 0 for size in result.shape for prime in self.primes):
            raise Unrecognised(COUNTS)
        has_tokens = [bool(self.axes(x)) for x in outputs]
        if name not in _FILLS:
            if any(has_tokens) and not inputs and name != "expand":
                raise Unrecognised(COUNTS)
            if inputs and not (all(has_tokens) and self._is_by_token(func, name, args, kwargs, result)):
                raise Unrecognised(MIXES)
        is_whole_slice = name == "slice" and result.shape == args[0].shape
        if name not in LAYOUT and not is_whole_slice:
            numbers = [x for x in (*args, *kwargs.values()) if isinstance(x, (int, float))]
            self.calls.append((name, numbers, [x.tolist() for x in tensors if x.is_cpu and x.numel() == 1]))
        return result

    def _is_by_token(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        if name in _RESHAPES:
            return self._keeps_order(args[0], result)
        if name in LAYOUT or name in _BY_TOKEN or torch.Tag.pointwise in func.tags:
            return True
        if name == "slice" and result.shape == args[0].shape:
            return True
        if name == "constant_pad_nd":
            return not any(
                args[1][2 * (args[0].ndim - 1 - axis) :][:2] not in ([], [0, 0]) for axis in self.axes(args[0])
            )
        if name == "repeat":
            return all(args[1][axis - args[0].ndim] == 1 for axis in self.axes(args[0]))
        if name == "index":  # a table, by each token's index into it; or each token's channels, by one index for all
            return not any(args[1][axis] is not None for axis in self.axes(args[0]) if axis < len(args[1]))
        # Any other must name the axes that it works along.
        schema = func._schema.arguments
        named = {x.name: x.default_value for x in schema} | dict(zip((x.name for x in schema), args, strict=False))
        dims = tree_leaves((named | kwargs).get("dim", (named | kwargs).get("dims")))
        first = result if name == "stack" else tree_leaves(args)[0]
        if func.namespace != "aten" or not dims or None in dims or not isinstance(first, Tensor):
            return False
        return set(self.axes(first)).isdisjoint(dim % max(first.ndim, 1) for dim in dims)

    def _keeps_order(self, x: Tensor, result: Tensor) -> bool:
        """Whether a reshape keeps each token's elements together: as many elements lie before each prime as before."""
        for prime, old, new in zip(self.primes, self.axes(x), self.axes(result), strict=True):
            ahead = math.prod(x.shape[:old]) * self.ahead.get((x.shape[old], prime), 1)
            factor, rest = divmod(ahead, math.prod(result.shape[:new]))
            size = result.shape[new]
            if rest or size % (factor * prime) or self.ahead.setdefault((size, prime), factor) != factor:
                return False
        return True
