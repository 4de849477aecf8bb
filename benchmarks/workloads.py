"""Requests for a whole engine, shared by the tests and benchmarks/gpu.py."""

import random

from paley.messages import Request
from paley.params import SamplingParams

# Prompt and output lengths. They end at different steps, so the batch passes through several sizes of graph.
SHAPES = [(14, 8), (3, 2), (30, 5), (1, 3), (9, 4), (21, 5), (2, 4)]


def prompt(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def finish(engine, requests):
    """Every output of each request."""
    outputs = {request.id: [] for request in requests}
    for request in requests:
        engine.submit(request)
    while engine.busy:
        for output in engine.step():
            assert output.error is None, output.error
            outputs[output.id].append(output)
    return list(outputs.values())


def generate(engine, shapes=SHAPES):
    """The tokens and log-probabilities of each request."""
    requests = [
        Request(seed, prompt(length, seed), SamplingParams(max_tokens=new, seed=seed, logprobs=0, ignore_eos=True))
        for seed, (length, new) in enumerate(shapes)
    ]
    return [
        ([token for out in outputs for token in out.tokens], [lp.value for out in outputs for lp in out.logprobs])
        for outputs in finish(engine, requests)
    ]


def score(engine, sequences):
    """The log-probability of each token after the first, from one prefill."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    requests = [Request(number, tokens, params) for number, tokens in enumerate(sequences)]
    return [[lp.value for lp in outputs[0].prompt_logprobs] for outputs in finish(engine, requests)]
