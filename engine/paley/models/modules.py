"""Reads the parts that decoders are built of, by the names and sizes in a spec."""

from collections.abc import Iterator, Sequence

from paley.formats.interface import Weights
from paley.models.config import NotNative
from paley.models.spec import DecoderSpec, LayerSpec, Mixture
from paley_kernels.backend import Backend, Experts, Linear
from paley_kernels.operands import Activation, Attention, HeadSteps, Norm
from paley_kernels.weights import Projection


class Modules:
    """`layer` is always a layer's name with its final dot, such as "model.layers.0."."""

    def __init__(self, spec: DecoderSpec, weights: Weights, ops: Backend, length: int) -> None:
        self.spec, self.names, self.weights, self.ops = spec, spec.names, weights, ops
        rotaries = {layer.rotary for layer in spec.layers}
        self.ropes = {rotary: rotary.tables(length, ops.device) if rotary else None for rotary in rotaries}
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

    def qkv(self, layer: str) -> list[Projection]:
        spec = self.spec
        sizes = [heads * spec.head_size for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        return self._projections(layer, self.names.qkv, sizes, spec.width, spec.qkv_bias)

    def out(self, layer: str) -> list[Projection]:
        spec = self.spec
        return self._projections(layer, [self.names.out], [spec.width], spec.heads * spec.head_size, spec.out_bias)

    def up(self, layer: str) -> list[Projection]:
        spec = self.spec
        sizes = _up_sizes(spec.mlp_width, spec.activation)
        return self._projections(layer, self.names.up, sizes, spec.width, spec.mlp_bias)

    def down(self, layer: str) -> list[Projection]:
        spec = self.spec
        return self._projections(layer, [self.names.down], [spec.width], spec.mlp_width, spec.mlp_bias)

    def pack(self, parts: Sequence[Projection]) -> Linear:
        packed = self.ops.pack(parts)
        self.nbytes += packed.nbytes
        return packed

    def mixture(self, layer: str, mixture: Mixture) -> tuple[Linear, Experts]:
        """The router and its experts. transformers 5 and llm-compressor may save Mixtral's under the usual names."""
        usual = Mixture(mixture.experts, mixture.width, mixture.routing)
        module = layer + (usual if self.weights.has(layer + usual.module) else mixture).module
        if self.weights.has(f"{module}.experts.down_proj"):
            raise NotNative(f"the experts of {module} are stored stacked, which the native decoder does not read")
        names = usual if self.weights.has(f"{module}.experts.0.{usual.down}") else mixture
        width, sizes = self.spec.width, _up_sizes(mixture.width, mixture.routing.activation)

        def one_by_one() -> Iterator[tuple[list[Projection], Projection]]:
            for index in range(mixture.experts):
                expert = f"{module}.experts.{index}."
                up = self._projections(expert, names.up, sizes, width, bias=False)
                yield up, self.weights.projection(expert + names.down, width, mixture.width)

        router = self.pack([self.weights.projection(f"{module}.gate", mixture.experts, width)])
        experts = self.ops.pack_experts(one_by_one(), mixture.routing)
        self.nbytes += experts.nbytes
        return router, experts

    def _projections(
        self, parent: str, names: Sequence[str], sizes: Sequence[int], inputs: int, bias: bool
    ) -> list[Projection]:
        return [
            self.weights.projection(parent + name, outputs, inputs, bias=bias, transposed=self.spec.transposed)
            for name, outputs in zip(names, sizes if len(names) > 1 else [sum(sizes)], strict=True)
        ]


def _up_sizes(width: int, activation: Activation) -> list[int]:
    return [width, width] if activation.gate else [width]
