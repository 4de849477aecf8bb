"""What Gemma 4 adds to a block: experts beside the MLP, an embedding for each layer, and a scale of the result."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from paley.models.layers.block import Batch, Block, Body, Update
from paley.models.layers.feed_forward import Mixture, Mlp
from paley.models.modules import Modules
from paley_kernels.operands import Activation, Norm


@dataclass(frozen=True)
class MlpBesideExperts:
    """The MLP, the router and the experts each have a norm of the hidden state, and each result has one too."""

    mlp: Mlp
    mixture: Mixture

    @property
    def width(self) -> int:
        return min(self.mlp.width, self.mixture.width)

    def load(self, modules: Modules, layer: str) -> Body:
        ops, spec, count = modules.ops, modules.spec, self.mixture.experts
        mlp = self.mlp.load(modules, layer)
        router_norm = Norm(modules.vector(layer + "router.scale", spec.width) * spec.width**-0.5, spec.norm_epsilon)
        router = modules.linear(layer + "router.proj", count, spec.width)
        routing = replace(self.mixture.routing, expert_scales=modules.vector(layer + "router.per_expert_scale", count))
        experts = self.mixture.load_experts(modules, layer, routing)
        before_experts = modules.norm(layer + "pre_feedforward_layernorm_2")
        after_mlp = modules.norm(layer + "post_feedforward_layernorm_1")
        after_experts = modules.norm(layer + "post_feedforward_layernorm_2")

        def run(x: Tensor, norm: Norm | None, residual: Tensor | None, batch: Batch) -> Tensor:
            dense = ops.apply(mlp(x, norm, None, batch), after_mlp, residual=residual)
            routed = experts(ops.apply(x, before_experts), router(x, before=router_norm, float32=True))
            return ops.apply(routed, after_experts, residual=dense)

        return run


@dataclass(frozen=True)
class LayerInputs:
    """For each layer, a token's row of a second table plus a projection of its usual embedding."""

    vocab_size: int
    width: int
    activation: Activation  # of the gate through which a layer reads its input

    def load(self, modules: Modules, root: str) -> Callable[[Tensor, Tensor], list[Tensor]]:
        ops, spec = modules.ops, modules.spec
        total = len(spec.blocks) * self.width
        table = modules.weights.table(root + "embed_tokens_per_layer", self.vocab_size, total)
        modules.nbytes += table.matrix.nbytes
        project = modules.linear(root + "per_layer_model_projection", total, spec.width)
        # The projection is divided by √(model width) before its norm, which only the epsilon notices.
        # The sum is divided by √2.
        norm = modules.norm(root + "per_layer_projection_norm", self.width)
        norm = Norm(norm.weight * 2**-0.5, norm.epsilon * spec.width)
        columns = [slice(first, first + self.width) for first in range(0, total, self.width)]

        def run(tokens: Tensor, embedded: Tensor) -> list[Tensor]:
            rows, projected = table(tokens, scale=(self.width / 2) ** 0.5), project(embedded)
            return [ops.apply(projected[:, own], norm, residual=rows[:, own]) for own in columns]

        return run


@dataclass(frozen=True, kw_only=True)
class Gemma4Block(Block):
    index: int

    def load(self, modules: Modules, layer: str) -> list[Update]:
        updates = super().load(modules, layer)
        if modules.spec.layer_inputs:
            updates.append(self._add_input(modules, layer, modules.spec.layer_inputs))
        ops, scalar = modules.ops, modules.vector(layer + "layer_scalar", 1)
        scale = 1.0 if scalar.is_meta else float(scalar)
        return [*updates, lambda hidden, batch: ops.multiply(hidden, scale)]

    def _add_input(self, modules: Modules, layer: str, inputs: LayerInputs) -> Update:
        ops, width = modules.ops, modules.spec.width
        gate = modules.linear(layer + "per_layer_input_gate", inputs.width, width)
        project = modules.linear(layer + "per_layer_projection", width, inputs.width)
        norm = modules.norm(layer + "post_per_layer_input_norm")

        def run(hidden: Tensor, batch: Batch) -> Tensor:
            gated = ops.multiply(batch.layer_inputs[self.index], gate(hidden), before=inputs.activation)
            return ops.apply(project(gated), norm, residual=hidden)

        return run
