import json
import logging
import re
import subprocess
import sys

import pytest

from benchmarks.serving import wait_for
from paley_server.telemetry import logs
from tests.server.support import KEY, frozen, post

HISTOGRAMS = (
    "time_to_first_token_seconds",
    "request_time_per_output_token_seconds",
    "e2e_request_latency_seconds",
    "request_queue_time_seconds",
    "request_prefill_time_seconds",
    "request_decode_time_seconds",
    "request_inference_time_seconds",
    "request_prompt_tokens",
    "request_generation_tokens",
)


def entries(server):
    return [json.loads(line) for line in server.log().splitlines()]


def test_metrics_count_what_was_served(tight):
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 10,
        "request_success_total": 2,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "prompt_tokens_cached_total": 32,
        "request_prefill_kv_computed_tokens_sum": 48,
        "request_prompt_tokens_sum": 80,
        "request_generation_tokens_sum": 10,
        "inter_token_latency_seconds_count": 8,
        "time_per_output_token_seconds_count": 8,
        "iteration_tokens_total_sum": 40 + 4 + 8 + 4,
        **{f"{name}_count": 2 for name in HISTOGRAMS},
    }

    def read():
        return {name: tight.metric(f"vllm:{name}", model_name="model", engine="0") for name in expected}

    before = read()
    for _ in range(2):
        tight.complete(prompt=list(range(100, 140)), max_tokens=5, ignore_eos=True)
    assert {name: value - before[name] for name, value in read().items()} == expected
    assert tight.metric("vllm:cache_config_info", block_size="16", num_gpu_blocks="24") == 1
    assert tight.metric("vllm:gpu_cache_usage_perc") == 0


def test_a_stop_string_counts_as_a_stop_and_not_an_abort(tight):
    before = tight.metric("vllm:request_success_total", finished_reason="stop")
    assert (
        tight.complete(prompt="The", max_tokens=300, temperature=0, stop=" ")["choices"][0]["finish_reason"] == "stop"
    )
    assert tight.metric("vllm:request_success_total", finished_reason="stop") == before + 1


def test_replies_are_counted_by_route_and_paths_make_no_labels(tight):
    tight.http.get("/minted")
    tight.http.get("/v1/models/minted")
    tight.http.post("/v1/completions", json={"prompt": ""})
    assert tight.metric("paley:http_requests_total", route="/v1/completions", status="400") >= 1
    assert tight.metric("paley:http_requests_total", status="404") >= 2
    assert "minted" not in tight.http.get("/metrics").text


@pytest.mark.parametrize("path", ["/health", "/ping", "/metrics"])
def test_probes_need_no_key(roomy, path):
    assert roomy.http.get(path, headers={"authorization": ""}).status_code == 200


def test_a_plain_request_id_is_echoed_and_any_other_replaced(roomy):
    assert roomy.http.get("/nowhere", headers={"x-request-id": "mine-1"}).headers.get_list("x-request-id") == ["mine-1"]
    given = ["", "", "a" * 129, "two words"]
    ids = {roomy.http.get("/health", headers={"x-request-id": id}).headers["x-request-id"] for id in given}
    assert len(ids) == 4 and all(re.fullmatch("[0-9a-f]{32}", id) for id in ids)


def test_json_logs_carry_the_request_id_and_neither_prompt_nor_key(roomy):
    roomy.http.post("/v1/completions", json={"prompt": "confidential"}, headers={"x-request-id": "find-me"})
    (entry,) = wait_for(lambda: [entry for entry in entries(roomy) if entry.get("request_id") == "find-me"])
    assert (entry["method"], entry["path"], entry["status"]) == ("POST", "/v1/completions", 200)
    assert "confidential" not in roomy.log() and KEY not in roomy.log()


def test_the_log_says_what_was_chosen_and_how_busy_the_engine_is(tight):
    tight.complete(prompt="The")
    for words in ("context of 384 tokens", "Device cpu", "384 tokens in 24 pages", f"Ready at {tight.url}/v1"):
        assert words in tight.log()
    wait_for(lambda: re.search(r"output \d+ tokens/s, \d+ running", tight.log()))


def test_text_from_a_user_cannot_forge_a_log_line():
    record = logging.makeLogRecord({"msg": "%s", "args": ("a\nERROR \x1b[2J\u2028b",), "levelname": "INFO"})
    assert logs.TextFormatter().format(record).endswith(r"a\nERROR \x1b[2J\u2028b")


def test_a_prompts_choices_are_counted_together(tight):
    expected = {
        "request_params_n_count": 2,
        "request_params_n_sum": 6,
        "request_max_num_generation_tokens_count": 2,
        "request_max_num_generation_tokens_sum": 8,
        "request_params_max_tokens_sum": 24,
    }
    before = {name: tight.metric(f"vllm:{name}") for name in expected}
    tight.complete(prompt=["a", "b"], n=3, max_tokens=4, ignore_eos=True)
    assert {name: tight.metric(f"vllm:{name}") - before[name] for name in expected} == expected


def test_requests_are_in_the_gauges_before_the_engine_has_ended_a_step(tight):
    with frozen(tight.engine()), post(tight, {"prompt": "The", "n": 3}):
        wait_for(lambda: tight.metric("vllm:num_requests_waiting") == 3)
    tight.wait_until_idle()


@pytest.mark.parametrize("path", ["/health", "/ping", "/metrics"])
def test_probes_answer_head(roomy, path):
    reply = roomy.http.head(path, headers={"authorization": ""})
    assert (reply.status_code, reply.content) == (200, b"")


def test_the_docs_page_loads_nothing_from_elsewhere(tight):
    links = re.findall(r"(?:src|href)=\"([^\"]+)", tight.http.get("/docs").text)
    assert len(links) >= 2 and all(link.startswith("/") for link in links)
    assert {tight.http.get(link).status_code for link in links} == {200}


def test_uvicorns_level_also_sets_the_line_for_each_request():
    code = "logs.configure(LogOptions(uvicorn_log_level='warning')); [getLogger(n).info(n) for n in sys.argv[1:]]"
    imports = "import sys; from logging import *; from paley_server.telemetry.logs import LogOptions; "
    imports += "from paley_server.telemetry import logs; "
    done = subprocess.run([sys.executable, "-c", imports + code, "paley.access", "paley.server"], capture_output=True)
    assert [line.split()[-1] for line in done.stderr.splitlines()] == [b"paley.server"]


def test_guesses_are_counted(tight):
    names = [f"vllm:spec_decode_num_{name}_total" for name in ("drafts", "accepted_tokens", "draft_tokens")]
    before = [tight.metric(name) for name in names]
    tight.complete(prompt=[7] * 20, max_tokens=30, logit_bias={"7": 100}, temperature=0)  # Every guess is right.
    drafts, accepted, guessed = (tight.metric(name) - old for name, old in zip(names, before, strict=True))
    assert 0 < drafts < accepted == guessed < 30
