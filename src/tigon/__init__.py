"""Triton kernels for training language models."""

from tigon import compat, losses, nn, testing
from tigon.ops.attention.op import attention
from tigon.ops.attention_residual.op import attention_residual
from tigon.ops.causal_conv.op import causal_conv1d
from tigon.ops.cross_entropy.op import cross_entropy, cross_entropy_stats
from tigon.ops.cross_entropy.reference import CrossEntropyStats
from tigon.ops.delta_rule.op import gated_delta_rule, mamba2_scan
from tigon.ops.divergence.op import divergence, linear_divergence
from tigon.ops.embedding.op import embedding
from tigon.ops.fp8.op import fp8_linear
from tigon.ops.gated.op import geglu, relu_squared, swiglu
from tigon.ops.group_norm.op import group_norm
from tigon.ops.hyper_connection.op import hyper_connection, mix_streams
from tigon.ops.int2.op import int2_matmul
from tigon.ops.int2.packing import pack_int2, unpack_int2
from tigon.ops.linear_loss.op import linear_cross_entropy, linear_cross_entropy_stats, linear_logprobs
from tigon.ops.moe.op import moe
from tigon.ops.multi_token.op import multi_token_attention
from tigon.ops.neighborhood.op import neighborhood_attention
from tigon.ops.norm.op import add_rms_norm, dyt, gated_rms_norm, layer_norm, modulated_rms_norm, rms_norm
from tigon.ops.poly_norm.op import poly_norm
from tigon.ops.rope.op import rope
from tigon.ops.skinny.op import quantize_fp8, skinny_linear
from tigon.ops.softmax.op import softmax, sparsemax
from tigon.ops.token_stats.op import linear_token_stats, token_stats
from tigon.ops.token_stats.reference import TokenStats
from tigon.patching import PatchReport, explain, patch, unpatch

__version__ = "0.1.0"

__all__ = [
    "CrossEntropyStats",
    "PatchReport",
    "TokenStats",
    "add_rms_norm",
    "attention",
    "attention_residual",
    "causal_conv1d",
    "compat",
    "cross_entropy",
    "cross_entropy_stats",
    "divergence",
    "dyt",
    "embedding",
    "explain",
    "fp8_linear",
    "gated_delta_rule",
    "gated_rms_norm",
    "geglu",
    "group_norm",
    "hyper_connection",
    "int2_matmul",
    "layer_norm",
    "linear_cross_entropy",
    "linear_cross_entropy_stats",
    "linear_divergence",
    "linear_logprobs",
    "linear_token_stats",
    "losses",
    "mamba2_scan",
    "mix_streams",
    "modulated_rms_norm",
    "moe",
    "multi_token_attention",
    "neighborhood_attention",
    "nn",
    "pack_int2",
    "patch",
    "poly_norm",
    "quantize_fp8",
    "relu_squared",
    "rms_norm",
    "rope",
    "skinny_linear",
    "softmax",
    "sparsemax",
    "swiglu",
    "testing",
    "token_stats",
    "unpack_int2",
    "unpatch",
]
