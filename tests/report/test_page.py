"""`tigon report --output`, and its page in a real browser."""

import shutil
import sys

import pytest
from made_up_results import commit, row, store
from typer.testing import CliRunner

from tigon.cli import app

pytest.importorskip("plotly")

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
# Markup for the document, for the end of a script and for Plotly's labels, and placeholders for the templates.
HOSTILE = '</script><!--<script><img src=x onerror=f()><a href="data:,">a</a><b>&amp;%{x}$data$'
LINES = "charts => charts.map(chart => chart.data.map(trace => [trace.x, trace.y]))"


def write_page(folder, output):
    return CliRunner().invoke(app, ["report", str(folder), "--output", str(output)])


def everyday_rows(number, ms):
    for size in (4096, 1024):
        shared = {"number": number, "workload": f"{size} x 64", "series": "N x 64", "size": size, "floor": size / 1024}
        yield row(ms * size / 1024, peak_bytes=size * 10**6, **shared)
        yield row(size / 1024, pass_="forward", **shared)
        yield row(
            8.0, rival="eager", peak_bytes=512 * 10**6, status="ok" if size == 1024 else "out of memory", **shared
        )


def cold_starts(number):
    shared = {"number": number, "floor": None, "workload": "4096 x 64", "series": "N x 64", "size": 4096}
    yield row(12_000.0, rival="Tigon, cold start", **shared)
    yield row(45_000.0, rival="compile, cold start", **shared)
    yield row(3_000.0, op="only started", rival="Tigon, cold start", **shared)


def hostile_rows():
    shared = {"device": HOSTILE, "op": HOSTILE, "rival": HOSTILE, "torch_version": HOSTILE, "note": HOSTILE}
    yield from (
        row(workload=f"{HOSTILE}{size}", series=HOSTILE, size=size, size_unit=HOSTILE, **shared) for size in (1, 2)
    )
    yield row(workload="<i>i</i>", dtype="&lt;", **shared)
    yield row(workload="__proto__", status="failed", **shared)


def test_the_page_in_a_browser(tmp_path):
    """One test, since starting the browser and Plotly costs more than all the rest."""
    api = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on PATH")
    store(tmp_path, *everyday_rows(0, 3.0), row(0.5, None, op="retired", pass_="forward"))
    store(tmp_path, *everyday_rows(1, 2.0))  # its file's name sorts before the first's
    store(tmp_path, *everyday_rows(2, 1.5), *cold_starts(2))
    store(tmp_path, *hostile_rows())
    output = tmp_path / "site" / "index.html"
    assert write_page(tmp_path, output).output == f"Wrote {output} from 4 results.\n"

    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET.split())
        page = browser.new_page(offline=True)
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.goto(output.as_uri(), timeout=120_000)
        check_overview(page)
        check_charts(page)
        check_cold_starts(page)
        check_choices(page)
        check_text_stays_text(page)
        browser.close()
    assert requests == [output.as_uri()] and complaints == []


def redraw(page, action):
    page.evaluate("document.querySelector('h1').id = 'stale'")
    action()
    page.wait_for_selector("h1:not(#stale)")


def choose(page, name, value):
    redraw(page, lambda: page.select_option(f"select[name={name}]", value))


def cells(page):
    return page.locator("tbody tr").evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.textContent))")


def check_overview(page):
    factor = "{}\N{MULTIPLICATION SIGN}".format
    assert cells(page) == [
        ["rms_norm", "1024 x 64, bf16", "1.50", "1.50", "eager", factor("5.33"), "1,024", "eager", factor("0.50")],
        ["", "4096 x 64, bf16", "6.00", "1.50", "", "", "4,096", "", ""],
        ["retired", "1024 x 64, bf16, forward", "0.500", "", "", "", "", "", ""],
    ]
    assert page.locator("td.fault").all_text_contents() == [factor("0.50")]


def check_charts(page):
    redraw(page, page.locator("nav a", has_text="rms_norm").click)
    speed, memory, history, _ = page.locator(".chart").evaluate_all(LINES)
    assert speed == [[[1024, 4096], [1.5, 1.5]], [[1024, 4096], [8, None]]]
    assert memory == [[[1024, 4096], [1024, 4096]], [[1024, 4096], [512, None]]]
    assert history == [[[0, 1, 2], [3, 2, 1.5]]] * 2
    charts = page.locator(".chart")
    assert charts.nth(2).locator(".xtick text").all_text_contents() == [commit(number)[:7] for number in range(3)]
    assert page.get_by_text("eager: out of memory at 4096 x 64").is_visible()
    assert charts.first.locator("path.point").count() == 3
    page.get_by_role("button", name="eager").click()
    assert charts.first.locator("path.point").count() == 2


def check_cold_starts(page):
    """The two checks above have found them neither among the peers nor in the charts."""
    assert [line for line in cells(page) if "cold start" in line[1]] == [
        ["4096 x 64, bf16", "Tigon, cold start", "12.0"],
        ["4096 x 64, bf16", "compile, cold start", "45.0"],
    ]
    assert page.locator("select[name=rival] option").all_text_contents() == ["Tigon", "eager"]
    redraw(page, page.locator("nav a", has_text="only started").click)
    assert cells(page) == [["4096 x 64, bf16", "Tigon, cold start", "3.00"]] and page.locator(".chart").count() == 0
    redraw(page, page.locator("nav a", has_text="rms_norm").click)


def check_choices(page):
    choose(page, "commit", commit(0)[:12])
    choose(page, "time", "gpu")
    assert page.locator(".chart").evaluate_all(LINES)[0][0] == [[1024, 4096], [3, 12]]
    choose(page, "pass", "forward")
    assert page.locator(".chart").evaluate_all(LINES)[0] == [[[1024, 4096], [1, 4]]]


def check_text_stays_text(page):
    choose(page, "device", HOSTILE)
    redraw(page, page.locator("nav a").last.click)
    assert page.locator("h1").text_content() == page.locator(".xtitle").text_content() == HOSTILE
    assert page.locator(".chart").nth(1).locator(".ytick").first.text_content() == "<i>i</i>, &lt;"
    assert cells(page)[-1][-1] == f"failed ({HOSTILE})"
    page.locator(".chart path.point").first.hover(force=True)
    assert page.locator(".hovertext").text_content().startswith(f"{HOSTILE}{HOSTILE}1")
    assert page.locator("img, #view a, #view b, #view script").count() == 0


def test_without_plotly(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    store(tmp_path, row())
    assert (result := write_page(tmp_path, tmp_path / "page.html")).exit_code == 2
    assert "pip install plotly" in result.stderr


def test_bad_input_costs_neither_the_old_page_nor_a_result(tmp_path):
    output = tmp_path / "page.html"
    output.write_text("old")

    def refusal(folder=tmp_path, output=output):
        result = write_page(folder, output)
        assert result.exit_code == 2
        return result.stderr

    assert "no such folder" in refusal(tmp_path / "absent")
    assert "no results here" in refusal()
    stored = store(tmp_path, row())
    assert "--output" in refusal(output=stored)
    assert str(output) in refusal(output=output / "page.html")
    copy = shutil.copy(stored, tmp_path / "copy.csv")
    assert f"{stored} and {copy} both hold" in refusal()
    copy.write_text(stored.read_text().replace(",ok,", ",good,"))
    assert f"{copy}, row 2: status is 'good'" in refusal()
    assert output.read_text() == "old" and stored.read_text().startswith("format,")
