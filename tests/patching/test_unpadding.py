"""Padding is dropped where nothing can read it, and only there."""

import copy
import functools
import gc
import pickle
import weakref

import peft
import pytest
import torch
import transformers
from patching.compare import gradients, patched_copy, step
from patching.ragged import LENGTHS, Shapes, assert_steps_alike, packed, padded
from sweep.models import build
from tiny_models import IMAGE, IMAGE_END, IMAGE_START, PATCH_SIDE, tiny_batch, tiny_model
from torch import nn
from torch.utils.checkpoint import checkpoint

import tigon
from tigon.patching.batch.tokenwise import COUNTS, MIXES, meta, results_of
from tigon.patching.guards import Unrecognised
from tigon.patching.variants import state_of

pytestmark = [pytest.mark.usefixtures("pytorch_path"), pytest.mark.filterwarnings("ignore:Tigon builds")]
REAL, ALL = sum(LENGTHS), len(LENGTHS) * max(LENGTHS)
MLP = 48  # the width of a tiny model's


class Calling(nn.Module):
    """Code before the layers that is the model's own, and no hook."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def is_unpadded(model):
    return bool(tigon.explain(model).fused["unpad"])


def why_not(model):
    report = tigon.explain(model)
    assert not report.fused["unpad"]
    return report.skipped["model"].removeprefix("its padding is kept, because ")


def test_the_layers_compute_only_real_tokens():
    def mlp_rows(model):
        with Shapes() as shapes:
            model(**padded()).loss.backward()
        return {shape[-2] if len(shape) == 2 else shape[0] * shape[1] for shape in shapes.seen if shape[-1:] == (MLP,)}

    assert ALL in mlp_rows(plain := tiny_model())
    assert REAL in (rows := mlp_rows(patched_copy(plain))) and ALL not in rows


@pytest.mark.parametrize("unpad", [None, False])
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])
def test_many_tokens_are_rounded_up_to_a_count_that_recurs(family, unpad):
    plain, batch = tiny_model(family), padded("left", lengths=(300, 150, 71))
    assert_steps_alike(patched := patched_copy(plain, unpad=unpad), plain, batch)
    with Shapes() as shapes:
        patched(**batch)
    assert (528, 2, 16) in shapes.seen and not any(521 in shape[:2] and shape[-1] == MLP for shape in shapes.seen)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_layer_is_probed_once_in_a_run(family):
    """TRL's online trainers enable checkpointing anew after each generation."""
    model, recordings = patched_copy(tiny_model(family), offload=True), []
    for _ in range(3):
        model.gradient_checkpointing_enable()
        step(model, **padded())
        recordings.append([state_of(layer, "tokenwise").recordings for layer in model.model.layers])
    assert is_unpadded(model) and recordings[0] == recordings[2]


collections_so_far = 0


