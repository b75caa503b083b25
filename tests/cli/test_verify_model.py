"""`tigon verify --model`, on tiny saved models."""

import contextlib
import json
import sys

import huggingface_hub.constants
import pytest
import tokenizers
import torch
import transformers
from patching.ragged import padded
from tiny_models import IMAGE, VOCAB, tiny_batch, tiny_model
from typer.testing import CliRunner

import tigon
from tigon.cli import app
from tigon.patching import swap
from tigon.testing import batches, steps
from tigon.testing.choices import SameChoices
from tigon.testing.steps import BATCHES, LOSS, Gap, NoReference, compare_steps


@pytest.fixture
def saved(tmp_path):
    def save(model, **config):
        model.save_pretrained(tmp_path)
        file = tmp_path / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | config))
        return tmp_path

    return save


def verify(model, *words):
    words = ["verify", "--model", str(model), *words]
    return CliRunner().invoke(app, words, env={"COLUMNS": "200"}, catch_exceptions=False)


def verdicts(run):
    rows = [line.split() for line in run.stdout.splitlines()]
    return {row[0]: row[-1] for row in rows if len(row) == 4 and row[-1] in ("pass", "FAIL")}


def plant(monkeypatch, spoil):
    """While a model is patched, its loss stays right, and its norms' weights get the gradient `spoil(gradient)`."""
    hooks = contextlib.ExitStack()

    def hook(weight):
        weight.grad = spoil(weight.grad)

    def patch(model, **options):
        for name, weight in model.named_parameters():
            if "norm" in name:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(hook))
        return tigon.patch(model, **options)

    monkeypatch.setattr(steps, "patch", patch)
    monkeypatch.setattr(steps, "unpatch", lambda model: (hooks.close(), tigon.unpatch(model)))


def test_a_saved_model_passes_on_the_kernels_in_its_own_dtype(saved, monkeypatch):
    monkeypatch.setattr(batches, "BATCH", (2, 8))  # the interpreter is slow
    run = verify(saved(tiny_model(num_hidden_layers=1).bfloat16()))
    assert run.exit_code == 0
    assert "Checking LlamaForCausalLM in bfloat16" in run.stdout and "fused loss" in run.stdout
    assert "The loss and all 12 gradients are as accurate" in run.stdout
    assert list(verdicts(run).values()) == ["pass"] * 13


def test_a_multimodal_model_with_no_processor_names_what_text_does_not_reach(saved, pytorch_path):
    run = verify(saved(tiny_model("qwen2_vl")), "--dtype", "float32")
    assert run.exit_code == 0
    assert "Qwen2VLForConditionalGeneration in float32" in run.stdout
    assert "Using text alone" in run.stdout and "Not checked" in run.stdout and "model.visual" in run.stdout


def test_a_multimodal_models_processor_brings_its_vision_tower_in(saved, pytorch_path):
    words = {"<image>" if token == IMAGE else f"w{token}": token for token in range(VOCAB)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8),
        transformers.TokenizersBackend(tokenizer_object=tokenizer, extra_special_tokens={"image_token": "<image>"}),
        patch_size=4,
        chat_template="{% for turn in messages %}{{ turn.content[0].text or '<image>' }} {% endfor %}",
    )
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_model().config, image_token_index=IMAGE)
    folder = saved(transformers.LlavaForConditionalGeneration(config))
    processor.save_pretrained(folder)
    run = verify(folder, "--dtype", "bfloat16")
    assert run.exit_code == 0 and "Using text alone" not in run.stdout
    assert verdicts(run)["model.vision_tower.embeddings.patch_embedding.weight"] == "pass"


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.0001), ("bfloat16", 1.2), ("float32", torch.nan)])
def test_a_wrong_gradient_fails_and_is_named(dtype, factor, saved, monkeypatch, pytorch_path):
    plant(monkeypatch, lambda gradient: factor * gradient)
    run = verify(saved(tiny_model(num_hidden_layers=1)), "--dtype", dtype)
    assert run.exit_code == 1
    assert f"FAIL: 3 of 13 tensors are less accurate with the patch, over {BATCHES} batches" in run.stdout
    assert all((verdict == "FAIL") == ("norm" in name) for name, verdict in verdicts(run).items())


def test_a_missing_gradient_fails(monkeypatch, pytorch_path):
    plant(monkeypatch, lambda gradient: None)
    monkeypatch.setattr(steps, "BATCHES", 1)
    comparison = compare_steps(tiny_model(), lambda seed: tiny_batch(seed=seed))
    assert set(comparison.failures) == {name for name in comparison.gaps if "norm" in name} != set()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("phi3", {"resid_pdrop": 0.3, "attention_dropout": 0.3}),
        ("mixtral", {"router_jitter_noise": 0.3, "num_local_experts": 32}),
    ],
    ids=["dropout", "routing"],
)
def test_chance_and_near_ties_do_not_blunt_the_check(family, settings, dtype, pytorch_path):
    model = tiny_model(family, **settings).to(dtype)
    comparison = compare_steps(model, lambda seed: tiny_batch(length=64, seed=seed))
    assert not comparison.failures
    assert all(gap.plain < 16 * torch.finfo(dtype).eps * gap.size for gap in comparison.gaps.values())


