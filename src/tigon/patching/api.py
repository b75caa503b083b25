"""`patch` and `unpatch`: walk a model, and fuse the modules that are recognised."""

import dataclasses
import warnings

from torch import nn

from tigon.ops.fp8.op import require_fp8
from tigon.patching import report as reporting
from tigon.patching.adapters import sizes_of
from tigon.patching.batch.attention import Attention, obstacle
from tigon.patching.batch.stacks import patch_stacks
from tigon.patching.guards import CONVERTED, awaits_conversion, runs_class_forward
from tigon.patching.layer.fp8 import default_reasons, is_eligible
from tigon.patching.layer.plan import Layer
from tigon.patching.layer.record import AHEAD
from tigon.patching.loss import owner as fused_loss
from tigon.patching.loss.callers import CPT, is_under_cpt
from tigon.patching.mixers.fusion import LinearAttention
from tigon.patching.modules import embedding as fused_embedding
from tigon.patching.modules.experts import Experts
from tigon.patching.modules.experts_lora import ExpertsLoRA, wraps_fused_experts
from tigon.patching.modules.hyper_connections import HyperConnections
from tigon.patching.modules.mlp import MLP
from tigon.patching.modules.norms import Norms
from tigon.patching.modules.rope import Rope
from tigon.patching.modules.rotation import IDLE
from tigon.patching.offload import patch_checkpoints
from tigon.patching.report import Findings, PatchReport
from tigon.patching.swap import Fusion, fuse, fusions_of, rebinding, unfuse
from tigon.patching.variants import current, state_of
from tigon.runtime.checks import check_flag


