"""The one decoder. It calls nothing but the back end's operations, so a back end can record and replay it."""

from collections.abc import Sequence

from torch import Tensor

from paley.models.interface import Model
from paley.models.layers.block import Batch, Update
from paley.models.modules import Modules
from paley_kernels.operands import Activation, Cache, Step


class Decoder(Model):
    implementation = "native"

    def __init__(self, modules: Modules) -> None:
        spec, names, weights = modules.spec, modules.spec.names, modules.weights
        self.spec = spec
        self.ops = modules.ops
        self.max_length = modules.length
        self.vocab_size = self.sampled_vocab_size = spec.vocab_size
        # A checkpoint saved from the bare decoder, as GPT-2's was, has no root.
        bare = not weights.has(names.root + names.embedding) and weights.has(names.embedding)
        root = "" if bare else names.root
        self.updates: list[Update] = []
        for index, block in enumerate(spec.blocks):
            layer = f"{root}{names.layers}.{index}."
            self.updates += block.load(modules, layer)
            for name in names.unused:
                weights.ignore(layer + name)
        self.cache_specs = modules.cache_specs

        self.final_norm = modules.norm(root + names.final_norm) if names.final_norm else None
        logit_scale = spec.logit_scale.read(modules, "", spec.vocab_size) if spec.logit_scale else None
        vocabulary = weights.vocabulary(
            root + names.embedding, names.head, spec.vocab_size, spec.width, tied=spec.tied, logit_scale=logit_scale
        )
        self.embedding, self.head = vocabulary.embedding, vocabulary.head
        self.positions = weights.table(root + names.positions, spec.max_length, spec.width) if names.positions else None
        self.logit_cap = Activation("soft_cap", cap=spec.logit_cap) if spec.logit_cap else None
        for name in spec.unused:
            weights.ignore(name)
        weights.finish()
        self.block_bytes = modules.nbytes

    @property
    def weight_bytes(self) -> int:  # type: ignore[override]
        return self.block_bytes + sum(table.nbytes for table in {self.embedding, self.head, self.positions} if table)

    def forward(self, step: Step, caches: Sequence[Cache]) -> Tensor:
        hidden = self.ops.embed(step.tokens, self.embedding, scale=self.spec.embedding_scale)
        if self.positions:
            hidden = self.ops.embed(step.positions, self.positions, residual=hidden)
        batch = Batch(step, caches)
        for update in self.updates:
            hidden = update(hidden, batch)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.ops.linear(hidden, self.head, before=self.final_norm, float32=True)
        return self.ops.apply(logits, self.logit_cap) if self.logit_cap else logits
