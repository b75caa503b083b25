"""`chunked_loss` against Liger's own, which runs on the CPU."""

import importlib

import pytest
import torch
from compat.loss_peer import Inputs, assert_same, ids, outcome

from tigon.compat.liger import chunked_loss as ours
from tigon.compat.liger.adapting import NotProvidedError

peer = pytest.importorskip("liger_kernel.chunked_loss")
importlib.import_module("liger_kernel.chunked_loss.functional")
pytestmark = pytest.mark.usefixtures("pytorch_path")

SEQUENCES, TOKENS, DEPTH, CLASSES = 4, 7, 8, 20
LENGTHS = (7, 4, 6, 3)


def head(inputs, trained=True, depth=DEPTH, classes=CLASSES):
    draw = inputs.leaf if trained else inputs.normal
    return draw(SEQUENCES, TOKENS, depth), draw(classes, depth, scale=0.4, then=lambda x: x + 0.2), draw(classes)


def paired(name, options, nll_target=None):
    def program(library, inputs):
        (hidden, weight, bias), ignored = head(inputs), options.get("ignore_index", -100)
        tokens = inputs.ids(CLASSES, SEQUENCES, TOKENS)
        target = tokens.masked_fill(inputs.ragged(*LENGTHS) == 0, ignored)
        rest = head(inputs, trained=False) if name == "DPO" else ()
        if nll_target is not None:
            rest = [tokens if nll_target == "more tokens" else inputs.ids(CLASSES, SEQUENCES, TOKENS, ignored=ignored)]
        loss = getattr(library, f"LigerFusedLinear{name}Loss")(compiled=False, **options)
        return loss(weight, hidden, target, bias, *rest)

    return program


DPO_KINDS = ("sigmoid", "hinge", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "apo_zero", "apo_down")
PAIRED = [
    *[(name, {}) for name in ("DPO", "CPO", "SimPO", "ORPO")],
    *[("DPO", {"loss_type": kind, "label_smoothing": 0.2, "beta": 0.3}) for kind in DPO_KINDS],
    ("DPO", {"loss_type": "discopop", "discopop_tau": 0.7, "chunk_size": 2}),
    ("DPO", {"compute_nll_loss": True, "alpha": 0.3, "average_log_prob": True, "ignore_index": 5}),
    ("DPO", {"use_ref_model": False, "alpha": 0.3}),
    ("CPO", {"beta": 0.6, "alpha": 0.4, "label_smoothing": 0.1, "average_log_prob": True, "ignore_index": -1}),
    ("CPO", {"compute_nll_loss": False}),
    ("SimPO", {"beta": 2.0, "alpha": 0.4, "label_smoothing": 0.1, "gamma": 1.2, "ignore_index": -1}),
    ("SimPO", {"compute_nll_loss": False}),
    ("ORPO", {"beta": 0.6, "compute_nll_loss": False, "ignore_index": -1}),
]


@pytest.mark.parametrize(("name", "options"), PAIRED, ids=ids)
def test_paired_losses(name, options):
    assert_same(paired(name, options), ours, peer)


@pytest.mark.parametrize("options", [{}, {"ignore_index": 5}, {"compute_nll_loss": False}], ids=ids)
@pytest.mark.parametrize("nll_target", ["more tokens", "other tokens"])
def test_orpo_with_labels_of_its_own_for_the_nll_term(nll_target, options):
    assert_same(paired("ORPO", options, nll_target), ours, peer)


def unpaired(options, kl):
    def program(library, inputs):
        hidden, weight, bias = head(inputs)
        target = inputs.ids(CLASSES, SEQUENCES, TOKENS, ignored=options.get("ignore_index", -100))
        labels = torch.tensor([True, False, True, True], device=inputs.device)
        point = None if kl is None else inputs.normal(*kl).float()
        loss = library.LigerFusedLinearKTOLoss(compiled=False, **options)
        return loss(hidden, weight, target, bias, labels, *head(inputs, trained=False), point)

    return program


@pytest.mark.parametrize("kl", [None, (1,), (SEQUENCES,)], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"use_ref_model": True}, {"beta": 0.5, "average_log_prob": True, "ignore_index": 5}], ids=ids
)
def test_kto(options, kl):
    assert_same(unpaired({"chunk_size": SEQUENCES, **options}, kl), ours, peer)  # Liger does not cut `kl` into chunks


