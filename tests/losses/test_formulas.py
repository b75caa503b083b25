"""The formulas on their own: every kind on awkward input, and the values that naive arithmetic loses."""

import decimal
import math

import pytest
import torch
from calls import assert_same_bits
from losses.against import Rollout, assert_agree, ids
from torch.utils._pytree import tree_map_only

import tigon
from tigon import losses
from tigon.losses import distillation, policy, preference, reference
from tigon.losses.spec import SPECS
from tigon.ops.spec import Draw
from tigon.runtime.dispatch import kernels_on_cpu
from tigon.testing import assert_accurate

SMOOTHING = {"exo_pair": {"label_smoothing": 0.01}, "robust": {"label_smoothing": 0.2}}
FORMULAS = [
    *(
        ("policy_loss", {"kind": kind, "max_completion_length": 9, "importance_sampling_level": level})
        for kind in policy.KINDS
        for level in ("token", "sequence")
    ),
    *(("dpo_loss", {"kind": kind, **SMOOTHING.get(kind, {})}) for kind in preference.KINDS),
    *((name, {}) for name in ("orpo_loss", "cpo_loss", "simpo_loss", "kto_loss")),
    *(("top_k_divergence", {"kind": k, "add_tail": tail}) for k in distillation.KINDS for tail in (True, False)),
    *(("score_centering_loss", {"correction": x, "low": 0.8, "high": 1.3}) for x in ("clamp", "drop")),
    ("score_centering_loss", {"correction": "drop", "low": 0.8, "high": 1.3, "one_sided": True}),
    ("score_centering_loss", {"correction": "none", "high": None}),
    ("score_centering_loss", {"correction": "drop", "high": None, "center": False}),
]
every_formula = pytest.mark.parametrize(("name", "options"), FORMULAS, ids=[f"{n}-{ids(o)}" for n, o in FORMULAS])


def arguments(name, lengths=(9, 0, 7, 8, 3, 6), filler=None):
    """An input of any formula, with `filler` wherever it should not look."""
    logprobs = -2.5 - torch.rand(6, 9, generator=torch.Generator().manual_seed(0))
    rollout, lengths = Rollout(logprobs), torch.tensor(lengths)
    mask = torch.arange(9) < lengths[:, None]

    def filled(x, where=mask):
        return x if filler is None else x.where(where, filler)

    if name == "policy_loss":
        given = {"logprobs": filled(logprobs), "advantages": filled(rollout.advantages, lengths > 0), "mask": mask}
        given |= {"old_logprobs": filled(rollout.old), "ref_logprobs": filled(rollout.ref), "beta": 0.1}
        return given | {"inference_ratio": filled(rollout.log_inference_ratio.exp())}
    if name == "score_centering_loss":
        listed = mask[..., None] & (torch.arange(3) < 2 + torch.arange(9)[:, None] % 2)
        p, q = (filled(torch.stack([x - 1, x - 2, x - 3], -1), listed) for x in (logprobs, rollout.ref))
        given = {"logprobs": filled(logprobs), "token_logprobs": p, "sampler_token_logprobs": q, "mask": mask}
        given |= {"advantages": filled(rollout.advantages, lengths > 0), "sampler_logprobs": filled(rollout.old)}
        return given | {"token_ids": torch.arange(3).where(listed, -1), "entropy": filled(-logprobs)}
    if name == "top_k_divergence":
        used = mask & (torch.arange(6) != 3)[:, None]
        given = {"student_logprobs": filled(logprobs, used), "teacher_logprobs": filled(rollout.ref - 1, used)}
        return given | {"token_ids": torch.arange(9).where(mask, -1), "mask": (lengths > 0) & (torch.arange(6) != 3)}
    sums, ref = (logprobs * mask).sum(1), (rollout.ref * mask).sum(1)
    if name == "kto_loss":
        return {"logprobs": sums, "ref_logprobs": ref, "desirable": rollout.advantages > 0, "lengths": lengths}
    given = {"chosen": sums[:3], "rejected": sums[3:], "chosen_lengths": lengths[:3], "rejected_lengths": lengths[3:]}
    return given | ({"ref_chosen": ref[:3], "ref_rejected": ref[3:]} if name == "dpo_loss" else {})


