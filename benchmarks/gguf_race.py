"""The same GGUF file in Paley and in llama-server, in turns. Both are started here, with no speculation.

python -m benchmarks.gguf_race FILE.gguf... --llama-cpp llama.cpp/build/bin
"""

import argparse
from pathlib import Path

import psutil

from benchmarks import entrants
from benchmarks.cpu_race import add_race_arguments, report


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="FOLDER", help="with llama.cpp's programs")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(), help="for each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_file_arguments(parser)
    add_race_arguments(parser)
    parser.add_argument("--k-quants", action="store_true", help="let llama.cpp use its tiled path for prompts")
    arguments = parser.parse_args()
    for file in arguments.files:
        print(f"{file.name}: Paley / llama-server", flush=True)
        with (
            entrants.paley(file, arguments.threads) as paley,
            entrants.llama_cpp(arguments.llama_cpp, file, arguments.threads, k_quants=arguments.k_quants) as peer,
        ):
            report([paley, peer], arguments)


if __name__ == "__main__":
    main()
