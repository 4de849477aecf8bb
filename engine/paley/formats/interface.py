"""What a model needs of a checkpoint. It asks by module name and never learns the format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from paley_kernels.backend import Linear
from paley_kernels.operands import Attention
from paley_kernels.weights import Projection


@dataclass(frozen=True)
class Vocabulary:
    embedding: Linear
    head: Linear  # the same object as `embedding` where one copy serves both


class Weights(ABC):
    """Each method raises `LoadError`, with the name, if a tensor is missing or has another shape."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether the checkpoint has this tensor, or any tensor under this module."""

    @abstractmethod
    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A tensor that is never quantized, such as a norm's weight: float32, contiguous, on the back end's device."""

    @abstractmethod
    def projection(
        self, module: str, outputs: int, inputs: int, *, bias: bool = False, transposed: bool = False
    ) -> Projection:
        """A linear module, with its transforms and roundings. GPT-2's `Conv1D` is stored `transposed`."""

    @abstractmethod
    def table(self, module: str, rows: int, width: int) -> Linear:
        """An embedding module, packed for `Backend.embed`."""

    @abstractmethod
    def vocabulary(
        self,
        embedding: str,
        head: str,
        size: int,
        width: int,
        *,
        tied: bool,
        bias: bool = False,
        logit_scale: Tensor | None = None,
    ) -> Vocabulary:
        """The token embedding and the output head, packed."""

    @abstractmethod
    def attention(self, module: str, class_name: str, layer: Attention) -> Attention:
        """`layer` with the rotations and roundings that the checkpoint puts on queries, keys and values."""

    @abstractmethod
    def ignore(self, name: str) -> None:
        """Account for a tensor or a whole module that, if stored, has no effect, such as a saved RoPE table."""

    @abstractmethod
    def unread(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each stored tensor that has not been asked for yet."""

    @abstractmethod
    def finish(self) -> None:
        """Raise `LoadError` if a stored tensor was never asked for."""
