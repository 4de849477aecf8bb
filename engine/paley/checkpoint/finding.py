"""Which files hold a model's weights. It goes by names alone, so that it serves a folder and the Hub's list alike."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from paley.checkpoint.containers import CONTAINERS, NAMED_SUFFIXES, SAFETENSORS, Container, Found
from paley.checkpoint.files import read_json
from paley.errors import LoadError

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.\w+$)")
UQFF_SHARD = re.compile(r"-\d+(?=\.uqff$)")
# These lie beside a model, in its container, and are not the model: vision towers, drafts, calibration data, adapters.
ACCESSORIES = re.compile(r"mmproj|(^|/)(mtp-|adapter_|consolidated|residual\.|imatrix)|\.imatrix\.", re.IGNORECASE)


def names_in(folder: Path) -> list[str]:
    """Large GGUF models have a folder for each quantization."""
    files = (*folder.glob("*"), *folder.glob("*/*.gguf"))
    return [file.relative_to(folder).as_posix() for file in files if file.exists()]


def find_weights(names: Collection[str], where: str, variant: str | None, named: str | None = None) -> Found | None:
    """`variant` picks one of several quantizations, and `named` is a file that the user gave in place of a folder."""
    if named:
        container = NAMED_SUFFIXES.get(PurePosixPath(named).suffix.lower())
        if container is None:
            raise LoadError(f"{where}/{named} is a file: name the model's folder, {where}")
        return _whole(container, [name for name in names if _stem(name) == _stem(named) and _alike(name, named)])
    # A container with a config of its own is the only kind that can do without config.json.
    for container in sorted(CONTAINERS, key=lambda each: not ("config.json" in names or each.config_module)):
        if container.file_names:
            if not variant and (name := next((name for name in container.file_names if name in names), None)):
                return Found(container, [name])
        elif models := _models(names, container.suffix):
            return _whole(container, _choose(models, where, variant))
    if variant:
        raise LoadError(f"{where} has no GGUF or UQFF files for :{variant} to choose from")
    # AutoGPTQ named the file after its settings.
    models = _models(names, ".safetensors")
    return _whole(SAFETENSORS, *models.values()) if len(models) == 1 else None


def with_shards(folder: Path, names: list[str]) -> list[str]:
    """An index gives way to its shards, which are listed whether or not they exist."""
    if not names[0].endswith(".index.json"):
        return names
    shards = read_json(folder / names[0]).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and s == Path(s).name for s in shards.values()):
        raise LoadError(f"{folder / names[0]} has no weight_map from tensor names to files in its folder")
    return sorted(set(shards.values()))


def _models(names: Iterable[str], suffix: str | None) -> dict[str, list[str]]:
    """The files of each model, by their common stem."""
    models = defaultdict(list)
    for name in sorted(names):
        in_reach = name.count("/") <= (suffix == ".gguf")
        if PurePosixPath(name).suffix.lower() == suffix and in_reach and not ACCESSORIES.search(name):
            models[_stem(name)].append(name)
    return models


def _choose(models: dict[str, list[str]], where: str, variant: str | None) -> list[str]:
    stems = list(models)
    if variant:
        tag = re.escape(_stem(variant) if PurePosixPath(variant).suffix in NAMED_SUFFIXES else variant)
        # From the strictest reading on: Q4_K_M is model-Q4_K_M where there is one, and only else model-UD-Q4_K_M.
        readings = (rf"(^|/){tag}$", rf"(?<!UD)[-._]{tag}$", rf"(^|[-._/]){tag}($|[-./])")
        matches = ([stem for stem in models if re.search(reading, stem, re.IGNORECASE)] for reading in readings)
        stems = next(filter(None, matches), [])
    if len(stems) == 1:
        return models[stems[0]]
    listed = ", ".join(PurePosixPath(stem).name for stem in stems or models)
    if not stems:
        raise LoadError(f"{where} matches none of its files: {listed}")
    raise LoadError(f"{where} has several models: add :NAME, or the end of one such as :Q4_K_M, to choose of {listed}")


def _whole(container: Container, names: list[str]) -> Found:
    """All parts of a split file are listed, so that a missing one is named."""
    if split := SPLIT.search(names[0]):
        names = [SPLIT.sub(f"-{part + 1:05d}-of-{split[2]}", names[0]) for part in range(int(split[2]))] or names
    return Found(container, [*sorted(names), *container.companions])


def _stem(name: str) -> str:
    return UQFF_SHARD.sub("", SPLIT.sub("", name)).rpartition(".")[0]


def _alike(name: str, other: str) -> bool:
    """A merged file may lie beside the parts that it was made of."""
    return name == other or bool(UQFF_SHARD.search(name) and UQFF_SHARD.search(other))
