"""Fills the marked regions of the README and the docs, and draws the README's chart, from stored results.

A region runs from a line `<!-- generated: KIND NAME... -->` to a line `<!-- end -->`. A name is an op, a scenario,
`steps` for all scenarios, `ops` for all ops, or `-NAME` to take one out again. Of several results, each workload
is shown from the first that has it. The kinds are:

    source      for each result, a link, the device and the versions
    table       each implementation's time and memory
    first-pass  the same, on lengths that a step has not met
    cold-start  the seconds to the end of the first step, with empty caches
    peer-wins   the workloads on which a peer is faster
    chart       docs/steps.svg
    verify      a summary of `tigon verify --json`, which lies gzipped beside the first result as `.verify.json.gz`
    loops       the output of `benchmarks/training_loops.py`, which lies beside it as `.loops.jsonl`
"""

import argparse
import dataclasses
import functools
import gzip
import io
import json
import math
import os
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import quote, unquote

from tigon.bench.jobs import choose_jobs, known_names
from tigon.bench.results import COLD_START, FIRST_PASS, TIGON, UNSLOTH, Pass, ResultsError, Row, Status, family
from tigon.bench.scenarios import SCENARIOS
from tigon.report.stored import Result, load

ROOT = Path(__file__).parents[1]
CHART = Path("docs/steps.svg")

_OPENING = re.compile(r"^<!-- generated\b", re.MULTILINE)
_REGION = re.compile(r"^(<!-- generated: (.+) -->\n)((?:(?!<!-- generated\b).*\n)*?)(<!-- end -->)$", re.MULTILINE)
_TITLES = {"eager": "Eager", "compile": "`torch.compile`", "Tigon, with a cache": "Tigon, use_cache=True"}
_SAID_IN_THE_TEXT = re.compile(r" of up to 2048 tokens| of rank 16")  # of every scenario that has them
_TIE = 1.02  # a peer that is faster by less has not won
_TELLING_BYTES = 2 * 10**6  # below this, whole megabytes compare nothing
_COLOURS = {TIGON: "#d9480f", "eager": "#adb5bd", "compile": "#1971c2", "Liger": "#2f9e44", UNSLOTH: "#7048e8"}
_OTHER_COLOUR = "#0c8599"


@dataclasses.dataclass
class Line:
    """One workload, and each implementation's row for it."""

    label: str
    is_step: bool
    rows: dict[str, Row]


def generate(root: Path, *paths: Path) -> dict[Path, str]:
    """What each page that has a region, and the chart, should hold. Every op of the results must be in some table."""
    results, files, shown = _without_repeats(map(load, paths)), {}, set()
    places = {(job.op, job.workload): at for at, job in enumerate(choose_jobs(known_names()))}
    rows, first = [row for result in results for row in result.by_series()], results[0]
    rows.sort(key=lambda row: places.get((row.op, row.workload), len(places)))
    for page in pages(root):
        text = page.read_text(encoding="utf-8")
        regions = list(_REGION.finditer(text))
        if len(regions) != len(_OPENING.findall(text)):
            raise ResultsError(f"{page}: a region needs a line `<!-- generated: KIND -->` and a line `<!-- end -->`")
        for region in reversed(regions):
            kind, *names = region[2].split()
            if kind == "source":
                body = "\n\n".join(_source(result, page, result is first) for result in results)
            elif kind == "verify":
                body = _verified(_beside(first.path, ".verify.json.gz", page), page)
            elif kind == "loops":
                body = _loops(_beside(first.path, ".loops.jsonl", page))
            elif kind == "chart" and root / CHART not in files:
                files[root / CHART] = _chart(_lines(rows, _ops(rows, names, page), first.device), first.device)
                body = f"![Time and peak memory of Tigon and its peers]({_link(root / CHART, page)})"
            elif kind in _TABLES:
                (draw, setting), ops = _TABLES[kind], _ops(rows, names, page)
                shown.update(ops if kind == "table" else ())
                body = draw(_lines(rows, ops, first.device, setting))
            else:
                kinds = ", ".join(["source", *_TABLES, "verify", "loops"])
                raise ResultsError(f"{page}: a region's kind is {kind!r}; expected {kinds} or one chart")
            files[page] = text = f"{text[: region.start(3)]}\n{body}\n\n{text[region.end(3) :]}"
    if hidden := sorted({row.op for row in rows} - shown):
        raise ResultsError(f"no table shows {', '.join(hidden)}; name each in a `<!-- generated: table NAME -->`")
    if not any(_sources(page, text) for page, text in files.items()):
        raise ResultsError("no page says which result it shows; add a `<!-- generated: source -->` region")
    return files


