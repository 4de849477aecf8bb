"""What Claude Code needs of /v1/messages."""

import anthropic
import pytest

from benchmarks.serving import NAME
from paley_server.api import reply as replies
from tests.server.kit import CHAT, CONTEXT, HI, events

PATH = "/v1/messages"
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "abcdefghi", "name": "find", "input": {}}]}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


def create(stage, **body):
    return stage.http.post(PATH, json={"messages": HI, "max_tokens": 99} | body)


def prompt_of(stage, **body):
    create(stage, **body).raise_for_status()
    return stage.prompt()


def after_result(*others, **result):
    return [
        *HI,
        CALL,
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "abcdefghi"} | result, *others]},
    ]


def test_the_billing_line_is_left_out(stage):
    line = "x-anthropic-billing-header: cc_version=2.1.1.abc; cch=1a2b3;"
    blocks = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in (line, "Be brief")]
    plain = prompt_of(stage, system="Be brief")
    assert prompt_of(stage, system=blocks) == prompt_of(stage, system=f"{line}\nBe brief") == plain
    assert prompt_of(stage, system=blocks[:1]) == prompt_of(stage)


@pytest.mark.parametrize(
    ("body", "thinks"),
    [
        ({}, False),
        ({"output_config": {"effort": "high"}}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"thinking": {"type": "adaptive", "display": "omitted"}}, True),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
    ],
)
def test_the_model_thinks_only_when_asked(stage, body, thinks):
    assert prompt_of(stage, **body).endswith("</think>\n\n") != thinks


def test_reasoning_that_was_not_asked_for_is_not_sent(stage):
    stage.set(chat_template="{{ messages[0].content }}<think>").say("Hm</think>Yes")
    assert create(stage).json()["content"] == [{"type": "text", "text": "Yes"}]
    starts = [event for event in events(create(stage, stream=True)) if event["type"] == "content_block_start"]
    assert [(event["index"], event["content_block"]["type"]) for event in starts] == [(0, "text")]
    assert create(stage, thinking={"type": "adaptive"}).json()["content"][0]["thinking"] == "Hm"


def test_minutes_of_prefill_bring_events_that_get_past_the_sdk_and_change_nothing(stage, monkeypatch):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.002)
    whole = create(stage).json()
    stage.engine.stride = 99
    stage.engine.gate.clear()
    client = anthropic.Anthropic(base_url=stage.url, api_key="none")
    with client, client.messages.stream(model=NAME, messages=HI, max_tokens=99) as stream:
        try:
            kinds = [next(stream).type for _ in range(3)]  # the SDK drops pings
        finally:
            stage.engine.gate.set()
        streamed = stream.get_final_message().to_dict()
    assert kinds == ["message_start", "message_delta", "message_delta"]
    assert [block["text"] for block in streamed["content"]] == ["ok"]
    assert (streamed["stop_reason"], streamed["usage"]) == (whole["stop_reason"], whole["usage"])


def test_a_failed_result_says_so(stage):
    assert "failed.\nno such file" in prompt_of(stage, messages=after_result(content="no such file", is_error=True))
    assert "failed" not in prompt_of(stage, messages=after_result(content="no such file", is_error=False))


def test_a_tools_image_becomes_a_note_and_a_users_is_refused(stage):
    assert "[The image is left out" in prompt_of(stage, messages=after_result(content=[IMAGE]))
    document = {"type": "document", "source": {"type": "text", "data": "Chapter one"}}
    assert "Chapter one" in prompt_of(stage, messages=after_result(document, content="Read"))
    reply = create(stage, messages=[{"role": "user", "content": [IMAGE]}])
    assert (reply.status_code, "'image' is not supported" in reply.json()["error"]["message"]) == (400, True)


def test_a_deferred_tool_is_shown_once_a_search_has_found_it(stage):
    tools = [
        {"name": name, "description": f"About {name}", "input_schema": {}, "defer_loading": name != "find"}
        for name in ("find", "lend", "burn")
    ]
    before = prompt_of(stage, tools=tools)
    messages = after_result(content=[{"type": "tool_reference", "tool_name": "lend"}])
    after = prompt_of(stage, tools=tools, messages=messages)
    assert [(tool["description"] in before, tool["description"] in after) for tool in tools] == [
        (True, True),
        (False, True),
        (False, False),
    ]
    assert "The tool lend can now be called." in after


def test_turns_of_one_role_count_as_one(stage):
    assert "user\nHi\nHi<|im_end|>" in prompt_of(stage, messages=HI * 2)


def test_an_overlong_prompt_is_refused_in_the_words_that_make_claude_code_compact(stage):
    reply = create(stage, system="z" * CONTEXT)
    assert (reply.status_code, reply.json()["error"]["message"][:19]) == (400, "prompt is too long:")


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes"}]},
        {
            "content": [
                {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]},
                {"type": "text", "text": "Yes"},
            ]
        },
        {"content": "Yes", "thinking": "Hm"},
    ],
)
def test_a_chat_takes_earlier_thinking_in_other_servers_forms(stage, fields):
    stage.http.post(CHAT, json={"messages": [*HI, {"role": "assistant"} | fields, *HI]}).raise_for_status()
    assert "assistant\n(Hm)Yes" in stage.prompt()
