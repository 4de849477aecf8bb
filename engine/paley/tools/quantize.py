"""`paley quantize`: writes a float model as a compressed-tensors or HQQ checkpoint."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paley.checkpoint import Checkpoint
from paley.errors import PaleyError
from paley.formats import quantization_of
from paley.formats.base import Format
from paley.models import choose_spec
from paley.models.pooling import pools
from paley.options import EngineOptions
from paley.tools import schemes
from paley.tools.calibrated.run import Run
from paley.tools.card import Report, remove_card, write_card
from paley.tools.destination import check_destination, staged
from paley.tools.job import Job
from paley.tools.progress import Track, silently
from paley.tools.survey import Layer, survey
from paley.tools.writing import write_checkpoint
from paley_kernels.reference import ReferenceBackend

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")


def quantize(
    options: EngineOptions,
    out: Path,
    scheme: str | None = None,
    *,
    overwrite: bool = False,
    track: Track = silently,
    **settings: Any,
) -> str:
    """`settings` are those of a `Job`. Returns some lines that say what was written."""
    settings.setdefault("hadamard", scheme is None)
    job = Job(scheme, **settings)
    if options.threads:
        torch.set_num_threads(options.threads)
    if job.scheme:
        schemes.check_settings(job.scheme, job.group_size, job.hadamard)
    out = out.expanduser().resolve()
    check_destination(out, overwrite)
    checkpoint = Checkpoint.open(options)
    layers = _float_layers(checkpoint, out)
    if job.scheme and not job.calibration and not any(layer.module.role == "stacked" for layer in layers):
        with staged(out, overwrite) as folder:
            report = _tensor_by_tensor(checkpoint, layers, job, folder, track)
        remove_card(out)
    elif pools(checkpoint):
        raise PaleyError(
            f"{options.model} gives no logits to measure, so it takes only a --scheme, with no --calibration"
        )
    elif spec := choose_spec(checkpoint, options):
        run = Run(checkpoint, spec, job, out, track)
        run.solve()
        with staged(out, overwrite) as folder:
            report = run.write(folder)
            write_card(folder, out, options.model, job, report)
        run.workspace.remove()
    else:
        raise PaleyError(f"{options.model} is of no native family, so it takes only a --scheme, with no --calibration")
    return "\n".join([f"Wrote {out}: {report.method}", *report.lines])


def _float_layers(checkpoint: Checkpoint, out: Path) -> list[Layer]:
    model = checkpoint.options.model
    if checkpoint.container and checkpoint.container.config_module:
        raise PaleyError(f"{model} has no config.json to describe a format in: serve it with --quantization")
    files = checkpoint.files if checkpoint.downloaded else []  # a refusal should not cost a download
    if any(file.resolve().is_relative_to(out) for file in (checkpoint.folder, *files)):
        raise PaleyError(f"{out} holds the model itself: write to another folder")
    already = PaleyError(f"{model} is already quantized or transformed: start from its float model")
    if quantization_of(checkpoint.config)[0]:
        raise already
    layers = survey(checkpoint, ReferenceBackend(CPU, torch.float32, exact=False), checkpoint.options)[1]
    if any(layer.quantized for layer in layers):
        raise already
    if not any(layer.module.worth_quantizing for layer in layers):
        raise PaleyError(f"{model} has no linear layers to quantize")
    if any(layer.module.role == "transposed" for layer in layers):
        logger.warning("Conv1D layers are written as Linear ones, so transformers cannot load this model. Paley can.")
    return layers


@torch.inference_mode()
def _tensor_by_tensor(checkpoint: Checkpoint, layers: Sequence[Layer], job: Job, folder: Path, track: Track) -> Report:
    peaks = {layer.module: layer.peak for layer in layers if layer.module.worth_quantizing}
    modules = {f"{module.name}.weight": module for module in peaks}
    scheme = schemes.plan(job, peaks)
    store = checkpoint.tensors()
    store.reports_progress = False  # `track` shows that of this second pass

    def converted() -> Iterator[tuple[str, Tensor]]:
        for name in track("Quantizing", list(store.entries)):
            if module := modules.get(name):
                weight = Format(store, CPU).matrix(module).weight
                assert isinstance(weight, Tensor)
                yield from ((f"{module.name}.{key}", value) for key, value in scheme.tensors(module, weight).items())
            elif name.endswith(".bias") and f"{name.removesuffix('.bias')}.weight" in modules:
                yield name, scheme.bias(store.take(name, None))
            else:
                yield name, store.entry(name).read()

    pairs = [(layer.module, layer.shared_with) for layer in layers]
    settings = {"quantization_config": scheme.config(schemes.skipped(store, pairs))}
    nbytes = write_checkpoint(folder, checkpoint, settings, converted())
    return Report(schemes.describe(scheme, job, len(modules)), nbytes, schemes.count_weights(store, pairs))
