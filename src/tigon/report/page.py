"""Packs results, Plotly and the script that draws them into one HTML file that needs no network."""

import base64
import hashlib
import importlib.resources
import json
import math
import string
from collections.abc import Sequence
from typing import Any

from tigon.bench.results import COLD_START, Key, Row, Status
from tigon.report.stored import Result


def render(history: Sequence[Result]) -> str:
    """The page's HTML. Results enter only as JSON with `<` escaped, and only the page's own scripts may run."""
    from plotly.offline import get_plotlyjs

    files = importlib.resources.files(__package__)
    html, style, charts, page = (
        (files / name).read_text(encoding="utf-8") for name in ("page.html", "page.css", "charts.js", "page.js")
    )
    scripts = {"plotly": get_plotlyjs(), "charts": charts, "page": page}
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts.values())
    return string.Template(html).substitute(
        scripts,
        style=style,
        allowed=" ".join(f"'sha256-{digest}'" for digest in digests),
        data=json.dumps(_pack(history), separators=(",", ":"), allow_nan=False).replace("<", r"\u003c"),
    )


def _pack(history: Sequence[Result]) -> dict[str, Any]:
    """The page's data. To keep it small, `subjects` names each row once, and the figures refer to it by index."""
    numbers: dict[tuple[Key, str, int | None, str], int] = {}
    packed = [
        {
            "device": result.device,
            "label": result.label,
            "date": result.date and f"{result.date:%Y-%m-%d}",
            "versions": list(result.versions.items()),
            "figures": [
                [numbers.setdefault((row.key, row.series, row.size, row.size_unit), len(numbers)), *_figures(row)]
                for row in result.by_series()
            ],
        }
        for result in history
    ]
    subjects = [[*key, *in_series, key.rival.endswith(COLD_START)] for key, *in_series in numbers]
    return {"subjects": subjects, "results": packed}


def _figures(row: Row) -> list[Any]:
    """The row's figures, in the order in which `page.js` unpacks them."""
    megabytes = None if row.peak_bytes is None else row.peak_bytes / 1e6
    error = None if row.error is None else f"{row.error:.1e}" if math.isfinite(row.error) else "not finite"
    numbers = row.gpu_ms, row.gpu_ms_p20, row.gpu_ms_p80, row.floor_ms, row.host_ms, megabytes
    remarks = [row.status, row.note] if row.status is not Status.OK or row.note else []
    return [*(number and float(f"{number:.5g}") for number in numbers), error, *remarks]
