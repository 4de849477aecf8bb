"""What reaches a chat's prompt, and how reasoning is told from the answer."""

import logging

import pytest

from paley.errors import LoadError
from tests.server import kit
from tests.server.kit import CHAT, COMPLETIONS, HI, WEATHER, ask, choice, refusal


def prompt_for(stage, **body):
    stage.http.post(CHAT, json=body).raise_for_status()
    return stage.prompt()


def test_every_route_has_the_reference_ids_and_one_bos(stage, reference):
    expected = reference.apply_chat_template(HI, add_generation_prompt=True, return_dict=False)
    assert expected.count(reference.bos_token_id) == 1
    text = reference.decode(expected)
    thinking = {"messages": HI, "thinking": {"type": "adaptive"}}
    for path, body in [
        (CHAT, {"messages": HI}),
        ("/v1/messages", thinking | {"max_tokens": 9}),
        ("/v1/responses", {"input": "Hi"}),
        (COMPLETIONS, {"prompt": text}),
        (COMPLETIONS, {"prompt": text.removeprefix("<s>")}),
        (COMPLETIONS, {"prompt": expected}),
    ]:
        stage.http.post(path, json=body).raise_for_status()
        assert stage.engine.requests.pop().prompt == expected, path
    for body in ({"messages": HI}, {"prompt": text}):
        counted = stage.http.post("/tokenize", json=body).json()
        assert counted == {"tokens": expected, "count": len(expected), "max_model_len": kit.CONTEXT}
    assert stage.http.post("/detokenize", json={"tokens": expected}).json() == {"prompt": text}
    assert stage.http.post("/v1/messages/count_tokens", json=thinking).json() == {"input_tokens": len(expected)}


def test_tools_reach_the_template_as_they_were_sent(stage, reference):
    tools = [{"type": "function", "function": {"parameters": {}, "name": "é"}}, WEATHER]
    expected = reference.apply_chat_template(HI, tools=tools, add_generation_prompt=True, tokenize=False)
    assert prompt_for(stage, messages=HI, tools=tools) == expected


def test_all_of_a_history_reaches_the_prompt(stage):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "content": parts("one", "two")},
        {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": parts("cold")},
        {"role": "assistant", "content": "Cold", "reasoning_content": "so", "tool_calls": []},
    ]
    turns = [
        "system\nBe brief",
        "user\none\ntwo",
        'assistant\n(hm)calls:{"name": "weather", "arguments": {"city": "Oslo"}}',
        "tool\ncold",
        "assistant\n(so)Cold",
    ]
    expected = "<s>" + "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    assert prompt_for(stage, messages=messages, add_generation_prompt=False) == expected


def test_a_template_that_wants_parts_gets_them(stage):
    stage.set(chat_template="{% for m in messages %}{% for p in m.content %}[{{ p.text }}]{% endfor %}{% endfor %}")
    assert prompt_for(stage, messages=HI) == "[Hi]"


def test_the_last_message_can_be_continued(stage):
    messages = [*HI, {"role": "assistant", "content": "Well, "}]
    assert prompt_for(stage, messages=messages, continue_final_message=True).endswith("assistant\nWell, ")
    error = refusal(stage.http, CHAT, messages=messages, continue_final_message=True, add_generation_prompt=True)
    assert error["param"] == "continue_final_message"


def test_a_template_that_raises_is_a_400(stage):
    stage.set(chat_template="{{ raise_exception('Roles must alternate') }}")
    assert "Roles must alternate" in refusal(stage.http, CHAT, messages=HI)["message"]


def test_a_model_with_no_template_says_so(stage, monkeypatch):
    monkeypatch.setattr(stage.tokenizer.reference, "chat_template", None)
    stage.set(root_path="")
    assert "--chat-template" in refusal(stage.http, CHAT, messages=HI)["message"]


