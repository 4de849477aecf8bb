"""All that the engine keeps for one request."""

import time
from dataclasses import dataclass, field

from torch import Tensor

from paley.messages import Logprob
from paley.sampling.sampler import Sampling
from paley.scheduling.sequence import Sequence


@dataclass(slots=True)
class DraftRecord:
    """How a request's drafts have fared, and what its drafter keeps for it."""

    length: int = 2  # of the next draft
    pause: int = 0  # steps until the next try
    misses: int = 0  # in a row
    forced: bool = False  # whether its last draft was what its grammar forces
    text: str = ""  # its tokens as characters, for `str.rfind`
    mirror: "RequestState | None" = None  # its state in the draft model
    certain: int = 0  # how many of the mirror's tokens are not guesses
    kinds: list[int] = field(default_factory=list)  # of those that are: see `Odds`
    hidden: dict[int, Tensor] = field(default_factory=dict)  # the served model's, by position, from its last step


@dataclass(eq=False, slots=True, kw_only=True)
class RequestState(Sequence):
    sampling: Sampling
    submitted: float = field(default_factory=time.monotonic)
    queued_seconds: float | None = None
    prompt_logprobs: list[Logprob] | None = field(default=None, repr=False)  # gathered until the first output
    drafts: DraftRecord = field(default_factory=DraftRecord)
