"""Small helpers for calling any op with its spec's arguments."""

import torch
from torch.utils._pytree import tree_leaves


def trained(given):
    return {name: x for name, x in given.items() if isinstance(x, torch.Tensor) and x.requires_grad}


def with_gradients_for(given, names):
    """The same values as fresh leaves, of which only `names` require a gradient."""
    return {**given, **{name: x.detach().requires_grad_(name in names) for name, x in trained(given).items()}}


def tensors(result):
    """Without the None of what was not asked for."""
    return [y for y in tree_leaves(result) if y is not None]


def gradients(result, given, **options):
    """Under an upstream gradient that differs from element to element, and is the same at every call."""
    outputs = [y for y in tensors(result) if y.requires_grad]
    if not outputs:
        return ()
    upstream = [torch.arange(1, y.numel() + 1, device=y.device).cos().view(y.shape).to(y.dtype) for y in outputs]
    return torch.autograd.grad(outputs, list(trained(given).values()), upstream, **options)


def outputs_and_gradients(op, given):
    result = op(**given)
    return [*(y.detach() for y in tensors(result)), *gradients(result, given)]


def assert_same_bits(found, expected):
    for position, (x, y) in enumerate(zip(tree_leaves(found), tree_leaves(expected), strict=True)):
        assert x.dtype == y.dtype and torch.equal(x, y), f"tensor {position} differs"
