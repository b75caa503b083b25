"""Divergences: exact zeros, masks, peers, and the linear form's schedules, work and memory."""

import math

import pytest
import torch
import triton
import triton.language as tl
from calls import assert_same_bits, gradients, outputs_and_gradients, trained, with_gradients_for
from torch.utils.checkpoint import checkpoint

import tigon
from tigon.demo.memory import peak_bytes
from tigon.ops.divergence import linear, reference, schedule
from tigon.ops.divergence.objective import KINDS, Objective, hard_losses
from tigon.ops.divergence.op import divergence, linear_divergence
from tigon.ops.divergence.spec import SPECS, extremes, head_inputs, logit_inputs
from tigon.ops.divergence.triton_utils import jsd_over_mixture
from tigon.ops.linear_loss import matmuls, plain, plan
from tigon.ops.spec import Draw
from tigon.runtime.device import force_limits
from tigon.runtime.dispatch import kernels_on_cpu

CASES = {case.name: case for case in SPECS[1].cases}
CPU = torch.device("cpu")
HEADS = ("student_hidden", "student_weight", "teacher_hidden", "teacher_weight")


@pytest.fixture(params=["kernels", "pytorch"])
def draw(request, device):
    with kernels_on_cpu(request.param == "kernels"):
        yield Draw(torch.float32, device if request.param == "kernels" else CPU)


@pytest.mark.parametrize("kind", KINDS)
def test_a_student_equal_to_its_teacher_has_no_loss(kind, draw):
    hidden, weight = draw.normal(5, 16), draw.normal(150, 16)
    logits, options = hidden @ weight.T, {"kind": kind, "beta": 0.1, "temperature": 0.7, "reduction": "none"}
    assert not divergence(logits, logits.detach(), softcap=9.0, **options).any()
    scales = {"student_logit_scale": 0.3, "teacher_logit_scale": 0.3}
    losses = linear_divergence(hidden, weight, hidden.detach(), weight.detach(), **scales, **options)
    assert not losses.any()
    assert not any(grad.any() for grad in torch.autograd.grad(losses.sum(), (hidden, weight)))


def test_values_that_are_known_in_closed_form(draw):
    student, teacher = (torch.tensor(x, device=draw.device).log() for x in ([0.5, 0.5, 0.0], [0.0, 0.5, 0.5]))
    found = {kind: divergence(student, teacher, kind=kind).item() for kind in KINDS[:4]}
    expected = {"forward_kl": math.inf, "reverse_kl": math.inf, "jsd": math.log(2) / 2, "total_variation": 0.5}
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_spreads_from_a_scored_token_and_not_from_a_masked_one(kind, draw):
    given = logit_inputs(4, 20, kind=kind, reduction="none")(draw)
    student, teacher = given["student_logits"], given["teacher_logits"]
    student.detach()[[0, 2], 3] = teacher[1:3, 5] = math.nan
    mask, target = torch.tensor([[1, 1, 0, 1], [0, 0, 99, 0]], device=draw.device)
    losses = divergence(**given, mask=mask, target=target, hard_weight=0.5)
    (gradient,) = torch.autograd.grad(losses, student, 1 / mask)
    assert losses.isnan().tolist() == [True, True, False, False]
    assert gradient[0].isnan().any() and gradient[3].isfinite().all()
    assert losses[2] == 0 and not gradient[2].any()


@pytest.mark.parametrize("beta", [0.01, 0.5, 0.9])
def test_a_teachers_nan_reaches_the_jsds_gradient(beta, draw):
    """A loss scaler skips a step by its gradients, and never looks at the loss."""
    student, teacher, one = draw.normal(20), draw.normal(20, grad=False), torch.ones(1, device=draw.device)
    teacher[5] = math.nan
    on_a_head = linear_divergence(one, student[:, None], one, teacher[:, None], beta=beta)
    for loss in (divergence(student, teacher, beta=beta), on_a_head):
        assert torch.autograd.grad(loss, student)[0].isnan().any()


@pytest.mark.parametrize("op", [divergence, linear_divergence])
def test_a_mean_over_no_tokens_is_zero(op, draw):
    given = (logit_inputs(3, 20, masked=1) if op is divergence else head_inputs(3, (8, 4), 20, masked=1))(draw)
    assert not any(x.any() for x in outputs_and_gradients(op, given))


@pytest.mark.gpu
@pytest.mark.parametrize("op", [divergence, linear_divergence])
def test_an_unmasked_mean_compiles(op, device):
    """Inductor sums 1025 to 2048 tokens in a loop of one turn, which Triton 3.6 fails to compile for a constant."""
    build = logit_inputs(1500, 48) if op is divergence else head_inputs(1500, (16, 16), 48)
    given = build(Draw(torch.float32, device))
    assert "mask" not in given and "target" not in given
    torch.compiler.reset()
    tigon.testing.assert_accurate(torch.compile(op, fullgraph=True), getattr(reference, op.__name__), **given)


