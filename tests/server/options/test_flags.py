import re
from dataclasses import fields

import pytest

from paley.errors import PaleyError
from paley_server.options import flags
from paley_server.options.vllm import NEEDLESS, OVERRIDES, UNSUPPORTED
from tests.server.options import cli_page

CONFIG = """\
# café
model: org/name
revision: 0123456
max_model_len: 8K
served-model-name: [a, 7]
no-enable-prefix-caching: true
enforce-eager: yes
seed:
override-generation-config: {temperature: 0.5, do_sample: true}
default-chat-template-kwargs: '{"enable_thinking": false}'
"""


def read(line, **environment):
    return flags.read(line.split(), environment)[0]


def test_every_setting_has_a_flag_and_every_flag_a_meaning():
    settings = {field.name for part in flags.PARTS.values() for field in fields(part)}
    assert flags.SERVE.options.keys() == settings | OVERRIDES.keys() | NEEDLESS.keys() | UNSUPPORTED.keys()


def test_the_docs_are_current():
    assert cli_page.PAGE.read_text() == cli_page.rewritten(), "run `make docs`"


def test_defaults():
    setup = read("org/name")
    assert (setup.http.host, setup.http.port, setup.api.served_model_name) == ("127.0.0.1", 8000, ("org/name",))
    assert (setup.service.stall_timeout, setup.engine.max_model_len, setup.api.api_key) == (300, None, ())


def test_a_command_line_written_for_vllm():
    line = (
        "--model org/name --served_model_name a_b c --api-key=k_1 --api-key k2 --dtype half --max_model_len=8k -tp 1 "
        '--allowed-origins ["x","y"] --no-enable-prefix-caching --enforce_eager=true --seed -1 --root-path /llm '
        "--swap-space 4 --trust-remote-code --enable-auto-tool-choice -q compressed-tensors --cpu-offload-gb 0"
    )
    setup, notices = flags.read(line.split(), {})
    engine, api = setup.engine, setup.api
    assert (engine.model, engine.dtype, engine.max_model_len, engine.seed) == ("org/name", "float16", 8000, -1)
    assert (engine.enable_prefix_caching, engine.enforce_eager, engine.quantization) == (
        False,
        True,
        "compressed-tensors",
    )
    assert (api.served_model_name, api.api_key, api.allowed_origins) == (("a_b", "c"), ("k_1", "k2"), ("x", "y"))
    assert api.root_path == "/llm"
    assert {notice.split()[0] for notice in notices} == {
        "--swap-space",
        "--trust-remote-code",
        "--enable-auto-tool-choice",
        "--quantization",
        "--tensor-parallel-size",
    }


@pytest.mark.parametrize(
    ("text", "length"), [("8k", 8000), ("8K", 8192), ("25.6k", 25_600), ("1M", 2**20), ("auto", None), ("-1", None)]
)
def test_lengths(text, length):
    assert read(f"m --max-model-len {text}").engine.max_model_len == length


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")], ids=["unix", "notepad", "ps"]
)
def test_a_config_file_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "c.yaml").write_text(CONFIG, encoding=encoding, newline=newline)
    same = (
        "org/name --revision 0123456 --max-model-len 8192 --served-model-name a 7 --no-enable-prefix-caching "
        '--enforce-eager --override-generation-config {"temperature":0.5,"do_sample":true} '
        '--default-chat-template-kwargs {"enable_thinking":false}'
    )
    assert read(f"--config {tmp_path}/c.yaml") == read(same)


def test_the_command_line_wins_over_the_environment_and_that_over_the_file(tmp_path):
    (tmp_path / "c.yaml").write_text("model: file\nport: 1\nthreads: 1\nseed: 1\napi-key: file")
    setup = read("line --port 3", PALEY_CONFIG=f"{tmp_path}/c.yaml", PALEY_PORT="2", PALEY_THREADS="2", PALEY_SEED="")
    assert (setup.engine.model, setup.http.port, setup.engine.threads, setup.engine.seed) == ("line", 3, 2, 1)
    assert setup.api.api_key == ("file",)


def test_the_environment():
    assert read("m", VLLM_API_KEY="old", PALEY_API_KEY="").api.api_key == ("old",)
    assert read("m", VLLM_API_KEY="old", PALEY_API_KEY='["a", "b"]').api.api_key == ("a", "b")
    assert read("m", PALEY_ENABLE_PREFIX_CACHING="False\r").engine.enable_prefix_caching is False
    assert read("m", PALEY_PORT="tcp://paley:80").http.port == 8000
    with pytest.raises(PaleyError, match="PALEY_THREADS must be a whole number"):
        read("m", PALEY_THREADS="many")


