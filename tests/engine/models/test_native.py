"""Every native architecture against transformers, on tiny random models."""

import copy
import subprocess
import sys
from dataclasses import is_dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from paley.models.families import FAMILIES, describe
from tests import tiny
from tests.engine.models import batches

WINDOW = {"sliding_window": 20}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 40}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + i / 4 for i in range(6)],
    "long_factor": [2.0 + 3 * i for i in range(6)],
}
GEMMA3 = {"head_dim": 24, "query_pre_attn_scalar": 20, "num_hidden_layers": 3, "sliding_window_pattern": 2, **WINDOW}
GPT2 = dict.fromkeys(("intermediate_size", "num_key_value_heads"), ...)
NO_USABLE_DEFAULT = {
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128},
}


def rope(rope_type, **settings):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **settings}}


CASES = {
    "llama": ("llama", {}),
    "llama-biased-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-odd-sizes": (
        "llama",
        {"hidden_size": 75, "intermediate_size": 101, "vocab_size": 277, "head_dim": 22, "hidden_act": "gelu"}
        | {"num_attention_heads": 3, "num_key_value_heads": 1},
    ),
    "llama-linear": ("llama", rope("linear", factor=3.0)),
    "llama-dynamic": ("llama", rope("dynamic", factor=3.0)),
    "llama-3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    ),
    "mistral": ("mistral", WINDOW),
    "qwen2": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, **WINDOW}),
    "qwen2-yarn": ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=128) | WINDOW),
    "qwen3": ("qwen3", {"head_dim": 32, "attention_bias": True}),
    "qwen3-yarn": (
        "qwen3",
        rope("yarn", factor=4.0, original_max_position_embeddings=128, truncate=False, mscale=2.0, mscale_all_dim=0.5),
    ),
    "gemma2": (
        "gemma2",
        {"head_dim": 24, "query_pre_attn_scalar": 20, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0}
        | WINDOW,
    ),
    "gemma3-text": ("gemma3_text", {**GEMMA3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5, **WINDOW}),
    "phi3-longrope": (
        "phi3",
        {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 80, "rope_scaling": LONGROPE},
    ),
    "gpt2": ("gpt2", GPT2),
    "gpt2-scaled-by-depth": ("gpt2", {**GPT2, "scale_attn_by_inverse_layer_idx": True, "n_inner": 72}),
    "mixtral": ("mixtral", {"num_local_experts": 5, **WINDOW}),
    "qwen3-moe": ("qwen3_moe", {"num_experts": 6, "mlp_only_layers": [0], **EXPERTS}),
    "qwen3-moe-renormalized": (
        "qwen3_moe",
        {"num_experts": 4, "norm_topk_prob": True, "use_sliding_window": True, **EXPERTS, **WINDOW},
    ),
}


def write(folder, case):
    model_type, settings = CASES[case]
    return tiny.write(folder, model_type, **copy.deepcopy(settings))


@pytest.mark.parametrize("kernels", ["reference", batches.CPU])
@pytest.mark.parametrize("case", CASES)
def test_matches_transformers(tmp_path, case, kernels):
    write(tmp_path, case)
    assert batches.error(tmp_path, kernels=kernels, model_impl="native") < 1e-4


def test_every_architecture_has_a_case():
    assert {model_type for model_type, _ in CASES.values()} | {*tiny.FAMILIES, *tiny.INNER} == set(FAMILIES)


