"""The losses on DTensors, held to the accuracy rule on their specs' own cases."""

import dataclasses
import math

import pytest
import torch
from stacks.tensor_parallel.spreading import leaves, sharded, spread, spread_arguments, traffic
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import tigon
from tigon.ops.cross_entropy.spec import EVERY_OPTION
from tigon.ops.linear_loss import by_vocabulary, logits_kernel, plan, reference
from tigon.ops.linear_loss.spec import inputs
from tigon.ops.spec import Case, Draw, all_specs
from tigon.runtime.device import CRAMPED, force_limits
from tigon.runtime.dispatch import kernels_on_cpu
from tigon.testing import assert_accurate
from tigon.testing.cases import check_case

fp32, bf16, fp16 = torch.float32, torch.bfloat16, torch.float16
SPECS = all_specs()
WHOLE, ROWS, COLUMNS = Replicate(), Shard(0), Shard(1)
HEAD = {"linear_weight": [ROWS], "linear_bias": [ROWS]}
LOSS, STATS, LOGPROBS = "linear_cross_entropy", "linear_cross_entropy_stats", "linear_logprobs"


def near_zero_with_early_targets(draw):
    """The last rank has no target by which to tell that the logits are near zero."""
    given = inputs(33, 64, 300, spread=3e-3, frozen=("hidden",))(draw)
    return given | {"target": given["target"] % 100}


OWN_CASES = (
    Case("near-zero", near_zero_with_early_targets, limits={"many_classes": 0}),
    Case("three-classes", inputs(20, 16, 3, bias=True, ignored=0.3, **EVERY_OPTION)),
    # Two ranks have 64 and 63 classes: one folds, one does not, and their own plans would differ.
    Case("ranks-differ", inputs(70, 16, 127, ignored=0.3, bias=True), limits=CRAMPED),
    Case("empty-shard", inputs(40, 16, 1, bias=True, z_loss=0.1, ignored=0.3), limits=CRAMPED),
    Case("empty-shard-token-chunks", inputs(300, 4, 1, z_loss=0.1, memory_budget=0), limits=CRAMPED),
    Case("folded-token-chunks", inputs(130, 16, 131, bias=True, weighted=True, memory_budget=0), limits=CRAMPED),
    Case("raw-token-chunks", inputs(130, 16, 101, memory_budget=0, **EVERY_OPTION), limits=CRAMPED, loss_scale=1024.0),
    Case("mean-of-everything", inputs(21, 16, 51, bias=True, ignored=0.3, **EVERY_OPTION)),
    Case("one-token", inputs(1, 16, 51, reduction="none")),
)


def judge(op, case, dtype, mesh, **layouts):
    spec = SPECS[op]
    case = next(found for found in (*OWN_CASES, *spec.cases) if found.name == case)
    spec = dataclasses.replace(spec, op=sharded(spec.op, mesh, **layouts))
    check_case(spec, case, dtype, torch.device(mesh.device_type)).raise_if_failed()


def sample(place, tokens=24, hidden_size=16, classes=301, **options):
    return inputs(tokens, hidden_size, classes, **options)(Draw(fp32, place))


@pytest.mark.parametrize(
    ("op", "case", "dtype"),
    [
        (LOSS, "confident", bf16),
        (LOSS, "unlikely-targets", fp32),
        (LOSS, "near-zero", bf16),
        (LOSS, "ranks-differ", bf16),
        (LOSS, "folded-token-chunks", bf16),
        (LOSS, "by-probability", bf16),
        (STATS, "empty-shard", fp32),
        (STATS, "mean-of-everything", fp16),
    ],
    ids=str,
)
def test_head_sharded_by_class(op, case, dtype, line):
    judge(op, case, dtype, line, **HEAD)


@pytest.mark.parametrize(
    ("op", "case", "dtype"),
    [
        (LOSS, "mean", bf16),
        (LOSS, "per-token", fp32),
        (LOSS, "odd-sizes", bf16),
        (LOSS, "confident", fp32),
        (LOSS, "confidently-wrong", bf16),
        (LOSS, "frozen-backbone", bf16),
        (LOSS, "frozen-head", bf16),
        (LOSS, "fp32-head", bf16),
        (LOSS, "masked-classes", fp32),
        (LOSS, "logits-in-the-gradient", bf16),
        (STATS, "raw-token-chunks", fp16),
        (LOSS, "unlikely-targets-lean", bf16),
        (LOSS, "empty-shard-token-chunks", fp32),
        (STATS, "every-option", bf16),
        (LOGPROBS, "every-option", bf16),
    ],
    ids=str,
)
@pytest.mark.at_length
def test_head_sharded_by_class_in_more_cases(op, case, dtype, line):
    judge(op, case, dtype, line, **HEAD)


