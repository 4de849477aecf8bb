"""Guesses and forced tokens under a grammar: fewer steps, and the same tokens and log-probabilities."""

import json
import random
from contextlib import closing
from dataclasses import replace

import pytest

from paley import SamplingParams
from paley.core.engine import Engine
from paley.messages import Request
from paley.options import EngineOptions
from paley.params import TokenRules
from paley.sampling.grammar import Grammar, Thinking
from paley.sampling.matching import Compiled, Cursor
from paley.sampling.trial import NO_FORCING
from paley.text.tokenizer import Tokenizer
from paley_server.pipeline.grammars.schemas import SPACING
from tests import tiny
from tests.engine.core.test_invariance import SPECULATION
from tests.engine.driving import FIXTURES, answers
from tests.engine.models.test_predictor import write_with_head

MODEL = FIXTURES / "bf16"
ENDS = frozenset({0})
SENTENCE = "the grammar leaves no choice in these words"
FIELDS = {"first name": {"type": "string", "maxLength": 9}, "role": {"enum": ["engineer", "teacher"]}}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
LARKS = [
    "start: %json " + json.dumps({"type": "array", "items": PERSON, "minItems": 2, "x-guidance": SPACING}),
    f'start: ("{SENTENCE}" /[0-9]{{1,2}}/)+',
    f'start: /[ab]/ "{SENTENCE}"',
    f'start: /[ab]/ "{SENTENCE}"' + NO_FORCING,
    "start: /( the| and){5,30}/",
    'start: free "and then" /[0-9]+/\nfree[max_tokens=4]: /[a-z]*/',
]


def start(overlap=False, model=MODEL, **options):
    return closing(Engine(EngineOptions(model, threads=1, **options), overlap=overlap))


def steps_of(running, request):
    before = running.stats().total_accepted_tokens
    (answer,) = answers(running, [request])
    return answer, len(answer.tokens) - (running.stats().total_accepted_tokens - before)


@pytest.fixture(scope="module")
def traffic():
    draw, tokenizer = random.Random(0), Tokenizer.load(EngineOptions(MODEL))
    opening, close = (tokenizer.encode(tag, add_special_tokens=False) for tag in ("<think>", "</think>"))
    requests = []
    for number in range(36):
        params = SamplingParams(
            max_tokens=draw.choice([7, 30, 70]),
            temperature=draw.choice([0, 0.7, 1.3]),
            repetition_penalty=draw.choice([1, 1, 1.3]),
            presence_penalty=draw.choice([0, 0, 1]),
            rules=draw.choice([TokenRules(), TokenRules(sequence_bias=(((263, 263), -3.0),))]),
            seed=number,
            logprobs=draw.choice([None, 0, 3]),
        )
        thinking = draw.choice([None, None, Thinking("<think>", "</think>", opening, close, number % 2 == 0, 5)])
        grammar = Grammar(LARKS[number % len(LARKS)], thinking).dumps()
        prompt = [draw.randrange(512) for _ in range(draw.randint(1, 20))]
        requests.append(Request(number, prompt, params, ENDS, grammar=grammar))
    with start(speculative_config="none") as running:
        expected = [answers(running, [request])[0] for request in requests]
    assert {answer.finish_reason for answer in expected} == {"stop", "length"}
    return requests, expected


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("ngram", {"max_num_seqs": 2}),
        ("ngram", {"max_num_batched_tokens": 40, "num_gpu_blocks_override": 24}),
        ("ngram", {"max_num_seqs": 3, "overlap": True}),
        ("draft", {"max_num_seqs": 3}),
    ],
)
def test_the_answers_do_not_change(traffic, method, options):
    requests, expected = traffic
    with start(speculative_config=SPECULATION[method], **options) as running:
        assert answers(running, requests) == expected
        assert running.stats().total_accepted_tokens > 100


@pytest.mark.parametrize(
    ("family", "method", "options"),
    [
        ("qwen3_5", "mtp", {}),
        ("qwen3_5_text", "draft", {}),
        pytest.param("gemma4_text", "draft", {}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", "ngram", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_forced_tokens_move_states_and_windows_as_single_steps_do(tmp_path, traffic, family, method, options):
    model, config = tmp_path / "served", {"method": method}
    (write_with_head if method == "mtp" else tiny.write_family)(model, family)
    if method == "draft":
        config = {"model": str(tiny.write(tmp_path / "draft"))}
    plain = [request for request in traffic[0] if not Grammar.loads(request.grammar).thinking]
    requests = [replace(request, prompt=[token % tiny.VOCAB_SIZE for token in request.prompt] * 5) for request in plain]
    with start(model=model, speculative_config="none", **options) as running:
        expected = answers(running, requests)
    with start(model=model, speculative_config=config, max_num_seqs=3, **options) as running:
        assert answers(running, requests, arrivals_per_step=1) == expected
        assert answers(running, requests) == expected  # from the snapshots that guesses left
        assert running.stats().total_accepted_tokens > 100


def test_a_grammar_may_turn_slow_between_two_guesses(traffic, monkeypatch):
    requests, expected = traffic
    draw = random.Random(0)
    monkeypatch.setattr(Compiled, "slow", property(lambda _: draw.random() < 0.2))
    with start(speculative_config=SPECULATION["ngram"], max_num_seqs=3) as running:
        assert answers(running, requests[:18]) == expected[:18]
        assert running.stats().total_accepted_tokens


@pytest.mark.parametrize("overlap", [False, True])
def test_forced_tokens_share_a_step(overlap):
    params = SamplingParams(max_tokens=99, logprobs=0, seed=0)
    request = Request(0, [1], params, ENDS, grammar=Grammar(LARKS[2]).dumps())
    with start(overlap) as running:
        answer, steps = steps_of(running, request)
    assert Tokenizer.load(EngineOptions(MODEL)).decode(answer.tokens)[1:] == SENTENCE
    assert len(answer.tokens) > 15 and steps <= 6


def test_repeats_are_guessed_under_a_grammar_and_a_penalty(monkeypatch):
    monkeypatch.setattr(Cursor, "forced", lambda _: [])
    params = SamplingParams(max_tokens=150, temperature=0, ignore_eos=True)
    request = Request(0, [1], params, grammar=Grammar(f'start: "{SENTENCE}"+').dumps())
    with start() as running:
        for asked in (request, replace(request, params=replace(params, frequency_penalty=1))):
            answer, steps = steps_of(running, asked)
            assert len(answer.tokens) == 150 and steps < 60
