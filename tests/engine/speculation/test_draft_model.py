"""A draft model under a made-up clock: it guesses as far as pays, and stops where nothing does."""

import random

import pytest

from paley import SamplingParams
from paley.execution.runner import Runner
from paley.messages import Request
from paley.speculation import payoff
from tests import tiny
from tests.engine.driving import FIXTURES, answers, engine

MODEL = FIXTURES / "bf16"
STEP = 0.1  # seconds


class Clock:
    """A step takes a fixed time and a time for each further row, in units of the served model's plain step."""

    def __init__(self, monkeypatch, running, draft_step, row):
        self.now, self.row, self.draft_step, self.draft_rows = 0.0, row, draft_step, []
        launch = Runner.launch

        def timed(runner, chunks, *rest):
            rows = sum(chunk.count + len(chunk.draft) for chunk in chunks)
            if runner is not running.runner:
                self.draft_rows.append([chunk.count for chunk in chunks])
            self.now += STEP * (1 + self.row * (rows - 1)) * (1 if runner is running.runner else self.draft_step)
            return launch(runner, chunks, *rest)

        monkeypatch.setattr(Runner, "launch", timed)
        monkeypatch.setattr("paley.speculation.draft_model.perf_counter", lambda: self.now)

    def speed(self, running, tokens, temperature=1.0):
        """As a multiple of that without guesses."""
        started, params = self.now, SamplingParams(max_tokens=200, temperature=temperature, ignore_eos=True)
        for number in range(tokens // 200):
            answers(running, [Request(number, [number + 1], params)])
        return tokens * STEP / (self.now - started)


def drafted_by(draft, **options):
    return engine(MODEL, threads=1, seed=0, speculative_config={"model": str(draft)}, **options)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_cheap_draft_that_is_right_guesses_far(monkeypatch, temperature):
    with drafted_by(MODEL) as running:
        assert Clock(monkeypatch, running, draft_step=0.05, row=0.05).speed(running, 600, temperature) > 3.5
        assert running.stats().total_accepted_tokens == running.stats().total_draft_tokens


@pytest.mark.parametrize(("draft_step", "row"), [(1.5, 0.1), (0.3, 0.95)], ids=["slow draft", "costly rows"])
def test_right_guesses_that_cost_too_much_are_given_up_until_they_pay(monkeypatch, draft_step, row):
    with drafted_by(MODEL) as running:
        clock = Clock(monkeypatch, running, draft_step, row)
        assert clock.speed(running, 1000) > 0.96
        clock.draft_step = clock.row = 0.05
        assert clock.speed(running, 1000) > 1.5


def test_a_draft_that_is_wrong_costs_a_few_percent(monkeypatch, tmp_path):
    draft = tiny.write(tmp_path, "llama", vocab_size=512)
    with drafted_by(draft) as running:
        clock = Clock(monkeypatch, running, draft_step=0.3, row=0.1)
        assert 0.96 < clock.speed(running, 1000, temperature=0) < 1


def test_a_pause_of_the_process_is_soon_forgiven():
    ledger = payoff.Ledger()
    ledger.enter(1, STEP, forced=0, guesses=1, steps_saved=1, drafting=[3600.0])
    assert not ledger.allows
    for _ in range(300):
        ledger.enter(1, STEP, forced=0, guesses=0, steps_saved=0, drafting=[])
    assert ledger.allows


def test_requests_share_the_drafts_steps_and_a_next_turn_its_pages(monkeypatch):
    draw, params = random.Random(0), SamplingParams(max_tokens=40, ignore_eos=True)
    requests = [Request(number, [draw.randrange(512) for _ in range(100)], params) for number in range(3)]
    with drafted_by(MODEL, num_gpu_blocks_override=30) as running:
        clock = Clock(monkeypatch, running, draft_step=0.01, row=0.01)
        first = answers(running, requests)[0]
        assert [1, 1, 1] in clock.draft_rows

        clock.draft_rows.clear()
        answers(running, [Request(3, [*requests[0].prompt, *first.tokens, 7], params)])
        assert clock.draft_rows[0][0] <= 32

        # Other text takes the pages over, and then the first comes back.
        answers(running, [Request(n, [draw.randrange(512) for _ in range(100)], params) for n in range(3)])
        answers(running, requests)
        assert running.stats().total_accepted_tokens == running.stats().total_draft_tokens
