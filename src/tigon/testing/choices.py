"""Makes several runs of a model take the same discrete and random choices.

One rounding can send a token to another expert, and dropout draws another mask in another dtype. Either moves the
gradients by far more than a wrong kernel need.
"""

import collections
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tigon.patching import Padding

_DRAWS = (
    *(torch.rand, torch.rand_like, torch.randn, torch.randn_like, torch.bernoulli, torch.multinomial),
    *(Tensor.uniform_, Tensor.normal_, Tensor.exponential_, Tensor.bernoulli_, Tensor.bernoulli),
)
_DROPOUT_P = 4  # the index of `dropout_p` among the arguments of `scaled_dot_product_attention`


class SameChoices(TorchFunctionMode):
    """The first run inside this mode makes the choices, and each later one repeats them."""

    spares_fusions = True  # other modes turn the fusions off, but this one changes no call that a kernel replaces

    def __init__(self, attention_mask: Tensor | None = None) -> None:
        """A run that drops the padding of this mask takes the choices that were made at its real tokens."""
        super().__init__()
        self.padding: Padding | None = None
        if attention_mask is not None and attention_mask.ndim == 2 and not attention_mask.all():
            self.padding = Padding(attention_mask.bool().cpu().numpy())
        self._chosen: dict[tuple[Any, ...], Tensor] = {}
        self._calls: collections.Counter[tuple[Any, ...]] = collections.Counter()

    def __enter__(self) -> "SameChoices":
        self._calls.clear()
        return super().__enter__()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, Tensor.topk):
            return self._topk(*args, **kwargs)
        if func is F.dropout:
            return self._dropout(*args, **kwargs)
        if func is F.scaled_dot_product_attention:  # its mask is drawn inside the kernel, out of reach
            if len(args) > _DROPOUT_P:
                return func(*args[:_DROPOUT_P], 0.0, *args[_DROPOUT_P + 1 :], **kwargs)
            return func(*args, **kwargs | {"dropout_p": 0.0})
        result = func(*args, **kwargs)
        if func in _DRAWS:
            result.detach().copy_(self._first(func.__name__, result))
        return result

    def _first(self, kind: str, choice: Tensor) -> Tensor:
        """What the first run chose at this point, without its padding if this run has dropped that."""
        if (padding := self.padding) is not None:
            for padded, leading in ((padding.shape, (1, padding.kept)), ((padding.is_real.size,), (padding.kept,))):
                key = kind, (*padded, *(rest := choice.shape[len(leading) :]))
                if choice.shape[: len(leading)] == leading and (*key, self._calls[key] + 1) in self._chosen:
                    self._calls[key] += 1
                    first = self._chosen[*key, self._calls[key]]
                    return padding.drop(first.reshape(*padding.shape, *rest)).view(choice.shape)
        key = kind, tuple(choice.shape)
        self._calls[key] += 1
        return self._chosen.setdefault((*key, self._calls[key]), choice.detach().clone())

    def _topk(self, input: Tensor, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
        indices = self._first("topk", input.topk(k, dim, *args, **kwargs).indices).clone()
        return torch.return_types.topk((input.gather(dim, indices), indices))

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not training or p in (0, 1):
            return F.dropout(input, p, training, inplace)
        keep = self._first("dropout", torch.rand(input.shape, device=input.device) >= p)
        return (input.mul_(keep) if inplace else input * keep).div_(1 - p)
