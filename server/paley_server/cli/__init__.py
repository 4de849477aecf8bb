"""The `paley` command. Commands import what is heavy only once they run."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from paley.errors import PaleyError
from paley_server.cli.bench import bench
from paley_server.cli.checkpoints import evaluate, inspect, quantize

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("paley"))
        raise typer.Exit


@app.callback()
def paley(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Serve compressed language models behind the OpenAI API."""


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)
def serve(context: typer.Context) -> None:
    """Serve a model behind the OpenAI API."""
    from paley_server.http import lifecycle
    from paley_server.options import flags

    lifecycle.serve(*flags.read(context.args, os.environ))


app.command()(inspect)
app.command()(quantize)
app.command("eval")(evaluate)
app.command()(bench)


def main() -> None:
    try:
        app()
    except PaleyError as error:
        sys.exit(f"paley: {' '.join(str(error).split())}")
