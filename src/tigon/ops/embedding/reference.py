"""The embedding in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def embedding(ids: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    return F.embedding(ids if ids.dtype == torch.int32 else ids.long(), weight, padding_idx)
