"""The `tigon demo` command."""

import importlib.util
from pathlib import Path
from typing import Annotated

import torch
import typer

from tigon.cli.terminal import fail, plain_console
from tigon.demo import DemoError
from tigon.demo.text import python_reference, read_text


def demo(
    model: Annotated[
        str, typer.Option(metavar="NAME", help="A causal language model on the Hugging Face Hub, or its folder.")
    ] = "HuggingFaceTB/SmolLM2-135M",
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="UTF-8 text to train on.", show_default="Python's reference")
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Download nothing: build the named architecture instead.")
    ] = False,
    steps: Annotated[
        int | None, typer.Option(min=3, help="Steps in each run.", show_default="50 on a GPU, 20 on a CPU")
    ] = None,
) -> None:
    """Fine-tune a model twice, plain and patched, and compare loss, speed and memory."""
    try:
        _run(model, read_text(text) if text else python_reference(), random_weights, steps)
    except DemoError as error:
        fail(f"Error: {error}", code=1)


def _run(model: str, text: str, random_weights: bool, steps: int | None) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise DemoError("The demo needs transformers, which is not installed. Run: pip install transformers")
    # Imported late, so that the other commands neither need transformers nor wait for it.
    from tigon.demo.models import Checkpoint, RandomWeights

    source = RandomWeights(model) if random_weights else Checkpoint(model)

    from tigon.demo.compare import compare  # slow to import, so a wrong name is reported first

    try:
        compare(source, text, steps, plain_console(soft_wrap=True))
    except (MemoryError, RuntimeError) as error:
        # PyTorch's CPU allocator raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise DemoError("Out of memory. Close other programs, or choose a smaller --model.") from error
        raise
