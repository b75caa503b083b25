"""The stored format: what is written, what is read, and what a damaged file is told."""

import csv
import dataclasses
import io
import math
import os
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest
from made_up_results import commit, row, store

from tigon.bench import results
from tigon.bench.results import ResultsError

FORMAT_1 = Path(__file__).with_name("format_1.csv")  # never edited: every release must read it
TEXT = FORMAT_1.read_text(encoding="utf-8")


def resaved(change=lambda records: records, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(change(list(csv.reader(io.StringIO(TEXT)))))
    return text.getvalue()


def with_cell(column, value, number=2):
    def change(records):
        records[number - 1][records[0].index(column)] = value
        return records

    return resaved(change)


def read(tmp_path, content):
    path = tmp_path / "result.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return results.read(path)


def test_format_1_opens_whole():
    first, inaccurate, *others = results.read(FORMAT_1)
    expected = {
        "commit": "b6589fc6ab0dc82cf12099d1c2d40ab994e8410c",
        "dirty": False,
        "commit_date": datetime(2026, 1, 1, tzinfo=UTC),
        "device": "Made-up GPU",
        "driver": "580.95.05",
        "torch_version": "2.11.0+cu130",
        "triton_version": "3.6.0",
        "transformers_version": "5.17.0",
        "rival_version": "0.1.0",
        "key": ("rms_norm", "1024 x 64", "bf16", "Tigon", "both"),
        "series": "N x 64",
        "size": 1024,
        "size_unit": "tokens",
        "status": "ok",
        "rounds": 15,
        "gpu_ms_p20": 2.45,
        "gpu_ms": 2.5,
        "gpu_ms_p80": 2.55,
        "host_ms": 0.125,
        "peak_bytes": 12608000000,
        "floor_ms_p20": 1.98,
        "floor_ms": 2.0,
        "floor_ms_p80": 2.02,
        "error": 2.5e-5,
        "ratio": 1.25,
    }
    assert {name: getattr(first, name) for name in expected} == expected
    assert (inaccurate.rival, inaccurate.note, inaccurate.error) == ("Liger, in place", '=1+1, and "so" on', math.inf)
    assert [(r.status, r.note, r.gpu_ms, r.ratio) for r in others] == [
        ("out of memory", "", None, None),
        ("failed", "µ-kernel", None, None),
        ("unsupported", "", None, None),
        ("ok", "", 0.004, None),
    ]


@pytest.mark.parametrize("text", ["=SUM(A1)", "+1", "-x", "@x", "'quoted'", "\t=1", 'a,"b"\r\nc', "a\rb", "µ"])
def test_text_comes_back_and_is_no_formula(tmp_path, text):
    path = store(tmp_path, row(note=text, workload=text))
    line = " ".join(text.split())
    assert results.read(path) == [row(note=line, workload=line)]
    with path.open(encoding="utf-8", newline="") as file:
        assert not any(cell.startswith(tuple("=+-@\t\r")) for record in csv.reader(file) for cell in record)


def test_a_long_note_and_a_nan_error_can_be_read_back(tmp_path):
    (back,) = results.read(store(tmp_path, row(status="inaccurate", note="x" * 200_000, error=math.nan)))
    assert back.note.startswith("x" * 100) and back.error == math.inf


def test_file_names():
    assert results.file_name(commit(0), False, "NVIDIA H100 80GB HBM3") == "b6589fc6ab0d-nvidia-h100-80gb-hbm3.csv"
    assert results.file_name(commit(0), True, "Intel(R) ../Arc") == "b6589fc6ab0d+dirty-intel-r-arc.csv"
    assert results.file_name("v0.10.0.dev1234", False, "GPU") == "v0.10.0.dev1234-gpu.csv"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    path = store(tmp_path, row())
    with pytest.raises(ValueError, match="one commit and device"):
        results.write(path, [row(), row(number=1, op="other")])

    def full(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        results.write(path, [row(3.0)])
    assert results.read(path) == [row()] and list(tmp_path.iterdir()) == [path]


def test_a_row_that_is_not_ok_has_no_time():
    with pytest.raises(ValueError, match="'inaccurate', but the row has a time"):
        dataclasses.replace(row(), status="inaccurate")


SAME = {
    "byte-order mark and CRLF": "\ufeff" + resaved(),
    "CR": resaved(lineterminator="\r"),
    "all quoted": resaved(quoting=csv.QUOTE_ALL),
    "empty rows": "\n" + TEXT.replace("\n", "\n,,,\n\n"),
    "empty columns": resaved(lambda records: [[*record, "", ""] for record in records]),
    "columns moved, one added": resaved(lambda records: [["remark", *record[::-1]] for record in records]),
    "FALSE": TEXT.replace(",no,", ",FALSE,"),
    "time without a zone": TEXT.replace("2026-01-01T00:00:00Z", "2026-01-01 00:00:00"),
    "exponent": TEXT.replace("2.5e-05", "2.50E-05"),
    "whole numbers with a point": TEXT.replace(",15,", ",15.0,").replace("\n1,", "\n1.0,"),
    "formula's apostrophe dropped": TEXT.replace("'=", "="),
}


@pytest.mark.parametrize("form", SAME)
def test_saved_again_it_reads_the_same(tmp_path, form):
    assert SAME[form] != TEXT
    assert read(tmp_path, SAME[form]) == results.read(FORMAT_1)


REFUSED = {
    "row 2: the format is 2, and this release reads up to 1; upgrade": "format,new\n2,x\n",
    "row 1: the cells are not separated by commas": resaved(delimiter=";"),
    "row 1: expected the header": "name,time\nx,1\n",
    "row 1: two columns are named 'note'": TEXT.replace("ratio", "note"),
    "row 2: the header has no column named 'size'": TEXT.replace(",size,", ",length,"),
    "row 2: commit is '1.23457E+39'; expected a whole hash": with_cell("commit", "1.23457E+39"),
    "row 2: commit_date is '01/02/2026 09:30'": with_cell("commit_date", "01/02/2026 09:30"),
    "row 2: commit_date is '2026-01-01'": with_cell("commit_date", "2026-01-01"),
    "row 2: peak_bytes is '1.26E+11'; expected a whole number": with_cell("peak_bytes", "1.26E+11"),
    "row 2: gpu_ms is '2,5'": with_cell("gpu_ms", "2,5"),
    "row 2: gpu_ms_p20, gpu_ms and gpu_ms_p80 are 2.45, nan and 2.55": with_cell("gpu_ms", "nan"),
    "row 2: floor_ms_p20, floor_ms and floor_ms_p80 are 0.0,": with_cell("floor_ms_p20", "0"),
    "row 2: host_ms is -1.0": with_cell("host_ms", "-1"),
    "row 4: status is 'ok', but gpu_ms is empty": with_cell("status", "ok", 4),
    "row 4: status is 'fine'; expected one of ok, out of memory": with_cell("status", "fine", 4),
    "row 4: op is empty": with_cell("op", "", 4),
    "row 5: device is 'Other', but 'Made-up GPU' in the first row": with_cell("device", "Other", 5),
    "row 5: the text is not UTF-8": TEXT.encode("cp1252"),
    "row 7: the row has 23 cells, and the header 31": TEXT[: TEXT.rindex("4,0.004,")],
    "row 3: unexpected end of data": TEXT[: TEXT.index("and ")],
    "row 9: an earlier row already has 'rms_norm / 1024 x 64": f"{TEXT}\n{TEXT.splitlines()[1]}",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_malformed_file_is_named_with_its_row(tmp_path, message):
    with pytest.raises(ResultsError, match=re.escape(f"{tmp_path / 'result.csv'}, {message}")):
        read(tmp_path, REFUSED[message])
