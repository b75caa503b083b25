"""What Liger has and Tigon does not. Each name can be imported, since programs import more than they use."""

import functools
import re
from typing import Any, NoReturn

from tigon.compat.liger.adapting import NotProvidedError

__all__ = ["FusedLinearCrossEntropyConfig", "MoEConfig", "configure"]

# Importing one of these fails, as it does in Liger where the back end is absent.
PACKAGES = {
    **{f"ops.backends._{name}": "Liger's back ends" for name in ("ascend", "cutedsl", "cutile", "triton")},
    "ops.cute": "Liger's CuTe back end",
    "ops.cutedsl": "Liger's CuTe DSL back end",
    "ops.cutile": "Liger's cuTile back end",
    "testing": "Liger's test helpers",
    "transformers.moe": "Liger's native expert-parallel layer",
}

_INTERNALS = {
    r"lce_\w+|(causal|multimodal)_forward": "Liger's copies of the models' forward, which tigon.patch makes needless",
    r"Liger\w+OutputWithPast": "Liger's output classes for single models",
    r"\w+_(forward|backward|fwd|bwd)(_triton)?": "Liger's kernel launchers",
}


@functools.cache
def placeholder(name: str, what: str) -> type:
    """Stands for a function, a module class or a `Function`, and raises at any use of it."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotProvidedError(f"{what} ({name})")

    return type(name, (), {"__new__": refuse, "apply": staticmethod(refuse), "__module__": __name__})


def internal(name: str) -> type | None:
    """A placeholder, if the name is of a kind that only Liger's own code has."""
    return next((placeholder(name, what) for pattern, what in _INTERNALS.items() if re.fullmatch(pattern, name)), None)


FusedLinearCrossEntropyConfig, MoEConfig, configure = (
    placeholder(name, "the setup of Liger's native kernels") for name in __all__
)
