"""`PatchReport` and `explain`: what `patch` can fuse, and what the last call really ran."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from torch import nn

from tigon.patching.variants import UNSUITED, State, Variant

if TYPE_CHECKING:
    from rich.table import Table

FEATURES = (
    "loss", "norms", "mlp", "rope", "experts", "embedding", "residuals", "qk_norms", "projections",
    "attention", "linear_attention", "hyper_connections", "unpad", "offload", "fp8", "graphs",
)  # fmt: skip
_NO_FORWARD = "the last call did not run the model's forward, so any loss was computed by other code, such as TRL's"
left_alone: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # why `patch` did not fuse a module
without_fp8: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # the reason to give if no plan has one


@dataclass(frozen=True)
class PatchReport:
    """What `patch` has fused, or what `explain` found in the last call. `print(report)` shows it as a short table.

    Modules are named as in `model.named_modules()`, so the model itself is "".

    Attributes:
        fused: For each feature, the names of the modules that use it, as in `{"norms": ["model.norm"], "rope": []}`.
            The keys are always the same: the options of `patch` from `loss` to `unpad`, and `offload`, `fp8` and
            `graphs`.
        skipped: For each module that looked fusable but runs its own code, in part or in whole, the reason. Several
            reasons are joined by "; ".
    """

    fused: dict[str, list[str]]
    skipped: dict[str, str]

    def __rich__(self) -> "Table":
        from rich import box  # late, because `import tigon` should not pay for it
        from rich.table import Column, Table
        from rich.text import Text

        rows = [(f"fused {feature}", names) for feature, names in self.fused.items() if names]
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[f"skipped: {reason}"].append(name)
        columns = Column("Result", max_width=40), Column("Count", justify="right"), Column("Modules", overflow="fold")
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for result, names in [*rows, *by_reason.items()]:
            table.add_row(Text(result), str(len(names)), Text(_summarise(names)))
        return table

    def __str__(self) -> str:
        from rich.console import Console

        console = Console(width=120, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return "\n".join(line.rstrip() for line in capture.get().splitlines())


def explain(model: nn.Module) -> PatchReport:
    """Report what the model's last call ran on Tigon's ops, and why the rest ran the model's own code.

    Unlike the report of `patch`, this one includes what depends on the call, such as eval mode, a dtype or the batch's
    padding. For a compiled model it describes what was traced. A checkpoint's second pass does not count as a call.

    Args:
        model: A patched model, or a wrapper around one, that has been called since it was patched.

    Returns:
        A `PatchReport`. For a model that is not patched, it lists no module.
    """
    check_model(model)
    findings, bypassed = Findings(model), set[str]()
    states = [(name, x) for name, module in model.named_modules() for x in vars(module).get("_tigon", {}).values()]
    states = [(name, state) for name, state in states if state.fusion.is_reported]
    # The call began when a language model was entered, unless other code has gone to its layers since it returned.
    latest, start = max((state.time for _, state in states), default=0), 1
    for owner, state in ((name, state) for name, state in states if state.end):
        is_since = any(x.time > state.end for name, x in states if not owner or name.startswith(f"{owner}."))
        start = max(start, state.end if is_since else state.time if state.end > latest else 1)
    for name, state in states:
        if state.time >= start:
            findings.add_variant(name, state.fusion.name, state.last, state)
            bypassed.update(join(name, inner) for inner in state.last.bypassed)
    seen = bypassed | {name for _, name in findings.fused} | {name for name, state in states if state.time >= start}
    for name, state in states:
        if name not in seen and (path := getattr(state.fusion, "head_path", None)):
            findings.add(join(name, ".".join(path)), "", _NO_FORWARD)
        elif name not in seen:
            findings.add(name, "", "the last call did not reach it")
    for name, module in model.named_modules():
        findings.add(name, "", left_alone.get(module, ""))
    return findings.report()


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")


def join(outer: str, inner: str) -> str:
    return f"{outer}.{inner}".strip(".")


class Findings:
    """Collects fused modules and reasons by module name, and makes a `PatchReport` of them."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self.fused: set[tuple[str, str]] = set()
        self.unsuited: set[tuple[str, str]] = set()  # steps that fell back; ignored if also in `fused`
        self.reasons: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, name: str, feature: str, reason: str | None = None) -> None:
        """Notes the feature as fused if `reason` is None, and else the reason. An empty reason notes nothing."""
        if reason is None:
            self.fused.add((feature, name))
        elif reason:
            self.reasons[name].update(dict.fromkeys(reason.split("; ")))

    def leave_alone(self, name: str, reason: str | None) -> None:
        """Notes why the module is not fused, and remembers that for `explain`."""
        self.add(name, "", reason or "")
        module = self.modules[name]
        left_alone[module] = "; ".join(filter(None, (left_alone.get(module), reason)))

    def add_variant(self, name: str, feature: str, variant: Variant, state: State | None = None) -> None:
        """Notes what a variant fuses and skips. With `state`, parts that fell back in the last call do not count."""
        unsuited = () if state is None else state.unsuited
        own = [(feature, "", None)] if variant.run is not None and feature in FEATURES else []
        for each, inner, part in variant.fused or own:
            (self.unsuited if part in unsuited else self.fused).add((each, join(name, inner)))
        for inner, reason in {"": variant.reason or "", **variant.skipped}.items():
            self.add(join(name, inner), "", reason)

    def report(self) -> PatchReport:
        for _, name in self.unsuited - self.fused:
            self.add(name, "", UNSUITED)
        for name, module in self.modules.items():
            if module in without_fp8 and ("fp8", name) not in self.fused and name not in self.reasons:
                self.add(name, "", without_fp8[module])
        fused = {feature: [name for name in self.modules if (feature, name) in self.fused] for feature in FEATURES}
        return PatchReport(
            fused, {name: "; ".join(self.reasons[name]) for name in self.modules if name in self.reasons}
        )


def _summarise(names: Iterable[str]) -> str:
    """One line for all the names that differ only in a layer's number."""
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"\b\d+\b", "*", name)].append(name or "(the model)")
    return "\n".join(pattern if len(found) > 1 else found[0] for pattern, found in alike.items())