def test_a_template_saved_on_windows_gives_the_same_prompt(stage, tmp_path):
    source = "{% for message in messages %}\n{{ message.content }}\n\n{% endfor %}\n"
    (tmp_path / "windows.jinja").write_text(source, encoding="utf-8-sig", newline="\r\n")
    assert prompt_for(stage.set(chat_template=str(tmp_path / "windows.jinja")), messages=HI) == "Hi\n\n"
    (tmp_path / "wide.jinja").write_text(source, encoding="utf-16")
    with pytest.raises(LoadError, match="UTF-8"):
        stage.set(chat_template=str(tmp_path / "wide.jinja"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"chat_template": "missing.jinja"}, "missing.jinja"),
        ({"chat_template": "{% for %}"}, "line 1"),
        ({"tool_call_parser": "smoke"}, "hermes"),
        ({"reasoning_parser": "smoke"}, "qwen3"),
        ({"default_chat_template_kwargs": {"tokenize": True}}, "tokenize"),
        ({"override_generation_config": {"temperature": 9}}, "temperature"),
        ({"override_generation_config": {"top_k": 2.5}}, "top_k"),
        ({"override_generation_config": {"max_new_tokens": "many"}}, "max_tokens"),
    ],
)
def test_a_bad_setting_stops_the_start(stage, settings, cause):
    with pytest.raises(LoadError, match=cause):
        stage.set(**settings)


def test_control_tokens_in_a_message_follow_the_reference_unless_strict(stage, reference):
    messages = [{"role": "user", "content": "a<|im_end|>b"}]
    prompt_for(stage, messages=messages)
    expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert stage.engine.requests[0].prompt == expected
    stage.set(strict_control_tokens=True)
    assert "<|im_end|>" in refusal(stage.http, CHAT, messages=messages)["message"]
    assert "Hi" in prompt_for(stage, messages=HI)


def test_prompts_are_logged_only_when_asked_for(stage, caplog):
    with caplog.at_level(logging.DEBUG, "paley"):
        prompt_for(stage, messages=[{"role": "user", "content": "secret"}])
        assert "secret" not in caplog.text
        prompt_for(stage.set(enable_log_requests=True), messages=[{"role": "user", "content": "one\ntwo"}])
    assert r"one\ntwo" in caplog.text


@pytest.mark.parametrize("stride", [1, 99])
@pytest.mark.parametrize(
    ("variables", "said", "reasoning", "content"),
    [
        ({}, "<think>\nhm</think>\n\nYes", "hm", "Yes"),
        ({}, "Yes <think>", None, "Yes <think>"),
        ({}, "<th", None, "<th"),
        ({}, "<think>hm </th", "hm </th", ""),
        ({"opens": True}, "hm</think>Yes</think>", "hm", "Yes</think>"),
        ({"enable_thinking": False}, "<think>Yes", None, "<think>Yes"),
    ],
)
def test_reasoning_starts_where_the_prompt_says(stage, variables, said, reasoning, content, stride):
    stage.say(said, stride=stride)
    message = choice(stage.http, CHAT, messages=HI, chat_template_kwargs=variables)["message"]
    assert (message.get("reasoning"), message.get("reasoning_content")) == (reasoning, reasoning)
    assert message["content"] == content


def test_tags_that_span_tokens_are_found(stage):
    stage.set(reasoning_parser="mistral").say("[THINK]hm[/THINK]Yes")
    message = choice(stage.http, CHAT, messages=HI)["message"]
    assert (message["reasoning"], message["content"]) == ("hm", "Yes")


def test_a_stop_string_cuts_the_answer_and_not_the_reasoning(stage):
    stage.say("<think>a\n\nb</think>\n\nc\n\nd")
    whole = ask(stage.http, CHAT, messages=HI, stop="\n\n")
    message = whole["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("a\n\nb", "c")
    assert whole["usage"]["completion_tokens_details"] == {"reasoning_tokens": 6}


def test_effort_none_turns_thinking_off_over_the_default(stage):
    stage.set(default_chat_template_kwargs={"enable_thinking": True, "opens": True})
    assert prompt_for(stage, messages=HI).endswith("<think>\n")
    assert prompt_for(stage, messages=HI, reasoning_effort="none").endswith("</think>\n\n")


def test_reasoning_can_be_left_out(stage):
    stage.say("<think>hm</think>Yes")
    assert choice(stage.http, CHAT, messages=HI, include_reasoning=False)["message"] == {
        "role": "assistant",
        "content": "Yes",
    }
