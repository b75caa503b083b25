"""`liger_kernel.functional`: the `*Function` forms under short names, with a few defaults of their own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tigon.compat.liger import layers, losses, mlps, rms_norms, rotary

__all__ = [
    "cross_entropy", "fused_add_rms_norm", "fused_linear_cross_entropy", "fused_linear_jsd", "geglu", "jsd", "kl_div",
    "layer_norm", "rms_norm", "rope", "softmax", "swiglu",
]  # fmt: skip


def _with_choices(function: Callable[..., Any], name: str = "", last: str = "") -> Callable[..., Any]:
    """Wraps `function` to ignore the three keywords that choose among Liger's kernels. Its signature ends at `last`."""

    @functools.wraps(function)
    def chosen(*args: Any, impl: object = None, mode: object = None, backend: object = None, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    own = inspect.signature(function).parameters
    kept = list(own.values())[: list(own).index(last) + 1 if last else None]
    choices = [
        inspect.Parameter(word, inspect.Parameter.KEYWORD_ONLY, default=None) for word in ("impl", "mode", "backend")
    ]
    chosen.__module__, chosen.__name__ = __name__, name or function.__name__
    chosen.__qualname__ = chosen.__name__
    vars(chosen)["__signature__"] = inspect.Signature([*kept, *choices])
    return chosen


@_with_choices
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, offset: float = 0.0, casting_mode: str = "llama",
    in_place: bool = False, row_mode: bool | None = None,
) -> Tensor:  # fmt: skip
    return rms_norms.liger_rms_norm(x, weight, eps, offset, casting_mode)


@_with_choices
def fused_add_rms_norm(
    X: Tensor, R: Tensor, W: Tensor, eps: float = 1e-6, offset: float = 0.0, casting_mode: str = "llama",
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return rms_norms.liger_fused_add_rms_norm(X, R, W, eps, offset, casting_mode)


@_with_choices
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    return layers.liger_layer_norm(x, weight, bias, eps)


@_with_choices
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = -100,
    lse_square_scale: float = 0.0, label_smoothing: float = 0.0, reduction: str = "mean", softcap: float | None = None,
    return_z_loss: bool = False, return_token_accuracy: bool = False, return_predicted_tokens: bool = False,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    return losses.LigerCrossEntropyFunction.apply(
        input, target, weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap, return_z_loss,
        return_token_accuracy, return_predicted_tokens,
    )  # fmt: skip


softmax = _with_choices(layers.liger_softmax, "softmax")
swiglu = _with_choices(mlps.LigerSiLUMulFunction.apply, "swiglu")
geglu = _with_choices(mlps.liger_geglu, "geglu")
rope = _with_choices(rotary.liger_rope, "rope", "unsqueeze_dim")
jsd = _with_choices(losses.LigerJSDFunction.apply, "jsd", "ignore_index")
kl_div = _with_choices(losses.LigerKLDivLossFunction.apply, "kl_div")
fused_linear_jsd = _with_choices(losses.LigerFusedLinearJSDFunction.apply, "fused_linear_jsd", "temperature")
fused_linear_cross_entropy = _with_choices(
    losses.LigerFusedLinearCrossEntropyFunction.apply, "fused_linear_cross_entropy", "return_predicted_tokens"
)
