"""What docs/architecture.md calls public. These lists only grow: programs written for a release rely on each name."""

import ast
import inspect
from dataclasses import fields
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import paley
from paley.options import EngineOptions
from paley.text.tokenizer import Tokenizer
from paley_server import cli
from paley_server.options import flags
from tests.commands import run
from tests.server.kit import staged
from tests.server.support import ROOT, TINY

KEYWORDS = """revision tokenizer download_dir device threads tensor_parallel_size kernels dtype quantization model_impl
load_format seed max_model_len max_num_seqs max_num_batched_tokens gpu_memory_utilization kv_cache_memory_bytes
kv_cache_dtype block_size num_gpu_blocks_override enable_prefix_caching enforce_eager speculative_config hf_overrides
runner pooler_config enable_lora lora_modules batch_invariant"""
SERVE = f"""{KEYWORDS} model replicas ray_address served_model_name api_key allowed_origins max_logprobs chat_template
default_chat_template_kwargs generation_config override_generation_config tool_call_parser reasoning_parser
strict_control_tokens enable_force_include_usage enable_per_request_metrics enable_tokenizer_info_endpoint config host
port root_path ssl_keyfile ssl_certfile max_num_queued_reqs max_request_bytes send_timeout stall_timeout
shutdown_timeout log_level log_format enable_log_requests disable_log_stats disable_uvicorn_access_log
enable_auto_tool_choice enable_chunked_prefill enable_prompt_tokens_details enable_request_id_headers
disable_log_requests swap_space trust_remote_code pipeline_parallel_size data_parallel_size
cpu_offload_gb also allowed_media_domains language_model_only mm_processor_kwargs"""
TO_RUN = "revision download_dir tokenizer device kernels dtype kv_cache_dtype quantization model_impl"
# A command's flags that are variables too, and its other flags.
COMMANDS = {
    "serve": (SERVE, "no_enable_prefix_caching"),
    "chat": (f"{KEYWORDS} api_key", "model model_name system_prompt temperature max_tokens extra_body config"),
    "batch": (KEYWORDS, "model also config"),
    "inspect": (TO_RUN, "json"),
    "quantize": ("revision download_dir", "scheme hadamard no_hadamard group_size overwrite bits size calibration"),
    "eval": (f"{TO_RUN} threads", "text against window windows json plot"),
    "bench": (
        "api_key",
        """model chat concurrency rate sweep requests prompt_tokens prefix_tokens prefixes prompts output_tokens
        ignore_eos no_ignore_eos extra_body seed timeout json plot""",
    ),
}
ROUTES = {
    "POST": """/v1/chat/completions /v1/completions /v1/responses /v1/messages /v1/messages/count_tokens /tokenize
    /detokenize /infill /v1/embeddings /v1/score /score /v1/rerank /v2/rerank /rerank""",
    "GET": "/v1/models /v1/models/model /tokenizer_info /version /health /ping /metrics /docs /openapi.json / /status",
}
METRICS = {
    "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc gpu_cache_usage_perc cache_config_info",
    "counter": "prompt_tokens generation_tokens num_preemptions prefix_cache_queries prefix_cache_hits request_success",
    "histogram": """time_to_first_token_seconds inter_token_latency_seconds time_per_output_token_seconds
    request_time_per_output_token_seconds e2e_request_latency_seconds request_queue_time_seconds
    request_prefill_time_seconds request_decode_time_seconds request_inference_time_seconds request_prompt_tokens
    request_generation_tokens iteration_tokens_total""",
}
FIELDS = {
    "SamplingParams": """n max_tokens min_tokens temperature top_p top_k min_p presence_penalty frequency_penalty
    repetition_penalty logit_bias seed logprobs prompt_logprobs stop stop_token_ids ignore_eos
    include_stop_str_in_output skip_special_tokens""",
    "Generation": "prompt_token_ids outputs prompt_logprobs",
    "Completion": "index text token_ids logprobs finish_reason",
    "Embedding": "prompt_token_ids embedding",
    "Logprob": "value top",
}


def missing(names, found):
    return set(names.split()) - set(found)


@pytest.mark.parametrize("name", COMMANDS)
def test_commands_flags_and_variables(name):
    with_variables, others = COMMANDS[name]
    words = run(name, "--help").stdout.replace(",", " ").split()
    assert not missing(f"{with_variables} {others}", (word[2:].replace("-", "_") for word in words if word[:2] == "--"))
    assert not missing(with_variables, (word[7:-1].lower() for word in words if word.startswith("[PALEY_")))


def test_the_program_and_its_other_spellings():
    (script,) = entry_points(group="console_scripts", name="paley")
    assert script.load() is cli.main and run("--version").stdout[0].isdigit()
    setup, _ = flags.read(["m", "-q", "hqq4", "-tp", "2", "-pp", "1", "-dp", "1"], {"VLLM_API_KEY": "key"})
    assert (setup.engine.quantization, setup.engine.tensor_parallel_size, setup.api.api_key) == ("hqq4", 2, ("key",))


@pytest.mark.parametrize("variable", ["PALEY_CACHE_DIR", "PALEY_CPU_INSTRUCTIONS"])
def test_the_kernels_variables(variable):
    assert any(f'"{variable}"' in file.read_text() for file in (ROOT / "kernels").rglob("*.py"))


def test_routes_and_metrics():
    with staged(Tokenizer.load(EngineOptions(TINY))) as stage:
        http = stage.set(enable_tokenizer_info_endpoint=True).http
        for method, paths in ROUTES.items():
            statuses = {path: http.request(method, path).status_code for path in paths.split()}
            assert statuses == dict.fromkeys(statuses, 200 if method == "GET" else 400)
        families = {family.name: family for family in text_string_to_metric_families(http.get("/metrics").text)}
    assert "paley:http_requests" in families
    for kind, names in METRICS.items():
        for family in (families[f"vllm:{name}"] for name in names.split()):
            assert family.type == kind
            assert family.samples[0].labels.items() >= {"model_name": "model", "engine": "0"}.items()


def test_python_names():
    assert not missing(KEYWORDS, (field.name for field in fields(EngineOptions)))
    for name, its_fields in FIELDS.items():
        assert not missing(its_fields, inspect.signature(getattr(paley, name)).parameters)
    assert not missing("generate chat embed score close __enter__ __exit__", vars(paley.LLM))
    assert list(inspect.signature(paley.LLM.generate).parameters)[:3] == ["self", "prompts", "params"]
    assert all("adapter" in inspect.signature(method).parameters for method in (paley.LLM.generate, paley.LLM.chat))
    assert issubclass(paley.LoadError, paley.PaleyError) and issubclass(paley.InvalidRequest, paley.PaleyError)
    assert issubclass(paley.InvalidRequest, ValueError) and paley.InvalidRequest("why", "n").param == "n"


def test_the_serve_application():
    """Read and not imported, since Ray is optional. The slow tests run it."""
    folder = Path(find_spec("paley_server").origin).with_name("replicas")
    functions = [node for node in ast.parse((folder / "application.py").read_text()).body if hasattr(node, "args")]
    assert ("build", ["args"]) in [(node.name, [one.arg for one in node.args.args]) for node in functions]
    assert (folder / "__main__.py").exists()
    assert "paley_server.replicas.application:build" in (ROOT / "docker/ray-serve.yaml").read_text()
