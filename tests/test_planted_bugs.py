"""The accuracy check can fail: each bug is edited into a real kernel or launcher, and the op's own spec catches it."""

import functools
from typing import NamedTuple

import pytest
import torch
from source_edits import edit
from yardsticks import check_case

from tigon.ops.spec import all_specs

SPECS = all_specs()
BF16_ONLY = (torch.bfloat16,)  # nothing is rounded on the way to an fp32 result


class Bug(NamedTuple):
    name: str
    case: str  # the case that catches it
    where: str  # the function, under `tigon.ops`
    old: str
    new: str  # `{}` stands for the old text
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float32)
    also: tuple[str, str, str] | None = None  # where, old and new of a second edit

    def plant(self, monkeypatch, folder):
        for where, old, new in filter(None, [(self.where, self.old, self.new), self.also]):
            edit(f"tigon.ops.{where}", old, new.format(old), monkeypatch, folder)


ROUNDED = "({}).to(tl.bfloat16).to(tl.float32)"
TRUNCATED = "({}).to(tl.bfloat16, fp_downcast_rounding='rtz')"
SQUARES_SUMMED_IN_BF16 = """running = tl.zeros((ROWS,), tl.float32)
    for begin in range(0, width, 64):
        at = begin + tl.arange(0, 64)
        piece = load_tile(x, x_stride, row, at, live & (at < width))
        running = (running + tl.sum(piece * piece, 1)).to(tl.bfloat16).to(tl.float32)
    inverse = tl.rsqrt(running""".replace("\n", "\n    ")

