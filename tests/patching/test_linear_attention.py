"""Gated delta nets, Mamba-2 and short convolutions run on Tigon's ops, and compute what the plain model does."""

import contextlib
import copy
import inspect
import pickle
import sys
import weakref
from unittest import mock

import pytest
import torch
import transformers
from patching.compare import assert_as_close, fused_calls, gradients, patched_copy, step
from patching.ragged import LENGTHS, Shapes, assert_alike_over_batches, assert_steps_alike, packed, padded
from tiny_models import HYBRIDS, tiny_batch, tiny_hybrid
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.lfm2.modeling_lfm2 import Lfm2ShortConv

import tigon
from tigon.patching.mixers.formulas import DeltaNet
from tigon.runtime.dispatch import kernels_on_cpu
from tigon.testing.perturbation import Float64

pytestmark = pytest.mark.usefixtures("pytorch_path")
FAMILIES = "qwen3_5_text", "bamba", "lfm2"  # one for each formula
IS_EARLY = hasattr(Lfm2ShortConv, "slow_forward")  # a release whose mixers choose their kernels themselves
# There, OLMo has three convolutions, and the others' own code does not compute Mamba-2's scan.
RECOGNISED = [name for name in HYBRIDS if not (IS_EARLY and name in ("olmo_hybrid", "nemotron_h", "zamba2"))]
ROWS = (5, 1, 7), (2, 11)


def mixer_of(model):
    return next((name, x) for name, x in model.named_modules() if any(type(y) is nn.Conv1d for y in x.children()))


def outcome(model):
    """Whether the last call ran the mixer on the ops, and any reason."""
    report, name = tigon.explain(model), mixer_of(model)[0]
    return name in report.fused["linear_attention"], report.skipped.get(name, "")


def pair(family="qwen3_5_text", **settings):
    return patched_copy(plain := tiny_hybrid(family, **settings)), plain


def cache_of(output):
    return next(x for x in output.values() if isinstance(x, transformers.Cache))


def step_on_separate_rows(model, batch):
    model.zero_grad()
    scored, total = (batch["labels"][:, 1:] != -100).sum(), 0
    for ids, labels, lengths in zip(batch["input_ids"], batch["labels"], ROWS, strict=True):
        for sample, own in zip(ids.split(lengths), labels.split(lengths), strict=True):
            logits = model(input_ids=sample[None], use_cache=False).logits[0]
            total = total + nn.functional.cross_entropy(logits[:-1], own[1:], reduction="sum") / scored
    total.backward()
    return {"loss": total.detach()} | gradients(model)


def sees_packed_samples(model):
    """In some releases, a model does not give the positions to the builder of its attention's mask."""
    home = sys.modules[type(model).__module__]
    with mock.patch.object(home, "create_causal_mask", wraps=home.create_causal_mask) as build:
        model(**packed(ROWS))
    return build.call_args.kwargs.get("position_ids") is not None


def assert_as_separate_rows(patched, plain, device="cpu"):
    batch = packed(ROWS)
    batch["labels"][batch["position_ids"] == 0] = -100
    wide = copy.deepcopy(plain).to("cpu", torch.float64)
    with Float64():
        exact = step_on_separate_rows(wide, batch)
    batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}
    assert_as_close(step(patched, **batch), step_on_separate_rows(plain, batch), exact)


@pytest.mark.parametrize("family", RECOGNISED)
def test_full_padded_and_packed_batches(family):
    report = tigon.patch(patched := copy.deepcopy(plain := tiny_hybrid(family)))
    assert report.fused["linear_attention"] == [mixer_of(plain)[0]] and report.fused["unpad"]
    for batch, is_unpadded in ((tiny_batch(2, 70), False), (padded("right"), True), (padded("left"), True)):
        assert_steps_alike(patched, plain, batch)
        assert outcome(patched) == (True, "") and bool(tigon.explain(patched).fused["unpad"]) == is_unpadded
    if sees_packed_samples(plain):
        assert_as_separate_rows(patched, plain)
    else:
        assert_steps_alike(patched, plain, packed(ROWS))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels(family, device):
    patched, plain = (model.to(device) for model in pair(family))
    with kernels_on_cpu(True):
        assert_alike_over_batches(patched, plain, "left", torch.bfloat16)
        assert_as_separate_rows(patched, plain, device)
    assert outcome(patched) == (True, "")


