"""The scheduler and cache manager under random arrivals, aborts and evictions, against caches made of Python lists."""

import random

import pytest

from paley.scheduling.cache import CacheManager
from paley.scheduling.pages import PagePool
from paley.scheduling.scheduler import Scheduler
from paley.scheduling.sequence import NO_STATE, Sequence
from paley.scheduling.states import States
from paley.scheduling.windows import Windows, pages_held

PAGE = 4


def next_token(context):
    return hash(tuple(context)) % 3


def manager(pages, window=0, window_pages=0, states=0):
    return CacheManager(
        PagePool(pages, PAGE),
        Windows(PagePool(window_pages, PAGE), window) if window else None,
        States(states, PAGE, stride=1000) if states else None,
    )


class Simulation:
    """A model whose cells and states each hold all the tokens up to their position. Any wrong one shows at once."""

    def __init__(self, seed, windows, states):
        self.random = draw = random.Random(seed)
        self.window = draw.randint(1, 14) * windows
        window_pages = pages_held(self.window, 1, PAGE) + draw.randrange(16)
        self.cache = manager(draw.randint(10, 24), self.window, window_pages, draw.randint(4, 24) * states)
        self.slots, self.overlap = draw.randint(1, 6), draw.random() < 0.5
        self.scheduler = Scheduler(
            self.cache, slots=self.slots, budget=draw.randint(6, 30), prompt_share=draw.choice([None, 1])
        )
        self.cells, self.window_cells, self.states, self.newest, self.in_flight = {}, {}, {NO_STATE: []}, {}, []
        self.live, self.prompts, self.scored, self.finished = {}, {}, {}, []

    def arrive(self):
        number, draw = len(self.prompts), self.random
        prompt = [draw.randrange(2)] * draw.randint(1, 16) + [draw.randrange(3) for _ in range(draw.randrange(8))]
        if self.finished and draw.random() < 0.3:  # a chat's next turn
            prompt = [*draw.choice(self.finished[-3:]).tokens[:23], draw.randrange(3)]
        sequence = Sequence(number, list(prompt), len(prompt) + draw.randrange(16), (draw.randrange(2), number))
        sequence.group = draw.choice([None, number // 4])
        if draw.random() < 0.3:
            sequence.unscored, self.scored[number] = range(len(prompt) - 1), []
        self.live[number], self.prompts[number] = sequence, prompt
        self.scheduler.add(sequence)

    def end(self, sequence):
        self.scheduler.end(self.live.pop(sequence.id))

    def launch(self):
        for sequence in self.scheduler.running:
            sequence.paused = self.random.random() < 0.05
        chunks = self.scheduler.plan()
        assert sum(chunk.count for chunk in chunks) <= self.scheduler.budget
        assert len({chunk.sequence.slot for chunk in chunks}) == len(chunks) <= self.slots
        contexts = [self.context_of(chunk) for chunk in chunks]
        self.attend(chunks, contexts, self.cells, lambda sequence: sequence.pages, 99)
        if self.window:
            self.attend(chunks, contexts, self.window_cells, lambda sequence: sequence.window_pages, self.window)
        if self.cache.states:
            self.scan(chunks, contexts)
        launched = []
        for chunk, tokens in zip(chunks, contexts, strict=True):
            sampled = [next_token(tokens[:end]) for end in range(chunk.end, len(tokens) + 1)]
            self.newest[chunk.sequence.slot] = sampled[0]
            launched.append((chunk, sampled))
        return launched

    def context_of(self, chunk):
        sequence, draft = chunk.sequence, []
        tokens = list(sequence.tokens)
        if chunk.start == len(tokens):
            tokens.append(self.newest[sequence.slot])
        tokens = tokens[: chunk.end]
        if chunk.samples and not self.overlap:
            for _ in range(self.scheduler.reserve_draft(sequence, self.random.randrange(7))):
                draft.append(next_token(tokens + draft) if self.random.random() < 0.8 else 0)
            self.scheduler.add_draft(chunk, draft)
        return tokens + draft

    def attend(self, chunks, contexts, cells, pages_of, window):
        def cell(chunk, position):
            return pages_of(chunk.sequence)[position // PAGE], position % PAGE

        for chunk, tokens in zip(chunks, contexts, strict=True):
            for position in range(chunk.start, len(tokens)):
                cells[cell(chunk, position)] = tokens[: position + 1]
        for chunk, tokens in zip(chunks, contexts, strict=True):
            for position in range(max(0, chunk.start - window + 1), len(tokens)):
                assert cells[cell(chunk, position)] == tokens[: position + 1]

    def scan(self, chunks, contexts):
        written = [state for chunk in chunks for state in chunk.state_writes.values()]
        assert len(set(written)) == len(written)
        for chunk, tokens in zip(chunks, contexts, strict=True):
            assert chunk.state_read not in set(written) - set(chunk.state_writes.values())
            assert self.states[chunk.state_read] == tokens[: chunk.start]
            self.states.update({state: tokens[:count] for count, state in chunk.state_writes.items()})

    def step(self):
        launched = self.launch()
        if self.overlap:
            launched, self.in_flight = self.in_flight, launched
        for chunk, sampled in launched:
            if (sequence := chunk.sequence).ended:
                continue
            self.scored.get(sequence.id, []).extend(chunk.scores)
            taken = self.scheduler.commit(chunk, sampled) if chunk.samples else []
            if chunk.end + len(taken) >= sequence.limit:
                self.finished.append(sequence)
                self.end(sequence)


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("states", [False, True])
def test_random_traffic_gets_right_answers_and_returns_every_page(windows, states):
    preemptions = hits = finished = 0
    for seed in range(150):
        run = Simulation(seed, windows, states)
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
        run.step()
        for pool in (part.pool for part in (run.cache, run.cache.windows, run.cache.states) if part):
            assert sorted(pool.allocate() for _ in range(pool.free)) == list(range(pool.pages)), seed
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


def test_a_short_prompt_passes_a_long_one_which_keeps_half_of_each_step():
    scheduler = Scheduler(manager(100), slots=4, budget=16)
    scheduler.add(Sequence(0, [0] * 200, 201, (0, 0)))
    scheduler.plan()
    scheduler.add(Sequence(1, [1] * 20, 21, (0, 1)))
    scheduler.add(Sequence(2, [2] * 100, 101, (0, 2)))
    steps = [{chunk.sequence.id: chunk.count for chunk in scheduler.plan()} for _ in range(4)]
    assert steps == [{0: 8, 1: 8}, {0: 8, 1: 8}, {0: 12, 1: 4}, {0: 16}]


def test_lower_priority_numbers_go_first():
    scheduler = Scheduler(CacheManager(PagePool(9, PAGE)), slots=1, budget=9)
    for number, priority in enumerate([0, -1, 1]):
        scheduler.add(Sequence(number, [1], 2, (priority, number)))
    assert [chunk.sequence.id for chunk in scheduler.plan()] == [1]


def run_step(scheduler):
    chunks = scheduler.plan()
    for chunk in chunks:
        if chunk.samples:
            scheduler.commit(chunk, [7])
    return [chunk.sequence.id for chunk in chunks]


@pytest.mark.parametrize(("pages", "slots", "length"), [(99, 2, 8), (6, 9, 8), (999, 9, 900)])
def test_an_urgent_request_does_not_wait_for_a_slot_for_memory_or_for_a_long_prompt(pages, slots, length):
    scheduler = Scheduler(manager(pages), slots=slots, budget=32)
    for number in (0, 1):
        scheduler.add(Sequence(number, [number] * length, 999, (0, number)))
    run_step(scheduler), run_step(scheduler)
    scheduler.add(Sequence(2, [2] * 8, 99, (-1, 2)))
    assert 2 in run_step(scheduler)


def test_calls_share_the_slots_evenly_whatever_their_n():
    scheduler = Scheduler(manager(999), slots=6, budget=99)
    for number in range(50):
        scheduler.add(Sequence(number, [1], 99, (0, number), group=0))
    assert run_step(scheduler) == list(range(6))
    scheduler.add(Sequence(50, [2], 99, (0, 50)))
    assert run_step(scheduler) == [0, 1, 2, 3, 4, 50]
    for number in range(60, 70):
        scheduler.add(Sequence(number, [3], 99, (0, number), group=60))
    for _ in range(5):
        running = run_step(scheduler)
    assert running == [0, 1, 2, 50, 60, 61]
    assert scheduler.preemptions == 3


KINDS = {"window": {"window": 24, "window_pages": 60}, "states": {"states": 12}}


def generate(scheduler, prompt, count, **fields):
    sequence = Sequence(0, list(prompt), len(prompt) + count, (0, 0), **fields)
    scheduler.add(sequence)
    while len(sequence.tokens) < sequence.limit:
        run_step(scheduler)
    scheduler.end(sequence)
    return sequence


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kept", [397, 1397], ids=["reasoning dropped", "answer kept"])
def test_a_next_turn_resumes_near_where_it_parts_from_the_last(kind, kept):
    scheduler = Scheduler(manager(999, **KINDS[kind]), slots=2, budget=32)
    first = generate(scheduler, range(400), 1000)
    assert generate(scheduler, first.tokens[:kept] + [9] * 50, 1).cached_tokens > kept - 2 * PAGE


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("first_turn", "hits"), [(0, [0, 0, 400]), (402, [0, 400, 400])])
def test_a_shared_system_prompt_is_found(kind, first_turn, hits):
    scheduler = Scheduler(manager(999, **KINDS[kind]), slots=2, budget=32)
    prompts = [[*range(402), *[user] * 300] for user in range(3)]
    assert [generate(scheduler, prompt, 20, first_turn=first_turn).cached_tokens for prompt in prompts] == hits


def test_choices_wait_for_the_snapshot_of_their_prompt():
    scheduler = Scheduler(manager(99, states=12), slots=4, budget=999)
    choices = [Sequence(number, list(range(42)), 50, (0, number)) for number in range(3)]
    for choice in choices:
        scheduler.add(choice)
    assert [run_step(scheduler), run_step(scheduler)] == [[0], [0, 1, 2]]
    assert [choice.cached_tokens for choice in choices] == [0, 40, 40]
