"""Reading tool calls from exact outputs."""

import asyncio
import json
import logging
import random
from unittest.mock import AsyncMock

import pytest

from paley.errors import LoadError
from paley_server.http.lifecycle import load_app
from paley_server.options.flags import read
from paley_server.pipeline.calls import formats
from paley_server.pipeline.calls.parser import CallParser, Offer
from paley_server.pipeline.parts import join
from tests.server import kit
from tests.server.kit import CHAT, CLOCK, HI, WEATHER, choice, chunks

TOOLS = [WEATHER, CLOCK]
ARGUMENTS = ['{"k":7}', "{}", '{"s": "{ \\" </tool_call> \\\\", "é": [{"a": []}]}']
# A template, its format, and how it writes two calls.
FAMILIES = {
    "hermes": (
        kit.HERMES,
        formats.HERMES,
        '<tool_call>\n{"name": "weather", "arguments": %s}\n</tool_call>\n'
        '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    ),
    "llama3": (
        kit.LLAMA3,
        formats.LLAMA3,
        '{"name": "weather", "parameters": %s}; {"name": "clock", "parameters": {}}',
    ),
    "llama3, tagged": (
        kit.LLAMA3,
        formats.LLAMA3,
        '<|python_tag|>{"name": "weather", "parameters": %s}\n{"type": "function", "name": "clock"}',
    ),
    "mistral": (
        kit.MISTRAL,
        formats.MISTRAL,
        '[TOOL_CALLS] [{"name": "weather", "arguments": %s, "id": "x"}, {"name": "clock", "arguments": {}}]',
    ),
    "mistral, named": (
        kit.MISTRAL_NAMED,
        formats.MISTRAL_NAMED,
        "[TOOL_CALLS]weather[ARGS]%s[TOOL_CALLS]clock[CALL_ID]a1[ARGS]{}",
    ),
}


def parse(format, pieces):
    parser = CallParser(Offer(format, dict.fromkeys(["weather", "clock"])))
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.flush(cut=False)
    return [(part.call and part.call.name, part.text) for part in join(parts)]


def calls_of(answer):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in answer["message"]["tool_calls"]]


@pytest.mark.parametrize("arguments", ARGUMENTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_calls_are_the_same_however_the_text_is_split(stage, family, arguments):
    template, format, pattern = FAMILIES[family]
    said, expected = pattern % arguments, [("weather", arguments), ("clock", "{}")]
    for cut in range(len(said)):
        assert parse(format, [said[:cut], said[cut:]]) == expected
    stage.set(chat_template=template).say(said)
    answer = choice(stage.http, CHAT, messages=HI, tools=TOOLS)
    assert calls_of(answer) == expected
    assert (answer["message"]["content"], answer["finish_reason"]) == (None, "tool_calls")
    assert len({call["id"] for call in answer["message"]["tool_calls"]}) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_mangled_output_reads_the_same_whole_or_letter_by_letter(family):
    _, format, pattern = FAMILIES[family]
    draw = random.Random(0)
    for _ in range(1000):
        said = draw.choice(["", " ", "Sure "]) + pattern % draw.choice(ARGUMENTS) + draw.choice(["", " Done"])
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(said))
            said = said[:at] + draw.choice(["", "{", "}", '"', "<", " ", "x"]) + said[at + draw.randint(0, 3) :]
        assert parse(format, [said]) == parse(format, said), said


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (
            'Sure.<tool_call>{"name":"clock","arguments":{}}</tool_call> Bye',
            [(None, "Sure."), ("clock", "{}"), (None, "Bye")],
        ),
        ('<tool_call>{"arguments": {"k": 7}, "name": "weather"}</tool_call>', [("weather", '{"k": 7}')]),
        ('<tool_call>{"name": "weather", "arguments": "{\\"k\\": 7}"}</tool_call>', [("weather", '{"k": 7}')]),
        ('<tool_call>{"name": "weather", "arguments": {"k": 7}\n</tool_call>', [("weather", '{"k": 7}')]),
        ('<tool_call>{"name": "clock"}</tool_call>', [("clock", "{}")]),
    ],
)
def test_sloppy_calls_are_understood(said, expected):
    assert parse(formats.HERMES, said) == expected