def patch(
    model: nn.Module,
    *,
    loss: bool = True,
    norms: bool = True,
    mlp: bool = True,
    rope: bool = True,
    experts: bool = True,
    embedding: bool = True,
    residuals: bool = True,
    qk_norms: bool = True,
    projections: bool = True,
    attention: bool = True,
    linear_attention: bool = True,
    hyper_connections: bool = True,
    unpad: bool | None = None,
    recompute: bool = True,
    epilogues: bool = True,
    mlp_tile: int | None = None,
    memory_budget: int | None = None,
    offload: bool = False,
    fp8: bool = False,
    graphs: bool = False,
) -> PatchReport:
    """Make a model run on Tigon's kernels, in place. Its parameters and state dict do not change.

    The patched model gives the plain model's loss and gradients, up to rounding, and runs its own code wherever a
    kernel does not apply. There are two exceptions: fused dropout draws other masks from the same distribution, and a
    convolution or recurrence starts afresh at each packed sample. Each call replaces the previous patch.

    Args:
        model: A transformers model, a wrapper around one such as PEFT's or DDP, or any other `nn.Module`. Other
            models, and the model's class, are not affected.
        loss: Fuse the language-model head with its cross entropy, so that the [tokens, vocabulary] logits are never
            built. A training call with `labels` then returns `logits=None`, unless it passes `skip_logits=False`.
        norms: Fuse RMS norms, layer norms and gated norms.
        mlp: Fuse the activation of gated MLPs, such as SwiGLU and GeGLU.
        rope: Fuse rotary position embeddings.
        experts: Run mixture-of-experts layers on `tigon.moe`. The router stays the model's own.
        embedding: Fuse the backward of trained embeddings. With a tied head, both share one gradient tensor.
        residuals: With `norms`, fuse each norm with the residual add before it and the residual branch's gradient.
        qk_norms: With `norms` and `rope`, fuse the RMS norms of q and k with the rotation after them.
        projections: Run linear layers that share an input, with their LoRA adapters, as one operation.
        attention: Replace the mask of `sdpa` and `eager` attention by the sequences' bounds, if the batch is padded or
            packed or the layer has a sliding window.
        linear_attention: Fuse gated delta nets, Mamba-2 and short convolutions. With `attention`, they start afresh
            at each packed sample.
        hyper_connections: Fuse hyper-connections (mHC): their coefficients, and the mixing around each branch.
        unpad: Whether the layers skip a batch's padding. None skips it when nothing can read the results there, as in
            a training call with a fused loss. True skips it in other calls too, and returns zeros there. False skips
            it in attention only. Needs `attention`.
        recompute: Save memory by computing cheap activations again in backward: an MLP's gated activation, a norm's
            output, and the output of a convolution before a recurrence.
        epilogues: With `recompute`, apply an MLP's gating inside its matmuls, on GPUs where that is faster.
        mlp_tile: Run gated MLPs on this many tokens at a time, and repeat them in backward. This saves memory on very
            long sequences. None runs all tokens at once. Needs `mlp` and `projections`.
        memory_budget: The bytes that the fused loss may spend on keeping logits rather than recomputing them. None
            chooses by the head's size, as `linear_cross_entropy` does.
        offload: With gradient checkpointing, keep each layer's input in pinned host memory until backward needs it.
        fp8: Run the matmuls of the layers' projections in FP8, in forward and backward, as `fp8_linear` does. This
            changes the rounding. Needs `projections`.
        graphs: Replay the layers from CUDA graphs when a step is so small that the GPU waits for Python. This takes
            more memory. Needs `attention`, and an `unpad` that is not False.

    Returns:
        A `PatchReport` of what a training call can run fused, and of why other modules are left alone. It also warns
        if nothing is fused.

    Raises:
        TypeError: `model` is not an `nn.Module`, or an option has the wrong type.
        ValueError: An option is out of range, or needs another that is off.
    """
    features = {"loss": loss, "norms": norms, "mlp": mlp, "rope": rope, "experts": experts, "embedding": embedding}
    features |= {"residuals": residuals, "qk_norms": qk_norms, "projections": projections, "attention": attention}
    features |= {"linear_attention": linear_attention, "hyper_connections": hyper_connections}
    options = {"recompute": recompute, "epilogues": epilogues, "offload": offload, "fp8": fp8, "graphs": graphs}
    for name, switch in (features | options).items():
        check_flag(name, switch)
    if unpad is not None:
        check_flag("unpad", unpad)
    if unpad and not attention:
        raise ValueError("unpad is True, which needs attention=True")
    if graphs and (unpad is False or not attention):
        raise ValueError("graphs is True, which needs attention=True, and unpad=None or True")
    _check_count("memory_budget", memory_budget, "bytes", least=0)
    _check_count("mlp_tile", mlp_tile, "tokens", least=1)
    if mlp_tile is not None and not (mlp and projections):
        raise ValueError(f"mlp_tile is {mlp_tile}, which needs mlp=True and projections=True")
    if fp8 and not projections:
        raise ValueError("fp8 is True, which needs projections=True")
    reporting.check_model(model)
    for device in {weight.device for weight in model.parameters()} if fp8 else ():
        require_fp8(device)
    unpatch(model)
    findings = Findings(model)
    with rebinding(model):
        fusions = Norms(), MLP(mlp_tile), Attention(), Rope(), Experts(), LinearAttention(recompute), HyperConnections()
        for fusion in fusions:
            if features[fusion.name]:
                _patch_modules(model, fusion, findings)
        if experts:
            _patch_experts_lora(model, findings)
        if embedding:
            _patch_embeddings(model, findings)
        if residuals or qk_norms or projections or _has_streams(model):
            _patch_layers(model, Layer(residuals, qk_norms, projections, recompute, epilogues, mlp_tile, fp8), findings)
        if fp8:
            reporting.without_fp8.update(default_reasons(model))
        if attention:
            patch_stacks(model, unpad, graphs, findings)
        if offload:
            patch_checkpoints(model, findings)
        if loss:
            _patch_heads(model, memory_budget, findings)
    if not any((report := findings.report()).fused.values()):
        warnings.warn(f"tigon.patch fused nothing in this {type(model).__name__}; its report says why.", stacklevel=2)
    elif fp8 and not report.fused["fp8"]:
        warnings.warn("tigon.patch runs no layer in FP8; its report says why.", stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch` in place, so that every module runs its own code again. The weights do not change.

    Args:
        model: The patched model, or a wrapper around it. A model that is not patched stays as it is.
    """
    reporting.check_model(model)
    with rebinding(model):
        for module in model.modules():
            reporting.left_alone.pop(module, None)
            reporting.without_fp8.pop(module, None)
            unfuse(module)


def _check_count(name: str, value: int | None, unit: str, least: int) -> None:
    if value is None:
        return
    if type(value) is not int:
        raise TypeError(f"{name} is {value!r}; expected a whole number of {unit}, or None")
    if value < least:
        raise ValueError(f"{name} is {value}; expected at least {least}")


def _patch_modules(
    model: nn.Module,
    fusion: Norms | MLP | Attention | Rope | Experts | LinearAttention | HyperConnections,
    findings: Findings,
) -> None:
    """Applies one fusion to each module that it recognises, and notes why it leaves other candidates alone."""
    refused = []  # the cache of variants is weak, so these spare the next module of the same kind its probe
    for name, module in model.named_modules():
        earlier = fusions_of(module)  # only rotary may go on top of another fusion, that of attention
        if (earlier and (earlier, fusion) != ((Attention(),), Rope())) or not fusion.is_candidate(module):
            continue
        is_own = getattr(fusion, "runs_class_forward", runs_class_forward)(module)
        if not is_own or awaits_conversion(module):
            findings.leave_alone(name, CONVERTED if is_own else "other code has replaced its forward")
            continue
        fuse(module, fusion)
        variant = current(module, state_of(module, fusion.name))
        if isinstance(fusion, Attention) and variant.run is not None:
            findings.add(name, fusion.name, obstacle(module))
        elif variant.run is not None or variant.is_temporary:
            findings.add_variant(name, fusion.name, variant)
        else:
            _undo(module, earlier)
            refused.append(variant)
            findings.leave_alone(name, variant.reason)


def _undo(module: nn.Module, earlier: tuple[Fusion, ...]) -> None:
    unfuse(module)
    for fusion in earlier:
        fuse(module, fusion)


def _patch_experts_lora(model: nn.Module, findings: Findings) -> None:
    for name, module in model.named_modules():
        if wraps_fused_experts(module):
            fuse(module, fusion := ExpertsLoRA())
            findings.add_variant(name, fusion.name, current(module, state_of(module, fusion.name)))


def _patch_embeddings(model: nn.Module, findings: Findings) -> None:
    for name, module in model.named_modules():
        if not isinstance(module, nn.Embedding):
            continue
        if reason := fused_embedding.refusal(module):
            findings.leave_alone(name, reason)
        else:
            fuse(module, fused_embedding.Embedding())
            findings.add(name, "embedding", fused_embedding.obstacle(module))


def _patch_layers(model: nn.Module, fusion: Layer, findings: Findings) -> None:
    """Gives a plan to each layer, and to blocks within it such as attention, which other code may call directly."""
    layers = {name: module for name, module in model.named_modules() if _may_have_plan(module)}
    for name, module in layers.items():
        fuse(module, fusion if is_eligible(name) else dataclasses.replace(fusion, fp8=False))
    bypassed: set[str] = set()
    for name, module in layers.items():
        if name not in bypassed:
            variant = current(module, state_of(module, fusion.name), AHEAD)
            findings.add_variant(name, fusion.name, variant)
            if not (variant.run or variant.reason is not None or variant.skipped or fusions_of(module)[:-1]):
                unfuse(module)
            bypassed.update(reporting.join(name, inner) for inner in variant.bypassed)
            for inner in (inner for inner, reason in variant.skipped.items() if IDLE in reason):
                findings.fused.discard(("rope", reporting.join(name, inner)))


def _may_have_plan(module: nn.Module) -> bool:
    """Whether it looks like a layer or a block: it has a norm and a projection, several projections, or streams."""
    is_container = type(module).forward is nn.Module.forward or hasattr(type(module), "post_init")
    if is_container or state_of(module, "experts") or sizes_of(module) or not runs_class_forward(module):
        return False
    children = list(module.children())
    if any(isinstance(child, (nn.ModuleList, nn.ModuleDict)) and _is_stack(child) for child in children):
        return False
    has_norm = any(state_of(child, "norms") for child in children) and any(map(sizes_of, module.modules()))
    has_streams = any(state_of(child, "hyper_connections") for child in children)
    return has_norm or has_streams or sum(bool(sizes_of(child)) for child in children) > 1


def _has_streams(model: nn.Module) -> bool:
    """Whether the model has fused hyper-connections."""
    return any(state_of(module, "hyper_connections") for module in model.modules())


def _is_stack(layers: nn.Module) -> bool:
    """Whether a container holds layers, judging by their fused norms."""
    return any(state_of(module, "norms") for layer in layers.children() for module in layer.children())


def _patch_heads(model: nn.Module, memory_budget: int | None, findings: Findings) -> None:
    if not (owners := list(fused_loss.find_owners(model))):
        findings.leave_alone("", "no transformers model here has a language-model head and takes labels")
    for name, owner, head_path in owners:
        if reason := CPT if is_under_cpt(model) else fused_loss.fuse_loss(owner, head_path, memory_budget):
            findings.leave_alone(name, reason)
        else:
            findings.add(name, "loss", fused_loss.replaced_cross_entropy())
