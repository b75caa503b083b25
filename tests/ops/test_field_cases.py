"""Inputs that have broken other kernel libraries, each against PyTorch's own functions."""

import pytest
import torch
import torch.nn.functional as F
from calls import assert_same_bits, outputs_and_gradients

import tigon
from tigon.ops.divergence.reference import linear_divergence
from tigon.ops.rope.reference import rope
from tigon.ops.spec import FLOATS, Draw
from tigon.runtime.device import force_limits
from tigon.runtime.dispatch import kernels_on_cpu
from tigon.testing import assert_accurate
from tigon.testing.accuracy import Yardstick


@pytest.fixture(params=FLOATS, ids=str)
def draw(request, device):
    return Draw(request.param, device)


@pytest.fixture(params=[{}, {"many_classes": 0}], ids=["small-head", "as-a-large-head"])
def either_form(request):
    with force_limits(**request.param):
        yield


@pytest.fixture
def few_programs(device):
    """For large inputs. Under the interpreter, tiles that still number dozens."""
    with force_limits(tile_growth=16 if device.type == "cpu" else 1):
        yield


def plain_loss(logits, target, **options):
    return F.cross_entropy(logits.float(), target, **options)


def plain_linear_loss(hidden, weight, target, memory_budget=None, **options):
    return plain_loss(F.linear(hidden, weight), target, **options)


def head(draw, tokens=8, hidden_size=32, classes=40):
    weight = draw.normal(classes, hidden_size, scale=2 / hidden_size**0.5)
    return draw.normal(tokens, hidden_size), weight, draw.integers(tokens, below=classes)


def test_two_losses_on_the_same_logits(draw):
    def twice(loss):
        return lambda logits, first, second: (loss(logits, first), loss(logits, second))

    given = draw.normal(8, 40), draw.integers(8, below=40), draw.integers(8, below=40)
    assert_accurate(twice(tigon.cross_entropy), twice(plain_loss), *given)


def test_gradient_shared_with_a_residual(draw):
    assert_accurate(
        lambda x: x + tigon.rms_norm(x.sin()), lambda x: x + F.rms_norm(x.sin(), (32,), eps=1e-6), draw.normal(8, 32)
    )


@pytest.mark.parametrize(
    ("gated", "activation"), [(tigon.swiglu, F.silu), (tigon.geglu, lambda x: F.gelu(x, approximate="tanh"))]
)
def test_input_that_another_op_saved(draw, gated, activation):
    a, b = draw.normal(8, 32), draw.normal(8, 32)
    assert_accurate(lambda a, b: gated(a.tanh(), b), lambda a, b: activation(a.tanh()) * b, a, b)
    total = gated(a.tanh(), b).square().sum()
    assert_same_bits(torch.autograd.grad(total, (a, b), retain_graph=True), torch.autograd.grad(total, (a, b)))


def test_transposed_logits(draw):
    assert_accurate(tigon.cross_entropy, plain_loss, draw.normal(40, 8).T, draw.integers(8, below=40))


def test_blocks_of_minus_infinity(draw):
    logits = torch.full((2, 100_000), -torch.inf, dtype=draw.dtype, device=draw.device)
    logits[:, 50_000] = 1.5
    loss = tigon.cross_entropy(logits.requires_grad_(), torch.full((2,), 50_000, device=draw.device))
    loss.backward()
    assert loss == 0 and not logits.grad.any()


def test_blocks_of_minus_infinity_from_a_bias(either_form, draw):
    hidden, weight, _ = head(draw, 2, 16, 2000)
    bias = torch.full((2000,), -torch.inf, dtype=draw.dtype, device=draw.device)
    bias[1000] = 1.5
    loss = tigon.linear_cross_entropy(hidden, weight, torch.full((2,), 1000, device=draw.device), linear_bias=bias)
    loss.backward()
    assert loss == 0 and not hidden.grad.any() and not weight.grad.any()


@pytest.mark.parametrize("budget", [None, 0])
def test_very_unlikely_targets_in_a_mean_over_8192_tokens(few_programs, draw, budget):
    gaps = torch.tensor([*range(60, 102, 2), 500], device=draw.device)
    hidden, weight, target = (x.detach() for x in head(draw, 8192, 32, 64))
    competitor = torch.arange(len(gaps), device=draw.device)
    # Token i alone has channel i, which lifts class 40 + i to its gap above the others.
    hidden[:, : len(gaps)], weight[:, : len(gaps)] = 0, 0
    hidden[competitor, competitor], weight[40 + competitor, competitor], target[competitor] = (
        gaps.to(hidden.dtype) / 4,
        4,
        0,
    )
    given = hidden.requires_grad_(), weight.requires_grad_(), target
    with force_limits(logit_tile=(512, 512), many_classes=0):  # the lean budget then goes by token chunks
        assert_accurate(tigon.linear_cross_entropy, plain_linear_loss, *given, memory_budget=budget)


@pytest.mark.parametrize("options", [{}, {"logit_scale": 0.7}, {"label_smoothing": 0.1}], ids=str)
@pytest.mark.parametrize("size", [1e4, 1e8, 1e15])
def test_astronomical_logits(either_form, device, size, options):
    def plain(hidden, weight, target, logit_scale=1.0, **options):
        return plain_loss(F.linear(hidden, weight).float() * logit_scale, target, **options)

    draw = Draw(torch.bfloat16, device)
    weight = draw.normal(200, 64)
    # Each token lies along one class's row, so that class wins by far. For half of them it is the target.
    hidden = (weight.detach()[:16] * (size / 64)).requires_grad_()
    target = torch.arange(16, device=device) // 2 * 2
    assert_accurate(tigon.linear_cross_entropy, plain, hidden, weight, target, reduction="none", **options)


