"""The cases, workloads and peers of each loss composed with a head."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tigon.losses import linear, reference
from tigon.ops.cross_entropy.spec import likely_targets
from tigon.ops.linear_loss.spec import bare_matmuls
from tigon.ops.spec import Arguments, Case, Draw, Spec, Workload
from tigon.runtime.device import CRAMPED

Build = Callable[[Draw], Arguments]
# Makes a formula's own inputs from the others, and from the policy's log-probabilities.
Extra = Callable[[Draw, Arguments, Tensor], Arguments]

_HEAD: dict[str, Any] = {"bias": True, "logit_scale": 0.7, "softcap": 8.0, "temperature": 0.9}
_MODEL = (8, 1024, 4096, 128256)
_ON_A_GPU = (8, 256, 512, 32000)
_BY_SEQUENCE = (
    "hidden",
    "target",
    "ref_hidden",
    "advantages",
    "old_logprobs",
    "desirable",
    "token_ids",
    "teacher_logprobs",
    "sampler_logprobs",
    "sampler_token_logprobs",
)


def _inputs(
    shape: tuple[int, int, int, int], *extras: Extra, bias: bool = False, masked: bool = True, **options: Any
) -> Build:
    """`shape` is sequences, tokens, hidden_size and classes. A `masked` sequence has a prompt and padding."""
    sequences, tokens, hidden_size, classes = shape

    def build(draw: Draw) -> Arguments:
        hidden, weight = (
            draw.normal(sequences, tokens, hidden_size),
            draw.normal(classes, hidden_size, scale=3 / hidden_size**0.5),
        )
        given = {"hidden": hidden, "linear_weight": weight, **options}
        if bias:
            given["linear_bias"] = draw.normal(classes, scale=0.5)
        targets, logprobs = [], []
        for rows in hidden:
            with torch.no_grad():
                everything = reference.log_softmax(rows, weight, given.get("linear_bias"), **options)
            targets.append(likely_targets(draw, everything))
            logprobs.append(reference.pick(everything, targets[-1]))
        given["target"] = torch.stack(targets)
        if masked:
            position = torch.arange(tokens, device=draw.device)
            prompt, padding = draw.integers(2, sequences, 1, below=tokens // 3 + 1)
            given["target"][(position < prompt) | (position >= tokens - padding)] = linear.IGNORED
        for extra in extras:
            given |= extra(draw, given, torch.stack(logprobs))
        return given

    return build


def _advantages(draw: Draw, given: Arguments, logprobs: Tensor) -> Arguments:
    sizes = 0.5 + draw.uniform(len(logprobs))
    sizes[1::2] *= -1
    return {"advantages": sizes.to(logprobs.dtype)}


def _old_policy(draw: Draw, given: Arguments, logprobs: Tensor) -> Arguments:
    """Builds ratios of 0.45, 1 and 2.2, far from the clip's bounds, where a rounding would make the gradient jump."""
    per_token = given.get("importance_sampling_level") != "sequence"
    steps = draw.integers(*logprobs.shape, below=3) if per_token else draw.integers(len(logprobs), 1, below=3)
    return {"old_logprobs": logprobs - 0.8 * (steps - 1)}


def _near(name: str, spread: float) -> Extra:
    """Stored log-probabilities about `spread` from the policy's."""

    def extra(draw: Draw, given: Arguments, logprobs: Tensor) -> Arguments:
        noise = draw.normal(*logprobs.shape, scale=spread, dtype=logprobs.dtype, grad=False)
        return {name: (logprobs + noise) * (given["target"] >= 0)}

    return extra


def _reference_head(draw: Draw, given: Arguments, logprobs: Tensor) -> Arguments:
    """Builds a reference model's hidden states and head, close to the policy's."""
    names = {"hidden": "ref_hidden", "linear_weight": "ref_weight", "linear_bias": "ref_bias"}
    return {
        names[name]: x.detach() * draw.normal(*x.shape, mean=1.0, scale=0.1, grad=False)
        for name, x in given.items()
        if name in names
    }


def _inference_ratio(draw: Draw, given: Arguments, logprobs: Tensor) -> Arguments:
    return {"inference_ratio": (0.9 + 0.2 * draw.uniform(*logprobs.shape)).to(logprobs.dtype)}


def _one_empty(draw: Draw, given: Arguments, logprobs: Tensor) -> Arguments:
    given["target"][1] = linear.IGNORED
    return {}


def _labels(draw: Draw, given: Arguments, logprobs: Tensor) -> Arguments:
    return {"desirable": torch.arange(len(logprobs), device=draw.device) % 3 > 0}


def _stored_teacher(draw: Draw, given: Arguments, logprobs: Tensor) -> Arguments:
    """The five likeliest classes of a flatter model, of which up to two are padding."""
    teacher = _reference_head(draw, given, logprobs)
    everything = reference.log_softmax(teacher["ref_hidden"], teacher["ref_weight"], temperature=2.5)
    values, ids = everything.topk(5)
    padding = torch.arange(5, device=draw.device) >= 3 + draw.integers(*logprobs.shape, 1, below=3)
    return {"token_ids": ids.masked_fill(padding, -1), "teacher_logprobs": values.masked_fill(padding, 0)}


