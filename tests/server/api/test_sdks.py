"""The official SDKs, against a real server and, where the model must say something exact, a scripted one."""

import json
from typing import Literal

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from benchmarks.serving import NAME
from tests.server.kit import CONTEXT, HI, WEATHER, WEATHER_SCHEMA, events

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
SAID = '<think>Hm</think>Sure<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
CALL_IN_PROMPT = '(Hm)Surecalls:{"name": "weather", "arguments": {"city": "Oslo"}}<|im_end|>\n<|im_start|>tool\ncold'
RESPONSES_TOOL = {"type": "function"} | WEATHER["function"]
ANTHROPIC_TOOL = {"name": "weather", "input_schema": WEATHER_SCHEMA}


class Weather(BaseModel):
    city: Literal["Oslo", "Lima"]
    hot: bool


def openai_for(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def anthropic_for(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of this whole route
def test_completions(server):
    client, body = openai_for(server), {"model": NAME, "prompt": "Hi", "max_tokens": 20, "seed": 1}
    assert client.models.retrieve(client.models.list().data[0].id).id == NAME
    whole = client.completions.create(**body).choices[0].text
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**body, stream=True)) == whole != ""


def test_chat_and_its_stream_helper(server):
    client, body = openai_for(server), {"model": NAME, "messages": HI, "seed": 1, "n": 2, "extra_body": NO_THINKING}
    body |= {"max_completion_tokens": 20, "logprobs": True, "top_logprobs": 2}
    with client.chat.completions.stream(**body) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for ours, theirs in zip(client.chat.completions.create(**body).choices, streamed.choices, strict=True):
        assert (theirs.message.role, theirs.message.content) == ("assistant", ours.message.content)
        assert (theirs.logprobs.content, theirs.finish_reason) == (ours.logprobs.content, ours.finish_reason)


def test_chat_parse(server):
    client, body = openai_for(server), {"model": NAME, "messages": HI, "seed": 1, "extra_body": NO_THINKING}
    assert isinstance(client.chat.completions.parse(**body, response_format=Weather).choices[0].message.parsed, Weather)
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**body, response_format=Weather, max_tokens=3)
    with client.chat.completions.stream(
        **body, tools=[openai.pydantic_function_tool(Weather)], tool_choice="required"
    ) as stream:
        call = stream.get_final_completion().choices[0].message.tool_calls[0]
    assert (call.function.name, type(call.function.parsed_arguments)) == ("Weather", Weather)


def test_errors_are_the_sdks_own(server):
    with pytest.raises(openai.BadRequestError) as caught:
        openai_for(server).responses.create(model=NAME, input="z" * CONTEXT, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    with pytest.raises(anthropic.NotFoundError) as caught:
        anthropic_for(server).messages.create(model="other", messages=HI, max_tokens=1)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "not_found_error")


def test_responses(server):
    client, body = openai_for(server), {"model": NAME, "input": "Hi", "temperature": 0, "reasoning": {"effort": "none"}}
    chat = server.chat(messages=HI, temperature=0, max_tokens=5, **NO_THINKING)
    whole = client.responses.create(**body, max_output_tokens=5)
    assert whole.output_text == chat["choices"][0]["message"]["content"]
    assert (whole.status, whole.incomplete_details.reason, whole.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        5,
    )
    assert isinstance(client.responses.parse(**body, text_format=Weather).output_parsed, Weather)
    with client.responses.stream(
        **body, tools=[RESPONSES_TOOL], tool_choice={"type": "function", "name": "weather"}
    ) as stream:
        (call,) = stream.get_final_response().output
    Weather.model_validate_json(call.arguments)


def test_messages(server):
    client = anthropic_for(server)
    body = {"model": NAME, "system": "Be brief", "messages": HI, "thinking": {"type": "disabled"}}
    chat = server.chat(
        messages=[{"role": "system", "content": "Be brief"}, *HI], temperature=0, max_tokens=5, **NO_THINKING
    )
    whole = client.messages.create(**body, max_tokens=5, extra_body={"temperature": 0})
    assert (whole.content[0].text, whole.stop_reason) == (chat["choices"][0]["message"]["content"], "max_tokens")
    cached = whole.usage.cache_read_input_tokens
    counted = client.messages.count_tokens(**body).input_tokens
    assert counted == whole.usage.input_tokens + cached == chat["usage"]["prompt_tokens"]
    assert cached > counted / 2
    assert isinstance(client.messages.parse(**body, max_tokens=99, output_format=Weather).parsed_output, Weather)
    forced = {"tools": [ANTHROPIC_TOOL], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    with client.messages.stream(**body, max_tokens=200, **forced) as stream:
        (call,) = stream.get_final_message().content
    Weather.model_validate(call.input)


def test_a_chat_message_goes_back_into_the_history(stage):
    stage.say(SAID)
    client = openai_for(stage)
    message = client.chat.completions.create(model=NAME, messages=HI, tools=[WEATHER]).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "cold"}
    client.chat.completions.create(model=NAME, messages=[*HI, message, result])
    assert CALL_IN_PROMPT in stage.prompt()


