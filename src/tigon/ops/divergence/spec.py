"""The divergences' cases, workloads and peers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tigon.ops.cross_entropy.spec import likely_targets
from tigon.ops.divergence import exact, op, reference
from tigon.ops.divergence.objective import KINDS
from tigon.ops.linear_loss.spec import LLAMA, bare_matmuls
from tigon.ops.softmax.spec import dominant
from tigon.ops.spec import HALVES, Arguments, Case, Draw, Spec, Workload
from tigon.runtime.device import CRAMPED

_MIX: dict[str, Any] = {"hard_weight": 0.3, "soft_weight": 1.7, "temperature": 2.0, "ignored": 0.2}
_BAD_OPTIONS: tuple[tuple[str, Callable[[Arguments], Any]], ...] = (
    ("kind", lambda _: "kl"),
    ("beta", lambda _: 1.5),
    ("mask", lambda given: given["target"][1:] >= 0),
    ("mask", lambda given: given["target"].float()),
    ("temperature", lambda _: 0.0),
    ("reduction", lambda _: "batchmean"),
    ("target", lambda given: given["target"][1:]),
    ("ignore_index", lambda _: None),
    ("hard_weight", lambda _: -1.0),
    ("soft_weight", lambda _: -1.0),
)


def _with_options(
    draw: Draw,
    likely: Callable[[], Tensor],
    tokens: Sequence[int],
    ignored: float = 0,
    masked: float = 0,
    **options: Any,
) -> Arguments:
    """`ignored` and `masked` are the shares of the tokens that their targets and their mask leave out."""
    if ignored or options.get("hard_weight"):
        options["target"] = likely().masked_fill(draw.uniform(*tokens) < ignored, -100)
    return {**options, "mask": draw.uniform(*tokens) >= masked} if masked else options


def logit_inputs(*shape: int, spread: float = 3.0, apart: float = 2 / 3, **options: Any) -> Callable[[Draw], Arguments]:
    """The student is the teacher plus noise of `apart` times their `spread`."""

    def build(draw: Draw) -> Arguments:
        teacher = draw.normal(*shape, scale=spread, grad=False)
        student = teacher + draw.normal(*shape, scale=spread * apart, grad=False)
        given = _with_options(draw, lambda: likely_targets(draw, teacher), teacher.shape[:-1], **options)
        return {"student_logits": student.requires_grad_(), "teacher_logits": teacher, **given}

    return build


def extremes(kind: str, masked: bool = True) -> Callable[[Draw], Arguments]:
    """Builds a different hard case in each row. The last two have `masked` classes that keep the divergence finite."""

    def build(draw: Draw) -> Arguments:
        given = logit_inputs(12, 180, kind=kind, reduction="none")(draw)
        student, teacher = given["student_logits"].detach(), given["teacher_logits"]
        for row, apart in enumerate((1e-4, 1e-2)):  # the sums cancel
            student[row] = teacher[row] + draw.normal(180, scale=apart, grad=False)
        student[2] = teacher[2] + 100
        student[3, 70] = teacher[3, 70] = 30  # both are confident
        student[4, 5], teacher[5, 5], student[6, 170], teacher[7, 170] = 100, 100, 500, 500
        student[8, 5], teacher[8, 170] = 500, 500
        student[9], teacher[9] = student[9] / 1000, teacher[9] / 1000
        for row, fill in ((10, -torch.inf), (11, torch.finfo(draw.dtype).min)) if masked else ():
            student[row, :70] = teacher[row, :70] = fill
            if kind != "reverse_kl":
                teacher[row, 70:140] = fill
            if kind != "forward_kl":
                student[row, 100:170] = fill
        return given

    return build


def cancelling(kind: str, **options: Any) -> Callable[[Draw], Arguments]:
    """Eight rows of each: both models are sure of one class; they are near as well; only near; only one is sure."""

    def build(draw: Draw) -> Arguments:
        sure, noise = (torch.cat([dominant(draw, 8, 150).detach() for _ in range(4)]), draw.normal(32, 150, grad=False))
        teacher, student = sure.clone(), sure + noise
        teacher[16:24] = draw.normal(8, 150, grad=False) + torch.tensor([[25], [0]] * 4, device=draw.device)
        student[8:24] = teacher[8:24] + 0.002 * noise[8:24]
        teacher[24:28], student[28:] = noise[24:28], noise[28:]
        given = {"student_logits": student.requires_grad_(), "teacher_logits": teacher}
        return {**given, "kind": kind, "reduction": "none", **options}

    return build


def near_under_softcap(kind: str, **options: Any) -> Callable[[Draw], Arguments]:
    """The capped logits lie a few of their roundings apart, though the raw ones do not: the softcap is flat there.

    Four rows of each: all classes are near the cap; all are near its negative; one class is sure; some are masked.
    """

    def build(draw: Draw) -> Arguments:
        teacher = draw.normal(16, 150, mean=150.0, scale=5.0, grad=False)
        teacher[4:12] *= -1
        teacher[8:12, 70] *= -1
        student = teacher + draw.normal(16, 150, scale=0.2, grad=False)
        student[12:, :70] = teacher[12:, :70] = -torch.inf
        given = {"student_logits": student.requires_grad_(), "teacher_logits": teacher}
        return {**given, "kind": kind, "softcap": 30.0, "reduction": "none", **options}

    return build


def _disjoint(beta: float) -> Callable[[Draw], Arguments]:
    """In the first rows, no class has any probability in both models."""

    def build(draw: Draw) -> Arguments:
        given = logit_inputs(8, 150, beta=beta, reduction="none")(draw)
        given["student_logits"].detach()[:4, :75] = given["teacher_logits"][:4, 75:] = -torch.inf
        return given

    return build


def _logprobs(kind: str) -> Callable[[Draw], Arguments]:
    """Builds log-probabilities whose probabilities sum to less than 1, as a teacher's top k do."""

    def build(draw: Draw) -> Arguments:
        given = logit_inputs(9, 100, kind=kind, normalize=False, masked=0.2)(draw)
        for name in ("student_logits", "teacher_logits"):
            given[name].detach().copy_(given[name].detach().log_softmax(-1) - 0.3)
        return given

    return build


