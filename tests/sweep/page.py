"""Keeps one result for each release of transformers, and writes the supported-models page from them."""

import collections
import dataclasses
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from packaging.version import Version
from sweep.outcome import Coverage, Inputs, Outcome, Status, shares

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[2] / "docs" / "models.md"

_INTRODUCTION = """\
# Supported models

Tigon recognises modules by what they compute, so it needs no list of models. This page shows what `tigon.patch` does to
each causal-LM and image-text-to-text type in transformers. To check your own model, run `tigon verify --model NAME`.
"""
_METHOD = """\
## How this is measured

`make sweep` writes this page; do not edit it. It exits with 1 if a step differs or a target is missed.

```sh
make sweep                          # every type, on the GPU if there is one
make sweep ARGS="llama --update"    # replaces one type's stored result
```

Each type's default config is shrunk to a few narrow layers with random weights, so a setting that only a published
checkpoint uses is not covered. One fp32 training step is [compared](accuracy.md#check-your-model) with the plain one,
on full, padded and packed batches. A feature counts as fused only if Tigon's ops did the work of all its modules.

Unpadding is counted only in causal LMs that mix tokens by attention alone; [hybrid models](hybrid.md) have their own
page. Audio towers do not run, nor does the vision tower of a type marked "text only". `TYPE:causal` is the text class
of a multimodal type.
"""
_FEATURES = {
    "loss": "loss", "norms": "norms", "mlp": "MLPs", "rope": "rotary", "experts": "experts", "unpad": "unpadding",
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Result:
    transformers: str
    place: str
    outcomes: list[Outcome]
    elsewhere: dict[str, str] = dataclasses.field(default_factory=dict)  # the place of each type that ran at another

    def updated(self, outcomes: Sequence[Outcome], place: str) -> "Result":
        by_name = {outcome.name: outcome for outcome in (*self.outcomes, *outcomes)}
        places = self.elsewhere | {outcome.name: place for outcome in outcomes}
        elsewhere = {name: places[name] for name in sorted(places) if places[name] != self.place}
        return Result(self.transformers, self.place, [by_name[name] for name in sorted(by_name)], elsewhere)


def store(result: Result) -> None:
    """A line for each type, so that a change shows in a diff."""
    rows = ",\n".join(json.dumps(dataclasses.astuple(outcome)) for outcome in result.outcomes)
    release = ".".join(result.transformers.split(".")[:2])
    RESULTS.mkdir(exist_ok=True)
    heading = f'"transformers": {json.dumps(result.transformers)}, "place": {json.dumps(result.place)}'
    heading += f', "elsewhere": {json.dumps(result.elsewhere, indent=0)}' if result.elsewhere else ""
    (RESULTS / f"{release}.json").write_text(f'{{{heading}, "outcomes": [\n{rows}\n]}}\n')


def stored() -> list[Result]:
    """The newest first."""
    documents = (json.loads(file.read_text()) for file in RESULTS.glob("*.json"))
    results = [Result(**x | {"outcomes": list(map(Outcome.from_row, x["outcomes"]))}) for x in documents]
    return sorted(results, key=lambda result: Version(result.transformers), reverse=True)


def render(results: Sequence[Result]) -> str:
    newest = results[0]
    failures = [
        (result.transformers, outcome.name, f"{outcome.status}: {outcome.detail}")
        for result in results
        for outcome in result.outcomes
        if outcome.failed
    ]
    checked = [outcome for outcome in newest.outcomes if outcome.coverage]
    unbuilt = ", ".join(f"`{x.name}`" for x in newest.outcomes if x.status == Status.UNBUILT)
    sections = [
        _INTRODUCTION,
        _totals(results),
        "## Failures\n\n" + _table(("transformers", "Type", "Finding"), failures) if failures else "",
        f"## Fully fused\n\nOn transformers {newest.transformers}, Tigon fuses the loss of these types, and all their "
        "norms, gated MLPs, rotary embeddings and experts.\n",
        _fully_fused(outcome for outcome in checked if not _left_alone(outcome)),
        "## Partly fused\n\nThese run their own code for the feature named, and are fused otherwise.\n",
        _partly_fused(outcome for outcome in checked if _left_alone(outcome)),
        f"## Untested\n\nThe sweep cannot build these types, and does not count them: {unbuilt}.\n" if unbuilt else "",
        _METHOD,
    ]
    return "\n".join(filter(None, sections))


def _totals(results: Sequence[Result]) -> str:
    rows = [
        ("Run on", "", *map(_places, results)),
        ("Types built", "", *(f"{shares(result.outcomes)[0].total} of {len(result.outcomes)}" for result in results)),
        ("Run with images", "", *map(_with_images, results)),
    ]
    for across in zip(*(shares(result.outcomes) for result in results), strict=True):
        cells = (str(share) if share.met else f"{share}: **missed**" for share in across)
        rows.append((across[0].label, f"{across[0].target:.0%}", *cells))
    return _table(("", "Target", *(f"transformers {result.transformers}" for result in results)), rows)


def _places(result: Result) -> str:
    others = collections.Counter(result.elsewhere.values())
    return "<br>".join([result.place, *(f"{count} of the types: {place}" for place, count in others.items())])


def _with_images(result: Result) -> str:
    inputs = collections.Counter(outcome.inputs for outcome in result.outcomes)
    return f"{inputs[Inputs.IMAGES]} of the {inputs[Inputs.IMAGES] + inputs[Inputs.NO_IMAGES]} that take them"


def _left_alone(outcome: Outcome) -> dict[str, Coverage]:
    """The features of which some module ran its own code."""
    return {feature: x for feature, x in outcome.coverage.items() if x.fused < x.total}


def _fully_fused(outcomes: Iterable[Outcome]) -> str:
    rows = ((x.name, (x.inputs, "yes" if "unpad" in x.coverage else "not counted")) for x in outcomes)
    return _table(("Types", "Inputs", "Unpadded"), sorted(_grouped(rows), key=lambda row: (row[2] != "yes", row[1])))


def _partly_fused(outcomes: Iterable[Outcome]) -> str:
    def cells(outcome: Outcome) -> tuple[str, ...]:
        found = _left_alone(outcome)
        features = (("some " if x.fused else "") + _FEATURES[feature] for feature, x in found.items())
        # The second column already says that the padding is kept.
        reasons = (text.removeprefix("its padding is kept, because ") for x in found.values() for text in x.reasons)
        return ", ".join(features), "<br>".join(reasons)

    return _table(("Types", "Not fused", "Why"), _grouped((x.name, cells(x)) for x in outcomes))


def cell(coverage: Coverage | None) -> str:
    if coverage is None or not coverage.total:
        return "-"
    return {coverage.total: "yes", 0: "no"}.get(coverage.fused, f"{coverage.fused} of {coverage.total}")


def _grouped(rows: Iterable[tuple[str, tuple[str, ...]]]) -> list[tuple[str, ...]]:
    """One row for all the types whose other cells are the same."""
    names = collections.defaultdict(list)
    for name, cells in rows:
        names[cells].append(f"`{name}`")
    return [(", ".join(group), *cells) for cells, group in names.items()]


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(text.replace("|", "/") for text in row) + " |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:], ""])
