"""The batches to train on, drawn from the text's tokens."""

import torch
from torch import Tensor

from tigon.bench import chat

PASSES = 4  # a run this short shows a falling loss only if it meets its text more than once


def draw_batches(tokens: Tensor, steps: int, sequences: int, length: int) -> Tensor:
    """[steps, sequences, length] random windows, on only so much of `tokens` that each is seen about `PASSES` times."""
    windows = tokens[: max(length, steps * sequences * length // PASSES)].unfold(0, length, 1)
    return windows[torch.randint(len(windows), (steps, sequences), generator=torch.Generator().manual_seed(0))]


def draw_samples(tokens: Tensor, steps: int, sequences: int, length: int) -> list[dict[str, Tensor]]:
    """Padded batches of windows whose lengths are spread as those of chats are, up to `length`."""
    drawn = chat.draw_lengths(steps, sequences, length)
    # The widest batch goes second, since that is the step whose memory is measured.
    drawn.insert(1, drawn.pop(drawn.index(max(drawn, key=max))))
    windows = draw_batches(tokens[: max(length, sum(map(sum, drawn)) // PASSES)], steps, sequences, length)
    return [chat.padded(ids, lengths, prompt=0) for ids, lengths in zip(windows, drawn, strict=True)]