@pytest.mark.parametrize(
    ("format", "said"),
    [
        (formats.HERMES, " a < b <tool"),
        (formats.HERMES, "<tool_call> is a tag"),
        (formats.HERMES, "<tool_call>{broken}</tool_call>"),
        (formats.LLAMA3, '{"name": "Ada", "parameters": {"age": 36}}'),
        (formats.LLAMA3, '{"name": "clock", "price": 9}'),
        (formats.LLAMA3, '\n{"answer": 42} and more'),
        (formats.MISTRAL_NAMED, "[TOOL_CALLS] never closed"),
    ],
)
def test_what_is_no_call_stays_text(format, said):
    assert parse(format, said) == [(None, said)]


def test_arguments_stream_as_they_are_made(stage):
    stage.say('<tool_call>{"name": "weather", "arguments": {"k":7}}</tool_call>')
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks(stage.http, CHAT, messages=HI, tools=TOOLS)]
    first, *rest = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert first.keys() == {"index", "id", "type", "function"}
    assert first["function"] == {"name": "weather", "arguments": "{"}
    assert rest == [{"index": 0, "function": {"arguments": letter}} for letter in '"k":7}']


def test_a_call_cut_anywhere_ends_with_length_and_shows_no_tag(stage):
    tokens = stage.say('<tool_call>{"name": "weather", "arguments": {"k":7}}</tool_call>')
    for cap in range(1, len(tokens) + 1, 2):
        answer = choice(stage.http, CHAT, messages=HI, tools=TOOLS, max_tokens=cap)
        assert answer["finish_reason"] == "length"
        assert not answer["message"]["content"]


def test_a_call_that_the_model_abandons_does_not_pass_for_whole(stage):
    stage.say('<tool_call>{"name": "weather", "arguments": {"k":')
    assert choice(stage.http, CHAT, messages=HI, tools=TOOLS)["finish_reason"] == "stop"


@pytest.mark.parametrize("closing", ["</think>\n\n", ""])
def test_a_call_ends_the_reasoning_and_a_mention_of_its_tag_does_not(stage, closing):
    stage.say(f'<think>Use <tool_call> now{closing}<tool_call>{{"name": "clock", "arguments": {{}}}}</tool_call>')
    answer = choice(stage.http, CHAT, messages=HI, tools=TOOLS)
    assert (answer["message"]["reasoning"], calls_of(answer)) == ("Use <tool_call> now", [("clock", "{}")])


def test_one_call_at_most_without_parallel_calls(stage):
    stage.say(FAMILIES["hermes"][2] % "{}")
    answer = choice(stage.http, CHAT, messages=HI, tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(answer), answer["finish_reason"]) == ([("weather", "{}")], "tool_calls")


@pytest.mark.parametrize("body", [{"tools": []}, {"tools": None}, {"tools": TOOLS, "tool_choice": "none"}])
def test_no_calls_are_read_unless_tools_are_on_offer(stage, body):
    said = FAMILIES["hermes"][2] % "{}"
    stage.say(said)
    assert choice(stage.http, CHAT, messages=HI, **body)["message"] == {"role": "assistant", "content": said}


@pytest.mark.parametrize(
    ("template", "level"),
    [(kit.PLAIN, logging.WARNING), ("{% for message in messages %}{{ message.content }}{% endfor %}", logging.INFO)],
    ids=["an unknown format", "no tools"],
)
def test_other_templates_get_the_built_in_convention_and_the_log_says_so(stage, caplog, template, level):
    with caplog.at_level(logging.INFO, "paley"):
        stage.set(chat_template=template + "{# not yet cached #}")
    assert [record.levelno for record in caplog.records if "built-in convention" in record.message] == [level]
    stage.say(FAMILIES["hermes"][2] % "{}")
    assert calls_of(choice(stage.http, CHAT, messages=HI, tools=TOOLS)) == [("weather", "{}"), ("clock", "{}")]
    assert json.dumps(WEATHER) in stage.prompt()
    assert '<tool_call>\n{"name": "tool_name"' in stage.prompt()


def test_a_flag_names_the_format(stage):
    stage.set(chat_template=kit.PLAIN, tool_call_parser="mistral").say(FAMILIES["mistral"][2] % "{}")
    assert calls_of(choice(stage.http, CHAT, messages=HI, tools=TOOLS)) == [("weather", "{}"), ("clock", "{}")]


@pytest.mark.parametrize("flag", ["--tool-call-parser", "--reasoning-parser"])
def test_a_wrong_parser_name_is_refused_before_the_engine_starts(flag):
    setup, _ = read(["some/model", flag, "smoke"], {})
    engine = AsyncMock()
    with pytest.raises(LoadError, match=f"{flag} smoke is not one of .*mistral"):
        asyncio.run(load_app(setup, engine))
    engine.start.assert_not_called()
