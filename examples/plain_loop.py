"""Train a model on a text file, in a loop of your own.

python examples/plain_loop.py HuggingFaceTB/SmolLM2-135M README.md
"""

from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import tigon


def main(name_or_path: str, text: Path, steps: int = 20, batch: int = 4, length: int = 256, lr: float = 1e-4) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name_or_path)(text.read_text("utf-8")).input_ids)
    windows = tokens.unfold(0, length, 1)

    model = AutoModelForCausalLM.from_pretrained(name_or_path, dtype=torch.float32).to(device).train()
    print(tigon.patch(model))
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)

    for step in range(steps):
        ids = windows[torch.randint(len(windows), (batch,))].to(device)
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss  # with labels, no logits are built
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    typer.run(main)