def test_ranks_need_not_agree_on_dropping_tokens_with_no_gradient(line, place, monkeypatch):
    """The last rank has too few classes to recompute for that to pay."""
    given = inputs(64, 16, 256 * line.size() + 1, bias=True, memory_budget=0)(Draw(bf16, place))
    flags, left, keep_only = torch.arange(64, device=place) % 3 == 0, [], by_vocabulary._GradientSums.keep_only
    monkeypatch.setattr(
        by_vocabulary._GradientSums, "keep_only", lambda walk, at: left.append(len(at)) or keep_only(walk, at)
    )
    forms = sharded(tigon.linear_logprobs, line, **HEAD), reference.linear_logprobs
    with force_limits(**CRAMPED):
        assert_accurate(*[lambda f=f, **given: f(**given) * flags for f in forms], **given)
    assert set(left) == (set() if line.get_local_rank() == line.size() - 1 else {22})


@pytest.mark.parametrize("case", ["mean-of-everything", "empty-shard"])
def test_head_sharded_by_class_in_pytorch_code(case, line):
    with kernels_on_cpu(False):
        judge(STATS, case, fp32, line, **HEAD)


@pytest.mark.parametrize(
    ("case", "layouts"),
    [
        ("mean-of-everything", {**HEAD, "hidden": [ROWS], "target": [ROWS], "weight": [ROWS]}),
        pytest.param("mean-of-everything", {"hidden": [ROWS], "linear_weight": [WHOLE]}, marks=pytest.mark.at_length),
        ("one-token", {"hidden": [ROWS], "target": [ROWS]}),
        pytest.param("one-token", {"hidden": [COLUMNS], "linear_weight": [COLUMNS]}, marks=pytest.mark.at_length),
    ],
    ids=["sequence-parallel", "data-parallel", "a-rank-with-no-token", "by-hidden-size"],
)
def test_other_layouts(case, layouts, line):
    judge(STATS, case, fp32, line, **layouts)


@pytest.mark.parametrize(
    ("op", "case", "dtype", "layout"),
    [
        ("cross_entropy_stats", "mean", fp32, COLUMNS),
        ("cross_entropy_stats", "every-option", bf16, COLUMNS),
        pytest.param("cross_entropy_stats", "masked-classes", fp32, COLUMNS, marks=pytest.mark.at_length),
        ("cross_entropy", "confident", fp32, COLUMNS),
        pytest.param("cross_entropy", "unlikely-targets", bf16, COLUMNS, marks=pytest.mark.at_length),
        ("cross_entropy", "one-class", fp32, COLUMNS),
    ],
    ids=str,
)
def test_sharded_logits(op, case, dtype, layout, line):
    judge(op, case, dtype, line, logits=[layout])


@pytest.mark.parametrize(
    ("case", "hidden", "head"),
    [
        ("mean-of-everything", [ROWS, ROWS], [WHOLE, ROWS]),
        pytest.param("three-classes", [WHOLE, WHOLE], [ROWS, ROWS], marks=pytest.mark.at_length),
    ],
    ids=["tokens-and-classes", "classes-twice-and-an-empty-shard"],
)
def test_square_mesh(case, hidden, head, square):
    judge(STATS, case, fp32, square, hidden=hidden, linear_weight=head, linear_bias=head)


@pytest.mark.at_length
def test_square_mesh_of_logits(square):
    judge("cross_entropy_stats", "every-option", fp32, square, logits=[ROWS, COLUMNS])


def test_square_mesh_with_a_head_as_fsdp_leaves_it(square, place):
    """Its strided shards are joined over that axis alone."""
    given = sample(place, classes=52)
    head = torch.nn.Linear(16, 52, bias=False, device=place)
    head.weight.detach().copy_(given["linear_weight"])
    fully_shard(parallelize_module(head, square["tp"], ColwiseParallel()), mesh=square["dp"])
    hidden = spread(given["hidden"].detach(), square, [ROWS, WHOLE])
    with kernels_on_cpu(False):
        tigon.linear_cross_entropy(hidden, head.weight, given["target"]).backward()
        tigon.linear_cross_entropy(**given).backward()
    torch.testing.assert_close(head.weight.grad.full_tensor(), given["linear_weight"].grad)


def test_square_mesh_refuses_a_second_mesh(square, place):
    given = sample(place)
    given |= {"hidden": spread(given["hidden"], square, [ROWS, WHOLE])}
    with pytest.raises(ValueError, match="one mesh"):
        tigon.linear_cross_entropy(**spread_arguments(given, square["tp"], HEAD))


@pytest.mark.parametrize("tokens", [WHOLE, ROWS], ids=str)
def test_neither_head_nor_logits_are_sent(tokens, line, place):
    given = leaves(spread_arguments(sample(place, bias=True), line, HEAD | {"hidden": [tokens]}))
    with traffic() as sent:
        tigon.linear_cross_entropy_stats(**given).loss.backward()
    large = [message for message in sent if math.prod(message[1]) > 4 * 24]
    assert large == [("all_gather", (12, 16))] * tokens.is_shard() + [("all_reduce", (24, 16))]
    assert sum(math.prod(shape) for _, shape in sent if math.prod(shape) <= 4 * 24) <= 10 * 24
    for name in ("hidden", "linear_weight", "linear_bias"):
        assert given[name].grad.placements == given[name].placements


