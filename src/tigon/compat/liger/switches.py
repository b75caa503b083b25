"""Turns Liger's switches into a patch of one model."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from tigon.compat import trl
from tigon.compat.liger.forward_arguments import LigerOwner
from tigon.compat.liger.layers import liger_relu_squared
from tigon.patching import Fusion, find_owners, fuse, is_centred, patch, runs_class_forward, unfuse, unpatch

FUSED, PLAIN = "fused_linear_cross_entropy", "cross_entropy"
NAMES = ("rope", PLAIN, FUSED, "layer_norm", "rms_norm", "swiglu", "geglu", "relu_squared")


@dataclass(frozen=True)
class Switches:
    fused_loss: bool
    plain_loss: bool
    rope: bool
    rms_norm: bool
    layer_norm: bool
    mlp: bool
    relu_squared: bool

    @staticmethod
    def of(defaults: Mapping[str, bool], given: Mapping[str, Any]) -> "Switches":
        """Combines the `given` switches with the `defaults` of Liger's function for this model.

        Liger leaves a layer alone by default only where it lacks the kernel. So a layer is fused unless its switch is
        given as false, or the call leaves all that function's switches off.
        """
        given = {name: bool(given[name]) for name in NAMES if name in given}
        chosen = {**defaults, **given}
        if given.get(FUSED) and given.get(PLAIN):
            raise ValueError(f"{PLAIN} and {FUSED} are both true; expected at most one of them")
        otherwise = any(chosen.values())
        rms_norm = given.get("rms_norm", otherwise)
        gating, other_gating = ("geglu", "swiglu") if "geglu" in defaults else ("swiglu", "geglu")
        return Switches(
            fused_loss=chosen.get(FUSED, False) and not given.get(PLAIN),
            plain_loss=chosen.get(PLAIN, False),
            rope=given.get("rope", otherwise),
            rms_norm=rms_norm,
            layer_norm=given.get("layer_norm", defaults.get("layer_norm") or rms_norm),
            mlp=given.get(gating, given.get(other_gating, otherwise)),
            relu_squared=given.get("relu_squared", otherwise),
        )

    def apply(self, model: nn.Module) -> None:
        norms = self.rms_norm or self.layer_norm
        if norms or self.rope or self.mlp:
            gated = dict.fromkeys(("mlp", "experts", "projections"), self.mlp)
            patch(model, loss=False, norms=norms, rope=self.rope, embedding=self.fused_loss, **gated)
        else:
            unpatch(model)
        for module in model.modules():
            if (is_layer_norm := is_centred(module)) is not None:
                if not (self.layer_norm if is_layer_norm else self.rms_norm):
                    unfuse(module)
            elif self.relu_squared and _is_relu_squared(module):
                fuse(module, _ReLUSquared())
        if self.fused_loss or self.plain_loss:
            for _, owner, head_path in list(find_owners(model)):
                fuse(owner, LigerOwner(head_path, None, keeps_logits=not self.fused_loss))
        if not any(vars(self).values()):
            return
        # TRL switches Liger's loss off for a fused head of its own. That is where the time goes, so Tigon serves it.
        if hasattr(sys.modules.get("trl.trainer.utils"), "add_fused_lm_head"):
            trl.install()


@dataclass(frozen=True)
class _ReLUSquared(Fusion):
    name: ClassVar[str] = "liger_relu_squared"

    def members(self, base: type[nn.Module]) -> dict[str, Any]:
        def forward(self: nn.Module, input: Tensor) -> Tensor:
            return liger_relu_squared(input)

        return {"forward": forward}


def _is_relu_squared(module: nn.Module) -> bool:
    cls = type(module)
    is_theirs = cls.__module__ == "transformers.activations" and cls.__name__ == "ReLUSquaredActivation"
    return is_theirs and runs_class_forward(module)
