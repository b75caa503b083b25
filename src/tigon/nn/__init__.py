"""Modules for Tigon's ops. Their parameters have the names that `torch.nn` and transformers give them."""

from tigon.nn.layers import GatedMLP, ReLUSquared, Softmax, Sparsemax
from tigon.nn.loss import LinearCrossEntropyLoss
from tigon.nn.norms import DyT, GroupNorm, LayerNorm, ModulatedRMSNorm, PolyNorm, RMSNorm
from tigon.nn.skinny import SkinnyLinear

__all__ = [
    "DyT",
    "GatedMLP",
    "GroupNorm",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "ModulatedRMSNorm",
    "PolyNorm",
    "RMSNorm",
    "ReLUSquared",
    "SkinnyLinear",
    "Softmax",
    "Sparsemax",
]
