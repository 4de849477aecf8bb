"""The same GGUF file in Paley and in llama-server, in turns. Both are started here, with no speculation.

python -m benchmarks.gguf_race FILE.gguf... --llama-cpp llama.cpp/build/bin
"""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from benchmarks.cpu_race import WORKLOADS, Workload, add_race_arguments, report
from benchmarks.serving import free_port, serve, wait_for
from paley_kernels.arithmetic import round_up


@contextmanager
def llama_server(programs: Path, file: Path, threads: int, work: Workload) -> Iterator[str]:
    """Its URL. It has a slot for each stream, and no more context than they need."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    context = work.streams * round_up(work.prompt + work.output + 1, 256)
    flags = ["-m", file, "--port", port, "-t", threads, "-np", work.streams, "-c", context]
    command = [str(word) for word in (programs / "llama-server", *flags)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:

        def ready() -> bool:
            if process.poll() is not None:
                raise SystemExit(Path(log.name).read_text(errors="replace"))
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health", trust_env=False).is_success
            return False

        try:
            wait_for(ready, 300)
            yield url
        finally:
            process.kill()


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="FOLDER", help="with llama.cpp's programs")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(), help="for each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_file_arguments(parser)
    add_race_arguments(parser)
    arguments = parser.parse_args()
    for file in arguments.files:
        print(f"{file.name}: Paley and llama-server", flush=True)
        with serve(file, "--threads", arguments.threads, "--speculative-config", "none") as paley:
            for name in arguments.workloads:
                with llama_server(arguments.llama_cpp, file, arguments.threads, WORKLOADS[name]) as peer:
                    report(name, [paley.url, peer], arguments.rounds)


if __name__ == "__main__":
    main()
