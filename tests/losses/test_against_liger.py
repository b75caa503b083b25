"""Values, metrics and gradients against Liger's chunked losses, from hidden states and a head."""

import pytest
import torch
from losses.against import Rollout, assert_agree, ids

import tigon
from tigon import losses
from tigon.losses import policy, preference

liger = pytest.importorskip("liger_kernel.chunked_loss")
pytestmark = pytest.mark.usefixtures("pytorch_path")


class Batch:
    def __init__(self, temperature=1.0):
        draw = torch.Generator().manual_seed(0)

        def head():
            shapes = ((6, 9, 8), (20, 8), (20,))
            return [0.7 * torch.randn(shape, generator=draw) for shape in shapes]

        self.hidden, self.weight, self.bias = self.leaves = [x.requires_grad_() for x in head()]
        self.ref_head = dict(zip(("ref_input", "ref_weight", "ref_bias"), head(), strict=True))
        self.tokens = torch.randint(20, (6, 9), generator=draw)

        def logprobs(hidden, weight, bias):
            return tigon.linear_logprobs(hidden, weight, self.tokens, linear_bias=bias, temperature=temperature)

        self.logprobs, self.ref = logprobs(*self.leaves), logprobs(*self.ref_head.values())
        self.rollout = Rollout(self.logprobs)
        self.mask = self.rollout.mask
        self.target = self.tokens.masked_fill(self.mask == 0, -100)
        self.sums, self.ref_sums, self.lengths = ((x * self.mask).sum(1) for x in (self.logprobs, self.ref, 1))
        names = ("chosen", "rejected", "chosen_lengths", "rejected_lengths")
        self.pairs = dict(zip(names, (*self.sums.chunk(2), *self.lengths.chunk(2)), strict=True))


SHAPES = {"sapo_temperature_pos": 0.7, "sapo_temperature_neg": 2.0, "vespo_k_pos": 1.5, "vespo_k_neg": 2.5}
SHAPES |= {"vespo_lambda_pos": 0.5, "vespo_lambda_neg": 0.25}
POLICY = [
    (kind, level, inference)
    for kind in policy.KINDS
    for level, inference in (("token", None), ("token", "token"), ("token", "sequence"), ("sequence", "sequence"))
    if level == "token" or kind not in ("cispo", "sapo", "vespo")  # which Liger refuses
]


@pytest.mark.parametrize(("kind", "level", "inference"), POLICY)
def test_policy_loss(kind, level, inference):
    batch = Batch(temperature=0.8)
    rollout = batch.rollout
    # Liger's LUSPO averages per-token terms over the padding too, and its VESPO sums the padding's ratios.
    mask = torch.ones_like(batch.mask) if kind == "luspo" else batch.mask
    ratios = (rollout.log_inference_ratio * mask).exp()
    ratio = {None: None, "token": ratios, "sequence": ratios[:, :1]}[inference]
    items, old = (50, rollout.old) if inference else (None, None)
    options = {"beta": 0.1, "epsilon_high": 0.6, "max_completion_length": 12, "importance_sampling_level": level}
    options |= {"use_bias_correction_kl": inference == "sequence", **({"delta": 2.0, **SHAPES} if inference else {})}

    peer = liger.LigerFusedLinearGRPOLoss(compiled=False, loss_type=kind, epsilon_low=0.1, temperature=0.8, **options)
    loss, *metrics = peer(
        batch.hidden, batch.weight, batch.tokens, mask, rollout.advantages, batch.bias, old_per_token_logps=old,
        vllm_is_ratio=ratio, num_items_in_batch=items, **batch.ref_head,
    )  # fmt: skip
    found = losses.policy_loss(
        batch.logprobs, rollout.advantages, mask, kind=kind, epsilon=0.1, old_logprobs=old, ref_logprobs=batch.ref,
        inference_ratio=ratio, num_items_in_batch=items, bias_correction_level=level, **options,
    )  # fmt: skip
    assert_agree(found, [loss, *torch.utils._pytree.tree_leaves(metrics)], batch.leaves)


