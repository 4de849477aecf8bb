"""The scheduler and page pool under random arrivals, aborts and evictions, against a cache made of Python lists."""

import random

import pytest

from paley.scheduling.cache import CacheManager
from paley.scheduling.pages import PagePool
from paley.scheduling.scheduler import Scheduler
from paley.scheduling.sequence import Sequence

PAGE = 4


def next_token(context):
    return hash(tuple(context)) % 3


class Simulation:
    """A model whose cache holds, in each cell, all the tokens up to that position. Any wrong page shows at once."""

    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.pool = PagePool(draw.randint(10, 24), PAGE)
        self.slots, self.overlap = draw.randint(1, 6), draw.random() < 0.5
        self.scheduler = Scheduler(
            CacheManager(self.pool), slots=self.slots, budget=draw.randint(6, 30), prompt_share=draw.choice([None, 1])
        )
        self.cells, self.newest, self.in_flight = {}, {}, []
        self.live, self.prompts, self.scored, self.finished = {}, {}, {}, []

    def arrive(self):
        number, draw = len(self.prompts), self.random
        prompt = [draw.randrange(2)] * draw.randint(1, 16) + [draw.randrange(3) for _ in range(draw.randrange(8))]
        sequence = Sequence(number, list(prompt), len(prompt) + draw.randrange(16), (draw.randrange(2), number))
        if draw.random() < 0.3:
            sequence.unscored, self.scored[number] = range(len(prompt) - 1), []
        self.live[number], self.prompts[number] = sequence, prompt
        self.scheduler.add(sequence)

    def end(self, sequence):
        self.scheduler.end(self.live.pop(sequence.id))

    def launch(self):
        chunks = self.scheduler.plan()
        assert sum(chunk.count for chunk in chunks) <= self.scheduler.budget
        assert len({chunk.sequence.slot for chunk in chunks}) == len(chunks) <= self.slots
        contexts = []
        for chunk in chunks:
            sequence = chunk.sequence
            tokens = list(sequence.tokens)
            if chunk.start == len(tokens):
                tokens.append(self.newest[sequence.slot])
            tokens = tokens[: chunk.start + chunk.count]
            if chunk.samples and not self.overlap:
                for _ in range(self.scheduler.reserve_draft(sequence, self.random.randrange(4))):
                    chunk.draft.append(self.random.choice([next_token(tokens + chunk.draft), 0]))
            contexts.append(tokens + chunk.draft)
            for position in range(chunk.start, len(contexts[-1])):
                self.cells[sequence.pages[position // PAGE], position % PAGE] = contexts[-1][: position + 1]
        launched = []
        for chunk, tokens in zip(chunks, contexts, strict=True):
            for position in range(len(tokens)):
                assert self.cells[chunk.sequence.pages[position // PAGE], position % PAGE] == tokens[: position + 1]
            sampled = [next_token(tokens[:end]) for end in range(chunk.start + chunk.count, len(tokens) + 1)]
            self.newest[chunk.sequence.slot] = sampled[0]
            launched.append((chunk, sampled))
        return launched

    def step(self):
        launched = self.launch()
        if self.overlap:
            launched, self.in_flight = self.in_flight, launched
        for chunk, sampled in launched:
            if (sequence := chunk.sequence).ended:
                continue
            self.scored.get(sequence.id, []).extend(chunk.scores)
            taken = self.scheduler.commit(chunk, sampled) if chunk.samples else []
            if chunk.start + chunk.count + len(taken) >= sequence.limit:
                self.finished.append(sequence)
                self.end(sequence)


def test_random_traffic_gets_right_answers_and_returns_every_page():
    preemptions = hits = finished = 0
    for seed in range(250):
        run = Simulation(seed)
        for _ in range(120):
            if run.random.random() < 0.3:
                run.arrive()
            if run.live and run.random.random() < 0.08:
                run.end(run.random.choice(list(run.live.values())))
            run.step()
        for _ in range(2000):
            run.step()
            if not run.live:
                break
        assert not run.live and not run.scheduler.running and not run.scheduler.waiting, seed
        assert sorted(run.pool.allocate() for _ in range(run.pool.free)) == list(range(run.pool.pages)), seed
        for sequence in run.finished:
            prompt = run.prompts[sequence.id]
            expected = list(prompt)
            while len(expected) < sequence.limit:
                expected.append(next_token(expected))
            assert sequence.tokens == expected, seed
            if sequence.id in run.scored:
                assert run.scored[sequence.id] == list(range(len(prompt) - 1)), seed
        preemptions, hits = preemptions + run.scheduler.preemptions, hits + run.scheduler.prefix_hits
        finished += len(run.finished)
    assert min(preemptions, hits, finished) > 300


def prefill(scheduler, number, tokens, salt=None):
    sequence = Sequence(number, tokens, len(tokens) + 1, (0, number), salt)
    scheduler.add(sequence)
    scheduler.plan()
    scheduler.end(sequence)
    return sequence.cached_tokens


def test_the_least_recently_used_tail_is_evicted_first():
    scheduler = Scheduler(CacheManager(PagePool(5, PAGE)), slots=1, budget=99)
    for number in (1, 2):
        prefill(scheduler, number, [number] * 8)
    prefill(scheduler, 3, [3] * 8)  # takes the blank page, and the second page of the oldest prompt
    assert prefill(scheduler, 4, [1] * 9) == 4


@pytest.mark.parametrize(("salt", "cached"), [("a", 8), ("b", 0), (None, 0)])
def test_a_salt_keeps_prefixes_apart(salt, cached):
    scheduler = Scheduler(CacheManager(PagePool(9, PAGE)), slots=1, budget=99)
    prefill(scheduler, 0, [1] * 9, "a")
    assert prefill(scheduler, 1, [1] * 9, salt) == cached


def test_a_long_prompt_takes_only_its_share_beside_streams():
    scheduler = Scheduler(CacheManager(PagePool(9999, PAGE)), slots=4, budget=256, prompt_share=4)
    scheduler.add(Sequence(0, [1], 999, (0, 0)))
    scheduler.commit(scheduler.plan()[0], [1])
    scheduler.add(Sequence(1, [2] * 9000, 9001, (0, 1)))
    shares = {}
    while max(shares, default=0) < 8000:
        stream, prompt = scheduler.plan()
        assert scheduler.commit(stream, [1]) == [1]
        shares[prompt.start] = prompt.count
    assert [next(count for start, count in shares.items() if start >= depth) for depth in (0, 2000, 8000)] == [
        64,
        32,
        16,
    ]


def test_lower_priority_numbers_go_first():
    scheduler = Scheduler(CacheManager(PagePool(9, PAGE)), slots=1, budget=9)
    for number, priority in enumerate([0, -1, 1]):
        scheduler.add(Sequence(number, [1], 2, (priority, number)))
    assert [chunk.sequence.id for chunk in scheduler.plan()] == [1]
