"""Tensors that know their shape and dtype, and are computed only if something reads their values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

METADATA = frozenset({
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "is_meta")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, torch.is_floating_point),
})  # fmt: skip


class Lazy(Tensor):
    """A tensor without memory, which calls `make` at the first use of its values. Autograd does not track it."""

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, make: Callable[[], Tensor]) -> Any:
        self = Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)
        self.make = make
        return self

    make: Callable[[], Tensor]

    @functools.cached_property
    def value(self) -> Tensor:
        return self.make()

    @classmethod
    def use(cls, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Handles a PyTorch function that needs more than the shape, dtype or device."""
        args, kwargs = computed((args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        return cls.use(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return Lazy.use(func, args, kwargs or {})


def computed(tree: Any) -> Any:
    """The same nested containers, with each `Lazy` tensor replaced by its value."""
    return tree_map_only(Lazy, lambda x: x.value, tree)
