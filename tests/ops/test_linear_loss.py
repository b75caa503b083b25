"""The linear-loss engine: its schedules, its cache under autograd's many modes, and its memory."""

import itertools

import pytest
import torch
from calls import assert_same_bits, gradients, outputs_and_gradients, trained, with_gradients_for
from torch.utils.checkpoint import checkpoint

import tigon
from tigon.ops.linear_loss import (
    by_vocabulary,
    ignored_tokens,
    logits_kernel,
    plain,
    plan,
    reference,
    weight_grad_correction,
)
from tigon.ops.linear_loss.spec import SPECS, inputs
from tigon.ops.spec import Draw
from tigon.runtime.device import CRAMPED, force_limits
from tigon.testing import assert_accurate

CASES = {case.name: case for case in SPECS[0].cases}

# What the spec's cases are named for: the schedule, whether it hosts logits, and whether it recomputes some.
SCHEDULES = {
    "logits-in-the-gradient": (plan.ByVocabulary, True, False),
    "lean": (plan.ByVocabulary, False, True),
    "unlikely-targets-lean": (plan.ByVocabulary, False, True),
    "token-chunks": (plan.ByToken, False, False),
    "token-chunks-every-option": (plan.ByToken, False, False),
    "unlikely-targets-token-chunks": (plan.ByToken, False, False),
    "heavy-terms-cancel-token-chunks": (plan.ByToken, False, False),
    "frozen-head": (plan.ByToken, False, False),
}


@pytest.fixture
def cramped():
    with force_limits(**CRAMPED):
        yield


@pytest.fixture(params=["logits-in-the-gradient", "token-chunks"])
def given(request, device, cramped):
    """An input for each schedule that carries buffers from forward to backward."""
    return CASES[request.param].build(Draw(torch.bfloat16, device))


@pytest.mark.parametrize("name", SCHEDULES)
def test_cases_take_the_schedules_they_are_named_for(name, device, cramped):
    given = CASES[name].build(Draw(torch.bfloat16, device))
    loss = tigon.linear_cross_entropy(**given)
    chosen = loss.grad_fn.plan if loss.ndim == 0 else loss.grad_fn.next_functions[0][0].plan
    if isinstance(chosen, plan.ByToken):
        assert SCHEDULES[name][0] is plan.ByToken and chosen.chunk < len(given["target"])
    else:
        assert SCHEDULES[name] == (
            plan.ByVocabulary,
            bool(chosen.borrowed),
            chosen.kept.stop < len(given["linear_weight"]),
        )


def test_second_backward_recomputes_into_fresh_memory(given):
    loss = tigon.linear_cross_entropy(**given)
    first = gradients(loss, given, retain_graph=True)
    kept = [x.clone() for x in first]
    assert_same_bits(gradients(loss, given), kept)
    assert_same_bits(first, kept)


def test_two_forwards_before_one_backward_onto_existing_gradients(given):
    other = given | {"target": given["target"].roll(1)}
    first, second = (
        torch.autograd.grad(tigon.linear_cross_entropy(**x), given["linear_weight"])[0] for x in (given, other)
    )
    given["linear_weight"].grad = torch.ones_like(first)
    (tigon.linear_cross_entropy(**given) + tigon.linear_cross_entropy(**other)).backward()
    assert_same_bits(given["linear_weight"].grad, 1 + (first + second))


def test_tied_head(given):
    def tied(loss):
        return lambda hidden, linear_weight, target, **options: loss(
            hidden + linear_weight[: len(target)].mean(0), linear_weight, target, **options
        )

    assert_accurate(tied(tigon.linear_cross_entropy), tied(reference.linear_cross_entropy), **given)


@pytest.mark.parametrize("mode", ["reentrant", "non-reentrant", "save_on_cpu", "resharded"])
def test_saved_tensors_may_be_dropped_or_moved(given, mode):
    leaves = trained(given)
    expected = torch.autograd.grad(tigon.linear_cross_entropy(**given), list(leaves.values()))

    def call(*values):
        return tigon.linear_cross_entropy(**given | dict(zip(leaves, values, strict=True)))

    if mode == "save_on_cpu":
        with torch.autograd.graph.save_on_cpu(pin_memory=given["hidden"].is_cuda):
            loss = call(*leaves.values())
    elif mode == "resharded":  # as FSDP2 does: the head's storage is freed, and filled again at another address
        loss, storage = call(*leaves.values()), given["linear_weight"].untyped_storage()
        contents = storage.clone()
        storage.fill_(0xFF).resize_(0)
        squatter = contents.clone().fill_(0xFF)
        storage.resize_(contents.nbytes()).copy_(contents)
        assert squatter.data_ptr() != storage.data_ptr()
    else:
        loss = checkpoint(call, *leaves.values(), use_reentrant=mode == "reentrant")
    loss.backward()
    assert_same_bits([x.grad for x in leaves.values()], expected)


