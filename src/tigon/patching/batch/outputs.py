"""Where hidden states leave an unpadded pass: into the loss, or into a model's output."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tigon.patching.batch.bounds import to_device
from tigon.patching.batch.lazy import computed
from tigon.patching.batch.passes import Mode, Pass
from tigon.patching.batch.tokenwise import Tokens
from tigon.patching.batch.unpadded import Unpadded
from tigon.runtime.device import read_later

UNSHOWN = "no call with gradients has shown yet that its auxiliary loss ignores the padding"


class HeadWatch:
    """Follows a head that was given zeros for the padding. Only a loss that ignores those rows may come of them."""

    def __init__(self, source: Pass) -> None:
        self.source = source

    def on_call(self, tape: object) -> None:
        self.source.made.append(weakref.ref(tape))

    def on_logits(self) -> None:
        self.source.fail("the model builds its logits")

    def on_loss(self, rows: Tensor, target: Tensor, ignore_index: int) -> None:
        if self.source.mode is not Mode.WATCH:
            is_padding = ~rows.detach().any(-1)
        elif len(target) == self.source.padding.is_real.size:
            is_padding = to_device(~self.source.padding.is_real.ravel(), target.device)
        else:  # a causal model has cut off each row's last position
            is_real = self.source.padding.is_real[:, :-1].ravel()
            is_padding = to_device(~is_real if len(is_real) == len(target) else np.ones(1, bool), target.device)
        self.source.misses.append(read_later(((target != ignore_index) & is_padding).sum()))


def padded_for_head(hidden: Any, deferral: Any) -> Any:
    """The head's input in its padded shape. A `HeadWatch` then checks that nothing reads the zeros in it."""
    if type(hidden) is not Unpadded:
        return hidden
    deferral.watches.append(HeadWatch(hidden.source))
    return hidden.source.padded(hidden.held, hidden.tokens)


def check_loss(source: Pass, output: Any) -> None:
    """Fails the pass if the model's loss, or its auxiliary loss, has read a dropped position."""
    if any(count() for count in source.misses):
        source.fail("the model scores other positions than its labels show")
    if source.router_logits and not source.history.is_confirmed:
        _check_auxiliary_loss(source, output)


def _check_auxiliary_loss(source: Pass, output: Any) -> None:
    """Fails the pass unless the losses' gradient for the router logits is zero at all padding."""
    names = "loss", "aux_loss", "logits"  # a smoothed loss stands in the logits' place
    found = output[:2] if type(output) is tuple else [getattr(output, name, None) for name in names]
    if not (losses := [x for x in found if type(x) is Tensor and not x.ndim and x.requires_grad]):
        return source.fail(UNSHOWN, lasts=False)
    is_padding = ~torch.from_numpy(source.padding.is_real).flatten()
    for loss in losses:
        for grad in torch.autograd.grad(loss, source.router_logits, retain_graph=True, allow_unused=True):
            if grad is not None and grad.reshape(len(is_padding), -1).any(-1).cpu()[is_padding].any():
                source.fail("its auxiliary loss reads the router logits at its padding")


def finished(output: Any, source: Pass, with_zeros: bool) -> Any:
    """A model's output, with the router logits and hidden states that it has collected put back in the padded shape.

    With `with_zeros`, all other unpadded tensors in it are padded too.
    """
    for name in ("router_logits", "hidden_states") if isinstance(output, dict) else ():
        if type(items := output.get(name)) is tuple and (name == "router_logits" or source.gives_zeros):
            output[name] = tuple([_padded(x, source) if isinstance(x, Tensor) else x for x in items])
    if isinstance(output, dict) and output.get("router_logits") and not source.history.is_confirmed:
        output["router_logits"] = tuple([_as_input(x) for x in output["router_logits"]])
        source.router_logits = [x for x in output["router_logits"] if x is not None]
    return _mapped(output, lambda x: x.source.padded(x.held, x.tokens)) if with_zeros else output


def _as_input(x: Tensor | None) -> Tensor | None:
    """`x` as a new tensor that requires a gradient, so that its gradient comes only from the losses."""
    if x is None or not torch.is_grad_enabled():
        return x
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def _padded(x: Tensor, source: Pass) -> Tensor:
    if type(x) is Unpadded:
        return source.padded(x.held, x.tokens)
    (rows, length), tokens = source.padding.shape, source.padding.kept
    if (is_batch := x.shape[:2] == (rows, length)) or x.shape[:1] == (rows * length,):
        return source.padded(x, Tokens((), (), x.dtype, not is_batch)) if source.by_parts else x
    is_flat = x.shape[:2] != (1, tokens)
    if source.mode not in (Mode.DROP, Mode.PARTS) or (is_flat and x.shape[:1] != (tokens,)):
        source.fail("it collects outputs in another layout")
        return x
    padded = source.padding.restore(x[None] if is_flat else x)
    return padded.flatten(0, 1) if is_flat else padded


def computed_in(output: Any) -> Any:
    return _mapped(output, computed)


def _mapped(output: Any, function: Any) -> Any:
    """Applies the function to each `Unpadded` tensor.

    A `ModelOutput` changes in place, as it may hold more than fields.
    """
    if isinstance(output, dict) and hasattr(output, "to_tuple"):
        for name, item in list(output.items()):
            output[name] = _mapped(item, function)
        return output
    if type(output) is tuple:
        return tuple([_mapped(item, function) for item in output])
    return tree_map_only(Unpadded, function, output)
