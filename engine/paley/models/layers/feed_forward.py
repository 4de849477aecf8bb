"""The MLP, and a mixture of them."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from paley.errors import LoadError
from paley.models.layers.block import Batch, Body
from paley.models.modules import Expert, Modules
from paley_kernels.operands import Activation, Norm, Routing


@dataclass(frozen=True)
class Mlp:
    width: int
    activation: Activation
    bias: bool = False
    prefix: str = "mlp."
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"

    @property
    def sections(self) -> list[int]:
        return [self.width] * (2 if self.activation.gate else 1)

    def read(self, modules: Modules, prefix: str) -> Expert:
        up = modules.projections(prefix, self.up, self.sections, self.bias)
        return up, modules.projection(prefix + self.down, modules.spec.width, self.width, self.bias)

    def load(self, modules: Modules, layer: str) -> Body:
        up_parts, down_part = self.read(modules, layer + self.prefix)
        up = modules.column_parallel(up_parts, self.sections)
        down = modules.row_parallel(down_part, self.width)
        return lambda x, norm, residual, batch: down(up(x, before=norm), before=self.activation, residual=residual)


@dataclass(frozen=True)
class Mixture:
    """Its module has a router named `gate` and a list named `experts`."""

    experts: int
    width: int
    routing: Routing
    module: str = "mlp"

    def __post_init__(self) -> None:
        if self.routing.top_k > self.experts:
            raise LoadError(f"num_experts_per_tok is {self.routing.top_k}, but there are {self.experts} experts")

    def load(self, modules: Modules, layer: str) -> Body:
        """transformers 5 and llm-compressor may save Mixtral's under the usual names."""
        ops, module = modules.ops, layer + ("mlp" if modules.weights.has(layer + "mlp") else self.module)
        router = modules.replicated([modules.projection(f"{module}.gate", self.experts, modules.spec.width)])
        experts = modules.experts(self._read_experts(modules, f"{module}.experts."), self.experts, self.routing)

        def run(x: Tensor, norm: Norm | None, residual: Tensor | None, batch: Batch) -> Tensor:
            x = ops.apply(x, norm) if norm else x
            return experts(x, router(x, float32=True), residual=residual)

        return run

    def _read_experts(self, modules: Modules, prefix: str) -> Iterator[Expert]:
        expert = Mlp(self.width, self.routing.activation)
        if modules.weights.has(f"{prefix}0.w2"):
            expert = Mlp(self.width, self.routing.activation, up=("w1", "w3"), down="w2")
        return (expert.read(modules, f"{prefix}{index}.") for index in range(self.experts))
