"""A block is a mixer and a feed-forward. Either may be absent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from paley.models.modules import Modules
from paley_kernels.operands import Cache, Norm, Step


class Batch(NamedTuple):
    step: Step
    caches: Sequence[Cache]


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

    def load(self, modules: Modules, layer: str) -> list[Update]:
        sublayers = zip((self.mixer, self.feed_forward), self.norms, self.update_norms or (None, None), strict=True)
        return [residual(modules, layer, sublayer, norm, after) for sublayer, norm, after in sublayers if sublayer]


def residual(modules: Modules, layer: str, sublayer: Sublayer, norm: str, update_norm: str | None) -> Update:
    before = modules.norm(layer + norm)
    body = sublayer.load(modules, layer)
    if update_norm is None:
        return lambda hidden, batch: body(hidden, before, hidden, batch)
    ops, after = modules.ops, modules.norm(layer + update_norm)
    return lambda hidden, batch: ops.apply(body(hidden, before, None, batch), after, residual=hidden)
