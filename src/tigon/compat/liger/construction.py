"""Patches every model of some types: those that exist, and each new one when it is built or loaded."""

import functools
import gc
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from torch import nn

from tigon.patching import fusion_of

_patches: dict[str, Callable[[nn.Module], None]] = {}  # by model type
_originals: dict[str, Any] = {}
_loading: ContextVar[list[nn.Module] | None] = ContextVar("loading", default=None)


def patch_every(patches: dict[str, Callable[[nn.Module], None]], replace: bool = True) -> None:
    """`patches` holds a function for each model type. Without `replace`, a type keeps the function that it has."""
    from transformers import PreTrainedModel

    _patches.update(patches if replace else patches | _patches)
    if not _originals:
        _watch(PreTrainedModel)
    # Liger replaces the class's `forward`, which reaches models that were loaded before the call.
    existing = [found for found in gc.get_objects() if issubclass(type(found), PreTrainedModel)]
    _patch_outermost(
        model for model in existing if type_of(model) in patches and not any(map(fusion_of, model.modules()))
    )


def stop() -> None:
    """Stops patching new models."""
    _patches.clear()
    while _originals:
        from transformers import PreTrainedModel

        setattr(PreTrainedModel, *_originals.popitem())


def _watch(base: Any) -> None:
    """Wraps the two methods of `PreTrainedModel` that finish a new model."""
    _originals.update({name: vars(base)[name] for name in ("post_init", "from_pretrained")})
    finish, load = base.post_init, base.from_pretrained.__func__

    @functools.wraps(finish)
    def post_init(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        finish(self, *args, **kwargs)
        if (built := _loading.get()) is None:
            _patch_outermost([self])
        else:
            built.append(self)

    # Loading goes on to quantise, shard and replace layers, so the patch waits for its end.
    @functools.wraps(load)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        built: list[nn.Module] = []
        token = _loading.set(built)
        try:
            loaded = load(*args, **kwargs)
        finally:
            _loading.reset(token)
        _patch_outermost(built)
        return loaded

    base.post_init, base.from_pretrained = post_init, classmethod(from_pretrained)


def _patch_outermost(models: Iterable[nn.Module]) -> None:
    wanted = [model for model in models if type_of(model) in _patches]
    inner = {id(part) for model in wanted for part in model.modules() if part is not model}
    for model in wanted:
        if id(model) not in inner:
            _patches[type_of(model)](model)


def type_of(model: nn.Module) -> str:
    return getattr(getattr(model, "config", None), "model_type", "")
