"""Which positions of a batch a loss reads."""

import dataclasses
import functools
from typing import Any

import numpy as np
from torch import Tensor

from tigon.patching.batch.bounds import Padding
from tigon.patching.loss import trl_hint


@dataclasses.dataclass
class Scored:
    labels: Tensor  # [rows, length]
    is_shifted: bool
    ignore_index: int = -100

    @staticmethod
    def of(labels: Any, options: dict[str, Any]) -> "Scored | None":
        shifted, ignore_index = options.get("shift_labels"), options.get("ignore_index", -100)
        labels = labels if shifted is None else shifted
        if type(labels) is not Tensor or labels.ndim != 2 or type(ignore_index) is not int:
            return None
        return Scored(labels, shifted is not None, ignore_index)

    def reads(self, padding: Padding) -> bool:
        return bool((self._positions & ~padding.is_real).any())

    @functools.cached_property
    def _positions(self) -> np.ndarray:
        """Bool [rows, length], true where a loss may read.

        Unshifted, a label counts for its position and the one before.
        """
        is_scored = self.labels.cpu().numpy() != self.ignore_index
        if not self.is_shifted:
            is_scored[:, :-1] |= is_scored[:, 1:].copy()
        return is_scored


def trl_labels() -> Scored | None:
    """The labels of TRL's fused head if that is calling the backbone, and else None."""
    given = trl_hint.fused_call_arguments()
    return None if given is None else Scored.of(given.get("labels"), {"shift_labels": given.get("shift_labels")})