@pytest.mark.parametrize(("layout", "most"), [(ROWS, 1), (COLUMNS, 2 * 24)], ids=str)
def test_sharded_logits_are_not_sent(layout, most, line, place):
    draw = Draw(fp32, place)
    logits = leaves(spread(draw.normal(24, 301), line, [layout]))
    with traffic() as sent:
        (grad,) = torch.autograd.grad(tigon.cross_entropy(logits, draw.integers(24, below=301)), logits)
    assert max(math.prod(shape) for _, shape in sent) == most
    assert grad.placements == (layout,)


@pytest.mark.parametrize(
    ("tokens", "schedule"), [(24, plan.ByVocabulary), pytest.param(130, plan.ByToken, marks=pytest.mark.at_length)]
)
def test_each_logit_is_computed_once(tokens, schedule, line, place, monkeypatch):
    compute_logits, choose, logits, plans = logits_kernel.compute_logits, plan.choose, [], []

    def counted(problem, running, classes, *args, **kwargs):
        logits.append(len(problem.hidden) * (classes.stop - classes.start))
        return compute_logits(problem, running, classes, *args, **kwargs)

    monkeypatch.setattr(logits_kernel, "compute_logits", counted)
    monkeypatch.setattr(plan, "choose", lambda problem: plans.append(choose(problem)) or plans[-1])
    given = leaves(spread_arguments(sample(place, tokens, classes=131), line, HEAD))
    with force_limits(**CRAMPED):
        tigon.linear_cross_entropy(**given).backward()
    assert isinstance(plans[-1], schedule)
    assert sum(logits) == tokens * len(given["linear_weight"].to_local())


@pytest.mark.parametrize("classes", [1, 51])
def test_second_backward_and_no_grad_give_the_same_bits(classes, line, place):
    given = leaves(spread_arguments(sample(place, classes=classes, ignored=0.3), line, HEAD))
    logprobs, inputs = tigon.linear_logprobs(**given), (given["hidden"], given["linear_weight"])
    first, second = (torch.autograd.grad(logprobs.sum(), inputs, retain_graph=True) for _ in range(2))
    assert torch.equal(first[0], second[0]) and torch.equal(first[1].to_local(), second[1].to_local())
    with torch.no_grad():
        assert torch.equal(tigon.linear_logprobs(**given), logprobs)


def test_tie_between_ranks_goes_to_the_first_class(line, place):
    given = sample(place, classes=6)
    given["linear_weight"] = given["linear_weight"][:3].repeat(2, 1)
    predicted = sharded(tigon.linear_cross_entropy_stats, line, **HEAD)(**given).predicted
    assert torch.equal(predicted, (given["hidden"] @ given["linear_weight"][:3].T).argmax(1))


@pytest.mark.parametrize("tokens", [0, 4])
def test_nothing_to_score(tokens, line, place):
    given = sample(place)
    given |= {"hidden": given["hidden"][:tokens], "target": torch.full((tokens,), -100, device=place)}
    given = leaves(spread_arguments(given, line, HEAD))
    loss = tigon.linear_cross_entropy(**given)
    loss.backward()
    assert loss == 0 and not given["linear_weight"].grad.to_local().any() and not given["hidden"].grad.any()


def test_results_are_dtensors_if_the_hidden_states_are(line, place):
    given = sample(place)
    assert type(tigon.linear_cross_entropy(**spread_arguments(given, line, HEAD))) is torch.Tensor
    given = leaves(spread_arguments(given, line, {"hidden": [ROWS], "linear_weight": [WHOLE]}))
    loss = tigon.linear_cross_entropy(**given)
    assert isinstance(loss, DTensor) and loss.placements == (WHOLE,)
    assert tigon.linear_logprobs(**given).placements == (ROWS,)
    loss.backward()
    assert given["linear_weight"].grad.placements == (Partial(),)


def test_refuses_ranks_with_batches_of_their_own(line, place):
    given = spread_arguments(sample(place), line, HEAD)
    with pytest.raises(ValueError, match="target differs between the ranks"):
        tigon.linear_cross_entropy(**given | {"target": given["target"].roll(line.get_local_rank())})


def test_refuses_a_target_beyond_all_shards(line, place):
    given = spread_arguments(sample(place), line, HEAD)
    with pytest.raises(IndexError, match="from 0 to 300"):
        tigon.linear_cross_entropy(**given | {"target": given["target"].clamp(min=301)})


@pytest.mark.at_length
def test_compiles_whole(line, place):
    def losses(hidden, linear_weight, target, logits):
        loss = tigon.linear_cross_entropy(tigon.rms_norm(hidden), linear_weight, target)
        return loss + tigon.cross_entropy(logits, target)

    given = sample(place, classes=51, ignored=0.3) | {"logits": Draw(fp32, place, 1).normal(24, 51)}
    compiled = torch.compile(losses, fullgraph=True, backend="aot_eager")
    found = []
    for function in (losses, sharded(compiled, line, hidden=[ROWS], logits=[COLUMNS], **HEAD)):
        loss = function(**given)
        found.append((loss, *torch.autograd.grad(loss, [x for x in given.values() if x.requires_grad])))
    torch.testing.assert_close(*found)