def test_a_long_run_of_one_token_in_bf16(device):
    """Its keys are equal, which is the worst case for the bf16 kernels. transformers' own recurrence is in fp32."""
    plain = tiny_hybrid(use_cache=False).to(device, torch.bfloat16)
    nn.init.constant_(mixer_of(plain)[1].A_log, -6.0)  # almost no decay
    patched, wide, ids = patched_copy(plain), copy.deepcopy(plain).double(), tiny_batch(1, 200)["input_ids"].to(device)
    ids[:, 20:180] = ids[0, 20]
    batch = {"input_ids": ids, "labels": ids}
    with Float64():
        exact = {name: x.cpu() for name, x in step(wide, **batch).items()}
    with kernels_on_cpu(True):
        assert_as_close(step(patched, **batch), step(plain, **batch), exact, torch.bfloat16)
    assert outcome(patched) == (True, "")


@pytest.mark.parametrize(("recompute", "copies"), [(True, 1), (False, 2)])
def test_the_convolutions_result_is_saved_only_without_recompute(recompute, copies, device):
    patched = patched_copy(tiny_hybrid(linear_value_head_dim=24, use_cache=False).to(device), recompute=recompute)
    channels, saved = mixer_of(patched)[1].conv1d.in_channels, []
    with kernels_on_cpu(True), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        patched(**tiny_batch(2, 7, device=device))
    assert [x.shape for x in saved].count((2, 7, channels)) == copies


@pytest.mark.parametrize("family", FAMILIES)
def test_no_padding_is_computed_and_nothing_has_its_channels_first(family):
    patched, plain = pair(family)
    channels = next(x for x in plain.modules() if type(x) is nn.Conv1d).in_channels
    with Shapes() as shapes:
        patched(**padded(), use_cache=False)
    widths = [x.out_features for x in mixer_of(plain)[1].children() if type(x) is nn.Linear]
    assert shapes.rows_of(max(widths)) == {sum(LENGTHS)} and (1, channels, sum(LENGTHS)) not in shapes.seen


@pytest.mark.parametrize(
    ("family", "settings", "batch", "reason"),
    [
        ("qwen3_5_text", {}, padded("holes"), "has holes"),
        ("bamba", {}, padded("holes"), "has holes"),
        ("bamba", {"mamba_proj_bias": True}, padded("left"), "would reach the state"),
        ("lfm2", {"conv_bias": True}, padded("left"), "would reach the state"),
        ("qwen3_5_text", {}, padded("left") | {"labels": tiny_batch(3, 13)["labels"]}, "predicts a label"),
    ],
)
def test_padding_that_matters_is_kept(family, settings, batch, reason):
    patched, plain = pair(family, **settings)
    assert_steps_alike(patched, plain, batch)
    assert outcome(patched)[0] and reason in tigon.explain(patched).skipped["model"]


@pytest.mark.parametrize("family", FAMILIES)
def test_one_padded_row(family):
    """Early releases of transformers 5 apply no mask to it."""
    assert_steps_alike(*pair(family), {name: x[1:2] for name, x in padded("left").items()})


