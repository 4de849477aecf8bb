"""Real rank processes, behind the engine and behind the server."""

import copy
import ipaddress
import os
import threading
from contextlib import nullcontext
from unittest.mock import Mock

import psutil
import pytest
import torch

from benchmarks.serving import serve, wait_for
from paley import LLM, SamplingParams
from paley.checkpoint import Checkpoint
from paley.errors import LoadError, PaleyError
from paley.options import EngineOptions
from paley.parallel import load_parallel, shared
from paley.parallel.ranks import Ranks
from paley_kernels.cpu.runtime.tape import Tape
from tests import tiny
from tests.engine.models import batches
from tests.engine.models.test_native import CASES
from tests.engine.parallel.test_sharding import SPANNING

MODEL = batches.FIXTURES / "quip-w4a16"
EXACT = {"kernels": "reference", "dtype": "float32"}
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
FLAGS = ("--tensor-parallel-size", 2, "--kernels", "reference")


def followers():
    return [child for child in psutil.Process().children() if "paley.parallel.follower" in child.cmdline()]


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_an_engine_on_two_ranks_answers_as_on_one_until_it_loses_one(kernels):
    prefix = tiny.prompt(40)
    prompts = [prefix + tiny.prompt(length, seed=length) for length in (3, 30, 11, 17)]
    # So few rows and pages that prompts are chunked and requests are preempted.
    small = {"max_num_batched_tokens": 32, "num_gpu_blocks_override": 9, "max_model_len": 128}
    answers = []
    for size in (1, 2):
        with LLM(MODEL, tensor_parallel_size=size, kernels=kernels, dtype="float32", **small) as llm:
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
@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_ranks_follow_states_and_windows(tmp_path, family, kernels):
    oracle = tiny.oracle(tiny.write_family(tmp_path, family))
    prefix = tiny.prompt(70)
    settings = EXACT | {"kernels": kernels, "max_num_batched_tokens": 32, "max_model_len": 128}
    with LLM(tmp_path, tensor_parallel_size=2, **settings) as llm:
        for lengths in ([2], [3, 30, 11]):  # the second round shares a prefix with the first
            prompts = [prefix + tiny.prompt(length, seed=length) for length in lengths]
            for prompt, result in zip(prompts, llm.generate(prompts, GREEDY), strict=True):
                answer = list(result.outputs[0].token_ids)
                assert answer == tiny.logprobs(oracle, prompt + answer)[len(prompt) - 1 : -1].argmax(dim=1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_ranks_follow_a_cache_that_is_planned_again(kernels):
    whole = batches.load(MODEL, kernels=kernels)
    options = EngineOptions(MODEL, tensor_parallel_size=2, kernels=kernels, dtype="float32")
    ops, model = load_parallel(Checkpoint(MODEL), options)
    assert isinstance(ops, type(whole[1]))
    for sequences in ([tiny.prompt(5)], [tiny.prompt(50), tiny.prompt(20, seed=1)]):
        actual, expected = (torch.cat(batches.logprobs(*pair, sequences)) for pair in ((model, ops), whole))
        assert torch.allclose(actual, expected, atol=1e-3)
    del model
    assert not followers()


@pytest.mark.slow
@pytest.mark.parametrize(("case", "recorded"), [("phi3", True), ("mixtral", False)])
@pytest.mark.parametrize("scheme", ["blocks-across-shards", "rounded-outputs"])
def test_steps_that_span_ranks_give_the_same_bits_alone_and_in_a_batch(tmp_path, case, recorded, scheme):
    tiny.write(tmp_path, CASES[case][0], **copy.deepcopy(CASES[case][1]))
    with batches.edited_config(tmp_path) as config:
        config["quantization_config"] = SPANNING[scheme]
    prompts, scores = [tiny.prompt(length, seed=length) for length in (40, 7, 21)], []
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    settings = {"load_format": "dummy", "dtype": "float32", "max_num_batched_tokens": 32, "threads": 4}
    for size in (1, 2):
        with LLM(tmp_path, tensor_parallel_size=size, **settings) as llm:
            assert llm._engine.runner.model.recordable == (recorded or size == 1)
            for results in (llm.generate(prompts, params), [llm.generate([one], params)[0] for one in prompts]):
                scores.append(torch.tensor([score.value for result in results for score in result.prompt_logprobs[1:]]))
    assert (scores[0] - scores[2]).abs().mean() < 1e-3
    assert torch.equal(scores[2], scores[3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("then", "why"), [("resume", None), ("kill", "its process was ended by SIGKILL"), (None, "it gave no answer")]
)
def test_a_rank_that_stops_within_a_step(monkeypatch, then, why):
    monkeypatch.setattr(shared, "PATIENCE_SECONDS", 120 if then else 10)
    before = os.listdir("/dev/shm")
    with LLM(MODEL, tensor_parallel_size=2, dtype="float32", enable_prefix_caching=False) as llm:
        expected, (rank,) = llm.generate([tiny.prompt(9)], GREEDY)[0].outputs, followers()
        assert os.listdir("/dev/shm") == before
        rank.suspend()
        if then:
            threading.Timer(1, getattr(rank, then)).start()
        with pytest.raises(PaleyError, match=f"rank 1 is lost: {why}") if why else nullcontext():
            assert llm.generate([tiny.prompt(9)], GREEDY)[0].outputs == expected
    assert not followers()


@pytest.mark.slow
def test_an_interrupted_step_never_puts_the_ranks_out_of_step_unnoticed(monkeypatch):
    def interrupted(function):
        def run(*arguments):
            function(*arguments)
            monkeypatch.undo()
            raise KeyboardInterrupt

        return run

    with LLM(MODEL, tensor_parallel_size=2, dtype="float32", enable_prefix_caching=False) as llm:
        expected = llm.generate([tiny.prompt(9)], GREEDY)[0].outputs
        for owner, name in ((Tape, "run"), (Ranks, "send")):
            assert llm.generate([tiny.prompt(9)], GREEDY)[0].outputs == expected
            monkeypatch.setattr(owner, name, interrupted(getattr(owner, name)))
            with pytest.raises(KeyboardInterrupt):
                llm.generate([tiny.prompt(20, seed=1)], GREEDY)
        with pytest.raises(PaleyError, match="out of step"):
            llm.generate([tiny.prompt(9)], GREEDY)


@pytest.mark.slow
def test_ranks_share_a_temporary_file_where_a_sandbox_refuses_memory_files(monkeypatch):
    with LLM(MODEL, dtype="float32") as llm:
        (expected,) = llm.generate([tiny.prompt(9)], GREEDY)
    monkeypatch.setattr(os, "memfd_create", Mock(side_effect=PermissionError), raising=False)
    with LLM(MODEL, tensor_parallel_size=2, dtype="float32") as llm:
        assert llm.generate([tiny.prompt(9)], GREEDY)[0].outputs[0].token_ids == expected.outputs[0].token_ids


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
