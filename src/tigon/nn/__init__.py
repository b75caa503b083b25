"""Modules over Tigon's ops. Their parameters have the names that `torch.nn` and transformers give them."""

from tigon.nn.layers import GatedMLP, LayerNorm, RMSNorm
from tigon.nn.loss import LinearCrossEntropyLoss
from tigon.nn.skinny import SkinnyLinear

__all__ = ["GatedMLP", "LayerNorm", "LinearCrossEntropyLoss", "RMSNorm", "SkinnyLinear"]