# fmt: off
BUGS = {
    "causal_conv1d": (
        Bug("first-token-dropped", "rows", "causal_conv.kernels:_load_row",
            "(t >= 0)", "(t > 0)", BF16_ONLY),
        Bug("no-slope-past-the-block", "many-blocks", "causal_conv.kernels:tigon_causal_conv_backward",
            "dz6 *= ", "dz6 *= 1 + 0 * ", BF16_ONLY),
    ),
    "gated_delta_rule": (
        Bug("one-percent-decay", "rows", "delta_rule.kernels:_scan",
            "state * fade", "state * (fade + 0.01)"),
        Bug("one-percent-correction", "nearly-parallel-keys", "delta_rule.kernels:tigon_delta_rule_prepare",
            "kk * weights", "{} * 1.01", (torch.float32,)),
        Bug("sums-of-g-in-one-part", "mixed-decay", "delta_rule.kernels:tigon_delta_rule_prepare",
            "running_sums(gates)", "tl.cumsum(gates, 0), 0 * gates", (torch.float32,)),
        Bug("own-write-in-the-gate", "steep-decay", "delta_rule.gradient_kernels:tigon_delta_rule_backward_gates",
            " - 1, at > 0, 0.0)", ")", BF16_ONLY),
        Bug("norm-taken-as-a-constant", "rows", "delta_rule.gradient_kernels:_through_norm",
            "gradient -= rows", "gradient -= 0.5 * rows", BF16_ONLY),
    ),
    "hyper_connection": (
        Bug("fp32-weight-in-one-term", "fp32-weight", "hyper_connection.projection_kernels:tigon_hyper_projection",
            "_terms(weights), 3", "_terms(weights), 1", BF16_ONLY),
        Bug("a-sinkhorn-step-left-out", "several-blocks", "hyper_connection.coefficient_kernels:_through_sinkhorn",
            "ITERATIONS - 2, -1, -1", "ITERATIONS - 2, 0, -1", BF16_ONLY),
    ),
    "mix_streams": (
        Bug("only-the-last-block-summed", "several-blocks", "hyper_connection.mixing_kernels:_add_products",
            "sums[o * len(right) + i] + ", "", BF16_ONLY),
    ),
    "attention_residual": (
        Bug("sum-not-faded", "odd-sizes", "attention_residual.kernels:tigon_attention_residual",
            "total * fade", "total", BF16_ONLY),
        Bug("mean-not-faded", "odd-sizes", "attention_residual.kernels:tigon_attention_residual_backward",
            "mean * fade", "mean", BF16_ONLY),
    ),
    "mamba2_scan": (
        Bug("no-skip-in-the-gradient", "odd-widths", "delta_rule.gradient_kernels:tigon_delta_rule_backward_pairs",
            "d_values += ", "d_values += 0 * ", BF16_ONLY),
    ),
    "recurrent_mixer": (
        Bug("gradient-through-the-limits", "mamba2", "mixer.kernels:_step",
            "(step < min_step) | (step > max_step)", "step < min_step", BF16_ONLY),
        Bug("softplus-by-a-plain-logarithm", "small-steps", "mixer.kernels:_step",
            " * (small / tl.where(rounded == 1, 1.0, rounded - 1))", "", (torch.float32,)),
    ),
    "attention": (
        Bug("sums-not-faded", "softcap", "attention.kernels:tigon_attention_forward",
            "sums * rescale[:, None]", "sums", BF16_ONLY),
        Bug("window-off-by-one", "gpt-oss", "attention.launchers:_arguments",
            "_MAX_WINDOW) - 1", "_MAX_WINDOW)", BF16_ONLY),
        Bug("sink-left-out-of-the-sum", "dominant-sinks", "attention.kernels:tigon_attention_forward",
            " + tl.exp2(sink - with_sink)", "", BF16_ONLY),
        Bug("no-softcap-derivative", "softcap", "attention.kernels:tigon_attention_backward_kv",
            "1 - scores * scores", "1.0", BF16_ONLY),
        Bug("one-head-of-the-group", "whole-groups", "attention.kernels:tigon_attention_backward_kv",
            " + turn % SHARE", "", BF16_ONLY),
        Bug("band-loses-the-last-queries", "band", "attention.band:_sums",
            "BLOCK + behind", "behind", BF16_ONLY),
        Bug("one-percent-scale", "grouped", "attention.kernels:tigon_attention_backward_q",
            "sums * scale", "{} * 1.01"),
    ),
    "normed_projections": (
        Bug("one-mask-for-all-adapters", "dropout", "linear.lora.kernels:_dropout",
            "tl.cast(adapter, tl.uint32)", "0", BF16_ONLY),
        Bug("another-mask-in-backward", "dropout-split", "linear.lora.kernels:tigon_lora_a_gradient",
            "threshold, step * BLOCK_T", "threshold, 0", BF16_ONLY),
        Bug("one-percent-scale", "dropout", "linear.lora.kernels:tigon_lora_b_gradient",
            "d_low * low_scale", "{} * 1.01", (torch.float32,)),
    ),
    "dequantise_four_bits": (
        Bug("nibbles-swapped", "fp4", "four_bit.kernels:tigon_dequantise_four_bits", "place ^ 1", "place", BF16_ONLY),
    ),
    "skinny_linear": (
        Bug("dropped-tail", "odd-sizes", "skinny.kernels:_load_turns",
            "at < length", "{} - 1"),
        Bug("fp16-accumulator", "fp8-long-rows", "skinny.kernels:tigon_skinny_matmul",
            "1.0, totals)", "{}.to(tl.float16).to(tl.float32)", (torch.float32,)),
        Bug("splits-rounded", "split", "skinny.kernels:tigon_skinny_matmul",
            "column, total, inside", "column, " + ROUNDED.format("total") + ", inside", (torch.float32,)),
        Bug("last-split-dropped", "split", "skinny.kernels:tigon_skinny_split_k_sum",
            "split < splits", "{} - 1"),
        Bug("one-row's-scale", "fp8", "skinny.kernels:tigon_skinny_matmul",
            "row * x_scale_stride", "tl.minimum(row, 14) * x_scale_stride"),
    ),
    "fp8_linear": (
        Bug("first-block's-scales", "outliers", "fp8.kernels:tigon_fp8_matmul",
            "thin_scales += thin_scales_stride", "pass", BF16_ONLY),
        Bug("last-block-dropped", "several-blocks", "fp8.kernels:tigon_fp8_matmul",
            "range(1, size // BLOCK + 1)", "range(1, size // BLOCK)", BF16_ONLY),
    ),
    "quantize_fp8": (
        Bug("truncation", "by-row", "skinny.quantize_kernels:tigon_quantize_fp8",
            "tl.div_rn(wide, scale)", "({}.to(tl.int32, bitcast=True) >> 20 << 20).to(tl.float32, bitcast=True)"),
        Bug("peak-of-the-first-blocks", "one-scale-in-two-passes", "skinny.quantize_kernels:tigon_quantize_fp8_amax",
            "_peak(x, width,", "_peak(x, BLOCK,"),
    ),
    "rms_norm": (
        Bug("dropped-tail", "late-cast-with-offset", "norm.kernels:tigon_norm_forward",
            "values * values", "tl.where(lane < width - 1, {}, 0.0)"),
        Bug("wrong-eps", "small-values", "norm.kernels:tigon_norm_forward",
            "+ eps", "+ 1e-6"),
        Bug("bf16-accumulator", "long-rows", "norm.kernels:tigon_norm_forward",
            "inverse = tl.rsqrt(tl.sum(squares, 1)", SQUARES_SUMMED_IN_BF16),
        Bug("weight-gradient-summed-in-bf16", "many-steps", "norm.kernels:tigon_norm_backward",
            "d_weight += upstream * normed", "d_weight = " + ROUNDED.format("d_weight + upstream * normed")),
        Bug("one-percent-scale", "early-cast", "norm.kernels:tigon_norm_backward",
            "upstream * scale", "{} * 1.01"),
        Bug("one-wrong-row", "many-rows", "norm.kernels:tigon_norm_backward",
            "upstream * scale", "tl.where(row[:, None] == rows - 1, upstream, {})"),
        Bug("denominator-off-by-one", "late-cast-with-offset", "norm.kernels:tigon_norm_forward",
            "/ width + eps", "/ (width - 1) + eps"),
        Bug("truncation", "late-cast-with-offset", "norm.kernels:tigon_norm_forward",
            "normed * load_scale(weight, column, inside, offset)", TRUNCATED, BF16_ONLY),
    ),
    "add_rms_norm": (
        Bug("one-percent-scale", "early-cast", "norm.kernels:tigon_norm_backward",
            "d_values += load_tile(other, other_stride, row, column, mask)", "{} * 1.01"),
    ),
    "layer_norm": (
        Bug("denominator-off-by-one", "no-bias", "norm.kernels:tigon_norm_forward",
            "tl.sum(sums, 1) / width", "tl.sum(sums, 1) / (width - 1)", (torch.float32,)),
        Bug("padding-in-the-variance", "large-mean", "norm.kernels:tigon_norm_forward",
            "tl.where(lane < width, values - centre, 0.0)", "values - centre"),
    ),
    "gated_rms_norm": (
        Bug("one-percent-scale", "gate-first-in-groups", "norm.kernels:tigon_norm_backward",
            "values * slope\n", "values * slope * 1.01\n"),
    ),
    "modulated_rms_norm": (
        Bug("last-row-of-a-section-dropped", "several-walkers", "norm.kernels:tigon_norm_backward",
            "rows = first + section", "{} - (own == 0)"),
        Bug("weight-gradient-unmodulated", "by-sequence", "norm.kernels:tigon_norm_backward",
            "d_scale *= load_scale(other + own * other_stride", "d_scale *= load_scale(other"),
    ),
    "dyt": (
        Bug("one-percent-scale", "odd-sizes", "norm.kernels:tigon_norm_backward",
            "scaled * (1 - normed * normed)", "{} * 1.01"),
    ),
    "poly_norm": (
        Bug("denominator-off-by-one", "odd-sizes", "poly_norm.kernels:tigon_poly_norm_backward",
            "r_2 * s_2 / width", "r_2 * s_2 / (width - 1)", (torch.float32,)),
        Bug("wrong-eps", "small-values", "poly_norm.kernels:_write_rows",
            "factor * eps * factor", "1e-6"),
    ),
    "group_norm": (
        Bug("variance-about-the-first-tile", "a-few-tiles", "group_norm.kernels:tigon_group_norm_forward",
            "variance - drift * drift", "variance"),
        Bug("parts-weigh-the-same", "shared-groups", "group_norm.kernels:tigon_group_norm_forward",
            "counts / _total(counts)", "tl.where(counts > 0, 1.0, 0.0) / parts"),
    ),
    "softmax": (
        Bug("sum-not-rescaled", "several-blocks", "softmax.kernels:_sum_powers",
            "total * exp(peak - higher)", "total"),
    ),
    "sparsemax": (
        Bug("one-step-only", "odd-sizes", "softmax.kernels:tigon_softmax_forward",
            "next_level > level", "next_level > level + 1"),
    ),
    "neighborhood_attention": (
        Bug("subsequences-of-one-length", "unequal-subsequences", "neighborhood.op:_attend_rows",
            "_start(index % count, length, count)", "index % count * (length // count)", BF16_ONLY),
    ),
    "multi_token_attention": (
        Bug("one-key-ahead", "softmax", "softmax.kernels:_load", "column <= last", "{} + 1", BF16_ONLY),
        Bug("diagonal-tile-skipped", "many-blocks", "multi_token.kernels:tigon_multi_token_convolve",
            "first <= row", "first < row", BF16_ONLY),
        Bug("undilated-keys", "dilated", "multi_token.kernels:tigon_multi_token_weight_gradient",
            "oj % WIDE * ACROSS", "oj % WIDE", BF16_ONLY),
    ),
    "relu_squared": (
        Bug("one-percent-scale", "odd-sizes", "gated.kernels:_activate",
            "2 * positive", "{} * 1.01"),
    ),
    "norm_rope": (
        Bug("wrong-eps", "small-values", "norm_rope.kernels:tigon_norm_rope_backward",
            "k_sums, k_rows, k_eps,\n            cos", "k_sums, k_rows, q_eps,\n            cos"),
    ),
    "swiglu": (
        Bug("dropped-tail", "odd-sizes", "gated.kernels:tigon_gated_forward",
            "up_stride, row, column, mask", "{} & (column < width - 1)"),
        Bug("one-percent-scale", "odd-sizes", "gated.kernels:_activate",
            "x * sigmoid", "{} * 1.01"),
        Bug("one-wrong-row", "odd-sizes", "gated.kernels:tigon_gated_backward",
            "d_y_stride, row,", "d_y_stride, tl.minimum(row, rows - 2),"),
        Bug("truncation", "odd-sizes", "gated.kernels:tigon_gated_forward",
            "gating(gates, ups, ACTIVATION)[0]", TRUNCATED, BF16_ONLY),
    ),
    "geglu": (
        Bug("dropped-tail", "several-blocks", "gated.kernels:tigon_gated_backward",
            "upstream * value, mask", "{} & (column < width - 1)"),
        Bug("one-percent-scale", "odd-sizes", "gated.kernels:tigon_gated_backward",
            "* slope", "{} * 1.01"),
    ),
    "embedding": (
        Bug("dropped-tail", "long-runs", "embedding.kernels:tigon_embedding_join_chunks",
            "chunk += AT_A_TIME", "{} + 1"),
        Bug("one-percent-scale", "odd-sizes", "embedding.kernels:_finish_row",
            "places, total.to", "places, (total * 1.01).to"),
        Bug("one-wrong-row", "padding", "embedding.kernels:_has_gradient",
            " & (key != padding)", ""),
    ),
    "rope": (
        Bug("dropped-tail", "partial", "rope.kernels:_rotate_heads",
            "head, rest, mask)", "head, rest, mask & (rest < CHANNELS - 1))"),
        Bug("one-percent-scale", "grouped-heads", "rope.kernels:_rotate_heads",
            "x_b * cos_b + x_a * sin_b", "({}) * 1.01"),
        Bug("one-wrong-row", "tables-for-each-sequence", "rope.kernels:tigon_rope",
            "% table_rows", "% (table_rows - 1)"),
        Bug("truncation", "grouped-heads", "rope.kernels:_rotate_heads",
            "y_a, y_b, HALF", f"{TRUNCATED.format('y_a')}, {TRUNCATED.format('y_b')}, HALF", BF16_ONLY),
    ),
    "cross_entropy": (
        Bug("dropped-tail", "per-token", "cross_entropy.kernels:tigon_cross_entropy_forward",
            "tl.where(column < classes,", "tl.where(column < classes - 1,"),
        Bug("bf16-accumulator", "long-rows", "cross_entropy.kernels:tigon_cross_entropy_forward",
            "rest * exp(shift - new_shift) + tl.sum(others, 1)", ROUNDED),
        Bug("no-softcap-derivative", "softcap", "cross_entropy.kernels:tigon_cross_entropy_backward",
            "d_logits * slope", "d_logits"),
        Bug("no-smoothing-term", "smoothing", "cross_entropy.kernels:tigon_cross_entropy_backward",
            "if SMOOTHED:", "if False:"),
        Bug("one-percent-scale", "mean", "cross_entropy.kernels:tigon_cross_entropy_backward",
            "d_logits * slope", "{} * 1.01"),
        Bug("one-wrong-row", "long-rows", "cross_entropy.kernels:tigon_cross_entropy_backward",
            "upstream + row *", "upstream + tl.minimum(row, rows - 2) *"),
        Bug("denominator-off-by-one", "mean", "cross_entropy.token_kernels:tigon_prepare_targets",
            "tl.sum(masses)", "{} + 1"),
        Bug("truncation", "mean", "cross_entropy.kernels:tigon_cross_entropy_backward",
            "d_logits * slope * factor[:, None]", TRUNCATED, BF16_ONLY),
    ),
    "moe": (
        Bug("dropped-tail", "odd-sizes", "moe.matmuls:_multiply",
            "live[:, None] & (k < k_size - done)", "live[:, None] & (k < k_size - done - 1)"),
        Bug("routing-weight-misses-the-bias", "idle-experts", "moe.kernels:gating_backward",
            "and down_bias is not None", "and False"),
        Bug("one-percent-scale", "swiglu", "moe.weight_gradient:tigon_moe_gather_rows",
            "values.to(tl.float32)", "{} * 1.01"),
        Bug("adapter-drops-its-last-rank", "lora", "moe.matmuls:_add_adapter",
            "live[:, None] & (r < RANK)", "live[:, None] & (r < RANK - 1)"),
    ),
    "token_stats": (
        Bug("moment-not-moved-with-the-shift", "every-option", "token_stats.kernels:tigon_token_stats_forward",
            "(moment + (1 + rest) * step)", "moment"),
        Bug("no-softcap-derivative", "every-option", "token_stats.kernels:tigon_token_stats_backward",
            "d_logits * slope", "d_logits * (inner * outer)"),
        Bug("repeated-id-counted-once", "support", "token_stats.sums:_merge_repeats",
            "while reach < ids.shape[1]", "while False"),
    ),
    "divergence": (
        Bug("dropped-tail", "jsd", "divergence.forward_kernel:_load_logits",
            "column < classes", "{} - 1", BF16_ONLY),
        Bug("gaps-not-shifted", "extremes-forward_kl", "divergence.forward_kernel:_add_block",
            "s_rise - t_rise", "tl.zeros_like(gaps)", (torch.float32,)),
        Bug("no-softcap-derivative", "jsd", "divergence.backward_kernel:_write_tile",
            "d_logits * slope", "d_logits", BF16_ONLY),
        Bug("one-percent-scale", "jsd", "divergence.backward_kernel:_write_tile",
            "d_logits * slope", "{} * 1.01", BF16_ONLY),
    ),
    "pointwise_divergence": (
        Bug("dropped-tail", "kl", "pointwise_divergence.kernels:tigon_pointwise_divergence_forward",
            "mask & _is_scored(flags, row, rows)[:, None]", "{} & (column < classes - 8)"),
        Bug("last-signs-dropped", "total-variation", "pointwise_divergence.kernels:_words",
            "tl.cdiv(classes, 8)", "classes // 8"),
        Bug("no-floor", "kl", "pointwise_divergence.kernels:tigon_pointwise_divergence_forward",
            "tl.maximum(t, floor)", "tl.maximum(t, 1e-30)"),
    ),
    "linear_divergence": (
        Bug("hard-loss-at-the-wrong-class", "lean", "divergence.backward_kernel:tigon_divergence_backward",
            "label - first_class", "label", BF16_ONLY),
        Bug("small-terms-lost", "confident-scaled", "divergence.scores_kernel:tigon_divergence_scores",
            "tl.floor(tl.sum(powers, 1) - small - 0.5) + small", "tl.sum(powers, 1) - 1", (torch.float32,)),
    ),
    "linear_cross_entropy": (
        Bug("dropped-tail", "odd-sizes", "linear_loss.logits_kernel:tigon_logits_matmul",
            "(i < tokens) & (k < hidden_size)", "(i < tokens) & (k < hidden_size - 1)"),
        Bug("bf16-accumulator", "deep", "linear_loss.logits_kernel:tigon_logits_matmul",
            "tl.dot(left, right.T, scores, input_precision=PRECISION)", ROUNDED),
        Bug("weight-gradient-summed-in-bf16", "many-tiles", "linear_loss.by_vocabulary:_GradientSums._add",
            "weight_sum, add=rows.start > 0)", "{}; weight_sum.copy_(weight_sum.bfloat16())"),
        Bug("no-softcap-derivative", "softcap", "linear_loss.logits_kernel:tigon_logits_matmul",
            "powers * slope", "powers * (inner * outer)"),
        Bug("no-smoothing-term", "smoothing", "linear_loss.kernels:scores_to_gradient",
            "class_weight, problem.smoothed", "class_weight, False"),
        Bug("one-percent-scale", "softcap", "linear_loss.kernels:tigon_scale_rows",
            "column, scaled", "{} * 1.01"),
        Bug("one-wrong-row", "mean", "linear_loss.folding:tigon_fold_finish_tile",
            "(label >= 0)", "{} & (row != tokens - 1)"),
        Bug("denominator-off-by-one", "mean", "cross_entropy.token_kernels:tigon_prepare_targets",
            "tl.sum(masses)", "{} + 1"),
        Bug("truncation", "softcap", "linear_loss.logits_kernel:tigon_logits_matmul",
            "powers * slope", TRUNCATED, BF16_ONLY,
            also=("linear_loss.kernels:tigon_scale_rows", "column, scaled", "column, " + TRUNCATED.format("scaled"))),
    ),
}
# fmt: on


def check(op, case, dtype, device):
    cases = {known.name: known for known in SPECS[op].cases}
    return check_case(SPECS[op], cases[case], dtype, device)


check_unplanted = functools.cache(check)


@pytest.mark.parametrize(
    ("op", "bug", "dtype"),
    [
        pytest.param(op, bug, dtype, id=f"{op}-{bug.name}-{dtype}")
        for op, bugs in BUGS.items()
        for bug in bugs
        for dtype in bug.dtypes
    ],
)
def test_the_spec_catches(op, bug, dtype, device, monkeypatch, tmp_path):
    check_unplanted(op, bug.case, dtype, device).raise_if_failed()
    bug.plant(monkeypatch, tmp_path)
    verdicts = check(op, bug.case, dtype, device).verdicts
    # Only a verdict on a tensor's values has limits; one on a wrong shape or an overwritten input would not count.
    assert any(verdict.limits and not verdict.passed for verdict in verdicts), f"the bug passed: {verdicts}"
