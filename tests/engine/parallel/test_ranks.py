"""Real rank processes, behind the engine and behind the server."""

import ipaddress

import psutil
import pytest
import torch

from benchmarks.serving import serve, wait_for
from paley import LLM, SamplingParams
from paley.checkpoint import Checkpoint
from paley.errors import LoadError, PaleyError
from paley.options import EngineOptions
from paley.parallel import load_parallel
from tests import tiny
from tests.engine.models import batches

MODEL = batches.FIXTURES / "quip-w4a16"
EXACT = {"kernels": "reference", "dtype": "float32"}
FLAGS = ("--tensor-parallel-size", 2, "--kernels", "reference")


def followers():
    return [child for child in psutil.Process().children() if "paley.parallel.follower" in child.cmdline()]


def test_an_engine_on_two_ranks_answers_as_on_one_until_it_loses_one():
    shared = tiny.prompt(40)
    prompts = [shared + tiny.prompt(length, seed=length) for length in (3, 30, 11, 17)]
    # So few rows and pages that prompts are chunked and requests are preempted.
    small = {"max_num_batched_tokens": 32, "num_gpu_blocks_override": 9, "max_model_len": 128}
    answers = []
    for size in (1, 2):
        with LLM(MODEL, tensor_parallel_size=size, **EXACT, **small) as llm:
            assert len(followers()) == size - 1
            results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=24, ignore_eos=True))
            answers.append([result.outputs[0].token_ids for result in results])
            for rank in followers():
                rank.kill()
                with pytest.raises(PaleyError, match="rank 1 is lost: its process was ended by SIGKILL"):
                    llm.generate(prompts)
    assert answers[0] == answers[1]
    assert not followers()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_ranks_follow_states_and_windows(tmp_path, family):
    oracle = tiny.oracle(tiny.write_family(tmp_path, family))
    shared = tiny.prompt(70)
    greedy = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    with LLM(tmp_path, tensor_parallel_size=2, max_num_batched_tokens=32, max_model_len=128, **EXACT) as llm:
        for lengths in ([2], [3, 30, 11]):  # the second round shares a prefix with the first
            prompts = [shared + tiny.prompt(length, seed=length) for length in lengths]
            for prompt, result in zip(prompts, llm.generate(prompts, greedy), strict=True):
                answer = list(result.outputs[0].token_ids)
                assert answer == tiny.logprobs(oracle, prompt + answer)[len(prompt) - 1 : -1].argmax(dim=1).tolist()


@pytest.mark.slow
def test_ranks_follow_a_cache_that_is_planned_again():
    whole = batches.load(MODEL)
    ops, model = load_parallel(Checkpoint(MODEL), EngineOptions(MODEL, tensor_parallel_size=2, **EXACT))
    assert isinstance(ops, type(whole[1]))
    for sequences in ([tiny.prompt(5)], [tiny.prompt(50), tiny.prompt(20, seed=1)]):
        actual, expected = (torch.cat(batches.logprobs(*pair, sequences)) for pair in ((model, ops), whole))
        assert torch.allclose(actual, expected, atol=1e-3)
    del model
    assert not followers()


def test_a_failed_load_leaves_no_process(tmp_path):
    with open(tiny.write(tmp_path) / "model.safetensors", "r+b") as file:
        file.truncate(5000)
    with pytest.raises(LoadError, match=r"model\.safetensors"):
        LLM(tmp_path, tensor_parallel_size=2, **EXACT)
    assert not followers()


@pytest.mark.parametrize(("model_type", "settings"), [("olmo2", {}), ("llama", {"model_impl": "transformers"})])
def test_the_fallback_is_refused(tmp_path, model_type, settings):
    with pytest.raises(LoadError, match="--tensor-parallel-size"):
        LLM(tiny.write(tmp_path, model_type), tensor_parallel_size=2, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_a_lost_rank_ends_the_server(streaming):
    with serve(MODEL, *FLAGS) as server:
        assert server.http.get("/version").json()["engine"]["tensor_parallel_size"] == 2
        engine = server.engine()
        (rank,) = engine.children()
        sockets = [socket for process in (engine, rank) for socket in process.net_connections()]
        assert sockets
        assert all(ipaddress.ip_address(socket.laddr.ip).is_loopback for socket in sockets)
        if streaming:
            body = {"prompt": "The", "max_tokens": 1000, "ignore_eos": True, "stream": True}
            with server.http.stream("POST", "/v1/completions", json=body) as reply:
                lines = reply.iter_lines()
                next(lines)
                rank.kill()
                assert any('"error"' in line for line in lines)
        else:
            rank.kill()
        assert server.process.wait(30) != 0
        assert "tensor-parallel rank 1 is lost: its process was ended by SIGKILL" in server.log()


@pytest.mark.slow
def test_ranks_end_with_the_engine():
    with serve(MODEL, *FLAGS) as server:
        (rank,) = server.engine().children()
        server.engine().kill()
        wait_for(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE, 10)
