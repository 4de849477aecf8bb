"""Penalties, grammars and guesses beside overlapped steps: the same answers, and the overlap goes on."""

import random
from contextlib import closing
from dataclasses import replace

import pytest

from paley.core.engine import Engine
from paley.messages import Request
from paley.options import EngineOptions
from paley.params import SamplingParams
from paley.sampling.grammar import Grammar
from paley.sampling.matching import Compiled
from tests.engine.core.test_invariance import SPECULATION, alone, random_requests
from tests.engine.driving import FIXTURES, answers, engine


@pytest.mark.parametrize("slow", [False, True], ids=["quick grammar", "slow grammar"])
def test_penalties_and_grammars_keep_the_overlap(slow, monkeypatch):
    monkeypatch.setattr(Compiled, "slow", slow)
    params = SamplingParams(max_tokens=20, seed=1, logprobs=1, ignore_eos=True)
    requests = [
        Request(0, [1, 2], replace(params, temperature=0, repetition_penalty=1.5, frequency_penalty=1)),
        Request(1, [3], params, grammar=Grammar("start: /([a-f][0-9]){4}/").dumps()),
    ]
    options = EngineOptions(FIXTURES / "bf16", threads=1, speculative_config="none")
    with closing(Engine(options, overlap=False)) as running:
        expected = answers(running, requests)
    assert [answer.finish_reason for answer in expected] == ["length", "stop"]
    with closing(Engine(options, overlap=True)) as running:
        launch, overlapped = running.runner.launch, []

        def record(chunks, catch_up):
            overlapped.append(catch_up is not None)
            return launch(chunks, catch_up)

        monkeypatch.setattr(running.runner, "launch", record)
        assert answers(running, requests) == expected
    assert all(overlapped[1:20])


def test_guesses_and_the_overlap_take_turns():
    requests = random_requests(random.Random(0), 12, vocabulary=6)
    requests[::2] = [replace(r, params=replace(r.params, logit_bias={3: 100, 4: 100})) for r in requests[::2]]
    options = {"max_num_seqs": 3, "num_gpu_blocks_override": 16, "speculative_config": SPECULATION["ngram"]}
    with engine(FIXTURES / "bf16", overlap=True, threads=1, **options) as running:
        assert running.runner.overlap
        assert answers(running, requests) == alone(FIXTURES / "bf16", requests)
        assert running.stats().total_accepted_tokens
