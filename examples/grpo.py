"""Teach a model to write digits, with TRL's GRPO trainer on Tigon's kernels. It needs `pip install trl`.

python examples/grpo.py distilbert/distilgpt2 output
"""

from pathlib import Path

import torch
import typer
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

import tigon

PROMPTS = ["The final score was", "It all began in", "The ticket costs", "She lives at", "Turn to page", "We counted"]


def share_of_digits(completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def main(name_or_path: str, output: Path, steps: int = 15, length: int = 8, lr: float = 5e-5) -> None:
    model = AutoModelForCausalLM.from_pretrained(name_or_path, dtype=torch.float32)
    tigon.patch(model)  # the layers
    tigon.compat.trl.install()  # log-probabilities and entropy

    on_cpu = not torch.accelerator.is_available()
    config = GRPOConfig(
        str(output),
        max_steps=steps,
        learning_rate=lr,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=length,
        bf16=not on_cpu,
        use_cpu=on_cpu,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = GRPOTrainer(model, share_of_digits, config, train_dataset=Dataset.from_dict({"prompt": PROMPTS}))
    trainer.train()
    rewards = [log["reward"] for log in trainer.state.log_history if "reward" in log]
    print(f"share of digits: {rewards[0]:.2f} at first, {rewards[-1]:.2f} at last")
    trainer.save_model()


if __name__ == "__main__":
    typer.run(main)
