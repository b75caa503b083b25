"""Follows the tensors of a layer whose graphs read them by address."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tigon.patching import four_bit
from tigon.patching.guards import Unrecognised
from tigon.patching.modules.probe import settings
from tigon.runtime.codegen import Constants
from tigon.runtime.modes import is_traced


class Weights:
    """All of a layer's tensors. A graph knows only their addresses, and must not keep a replaced one alive."""

    def __init__(self, layer: nn.Module, device: torch.device) -> None:
        constant, names, lines, reads = Constants(), {"": "m0"}, [], list[str]()
        self.modules: list[nn.Module] = []
        self.trained: list[tuple[dict[str, Any], str]] = []
        for at, (name, part) in enumerate(layer.named_modules(remove_duplicate=False)):
            parent, _, own = name.rpartition(".")
            lines += [f"m{at} = {names[parent]}._modules[{own!r}]"] if name else []
            names[name] = f"m{at}"
            self.modules.append(part)
            self.trained += [(part._parameters, key) for key, x in part._parameters.items() if _is_trained(x)]
            reads += [f"*m{at}.{table}.values()" for table in ("_parameters", "_buffers")]
            reads += [f"m{at}.__dict__[{key!r}]" for key, x in vars(part).items() if isinstance(x, Tensor)]
            if four_bit.is_four_bit(part):
                reads += [each.format(f"m{at}") for each in four_bit.state_tensors(part, constant)]
            elif type(part).__module__.startswith("bitsandbytes") or _holds_tensors(settings(part)):
                raise Unrecognised(f"{name or 'a layer'} keeps tensors where Tigon cannot follow them")
        lines.append(f"return [{', '.join(names.values())}], [{', '.join(reads)}]")
        self._read = constant.define("weights", "m0", lines)
        found = self._read(layer)[1]
        self._traits, tensors = _traits(found), [x for x in found if x is not None]
        trained = [x for x in tensors if x.requires_grad]
        if is_traced(*tensors) or any(x.device != device or x.is_inference() for x in tensors):
            raise Unrecognised("a layer has weights that are not plain tensors on its input's device")
        if len(trained) != len(self.trained) or any(type(x) is not nn.Parameter for x in trained):
            raise Unrecognised("a layer trains a tensor that is no plain parameter")

    def of(self, layer: nn.Module) -> tuple[list[Tensor], list[Tensor]] | None:
        """The trained weights, and views of all tensors. None if any has changed more than its values."""
        try:
            modules, found = self._read(layer)
        except (AttributeError, LookupError):
            return None
        with torch._C.DisableTorchFunctionSubclass():  # bitsandbytes' would take most of the time
            if modules != self.modules or _traits(found) != self._traits:
                return None
            return [x for x in found if _is_trained(x)], [x.detach() for x in found if x is not None]

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[list[Tensor]]:
        """Puts new leaves in place of the trained weights, whose hooks must not run in a capture on another stream."""
        with contextlib.ExitStack() as undo:
            yield [set_until(undo, table, key, nn.Parameter(table[key].detach())) for table, key in self.trained]


def _is_trained(x: Tensor | None) -> bool:
    return x is not None and x.requires_grad


def _holds_tensors(tree: Any) -> bool:
    return any(isinstance(x, Tensor) for x in tree_leaves(tree))


def _traits(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [x if x is None else (x.data_ptr(), x.dtype, x.shape, x.stride(), x.requires_grad) for x in tensors]


def set_until(undo: contextlib.ExitStack, table: dict[str, Any], key: str, value: Any) -> Any:
    undo.callback(table.__setitem__, key, table[key])
    table[key] = value
    return value
