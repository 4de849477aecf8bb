"""Text, stop strings, logprobs and stream framing, on exact token sequences."""

import json

import pytest

from benchmarks.serving import wait_for
from paley_server.api import reply
from tests.server.kit import CHAT, COMPLETIONS, END, HI, ask, choice, chunks, events, refusal


def streamed_texts(stage, **body):
    return [chunk["choices"][0]["text"] for chunk in chunks(stage.http, COMPLETIONS, prompt="x", **body)]


def test_a_character_that_spans_tokens_arrives_whole(stage):
    assert len(stage.say("a🙂b")) == 6
    assert streamed_texts(stage) == ["a", "🙂", "b", ""]
    assert choice(stage.http, CHAT, messages=HI)["message"]["content"] == "a🙂b"


def test_a_character_cut_by_the_cap_is_replaced(stage):
    stage.say("a🙂")
    answer = choice(stage.http, COMPLETIONS, prompt="x", max_tokens=3)
    assert (answer["text"], answer["finish_reason"]) == ("a\ufffd", "length")


def test_line_separators_in_text_do_not_break_events(stage):
    stage.say("a\u2028b\x85c\r\n\ndata: d")
    assert "".join(streamed_texts(stage, max_tokens=99)) == "a\u2028b\x85c\r\n\ndata: d"


def test_chat_logprobs_have_true_bytes(stage):
    stage.say("你好 the")
    answer = choice(stage.http, CHAT, messages=HI, logprobs=True, top_logprobs=1)
    entries = answer["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == answer["message"]["content"] == "你好 the"
    assert [entry["token"] for entry in entries] == ["\ufffd"] * 6 + [" ", "th", "e", "<|endoftext|>"]
    assert entries[0]["top_logprobs"] == [{"token": "\ufffd", "logprob": -0.5, "bytes": [0xE4]}]


@pytest.mark.parametrize("stride", [1, 3, 99])
@pytest.mark.parametrize(
    ("body", "text", "count"),
    [
        ({"stop": "ell"}, "H", 1),
        ({"stop": "ell", "include_stop_str_in_output": True}, "Hell", 1),
        ({"stop": ["lo", "el"]}, "H", 1),
        ({"stop": ["x", "o 1,"]}, "Hell", 4),
        ({"stop": ",", "min_tokens": 4}, "Hello 1, 2", 7),
    ],
)
def test_a_stop_string_cuts_inside_and_across_tokens(stage, body, text, count, stride):
    stage.say("Hello 1, 2, 3", stride=stride)
    whole = ask(stage.http, COMPLETIONS, prompt="x", logprobs=0, **body)
    (answer,) = whole["choices"]
    assert (answer["text"], answer["finish_reason"]) == (text, "stop")
    assert whole["usage"]["completion_tokens"] == len(answer["logprobs"]["tokens"]) == count


def test_no_part_of_a_stop_string_is_sent_and_the_engine_is_told(stage):
    stage.say("3, 4, 5, 6, 7, 8, 9")
    assert "".join(streamed_texts(stage, stop="4, 5")) == "3, "
    assert stage.engine.aborted == [stage.engine.requests[0].id]


def test_held_text_is_delivered_and_other_text_is_not_held(stage):
    tokens = stage.say("1 2three")
    assert streamed_texts(stage, stop="three!", max_tokens=len(tokens)) == ["1", " ", "2", "three"]


def test_a_stop_string_in_the_prompt_does_not_count(stage):
    stage.say("b")
    assert choice(stage.http, COMPLETIONS, prompt="a", stop=["a", "ab"], echo=True)["text"] == "ab"


def test_special_tokens_are_skipped_unless_asked_for_and_the_end_token_always(stage):
    stage.say("a<s>b")
    assert choice(stage.http, COMPLETIONS, prompt="x")["text"] == "ab"
    assert choice(stage.http, COMPLETIONS, prompt="x", skip_special_tokens=False)["text"] == "a<s>b"


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({"stop": "<s>"}, "a"),
        ({"stop": "<s>", "include_stop_str_in_output": True}, "a<s>"),
        ({"stop": "b\n<s>c"}, "a"),
        ({"stop": "b\n<s>c", "include_stop_str_in_output": True}, "ab\n<s>c"),
        ({"stop": "<s>bx"}, "ab\nc"),
        ({"stop": "<s>", "min_tokens": 2}, "ab\n"),
        ({"stop": "<"}, "ab\nc"),
    ],
)
def test_a_stop_string_may_spell_a_special_token_that_is_not_shown(stage, body, text):
    stage.say("a<s>b\n<s>c")
    assert choice(stage.http, COMPLETIONS, prompt="x", **body)["text"] == text