def test_the_garbage_collectors_callbacks_are_not_taken_for_a_layers_code():
    def count(*_):
        global collections_so_far
        collections_so_far += 1

    model, thresholds = patched_copy(tiny_model(rms_norm_eps=3e-6)), gc.get_threshold()  # so no probe is known
    gc.callbacks.append(count), gc.set_threshold(50)
    try:
        step(model, **padded())
    finally:
        gc.callbacks.remove(count), gc.set_threshold(*thresholds)
    assert collections_so_far and is_unpadded(model)


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def checkpointed(reentrant):
    def prepare(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    return prepare


NO_DROPOUT = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
CASES = {
    "learned positions": lambda: tiny_model("gpt2", **NO_DROPOUT),
    "positions from the mask": lambda: tiny_model("opt", ffn_dim=MLP, word_embed_proj_dim=16, dropout=0.0),
    "experts and their auxiliary loss": lambda: tiny_model("qwen3_moe", router_aux_loss_coef=1.0),
    "checkpointing": lambda: checkpointed(False)(tiny_model("gemma3_text")),
    "reentrant checkpointing": lambda: checkpointed(True)(tiny_model("gemma3_text")),
    "a mask among the checkpoint's arguments": lambda: checkpointed(True)(tiny_model("gpt2", **NO_DROPOUT)),
    "LoRA": lambda: with_lora(tiny_model()),
    "a pair of caches": lambda: tiny_model(
        "roc_bert", is_decoder=True, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, use_cache=True
    ),
    "a softcap on the logits": lambda: tiny_model("gemma2", attn_logit_softcapping=None),
    # The longest row passes each threshold, and the real tokens of all rows together pass it by more.
    "dynamic rotary": lambda: tiny_model(
        max_position_embeddings=8, rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    ),
    "long rotary": lambda: tiny_model("phi3", original_max_position_embeddings=8, rope_parameters=LONG_ROPE),
    "long rotary, not reached": lambda: tiny_model(
        "phi3", original_max_position_embeddings=16, rope_parameters=LONG_ROPE
    ),
}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("case", CASES)
def test_it_trains_alike(case, side):
    plain = CASES[case]()
    assert_steps_alike(patched := patched_copy(plain), plain, padded(side))
    assert is_unpadded(patched)


def test_a_multimodal_model():
    plain, batch = tiny_model("qwen2_vl"), padded()
    batch["input_ids"].clamp_(max=IMAGE_START - 1)
    batch["input_ids"][2, 1:7] = torch.tensor([IMAGE_START, *[IMAGE] * 4, IMAGE_END])
    pixels = torch.randn(16, 6 * PATCH_SIDE**2, generator=torch.Generator().manual_seed(0))
    batch |= {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 4]])}
    batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE).int()
    assert_steps_alike(patched := patched_copy(plain), plain, batch)
    assert tigon.explain(patched).fused["unpad"] == ["model.language_model"]


