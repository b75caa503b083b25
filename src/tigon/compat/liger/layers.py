"""Liger's norms, activations and embedding. Its results have the dtype of their input, also under autocast."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tigon.compat.liger.adapting import function_class
from tigon.ops.embedding.op import embedding
from tigon.ops.gated.op import relu_squared
from tigon.ops.group_norm.op import group_norm
from tigon.ops.norm.op import Cast, add_rms_norm, dyt, layer_norm, modulated_rms_norm, rms_norm
from tigon.ops.poly_norm.op import poly_norm
from tigon.ops.softmax.op import softmax, sparsemax
from tigon.patching.lazy import materialised
from tigon.runtime.checks import check_choice, check_floats
from tigon.runtime.sharding import any_dtensor

__all__ = [  # noqa: RUF022
    "LigerDyT", "LigerDyTFunction", "liger_dyt",
    "LigerEmbedding", "LigerEmbeddingFunction",
    "LigerFusedAddRMSNorm", "LigerFusedAddRMSNormFunction", "liger_fused_add_rms_norm",
    "LigerGroupNorm", "LigerGroupNormFunction", "liger_group_norm",
    "LigerLayerNorm", "LigerLayerNormFunction", "liger_layer_norm",
    "LigerModulatedRMSNorm", "LigerModulatedRMSNormFunction", "liger_modulated_rms_norm",
    "LigerPolyNorm", "LigerPolyNormFunction", "liger_poly_norm",
    "LigerReLUSquared", "LigerReLUSquaredFunction", "liger_relu_squared",
    "LigerRMSNorm", "LigerRMSNormFunction", "liger_rms_norm",
    "LigerRMSNormForGemma", "LigerRMSNormForGemma2", "LigerRMSNormForGemma3", "LigerRMSNormForGemma4",
    "LigerRMSNormForGlm4", "LigerRMSNormForMuseGlimmer", "LigerRMSNormForMuseGlimmerTextCentered",
    "LigerRMSNormForOlmo2", "LigerRMSNormForQwen3Next",
    "LigerSoftmax", "LigerSoftmaxFunction", "liger_softmax",
    "LigerSparsemax", "LigerSparsemaxFunction", "liger_sparsemax",
]  # fmt: skip

CastingMode = str | int
# Liger's modes have names and numbers. "none" does all its arithmetic in 16 bits there, which only loses accuracy.
_CASTS: dict[CastingMode, Cast] = {"llama": "early", "gemma": "late", "none": "late", 0: "early", 1: "late", -1: "late"}


def _cast(casting_mode: CastingMode, x: Tensor, weight: Tensor | None) -> Cast:
    """An early cast would widen the result to a wider weight's dtype."""
    if casting_mode not in _CASTS:
        raise ValueError(f"casting_mode is {casting_mode!r}; expected one of ['llama', 'gemma', 'none']")
    check_floats("X", x)
    return "late" if isinstance(weight, Tensor) and weight.dtype != x.dtype else _CASTS[casting_mode]


def _gathered(x: Any, *parameters: Tensor | None) -> Tensor:
    """Liger's RMS norms take a DTensor beside plain parameters, and return the whole result."""
    return x.full_tensor() if any_dtensor(x) and not any_dtensor(*parameters) else x


