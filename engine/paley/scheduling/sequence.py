"""A request as the scheduler sees it, and its part in one step.

A sequence knows its tokens and how many of them are computed. A prompt chunk, a decode, a cache hit and a resumed
request are then all the same thing: compute the next few.
"""

from dataclasses import dataclass, field
from typing import Generic, TypeVar


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int]  # the prompt, then the output
    limit: int  # it ends at this many tokens
    rank: tuple[int, int]  # priority and arrival: the lowest is admitted first
    salt: str | None = None
    unscored: range = range(0)  # positions whose logits have yet to score the prompt, so the cache may not skip them
    computed: int = 0  # counts the steps that are planned, finished or not
    in_flight: int = 0  # tokens being sampled, which `tokens` does not have yet
    slot: int = -1  # its row of the page table while it runs
    pages: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # of its full pages
    published: int = 0
    cached_tokens: int | None = None  # found in the prefix cache on first admission
    ended: bool = False

    @property
    def length(self) -> int:
        return len(self.tokens) + self.in_flight


S = TypeVar("S", bound=Sequence, covariant=True)


@dataclass(slots=True)
class Chunk(Generic[S]):
    """A sequence's part in one step: `count` tokens from `start`, then guesses at those that follow."""

    sequence: S
    start: int
    count: int
    samples: bool
    scores: range = range(0)  # positions whose logits score the next token of the prompt
    draft: list[int] = field(default_factory=list)