def run(name, given):
    """The loss, the metrics, and the gradient of the first argument."""
    first = next(iter(given))
    leaf = given[first].detach().requires_grad_()
    result = getattr(losses, name)(**given | {first: leaf})
    loss, *metrics = result if isinstance(result, tuple) else (result,)
    assert not any(x.requires_grad for x in metrics if x is not None)
    return [loss.detach(), *(x for x in metrics if x is not None), *torch.autograd.grad(loss, leaf)]


def converted(given, dtype, device=None):
    return tree_map_only(torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else x.dtype), given)


@every_formula
def test_matches_the_reference_on_full_logits(name, options, pytorch_path):
    spec = next(spec for spec in SPECS if spec.name == f"linear_{name}")
    given = spec.sample(Draw(torch.float64, torch.device("cpu")), 7) | options
    found, expected = (x if isinstance(x, tuple) else (x,) for x in (spec.op(**given), spec.reference(**given)))
    assert_agree(found, expected, [given["hidden"], given["linear_weight"]])


@every_formula
def test_whatever_is_masked_changes_nothing(name, options, device):
    expected = run(name, converted(arguments(name), torch.float32, device) | options)
    assert all(x.isfinite().all() for x in expected) and expected[-1].any()
    for filler in (math.nan, math.inf, -math.inf, 1e30):
        assert_same_bits(
            run(name, converted(arguments(name, filler=filler), torch.float32, device) | options), expected
        )


@every_formula
def test_nothing_to_score(name, options):
    masked = run(name, arguments(name, (0,) * 6, math.nan) | options)
    assert all(x.isfinite().all() for x in masked)
    if name in ("policy_loss", "score_centering_loss", "top_k_divergence"):
        assert not any(x.any() for x in masked)
    empty = run(name, tree_map_only(torch.Tensor, lambda x: x[:0], arguments(name)) | options)
    assert not any(x.any() for x in empty)


@every_formula
def test_computes_in_fp32_or_float64(name, options):
    for dtype in (torch.bfloat16, torch.float16):
        narrow = converted(arguments(name), dtype) | options
        with torch.autocast("cpu", dtype):
            found = run(name, narrow)
        assert_same_bits(found[:-1], run(name, converted(narrow, torch.float32))[:-1])
    assert {x.dtype for x in run(name, converted(arguments(name), torch.float64) | options)} == {torch.float64}


@every_formula
def test_reads_no_value_on_the_host(name, options):
    given = arguments(name) | options
    on_meta = run(name, converted(given, torch.float32, "meta"))
    assert [x.shape for x in on_meta] == [x.shape for x in run(name, given)]


def everything(calls):
    return [getattr(losses, name)(**given) for name, given in calls]


def test_every_kind_traces_whole():
    calls = [(name, arguments(name) | options) for name, options in FORMULAS if "sequence" not in options.values()]
    calls += [("policy_loss", calls[0][1] | {"importance_sampling_level": "sequence"})]
    torch.compiler.reset()
    assert_same_bits(torch.compile(everything, fullgraph=True, backend="eager")(calls), everything(calls))


def test_new_sizes_and_counts_compile_nothing():
    def calls(rows, count):
        extra = {"policy_loss": {"num_items_in_batch": count}, "kto_loss": {"kl": count / 100}}
        return [
            (name, tree_map_only(torch.Tensor, lambda x: torch.cat([x] * rows), arguments(name)) | extra.get(name, {}))
            for name in dict(FORMULAS)
        ]

    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend="eager")
    compiled(calls(2, 50))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(compiled(calls(5, 70)), everything(calls(5, 70)))


