"""A request as the scheduler sees it, and its part in one step.

A sequence knows its tokens and how many of them are computed. A prompt chunk, a decode, a cache hit and a resumed
request are then all the same thing: compute the next few.
"""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from paley.messages import Image

NO_STATE = -1  # read, it is zeros; written, it is nothing


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int]  # the prompt, then the output
    limit: int  # it ends at this many tokens
    rank: tuple[int, int]  # priority and arrival: the lowest is admitted first
    salt: str | None = None
    group: int | None = None  # the sequences of one call share the engine fairly with other calls
    adapter: int = 0  # the number of its LoRA adapter; 0 is the base model
    first_turn: int = 0  # the tokens of a chat's first message, which other chats are likely to share
    images: tuple[Image, ...] = ()
    unscored: range = range(0)  # positions whose logits have yet to score the prompt, so the cache may not skip them
    computed: int = 0  # counts the steps that are planned, finished or not
    in_flight: int = 0  # tokens being sampled, which `tokens` does not have yet
    paused: bool = False  # it keeps its place, and takes no part in steps
    ended: bool = False
    slot: int = -1  # its row of the page table while it runs
    cached_tokens: int | None = None  # found in the prefix cache on first admission

    # The rest is the cache manager's. A border is the place after a number of pages, and is named by that number.
    pages: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # of its full pages
    published: int = 0  # pages
    landmarks: frozenset[int] = frozenset()  # the borders at which a later prompt is likely to part from this one
    last_border: int = 0  # of its prompt
    window_pages: list[int] = field(default_factory=list)  # like `pages`, for layers with a window
    window_start: int = 0  # those before this one are no longer its own
    state: int = NO_STATE  # the recurrent state as of `computed`: its working one, or a snapshot that it holds
    working_state: int = NO_STATE

    @property
    def length(self) -> int:
        return len(self.tokens) + self.in_flight

    def hash_at(self, border: int, page_size: int) -> bytes:
        """Stands for all its tokens and images before a border. A collision would be wrong text."""
        hashes = self.hashes
        for page in range(len(hashes), border):
            parent = hashes[-1] if hashes else hashlib.sha256(ascii((self.salt, self.adapter)).encode()).digest()
            start, stop = page * page_size, (page + 1) * page_size
            images = b"".join(image.digest for image in self.images if image.start < stop and start < image.stop)
            hashes.append(hashlib.sha256(parent + array("i", self.tokens[start:stop]).tobytes() + images).digest())
        return hashes[border - 1]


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
    state_read: int = NO_STATE
    state_writes: dict[int, int] = field(default_factory=dict)  # where the state after so many tokens goes

    @property
    def end(self) -> int:
        return self.start + self.count
