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
    """Make this one model run on Tigon's kernels, in place, with the same parameters, loss and gradients.

    A call replaces any earlier patch. What is not recognised is left alone, and the report says why.

    Args:
        model: A transformers model, a wrapper around one, or any other module.
        loss: Fuse the language-model head with its cross entropy. A training call with `labels` then returns
            `logits=None`, unless it passes `skip_logits=False`.
        norms: Fuse RMS norms, layer norms and gated norms.
        mlp: Fuse the activation of gated MLPs.
        rope: Fuse rotary position embeddings.
        experts: Run mixture-of-experts layers on `moe`. The router stays the model's own.
        embedding: Fuse embeddings, and add a tied one's gradient to the head's in place.
        residuals: Fuse a fused norm with the residual add before it, and with the branch around it.
        qk_norms: Fuse the fused RMS norms of q and k with the fused rotation after them.
        projections: Run linear layers that share an input, and their LoRA adapters, as one operation.
        attention: Run `sdpa` and `eager` attention by the sequences' bounds, with no mask, where a batch is padded or
            packed, or a layer has a window.
        linear_attention: Run gated delta nets, Mamba-2 and short convolutions on Tigon's ops. With `attention`, they
            start afresh at each packed sample.
        hyper_connections: Fuse hyper-connections (mHC): their coefficients, and the mixing around each branch.
        unpad: With `attention`, compute no padding in the layers. None does so where nothing can read its results.
            True does so in any call, and gives zeros there.
        recompute: Do not save what backward can make again: a gated activation, the input of such projections,
            and the result of a convolution before a recurrence.
        epilogues: With `recompute`, apply an MLP's gating inside its matrix products, on a device where that pays.
        mlp_tile: Run gated MLPs on this many tokens at a time, and again in backward. For very long sequences.
        memory_budget: As in `linear_cross_entropy`.
        offload: With gradient checkpointing, keep each layer's input in pinned host memory until backward needs it.
        fp8: With `projections`, run the three matmuls of the layers' projections in FP8, as `fp8_linear` does.
        graphs: Replay the layers from CUDA graphs, at token counts where a step waits for the host.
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
    """Give every module of the model its own code back. A model that is not patched stays as it is."""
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
    refused = []  # a refusal, too, serves the next module of its kind for as long as it is held
    for name, module in model.named_modules():
        earlier = fusions_of(module)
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
    """Each gets a plan of its own, for when it is called by other code than its parent's plan."""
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
    return any(state_of(module, "hyper_connections") for module in model.modules())


def _is_stack(layers: nn.Module) -> bool:
    return any(state_of(module, "norms") for layer in layers.children() for module in layer.children())


def _patch_heads(model: nn.Module, memory_budget: int | None, findings: Findings) -> None:
    if not (owners := list(fused_loss.find_owners(model))):
        findings.leave_alone("", "no transformers model here has a language-model head and takes labels")
    for name, owner, head_path in owners:
        if reason := CPT if is_under_cpt(model) else fused_loss.fuse_loss(owner, head_path, memory_budget):
            findings.leave_alone(name, reason)
        else:
            findings.add(name, "loss", fused_loss.replaced_cross_entropy())
