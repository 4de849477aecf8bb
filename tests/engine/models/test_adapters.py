"""LoRA adapters: their values against PEFT, their bits under any load, and what is refused."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from paley import LLM, InvalidRequest, LoadError, SamplingParams
from paley.messages import Request
from tests import adapters, tiny
from tests.engine.core.test_invariance import alone, random_requests
from tests.engine.driving import FIXTURES, answers, engine
from tests.engine.models import batches
from tests.engine.models.test_compressed import compress, write

WEIGHTS = "adapter_model.safetensors"
SETTINGS = {
    "plain": {},
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"layers.0.self_attn.v_proj": 17, "v_proj": 2},
        "alpha_pattern": {r"^model\.layers\.1\.mlp\..*": 1.5},
    },
    "sparse": {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1], "r": 3},
}
SCORED = SamplingParams(max_tokens=5, temperature=0, logprobs=0, prompt_logprobs=0)


def exact(model, modules, **options):
    options = {"kernels": "reference", "dtype": "float32", "max_model_len": 128, "max_num_seqs": 8, **options}
    return engine(model, enable_lora=True, lora_modules=modules, **options)


def worst_error(model, modules, oracles, **options):
    """All adapters and the base share steps of prompts' chunks and of single tokens. `oracles` has the base at None."""
    prompts = [tiny.prompt(21 + 3 * number, number) for number in range(len(oracles))]
    requests = [Request(number, prompts[number], SCORED, adapter=name) for number, name in enumerate(oracles)]
    with exact(model, modules, max_num_batched_tokens=32, **options) as running:
        found = answers(running, requests)
    errors = []
    for request, answer in zip(requests, found, strict=True):
        tokens = request.prompt + answer.tokens
        ours = torch.tensor([score.value for score in answer.prompt_logprobs + answer.logprobs])
        own, base = (tiny.logprobs(oracles[n], tokens)[range(len(ours)), tokens[1:]] for n in (request.adapter, None))
        assert request.adapter is None or (own - base).abs().max() > 0.1, "the adapter does too little to be tested"
        errors.append(float((ours - own).abs().max()))
    return max(errors)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, oracle):
    """The folders of adapters for `llama`, and their oracles."""
    modules = {name: tmp_path_factory.mktemp(name) for name in SETTINGS}
    oracles = {name: adapters.write(modules[name], oracle, len(name), **SETTINGS[name]) for name in SETTINGS}
    return modules, {**oracles, None: oracle}


@pytest.fixture
def copied(trained, tmp_path):
    return shutil.copytree(trained[0]["plain"], tmp_path / "adapter")


@pytest.mark.parametrize(
    "kernels", ["reference", "cpu", pytest.param("triton", marks=[pytest.mark.triton, pytest.mark.slow])]
)
def test_adapters_in_one_batch_match_peft(llama, trained, kernels):
    assert worst_error(llama, *trained, kernels=kernels) < 1e-4


@pytest.mark.parametrize("kernels", ["reference", batches.CPU])
def test_on_a_rotated_four_bit_base(tmp_path, kernels):
    base = compress(write(tmp_path / "base", "qwen3"), transforms=True)
    oracles = {"a": adapters.write(tmp_path / "a", base), None: base}
    assert worst_error(tmp_path / "base", {"a": tmp_path / "a"}, oracles, kernels=kernels) < 2e-4


def linear_modules(model):
    """All that Paley adapts."""
    linear = [name for name, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]
    left_out = ("lm_head", "kv_b_proj", "vis", "connector", "projector", "audio")
    return [name for name in linear if not any(word in name for word in left_out)]


@pytest.mark.parametrize(
    "family",
    [
        *("qwen3_5_text", "gpt2", "phi3", "idefics3"),
        *(
            pytest.param(family, marks=pytest.mark.slow)
            for family in ("qwen3_5", "qwen3_next", "gemma4_text", "lfm2", "deepseek_v3", "gpt_oss", "mistral3")
        ),
    ],
)
def test_hybrids_wrappers_and_fused_and_transposed_modules(tmp_path, family):
    folder = (write if family in ("gpt2", "phi3") else tiny.write_family)(tmp_path / "base", family)
    base = tiny.oracle(folder)
    adapted = adapters.write(tmp_path / "a", base, target_modules=linear_modules(base), fan_in_fan_out=family == "gpt2")
    assert worst_error(folder, {"a": tmp_path / "a"}, {"a": adapted, None: base}) < 5e-4


