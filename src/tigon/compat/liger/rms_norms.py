"""Liger's RMS norms. Results have the dtype of their input, also beside a wider weight."""

from typing import Any

from torch import Tensor, nn

from tigon.compat.liger.adapting import function_class, scale_parameter
from tigon.ops.norm.op import Cast, add_rms_norm, modulated_rms_norm, rms_norm
from tigon.runtime.checks import check_floats
from tigon.runtime.sharding import any_dtensor

__all__ = [  # noqa: RUF022
    "LigerRMSNorm", "LigerRMSNormFunction", "liger_rms_norm",
    "LigerRMSNormForGemma", "LigerRMSNormForGemma2", "LigerRMSNormForGemma3", "LigerRMSNormForGemma4",
    "LigerRMSNormForGlm4", "LigerRMSNormForMuseGlimmer", "LigerRMSNormForMuseGlimmerTextCentered",
    "LigerRMSNormForOlmo2", "LigerRMSNormForQwen3Next",
    "LigerFusedAddRMSNorm", "LigerFusedAddRMSNormFunction", "liger_fused_add_rms_norm",
    "LigerModulatedRMSNorm", "LigerModulatedRMSNormFunction", "liger_modulated_rms_norm",
]  # fmt: skip

CastingMode = str | int
# Liger's modes have names and numbers. "none" does all its arithmetic in 16 bits there, which only loses accuracy.
_CASTS: dict[CastingMode, Cast] = {"llama": "early", "gemma": "late", "none": "late", 0: "early", 1: "late", -1: "late"}


def _cast(casting_mode: CastingMode, x: Tensor, weight: Tensor | None) -> Cast:
    """Tigon's `cast` for this mode. It is "late" beside a weight of another dtype, or the result would be widened."""
    if casting_mode not in _CASTS:
        raise ValueError(f"casting_mode is {casting_mode!r}; expected one of ['llama', 'gemma', 'none']")
    check_floats("X", x)
    return "late" if isinstance(weight, Tensor) and weight.dtype != x.dtype else _CASTS[casting_mode]


def _gathered(x: Any, *parameters: Tensor | None) -> Tensor:
    """Liger's RMS norms take a DTensor beside plain parameters, and return the whole result."""
    return x.full_tensor() if any_dtensor(x) and not any_dtensor(*parameters) else x


def _rms_norm(
    X: Tensor, W: Tensor | None, eps: float, offset: float = 0.0, casting_mode: CastingMode = "llama",
    in_place: bool = True, row_mode: bool | None = None,
) -> Tensor:  # fmt: skip
    return rms_norm(_gathered(X, W), W, eps=eps, offset=offset, cast=_cast(casting_mode, X, W))


def liger_rms_norm(
    X: Tensor, W: Tensor | None, eps: float, offset: float = 0.0, casting_mode: str = "llama", in_place: bool = True
) -> Tensor:
    return _rms_norm(X, W, eps, offset, casting_mode)


