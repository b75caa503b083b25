"""Proves that attention in a model's own code lets no pad's values reach a real token.

As in `tokenwise.py`, the code runs on meta tensors whose rows and length are primes. What is not made of the hidden
states, such as positions and biases, may go through any operator. What is made of them must go token by token, except
in `softmax(masked(q @ k^T)) @ v`.
"""

import enum
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tigon.patching.batch.tokenwise import MIXES, TokenAxes, meta
from tigon.patching.guards import Unrecognised

OWN_MASK = "it reads its mask in code of its own"
_HIDDEN = -1e4  # a score this low has a weight of exactly 0
_COPIES = frozenset({"alias", "detach", "clone", "expand", "_to_copy", "view", "_unsafe_view", "unsqueeze"})
_MATMULS = frozenset({"mm", "addmm", "bmm", "baddbmm", "mv"})


class Role(enum.Enum):
    """What is known of a tensor. All but `TOKENS` are for tensors of [..., queries, keys]."""

    TOKENS = enum.auto()  # each token's values depend on no pad, unless it is one
    SCORES = enum.auto()  # each query and key's value depends on no pad, unless one of them is a pad
    MASKED = enum.auto()  # scores, and those of a pad's key are hidden
    WEIGHTS = enum.auto()  # scores, and those of a pad's key are 0
    ADDS = enum.auto()  # a mask that is added to scores
    SEES = enum.auto()  # one that is true where a query sees a key
    HIDES = enum.auto()  # one that is false there


_MASKS = Role.ADDS, Role.SEES, Role.HIDES


class Flow(TokenAxes):
    """Follows the hidden states and the mask through each operator, and lists those operators in `calls`.

    If it `proves`, it also gives each result a `Role`, and raises `Unrecognised` where a pad could reach a real token.
    """

    def __init__(self, rows: int, length: int, proves: bool) -> None:
        super().__init__(rows, length)
        self.proves = proves
        self.roles: dict[Any, Role] = {}  # by storage, which views share
        self.scalars: dict[Any, float] = {}  # the meta device forgets them

    def role(self, x: Any) -> Role | None:
        return self.roles.get(x.untyped_storage()) if isinstance(x, Tensor) else None

    def given(self, x: Tensor, role: Role) -> Tensor:
        self.roles[x.untyped_storage()] = role
        return x

    def axes(self, x: Tensor) -> list[int]:
        """The axes of the rows and the length. For scores, those of the rows and the queries."""
        return super().axes(meta(x.shape[:-1], x.dtype) if self._is_square(x) else x)

    def _is_square(self, x: Tensor) -> bool:
        return x.shape[-2:] == (self.primes[1],) * 2

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        result = self.result_of(func, args, kwargs)
        inputs, outputs = ([x for x in tree_leaves(each) if isinstance(x, Tensor)] for each in ((args, kwargs), result))
        if name in ("full", "scalar_tensor") and not result.ndim:
            self.scalars[result.untyped_storage()] = args[-1]
        elif func._schema.is_mutable:
            self.scalars.clear()
        if name.startswith("new_") or name.endswith("_like") or not any(map(self.role, inputs)):
            return result
        if name == "alias" or (name == "slice" and result.shape == args[0].shape):
            return result
        self.calls.append((name,))
        role = self._role_of(func, name.removesuffix("_"), args, kwargs, result) if self.proves else Role.TOKENS
        # A write to a view of any other tensor could be read back at another position.
        unfollowed = [x.untyped_storage() for x in inputs if self.role(x) is None]
        for x in outputs:
            is_laid_out = not self.proves or (self.axes(x) and self._is_square(x) == (role is not Role.TOKENS))
            if not is_laid_out or x.untyped_storage() in unfollowed:
                raise Unrecognised(MIXES)
        for x in outputs:
            self.given(x, Role.SCORES if x is not outputs[0] and role is not Role.TOKENS else role)
        return result

    def _role_of(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> Role:
        roles = [self.role(x) for x in tree_leaves((args, kwargs))]
        if any(role in _MASKS for role in roles):
            if func._schema.is_mutable and roles[0] in _MASKS:
                raise Unrecognised(OWN_MASK)
            return self._with_mask(name, args, kwargs, roles, result)
        if name in _MATMULS:
            return self._matmul(args[-2], args[-1], self.role(args[0]) if len(args) > 2 else None)
        is_pointwise = torch.Tag.pointwise in func.tags or name in ("where", "masked_fill", "native_dropout")
        if set(roles) <= {None, Role.TOKENS}:
            if not self._is_by_token(func, name, args, kwargs, result):
                raise Unrecognised(MIXES)
            is_spread = (is_pointwise or name == "expand") and self._is_square(tree_leaves(result)[0])
            return Role.SCORES if is_spread else Role.TOKENS
        if (first := roles[0]) is not None and self._is_copy(name, args[0], result):
            return first if result.is_floating_point() else Role.SCORES
        if name in ("_softmax", "_safe_softmax") and first is Role.MASKED and args[1] in (-1, result.ndim - 1):
            return Role.WEIGHTS
        if not is_pointwise:
            raise Unrecognised(MIXES)
        if name == "add" and Role.MASKED in roles and Role.SCORES in roles and not kwargs:
            return Role.MASKED
        if name == "maximum" and first is Role.MASKED and self._hides(args[1]):
            return Role.MASKED
        is_dropout = name in ("mul", "native_dropout") and first is Role.WEIGHTS and not any(roles[1:])
        return Role.WEIGHTS if is_dropout else Role.SCORES

    def _matmul(self, a: Tensor, b: Tensor, bias: Role | None) -> Role:
        """The role of `a @ b`. Only attention weights may be summed over tokens."""
        roles = self.role(a), self.role(b)
        if roles == (Role.WEIGHTS, Role.TOKENS) and bias is None:
            return Role.TOKENS
        if not set(roles) <= {None, Role.TOKENS} or any(a.shape[-1] % prime == 0 for prime in self.primes):
            raise Unrecognised(MIXES)
        return Role.SCORES if a.shape[-2] == b.shape[-1] == self.primes[1] else Role.TOKENS

    def _with_mask(self, name: str, args: Any, kwargs: dict[str, Any], roles: list[Any], result: Any) -> Role:
        if self._is_copy(name, args[0], result) and result.is_floating_point() == args[0].is_floating_point():
            return roles[0]
        if name == "ne" and roles[0] is Role.ADDS and self._scalar(args[1]) == 0:
            return Role.HIDES
        if name == "where" and roles[0] is Role.SEES and self._scalar(args[1]) == 0 and self._hides(args[2]):
            return Role.ADDS
        if name == "add" and set(roles) in ({Role.SCORES, Role.ADDS}, {Role.MASKED, Role.ADDS}) and not kwargs:
            return Role.MASKED
        if name == "masked_fill" and roles[:2] == [Role.SCORES, Role.HIDES] and self._hides(args[2]):
            return Role.MASKED
        raise Unrecognised(OWN_MASK)

    def _is_copy(self, name: str, x: Any, result: Any) -> bool:
        if name not in _COPIES or not (self._is_square(x) and self._is_square(result)):
            return False
        return "view" not in name or (x.dtype == result.dtype and self._keeps_order(x, result))

    def _scalar(self, x: Any) -> float | None:
        return self.scalars.get(x.untyped_storage()) if isinstance(x, Tensor) else x

    def _hides(self, x: Any) -> bool:
        return (self._scalar(x) or 0) <= _HIDDEN