def test_frozen_backbone(either_form, draw):
    hidden, weight, target = head(draw)
    assert_accurate(tigon.linear_cross_entropy, plain_linear_loss, hidden.detach(), weight, target)


def test_upstream_gradient_for_each_token(either_form, draw):
    hidden, weight, target = head(draw)
    target[0] = -100
    assert_accurate(tigon.linear_cross_entropy, plain_linear_loss, hidden, weight, target, reduction="none")
    assert_accurate(tigon.cross_entropy, plain_loss, draw.normal(8, 40), target, reduction="none")


@pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "pytorch-code"])
@pytest.mark.parametrize("frozen_head", [False, True])
def test_infinite_upstream_gradient_at_an_ignored_token(either_form, draw, kernels, frozen_head):
    def rooted(loss):  # the root's slope at an ignored token's 0 is infinite
        return lambda *given: loss(*given, reduction="none").sqrt()

    hidden, weight, target = head(draw, 70, 16)
    target[3] = -100  # too few to be dropped
    with kernels_on_cpu(kernels):
        given = hidden, weight.requires_grad_(not frozen_head), target
        assert_accurate(rooted(tigon.linear_cross_entropy), rooted(plain_linear_loss), *given)
        assert_accurate(rooted(tigon.cross_entropy), rooted(plain_loss), draw.normal(70, 40), target)


def test_head_in_one_half_dtype_under_autocast_to_the_other(either_form, device):
    with torch.autocast(device.type, torch.float16):
        assert_accurate(tigon.linear_cross_entropy, plain_linear_loss, *head(Draw(torch.bfloat16, device)))


@pytest.mark.parametrize("tokens", [8, 0])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("linear", [True, False])
def test_nothing_to_score(draw, tokens, reduction, linear):
    inputs = head(draw, tokens)[:2] if linear else (draw.normal(tokens, 40),)
    op = tigon.linear_cross_entropy_stats if linear else tigon.cross_entropy_stats
    ignored = torch.full((tokens,), -100, device=draw.device)
    stats = op(*inputs, ignored, reduction=reduction, weight=draw.uniform(40), z_loss=0.1, label_smoothing=0.1)
    stats.loss.sum().backward()
    assert not any(x.any() for x in (stats.loss, stats.z_loss, stats.accuracy, *(x.grad for x in inputs)))
    assert stats.predicted.tolist() == [-1] * tokens


def test_loss_scale_arrives_late(few_programs, device):
    def plain(hidden, weight, target):  # an fp16 matmul, in the form that is quick on a CPU
        return plain_loss(F.linear(hidden.float(), weight.float()).to(hidden.dtype), target)

    yardstick = Yardstick(plain, head(Draw(torch.float16, device), 256, 32, 32_000), {}, loss_scale=1024)
    yardstick.check(tigon.linear_cross_entropy).raise_if_failed()
    with force_limits(logit_tile=(2048, 512)):  # with some logits kept inside the weight's gradient
        yardstick.check(tigon.linear_cross_entropy).raise_if_failed()
    with force_limits(logit_tile=(512, 512)):  # by token chunks, whose gradients are formed before the scale is known
        yardstick.check(tigon.linear_cross_entropy).raise_if_failed()


@pytest.mark.parametrize("reduction", ["mean", "none"])  # by token chunks, and by tiles of both axes
def test_weight_gradient_over_many_chunks_is_rounded_once(either_form, device, reduction):
    given = head(Draw(torch.bfloat16, device), 256, 16, 32)
    with force_limits(logit_tile=(8, 64), matmul_tile=(16, 32, 16)):
        assert_accurate(tigon.linear_cross_entropy, plain_linear_loss, *given, memory_budget=0, reduction=reduction)


def test_partial_rotary(draw):
    q, k, cos, sin = draw.normal(1, 2, 3, 16), draw.normal(1, 1, 3, 16), draw.normal(1, 3, 12), draw.normal(1, 3, 12)
    assert_accurate(tigon.rope, rope, q, k, cos.detach(), sin.detach())
    assert_same_bits([x[..., 12:] for x in tigon.rope(q, k, cos, sin)], [q[..., 12:], k[..., 12:]])


def test_padded_rows_in_the_head(draw):
    hidden, weight, target = head(draw)
    padded = F.pad(weight, (0, 256 // weight.element_size()), value=torch.nan)[:, :32]
    assert_accurate(tigon.linear_cross_entropy, plain_linear_loss, hidden, padded, target)


def test_ties_predict_the_first_class(draw):
    hidden, weight, target = head(draw, 4, 16, 700)
    bias = torch.zeros(700, dtype=draw.dtype, device=draw.device)
    bias[[300, 301, 650]] = 1
    stats = tigon.linear_cross_entropy_stats(hidden, weight * 0, target, linear_bias=bias)
    assert (
        stats.predicted.tolist()
        == tigon.cross_entropy_stats(bias.expand(4, -1), target).predicted.tolist()
        == [300] * 4
    )


@pytest.mark.parametrize("hidden_sizes", [(0, 8), (8, 0)], ids=["student", "teacher"])
def test_a_divergence_where_one_head_is_only_its_bias(hidden_sizes, device):
    given, draw = {}, Draw(torch.float32, device)
    for role, hidden_size in zip(("student", "teacher"), hidden_sizes, strict=True):
        for name, shape in {"hidden": (3, hidden_size), "weight": (30, hidden_size), "bias": (30,)}.items():
            given[f"{role}_{name}"] = draw.normal(*shape, grad=role == "student")
    found, expected = (outputs_and_gradients(op, given) for op in (tigon.linear_divergence, linear_divergence))
    torch.testing.assert_close(found, expected)
