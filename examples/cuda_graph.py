"""Capture a whole training step in a CUDA graph, so that a small model no longer waits for the host. It needs a GPU.

python examples/cuda_graph.py HuggingFaceTB/SmolLM2-135M README.md
"""

from pathlib import Path

import torch
import typer
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import tigon

# While capturing, transformers builds a dense mask, which slows attention. It builds none for a name that it does not
# know. That suits full causal attention on rows with no padding, and not a sliding window.
AttentionInterface.register("unmasked", AttentionInterface()["sdpa"])


def main(name_or_path: str, text: Path, steps: int = 20, batch: int = 4, length: int = 256, lr: float = 1e-4) -> None:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name_or_path)(text.read_text("utf-8")).input_ids)
    windows = tokens.unfold(0, length, 1)
    model = AutoModelForCausalLM.from_pretrained(name_or_path, dtype=torch.bfloat16, attn_implementation="unmasked")
    print(tigon.patch(model.cuda().train()))
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True, capturable=True)
    ids = windows[:batch].cuda()  # the graph reads this memory

    def train_step() -> torch.Tensor:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # compiles the kernels, and makes the optimizer's state
        train_step()
        train_step()
    with torch.cuda.graph(graph, stream=stream):
        loss = train_step()

    for step in range(steps):
        ids.copy_(windows[torch.randint(len(windows), (batch,))])
        graph.replay()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    typer.run(main)
