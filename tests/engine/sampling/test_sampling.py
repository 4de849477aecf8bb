"""What the engine samples and reports, against transformers."""

import collections
import math

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from paley import SamplingParams
from paley.messages import Request
from paley.options import EngineOptions
from paley.text.bans import Bans
from paley.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.driving import answers, engine

PROMPT = tiny.prompt(70)


@pytest.fixture(scope="module", params=["cpu", "reference"])
def running(request, llama):
    with engine(llama, dtype="float32", kernels=request.param, max_num_batched_tokens=200) as started:
        yield started


def one(running, prompt=PROMPT, end_tokens=(), **params):
    return answers(running, [Request(0, prompt, SamplingParams(**params), frozenset(end_tokens))])[0]


def test_logprobs_are_those_of_the_raw_logits(running, oracle):
    answer = one(running, max_tokens=8, temperature=0.5, top_k=3, logit_bias={7: 4}, logprobs=3, prompt_logprobs=3)
    tokens = PROMPT + answer.tokens
    reported = answer.prompt_logprobs + answer.logprobs
    for expected, token, (value, top) in zip(tiny.logprobs(oracle, tokens)[:-1], tokens[1:], reported, strict=True):
        assert value == pytest.approx(float(expected[token]), abs=1e-4)
        assert [id for id, _ in top] == expected.topk(3).indices.tolist()
        assert [value for _, value in top] == pytest.approx(expected.topk(3).values.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "edits",
    [{"repetition_penalty": 1.8}, {"presence_penalty": -1.5, "frequency_penalty": 0.4}, {"logit_bias": {5: 3, 9: 2.5}}],
)
def test_penalties_and_bias(running, oracle, edits):
    params, tokens = SamplingParams(**edits), list(PROMPT)
    for _ in range(25):
        logits = oracle(torch.tensor([tokens])).logits[0, -1].detach()
        for token in set(tokens):
            logits[token] *= 1 / params.repetition_penalty if logits[token] > 0 else params.repetition_penalty
        for token, count in collections.Counter(tokens[len(PROMPT) :]).items():
            logits[token] -= params.presence_penalty + count * params.frequency_penalty
        for token, bias in params.logit_bias.items():
            logits[token] += bias
        tokens.append(int(logits.argmax()))
    assert one(running, max_tokens=25, temperature=0, **edits).tokens == tokens[len(PROMPT) :]
    assert one(running, max_tokens=25, temperature=0).tokens != tokens[len(PROMPT) :]


def test_a_generation_configs_rules_act_as_in_transformers(running, llama, oracle):
    tokenizer = Tokenizer.load(EngineOptions(llama))
    free = one(running, max_tokens=12, temperature=0).tokens
    for config in (
        {"suppress_tokens": free[2:5]},
        {"begin_suppress_tokens": free[:3]},
        {"bad_words_ids": [free[3:6], [free[8]]]},
        {"bad_words_ids": [[*PROMPT[-2:], *free[:2]]]},
        {"sequence_bias": [[[free[1], 9], 30.0], [[free[1], 9, 11], 30.0], [[12], 0.5]]},
    ):
        expected = oracle.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=12, **config)
        expected = expected[0, len(PROMPT) :].tolist()
        params = Bans(tokenizer, config, running.info.vocab_size).apply(SamplingParams(max_tokens=12, temperature=0))
        (answer,) = answers(running, [Request(0, PROMPT, params)])
        assert answer.tokens[: len(expected)] == expected != free[: len(expected)], config


def test_only_allowed_tokens_are_drawn_and_an_end_among_them_beats_min_tokens(running, oracle):
    allowed = [5, 9, 30]
    best = allowed[tiny.logprobs(oracle, PROMPT)[-1, allowed].argmax()]
    assert one(running, allowed_token_ids=allowed, temperature=0).tokens[0] == best
    assert set(one(running, allowed_token_ids=allowed, logit_bias={7: 100}, temperature=2).tokens) <= set(allowed)
    assert one(running, end_tokens=[9], allowed_token_ids=[9], min_tokens=3).tokens == [9]


def test_choices_that_share_a_bias_keep_their_penalties_apart(running):
    params = SamplingParams(temperature=0, logit_bias={5: 8, 9: 7}, frequency_penalty=2)
    together = answers(running, [Request(n, PROMPT, params, choice=n) for n in range(3)], arrivals_per_step=1)
    assert [answer.tokens for answer in together] == [answers(running, [Request(0, PROMPT, params)])[0].tokens] * 3


def test_samples_follow_the_filtered_distribution(running, oracle):
    scores = tiny.logprobs(oracle, [5])
    for warper in (TemperatureLogitsWarper(0.6), TopKLogitsWarper(30), TopPLogitsWarper(0.8), MinPLogitsWarper(0.1)):
        scores = warper(None, scores)
    expected, draws = scores[0].softmax(dim=0), 1500
    params = SamplingParams(max_tokens=1, temperature=0.6, top_k=30, top_p=0.8, min_p=0.1, seed=7)
    drawn = [a.tokens[0] for a in answers(running, [Request(n, [5], params, choice=n) for n in range(draws)])]
    assert set(drawn) == set(expected.nonzero()[:, 0].tolist())
    for token, count in collections.Counter(drawn).items():
        assert abs(count - draws * expected[token]) < 4 * math.sqrt(draws * expected[token])


def test_a_seed_repeats_and_no_seed_does_not(running):
    assert one(running, seed=0).tokens == one(running, seed=0).tokens != one(running, seed=1).tokens
    assert one(running).tokens != one(running).tokens
    assert one(running, seed=-1).tokens != one(running, seed=-1).tokens


def test_end_tokens(running):
    def ending(**params):
        answer = one(running, end_tokens=[4], logit_bias={4: 100}, max_tokens=6, **params)
        return len(answer.tokens), answer.tokens[-1], answer.finish_reason

    assert ending() == (1, 4, "stop")
    assert ending(min_tokens=3) == (4, 4, "stop")
    assert ending(ignore_eos=True) == (6, 4, "length")
    assert ending(ignore_eos=True, stop_token_ids=[4]) == (1, 4, "stop")


def test_a_prompt_that_fills_the_context_can_be_scored(running):
    answer = one(running, tiny.prompt(512), max_tokens=0, prompt_logprobs=0)
    assert (answer.tokens, len(answer.prompt_logprobs), answer.finish_reason) == ([], 511, "length")


@pytest.mark.parametrize(
    "extreme", [{"temperature": 1e-4}, {"top_p": 1e-300}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}]
)
def test_the_narrowest_settings_are_greedy(running, extreme):
    assert one(running, **extreme).tokens == one(running, temperature=0).tokens


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_extreme_penalties_still_give_tokens(running, penalty):
    answer = one(running, repetition_penalty=penalty, top_k=10**30)
    assert (len(answer.tokens), answer.finish_reason) == (16, "length")
