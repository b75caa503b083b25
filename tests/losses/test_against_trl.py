"""Values, metrics and gradients against the loss code of TRL's trainers, with log-probabilities for a model."""

import collections
import functools
from types import SimpleNamespace

import pytest
import torch
from losses.against import Rollout, assert_agree, ids

from tigon import losses
from tigon.losses import policy, preference

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore:.*experimental")


class Trainer:
    """Stands for `self` in one process. What a trainer copies from its config is read from there."""

    aux_loss_enabled = _entropy_bonus_enabled = is_encoder_decoder = False
    precompute_ref_logps, model = True, SimpleNamespace(training=False)
    _total_train_tokens = padding_value = pad_token_id = 0
    accelerator = SimpleNamespace(
        device="cpu", num_processes=1, gather=lambda x: x, gather_for_metrics=lambda x: x, reduce=lambda x, **_: x
    )

    def __init__(self, config, **options):
        self.args = config(use_cpu=True, bf16=False, report_to=[], **options)
        self._metrics = {"eval": collections.defaultdict(list)}

    def __getattr__(self, name):
        return getattr(self.args, name)

    def metric(self, *names):
        return sum(sum(self._metrics["eval"][name]) for name in names)


def random_logprobs(seed=1):
    return -3 * torch.rand(6, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def model_giving(logprobs):
    zeros = torch.zeros_like(logprobs)
    return lambda **_: SimpleNamespace(log_probs=logprobs, entropy=zeros, mean_logits=zeros, is_top1=zeros.bool())


def pairs(logprobs, mask):
    names = ("chosen", "rejected", "chosen_lengths", "rejected_lengths")
    return dict(zip(names, (*(logprobs * mask).sum(1).chunk(2), *mask.sum(1).chunk(2)), strict=True))


SHAPES = {"sapo_temperature_pos": 0.7, "sapo_temperature_neg": 2.0, "vespo_k_pos": 1.5, "vespo_k_neg": 2.5}
SHAPES |= {"vespo_lambda_pos": 0.5, "vespo_lambda_neg": 0.25}
SETTINGS = {
    "defaults": {},
    "on-policy": {"old": False, "beta": 0.04},
    "by-sequence": {"importance_sampling_level": "sequence", "beta": 0.1, "inference": "sequence_truncate"},
    "bounds": {"epsilon": 0.1, "epsilon_high": 0.6, "delta": 2.0, "inference": "token_truncate", **SHAPES},
    "uncorrected": {"beta": 0.1, "use_bias_correction_kl": False, "inference": "token_mask", "by_token": True},
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("kind", policy.KINDS)
def test_policy_loss(kind, setting):
    options = {"max_completion_length": 12, **SETTINGS[setting]}
    off_policy, inference, by_token = options.pop("old", True), options.pop("inference", ""), options.pop("by_token", 0)
    if kind == "vespo":  # which TRL allows only a ratio a token
        inference = inference.replace("sequence", "token")
    logprobs = random_logprobs().requires_grad_()
    rollout = Rollout(logprobs)
    advantages = rollout.advantages[:, None] * torch.arange(9).cos() if by_token else rollout.advantages
    old, log_ratio = rollout.old if off_policy else None, rollout.log_inference_ratio

    trainer = Trainer(trl.GRPOConfig, loss_type=kind, vllm_importance_sampling_clip_max=1.3, **options)
    trainer.epsilon_low, trainer.epsilon_high = trainer.epsilon, trainer.args.epsilon_high or trainer.epsilon
    trainer.use_vllm, trainer.vllm_importance_sampling_mode = bool(inference), inference
    trainer.get_gamma_weights = trl.GRPOTrainer.get_gamma_weights
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (logprobs, torch.zeros(6, 9), None)
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), rollout.mask)
    inputs |= {"advantages": advantages, "old_per_token_logps": old, "ref_per_token_logps": rollout.ref}
    inputs |= {"num_items_in_batch": torch.tensor(50), "sampling_per_token_logps": rollout.old - log_ratio}
    expected = trl.GRPOTrainer._compute_loss(trainer, None, inputs)

    ratio = ((log_ratio * rollout.mask).sum(1) if inference.startswith("sequence") else log_ratio).exp()
    ratio = ratio.clamp(max=1.3) if inference.endswith("truncate") else ratio * (ratio <= 1.3)
    found = losses.policy_loss(
        logprobs, advantages, rollout.mask, kind=kind, old_logprobs=old, ref_logprobs=rollout.ref,
        inference_ratio=ratio if inference else None, num_items_in_batch=50, **options,
    )  # fmt: skip
    found, expected = [found.loss, found.kl, found.clip_fraction], [expected, trainer.metric("kl")]
    expected.append(trainer.metric("clip_ratio/region_mean", "cispo_clip_ratio"))
    assert bool(expected[2]) == (off_policy and kind not in ("sapo", "vespo")) or setting == "by-sequence"
    # TRL reports no KL at beta = 0. By sequence, it counts the clipped sequences and not their tokens.
    shared = [0, *[1] * ("beta" in options), *[2] * (setting != "by-sequence")]
    assert_agree([found[i] for i in shared], [expected[i] for i in shared], [logprobs])


