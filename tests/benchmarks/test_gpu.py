"""benchmarks/gpu.py at tiny sizes, with none of the packages that it promises not to need."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from paley_kernels.triton.tiles import read_table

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
