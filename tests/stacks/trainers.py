"""Runs `transformers.Trainer` on a few tiny sequences, and records what it did."""

import contextlib
import os
from unittest import mock

import torch
import transformers
from accelerate.state import AcceleratorState
from patching.compare import gradients
from tiny_models import tiny_batch
from torch.nn.utils.rnn import pad_sequence

SEQUENCES = [
    {key: x[0] for key, x in tiny_batch(1, length, seed=length).items()} for length in (12, 5, 9, 4, 7, 11, 6, 10)
]


def padded(sequences):
    ids = pad_sequence([sequence["input_ids"] for sequence in sequences], batch_first=True)
    labels = pad_sequence([sequence["labels"] for sequence in sequences], batch_first=True, padding_value=-100)
    return {"input_ids": ids, "labels": labels, "attention_mask": (ids != 0).long()}


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.found = {}

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.found |= {f"{name} at step {state.global_step}": x for name, x in gradients(model).items()}


def trainer_for(model, folder, *, parts=None, cls=transformers.Trainer, **arguments):
    """`parts` go to the trainer, and `arguments` to its `TrainingArguments`."""
    device = next(model.parameters()).device
    defaults = {
        "use_cpu": device.type == "cpu",
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 4,
        "optim": "sgd",  # Adam would blow a rounding of a tiny gradient up to a whole step
        "learning_rate": 0.1,
        "max_grad_norm": 1e9,  # clips nothing, but takes a loss scale off before the gradients are recorded
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    data = {"train_dataset": SEQUENCES, "eval_dataset": SEQUENCES, "data_collator": padded}
    trainer = cls(model, transformers.TrainingArguments(str(folder), **defaults | arguments), **data | (parts or {}))
    if trainer.accelerator.scaler is not None:  # the first steps would overflow at the default scale
        trainer.accelerator.scaler = torch.amp.GradScaler(device.type, init_scale=256)
    return trainer


def train(trainer, **options):
    """The mean loss, and the gradients of every step."""
    trainer.add_callback(recorder := Gradients())
    loss = trainer.train(**options).training_loss
    assert recorder.found
    return {"loss": torch.tensor(loss, dtype=torch.float64)} | recorder.found


def on_cpu(results):
    return {name: x.cpu() for name, x in results.items()}


@contextlib.contextmanager
def built_logits(model):
    """For each call of the model, whether it returned logits."""
    found = []
    with model.register_forward_hook(lambda module, args, output: found.append(output.logits is not None)):
        yield found


@contextlib.contextmanager
def own_accelerate_state():
    """A trainer leaves its settings in the environment and in accelerate's singletons."""
    with mock.patch.dict(os.environ):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
