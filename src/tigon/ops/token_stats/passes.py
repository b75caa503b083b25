"""What the operators on logits and on a linear head share: the choice of kernels or PyTorch, and their outputs."""

from types import ModuleType

import torch
from torch import Tensor

from tigon.ops.token_stats import plain
from tigon.ops.token_stats.sums import FIELDS, Outputs, Reduced, Request
from tigon.runtime.operator import Values

UPSTREAM = dict.fromkeys([f"d_{name}" for name in Outputs._fields], Tensor | None)


def empty_results(request: Request, dtype: torch.dtype, predict: bool) -> Values:
    """Allocates an operator's results: the fields of `Outputs`, those of `Reduced`, and the predicted classes."""
    ids, tokens = request.ids, request.ids.shape[0]

    def new(*shape: int) -> Tensor:
        return ids.new_empty(shape, dtype=dtype)

    found = Reduced(new(tokens, FIELDS), new(*ids.shape))
    given = Outputs(new(tokens), new(*ids.shape), new(tokens), new(tokens) if request.moment else None)
    return *given, *found, ids.new_empty(tokens) if predict else None


def passes_for(request: Request) -> ModuleType:
    """Returns the module whose `read` and `write_gradient` serve this request."""
    if not request.kernels:
        return plain
    from tigon.ops.token_stats import kernels

    return kernels
