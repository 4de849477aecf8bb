"""The `paley` command, run in the test's own process."""

import signal
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from types import SimpleNamespace

from paley_server import cli


def run(*arguments):
    """Gives `exit_code`, `stdout` and `stderr`. A `PaleyError` is raised."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    with redirect_stdout(StringIO()) as stdout, redirect_stderr(StringIO()) as stderr:
        try:
            exit_code = cli.run([str(argument) for argument in arguments])
        except SystemExit as stop:
            exit_code = stop.code
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    return SimpleNamespace(exit_code=exit_code, stdout=stdout.getvalue(), stderr=stderr.getvalue())