def test_gemma3_with_a_vision_tower(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {**tiny.SIZES, **GEMMA3}
    tiny.write(tmp_path, "gemma3", **dict.fromkeys(tiny.SIZES, ...), text_config=text, vision_config=vision)
    assert batches.error(tmp_path, model_impl="native") < 1e-4


@pytest.mark.parametrize("case", ["llama-3", "qwen2", "qwen2-yarn", "gemma2", "phi3-longrope", "qwen3-moe"])
def test_config_of_transformers_4(tmp_path, case):
    expected = tiny.oracle(write(tmp_path, case))
    with batches.edited_config(tmp_path) as config:
        scaling = config.pop("rope_parameters")
        config |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
        scaling["type"] = scaling.pop("rope_type").replace("longrope", "su")
        config["rope_scaling"] = None if scaling["type"] == "default" else scaling
        config["torch_dtype"] = config.pop("dtype")
        config.pop("layer_types", None)
        if "num_local_experts" in config:
            config["num_experts"] = config.pop("num_local_experts")
    assert batches.error(tmp_path, expected, model_impl="native") < 1e-4


def test_gemma3_config_of_transformers_4(tmp_path):
    write(tmp_path, "gemma3-text")
    with batches.edited_config(tmp_path) as config:
        del config["rope_parameters"], config["layer_types"]
        config |= {"rope_theta": 900.0, "rope_local_base_freq": 30.0, "sliding_window_pattern": 3}
        config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    assert batches.error(tmp_path, model_impl="native") < 1e-4


def described(value):
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, tuple):
        return [described(item) for item in value]
    return {key: described(item) for key, item in vars(value).items()} if is_dataclass(value) else value


@pytest.mark.parametrize("model_type", [*FAMILIES, "gemma3"])
def test_defaults_are_those_of_transformers(model_type):
    given = NO_USABLE_DEFAULT.get(model_type, {})
    complete = AutoConfig.for_model(model_type, **given).to_dict()
    sizes = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    kept = sizes[:1] if model_type.startswith(("gemma", "gpt2")) else sizes
    assert described(describe({key: complete[key] for key in (*kept, *given) if key in complete})) == described(
        describe(complete)
    )


@pytest.mark.parametrize("implementation", ["native", "transformers"])
def test_longrope_takes_its_long_factors_only_when_asked(tmp_path, caplog, implementation):
    write(tmp_path, "phi3-longrope")
    assert batches.load(tmp_path, model_impl=implementation)[0].max_length == 80
    assert "--max-model-len allows up to 512" in caplog.text
    assert batches.error(tmp_path, lengths=(81, 120), max_model_len=128, model_impl=implementation) < 1e-4
    assert "long longrope factors" in caplog.text


def test_yarn_extends_the_context():
    config = AutoConfig.for_model("qwen2").to_dict() | {"rope_scaling": {"type": "yarn", "factor": 4.0}}
    assert describe(config).max_length == 4 * 32768


def renamed(folder, rename):
    tensors = load_file(folder / "model.safetensors")
    save_file({rename(name): tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("implementation", ["native", "transformers"])
def test_gpt2_as_first_published(tmp_path, implementation):
    expected = tiny.oracle(write(tmp_path, "gpt2"))
    tensors = {
        name.removeprefix("transformer."): t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()
    }
    save_file({**tensors, "h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()}, tmp_path / "model.safetensors")
    assert batches.error(tmp_path, expected, model_impl=implementation) < 1e-4


@pytest.mark.parametrize("implementation", ["native", "transformers"])
@pytest.mark.parametrize("module", ["mlp", "block_sparse_moe"])
def test_mixtral_under_the_usual_names(tmp_path, module, implementation):
    expected = tiny.oracle(write(tmp_path, "mixtral"))
    usual = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj", "block_sparse_moe": module}
    renamed(tmp_path, lambda name: ".".join(usual.get(part, part) for part in name.split(".")))
    assert batches.error(tmp_path, expected, model_impl=implementation) < 1e-4


def test_stacked_experts(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(write(tmp_path / "apart", "mixtral"))
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert batches.error(tmp_path / "stacked", model_impl="native") < 1e-4


def test_native_models_do_not_import_transformers(tmp_path):
    script = "import sys, paley.core.engine as e; e.Engine(e.EngineOptions(sys.argv[1], kernels='reference'))"
    script += "; print('transformers' in sys.modules)"
    command = [sys.executable, "-c", script, write(tmp_path, "llama")]
    assert subprocess.check_output(command, text=True).strip() == "False"
