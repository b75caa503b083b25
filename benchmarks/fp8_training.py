"""Trains a Llama of 100M parameters from scratch on the bytes of a text file, in bf16 or in FP8. It needs a GPU.

    python benchmarks/fp8_training.py train TEXT FOLDER --seed 0 --fp8
    python benchmarks/fp8_training.py plot FOLDER CHART.svg

The weights are fp32, under bf16 autocast. A seed sets the first weights and the order of the batches. The last 1% of
the text is held out, and scored in bf16 at the end.
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import transformers
import typer

import tigon

SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "num_attention_heads": 16}
ROWS, LENGTH, RATE, WARM_UP = 16, 512, 6e-4, 100
SMOOTHING = 20  # steps to a point of the chart

app = typer.Typer(help=__doc__)


@app.command()
def train(text: Path, folder: Path, seed: int = 0, fp8: bool = False, steps: int = 1000, device: str = "cuda"):
    data = torch.from_numpy(np.fromfile(text, np.uint8))
    rows = data[: len(data) // LENGTH * LENGTH].view(-1, LENGTH).long().to(device)
    seen, held_out = rows.tensor_split([len(rows) * 99 // 100])
    if len(seen) < ROWS * steps:
        raise typer.BadParameter(f"{steps} steps need {ROWS * LENGTH * steps} bytes to train on", param_hint="TEXT")
    torch.manual_seed(seed)
    with torch.device(device):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **SIZES))
    batches = seen[torch.randperm(len(seen))].split(ROWS)[:steps]
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, WARM_UP, steps)

    def loss_of(ids):
        with torch.autocast(device, torch.bfloat16):
            return model(input_ids=ids, labels=ids).loss

    tigon.patch(model, fp8=fp8)
    losses = []
    for ids in batches:
        (loss := loss_of(ids)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    layers = len(tigon.explain(model).fused["fp8"])
    tigon.unpatch(model)
    with torch.no_grad():
        final = sum(loss_of(ids).item() * len(ids) for ids in held_out.split(ROWS)) / len(held_out)
    name = f"{'FP8' if fp8 else 'bf16'}, seed {seed}"
    print(f"{name}: {model.num_parameters()} parameters, {layers} layers in FP8, held-out loss {final:.4f}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(torch.stack(losses).tolist()))


@app.command()
def plot(folder: Path, chart: Path):
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tigon"}
    figure, (losses, gaps) = plt.subplots(2, figsize=(7, 4.5), sharex=True, height_ratios=(2, 1), layout="constrained")
    for file in sorted(folder.glob("bf16*.json")):
        pair = file, file.with_stem(file.stem.replace("bf16", "FP8"))
        bf16, fp8 = (np.reshape(json.loads(each.read_text()), (-1, SMOOTHING)).mean(1) for each in pair)
        steps = SMOOTHING * np.arange(1, len(bf16) + 1)
        (line,) = losses.plot(steps, bf16, label=pair[0].stem, linewidth=3, alpha=0.35)
        losses.plot(steps, fp8, "--", label=pair[1].stem, linewidth=1, color=line.get_color())
        gaps.plot(steps, 100 * (fp8 / bf16 - 1), linewidth=1, color=line.get_color())
    losses.set(ylabel="Training loss, nats a byte")
    losses.legend(frameon=False)
    gaps.axhline(0, color="grey", linewidth=0.5)
    gaps.set(xlabel="Step", ylabel="FP8 over bf16, %")
    figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    app()