def test_many_long_stop_strings_that_nearly_match_hold_back_only_what_may_match(stage):
    stops = [f"{'z' * 50}{number:03}" for number in range(128)]
    stage.say("z" * 200 + "1" + "z" * 60 + "127 more", stride=7)
    assert choice(stage.http, COMPLETIONS, prompt="x", stop=stops, max_tokens=999)["text"] == "z" * 200 + "1" + "z" * 10


def test_a_long_reply_is_the_same_json_when_it_is_written_in_parts(stage, monkeypatch):
    stage.say("z" * 600, stride=100)
    body = {"messages": HI, "n": 3, "logprobs": True, "top_logprobs": 1, "return_token_ids": True}
    usual = ask(stage.http, CHAT, **body)
    monkeypatch.setattr(reply, "LONG_BODY", 0)
    assert stage.http.post(CHAT, json=body).json()["choices"] == usual["choices"]
    assert [len(answer["logprobs"]["content"]) for answer in usual["choices"]] == [601] * 3


def test_tokens_can_be_named_by_id_and_the_prompt_returned_as_text(stage):
    (token,) = stage.say("a")
    body = {"messages": HI, "logprobs": True, "return_tokens_as_token_ids": True, "return_prompt_text": True}
    whole = ask(stage.http, CHAT, **body)
    assert whole["choices"][0]["logprobs"]["content"][0]["token"] == f"token_id:{token}"
    assert whole["prompt_text"] == stage.prompt() == chunks(stage.http, CHAT, **body)[0]["prompt_text"]


def test_choices_are_numbered_by_prompt_then_sample(stage):
    tokens = stage.say("ok")
    whole = ask(stage.http, COMPLETIONS, prompt=[[5], [6, 7]], n=2, return_token_ids=True)
    assert [(c["index"], c["prompt_token_ids"]) for c in whole["choices"]] == list(
        enumerate([[5], [5], [6, 7], [6, 7]])
    )
    assert all(c["token_ids"] == [*tokens, END] for c in whole["choices"])
    assert whole["usage"] == {
        "prompt_tokens": 3,
        "completion_tokens": 12,
        "total_tokens": 15,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


def test_usage_is_on_chunks_only_when_asked_for(stage):
    assert not any("usage" in chunk for chunk in chunks(stage.http, CHAT, messages=HI))
    options = {"include_usage": True, "continuous_usage_stats": True}
    running = chunks(stage.http, CHAT, messages=HI, stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in running] == [1, 1, 2, 3, 3]
    assert {chunk["object"] for chunk in running} == {"chat.completion.chunk"}
    assert stage.http.post(CHAT, json={"messages": HI, "stream_options": options}).json()["object"] == "chat.completion"


def test_flags_force_usage_and_add_timings(stage):
    stage.set(enable_force_include_usage=True, enable_per_request_metrics=True)
    last = chunks(stage.http, CHAT, messages=HI)[-1]
    assert last["usage"]["completion_tokens"] == 3
    assert last["metrics"]["generation_time_ms"] == pytest.approx(2 * last["metrics"]["mean_itl_ms"])


def test_a_failure_is_an_error_event_or_a_500(stage):
    stage.say("ab", end=None)
    *_, failure, done = events(stage.http.post(COMPLETIONS, json={"prompt": "x", "stream": True}))
    assert (failure["error"]["type"], failure["error"]["message"], done) == (
        "server_error",
        "the engine died",
        "[DONE]",
    )
    assert refusal(stage.http, COMPLETIONS, 500, prompt="x")["message"] == "the engine died"


def test_a_waiting_stream_sends_comments(stage, monkeypatch):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.01)
    stage.engine.gate.clear()
    with stage.http.stream("POST", COMPLETIONS, json={"prompt": "x", "stream": True}) as stream:
        lines = stream.iter_lines()
        assert any(line.startswith(":") for line in lines)
        stage.engine.gate.set()
        assert "data: [DONE]" in lines


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
def test_a_client_that_leaves_aborts_its_work(stage, path, stream):
    stage.set(api_key=["key"]).engine.gate.clear()
    body = json.dumps({"messages": HI, "max_tokens": 9, "stream": stream})
    with stage.connect() as connection:
        head = f"POST {path} HTTP/1.1\r\nhost: x\r\nx-api-key: key\r\ncontent-length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_for(lambda: stage.engine.requests)
        assert not stage.engine.aborted
    wait_for(lambda: stage.engine.aborted, 10)
    stage.engine.gate.set()
    assert stage.engine.pending == 0
