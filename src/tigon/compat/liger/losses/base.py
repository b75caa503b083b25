"""The base class and helpers that the loss adapters share."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tigon.runtime.checks import check_integer, check_number, check_positive

# By Liger's names, so that a wrong option fails where it is given, and under the name that the caller wrote.
_CHECKS: dict[str, Callable[[str, Any], None]] = {
    "ignore_index": check_integer,
    **dict.fromkeys(("label_smoothing", "jsd_beta"), functools.partial(check_number, least=0, most=1)),
    **dict.fromkeys(
        ("alpha", "beta", "epsilon_low", "epsilon_high", "lse_square_scale", "weight_hard_loss", "weight_soft_loss"),
        functools.partial(check_number, least=0),
    ),
    **dict.fromkeys(
        ("delta", "sapo_temperature_neg", "sapo_temperature_pos", "softcap", "temperature"), check_positive
    ),
}


class Loss(nn.Module):
    """A loss module whose options are attributes, which a caller may change between calls, as a schedule does."""

    _option_names: tuple[str, ...]

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}


def keeps_options(declared: Callable[..., None]) -> Callable[..., None]:
    """Decorates the `__init__` of a `Loss`, so that it checks each argument and stores it as an attribute."""
    defaults = {name: option.default for name, option in list(inspect.signature(declared).parameters.items())[1:]}

    @functools.wraps(declared)
    def construct(self: Loss, *args: Any, **kwargs: Any) -> None:
        declared(self, *args, **kwargs)
        super(Loss, self).__init__()  # the form that Dynamo traces
        self._option_names = tuple(defaults)
        for name, value in {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}.items():
            if name in _CHECKS and value is not None:
                _CHECKS[name](name, value)
            setattr(self, name, value)

    return construct


def detached(x: Any) -> Any:
    """Detaches a teacher or a class weight. Liger silently gives them no gradient, and Tigon's ops would raise."""
    return x.detach() if isinstance(x, Tensor) else x