def test_a_hard_loss_needs_a_target():
    with pytest.raises(ValueError, match=r"hard_weight is 0\.5; expected 0, since there is no target"):
        divergence(torch.ones(2), torch.ones(2), hard_weight=0.5)


def test_a_trainable_teacher_is_taken_where_no_gradient_is_recorded(draw):
    student, teacher = draw.normal(3, 20), draw.normal(3, 20)
    with torch.no_grad():
        loss = divergence(student, teacher)
    assert loss == divergence(student, teacher.detach())


def test_the_models_may_differ_in_dtype(device):
    given = head_inputs(9, (16, 32), 70, bias=True)(Draw(torch.bfloat16, device))
    given |= {name: x.float() for name, x in given.items() if name.startswith("teacher")}
    tigon.testing.assert_accurate(linear_divergence, reference.linear_divergence, **given)


@pytest.mark.parametrize("kind", KINDS)
def test_pytorch_code_is_right_across_its_tiles_on_extreme_tokens(kind, pytorch_path, monkeypatch):
    for module, name, size in ((plain, "_TOKENS", 7), (plain, "_CLASSES", 99), (schedule, "_PLAIN_LOGITS", 900)):
        monkeypatch.setattr(module, name, size)
    monkeypatch.setattr(schedule, "_PLAIN_CLASSES", 77)
    student, teacher, *_ = extremes(kind, masked=False)(Draw(torch.float32, CPU)).values()
    bias = torch.zeros(180).masked_fill((torch.arange(180) % 7 == 1) & (kind != "cosine"), -math.inf)
    tigon.testing.assert_accurate(
        linear_divergence, reference.linear_divergence, student, torch.eye(180), teacher, torch.eye(180),
        student_bias=bias, teacher_bias=bias, kind=kind, reduction="none",
    )  # fmt: skip


# Peers. In float64 Tigon's side is exact, so only their own fp32 rounding lies between the two.


def _in_float64(given):
    return given | {
        name: x.detach().double().requires_grad_(x.requires_grad) for name, x in given.items() if x.is_floating_point()
    }


@pytest.mark.parametrize(("kind", "beta"), [("jsd", 0.0), ("jsd", 0.3), ("jsd", 1.0), ("cosine", 0.5)])
def test_agrees_with_liger(kind, beta):
    peer = pytest.importorskip("liger_kernel.chunked_loss")
    given = head_inputs(12, (16, 24), 50, bias=True, ignored=0.3)(Draw(torch.float32, CPU))
    module = peer.LigerFusedLinearJSDLoss if kind == "jsd" else peer.LigerFusedLinearCosineSimilarityLoss
    loss, soft, hard = module(0.4, 0.8, beta, temperature=2.0, compiled=False, return_soft_hard_loss=True)(
        *[given[name] for name in (*HEADS, "target", "student_bias", "teacher_bias")]
    )
    factor, wide = beta if kind == "cosine" else 1.0, _in_float64(given)  # its cosine's beta is a plain factor
    heads = [
        schedule.Head(*[wide[f"{role}_{part}"] for part in ("hidden", "weight", "bias")], 1.0, None)
        for role in ("student", "teacher")
    ]
    objective = Objective.checked(kind, beta, 2.0, 0.8 * factor, 0.4, wide["target"])
    ours, sums = linear.compute(*heads, objective, None, wide["target"], -100, "mean", None)
    count = (wide["target"] >= 0).sum()
    found = [ours, factor * sums[:, 0].sum() / count, hard_losses(sums).sum() / count, *gradients(ours, wide)]
    torch.testing.assert_close([x.float() for x in found], [loss, soft, hard, *gradients(loss, given)])


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_agrees_with_trl(beta, device):
    peer = pytest.importorskip("trl.kernels.chunked_divergence")
    given = head_inputs(3, (16, 24), 50, bias=True)(Draw(torch.float32, CPU))
    there = {name: x.to(device) for name, x in given.items()}
    losses, _ = peer.ChunkedDivergenceFunction.apply(*there.values(), beta, 2.0, 0.5, 4.0, 1.5, 7.0)
    ours = linear_divergence(
        **(wide := _in_float64(given)), beta=beta, temperature=2.0, reduction="none",
        student_logit_scale=0.5, student_softcap=4.0, teacher_logit_scale=1.5, teacher_softcap=7.0,
    )  # fmt: skip
    found = [x.float() for x in (ours, *gradients(ours, wide))]
    torch.testing.assert_close(found, [losses.cpu(), *gradients(losses, given)])


@triton.jit
def _jsd_series(gaps, terms, share):
    tl.store(terms + tl.arange(0, 64), jsd_over_mixture(tl.load(gaps + tl.arange(0, 64)), share))


@pytest.mark.parametrize("share", [0.5, 0.3, 0.1, 1e-6])
def test_the_jsds_series_holds_over_its_whole_range(share, device):
    gaps, terms = torch.linspace(-0.5, 0.5, 64, device=device), torch.empty(64, device=device)
    _jsd_series[(1,)](gaps, terms, share)
    gaps = gaps.cpu().double()
    log_m = (share * gaps.expm1()).log1p()
    torch.testing.assert_close(terms.cpu().double(), share * (gaps - log_m).exp() * gaps - log_m, rtol=2e-6, atol=0)