def _without_autocast(op: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if isinstance(x, Tensor) and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return op(x, *args, **kwargs)
    return op(x, *args, **kwargs)


def _scale(size: Any, init_fn: str, wanted: bool = True) -> nn.Parameter | None:
    check_choice("init_fn", init_fn, ("ones", "zeros"))
    return nn.Parameter(getattr(torch, init_fn)(size)) if wanted else None


def _shift(size: Any, random: bool) -> nn.Parameter:
    """In Liger, `bias=False` does not remove the parameter. It starts it from zero."""
    return nn.Parameter(torch.randn(size) if random else torch.zeros(size))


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
    """Whatever their shape, the rows of `scale` and `shift` each serve an equal run of the rows of `X`."""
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


def liger_layer_norm(X: Tensor, W: Tensor, B: Tensor | None, eps: float) -> Tensor:
    return _without_autocast(layer_norm, X, W, B, eps=eps)


def liger_group_norm(
    X: Tensor, affine_scaling_weight: Tensor, affine_shifting_bias: Tensor, num_channels: int, num_groups: int,
    eps: float,
) -> Tensor:  # fmt: skip
    check_floats("X", X, min_axes=2)
    if X.shape[1] != num_channels:
        raise ValueError(f"X has shape {list(X.shape)}; expected [batch, {num_channels}, ...], by num_channels")
    return _without_autocast(group_norm, X, num_groups, affine_scaling_weight, affine_shifting_bias, eps=eps)


def liger_poly_norm(X: Tensor, W: Tensor, B: Tensor, eps: float = 1e-6, in_place: bool = True) -> Tensor:
    return _without_autocast(poly_norm, X, W, B, eps=eps)


def liger_dyt(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
    return _without_autocast(dyt, x, alpha, gamma, beta)


def liger_relu_squared(x: Tensor) -> Tensor:
    return _without_autocast(relu_squared, x)


def liger_softmax(x: Tensor) -> Tensor:
    return _without_autocast(softmax, materialised(x))


def liger_sparsemax(input: Tensor, dim: int = -1) -> Tensor:
    return _without_autocast(sparsemax, materialised(input), dim)


LigerDyTFunction = function_class("LigerDyTFunction", liger_dyt)
LigerEmbeddingFunction = function_class(
    "LigerEmbeddingFunction", lambda embeddings, indices: embedding(indices, embeddings)
)
LigerFusedAddRMSNormFunction = function_class("LigerFusedAddRMSNormFunction", _add_rms_norm)
LigerGroupNormFunction = function_class("LigerGroupNormFunction", liger_group_norm)
LigerLayerNormFunction = function_class("LigerLayerNormFunction", liger_layer_norm)
LigerModulatedRMSNormFunction = function_class("LigerModulatedRMSNormFunction", _modulated_rms_norm)
LigerPolyNormFunction = function_class("LigerPolyNormFunction", liger_poly_norm)
LigerReLUSquaredFunction = function_class("LigerReLUSquaredFunction", lambda X: liger_relu_squared(X))
LigerRMSNormFunction = function_class("LigerRMSNormFunction", _rms_norm)
LigerSoftmaxFunction = function_class("LigerSoftmaxFunction", lambda input_: liger_softmax(input_))
LigerSparsemaxFunction = function_class("LigerSparsemaxFunction", lambda x, dim: liger_sparsemax(x, dim))


# Programs bind the `forward` of these classes to other modules, so each reads only the attributes that Liger's does.


class LigerRMSNorm(nn.Module):
    weight: nn.Parameter | None

    def __init__(
        self, hidden_size: Any, eps: float = 1e-6, offset: float = 0.0, casting_mode: str = "llama",
        init_fn: str = "ones", in_place: bool = True, row_mode: bool | None = None, elementwise_affine: bool = True,
    ) -> None:  # fmt: skip
        super().__init__()
        self.register_parameter("weight", _scale(hidden_size, init_fn, elementwise_affine))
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
        self.register_parameter("weight", _scale(hidden_size, init_fn))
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
        self.register_parameter("weight", _scale(hidden_size, init_fn, elementwise_affine))
        self.variance_epsilon, self.offset, self.casting_mode = eps, offset, casting_mode
        self.in_place, self.elementwise_affine = in_place, elementwise_affine

    def forward(self, hidden_states: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
        settings = self.variance_epsilon, self.offset, self.casting_mode
        return _modulated_rms_norm(hidden_states, self.weight, scale, shift, *settings)

    extra_repr = LigerRMSNorm.extra_repr


class LigerLayerNorm(nn.Module):
    weight: nn.Parameter

    def __init__(
        self, hidden_size: Any, eps: float = 1e-6, bias: bool = False, init_fn: str = "ones", impl: str | None = None,
        mode: str | None = None, backend: str | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.register_parameter("weight", _scale(hidden_size, init_fn))
        self.bias = _shift(hidden_size, bias)
        self.hidden_size, self.eps, self.variance_epsilon, self.mode = hidden_size, eps, eps, mode
        self.impl = self.backend = backend if impl is None else impl

    def forward(self, hidden_states: Tensor) -> Tensor:
        return liger_layer_norm(hidden_states, self.weight, self.bias, self.variance_epsilon)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.variance_epsilon}"


class LigerGroupNorm(nn.Module):
    weight: nn.Parameter

    def __init__(
        self, num_channels: int, num_groups: int, eps: float = 1e-6, bias: bool = False, init_fn: str = "ones"
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"num_groups is {num_groups}; expected a positive divisor of num_channels, {num_channels}")
        self.register_parameter("weight", _scale(num_channels, init_fn))
        self.bias = _shift(num_channels, bias)
        self.num_channels, self.num_groups, self.eps, self.variance_epsilon = num_channels, num_groups, eps, eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        settings = self.num_channels, self.num_groups, self.variance_epsilon
        return liger_group_norm(hidden_states, self.weight, self.bias, *settings)

    def extra_repr(self) -> str:
        return f"{self.num_channels}, num_groups={self.num_groups}, eps={self.variance_epsilon}"


class LigerPolyNorm(nn.Module):
    def __init__(self, eps: float = 1e-6, in_place: bool = True) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(3) / 3), nn.Parameter(torch.ones(()))
        self.variance_epsilon, self.in_place = eps, in_place

    def forward(self, hidden_states: Tensor) -> Tensor:
        return liger_poly_norm(hidden_states, self.weight, self.bias, self.variance_epsilon)

    def extra_repr(self) -> str:
        return f"eps={self.variance_epsilon}"


class LigerDyT(nn.Module):
    def __init__(self, hidden_size: int, beta: bool = True, init_alpha: float = 0.5) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.full([1], float(init_alpha)))
        self.gamma = nn.Parameter(torch.ones(hidden_size))
        self.beta = _scale(hidden_size, "zeros", beta)
        self.hidden_size, self.init_alpha = hidden_size, init_alpha

    def forward(self, x: Tensor) -> Tensor:
        return liger_dyt(x, self.alpha, self.gamma, self.beta)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, beta={self.beta is not None}"


class LigerReLUSquared(nn.Module):
    def __init__(self) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return liger_relu_squared(x)


class LigerSoftmax(nn.Module):
    def __init__(self) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return liger_softmax(x)


class LigerSparsemax(nn.Module):
    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return liger_sparsemax(x, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class LigerEmbedding(nn.Module):
    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.weight = nn.Embedding(num_embeddings, embedding_dim, padding_idx).weight

    def forward(self, indices: Tensor) -> Tensor:
        """Unlike `nn.Embedding`, padding gives zeros even if its row was overwritten."""
        rows = embedding(indices, self.weight, self.padding_idx)
        if self.padding_idx is None:
            return rows
        return rows.masked_fill((indices == self.padding_idx % self.num_embeddings)[..., None], 0)
