"""Reads the parts that decoders are built of, by the names and sizes in a spec."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from torch import Tensor

from paley.formats.interface import Weights
from paley.models.config import NotNative
from paley.models.context import context_length
from paley.models.spec import DecoderSpec, LayerSpec, Mixture
from paley_kernels.backend import Backend, Experts, Linear
from paley_kernels.operands import Activation, Attention, HeadSteps, Norm
from paley_kernels.weights import Projection

Role = Literal["qkv", "out", "up", "down", "router"]
Expert = tuple[list[Projection], Projection]  # its way up and its way down


class Modules:
    """`layer` is always a layer's name with its final dot, such as "model.layers.0."."""

    def __init__(self, spec: DecoderSpec, weights: Weights, ops: Backend, max_model_len: int | None) -> None:
        self.spec, self.names, self.weights, self.ops = spec, spec.names, weights, ops
        rotaries = {layer.rotary for layer in spec.layers}
        switches = [rotary.short_length for rotary in rotaries if rotary and rotary.short_length]
        self.length = context_length(spec.max_length, max_model_len, min(switches, default=None))
        self.ropes = {rotary: rotary.tables(self.length, ops.device) if rotary else None for rotary in rotaries}
        self.nbytes = 0  # of all that has been packed

    def norm(self, module: str, width: int | None = None) -> Norm:
        spec, shape = self.spec, (width or self.spec.width,)
        bias = self.weights.tensor(f"{module}.bias", shape) if spec.layer_norm else None
        weight = self.weights.tensor(f"{module}.weight", shape) + spec.norm_offset
        return Norm(weight, spec.norm_epsilon, spec.layer_norm, bias)

    def attention(self, layer: str, settings: LayerSpec, query: HeadSteps, key: HeadSteps) -> Attention:
        spec = self.spec
        plain = Attention(
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            scale=settings.scale,
            rope=self.ropes[settings.rotary],
            window=settings.window,
            soft_cap=spec.attention_cap,
            query=query,
            key=key,
        )
        return self.weights.attention(layer + self.names.attention, spec.attention_class, plain)

    def qkv(self, layer: str) -> Linear:
        spec = self.spec
        sizes = [heads * spec.head_size for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        return self._counted(self._projections(layer, self.names.qkv, sizes, spec.width, spec.qkv_bias), "qkv")

    def out(self, layer: str) -> Linear:
        spec, inputs = self.spec, self.spec.heads * self.spec.head_size
        return self._counted(self._projections(layer, [self.names.out], [spec.width], inputs, spec.out_bias), "out")

    def up(self, layer: str, scale: Tensor | None = None) -> Linear:
        """`scale` has a factor for each output of a way up that is stored as one module."""
        spec = self.spec
        parts = self._projections(
            layer, self.names.up, up_sizes(spec.mlp_width, spec.activation), spec.width, spec.mlp_bias
        )
        return self._counted(parts if scale is None else [replace(parts[0], output_scale=scale)], "up")

    def down(self, layer: str) -> Linear:
        spec = self.spec
        parts = self._projections(layer, [self.names.down], [spec.width], spec.mlp_width, spec.mlp_bias)
        return self._counted(parts, "down")

    def mixture(self, layer: str, mixture: Mixture) -> tuple[Linear, Experts]:
        """The router and its experts. transformers 5 and llm-compressor may save Mixtral's under the usual names."""
        usual = Mixture(mixture.experts, mixture.width, mixture.routing)
        module = layer + (usual if self.weights.has(layer + usual.module) else mixture).module
        if self.weights.has(f"{module}.experts.down_proj"):
            raise NotNative(f"the experts of {module} are stored stacked, which the native decoder does not read")
        names = usual if self.weights.has(f"{module}.experts.0.{usual.down}") else mixture
        width, sizes = self.spec.width, up_sizes(mixture.width, mixture.routing.activation)

        def one_by_one() -> Iterator[Expert]:
            for index in range(mixture.experts):
                expert = f"{module}.experts.{index}."
                up = self._projections(expert, names.up, sizes, width, bias=False)
                yield up, self.weights.projection(expert + names.down, width, mixture.width)

        router = self._counted([self.weights.projection(f"{module}.gate", mixture.experts, width)], "router")
        experts = self.pack_experts(one_by_one(), mixture)
        self.nbytes += experts.nbytes
        return router, experts

    def pack(self, parts: Sequence[Projection], role: Role) -> Linear:
        """Tensor parallelism overrides this and `pack_experts`, to keep only a share of each matrix."""
        return self.ops.pack(parts)

    def pack_experts(self, experts: Iterator[Expert], mixture: Mixture) -> Experts:
        return self.ops.pack_experts(experts, mixture.routing)

    def _counted(self, parts: Sequence[Projection], role: Role) -> Linear:
        packed = self.pack(parts, role)
        self.nbytes += packed.nbytes
        return packed

    def _projections(
        self, parent: str, names: Sequence[str], sizes: Sequence[int], inputs: int, bias: bool
    ) -> list[Projection]:
        return [
            self.weights.projection(parent + name, outputs, inputs, bias=bias, transposed=self.spec.transposed)
            for name, outputs in zip(names, sizes if len(names) > 1 else [sum(sizes)], strict=True)
        ]


def up_sizes(width: int, activation: Activation) -> list[int]:
    return [width, width] if activation.gate else [width]
