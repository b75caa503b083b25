"""Attention that runs its own code keeps the batch's layout, and the layers' matmuls drop the padding all the same."""

import functools
import gc
import pickle
import weakref
from unittest import mock

import peft
import pytest
import torch
from patching.compare import gradients, patched_copy, step
from patching.emulated_graphs import graphs_on
from patching.ragged import LENGTHS, assert_alike_over_batches, assert_steps_alike, padded
from sweep.ragged import Rows
from tiny_models import tiny_batch, tiny_model
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import tigon
from tigon.patching.batch import calls, graphs
from tigon.patching.batch.bounds import Padding
from tigon.patching.batch.masked_scores import OWN_MASK, Flow, Role
from tigon.patching.batch.tokenwise import MIXES, meta
from tigon.patching.guards import Unrecognised
from tigon.patching.variants import state_of
from tigon.runtime.device import force_limits

pytestmark = [pytest.mark.usefixtures("pytorch_path"), pytest.mark.filterwarnings("ignore:Tigon builds")]
REAL, ALL = sum(LENGTHS), len(LENGTHS) * max(LENGTHS)
BERT = {"is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def is_unpadded(model):
    return bool(tigon.explain(model).fused["unpad"])


def why_not(model):
    assert not is_unpadded(model)
    return tigon.explain(model).skipped[model.base_model_prefix].removeprefix("its padding is kept, because ")


def most_rows(model, batch):
    """Of any matmul with a layer's weight."""
    with Rows([x for name, x in model.named_parameters() if any(map(str.isdigit, name.split(".")))]) as seen:
        model(**batch)
    return seen.most


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


MODELS = {
    "ALiBi": lambda: tiny_model("bloom"),
    "a mask that is true where it hides": lambda: tiny_model("mpt"),
    "a window of its own": lambda: tiny_model("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=4),
    "a pooler and a pair of caches": lambda: tiny_model("big_bird", attention_type="original_full", **BERT),
    "checkpointing": lambda: checkpointed(tiny_model("bloom"), False),
    "reentrant checkpointing": lambda: checkpointed(tiny_model("megatron-bert", **BERT), True),
    "LoRA": lambda: with_lora(tiny_model("bloom")),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_alike(name):
    patched = patched_copy(plain := MODELS[name]())
    for side in ("right", "left", "holes"):
        assert_steps_alike(patched, plain, padded(side))
        assert is_unpadded(patched)
    assert (most_rows(patched, padded()), most_rows(plain, padded())) == (REAL, ALL)


def test_a_mask_that_is_made_of_the_values():
    patched = patched_copy(plain := tiny_model("doge"))
    assert_alike_over_batches(patched, plain, "holes", None)  # the gradient of its `A` is two numbers
    assert most_rows(patched, padded()) == REAL


def test_under_autocast_and_with_a_count_that_is_rounded_up():
    patched = patched_copy(plain := tiny_model("bloom"))
    assert_steps_alike(patched, plain, padded("left", (300, 150, 71)), torch.bfloat16)
    assert is_unpadded(patched)


def test_attention_dropout_draws_the_plain_models_masks():
    def seeded(model):
        torch.manual_seed(0)
        return step(model, **padded("left"))

    patched = patched_copy(plain := tiny_model("gpt2", attn_pdrop=0.5, resid_pdrop=0.0))
    torch.testing.assert_close(seeded(patched), seeded(plain))
    assert is_unpadded(patched) and most_rows(patched, padded()) == REAL


def test_a_checkpoint_drops_its_own_batchs_padding():
    def both(model):
        (model(**padded()).loss + model(**padded("left", (13, 2, 4), seed=1)).loss).backward()
        return gradients(model)

    plain = checkpointed(tiny_model("bloom"), False)
    torch.testing.assert_close(both(patched_copy(plain)), both(plain))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_no_parts_input(reentrant, monkeypatch):
    def noted(*args):
        rows.append(weakref.ref(row := drop(*args)))
        return row

    patched, drop, rows = patched_copy(checkpointed(tiny_model("bloom"), reentrant)), Padding.drop, []
    monkeypatch.setattr(Padding, "drop", noted)
    gc.disable()
    try:
        loss = patched(**padded()).loss
        assert rows and not any(row() is not None for row in rows)
        loss.backward()
        del loss
        assert not any(row() is not None for row in rows)
    finally:
        gc.enable()


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_call_that_fails_within_a_layer_keeps_nothing(error, monkeypatch):
    def failing(*args):
        rows.append(weakref.ref(row := drop(*args)))
        if len(rows) > 1:
            raise error
        return row

    patched, drop, rows = patched_copy(checkpointed(tiny_model("bloom"), False)), Padding.drop, []
    monkeypatch.setattr(Padding, "drop", failing)
    with pytest.raises(error):
        patched(**padded())
    gc.collect()
    assert not any(row() is not None for row in rows)


def test_a_selective_checkpoints_passes_call_the_same_operators():
    def policy(context, operator, *args, **kwargs):
        seen.append(operator)
        return CheckpointPolicy.PREFER_RECOMPUTE

    model, seen = tiny_model("bloom"), []
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    (patched := patched_copy(model))(**padded())
    assert is_unpadded(patched) and seen[: len(seen) // 2] == seen[len(seen) // 2 :]  # as two layers do


def test_a_checkpoint_within_a_layer_shares_no_input_with_what_is_outside(monkeypatch):
    def forward(self, x, alibi, attention_mask, **_):
        attend = functools.partial(self.self_attention, alibi=alibi, attention_mask=attention_mask)
        return checkpoint(attend, x, self.mlp(x, x), use_reentrant=False)

    plain = tiny_model("bloom")
    monkeypatch.setattr(type(plain.transformer.h[0]), "forward", forward)
    assert_steps_alike(patched := patched_copy(plain), plain, padded())
    assert is_unpadded(patched)


@pytest.mark.parametrize("inner", ["attn", "mlp"])
def test_nested_checkpoints_free_a_graph_that_was_retained(inner, monkeypatch):
    def forward(self, x, cache, mask, *_, **__):
        branches = {"attn": lambda y: self.attn(y, attention_mask=mask)[0], "mlp": self.mlp}
        for (name, branch), norm in zip(branches.items(), (self.ln_1, self.ln_2), strict=True):
            x = x + (checkpoint(branch, norm(x), use_reentrant=False) if name == inner else branch(norm(x)))
        return x

    def noted(*args):
        rows.append(weakref.ref(row := drop(*args)))
        return row

    def retained(model):
        torch.manual_seed(0)
        model(**padded()).loss.backward(retain_graph=True)
        return gradients(model)

    plain, drop, rows = checkpointed(tiny_model("gpt2", attn_pdrop=0.5, resid_pdrop=0.0), False), Padding.drop, []
    monkeypatch.setattr(type(plain.transformer.h[0]), "forward", forward)
    monkeypatch.setattr(Padding, "drop", noted)
    torch.testing.assert_close(retained(patched := patched_copy(plain)), retained(plain))
    gc.collect()
    assert is_unpadded(patched) and rows and not any(row() is not None for row in rows)


def test_projections_of_one_input_share_its_real_tokens():
    with mock.patch.object(Padding, "drop", autospec=True, side_effect=Padding.drop) as drop:
        patched_copy(tiny_model(attention_dropout=0.5))(**padded())
    inputs = [id(call.args[1]) for call in drop.call_args_list]
    assert len(inputs) > 2 and len(set(inputs)) == len(inputs)


def test_a_pad_that_sees_no_key_makes_no_nan_in_fp16():
    """There, a score below -16 and the mask add up to -inf. The plain model's pads have scores near 0."""
    plain, batch = tiny_model("gpt2", n_layer=1, attn_implementation="eager", resid_pdrop=0.0), padded("left")
    batch["input_ids"] *= batch["attention_mask"]
    with torch.no_grad():
        block, embedding = plain.transformer.h[0], plain.transformer.wte.weight
        embedding[0, 0], embedding[1:, 0] = 0, 4
        block.attn.c_attn.weight[:, :64], block.attn.c_attn.bias[:32], block.attn.c_attn.bias[32:64] = 0, 0, 2
        block.attn.c_attn.weight[0, :32] = -0.8
    for model in (plain.half(), patched := patched_copy(plain)):
        assert all(x.isfinite().all() for x in step(model, **batch).values())
    assert is_unpadded(patched)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_router_logits_get_their_padding_back(is_sharded, monkeypatch):
    def seeded(model):
        torch.manual_seed(0)
        return step(model, **padded("left"))

    monkeypatch.setattr(calls, "may_communicate", lambda _: is_sharded)
    patched = patched_copy(plain := tiny_model("qwen3_moe", attention_dropout=0.5))
    for _ in range(2):  # a sharded model's first call only watches
        torch.testing.assert_close(seeded(patched), seeded(plain))
    assert is_unpadded(patched)


@pytest.mark.parametrize("rows", [1, 40])
def test_a_branch_on_the_rows_keeps_the_padding(rows, monkeypatch):
    def branching(self, x, *args, attention_mask, **kwargs):
        return forward(self, x, *args, attention_mask=None if is_taken(len(x)) else attention_mask, **kwargs)

    def is_taken(count):
        return count == 1 if rows == 1 else count >= rows

    plain, batch = tiny_model("bloom"), padded("left", (13, *[5] * rows))
    forward = (cls := type(plain.transformer.h[0].self_attention)).forward
    monkeypatch.setattr(cls, "forward", branching)
    assert_steps_alike(patched := patched_copy(plain), plain, {name: x[1:] for name, x in batch.items()})
    assert "another path" in why_not(patched)


def test_one_row_drops_its_padding():
    patched, batch = patched_copy(plain := tiny_model("bloom")), {name: x[1:2] for name, x in padded("left").items()}
    assert_steps_alike(patched, plain, batch)
    assert most_rows(patched, batch) == LENGTHS[1]


def test_cross_attention_takes_all_of_the_encoders_states():
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 48, "dropout": 0.0}
    patched = patched_copy(plain := tiny_model("trocr", **sizes))
    for length in (max(LENGTHS), 6):
        states = torch.randn(len(LENGTHS), length, 32, generator=torch.Generator().manual_seed(0))
        batch = padded("left") | {"encoder_hidden_states": states, "use_cache": False}
        torch.testing.assert_close(step(patched, **batch), step(plain, **batch))


def test_new_shapes_need_no_new_probe():
    patched, recordings = patched_copy(tiny_model("bloom")), []
    for lengths in (LENGTHS, (20, 3), (9, 2, 2, 4)):
        patched(**padded(lengths=lengths))
        recordings.append(state_of(patched.transformer.h[0], "tokenwise").recordings)
    assert is_unpadded(patched) and len(set(recordings)) == 1


def test_the_cache_has_zeros_at_the_padding():
    patched, batch = patched_copy(plain := tiny_model("mpt", use_cache=True)), padded("left")
    ours, theirs = (model(**batch).past_key_values.layers[1] for model in (patched, plain))
    assert is_unpadded(patched)
    torch.testing.assert_close(ours.values, theirs.values * batch["attention_mask"][:, None, :, None])


def test_unpad_true_gives_zeros():
    plain, batch = tiny_model("xglm", ffn_dim=48).model.eval(), padded() | {"output_hidden_states": True}
    del batch["labels"]
    patched = patched_copy(plain, unpad=True)
    ours, theirs = (model(**batch).hidden_states for model in (patched, plain))
    assert is_unpadded(patched)
    torch.testing.assert_close(ours, tuple(x * batch["attention_mask"][..., None] for x in theirs))


def test_attention_weights_and_a_hook_see_the_padding():
    def seen(model):
        weights, found = model(**padded(), output_attentions=True).attentions, []
        with model.transformer.h[1].mlp.register_forward_hook(lambda _, args, output: found.append(output)):
            model(**padded())
        return weights, found

    step(patched := patched_copy(plain := tiny_model("bloom")), **padded())
    torch.testing.assert_close(seen(patched), seen(plain))


def test_a_pooler_that_is_read_keeps_the_padding():
    def pooled(model):
        found = []
        model.bert.activation.register_forward_hook(lambda _, args, output: found.append(output))
        model(**padded("left"))
        return found[-1]

    plain = MODELS["a pooler and a pair of caches"]()
    torch.testing.assert_close(pooled(patched := patched_copy(plain)), pooled(plain))
    assert not is_unpadded(patched)


def test_little_padding_is_kept():
    step(patched := patched_copy(tiny_model("bloom")), **padded(lengths=(13, 12, 11)))
    assert why_not(patched) == "it is too little to pay for the copies around each projection"


def test_attention_dropout_is_not_blamed_for_what_else_keeps_the_padding():
    patched = patched_copy(tiny_model("gpt2", attn_pdrop=0.5))
    step(patched, **padded(lengths=(13, 12, 11)))
    assert why_not(patched).startswith("it is too little to pay for the copies around each projection")
    patched.transformer.h[1].register_forward_hook(lambda *_: None)
    step(patched, **padded())
    assert why_not(patched).startswith("h.1 has a hook")


def test_a_length_past_a_branch_keeps_the_padding():
    patched = patched_copy(plain := tiny_model("doge", keep_window_size=20))
    for lengths in ((20, 5), (21, 5)):
        torch.testing.assert_close(*[step(model, **padded("left", lengths)) for model in (patched, plain)])
        assert is_unpadded(patched) == (lengths[0] == 20)


@pytest.mark.parametrize("change", ["mask", "child"])
def test_a_layer_that_comes_to_read_the_padding(change, monkeypatch):
    class Shift(nn.Module):
        def forward(self, x):
            return x.roll(1, 1)

    step(patched := patched_copy(plain := tiny_model("bloom")), **padded())
    if change == "mask":
        cls = type(plain.transformer.h[0].self_attention)
        forward = cls.forward
        monkeypatch.setattr(cls, "forward", lambda *args, **given: forward(*args, **given | {"attention_mask": None}))
    else:
        for model in (plain, patched):
            model.transformer.h[1].mlp.gelu_impl = Shift()
    assert_steps_alike(patched, plain, padded("left"))
    assert "mixes tokens" in why_not(patched)


def test_it_must_spare_enough_work():
    plain = tiny_model("bloom")
    spared = (ALL - REAL) * sum(x.numel() for x in plain.transformer.h[0].parameters())
    for least, rows in ((spared, REAL), (spared + 1, ALL)):
        with force_limits(worth_unpadding=least):
            assert most_rows(patched_copy(plain), padded()) == rows


def test_a_pickle_drops_padding_too():
    step(patched := patched_copy(tiny_model("bloom")), **padded())
    assert most_rows(pickle.loads(pickle.dumps(patched)), padded()) == REAL


@pytest.mark.parametrize("family", ["bloom", "doge"])
def test_graphs_step_aside(family):
    patched = patched_copy(plain := tiny_model(family), graphs=True)
    with graphs_on(torch.device("cpu")):
        for batch in (tiny_batch(), padded()):
            for _ in range(graphs.RECURRENCES + 1):
                torch.testing.assert_close(step(patched, **batch), step(plain, **batch))
            assert not tigon.explain(patched).fused["graphs"]
    assert is_unpadded(patched)


def test_a_layer_that_is_not_replayed_gets_no_mask_that_the_plain_one_would_not():
    patched, masks = patched_copy(tiny_model(), graphs=True), []
    patched.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    with graphs_on(torch.device("cpu")):
        for _ in range(graphs.RECURRENCES + 1):
            step(patched)
    assert masks and all(mask is None for mask in masks)


def scores(x):
    return x @ x.mT


def shifted_through_a_buffer(x, mask):
    buffer = x.new_zeros(len(x), 1, x.shape[2] + 1, 6)
    earlier = buffer[:, :, :-1]
    buffer[:, :, 1:] = x
    return earlier


LEAST = torch.finfo(torch.float32).min
PROOFS = {
    None: [
        lambda x, mask: (scores(x).tanh() + torch.arange(x.shape[2], device="meta") + mask).softmax(-1) @ x,
        lambda x, mask: nn.functional.dropout(scores(x).masked_fill(mask != 0, LEAST).softmax(-1)) @ x,
        lambda x, mask: nn.functional.scaled_dot_product_attention(x, x, x, mask),
    ],
    MIXES: [
        lambda x, mask: scores(x).softmax(-1) @ x,
        lambda x, mask: (scores(x) + mask).tanh().softmax(-1) @ x,
        lambda x, mask: (scores(x) + mask).softmax(-2) @ x,
        lambda x, mask: (scores(x) + mask).softmax(-1).mT @ x,
        lambda x, mask: ((scores(x) + mask).softmax(-1) + 1) @ x,
        lambda x, mask: (scores(x) + mask).softmax(-1).add_(1) @ x,
        lambda x, mask: (scores(x) + mask).maximum(x.new_full((), -5.0)).softmax(-1) @ x,
        lambda x, mask: (scores(x) / scores(x).amax(-1, keepdim=True) + mask).softmax(-1) @ x,
        lambda x, mask: (scores(x) + mask).softmax(-1) @ x.flip(0),
        lambda x, mask: x.new_ones(x.shape[2], x.shape[2]) @ x,
        lambda x, mask: x @ (x.mT @ x),
        shifted_through_a_buffer,
    ],
    OWN_MASK: [
        lambda x, mask: (scores(x) + mask.mT).softmax(-1) @ x,
        lambda x, mask: (scores(x) + mask[:1]).softmax(-1) @ x,
        lambda x, mask: scores(x).add(mask, alpha=0).softmax(-1) @ x,
        lambda x, mask: scores(x).masked_fill(mask != 0, -5.0).softmax(-1) @ x,
        lambda x, mask: mask.add_(scores(x)).softmax(-1) @ x,
    ],
}


@pytest.mark.parametrize(("reason", "code"), [(reason, code) for reason, each in PROOFS.items() for code in each])
def test_the_proof_that_no_pad_reaches_a_token(reason, code):
    flow = Flow(7, 11, proves=True)
    x = flow.given(meta((7, 1, 11, 6), torch.float32), Role.TOKENS)
    mask = flow.given(meta((7, 1, 11, 11), torch.float32), Role.ADDS)
    if reason is None:
        with flow:
            assert flow.role(code(x, mask)) is Role.TOKENS
    else:
        with pytest.raises(Unrecognised, match=reason), flow:
            code(x, mask)
