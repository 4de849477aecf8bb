"""Speculative decoding: guess the next tokens, and check them all in one step.

Each position is sampled just as it would be with no guesses, from its own random number, and a guess counts only
if it equals that sample. So guesses change the speed and never the text. Where a penalty or a grammar edits the
logits, the positions are sampled one after another, each once the token before it is accepted.
"""

from operator import eq

from paley.execution.state import RequestState
from paley.scheduling.scheduler import Scheduler
from paley.scheduling.sequence import Chunk
from paley.speculation.config import SpeculativeConfig
from paley.speculation.drafters import Drafter

# Guesses pay while a step waits for memory. Past this many rows it waits for arithmetic instead.
CHEAP_ROWS = {"cpu": 12, "cuda": 64}
# A forced token's row is never wasted, so it needs only to keep the other streams from waiting long.
FORCED_ROWS = 64
MOST_FORCED = 16
LONGEST_PAUSE = 32


class Speculator:
    """Guesses further while guesses are right, and less often while they are wrong."""

    def __init__(self, config: SpeculativeConfig, drafter: Drafter, scheduler: Scheduler, device: str) -> None:
        self.drafter = drafter
        self.drafts = self.drafted_tokens = self.accepted_tokens = 0
        self._config = config
        self._scheduler = scheduler
        self._cheap_rows = min(max(CHEAP_ROWS[device], config.num_speculative_tokens + 1), scheduler.budget)

    def propose(self, chunks: list[Chunk[RequestState]], *, overlapped: bool = False) -> None:
        """An `overlapped` step follows tokens that the host has not seen, so it has no guesses."""
        if not overlapped:
            self._add_forced(chunks)
        share = self._share(chunks)
        wanted = []
        for chunk in filter(_may_guess, chunks) if share else ():
            record = chunk.sequence.drafts
            if record.pause:
                record.pause -= 1
            elif not overlapped:
                wanted.append((chunk, share if self.drafter.paces_itself else min(share, record.length)))
        self.drafter.propose(wanted, self._scheduler)

    def needs_tokens(self, chunks: list[Chunk[RequestState]]) -> bool:
        """Whether to wait for this step before planning the next: it has guesses, or the next is likely to."""
        if any(chunk.draft for chunk in chunks):
            return True
        sequences = (chunk.sequence for chunk in chunks if _may_guess(chunk))
        return self._share(chunks) > 0 and any(
            len(_forced(sequence)) > 1 or (not sequence.drafts.pause and self.drafter.would_guess(sequence))
            for sequence in sequences
        )

    def observe(self, chunk: Chunk[RequestState], tokens: list[int]) -> None:
        record, guessed = chunk.sequence.drafts, len(chunk.draft)
        right = sum(map(eq, chunk.draft, tokens))
        self.drafts += 1
        self.drafted_tokens += guessed
        self.accepted_tokens += right
        if not record.forced and not self.drafter.paces_itself:
            record.length = 2 * guessed + 1 if right == guessed else max(right + 1, guessed // 2)
            record.misses = 0 if right else record.misses + 1
            record.pause = min(2**record.misses // 4, LONGEST_PAUSE)

    def _add_forced(self, chunks: list[Chunk[RequestState]]) -> None:
        """They are checked like any guess, which also gives their log-probabilities."""
        spare = self._spare(chunks, min(FORCED_ROWS, self._scheduler.budget))
        for chunk in filter(_may_guess, chunks):
            if spare and (forced := _forced(chunk.sequence)):
                count = self._scheduler.reserve_draft(chunk.sequence, min(len(forced), spare, MOST_FORCED))
                self._scheduler.add_draft(chunk, forced[:count])
                spare -= count
            chunk.sequence.drafts.forced = bool(chunk.draft)

    def _share(self, chunks: list[Chunk[RequestState]]) -> int:
        """How many guesses each chunk may carry."""
        return min(self._spare(chunks, self._cheap_rows) // len(chunks), self._config.num_speculative_tokens)

    def _spare(self, chunks: list[Chunk[RequestState]], rows: int) -> int:
        if len(chunks) > (self._config.disable_by_batch_size or len(chunks)):
            return 0
        return max(rows - sum(chunk.count + len(chunk.draft) for chunk in chunks), 0)


def _may_guess(chunk: Chunk[RequestState]) -> bool:
    constraint = chunk.sequence.sampling.constraint
    return chunk.samples and not chunk.draft and not chunk.sequence.ended and not (constraint and constraint.slow)


def _forced(sequence: RequestState) -> list[int]:
    constraint = sequence.sampling.constraint
    return constraint.forced() if constraint else []
