"""Splits sequences into chunks of equal length, for the PyTorch code. The host never reads the bounds."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tigon.runtime.sizes import ceil_div

CHUNK = 64


class Chunks:
    """Lays [batch, tokens, heads, width] out as [rows, slots, heads, CHUNK, width], and pads it with zeros.

    With bounds there is one row, in which sequence s has the slots from `cu_seqlens[s] // CHUNK + s` on. A padding
    token has g = 0 and beta = 0, so it leaves the state as it is.
    """

    def __init__(self, x: Tensor, cu_seqlens: Tensor | None) -> None:
        self._shape = batch, length = x.shape[:2]
        self._places = None
        if cu_seqlens is None or len(cu_seqlens) == 1:
            self.sequences = self._rows = batch if cu_seqlens is None else 0
            self._slots = max(ceil_div(length, CHUNK), 1)
            return
        self.sequences, bounds = len(cu_seqlens) - 1, cu_seqlens.long().contiguous()
        self._rows, self._slots = 1, batch * length // CHUNK + self.sequences
        token, slot = (torch.arange(count, device=x.device) for count in (batch * length, self._slots))
        edges = bounds // CHUNK + torch.arange(len(bounds), device=x.device)
        sequence = torch.searchsorted(bounds, token, right=True) - 1
        self._places = token + (edges * CHUNK - bounds)[sequence]
        self._owners, self._ends = torch.searchsorted(edges, slot, right=True) - 1, (edges[:-1], edges[1:] - 1)

    def split(self, x: Tensor) -> Tensor:
        """From [batch, tokens, heads, width] to the chunked layout."""
        size = self._slots * CHUNK
        if self._places is None:
            x = x.reshape(self._rows, self._shape[1], *x.shape[2:])
            x = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, size - x.shape[1]))
        else:
            x = x.new_zeros(size, *x.shape[2:]).index_copy(0, self._places, x.flatten(0, 1))[None]
        return x.unflatten(1, (self._slots, CHUNK)).transpose(2, 3).contiguous()

    def join(self, x: Tensor) -> Tensor:
        """The inverse of `split`."""
        x = x.transpose(2, 3).flatten(1, 2)
        x = x[:, : self._shape[1]] if self._places is None else x[0].index_select(0, self._places)
        return x.reshape(*self._shape, *x.shape[-2:])

    def scan(
        self, step: Callable[..., tuple[Tensor, Tensor]], initial: Tensor, inputs: Sequence[Tensor], back: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Runs `state, result = step(state, *inputs of a slot)` along each sequence, or `back` along it.

        Returns the state that each slot was given, each slot's result, and each sequence's last state.
        """
        slots, order = list(zip(*(x.unbind(1) for x in inputs), strict=True)), slice(None, None, -1 if back else 1)
        if self._places is not None:
            is_first = self._ends[back][self._owners] == torch.arange(self._slots, device=initial.device)
            restarts = list(zip(is_first.unbind(), initial[self._owners].unbind(), strict=True))
        state, steps = initial[: self._rows], []
        for slot in range(self._slots)[order]:
            given = state if self._places is None else torch.where(*restarts[slot], state)
            state, result = step(given, *slots[slot])
            steps.append((given, result, state))
        before, results, after = zip(*steps[order], strict=True)
        final = state if self._places is None else torch.cat(after).index_select(0, self._ends[not back])
        return torch.stack(before, 1), torch.stack(results, 1), final