def _without_repeats(results: Iterable[Result]) -> list[Result]:
    """Each keeps only the workloads that no earlier one has, since only rows of one run can be compared."""
    kept, seen = [], set()
    for result in results:
        kept.append(dataclasses.replace(result, rows=[r for r in result.rows if (r.op, r.workload) not in seen]))
        seen |= {(row.op, row.workload) for row in result.rows}
    return kept


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted((root / "docs").glob("*.md"))]


def shown_results(root: Path) -> list[Path]:
    """The results that the docs link to. A newer one in the same folder changes nothing until it is named."""
    for page in pages(root):
        if paths := _sources(page, page.read_text(encoding="utf-8")):
            return paths
    raise ResultsError("the docs name no result yet; give one")


def _sources(page: Path, text: str) -> list[Path]:
    bodies = "".join(region[3] for region in _REGION.finditer(text) if region[2] == "source")
    return [(page.parent / unquote(link)).resolve() for link in re.findall(r"\]\((\S+\.csv)\)", bodies)]


def _link(target: Path, page: Path) -> str:
    return quote(Path(os.path.relpath(target.resolve(), page.parent.resolve())).as_posix())


def _plain(text: str) -> str:
    """Escapes what Markdown would take for markup. An underscore inside a word is none."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _source(result: Result, page: Path, is_first: bool) -> str:
    versions = _plain(", ".join(f"{name} {version}" for name, version in result.versions.items()))
    where = f"[{result.label}]({_link(result.path, page)}) on one {_plain(result.device)}"
    ops = "" if is_first else ": " + ", ".join(f"`{op}`" for op in dict.fromkeys(row.op for row in result.rows))
    return f"Measured at {where}{versions and ', with '}{versions}{ops}."


def _beside(result: Path, suffix: str, page: Path) -> Path:
    if not (path := result.with_suffix(suffix)).exists():
        raise ResultsError(f"{page}: {path} is missing; `python docs/figures.py --help` says what it holds")
    return path


def _loops(path: Path) -> str:
    runs = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    cells = {(x["scenario"], x["loop"], x["graphs"]): f"{x['ms']:.1f} / {x['reserved_bytes'] / 1e9:.1f}" for x in runs}
    columns = [(loop, graphs) for loop in ("plain loop", "Trainer") for graphs in (False, True)]
    grid = [["", "Plain loop", "With `graphs=True`", "`Trainer`", "With `graphs=True`"]]
    for name in dict.fromkeys(run["scenario"] for run in runs):
        label = _SAID_IN_THE_TEXT.sub("", str(SCENARIOS[name]))
        grid.append([label, *(cells.get((name, *column), "") for column in columns)])
    return _markdown(grid)


def _verified(path: Path, page: Path) -> str:
    report = json.loads(gzip.decompress(path.read_bytes()))
    grid = [["dtype", "Checks passed", "Tigon's error over PyTorch's: the median", "The 90th percentile"]]
    for dtype in sorted({check["dtype"] for check in report["checks"]}):
        checks = [check for check in report["checks"] if check["dtype"] == dtype]
        floats = [x for check in checks for x in check["tensors"] if x["limits"] and x["reference_error"]]
        ratios = [x["error"] / x["reference_error"] for x in floats if x["error"] is not None]
        deciles = statistics.quantiles(ratios, n=10, method="inclusive")
        passed = f"{sum(check['passed'] for check in checks)} of {len(checks)}"
        grid.append([_plain(dtype), passed, f"{deciles[4]:.2f}", f"{deciles[8]:.2f}"])
    device, left_out = _plain(report["environment"]["device"]), len(report["left_out"]) or "None"
    return f"{_markdown(grid)}\n\nFrom [the report]({_link(path, page)}) on one {device}. {left_out} left out for size."


def _ops(rows: list[Row], names: list[str], page: Path) -> list[str]:
    """`steps` stands for all scenarios and `ops` for all the rest. `-NAME` takes one out again."""
    known = list(dict.fromkeys(row.op for row in rows))
    groups = {op: [op] for op in known}
    groups |= {"steps": [op for op in known if op in SCENARIOS], "ops": [op for op in known if op not in SCENARIOS]}
    chosen: list[str] = []
    for name in names:
        if (group := groups.get(name.removeprefix("-"))) is None:
            raise ResultsError(f"{page}: the results have no rows for {name.removeprefix('-')!r}")
        rest = [op for op in chosen if op not in group]
        chosen = rest if name.startswith("-") else rest + group
    if not chosen:
        raise ResultsError(f"{page}: the results have no rows for {' '.join(names)!r}")
    return chosen


@functools.cache
def _series_only() -> set[tuple[str, str]]:
    every, own = ({(job.op, job.workload) for job in choose_jobs(known_names(), series=on)} for on in (True, False))
    return every - own


def _lines(every: list[Row], ops: list[str], device: str, setting: str | None = None) -> list[Line]:
    """Forward plus backward, or the one pass that a workload has. The sizes that only fill a series are left out.

    `setting` chooses the rows of first passes or of cold starts, in place of the ordinary ones. A line that was not
    measured on `device` names its own.
    """
    shown = [row for row in every if row.op in ops and (row.op, row.workload) not in _series_only()]
    workloads: dict[tuple[str, str, str], list[Row]] = {}
    for row in sorted(shown, key=lambda row: ops.index(row.op)):
        workloads.setdefault((row.op, row.workload, row.dtype), []).append(row)
    mixed_passes = len({row.pass_ for row in shown}) > 1
    lines = []
    for (op, workload, dtype), rows in workloads.items():
        pass_ = Pass.BOTH if any(row.pass_ is Pass.BOTH for row in rows) else rows[0].pass_
        is_step = op in SCENARIOS
        other_dtype = dtype != "bf16" and not workload.endswith(dtype)
        parts = {
            op: len(ops) > 1 and not is_step,
            _SAID_IN_THE_TEXT.sub("", workload) if is_step else workload: True,
            dtype: other_dtype,
            pass_: mixed_passes and pass_ is not Pass.BOTH,
            f"on one {rows[0].device}": rows[0].device != device,
        }
        label = ", ".join(part for part, wanted in parts.items() if wanted)
        chosen = [row for row in rows if row.pass_ is pass_ and _setting_of(row) == setting]
        lines.append(Line(label, is_step, {row.rival.removesuffix(f", {setting}"): row for row in chosen}))
    return [line for line in lines if line.rows]


def _setting_of(row: Row) -> str | None:
    return next((setting for setting in (FIRST_PASS, COLD_START) if row.rival.endswith(setting)), None)


def _implementations(lines: list[Line]) -> list[str]:
    present = dict.fromkeys(implementation for line in lines for implementation in line.rows)
    return [implementation for implementation in _COLOURS | present if implementation in present]


def _table(lines: list[Line], cells_of: Callable[[Line], dict[str, str]]) -> str:
    """Implementations that few lines have share a last column, so none is left out and the table stays narrow."""
    counts = Counter(implementation for line in lines for implementation in line.rows)
    columns = [
        implementation
        for implementation in _implementations(lines)
        if implementation in _COLOURS or 3 * counts[implementation] > len(lines)
    ]
    grid = [["", "Floor, ms", *map(_title, columns), "Others"]]
    floors = [next((row.floor_ms for row in line.rows.values() if row.floor_ms), None) for line in lines]
    if 3 * sum(map(bool, floors)) <= len(lines):
        floors = [None] * len(lines)
    for line, floor in zip(lines, floors, strict=True):
        cells = cells_of(line)
        others = "; ".join(
            f"{_title(implementation)}: {cell}"
            for implementation, cell in cells.items()
            if implementation not in columns
        )
        grid.append(
            [_plain(line.label), _number(floor), *(cells.get(implementation, "") for implementation in columns), others]
        )
    return _markdown(grid)


def _markdown(grid: list[list[str]]) -> str:
    """The first row is the heading. A column with nothing under it is left out."""
    kept = [at for at in range(len(grid[0])) if any(cells[at] for cells in grid[1:])]
    head, *body = ("|" + "|".join(f" {cells[at]} " if cells[at] else " " for at in kept) + "|" for cells in grid)
    return "\n".join([head, "|---" * len(kept) + "|", *body])


def _cells(line: Line) -> dict[str, str]:
    """A step's ms / GB, or an op's time over the floor / MB. The least of each, as printed, is bold."""
    ok = {implementation: row for implementation, row in line.rows.items() if row.status is Status.OK}
    peaks = {implementation: row.peak_bytes for implementation, row in ok.items() if row.peak_bytes is not None}
    if max(peaks.values(), default=0) < _TELLING_BYTES:
        peaks = {}
    if line.is_step:
        times = {implementation: (row.gpu_ms, f"{row.gpu_ms:.1f}") for implementation, row in ok.items()}
    elif all(row.ratio for row in ok.values()):
        times = {implementation: (row.ratio, f"{row.ratio:.2f}") for implementation, row in ok.items()}
    else:
        times = {implementation: (row.gpu_ms, f"{_number(row.gpu_ms)} ms") for implementation, row in ok.items()}
    sizes = {
        implementation: (peak, f"{peak / 1e9:.1f}" if line.is_step else f"{peak / 1e6:.0f}")
        for implementation, peak in peaks.items()
    }

    def marked(figures: dict, implementation: str) -> str:
        text = figures[implementation][1]
        return f"**{text}**" if len(figures) > 1 and text == min(figures.values())[1] else text

    return {
        implementation: " / ".join(
            marked(figures, implementation) for figures in (times, sizes) if implementation in figures
        )
        or row.status
        for implementation, row in line.rows.items()
    }


def _seconds(line: Line) -> dict[str, str]:
    return {name: f"{row.gpu_ms / 1000:.0f}" if row.gpu_ms else row.status for name, row in line.rows.items()}


def _peer_wins(lines: list[Line]) -> str:
    """Beside Tigon's plain row, so a flag that would turn the result does not hide it."""
    grid = [["", "Fastest peer", "Its time over Tigon's"]]
    for line in lines:
        peers = [row for row in line.rows.values() if not row.is_tigon and row.gpu_ms]
        ours, best = line.rows.get(TIGON), min(peers, key=lambda row: row.gpu_ms, default=None)
        if ours and ours.gpu_ms and best and _TIE * best.gpu_ms < ours.gpu_ms:
            grid.append([_plain(line.label), _title(best.rival), f"{best.gpu_ms / ours.gpu_ms:.2f}"])
    return _markdown(grid) if grid[1:] else "No peer is faster."


