"""Train a model on a text file, sharded with FSDP2.

torchrun --standalone --nproc-per-node 2 examples/fsdp2.py HuggingFaceTB/SmolLM2-135M README.md
"""

from pathlib import Path

import torch
import torch.distributed as dist
import typer
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import tigon


def main(name_or_path: str, text: Path, steps: int = 20, batch: int = 4, length: int = 256, lr: float = 1e-4) -> None:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name_or_path)(text.read_text("utf-8")).input_ids)
    windows = tokens.unfold(0, length, 1)

    model = AutoModelForCausalLM.from_pretrained(name_or_path, dtype=torch.float32).train()
    tigon.patch(model)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.base_model.layers, model):
        fully_shard(module, mp_policy=policy)  # the first call joins torchrun's ranks, and picks each one's device
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)

    generator = torch.Generator().manual_seed(dist.get_rank())
    for step in range(steps):
        ids = windows[torch.randint(len(windows), (batch,), generator=generator)].to(model.device)
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
