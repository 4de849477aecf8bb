"""Finds a model's files, in a folder or on the Hugging Face Hub. Imports no PyTorch."""

import json
from pathlib import Path
from typing import Any

from paley.errors import LoadError

# In order of preference. An index names the shards that hold the weights.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "qmodel.pt",
    "ckpt.pt",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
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


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise LoadError(f"{path} is not valid JSON in UTF-8: {error}") from None
    if not isinstance(content, dict):
        raise LoadError(f"{path} does not hold a JSON object")
    return content


def weight_files(path: Path) -> list[Path]:
    """The files that hold the weights of a located model. Shards are listed whether or not they exist."""
    if path.is_file():
        return [path]
    found = next((path / name for name in WEIGHT_FILES if (path / name).exists()), None)
    if found is None:
        raise LoadError(f"{path} holds no weights: it has none of {', '.join(WEIGHT_FILES)}")
    if found.suffix != ".json":
        return [found]
    shards = read_json(found).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and s == Path(s).name for s in shards.values()):
        raise LoadError(f"{found} has no weight_map from tensor names to files in its folder")
    return [path / name for name in sorted(set(shards.values()))]


def _refuse_other_formats(model: str, files: list[str]) -> None:
    for file in files:
        if name := REFUSED_SUFFIXES.get(Path(file).suffix.lower()):
            raise LoadError(f"{model} is in the {name} format, which Paley does not read: use the original model")


def _download(model: str, revision: str | None, download_dir: str | None, weights: bool) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    def fetch(revision: str | None, patterns: list[str]) -> Path:
        # The library answers from its cache when the Hub cannot be reached.
        folder = hub.snapshot_download(
            model, revision=revision, cache_dir=download_dir, allow_patterns=patterns, ignore_patterns=OTHER_RUNTIMES
        )
        return Path(str(folder))

    def has_weights(folder: Path) -> bool:
        return any((folder / name).exists() for name in WEIGHT_FILES) and all(map(Path.exists, weight_files(folder)))

    try:
        folder = fetch(revision, SMALL_FILES)
        commit = folder.name
        if not (folder / "config.json").exists() or (weights and not has_weights(folder)):
            files = hub.list_repo_files(model, revision=commit)
            best = next((name for name in WEIGHT_FILES if name in files), None)
            if best is None:
                _refuse_other_formats(model, files)
            elif weights:
                fetch(commit, [file.name for file in weight_files(folder)] if best.endswith(".json") else [best])
        return folder
    except errors.HFValidationError:
        reason = "it is neither a folder nor a Hub id"
    except errors.GatedRepoError:
        reason = "it is gated: accept its terms on the Hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision}"
    except errors.RepositoryNotFoundError:
        reason = "there is no such folder, and no such model on the Hub (a private one needs HF_TOKEN)"
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        reason = "it is not in the cache, and the Hub cannot be reached"
    except LoadError:
        raise
    except Exception as error:  # the library lets through whatever its HTTP client and the disk raise
        reason = f"the download failed: {type(error).__name__}: {' '.join(str(error).split())}"
    raise LoadError(f"cannot load {model!r}: {reason}")