def test_changing_the_head_before_backward_is_noticed(given):
    loss = tigon.linear_cross_entropy(**given)
    given["linear_weight"].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def _logprobs_every_way(given, budgets):
    for budget, names in itertools.product(budgets, [(), ("hidden",), ("linear_weight",), tuple(trained(given))]):
        yield tigon.linear_logprobs(**with_gradients_for(given, names) | {"memory_budget": budget}).detach()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_logprobs_have_the_same_bits_under_every_schedule(device, cramped, dtype):
    given = CASES["logits-in-the-gradient"].build(Draw(dtype, device))
    first, *others = _logprobs_every_way(given, [None, 0])
    assert_same_bits(others, [first] * len(others))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"softcap": 30.0, "temperature": 0.7}], ids=["plain", "softcap"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_logprobs_have_the_same_bits_at_a_models_size(device, dtype, options):
    draw = Draw(dtype, device)
    given = {"hidden": draw.normal(9001, 2048), "linear_weight": draw.normal(50257, 2048, scale=0.06), **options}
    first, *others = _logprobs_every_way(given | {"target": draw.integers(9001, below=50257)}, [None, 0, 2**32])
    assert_same_bits(others, [first] * len(others))


@pytest.mark.parametrize(
    ("wanted", "matmuls"), [(("hidden", "linear_weight"), 3), (("hidden",), 2), (("linear_weight",), 2), ((), 1)]
)
def test_work_is_the_fewest_matmuls_over_the_scored_tokens(given, wanted, matmuls, counted):
    given = with_gradients_for(given, wanted)
    given["target"][::8] = -100
    loss = tigon.linear_cross_entropy(**given)
    if wanted:
        loss.backward()
    assert counted.work == matmuls * int((given["target"] >= 0).sum()) * given["linear_weight"].numel()


@pytest.mark.parametrize(
    ("dtype", "build", "moving"),
    [
        (torch.bfloat16, inputs(64, 16, 300, memory_budget=0, bias=True), 20),
        (torch.bfloat16, inputs(64, 16, 300, memory_budget=0, spread=0.01), 20),
        (torch.bfloat16, inputs(192, 16, 520, memory_budget=192 * 192 * 2, rank=4, frozen=("head",)), 20),
        (torch.float16, inputs(64, 16, 300, memory_budget=0), 20),
        (torch.bfloat16, inputs(64, 16, 300, memory_budget=0), 0),
    ],
    ids=["bias", "logits-near-zero", "lora", "raw-tiles", "none-has-one"],
)
def test_tokens_with_no_gradient_are_not_recomputed(dtype, build, moving, device, cramped, counted):
    given = build(Draw(dtype, device))
    tokens = len(given["target"])
    flags = torch.arange(tokens, device=device) * 29 % tokens >= tokens - moving
    ours, theirs = (lambda f=f, **given: f(**given) * flags for f in (tigon.linear_logprobs, reference.linear_logprobs))
    assert_accurate(ours, theirs, **given)
    assert counted.tokens[-1] == moving + 1  # the first token always stays


def test_second_backward_has_the_tokens_that_the_first_dropped(device, cramped, counted):
    given = inputs(64, 16, 300, memory_budget=0)(Draw(torch.bfloat16, device))
    logprobs = tigon.linear_logprobs(**given)
    gradients(logprobs[:20].sum(), given, retain_graph=True)
    assert counted.tokens[-1] == 20
    assert_same_bits(*[gradients(x[20:].sum(), given) for x in (logprobs, tigon.linear_logprobs(**given))])


def test_nan_in_a_token_with_no_gradient_reaches_every_class(device, cramped):
    given = inputs(64, 16, 300, memory_budget=0)(Draw(torch.bfloat16, device))
    given["hidden"].detach()[40] = torch.nan
    tigon.linear_logprobs(**given)[:8].sum().backward()
    assert given["linear_weight"].grad.isnan().all()


@pytest.mark.parametrize("rounded_by_the_matmul", [False, True])
def test_logits_near_zero_cost_the_weight_gradient_one_rounding_less(rounded_by_the_matmul, device, monkeypatch):
    monkeypatch.setattr(by_vocabulary, "UNSPLIT_OUTPUTS", 0 if rounded_by_the_matmul else 2**30)
    draw = Draw(torch.bfloat16, device)
    hidden, weight, target = draw.normal(17, 256), draw.normal(300, 256, scale=3e-4), draw.integers(17, below=20)

    def error():
        with force_limits(many_classes=0):
            (found,) = torch.autograd.grad(tigon.linear_cross_entropy(hidden, weight, target), weight)
        return (found - exact)[20:].norm()

    (exact,) = torch.autograd.grad(
        reference.linear_cross_entropy(hidden.double(), wide := weight.double(), target), wide
    )
    restored = error()
    monkeypatch.setattr(weight_grad_correction, "correct_light_terms", lambda *_: None)
    assert restored < 0.9 * error()  # two roundings of three make sqrt(2/3) = 0.82


def test_the_launch_before_tokens_are_dropped_writes_nothing(given, monkeypatch):
    tiles, compute_logits = [], logits_kernel.compute_logits

    def watched(problem, running, classes, kept):
        tiles.append(kept.fill_(7))
        return compute_logits(problem, running, classes, kept)

    monkeypatch.setattr(logits_kernel, "compute_logits", watched)
    given["target"][::8] = -100
    tigon.linear_cross_entropy(**given)
    assert (tiles[0] == 7).all() and not (tiles[-1] == 7).all()


@pytest.mark.parametrize("name", ["every-option", "unlikely-targets", "masked-classes"])
def test_pytorch_code_is_right_across_its_tiles(name, pytorch_path, monkeypatch):
    monkeypatch.setattr(plain, "_TOKENS", 7)
    monkeypatch.setattr(plain, "_CLASSES", 33)
    given = CASES[name].build(Draw(torch.float32, torch.device("cpu")))
    assert_accurate(tigon.linear_cross_entropy_stats, reference.linear_cross_entropy_stats, **given)


def test_pytorch_code_never_holds_all_logits(pytorch_path):
    draw = Draw(torch.float32, torch.device("cpu"))
    given = {
        "hidden": draw.normal(4096, 8),
        "linear_weight": draw.normal(16384, 8),
        "target": draw.integers(4096, below=9),
    }
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        outputs_and_gradients(tigon.linear_cross_entropy, given)
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 4096 * 16384 * 4 // 16


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3000, 50_000])
@pytest.mark.parametrize("budget", [0, 500_000_000, 2_000_000_000])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_memory_stays_within_the_documented_bound(device, tokens, budget, reduction):
    draw = Draw(torch.bfloat16, device)
    hidden, weight = draw.normal(tokens, 1024), draw.normal(100_000, 1024, scale=0.1)
    given = {"hidden": hidden, "linear_weight": weight, "target": draw.integers(tokens, below=100_000)}
    given |= {"reduction": reduction, "memory_budget": budget}
    outputs_and_gradients(tigon.linear_cross_entropy, given)  # cuBLAS takes its workspace once
    resident = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    outputs_and_gradients(tigon.linear_cross_entropy, given)
    tile = 8192 * 8192 * 2 + 8192 * 1024 * 4
    assert torch.cuda.max_memory_allocated() - resident <= budget + weight.nbytes + 4 * hidden.nbytes + tile


def test_scaling_by_probability_gives_the_probabilitys_own_gradient(device):
    """p * d(-log p) = -dp"""
    given = inputs(12, 16, 40, ignored=0.2, reduction="sum")(Draw(torch.float32, device))
    hidden, weight, target = given["hidden"], given["linear_weight"], given["target"]
    loss = tigon.linear_cross_entropy(**given, scale_by_probability=True)
    probability = (hidden @ weight.T).softmax(-1)[target >= 0, target[target >= 0]]
    torch.testing.assert_close(loss, -probability.xlogy(probability).sum())
    found, expected = (torch.autograd.grad(y, (hidden, weight)) for y in (loss, -probability.sum()))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_many_scored_tokens_are_rounded_up_with_ignored_ones(reduction, pytorch_path):
    draw = Draw(torch.float32, torch.device("cpu"))
    hidden, weight, target = draw.normal(700, 8), draw.normal(11, 8), draw.integers(700, below=11)
    target[::4] = -100
    assert len(ignored_tokens.TokenCounter(target).kept_positions()) == 528
    assert_accurate(
        tigon.linear_cross_entropy, reference.linear_cross_entropy, hidden, weight, target, reduction=reduction
    )
