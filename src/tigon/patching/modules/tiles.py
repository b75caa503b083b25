"""`mlp_tile` for an MLP whose projections must be called, such as quantised ones."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tigon.patching.collectives import may_communicate
from tigon.patching.guards import hooks_of


def call_in_tiles(module: nn.Module, call: Callable[[Tensor], Tensor], x: Tensor, tile: int) -> Tensor:
    """`call(x)` on `tile` tokens at a time, each tile under a checkpoint.

    Where that is unsafe, it warns and does not.
    """
    if type(x) is not Tensor or x.shape[:-1].numel() <= tile:
        return call(x)
    if any(p.requires_grad and p.element_size() < 4 for p in module.parameters()):
        reason = "its projections must be called, and their gradients would then be summed in 16 bits"
    elif any(hooks_of(part) for child in module.children() for part in child.modules()):
        reason = "a hook on one of its projections expects all tokens at once"
    elif may_communicate(module):
        reason = "its projections may be sharded one by one, and each rank would gather them once for each of its tiles"
    else:
        tiles = [_checkpointed(module, call, rows[None])[0] for rows in x.flatten(0, -2).split(tile)]
        return torch.cat(tiles).unflatten(0, x.shape[:-1])
    warnings.warn(f"Tigon ignores mlp_tile in a {type(module).__name__}, because {reason}.", stacklevel=1)
    return call(x)


def _checkpointed(module: nn.Module, call: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`call(x)` under a checkpoint that keeps the present weights, which a caller's `functional_call` may swap out."""
    holder: Any = nn.ModuleList([module])
    holder.forward = call
    weights = dict(holder.named_parameters()) | dict(holder.named_buffers())
    first = [call]  # as it is, so that a buffer which it replaces stays replaced

    def run(x: Tensor) -> Tensor:
        return first.pop()(x) if first else torch.func.functional_call(holder, dict(weights), x)

    return checkpoint(run, x, use_reentrant=False)
