"""The scheduler of an encoder, whose inputs cannot be cut into chunks."""

from paley.scheduling.scheduler import S, Scheduler
from paley.scheduling.sequence import Chunk


class WholeScheduler(Scheduler[S]):
    """Each sequence ends in the step that admits it. One that is longer than the budget has a step to itself."""

    def plan(self) -> list[Chunk[S]]:
        chunks: list[Chunk[S]] = []
        budget = self.budget
        while (first := self._queue.first()) and (first.length <= budget or not chunks) and self._admit():
            chunks.append(self._advance(first, self._make_room(first, first.length)))
            budget -= first.length
        return chunks
