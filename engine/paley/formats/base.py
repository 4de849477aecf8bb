"""What every format does, and all that a float checkpoint needs."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from paley.checkpoint.store import FLOATS, Store, dtype_name
from paley.formats.noise import Noise
from paley.formats.settings import Settings
from paley_kernels.operands import Attention
from paley_kernels.weights import Projection

ROUTER_NAME = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.layer|\.proj)?$")


@dataclass(frozen=True)
class Module:
    """A module with a matrix, as a model asks for it. An embedding's `outputs` are its rows.

    "transposed" is GPT-2's Conv1D. Only its float weight is stored so: the quantized formats know only Linear modules.
    "stacked" is an expert out of a plain stack. That was no module to the writer, so no scheme or transform applies.
    """

    name: str
    outputs: int
    inputs: int
    role: Literal["linear", "transposed", "stacked", "head", "embedding"] = "linear"

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    @property
    def is_router(self) -> bool:
        return ROUTER_NAME.search(self.name) is not None

    @property
    def worth_quantizing(self) -> bool:
        """Embeddings and heads lose the most by it, and a router's rounding error sends tokens to other experts."""
        return self.role in ("linear", "transposed", "stacked") and not self.is_router


@dataclass(frozen=True, eq=False, kw_only=True)
class Loaded(Projection):
    """A projection that knows where it came from."""

    module: Module
    format: str
    expanded_because: str | None = None  # why a quantized matrix is held as floats
    shared_with: Module | None = None  # the head that is this same embedding


class Format:
    """Reads float weights. The quantized formats extend it."""

    names: tuple[str, ...] = ()  # the values of --quantization that describe the checkpoint
    quantized = False

    def __init__(self, store: Store, device: torch.device) -> None:
        self.store = store
        self.device = device
        self.settings = Settings({})
        self.model_config: Mapping[str, Any] = {}

    @classmethod
    def open(cls, store: Store, device: torch.device, settings: Mapping[str, Any], config: Mapping[str, Any]) -> Self:
        """`settings` is the `quantization_config` of `config`."""
        source = cls(store, device)
        source.settings = Settings(settings)
        source.model_config = config
        source.configure()
        return source

    def configure(self) -> None:
        """Read the settings, and refuse those that are not implemented."""

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.store.take_finite(name, shape, (*FLOATS, torch.int32, torch.int64, torch.bool))

    def matrix(self, module: Module) -> Loaded:
        """The module's weight, and the order of its columns."""
        transposed = module.role == "transposed"
        weight = self.store.take_finite(f"{module.name}.weight", module.shape[::-1] if transposed else module.shape)
        name = dtype_name(weight.dtype)
        weight = weight.float() if weight.dtype == torch.float64 else weight
        return Loaded(weight.T.contiguous() if transposed else weight, module=module, format=name)

    def imitate(self, module: Module, noise: Noise) -> Loaded | None:
        """Random weights in the form that the settings give this module, or None if they leave it as floats."""
        return None

    def with_steps(self, loaded: Loaded) -> Loaded:
        """Add the rotations and roundings that surround the product."""
        return loaded

    def attention(self, module: str, class_name: str, layer: Attention) -> Attention:
        return layer

    def finish(self) -> None:
        self.store.finish()


class Quantized(Format, ABC):
    """Each module's own tensors decide whether it is quantized, since a config's list of exceptions can be short."""

    quantized = True
    marks: tuple[str, ...]  # tensors that only a quantized module has

    def matrix(self, module: Module) -> Loaded:
        if any(f"{module.name}.{mark}" in self.store for mark in self.marks):
            return self.read(module)
        return super().matrix(module)

    @abstractmethod
    def read(self, module: Module) -> Loaded:
        """A quantized module's weight."""
