"""A block is a mixer and a feed-forward. Either may be absent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from paley.models.modules import Modules
from paley_kernels.operands import Norm, Step


class Batch(NamedTuple):
    step: Step
    caches: Sequence[Any]  # a `Cache` or a tensor of states for each of the model's `cache_specs`
    layer_inputs: Sequence[Tensor] = ()  # Gemma 4's embedding for each layer


# (x, norm, residual, batch) -> residual + f(norm(x)). Kernels fuse the norm and the sum into their matmuls.
Body = Callable[[Tensor, Norm | None, Tensor | None, Batch], Tensor]
Update = Callable[[Tensor, Batch], Tensor]  # from a hidden state to the next


class Sublayer(Protocol):
    def load(self, modules: Modules, layer: str) -> Body:
        """`layer` is a layer's name with its final dot, such as "model.layers.0."."""


@dataclass(frozen=True)
class Block:
    """Each sublayer reads the normalised hidden state and adds to it."""

    mixer: Sublayer | None
    feed_forward: Sublayer | None
    norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    update_norms: tuple[str, str] | None = None  # of what the two add
    update_scale: float = 1.0  # likewise, where they have no norms

    def load(self, modules: Modules, layer: str) -> list[Update]:
        sublayers = zip((self.mixer, self.feed_forward), self.norms, self.update_norms or (None, None), strict=True)
        return [self._update(modules, layer, sublayer, norm, after) for sublayer, norm, after in sublayers if sublayer]

    def _update(self, modules: Modules, layer: str, sublayer: Sublayer, norm: str, update_norm: str | None) -> Update:
        ops, before = modules.ops, modules.norm(layer + norm)
        body = sublayer.load(modules, layer)
        if update_norm:
            after = modules.norm(layer + update_norm)
            return lambda h, batch: ops.apply(body(h, before, None, batch), after, residual=h)
        if self.update_scale != 1:
            return lambda h, batch: ops.multiply(body(h, before, None, batch), self.update_scale, residual=h)
        return lambda h, batch: body(h, before, h, batch)


@dataclass(frozen=True)
class PostNormBlock(Block):
    """BERT's: each sublayer reads the hidden state as it is, and the sum of the two is normalised."""

    def _update(self, modules: Modules, layer: str, sublayer: Sublayer, norm: str, update_norm: str | None) -> Update:
        ops, after = modules.ops, modules.norm(layer + norm)
        body = sublayer.load(modules, layer)
        return lambda h, batch: ops.apply(body(h, None, h, batch), after)