def _sampler(most: int, padded: bool = True) -> Extra:
    """Builds a sampler's top k, from a flatter model near the policy. If `padded`, up to two of them are padding."""

    def extra(draw: Draw, given: Arguments, logprobs: Tensor) -> Arguments:
        k = min(most, len(given["linear_weight"]) // 2)
        head, found = _reference_head(draw, given, logprobs), []
        for rows, target in zip(head["ref_hidden"], given["target"], strict=True):  # a sequence's logits at a time
            everything = reference.log_softmax(rows, head["ref_weight"], head.get("ref_bias"), temperature=1.5)
            found.append((reference.pick(everything, target), *everything.topk(k)))
        sampled, values, ids = map(torch.stack, zip(*found, strict=True))
        if padded:
            ids[torch.arange(k, device=draw.device) >= k - draw.integers(*logprobs.shape, 1, below=3)] = -1
        return {"token_ids": ids, "sampler_logprobs": sampled, "sampler_token_logprobs": values}

    return extra


def _liger_score_centering() -> Callable[..., Tensor]:
    from liger_kernel.transformers.functional import liger_fused_linear_score_centering

    def loss(hidden: Tensor, linear_weight: Tensor, target: Tensor, **given: Any) -> Tensor:
        rest = [given[name] for name in ("advantages", "sampler_logprobs", "token_ids", "sampler_token_logprobs")]
        return liger_fused_linear_score_centering(hidden, linear_weight, target.clamp(min=0), target >= 0, *rest)[0]

    return loss


def _liger_policy() -> Callable[..., Tensor]:
    """Liger has no entropy, so it gives the loss alone."""
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    def loss(hidden: Tensor, linear_weight: Tensor, target: Tensor, kind: str, **given: Any) -> Tensor:
        fused = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, loss_type=kind)
        tokens = (target.clamp(min=0), (target >= 0).long(), given["advantages"])
        return fused(hidden, linear_weight, *tokens, old_per_token_logps=given.get("old_logprobs"))[0]

    return loss


def _liger_dpo() -> Callable[..., Tensor]:
    from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss

    return lambda hidden, linear_weight, target, ref_hidden, ref_weight: LigerFusedLinearDPOLoss()(
        linear_weight, hidden, target, ref_input=ref_hidden, ref_weight=ref_weight
    )[0]


def _liger_pairs(kind: str, **settings: Any) -> Callable[..., Tensor]:
    from liger_kernel import chunked_loss

    loss = getattr(chunked_loss, f"LigerFusedLinear{kind}Loss")(**settings)
    return lambda hidden, linear_weight, target: loss(linear_weight, hidden, target)[0]


def _liger_kto() -> Callable[..., Tensor]:
    from liger_kernel.chunked_loss import LigerFusedLinearKTOLoss

    loss = LigerFusedLinearKTOLoss(use_ref_model=True)
    return lambda hidden, linear_weight, target, ref_hidden, ref_weight, desirable: loss(
        hidden, linear_weight, target, preference_labels=desirable, ref_input=ref_hidden, ref_weight=ref_weight
    )[0]


def _workload(note: str, *extras: Extra, shape: tuple[int, ...] = _MODEL, **options: Any) -> Workload:
    """Every token is scored, as in the floor."""
    return Workload(
        "{} x {} x {} x {}" + (note and f", {note}"),
        lambda *numbers: _inputs(numbers, *extras, masked=False, **options),
        shape,
        matmuls=lambda given: bare_matmuls({**given, "hidden": given["hidden"].flatten(0, 1)}),
        varies=1,
        unit="tokens a sequence",
        by_row=_BY_SEQUENCE,
    )


def _case(name: str, *extras: Extra, quick: bool = False, **options: Any) -> Case:
    """A small head, computed as a large one is. One case of each loss, the quick one, runs in fp16 too."""
    dtypes = (torch.float32, torch.bfloat16, *[torch.float16] * quick)
    return Case(name, _inputs((6, 7, 32, 100), *extras, **options), quick, dtypes, limits={"many_classes": 0})


def _clipped(name: str, shape: tuple[int, int, int, int], **options: Any) -> Case:
    """Backward recomputes most logits, and leaves out the third of the tokens that are clipped."""
    build, large = _inputs(shape, *_ROLLOUT, masked=False, memory_budget=0, **options), shape[0] * shape[1] > 1000
    return Case(name, build, dtypes=(torch.bfloat16,), large=large, limits={} if large else CRAMPED)


def _sample(*extras: Extra, **options: Any) -> Callable[[Draw, int], Arguments]:
    return lambda draw, tokens: _inputs((4, tokens, 48, 208), *extras, bias=True, **options)(draw)


_ROLLOUT = (_advantages, _old_policy)
_stored_reference = _near("ref_logprobs", 0.5)
_grpo = partial(_workload, kind="grpo")