def test_other_prefixes_untrained_towers_and_pickles_change_nothing(llama, trained, copied):
    tensors = {name.replace(".model.model.", ".model.language_model.model."): t for name, t in read(copied).items()}
    tower = "base_model.model.vision_tower.layers.0.self_attn.q_proj"
    tensors |= {f"{tower}.lora_A.weight": torch.ones(6, 9), f"{tower}.lora_B.weight": torch.zeros(9, 6)}
    torch.save(tensors, copied / "adapter_model.bin")
    (copied / WEIGHTS).unlink()
    assert worst_error(llama, [f"a={copied}"], {"a": trained[1]["plain"], None: trained[1][None]}) < 1e-4


@pytest.fixture(scope="module")
def for_fixtures(tmp_path_factory):
    base = tiny.oracle(FIXTURES / "bf16")
    modules = {name: tmp_path_factory.mktemp(name) for name in ("plain", "patterns")}
    for name, folder in modules.items():
        adapters.write(folder, base, len(name), **SETTINGS[name])
    return modules


@pytest.mark.parametrize("model", ["quip-w4a16", pytest.param("bf16", marks=pytest.mark.slow)])
def test_bits_are_the_same_under_any_load_and_beside_any_adapters(for_fixtures, model):
    draw, folder = random.Random(0), FIXTURES / model
    requests = [replace(each, adapter=draw.choice([None, *for_fixtures])) for each in random_requests(draw, 24)]
    expected = {}
    for name in (None, *for_fixtures):
        own = [request for request in requests if request.adapter == name]
        options = {"enable_lora": True, "lora_modules": {name: for_fixtures[name]}} if name else {}
        expected |= zip((request.id for request in own), alone(folder, own, **options), strict=True)
    crowded = {"threads": 2, "max_num_batched_tokens": 37, "num_gpu_blocks_override": 24, "speculative_config": "ngram"}
    with engine(folder, enable_lora=True, lora_modules=for_fixtures, **crowded) as running:
        assert answers(running, requests, 3) == [expected[request.id] for request in requests]
        stats = running.stats()
    assert stats.total_preemptions and stats.total_prefix_hits and stats.total_draft_tokens


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_unified_text"])
def test_pages_windows_and_states_are_reused_only_by_the_same_adapter(tmp_path, family):
    base = tiny.oracle(tiny.write_family(tmp_path / "base", family))
    adapters.write(tmp_path / "a", base)
    request = Request(0, tiny.prompt(40), SamplingParams(max_tokens=1))
    with exact(tmp_path / "base", dict.fromkeys("ab", tmp_path / "a")) as running:
        found = [answers(running, [replace(request, adapter=name)])[0] for name in ("a", None, "b") * 2]
    assert [answer.cached_tokens for answer in found] == [0, 0, 0, 32, 32, 32]


def test_llm_takes_an_adapter_for_all_prompts_or_for_each(llama, trained):
    modules, oracles = trained
    prompt, first = tiny.prompt(9), SamplingParams(max_tokens=1, temperature=0, logprobs=0)
    with LLM(llama, kernels="reference", dtype="float32", enable_lora=True, lora_modules=modules) as llm:
        found = llm.generate([prompt] * 2, first, adapter=[None, "sparse"])
        found += llm.chat([{"role": "user", "content": "Hi"}], first, adapter="plain")
        for name, generation in zip((None, "sparse", "plain"), found, strict=True):
            best = tiny.logprobs(oracles[name], generation.prompt_token_ids)[-1].max()
            assert generation.outputs[0].logprobs[0].value == pytest.approx(float(best), abs=1e-4)
        for wrong, message in (("other", "'other' is not among those loaded"), (["plain"] * 2, "2 adapters for 1")):
            with pytest.raises(InvalidRequest, match=message):
                llm.generate(prompt, adapter=wrong)


