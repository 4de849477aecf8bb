"""Proves the GPU path, then times it. Needs only torch, triton, transformers and this checkout, and no network.

    python benchmarks/gpu.py [check] [kernels] [engine] [--out gpu.json]
    python benchmarks/gpu.py tune
    TRITON_INTERPRET=1 python benchmarks/gpu.py --tiny

Results are written after each case. The exit status is 1 if a case failed, and nothing is timed after a failed check.
"""

import argparse
import json
import sys
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "engine"), str(ROOT / "kernels"), str(ROOT)]

import torch  # noqa: E402
import triton  # noqa: E402

from benchmarks import gpu_checks, gpu_timings, gpu_tuning  # noqa: E402
from benchmarks.gpu_bench import Bench  # noqa: E402
from paley_kernels.triton.tiles import TABLE_PATH  # noqa: E402

PARTS = {
    "check": gpu_checks.checks,
    "kernels": gpu_timings.kernels,
    "engine": gpu_timings.engine,
    "tune": gpu_tuning.tune,
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all but tune")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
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


def run_case(case):
    began = time.perf_counter()
    try:
        result = {"ok": True, **case()}
    except Exception as error:
        traceback.print_exc()
        result = {"ok": False, "error": f"{type(error).__name__}: {error}"}
    return {**result, "seconds": round(time.perf_counter() - began, 1)}


@torch.inference_mode()
def main():
    arguments = parse_arguments()
    bench = Bench(arguments.tiny, arguments.table)
    device = torch.cuda.get_device_name() if bench.on_gpu else "Triton's interpreter"
    report = {"device": device, "torch": torch.__version__, "triton": triton.__version__, "tiny": bench.tiny}
    results = report["cases"] = {}
    for part in [part for part in PARTS if part in (arguments.parts or ["check", "kernels", "engine"])]:
        for name, case in PARTS[part](bench):
            if arguments.only in (name := f"{part}: {name}"):
                results[name] = run_case(case)
                print(name, json.dumps(results[name]), flush=True)
                arguments.out.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
                bench.release()
        if part == "check" and not all(result["ok"] for result in results.values()):
            break
    failed = [name for name, result in results.items() if not result["ok"]]
    print(f"{len(results) - len(failed)} of {len(results)} cases passed", *failed, sep="\n  failed: ")
    return bool(failed) or not results


if __name__ == "__main__":
    sys.exit(main())