def policy(options, given=(), lengths=LENGTHS, head_dtype=None):
    def program(library, inputs):
        (hidden, weight, bias), reference = head(inputs), head(inputs, trained=False)
        tokens, mask = inputs.ids(CLASSES, SEQUENCES, TOKENS), inputs.ragged(*lengths)
        logits = torch.nn.functional.linear(hidden, weight, bias).detach().float() / options.get("temperature", 1)
        logprobs = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        drift = logprobs.new_tensor([0.5, -0.5, 0.1, 0.9])[:, None]
        choices = {
            "old": {"old_per_token_logps": logprobs - drift + inputs.normal(*mask.shape, scale=0.3)},
            "stored": {"ref_per_token_logps": logprobs + inputs.normal(*mask.shape), "ref_input": None},
            "token ratios": {"vllm_is_ratio": (inputs.normal(*mask.shape, scale=0.3) * mask).exp()},
            "sequence ratios": {"vllm_is_ratio": inputs.normal(SEQUENCES, scale=0.3).exp()},
            "items": {"num_items_in_batch": torch.tensor(50)},
        }
        keywords = dict(zip(("ref_input", "ref_weight", "ref_bias"), reference, strict=True))
        for name in given:
            keywords |= choices[name]
        if head_dtype is not None:
            weight, keywords["ref_weight"] = weight.to(head_dtype), keywords["ref_weight"].to(head_dtype)
        advantages = logprobs.new_tensor([1.0, -0.7, 0.4, -1.5])
        loss = library.LigerFusedLinearGRPOLoss(compiled=False, **options)
        return loss(hidden, weight, tokens, mask, advantages, bias, **keywords)

    return program


TUNED = {"beta": 0.3, "epsilon_low": 0.1, "epsilon_high": 0.6, "temperature": 0.8, "max_completion_length": 12}
TUNED |= {"delta": 2.0, "use_bias_correction_kl": True, "sapo_temperature_pos": 0.7, "sapo_temperature_neg": 2.0}
TUNED |= {"vespo_k_pos": 1.5, "vespo_k_neg": 2.5, "vespo_lambda_pos": 0.5, "vespo_lambda_neg": 0.25}


