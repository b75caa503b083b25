"""What the statistics of logits and of a linear head share: the choice of passes, and their operators' shapes."""

from types import ModuleType

import torch
from torch import Tensor

from tigon.ops.token_stats import plain
from tigon.ops.token_stats.sums import FIELDS, Answers, Found, Question
from tigon.runtime.operator import Values

UPSTREAM = dict.fromkeys([f"d_{name}" for name in Answers._fields], Tensor | None)


def fake_results(question: Question, dtype: torch.dtype, predict: bool) -> Values:
    """What both operators give: the fields of `Answers` and of `Found`, and the predicted classes."""
    ids, tokens = question.ids, question.ids.shape[0]

    def new(*shape: int) -> Tensor:
        return ids.new_empty(shape, dtype=dtype)

    found = Found(new(tokens, FIELDS), new(*ids.shape))
    given = Answers(new(tokens), new(*ids.shape), new(tokens), new(tokens) if question.moment else None)
    return *given, *found, ids.new_empty(tokens) if predict else None


def passes_for(question: Question) -> ModuleType:
    """The module that has its `read` and `write_gradient`."""
    if not question.kernels:
        return plain
    from tigon.ops.token_stats import kernels

    return kernels
