"""The one decoder. It calls nothing but the back end's operations, so a back end can record and replay it."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from paley.models.interface import Model
from paley.models.modules import Modules
from paley.models.spec import LayerSpec
from paley_kernels.backend import Backend, Linear
from paley_kernels.operands import Activation, Attention, Cache, HeadSteps, Norm, Step


class Block(Protocol):
    attention: Attention

    def __call__(self, ops: Backend, hidden: Tensor, cache: Cache, step: Step) -> Tensor: ...


class ResidualBlock:
    """Attention, then an MLP or experts, each of which reads the normalised hidden state and adds to it."""

    def __init__(self, modules: Modules, layer: str, settings: LayerSpec) -> None:
        spec, names = modules.spec, modules.names

        def norms(pair: tuple[str, str] | None, width: int) -> Sequence[Norm | None]:
            return [modules.norm(layer + name, width) for name in pair] if pair else [None, None]

        self.attention_norm = modules.norm(layer + names.attention_norm)
        self.qkv = modules.qkv(layer)
        self.attention = modules.attention(layer, settings, *map(HeadSteps, norms(names.head_norms, spec.head_size)))
        self.out = modules.out(layer)
        self.mlp_norm = modules.norm(layer + names.mlp_norm)
        self.out_norm, self.down_norm = norms(names.update_norms, spec.width)
        self.activation = spec.activation
        self.experts = None
        if settings.mixture:
            self.router, self.experts = modules.mixture(layer, settings.mixture)
        else:
            self.up, self.down = modules.up(layer), modules.down(layer)

    def __call__(self, ops: Backend, hidden: Tensor, cache: Cache, step: Step) -> Tensor:
        qkv = ops.linear(hidden, self.qkv, before=self.attention_norm)
        hidden = _add(ops, hidden, ops.attention(qkv, self.attention, cache, step), None, self.out, self.out_norm)
        if self.experts:
            x = ops.apply(hidden, self.mlp_norm)
            return ops.experts(x, ops.linear(x, self.router, float32=True), self.experts, residual=hidden)
        up = ops.linear(hidden, self.up, before=self.mlp_norm)
        return _add(ops, hidden, up, self.activation, self.down, self.down_norm)


def _add(
    ops: Backend, hidden: Tensor, x: Tensor, before: Activation | None, layer: Linear, norm: Norm | None
) -> Tensor:
    """`hidden + norm(layer(before(x)))`."""
    if norm is None:
        return ops.linear(x, layer, before=before, residual=hidden)
    return ops.apply(ops.linear(x, layer, before=before), norm, residual=hidden)


class Decoder(Model):
    implementation = "native"

    def __init__(self, modules: Modules) -> None:
        spec, names, weights = modules.spec, modules.names, modules.weights
        self.spec, self.ops, self.max_length = spec, modules.ops, modules.length
        self.vocab_size = self.sampled_vocab_size = spec.vocab_size
        # A checkpoint saved from the bare decoder, as GPT-2's was, has no root.
        bare = not weights.has(names.root + names.embedding) and weights.has(names.embedding)
        root = "" if bare else names.root
        self.blocks = []
        for index, settings in enumerate(spec.layers):
            layer = f"{root}{names.layers}.{index}."
            self.blocks.append(self.load_block(modules, layer, settings))
            for name in names.unused:
                weights.ignore(layer + name)
        self.cache_specs = [block.attention for block in self.blocks]

        self.final_norm, logit_scale = self.load_ending(modules, root)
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

    def load_block(self, modules: Modules, layer: str, settings: LayerSpec) -> Block:
        return ResidualBlock(modules, layer, settings)

    def load_ending(self, modules: Modules, root: str) -> tuple[Norm | None, Tensor | None]:
        """The norm before the output head, and a factor for each logit."""
        return modules.norm(root + modules.names.final_norm), None

    def forward(self, step: Step, caches: Sequence[Cache]) -> Tensor:
        ops = self.ops
        hidden = ops.embed(step.tokens, self.embedding, scale=self.spec.embedding_scale)
        if self.positions:
            hidden = ops.embed(step.positions, self.positions, residual=hidden)
        for block, cache in zip(self.blocks, caches, strict=True):
            hidden = block(ops, hidden, cache, step)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.ops.linear(hidden, self.head, before=self.final_norm, float32=True)
        return self.ops.apply(logits, self.logit_cap) if self.logit_cap else logits