def assert_pairs_agree(found, peer, batch, **given):
    loss, (chosen, rejected, _, _, nll, *rest) = peer(batch.weight, batch.hidden, batch.target, batch.bias, **given)
    expected = [loss, *rest[:2], chosen, rejected, nll if peer.compute_nll_loss else found.nll_loss, *rest[2:]]
    assert_agree(found, expected, batch.leaves)


def renamed(options):
    """As Liger calls them."""
    names = {"kind": "loss_type", "average": "average_log_prob", "nll_weight": "alpha"}
    nll = {"compute_nll_loss": True} if "nll_weight" in options else {}
    return {"compiled": False, **nll, **{names.get(name, name): value for name, value in options.items()}}


SMOOTHING = {"exo_pair": {"label_smoothing": 0.01}, "robust": {"label_smoothing": 0.2}}


@pytest.mark.parametrize(
    "options", [{}, {"beta": 0.7, "average": True, "nll_weight": 0.3, "discopop_tau": 0.5}], ids=ids
)
@pytest.mark.parametrize("kind", [kind for kind in preference.KINDS if kind != "ipo"])  # which Liger lacks
def test_dpo_loss(kind, options):
    batch, options = Batch(), {"kind": kind, **SMOOTHING.get(kind, {}), **options}
    ref_chosen, ref_rejected = batch.ref_sums.chunk(2)
    found = losses.dpo_loss(**batch.pairs, ref_chosen=ref_chosen, ref_rejected=ref_rejected, **options)
    assert_pairs_agree(found, liger.LigerFusedLinearDPOLoss(**renamed(options)), batch, **batch.ref_head)


def test_dpo_loss_without_a_reference():
    batch, peer = Batch(), liger.LigerFusedLinearDPOLoss(compiled=False, use_ref_model=False)
    assert_pairs_agree(losses.dpo_loss(**batch.pairs, ref_chosen=None, ref_rejected=None), peer, batch)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ORPO", {}),
        ("ORPO", {"beta": 0.6}),
        ("CPO", {}),
        ("CPO", {"beta": 0.6, "label_smoothing": 0.1, "nll_weight": 0.4, "average": True}),
        ("SimPO", {"nll_weight": 1.0}),
        ("SimPO", {"beta": 2.0, "gamma": 1.2, "label_smoothing": 0.1, "nll_weight": 0.0}),
    ],
)
def test_reference_free_losses(name, options):
    batch, peer = Batch(), getattr(liger, f"LigerFusedLinear{name}Loss")(**renamed(options))
    assert_pairs_agree(getattr(losses, f"{name.lower()}_loss")(**batch.pairs, **options), peer, batch)


def test_orpo_loss_without_its_nll_term():
    batch, peer = Batch(), liger.LigerFusedLinearORPOLoss(compiled=False, compute_nll_loss=False)
    assert_pairs_agree(losses.orpo_loss(**batch.pairs, nll_weight=0.0), peer, batch)


@pytest.mark.parametrize("with_reference", [False, True])
@pytest.mark.parametrize("options", [{}, {"beta": 0.5, "average": True}], ids=ids)
def test_kto_loss(options, with_reference):
    batch, labels, kl = Batch(), torch.tensor([1, 0, 0, 1, 1, 1]).bool(), torch.tensor([0.8])
    peer = liger.LigerFusedLinearKTOLoss(use_ref_model=with_reference, **renamed(options))
    loss, (chosen, rejected, _, _, *rewards) = peer(
        batch.hidden, batch.weight, batch.target, batch.bias, labels, kl=kl, **batch.ref_head
    )
    ref = batch.ref_sums if with_reference else None
    found = losses.kto_loss(batch.sums, ref, labels, kl=kl, lengths=batch.lengths, **options)
    sums = [x[side].sum() for x in (found.logprobs, found.rewards) for side in (labels, ~labels)]
    assert_agree([found.loss, *sums], [loss, chosen, rejected, *rewards], batch.leaves)
