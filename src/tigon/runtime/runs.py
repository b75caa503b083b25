"""Splits logits into matrices that the kernels can address without a copy."""

from collections.abc import Iterator

from torch import Tensor

from tigon.runtime.layout import as_rows

_WORTH_A_LAUNCH = 2**24  # logits; fewer are copied sooner than a kernel is launched, and cannot fill a device


def in_runs(*logits: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
    """Yields slices of the tokens, each with its rows of these tensors as matrices. They have one shape, not empty.

    The usual `logits[:, :-1]` is no matrix. A copy would triple the bytes moved, so it goes a sequence at a time.
    """
    shape = logits[0].shape
    has_gaps = len(shape) == 3 and any(x.stride(0) != shape[1] * x.stride(1) for x in logits)
    if has_gaps and shape[1] * shape[2] >= _WORTH_A_LAUNCH:
        for sequence in range(shape[0]):
            yield slice(sequence * shape[1], (sequence + 1) * shape[1]), [as_rows(x[sequence]) for x in logits]
    else:
        yield slice(None), [as_rows(x) for x in logits]
