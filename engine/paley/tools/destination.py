"""Puts a new checkpoint in its folder whole or not at all, and removes nothing but an old checkpoint's own files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from paley.checkpoint import containers
from paley.checkpoint.config import SIDE_FILES
from paley.checkpoint.files import POOLING_FILES, TEXT_FILES
from paley.checkpoint.finding import with_shards
from paley.errors import PaleyError

STAGING_PREFIX = ".paley-partial-"


def check_destination(out: Path, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and all(file.name.startswith(STAGING_PREFIX) for file in out.iterdir())):
        return
    if not overwrite:
        raise PaleyError(f"{out} already exists: choose another folder, or pass --overwrite")
    if not (out / "config.json").is_file() or not _weights_in(out):
        raise PaleyError(f"{out} is not a checkpoint folder, so --overwrite will not replace it")


@contextmanager
def staged(out: Path, overwrite: bool) -> Iterator[Path]:
    """A folder to write in. An existing `out` stays in place, since it may be a mount or a working directory."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=out if out.exists() else out.parent) as temporary:
            new = Path(temporary, "new")
            new.mkdir()
            yield new
            check_destination(out, overwrite)  # it may have appeared meanwhile
            if out.exists():
                _exchange(new, out, Path(temporary, "old"))
            else:
                new.rename(out)
    except (OSError, SafetensorError) as error:
        raise PaleyError(f"cannot write {out}: {error}") from None


def _weights_in(folder: Path) -> list[Path]:
    named = [name for name in containers.WEIGHT_FILES if (folder / name).exists()]
    return [folder / name for name in named and named + with_shards(folder, named[:1])]


def _exchange(new: Path, out: Path, aside: Path) -> None:
    """config.json leaves first and comes last, so that a mix of two checkpoints never loads."""
    coming = sorted((file for file in new.rglob("*") if file.is_file()), key=lambda file: file.name == "config.json")
    places = [out / file.relative_to(new) for file in coming]
    companions = (file for pattern in (*TEXT_FILES, *POOLING_FILES, *SIDE_FILES) for file in out.glob(pattern))
    stale = [*reversed(places), *_weights_in(out), *companions]
    moves = [(file, aside / file.relative_to(out)) for file in dict.fromkeys(stale) if file.is_file()]
    done = []
    try:
        for source, target in (*moves, *zip(coming, places, strict=True)):
            target.parent.mkdir(parents=True, exist_ok=True)
            done.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(done):
            if not source.exists():
                target.rename(source)
        raise
