"""Runs a native model with one block in memory at a time, so that it may be larger than memory."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from paley.checkpoint import Checkpoint
from paley.formats import open_weights
from paley.models import load_as
from paley.models.decoder import Decoder
from paley.models.inputs import one_step
from paley.models.layers.block import Batch, Block, Update
from paley.models.modules import Modules
from paley.models.spec import DecoderSpec
from paley_kernels.backend import Backend
from paley_kernels.operands import Attention, Cache, State, Step


@dataclass
class Stream:
    """Some sequences on their way through the model."""

    step: Step
    hidden: Tensor
    layer_inputs: Sequence[Tensor]
    shared: dict[int, Cache | Tensor] = field(default_factory=dict)  # the caches that later blocks read


class _Deferred:
    """Stands in for a block while the decoder loads: it is read and checked, and then let go."""

    def __init__(self, block: Block, dropped: Callable[[], None]) -> None:
        self.block = block
        self._dropped = dropped

    def load(self, modules: Modules, layer: str) -> list[Update]:
        self.modules = modules
        self.layer = layer
        self.earlier_caches = len(modules.cache_specs)
        self.block.load(modules, layer)
        self._dropped()
        return []


class Blockwise:
    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: DecoderSpec,
        ops: Backend,
        modules: Callable[..., Modules] = Modules,
        dropped: Callable[[], None] = lambda: None,
    ) -> None:
        """The embedding and the head stay in memory. `dropped` is called after each block has been checked."""
        self.ops = ops
        self.blocks = len(spec.blocks)
        self._checkpoint = checkpoint
        self._deferred = [_Deferred(block, dropped) for block in spec.blocks]
        hollow = replace(spec, blocks=cast(Any, tuple(self._deferred)))
        self.ends = cast(Decoder, load_as(hollow, checkpoint, ops, checkpoint.options, modules))
        # A layer that shares keys reads those of the last layer of its kind.
        kinds = enumerate(self.ends.cache_specs)
        last = {(kind.window, kind.head_size): index for index, kind in kinds if isinstance(kind, Attention)}
        shares = any(getattr(block.mixer, "shares_keys", False) for block in spec.blocks)
        self._shared = set(last.values()) if shares else set()

    def start(self, sequences: Sequence[list[int]], together: int) -> list[Stream]:
        self.ends.set_context(max(map(len, sequences)))
        streams = []
        for first in range(0, len(sequences), together):
            pieces = [(slot, 0, tokens) for slot, tokens in enumerate(sequences[first : first + together])]
            step = one_step(pieces, 1, self.ops.device)
            hidden = self.ends.embed(step)
            layer_inputs = self.ends.layer_inputs(step.tokens, hidden) if self.ends.layer_inputs else ()
            streams.append(Stream(step, hidden, layer_inputs))
        return streams

    def load(self, index: int) -> Callable[[Stream], Tensor]:
        """A function that gives a stream's hidden states after this block."""
        deferred = self._deferred[index]
        modules = copy(deferred.modules)
        modules.weights = open_weights(self._checkpoint, self.ops, self._checkpoint.options)
        modules.weights.store.reports_progress = False
        modules.cache_specs = modules.cache_specs[: deferred.earlier_caches]
        updates = deferred.block.load(modules, deferred.layer)
        own = range(deferred.earlier_caches, len(modules.cache_specs))

        def run(stream: Stream) -> Tensor:
            caches = stream.shared | {at: self._allocate(modules.cache_specs[at], stream.step) for at in own}
            hidden = stream.hidden
            for update in updates:
                hidden = update(hidden, Batch(stream.step, cast(Any, caches), stream.layer_inputs))
            stream.shared = {at: caches[at] for at in self._shared & caches.keys()} | stream.shared
            return hidden

        return run

    def advance(self, streams: Sequence[Stream], index: int) -> None:
        run = self.load(index)
        for stream in streams:
            stream.hidden = run(stream)

    def _allocate(self, spec: Attention | State, step: Step) -> Cache | Tensor:
        """A page holds a whole sequence."""
        sequences = len(step.starts) - 1
        if isinstance(spec, State):
            return self.ops.allocate_states(spec, sequences)
        return self.ops.allocate_cache(spec, sequences, step.longest, torch.float32)
