"""Finds a model's files, in a folder or on the Hugging Face Hub. Imports no PyTorch."""

import logging
import time
from pathlib import Path
from typing import Any

from paley.checkpoint.containers import WEIGHT_FILES, weight_files
from paley.errors import LoadError

logger = logging.getLogger(__name__)

PROGRESS_SECONDS = 2.0
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
OTHER_RUNTIMES = ["*/*.json", "*/*.txt", "*/*.model"]  # subfolders such as onnx/ and original/
REFUSED_SUFFIXES = {".gguf": "GGUF", ".uqff": "UQFF"}


def locate(model: str, revision: str | None = None, download_dir: str | None = None, weights: bool = True) -> Path:
    """The model's folder, or the .pt file that was named. Without `weights`, only small files are downloaded."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        if not any((path / name).exists() for name in WEIGHT_FILES):
            _refuse_other_formats(model, [file.name for file in path.iterdir()])
        return path
    _refuse_other_formats(model, [model])
    if path.is_file():
        if path.suffix != ".pt":
            raise LoadError(f"{model} is a file: name the model's folder, {path.parent}")
        return path
    if model.startswith((".", "/", "~")) or model.count("/") > 1 or path.suffix == ".pt":
        raise LoadError(f"{model} does not exist")
    return _download(model, revision, download_dir, weights)


def _refuse_other_formats(model: str, files: list[str]) -> None:
    for file in files:
        if name := REFUSED_SUFFIXES.get(Path(file).suffix.lower()):
            raise LoadError(f"{model} is in the {name} format, which Paley does not read: use the original model")


def _has_weights(folder: Path) -> bool:
    return any((folder / name).exists() for name in WEIGHT_FILES) and all(map(Path.exists, weight_files(folder)))


def _download(model: str, revision: str | None, cache: str | None, weights: bool) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    def fetch(revision: str | None, patterns: list[str]) -> Path:
        wanted: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": OTHER_RUNTIMES}
        return Path(
            hub.snapshot_download(model, revision=revision, cache_dir=cache, tqdm_class=_log_bar(model), **wanted)
        )

    try:
        folder = fetch(revision, SMALL_FILES)
        if not _has_weights(folder) and (weights or not (folder / "config.json").exists()):
            files = hub.list_repo_files(model, revision=folder.name)
            best = next((name for name in WEIGHT_FILES if name in files), None)
            if best is None:
                _refuse_other_formats(model, files)
            elif weights:
                logger.info("Downloading %s", model)
                fetch(folder.name, [file.name for file in weight_files(folder)] if best.endswith(".json") else [best])
        return folder
    except LoadError:
        raise
    except errors.HFValidationError:
        raise LoadError(f"{model!r} is neither a folder nor a Hub id") from None
    except errors.GatedRepoError:
        reason = "it is gated: accept its terms on the Hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision}"
    except errors.RepositoryNotFoundError:
        reason = "there is no such folder, and no such model on the Hub (a private one needs HF_TOKEN)"
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        reason = (
            f"it is not in the cache, and the Hub {f'answers with HTTP {status}' if status else 'cannot be reached'}"
        )
    except Exception as error:  # the library lets through whatever its HTTP client and the disk raise
        reason = f"the download failed: {type(error).__name__}: {' '.join(str(error).split())}"
    # Another program may have cached all that is needed, though not every small file.
    config = hub.try_to_load_from_cache(model, "config.json", cache and Path(cache).expanduser(), revision)
    if isinstance(config, str) and (not weights or _has_weights(Path(config).parent)):
        return Path(config).parent
    raise LoadError(f"cannot load {model}: {reason}")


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
