"""Models whose hidden states are pooled: the encoder, and a decoder without its head."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from paley.formats.loader import Vocabulary
from paley.hardware.transfer import Buffer
from paley.models import layout
from paley.models.decoder import Decoder
from paley.models.interface import Model
from paley.models.layers.block import Batch, Update
from paley.models.modules import Modules
from paley.models.spec import EncoderSpec, Names
from paley_kernels.operands import Activation, Cache, Step

TANH = Activation("soft_cap", cap=1.0)


class HeadlessDecoder(Decoder):
    def forward(self, step: Step, caches: Sequence[Cache | Tensor]) -> Tensor:
        hidden = super().forward(step, caches)
        return self.ops.apply(hidden, self.final_norm) if self.final_norm else hidden

    def _vocabulary(self, modules: Modules, names: Names) -> Vocabulary:
        modules.weights.ignore(names.head)
        table = modules.weights.table(names.root + names.embedding, self.vocab_size, self.spec.width)
        return Vocabulary(table, table.matrix)


class Encoder(Model):
    """Every token sees its whole input, so an input's rows must all be in one step."""

    implementation = "native"

    def __init__(self, modules: Modules, spec: EncoderSpec) -> None:
        weights = modules.weights
        names = layout.locate(spec.names, weights)
        root = names.root
        self.spec = spec
        self.ops = modules.ops
        self.vocab_size = self.sampled_vocab_size = spec.vocab_size
        self.max_length = spec.max_length
        stored_positions = spec.max_length + (0 if spec.padding is None else spec.padding + 1)
        self._words = weights.table(root + names.embedding, spec.vocab_size, spec.width)
        self._positions = weights.table(f"{root}{names.positions}", stored_positions, spec.width)
        self._types = weights.table(f"{root}embeddings.token_type_embeddings", spec.token_types, spec.width)
        self._norm = modules.norm(f"{root}embeddings.LayerNorm")
        self._updates: list[Update] = []
        for index, block in enumerate(spec.blocks):
            self._updates += block.load(modules, f"{root}{names.layers}.{index}.")
        # A layer's keys are spent as soon as it has attended, so one cache serves them all.
        self.cache_specs = modules.cache_specs[:1]

        if spec.pooling and spec.pooling.scores:
            dense, out = (name.format(root=root) for name in spec.classifier)
            self._dense = modules.linear(dense, spec.width, spec.width, bias=True)
            self._out = modules.linear(out, 1, spec.width, bias=True)
        for name in ("pooler", "embeddings.position_ids", "embeddings.token_type_ids"):
            weights.ignore(root + name)
        weights.ignore(names.head)
        weights.finish()
        tables = self._words, self._positions, self._types
        self.weight_bytes = modules.nbytes + sum(table.matrix.nbytes for table in tables)

    def reserve(self, rows: int) -> None:
        """Makes the buffers that `load` fills and `forward` reads."""
        self._position_ids, self._type_ids, self._lookahead = (Buffer(rows, self.ops.device) for _ in range(3))

    def load(self, inputs: Sequence[tuple[Sequence[int], Sequence[int]]]) -> None:
        """What a step holds besides its `Step`. An input is its tokens, and their types unless all are 0."""
        positions: list[int] = []
        types: list[int] = []
        lookahead: list[int] = []
        for tokens, its_types in inputs:
            positions += self._position_ids_of(tokens)
            types += its_types or [0] * len(tokens)
            lookahead += reversed(range(len(tokens)))
        self._position_ids.fill(positions)
        self._type_ids.fill(types)
        self._lookahead.fill(lookahead)

    def forward(self, step: Step, caches: Sequence[Cache | Tensor]) -> Tensor:
        rows = len(step.tokens)
        hidden = self._types(self._type_ids.tensor[:rows], residual=self._words(step.tokens))
        hidden = self.ops.apply(self._positions(self._position_ids.tensor[:rows], residual=hidden), self._norm)
        batch = Batch(replace(step, lookahead=self._lookahead.tensor[:rows]), [*caches] * len(self.spec.blocks))
        for update in self._updates:
            hidden = update(hidden, batch)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """A cross-encoder's, [rows, 1]."""
        return self._out(self._dense(hidden), before=TANH, float32=True)

    def _position_ids_of(self, tokens: Sequence[int]) -> Sequence[int]:
        if (padding := self.spec.padding) is None:
            return range(len(tokens))
        counted = np.asarray(tokens) != padding
        return (counted.cumsum() * counted + padding).tolist()