def head_inputs(
    tokens: int,
    hidden_sizes: tuple[int, int],
    classes: int,
    *,
    bias: bool = False,
    frozen: tuple[str, ...] = (),
    weight_dtype: torch.dtype | None = None,
    **options: Any,
) -> Callable[[Draw], Arguments]:
    """Both models' logits have a standard deviation of 3. They share half the channels of the narrower one."""

    def build(draw: Draw) -> Arguments:
        given, shared = {}, min(hidden_sizes) // 2
        for role, hidden_size in zip(("student", "teacher"), hidden_sizes, strict=True):
            trained = role == "student" and "head" not in frozen
            given[f"{role}_hidden"] = draw.normal(
                tokens, hidden_size, grad=role == "student" and "hidden" not in frozen
            )
            given[f"{role}_weight"] = draw.normal(
                classes, hidden_size, scale=3 / hidden_size**0.5, dtype=weight_dtype, grad=trained
            )
            if bias:
                given[f"{role}_bias"] = draw.normal(classes, scale=0.5, dtype=weight_dtype, grad=trained)
        for part in ("hidden", "weight"):
            given[f"teacher_{part}"][:, :shared] = given[f"student_{part}"].detach()[:, :shared]
        return given | _with_options(draw, lambda: draw.integers(tokens, below=classes), (tokens,), **options)

    return build


def _near_head(tokens: int, hidden_size: int, classes: int, **options: Any) -> Callable[[Draw], Arguments]:
    """The logits spread widely, and the student's lie about one of their roundings to bf16 from the teacher's."""

    def build(draw: Draw) -> Arguments:
        given = head_inputs(tokens, (hidden_size, hidden_size), classes, **options)(draw)
        weight, hidden = given["student_weight"].detach().mul_(3), given["student_hidden"].detach()
        apart = draw.normal(tokens, hidden_size, scale=0.005, grad=False)
        return given | {"teacher_hidden": hidden + apart, "teacher_weight": weight.clone()}

    return build


def _near_head_under_softcap(draw: Draw) -> Arguments:
    """A bias lifts the logits to where the softcap is flat."""
    given, bias = _near_head(12, 16, 100, reduction="none")(draw), draw.normal(100, mean=150.0, grad=False)
    given["teacher_hidden"] += draw.normal(12, 16, scale=0.02, grad=False)
    return given | {"student_bias": bias, "teacher_bias": bias, "student_softcap": 30.0, "teacher_softcap": 30.0}


def _confident_heads(**options: Any) -> Callable[[Draw], Arguments]:
    """Biases make both models sure of one class, and mask whole blocks of others before and after it."""

    def build(draw: Draw) -> Arguments:
        given = head_inputs(12, (16, 16), 333, bias=True, reduction="none", **options)(draw)
        for bias in (given["student_bias"].detach(), given["teacher_bias"]):
            bias[:40], bias[290], bias[300:] = -1e4, 35, -1e4
        return given

    return build


def _three_matmuls(given: Arguments) -> Callable[[], object]:
    """The floor is cross entropy's: the teacher's matmul comes on top."""
    return bare_matmuls({"hidden": given["student_hidden"], "linear_weight": given["student_weight"]})


