"""The MLP, and a mixture of them."""

from dataclasses import dataclass, replace

from torch import Tensor

from paley.errors import LoadError
from paley.models.layers.block import Batch, Body
from paley.models.modules import Expert, Modules, Operation
from paley_kernels.operands import Activation, Norm, Routing

SIGMOID = Activation("sigmoid")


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
    """A router sends each token to a few experts. Names other than `prefix` are those under it."""

    experts: int
    width: int
    routing: Routing
    prefix: str = "mlp."
    router: tuple[str, ...] = ("gate",)  # as tools name it
    choice_bias: str | None = None
    bias: bool = False  # of the router and the experts
    interleaved: bool = False  # stacked experts hold gate and up as even and odd outputs
    latent: tuple[int, bool] | None = None  # the experts' narrower input, and whether the way there has biases
    shared: Mlp | None = None  # an expert for every token. Its prefix is under the layer
    shared_gate: str | None = None

    def __post_init__(self) -> None:
        routing = self.routing
        group_size, rest = divmod(self.experts, routing.groups)
        if rest or routing.top_groups > routing.groups or (routing.groups > 1 and group_size < 2):
            raise LoadError(f"n_group and topk_group do not fit the config's {self.experts} experts")
        if routing.top_k > (choices := group_size * routing.top_groups):
            raise LoadError(f"num_experts_per_tok is {routing.top_k}, but there are {choices} experts")

    def load(self, modules: Modules, layer: str) -> Body:
        ops, prefix = modules.ops, modules.find(layer, self.prefix, "mlp.")  # tools may rename it to the usual
        router = modules.linear(modules.find(prefix, *self.router), self.experts, modules.spec.width, self.bias)
        routing = self.routing
        if self.choice_bias:
            routing = replace(routing, choice_bias=modules.vector(prefix + self.choice_bias, self.experts))
        experts = self.load_experts(modules, prefix, routing)
        shared = self._load_shared(modules, layer, prefix)

        def run(x: Tensor, norm: Norm | None, residual: Tensor | None, batch: Batch) -> Tensor:
            x = ops.apply(x, norm) if norm else x
            if shared:
                residual = shared(x, None, residual, batch)
            return experts(x, router(x, float32=True), residual=residual)

        return run

    def load_experts(self, modules: Modules, prefix: str, routing: Routing) -> Operation:
        width = modules.spec.width
        inputs, latent_bias = self.latent or (width, False)
        gated = routing.activation.gate is not None
        stored = modules.weights.experts(
            prefix[:-1], self.experts, inputs, self.width, gated=gated, bias=self.bias, interleaved=self.interleaved
        )
        experts = modules.experts(stored, self.experts, routing)
        if self.latent is None:
            return experts
        down = modules.linear(prefix + "fc1_latent_proj", inputs, width, latent_bias)
        up = modules.linear(prefix + "fc2_latent_proj", width, inputs, latent_bias)
        return lambda x, logits, residual: up(experts(down(x), logits), residual=residual)

    def _load_shared(self, modules: Modules, layer: str, prefix: str) -> Body | None:
        if self.shared is None:
            return None
        ops, shared = modules.ops, self.shared.load(modules, layer)
        if self.shared_gate is None:
            return shared
        gate = modules.linear(prefix + self.shared_gate, 1, modules.spec.width)

        def gated(x: Tensor, norm: Norm | None, residual: Tensor | None, batch: Batch) -> Tensor:
            return ops.multiply(shared(x, norm, None, batch), gate(x, before=norm), before=SIGMOID, residual=residual)

        return gated
