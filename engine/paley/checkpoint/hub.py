"""A model on the Hugging Face Hub, and its copy in the Hub library's cache."""

import glob
import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from paley.checkpoint.containers import GGUF
from paley.checkpoint.files import POOLING_FILES
from paley.checkpoint.finding import find_weights, names_in, with_shards
from paley.errors import LoadError

logger = logging.getLogger(__name__)

PROGRESS_SECONDS = 2.0
PATIENCE_SECONDS = 60.0  # for the Hub's first answer
CACHED_PATIENCE_SECONDS = 5.0  # where the cache has the model
SMALL_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken")


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository. Its folder has the small files, and the weights once they are fetched."""

    model: str
    variant: str | None
    folder: Path
    names: list[str]  # of all the repository's files
    revision: str | None = None  # the branch or tag that the Hub says is this commit
    offline_because: str | None = None

    def has_weights(self) -> bool:
        with suppress(LoadError):
            if found := find_weights(self.names, self.model, self.variant):
                return all((self.folder / name).exists() for name in with_shards(self.folder, found.names))
        return False

    def fetch_weights(self, names: list[str]) -> None:
        if not all((self.folder / name).exists() for name in names):
            if self.offline_because:
                raise LoadError(f"cannot load {self.model}: {self.offline_because}")
            logger.info("Downloading %s", self.model)
            try:
                self.fetch(names)
            except Exception as error:  # the library lets through whatever its HTTP client and the disk raise
                raise LoadError(f"cannot load {self.model}: {_reason(error, self.revision)}") from None
        self.record_revision()

    def fetch(self, names: list[str]) -> None:
        from huggingface_hub import snapshot_download

        if missing := [glob.escape(name) for name in names if not (self.folder / name).exists()]:
            snapshot_download(
                self.model,
                revision=self.folder.name,
                cache_dir=self.folder.parents[2],
                allow_patterns=missing,
                tqdm_class=_log_bar(self.model),
            )

    def record_revision(self) -> None:
        """The cache's pointer from a branch to a commit, which is what a start without the Hub goes by."""
        if self.revision in (None, self.folder.name):
            return
        ref = self.folder.parents[1] / "refs" / str(self.revision)
        with suppress(OSError):  # a cache may be read-only
            ref.parent.mkdir(parents=True, exist_ok=True)
            new = ref.with_name(f".{ref.name}.{os.getpid()}")
            new.write_text(self.folder.name)
            new.replace(ref)


def open_snapshot(model: str, variant: str | None, revision: str | None, download_dir: str | None) -> Snapshot:
    from huggingface_hub import HfApi, constants
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(model)
    except HFValidationError:
        raise LoadError(f"{model!r} is neither a folder nor a Hub id") from None
    revision = revision or "main"
    cache = Path(download_dir or constants.HF_HUB_CACHE).expanduser().resolve()
    repository = cache / f"models--{model.replace('/', '--')}"
    cached = _cached_folder(repository, model, variant, revision)
    try:
        patience = CACHED_PATIENCE_SECONDS if cached and _is_whole(cached, model, variant) else PATIENCE_SECONDS
        info = HfApi().model_info(model, revision=revision, timeout=patience)
        names = [file.rfilename for file in info.siblings or ()]
        snapshot = Snapshot(model, variant, repository / "snapshots" / str(info.sha), names, revision)
        found = find_weights(names, f"{model}:{variant}" if variant else model, variant)
        if not (found and found.container is GGUF):
            snapshot.fetch([name for name in names if _is_small(name)])
        # Otherwise the pointer moves once the weights are here, so that it never leaves a whole copy for a part.
        if not (cached and _is_whole(cached, model, variant)):
            snapshot.record_revision()
        return snapshot
    except LoadError:
        raise
    except Exception as error:  # the library lets through whatever its HTTP client and the disk raise
        reason = _reason(error, revision)
    if cached is None:
        raise LoadError(f"cannot load {model}: {reason}")
    logger.info("Using the cached commit %s of %s, since the Hub gave none", cached.name, model)
    snapshot = Snapshot(model, variant, cached, names_in(cached), offline_because=reason)
    if not snapshot.has_weights() and (variant or not any(map(_is_small, snapshot.names))):
        raise LoadError(f"cannot load {model}: {reason}")
    return snapshot


def _cached_folder(repository: Path, model: str, variant: str | None, revision: str) -> Path | None:
    """The revision's snapshot. If that lacks the weights, an earlier one with them and with no file that differs.

    Any program that asks for one file moves the pointer, even to a commit that changed nothing but the README.
    """
    snapshots = repository / "snapshots"
    if not (repository / "refs" / revision).is_file():
        return snapshots / revision if (snapshots / revision).is_dir() else None
    newest = snapshots / (repository / "refs" / revision).read_text().strip()
    if _is_whole(newest, model, variant):
        return newest
    others = {ref.read_text().strip() for ref in (repository / "refs").rglob("[!.]*") if ref.is_file()}
    known = [name for name in names_in(newest) if not name.endswith(".md")]
    for folder in sorted(snapshots.glob("*"), key=lambda folder: folder.stat().st_mtime, reverse=True):
        differs = any((folder / name).exists() and not (folder / name).samefile(newest / name) for name in known)
        if folder.name not in others and not differs and _is_whole(folder, model, variant):
            return folder
    return newest if newest.is_dir() else None


def _is_whole(folder: Path, model: str, variant: str | None) -> bool:
    return Snapshot(model, variant, folder, names_in(folder)).has_weights()


def _is_small(name: str) -> bool:
    """Other folders, such as onnx/ and original/, are for other programs."""
    in_reach = name.rpartition("/")[0] in ("", "additional_chat_templates")
    return (name.endswith(SMALL_SUFFIXES) and in_reach) or any(fnmatch(name, pattern) for pattern in POOLING_FILES)


def _reason(error: Exception, revision: str | None) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "it is gated: accept its terms on the Hub, and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such folder, and no such model on the Hub (a private one needs HF_TOKEN)"
    if isinstance(error, errors.HfHubHTTPError):
        return f"it is not in the cache, and the Hub answers with HTTP {error.response.status_code}"
    # The library's HTTP client differs between its releases, and each gives its errors the request that failed.
    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled) or "request" in dir(error):
        return "it is not in the cache, and the Hub cannot be reached"
    return f"the download failed: {type(error).__name__}: {' '.join(str(error).split())}"


def _log_bar(model: str) -> Any:
    """A progress bar that writes log lines, which suit a terminal, a container's log and JSON alike."""
    from huggingface_hub.utils import tqdm

    reported = time.monotonic()

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **{**settings, "disable": True})
            self.counts_bytes = settings.get("unit") == "B"

        def update(self, n: float | None = 1) -> None:
            nonlocal reported
            self.n += n or 0
            if self.counts_bytes and self.total and time.monotonic() > reported + PROGRESS_SECONDS:
                reported = time.monotonic()
                logger.info("Downloading %s: %.0f of %.0f MiB", model, self.n / 2**20, self.total / 2**20)

    return Bar
