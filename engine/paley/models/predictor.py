"""A multi-token prediction head: one more block, which guesses the token after the next."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from paley.errors import LoadError
from paley.models.interface import Predictor
from paley.models.layers.block import Batch
from paley.models.modules import Modules
from paley_kernels.operands import Cache, Step

if TYPE_CHECKING:
    from paley.models.decoder import Decoder


class HeadNames(NamedTuple):
    embedding_norm: str
    hidden_norm: str
    projection: str
    block: str
    norm: str


APART = HeadNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0.", "norm")  # Qwen's `mtp`
FURTHER_LAYER = HeadNames("enorm", "hnorm", "eh_proj", "", "shared_head.norm")  # DeepSeek's and GLM's


class PredictionHead(Predictor):
    """It shares the decoder's embedding and output head, of which a checkpoint may store copies."""

    implementation = "native"

    def __init__(self, decoder: "Decoder", modules: Modules, module: str | None) -> None:
        spec = modules.spec
        assert spec.mtp_block
        if module is None:
            raise LoadError("the checkpoint stores no multi-token prediction head, even if its config announces one")
        self.decoder = decoder
        self.width = spec.width
        self.vocab_size, self.sampled_vocab_size = decoder.vocab_size, decoder.sampled_vocab_size
        self.max_length = decoder.max_length

        names = APART if module.endswith("mtp") else FURTHER_LAYER
        self.embedding_norm = modules.norm(f"{module}.{names.embedding_norm}")
        self.hidden_norm = modules.norm(f"{module}.{names.hidden_norm}")
        self.project = modules.linear(f"{module}.{names.projection}", spec.width, 2 * spec.width)
        self.updates = spec.mtp_block.load(modules, f"{module}.{names.block}")
        self.norm = modules.norm(f"{module}.{names.norm}")
        self.cache_specs = tuple(modules.cache_specs)
        self.weight_bytes = modules.nbytes

    def handover(self, hidden: Tensor) -> Tensor:
        assert self.decoder.final_norm
        return self.decoder.ops.apply(hidden, self.decoder.final_norm)

    def forward(self, step: Step, caches: Sequence[Cache | Tensor]) -> Tensor:
        ops, batch = self.decoder.ops, Batch(step, caches)
        embedded = ops.apply(self.decoder.embed(step), self.embedding_norm)
        hidden = self.project(ops.join([embedded, ops.apply(self.previous[: len(step.tokens)], self.hidden_norm)]))
        for update in self.updates:
            hidden = update(hidden, batch)
        return ops.apply(hidden, self.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.ops.linear(hidden, self.decoder.head, float32=True)
