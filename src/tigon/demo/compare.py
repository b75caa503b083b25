"""The demo from start to end."""

import gc

import torch
import transformers
from rich.console import Console

from tigon.demo import DemoError
from tigon.demo.batches import draw_samples
from tigon.demo.memory import capacity, weight_bytes
from tigon.demo.models import Checkpoint, RandomWeights
from tigon.demo.tables import cost_table, loss_table
from tigon.demo.training import train
from tigon.patching import explain, patch
from tigon.runtime.device import default_device, limits

MIN_TOKENS = 128
_NO_GPU_NOTE = (
    "Tigon's kernels need a GPU. On a CPU the patched model runs Tigon's PyTorch code,\n"
    "so this run shows the gain from skipping padding, not how fast the kernels are."
)
_OLD_GPU_NOTE = (
    "This GPU is too old for Tigon's kernels. The patched model runs Tigon's PyTorch code,\n"
    "so this run shows what the loss and skipping padding save, not how fast the kernels are."
)


def compare(source: Checkpoint | RandomWeights, text: str, steps: int | None, console: Console) -> None:
    """Train `source` plain and then patched, from the same weights on the same batches, and print both runs."""
    device = default_device()
    if device.type in ("cuda", "xpu"):
        dtype, steps, length = torch.bfloat16, steps or 50, 1024
        sequences = min(max(int(capacity(device) / 2e9), 1), 16)
    else:
        device, dtype, steps, length, sequences = torch.device("cpu"), torch.float32, steps or 20, 128, 8
    # AdamW's small updates and moments vanish in fp16, so a card without bf16 keeps its weights in fp32.
    fp16 = not limits(device).bf16
    dtype = torch.float32 if fp16 else dtype

    tokens = torch.tensor(source.encode(text))
    if len(tokens) < MIN_TOKENS:
        raise DemoError(f"The text is too short: it has {len(tokens)} tokens, and the demo needs {MIN_TOKENS}.")
    meta_model = source.load(torch.device("meta"), dtype)
    _check_fits(meta_model, device)
    context = getattr(meta_model.config.get_text_config(), "max_position_embeddings", 0)
    length = min(length, len(tokens), context if context > 0 else length)

    precision = "float16, with float32 weights and loss scaling" if fp16 else str(dtype).removeprefix("torch.")
    console.print(f"Fine-tuning {source.title}, on {device} in {precision}.")
    if device.type == "cpu":
        console.print(_NO_GPU_NOTE)
    elif not limits(device).kernels:
        console.print(_OLD_GPU_NOTE)
    while True:
        batches = draw_samples(tokens, steps, sequences, length)
        padding = 1 - torch.cat([batch["attention_mask"].flatten() for batch in batches]).float().mean()
        console.print(
            f"Each run takes {steps} steps of {sequences} x up to {length} tokens, {padding:.0%} of them padding.\n"
        )
        try:
            plain = train(source.load(device, dtype), batches, "plain", fp16)
            break
        except torch.OutOfMemoryError:
            if sequences == 1:
                raise
        console.print("The plain model ran out of memory, so the batch is halved.")
        sequences //= 2
        _release_memory(device)
    _release_memory(device)

    model = source.load(device, dtype)
    patch(model)
    _release_memory(device)  # the patch leaves garbage, which would otherwise be freed during the measurement
    patched = train(model, batches, "patched", fp16)
    console.print(f"\nWhat the last step ran:\n\n{explain(model)}\n")
    console.print(loss_table(plain, patched), cost_table(plain, patched))


def _check_fits(model: transformers.PreTrainedModel, device: torch.device) -> None:
    """Refuse before the weights are downloaded, and before the system kills a process that outgrows its memory."""
    needed, available = 4 * weight_bytes(model), capacity(device)  # weights, gradients and AdamW's two moments
    if needed > available:
        raise DemoError(
            f"Out of memory: training this model takes at least {needed / 1e9:.1f} GB, "
            f"and {device} has {available / 1e9:.1f} GB. Choose a smaller --model."
        )


def _release_memory(device: torch.device) -> None:
    """Free the last run's model, which would otherwise count in the next run's peak."""
    gc.collect()
    if device.type != "cpu":
        torch.accelerator.empty_cache()
