"""What the loss adapters share."""

import functools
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
    """Keeps a constructor's arguments as attributes, which a caller may change between calls, as a schedule does."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__()
        self._option_names = tuple(name for name in arguments if name not in ("self", "__class__"))
        for name in self._option_names:
            if name in _CHECKS and arguments[name] is not None:
                _CHECKS[name](name, arguments[name])
            setattr(self, name, arguments[name])

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}


def constant(x: Any) -> Any:
    """Liger gives a teacher or a class weight no gradient in silence, where Tigon's ops ask for a detached tensor."""
    return x.detach() if isinstance(x, Tensor) else x
