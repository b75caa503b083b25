"""Offsets past 2^31. Each op runs on a few rows behind billions of filler elements, and is judged on those rows."""

import pytest
import torch
from torch.utils._pytree import tree_map

import tigon
from tigon.ops.attention.spec import inputs as attention_inputs
from tigon.ops.causal_conv.spec import inputs as convolution_inputs
from tigon.ops.delta_rule.spec import inputs as delta_rule_inputs
from tigon.ops.int2.spec import int2_inputs
from tigon.ops.moe.spec import inputs as moe_inputs
from tigon.ops.spec import Draw, all_specs
from tigon.runtime.device import force_limits
from tigon.testing import assert_accurate

pytestmark = pytest.mark.gpu

PAST = 2**31 + 2**20
SPECS = all_specs()
REFERENCE = {name: spec.reference for name, spec in SPECS.items()}


@pytest.fixture
def draw(device):
    if torch.cuda.get_device_properties(device).total_memory < 60e9:
        pytest.skip("needs 60 GB")
    yield Draw(torch.bfloat16, device)
    torch.cuda.empty_cache()


def behind(count, x, axis=0, value=1):
    shape = list(x.shape)
    shape[axis] = count
    return torch.cat((x.new_full((), value).expand(shape), x), axis)


@pytest.mark.parametrize(("rows", "width"), [(1_000_000, 4096), (PAST // 70000, 70000)])
def test_rms_norm(draw, rows, width):
    def huge(x, weight):
        return tigon.rms_norm(behind(rows, x), weight)[rows:]

    assert_accurate(huge, REFERENCE["rms_norm"], draw.normal(8, width), draw.normal(width))


@pytest.mark.parametrize(("name", "activations"), [("add_rms_norm", 2), ("gated_rms_norm", 2), ("layer_norm", 1)])
def test_other_norms(draw, name, activations):
    filler = PAST // 4096

    def huge(*given):
        result = getattr(tigon, name)(*[behind(filler, x) for x in given[:-1]], given[-1])
        return tree_map(lambda y: y[filler:], result)

    assert_accurate(huge, REFERENCE[name], *[draw.normal(8, 4096) for _ in range(activations)], draw.normal(4096))


@pytest.mark.parametrize(
    ("name", "shape", "others"),
    [
        ("softmax", (4096,), lambda draw: ()),
        ("softmax", (64, 64), lambda draw: (1,)),
        ("sparsemax", (4096,), lambda draw: ()),
        ("relu_squared", (4096,), lambda draw: ()),
        ("dyt", (4096,), lambda draw: (draw.normal(1), draw.normal(4096))),
        ("poly_norm", (4096,), lambda draw: (draw.normal(3), draw.normal(1))),
        ("modulated_rms_norm", (4096,), lambda draw: (draw.normal(4096), draw.normal(4096))),
        ("group_norm", (8, 512), lambda draw: (2, draw.normal(8), draw.normal(8))),
    ],
)
def test_ops_on_one_activation(draw, name, shape, others):
    filler = PAST // 4096

    def huge(x, *others):
        return getattr(tigon, name)(behind(filler, x), *others)[filler:]

    assert_accurate(huge, REFERENCE[name], draw.normal(8, *shape), *others(draw))


def test_hyper_connections(draw):
    filler = PAST // (4 * 4096)

    def around_a_layer(connect, mix, x, *parameters):
        h, post, res, x = connect(x, *parameters)
        return mix(x, res, h, post)

    def huge(x, *parameters):
        return around_a_layer(tigon.hyper_connection, tigon.mix_streams, behind(filler, x), *parameters)[filler:]

    def reference(*given):
        return around_a_layer(REFERENCE["hyper_connection"], REFERENCE["mix_streams"], *given)

    parameters = draw.normal(24, 4 * 4096, scale=0.01), draw.normal(24), draw.normal(3)
    assert_accurate(huge, reference, draw.normal(8, 4, 4096), *parameters)


def test_attention_residual(draw):
    filler = PAST // 4096

    def huge(blocks, query):
        return tigon.attention_residual(behind(filler, blocks, axis=1), query)[filler:]

    assert_accurate(huge, REFERENCE["attention_residual"], draw.normal(2, 8, 4096), draw.normal(4096, scale=0.02))


@pytest.mark.parametrize("hidden_size", [4096, 2**24])  # the second is split between programs
def test_skinny_linear(draw, hidden_size):
    filler = PAST // hidden_size + 1

    def huge(x, weight):
        return tigon.skinny_linear(x, behind(filler, weight))[:, filler:]

    x, weight = draw.normal(4, hidden_size, grad=False), draw.normal(8, hidden_size, grad=False)
    assert_accurate(huge, REFERENCE["skinny_linear"], x, weight)


@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "columns"])
def test_int2_matmul(draw, axis):
    x, packed = int2_inputs(8, 4096, 16)(draw).values()
    if axis == 0:
        found = tigon.int2_matmul(behind(PAST // 4096, x), packed)[-8:]
    else:
        found = tigon.int2_matmul(x, behind(PAST // 1024, packed, 1))[:, -16:]
    assert torch.equal(found, REFERENCE["int2_matmul"](x, packed))


@pytest.mark.parametrize("length", [64, 63])  # the second is gathered into subsequences
def test_neighborhood_attention(draw, length):
    filler = PAST // (8 * length * 128) + 1

    def huge(q, k, v, **options):
        return tigon.neighborhood_attention(*[behind(filler, x) for x in (q, k, v)], **options)[filler:]

    heads = [draw.normal(1, 8, length, 128) for _ in range(3)]
    assert_accurate(huge, REFERENCE["neighborhood_attention"], *heads, window=4, dilation=2)


def test_multi_token_attention(draw):
    filler = PAST // (8 * 256 * 256)

    def huge(scores, weight, bias, **options):
        return tigon.multi_token_attention(behind(filler, scores), weight, bias, **options)[filler:]

    given = draw.normal(1, 8, 256, 256), draw.normal(8, 8, 3, 3, grad=False), draw.normal(8)
    assert_accurate(huge, REFERENCE["multi_token_attention"], *given, padding=1)


@pytest.mark.parametrize("dim", [None, -1])
def test_quantize_fp8(draw, dim):
    def huge(x):
        values, scale = tigon.quantize_fp8(behind(PAST // 4096, x), dim=dim)
        return values[-8:], scale if dim is None else scale[-8:]

    assert_accurate(huge, lambda x: REFERENCE["quantize_fp8"](x, dim=dim), draw.normal(8, 4096, grad=False))


def test_fp8_linear(draw):
    def huge(x, weight):
        return tigon.fp8_linear(behind(filler := PAST // 4096, x), weight)[filler:]

    assert_accurate(huge, REFERENCE["fp8_linear"], draw.normal(8, 4096), draw.normal(16, 4096))


def test_norm_rope(draw):
    filler = PAST // (32 * 128)

    def huge(q, k, q_weight, k_weight, cos, sin):
        heads, tables = [behind(filler, x, 2) for x in (q, k)], [behind(filler, x, 1) for x in (cos, sin)]
        return tuple(y[:, :, filler:] for y in SPECS["norm_rope"].op(*heads, q_weight, k_weight, *tables))

    heads, weights = (draw.normal(1, 32, 4, 128), draw.normal(1, 2, 4, 128)), (draw.normal(128), draw.normal(128))
    tables = draw.normal(1, 4, 128, grad=False), draw.normal(1, 4, 128, grad=False)
    assert_accurate(huge, REFERENCE["norm_rope"], *heads, *weights, *tables)


@pytest.mark.parametrize(("tokens", "rows"), [(PAST // 4096, 0), (0, PAST // 4096)], ids=["ids", "table"])
def test_embedding(draw, tokens, rows):
    def huge(ids, weight):
        return tigon.embedding(behind(tokens, ids) + rows, behind(rows, weight))[tokens:]

    assert_accurate(huge, REFERENCE["embedding"], draw.integers(16, below=8), draw.normal(8, 4096))


def test_gated_mlp(draw):
    filler = PAST // 8192

    def huge(x, **weights):
        return SPECS["gated_mlp"].op(behind(filler, x), **weights)[filler:]

    weights = {name: draw.normal(8192, 64, scale=1 / 8) for name in ("gate", "up")}
    assert_accurate(
        huge, REFERENCE["gated_mlp"], draw.normal(32, 64), **weights, down=draw.normal(64, 8192, scale=0.01)
    )


@pytest.mark.parametrize("name", ["swiglu", "geglu"])
@pytest.mark.parametrize(("shape", "filler"), [((8, 4096), PAST // 4096), ((4096,), PAST)], ids=["rows", "one-row"])
def test_gated(draw, name, shape, filler):
    def huge(gate, up):
        return getattr(tigon, name)(behind(filler, gate), behind(filler, up))[filler:]

    assert_accurate(huge, REFERENCE[name], draw.normal(*shape), draw.normal(*shape))


@pytest.mark.parametrize("axis", [0, 2], ids=["batch", "tokens"])
def test_rope(draw, axis):
    q, k, cos, sin = (
        draw.normal(2, 32, 2, 128),
        draw.normal(2, 2, 2, 128),
        draw.normal(2, 2, 128),
        draw.normal(2, 2, 128),
    )
    filler = PAST // (2 * 32 * 128)

    def huge(q, k, cos, sin):
        tables = (behind(filler, x, axis // 2) for x in (cos, sin))
        turned = tigon.rope(behind(filler, q, axis), behind(filler, k, axis), *tables)
        return tuple(x.narrow(axis, filler, 2) for x in turned)

    assert_accurate(huge, REFERENCE["rope"], q, k, cos, sin)


@pytest.mark.parametrize("name", ["cross_entropy", "cross_entropy_stats"])
def test_cross_entropy(draw, name):
    filler = PAST // 128256

    def huge(logits, target, **options):
        result = getattr(tigon, name)(behind(filler, logits), behind(filler, target), **options)
        return getattr(result, "loss", result)[filler:]

    logits, target = draw.normal(8, 128256, scale=3), draw.integers(8, below=128256)
    assert_accurate(huge, REFERENCE["cross_entropy"], logits, target, reduction="none")


def test_divergence(draw):
    filler = PAST // 128256

    def huge(student, teacher, target, **options):
        return tigon.divergence(
            behind(filler, student), behind(filler, teacher), target=behind(filler, target), **options
        )[filler:]

    student, teacher = draw.normal(8, 128256, scale=3), draw.normal(8, 128256, scale=3, grad=False)
    options = {"target": draw.integers(8, below=128256), "hard_weight": 0.5, "reduction": "none"}
    assert_accurate(huge, REFERENCE["divergence"], student, teacher, **options)


@pytest.mark.parametrize(("hidden_size", "classes"), [(4096, 512), (64, 32768)], ids=["hidden", "tiles"])
def test_linear_divergence(draw, hidden_size, classes):
    filler = PAST // max(hidden_size, classes)

    def huge(hidden, weight, teacher_hidden, teacher_weight, **options):
        hidden, teacher_hidden = (behind(filler, x, value=0) for x in (hidden, teacher_hidden))
        return tigon.linear_divergence(hidden, weight, teacher_hidden, teacher_weight, **options)[filler:]

    student, teacher = (
        (
            draw.normal(32, hidden_size, grad=grad),
            draw.normal(classes, hidden_size, scale=3 / hidden_size**0.5, grad=grad),
        )
        for grad in (True, False)
    )
    assert_accurate(huge, REFERENCE["linear_divergence"], *student, *teacher, reduction="none", memory_budget=2**34)


@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_cross_entropy_stats"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1], ids=["folded", "raw"])
@pytest.mark.parametrize(("hidden_size", "classes"), [(4096, 512), (64, 32768)], ids=["hidden", "kept-logits"])
def test_linear_loss_with_many_tokens(draw, name, smoothing, hidden_size, classes):
    filler = PAST // max(hidden_size, classes)

    def huge(hidden, weight, target, **options):
        result = getattr(tigon, name)(behind(filler, hidden, value=0), weight, behind(filler, target), **options)
        return getattr(result, "loss", result)[filler:]

    given = (
        draw.normal(32, hidden_size),
        draw.normal(classes, hidden_size, scale=3 / hidden_size**0.5),
        draw.integers(32, below=classes),
    )
    options = {"reduction": "none", "label_smoothing": smoothing, "memory_budget": 2**33}
    assert_accurate(huge, REFERENCE["linear_cross_entropy"], *given, **options)


@pytest.mark.parametrize("tokens", [32, 2048], ids=["own-buffer", "in-the-gradient"])
def test_linear_logprobs_with_a_huge_head(draw, tokens):
    filler = PAST // 4096

    def huge(hidden, weight, target, linear_bias):
        bias = behind(filler, linear_bias, value=-torch.inf)
        return tigon.linear_logprobs(hidden, behind(filler, weight, value=0), target + filler, linear_bias=bias)

    given = draw.normal(tokens, 4096), draw.normal(512, 4096, scale=3 / 64), draw.integers(tokens, below=512)
    assert_accurate(huge, REFERENCE["linear_logprobs"], *given, linear_bias=draw.normal(512))


def test_token_stats(draw):
    filler = PAST // 128256

    def huge(logits, target, token_ids):
        found = tigon.token_stats(behind(filler, logits), behind(filler, target), token_ids=behind(filler, token_ids))
        return tree_map(lambda y: y if y is None else y[filler:], found)

    given = draw.normal(8, 128256, scale=3), draw.integers(8, below=128256)
    assert_accurate(huge, REFERENCE["token_stats"], *given, token_ids=draw.integers(8, 4, below=128256))


@pytest.mark.parametrize(
    ("tokens", "experts", "hidden", "width"),
    [(PAST // 4096, 0, 4096, 64), (PAST // 4096, 0, 64, 2048), (0, PAST // 2**20, 1024, 1024)],
    ids=["tokens", "activations", "weights"],
)
def test_moe(draw, tokens, experts, hidden, width):
    def huge(x, gate_up, down, expert_ids, expert_weights):
        ids, weights = behind(tokens, expert_ids + experts, value=0), behind(tokens, expert_weights)
        return tigon.moe(behind(tokens, x), behind(experts, gate_up), behind(experts, down), ids, weights)[tokens:]

    assert_accurate(huge, REFERENCE["moe"], **moe_inputs(32, hidden, 3, width, 2)(draw))


@pytest.mark.parametrize("kv_heads", [8, 1], ids=["whole-groups", "split-groups"])
def test_attention(draw, kv_heads):
    filler = PAST // (8 * 128)

    def huge(q, k, v, cu_seqlens, max_seqlen):
        bounds = torch.cat((torch.arange(0, filler, 64, device=q.device), cu_seqlens + filler))
        return tigon.attention(behind(filler, q), behind(filler, k), behind(filler, v), bounds, max_seqlen)[filler:]

    assert_accurate(huge, REFERENCE["attention"], **attention_inputs((150, 9), 8, kv_heads, 128)(draw))


def test_attention_by_a_band(draw):
    """Each band has 640 elements for a token of a head, and the last head's start past 2^31."""
    filler = PAST // (3 * 640)

    def huge(q, k, v, cu_seqlens, **others):
        bounds = torch.cat((torch.arange(0, filler, 64, device=q.device), cu_seqlens + filler))
        return tigon.attention(behind(filler, q), behind(filler, k), behind(filler, v), bounds, **others)[filler:]

    with force_limits(max_band_bytes=2**40):
        assert_accurate(huge, REFERENCE["attention"], **attention_inputs((150, 9), 4, 1, 256, window=512)(draw))


def test_causal_conv1d(draw):
    filler = PAST // 4096

    def huge(x, cu_seqlens, **others):
        bounds = torch.cat((cu_seqlens[:1], cu_seqlens + filler))
        return tigon.causal_conv1d(behind(filler, x, 1), cu_seqlens=bounds, **others)[:, filler:]

    assert_accurate(huge, REFERENCE["causal_conv1d"], **convolution_inputs(1, (150, 9), 4096)(draw))


def test_gated_delta_rule(draw):
    """The values pass 2^31 elements, as do the states that backward keeps. Narrow keys leave room for those."""
    filler = PAST // (16 * 128)

    def huge(cu_seqlens, normalize_qk, **given):
        bounds = torch.cat((torch.arange(0, filler, 2**14, device=cu_seqlens.device), cu_seqlens + filler))
        given = {name: behind(filler, x, 1, 0) for name, x in given.items()}
        out, final = tigon.gated_delta_rule(**given, normalize_qk=normalize_qk, cu_seqlens=bounds)
        return out[:, filler:].clone(), final[-2:]

    assert_accurate(huge, REFERENCE["gated_delta_rule"], **delta_rule_inputs(1, (150, 9), 16, 64, 128, group=16)(draw))
