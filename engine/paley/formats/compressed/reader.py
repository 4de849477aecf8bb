"""Gives each module what the config's patterns assign to it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import torch

from paley.checkpoint.store import FLOATS, Store
from paley.errors import LoadError
from paley.formats.base import Format, Loaded, Module
from paley.formats.compressed.config import Config, Numbers, Scheme, matches
from paley.formats.compressed.matrices import FP8, MatrixReader, positive_values
from paley.formats.compressed.rotations import Rotations
from paley.formats.compressed.spellings import by_root
from paley_kernels.operands import Attention, Rounding


class CompressedTensors(Format):
    names = ("compressed_tensors", "compressed-tensors")

    def __init__(self, store: Store, device: torch.device, raw: Mapping[str, Any], linear_routers: bool) -> None:
        super().__init__(store, device)
        self.config = Config(raw)
        self.quantized = any(scheme.weights for scheme in self.config.schemes.values())
        self.rotations = Rotations(self.config.transforms, store, device)
        self.linear_routers = linear_routers  # whether the writer's routers were of the class Linear

    @classmethod
    def open(cls, store: Store, device: torch.device, settings: Mapping[str, Any], config: Mapping[str, Any]) -> Self:
        # From release 5 on, transformers gives these routers a class of their own, which `Linear` does not match.
        recent = not str(config.get("transformers_version", "4.")).startswith("4.")
        return cls(store, device, settings, not (recent and config.get("model_type") in ("mixtral", "qwen3_moe")))

    def matrix(self, module: Module) -> Loaded:
        numbers = self.scheme(module).weights
        if numbers is None:
            return super().matrix(module)
        return MatrixReader(self.store, module, numbers, self.config.version).read()

    def scheme(self, module: Module) -> Scheme:
        # A router is often in no `ignore` list, and unquantized all the same, because it was no Linear to the writer.
        if module.is_router and not self._has_scales(module):
            return Scheme()
        quantized = self._has_scales(module) if self.store.entries else None  # dummy weights have no tensors
        return self.config.scheme(module.name, self._class_name(module), quantized)

    def with_steps(self, loaded: Loaded) -> Loaded:
        module = loaded.module
        name, class_name, scheme = module.name, self._class_name(module), self.scheme(module)
        outputs = module.inputs if module.role == "embedding" else module.outputs
        return replace(
            loaded,
            input_rotation=self.rotations.at(name, class_name, "input", module.inputs),
            input_rounding=self._rounding(scheme.inputs, f"{name}.input", module.inputs),
            output_rounding=self._rounding(scheme.outputs, f"{name}.output", outputs),
            output_rotation=self.rotations.at(name, class_name, "output", outputs),
        )

    def attention(self, module: str, class_name: str, layer: Attention) -> Attention:
        def rounding(numbers: Numbers | None, letter: str, heads: int) -> Rounding | None:
            earliest = f"{module}.{letter}_proj.output"
            moved = f"{earliest}_scale" in self.store and f"{module}.{letter}_scale" not in self.store
            return self._rounding(numbers, earliest if moved else f"{module}.{letter}", layer.head_size, heads)

        queries = self._attention_numbers(module, class_name)
        cache = queries or self.config.cache
        return replace(
            layer,
            query=replace(
                layer.query,
                rotation=self.rotations.at(module, class_name, "q_attn", layer.head_size),
                rounding=rounding(queries, "q", layer.heads),
            ),
            key=replace(
                layer.key,
                rotation=self.rotations.at(module, class_name, "k_cache", layer.head_size),
                rounding=rounding(cache, "k", layer.kv_heads),
            ),
            value_rounding=rounding(cache, "v", layer.kv_heads),
        )

    def finish(self) -> None:
        self.rotations.finish()
        super().finish()

    def calibrated_scales(self, name: str, count: int) -> tuple[float, ...]:
        return positive_values(self.store, name, count)

    def calibrated_zeros(self, name: str, count: int, symmetric: bool) -> tuple[float, ...]:
        if symmetric and name not in self.store:
            return ()
        zeros = self.store.take_finite(name, None, (torch.int8, torch.int32, FP8, *FLOATS)).float().flatten()
        if len(zeros) != count:
            raise LoadError(f"the tensor {name} holds {len(zeros)} values, but the config calls for {count}")
        return tuple(zeros.tolist()) if zeros.any() else ()

    def _has_scales(self, module: Module) -> bool:
        return any(f"{module.name}.weight_{part}" in self.store for part in ("scale", "packed"))

    def _class_name(self, module: Module) -> str:
        if module.role == "embedding":
            return "Embedding"
        if self._has_scales(module):
            return "Linear"
        if module.role == "transposed":
            return "Conv1D"
        return "Router" if module.is_router and not self.linear_routers else "Linear"

    def _attention_numbers(self, module: str, class_name: str) -> Numbers | None:
        """A pattern aims at the attention itself only if it matches neither the layer above nor a projection below."""
        target = self.config.target(module, class_name)
        around = [*by_root(module.rpartition(".")[0]), *by_root(f"{module}.q_proj")]
        if target is None or any(matches([target], name, None) for name in around):
            return None
        scheme = self.config.schemes[target]
        if scheme.weights or scheme.outputs:
            raise LoadError(f"the target {target} quantizes weights or outputs of {module}, which is not supported")
        return scheme.inputs

    def _rounding(self, numbers: Numbers | None, prefix: str, width: int, heads: int | None = None) -> Rounding | None:
        if numbers is None:
            return None

        def refusal(what: str) -> LoadError:
            return LoadError(f"{numbers.setting} asks for {what}, which is not supported")

        if numbers.type == "float" and numbers.bits == 6:
            raise refusal("FP6 activations")
        grid: Literal["int", "fp8", "fp4"] = "int" if numbers.type == "int" else "fp8" if numbers.bits == 8 else "fp4"
        if not numbers.dynamic:
            if numbers.strategy not in (("tensor", "attn_head") if heads else ("tensor",)):
                raise refusal(f"static scales by {numbers.strategy}")
            count = heads if heads and numbers.strategy == "attn_head" else 1
            scales = self.calibrated_scales(f"{prefix}_scale", count)
            zeros = self.calibrated_zeros(f"{prefix}_zero_point", count, numbers.symmetric)
            return Rounding(grid, numbers.bits, "static", scales=scales, zeros=zeros)
        if numbers.strategy not in ("token", "group", "tensor_group"):
            raise refusal(f"dynamic scales by {numbers.strategy} (a request's answer would depend on its batch)")
        if numbers.group and width % numbers.group:
            raise refusal(f"groups of {numbers.group} in the {width} values of {prefix}")
        if grid != "int" and not numbers.symmetric:
            raise refusal("asymmetric floating-point activations")
        if grid != "int" and numbers.strategy == "tensor_group" and numbers.scale_dtype in (None, "float8_e4m3fn"):
            (scale,) = self.calibrated_scales(f"{prefix}_global_scale", 1) if numbers.dynamic == "local" else (1.0,)
            return Rounding(grid, numbers.bits, "nvfp4", numbers.group, global_scale=scale)
        if grid != "int" and numbers.scale_dtype == "uint8" and numbers.group == 32:
            return Rounding(grid, numbers.bits, "mx", numbers.group)
        if numbers.strategy == "tensor_group" or numbers.scale_dtype not in (None, "float32"):
            raise refusal(f"{numbers.name} activations by {numbers.strategy} with scale_dtype {numbers.scale_dtype}")
        return Rounding(grid, numbers.bits, "dynamic", numbers.group, numbers.symmetric)