SPECS = (
    Spec(
        linear.linear_policy_loss,
        reference.policy_loss,
        cases=(
            _case(
                "every-option", *_ROLLOUT, _one_empty, _reference_head, _inference_ratio, quick=True, **_HEAD,
                beta=0.1, epsilon_high=0.28, delta=1.6, num_items_in_batch=50,
            ),
            _case("on-policy-with-entropy", _advantages, _stored_reference, kind="grpo", beta=0.04, with_entropy=True),
            _case("by-sequence", *_ROLLOUT, kind="luspo", importance_sampling_level="sequence"),
            _case("vespo", _advantages, _near("old_logprobs", 0.1), _inference_ratio, kind="vespo"),
            _clipped("clipped", (4, 16, 16, 300)),
            _clipped("clipped-with-entropy", (4, 16, 16, 300), with_entropy=True),
            Case("model-sized", _inputs(_ON_A_GPU, *_ROLLOUT, _reference_head, beta=0.04), large=True),
            _clipped("model-sized-clipped", (8, 640, 512, 32000)),
        ),
        sample=_sample(*_ROLLOUT, _stored_reference, beta=0.04, num_items_in_batch=50),
        workloads=(
            _grpo("GRPO", *_ROLLOUT),
            _grpo("GRPO, with the entropy's value (Liger without)", *_ROLLOUT, with_entropy=True),
            _grpo("GRPO", *_ROLLOUT, shape=(32, *_MODEL[1:])),
            _grpo("GRPO, on policy", _advantages, shape=(32, *_MODEL[1:])),  # so no token is clipped
        ),
        peers={"Liger": _liger_policy},
    ),
    Spec(
        linear.linear_score_centering_loss,
        reference.score_centering_loss,
        cases=(  # "drop" jumps at a bound, which a rounding may carry a ratio across
            _case(
                "every-option", _advantages, _one_empty, _sampler(5), quick=True, **_HEAD, correction="clamp", low=0.8,
                high=1.3, one_sided=True, num_items_in_batch=50,
            ),
            _case("no-weights", _advantages, _sampler(5)),
            Case("model-sized", _inputs(_ON_A_GPU, _advantages, _sampler(128)), large=True),
        ),
        sample=_sample(_advantages, _sampler(5), correction="clamp", high=2.0),
        workloads=(_workload("top 128", _advantages, _sampler(128, padded=False)),),
        peers={"Liger": _liger_score_centering},
    ),
    Spec(
        linear.linear_dpo_loss,
        reference.dpo_loss,
        cases=(
            _case("reference-head", _one_empty, _reference_head, quick=True, nll_weight=0.3, **_HEAD),
            _case("ipo", _stored_reference, kind="ipo"),
            Case("model-sized", _inputs(_ON_A_GPU, _reference_head), large=True),
        ),
        sample=_sample(_stored_reference, nll_weight=0.3),
        workloads=(_workload("reference head", _reference_head),),
        peers={"Liger": _liger_dpo},
    ),
    Spec(
        linear.linear_orpo_loss,
        reference.orpo_loss,
        cases=(_case("every-option", quick=True, beta=0.5, **_HEAD),),
        sample=_sample(),
        workloads=(_workload(""),),
        peers={"Liger": partial(_liger_pairs, "ORPO")},
    ),
    Spec(
        linear.linear_cpo_loss,
        reference.cpo_loss,
        cases=(_case("every-option", _one_empty, quick=True, label_smoothing=0.1, nll_weight=0.5, **_HEAD),),
        sample=_sample(),
        workloads=(_workload(""),),
        peers={"Liger": partial(_liger_pairs, "CPO")},
    ),
    Spec(
        linear.linear_simpo_loss,
        reference.simpo_loss,
        cases=(_case("every-option", _one_empty, quick=True, beta=2.0, gamma=1.0, label_smoothing=0.1, **_HEAD),),
        sample=_sample(),
        workloads=(_workload(""),),
        peers={"Liger": partial(_liger_pairs, "SimPO", compute_nll_loss=False)},
    ),
    Spec(
        linear.linear_kto_loss,
        reference.kto_loss,
        cases=(
            _case(
                "every-option", _one_empty, _reference_head, _labels, quick=True, kl=0.4, undesirable_weight=1.3,
                **_HEAD,
            ),
        ),
        sample=_sample(_stored_reference, _labels, kl=0.4),
        workloads=(_workload("reference head", _reference_head, _labels),),
        peers={"Liger": _liger_kto},
    ),
    Spec(
        linear.linear_top_k_divergence,
        reference.top_k_divergence,
        cases=(
            _case("jsd", _stored_teacher, _one_empty, quick=True, beta=0.3, **_HEAD),
            _case("renormalised", _stored_teacher, kind="forward_kl", add_tail=False),
        ),
        sample=_sample(_stored_teacher, temperature=2.0),
        workloads=(_workload("top 5", _stored_teacher),),
    ),
)  # fmt: skip