@pytest.mark.parametrize("kind", ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"])
def test_each_kind_of_policy_loss(kind):
    lengths = (TOKENS,) * SEQUENCES if kind == "luspo" else LENGTHS  # Liger's averages per-token terms over the padding
    assert_same(policy({"loss_type": kind, **TUNED}, ("old", "token ratios", "items"), lengths), ours, peer)
    assert_same(policy({"loss_type": kind, "max_completion_length": 9}, ("old", "stored"), lengths), ours, peer)


@pytest.mark.parametrize(
    ("options", "given"),
    [
        ({}, ()),
        ({"beta": 0.0, "use_ref_model": False}, ("old",)),
        ({"use_ref_model": False}, ("old", "stored")),
        ({"importance_sampling_level": "sequence", **TUNED}, ("old", "sequence ratios")),
        ({"importance_sampling_level": "sequence", "loss_type": "luspo", "beta": 0.0}, ("old",)),
        ({"loss_type": "vespo"}, ("old", "sequence ratios")),
    ],
    ids=lambda value: "+".join(value),
)
def test_policy_options(options, given):
    assert_same(policy(options, given), ours, peer)


def test_a_policys_head_may_be_wider_than_its_hidden_states():
    assert_same(policy({}, head_dtype=torch.float64), ours, peer)


def distilled(name, options, teacher_classes=CLASSES, biased=True):
    def program(library, inputs):
        hidden, weight, bias = head(inputs)
        teacher_hidden, teacher_weight, teacher_bias = head(inputs, False, DEPTH + 3, teacher_classes)
        target = inputs.ids(CLASSES, SEQUENCES * TOKENS, ignored=options.get("ignore_index", -100))
        biases = (bias, teacher_bias) if biased else ()
        inputs.leaves = inputs.leaves[: 2 + biased]
        loss = getattr(library, f"LigerFusedLinear{name}Loss")(compiled=False, **options)
        teacher = teacher_hidden.flatten(0, 1).requires_grad_(), torch.nn.Parameter(teacher_weight)
        return loss(hidden.flatten(0, 1), weight, *teacher, target, *biases)

    return program


DISTILLED = [
    {},
    {"beta": 0.2, "temperature": 2.0, "weight_hard_loss": 0.3, "weight_soft_loss": 1.7, "return_soft_hard_loss": True},
    {"beta": 1.0, "weight_hard_loss": 0.0, "return_soft_hard_loss": True, "ignore_index": 5, "chunk_size": 8},
    {"beta": 0.0, "return_soft_hard_loss": True},
]


@pytest.mark.parametrize("teacher_classes", [CLASSES, CLASSES + 4])
@pytest.mark.parametrize("options", DISTILLED, ids=ids)
@pytest.mark.parametrize("name", ["JSD", "CosineSimilarity"])
def test_distillation(name, options, teacher_classes):
    assert_same(distilled(name, options, teacher_classes, biased=bool(options)), ours, peer)


def test_labels_that_only_mask_need_not_be_classes():
    def program(library, inputs):
        student, teacher = [inputs.leaf(6, 4), inputs.leaf(9, 4)], [inputs.normal(6, 4), inputs.normal(9, 4)]
        loss = library.LigerFusedLinearJSDLoss(weight_hard_loss=0.0, compiled=False)
        return loss(*student, *teacher, inputs.ids(1000, 6, ignored=-100))

    assert_same(program, ours, peer)


ONE_OF_EACH = {
    "DPO": paired("DPO", {"compute_nll_loss": True}),
    "ORPO": paired("ORPO", {}, "other tokens"),
    "KTO": unpaired({"use_ref_model": True}, (1,)),
    "GRPO": policy({}, ("old",)),
    "JSD": distilled("JSD", DISTILLED[2]),
}


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_on_the_kernels(name, device):
    from tigon.runtime.dispatch import kernels_on_cpu

    with kernels_on_cpu(device.type == "cpu"):
        assert_same(ONE_OF_EACH[name], ours, peer, device)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_results_have_ligers_dtypes_in_bf16_and_only_the_loss_has_a_gradient(name):
    assert (
        outcome(ONE_OF_EACH[name], ours, Inputs(dtype=torch.bfloat16))[0]
        == (outcome(ONE_OF_EACH[name], peer, Inputs(dtype=torch.bfloat16))[0])
    )
    loss, *metrics = torch.utils._pytree.tree_leaves(ONE_OF_EACH[name](ours, Inputs()))
    assert loss.requires_grad and not any(metric.requires_grad for metric in metrics)


def test_the_functionals_take_the_hidden_states_first():
    def program(library, inputs):
        hidden, weight, bias = head(inputs)
        target = inputs.ids(CLASSES, SEQUENCES, TOKENS, ignored=-1)
        return library.functional.liger_fused_linear_simpo(hidden, weight, target, bias, -1, 2, 0.5, 0.1, True, False)

    assert_same(program, ours, peer)


def test_an_option_may_change_between_calls():
    hidden, weight, _ = head(inputs := Inputs())
    target, loss = inputs.ids(CLASSES, SEQUENCES, TOKENS), ours.LigerFusedLinearCPOLoss()
    before, loss.beta = loss(weight, hidden, target)[0], 0.7
    assert (
        before != loss(weight, hidden, target)[0] == ours.LigerFusedLinearCPOLoss(beta=0.7)(weight, hidden, target)[0]
    )


@pytest.mark.parametrize("name", ["DPO", "CPO", "SimPO", "ORPO"])
def test_nothing_to_score_is_finite_and_trains_nothing(name):
    hidden, weight, _ = head(Inputs())
    loss = getattr(ours, f"LigerFusedLinear{name}Loss")(**({"use_ref_model": False} if name == "DPO" else {}))
    found, metrics = loss(weight, hidden, torch.full((SEQUENCES, TOKENS), -100))
    assert all(x.isfinite().all() for x in (found, *metrics))
    assert not any(gradient.any() for gradient in torch.autograd.grad(found, (hidden, weight)))


def test_errors_name_ligers_arguments():
    hidden, weight, _ = head(inputs := Inputs())
    target, advantages = inputs.ids(CLASSES, SEQUENCES, TOKENS), torch.ones(SEQUENCES)
    rollout, grpo = (hidden, weight, target, target >= 0, advantages), ours.LigerFusedLinearGRPOLoss
    for name, call in {
        "_input has shape": lambda: ours.LigerFusedLinearCPOLoss()(weight, hidden[:3], target[:3]),
        "ref_input is None": lambda: ours.LigerFusedLinearDPOLoss()(weight, hidden, target),
        "preference_labels is None": lambda: ours.LigerFusedLinearKTOLoss()(hidden, weight, target),
        "nll_target has shape": lambda: ours.LigerFusedLinearORPOLoss()(weight, hidden, target, None, target[:, 1:]),
        "loss_type is 'kto'": lambda: ours.LigerFusedLinearDPOLoss(loss_type="kto"),
        "temperature is 0": lambda: ours.LigerFusedLinearJSDLoss(temperature=0),
        "epsilon_low is -1": lambda: grpo(epsilon_low=-1),
        "importance_sampling_level is": lambda: grpo(loss_type="vespo", importance_sampling_level="sequence"),
        "max_completion_length is None": lambda: grpo(loss_type="dr_grpo", beta=0)(*rollout),
        "attention_mask has shape": lambda: grpo(beta=0)(hidden, weight, target, target[:, 1:], advantages),
        "other than 0 and 1": lambda: grpo(beta=0)(hidden, weight, target, torch.full(target.shape, 0.5), advantages),
    }.items():
        with pytest.raises(ValueError, match=name):
            call()


def test_a_subclass_is_refused_since_its_formula_would_not_run():
    with pytest.raises(NotProvidedError, match="subclasses of LigerFusedLinearDPOFunction"):
        type("Mine", (ours.dpo_loss.LigerFusedLinearDPOFunction,), {})
