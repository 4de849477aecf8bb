"""The `paley` command. Commands import what is heavy only once they run."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from paley.errors import PaleyError
from paley.hardware.host import check_platform
from paley_server.cli.batch import BATCH, batch
from paley_server.cli.bench import BENCH, bench
from paley_server.cli.chat import CHAT, chat
from paley_server.cli.checkpoints import EVAL, INSPECT, QUANTIZE, evaluate, inspect, quantize
from paley_server.cli.serve import SERVE, serve
from paley_server.options.command import Parser
from paley_server.telemetry.logs import ESCAPES

COMMANDS = [
    (SERVE, serve),
    (CHAT, chat),
    (BATCH, batch),
    (INSPECT, inspect),
    (QUANTIZE, quantize),
    (EVAL, evaluate),
    (BENCH, bench),
]


def run(arguments: Sequence[str]) -> int:
    """Run the command that `arguments` name, and give its exit status."""
    parser = Parser("paley", description="Serve compressed language models behind the OpenAI API.")
    parser.add_argument("--version", action="version", version=version("paley"))
    names = parser.add_subparsers(metavar="COMMAND", required=True, parser_class=argparse.ArgumentParser)
    for command, function in COMMANDS:
        names.add_parser(command.name, help=command.summary).set_defaults(function=function)
    return parser.parse_args(arguments[:1] or ["--help"]).function(arguments[1:])


def main() -> None:
    # Ctrl-C ends the process on the spot, unless a command has something to undo. A KeyboardInterrupt that is raised
    # inside a library's import can come out as any other error.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        check_platform()
        sys.exit(run(sys.argv[1:]))
    except PaleyError as error:
        sys.exit(f"paley: {' '.join(str(error).split()).translate(ESCAPES)}")
