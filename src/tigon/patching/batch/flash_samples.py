"""Where transformers' flash attention sees packed samples. It gets no mask, and reads the layer's keywords."""

from typing import Any

import numpy as np
from torch import Tensor

from tigon.patching.batch.bounds import Bounds
from tigon.patching.batch.masks import Sequences
from tigon.runtime.device import is_capturing
from tigon.runtime.modes import is_symbolic

_VARLEN = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


def uses_flash(model: Any) -> bool:
    return "flash" in (model.config._attn_implementation or "")


def samples_in(hidden: Tensor, kwargs: dict[str, Any]) -> Sequences | None:
    """The packed samples in a layer's call with no padding. None unless the batch is one row of several samples."""
    if len(hidden) != 1 or hidden.is_meta or is_symbolic() or is_capturing(hidden.device):
        return None
    length, positions = hidden.shape[1], kwargs.get("position_ids")
    if all(kwargs.get(name) is not None for name in _VARLEN):
        starts = np.isin(np.arange(length), kwargs[_VARLEN[0]].cpu().numpy())
    elif type(positions) is Tensor and positions.shape == (1, length) and length > 1:
        starts = (found := positions[0].cpu().numpy()) == found.min()
    else:
        return None
    if not starts[1:].any():
        return None
    return Sequences.of((1, length), Bounds.of_sequences(starts.cumsum(), hidden.device, True, None))
