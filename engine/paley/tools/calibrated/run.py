"""The passes over a native model: sample, weigh the layers, round block by block, write, and measure."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from paley.checkpoint import Checkpoint
from paley.checkpoint.store import Store
from paley.hardware.device import choose_device
from paley.models.spec import DecoderSpec
from paley.tools.calibrated.backward import Backward
from paley.tools.calibrated.blockwise import Blockwise
from paley.tools.calibrated.fixed import FixedScheme
from paley.tools.calibrated.model import WatchedModel
from paley.tools.calibrated.recipe import Recipe
from paley.tools.calibrated.sensitivity import sensitivities
from paley.tools.calibrated.workspace import Workspace
from paley.tools.card import Report
from paley.tools.job import Job
from paley.tools.progress import Track
from paley.tools.samples import LENGTH, file_samples, own_samples
from paley.tools.schemes import count_weights
from paley.tools.writing import write_checkpoint
from paley_kernels.reference import ReferenceBackend

logger = logging.getLogger(__name__)

SEED = 0
SAMPLES = 72
HELD_OUT_EVERY = 9
PROBES = 8  # of the samples, from which the bits are shared out


class Run:
    def __init__(self, checkpoint: Checkpoint, spec: DecoderSpec, job: Job, out: Path, track: Track) -> None:
        """All that can be refused is, before the long work begins."""
        self._checkpoint = checkpoint
        self._spec = spec
        self._job = job
        self._track = track
        self._device = choose_device(checkpoint.options)
        self._store = checkpoint.tensors()
        self._model = WatchedModel(checkpoint, spec, self._device)
        self._weights = count_weights(self._store, self._model.pairs)
        self._method: Recipe | FixedScheme
        if job.scheme:
            self._method = FixedScheme(self._model, self._store, job)
        else:
            size = job.size or int(self._weights * (job.bits or 0) / 8)
            self._method = Recipe(self._model, self._store, size, hadamard=job.hadamard, with_headers=bool(job.size))
        self._samples = file_samples(checkpoint, job.calibration, SAMPLES, spec.max_length) if job.calibration else []
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in checkpoint.files]
        self.workspace = Workspace(out, (job, stamps, checkpoint.config, self._samples))
        if self.workspace.resumed:
            logger.info("Going on from where the same job was interrupted")

    @torch.no_grad()
    def solve(self) -> None:
        model, method, workspace, track = self._model, self._method, self.workspace, self._track
        if not self._samples and not self._job.scheme:
            self._samples = workspace.json("samples", lambda: own_samples(self._checkpoint, SAMPLES, SEED, track))
        samples = [sample for index, sample in enumerate(self._samples) if index % HELD_OUT_EVERY]
        if samples:
            backward = Backward(model, samples, workspace, track)
            if isinstance(method, Recipe):
                probed = backward.stages("Weighing layers", PROBES)
                method.allocate(workspace.json("sensitivities", lambda: sensitivities(probed, method.block)))
            stages = backward.stages("Quantizing", len(samples), workspace.has)
        else:
            stages = model.stages(track, workspace.has)
        for stage, sites in stages:
            workspace.keep(stage, method.solve(sites))
            sites.clear()  # before the next block is loaded
        del self._model

    @torch.no_grad()
    def write(self, folder: Path) -> Report:
        nbytes = write_checkpoint(folder, self._checkpoint, self._method.config(), self._tensors(self._store))
        report = Report(self._method.describe(), nbytes, self._weights)
        if held_out := self._samples[::HELD_OUT_EVERY]:
            written = Checkpoint(folder, options=replace(self._checkpoint.options, model=str(folder)))
            ours, base = (self._predictions(each, held_out) for each in (written, self._checkpoint))
            divergence = agreement = 0.0
            for logprobs, right in zip(ours, base, strict=True):
                divergence += float((right.exp() * (right - logprobs)).sum())
                agreement += int((right.argmax(dim=1) == logprobs.argmax(dim=1)).sum())
            tokens = sum(map(len, held_out))
            calibrated = sum(map(len, self._samples)) - tokens
            return replace(
                report, divergence=divergence / tokens, agreement=agreement / tokens, tokens=(calibrated, tokens)
            )
        return report

    def _tensors(self, store: Store) -> Iterator[tuple[str, Tensor]]:
        done = set(self._method.replaced)
        for name, tensor in self.workspace.tensors():
            done.add(name)
            yield name, tensor
        yield from ((name, entry.read()) for name, entry in store.entries.items() if name not in done)

    def _predictions(self, checkpoint: Checkpoint, samples: Sequence[list[int]]) -> Iterator[Tensor]:
        """From the files, read as any checkpoint is, in float32."""
        model = Blockwise(checkpoint, self._spec, ReferenceBackend(self._device, torch.float32, exact=True))
        (stream,) = model.start(samples, len(samples))
        title = "Running the base" if checkpoint is self._checkpoint else "Running the result"
        for index in self._track(title, range(model.blocks)):
            model.advance([stream], index)
        for hidden in stream.hidden.split(LENGTH):
            yield model.ends.logits(hidden).log_softmax(dim=1)