def read(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}


def configure(folder, **settings):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("use_dora", True, r"use_dora \(DoRA\)"),
        ("modules_to_save", ["lm_head"], "modules_to_save"),
        ("bias", "lora_only", "bias is lora_only"),
        ("lora_bias", True, "lora_bias"),
        ("target_parameters", ["mlp.experts.down_proj"], "target_parameters.*experts"),
        ("layer_replication", [[0, 2]], "layer_replication"),
        ("use_next_years_variant", True, "use_next_years_variant"),
        ("peft_type", "IA3", "peft_type is IA3"),
        ("init_lora_weights", "pissa_niter_4", "init_lora_weights is pissa"),
        ("r", 4, "calls for matrices of rank 4"),
        ("lora_alpha", "8", "lora_alpha has '8'"),
        ("alpha_pattern", {"(": 2}, "alpha_pattern does not map"),
    ],
)
def test_settings_are_refused_by_name(llama, copied, key, value, message):
    configure(copied, **{key: value})
    with pytest.raises(LoadError, match=f"adapter sql: .*{message}"):
        exact(llama, {"sql": copied})


QUERIES = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"model.embed_tokens.lora_embedding_A": (6, 272)}, "the tensor model.embed_tokens.lora_embedding_A"),
        ({"model.norm.weight": (64,)}, "the tensor model.norm.weight"),
        ({"lm_head.lora_A.weight": (6, 64), "lm_head.lora_B.weight": (272, 6)}, "changes lm_head"),
        ({"model.layers.2.mlp.up_proj.lora_A.weight": (6, 64)}, "lacks the tensor model.layers.2.mlp.up_proj.lora_B"),
        ({f"{QUERIES}.lora_B.weight": (48, 6)}, rf"{QUERIES} has shape \[48, 64\], and this model's \[64, 64\]"),
    ],
)
def test_every_tensor_is_accounted_for(llama, copied, tensors, message):
    more = {f"base_model.model.{name}": torch.ones(shape) for name, shape in tensors.items()}
    save_file(read(copied) | more, copied / WEIGHTS)
    with pytest.raises(LoadError, match=message):
        exact(llama, {"sql": copied})


def test_what_cannot_take_an_adapter_says_so(llama, copied):
    for modules, options, message in [
        ({"a": copied}, {"model_impl": "transformers"}, "needs a native model"),
        ({"a": copied}, {"tensor_parallel_size": 2}, "--tensor-parallel-size"),
        ({"a": copied}, {"hf_overrides": {"balanced_channels": True}}, "balanced_channels.*--scheme"),
        ({"a": llama}, {}, "is no PEFT adapter"),
        ({"a": copied / "absent"}, {}, "is not a folder"),
    ]:
        with pytest.raises(LoadError, match=message):
            exact(llama, modules, **options)
    with pytest.raises(LoadError, match="--lora-modules needs a model that generates text"):
        LLM(llama, runner="pooling", enable_lora=True, lora_modules={"a": copied})


def test_a_base_with_fused_rotations_takes_only_its_own_adapters(for_fixtures, tmp_path):
    base, folder = FIXTURES / "spinquant-r3", shutil.copytree(for_fixtures["plain"], tmp_path / "a")
    with pytest.raises(LoadError, match=r"transform R1 is fused.*bf16"):
        exact(base, {"a": folder})
    configure(folder, base_model_name_or_path=str(base))
    with exact(base, {"a": folder}) as running:
        assert running.info.adapters == ("a",)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["bf16", "w4a16"])
def test_the_fast_mode_stays_near_the_exact_one(for_fixtures, model):
    """It keeps adapters in 16 bits on a float base, and in 8 on a quantized one."""

    def scores(name, dtype):
        with exact(FIXTURES / model, for_fixtures, kernels="cpu", dtype=dtype) as running:
            (answer,) = answers(running, [Request(0, tiny.prompt(100), SCORED, adapter=name)])
        return torch.tensor([score.value for score in answer.prompt_logprobs])

    wanted = scores("plain", "float32")
    assert (scores("plain", "auto") - wanted).abs().mean() < (scores(None, "float32") - wanted).abs().mean() / 30