@pytest.mark.parametrize("name", ["policy_loss", "dpo_loss", "kto_loss", "score_centering_loss", "top_k_divergence"])
def test_only_the_policy_gets_a_gradient(name):
    given = arguments(name)
    floats = {key: x.requires_grad_() for key, x in given.items() if torch.is_tensor(x) and x.is_floating_point()}
    result = getattr(losses, name)(**given)
    getattr(result, "loss", result).backward()
    trained = {key for key, x in floats.items() if x.grad is not None}
    assert trained == floats.keys() & {"logprobs", "token_logprobs", "chosen", "rejected", "student_logprobs"}


@pytest.mark.parametrize("kind", policy.KINDS)
def test_leading_axes_and_any_mask(kind):
    given = arguments("policy_loss") | {"kind": kind, "max_completion_length": 9}
    expected = run("policy_loss", given)
    grouped = tree_map_only(torch.Tensor, lambda x: x.unflatten(0, (2, 3)), given)
    for mask in (grouped["mask"].long(), grouped["mask"].float()):
        *found, gradient = run("policy_loss", grouped | {"mask": mask})
        torch.testing.assert_close([*found, gradient.flatten(0, 1)], expected)


def test_micro_batches_add_up_to_the_batch():
    given = arguments("policy_loss")
    parts = [tree_map_only(torch.Tensor, lambda x, rows=rows: x[rows], given) for rows in (slice(2), slice(2, 6))]
    for count in (33, torch.tensor(33), torch.tensor([33.0])):
        total = sum(losses.policy_loss(**part, num_items_in_batch=count).loss for part in parts)
        torch.testing.assert_close(total, losses.policy_loss(**given).loss)


@pytest.mark.parametrize(("kind", "loss"), [("grpo", -1.2), ("sapo", -4.0), ("cispo", 5.0), ("vespo", 0.0)])
def test_a_ratio_past_fp32s_range(kind, loss):
    given = {"logprobs": torch.tensor([[-1.0]]), "advantages": torch.ones(1), "mask": torch.ones(1, 1), "kind": kind}
    found, _, gradient = run("policy_loss", given | {"old_logprobs": torch.tensor([[-200.0]])})
    assert (found.item(), gradient.item()) == pytest.approx((loss, -5.0 if kind == "cispo" else 0.0))


@pytest.mark.parametrize("gap", [-30.0, 0.5, 1.0, 1.5, 20.0, 30.0, 80.0])
@pytest.mark.parametrize("log_ratio", [0.0, -0.5, -10.0])
def test_the_corrected_kl_keeps_its_slope_far_from_the_reference(gap, log_ratio):
    logprobs, ratio = torch.tensor([[-90.0]]), math.exp(log_ratio)
    given = {"logprobs": logprobs, "advantages": torch.zeros(1), "mask": torch.ones(1, 1), "beta": 1.0}
    loss, kl, _, slope = run(
        "policy_loss", given | {"old_logprobs": logprobs - log_ratio, "ref_logprobs": logprobs + gap}
    )
    exact = ratio * (math.expm1(gap) - gap)
    assert (loss.item(), kl.item(), slope.item()) == pytest.approx((exact, exact, -ratio * gap), rel=1e-5)


@pytest.mark.parametrize(
    ("logprob", "old", "level", "expected"),
    [(-120.0, -1.0, "token", 1.0), (-1.0, -200.0, "token", 0.0), (-1.0, -200.0, "sequence", 0.0)],
)
def test_the_corrected_kl_is_finite_where_one_factor_overflows(logprob, old, level, expected):
    one = torch.ones(1, 1)
    given = {"logprobs": logprob * one, "advantages": 0 * one, "mask": one, "old_logprobs": old * one, "beta": 1.0}
    found = run("policy_loss", given | {"ref_logprobs": -one, "bias_correction_level": level})
    assert [x.item() for x in found] == pytest.approx([expected, expected, 0, 0])


