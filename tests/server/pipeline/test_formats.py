# ruff: noqa: RUF001 (DeepSeek's tags have full-width bars)
"""Each family's calls, as its models write them: the parser reads them, and the grammar allows them and no others."""

import json
import random
import re
from typing import NamedTuple

import jsonschema
import pytest

from paley.errors import InvalidRequest
from paley_server.pipeline.calls.formats import TOOL_FORMATS
from paley_server.pipeline.reasoning import REASONING_FORMATS
from tests.server.pipeline.models import Vocabulary, record, tool


class Family(NamedTuple):
    """The turn reasons `R` if it can, and calls `f(n=2, s=TEXT)`. `JSON` is that text with its quotes and escapes."""

    reasoning: str | None
    turn: str


ARGUMENTS = '{"n": 2, "s": JSON}'
FAMILIES = {
    "hermes": Family(
        "qwen3", f'<think>\nR</think>\n\n<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>'
    ),
    "llama3_json": Family(None, f'{{"name": "f", "parameters": {ARGUMENTS}}}'),
    "mistral": Family("mistral", f"[THINK]R[/THINK][TOOL_CALLS]f[ARGS]{ARGUMENTS}"),
    "qwen3_coder": Family(
        "qwen3",
        "<think>\nR</think>\n\n<tool_call>\n<function=f>\n<parameter=n>\n2\n</parameter>\n"
        "<parameter=s>\nTEXT\n</parameter>\n</function>\n</tool_call>",
    ),
    "glm47": Family(
        "glm45",
        "<think>R</think><tool_call>f<arg_key>n</arg_key><arg_value>2</arg_value>"
        "<arg_key>s</arg_key><arg_value>TEXT</arg_value></tool_call><|observation|>",
    ),
    "deepseek_v31": Family(
        None,
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseek_v32": Family(
        "deepseek_v3",
        '<think>R</think>\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n'
        '<｜DSML｜parameter name="n" string="false">2</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="s" string="true">TEXT</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    ),
    "gemma4": Family(
        "gemma4", '<|channel>thought\nR<channel|><|tool_call>call:f{n:2,s:<|"|>TEXT<|"|>}<tool_call|><|tool_response>'
    ),
    "lfm2": Family("qwen3", "<think>R</think><|tool_call_start|>[f(n=2, s=JSON)]<|tool_call_end|>"),
    "pythonic": Family(None, "[f(n=2, s=JSON)]"),
    "kimi_k2": Family(
        "kimi_k2",
        "<think>R</think><|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>"
        f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    "minimax_m2": Family(
        "minimax_m2",
        '<think>\nR</think>\n\n\n<minimax:tool_call>\n<invoke name="f">\n<parameter name="n">2</parameter>\n'
        '<parameter name="s">TEXT</parameter>\n</invoke>\n</minimax:tool_call>',
    ),
    "openai": Family(
        "openai_gptoss",
        "<|channel|>analysis<|message|>R<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    ),
}
# The tags that these families' tokenizers have as tokens. Others, such as <function=, are ordinary text.
TAG = re.compile(
    r"<\|[^<>\s]+>|<\w+\|>|<｜tool[^>]+>|｜DSML｜|\[/?[A-Z_]+\]|</?(?:think|(?:minimax:)?tool_call|arg_key|arg_value)>"
)
TEXTS = ["12", "true", "", "\n\tif a < b && c:\n    print('x', end='\\n')  # \"é\" {😀} </b>\n\n"]
F = record(n={"type": "integer"}, s={"type": "string"})
G = record(
    ["kind", "pets"],
    kind={"enum": ["a b", "7", 7, None]},
    on={"type": "boolean"},
    code={"type": "string", "pattern": "^[a-c]{2}$"},
    note={"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
    pets={"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 2},
) | {"$defs": {"pet": record(["age"], age={"type": "integer", "minimum": 1, "maximum": 9}, name={"type": "string"})}}
SCHEMAS = {"f": F, "g": G, "h": record()}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
STRICT = [tool("f", F, strict=True), tool("loose", record(s={"type": "array", "uniqueItems": True}))]
FORCING = {
    "required": {"tools": TOOLS, "tool_choice": "required"},
    "named": {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
    "strict": {"tools": STRICT},
}


@pytest.fixture(scope="module", params=["tags as tokens", "tags as text"])
def vocabulary(request, tmp_path_factory):
    frames = [frame for formats in TOOL_FORMATS.values() for format in formats for frame in format.frames]
    written = "".join([*(family.turn for family in FAMILIES.values()), *frames])
    closers = sorted({*re.findall(r"\n?</[^<>]*>|<\|[^<>]*>|</|\[/THINK\]", written), "\n\n"})
    folder = tmp_path_factory.mktemp("formats")
    if request.param == "tags as text":
        ends = ["<|observation|>", "<|tool_response>", "<|call|>", "<|end|>", "<|eom|>", "<|end_message|>"]
        return Vocabulary(folder, ends, [closer for closer in closers if closer not in ends])
    return Vocabulary(folder, sorted(set(TAG.findall(written))), [c for c in closers if not TAG.search(c)] + ["</"])


def model_of(vocabulary, name):
    hint = "{# [TOOL_CALLS] [ARGS] #}" if name == "mistral" else ""
    reasoning = FAMILIES[name].reasoning if name in FAMILIES else name if name in REASONING_FORMATS else None
    return vocabulary.model("{{ messages[-1].content }}" + hint, tool_call_parser=name, reasoning_parser=reasoning)


def said(name, text="hi"):
    return re.sub(
        "TEXT|JSON",
        lambda slot: text if slot[0] == "TEXT" else json.dumps(text, ensure_ascii=False),
        FAMILIES[name].turn,
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_arguments_have_their_types_and_every_space(vocabulary, name):
    turn = model_of(vocabulary, name).turn(tools=TOOLS)
    for text in TEXTS:
        assert turn.read(said(name, text)) == (
            "R" if FAMILIES[name].reasoning else "",
            "",
            [("f", {"n": 2, "s": text})],
        )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_string_streams_before_it_ends(vocabulary, name):
    plan = model_of(vocabulary, name).turn(tools=TOOLS).plan
    begun = said(name, "a long file, @").partition("@")[0]
    answer = splitter.split(begun)[1] if (splitter := plan.new_splitter()) else begun
    assert "".join(part.text for part in plan.new_parser().feed(answer)) == '{"n": 2, "s": "a long file, '


@pytest.mark.parametrize("forcing", FORCING)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_grammar_allows_the_models_own_call_and_no_wrong_one(vocabulary, name, forcing):
    turn = model_of(vocabulary, name).turn(**FORCING[forcing])
    for text in TEXTS:
        assert turn.admits(said(name, text)), text
    assert not turn.admits(said(name).replace("2", "x"))
    assert not turn.admits(re.sub(r"\bf\b", "z", said(name)))
    final = "<|channel|>final<|message|>" if name == "openai" else ""
    assert turn.admits(final + "No call.") == (forcing == "strict")


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].reasoning and name != "openai"])
def test_a_call_ends_open_reasoning(vocabulary, name):
    hasty = re.sub(r"(</think>|\[/THINK\]|<channel\|>)\n*", "", said(name))
    model = model_of(vocabulary, name)
    assert model.turn(tools=TOOLS).read(hasty) == ("R", "", [("f", {"n": 2, "s": "hi"})])
    if "<think>" in vocabulary.tokenizer.added_tokens:
        forced = model.turn(**FORCING["required"])
        assert forced.admits(hasty)
        assert not forced.admits(hasty.replace("2", "x"))


def check_rambles(vocabulary, name, count):
    turn = model_of(vocabulary, name).turn(**FORCING["required"], thinking_token_budget=3)
    draw = random.Random(0)
    finished = list(filter(None, (turn.ramble(draw) for _ in range(count))))
    assert len(finished) >= count / 4
    for tokens in finished:
        written = vocabulary.tokenizer.decode(tokens)
        _, text, calls = turn.read(tokens)
        assert calls and not text.strip(), written
        for called, arguments in calls:
            assert jsonschema.Draft202012Validator(SCHEMAS[called]).is_valid(arguments), (written, arguments)


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_the_grammar_allows_reads_back_as_valid_calls(vocabulary, name):
    check_rambles(vocabulary, name, 6)


@pytest.mark.slow
@pytest.mark.parametrize("name", {formats: name for name, formats in TOOL_FORMATS.items()}.values())
def test_whatever_any_formats_grammar_allows_reads_back_as_valid_calls(vocabulary, name):
    check_rambles(vocabulary, name, 12)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "None", "None"),
        ({"type": "integer"}, "7.0", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"$ref": "#/$defs/count"}, {"type": "null"}]}, "7", 7),
        ({"type": "object"}, "{'a': [True, None]}", {"a": [True, None]}),
        ({"type": "number"}, "1e999", "1e999"),
        ({}, "[1]", [1]),
        ({"type": "array"}, '["</parameter></function>"]', ["</parameter></function>"]),
        ({"type": "array"}, '["never closed]', '["never closed]'),
    ],
)
def test_only_the_schema_tells_the_type_of_a_value_between_tags(vocabulary, schema, written, value):
    parameters = record(n={}, s=schema) | {"$defs": {"count": {"type": "integer"}}}
    turn = model_of(vocabulary, "qwen3_coder").turn(tools=[tool("f", parameters)])
    ((_, arguments),) = turn.read(said("qwen3_coder", written))[2]
    assert repr(arguments["s"]) == repr(value)


@pytest.mark.parametrize("text", ["a\n    b\\n", "print('a', end='')", "it's"])
def test_a_pythonic_string_may_hold_what_python_would_escape(vocabulary, text):
    turn = model_of(vocabulary, "lfm2").turn(tools=TOOLS)
    assert turn.read(f"<|tool_call_start|>[f(s='{text}', n=2)]<|tool_call_end|>")[2] == [("f", {"s": text, "n": 2})]


def test_a_name_may_hold_any_sign_up_to_a_limit(vocabulary):
    model = model_of(vocabulary, "qwen3_coder")
    turn = model.turn(tools=[tool("C++ run", F)])
    assert turn.read(said("qwen3_coder").replace("=f>", "=C++ run>"))[2] == [("C++ run", {"n": 2, "s": "hi"})]
    with pytest.raises(InvalidRequest, match="1024 characters"):
        model.turn(tools=[tool(f"tool {number}") for number in range(200)])
