"""Triton kernels for training language models."""

from tigon import compat, losses, nn, testing
from tigon.ops.cross_entropy.op import cross_entropy, cross_entropy_stats
from tigon.ops.cross_entropy.reference import CrossEntropyStats
from tigon.ops.divergence.op import divergence, linear_divergence
from tigon.ops.embedding.op import embedding
from tigon.ops.gated.op import geglu, swiglu
from tigon.ops.linear_loss.op import linear_cross_entropy, linear_cross_entropy_stats, linear_logprobs
from tigon.ops.moe.op import moe
from tigon.ops.norm.op import add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from tigon.ops.rope.op import rope
from tigon.ops.skinny.op import quantize_fp8, skinny_linear
from tigon.ops.token_stats.op import linear_token_stats, token_stats
from tigon.ops.token_stats.reference import TokenStats
from tigon.patching import PatchReport, patch, unpatch

__version__ = "0.1.0"

__all__ = [
    "CrossEntropyStats",
    "PatchReport",
    "TokenStats",
    "add_rms_norm",
    "compat",
    "cross_entropy",
    "cross_entropy_stats",
    "divergence",
    "embedding",
    "gated_rms_norm",
    "geglu",
    "layer_norm",
    "linear_cross_entropy",
    "linear_cross_entropy_stats",
    "linear_divergence",
    "linear_logprobs",
    "linear_token_stats",
    "losses",
    "moe",
    "nn",
    "patch",
    "quantize_fp8",
    "rms_norm",
    "rope",
    "skinny_linear",
    "swiglu",
    "testing",
    "token_stats",
    "unpatch",
]
