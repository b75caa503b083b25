"""Runs one program on Liger's losses and on their adapters."""

import dataclasses

import torch


class Inputs:
    """Each instance draws the same tensors anew, since Liger writes over some."""

    def __init__(self, device="cpu", dtype=torch.float32):
        self.device, self.dtype, self.leaves = device, dtype, []
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape, scale=1.0, then=lambda x: x):
        return then(scale * torch.randn(shape, generator=self.generator)).to(self.device, self.dtype)

    def leaf(self, *shape, **options):
        self.leaves.append(self.normal(*shape, **options).requires_grad_())
        return self.leaves[-1]

    def ids(self, classes, *shape, ignored=None):
        """With `ignored`, every third id is that."""
        ids = torch.randint(classes, shape, generator=self.generator)
        if ignored is not None:
            ids.view(-1)[::3] = ignored
        return ids.to(self.device)

    def ragged(self, *lengths):
        return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().to(self.device)


def outcome(program, library, inputs, differentiable=1):
    """What `program(library, inputs)` returns: its outline, its tensors, and the gradients through the first."""
    tensors = []

    def outline(x):
        if isinstance(x, torch.Tensor):
            tensors.append(x)
            return x.dtype, x.shape
        parts = list(vars(x).values()) if dataclasses.is_dataclass(x) else x
        return x if x is None else (type(x).__name__, [outline(part) for part in parts])

    shape, losses = outline(program(library, inputs)), tensors[:differentiable]
    upstream = [(inputs.normal(*loss.shape) + 3).to(loss.dtype) for loss in losses]
    values = [x.detach().clone() for x in tensors]
    return shape, values, torch.autograd.grad(losses, inputs.leaves, upstream) if losses else ()


def assert_same(program, ours, peer, device="cpu", dtype=torch.float32, differentiable=1):
    """The same structure, dtypes, values and gradients. Each tensor's error is measured against its largest value."""
    found, expected = (outcome(program, x, Inputs(device, dtype), differentiable) for x in (ours, peer))
    assert found[0] == expected[0]
    assert all(gradient.any() for gradient in expected[2])
    share = 2e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    for index, (x, y) in enumerate(zip((*found[1], *found[2]), (*expected[1], *expected[2]), strict=True)):
        bound = share * y.abs().max().item() if y.is_floating_point() else 0
        torch.testing.assert_close(x, y, rtol=0, atol=bound, msg=lambda text, index=index: f"tensor {index}: {text}")


def ids(value):
    return ",".join(f"{k}={v}" for k, v in value.items()) or "defaults" if isinstance(value, dict) else None
