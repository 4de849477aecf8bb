"""benchmarks/gpu.py at tiny sizes, with none of the packages that it promises not to need."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from benchmarks import gpu_tuning
from benchmarks.gpu_bench import Bench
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
    command = [sys.executable, "-c", RUN, SCRIPT, *parts, "--tiny", "--table", "tiles.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    results = json.loads((tmp_path / "gpu.json").read_text())["cases"]
    assert {name.split(":")[0] for name in results} == set(parts)
    assert all(result["ok"] for result in results.values())
    (tile,) = read_table(tmp_path / "tiles.json").values()
    assert tile._asdict() == results["tune: w4a16 16 256x128"]["tile"]


@pytest.mark.parametrize("spoiled", [0.0, float("nan")])
def test_tune_keeps_no_wrong_tile_however_fast(spoiled, tmp_path, monkeypatch):
    plain, shape = linear.matmul, MatmulShape("w4a16", 16, 128, 128)

    def wrong_at_five_stages(context, *operands, **options):
        out = plain(context, *operands, **options)
        if context.target.matmul(shape).stages == 5:
            out[-1] = spoiled

    monkeypatch.setattr(linear, "matmul", wrong_at_five_stages)
    monkeypatch.setattr(gpu_tuning, "choices", lambda _: {"stages": (6, 5)})
    times = {5: 1, 6: 2}
    monkeypatch.setattr(
        gpu_tuning, "time_form", lambda _, ops, *__: times.get(ops.context.target.matmul(shape).stages, 3)
    )
    result = gpu_tuning.tune_shape(Bench(True, tmp_path / "tiles.json"), shape)
    assert [tile.stages for tile in read_table(tmp_path / "tiles.json").values()] == [6]
    assert [tile.stages for tile in result["wrong"]] == [5]
