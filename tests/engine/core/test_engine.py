"""How requests end, how memory is planned, and what is refused."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from paley import LoadError, SamplingParams
from paley.hardware import host
from paley.messages import Request
from paley.options import EngineOptions
from paley.speculation.config import SpeculativeConfig
from paley_kernels.backend import Backend
from paley_kernels.cpu import CpuBackend
from paley_kernels.cpu.jit import compiler
from tests import tiny
from tests.engine.driving import answers, engine


@pytest.mark.parametrize("overlap", [False, True])
def test_an_abort_ends_a_request_once_wherever_it_is(llama, overlap):
    with engine(llama, overlap=overlap, max_num_seqs=2, max_num_batched_tokens=32) as running:
        for number, length in enumerate([5, 300, 5]):
            running.submit(Request(number, tiny.prompt(length), SamplingParams(max_tokens=100)))
        for _ in range(3):  # the first now decodes, the second is in its prompt, and the third waits
            running.step()
        for number in (0, 1, 2, 0):
            running.abort(number)
        assert running.stats().used_pages == 0
        assert [(output.id, output.finish_reason) for output in running.step()] == [(n, "abort") for n in range(3)]
        assert not running.busy


def test_a_bad_request_fails_alone(llama):
    requests = [Request(n, prompt, SamplingParams()) for n, prompt in enumerate([[1], [], [9999], [1] * 512])]
    with engine(llama) as running:
        good, *bad = answers(running, requests)
    assert good.finish_reason == "length"
    for answer, cause in zip(bad, ["empty", "vocabulary", "512 tokens"], strict=True):
        assert answer.finish_reason == "error" and cause in answer.error


def test_logits_that_are_not_numbers_are_an_error_and_not_text(llama, tmp_path):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    tensors = load_file(llama / "model.safetensors")
    # Only token 9 uses the first channel, which the first norm then overflows.
    tensors["model.embed_tokens.weight"][:, 0] = 100 * (torch.arange(tiny.VOCAB_SIZE) == 9)
    tensors["model.layers.0.input_layernorm.weight"][0] = 3e38
    save_file(tensors, tmp_path / "model.safetensors")
    scoring, sampling = SamplingParams(max_tokens=0, prompt_logprobs=0), SamplingParams(max_tokens=1)
    with engine(tmp_path) as running:
        found = answers(running, [Request(0, [9, 5], sampling), Request(1, [9, 5], scoring), Request(2, [5], sampling)])
    assert [answer.finish_reason for answer in found] == ["error", "error", "length"]
    assert "not finite" in found[0].error


def test_the_context_shrinks_to_the_cache_and_output_ends_there(llama, caplog):
    page_bytes = 2 * 2 * 16 * 2 * 16 * 2  # layers, keys and values, tokens, heads, head size, 16 bits
    with engine(llama, kv_cache_memory_bytes=8 * page_bytes) as running:
        assert (running.info.pages, running.info.max_model_len) == (8, 128)
        (answer,) = answers(running, [Request(0, [1] * 100, SamplingParams(max_tokens=None))])
    assert (len(answer.tokens), answer.finish_reason) == (28, "length")
    assert "128 tokens" in caplog.text
    with engine(llama, kv_cache_memory_bytes=8 * page_bytes, kv_cache_dtype="fp8") as running:
        assert running.info.pages == 16


def test_layers_share_their_kernels_and_no_request_compiles_one(llama, tmp_path):
    with engine(llama):
        compiled = len(compiler._compiled)
    with engine(tiny.write(tmp_path, num_hidden_layers=5)) as running:
        params = [SamplingParams(temperature=0, prompt_logprobs=2), SamplingParams(top_k=4, top_p=0.5, min_tokens=3)]
        answers(running, [Request(n, tiny.prompt(1 + 40 * n), params[n % 2]) for n in range(9)])
    assert len(compiler._compiled) == compiled


@pytest.mark.parametrize(("dtype", "least", "most"), [("fp8", 0.002, 0.1), ("int8", 0.0005, 0.015)])
def test_a_cache_of_8_bits_stays_close(llama, oracle, dtype, least, most):
    prompt = tiny.prompt(100)
    with engine(llama, kv_cache_dtype=dtype) as running:
        (answer,) = answers(running, [Request(0, prompt, SamplingParams(prompt_logprobs=0))])
    expected = tiny.logprobs(oracle, prompt)[range(99), prompt[1:]]
    assert least < (torch.tensor([value for value, _ in answer.prompt_logprobs]) - expected).abs().mean() < most


def test_kernels_with_no_int8_cache_refuse_it(llama, monkeypatch):
    monkeypatch.setattr(CpuBackend, "has_int8_cache", Backend.has_int8_cache)
    with pytest.raises(LoadError, match="--kv-cache-dtype int8 is not implemented for the cpu kernels"):
        engine(llama, kv_cache_dtype="int8")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_len": 513}, "512 positions"),
        ({"max_model_len": 500, "kv_cache_memory_bytes": 10_000}, "too little memory for --max-model-len"),
        ({"kv_cache_memory_bytes": 10}, "not one KV cache page"),
        ({"kv_cache_memory_bytes": 2**60}, "too little memory for --kv-cache-memory-bytes"),
        ({"block_size": 8}, "multiple of 16"),
        ({"dtype": "int8"}, "--dtype int8"),
        ({"speculative_config": '{"method": "eagle"}'}, "'eagle' is not implemented"),
        ({"speculative_config": {"draft_tensor_parallel_size": 2}}, "draft_tensor_parallel_size"),
        ({"speculative_config": {"num_speculative_tokens": 0}}, "at least 1"),
        ({"speculative_config": "{method: ngram}"}, "JSON object"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(llama, options, cause):
    with pytest.raises(LoadError, match=cause):
        engine(llama, **options)


def test_speculative_config_takes_vllm_spellings():
    parsed = SpeculativeConfig.parse('{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 2}')
    assert parsed == SpeculativeConfig(num_speculative_tokens=5, prompt_lookup_min=2, prompt_lookup_max=2)
    assert SpeculativeConfig.parse({"model": "small"}).method == "draft_model"
    assert EngineOptions("model", dtype="half").dtype == "float16"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/task",
            {
                "pod/cpu.max": "50000 100000",
                "pod/memory.max": "5000",
                "pod/memory.stat": "anon 1000\nfile 3000",
                "pod/task/cpu.max": "max 100000",
                "pod/task/memory.max": "max",
                "pod/task/memory.stat": "anon 1000",
            },
        ),
        (
            "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1",
            {
                "cpu/cpu.cfs_quota_us": "100000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.stat": "total_cache 3000\ntotal_rss 1000",
            },
        ),
    ],
)
def test_container_limits_count(tmp_path, monkeypatch, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    assert (host.usable_cores(), host.free_memory()) == (1, 4000)
