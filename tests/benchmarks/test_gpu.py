"""benchmarks/gpu.py at tiny sizes, with none of the packages that it promises not to need."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest

pytest.importorskip("triton")

from benchmarks import gpu_checks, gpu_tuning
from benchmarks.gpu_bench import Bench
from benchmarks.gpu_report import ONE_STREAM, Report
from benchmarks.gpu_workers import run_batches, run_cases, take_gpu
from paley_kernels.triton import linear
from paley_kernels.triton.tiles import MatmulShape, read_table

pytestmark = pytest.mark.triton

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
ABSENT = ["llvmlite", "llguidance", "psutil", "rich", "fastapi", "pydantic", "pytest"]
RUN = (
    f"import runpy, sys; sys.modules.update(dict.fromkeys({ABSENT})); runpy.run_path(sys.argv.pop(1), None, '__main__')"
)


def test_every_part_runs(tmp_path):
    parts = ["check", "kernels", "engine", "tune"]
    command = [sys.executable, "-c", RUN, SCRIPT, *parts, "--tiny", "--table", "tiles.json", "--out", "results"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    results = json.loads((tmp_path / "results/gpu.json").read_text())["cases"]
    assert {name.split(":")[0] for name in results} == {*parts, "tiles"}
    assert all(result["ok"] for result in results.values())
    written = {key: list(tile) for key, tile in read_table(tmp_path / "tiles.json").items()}
    assert "sm_90 w4a16 16" in written
    assert written == results["tune: w4a16 16"]["tiles"]


@pytest.mark.parametrize("spoiled", [0.0, float("nan")])
def test_tune_keeps_no_wrong_tile_however_fast(spoiled, tmp_path, monkeypatch):
    plain, shape = linear.matmul, MatmulShape("w4a16", 16, 256, 128)

    def wrong_at_five_stages(context, *operands, **options):
        out = plain(context, *operands, **options)
        if context.target.matmul(shape).stages == 5:
            out[-1] = spoiled

    monkeypatch.setattr(linear, "matmul", wrong_at_five_stages)
    monkeypatch.setattr(gpu_tuning, "candidates", lambda *_: [(16, 64, 128, 4, stages) for stages in (4, 5, 6)])
    times = {5: 1, 6: 2}
    monkeypatch.setattr(
        gpu_tuning, "time_form", lambda _, ops, *__: times.get(ops.context.target.matmul(shape).stages, 3)
    )
    result = gpu_tuning.tune_bucket(Bench(True, tmp_path / "tiles.json"), "w4a16", 16)
    assert [tile.stages for tile in read_table(tmp_path / "tiles.json").values()] == [6]
    assert {tile.stages for tile in result["wrong"]} == {5}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hybrid", "invariant"])
def test_the_other_engines_can_be_checked(name):
    assert gpu_checks.whole_engine(Bench(True, None), name)["ok"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_run_goes_on_after_a_failure_and_ends_at_its_deadline():
    cases = {"raises": lambda: 1 / 0, "dies": partial(os._exit, 3), "passes": dict}
    results = dict(run_cases(cases, 2, time.monotonic() + 60))
    assert {name: result["ok"] for name, result in results.items()} == {"raises": False, "dies": False, "passes": True}
    assert "status 3" in results["dies"]["error"]
    cut_off = run_cases({"hangs": partial(time.sleep, 60), "waits": dict}, 1, time.monotonic() + 0.1)
    assert [(name, result["ok"]) for name, result in cut_off] == [("hangs", None), ("waits", None)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_timings_take_turns():
    def case():
        take_gpu()
        began = time.monotonic()
        time.sleep(0.05)
        return {"span": (began, time.monotonic())}

    spans = sorted(result["span"] for _, result in run_batches(dict.fromkeys("abcd", case), 3, time.monotonic() + 600))
    assert len(spans) == 4
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))


def test_a_failed_check_taints_what_rests_on_it(tmp_path):
    report = Report(tmp_path, {"device": "made up", "tiny": False})
    report.add("check: engine quip against the reference", {"ok": False})
    report.add("engine: w4a16", {"ok": True, ONE_STREAM: 410})
    report.add("engine: quip", {"ok": True, ONE_STREAM: 410})
    table = (tmp_path / "gpu.md").read_text()
    assert "| 400 | 410 | met |" in table
    assert "| 0.98 | 1 | tainted |" in table
    assert "| 170 | | not measured |" in table

    report.add("check: attention long, bfloat16", {"ok": None})
    for name in ("kernels: sampling", "kernels: prefill attention, 512", "engine: fp8"):
        report.add(name, {"ok": True})
    tainted = [name for name, result in report.cases.items() if "tainted_by" in result]
    assert tainted == ["engine: quip", "kernels: prefill attention, 512", "engine: fp8"]
