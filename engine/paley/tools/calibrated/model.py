"""The float model that is being quantized, and the list of its matrices."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from paley.checkpoint import Checkpoint
from paley.formats.base import Module
from paley.models.spec import DecoderSpec
from paley.tools.calibrated.blockwise import Blockwise
from paley.tools.calibrated.site import Site
from paley.tools.calibrated.watching import WatchedModules, Watcher
from paley.tools.progress import Track
from paley.tools.survey import peak_of
from paley_kernels.backend import Linear


@dataclass(frozen=True)
class Matrix:
    module: Module
    siblings: str  # the first of the modules that read the same input, which other servers join into one
    shared_with: Module | None  # the head that is this same embedding
    peak: float  # the size of its largest weight


class WatchedModel(Blockwise):
    ops: Watcher

    def __init__(self, checkpoint: Checkpoint, spec: DecoderSpec, device: torch.device) -> None:
        ops = Watcher(device)
        self.matrices: list[Matrix] = []
        super().__init__(checkpoint, spec, ops, WatchedModules, dropped=lambda: self._list(ops.take_sites()))
        self._end_layers: list[Linear] = list(ops.sites)
        self._list(self.end_sites())
        self.pairs = [(matrix.module, matrix.shared_with) for matrix in self.matrices]

    def take_block(self) -> list[Site]:
        """The sites of the block that was loaded last. They hold its weights."""
        return self.ops.take_sites(keep=self._end_layers)

    def stages(self, track: Track, is_done: Callable[[int], bool]) -> Iterator[tuple[int, list[Site]]]:
        """Each block's number and sites, and then those of the two ends, with no tokens seen."""
        for index in track("Quantizing", range(self.blocks)):
            if not is_done(index):
                self.load(index)
                yield index, self.take_block()
        yield self.blocks, self.end_sites()

    def end_sites(self) -> list[Site]:
        """Those before the first block and after the last."""
        self.take_block()
        sites = [self.ops.sites[layer] for layer in self._end_layers]
        for site in sites:
            # A look-up has no norm before it to undo a balance, and an MTP head reads both the norm and the head.
            if site.parts[0].shared_with or self.ends.spec.mtp_block:
                site.norm = None
        return sites

    def _list(self, sites: list[Site]) -> None:
        for site in sites:
            first = site.parts[0].module.name
            self.matrices += [Matrix(part.module, first, part.shared_with, peak_of(part)) for part in site.parts]
