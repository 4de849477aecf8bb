"""What is refused, what is let through, and the routes around generation."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import TypeAdapter

from paley.errors import LoadError
from paley_server.protocol import limits, replies
from paley_server.protocol.openai import CompletionRequest
from tests.server import kit
from tests.server.kit import CHAT, COMPLETIONS, CONTEXT, HI, VOCAB_SIZE, WEATHER, refusal

BASE = {CHAT: {"messages": HI}, COMPLETIONS: {"prompt": "Hi"}}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def api_paths(stage, **options):
    paths = stage.http.get("/openapi.json", **options).json()["paths"]
    return {path: methods for path, methods in paths.items() if path not in ("/health", "/ping", "/metrics")}


BAD_ANYWHERE = [
    ("n", 0),
    ("n", limits.MAX_CHOICES + 1),
    ("n", "2"),
    ("n", True),
    ("max_tokens", 0),
    ("max_tokens", 1.5),
    ("max_completion_tokens", -1),
    ("min_tokens", CONTEXT),
    ("temperature", 2.1),
    ("top_p", -0.1),
    ("top_k", -2),
    ("min_p", 1.1),
    ("presence_penalty", 3),
    ("repetition_penalty", 0),
    ("seed", 2**63),
    ("stop", ""),
    ("stop", ["a", ""]),
    ("stop", ["a"] * (limits.MAX_STOPS + 1)),
    ("stop", "a" * (limits.MAX_STOP_LENGTH + 1)),
    ("stop_token_ids", [VOCAB_SIZE]),
    ("logit_bias", {"cat": 1}),
    ("logit_bias", {str(VOCAB_SIZE): 1}),
    ("logit_bias", {"-1": 1}),
    ("logit_bias", {"1": 101}),
    ("best_of", 2),
    ("use_beam_search", True),
    ("bad_words", [""]),
    ("bad_words", ["a"] * (limits.MAX_BAD_WORDS + 1)),
    ("bad_words", [f"{number}{'z' * 900}" for number in range(100)]),
    ("allowed_token_ids", []),
    ("allowed_token_ids", [1] * (limits.MAX_LISTED_IDS + 1)),
    ("allowed_token_ids", [VOCAB_SIZE]),
    ("prompt_logprobs", 21),
    ("truncation_side", "middle"),
    ("logprob_token_ids", [1]),
    ("repetition_detection", {"max_pattern_size": 4}),
    ("typical_p", 0.5),
    ("mirostat", 2),
    ("stop_regex", "a+"),
    ("suppress_tokens", [5]),
    ("format", "yaml"),
    ("json_schema", "[]"),
    ("truncate_prompt_tokens", 0),
    ("response_format", {"type": "yaml"}),
    ("response_format", {"type": "json_schema"}),
    ("response_format", schema_format({"type": "string", "pattern": "("})),
    ("response_format", schema_format({"$ref": "#/$defs/missing"})),
    ("response_format", schema_format({"$ref": "#"})),
    ("response_format", schema_format({"enum": []})),
    ("response_format", schema_format({"not": {}, "x-guidance": {"lenient": True}})),
    ("response_format", schema_format({"const": "a" * limits.MAX_SCHEMA_LENGTH})),
    ("structured_outputs", {"regex": "("}),
    ("structured_outputs", {"regex": "a", "choice": ["a"]}),
    ("structured_outputs", {"grammar": "root ::= a"}),
    ("structured_outputs", {"json_object": True, "disable_additional_properties": True}),
    ("guided_regex", "a\\"),
    ("guided_json", "{"),
    ("guided_choice", []),
]
BAD_COMPLETIONS = [
    *(("prompt", value) for value in ("", [], [""], [[]], None, 7, [1, "a"], [-1], [VOCAB_SIZE], [2**70])),
    ("prompt", ["a"] * (limits.MAX_PROMPTS + 1)),
    ("logprobs", 21),
    ("suffix", "a"),
]
BAD_CHATS = [
    *(("messages", value) for value in ([], "Hi", IMAGE, [{"role": "user"}], [{"role": "cat", "content": "a"}])),
    ("top_logprobs", 1),
    ("tools", [{"type": "web_search"}]),
    ("tool_choice", "required"),
    ("tool_choice", {"type": "function", "function": {"name": "missing"}}),
    ("tool_choice", {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": []}}),
    ("suffix", "a"),
    ("functions", [{"name": "f"}]),
    ("audio", {"voice": "a"}),
    ("web_search_options", {}),
    ("chat_template", "{{ 1 }}"),
    ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
    ("chat_template_kwargs", {"tokenize": True}),
]
BAD = [(COMPLETIONS, *case) for case in BAD_ANYWHERE + BAD_COMPLETIONS] + [
    (CHAT, *case) for case in BAD_ANYWHERE + BAD_CHATS
]


@pytest.mark.parametrize(("path", "field", "value"), BAD, ids=lambda value: str(value)[:40])
def test_a_bad_field_is_a_plain_400_that_names_it(stage, path, field, value):
    assert refusal(stage.http, path, **BASE[path] | {field: value, "stream": True})["param"] == field
    assert not stage.engine.requests


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": IMAGE}, "messages[0].content[0]: the type 'image_url' is not supported"),
        ({"messages": [*HI, {"content": "a"}]}, "messages[1].role: Field required"),
        ({"stop": ["a", 1]}, "stop[1]: Input should be a valid string"),
        ({"stop": ["a"] * 999}, "at most 128 items"),
        ({"logprobs": True, "top_logprobs": 500000}, "at most 20"),
        ({"response_format": schema_format({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"tool_choice": "required", "tools": [{"function": {"name": "f", "parameters": {"$ref": "#/a"}}}]}, "tool f"),
    ],
)
def test_a_refusal_tells_its_cause(stage, body, cause):
    assert cause in refusal(stage.http, CHAT, **BASE[CHAT] | body)["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"[]", "JSON object"),
        (b"\xff", "utf-8"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "repetition_penalty": 1e999}', "finite"),
        (b'{"prompt": "\\\\", "x": [' + b"[]," * limits.MAX_JSON_ITEMS + b"0]}", f"limit is {limits.MAX_JSON_ITEMS}"),
        (b'{"prompt": "a", "x": ' + b"[" * 99999, f"{limits.MAX_NESTING} levels"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_body_is_a_400(stage, body, cause):
    reply = stage.http.post(COMPLETIONS, content=body)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


def test_the_stated_nesting_is_allowed(stage):
    body = b'{"prompt": "a", "x": %s}' % (b"[" * (limits.MAX_NESTING - 1) + b"]" * (limits.MAX_NESTING - 1))
    assert stage.http.post(COMPLETIONS, content=body).status_code == 200


def test_brackets_in_a_text_do_not_count_as_items(stage):
    body = {"prompt": "a", "x": '\\"' + "{[:" * limits.MAX_JSON_ITEMS}
    assert stage.http.post(COMPLETIONS, json=body).status_code == 200


@pytest.mark.parametrize("kind", [None, "application/x-www-form-urlencoded", "text/plain"])
def test_json_is_read_whatever_the_content_type_and_after_a_bom(stage, kind):
    body = '{"prompt":\r\n"é"}'.encode("utf-8-sig")
    stage.http.post(COMPLETIONS, content=body, headers={"content-type": kind} if kind else {}).raise_for_status()
    assert stage.prompt() == "<s>é"


@pytest.mark.parametrize(("path", "name"), [(CHAT, "ChatRequest"), (COMPLETIONS, "CompletionRequest")])
def test_null_is_absent_and_unknown_fields_are_ignored(stage, path, name):
    fields = stage.http.get("/openapi.json").json()["components"]["schemas"][name]["properties"]
    extras = {"user": "a", "store": True, "best_of": 1, "suffix": "", "use_beam_search": False, "new_field": [1]}
    extras |= {"typical_p": 1.0, "mirostat": 0, "grammar": "", "format": "", "bad_words": []}
    for body in ({}, dict.fromkeys(fields), extras):
        stage.http.post(path, json=body | BASE[path]).raise_for_status()
    plain, *others = [(request.prompt, request.params, request.grammar) for request in stage.engine.requests]
    assert others == [plain, plain]


def test_defaults_come_from_the_request_then_the_flags_then_the_checkpoint(stage, tmp_path):
    def params(path=COMPLETIONS, **body):
        stage.http.post(path, json=BASE[path] | body).raise_for_status()
        return stage.engine.requests[-1].params

    assert (params().top_p, params().max_tokens, params(CHAT).max_tokens) == (0.99, 16, None)
    assert params(top_p=1, top_k=40.0).top_p == 1
    assert params(max_tokens=3, max_completion_tokens=5).max_tokens == 5
    assert (params(seed=-1).seed, params(top_k=10**30).top_k) == (None, 0)
    assert (params(n_predict=-1).max_tokens, params(CHAT, n_predict=4).max_tokens) == (None, 4)
    assert params(repeat_penalty=1.2).repetition_penalty == 1.2
    stage.set(
        generation_config="vllm", override_generation_config={"min_p": 0.1, "max_new_tokens": 7, "eos_token_id": 9}
    )
    assert (params().top_p, params().min_p, params(max_tokens=99).max_tokens) == (1, 0.1, 7)
    assert stage.engine.requests[-1].end_tokens == {kit.END, kit.SECOND_END, 9}
    (tmp_path / "generation_config.json").write_text('{"top_k": 5}', encoding="utf-8-sig")
    stage.set(generation_config=str(tmp_path))
    assert (params().top_p, params().top_k) == (1, 5)


def test_a_generation_configs_rules_are_applied_or_named(stage, tmp_path, caplog):
    config = {"suppress_tokens": [7, VOCAB_SIZE], "stop_strings": ["END"], "min_new_tokens": 9, "num_beams": 4}
    (tmp_path / "generation_config.json").write_text(json.dumps(config | {"typical_p": 1.0}))
    stage.set(generation_config=str(tmp_path))
    assert "sets num_beams, which" in caplog.text
    stage.http.post(COMPLETIONS, json={"prompt": "a", "stop": "!", "max_tokens": 5}).raise_for_status()
    params = stage.engine.requests[-1].params
    assert (params.rules.suppressed, params.stop, params.min_tokens) == ((7,), ("!", "END"), 5)
    with pytest.raises(LoadError, match="suppress_tokens"):
        stage.set(override_generation_config={"suppress_tokens": ["a"]})


def test_a_long_prompt_is_refused_or_truncated_as_asked(stage):
    prompt = [5] * CONTEXT + [6]
    error = refusal(stage.http, COMPLETIONS, prompt=prompt, stream=True)
    assert error["code"] == "context_length_exceeded"
    assert all(str(number) in error["message"] for number in (CONTEXT, CONTEXT + 1))
    for keep, length in ((3, 3), (-1, CONTEXT - 16)):
        stage.http.post(COMPLETIONS, json={"prompt": prompt, "truncate_prompt_tokens": keep}).raise_for_status()
        assert stage.engine.requests[-1].prompt == prompt[-length:]


def test_a_prompt_can_be_truncated_on_the_right(stage):
    body = {"prompt": [5, 6, 7], "truncate_prompt_tokens": 2, "truncation_side": "right"}
    stage.http.post(COMPLETIONS, json=body).raise_for_status()
    assert stage.engine.requests[-1].prompt == [5, 6]


def test_what_a_reply_repeats_is_limited(stage, monkeypatch):
    body = {"prompt": [5] * (CONTEXT - 1), "echo": True, "logprobs": 20}
    assert refusal(stage.http, COMPLETIONS, **body, n=limits.MAX_CHOICES)["param"] == "n"
    monkeypatch.setattr("paley_server.pipeline.fitting.MAX_PROMPT_SCORES", 20 * CONTEXT)
    assert refusal(stage.http, COMPLETIONS, **body)["param"] == "logprobs"
    assert not stage.engine.requests


def test_automatic_truncation_spares_a_prompt_that_fits_and_leaves_room_to_answer(stage):
    for letters, cap, length in ((CONTEXT - 99, 999, None), (CONTEXT, None, CONTEXT * 3 // 4)):
        body = {"input": "z" * letters, "truncation": "auto", "max_output_tokens": cap}
        used = stage.http.post("/v1/responses", json=body).json()["usage"]["input_tokens"]
        assert used == length if length else stage.prompt().startswith("<s>")


def test_too_many_choices_are_refused_before_any_is_built(stage, monkeypatch):
    monkeypatch.setattr("paley_server.pipeline.plan.Reader", None)
    assert refusal(stage.http, COMPLETIONS, prompt=["a"] * limits.MAX_PROMPTS, n=limits.MAX_CHOICES)["param"] == "n"


@pytest.mark.parametrize(
    ("path", "body"), [("/v1/responses", {"input": "a"}), ("/v1/messages", {"messages": HI, "max_tokens": 9})]
)
def test_other_apis_pass_on_or_refuse_a_chats_fields(stage, path, body):
    stage.http.post(path, json=body | {"cache_salt": "mine", "priority": 2, "seed": 3}).raise_for_status()
    (request,) = stage.engine.requests
    assert (request.cache_salt, request.priority, request.params.seed) == ("mine", 2, 3)
    for field, value in {
        "stop": "a",
        "min_p": 0.5,
        "guided_choice": ["a"],
        "bad_words": ["a"],
        "grammar": 'root ::= "a"',
        "json_schema": {},
        "prompt_logprobs": 0,
        "cache_salt": 5,
    }.items():
        reply = stage.http.post(path, json=body | {field: value})
        assert reply.status_code == 400
        assert field in reply.json()["error"]["message"]


def test_an_override_that_is_not_used_is_named(stage, caplog):
    stage.set(override_generation_config={"temprature": 0, "presence_penalty": 1.5})
    assert "ignores ['temprature']" in caplog.text
    stage.http.post(COMPLETIONS, json={"prompt": "a"}).raise_for_status()
    assert stage.engine.requests[0].params.presence_penalty == 1.5


def test_a_vast_message_is_refused_off_the_event_loop_and_mostly_unread(stage, monkeypatch):
    begun, resume, lengths, encode = threading.Event(), threading.Event(), [], stage.tokenizer.encode

    def held_encode(text, *flags, **named):
        lengths.append(len(text))
        begun.set()
        resume.wait(60)
        return encode(text, *flags, **named)

    monkeypatch.setattr(stage.tokenizer, "encode", held_encode)
    with ThreadPoolExecutor() as pool:
        error = pool.submit(refusal, stage.http, CHAT, messages=[{"role": "user", "content": "word " * 10**6}])
        assert begun.wait(60)
        assert stage.http.get("/v1/models", timeout=10).status_code == 200
        resume.set()
    assert (error.result()["code"], error.result()["param"]) == ("context_length_exceeded", "messages")
    assert sum(lengths) < 10**5


def test_a_request_whose_client_leaves_while_it_is_prepared_goes_no_further(stage, monkeypatch):
    begun, cancelled = threading.Event(), threading.Event()

    async def held_admit(*_):
        begun.set()
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.set()

    monkeypatch.setattr(stage.app.state.services.named(None), "admit", held_admit)
    with stage.connect() as connection:
        connection.sendall(b'POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: 14\r\n\r\n{"prompt":"a"}')
        assert begun.wait(30)
    assert cancelled.wait(30)


def test_a_cancelled_request_lasts_as_long_as_its_thread(stage):
    async def cancel_midway():
        resume = threading.Event()
        request = CompletionRequest(prompt="a")
        task = asyncio.ensure_future(stage.app.state.services.named(None).off_loop(lambda _: resume.wait(60), request))
        await asyncio.sleep(0)
        task.cancel()
        ended_early, _ = await asyncio.wait([task], timeout=0.05)
        resume.set()
        await asyncio.wait([task])
        return ended_early, task.cancelled()

    assert asyncio.run(cancel_midway()) == (set(), True)


@pytest.mark.parametrize("path", [COMPLETIONS, "/tokenize"])
def test_no_route_tokenizes_a_text_past_the_limit(stage, path):
    error = refusal(stage.http, path, prompt="a" * (limits.MAX_TEXT_LENGTH + 1), truncate_prompt_tokens=5)
    assert str(limits.MAX_TEXT_LENGTH) in error["message"]


def test_an_engine_that_is_not_ready_is_a_503(stage):
    stage.engine.state = "draining"
    assert refusal(stage.http, CHAT, 503, messages=HI, stream=True)["code"] == "not_ready"
    assert 0 < int(stage.http.post(CHAT, json={"messages": HI}).headers["retry-after"]) < 10


def test_models_go_by_any_served_name(stage):
    stage.set(served_model_name=["org/main", "alias"])
    assert [card["id"] for card in stage.http.get("/v1/models").json()["data"]] == ["org/main", "alias"]
    assert stage.http.get("/v1/models/org/main").json()["max_model_len"] == CONTEXT
    for asked, answered in ((None, "org/main"), ("alias", "alias")):
        assert stage.http.post(CHAT, json={"messages": HI, "model": asked}).json()["model"] == answered
    assert refusal(stage.http, CHAT, 404, messages=HI, model="other")["code"] == "model_not_found"
    assert stage.http.get("/v1/models/other").json()["error"]["code"] == "model_not_found"


def test_unknown_routes_and_methods_have_the_error_shape(stage):
    assert "/v1/moderations" in refusal(stage.http, "/v1/moderations", 404, input="a")["message"]
    refusal(stage.http, "/v1/models", 405)
    assert stage.http.get("/tokenizer_info").status_code == 404
    assert refusal(stage.http, "/detokenize", tokens=[-1])["param"] == "tokens"
    assert refusal(stage.http, "/tokenize")["param"] == "prompt"


def test_our_own_fault_is_a_500_with_no_detail(stage, monkeypatch):
    monkeypatch.setattr(stage.tokenizer, "encode", lambda *_: 1 / 0)
    reply = stage.http.post(COMPLETIONS, json={"prompt": "a"}, headers={"connection": "close"})
    assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
    assert "division" not in reply.text


def test_every_route_needs_the_key(stage):
    stage.set(api_key=["one", "twö"], enable_tokenizer_info_endpoint=True)
    paths = api_paths(stage, headers={"x-api-key": "one"})
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert len(routes) == 16
    for method, path in [*routes, ("get", "/docs"), ("get", "/openapi.json"), ("get", "/unknown/health")]:
        for headers in ({}, {"authorization": "Bearer"}, {"authorization": "Basic one"}, {"x-api-key": "on"}):
            assert stage.http.request(method, path, headers=headers).status_code == 401, path
    assert stage.http.get("/version").json()["error"]["code"] == "invalid_api_key"
    for headers in ({"authorization": "bearer one"}, {"x-api-key": "twö".encode()}):
        assert stage.http.get("/version", headers=headers).status_code == 200


def test_cors_lets_the_listed_origins_in_before_the_key(stage):
    stage.set(api_key=["one"], allowed_origins=["https://app.example"])
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    preflight = stage.http.options(CHAT, headers=asking | {"origin": "https://app.example"})
    refused = stage.http.post(CHAT, headers={"origin": "https://app.example"})
    assert (preflight.status_code, refused.status_code) == (200, 401)
    assert {reply.headers["access-control-allow-origin"] for reply in (preflight, refused)} == {"https://app.example"}
    assert "access-control-allow-origin" not in stage.http.post(CHAT, headers={"origin": "https://a.example"}).headers


def test_routes_answer_under_a_root_path(stage):
    stage.set(root_path="/llm")
    assert [stage.http.get(path).status_code for path in ("/v1/models", "/llm/v1/models")] == [200, 200]
    assert "/llm/openapi.json" in stage.http.get("/docs").text


def test_replies_have_the_shapes_that_openapi_states(stage):
    stage.set(enable_tokenizer_info_endpoint=True, enable_per_request_metrics=True)
    stage.say('<think>a</think>b<tool_call>{"name": "weather", "arguments": {}}</tool_call>')
    function = WEATHER["function"]
    bodies = {
        CHAT: {"messages": HI, "tools": [WEATHER], "logprobs": True, "top_logprobs": 1, "return_token_ids": True},
        COMPLETIONS: {"prompt": "a", "logprobs": 1, "return_token_ids": True},
        "/v1/responses": {"input": "a", "tools": [{"type": "function"} | function]},
        "/v1/messages": {"messages": HI, "max_tokens": 99, "tools": [{"name": "weather", "input_schema": {}}]},
        "/v1/messages/count_tokens": {"messages": HI},
        "/tokenize": {"prompt": "a", "return_token_strs": True},
        "/detokenize": {"tokens": [5]},
    }
    for path, methods in api_paths(stage).items():
        ((method, operation),) = methods.items()
        if path in ("/infill", "/v1/embeddings", "/v1/score", "/v1/rerank"):  # this model cannot
            continue
        assert operation["responses"].keys() == {"200", "4XX", "5XX"}
        cases = [("200", bodies.get(path))] + [("4XX", {"model": 7})] * (method == "post")
        for status, body in cases:
            shape = operation["responses"][status]["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
            reply = stage.http.request(method, path.format(id="model"), content=json.dumps(body))
            TypeAdapter(getattr(replies, shape)).validate_json(reply.content, strict=True)
