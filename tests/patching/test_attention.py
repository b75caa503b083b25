"""Attention goes by bounds wherever the model's own would see the same, and nowhere else."""

import copy
import sys
import threading

import pytest
import torch
import transformers
from patching.compare import patched_copy, step
from patching.ragged import LENGTHS, Shapes, assert_steps_alike, packed, padded
from tiny_models import tiny_batch, tiny_model
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils
from transformers.utils.deprecation import deprecate_kwarg

import tigon
from tigon.patching.batch import attention, kernel_choice

pytestmark = pytest.mark.filterwarnings("ignore:Tigon builds")
on_pytorch = pytest.mark.usefixtures("pytorch_path")
WIDTH = max(LENGTHS)
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4, "head_dim": 16}
FAMILIES = {
    "llama": ("llama", "sdpa", {}),
    "llama, eager": ("llama", "eager", {}),
    "window": ("gemma3_text", "sdpa", {}),
    "softcap": ("gemma2", "eager", WINDOWED | {"attn_logit_softcapping": 0.5}),
    "sinks": ("gpt_oss", "eager", WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2,
                                              "experts_implementation": "eager"}),
    "narrower values": ("deepseek_v3", "sdpa", {"first_k_dense_replace": 2, "num_key_value_heads": 2, "q_lora_rank": 8,
                                                "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16,
                                                "v_head_dim": 12}),
    "chunks": ("llama4_text", "sdpa", {"head_dim": 16, "attention_chunk_size": 3, "moe_layers": [],
                                       "intermediate_size_mlp": 48, "attn_temperature_tuning": False}),
}  # fmt: skip
BATCHES = {"right": padded, "left": lambda device="cpu": padded("left", device=device), "packed": packed}


def made(family):
    name, implementation, settings = FAMILIES[family]
    return tiny_model(name, attn_implementation=implementation, **settings)


def watched(model, **inputs):
    with Shapes() as shapes:
        model(**inputs)
    return shapes


@on_pytorch
@pytest.mark.parametrize("unpad", [None, False])
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_alike_and_builds_no_mask(family, batch, unpad):
    plain, inputs = made(family), BATCHES[batch]()
    patched = patched_copy(plain, unpad=unpad)
    assert_steps_alike(patched, plain, inputs)
    report = tigon.explain(patched)
    assert len(report.fused["attention"]) == 2
    assert report.fused["unpad"] == ["model"] * (unpad is None and batch != "packed")
    shapes = watched(patched, **inputs)
    assert shapes.attentions == 2 and not shapes.has_square(WIDTH, sum(LENGTHS))
    assert watched(plain, **inputs).has_square(WIDTH)


@pytest.mark.parametrize(
    ("family", "batch"), [("llama", "right"), ("window", "packed"), ("softcap", "left"), ("sinks", "right")]
)
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "autocast"])
def test_on_the_kernels(family, batch, dtype, device):
    plain = made(family).to(device, torch.bfloat16 if dtype == "bf16" else None)
    patched = patched_copy(plain)
    assert_steps_alike(patched, plain, BATCHES[batch](device=device), torch.bfloat16 if dtype == "autocast" else None)
    assert len(tigon.explain(patched).fused["attention"]) == 2


@on_pytorch
@pytest.mark.parametrize(
    "options", [{}, {"rope": False}, {"projections": False, "residuals": False, "qk_norms": False}]
)
def test_with_and_without_a_plan(options):
    plain = made("llama, eager")
    assert_steps_alike(patched := patched_copy(plain, **options), plain, padded())
    assert watched(patched, **padded()).attentions == 2
    assert watched(patched_copy(plain, attention=False, **options), **padded()).attentions == 0


@on_pytorch
def test_full_rows_go_by_bounds_only_under_a_window():
    plain = made("window")
    assert_steps_alike(patched := patched_copy(plain), plain, tiny_batch())
    assert tigon.explain(patched).fused["attention"] == ["model.layers.0.self_attn"]


@on_pytorch
@pytest.mark.parametrize(
    "change",
    [
        {"use_cache": True},
        {"attention_mask": torch.ones(2, WIDTH, dtype=torch.long)},
        {"position_ids": None, "cu_seq_lens_q": torch.tensor([0, 5, 26]), "cu_seq_lens_k": torch.tensor([0, 5, 26])},
    ],
    ids=["a cache", "a mask", "only cu_seq_lens"],
)
def test_samples_see_each_other_where_they_do_in_the_plain_model(change):
    plain, inputs = made("llama"), packed() | change
    assert step(plain, **inputs)["loss"] != step(plain, **packed())["loss"]
    assert_steps_alike(patched_copy(plain), plain, inputs)