SMOOTHING = {"exo_pair": {"label_smoothing": 0.01}, "robust": {"label_smoothing": 0.2}}
DPO = [({"kind": kind, **SMOOTHING.get(kind, {})}, [kind]) for kind in preference.KINDS]
DPO += [({"kind": "discopop", "discopop_tau": 0.5}, ["discopop"]), ({"average": True}, ["sigmoid_norm"])]
DPO += [({"nll_weight": 0.3}, ["sigmoid", "sft"])]


@pytest.mark.parametrize("beta", [{}, {"beta": 0.7}], ids=ids)
@pytest.mark.parametrize(("options", "loss_types"), DPO, ids=[ids(options) for options, _ in DPO])
def test_dpo_loss(options, loss_types, beta):
    logprobs = random_logprobs().requires_grad_()
    mask = Rollout(logprobs).mask
    ref_chosen, ref_rejected = (random_logprobs(4) * mask).sum(1).chunk(2)
    found = losses.dpo_loss(**pairs(logprobs, mask), ref_chosen=ref_chosen, ref_rejected=ref_rejected, **options | beta)

    shared = {name: options[name] for name in ("label_smoothing", "discopop_tau") if name in options}
    trainer = Trainer(trl.DPOConfig, **shared, **beta)
    trainer.loss_types, trainer.loss_weights = loss_types, [1.0, 0.3][: len(loss_types)]
    inputs = dict.fromkeys(("input_ids", "completion_mask"), torch.nn.functional.pad(mask, (1, 0)))
    inputs |= {"ref_chosen_logps": ref_chosen, "ref_rejected_logps": ref_rejected}
    expected = trl.DPOTrainer._compute_loss(trainer, model_giving(logprobs * mask), inputs, False)
    names = () if "average" in options else ("rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected")
    metrics = [x.mean() for x in found[1 : 1 + len(names)]]
    assert_agree([found.loss, *metrics], [expected, *map(trainer.metric, names)], [logprobs])


@pytest.mark.parametrize("kind", ["kto", "apo_zero_unpaired"])
@pytest.mark.parametrize("options", [{}, {"beta": 0.5, "desirable_weight": 0.7, "undesirable_weight": 1.6}], ids=ids)
def test_kto_loss(kind, options):
    logprobs, labels = random_logprobs().requires_grad_(), torch.tensor([1, 0, 0, 1, 1, 1]).bool()
    ref, kl = random_logprobs(2).sum(1), 0.8 if kind == "kto" else 0.0
    found = losses.kto_loss(logprobs.sum(1), ref, labels, kl=kl, **options)

    trainer = Trainer(trl.KTOConfig, loss_type=kind, **options)
    trainer.calculate_KL, trainer._compute_kl_logps = kind == "kto", lambda *_: ref + kl
    inputs = dict.fromkeys(("input_ids", "completion_mask"), torch.ones(6, 10, dtype=torch.long))
    inputs |= {"label": labels, "ref_logps": ref, "ref_KL_logps": ref}
    expected = trl.KTOTrainer._compute_loss(trainer, model_giving(logprobs), inputs, False)
    metrics = [found.rewards[labels].mean(), found.rewards[~labels].mean(), found.logprobs[labels].mean()]
    names = ("rewards/chosen", "rewards/rejected", "logps/chosen")
    assert_agree([found.loss, *metrics], [expected, *map(trainer.metric, names)], [logprobs])


