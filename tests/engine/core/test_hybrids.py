"""Recurrent, windowed and latent layers in the engine: right against transformers, reused, and within their memory."""

import pytest
import torch

from paley import LoadError, SamplingParams
from paley.execution.layout import Costs
from paley.messages import Request
from tests import tiny
from tests.engine.driving import answers, engine

GREEDY = SamplingParams(temperature=0, max_tokens=70, logprobs=0, ignore_eos=True)
MIB = 2**20


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_a_next_turn_and_a_shared_system_prompt_are_reused_and_right(family, tmp_path):
    oracle = tiny.oracle(tiny.write_family(tmp_path, family, max_position_embeddings=1024))
    system = [*tiny.prompt(300), tiny.END_TOKEN]

    def ask(prompt):
        (answer,) = answers(running, [Request(0, prompt, GREEDY, frozenset({tiny.END_TOKEN}))])
        expected = tiny.logprobs(oracle, prompt + answer.tokens)[len(prompt) - 1 : -1]
        found = torch.tensor([value for value, _ in answer.logprobs])
        assert (found - expected[range(len(found)), answer.tokens]).abs().max() < 1e-3
        return answer

    with engine(tmp_path, dtype="float32", speculative_config="ngram") as running:
        first = system + tiny.prompt(200, seed=1)
        reply = ask(first).tokens
        assert ask(first + reply + tiny.prompt(30, seed=2)).cached_tokens == 560
        assert ask(first[:-9] + tiny.prompt(40, seed=3)).cached_tokens == 480  # the template dropped the reasoning
        assert ask(system + tiny.prompt(40, seed=4)).cached_tokens == 288


def test_a_context_far_past_the_window_runs_in_the_memory_that_the_arithmetic_needs(tmp_path):
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    sizes = {"num_hidden_layers": 6, "layer_types": kinds, "num_kv_shared_layers": 0, "sliding_window": 256}
    tiny.write_family(tmp_path, "gemma4_unified_text", **sizes, global_head_dim=64, max_position_embeddings=8000)
    sliding, full = 2 * 2 * 16 * 2, 2 * 2 * 64 * 2  # keys and values, heads, head size, float16
    needed = 5 * sliding * 256 + full * 8000
    request = Request(0, tiny.prompt(7990), SamplingParams(max_tokens=5, logprobs=0, seed=0))
    with engine(tmp_path, kv_cache_memory_bytes=int(1.15 * needed), max_model_len=8000) as running:
        tight = answers(running, [request])
    with engine(tmp_path, max_num_batched_tokens=8000) as running:
        assert tight == answers(running, [request])


def test_gemma_4s_cache_at_32000_tokens_is_within_15_percent_of_the_arithmetic():
    sliding, full = 50 * 2 * 16 * 256 * 2, 10 * 2 * 4 * 512 * 2  # the 31B's bytes a token
    costs = Costs(page_size=16, page=16 * full, window_page=16 * sliding, state=0, window=1024)
    budget = int(1.15 * (1024 * sliding + 32_000 * full))
    for length, fixed in ((32_000, True), (262_144, False)):
        pools = costs.share_out(budget, length, slots=256, length_is_fixed=fixed)
        assert pools.pages * 16 >= 32_000 and costs.nbytes(pools) <= budget


@pytest.mark.parametrize("window", [0, 128, 4096])
@pytest.mark.parametrize("state", [0, 60 * MIB])
@pytest.mark.parametrize("page", [0, 300_000])
def test_a_plan_keeps_to_its_budget_and_has_room_for_its_context(page, state, window):
    costs = Costs(16, page, 500_000 * bool(window), state, window)
    for budget in (300 * MIB, 1000 * MIB, 40_000 * MIB):
        for length in (100, 5000, 262_144):
            for fixed in (False, True):
                pools = costs.share_out(budget, length, slots=8, length_is_fixed=fixed)
                assert pools.pages > 0 and costs.nbytes(pools) <= budget
                least = costs.for_one(min(length, pools.pages * 16))
                assert pools.states >= least.states and (pools.window_pages or pools.pages) >= least.window_pages
                if fixed and costs.nbytes(costs.for_one(length)) <= budget:
                    assert pools.pages * 16 >= length


def test_a_recurrent_draft_model_is_refused(llama, tmp_path):
    with pytest.raises(LoadError, match="draft model with recurrent layers"):
        engine(llama, speculative_config={"model": str(tiny.write_family(tmp_path, "lfm2"))})
