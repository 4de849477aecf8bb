"""The one decoder. It calls nothing but the back end's operations, so a back end can record and replay it."""

from collections.abc import Sequence

from torch import Tensor

from paley.formats.loader import Vocabulary
from paley.models import layout
from paley.models.context import context_length
from paley.models.interface import Model
from paley.models.layers.block import Batch, Update
from paley.models.modules import Modules
from paley.models.predictor import PredictionHead
from paley.models.spec import Names
from paley_kernels.operands import Activation, Cache, Step


class Decoder(Model):
    implementation = "native"

    def __init__(self, modules: Modules, predictor: bool = False) -> None:
        spec, weights = modules.spec, modules.weights
        names = layout.locate(spec.names, weights)
        root = names.root
        self.spec = spec
        self.ops = modules.ops
        self.vocab_size = self.sampled_vocab_size = spec.vocab_size
        self.layers: list[list[Update]] = []
        for index, block in enumerate(spec.blocks):
            layer = f"{root}{names.layers}.{index}."
            self.layers.append(block.load(modules, layer))
            for name in names.unused:
                weights.ignore(layer + name)
        self.cache_specs = tuple(modules.cache_specs)
        self.layer_inputs = spec.layer_inputs.load(modules, root) if spec.layer_inputs else None

        self.final_norm = modules.norm(root + names.final_norm) if names.final_norm else None
        vocabulary = self._vocabulary(modules, names)
        self.embedding, self.head = vocabulary.embedding, vocabulary.head
        self.positions = weights.table(root + names.positions, spec.max_length, spec.width) if names.positions else None
        self.logit_cap = Activation("soft_cap", cap=spec.logit_cap) if spec.logit_cap else None
        self.block_bytes = modules.nbytes
        self.ropes = modules.ropes
        self.max_length = context_length(spec.max_length, modules.max_model_len, self.ropes.short_length)

        heads = layout.mtp_modules(names, len(spec.blocks), weights)
        if predictor:
            stored = weights.has(root + names.embedding)  # or else all weights are made up
            self.predictor = PredictionHead(self, modules.afresh(), next(iter(heads), None if stored else "mtp"))
        for module in heads:
            weights.ignore(module)
        if spec.wrapped:
            layout.ignore_towers(weights)
        weights.finish()
        self.position_bytes = self.ropes.position_bytes

    @property
    def weight_bytes(self) -> int:  # type: ignore[override]
        matrices = {self.head, *(table.matrix for table in (self.embedding, self.positions) if table)}
        return self.block_bytes + sum(matrix.nbytes for matrix in matrices)

    def set_context(self, length: int) -> None:
        self.ropes.resize(min(length, self.max_length))

    def embed(self, step: Step) -> Tensor:
        """Every pass starts here, so this also builds the rotary tables if nobody has set the context."""
        self.set_context(self.ropes.length or self.max_length)
        hidden = self.embedding(step.tokens, scale=self.spec.embedding_scale)
        return self.positions(step.positions, residual=hidden) if self.positions else hidden

    def forward(self, step: Step, caches: Sequence[Cache | Tensor]) -> Tensor:
        hidden = self.embed(step)
        if self.images:
            step = self.images.step(step)
            hidden = self.images.put(hidden, 0)
        batch = Batch(step, caches, self.layer_inputs(step.tokens, hidden) if self.layer_inputs else ())
        for depth, updates in enumerate(self.layers, start=1):
            for update in updates:
                hidden = update(hidden, batch)
            if self.images:
                hidden = self.images.put(hidden, depth)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.ops.linear(hidden, self.head, before=self.final_norm, float32=True)
        if self.spec.logit_divisor != 1:
            logits = self.ops.multiply(logits, 1 / self.spec.logit_divisor)
        return self.ops.apply(logits, self.logit_cap) if self.logit_cap else logits

    def _vocabulary(self, modules: Modules, names: Names) -> Vocabulary:
        spec = self.spec
        logit_scale = spec.logit_scale.read(modules, "", spec.vocab_size) if spec.logit_scale else None
        embedding = names.root + names.embedding
        return modules.weights.vocabulary(
            embedding, names.head, spec.vocab_size, spec.width, tied=spec.tied, logit_scale=logit_scale
        )