def from_logits(trainer_class, trainer, formula):
    """These trainers start from logits. With no prompt, ORPO's cross entropy covers the same tokens as its odds."""
    draw = torch.Generator().manual_seed(0)
    logits = torch.randn(6, 10, 20, generator=draw, dtype=torch.float64).requires_grad_()
    tokens = torch.randint(20, (6, 10), generator=draw)
    mask = torch.nn.functional.pad(Rollout(random_logprobs()).mask, (1, 0), value=1)
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    batch = {
        f"{side}_{name}": x.chunk(2)[i] for i, side in enumerate(("chosen", "rejected")) for name, x in batch.items()
    }
    for name in ("concatenated_forward", formula):
        setattr(trainer, name, functools.partial(getattr(trainer_class, name), trainer))
    trainer.concatenated_inputs, trainer.get_batch_logps = (
        trainer_class.concatenated_inputs,
        trainer_class.get_batch_logps,
    )
    loss, metrics = trainer_class.get_batch_loss_metrics(
        trainer, lambda *_, **__: SimpleNamespace(logits=logits), batch
    )
    logprobs = logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    return logits, pairs(logprobs, mask[:, 1:]), loss, metrics


METRICS = ("rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected", "nll_loss")


@pytest.mark.parametrize("options", [{}, {"beta": 0.6}], ids=ids)
def test_orpo_loss(options):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    logits, given, loss, metrics = from_logits(ORPOTrainer, Trainer(ORPOConfig, **options), "odds_ratio_loss")
    expected = [loss, *(metrics[name] for name in (*METRICS, "log_odds_ratio", "log_odds_chosen"))]
    assert_agree([x.mean() for x in losses.orpo_loss(**given, **options)], expected, [logits])


@pytest.mark.parametrize(
    ("loss", "options", "theirs"),
    [
        ("cpo", {}, {}),
        ("cpo", {"beta": 0.6, "label_smoothing": 0.1, "nll_weight": 0.4}, {"cpo_alpha": 0.4}),
        ("simpo", {"nll_weight": 1.0}, {"loss_type": "simpo"}),
        ("simpo", {"beta": 2.0, "label_smoothing": 0.1, "gamma": 1.2}, {"loss_type": "simpo", "simpo_gamma": 1.2}),
    ],
)
def test_cpo_and_simpo_losses(loss, options, theirs):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    shared = {name: options[name] for name in ("beta", "label_smoothing") if name in options}
    with_nll = "gamma" not in options
    trainer = Trainer(CPOConfig, **shared, **theirs, **({} if with_nll else {"cpo_alpha": 0.0}))
    logits, given, expected, metrics = from_logits(CPOTrainer, trainer, "cpo_loss")
    found = [x.mean() for x in getattr(losses, f"{loss}_loss")(**given, **options)]
    assert_agree(found[: 5 + with_nll], [expected, *(metrics[name] for name in METRICS[: 4 + with_nll])], [logits])


@pytest.mark.parametrize("add_tail", [True, False])
@pytest.mark.parametrize(
    ("options", "beta"),
    [({"kind": "forward_kl"}, 0.0), ({"kind": "reverse_kl"}, 1.0), ({}, 0.5), *(({"beta": b}, b) for b in (0, 0.2, 1))],
)
def test_top_k_divergence(options, beta, add_tail):
    from trl.experimental.sdpo.loss_utils import compute_topk_self_distillation_loss

    student, teacher = 2 * torch.randn(2, 3, 4, 20, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    student.requires_grad_()
    expected = compute_topk_self_distillation_loss(
        student, teacher, distillation_topk=5, distillation_alpha=beta, distillation_add_tail=add_tail
    )
    logprobs, token_ids = student.log_softmax(-1).topk(5)
    given = (logprobs, teacher.log_softmax(-1).gather(-1, token_ids), token_ids)
    found = [
        losses.top_k_divergence(*given, add_tail=add_tail, reduction=r, **options) for r in ("mean", "sum", "none")
    ]
    assert_agree(found, [expected.mean(), expected.sum(), expected], [student])