def test_adapters_are_named_as_in_vllm():
    modules = ["a=org/x=1", '{"name": "b", "path": "./y", "base_model_name": "m"}']
    setup, notices = flags.read(["m", "--enable-lora", "--lora-modules", *modules, "--max-lora-rank", "64"], {})
    assert setup.engine.adapters == {"a": "org/x=1", "b": "./y"}
    assert [notice.split()[0] for notice in notices] == ["--max-lora-rank"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "Name the model"),
        ("m --max-model-length 8", "nearest is --max-model-len"),
        ("--prot=80 m", "nearest is --port"),
        ("m --max-num 8", "Unknown flag --max-num"),
        ("m other", "Unexpected argument 'other'"),
        ("m --model other", "Two models"),
        ("m --port", "--port"),
        ("m --port 65536", "from 0 to 65535"),
        ("m --max-model-len 1.5", "whole number"),
        ("m --stall-timeout nan", "above 0"),
        ("m --dtype int8", "one of auto"),
        ("m --api-key=", "--api-key"),
        ("m --enforce-eager=maybe", "true or false"),
        ("m --override-generation-config [1]", "JSON object"),
        ("m --block-size 24", "multiple of 16"),
        ("m -pp 2", "--pipeline-parallel-size is not supported"),
        ("m --lora-modules a=b", "needs --enable-lora"),
        ("m --enable-lora --lora-modules b", "must be NAME=PATH"),
        ("m --enable-lora --lora-modules a=b a=c", "the name a twice"),
        ("m --enable-lora --lora-modules m=b", "the model's own name"),
        ("m --enable-lora --lora-modules a=b --also a=n", "Two models are named 'a'"),
        ("m --cpu-offload-gb 4", "not offloaded"),
        ("m --config /no/such.yaml", "Cannot read"),
    ],
)
def test_a_refusal_names_its_cause(line, words):
    with pytest.raises(PaleyError, match=words):
        read(line)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("max-model-length: 8", "nearest is max-model-len"),
        ("port: [1", "not valid YAML"),
        ("port:8000", "flag: value"),
        ("port: eighty", "port in .* must be"),
        ("1: 2", "Unknown key '1'"),
        *((f"api-key:{empty}", "api-key in .* (is empty|must be)") for empty in ("", " ~", " ''", " []", " ['']")),
    ],
)
def test_a_bad_config_file_names_its_cause(tmp_path, content, words):
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(PaleyError, match=words):
        read(f"m --config {tmp_path}/c.yaml")


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("--disable-prefix-caching", "--no-enable-prefix-caching"),
        ("--no-prefix-caching", "--no-enable-prefix-caching"),
        ("--prefix-caching", "--enable-prefix-caching"),
        ("--enable-log-stats", "--no-disable-log-stats"),
        ("--tensor-parallel", "--tensor-parallel-size"),
        ("--gpu-mem-util", "--gpu-memory-utilization"),
        ("--kv-cache-memory", "--kv-cache-memory-bytes"),
        ("--quantisation", "--quantization"),
        ("--apikey", "--api-key"),
        ("--ctx-size", "--max-model-len"),
        ("--max-tokens", "--override-generation-config"),
        ("--tp", "--tensor-parallel-size"),
        ("--n-gpu-layers", None),
        ("--enable-sleep-mode", None),
        ("--frobnicate", None),
        ("-z", None),
    ],
)
def test_a_hint_keeps_the_sense_or_is_left_out(typed, hint):
    with pytest.raises(PaleyError, match=f"Unknown flag {typed}") as refusal:
        read(f"m {typed} 1")
    found = re.search(r"The nearest is (\S+?)\.? ", str(refusal.value))
    assert (found and found[1]) == hint


def test_flags_from_vllms_recipes_work_or_say_what_happens_instead(tmp_path):
    (tmp_path / "c.yaml").write_text("async-scheduling: true\ncompilation-config: {a: 1}\nstream-interval: 20")
    line = (
        f"m --config {tmp_path}/c.yaml --limit-mm-per-prompt image=0 audio=0 -ep -O3 --tokenizer_mode mistral "
        "--mm-processor-kwargs.size.longest_edge 9 --runner generate --uvicorn-log-level warning"
    )
    setup, notices = flags.read(line.split(), {})
    assert setup.logs.uvicorn_log_level == "warning" and len(notices) == 7
    assert any(notice.startswith("--limit-mm-per-prompt has no effect. Paley has its own") for notice in notices)
    for refused in ("--task reward", "--ssl-cert-reqs 2", "--logprobs-mode processed_logits", "--hf-token secret"):
        with pytest.raises(PaleyError, match=f"{refused.split()[0]} is not supported") as refusal:
            read(f"m {refused}")
        assert "secret" not in str(refusal.value)


def test_json_by_dotted_keys_and_by_older_flags():
    expected = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "rope_theta": 1e6}
    for line in (
        '--hf-overrides {"rope_scaling":{"rope_type":"yarn","factor":4.0},"rope_theta":1e6}',
        "--hf_overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor=4.0 --rope-theta 1e6",
        '--rope-scaling {"rope_type":"yarn","factor":4.0} --hf-overrides.rope_theta 1e6',
    ):
        assert read(f"m {line}").engine.hf_overrides == expected
    assert read("m --speculative-config.method ngram").engine.speculative_config == '{"method": "ngram"}'
    with pytest.raises(PaleyError, match="not both"):
        read("m --hf-overrides {} --hf-overrides.a 1")