@pytest.mark.parametrize(("count", "loss"), [(0.25, -4.0), (0, -1.0)])
def test_a_share_of_less_than_one_token(count, loss):
    one = torch.ones(1, 1)
    for items in (count, torch.tensor(count)):
        assert losses.policy_loss(-one, one, one, num_items_in_batch=items).loss == loss


@pytest.mark.parametrize("kind", policy.KINDS)
def test_every_policy_kind_needs_no_option(kind):
    given = {name: arguments("policy_loss")[name] for name in ("logprobs", "advantages", "mask")} | {"kind": kind}
    torch.testing.assert_close(run("policy_loss", given), run("policy_loss", given | {"max_completion_length": 9}))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("dpo_loss", {"kind": "ipo"}, (math.log(3) - 5) ** 2),
        ("dpo_loss", {"kind": "exo_pair", "beta": 1.0}, 0.75 * math.log(0.75 / 0.999) + 0.25 * math.log(0.25 / 0.001)),
        ("cpo_loss", {"beta": 1.0}, -math.log(0.75) - math.log(0.6)),
        ("simpo_loss", {"beta": 1.0}, math.log1p(math.exp(0.5) / 3)),
        ("orpo_loss", {}, -0.1 * math.log(6 / 7) - math.log(0.6)),  # the odds are 3 / 2 and 1 / 4
    ],
)
def test_paired_losses_need_only_log_probabilities(name, options, expected):
    chosen, rejected = torch.tensor([[0.6, 0.6], [0.2, 0.2]]).log()
    references = [-torch.ones(2)] * 2 if name == "dpo_loss" else []
    assert getattr(losses, name)(chosen, rejected, *references, **options).loss.item() == pytest.approx(
        expected, rel=1e-5
    )


GAPS = [sign * size for size in (1e-15, 1e-9, 3e-5, 2e-3, 0.1, 0.49, 0.5, 0.51, 0.99, 4.0, 40.0) for sign in (1, -1)]


def exact_k3(gaps):
    """The values and the slopes, from 80 digits."""
    with decimal.localcontext(prec=80):
        pairs = [(float(x.exp() - x - 1), float(x.exp() - 1)) for x in map(decimal.Decimal, gaps.tolist())]
    return torch.tensor(pairs, dtype=torch.float64).unbind(1)