def _liger_linear() -> Callable[..., Any]:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    loss = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0)

    def call(reduction: str = "mean", memory_budget: int | None = None, **heads: Tensor) -> Tensor:
        if reduction != "mean":
            raise NotImplementedError("it has only the mean")
        given = [heads[name] for name in ("student_hidden", "student_weight", "teacher_hidden", "teacher_weight")]
        return loss(*given, given[0].new_zeros(len(given[0]), dtype=torch.int64))

    return call


def _trl() -> Callable[..., Any]:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    def call(reduction: str = "mean", memory_budget: int | None = None, **heads: Tensor) -> Tensor:
        student, teacher = ((heads[f"{role}_hidden"], heads[f"{role}_weight"], None) for role in ("student", "teacher"))
        losses = ChunkedDivergenceFunction.apply(*student, *teacher, 0.5)[0]
        return losses.mean() if reduction == "mean" else losses

    return call


def _liger() -> Callable[..., Any]:
    from liger_kernel.transformers.functional import liger_jsd

    def call(student_logits: Tensor, teacher_logits: Tensor, kind: str) -> Tensor:
        beta = {"forward_kl": 0.0, "jsd": 0.5}[kind]
        return liger_jsd(student_logits.log_softmax(-1), teacher_logits.log_softmax(-1), beta=beta)

    return call


def _five_passes(given: Arguments) -> int:
    """Both models' logits are read in forward and in backward, which writes the gradient."""
    return 5 * given["student_logits"].nbytes


def _on_logits(name: str, kind: str, **options: Any) -> Workload:
    inputs, by_row = partial(logit_inputs, kind=kind, **options), ("student_logits", "teacher_logits")
    return Workload(f"{{}} x {{}}, {name}", inputs, (8192, 128256), _five_passes, by_row=by_row)


def _on_heads(name: str, **options: Any) -> Workload:
    return Workload(
        f"{{}} x {{}} x {{}}, {name}",
        lambda tokens, hidden_size, classes: head_inputs(tokens, (hidden_size, hidden_size), classes, **options),
        LLAMA,
        matmuls=_three_matmuls,
        by_row=("student_hidden", "teacher_hidden"),
    )


_FP32, _BF16, _FP16 = (torch.float32,), (torch.bfloat16,), (torch.float16,)
_EVERY_OPTION: dict[str, Any] = {"beta": 0.2, "softcap": 9.0, "reduction": "none", **_MIX}
_EVERY_HEAD_OPTION: dict[str, Any] = {
    "bias": True,
    "student_logit_scale": 0.7,
    "teacher_logit_scale": 1.3,
    "student_softcap": 6.0,
    "teacher_softcap": 9.0,
    **_MIX,
}
_cramped = partial(Case, limits=CRAMPED)
_tight = partial(Case, dtypes=_BF16, limits={**CRAMPED, "logit_tile": (32, 64)})
_exact = partial(Case, dtypes=_FP32, limits=CRAMPED, reference=exact.divergence)
_exact_head = partial(Case, reference=exact.linear_divergence)

