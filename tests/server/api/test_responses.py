"""What Codex needs of /v1/responses."""

import json

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from paley_server.api import reply
from tests.server.kit import CHAT, CLOCK, CONTEXT, HI, WEATHER, events, refusal

PATH = "/v1/responses"
FIND = {"type": "function", "name": "find", "description": "By title", "parameters": {"type": "object"}}
LIBRARY = {"type": "namespace", "name": "library", "description": "Lends books", "tools": [FIND]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: P"}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


def call_of(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def respond(stage, **body):
    """The response, after checking that the stream is well formed and ends in the same."""
    body = {"input": "Hi"} | body
    sent = events(stage.http.post(PATH, json=body | {"stream": True}))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(sent)
    streamed = sent[-1]["response"]
    assert sent[-1]["type"] == f"response.{streamed['status']}"
    assert [event["item"] for event in sent if event["type"] == "response.output_item.done"] == streamed["output"]
    whole = stage.http.post(PATH, json=body).raise_for_status().json()
    ids = {"id": None, "call_id": None}
    assert [item | ids for item in whole["output"]] == [item | ids for item in streamed["output"]]
    return whole


def test_a_function_in_a_namespace_is_flat_for_the_model_alone(stage):
    stage.say(call_of("library__find", title="Emma"))
    tools = [{"type": "web_search", "external_web_access": False}, LIBRARY]
    (call,) = respond(stage, tools=tools)["output"]
    assert (call["namespace"], call["name"], json.loads(call["arguments"])) == ("library", "find", {"title": "Emma"})
    assert "Lends books\\n\\nBy title" in stage.prompt()
    assert "web_search" not in stage.prompt()
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "on loan"}
    respond(stage, tools=tools, input=[*HI, call, result])
    assert stage.prompt().count("library__find") == 2
    clash = FIND | {"name": "library__find"}
    assert refusal(stage.http, PATH, input="Hi", tools=[LIBRARY, clash])["param"] == "tools"


def test_a_custom_tool_is_a_function_of_one_string(stage):
    text = '-  "old"\n+\tnew\n'
    stage.say(call_of("patch", input=text))
    (call,) = respond(stage, tools=[PATCH])["output"]
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "patch", text)
    assert "start: P" in stage.prompt()
    output = [{"type": "input_text", "text": "Done"}, {"type": "input_image", "image_url": "data:,"}]
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": output}
    respond(stage, tools=[PATCH], input=[*HI, call, result])
    assert json.dumps({"input": text}) in stage.prompt()
    assert "Done\n[The image is left out" in stage.prompt()


def test_a_search_by_the_client_adds_the_tools_that_it_found(stage):
    stage.say(call_of("tool_search", query="books"))
    (search,) = respond(stage, tools=[SEARCH])["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "books"})
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [LIBRARY]}
    stage.say(call_of("library__find"))
    (call,) = respond(stage, tools=[SEARCH], input=[*HI, search, found])["output"]
    assert (call["namespace"], call["name"]) == ("library", "find")
    assert "By title" in stage.prompt()


def test_allowed_tools_narrow_the_choice_and_leave_the_prompt(stage):
    def sent(path, **body):
        stage.http.post(path, json=body).raise_for_status()
        return stage.engine.requests[-1]

    chat = {"messages": HI, "tools": [WEATHER, CLOCK]}
    responses = {"input": "Hi", "tools": [{"type": "function"} | tool["function"] for tool in chat["tools"]]}
    subset = {"mode": "required", "tools": [{"type": "web_search"}, {"type": "function", "name": "clock"}]}
    for path, body, choice in (
        (CHAT, chat, {"allowed_tools": {"mode": "required", "tools": [CLOCK]}}),
        (PATH, responses, subset),
    ):
        narrowed = sent(path, **body, tool_choice={"type": "allowed_tools"} | choice)
        assert narrowed.prompt == sent(path, **body).prompt
        assert narrowed.grammar == sent(CHAT, messages=HI, tools=[CLOCK], tool_choice="required").grammar is not None


def test_a_response_that_is_cut_off_ends_with_incomplete(stage):
    stage.say("abc")
    assert respond(stage, max_output_tokens=2)["status"] == "incomplete"
    assert respond(stage, max_output_tokens=4)["status"] == "completed"


@pytest.mark.parametrize(
    ("path", "body", "event"),
    [(PATH, {"input": "Hi"}, "response.in_progress"), ("/v1/messages", {"messages": HI, "max_tokens": 9}, "ping")],
)
def test_a_long_prefill_is_filled_with_events_that_idle_timers_count(stage, monkeypatch, path, body, event):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.01)
    stage.say("")
    stage.engine.gate.clear()
    with stage.http.stream("POST", path, json=body | {"stream": True}) as stream:
        lines = stream.iter_lines()
        assert all(f"event: {event}" in lines for _ in range(3))
        stage.engine.gate.set()


def step(number):
    call = {"type": "function_call", "call_id": f"call{number:05}", "name": "find", "arguments": f'{{"n": {number}}}'}
    return [call, {"type": "function_call_output", "call_id": call["call_id"], "output": f"{number}{'z' * 400}."}]


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(stage):
    roles = ["user", "assistant"] * 10 + ["user"]
    turns = [{"role": role, "content": f"[{number}{'z' * 200}]"} for number, role in enumerate(roles)]
    respond(stage, instructions="Be brief", input=turns, truncation="auto", max_output_tokens=100)
    truncated = stage.engine.requests[-1].prompt
    kept = sum(turn["content"] in stage.prompt() for turn in turns)
    respond(stage, instructions="Be brief", input=turns[-kept:])
    assert stage.engine.requests[-1].prompt == truncated
    assert turns[-kept]["role"] == "user"
    assert CONTEXT - 100 - 450 < len(truncated) <= CONTEXT - 100
    assert refusal(stage.http, PATH, input=turns)["code"] == "context_length_exceeded"


def test_truncation_keeps_an_agents_task_and_each_result_with_its_call(stage):
    task = {"role": "user", "content": "The task"}
    steps = [item for number in range(9) for item in step(number)]
    respond(stage, input=[task, *steps], truncation="auto")
    truncated = stage.engine.requests[-1].prompt
    respond(stage, input=[task, *steps[-6:]])
    assert stage.engine.requests[-1].prompt == truncated


def test_truncation_never_cuts_the_instructions_or_the_templates_own_text(stage):
    respond(stage, instructions="Be brief", input="z" * CONTEXT + "?", truncation="auto")
    assert stage.prompt().startswith("<s><|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nzzz")
    assert "z?<|im_end|>" in stage.prompt()
    error = refusal(stage.http, PATH, instructions="z" * CONTEXT, input="Hi", truncation="auto")
    assert error["code"] == "context_length_exceeded"
