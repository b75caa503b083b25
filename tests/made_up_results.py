"""Rows with made-up figures, for the tests of what reads results."""

import hashlib
from datetime import UTC, datetime, timedelta

from tigon.bench import results


def commit(number):
    return hashlib.sha1(str(number).encode()).hexdigest()


def percentiles(name, median, spread):
    if median is None:
        return {}
    return {f"{name}_p20": median * (1 - spread), name: median, f"{name}_p80": median * (1 + spread)}


def row(ms=2.0, floor=1.0, *, number=0, spread=0.0, floor_spread=0.0, **fields):
    """A row of the `number`th commit. The 20th and 80th percentiles lie `spread` to either side of the median."""
    timed = fields.get("status", "ok") == "ok"
    defaults = {
        "commit": commit(number),
        "commit_date": datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=number),
        "device": "Made-up GPU",
        "op": "rms_norm",
        "workload": "1024 x 64",
        "dtype": "bf16",
        "rival": "Tigon",
        "pass_": "both",
        **percentiles("gpu_ms", ms if timed else None, spread),
        **percentiles("floor_ms", floor if timed else None, floor_spread),
    }
    return results.Row(**defaults | fields)


def store(folder, *rows):
    path = folder / results.file_name(rows[0].commit, rows[0].dirty, rows[0].device)
    results.write(path, rows)
    return path
