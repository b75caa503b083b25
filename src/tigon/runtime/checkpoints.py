"""Support for `torch.utils.checkpoint` with `use_reentrant=False`.

Its hooks run Python three times for each saved tensor, and a layer with LoRA saves over thirty. So an autograd node
saves one empty tensor instead, whose storage object carries all the others from the recomputation to backward.
"""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor

from tigon.runtime.modes import saving_hooks


def checkpoint_pass() -> tuple[object, bool] | None:
    """The enclosing checkpoint's frame, and whether this is its second pass (the recomputation). None outside one."""
    if (hooks := saving_hooks()) is None:
        return None
    pack = inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, False
    return cells["target_frame_ref"].cell_contents(), True


def bundle(tensors: Sequence[Tensor | None], is_second_pass: bool) -> Tensor:
    """One empty tensor to save in place of all these. Only in the second pass does it carry them.

    Its shape is a hash of their metadata, so that the checkpoint still raises if its two passes save different things.
    """
    digest = hash(tuple([0 if x is None else (x.shape, x.dtype, x.device) for x in tensors]))
    carrier = torch.empty(0, digest % 2**31, dtype=torch.uint8, device="cpu")
    if is_second_pass:  # detached, or an output would keep its own node alive
        carrier.untyped_storage().tensors = [x if x is None else x.detach() for x in tensors]  # type: ignore[attr-defined]
    return carrier


def unbundle(carrier: Tensor) -> list[Tensor | None]:
    """The tensors that `bundle` attached."""
    return carrier.untyped_storage().tensors  # type: ignore[attr-defined]
