"""`LigerORPOTrainer` against TRL's own trainer: the same logs, gradients and weights, with no logits."""

import importlib.util
import sys
import warnings
from unittest import mock

import peft
import pytest
import torch
import transformers
from stacks.trainers import Gradients, built_logits, own_accelerate_state
from stacks.trl_runs import dataset, no_telemetry, save_model
from tiny_models import tiny_model

import tigon

orpo = pytest.importorskip("trl.experimental.orpo")
orpo_trainer = importlib.import_module("tigon.compat.liger.orpo_trainer")
LigerORPOTrainer = importlib.import_module("tigon.compat.liger.transformers.trainer").LigerORPOTrainer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("orpo"))


def run(cls, model, folder, lora=None, **arguments):
    """Three steps and an evaluation. Returns the logs, the gradients and weights, and which calls built logits."""
    defaults = {"use_cpu": model.device.type == "cpu", "bf16": False, "max_steps": 3, "per_device_train_batch_size": 2}
    defaults |= {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    defaults |= {"disable_tqdm": True, "dataloader_pin_memory": False, "beta": 0.5, "eval_strategy": "steps"}
    with own_accelerate_state(), no_telemetry(), mock.patch("gc.collect"), built_logits(model) as built:
        trainer = cls(
            model, orpo.ORPOConfig(str(folder / "output"), eval_steps=3, **defaults | arguments),
            train_dataset=dataset("DPO"), eval_dataset=dataset("DPO"), callbacks=[recorder := Gradients()],
            processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(folder),
            peft_config=lora and peft.LoraConfig(r=4, init_lora_weights=False, target_modules=lora),
        )  # fmt: skip
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Tigon")
            trainer.train()
    logs = {f"{key} at {log['step']}": x for log in trainer.state.log_history for key, x in log.items()}
    logs = {key: x for key, x in logs.items() if "time" not in key and "per_second" not in key}
    assert {"logits/chosen at 1", "eval_nll_loss at 3"} <= logs.keys()
    assert all(gradient.any() for gradient in recorder.found.values())
    return logs, (recorder.found, trainer.model.state_dict()), built


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"lora": ["q_proj", "down_proj", "lm_head"]}),
        ("granite", {"beta": 0.0}),  # it scales its logits
        ("gemma2", {}),
        ("gemma2", {"lora": ["q_proj", "lm_head"]}),
        ("qwen3_moe", {}),  # with the router's loss
    ],
    ids=["full", "LoRA", "scaled", "softcap", "softcap and LoRA", "experts"],
)
def test_it_trains_as_trls_own(family, options, folder, device, pytorch_path):
    ours, plain = (
        run(cls, tiny_model(family).to(device), folder, **options) for cls in (LigerORPOTrainer, orpo.ORPOTrainer)
    )
    assert ours[0] == pytest.approx(plain[0], rel=1e-5, abs=1e-6)
    torch.testing.assert_close(ours[1], plain[1])
    assert (ours[2], plain[2]) == ([False] * 4, [True] * 4)


class WithRealTokensLogits(orpo.ORPOTrainer):
    def concatenated_forward(self, model, batch):
        found = list(super().concatenated_forward(model, batch))
        masks = self.concatenated_inputs(batch, device=self.accelerator.device)["concatenated_attention_mask"]
        assert not masks.all()
        found[2:4] = (logits[mask[:, :-1] == 1] for logits, mask in zip(found[2:4], masks.chunk(2), strict=True))
        return found


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_patched_model_drops_its_padding_and_trains_alike(family, folder, device, pytorch_path):
    model = tiny_model(family).to(device)
    tigon.patch(model)
    ours, plain = run(LigerORPOTrainer, model, folder), run(WithRealTokensLogits, tiny_model(family).to(device), folder)
    assert ours[0] == pytest.approx(plain[0], rel=1e-5, abs=1e-6)
    torch.testing.assert_close(ours[1], plain[1])
    assert ours[2] == [False] * 4


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_mean_logits_with_an_adapter_copy_only_part_of_the_head(softcap, device, monkeypatch):
    shapes = {"hidden": (6, 16), "head": (70, 16), "linear_bias": (70,), "lora_hidden": (6, 3), "lora_weight": (70, 3)}
    x = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    logits = 0.5 * (x["hidden"] @ x["head"].T + x["lora_hidden"] @ x["lora_weight"].T + x["linear_bias"])
    expected = (logits if softcap is None else softcap * torch.tanh(logits / softcap)).mean(-1)
    monkeypatch.setattr(orpo_trainer, "_COPIED_CLASSES", 32)
    monkeypatch.setattr(orpo_trainer, "linear_token_stats", stats := mock.Mock(wraps=tigon.linear_token_stats))
    found = orpo_trainer._mean_logits(**x, logit_scale=0.5, softcap=softcap, memory_budget=0)
    torch.testing.assert_close(found, expected)
    calls = [(len(call.args[1]), call.kwargs["memory_budget"]) for call in stats.call_args_list]
    assert calls == ([(32, 0), (32, 0), (6, 0)] if softcap else [])


def test_with_no_trainer_in_trl_it_imports_and_says_so_when_used():
    with mock.patch.dict(sys.modules, {"trl": mock.Mock(spec=[]), "trl.experimental.orpo": None}):
        spec = importlib.util.find_spec("tigon.compat.liger.orpo_trainer")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    with pytest.raises(ImportError, match="needs a release of TRL that has an ORPOTrainer"):
        module.LigerORPOTrainer(model=None)
