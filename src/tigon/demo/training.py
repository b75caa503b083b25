"""One measured fine-tuning run."""

import dataclasses
import statistics
import time

import torch
import transformers
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from tigon.demo.memory import peak_bytes

# The first step compiles kernels and makes the optimizer's state, so the second is the first to reach the peak.
UNTIMED_STEPS = 2


@dataclasses.dataclass(frozen=True)
class Run:
    losses: list[float]
    tokens_per_second: float  # padding does not count
    peak_bytes: int


def train(model: transformers.PreTrainedModel, batches: list[dict[str, Tensor]], label: str, fp16: bool = False) -> Run:
    """Take an AdamW step on each batch. Memory is measured on the untimed steps, since that slows a CPU.

    With `fp16`, an fp32 model runs under autocast, and its loss is scaled.
    """
    # Dropout stays off, since unpadded layers would draw other masks. The loss is fused only in training mode, so the
    # outermost module alone is put in it.
    model.eval().training = True
    width = model.config.get_text_config().hidden_size
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.15 / width, fused=True)  # a wider model needs less
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(batches) // 5, len(batches))
    # The scale starts low: each overflow skips a step, and a short run has none to spare.
    scaler = torch.GradScaler(model.device.type, init_scale=2.0**10, enabled=fp16)
    losses: list[float] = []
    seconds: list[float] = []

    # Redrawn only between steps, so that drawing is never timed.
    progress = Progress(console=Console(stderr=True), auto_refresh=False)
    task = progress.add_task(f"{label:7}", total=len(batches))

    def take_steps(batches: list[dict[str, Tensor]]) -> None:
        for batch in batches:
            start = time.perf_counter()
            with torch.autocast(model.device.type, torch.float16, enabled=fp16):
                loss = model(**batch, use_cache=False).loss
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
            losses.append(loss.item())  # waits for the device to finish the step
            seconds.append(time.perf_counter() - start)
            progress.update(task, advance=1, refresh=True)

    tokens = [int(batch["attention_mask"].sum()) for batch in batches]
    batches = [{name: x.to(model.device) for name, x in batch.items()} for batch in batches]
    with progress:
        peak = peak_bytes(model, lambda: take_steps(batches[:UNTIMED_STEPS]))
        take_steps(batches[UNTIMED_STEPS:])
    speeds = [count / spent for count, spent in zip(tokens, seconds, strict=True)]
    return Run(losses, statistics.median(speeds[UNTIMED_STEPS:]), peak)  # a later step may compile a kernel too
