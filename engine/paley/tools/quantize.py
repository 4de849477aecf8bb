"""`paley quantize`: writes a float model as a compressed-tensors or HQQ checkpoint, one tensor at a time."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from paley.checkpoint import Checkpoint
from paley.checkpoint.files import TEXT_FILES, write_json
from paley.checkpoint.store import Store
from paley.errors import PaleyError
from paley.formats import quantization_of
from paley.formats.base import Format, Module
from paley.options import EngineOptions
from paley.tools import schemes
from paley.tools.destination import check_destination, staged
from paley.tools.survey import Layer, survey
from paley_kernels.reference import ReferenceBackend

logger = logging.getLogger(__name__)

SHARD_BYTES = 2**31
COMPANIONS = (*TEXT_FILES, "*.py", "LICENSE*")


@torch.inference_mode()
def quantize(
    options: EngineOptions,
    out: Path,
    scheme_name: str,
    *,
    group_size: int | None = None,
    hadamard: bool = False,
    overwrite: bool = False,
    track: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> str:
    """Returns a line that says what was written."""
    schemes.check_settings(scheme_name, group_size, hadamard)
    out = out.expanduser().resolve()
    check_destination(out, overwrite)
    checkpoint = Checkpoint.open(options)
    path = checkpoint.folder
    if checkpoint.container and checkpoint.container.config_module:
        raise PaleyError(f"{options.model} has no config.json to describe a format in: serve it with --quantization")
    already = PaleyError(f"{options.model} is already quantized or transformed: start from its float model")
    if not checkpoint.downloaded and quantization_of(checkpoint.config)[0]:
        raise already
    if any(file.resolve().is_relative_to(out) for file in (path, *checkpoint.files)):
        raise PaleyError(f"{out} holds the model itself: write to another folder")
    cpu = torch.device("cpu")
    layers = survey(checkpoint, ReferenceBackend(cpu, torch.float32, exact=False), options)[1]
    if quantization_of(checkpoint.config)[0] or any(layer.quantized for layer in layers):
        raise already
    modules = {f"{layer.module.name}.weight": layer.module for layer in layers if layer.module.worth_quantizing}
    if not modules:
        raise PaleyError(f"{options.model} has no linear layers to quantize")
    if any(module.role == "transposed" for module in modules.values()):
        logger.warning("Conv1D layers are written as Linear ones, so transformers cannot load this model. Paley can.")
    scheme = schemes.plan(scheme_name, list(modules.values()), group_size, hadamard)
    store = checkpoint.tensors()
    store.reports_progress = False  # `track` shows that of this second pass

    def converted() -> Iterator[tuple[str, Tensor]]:
        for name in track(list(store.entries)):
            if module := modules.get(name):
                weight = Format(store, cpu).matrix(module).weight
                assert isinstance(weight, Tensor)
                yield from ((f"{module.name}.{key}", value) for key, value in scheme.tensors(module, weight).items())
            elif name.endswith(".bias") and f"{name.removesuffix('.bias')}.weight" in modules:
                yield name, scheme.bias(store.take(name, None))
            else:
                yield name, store.entry(name).read()

    with staged(out, overwrite) as folder:
        config = {**checkpoint.config, "quantization_config": scheme.config(_skipped(store, layers, modules))}
        write_json(folder / "config.json", config)
        nbytes = _write_shards(folder, converted())
        for file in {file for pattern in COMPANIONS for file in path.glob(pattern) if file.is_file()}:
            copy = folder / file.relative_to(path)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        checkpoint.require_unchanged()
    cells = f"groups of {scheme.group}" if scheme.group else "one scale a row"
    rotated = ", rotated" if hadamard else ""
    return f"Wrote {out}: {len(modules)} layers in {scheme_name}, {cells}{rotated}; {nbytes / 2**20:.1f} MiB"


def _skipped(store: Store, layers: Sequence[Layer], quantized: dict[str, Module]) -> list[str]:
    """Every module that a reader could take for a quantized Linear and is not one, a tied head included."""
    seen = [module for layer in layers for module in (layer.module, layer.shared_with) if module]
    matrices = (name for name, entry in store.entries.items() if name.endswith(".weight") and len(entry.shape) == 2)
    names = {name.removesuffix(".weight") for name in matrices} | {module.name for module in seen}
    known = (*quantized.values(), *(module for module in seen if module.role == "embedding"))
    return sorted(names - {module.name for module in known})


def _write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> int:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = flushed = 0

    def flush() -> None:
        save_file(pending, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        # Loaders expect a quantized module's tensors in one shard.
        if total - flushed >= SHARD_BYTES and name.rpartition(".")[0] != next(reversed(pending)).rpartition(".")[0]:
            flush()
            flushed = total
        pending[name] = tensor
        total += tensor.nbytes
    flush()
    files = [f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors" for index in range(len(shards))]
    for index, file in enumerate(files if len(files) > 1 else ["model.safetensors"]):
        shutil.copymode(folder / "config.json", (folder / str(index)).rename(folder / file))  # saved as private
    if len(files) > 1:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map}
        )
    return total
