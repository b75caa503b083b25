"""`tigon report`: compares two stored results, or draws a folder of them as a page."""

import importlib.util
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from tigon.bench.results import FOLDER, TIGON, Key, ResultsError
from tigon.cli.terminal import fail
from tigon.report import page, stored
from tigon.report.compare import THRESHOLD, compare

_COMPARE_HELP = "List what is worse in B than in A, and exit with 1 if anything is. Each is a file, or a commit in DIR."
_THRESHOLD_HELP = f"Ignore smaller changes in time and memory ({100 * THRESHOLD:g} by default)."


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of results.")] = FOLDER,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Write all results as one HTML page.")
    ] = None,
    pair: Annotated[tuple[str, str] | None, typer.Option("--compare", metavar="A B", help=_COMPARE_HELP)] = None,
    threshold: Annotated[float | None, typer.Option(metavar="PERCENT", help=_THRESHOLD_HELP)] = None,
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="Accept a B that lacks some of A's rows.")
    ] = False,
) -> None:
    """Compare two results of `tigon bench`, or draw them all as a page that works offline."""
    if output is None and pair is None:
        raise typer.BadParameter("give --output FILE or --compare A B")
    if pair is None and (threshold is not None or allow_missing):
        raise typer.BadParameter("--threshold and --allow-missing apply only to --compare")
    if threshold is not None and not 0 <= threshold < float("inf"):
        raise typer.BadParameter(f"{threshold} is not a percentage of 0 or more", param_hint="--threshold")
    try:
        if output is not None:
            _write_page(folder, output)
        if pair is not None:
            before, after = stored.find_pair(*pair, folder)
            if _print_comparison(before, after, THRESHOLD if threshold is None else threshold / 100, allow_missing):
                raise typer.Exit(1)
    except (ResultsError, OSError) as error:
        fail(_printable(str(error)))


def _write_page(folder: Path, output: Path) -> None:
    if output.suffix.lower() == ".csv":
        raise typer.BadParameter(f"{output} is named like a result, and the page is HTML", param_hint="--output")
    if importlib.util.find_spec("plotly") is None:
        fail('The page needs Plotly: run `pip install plotly`, or `pip install ".[report]"` in Tigon\'s clone.')
    history = stored.history(folder)
    html = page.render(history)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(html, encoding="utf-8", newline="\n")
    _say(f"Wrote {output} from {_count(len(history), 'result')}.")


def _print_comparison(before: stored.Result, after: stored.Result, threshold: float, allow_missing: bool) -> int:
    """Prints what changed, with the regressions last, and returns their number."""
    comparison = compare(before, after, threshold)
    _say(f"{before.label} -> {after.label} on {after.device}")
    old, new = before.versions, after.versions
    if upgrades := [f"{name} {old[name]} -> {new[name]}" for name in old if new.get(name, old[name]) != old[name]]:
        _say(f"Also changed: {', '.join(upgrades)}")

    better = [f"{_name(change.key)}: {change.description}" for change in comparison.changes if not change.worse]
    worse = [f"{_name(change.key)}: {change.description}" for change in comparison.changes if change.worse]
    measured = {row.op for row in after.rows}
    whole_ops = Counter(key.op for key in comparison.missing if key.op not in measured)
    missing = [f"{op}: {_count(rows, 'row')}" for op, rows in whole_ops.items()]
    missing += [_name(key) for key in comparison.missing if key.op in measured]
    hint = "" if allow_missing else " (--allow-missing accepts this)"
    for title, lines in (
        ("Times not judged", [f"{_name(key)}: {times}" for key, times in comparison.unjudged.items()]),
        ("Improvements", better),
        (f"Missing from {after.label}{hint}", missing),
        ("Regressions", worse),
    ):
        if lines:
            _say(f"{title}:", *(f"  {line}" for line in lines))

    regressions = len(worse) + (0 if allow_missing else len(comparison.missing))
    _say(f"{_count(comparison.compared, 'row')} compared: {_count(regressions, 'regression')}.")
    return regressions


def _name(key: Key) -> str:
    return " / ".join([key.op, key.workload, key.dtype, key.pass_, *([] if key.rival == TIGON else [key.rival])])


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _say(*lines: str) -> None:
    for line in lines:
        typer.echo(_printable(line))


def _printable(line: str) -> str:
    """Escapes control characters, so that text from a result cannot drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)
