"""Low-rank adapters: `y += scale * low @ b.T`, where `low = dropout(x) @ a.T`.

Those that share `x` are cast into one tensor, with their ranks padded alike. They then share each pass over `x`, and
autograd saves only that tensor. Their matmuls may have another dtype than the layer's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.ops.linear.lora import masks, plain
from tigon.runtime.operator import lazy_import
from tigon.runtime.sizes import power_of_two_above, round_up

_MAX_KERNEL_RANK = 64  # past this rank, a matmul with no dropout goes to cuBLAS

_launchers = lazy_import("tigon.ops.linear.lora.launchers")


class Lora(NamedTuple):
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    dropout: float = 0.0  # below 1


class Adapters(NamedTuple):
    """All adapters of the layers that read one input. Methods take an adapter's index as `at`."""

    dtype: torch.dtype  # of their matmuls
    kernels: bool
    inputs: int
    outputs: tuple[int, ...]
    ranks: tuple[int, ...]
    scales: tuple[float, ...]
    thresholds: tuple[int, ...]
    packed: Any = None  # each a, as [rank, inputs], and then each b, as [rank, outputs]

    @classmethod
    def of(cls, loras: Sequence[Lora], dtype: torch.dtype, kernels: bool) -> "Adapters":
        each = [(len(b), len(a), scale, masks.threshold_of(dropout)) for a, b, scale, dropout in loras]
        return cls(dtype, kernels, loras[0].a.shape[1], *zip(*each, strict=True))  # type: ignore[arg-type]

    @property
    def rank(self) -> int:
        """The rank to which all are padded."""
        most = max(self.ranks)
        return max(power_of_two_above(most), 16) if most <= _MAX_KERNEL_RANK else round_up(most, _MAX_KERNEL_RANK)

    @property
    def has_dropout(self) -> bool:
        return any(self.thresholds)

    def pack(self, loras: Sequence[Lora]) -> Tensor:
        """Casts every a and b into one new tensor, laid out as `packed`."""
        size = self.rank * sum(self.inputs + outputs for outputs in self.outputs)
        own = self._replace(packed=loras[0].a.new_empty(size, dtype=self.dtype))
        pairs, places = [(each.a, each.b) for each in loras], range(len(loras))
        (_launchers() if self.kernels else plain).pack(pairs, own._a(), [own._b(at) for at in places])
        return own.packed

    def unpacked(self, at: int) -> Lora:
        return Lora(self._a()[at], self._b(at).t(), self.scales[at])

    def low_ranks(self, x: Tensor, key: Tensor | None) -> Tensor:
        """Each adapter's `dropout(x) @ a.T`, as [adapters, tokens, rank]."""
        return self._matmuls(key).down(x, self._a(), key, self.thresholds)

    def masked(self, at: int, x: Tensor, key: Tensor, total: Tensor | None = None) -> Tensor:
        """`x` with zeros where this adapter drops it, added to any `total`."""
        out = x.new_empty(x.shape) if total is None else total
        (_launchers() if self.kernels else plain).mask(x, key, at, self.thresholds[at], out, total is not None)
        return out

    def update(self, at: int, low: Tensor, y: Tensor, add: bool, bias: Tensor | None = None) -> None:
        """Adds this adapter's `scale * low @ b.T` to `y`, or without `add` writes it there, with any bias."""
        self._matmuls().up(low[at : at + 1], self._b(at)[None], None, (0,), self.scales[at], bias, y, add)

    def b_gradient(self, at: int, d_y: Tensor, low: Tensor, d_low: Tensor, dtype: torch.dtype | None) -> Tensor:
        """Returns the gradient of this adapter's b, and fills its part of `d_low`."""
        d_b, scale = d_y.new_empty(self.outputs[at], self.ranks[at], dtype=dtype or self.dtype), self.scales[at]
        low_scale = scale * masks.keep_scale(self.thresholds[at])
        self._matmuls().b_gradient(d_y, low[at], self._b(at), scale, low_scale, d_b, d_low[at])
        return d_b

    def input_gradient(self, d_low: Tensor, key: Tensor | None, dtype: torch.dtype, total: Any = None) -> Tensor:
        """The input's gradient through all adapters, added to `total` if that is given."""
        d_x = d_low.new_empty(d_low.shape[1], self.inputs, dtype=dtype) if total is None else total
        self._matmuls(key).up(d_low, self._a(), key, self.thresholds, 1.0, None, d_x, total is not None)
        return d_x

    def a_gradients(self, x: Tensor, d_low: Tensor, key: Tensor | None, dtype: torch.dtype) -> list[Tensor]:
        d_a = self._matmuls(key).a_gradient(x, d_low, key, self.thresholds, dtype)
        return [d_a[at, :rank] for at, rank in enumerate(self.ranks)]

    def _a(self) -> Tensor:
        shape = len(self.ranks), self.rank, self.inputs
        return self.packed[: shape[0] * shape[1] * shape[2]].view(shape)

    def _b(self, at: int) -> Tensor:
        start = self.rank * (len(self.ranks) * self.inputs + sum(self.outputs[:at]))
        return self.packed[start : start + self.rank * self.outputs[at]].view(self.rank, self.outputs[at])

    def _matmuls(self, key: Tensor | None = None) -> Any:
        """The module that runs the matmuls: the Triton launchers, or the PyTorch code."""
        return _launchers() if self.kernels and (key is not None or self.rank <= _MAX_KERNEL_RANK) else plain
