"""Liger's gated activations, MLPs and experts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tigon.compat.liger.adapting import function_class
from tigon.compat.liger.projections import projections_of
from tigon.ops.gated.activation import GELU_TANH, SILU, Activation
from tigon.ops.gated.op import gated, swiglu
from tigon.ops.linear.gating import Gating
from tigon.ops.linear.op import gated_mlp
from tigon.ops.linear.reference import Projection
from tigon.ops.moe.op import moe
from tigon.patching import may_communicate
from tigon.runtime.checks import check_dtype, check_floats, check_integer, check_shape
from tigon.runtime.modes import is_traced
from tigon.runtime.precision import matmul_dtype

__all__ = [  # noqa: RUF022
    "LigerSiLUMulFunction", "LigerFusedGateUpSiLUMulFunction", "liger_swiglu", "LigerGELUMulFunction", "liger_geglu",
    "LigerSwiGLUMLP", "LigerSwiGLUMLPForMuseGlimmer", "LigerQwen3MoeSwiGLUMLP", "LigerHunyuanV1SwiGLUMLP",
    "LigerPhi3SwiGLUMLP", "LigerFalconH1SwiGLUMLP", "LigerBlockSparseTop2MLP",
    "LigerGEGLUMLP", "LigerGEGLUMLPForGemma4",
    "LigerMLP", "LigerFalconH1MLP", "LigerMLPFunction",
    "LigerTiledSwiGLUMLP", "LigerTiledGEGLUMLP", "LigerTiledMLPFunction", "apply_tiled_mlp",
    "LigerExperts", "LigerFusedMoEFunction",
]  # fmt: skip

_SILU_NAMES, _GELU_NAMES = ("silu", "swish"), ("gelu", "gelu_new", "gelu_pytorch_tanh")


def _silu(gate_multiplier: float) -> Activation:
    return SILU._replace(gate_scale=float(gate_multiplier))


def _times(y: Tensor, multiplier: float) -> Tensor:
    return y if multiplier == 1 else y * float(multiplier)


def _gated(a: Tensor, b: Tensor, activation: Activation) -> Tensor:
    """The result has the dtype of `a`, whatever that of `b` is."""
    check_floats("a", a)
    check_floats("b", b, a)
    check_shape("b", b, a.shape, "as a has")
    if a.dtype == b.dtype:
        return gated(a, b, activation)
    both = torch.promote_types(a.dtype, b.dtype)
    return gated(a.to(both), b.to(both), activation).to(a.dtype)


def _silu_mul(a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
    return _times(_gated(a, b, _silu(gate_multiplier)), down_multiplier)


def liger_swiglu(a: Tensor, b: Tensor) -> Tensor:
    return _gated(a, b, SILU)


def liger_geglu(a: Tensor, b: Tensor) -> Tensor:
    return _gated(a, b, GELU_TANH)


def _whole_mlp(
    input: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
) -> Tensor:  # fmt: skip
    check_floats("input", input, min_axes=1)
    weights = {"gate_weight": gate_weight, "up_weight": up_weight, "down_weight": down_weight}
    for name, weight in weights.items():
        check_floats(name, weight, input, min_axes=2)
        if matmul_dtype(weight) != matmul_dtype(input):
            check_dtype(name, weight, input.dtype, "as input has")
    check_shape("gate_weight", gate_weight, (gate_weight.shape[0], input.shape[-1]), "with a column for each input")
    check_shape("up_weight", up_weight, gate_weight.shape, "as gate_weight has")
    check_shape("down_weight", down_weight, (down_weight.shape[0], gate_weight.shape[0]), "with a column for each gate")
    y = gated_mlp(input, [Projection(weight) for weight in weights.values()], Gating(_silu(gate_multiplier)))
    return _times(y, down_multiplier)


def _in_shards(
    fn: Callable[[Any, Tensor], Tensor], mlp_module: nn.Module, x: Tensor, shards: int, compute_params: object = None
) -> Tensor:
    """`fn(mlp_module, x)` on parts of the sequence, each run again in backward. Autograd finds the parameters."""
    # `chunk` makes fewer parts of a short sequence, and ranks that gather weights for each part would then hang.
    parts = x.tensor_split(shards, -2) if may_communicate(mlp_module) else x.chunk(shards, -2)
    return torch.cat([checkpoint(fn, mlp_module, part, use_reentrant=False) for part in parts], -2)


def _shard_count(mlp: nn.Module, x: Tensor, num_shards: int | None) -> int:
    check_floats("x", x, min_axes=2)
    if num_shards is not None:
        check_integer("num_shards", num_shards)
        return max(1, num_shards)
    return 1 if may_communicate(mlp) else max(1, -(-x.shape[-2] // x.shape[-1]))  # lengths differ between ranks


def apply_tiled_mlp(
    fn: Callable[[Any, Tensor], Tensor], mlp_module: nn.Module, x: Tensor, num_shards: int | None = None,
    compute_params: object = None,
) -> Tensor:  # fmt: skip
    return _in_shards(fn, mlp_module, x, _shard_count(mlp_module, x, num_shards))


def _moe(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return moe(x, gate_up_proj, down_proj, top_k_index, top_k_weights)


LigerSiLUMulFunction = function_class("LigerSiLUMulFunction", _silu_mul)
LigerFusedGateUpSiLUMulFunction = function_class("LigerFusedGateUpSiLUMulFunction", lambda y, in_place=False: swiglu(y))
LigerGELUMulFunction = function_class("LigerGELUMulFunction", liger_geglu)
LigerMLPFunction = function_class("LigerMLPFunction", _whole_mlp)
LigerTiledMLPFunction = function_class("LigerTiledMLPFunction", _in_shards)
LigerFusedMoEFunction = function_class("LigerFusedMoEFunction", _moe)


def _run(layers: Sequence[nn.Module], x: Tensor, activation: Activation) -> Tensor:
    """Runs an MLP of (gate, up, down) or (gate_up, down): as one op if it can, and else by calling each layer."""
    if (projections := projections_of(layers, x)) is not None and x.shape[-1] == projections[0].weight.shape[1]:
        return gated_mlp(x, projections, Gating(activation))
    gate, *up = [layer(x) for layer in layers[:-1]]
    return layers[-1](_gated(gate, up[0], activation) if up else swiglu(gate))


def _run_in_tiles(mlp: Any, x: Tensor, activation: Activation) -> Tensor:
    layers, shards = (mlp.gate_proj, mlp.up_proj, mlp.down_proj), _shard_count(mlp, x, mlp.num_shards)
    projections = None if is_traced(x) else projections_of(layers, x)
    if projections is None or x.shape[-1] != projections[0].weight.shape[1]:
        return _in_shards(lambda _, part: _run(layers, part, activation), mlp, x, shards)
    return gated_mlp(x, projections, Gating(activation), tile=max(1, -(-x.shape[:-1].numel() // shards)))


def _check_activation(name: str, allowed: tuple[str, ...] = _SILU_NAMES) -> None:
    if name not in allowed:
        raise ValueError(f"the config's activation is {name!r}; expected one of {list(allowed)}")


def _has_bias(config: Any) -> bool:
    return bool(getattr(config, "mlp_bias", False))


# Programs bind the `forward` of these classes to other modules, so each reads only the attributes that Liger's does.


class _ThreeLayers(nn.Module):
    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        super().__init__()
        inner = config.intermediate_size if intermediate_size is None else intermediate_size
        self.config, self.hidden_size, self.intermediate_size = config, config.hidden_size, inner
        self.gate_proj = nn.Linear(config.hidden_size, inner, _has_bias(config))
        self.up_proj = nn.Linear(config.hidden_size, inner, _has_bias(config))
        self.down_proj = nn.Linear(inner, config.hidden_size, _has_bias(config))

    def forward(self, x: Tensor) -> Tensor:
        return _run((self.gate_proj, self.up_proj, self.down_proj), x, SILU)


class LigerSwiGLUMLP(_ThreeLayers):
    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        _check_activation(config.hidden_act)
        super().__init__(config, intermediate_size)


class LigerQwen3MoeSwiGLUMLP(LigerSwiGLUMLP):
    pass


class LigerMLP(LigerSwiGLUMLP):
    def __init__(self, config: Any) -> None:
        super().__init__(config)


class LigerHunyuanV1SwiGLUMLP(LigerSwiGLUMLP):
    def __init__(self, config: Any, layer_idx: int | None = None, is_shared_mlp: bool = False) -> None:
        super().__init__(config)
        self.layer_idx = layer_idx


class LigerSwiGLUMLPForMuseGlimmer(LigerSwiGLUMLP):
    def __init__(self, config: Any) -> None:
        _check_activation(getattr(config, "hidden_activation", None) or config.hidden_act)
        _ThreeLayers.__init__(self, config)


class LigerFalconH1SwiGLUMLP(LigerSwiGLUMLP):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.gate_multiplier, self.down_multiplier = map(float, config.mlp_multipliers)

    def forward(self, x: Tensor) -> Tensor:
        y = _run((self.gate_proj, self.up_proj, self.down_proj), x, _silu(self.gate_multiplier))
        return _times(y, self.down_multiplier)


class LigerFalconH1MLP(LigerFalconH1SwiGLUMLP):
    pass


class LigerGEGLUMLP(_ThreeLayers):
    def __init__(self, config: Any) -> None:
        super().__init__(config)

    def forward(self, x: Tensor) -> Tensor:
        return _run((self.gate_proj, self.up_proj, self.down_proj), x, GELU_TANH)


class LigerGEGLUMLPForGemma4(LigerGEGLUMLP):
    """The last layers, which share keys and values, may be twice as wide."""

    def __init__(self, config: Any, layer_idx: int | None = None) -> None:
        sharing = getattr(config, "num_kv_shared_layers", 0) if getattr(config, "use_double_wide_mlp", False) else 0
        is_wide = layer_idx is not None and sharing > 0 and layer_idx >= config.num_hidden_layers - sharing
        _ThreeLayers.__init__(self, config, config.intermediate_size * (2 if is_wide else 1))


class LigerTiledSwiGLUMLP(_ThreeLayers):
    def __init__(self, config: Any, num_shards: int | None = None) -> None:
        _check_activation(getattr(config, "hidden_act", "silu"))
        super().__init__(config)
        self.num_shards = num_shards

    def forward(self, x: Tensor) -> Tensor:
        return _run_in_tiles(self, x, SILU)


class LigerTiledGEGLUMLP(_ThreeLayers):
    def __init__(self, config: Any, num_shards: int | None = None) -> None:
        _check_activation(getattr(config, "hidden_act", "gelu"), _GELU_NAMES)
        super().__init__(config)
        self.num_shards = num_shards

    def forward(self, x: Tensor) -> Tensor:
        return _run_in_tiles(self, x, GELU_TANH)


class LigerPhi3SwiGLUMLP(nn.Module):
    def __init__(self, config: Any) -> None:
        _check_activation(config.hidden_act)
        super().__init__()
        self.config, self.hidden_size, self.intermediate_size = config, config.hidden_size, config.intermediate_size
        self.gate_up_proj = nn.Linear(config.hidden_size, 2 * config.intermediate_size, _has_bias(config))
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, _has_bias(config))

    def forward(self, x: Tensor) -> Tensor:
        return _run((self.gate_up_proj, self.down_proj), x, SILU)


class LigerBlockSparseTop2MLP(nn.Module):
    def __init__(self, config: Any) -> None:
        _check_activation(config.hidden_act)
        super().__init__()
        outer, inner = self.hidden_dim, self.ffn_dim = config.hidden_size, config.intermediate_size
        shapes = (outer, inner), (inner, outer), (outer, inner)
        self.w1, self.w2, self.w3 = [nn.Linear(*shape, bias=False) for shape in shapes]

    def forward(self, x: Tensor) -> Tensor:
        return _run((self.w1, self.w3, self.w2), x, SILU)


class LigerExperts(nn.Module):
    """As in transformers, the model initialises the weights."""

    def __init__(self, config: Any) -> None:
        _check_activation(config.hidden_act)
        super().__init__()
        self.num_experts = _first_of(config, "num_experts", "num_local_experts", "n_routed_experts")
        self.intermediate_dim = _first_of(config, "moe_intermediate_size", "intermediate_size")
        self.hidden_dim = config.hidden_size
        self.gate_up_proj = nn.Parameter(torch.empty(self.num_experts, 2 * self.intermediate_dim, self.hidden_dim))
        self.down_proj = nn.Parameter(torch.empty(self.num_experts, self.hidden_dim, self.intermediate_dim))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, ids, weights = [t.reshape(-1, t.shape[-1]) for t in (hidden_states, top_k_index, top_k_weights)]
        return moe(x, self.gate_up_proj, self.down_proj, ids, weights).view(hidden_states.shape)


def _first_of(config: Any, *names: str) -> int:
    return getattr(config, next((name for name in names if hasattr(config, name)), names[0]))
