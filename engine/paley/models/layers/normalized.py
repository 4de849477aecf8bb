"""nGPT's block, which keeps the hidden state at unit length and has no norms."""

from dataclasses import dataclass, replace

from torch import Tensor

from paley.models.layers.attention import SelfAttention
from paley.models.layers.block import Block, Sublayer, Update
from paley.models.layers.feed_forward import Mlp
from paley.models.modules import Expert, Modules
from paley_kernels.operands import HeadSteps, Interpolation


@dataclass(frozen=True)
class Learned:
    """A vector that is stored divided by a constant."""

    name: str
    factor: float
    column: bool = False  # it is stored [n, 1]

    def read(self, modules: Modules, prefix: str, size: int) -> Tensor:
        return modules.weights.tensor(prefix + self.name, (size, 1) if self.column else (size,)).flatten() * self.factor


@dataclass(frozen=True, kw_only=True)
class NormalizedAttention(SelfAttention):
    sqk: Learned

    def head_steps(self, modules: Modules, prefix: str) -> tuple[HeadSteps, HeadSteps]:
        # Queries and keys are both scaled by sqk. Its square goes on the query, since query heads may share a key.
        gain = self.sqk.read(modules, prefix, self.heads * self.head_size).square().view(self.heads, self.head_size)
        return HeadSteps(unit_length=True, gain=gain), HeadSteps(unit_length=True)


@dataclass(frozen=True, kw_only=True)
class NormalizedMlp(Mlp):
    suv: Learned

    def read(self, modules: Modules, prefix: str) -> Expert:
        [up], down = super().read(modules, prefix)
        return [replace(up, output_scale=self.suv.read(modules, prefix, up.outputs))], down


@dataclass(frozen=True, kw_only=True)
class NormalizedBlock(Block):
    rates: tuple[Learned, ...]  # of the two sublayers
    normalize_input: bool
    mlp_epsilon: float = 0.0

    def load(self, modules: Modules, layer: str) -> list[Update]:
        ops = modules.ops

        def update(sublayer: Sublayer, rate: Learned, epsilon: float) -> Update:
            body = sublayer.load(modules, layer)
            how = Interpolation(rate.read(modules, layer, modules.spec.width).abs(), self.normalize_input, epsilon)
            return lambda hidden, batch: ops.interpolate(hidden, body(hidden, None, None, batch), how)

        assert self.mixer and self.feed_forward
        return [update(self.mixer, self.rates[0], 0.0), update(self.feed_forward, self.rates[1], self.mlp_epsilon)]
