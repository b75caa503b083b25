"""A scenario's step in a plain loop and through `Trainer`, with and without `graphs=True`. It needs a GPU.

    python benchmarks/training_loops.py short padded-small qlora-8b padded --output FILE

Each run has the device to itself, so that its reserved memory is its own. It makes two passes over the scenario's 12
batches, or five to capture every bucket. The time is the last pass's mean step, by the host's clock, and the memory is
the peak of all passes. `Trainer` has its defaults, so it also clips the gradients and reads each loss.
Each run adds a line of JSON to the output, which `docs/figures.py` reads.
"""

import gc
import json
import tempfile
import time
from pathlib import Path

import torch
import transformers
import typer

import tigon
from tigon.bench import ragged
from tigon.bench.architectures import enable_checkpointing
from tigon.bench.scenarios import SCENARIOS
from tigon.bench.step import Step, draw_inputs, optimizer_for, prepare
from tigon.patching.batch.graphs import graph_bytes


def now():
    torch.accelerator.synchronize()
    return time.perf_counter()


def plain_loop(model, scenario, batches, passes):
    """Returns when each pass ended."""
    step, ends = Step(model, optimizer_for(model, scenario), scenario), []
    for _ in range(passes):
        for batch in batches:
            step(**batch)
        ends.append(now())
    return ends


def trainer(model, scenario, batches, passes):
    class Clock(transformers.TrainerCallback):
        def on_epoch_end(self, *_, **__):
            ends.append(now())

    ends, data = [], [{name: x.cpu() for name, x in batch.items()} for batch in batches]
    options = {"num_train_epochs": passes, "per_device_train_batch_size": 1, "learning_rate": 1e-6}
    options |= {"bf16": scenario.autocast, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, remove_unused_columns=False, **options)
        run = transformers.Trainer(model, arguments, lambda rows: rows[0], data, callbacks=[Clock])
        run.remove_callback(transformers.PrinterCallback)
        run.train()
    run.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    run.accelerator.free_memory()
    return ends


LOOPS = {"plain loop": plain_loop, "Trainer": trainer}


def run(model, scenario, batches, loop, graphs):
    gc.collect()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    tigon.patch(model, graphs=graphs)
    *_, start, end = LOOPS[loop](model, scenario, batches, 5 if graphs else 2)
    figures = {"ms": 1e3 * (end - start) / len(batches), "reserved_bytes": torch.accelerator.max_memory_reserved()}
    figures["graph_bytes"] = graph_bytes(model)
    tigon.unpatch(model)
    return figures


def main(names: list[str], output: Path = Path("loops.jsonl")):
    device = torch.device("cuda")
    for name in names:
        model, _ = prepare(scenario := SCENARIOS[name], device)
        if scenario.checkpointing:
            enable_checkpointing(model)
        if scenario.ragged:
            batches = ragged.draw_batches(scenario, [name], model.config.vocab_size, device).timed[name]
        else:
            batches = [draw_inputs(model, scenario) for _ in range(ragged.TIMED)]
        for loop in LOOPS:
            for graphs in (False, True):
                labels = {"device": torch.cuda.get_device_name(), "scenario": name, "loop": loop, "graphs": graphs}
                print(line := json.dumps(labels | run(model, scenario, batches, loop, graphs)))
                with output.open("a") as file:
                    print(line, file=file)
        del model, _


if __name__ == "__main__":
    typer.run(main)
