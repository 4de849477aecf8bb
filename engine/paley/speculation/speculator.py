"""Speculative decoding: guess the next tokens, and check them all in one step.

Each position is sampled just as it would be with no guesses, from its own random number, and a guess counts only
if it equals that sample. So guesses change the speed and never the text.
"""

from paley.execution.state import RequestState
from paley.scheduling.scheduler import Scheduler
from paley.scheduling.sequence import Chunk
from paley.speculation.config import SpeculativeConfig
from paley.speculation.drafters import Drafter

# Guesses pay while a step waits for memory. Past this many rows it waits for arithmetic instead.
CHEAP_ROWS = {"cpu": 12, "cuda": 64}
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
        share = self._share(chunks)
        for chunk in filter(_may_guess, chunks) if share else ():
            sequence, record = chunk.sequence, chunk.sequence.drafts
            if record.pause:
                record.pause -= 1
            elif not overlapped and (count := self._scheduler.reserve_draft(sequence, min(share, record.length))):
                self._scheduler.add_draft(chunk, self.drafter.draft(sequence, count))

    def needs_tokens(self, chunks: list[Chunk[RequestState]]) -> bool:
        """Whether to wait for this step before planning the next: it has guesses, or the next is likely to."""
        if any(chunk.draft for chunk in chunks):
            return True
        sequences = (chunk.sequence for chunk in chunks if _may_guess(chunk) and not chunk.sequence.drafts.pause)
        return self._share(chunks) > 0 and any(self.drafter.draft(sequence, 1) for sequence in sequences)

    def observe(self, chunk: Chunk[RequestState], right: int) -> None:
        record, guessed = chunk.sequence.drafts, len(chunk.draft)
        self.drafts += 1
        self.drafted_tokens += guessed
        self.accepted_tokens += right
        record.length = 2 * guessed + 1 if right == guessed else max(right + 1, guessed // 2)
        record.misses = 0 if right else record.misses + 1
        record.pause = min(2**record.misses // 4, LONGEST_PAUSE)

    def _share(self, chunks: list[Chunk[RequestState]]) -> int:
        """How many guesses each chunk may carry."""
        if len(chunks) > (self._config.disable_by_batch_size or len(chunks)):
            return 0
        spare = max(self._cheap_rows - sum(chunk.count for chunk in chunks), 0)
        return min(spare // len(chunks), self._config.num_speculative_tokens)


def _may_guess(chunk: Chunk[RequestState]) -> bool:
    return chunk.samples and not chunk.sequence.ended and not chunk.sequence.sampling.needs_history
