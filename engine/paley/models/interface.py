"""What the engine needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from paley.messages import Matrices
from paley_kernels.backend import Backend, Replay, unrecorded
from paley_kernels.operands import Attention, Cache, State, Step

if TYPE_CHECKING:
    from paley.models.adapters import AdapterRows
    from paley.models.vision.rows import ImageRows


class Model(ABC):
    implementation: str  # "native" or "transformers"
    vocab_size: int  # the width of the logits
    sampled_vocab_size: int  # ids from here up are padding, and are never sampled
    max_length: int  # the most positions it can run as loaded
    weight_bytes: int
    matrices: tuple[Matrices, ...] = ()  # how its weights are stored
    cache_specs: Sequence[Attention | State]  # what its mixers keep: pages, a window of pages, or a fixed state
    cache_copies: int = 1  # how many ranks take such caches out of one memory
    position_bytes: int = 0  # what a position takes in the tables of `set_context`
    recordable: bool = True  # it calls nothing but the back end's operations: see Backend.record
    paged: bool = True  # False: it keeps a state of its own for each slot, which a row at position 0 starts afresh
    state_bytes: int = 0  # what a token takes in that state
    predictor: "Predictor | None" = None  # its multi-token prediction head, if that was asked for
    images: "ImageRows | None" = None  # if it reads images
    adapters: "AdapterRows | None" = None  # if it has LoRA adapters
    lifelines: Sequence[int] = ()  # descriptors that become readable when a process that it needs is lost

    @property
    def whole_rows(self) -> int:
        """The most rows of a prompt that may have to share a step."""
        return self.images.tower.format.whole_rows if self.images else 0

    @abstractmethod
    def forward(self, step: Step, caches: Sequence[Cache | Tensor]) -> Tensor:
        """Hidden states, [rows, width]. There is a cache for each of `cache_specs`, in their order."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocab_size], for any selection of the rows of `forward`."""

    def record(self, ops: Backend, program: Callable[[int], Tensor], max_rows: int) -> Replay:
        """`Backend.record` for a program that calls `forward` once."""
        return (ops.record if self.recordable else unrecorded)(program, max_rows)

    def set_context(self, length: int) -> None:  # noqa: B027
        """Builds its tables for no more positions than these, in place of `max_length`. It voids recorded steps."""

    def release(self, slot: int) -> None:  # noqa: B027 (only a model that is not paged has anything to drop)
        """The sequence in `slot` has left."""

    def check(self) -> None:  # noqa: B027
        """Raise if a process that it needs is lost."""

    def close(self) -> None:  # noqa: B027
        """End those processes."""


class Predictor(Model):
    """Guesses the token after the next. A row joins a token with what the model made of the token before it.

    `forward` gives rows that are fit to be `previous` again, for a further guess.
    """

    width: int
    previous: Tensor  # [max rows, width], which its user sets and keeps in place: `forward` reads the first rows

    @abstractmethod
    def handover(self, hidden: Tensor) -> Tensor:
        """From rows of the model's `forward` to rows of `previous`."""