# The linear form's schedules.


@pytest.mark.parametrize(
    ("name", "wanted", "student_matmuls", "teacher_matmuls"),
    [
        ("token-chunks", ("student_hidden", "student_weight"), 3, 1),
        ("token-chunks", (), 1, 1),
        ("frozen-head", ("student_hidden",), 2, 1),
        ("lean", ("student_hidden", "student_weight"), 4, 2),
        ("kept", ("student_hidden", "student_weight"), 3, 1),
    ],
)
def test_work_is_these_matmuls_over_the_scored_tokens(name, wanted, student_matmuls, teacher_matmuls, device, counted):
    given = with_gradients_for(CASES[name].build(Draw(torch.bfloat16, device)), wanted)
    given["mask"] = torch.arange(len(given["student_hidden"]), device=device) % 16 > 0
    scored = int((given["mask"] & (given.get("target", 0) >= 0)).sum())
    with force_limits(**CASES[name].limits):
        loss = linear_divergence(**given)
        if wanted:
            loss.sum().backward()
    each_token = student_matmuls * given["student_weight"].numel() + teacher_matmuls * given["teacher_weight"].numel()
    assert counted.work == scored * each_token
    assert min(counted.tokens) < scored  # the case spans chunks


def test_a_bias_of_minus_infinity_masks_whole_blocks_of_classes(device):
    given = CASES["confident"].build(Draw(torch.bfloat16, device))
    with force_limits(**CASES["confident"].limits):
        expected = outputs_and_gradients(linear_divergence, given)
        for bias in (given["student_bias"].detach(), given["teacher_bias"]):
            bias[bias < -1000] = -torch.inf
        assert_same_bits(outputs_and_gradients(linear_divergence, given), expected)


def test_losses_have_the_same_bits_under_every_schedule(device):
    given = CASES["frozen-head"].build(Draw(torch.bfloat16, device))
    with force_limits(**CASES["frozen-head"].limits):
        formed_at_once = linear_divergence(**given)
        recomputed = linear_divergence(**given | {"student_weight": given["student_weight"].clone().requires_grad_()})
        without_gradients = linear_divergence(**with_gradients_for(given, ()) | {"memory_budget": 2**30})
    assert_same_bits([recomputed, without_gradients], [formed_at_once] * 2)


def test_gradients_scaled_in_place_survive_a_second_backward_and_checkpointing(device):
    given = head_inputs(9, (16, 8), 40, bias=True)(Draw(torch.float32, device))
    loss, leaves = 3 * linear_divergence(**given), list(trained(given).values())
    assert isinstance(loss.grad_fn.next_functions[0][0].next_functions[0][0].plan, plan.ByToken)
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    kept = [x.clone() for x in first]
    second = torch.autograd.grad(loss, leaves)
    checkpointed = torch.autograd.grad(3 * checkpoint(linear_divergence, use_reentrant=False, **given), leaves)
    assert_same_bits([first, second, checkpointed], [kept] * 3)


@pytest.mark.parametrize(
    ("tokens", "options", "gigabytes"),
    [
        (8192, {}, 3.5),
        (8192, {"reduction": "none"}, 3.5),
        (8192, {"memory_budget": 0}, 1.5),
        (8192, {"memory_budget": 10**9}, 1.5 + 1),
        (32768, {}, 3.5 + 0.6),  # only the hidden states' gradient grows: by 6 bytes an element
    ],
)
def test_peak_memory_at_a_models_size(tokens, options, gigabytes, device, monkeypatch):
    """With no GPU nothing is computed, so the allocations are real and their pages are never touched."""
    if device.type == "cpu":
        monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *args, **kwargs: None)
        monkeypatch.setattr(matmuls, "multiply", lambda *args, **kwargs: None)
    given = {
        name: torch.empty(rows, 4096, dtype=torch.bfloat16, device=device, requires_grad=name.startswith("student"))
        for name, rows in zip(HEADS, (tokens, 128256) * 2, strict=True)
    }
    anchor = torch.nn.Linear(1, 1, device=device)
    resident = 0
    if device.type != "cpu":
        outputs_and_gradients(linear_divergence, given | options)  # cuBLAS takes its workspace once
        resident = torch.accelerator.memory_allocated(device)
    peak = peak_bytes(anchor, lambda: outputs_and_gradients(linear_divergence, given | options)) - resident
    assert given["student_weight"].nbytes < peak <= gigabytes * 1e9


def test_pytorch_code_never_holds_all_logits(pytorch_path, monkeypatch):
    monkeypatch.setattr(schedule, "_PLAIN_LOGITS", 2**16)
    monkeypatch.setattr(plain, "_TOKENS", 32)
    given = head_inputs(512, (4, 4), 4096)(Draw(torch.float32, CPU))
    assert peak_bytes(torch.nn.Linear(1, 1), lambda: outputs_and_gradients(linear_divergence, given)) < 512 * 4096 * 4