def _add_rms_norm(
    X: Tensor, R: Tensor, W: Tensor, eps: float, offset: float = 0.0, casting_mode: CastingMode = "llama",
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    normed, total = add_rms_norm(X, R, W, eps=eps, offset=offset, cast=_cast(casting_mode, X, W))
    return normed.to(X.dtype), total.to(X.dtype)


def liger_fused_add_rms_norm(
    X: Tensor, R: Tensor, W: Tensor, eps: float, offset: float = 0.0, casting_mode: str = "llama", in_place: bool = True
) -> tuple[Tensor, Tensor]:
    return _add_rms_norm(X, R, W, eps, offset, casting_mode)


def _modulated_rms_norm(
    X: Tensor, W: Tensor | None, scale: Tensor, shift: Tensor | None, eps: float, offset: float = 0.0,
    casting_mode: CastingMode = "llama", in_place: bool = True,
) -> Tensor:  # fmt: skip
    """Whatever their shape, each row of `scale` and `shift` applies to an equal block of the rows of `X`."""
    cast, x = _cast(casting_mode, X, W), _gathered(X, W, scale)
    check_floats("X", x, min_axes=1)
    check_floats("scale", scale, x)
    width, rows = x.shape[-1], x.shape[:-1].numel()
    runs = scale.numel() // max(width, 1)
    if runs == 0 or runs * width != scale.numel() or rows % runs:
        raise ValueError(f"scale has shape {list(scale.shape)}; expected rows of {width} whose count divides {rows}")
    if shift is not None:
        check_floats("shift", shift, x)
        if shift.numel() != scale.numel():
            raise ValueError(f"shift has shape {list(shift.shape)}; expected as many values as scale, {scale.numel()}")
        shift = shift.reshape(runs, 1, width)
    grouped, scale = x.reshape(runs, rows // runs, width), scale.reshape(runs, 1, width)
    return modulated_rms_norm(grouped, scale, shift, W, eps=eps, offset=offset, cast=cast).reshape(x.shape).to(x.dtype)


def liger_modulated_rms_norm(
    X: Tensor, W: Tensor | None, scale: Tensor, shift: Tensor | None = None, eps: float = 1e-6, offset: float = 0.0,
    casting_mode: str = "llama", in_place: bool = True,
) -> Tensor:  # fmt: skip
    return _modulated_rms_norm(X, W, scale, shift, eps, offset, casting_mode)


LigerFusedAddRMSNormFunction = function_class("LigerFusedAddRMSNormFunction", _add_rms_norm)
LigerModulatedRMSNormFunction = function_class("LigerModulatedRMSNormFunction", _modulated_rms_norm)
LigerRMSNormFunction = function_class("LigerRMSNormFunction", _rms_norm)


# Programs bind the `forward` of these classes to other modules, so each reads only the attributes that Liger's does.


class LigerRMSNorm(nn.Module):
    weight: nn.Parameter | None

    def __init__(
        self, hidden_size: Any, eps: float = 1e-6, offset: float = 0.0, casting_mode: str = "llama",
        init_fn: str = "ones", in_place: bool = True, row_mode: bool | None = None, elementwise_affine: bool = True,
    ) -> None:  # fmt: skip
        super().__init__()
        self.register_parameter("weight", scale_parameter(hidden_size, init_fn, elementwise_affine))
        self.variance_epsilon, self.offset, self.casting_mode = eps, offset, casting_mode
        self.in_place, self.row_mode, self.elementwise_affine = in_place, row_mode, elementwise_affine

    def forward(self, hidden_states: Tensor) -> Tensor:
        return _rms_norm(hidden_states, self.weight, self.variance_epsilon, self.offset, self.casting_mode)

    def extra_repr(self) -> str:
        shape = None if self.weight is None else tuple(self.weight.shape)
        return f"{shape}, eps={self.variance_epsilon}, offset={self.offset}, casting_mode={self.casting_mode!r}"


def _with_defaults(name: str, offset: float, casting_mode: str, init_fn: str, in_place: bool) -> type:
    def __init__(
        self: LigerRMSNorm, hidden_size: Any, eps: float = 1e-6, offset: float = offset,
        casting_mode: str = casting_mode, init_fn: str = init_fn, in_place: bool = in_place,
        row_mode: bool | None = None,
    ) -> None:  # fmt: skip
        LigerRMSNorm.__init__(self, hidden_size, eps, offset, casting_mode, init_fn, in_place, row_mode)

    return type(name, (LigerRMSNorm,), {"__init__": __init__, "__module__": __name__})


LigerRMSNormForGemma = _with_defaults("LigerRMSNormForGemma", 1.0, "gemma", "zeros", True)
LigerRMSNormForGemma2 = _with_defaults("LigerRMSNormForGemma2", 1.0, "gemma", "zeros", False)
LigerRMSNormForGlm4 = _with_defaults("LigerRMSNormForGlm4", 0.0, "llama", "ones", False)
LigerRMSNormForOlmo2 = _with_defaults("LigerRMSNormForOlmo2", 0.0, "llama", "ones", False)
LigerRMSNormForQwen3Next = _with_defaults("LigerRMSNormForQwen3Next", 1.0, "gemma", "zeros", False)
LigerRMSNormForMuseGlimmerTextCentered = _with_defaults(
    "LigerRMSNormForMuseGlimmerTextCentered", 1.0, "gemma", "zeros", False
)


class LigerRMSNormForGemma3(LigerRMSNorm):
    def __init__(
        self, dim: int, eps: float = 1e-6, offset: float = 1.0, casting_mode: str = "gemma", init_fn: str = "zeros",
        in_place: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(dim, eps, offset, casting_mode, init_fn, in_place)


class LigerRMSNormForGemma4(LigerRMSNorm):
    def __init__(
        self, dim: int, eps: float = 1e-6, offset: float = 0.0, casting_mode: str = "gemma", init_fn: str = "ones",
        in_place: bool = False, with_scale: bool = True,
    ) -> None:  # fmt: skip
        super().__init__(dim, eps, offset, casting_mode, init_fn, in_place, None, with_scale)
        self.with_scale = with_scale


class LigerRMSNormForMuseGlimmer(LigerRMSNorm):
    def __init__(
        self, dim: int | None = None, eps: float = 1e-6, offset: float = 0.0, casting_mode: str = "gemma",
        init_fn: str = "ones", in_place: bool = False, with_scale: bool = True,
    ) -> None:  # fmt: skip
        super().__init__(dim, eps, offset, casting_mode, init_fn, in_place, None, with_scale)
        self.with_scale = with_scale


class LigerFusedAddRMSNorm(nn.Module):
    weight: nn.Parameter

    def __init__(
        self, hidden_size: int, eps: float = 1e-6, offset: float = 0.0, casting_mode: str = "llama",
        init_fn: str = "ones", in_place: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        self.register_parameter("weight", scale_parameter(hidden_size, init_fn))
        self.variance_epsilon, self.offset, self.casting_mode, self.in_place = eps, offset, casting_mode, in_place

    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        settings = self.variance_epsilon, self.offset, self.casting_mode
        return _add_rms_norm(hidden_states, residual, self.weight, *settings)

    extra_repr = LigerRMSNorm.extra_repr


class LigerModulatedRMSNorm(nn.Module):
    weight: nn.Parameter | None

    def __init__(
        self, hidden_size: int, eps: float = 1e-6, offset: float = 0.0, casting_mode: str = "llama",
        init_fn: str = "ones", in_place: bool = True, elementwise_affine: bool = True,
    ) -> None:  # fmt: skip
        super().__init__()
        self.register_parameter("weight", scale_parameter(hidden_size, init_fn, elementwise_affine))
        self.variance_epsilon, self.offset, self.casting_mode = eps, offset, casting_mode
        self.in_place, self.elementwise_affine = in_place, elementwise_affine

    def forward(self, hidden_states: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
        settings = self.variance_epsilon, self.offset, self.casting_mode
        return _modulated_rms_norm(hidden_states, self.weight, scale, shift, *settings)

    extra_repr = LigerRMSNorm.extra_repr
