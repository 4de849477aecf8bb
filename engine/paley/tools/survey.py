"""Loads a model as the engine would, and notes each matrix on its way to the kernels."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from paley.checkpoint.store import dtype_name
from paley.formats.base import Loaded, Module
from paley.models import load_model, native_spec
from paley.models.config import NotNative
from paley.models.interface import Model
from paley.options import EngineOptions
from paley_kernels.backend import Backend, Linear
from paley_kernels.operands import Rotation, Rounding
from paley_kernels.weights import Codes, Projection


@dataclass(frozen=True)
class Layer:
    module: Module
    format: str
    kernel: str
    nbytes: int
    steps: tuple[str, ...]
    quantized: bool
    expanded_because: str | None
    shared_with: Module | None


@torch.inference_mode()
def survey(path: Path, config: dict[str, Any], ops: Backend, options: EngineOptions) -> tuple[Model, list[Layer]]:
    """A native model's weights are dropped as they are packed, so it need not fit in memory, and cannot be run."""
    layers: list[Layer] = []
    pack, keep = ops.pack, _runs_while_loading(config, options)

    def noting(parts: Sequence[Projection]) -> Linear:
        sizes = [pack([part]).nbytes for part in parts]
        layers.extend(
            _layer(part, size, ops) for part, size in zip(parts, sizes, strict=True) if isinstance(part, Loaded)
        )
        return pack(parts) if keep else Linear(parts[0].inputs, sum(part.outputs for part in parts), sum(sizes), ())

    watched = copy(ops)
    vars(watched).update(pack=noting, pack_experts=partial(Backend.pack_experts, watched))
    return load_model(path, config, watched, options), layers


def describe(where: str, step: Rotation | Rounding | None) -> list[str]:
    if step is None:
        return []
    if isinstance(step, Rounding):
        grid = f"int{step.bits}" if step.grid == "int" else step.grid
        return [f"{where} to {grid} ({step.scaling}{f', groups of {step.group}' if step.group else ''})"]
    factors = [f"butterfly {step.butterfly}"] * (step.butterfly > 1)
    if step.dense is not None:
        factors.append(f"dense {len(step.dense)}")
    return [f"{where} rotated ({' x '.join(factors)}{', permuted' * (step.input_order is not None)})"]


def _runs_while_loading(config: dict[str, Any], options: EngineOptions) -> bool:
    """The transformers fallback tests itself."""
    if options.model_impl == "transformers" or not isinstance(config.get("model_type"), str):
        return True
    try:
        native_spec(config)
    except NotNative:
        return True
    return False


def _layer(part: Loaded, nbytes: int, ops: Backend) -> Layer:
    weight = part.weight
    form = f"{weight.kind} codes" if isinstance(weight, Codes) else f"dense {dtype_name(weight.dtype)}"
    steps = (
        *describe("input", part.input_rotation),
        *describe("input", part.input_rounding),
        *["input reordered"] * (part.input_order is not None),
        *describe("output", part.output_rounding),
        *describe("output", part.output_rotation),
    )
    quantized = isinstance(weight, Codes) or part.expanded_because is not None
    kernel = f"{ops.name}: {form}"
    return Layer(part.module, part.format, kernel, nbytes, steps, quantized, part.expanded_because, part.shared_with)
