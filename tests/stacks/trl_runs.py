"""Runs TRL's trainers on a tiny model, and records what they did and whose code computed it."""

import contextlib
import os
import threading
import uuid
from typing import NamedTuple
from unittest import mock

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl
from patching.compare import assert_as_close
from stacks.trainers import Gradients, own_accelerate_state
from tiny_models import VOCAB, tiny_model
from trl.kernels import ChunkedLogProbFunction
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

import tigon.compat

TRAINERS = ("SFT", "DPO", "KTO", "GRPO", "RLOO")
ONLINE = ("GRPO", "RLOO")
WORDS = [str(i) if i % 2 else "".join(chr(ord("a") + int(digit)) for digit in f"{i:03}") for i in range(VOCAB)]


class Calls(NamedTuple):
    tigon: mock.Mock
    trl: mock.Mock


class Run(NamedTuple):
    metrics: dict[str, float]
    gradients: dict[str, torch.Tensor]
    weights: dict[str, torch.Tensor]
    calls: Calls


@contextlib.contextmanager
def installed():
    tigon.compat.trl.install()
    try:
        yield
    finally:
        tigon.compat.trl.uninstall()


@contextlib.contextmanager
def engine_calls():
    with (
        mock.patch("tigon.compat.trl.logprobs.linear_token_stats", wraps=tigon.linear_token_stats) as ours,
        mock.patch.object(ChunkedLogProbFunction, "apply", wraps=ChunkedLogProbFunction.apply) as theirs,
    ):
        yield Calls(ours, theirs)


@contextlib.contextmanager
def divergence_calls():
    """TRL's calls are those on a model's head, and not those of the adapter's check."""
    theirs, apply = mock.Mock(), ChunkedDivergenceFunction.apply

    def counted(*arguments):
        if threading.current_thread() is threading.main_thread():
            theirs()
        return apply(*arguments)

    with (
        mock.patch("tigon.compat.trl.distillation.linear_divergence", wraps=tigon.linear_divergence) as ours,
        mock.patch.object(ChunkedDivergenceFunction, "apply", counted),
    ):
        yield Calls(ours, theirs)


def no_telemetry():
    return mock.patch.dict(os.environ, CI="1")


def save_model(folder, **settings):
    """With a tokeniser of `WORDS`. TRL loads a reference model from where its model came."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token=WORDS[1]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": WORDS[0], "eos_token": WORDS[2]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    tiny_model(num_hidden_layers=1, **settings).save_pretrained(folder)
    return folder


def _text(seed, length):
    ids = torch.randint(3, VOCAB, (length,), generator=torch.Generator().manual_seed(seed))
    return "".join(f" {WORDS[i]}" for i in ids)


def dataset(name):
    rows = []
    for i in range(4):
        good, bad = _text(10 + i, 5 - i), _text(20 + i, 1 + i)
        answers = {
            "SFT": {"completion": good},
            "DPO": {"chosen": good, "rejected": bad},
            "KTO": {"completion": good, "label": i % 2 == 0},
        }
        # With a column of its own, no run finds another's precomputed log-probabilities in the cache.
        rows.append({"prompt": _text(i, 2 + i), "run": uuid.uuid4().hex} | answers.get(name, {}))
    return datasets.Dataset.from_list(rows)


def _mean_id(completion_ids, **_):
    return [sum(ids) / len(ids) / VOCAB for ids in completion_ids]


def _scripted(model, input_ids, **_):
    """Four tokens, or three with the end token, whatever the model is. A rounding can change what it would sample."""
    ids = torch.randint(3, VOCAB, (len(input_ids), 4), generator=torch.Generator().manual_seed(0))
    ids[0, 2:] = torch.tensor([2, 0])
    return torch.cat([input_ids, ids.to(input_ids.device)], dim=1)


def trainer_for(name, model, output, parts=None, **arguments):
    """`parts` go to the trainer, and `arguments` to its config. What shapes the loss stays at TRL's default."""
    defaults = {
        "use_cpu": model.device.type == "cpu",
        "max_steps": 2,
        "per_device_train_batch_size": 4,
        "optim": "sgd",  # Adam would blow a rounding of a tiny gradient up to a whole step
        "learning_rate": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    parts = {"train_dataset": dataset(name), **(parts or {})}
    if name in ONLINE:
        defaults |= {"num_generations": 2, "max_completion_length": 4}
        parts["reward_funcs"] = _mean_id
    if name == "Distillation":
        defaults["max_completion_length"] = 4
    config = getattr(trl, f"{name}Config")(str(output), **defaults | arguments)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model.name_or_path)
    transformers.set_seed(0)
    with no_telemetry():
        return getattr(trl, f"{name}Trainer")(model=model, args=config, processing_class=tokenizer, **parts)


def run(name, folder, device, *, before=None, after=None, dtype=torch.float32, scripted=False, **options):
    """Trains for two steps. `before` gets the model before the trainer is built, and `after` gets the trainer."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    script = mock.patch.object(transformers.GenerationMixin, "generate", _scripted)
    with (
        own_accelerate_state(),
        divergence_calls() if name == "Distillation" else engine_calls() as calls,
        script if scripted else contextlib.nullcontext(),
        mock.patch("gc.collect"),  # a trainer's calls of it take longer than its steps
    ):
        if before:
            before(model)
        trainer = trainer_for(name, model, folder / "output", **options)
        if after:
            after(trainer)
        trainer.add_callback(recorder := Gradients())
        trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    metrics = {f"{key} at step {log['step']}": x for log in logs for key, x in log.items() if "time" not in key}
    assert metrics and all(gradient.any() for gradient in recorder.found.values())
    return Run(metrics, recorder.found, trainer.model.state_dict(), calls)


def assert_took_over(ours, plain):
    assert ours.calls.tigon.call_count == plain.calls.trl.call_count > 0
    assert ours.calls.trl.call_count == plain.calls.tigon.call_count == 0


def assert_same_training(ours, plain):
    """In fp32. A metric may be a difference of two sums of log-probabilities near 30, where a rounding is 2e-6."""
    assert_took_over(ours, plain)
    assert ours.metrics == pytest.approx(plain.metrics, rel=1e-5, abs=1e-5)
    torch.testing.assert_close(ours.gradients, plain.gradients)
    torch.testing.assert_close(ours.weights, plain.weights)


def assert_as_accurate(ours, plain, exact):
    """In bf16, against a plain run in fp32."""
    assert_took_over(ours, plain)
    assert_as_close(ours.gradients, plain.gradients, {k: x.cpu() for k, x in exact.gradients.items()}, torch.bfloat16)
    assert ours.metrics.keys() == plain.metrics.keys()
    for key, truth in exact.metrics.items():
        rounding = torch.finfo(torch.bfloat16).eps * max(1, abs(truth))
        assert abs(ours.metrics[key] - truth) <= 3 * abs(plain.metrics[key] - truth) + rounding, key