def assert_rounded(found, exact):
    """Each element by itself, to a few roundings."""
    torch.testing.assert_close(found.detach(), exact.to(found.dtype), rtol=4 * torch.finfo(found.dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("form", ["plain", "token", "sequence", "reference"])
def test_each_tokens_kl_and_its_slope_keep_their_digits(form, dtype):
    gaps = torch.tensor([x for x in GAPS if form != "sequence" or x < 1], dtype=dtype)
    logprobs = torch.zeros_like(gaps[:, None], requires_grad=True)
    options = {"use_bias_correction_kl": form != "plain", "bias_correction_level": form.replace("plain", "token")}
    if form == "reference":
        found = reference.k3(gaps[:, None] - logprobs)
    else:
        found = policy.policy_terms(logprobs, 0 * gaps, logprobs == 0, ref_logprobs=gaps[:, None], beta=1, **options)[0]
    values, slopes = exact_k3(gaps)
    assert_rounded(found[:, 0], values)
    assert_rounded(torch.autograd.grad(found.sum(), logprobs)[0][:, 0], -gaps if form in policy._LEVELS else -slopes)


@pytest.mark.parametrize("corrected", [False, True])
def test_the_accuracy_rule_demands_those_digits(corrected):
    """The log-probabilities are near 0, where the rule's jitter keeps the gap small."""
    logprobs, ref = -6e-5 * torch.rand(2, 8, 64, generator=torch.Generator().manual_seed(0))

    def ours(logprobs, ref):
        options = {"ref_logprobs": ref, "beta": 1.0, "use_bias_correction_kl": corrected}
        return policy.policy_terms(logprobs, torch.zeros(8), logprobs < 1, **options)[0]

    def on(k3):
        return lambda logprobs, ref: k3(ref - logprobs) * (corrected * (logprobs - logprobs.detach())).exp()

    assert_accurate(ours, on(reference.k3), logprobs.requires_grad_(), ref)
    with pytest.raises(AssertionError):
        assert_accurate(on(lambda gap: gap.expm1() - gap), on(reference.k3), logprobs, ref)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("kind", ["grpo", "dapo"])
def test_each_huge_ratio_has_its_exact_term_and_slope(kind, level, dtype):
    """Only a negative advantage leaves it unclipped. The term may fit where the ratio does not."""
    rows = torch.cartesian_prod(
        torch.tensor([79.0, 80.0, 81.0, 88.0, 95.0, 200.0, 704.0, math.inf]),
        torch.tensor([-1.0, -(2.0**-20), 0.0, 1.0]),
        torch.tensor([0.0, 0.5]),
    )
    log_ratio, advantages, weights = rows.to(dtype)[:, :, None].unbind(1)
    logprobs = torch.zeros_like(log_ratio, requires_grad=True)
    options = {"kind": kind, "importance_sampling_level": level, "old_logprobs": -log_ratio, "inference_ratio": weights}
    factor = -(advantages * weights).double()
    slopes = (factor * log_ratio.double().exp()).where(factor > 0, 0)
    for delta, exact in ((None, slopes), (3.0, 3 * factor)):
        terms = policy.policy_terms(logprobs, advantages, logprobs == 0, delta=delta, **options)[0]
        assert_rounded(terms, exact.where(factor > 0, 1.2 * factor))
        assert_rounded(torch.autograd.grad(terms.sum(), logprobs)[0], slopes if delta is None else 0 * factor)


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_the_corrected_kl_is_exact_under_a_huge_ratio(level):
    rows = torch.cartesian_prod(torch.tensor([79.0, 81.0, 95.0, 200.0]), torch.tensor([0, -3e-5, 3e-5, -2.0, 0.5, 2.0]))
    log_ratio, gaps = rows[:, :, None].unbind(1)
    logprobs, ratio = torch.zeros_like(gaps, requires_grad=True), log_ratio.double().exp()
    options = {"old_logprobs": -log_ratio, "ref_logprobs": gaps, "beta": 1.0, "bias_correction_level": level}
    terms = policy.policy_terms(logprobs, 0 * gaps, logprobs == 0, **options)[0]
    assert_rounded(terms, ratio * exact_k3(gaps[:, 0])[0][:, None])
    assert_rounded(torch.autograd.grad(terms.sum(), logprobs)[0], -ratio * gaps)


def test_a_ratio_of_exp_81_trains_the_head(device):
    spec = next(spec for spec in SPECS if spec.name == "linear_policy_loss")
    given = spec.sample(Draw(torch.float32, device), 7)
    with torch.no_grad():
        everything = reference.log_softmax(given["hidden"], given["linear_weight"], given["linear_bias"])
    given["old_logprobs"] = reference.pick(everything, given["target"]) - 81
    assert_accurate(spec.op, spec.reference, **given)


def test_orpo_near_certainty():
    one, doubt = torch.ones(1), 1e-10
    given = {"rejected": -doubt * one, "chosen": math.log(0.5) * one, "chosen_lengths": one, "rejected_lengths": one}
    found = run("orpo_loss", given | {"beta": 1.0, "nll_weight": 0.0})
    assert (found[0].item(), found[-1].item()) == pytest.approx((-math.log(doubt), 1 / doubt), rel=1e-5)
    assert all(x.isfinite().all() for x in run("orpo_loss", given | {"rejected": 0 * one}))


def test_orpo_leaves_out_a_pair_with_an_empty_side():
    given = arguments("orpo_loss", (9, 5, 7, 8, 0, 6)) | {"nll_weight": 0.0}
    others = run("orpo_loss", tree_map_only(torch.Tensor, lambda x: x[::2], given))
    found = run("orpo_loss", given)
    torch.testing.assert_close(found[0], others[0] * 2 / 3)
    assert found[-1][1] == 0


@pytest.mark.parametrize("kind", preference.KINDS)
def test_dpo_needs_only_sums_and_survives_wide_margins(kind):
    given = {"chosen": torch.tensor([-5000.0, -1.0]), "rejected": torch.tensor([-1.0, -5000.0])}
    given |= {"ref_chosen": -torch.ones(2), "ref_rejected": -torch.ones(2), "kind": kind, **SMOOTHING.get(kind, {})}
    found, exact = run("dpo_loss", given), run("dpo_loss", converted(given, torch.float64))
    torch.testing.assert_close(found, [x.float() for x in exact])


def test_top_k_padding_and_a_tail_of_nothing():
    student, teacher = torch.tensor([0.5, 0.25, 0.25]).log(), torch.tensor([0.25, 0.75, 0.0]).log()
    for token_ids, stored in ((torch.arange(3), teacher), (torch.tensor([0, 1, -1]), teacher.nan_to_num(neginf=0))):
        distance = losses.top_k_divergence(student, stored, token_ids, kind="total_variation")
        forward = losses.top_k_divergence(student, stored, token_ids, kind="forward_kl")
        assert distance.item() == pytest.approx(0.5, rel=1e-5)
        assert forward.item() == pytest.approx(0.25 * math.log(0.5) + 0.75 * math.log(3), rel=1e-5)


@pytest.mark.parametrize("padding", ["id", "-inf"])
@pytest.mark.parametrize("kept", range(4))
def test_top_k_leaves_out_ignored_tokens_with_no_mask(kept, padding):
    """The ignored tokens have `kept` of the 3 classes."""
    torch.manual_seed(0)
    hidden, head, target = torch.randn(6, 4, requires_grad=True), torch.randn(9, 4), torch.tensor([1, -100] * 3)
    teacher, token_ids = torch.randn(6, 9).log_softmax(-1).topk(3)
    stored, filler = (token_ids, -1) if padding == "id" else (teacher, -math.inf)
    stored[1::2, kept:] = filler
    student = tigon.linear_token_stats(hidden, head, target, stats=(), token_ids=token_ids).token_logprobs
    expected = losses.top_k_divergence(student[::2], teacher[::2], token_ids[::2], mask=torch.ones(3))
    torch.testing.assert_close(losses.top_k_divergence(student, teacher, token_ids), expected)


@pytest.mark.parametrize("kernels", [False, True])
def test_top_k_counts_a_confident_token_with_one_id(kernels, device):
    hidden, head = torch.ones(1, 1, device=device), torch.tensor([[60.0], [0.0], [0.0]], device=device)
    token_ids, teacher = torch.tensor([[0, -1]], device=device), torch.tensor([[0.5, 0.0]], device=device).log()
    with kernels_on_cpu(kernels):
        stats = tigon.linear_token_stats(hidden, head, token_ids[:, 0], stats=(), token_ids=token_ids)
    distance = losses.top_k_divergence(stats.token_logprobs, teacher, token_ids, kind="total_variation")
    assert distance.item() == pytest.approx(0.5, rel=1e-5)


def test_top_1_needs_a_mask():
    student, teacher, token_ids = torch.zeros(2, 1), torch.full((2, 1), 0.75).log(), torch.ones(2, 1, dtype=torch.long)
    with pytest.raises(ValueError, match="mask is None; expected the tokens to score"):
        losses.top_k_divergence(student, teacher, token_ids)
    distance = losses.top_k_divergence(student, teacher, token_ids, kind="total_variation", mask=torch.tensor([1, 0]))
    assert distance.item() == pytest.approx(0.25, rel=1e-5)


BAD = {
    "policy_loss": [
        *({name: "other"} for name in ("kind", "importance_sampling_level", "bias_correction_level")),
        {"use_bias_correction_kl": "no"},
        *({name: -1.0} for name in ("beta", "epsilon", "epsilon_high", "delta")),
        {"ref_logprobs": None},
        {"max_completion_length": 0, "kind": "dr_grpo"},
        {"sapo_temperature_neg": 0.0, "kind": "sapo"},
        {"vespo_lambda_pos": math.nan, "kind": "vespo"},
        {"num_items_in_batch": torch.ones(2)},
        {"num_items_in_batch": -3},
        {"advantages": torch.ones(9)},
    ],
    "dpo_loss": [
        *({name: -1.0} for name in ("beta", "nll_weight", "discopop_tau", "label_smoothing")),
        *({name: "other"} for name in ("kind", "average")),
        {"ref_rejected": None},
        {"chosen": torch.ones(3, 9)},
        {"rejected_lengths": None, "kind": "ipo"},
        {"chosen_lengths": None, "nll_weight": 1.0},
        {"label_smoothing": 0.1},
        {"label_smoothing": 0.0, "kind": "exo_pair"},
        {"label_smoothing": 0.5, "kind": "robust"},
    ],
    "orpo_loss": [{"beta": 0.0}, {"rejected_lengths": None}],
    "cpo_loss": [{"label_smoothing": 2.0}, {"chosen_lengths": None, "rejected_lengths": None, "average": True}],
    "simpo_loss": [{"gamma": math.inf}, {"chosen_lengths": None}],
    "kto_loss": [{"kl": torch.ones(6)}, {"undesirable_weight": -1.0}, {"lengths": None, "average": True}],
    "score_centering_loss": [
        *({name: "other"} for name in ("correction", "one_sided", "center")),
        *({name: -1.0} for name in ("low", "eps", "num_items_in_batch")),
        {"high": 0.5, "low": 0.8, "correction": "drop"},
        {"correction": "none", "high": 2.0},
    ],
    "top_k_divergence": [
        *({name: "cosine"} for name in ("kind", "reduction", "add_tail")),
        {"beta": 1.5},
        {"token_ids": torch.ones(6, 9)},
    ],
}


@pytest.mark.parametrize("name", BAD)
def test_bad_arguments_are_named(name):
    given = arguments(name)
    tensors = [key for key, x in given.items() if torch.is_tensor(x)]
    wrong = [*BAD[name], *({key: [1.0]} for key in tensors)]
    wrong += [{key: x} for key in tensors[1:] for x in (given[key][1:], given[key].to("meta"))]
    for change in wrong:
        with pytest.raises((ValueError, TypeError), match=rf"^{next(iter(change))} (is|has) .+; expected "):
            getattr(losses, name)(**given | change)


def test_the_terms_have_the_defaults_of_the_loss():
    assert policy.policy_terms.__kwdefaults__.items() <= losses.policy_loss.__kwdefaults__.items()


def test_an_unknown_kind_lists_the_valid_ones():
    with pytest.raises(ValueError, match=r"'ppo'; expected one of \['grpo', .*'vespo'\]"):
        losses.policy_loss(**arguments("policy_loss"), kind="ppo")


@pytest.mark.parametrize(("advantage", "clipped"), [(1.0, 0.0), (-1.0, 0.25)])
def test_a_ratio_that_delta_caps_within_the_bounds_is_not_counted_as_clipped(advantage, clipped):
    """As in TRL. Of these ratios, only the first is outside 0.8 to 2 once it is capped."""
    logprobs = torch.tensor([[0.5, 1.0, 1.8, 3.0]]).log()
    found = losses.policy_loss(
        logprobs, torch.tensor([advantage]), torch.ones(1, 4), old_logprobs=torch.zeros(1, 4), epsilon_high=1.0,
        delta=1.5,
    )  # fmt: skip
    assert found.clip_fraction == clipped