_TABLES = {
    "table": (functools.partial(_table, cells_of=_cells), None),
    "first-pass": (functools.partial(_table, cells_of=_cells), FIRST_PASS),
    "cold-start": (functools.partial(_table, cells_of=_seconds), COLD_START),
    "peer-wins": (_peer_wins, None),
}


def _title(implementation: str) -> str:
    return _TITLES.get(implementation) or _plain(implementation)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _chart(lines: list[Line], device: str) -> str:
    """A panel for each step, with a bar for each implementation's time."""
    import matplotlib
    from matplotlib.figure import Figure

    # Text stays text, and a rerun changes nothing.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tigon", "text.parse_math": False}):
        panels, most = math.ceil(len(lines) / 2), max(len(_charted(line)) for line in lines)
        figure = Figure(figsize=(10, 0.4 + 1.85 * panels), layout="constrained")
        for place, line in enumerate(lines, 1):
            axes = figure.add_subplot(panels, 2, place)
            rows = _charted(line)
            names = [_title(row.rival).strip("`") for row in rows]
            colours = [_COLOURS.get(family(row.rival), _OTHER_COLOUR) for row in rows]
            bars = axes.barh(names, [row.gpu_ms or 0 for row in rows], 0.8, color=colours)
            axes.bar_label(bars, [*map(_bar_label, rows)], padding=3, size=9)
            axes.set_title(line.label.replace(", ", "\n", 1), size=10, loc="left")
            axes.set_xticks([])
            axes.tick_params(length=0, labelsize=9)
            axes.margins(x=0.42)
            axes.set_ylim(most - 0.5, -0.5)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.suptitle(f"A training step on one {device}: time and peak memory", weight="bold")
        figure.savefig(svg := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def _charted(line: Line) -> list[Row]:
    """The fastest first. A setting of Tigon's that barely changes its time is left to the table."""
    plain = line.rows[TIGON]

    def is_like_plain(row: Row) -> bool:
        return row.is_tigon and row is not plain and math.isclose(row.gpu_ms or 0, plain.gpu_ms or 0, rel_tol=0.05)

    return sorted((row for row in line.rows.values() if not is_like_plain(row)), key=lambda row: row.gpu_ms or math.inf)


def _bar_label(row: Row) -> str:
    return f"{row.gpu_ms:.0f} ms, {row.peak_bytes / 1e9:.1f} GB" if row.status is Status.OK else row.status.value


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="*", type=Path, help="by default, those that the docs show now")
    try:
        for file, content in generate(ROOT, *parser.parse_args().results or shown_results(ROOT)).items():
            file.write_text(content, encoding="utf-8", newline="\n")
    except ResultsError as error:
        parser.exit(2, f"{error}\n")
