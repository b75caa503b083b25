"""Stored results: one CSV file for each commit and device, in which each row stands alone."""

import csv
import dataclasses
import enum
import io
import math
import os
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

# Every later release must read every earlier format. Columns that a reader does not know are passed over.
FORMAT = 1
FOLDER = Path("benchmarks/results")
TIGON = "Tigon"
UNSLOTH = "Unsloth"
FIRST_PASS = "first pass"  # the setting of an implementation's figures on lengths that it had not met
COLD_START = "cold start"

# Only a whole hash, since a spreadsheet may take a short one for a number. Outside a repository: "v" and the release.
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}|v[0-9][0-9a-z.+]*")
_FORMULA_STARTS = ("=", "+", "-", "@", "'")  # such text is written behind an apostrophe, so a spreadsheet runs nothing
_LONGEST_TEXT = 1000  # a compiler's error can be longer than a CSV reader accepts
_RESAVED = "a spreadsheet may have reformatted it"


class ResultsError(ValueError):
    """Results that cannot be read or used. The message names the cause."""


class Status(enum.StrEnum):
    OK = "ok"
    OUT_OF_MEMORY = "out of memory"
    INACCURATE = "inaccurate"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"  # the implementation, or the commit, does not offer this


class Pass(enum.StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    BOTH = "both"


class Spread(NamedTuple):
    """The 20th percentile, the median and the 80th."""

    low: float
    median: float
    high: float

    def scaled(self, factor: float) -> "Spread":
        return Spread(*(factor * value for value in self))

    def over(self, other: "Spread") -> "Spread":
        return Spread(self.low / other.high, self.median / other.median, self.high / other.low)


class Key(NamedTuple):
    """What a row measured. No two rows of a file share it."""

    op: str
    workload: str
    dtype: str
    rival: str
    pass_: Pass


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Row:
    """One implementation's figures for one pass of one workload. "" and None mean absent."""

    commit: str
    dirty: bool = False  # the tree had uncommitted changes
    commit_date: datetime | None = None  # orders the history
    device: str
    driver: str = ""
    torch_version: str = ""
    triton_version: str = ""
    transformers_version: str = ""
    rival_version: str = ""  # of the implementation's own library
    op: str  # or a scenario of the training step
    workload: str
    series: str = ""  # the workloads of one series differ only in `size`
    size: int | None = None
    size_unit: str = "tokens"
    dtype: str
    rival: str
    pass_: Pass
    status: Status = Status.OK
    note: str = ""
    rounds: int | None = None
    gpu_ms_p20: float | None = None
    gpu_ms: float | None = None  # the median
    gpu_ms_p80: float | None = None
    host_ms: float | None = None
    peak_bytes: int | None = None
    floor_ms_p20: float | None = None
    floor_ms: float | None = None
    floor_ms_p80: float | None = None
    error: float | None = None  # relative, against float64; inf for a result that is not finite

    def __post_init__(self) -> None:
        object.__setattr__(self, "pass_", Pass(self.pass_))
        object.__setattr__(self, "status", Status(self.status))
        if self.error is not None and math.isnan(self.error):
            object.__setattr__(self, "error", math.inf)
        if not _COMMIT.fullmatch(self.commit):
            raise ValueError(f"commit is {self.commit!r}; expected a whole hash, or v and a release ({_RESAVED})")
        if self.commit_date is not None and self.commit_date.tzinfo is None:
            raise ValueError(f"commit_date is {self.commit_date}; expected one with a time zone")
        for name in ("device", "op", "workload", "dtype", "rival"):
            if not getattr(self, name).strip():
                raise ValueError(f"{name} is empty")
        for name in ("size", "rounds", "host_ms", "peak_bytes"):
            if (value := getattr(self, name)) is not None and not 0 <= value < 2**63:
                raise ValueError(f"{name} is {value}; expected a finite number that is not negative")
        if self.error is not None and self.error < 0:
            raise ValueError(f"error is {self.error}; expected a number that is not negative")
        _check_percentiles("gpu_ms", self.gpu_ms_p20, self.gpu_ms, self.gpu_ms_p80)
        _check_percentiles("floor_ms", self.floor_ms_p20, self.floor_ms, self.floor_ms_p80)
        if self.status is Status.OK and self.gpu_ms is None:
            raise ValueError("status is 'ok', but gpu_ms is empty")
        if self.status is not Status.OK and (self.gpu_ms is not None or self.host_ms is not None):
            raise ValueError(f"status is '{self.status}', but the row has a time")

    @property
    def key(self) -> Key:
        return Key(self.op, self.workload, self.dtype, self.rival, self.pass_)

    @property
    def ratio(self) -> float | None:
        """Time over the floor. It is written for people, and worked out again on reading."""
        return None if self.gpu_ms is None or self.floor_ms is None else self.gpu_ms / self.floor_ms

    @property
    def is_tigon(self) -> bool:
        return family(self.rival) == TIGON


def family(implementation: str) -> str:
    """An implementation's variants are named "name, setting"."""
    return implementation.partition(",")[0]


def _check_percentiles(name: str, low: float | None, median: float | None, high: float | None) -> None:
    if low is None and median is None and high is None:
        return
    if low is None or median is None or high is None or not 0 < low <= median <= high < math.inf:
        raise ValueError(
            f"{name}_p20, {name} and {name}_p80 are {low}, {median} and {high}; expected three rising times above 0"
        )


def commit_label(commit: str, dirty: bool) -> str:
    return (commit if commit.startswith("v") else commit[:12]) + ("+dirty" if dirty else "")


def file_name(commit: str, dirty: bool, device: str) -> str:
    """Such as `881d8d8c41f0-nvidia-h100-80gb-hbm3.csv`, with `+dirty` after the commit for an uncommitted tree."""
    return "-".join([commit_label(commit, dirty), *re.findall(r"\w+", device.lower())]) + ".csv"


def write(path: Path, rows: Iterable[Row]) -> None:
    """Replaces the file in one step, and makes its folder. A figure keeps six digits, and a text one line."""
    text, seen = io.StringIO(), dict[Key, Row]()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["format", *(name.rstrip("_") for name in _PARSERS), "ratio"])
    for row in rows:
        _admit(row, seen)
        writer.writerow([FORMAT, *(_cell(getattr(row, name)) for name in (*_PARSERS, "ratio"))])
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text.getvalue())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> list[Row]:
    """The file's rows, or a `ResultsError` that names the file and the row, counted as a spreadsheet counts them."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise ResultsError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ResultsError(f"{path}, row {line}: the text is not UTF-8; save the file as CSV in UTF-8") from None
    header: list[str] = []
    seen: dict[Key, Row] = {}
    number = 1
    try:
        for record in csv.reader(io.StringIO(text, newline=""), strict=True):
            cells = [cell.strip() for cell in record]
            if any(cells) and header:
                _admit(_parse_row(header, cells), seen)
            elif any(cells):
                header = _parse_header(cells)
            number += 1
    except (ValueError, csv.Error) as error:
        raise ResultsError(f"{path}, row {number}: {error}") from None
    if not header:
        raise ResultsError(f"{path}: the file is empty")
    return list(seen.values())


def _admit(row: Row, seen: dict[Key, Row]) -> None:
    first = next(iter(seen.values()), row)
    for name in ("commit", "dirty", "device"):
        if getattr(row, name) != getattr(first, name):
            ours, theirs = _cell(getattr(row, name)), _cell(getattr(first, name))
            raise ValueError(f"{name} is {ours!r}, but {theirs!r} in the first row; a file holds one commit and device")
    if row.key in seen:
        raise ValueError(f"an earlier row already has {' / '.join(row.key)!r}")
    seen[row.key] = row


def _cell(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.6g}"
        case datetime():
            return f"{value.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
    text = " ".join(str(value).splitlines()).strip()[:_LONGEST_TEXT]
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def _parse_header(cells: list[str]) -> list[str]:
    header = [cell.lower() for cell in cells]
    if "format" not in header:
        if header[0].startswith(("format;", "format\t", "sep=")):
            raise ValueError("the cells are not separated by commas; save the file with commas and decimal points")
        raise ValueError("expected the header of a results file, which has a column named 'format'")
    for name in header:
        if name and header.count(name) > 1:
            raise ValueError(f"two columns are named {name!r}")
    return header


def _parse_row(header: list[str], cells: list[str]) -> Row:
    named = dict(zip(header, cells, strict=False))
    version = named.get("format", "").removesuffix(".0")
    if version != str(FORMAT):
        if version.isdecimal() and int(version) > FORMAT:
            raise ValueError(f"the format is {version}, and this release reads up to {FORMAT}; upgrade Tigon")
        raise ValueError(f"format is {version!r}; expected {FORMAT}")
    if len(cells) < len(header) or any(cells[len(header) :]):
        raise ValueError(f"the row has {len(cells)} cells, and the header {len(header)}")
    values = {}
    for name, (parse, expected) in _PARSERS.items():
        column = name.rstrip("_")
        if column not in named:
            raise ValueError(f"the header has no column named {column!r}")
        try:
            values[name] = parse(named[column])
        except (ValueError, KeyError):
            raise ValueError(f"{column} is {named[column]!r}; expected {expected}") from None
    return Row(**values)


def _parse_date(text: str) -> datetime:
    if ":" not in text:  # the day alone would not order one day's commits
        raise ValueError(text)
    date = datetime.fromisoformat(text)
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def _optional(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: parse(text) if text else None


def _choice(choices: dict[str, Any]) -> tuple[Callable[[str], Any], str]:
    return lambda text: choices[text.lower()], f"one of {', '.join(choices)}"


_BY_TYPE: dict[Any, tuple[Callable[[str], Any], str]] = {
    str: (lambda text: text.removeprefix("'"), "text"),
    bool: _choice({"yes": True, "no": False, "true": True, "false": False}),
    int | None: (_optional(lambda text: int(text.removesuffix(".0"))), f"a whole number in plain digits ({_RESAVED})"),
    float | None: (_optional(float), f"a number such as 1234.5 ({_RESAVED})"),
    datetime | None: (_optional(_parse_date), f"a time such as 2026-01-31T09:30:00Z ({_RESAVED})"),
    Pass: _choice({member.value: member for member in Pass}),
    Status: _choice({member.value: member for member in Status}),
}
_PARSERS = {field.name: _BY_TYPE[field.type] for field in dataclasses.fields(Row)}