SPECS = (
    Spec(
        op.divergence,
        reference.divergence,
        cases=(
            Case("mean", logit_inputs(3, 7, 211, masked=0.2), quick=True),
            *(_cramped(k, logit_inputs(9, 150, kind=k, **_EVERY_OPTION), quick=True, dtypes=_BF16) for k in KINDS),
            *(_cramped(f"extremes-{k}", extremes(k, masked=k != "cosine"), dtypes=_FP32) for k in KINDS),
            *(_exact(f"cancelling-{k}", cancelling(k)) for k in KINDS),
            _exact("cancelling-tempered", cancelling("jsd", beta=0.9, temperature=2.0), limits={}),
            *(_exact(f"softcap-near-{k}", near_under_softcap(k, temperature=2.0)) for k in KINDS[:4]),
            _exact("tiny-beta", _disjoint(1e-6)),
            _exact("tiny-beta-complement", _disjoint(1 - 1e-6)),
            *(Case(f"logprobs-{k}", _logprobs(k), dtypes=_FP32) for k in KINDS[:4]),
            Case("long-rows", logit_inputs(2, 12003, spread=0.5, reduction="sum"), dtypes=_BF16, autocast=True),
            Case("loss-scale", logit_inputs(32, 300), dtypes=_FP16, loss_scale=1024.0),
            *(Case(f"model-sized-{k}", logit_inputs(64, 128256, kind=k, masked=0.1), large=True) for k in KINDS),
        ),
        sample=lambda draw, tokens: logit_inputs(tokens, 208, **_MIX)(draw),
        bad_arguments=(
            ("student_logits", lambda given: given["student_logits"][:, :0]),
            ("teacher_logits", lambda given: given["teacher_logits"][:, 1:]),
            ("teacher_logits", lambda given: given["student_logits"]),
            ("softcap", lambda _: 0.0),
            ("normalize", lambda _: False),
            ("normalize", lambda _: "no"),
            *_BAD_OPTIONS,
        ),
        workloads=(
            _on_logits("JSD", "jsd"),
            _on_logits("forward KL", "forward_kl"),
            _on_logits("JSD, near the teacher", "jsd", apart=0.01),
        ),
        peers={"Liger": _liger},
    ),
    Spec(
        op.linear_divergence,
        reference.linear_divergence,
        cases=(
            Case("every-option", head_inputs(21, (40, 24), 211, beta=0.8, **_EVERY_HEAD_OPTION), quick=True),
            Case("reverse-kl", head_inputs(20, (19, 37), 101, kind="reverse_kl", masked=0.3), dtypes=HALVES),
            Case("cosine", head_inputs(20, (32, 16), 100, kind="cosine", **_EVERY_HEAD_OPTION), dtypes=_FP16),
            Case("fp32-heads", head_inputs(20, (32, 16), 100, weight_dtype=torch.float32), dtypes=_BF16, autocast=True),
            Case("loss-scale", head_inputs(32, (16, 16), 500), dtypes=_FP16, loss_scale=1024.0),
            _tight("token-chunks", head_inputs(40, (16, 16), 60, kind="forward_kl", reduction="sum", bias=True)),
            _tight("lean", head_inputs(44, (16, 16), 70, reduction="none", memory_budget=0, **_MIX), quick=True),
            _tight("frozen-head", head_inputs(20, (16, 16), 100, frozen=("head",), reduction="none", memory_budget=0)),
            _exact_head("near", _near_head(24, 32, 200, kind="forward_kl")),
            _exact_head("near-per-token", _near_head(24, 32, 200, reduction="none"), dtypes=_BF16),
            _exact_head("confident", _confident_heads(), dtypes=(*_FP32, *_BF16), limits=CRAMPED),
            _exact_head(
                "confident-scaled",
                _confident_heads(
                    kind="total_variation", temperature=1.5, student_logit_scale=0.9, teacher_logit_scale=1.1
                ),
                dtypes=_FP32,
            ),
            _exact_head("softcap-near", _near_head_under_softcap, dtypes=(*_FP32, *_BF16)),
            _exact_head("model-sized-near", _near_head(256, 1024, 32000), large=True),
            _tight("kept", head_inputs(64, (32, 16), 70, reduction="none", memory_budget=20000, **_EVERY_HEAD_OPTION)),
            Case("padded-hidden-sizes", head_inputs(9, (75, 67), 70), dtypes=_BF16),
            _exact_head("model-sized-near-per-token", _near_head(2500, 1024, 32001, reduction="none"), large=True),
            Case("model-sized", head_inputs(5000, (256, 512), 32000, **_EVERY_HEAD_OPTION), large=True),
            Case(
                "model-sized-lean", head_inputs(1024, (1024, 512), 50257, reduction="none", memory_budget=0), large=True
            ),
        ),
        sample=lambda draw, tokens: head_inputs(tokens, (48, 32), 208, bias=True, **_MIX)(draw),
        bad_arguments=(
            ("student_weight", lambda given: given["student_weight"].T),
            ("student_weight", lambda given: given["student_weight"][:0]),
            ("student_bias", lambda given: given["student_bias"][1:]),
            ("teacher_hidden", lambda given: given["teacher_hidden"][1:]),
            ("teacher_hidden", lambda given: given["teacher_hidden"].double()),
            ("teacher_hidden", lambda given: given["teacher_hidden"].clone().requires_grad_()),
            ("teacher_weight", lambda given: given["teacher_weight"][1:]),
            ("teacher_weight", lambda given: given["teacher_weight"].float()),
            ("teacher_weight", lambda given: given["teacher_weight"].clone().requires_grad_()),
            ("teacher_bias", lambda given: given["student_bias"]),
            ("student_logit_scale", lambda _: 0.0),
            ("teacher_softcap", lambda _: 0.0),
            ("memory_budget", lambda _: -1),
            *_BAD_OPTIONS,
        ),
        workloads=(
            _on_heads("JSD"),
            _on_heads("JSD, memory_budget=0", memory_budget=0),
            _on_heads("JSD, per token", reduction="none"),
        ),
        peers={"Liger": _liger_linear, "TRL": _trl},
    ),
)
