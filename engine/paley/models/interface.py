"""What the engine needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from paley_kernels.operands import Attention, Cache, Step


class Model(ABC):
    implementation: str  # "native" or "transformers"
    vocab_size: int  # the width of the logits
    sampled_vocab_size: int  # ids from here up are padding, and are never sampled
    max_length: int  # the most positions it can run as loaded
    weight_bytes: int
    cache_specs: Sequence[Attention]  # what its mixers keep: pages, or a window of pages if one has a `window`
    cache_copies: int = 1  # how many ranks take such caches out of one memory
    recordable: bool = True  # it calls nothing but the back end's operations: see Backend.record
    paged: bool = True  # False: it keeps a state of its own for each slot, which a row at position 0 starts afresh
    state_bytes: int = 0  # what a token takes in that state
    lifelines: Sequence[int] = ()  # descriptors that become readable when a process that it needs is lost

    @abstractmethod
    def forward(self, step: Step, caches: Sequence[Cache]) -> Tensor:
        """Hidden states, [rows, width]. There is a cache for each of `cache_specs`, in their order."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocab_size], for any selection of the rows of `forward`."""

    def release(self, slot: int) -> None:  # noqa: B027 (only a model that is not paged has anything to drop)
        """The sequence in `slot` has left."""

    def check(self) -> None:  # noqa: B027
        """Raise if a process that it needs is lost."""

    def close(self) -> None:  # noqa: B027
        """End those processes."""