def test_with_unpad_off_only_attention_drops_the_padding():
    patched = patched_copy(plain := tiny_hybrid("bamba"), unpad=False)
    assert_steps_alike(patched, plain, padded("left"))
    assert outcome(patched)[0] and tigon.explain(patched).fused["attention"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("batch", [tiny_batch(2, 2), padded("left"), padded("right")], ids=["short", "left", "right"])
def test_a_plain_calls_cache_has_the_states_of_that_moment(family, batch):
    patched, plain = pair(family)
    ours, theirs = (cache_of(model(**batch)) for model in (patched, plain))
    assert outcome(patched)[0] and bool(tigon.explain(patched).fused["unpad"]) == ("attention_mask" in batch)
    with torch.no_grad():
        for parameter in patched.parameters():
            parameter.zero_()
    assert states_of(theirs)
    torch.testing.assert_close(states_of(ours), states_of(theirs))


def states_of(cache):
    return [x for x in tree_leaves(vars(cache.layers[0])) if torch.is_tensor(x)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_states_do_not_depend_on_the_modes_in_which_they_are_read(family, mode):
    patched, plain = pair(family)
    with mode():
        ours, theirs = (cache_of(model(**padded())) for model in (patched, plain))
    assert tigon.explain(patched).fused["unpad"]
    with torch.autocast("cpu"):
        torch.testing.assert_close(states_of(ours), states_of(theirs))


def test_without_gradients_an_unread_cache_holds_no_projections(monkeypatch):
    patched, _ = pair()
    mix, made = DeltaNet.mix, []
    patched(**padded())
    monkeypatch.setattr(
        DeltaNet, "mix", lambda *x: made.extend(weakref.ref(y.untyped_storage()) for y in x[2]) or mix(*x)
    )
    with torch.no_grad():
        output = patched(**padded())
    assert tigon.explain(patched).fused["unpad"] and made and not any(each() is not None for each in made)
    assert states_of(cache_of(output))


@pytest.mark.skipif(not hasattr(transformers.Cache, "activate_past_recording"), reason="no cache records its past")
def test_a_cache_that_records_its_past_gets_it():
    patched, plain = pair()
    caches = [transformers.DynamicCache(config=plain.config) for _ in range(2)]
    for model, cache in zip((patched, plain), caches, strict=True):
        cache.activate_past_recording()
        with torch.no_grad():
            model(**padded(), past_key_values=cache)
    torch.testing.assert_close(*map(states_of, caches))


@pytest.mark.parametrize("family", FAMILIES)
def test_generate(family):
    patched, plain = (model.eval() for model in pair(family))
    prompt = {name: x for name, x in padded("left").items() if name != "labels"}
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(*(model.generate(**prompt, **options).logits for model in (patched, plain)))
    assert not outcome(patched)[0] and "the cache holds tokens" in outcome(patched)[1]


@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_second_pass_has_the_bounds(family, reentrant):
    patched, plain = pair(family)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_steps_alike(patched, plain, padded("left"))
    assert outcome(patched)[0] and tigon.explain(patched).fused["unpad"]
    assert_as_separate_rows(patched, plain)


@pytest.mark.parametrize("batch", [tiny_batch(), tiny_batch() | {"use_cache": False}, padded()])
def test_lora_stays_fused_around_the_mixer(batch):
    peft = pytest.importorskip("peft")
    plain = peft.get_peft_model(tiny_hybrid(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    assert_steps_alike(patched := patched_copy(plain), plain, batch)
    report, name = tigon.explain(patched), mixer_of(plain)[0]
    assert name in report.fused["projections"] and name in report.fused["linear_attention"]
    assert f"{name}.norm" in report.fused["norms"] and name.rpartition(".")[0] in report.fused["residuals"]
    assert bool(report.fused["unpad"]) == ("attention_mask" in batch)


@pytest.mark.parametrize("family", FAMILIES)
def test_compiled_whole(family):
    patched, plain = pair(family)
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(patched, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_steps_alike(compiled, plain, padded("left") | {"use_cache": False})
    assert outcome(patched)[0] and "conv1d(" not in graphs[0].code.replace("causal_conv1d(", "")


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_unpatch_undoes_it(copied):
    patched, plain = pair()
    assert_as_separate_rows(twin := copied(patched), plain)
    tigon.unpatch(twin)
    assert type(mixer_of(twin)[1]) is type(mixer_of(plain)[1])
    torch.testing.assert_close(step(twin, **packed()), step(plain, **packed()), rtol=0, atol=0)


def test_the_option_leaves_the_mixers_alone():
    report = tigon.patch(patched := copy.deepcopy(plain := tiny_hybrid("lfm2")), linear_attention=False)
    assert not report.fused["linear_attention"] and "conv.conv mixes tokens" in report.skipped["model"]
    assert_steps_alike(patched, plain, packed())
    assert_steps_alike(patched, plain, padded("left"))


def test_bounds_that_attention_is_not_given_are_left_to_the_models_code():
    patched, _ = pair("bamba")
    batch = packed(((5, 8),)) | {"seq_idx": torch.tensor([[0] * 5 + [1] * 8], dtype=torch.int32)}
    patched(**batch)
    assert outcome(patched) == (True, "")
    with contextlib.suppress(ValueError, NotImplementedError):  # some releases refuse it without their kernels
        patched(**batch | {"position_ids": None})
    assert not outcome(patched)[0] and "it is given seq_idx" in outcome(patched)[1]


@pytest.mark.parametrize("family", RECOGNISED)
@pytest.mark.parametrize("with_lengths", [False, True])
def test_samples_are_apart_where_flash_attention_keeps_them_apart(family, with_lengths, monkeypatch):
    """A stand-in for flash attention adds nothing to the hidden states, and tells whether it was given the samples."""
    told = []

    def attention(module, q, k, v, mask, **kwargs):
        told.append(kwargs.get("position_ids") is not None or "cu_seq_lens_q" in kwargs)
        return 0 * q.transpose(1, 2), None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flash_attention_2", attention)
    patched, plain = pair(family)
    for model in (patched.eval(), plain.eval()):
        model.config._attn_implementation_internal = "flash_attention_2"
    samples = [{"input_ids": ids.tolist()} for ids in tiny_batch(1, 13)["input_ids"][0].split(ROWS[0])]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_lengths)(samples)
    del batch["labels"]
    found = patched(**batch).logits
    assert outcome(patched) == (True, "")
    apart = torch.cat([plain(input_ids=torch.tensor([each["input_ids"]])).logits for each in samples], 1)
    torch.testing.assert_close(found, apart if told[0] else plain(**batch).logits)


def test_the_steps_limits_are_followed():
    patched, plain = pair("bamba")
    for limits in ((0.0, float("inf")), (1.25, 1.5)):
        for model in (patched, plain):
            mixer_of(model)[1].time_step_limit = limits
        assert_steps_alike(patched, plain, padded())
        assert outcome(patched) == (True, "")


def test_a_hook_on_the_convolution_keeps_the_models_code_while_it_is_there():
    patched, plain = pair()
    hooks = [mixer_of(model)[1].conv1d.register_forward_hook(lambda *x: 2 * x[2]) for model in (patched, plain)]
    assert_steps_alike(patched, plain, padded("left"))
    assert not outcome(patched)[0] and "conv1d has a hook" in outcome(patched)[1]
    for hook in hooks:
        hook.remove()
    assert_steps_alike(patched, plain, padded("left"))
    assert outcome(patched) == (True, "")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("x * inv_norm", "x * inv_norm * 1.01", "as Tigon knows them"),
        ("x * inv_norm", "x * inv_norm.detach()", "as Tigon knows them"),
        ("x * inv_norm", "(x * inv_norm).clamp(max=1e3)", "it calls clamp"),
    ],
)
def test_code_that_changes_after_the_patch_is_probed_again(old, new, reason, monkeypatch):
    patched, plain = pair()
    step(patched)
    home = sys.modules[type(plain).__module__]
    source = inspect.getsource(home.l2norm)
    monkeypatch.setattr(home, "l2norm", home.l2norm)
    exec(source.replace(old, new), vars(home))
    assert_steps_alike(patched, plain, padded("left"))
    assert reason in outcome(patched)[1] and not tigon.explain(patched).fused["unpad"]


def test_foreign_code_is_not_trusted_on_a_short_probe(monkeypatch):
    patched, plain = pair()
    home = sys.modules[type(plain).__module__]
    l2norm = home.l2norm
    monkeypatch.setattr(home, "l2norm", lambda x, **kwargs: l2norm(x, **kwargs) * (1 + (max(x.shape) > 70)))
    assert_steps_alike(patched, plain, tiny_batch(1, 80))
    assert "not transformers' own" in outcome(patched)[1]


def test_another_packages_kernels_do_not_hide_the_mixer(monkeypatch):
    """As transformers hands the recurrence to flash-linear-attention, which does not run on the CPU."""
    plain = tiny_hybrid()
    expected = step(plain)

    def kernel(*args, **kwargs):
        raise AssertionError

    kernel.__module__ = "fla.ops"
    if IS_EARLY:
        mixer_of(plain)[1].chunk_gated_delta_rule = kernel
    else:
        function = sys.modules[type(plain).__module__].torch_chunk_gated_delta_rule
        function = tigon.patching.hub_kernels.pytorch_function(function)
        cell = function.__closure__[function.__code__.co_freevars.index("implementation")]
        monkeypatch.setattr(cell, "cell_contents", kernel)
    with pytest.raises(AssertionError):
        step(plain)
    tigon.patch(plain)
    torch.testing.assert_close(step(plain), expected)


@pytest.mark.skipif(IS_EARLY, reason="this transformers has no Kimi Linear")
def test_a_recurrence_that_tigon_lacks_gets_its_convolution_fused():
    from sweep.models import build

    plain, _ = build("kimi_linear")
    plain.set_experts_implementation("eager")
    batch = {name: x % plain.config.vocab_size if name == "input_ids" else x for name, x in padded("left").items()}
    batch["labels"] = batch["input_ids"].where(batch["labels"] != -100, -100)
    assert_steps_alike(patched := patched_copy(plain), plain, batch)
    is_fused, reason = outcome(patched)
    assert is_fused and "only its convolution" in reason and "flash-linear-attention speeds up" in reason
    with fused_calls() as calls:
        patched(**batch)
    assert calls["linear_attention"] == len(tigon.explain(patched).fused["linear_attention"])