def test_layers_that_share_keys():
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 4}
    sizes = {"head_dim": 16, "global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 211}
    plain = tiny_model("gemma4_text", num_kv_shared_layers=2, **layers, **sizes)
    assert_steps_alike(patched := patched_copy(plain), plain, padded() | {"use_cache": False})
    assert is_unpadded(patched)


def test_router_logits_keep_their_shape_and_the_auxiliary_loss_its_value():
    plain, batch = tiny_model("qwen3_moe"), padded()
    ours, theirs = (model(**batch) for model in (patched_copy(plain), plain))
    is_real = batch["attention_mask"].flatten().bool()
    torch.testing.assert_close(ours.aux_loss, theirs.aux_loss)
    assert ours.router_logits[0].shape == theirs.router_logits[0].shape and not ours.router_logits[0][~is_real].any()
    torch.testing.assert_close(ours.router_logits[0][is_real], theirs.router_logits[0][is_real])


@pytest.mark.parametrize("with_grad", [False, True])
def test_an_auxiliary_loss_needs_no_second_attempt(with_grad):
    patched, calls = patched_copy(plain := tiny_model("qwen3_moe")), []
    patched.model.embed_tokens = nn.Sequential(patched.model.embed_tokens, Calling(lambda x: calls.append(1) or x))
    with torch.set_grad_enabled(with_grad):
        torch.testing.assert_close(*[model(**padded(), return_dict=False)[:2] for model in (patched, plain)])
    assert len(calls) == 1 and is_unpadded(patched) == with_grad


def test_query_scaling_by_a_tokens_index_keeps_the_padding():
    settings = {"head_dim": 16, "moe_layers": [], "intermediate_size_mlp": MLP, "no_rope_layers": [1, 0]}
    plain = tiny_model("llama4_text", floor_scale=4, attn_scale=1.0, attn_temperature_tuning=False, **settings)
    assert_steps_alike(patched := patched_copy(plain), plain, padded())
    assert is_unpadded(patched)
    for model in (plain, patched):
        model.model.layers[1].self_attn.attn_temperature_tuning = True
    assert_steps_alike(patched, plain, padded())
    assert why_not(patched).startswith("layers.1 ")
    assert_steps_alike(patched := patched_copy(plain), plain, padded("left"))  # found out only at that layer
    assert why_not(patched).startswith("layers.1 ")


def test_a_first_label_after_left_padding_keeps_the_padding():
    plain, batch = tiny_model(), padded("left")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert_steps_alike(patched := patched_copy(plain), plain, batch)
    assert "predicts a label" in why_not(patched)


def test_shift_labels_say_what_is_read():
    plain, batch = tiny_model(), padded()
    shifted = batch["labels"].roll(-1, 1)
    assert_steps_alike(patched := patched_copy(plain), plain, batch | {"shift_labels": shifted})
    assert is_unpadded(patched)
    assert_steps_alike(patched, plain, batch | {"shift_labels": shifted.clamp(min=0)})
    assert "predicts a label" in why_not(patched)


@pytest.mark.parametrize(
    ("inputs", "read"),
    [
        ({"labels": None}, lambda output: output.logits),
        ({"output_hidden_states": True}, lambda output: output.hidden_states),
    ],
)
def test_what_a_call_returns_holds_the_paddings_results(inputs, read):
    patched = patched_copy(plain := tiny_model())
    step(patched, **padded())
    torch.testing.assert_close(read(patched(**padded() | inputs)), read(plain(**padded() | inputs)))
    assert why_not(patched)


@pytest.mark.parametrize("name", ["model", "model.norm", "model.layers.1", "model.layers.1.mlp.down_proj", "lm_head"])
@pytest.mark.parametrize("earlier_calls", [0, 1])
def test_a_hook_sees_the_padding_once(name, earlier_calls):
    def seen(model):
        found = []
        with model.get_submodule(name).register_forward_hook(lambda _, args, output: found.append(output[0] + 0)):
            model(**padded())
        return found

    patched = patched_copy(plain := tiny_model())
    for _ in range(earlier_calls):
        patched(**padded())
    torch.testing.assert_close(seen(patched), seen(plain))
    assert not is_unpadded(patched)
    patched(**padded())
    assert is_unpadded(patched)


class Custom(transformers.LlamaForCausalLM):
    """A model with code of its own between its layers and its loss."""

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.model(input_ids, attention_mask).last_hidden_state
        hidden, labels, extra = self.own(self, hidden, labels)
        loss = self.loss_function(self.lm_head(hidden), labels, self.config.vocab_size)
        return transformers.modeling_outputs.CausalLMOutputWithPast(loss=loss + extra)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def keeping(model, hidden, labels):
    model.kept = hidden
    return hidden, labels, 0


def keeping_logits(model, hidden, labels):
    model.kept = model.lm_head(hidden)
    return hidden, labels, 0


def scaling_in_place(model, hidden, labels):
    scaled = hidden.clone()
    scaled *= 2
    return scaled, labels, 0


def adding_to_another(model, hidden, labels):
    total = torch.ones(hidden.shape, dtype=hidden.dtype)
    total += hidden
    return total, labels, 0


BY_TOKEN = {
    "a scale": lambda model, hidden, labels: (torch.tanh(hidden) / hidden.norm(dim=-1, keepdim=True), labels, 0),
    "a mask": lambda model, hidden, labels: (hidden * (labels[..., None] != 7), labels, 0),
    "a write": scaling_in_place,
}
READING = {
    "a mean": lambda model, hidden, labels: (hidden, labels, hidden.square().mean()),
    "a shift": lambda model, hidden, labels: (hidden + hidden.roll(1, 1), labels, 0),
    "a mean over rows": lambda model, hidden, labels: (hidden - hidden.mean(0), labels, 0),
    "other labels": lambda model, hidden, labels: (hidden, labels.clamp(min=0), 0),
    "logits": lambda model, hidden, labels: (hidden, labels, model.lm_head(hidden).square().mean()),
    "an autograd.Function": lambda model, hidden, labels: (Doubled.apply(hidden), labels, 0),
    "a write to another tensor": adding_to_another,
    "an attribute": keeping,
    "logits in an attribute": keeping_logits,
}


def custom(own):
    model = tiny_model()
    model.__class__, model.own = Custom, own
    return model


@pytest.mark.parametrize("name", BY_TOKEN | READING)
def test_code_after_the_layers(name):
    plain = custom((BY_TOKEN | READING)[name])
    patched = patched_copy(plain)
    for _ in range(2):
        plain.kept = None
        assert_steps_alike(patched, plain, padded())
        assert is_unpadded(patched) == (name in BY_TOKEN)
    if name.endswith("an attribute"):
        torch.testing.assert_close(patched.kept + 0, plain.kept)


def test_a_hook_before_the_layers_runs_once():
    def with_penalty(model):
        kept = []
        with model.model.embed_tokens.register_forward_hook(lambda _, args, x: kept.append(x)):
            (model(**padded()).loss + sum(x.square().sum() for x in kept)).backward()
        return gradients(model)

    patched = patched_copy(plain := custom(READING["a mean"]))
    torch.testing.assert_close(with_penalty(patched), with_penalty(plain))


def test_a_hook_before_the_layers_keeps_the_padding_of_one_call():
    patched = patched_copy(tiny_model())
    patched.model.embed_tokens.register_forward_hook(lambda *_: None)
    for call in range(2):
        patched(**padded())
        assert is_unpadded(patched) == (call > 0)


def test_a_second_attempt_draws_what_the_plain_model_draws_and_later_calls_need_none():
    plain, calls = custom(READING["a mean"]), []
    dropout = Calling(lambda x: calls.append(1) or nn.functional.dropout(x))
    plain.model.embed_tokens = nn.Sequential(plain.model.embed_tokens, dropout)
    patched = patched_copy(plain)
    for attempts in (2, 1):
        calls.clear()
        torch.manual_seed(0)
        ours = patched(**padded()).loss
        assert len(calls) == attempts
        torch.manual_seed(0)
        torch.testing.assert_close(ours, plain(**padded()).loss)


def test_a_model_that_writes_to_its_inputs_does_so_once():
    plain = custom(READING["a mean"])
    plain.model.embed_tokens = nn.Sequential(Calling(lambda ids: ids.floor_divide_(2)), plain.model.embed_tokens)
    torch.testing.assert_close(step(patched_copy(plain), **padded()), step(plain, **padded()))


def test_running_statistics_move_once():
    plain = custom(READING["a mean"])
    plain.model.embed_tokens = nn.Sequential(plain.model.embed_tokens, nn.BatchNorm1d(max(LENGTHS)))
    patched = patched_copy(plain)
    for model in (plain, patched):
        model(**padded())
    torch.testing.assert_close(patched.state_dict(), plain.state_dict())


def test_a_loss_on_the_paddings_router_logits_keeps_the_padding(monkeypatch):
    from transformers.models.qwen3_moe import modeling_qwen3_moe as home

    monkeypatch.setattr(home, "load_balancing_loss_func", lambda logits, *_: logits[0].logsumexp(-1).square().mean())
    plain = tiny_model("qwen3_moe", router_aux_loss_coef=1.0)
    assert_steps_alike(patched := patched_copy(plain), plain, padded())
    assert "auxiliary loss" in why_not(patched)


@pytest.mark.parametrize("change", ["forward", "function", "child"])
def test_a_layer_that_comes_to_mix_tokens(change, monkeypatch):
    from transformers.models.llama import modeling_llama as home

    class Shift(nn.Module):
        def forward(self, x):
            return x.roll(1, 1)

    patched = patched_copy(plain := tiny_model())
    step(patched, **padded())
    assert is_unpadded(patched)
    if change == "forward":
        monkeypatch.setattr(home.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x).cumsum(1)))
    elif change == "function":
        monkeypatch.setattr(home, "rotate_half", lambda x: x.flip(2))
    else:
        for model in (plain, patched):
            model.model.layers[1].mlp.act_fn = Shift()
    assert_steps_alike(patched, plain, padded("left"))
    assert "mixes tokens" in why_not(patched)


