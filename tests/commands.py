"""The `paley` command, run in the test's own process."""

from typer.testing import CliRunner

from paley_server.cli import app


def run(*arguments):
    """Gives `exit_code`, `stdout` and `stderr`. A `PaleyError` is raised."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
