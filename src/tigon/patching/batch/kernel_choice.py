"""Chooses between cuDNN and attention by bounds, for rows that need no mask.

cuDNN is the fastest on a shape that it has met, and takes tenths of a second to plan for a new one. So it gets a
module's first shape, any that goes on recurring, and any so large that one step repays the plan. The two round
differently, and a checkpoint's second pass or a policy's pass without gradients must match its partner. So a shape
moves to cuDNN only during an optimizer step.
"""

from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

RECURRENCES = 8  # training calls in a row, after which a shape is worth a plan
# Multiply-adds in q @ k.T. From here on, cuDNN saves a model of 16 layers more in one step than a plan costs.
LARGE = 2**41
NARROW = 64  # up to this width, long rows take about as long by bounds as in cuDNN


class KernelChoice:
    """The shapes that one attention module gives to cuDNN, and how often its last shape has recurred."""

    def __init__(self) -> None:
        self.planned: set[torch.Size] = set()
        self.shape = torch.Size()
        self.count = 0
        self.weights: set[int] = set()

    def prefers_cudnn(self, module: nn.Module, shape: torch.Size) -> bool:
        """`shape` is that of q: [rows, heads, length, width]."""
        if shape[3] > NARROW and shape.numel() * shape[2] >= LARGE:
            return True
        if not self.planned:
            self.planned.add(shape)
        if torch.is_grad_enabled():
            self.shape, self.count = shape, self.count + 1 if shape == self.shape else 1
            if self.count == RECURRENCES and shape not in self.planned:
                self.weights = {id(weight) for weight in module.parameters() if weight.requires_grad}
                _waiting.add(self)
                if not _hooks:
                    _hooks.append(register_optimizer_step_post_hook(_after_step))
        return shape in self.planned


_waiting: WeakSet[KernelChoice] = WeakSet()
_hooks: list[Any] = []


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or not _waiting:
        return
    stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    for choice in list(_waiting):
        if choice.count < RECURRENCES:
            _waiting.discard(choice)
        elif not stepped.isdisjoint(choice.weights):
            choice.planned.add(choice.shape)
            _waiting.discard(choice)
