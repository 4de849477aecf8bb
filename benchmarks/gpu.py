"""Proves the GPU path, then times it. Needs only torch, triton, transformers, gguf and this checkout, and no network.

    python benchmarks/gpu.py [check] [engine] [kernels] [--out FOLDER]
    python benchmarks/gpu.py tune
    TRITON_INTERPRET=1 python benchmarks/gpu.py --tiny

Cases load and compile side by side, and are timed one at a time. Results are written after each case.
A timing that rests on a failed or unfinished check is marked. The exit status is 1 if a case failed.
"""

import argparse
import math
import os
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "engine"), str(ROOT / "kernels"), str(ROOT)]
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # cases are forked, so this process must not start CUDA

import torch  # noqa: E402
import triton  # noqa: E402

from benchmarks import gpu_checks, gpu_timings, gpu_tuning  # noqa: E402
from benchmarks.gpu_bench import Bench  # noqa: E402
from benchmarks.gpu_report import Report  # noqa: E402
from benchmarks.gpu_workers import run_batches, run_cases  # noqa: E402
from paley_kernels.triton.tiles import TABLE_PATH  # noqa: E402

PARTS = {
    "check": gpu_checks.checks,
    "engine": gpu_timings.engine,
    "kernels": gpu_timings.kernels,
    "tiles": gpu_tuning.tiles,
    "tune": gpu_tuning.tune,
}
MINUTES = 8
CHECKS_SHARE = 0.4  # of the time, if there are timings to come
# What a case takes of the GPU's memory, which sets how many run side by side.
BYTES = {"check": 8e9, "engine": 24e9, "kernels": 8e9, "tiles": 4e9, "tune": 4e9}
UNTIMED = ("check", "tiles")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default the first three")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for gpu.json and gpu.md")
    parser.add_argument("--minutes", type=float, help=f"stop after this long; {MINUTES} if no part is named")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--table", type=Path, default=TABLE_PATH, help="the table of tiles that tune writes")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, to try this script itself")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available() and not (arguments.tiny and triton.knobs.runtime.interpret):
        parser.error("PyTorch sees no CUDA GPU; without one, use TRITON_INTERPRET=1 and --tiny")
    if arguments.tiny and "tune" in arguments.parts and arguments.table == TABLE_PATH:
        parser.error("tune --tiny needs a --table of its own")
    return arguments


def describe(bench):
    if not bench.on_gpu:
        return {"device": "Triton's interpreter", "memory": 2 * max(BYTES.values())}
    gpu = torch.cuda.get_device_properties(0)
    return {"device": gpu.name, "memory": gpu.total_memory}


def main():
    began, arguments = time.monotonic(), parse_arguments()
    seconds = 60 * (arguments.minutes or (math.inf if arguments.parts else MINUTES))
    asked = arguments.parts or ["check", "engine", "kernels"]
    parts = [part for part in PARTS if part in asked or (part == "tiles" and "tune" in asked)]
    bench = Bench(arguments.tiny, arguments.table)
    ((_, machine),) = run_cases({"device": lambda: describe(bench)}, workers=1, deadline=math.inf)
    if not machine["ok"]:
        return f"the GPU cannot be used: {machine['error']}"
    versions = {"torch": torch.__version__, "triton": triton.__version__}
    report = Report(arguments.out, {"device": machine["device"], **versions, "tiny": bench.tiny})
    for part in parts:
        named = ((f"{part}: {name}", case) for name, case in PARTS[part](bench))
        cases = {name: case for name, case in named if arguments.only in name}
        share = CHECKS_SHARE if part == "check" and len(parts) > 1 else 1
        workers = max(min(len(os.sched_getaffinity(0)), int(machine["memory"] / BYTES[part])), 1)
        for name, result in (run_cases if part in UNTIMED else run_batches)(cases, workers, began + share * seconds):
            report.add(name, result)
    print(report.summary())
    return bool(report.failed) or not report.cases


if __name__ == "__main__":
    sys.exit(main())
