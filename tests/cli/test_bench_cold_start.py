"""`tigon bench --cold-start`."""

import os

from tigon.bench import cold_start
from tigon.bench.results import Pass, Status


def test_each_implementation_that_was_timed_gets_a_first_step(rig, monkeypatch):
    def in_this_process(function, scenario, name, *args):
        if name == "eager":
            raise RuntimeError("its process died")
        return function(scenario, name, *args)

    monkeypatch.setattr(cold_start, "with_empty_caches", in_this_process)
    rig.bench("packed", "--peer", "eager", "--cold-start")
    rows = {row.rival: row for row in rig.rows() if row.pass_ is Pass.BOTH}
    assert {name: row.status for name, row in rows.items() if "first pass" not in name} == {
        "Tigon": Status.OK,
        "eager": Status.OK,
        "Tigon, cold start": Status.OK,
        "eager, cold start": Status.FAILED,
    }
    assert rows["Tigon, cold start"].gpu_ms > 0 and rows["Tigon, cold start"].peak_bytes is None


def test_its_process_has_caches_of_its_own_and_leaves_nothing(monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "warm")
    cache = cold_start.with_empty_caches(os.getenv, "TRITON_CACHE_DIR")
    assert os.path.isabs(cache) and not os.path.exists(os.path.dirname(cache))
    assert os.environ["TRITON_CACHE_DIR"] == "warm"


def test_its_process_does_not_ask_the_hub(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    assert cold_start.with_empty_caches(os.getenv, "HF_HUB_OFFLINE") == "1"
