"""Runs functions forward and backward on one set of arguments, with other tensors put in their places."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

from tigon.testing.memory import poisoned_allocations

Tensors = dict[str, Tensor]


class Call:
    """A call's arguments, and the autocast state in which it was made."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._arguments = (tuple(args), dict(kwargs))
        self._names: dict[int, str] = {}  # by identity, since a tensor passed twice is one input
        self.inputs: Tensors = {}
        for parameter, value in [*zip(_positional_names(function, len(args)), args, strict=True), *kwargs.items()]:
            for name, x in named_leaves(parameter, value).items():
                if isinstance(x, Tensor) and id(x) not in self._names:
                    self._names[id(x)], self.inputs[name] = name, x
        devices = [x.device for x in self.inputs.values() if not x.is_cpu]
        self._device = devices[0] if devices else torch.device("cpu")
        kind = self._device.type
        self._autocast_dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def forward(self, function: Callable[..., Any], inputs: Tensors, *, autocast: bool = True) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda x: inputs[self._names[id(x)]], self._arguments)
        with self._isolated(self._autocast_dtype if autocast else None):
            return function(*args, **kwargs)

    def backward(self, outputs: Mapping[str, Any], inputs: Tensors, upstream: Tensors) -> Tensors:
        """The gradient of each input that gets one. As in training, backward runs outside autocast."""
        wanted = {gradient_name(name): x for name, x in inputs.items() if x.requires_grad}
        roots = [name for name in upstream if outputs[name].requires_grad]
        if not wanted or not roots:
            return {}
        with self._isolated(None):
            gradients = torch.autograd.grad(
                [outputs[n] for n in roots], list(wanted.values()), [upstream[n] for n in roots], allow_unused=True
            )
        return {name: gradient for name, gradient in zip(wanted, gradients, strict=True) if gradient is not None}

    @contextlib.contextmanager
    def _isolated(self, autocast_dtype: torch.dtype | None) -> Iterator[None]:
        kind = self._device.type
        with (
            torch.random.fork_rng([] if kind == "cpu" else [self._device], device_type=kind),
            torch.autocast(kind, autocast_dtype, enabled=autocast_dtype is not None),
            torch.enable_grad(),
            poisoned_allocations(),
        ):
            yield


def gradient_name(name: str) -> str:
    return f"gradient of {name}"


def named_leaves(root: str, tree: Any) -> dict[str, Any]:
    """The members of nested tuples, lists and dicts, under names such as `output.loss` and `output[1]`."""
    return {root + keystr(path): leaf for path, leaf in tree_flatten_with_path(tree)[0]}


def _positional_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # PyTorch's built-in functions have no signature
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]