def test_the_wide_step_takes_constants_of_its_own_dtype(pytorch_path):
    model = tiny_model(num_hidden_layers=1)
    model.model.norm.register_forward_hook(lambda _, x, y: y.maximum(torch.full((1,), torch.finfo(y.dtype).min)))
    assert not compare_steps(model, lambda seed: tiny_batch(seed=seed)).failures
    assert torch.get_default_dtype() == torch.float32


def test_later_runs_keep_the_first_runs_experts_with_their_own_scores():
    choices = SameChoices()
    with choices:
        torch.tensor([1.0, 1.001, 0.0]).topk(1)
    with choices:
        values, indices = torch.topk(torch.tensor([1.0, 0.5, 0.0]), k=1)
    assert (values.item(), indices.item()) == (0.5, 1)


def test_the_model_is_left_as_it_was_and_no_wide_gradient_stays_on_it(pytorch_path):
    model = tiny_model().bfloat16()
    model.model.rotary_emb.float()
    before = {name: x.clone() for name, x in (*model.named_parameters(), *model.named_buffers())}
    held = []
    model.model.embed_tokens.weight.register_hook(lambda _: held.append(model.lm_head.weight.grad is not None))
    assert compare_steps(model, lambda seed: tiny_batch(seed=seed)).batches == 1
    assert held == [False, True, True]
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        assert x.dtype == before[name].dtype and torch.equal(x, before[name]) and x.grad is None
    assert not any(map(swap.fusion_of, model.modules()))


def test_a_noisy_model_gets_no_verdict(saved, monkeypatch, pytorch_path):
    monkeypatch.setattr(SameChoices, "_first", lambda self, kind, choice: choice)
    run = verify(saved(tiny_model("phi3", resid_pdrop=0.5)))
    assert run.exit_code == 2 and "No verdict" in run.stderr


def test_a_model_that_does_not_train_is_not_blamed_on_the_patch():
    model = tiny_model()
    model.lm_head.weight.data[0] = torch.nan
    with pytest.raises(NoReference, match=f"NaN or infinity, as in {LOSS}"):
        compare_steps(model, lambda seed: tiny_batch(seed=seed))


def test_batches_pool_as_one_long_tensor():
    assert Gap(3, 6, 9, 12) + Gap(4, 8, 12, 16) == Gap(5, 10, 15, 20)


def refused(model, *words):
    run = verify(model, *words)
    assert run.exit_code == 2 and "Checking" not in run.stdout
    return " ".join(run.stderr.replace("│", "").split())


def test_bad_names_and_options_are_refused(tmp_path):
    assert "there is no folder" in refused(tmp_path / "missing")
    assert "has no config.json" in refused(tmp_path)
    (tmp_path / "config.json").write_text("{")
    assert "is a file" in refused(tmp_path / "config.json")
    assert "not a valid JSON" in refused(tmp_path)
    assert "'bf16' is not one of" in refused(tmp_path, "--dtype", "bf16")
    assert "takes no OP" in refused(tmp_path, "rms_norm")


def test_says_when_the_hub_is_out_of_reach(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "is no folder, and could not be fetched" in refused("nobody/nothing")


def test_says_when_transformers_is_missing(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "needs transformers" in refused(tmp_path)


def test_refuses_what_is_no_language_model(saved, tmp_path):
    transformers.ViTConfig().save_pretrained(tmp_path)
    assert "vit is neither" in refused(tmp_path)
    classifier = transformers.LlamaForSequenceClassification(tiny_model().config)
    assert "saved as LlamaForSequenceClassification, and lacks lm_head.weight" in refused(saved(classifier))
    assert "is quantised" in refused(saved(tiny_model(), quantization_config={"quant_method": "gptq"}))


def test_a_models_own_code_runs_only_when_allowed(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    folder = saved(tiny_model(), model_type="own", auto_map={"AutoConfig": "own.Config"})
    assert "allow it with --trust-remote-code" in refused(folder)
    assert not (tmp_path / "ran").exists()
    verify(folder, "--trust-remote-code")
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("lengths", [(13, 5), (300, 221)], ids=["few tokens", "rounded up"])
def test_an_unpadded_step_takes_the_plain_steps_dropout_masks(lengths, pytorch_path):
    comparison = compare_steps(tiny_model("gpt2", attn_pdrop=0.0), lambda seed: padded(lengths=lengths, seed=seed))
    assert comparison.report.fused["unpad"] and not comparison.failures


def test_fp8_is_shown_beside_the_models_dtype_and_judged_by_an_emulation(saved, monkeypatch, pytorch_path):
    run = verify(folder := saved(tiny_model().bfloat16()), "--fp8")
    rows = {row[0]: row[1:] for row in map(str.split, run.stdout.splitlines()) if row}
    assert run.exit_code == 0 and rows["tensor"] == ["FP8", "emulated", "bfloat16", "verdict"]
    fp8, _, own = map(float, rows["model.layers.*.mlp.up_proj.weight"][:3])
    assert fp8 > 3 * own
    plant(monkeypatch, lambda gradient: 1.5 * gradient)
    assert verify(folder, "--fp8").exit_code == 1