def four_axes(model):
    sees = torch.rand(3, 1, WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)) < 0.5
    return padded() | {"attention_mask": sees | torch.eye(WIDTH, dtype=torch.bool)}


def with_dropout(model):
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 1e-12
    return packed()


def with_clamped_scores(model, monkeypatch):
    home = sys.modules[type(model).__module__]

    def clamped(module, q, k, v, mask, scaling, **_):
        scores = (q @ k.repeat_interleave(2, 1).mT * scaling).clamp(max=1e4) + mask
        return (scores.softmax(-1) @ v.repeat_interleave(2, 1)).transpose(1, 2), None

    monkeypatch.setattr(home, "eager_attention_forward", clamped)
    return packed()


def with_halved_values(model, monkeypatch):
    home = sys.modules[type(model).__module__]
    repeat = home.repeat_kv
    monkeypatch.setattr(home, "repeat_kv", lambda x, count: repeat(x, count) * 0.5)
    return packed()


def with_another_sdpa(model, monkeypatch):
    own = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: own(*a, **k) * 0.5)
    return packed()


@on_pytorch
@pytest.mark.parametrize(
    ("family", "prepare", "reason"),
    [
        ("llama", lambda model, _: four_axes(model), None),
        ("llama", lambda model, _: with_dropout(model), "attention dropout"),
        ("window", lambda *_: padded("holes"), "holes"),
        ("llama", lambda *_: padded() | {"labels": tiny_batch(3, WIDTH)["labels"]}, "predicts a label"),
        ("llama, eager", lambda *_: packed() | {"output_attentions": True}, "attention weights"),
        ("llama, eager", with_clamped_scores, "clamp"),
        ("llama, eager", with_halved_values, "not a softmax"),
        ("llama", with_another_sdpa, ""),
    ],
)
def test_what_bounds_cannot_express_keeps_the_models_own_attention(family, prepare, reason, monkeypatch):
    plain = made(family)
    patched = patched_copy(plain)
    step(patched, **packed())
    prepare(patched, monkeypatch) if prepare not in (with_halved_values, with_another_sdpa) else None
    assert_steps_alike(patched, plain, prepare(plain, monkeypatch))
    report = tigon.explain(patched)
    assert not report.fused["attention"] and not report.fused["unpad"]
    assert reason is None or any(reason in each for each in report.skipped.values())


@on_pytorch
def test_holes_with_no_window():
    plain = made("llama")
    assert_steps_alike(patched := patched_copy(plain), plain, padded("holes"))
    assert tigon.explain(patched).fused["unpad"] == ["model"]


@on_pytorch
def test_another_implementation_is_left_alone():
    transformers.AttentionInterface.register("other", transformers.AttentionInterface()["sdpa"])
    transformers.AttentionMaskInterface.register("other", masking_utils.sdpa_mask)
    plain = tiny_model(attn_implementation="other")
    report = tigon.patch(patched := copy.deepcopy(plain))
    assert not report.fused["attention"] and not report.fused["unpad"]
    assert report.skipped["model.layers.0.self_attn"] == "its attention implementation is other"
    assert watched(patched, **padded()).attentions == 0
    patched.set_attn_implementation("sdpa")
    assert watched(patched, **padded()).attentions == 2


@on_pytorch
def test_a_builder_of_masks_under_a_deprecation_is_still_transformers_own(monkeypatch):
    builders, patched = transformers.AttentionMaskInterface._global_mapping, patched_copy(made("llama"))
    monkeypatch.setitem(builders, "sdpa", deprecate_kwarg("old", version="9.0")(masking_utils.sdpa_mask))
    assert watched(patched, **packed()).attentions == 2
    monkeypatch.setitem(builders, "sdpa", lambda **given: masking_utils.sdpa_mask(**given).mT)
    assert watched(patched, **packed()).attentions == 0
    assert "has replaced" in tigon.explain(patched).skipped["model"]


@on_pytorch
def test_a_hook_gets_the_attention_weights_and_the_mask():
    def weights_and_mask(model):
        found = []

        def hook(module, args, kwargs, output):
            found.extend([output[1] * 1, kwargs["attention_mask"] + 0])

        with model.model.layers[1].self_attn.register_forward_hook(hook, with_kwargs=True):
            model(**packed())
        return *found, *torch.autograd.grad(found[0].square().sum(), model.model.embed_tokens.weight)

    plain = made("llama, eager")
    torch.testing.assert_close(weights_and_mask(patched_copy(plain)), weights_and_mask(plain))


