"""Guessing with a smaller model, whose cache uses the same page numbers as the served one's."""

import math
from dataclasses import dataclass, replace
from operator import eq
from time import perf_counter

from paley.execution.runner import Result, Runner
from paley.execution.state import DraftRecord, RequestState
from paley.params import GREEDY_BELOW
from paley.scheduling.scheduler import Scheduler
from paley.scheduling.sequence import Chunk
from paley.speculation.drafters import Drafter, Wanted
from paley.speculation.payoff import Ledger, Odds
from paley_kernels.arithmetic import ceil_div

CATCH_UP_ROWS = 64  # it reads prompts this much at a step, so that other streams do not wait for it
LIKELY = 0.5  # such a guess is checked at any price, or a price that was measured too high would never be corrected
MARGIN = 1.3  # the time that a guess takes would otherwise go to a step that guesses too, and yields about this much


@dataclass(slots=True)
class _Draft:
    chunk: Chunk[RequestState]
    mirror: RequestState
    most: int
    chance: float = 1.0  # that all its guesses are right
    worth_checking: int = 0  # of its guesses


class DraftModel(Drafter):
    """Goes on guessing, for all requests at once, while the next guess is likely to save more than it costs."""

    runner: Runner
    paces_itself = True

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        self.runner = runner
        self._vocab_size = vocab_size
        self._odds = Odds()
        self._ledger = Ledger()
        self._holds: dict[int, bytes] = {}  # the hash of what its own cache has in a page
        self._drafting: list[float] = []  # the seconds of its steps for the served model's current one
        self._proposed = 0.0

    def propose(self, wanted: Wanted, scheduler: Scheduler) -> None:
        self._drafting = []
        drafts = [
            _Draft(chunk, self._mirror(chunk.sequence), count)
            for chunk, most in (wanted if self._ledger.allows else ())
            if len(chunk.sequence.tokens) + most <= self.runner.model.max_length
            and (count := scheduler.reserve_draft(chunk.sequence, most))
        ]
        # In tokens, of which a plain step yields one for each request.
        row_price, step_price = (share * len(drafts) * MARGIN for share in (self._ledger.row, self._ledger.draft))
        going = drafts
        while going:
            price = row_price + step_price / len(going)
            results = zip(going, self._step([draft.mirror for draft in going]), strict=False)
            going = [draft for draft, result in results if self._take(draft, result, row_price, price)]
        for draft in drafts:
            count = scheduler.reserve_draft(draft.chunk.sequence, draft.worth_checking)  # others have taken states
            scheduler.add_draft(draft.chunk, draft.mirror.tokens[draft.chunk.end :][:count])
        self._proposed = perf_counter()

    def settle(self, chunks: list[Chunk[RequestState]]) -> None:
        guessed = [chunk for chunk in chunks if not chunk.sequence.drafts.forced]
        guesses = sum(len(chunk.draft) for chunk in guessed)
        right = sum(sum(map(eq, chunk.draft, chunk.sequence.tokens[chunk.end :])) for chunk in guessed)
        self._ledger.enter(
            sum(chunk.count for chunk in chunks),
            perf_counter() - self._proposed,
            forced=sum(len(chunk.draft) for chunk in chunks) - guesses,
            guesses=guesses,
            steps_saved=right / len(chunks),
            drafting=self._drafting,
        )

    def _mirror(self, sequence: RequestState) -> RequestState:
        """The sequence as the draft model has it, with what was computed of its last guesses as far as they held."""
        record = sequence.drafts
        mirror = record.mirror
        if mirror is None or mirror.pages is not sequence.pages:  # new, or preempted since
            sampling = sequence.sampling.guessing
            mirror = replace(sequence, tokens=[], computed=0, published=0, sampling=sampling, drafts=DraftRecord())
            record.mirror, record.certain, record.kinds = mirror, 0, []
        kept = record.certain
        for kind, guess, token in zip(record.kinds, mirror.tokens[kept:], sequence.tokens[kept:], strict=False):
            self._odds.learn(kind, guess == token)
            if guess != token:
                break
            kept += 1
        mirror.tokens[kept:] = sequence.tokens[kept:]
        record.certain, record.kinds = len(sequence.tokens), []
        mirror.computed = min(mirror.computed, kept, record.certain - 1)
        self._share_pages(mirror)
        return mirror

    def _share_pages(self, mirror: RequestState) -> None:
        """Notes the pages that it has filled, and skips those that others have, as in a chat's earlier turns."""
        size = self.runner.capacity.page_size
        while (end := (mirror.published + 1) * size) < len(mirror.tokens):
            page, page_hash = mirror.pages[mirror.published], mirror.hash_at(mirror.published + 1, size)
            if mirror.computed < end and self._holds.get(page) != page_hash:
                break
            self._holds[page] = page_hash
            mirror.published += 1
            mirror.computed = max(mirror.computed, end)

    def _step(self, mirrors: list[RequestState]) -> list[Result]:
        """For as many of the mirrors as have room, in order."""
        started, chunks = perf_counter(), []
        size, room = self.runner.capacity.page_size, min(self.runner.capacity.max_rows, CATCH_UP_ROWS)
        for mirror in mirrors:
            if not (take := min(len(mirror.tokens) - mirror.computed, room)):
                break
            chunks.append(Chunk(mirror, mirror.computed, take, samples=mirror.computed + take == len(mirror.tokens)))
            for page in mirror.pages[mirror.computed // size : ceil_div(mirror.computed + take, size)]:
                self._holds.pop(page, None)
            mirror.computed += take
            room -= take
        results = list(self.runner.launch(chunks).collect())
        self._drafting.append(perf_counter() - started)
        return results

    def _take(self, draft: _Draft, result: Result, row_price: float, price: float) -> bool:
        """Notes a guess, and says whether to make another."""
        mirror, record = draft.mirror, draft.chunk.sequence.drafts
        if not result.tokens or not 0 <= result.tokens[0] < self._vocab_size:
            return False
        greedy = mirror.sampling.params.temperature < GREEDY_BELOW
        kind = Odds.kind(math.exp(result.logprobs[0].value), greedy=greedy)
        mirror.tokens += result.tokens
        record.kinds.append(kind)
        draft.chance *= self._odds.of(kind)
        draft.worth_checking += draft.chance > min(row_price, LIKELY)
        return len(record.kinds) < draft.most and draft.chance * self._odds.usual > price
