"""Loads a model as the engine would, and notes each matrix on its way to the kernels."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial

import torch

from paley.checkpoint import Checkpoint
from paley.checkpoint.store import dtype_name
from paley.formats.base import Loaded, Module
from paley.formats.summary import matrix_steps
from paley.models import choose_spec, load_as
from paley.models.interface import Model
from paley.options import EngineOptions
from paley_kernels.backend import Backend, Linear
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
    peak: float


@torch.inference_mode()
def survey(checkpoint: Checkpoint, ops: Backend, options: EngineOptions) -> tuple[Model, list[Layer]]:
    """A native model's weights are dropped as they are packed, so it need not fit in memory, and cannot be run."""
    layers: list[Layer] = []
    spec = choose_spec(checkpoint, options)

    def noting(parts: Sequence[Projection]) -> Linear:
        sizes = [ops.pack([part]).nbytes for part in parts]
        layers.extend(
            _layer(part, size, ops) for part, size in zip(parts, sizes, strict=True) if isinstance(part, Loaded)
        )
        if spec is None:  # the fallback tests itself as it loads
            return ops.pack(parts)
        return Linear(parts[0].inputs, sum(part.outputs for part in parts), sum(sizes), ())

    watched = copy(ops)
    vars(watched).update(pack=noting, pack_experts=partial(Backend.pack_experts, watched))
    return load_as(spec, checkpoint, watched, options), layers


def _layer(part: Loaded, nbytes: int, ops: Backend) -> Layer:
    weight = part.weight
    form = f"{weight.kind} codes" if isinstance(weight, Codes) else f"dense {dtype_name(weight.dtype)}"
    steps = matrix_steps(part)
    quantized = isinstance(weight, Codes) or part.expanded_because is not None
    kernel = f"{ops.name}: {form}"
    return Layer(
        part.module,
        part.format,
        kernel,
        nbytes,
        steps,
        quantized,
        part.expanded_because,
        part.shared_with,
        peak_of(part),
    )


def peak_of(part: Projection) -> float:
    """The size of a float matrix's largest weight."""
    return max(abs(float(end)) for end in part.weight.aminmax()) if isinstance(part.weight, torch.Tensor) else 0.0
