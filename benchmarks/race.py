"""The whole race on a CPU. It rewrites its tables in docs/performance.md, and the chart.

python -m benchmarks.race FOLDER

That page says what FOLDER holds. Every round is kept in FOLDER/results.json, and a second run goes on from there.
"""

import argparse
import json
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

from benchmarks import entrants, race_report
from benchmarks.cpu_race import ROUNDS, WORKLOADS, Timer, Workload, race
from benchmarks.gguf_divergence import FIRST, WINDOW, divergence, run_llama_cpp
from paley.checkpoint import Checkpoint
from paley.options import EngineOptions
from paley.tools.evaluate import Scorer
from paley_kernels.cpu.jit.targets import supported


class Entrant(NamedTuple):
    program: str
    form: str
    model: str  # in the folder


class Heat(NamedTuple):
    entrants: list[Entrant]
    workloads: dict[str, Workload]


# llama.cpp's kernels for each of Paley's lesser instruction sets. Against the best, it picks its own best.
VARIANTS = {"avx2": "haswell", "avxvnni": "alderlake", "avx512bw": "skylakex"}
SETS = Heat(
    [
        Entrant("Paley", "W4A16", "360M-w4a16"),
        Entrant("Paley", "Q4_0", "360M-Q4_0.gguf"),
        Entrant("llama.cpp", "Q4_0", "360M-Q4_0.gguf"),
    ],
    {name: WORKLOADS[name] for name in ("decode", "prefill", "serve")},
)
PEERS = Heat(
    [
        Entrant("Paley", "W4A16", "1.7B-w4a16"),
        Entrant("Paley", "Q4_K_M", "1.7B-Q4_K_M.gguf"),
        Entrant("OpenVINO", "int4", "1.7B-openvino"),
        Entrant("ONNX Runtime", "int4", "1.7B-onnx"),
        Entrant("llama.cpp", "Q4_K_M", "1.7B-Q4_K_M.gguf"),
    ],
    {"decode": Workload(1, 16, 64), "prefill": Workload(1, 512, 1), "serve": Workload(16, 48, 24)},
)
RUNTIMES = {"OpenVINO": "openvino", "ONNX Runtime": "onnx"}
SOURCE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WINDOWS = 4


class Course(NamedTuple):
    folder: Path
    threads: int

    @property
    def llama_cpp(self) -> Path:
        return self.folder / "llama.cpp/bin"

    @property
    def python(self) -> Path:
        return self.folder / "peers/bin/python"

    def start(self, entrant: Entrant, instructions: str) -> AbstractContextManager[Timer]:
        model = self.folder / entrant.model
        if entrant.program == "Paley":
            return entrants.paley(model, self.threads, instructions)
        if entrant.program == "llama.cpp":
            variant = VARIANTS.get(instructions)
            return entrants.llama_cpp(self.llama_cpp, model, self.threads, variant, k_quants="_K" in entrant.form)
        return entrants.peer(self.python, RUNTIMES[entrant.program], model, self.threads)

    def run(self, heat: Heat, instructions: str, names: list[str]) -> Iterator[tuple[str, dict[str, list[float]]]]:
        """Each workload's name, and every entrant's rounds of it."""
        with ExitStack() as stack:
            timers = [stack.enter_context(self.start(entrant, instructions)) for entrant in heat.entrants]
            for name in names:
                rates = race(timers, heat.workloads[name], ROUNDS)
                yield name, dict(zip(map(label, heat.entrants), rates, strict=True))

    def in_paley(self, model: Path | str, windows: list[list[int]]) -> torch.Tensor:
        """Log-probabilities: [windows, positions from FIRST on, vocabulary]."""
        scorer = Scorer(Checkpoint.open(EngineOptions(str(model), threads=self.threads, max_model_len=WINDOW)))
        with closing(scorer.ops):
            return torch.stack([torch.cat(list(scorer.logprobs(tokens)))[FIRST:].cpu() for tokens in windows])

    def in_runtime(self, runtime: str, model: Path, windows: list[list[int]]) -> torch.Tensor:
        with (
            entrants.peer_process(self.python, runtime, model, self.threads) as call,
            tempfile.NamedTemporaryFile(suffix=".npy") as file,
        ):
            call("save_logits", windows, FIRST, file.name)
            return torch.tensor(np.load(file.name)).log_softmax(dim=-1)

    @torch.inference_mode()
    def quality(self, names: list[str]) -> Iterator[tuple[str, dict[str, float]]]:
        """The size of each model of `PEERS`, and its divergence from the source in the program that races with it."""
        torch.set_num_threads(self.threads)
        (file,) = [self.folder / entrant.model for entrant in PEERS.entrants if entrant.program == "llama.cpp"]
        saved = run_llama_cpp(self.llama_cpp, file, self.folder / "wiki.txt", self.threads, WINDOWS)
        windows = saved.tokens[:, :-1].tolist()
        reference = self.in_paley(SOURCE, windows)
        for entrant in (entrant for entrant in PEERS.entrants if label(entrant) in names):
            model = self.folder / entrant.model
            if entrant.program == "Paley":
                logprobs = self.in_paley(model, windows)
            elif entrant.program == "llama.cpp":
                logprobs = torch.tensor(saved.floors + saved.steps * saved.codes)
            else:
                logprobs = self.in_runtime(RUNTIMES[entrant.program], model, windows)
            kl = np.mean(list(map(divergence, reference, logprobs, torch.tensor(saved.codes > 0))))
            yield label(entrant), {"bytes": weight_bytes(model), "kl": float(kl)}


def label(entrant: Entrant) -> str:
    return f"{entrant.program}, {entrant.form}"


def weight_bytes(model: Path) -> int:
    patterns = "*.safetensors", "openvino_model.bin", "model.onnx.data"
    files = [model] if model.is_file() else [file for pattern in patterns for file in model.glob(pattern)]
    return sum(file.stat().st_size for file in files)


def main() -> None:
    best, *lesser = supported()
    parts = [best, *(name for name in lesser if name in VARIANTS), "peers", "quality"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(), help="for each program")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="to run now")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # so that the servers end too
    course = Course(arguments.folder.absolute(), arguments.threads)
    file = course.folder / "results.json"
    results = {part: {} for part in parts} | (json.loads(file.read_text()) if file.exists() else {})

    def missing(part: str) -> list[str]:
        wanted = map(label, PEERS.entrants) if part == "quality" else SETS.workloads
        return [name for name in wanted if name not in results[part]]

    for part in filter(missing, arguments.parts):
        if part == "quality":
            found = course.quality(missing(part))
        else:
            found = course.run(PEERS, "", missing(part)) if part == "peers" else course.run(SETS, part, missing(part))
        for name, figures in found:
            results[part][name] = figures
            file.write_text(json.dumps(results, indent=1))
            print(part, name, figures, flush=True)
    if left := list(filter(missing, parts)):
        print("Still to run:", *left)
    else:
        race_report.write(results)


if __name__ == "__main__":
    main()