def test_response_items_stream_in_order_and_go_back_into_the_input(stage):
    stage.say(SAID)
    body = {"model": NAME, "input": "Hi", "tools": [RESPONSES_TOOL]}
    sent = events(stage.http.post("/v1/responses", json=body | {"stream": True}))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(sent)
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    kinds = " ".join(event["type"].removeprefix("response.") for event in sent if "delta" not in event)
    text_item = "output_item.added content_part.added {}.done content_part.done output_item.done".format
    call_item = "output_item.added function_call_arguments.done output_item.done"
    assert (
        kinds == f"created in_progress {text_item('reasoning_text')} {text_item('output_text')} {call_item} completed"
    )
    assert "".join(event.get("delta", "") for event in sent) == 'HmSure{"city": "Oslo"}'

    client = openai_for(stage)
    whole = client.responses.create(**body)
    for response in (whole, Response.model_validate(sent[-1]["response"])):
        reasoning, _, call = response.output
        assert (reasoning.content[0].text, response.output_text, call.arguments) == ("Hm", "Sure", '{"city": "Oslo"}')
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "cold"}
    client.responses.create(model=NAME, instructions="Be brief", input=[*HI, *whole.output, result])
    assert stage.prompt().startswith("<s><|im_start|>system\nBe brief")
    assert CALL_IN_PROMPT in stage.prompt()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("previous_response_id", "resp_1"),
        ("tool_choice", {"type": "web_search"}),
        ("tools", [{"type": "function"}]),
        ("include", ["message.output_text.logprobs"]),
        ("input", [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]),
        ("text", {"format": {"type": "json_schema", "schema": {"$ref": "#/missing"}}}),
    ],
)
def test_responses_refuses_what_needs_state_or_a_host(stage, field, value):
    with pytest.raises(openai.BadRequestError) as caught:
        openai_for(stage).responses.create(**{"model": NAME, "input": "Hi", field: value})
    assert caught.value.param == field


def test_message_blocks_stream_and_go_back_into_the_history(stage):
    stage.say(SAID)
    client, body = anthropic_for(stage), {"model": NAME, "max_tokens": 99, "tools": [ANTHROPIC_TOOL]}
    body["thinking"] = {"type": "adaptive"}
    whole = client.messages.create(**body, messages=HI)
    with client.messages.stream(**body, messages=HI) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, text, call = message.content
        assert (thinking.thinking, text.text, call.name, call.input) == ("Hm", "Sure", "weather", {"city": "Oslo"})
        assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", len(stage.engine.script))
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "cold"}]}
    history = [*HI, {"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    client.messages.create(**body, messages=history)
    assert stage.prompt().endswith(CALL_IN_PROMPT + "<|im_end|>\n<|im_start|>assistant\n")
    assert json.dumps(WEATHER_SCHEMA) in stage.prompt()


def test_a_message_continues_a_prefill_and_names_its_stop_sequence(stage):
    stage.say("two, three")
    messages = [*HI, {"role": "assistant", "content": "One,"}]
    message = anthropic_for(stage).messages.create(model=NAME, max_tokens=99, messages=messages, stop_sequences=[","])
    assert stage.prompt().endswith("assistant\nOne,")
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("two", "stop_sequence", ",")


def test_a_failed_stream_raises_in_every_sdk(stage):
    stage.say("ab", end=None)
    with pytest.raises(openai.APIError, match="the engine died"):
        list(openai_for(stage).chat.completions.create(model=NAME, messages=HI, stream=True))
    with pytest.raises(openai.APIError, match="the engine died"):
        list(openai_for(stage).responses.create(model=NAME, input="Hi", stream=True))
    with pytest.raises(anthropic.APIError, match="the engine died"):
        list(anthropic_for(stage).messages.create(model=NAME, messages=HI, max_tokens=9, stream=True))
