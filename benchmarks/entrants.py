"""Starts each program that races, and times it on a workload."""

import functools
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.cpu_race import SAMPLING, Timer, Workload, over_http, random_prompt
from benchmarks.serving import free_port, serve, wait_for
from paley_kernels.arithmetic import round_up


@contextmanager
def paley(model: Path, threads: int, instructions: str = "") -> Iterator[Timer]:
    flags = "--threads", threads, "--speculative-config", "none"
    with serve(model, *flags, env={"PALEY_CPU_INSTRUCTIONS": instructions}) as server:
        yield over_http(server.url)


@contextmanager
def llama_cpp(
    programs: Path, file: Path, threads: int, variant: str | None = None, *, k_quants: bool = False
) -> Iterator[Timer]:
    """A new server for each workload. `variant` is one of a build with GGML_CPU_ALL_VARIANTS, in place of its best."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        program = programs / "llama-server"
        if variant:  # it takes its kernels from the folder that it is in
            shutil.copy(programs / f"libggml-cpu-{variant}.so", folder)
            program = Path(shutil.copy(program, folder))

        @functools.lru_cache(maxsize=1)
        def timer(work: Workload) -> Timer:
            running.close()
            command = [program, "-m", file, "-t", threads, *llama_flags(work, k_quants=k_quants)]
            return running.enter_context(_llama_server(command, variant))

        yield lambda work, prompts: timer(work)(work, prompts)


def llama_flags(work: Workload, *, k_quants: bool) -> list[object]:
    """A slot for each stream, no more context than they need, and no time spent on saving old prompts.

    Repacked K-quants decode one stream faster, but miss the tiled path, which is faster for many rows.
    """
    context = work.streams * round_up(work.prompt + work.output + 1, 256)
    tiled = k_quants and work.streams * work.prompt > work.output
    return ["-np", work.streams, "-c", context, "--cache-ram", 0, *(["--no-repack"] if tiled else [])]


@contextmanager
def _llama_server(words: list[object], variant: str | None) -> Iterator[Timer]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [str(word) for word in (*words, "--port", port)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:

        def ready() -> bool:
            if process.poll() is not None:
                raise SystemExit(Path(log.name).read_text(errors="replace"))
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health", trust_env=False).is_success
            return False

        try:
            wait_for(ready, 300)
            if variant:
                mapped = {Path(each.path).name for each in psutil.Process(process.pid).memory_maps()}
                if (kernels := {name for name in mapped if "ggml-cpu" in name}) != {f"libggml-cpu-{variant}.so"}:
                    raise SystemExit(f"llama-server runs {kernels}, not {variant}")
            yield over_http(url)
        finally:
            process.kill()


@contextmanager
def peer_process(python: Path, runtime: str, model: Path, threads: int) -> Iterator[Callable[..., Any]]:
    """Calls the methods of benchmarks/peers.py by name."""
    command = [python, "-P", Path(__file__).with_name("peers.py"), runtime, model, str(threads)]
    env = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:

        def call(*message: object) -> Any:
            print(json.dumps(message), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise SystemExit(f"{runtime} has ended")
            return json.loads(answer)

        try:
            yield call
        finally:
            process.kill()


@contextmanager
def peer(python: Path, runtime: str, model: Path, threads: int) -> Iterator[Timer]:
    with peer_process(python, runtime, model, threads) as call:

        def seconds(work: Workload, prompts: list[list[int]]) -> float:
            call("seconds", [random_prompt(8)], 4, SAMPLING)
            return call("seconds", prompts, work.output, SAMPLING)

        yield seconds
