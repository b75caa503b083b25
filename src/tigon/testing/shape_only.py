"""Runs calls of a model's size on the CPU in no time and no memory, by leaving out the arithmetic."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_LARGE = 2**18  # elements of a float tensor; integers are always computed, since the host reads and checks some


@contextlib.contextmanager
def shape_only_tensors() -> Iterator[None]:
    """An operator that reads or makes a large tensor returns zeros, in pages that are never touched, and so free."""
    # An op that saw the mode would take its traced form, whose launches differ.
    with _ShapeOnly(), mock.patch.object(torch._C, "_len_torch_dispatch_stack", lambda: 0):
        yield


def fill_what_the_host_reads(kernel: str, arguments: dict[str, Any]) -> None:
    """Does the work of the one kernel whose result the host reads: the count of scored tokens sizes later launches."""
    if kernel == "tigon_prepare_targets":
        target = arguments["target"].flatten().long()
        ignored = target == arguments["ignore_index"]
        arguments["indices"].copy_(target.masked_fill(ignored, -1))
        arguments["count"].copy_((~ignored).sum())


class _ShapeOnly(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op._schema.is_mutable and _any_large(args, kwargs):
            return kwargs.get("out", args[0])
        if not (op.is_view or op._schema.is_mutable or op is torch.ops.aten._unsafe_view.default):
            shapes = _on_meta(op, args, kwargs)
            if shapes is not None and _any_large(args, kwargs, shapes):
                return tree_map_only(Tensor, _untouched_zeros, shapes)
        return op(*args, **kwargs)


def _on_meta(op: Any, args: Any, kwargs: Any) -> Any:
    """The operator's result on the meta device, or None if its shape depends on values."""
    args, kwargs = tree_map_only(
        Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), (args, kwargs)
    )
    if "device" in kwargs:
        kwargs["device"] = torch.device("meta")
    try:
        return op(*args, **kwargs)
    except RuntimeError:
        return None


def _any_large(*trees: Any) -> bool:
    return any(isinstance(x, Tensor) and x.is_floating_point() and x.numel() > _LARGE for x in tree_leaves(trees))


def _untouched_zeros(like: Tensor) -> Tensor:
    storage = torch.from_numpy(np.zeros(like.untyped_storage().nbytes(), np.uint8)).untyped_storage()
    return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())
