"""On the CPU, a request's tokens and log-probabilities are the same bits whatever else the engine does."""

import random
from dataclasses import replace

import pytest
import torch

from paley import SamplingParams
from paley.execution.runner import Runner
from paley.messages import Request
from paley.sampling.sampler import score
from paley_kernels.cpu.jit.targets import supported
from tests import tiny
from tests.engine.driving import FIXTURES, answers, engine

SPECULATION = {
    "ngram": {"method": "ngram", "prompt_lookup_min": 1},
    "draft": {"model": str(FIXTURES / "w4a16"), "num_speculative_tokens": 4},
}


def random_requests(draw, count, vocabulary=512, shared_tokens=90):
    shared = [draw.randrange(vocabulary) for _ in range(shared_tokens)]

    def request(number):
        params = SamplingParams(
            max_tokens=draw.randint(1, 60),
            temperature=draw.choice([0, 0, 0.7, 1.3]),
            top_k=draw.choice([0, 20]),
            top_p=draw.choice([1, 0.9]),
            frequency_penalty=draw.choice([0, 0, 0, 0.5]),
            min_tokens=draw.choice([0, 1]),
            seed=number,
            logprobs=draw.choice([0, 3]),
            prompt_logprobs=draw.choice([None, None, 1]),
        )
        prompt = shared[: draw.randrange(shared_tokens)] + [
            draw.randrange(vocabulary) for _ in range(draw.randint(1, 30))
        ]
        return Request(number, prompt, params, end_tokens=frozenset({0, 275}))

    return [request(number) for number in range(count)]


def alone(model, requests, **options):
    with engine(model, threads=1, enable_prefix_caching=False, **options) as running:
        return [answers(running, [request])[0] for request in requests]


@pytest.mark.parametrize(("model", "dtype"), [("quip-w4a16", "auto"), ("bf16", "auto"), ("w4a16", "float32")])
def test_batches_chunks_threads_cache_hits_and_preemption_change_nothing(model, dtype):
    draw = random.Random(model)
    requests = random_requests(draw, 32)
    expected = alone(FIXTURES / model, requests, dtype=dtype)
    preemptions = hits = 0
    for round_number in range(4):
        options = {
            "threads": draw.randint(1, 3),
            "max_num_batched_tokens": draw.randint(5, 300),
            "block_size": draw.choice([16, 32]),
            "num_gpu_blocks_override": 400 if round_number == 0 else 13,
            "overlap": round_number % 2 == 1,
        }
        with engine(FIXTURES / model, dtype=dtype, **options) as running:
            assert answers(running, requests, draw.choice([None, 1, 3])) == expected, options
            stats = running.stats()
        preemptions, hits = preemptions + stats.total_preemptions, hits + stats.total_prefix_hits
    assert preemptions and hits


@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_threads_that_share_a_long_context_change_nothing(cache, tmp_path):
    model = tiny.write(tmp_path, max_position_embeddings=2048)
    requests = random_requests(random.Random(2), 4, shared_tokens=1900)
    expected = alone(model, requests, kv_cache_dtype=cache)
    with engine(model, threads=3, max_num_batched_tokens=50, max_num_seqs=2, kv_cache_dtype=cache) as running:
        assert answers(running, requests) == expected
    assert max(len(request.prompt) for request in requests) > 1000


@pytest.mark.slow
@pytest.mark.parametrize("instructions", supported()[1:])
def test_nor_do_they_on_a_lesser_instruction_set(instructions, monkeypatch, tmp_path):
    monkeypatch.setenv("PALEY_CPU_INSTRUCTIONS", instructions)
    with engine(FIXTURES / "bf16") as running:
        assert running.runner.ops.target.instructions == instructions
    for model in ("quip-w4a16", "bf16"):
        test_batches_chunks_threads_cache_hits_and_preemption_change_nothing(model, "auto")
    for cache in ("auto", "int8"):
        test_threads_that_share_a_long_context_change_nothing(cache, tmp_path / cache)


EACH_MIXER = ["qwen3_5_moe_text", "granitemoehybrid", "lfm2", "gemma4_text", "deepseek_v3"]


@pytest.mark.parametrize(
    "family", [name if name in EACH_MIXER else pytest.param(name, marks=pytest.mark.slow) for name in tiny.FAMILIES]
)
def test_no_mixer_feels_the_load_or_speculation(family, tmp_path):
    draw, model = random.Random(family), tiny.write_family(tmp_path, family)
    # With few distinct tokens, guesses are made often. The prompts are long enough for windows to get a pool.
    requests = random_requests(draw, 16, vocabulary=6, shared_tokens=340)
    two_tokens = {"logit_bias": {3: 100, 4: 100}, "max_tokens": 60}  # and some of them are right
    requests[::2] = [replace(request, params=replace(request.params, **two_tokens)) for request in requests[::2]]
    expected = alone(model, requests)
    loads = [
        {"threads": 2, "max_num_batched_tokens": 300, "overlap": True},
        {"max_num_batched_tokens": 37, "num_gpu_blocks_override": 28, "overlap": True},
        {"max_num_seqs": 3, "num_gpu_blocks_override": 50, "speculative_config": SPECULATION["ngram"]},
        {"max_num_seqs": 3, "speculative_config": SPECULATION["ngram"]},
        {"max_num_seqs": 3, "num_gpu_blocks_override": 50, "speculative_config": SPECULATION["ngram"], "overlap": True},
    ]
    totals = []
    for options in loads:
        with engine(model, **{"threads": 1, **options}) as running:
            assert answers(running, requests, draw.choice([None, 1, 3])) == expected, options
            totals.append(running.stats())
    # The small caches may have no state to spare for a snapshot or a guess.
    assert totals[0].total_prefix_hits and totals[3].total_prefix_hits
    assert 0 < totals[3].total_accepted_tokens < totals[3].total_draft_tokens

    with engine(model, threads=1, max_num_seqs=2) as running:
        urgent = [replace(request, priority=-request.id) for request in requests]
        assert answers(running, urgent, arrivals_per_step=1) == expected
        assert running.stats().total_preemptions


@pytest.mark.parametrize("method", SPECULATION)
def test_speculation_saves_steps_and_changes_nothing(method):
    model, requests = FIXTURES / "bf16", random_requests(random.Random(1), 16)
    expected = alone(model, requests)
    options = {"speculative_config": SPECULATION[method], "max_num_seqs": 3, "num_gpu_blocks_override": 13}
    with engine(model, **options) as running:
        assert answers(running, requests) == expected
        running.submit(Request(99, [40, 381, 263], SamplingParams(temperature=0, max_tokens=150)))
        steps = 0
        while running.busy:
            running.step()
            steps += 1
    assert steps < 110


def test_the_order_of_tied_alternatives_does_not_depend_on_the_batch():
    logits = torch.randn(40, 500, generator=torch.Generator().manual_seed(0)).round()
    together = score(logits, [0] * 40, [2, 20] * 20).collect()
    assert together == [
        score(row[None], [0], [top]).collect()[0] for row, top in zip(logits, [2, 20] * 20, strict=True)
    ]


def test_a_draft_model_reads_a_long_prompt_over_several_steps(monkeypatch):
    rows, launch = [], Runner.launch
    with engine(FIXTURES / "bf16", speculative_config=SPECULATION["draft"], max_num_batched_tokens=400) as running:
        monkeypatch.setattr(Runner, "launch", lambda *given: rows.append(given[1][0].count) or launch(*given))
        running.submit(Request(0, list(range(300)), SamplingParams()))
        running.step()
        running.step()
    assert rows == [300, 64, 1]
