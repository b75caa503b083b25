"""Tells whether calling a module may run a collective, in which case every rank must call it equally often."""

import torch.distributed as dist
from torch import nn

from tigon.patching.guards import hooks_of, is_wrapped
from tigon.runtime.sharding import any_dtensor

# The layers of these compute on one rank. FSDP's wrapper, for one, is in `torch.distributed`.
_LOCAL_PACKAGES = ("torch.nn.", "peft.", "bitsandbytes.", "torchao.", "transformers.", "tigon.")


def may_communicate(module: nn.Module) -> bool:
    """Whether a call of one of its children may run a collective, such as FSDP's gather of weights."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return False
    for part in (part for child in module.children() for part in child.modules()):
        is_foreign = not type(part).__module__.startswith(_LOCAL_PACKAGES) or hooks_of(part) or is_wrapped(part)
        if is_foreign and next(part.parameters(), None) is not None:
            return True
    return any_dtensor(*module.parameters())
