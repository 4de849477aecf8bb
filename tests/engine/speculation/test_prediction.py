"""Drafting with a checkpoint's multi-token prediction head."""

import random

import pytest

from paley import SamplingParams
from paley.messages import Request
from paley.speculation.drafters import MultiTokenPrediction
from tests import tiny
from tests.engine.core.test_invariance import random_requests
from tests.engine.driving import answers, engine
from tests.engine.models.test_predictor import expected_guesses, write_with_head

MTP = {"method": "mtp"}


@pytest.mark.parametrize("family", ["qwen3_5", pytest.param("glm4_moe", marks=pytest.mark.slow), "deepseek_v3"])
def test_the_guesses_are_the_heads_and_the_answers_do_not_change(family, tmp_path, monkeypatch):
    oracle, head = write_with_head(tmp_path, family)
    requests = random_requests(random.Random(0), 10, tiny.VOCAB_SIZE)
    with engine(tmp_path) as running:
        expected = answers(running, requests)
    with engine(tmp_path, speculative_config=MTP, max_num_seqs=3, max_num_batched_tokens=50) as running:
        assert answers(running, requests, arrivals_per_step=1) == expected
        assert running.stats().total_draft_tokens

    guesses, draft = {}, MultiTokenPrediction.draft

    def noting(self, sequence, count):
        drafted = draft(self, sequence, count)
        guesses[len(sequence.tokens)] = drafted[0]
        return drafted

    monkeypatch.setattr(MultiTokenPrediction, "draft", noting)
    monkeypatch.setattr("paley.speculation.speculator.LONGEST_PAUSE", 0)
    prompt, greedy = tiny.prompt(150), SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    with engine(tmp_path, dtype="float32", speculative_config=MTP, max_num_batched_tokens=64) as running:
        (answer,) = answers(running, [Request(0, prompt, greedy)])
    right = expected_guesses(oracle, head, prompt + answer.tokens).argmax(dim=1)
    # The head also attends to a row for the first token, which the equations lack, so a near tie may go either way.
    assert len(guesses) > 30 and sum(token == right[at - 2] for at, token in guesses.items()) > 0.9 * len(guesses)