def test_a_mixer_that_is_not_fused_is_not_promised_and_keeps_its_padding():
    plain = tiny_model("lfm2", layer_types=["full_attention", "conv"], conv_L_cache=5)
    report = tigon.patch(patched := copy.deepcopy(plain))
    assert not report.fused["unpad"] and "layers.1.conv.conv mixes tokens" in report.skipped["model"]
    assert_steps_alike(patched, plain, padded("left"))
    assert why_not(patched).startswith("layers.1 ")


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("read", [lambda cache: cache, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_the_cache_has_the_padded_layout_and_goes_on(family, read):
    plain, batch = tiny_model(family), padded("left")
    patched, longer = patched_copy(plain), nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
    with torch.no_grad():
        caches = [read(model(**batch).past_key_values) for model in (patched, plain)]
        assert is_unpadded(patched)
        is_real = batch["attention_mask"].bool()[:, None, :, None]
        torch.testing.assert_close(caches[0].layers[1].values, caches[1].layers[1].values * is_real)
        ours, theirs = (plain(batch["input_ids"][:, :1], longer, past_key_values=cache).logits for cache in caches)
    torch.testing.assert_close(ours, theirs)


def test_a_cache_that_is_not_read_is_not_filled_and_is_freed_with_the_output():
    patched = patched_copy(tiny_model())
    gc.disable()
    try:
        with Shapes() as shapes:
            output = patched(**padded())
        assert not any(shape[:1] == (len(LENGTHS),) and len(shape) == 4 for shape in shapes.seen)
        keys = weakref.ref(next(iter(output.past_key_values.layers._fill.__self__._cached.values()))[0])
        output.loss.backward()
        del output
        assert keys() is None
    finally:
        gc.enable()


def test_a_caches_layers_outlive_it():
    plain, batch = tiny_model(), padded()
    ours, theirs = (model(**batch).past_key_values.layers for model in (patched_copy(plain), plain))
    torch.testing.assert_close(ours[1].values, theirs[1].values * batch["attention_mask"][:, None, :, None])


@pytest.mark.parametrize("index", [0, 1])
def test_a_model_may_ask_whether_a_layers_cache_is_still_empty(index):
    class Asking(transformers.LlamaModel):
        def forward(self, input_ids, attention_mask, **_):
            hidden, cache = self.embed_tokens(input_ids), transformers.DynamicCache(config=self.config)
            tables = self.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
            mask = transformers.masking_utils.create_causal_mask(
                self.config, hidden, attention_mask, past_key_values=None
            )
            hidden = self.layers[0](hidden, attention_mask=mask, position_embeddings=tables, past_key_values=cache)
            if len(cache.layers) == 2 and not cache.layers[index].is_initialized:
                hidden = self.layers[1](hidden, attention_mask=mask, position_embeddings=tables, past_key_values=cache)
            return transformers.modeling_outputs.BaseModelOutputWithPast(self.norm(hidden))

    (plain := tiny_model()).model.__class__ = Asking
    assert_steps_alike(patched := patched_copy(plain), plain, padded())
    assert is_unpadded(patched) == (index == 1)


@pytest.mark.parametrize("positions", [None, torch.arange(ALL).view(len(LENGTHS), -1) * 100])
def test_a_scale_for_each_token_that_spans_the_heads(positions):
    if "beam" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no beam")
    (plain := build("beam")[0]).set_experts_implementation("eager")  # the default does not take float64
    batch = padded("left") | {"position_ids": positions}
    assert_steps_alike(patched := patched_copy(plain), plain, batch)
    assert is_unpadded(patched)


class Backbone(transformers.LlamaModel):
    """It has code of its own around its layers."""

    def forward(self, input_ids, attention_mask=None, position_ids=None, **_):
        hidden = self.embed_tokens(input_ids)
        positions = torch.arange(hidden.shape[1])[None] if position_ids is None else position_ids
        tables = self.rotary_emb(hidden, positions)

        def masked():
            return transformers.masking_utils.create_causal_mask(
                self.config, hidden, attention_mask, past_key_values=None, position_ids=positions
            )

        def layers(hidden, mask):
            for layer in self.layers:
                hidden = layer(hidden, attention_mask=mask, position_embeddings=tables)
            return self.norm(hidden)

        return transformers.modeling_outputs.BaseModelOutputWithPast(self.own(layers, hidden, masked))


def with_backbone(own):
    model = tiny_model()
    model.model.__class__, model.model.own = Backbone, own
    return model


@pytest.mark.parametrize("batch", [padded, packed])
def test_a_mask_that_the_model_writes_to(batch):
    def with_open_prefix(layers, hidden, masked):
        (mask := masked())[:, :, :3, :3].fill_(True)
        return layers(hidden, mask)

    patched = patched_copy(plain := with_backbone(with_open_prefix))
    assert_steps_alike(patched, plain, batch())
    with torch.inference_mode():
        torch.testing.assert_close(patched(**batch()).loss, plain(**batch()).loss)


class Checkpointing(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels, **inputs):
        def backbone(embedded):
            return self.model(inputs_embeds=embedded, **inputs | {"use_cache": False})[0]

        logits = self.lm_head(self.own(backbone, self.model.embed_tokens(input_ids)))
        loss = self.loss_function(logits, labels, self.config.vocab_size)
        return transformers.modeling_outputs.CausalLMOutputWithPast(loss=loss)


@pytest.mark.parametrize("batch", [padded, packed])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("around", ["backbone", "layers", "mask and layers"])
def test_a_checkpoint_of_the_models_own(around, reentrant, batch):
    run = functools.partial(checkpoint, use_reentrant=reentrant)
    if around == "backbone":
        plain = tiny_model()
        plain.__class__, plain.own = Checkpointing, run
    elif around == "layers":
        plain = with_backbone(lambda layers, x, masked: run(functools.partial(layers, mask=masked()), x))
    else:
        plain = with_backbone(lambda layers, x, masked: run(lambda x: layers(x, masked()), x))
    torch.testing.assert_close(step(patched_copy(plain), **batch()), step(plain, **batch()))


def test_a_checkpoint_around_a_call_that_reads_its_padding():
    def trained(model):
        checkpoint(lambda: model(**padded()).loss, use_reentrant=False).backward()
        return gradients(model)

    plain = custom(READING["a mean"])
    plain.config.use_cache = False
    torch.testing.assert_close(trained(patched_copy(plain)), trained(plain))


@pytest.mark.parametrize("batch", [padded, packed])
def test_hooks_on_saved_tensors_copy_a_mask_among_the_checkpoints_arguments(batch):
    patched = patched_copy(plain := checkpointed(False)(tiny_model("gpt2", **NO_DROPOUT)))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        torch.testing.assert_close(step(patched, **batch()), step(plain, **batch()))


def test_a_layer_that_is_removed_is_freed():
    step(patched := patched_copy(tiny_model(num_hidden_layers=3)), **padded())
    layers = [weakref.ref(layer) for layer in patched.model.layers[:2]]
    del patched.model.layers[:2]
    gc.collect()
    assert not any(layer() for layer in layers)


def test_two_forwards_before_a_backward():
    def both(model):
        model.gradient_checkpointing_enable()
        (model(**padded()).loss + model(**padded("left", (4, 9), seed=1)).loss).backward()
        return gradients(model)

    plain = tiny_model()
    torch.testing.assert_close(both(patched_copy(plain)), both(plain))


ANY_CALL = {
    "a backbone": lambda: tiny_model().model,
    "an encoder": lambda: transformers.BertModel(
        transformers.BertConfig(vocab_size=211, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
    ).eval(),
}


@pytest.mark.parametrize("name", ANY_CALL)
def test_unpad_true_gives_zeros_in_any_call(name):
    plain, batch = ANY_CALL[name](), padded()
    del batch["labels"]
    theirs, is_real = plain(**batch, output_hidden_states=True), batch["attention_mask"][..., None]
    torch.testing.assert_close(patched_copy(plain)(**batch).last_hidden_state, theirs.last_hidden_state)
    ours = (patched := patched_copy(plain, unpad=True))(**batch, output_hidden_states=True)
    assert is_unpadded(patched) and type(ours.last_hidden_state) is torch.Tensor
    torch.testing.assert_close(ours.last_hidden_state, theirs.last_hidden_state * is_real)
    torch.testing.assert_close(ours.hidden_states, tuple(x * is_real for x in theirs.hidden_states))
    torch.testing.assert_close(ours.get("pooler_output"), theirs.get("pooler_output"))


def test_unpad_true_trains_a_classifier():
    plain = transformers.LlamaForSequenceClassification(tiny_model().config)
    batch = padded() | {"labels": torch.tensor([0, 1, 1])}
    batch["input_ids"] *= batch["attention_mask"]
    assert_steps_alike(patched := patched_copy(plain, unpad=True), plain, batch)
    assert is_unpadded(patched)


def test_a_pickle_and_a_copy_drop_padding_too():
    step(patched := patched_copy(tiny_model()), **padded())
    for model in (pickle.loads(pickle.dumps(patched)), copy.deepcopy(patched)):
        step(model, **padded())
        assert is_unpadded(model)


def test_rows_of_nothing_but_padding():
    plain, batch = tiny_model(), padded(lengths=(6, 0, 1))
    assert_steps_alike(patched := patched_copy(plain), plain, batch)
    assert is_unpadded(patched)
    nothing = tiny_batch() | {"attention_mask": torch.zeros(2, 8), "labels": torch.full((2, 8), -100)}
    assert patched(**nothing, num_items_in_batch=1).loss == 0


@pytest.mark.parametrize(
    ("options", "error"), [({"unpad": 1}, TypeError), ({"unpad": True, "attention": False}, ValueError)]
)
def test_a_wrong_option_is_named(options, error):
    with pytest.raises(error, match="unpad is"):
        tigon.patch(tiny_model(), **options)


PROOFS = {
    None: [
        lambda x: x.flatten(0, 1).softmax(-1).topk(2).values.view(*x.shape[:2], 2),
        lambda x: (torch.stack([x, x]) @ x.new_zeros(6, 4)).sum(0),
        lambda x: x.unflatten(-1, (2, 3)).transpose(1, 2).flip(-1).transpose(1, 2).flatten(2)[:, :, 1:],
    ],
    MIXES: [
        lambda x: x.cumsum(1),
        lambda x: x.flatten(0, 1).softmax(0),
        lambda x: x - x.mean(),
        lambda x: x @ x.mT @ x,
        lambda x: x[:, :1] + x,
        lambda x: nn.functional.pad(x, (0, 0, 1, -1)),
        lambda x: x.view(len(x), 6, -1).mT,
        lambda x: x.transpose(0, 1).reshape(x.shape),
        lambda x: nn.functional.conv1d(x.mT, x.new_zeros(6, 6, 3), padding=1).mT,
    ],
    COUNTS: [
        lambda x: x * torch.arange(x.shape[1], device=x.device)[:, None],
        lambda x: x / x.shape[1],
        lambda x: x.tanh() if x.shape[1] > 4096 else x,
    ],
}


@pytest.mark.parametrize(("reason", "code"), [(reason, code) for reason, each in PROOFS.items() for code in each])
def test_the_proof_that_code_goes_token_by_token(reason, code):
    def prove():
        return results_of(lambda rows, length: code(meta((rows, length, 6), torch.float32)), [6])

    if reason is None:
        assert prove()[0].before == ()
    else:
        with pytest.raises(Unrecognised, match=reason):
            prove()
