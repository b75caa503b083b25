"""Finds results in a folder: all of them in the order of their commits, or two by name."""

import dataclasses
import re
from datetime import UTC, datetime
from pathlib import Path

from tigon.bench import results
from tigon.bench.results import ResultsError, Row, family
from tigon.bench.revisions import GitError, resolve


@dataclasses.dataclass(frozen=True)
class Result:
    """One file's rows, of which there is at least one."""

    path: Path
    rows: list[Row]

    def by_series(self) -> list[Row]:
        """The rows grouped by op and then by series, in order of first appearance, with each series sorted by size."""
        places: dict[tuple[str, ...], int] = {}

        def place(*name: str) -> int:
            return places.setdefault(name, len(places))

        return sorted(
            self.rows, key=lambda row: (place(row.op), place(row.op, row.series or row.workload), row.size or 0)
        )

    @property
    def device(self) -> str:
        return self.rows[0].device

    @property
    def label(self) -> str:
        return results.commit_label(self.rows[0].commit, self.rows[0].dirty)

    @property
    def date(self) -> datetime | None:
        return self.rows[0].commit_date

    @property
    def versions(self) -> dict[str, str]:
        """The version of the driver and of each library. A run that was resumed after an upgrade has several."""
        found: dict[str, dict[str, None]] = {"driver": {}, "torch": {}, "Triton": {}, "transformers": {}}
        ours = {row.rival_version for row in self.rows if row.is_tigon}
        for row in self.rows:
            found["driver"][row.driver] = found["torch"][row.torch_version] = None
            found["Triton"][row.triton_version] = found["transformers"][row.transformers_version] = None
            if row.rival_version not in (*ours, row.torch_version, row.transformers_version):  # a peer's own library
                found.setdefault(family(row.rival), {})[row.rival_version] = None
        return {name: " and ".join(filter(None, versions)) for name, versions in found.items() if any(versions)}


def load(path: Path) -> Result:
    if not (rows := results.read(path)):
        raise ResultsError(f"{path}: the file has no rows")
    return Result(path, rows)


def history(folder: Path) -> list[Result]:
    """The folder's results, oldest first. An uncommitted tree follows its commit, and undated results lead."""
    found: dict[tuple[str, str], Result] = {}
    for path in _files(folder):
        if rows := results.read(path):  # a run that stopped before its first row leaves none
            result = Result(path, rows)
            first = found.setdefault((result.label, result.device), result)
            if first is not result:
                raise ResultsError(f"{first.path} and {path} both hold {result.label} on {result.device}; remove one")
    if not found:
        raise ResultsError(f"{folder}: no results here; `tigon bench` stores them")
    undated = datetime.min.replace(tzinfo=UTC)
    return sorted(found.values(), key=lambda result: (result.date or undated, result.label))


def find_pair(before: str, after: str, folder: Path) -> tuple[Result, Result]:
    """Loads two results, each named by a file or by a commit in `folder`, on the device that both were measured on."""
    pairs = [(old, new) for old in _find(before, folder) for new in _find(after, folder)]
    shared = [(old, new) for old, new in pairs if old.device == new.device]
    if len(shared) > 1:
        files = ", ".join(sorted({str(result.path) for pair in shared for result in pair}))
        raise ResultsError(f"{before} and {after} fit more than one pair of results; name two of {files}")
    return (shared or pairs)[0]


def _files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise ResultsError(f"{folder}: no such folder")
    return sorted(path for path in folder.iterdir() if path.suffix.lower() == ".csv" and not path.name.startswith("."))


def _find(name: str, folder: Path) -> list[Result]:
    if Path(name).is_file() or name.lower().endswith(".csv"):
        return [load(Path(name))]
    ref, dirty = name.removesuffix("+dirty"), name.endswith("+dirty")
    # Git's answer comes first, since a branch may be named like the start of a hash.
    found = _with_commit(_hash_of(ref, folder), dirty, folder) or _with_commit(ref.lower(), dirty, folder)
    if not found:
        raise ResultsError(f"{name!r} is neither a file nor a commit with a result in {folder}")
    if len({result.label for result in found}) > 1:
        raise ResultsError(f"{name!r} starts several commits: {', '.join(sorted({r.label for r in found}))}")
    return found


def _with_commit(commit: str, dirty: bool, folder: Path) -> list[Result]:
    """The commit's results. Only files named for it are opened, so a broken file of another commit does no harm."""
    abbreviated = re.fullmatch("[0-9a-f]{4,}", commit)
    if not abbreviated and not commit.startswith("v"):
        return []
    start = results.commit_label(commit, dirty=False)
    named = [path for path in _files(folder) if path.name.startswith(start) and ("+dirty-" in path.name) == dirty]
    return [
        result
        for result in map(load, named)
        if result.rows[0].commit == commit or (abbreviated and result.rows[0].commit.startswith(commit))
    ]


def _hash_of(ref: str, folder: Path) -> str:
    """The hash that a branch, a tag or `HEAD~1` has in the folder's repository, or else ""."""
    try:
        return resolve(folder, ref).commit
    except GitError:
        return ""