@on_pytorch
@pytest.mark.parametrize("family", ["llama", "window", "llama, eager"])
def test_generating_from_a_padded_prompt(family):
    plain, prompt = made(family).eval(), padded("left")
    del prompt["labels"]
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (model.generate(**prompt, **options).logits for model in (patched_copy(plain), plain))
    torch.testing.assert_close(ours, theirs)


@on_pytorch
@pytest.mark.parametrize("whole", [False, True])
def test_compiled_code_gets_a_real_mask(whole):
    torch.compiler.reset()
    plain = made("llama")
    patched = patched_copy(plain)
    for module in [patched] if whole else patched.model.layers:
        module.compile(backend="aot_eager", fullgraph=True)
    for batch in (padded() | {"use_cache": False}, packed()):
        assert_steps_alike(patched, plain, batch)


@on_pytorch
def test_other_models_and_threads_are_not_touched():
    plain, masks = made("llama"), []
    patched = patched_copy(plain)
    plain.model.layers[0].register_forward_pre_hook(lambda _, a, k: masks.append(k["attention_mask"]), with_kwargs=True)

    def meanwhile(*_):
        (thread := threading.Thread(target=plain, kwargs=packed())).start()
        thread.join()

    patched.model.embed_tokens.register_forward_hook(meanwhile)
    patched(**packed())
    assert [type(mask) for mask in masks] == [torch.Tensor]
    assert masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is masking_utils.sdpa_mask


@pytest.fixture
def cudnn(monkeypatch, device):
    """As if PyTorch gave full rows to cuDNN, where it does not."""
    monkeypatch.setattr(attention, "has_cudnn", lambda q: True)
    monkeypatch.setattr(attention, "would_plan", lambda *_: True)
    return patched_copy(tiny_model(num_hidden_layers=1, use_cache=False).to(device, torch.bfloat16))


def goes_by_bounds(model, length):
    model(**tiny_batch(1, length, device=model.device)).loss.backward()
    return bool(tigon.explain(model).fused["attention"])


def test_cudnn_gets_the_first_shape_and_one_that_recurs(cudnn):
    optimizer = torch.optim.SGD(cudnn.parameters(), 1e-3)
    assert [goes_by_bounds(cudnn, length) for length in (4, 5, 4, 3)] == [False, True, False, True]
    found = []
    for _ in range(kernel_choice.RECURRENCES + 2):
        found.append(goes_by_bounds(cudnn, 6))
        optimizer.step()
    assert found == [True] * kernel_choice.RECURRENCES + [False] * 2


@pytest.mark.parametrize(
    ("is_narrow", "expected"), [(False, [False, False, True, False, False]), (True, [False, True, True, True, True])]
)
def test_cudnn_gets_a_large_shape_of_wide_heads_at_once(cudnn, monkeypatch, is_narrow, expected):
    config = cudnn.config
    monkeypatch.setattr(kernel_choice, "LARGE", config.num_attention_heads * config.head_dim * 6 * 6)
    monkeypatch.setattr(kernel_choice, "NARROW", config.head_dim if is_narrow else config.head_dim - 1)
    assert [goes_by_bounds(cudnn, length) for length in (7, 4, 5, 6, 8)] == expected


def test_a_policys_two_passes_have_the_same_bits_across_the_switch(cudnn):
    optimizer, other = torch.optim.SGD(cudnn.parameters(), 1e-3), torch.optim.SGD([torch.zeros(1)], 1.0)
    ids, kernels = tiny_batch(1, 6, device=cudnn.device)["input_ids"], set()
    goes_by_bounds(cudnn, 4)
    for _ in range(kernel_choice.RECURRENCES // 2 + 1):
        with torch.no_grad():
            old = cudnn.model(ids).last_hidden_state
        passes = []
        for _ in range(2):
            passes.append(checkpoint(lambda: cudnn.model(ids).last_hidden_state, use_reentrant=False))
            kernels.add(bool(tigon.explain(cudnn).fused["attention"]))
            other.step()
        assert all(torch.equal(new, old) for new in passes)
        sum(passes).sum().backward()
        optimizer.step()
    assert kernels == {True, False}
