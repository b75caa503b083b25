"""Cross entropy's cases, workloads and peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tigon.ops.cross_entropy import op, reference
from tigon.ops.spec import HALVES, Arguments, Case, Draw, Spec, Workload
from tigon.runtime.device import CRAMPED

EVERY_OPTION: dict[str, Any] = {"weighted": True, "label_smoothing": 0.1, "z_loss": 1e-2, "softcap": 5.0}
LIGER_STATS = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}

BAD_OPTIONS: tuple[tuple[str, Callable[[Arguments], Any]], ...] = (
    ("weight", lambda given: given["target"].new_ones(3, dtype=torch.float32)),
    ("reduction", lambda _: "batchmean"),
    ("label_smoothing", lambda _: 1.5),
    ("z_loss", lambda _: -1.0),
)
BAD_TARGETS: tuple[tuple[str, Callable[[Arguments], Any]], ...] = (
    ("target", lambda given: given["target"][1:]),
    ("target", lambda given: given["target"].float()),
    ("ignore_index", lambda _: None),
    ("softcap", lambda _: 0.0),
)


def likely_targets(draw: Draw, logits: Tensor) -> Tensor:
    """Samples a target from each row's softmax, by adding Gumbel noise."""
    return (logits.detach().float() - draw.uniform(*logits.shape).log_().neg_().log_()).argmax(-1)


def with_options(
    draw: Draw, target: Tensor, classes: int, *, ignored: float = 0.0, weighted: bool = False, **options: Any
) -> Arguments:
    """The arguments that both cross entropies share."""
    target = target.masked_fill(draw.uniform(*target.shape) < ignored, options.get("ignore_index", -100))
    return {"target": target, **({"weight": 0.25 + 2 * draw.uniform(classes)} if weighted else {}), **options}


def inputs(*shape: int, spread: float = 3.0, mean: float = 0.0, lead: float = 0.0, **options: Any) -> Callable:
    """Builds logits with a standard deviation of `spread`, and adds `lead` to each target's."""

    def build(draw: Draw) -> Arguments:
        logits = draw.normal(*shape, scale=spread, mean=mean, grad=False)
        target = likely_targets(draw, logits)
        logits.scatter_(-1, target[..., None], logits.gather(-1, target[..., None]) + lead)
        return {"logits": logits.requires_grad_(), **with_options(draw, target, shape[-1], **options)}

    return build


def masked_classes(draw: Draw) -> Arguments:
    given = inputs(5, 300, reduction="none")(draw)
    allowed = (draw.uniform(5, 300) < 0.3) & (torch.arange(300, device=draw.device) >= 150)
    allowed.scatter_(1, given["target"][:, None], True)
    return {**given, "logits": given["logits"].masked_fill(~allowed, -torch.inf)}


def _liger() -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return lambda logits, target: liger_cross_entropy(logits, target)


def _liger_in_place() -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return lambda logits, target: liger_cross_entropy(logits, target, in_place=True)


def _liger_stats() -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return lambda logits, target, z_loss: (
        liger_cross_entropy(logits, target, lse_square_scale=z_loss, **LIGER_STATS).loss
    )


def _three_passes(given: Arguments) -> int:
    return 3 * given["logits"].nbytes


workload = partial(Workload, bytes_moved=_three_passes, by_row=("logits", "target"))


def _sample(draw: Draw, tokens: int) -> Arguments:
    return inputs(tokens, 208, ignored=0.2, **EVERY_OPTION)(draw)


SPECS = (
    Spec(
        op.cross_entropy,
        reference.cross_entropy,
        cases=(
            Case("mean", inputs(3, 7, 211, ignored=0.2), quick=True),
            Case("sum", inputs(9, 64, reduction="sum", ignore_index=0, ignored=0.3)),
            Case("per-token", inputs(2, 9, 100, reduction="none", ignored=0.2)),
            Case("one-token", inputs(600)),
            Case("one-class", inputs(4, 1)),
            Case("class-weights", inputs(20, 100, weighted=True, ignored=0.2)),
            Case("smoothing", inputs(20, 100, label_smoothing=0.1)),
            Case("z-loss", inputs(20, 100, z_loss=1e-2)),
            Case("softcap", inputs(20, 100, softcap=5.0)),
            Case("loose-softcap", inputs(20, 100, softcap=1e4)),
            Case("every-option", inputs(21, 150, ignored=0.2, **EVERY_OPTION), quick=True, limits=CRAMPED),
            Case("small-logits", inputs(20, 100, spread=3e-3)),
            Case("offset-logits", inputs(20, 100, mean=-100.0, label_smoothing=0.1)),
            Case("confident", inputs(20, 100, lead=15.0, reduction="none")),
            Case(
                "sure",
                inputs(20, 100, lead=30.0, reduction="none"),
                reference=partial(reference.cross_entropy, exact=True),
            ),
            Case("unlikely-targets", inputs(20, 100, lead=-500.0, reduction="none")),
            Case("masked-classes", masked_classes, limits=CRAMPED),
            Case("long-rows", inputs(3, 32003, spread=0.5, reduction="none")),
            Case("autocast", inputs(20, 100), dtypes=HALVES, autocast=True),
            Case("loss-scale", inputs(64, 1000), dtypes=(torch.float16,), loss_scale=1024.0),
            Case("model-sized", inputs(128, 128256, ignored=0.1), large=True),
        ),
        sample=_sample,
        bad_arguments=(("logits", lambda given: given["logits"][:, :0]), *BAD_TARGETS, *BAD_OPTIONS),
        workloads=(workload("{} x {}", inputs, (8192, 128256)),),
        peers={"Liger": _liger, "Liger, in place": _liger_in_place},
    ),
    Spec(
        op.cross_entropy_stats,
        reference.cross_entropy_stats,
        cases=(
            Case("mean", inputs(3, 7, 211, ignored=0.2, z_loss=1e-3), quick=True),
            Case("every-option", inputs(6, 150, ignored=0.2, reduction="none", **EVERY_OPTION), limits=CRAMPED),
            Case("masked-classes", masked_classes, limits=CRAMPED),
            Case("model-sized", inputs(128, 128256, ignored=0.1, z_loss=1e-4), large=True),
        ),
        sample=_sample,
        bad_arguments=(*BAD_TARGETS, *BAD_OPTIONS),
        workloads=(workload("{} x {}, z-loss", partial(inputs, z_loss=1e-4), (8192, 128256)),),
        peers={"Liger": _liger_stats},
    ),
)
