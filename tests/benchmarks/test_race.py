import json
import shutil
from contextlib import nullcontext

import pytest

from benchmarks import entrants, race_report
from benchmarks import race as whole
from benchmarks.cpu_race import WORKLOADS, Workload, lead, race, ratio
from benchmarks.entrants import llama_flags
from benchmarks.serving import TINY


def test_programs_take_turns_on_the_same_new_prompts():
    calls = []

    def timer(seconds):
        return lambda work, prompts: calls.append((seconds, prompts)) or seconds

    assert race([timer(1), timer(4)], Workload(2, 30, 6), rounds=2) == [[12, 12], [3, 3]]
    assert [seconds for seconds, _ in calls] == [1, 4, 1, 4]
    assert calls[0][1] == calls[1][1] != calls[2][1]
    assert race([timer(2)], Workload(1, 30, 1), rounds=1) == [[15]]


def test_a_lead_is_the_median_of_the_rounds_ratios():
    assert lead([10, 40, 30], [10, 20, 10]) == "30 / 10: **2.00\u00d7** (1.00\u20133.00)"


@pytest.mark.slow
def test_a_time_counts_only_if_the_server_did_the_work(monkeypatch):
    monkeypatch.setattr("benchmarks.cpu_race.random_prompt", lambda length: [5] * length)
    with entrants.paley(TINY, threads=1) as seconds:
        assert seconds(Workload(2, 3, 6), [[5, 6, 7], [8, 9, 10]]) > 0
        for prompt in [5, 6], [5, 6, 10**9]:
            with pytest.raises(SystemExit, match="did not do the work"):
                seconds(Workload(1, 3, 6), [prompt])


def test_llama_cpp_takes_its_tiled_path_for_the_many_rows_of_k_quants():
    for workloads in whole.SETS.workloads, whole.PEERS.workloads:
        tiled = [name for name, work in workloads.items() if "--no-repack" in llama_flags(work, k_quants=True)]
        assert tiled == ["prefill", "serve"]
    assert not any("--no-repack" in llama_flags(work, k_quants=False) for work in WORKLOADS.values())


def test_a_stopped_race_goes_on_without_repeating_a_workload(tmp_path, monkeypatch):
    timed, written = [], []

    def seconds(work, prompts):
        timed.append(work)
        if len(timed) == 20:  # within the second workload
            raise KeyboardInterrupt
        return 2

    monkeypatch.setattr(whole, "supported", lambda: ["avx512", "avx2", "portable"])
    monkeypatch.setattr(whole.Course, "start", lambda *_: nullcontext(seconds))
    monkeypatch.setattr(whole.Course, "quality", lambda _, names: ((name, {}) for name in names))
    monkeypatch.setattr(whole.signal, "signal", lambda *_: None)
    monkeypatch.setattr(race_report, "write", written.append)
    monkeypatch.setattr("sys.argv", ["race", str(tmp_path)])
    with pytest.raises(KeyboardInterrupt):
        whole.main()
    assert list(json.loads((tmp_path / "results.json").read_text())["avx512"]) == ["decode"]
    assert not written

    whole.main()
    (results,) = written
    assert list(results) == ["avx512", "avx2", "peers", "quality"]
    assert results["avx2"]["prefill"]["llama.cpp, Q4_0"] == [512] * 5
    assert timed.count(WORKLOADS["decode"]) == 2 * 5 * len(whole.SETS.entrants)


def test_the_page_has_a_place_for_each_table(tmp_path):
    page = shutil.copy(race_report.PAGE, tmp_path / "page.md")
    heat = {work: {"Paley, a": [6], "peer, b": [n]} for n, work in enumerate(race_report.WORKLOADS, 1)}
    quality = {"Paley, a": {"bytes": 2**20, "kl": 0.25}, "peer, b": {"bytes": 2**21, "kl": 0.5}}
    race_report.write({"avx2": heat, "peers": heat, "quality": quality}, page)
    cells = " | ".join(lead([6], [rate]) for rate in (1, 2, 3))
    text = page.read_text(encoding="utf-8")
    assert f"| `avx2` | `a` | {cells} |\n<!-- end -->" in text
    ratios = " | ".join(ratio([6], [rate]) for rate in (1, 2, 3))
    assert f"| `a` | peer, b | {ratios} |\n<!-- end -->" in text
    assert "| peer, b | 2 | 0.500 | 1.0 " in text
    assert page.with_suffix(".png").exists()
