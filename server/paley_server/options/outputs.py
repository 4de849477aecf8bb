"""Checks of the files that a command will write, made before its long work."""

from importlib.util import find_spec
from pathlib import Path

from paley.errors import PaleyError

PLOT_TYPES = (".png", ".svg", ".pdf")


def check_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise PaleyError(f"Cannot write {path}: its folder does not exist.")


def check_plot(path: Path) -> None:
    check_folder(path)
    if path.suffix.lower() not in PLOT_TYPES:
        raise PaleyError(f"--plot must end in one of {', '.join(PLOT_TYPES)}.")
    if not find_spec("matplotlib"):
        raise PaleyError("--plot needs matplotlib: pip install matplotlib")
