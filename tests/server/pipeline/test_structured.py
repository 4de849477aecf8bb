"""Constrained decoding. The model is random, so only the grammar can make its output right."""

import json
import random
import re
import threading
from typing import Literal

import numpy as np
import pytest
import tokenizers
from pydantic import BaseModel, ConfigDict, Field

from benchmarks.serving import wait_for
from paley.checkpoint import Checkpoint
from paley.core.engine import Engine
from paley.errors import InvalidRequest, PaleyError
from paley.messages import Request
from paley.options import EngineOptions
from paley.params import SamplingParams
from paley.sampling import grammar, matching
from paley_server.protocol.limits import MAX_TOOLS
from tests.server import kit
from tests.server.kit import CHAT, CLOCK, COMPLETIONS, END, HI, VOCAB_SIZE, WEATHER, choice

NO_THINKING = {"enable_thinking": False}
YES_OR_NO = {"choice": ["yes", "no"]}


class Pet(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    kind: Literal["cat", "dög"]
    age: int | None = Field(ge=0, le=30)


class Home(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    name: str = Field(max_length=6)
    pets: list[Pet] = Field(min_length=1, max_length=2)


class Weather(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    city: Literal["Oslo", "Lima"]
    hot: bool


HOME = {"type": "json_schema", "json_schema": {"name": "home", "schema": Home.model_json_schema()}}


@pytest.fixture(scope="module")
def grammars(folder):
    built = grammar.Grammars(Checkpoint(folder), VOCAB_SIZE)
    yield built
    built.close()


def constraint_for(stage, grammars, **body):
    stage.http.post(CHAT, json={"messages": HI} | body).raise_for_status()
    constraint = grammars.start(stage.engine.requests[-1])
    wait_for(lambda: constraint.ready)
    return constraint


def allowed(constraint):
    mask = constraint.mask()
    if mask is None:
        return list(range(VOCAB_SIZE))
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), count=VOCAB_SIZE, bitorder="little")).tolist()


def admits(stage, constraint, text):
    """Whether some spelling of `text` is a whole answer. Where text is forced, only one spelling is allowed."""
    rest = text.encode()
    while rest:
        spelled = {stage.tokenizer.token_bytes(token): token for token in allowed(constraint)}
        best = max((piece for piece in spelled if rest.startswith(piece)), key=len, default=b"")
        if not best or constraint.finished:
            return False
        constraint.advance(spelled[best])
        rest = rest[len(best) :]
    return constraint.finished or END in allowed(constraint)


@pytest.mark.parametrize(
    "body",
    [
        {"response_format": HOME},
        {"structured_outputs": {"json": Home.model_json_schema()}},
        {"guided_json": json.dumps(Home.model_json_schema())},
    ],
)
def test_answers_fit_the_schema(server, body):
    for answer in server.chat(messages=HI, n=8, seed=0, chat_template_kwargs=NO_THINKING, **body)["choices"]:
        Home.model_validate_json(answer["message"]["content"])
        assert answer["finish_reason"] == "stop"
        assert "reasoning" not in answer["message"]


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{2}/[a-c]{1,3}\n"}}, r"\d{2}/[a-c]{1,3}\n"),
        ({"guided_regex": "[ab]+"}, "[ab]+"),
        ({"structured_outputs": {"choice": ['"é"', "a|b", "a|bc"]}}, r'"é"|a\|bc?'),
        ({"guided_choice": [""]}, ""),
    ],
)
def test_completions_fit_a_regex_or_a_choice(server, body, pattern):
    for answer in server.complete(prompt="a", n=8, seed=0, max_tokens=200, **body)["choices"]:
        assert re.fullmatch(pattern, answer["text"])
        assert answer["finish_reason"] == "stop"


def test_a_wide_object_can_be_enforced(server):
    schema = {"properties": {f"k{number}": {"type": "boolean"} for number in range(1200)}}
    schema |= {"type": "object", "additionalProperties": False, "required": ["k1199"]}
    answer = server.complete(prompt="a", seed=0, max_tokens=2000, guided_json=schema)["choices"][0]
    assert "k1199" in json.loads(answer["text"])


def test_a_grammar_that_fails_midway_is_the_requests_fault(stage):
    stage.say("a", end=None)
    stage.engine.error = InvalidRequest("too many states. Simplify the schema or pattern.")
    assert "Simplify" in kit.refusal(stage.http, COMPLETIONS, prompt="a")["message"]


def test_json_object_is_an_object(server, reference):
    closers = {reference.convert_tokens_to_ids(letter): 8 for letter in '"}]'}
    body = {"response_format": {"type": "json_object"}, "logit_bias": closers, "max_tokens": 500}
    for answer in server.complete(prompt="a", n=4, seed=0, **body)["choices"]:
        assert isinstance(json.loads(answer["text"]), dict)


def test_a_bias_toward_whitespace_cannot_keep_the_json_open(server, reference):
    spaces = dict.fromkeys(reference.encode(" \n\t\r", add_special_tokens=False), 100)
    answer = choice(
        server.http, COMPLETIONS, prompt="a", seed=0, max_tokens=99, response_format=HOME, logit_bias=spaces
    )
    Home.model_validate_json(answer["text"])


@pytest.mark.parametrize("opens", [True, False])
def test_the_schema_applies_after_reasoning_which_a_budget_closes(server, reference, opens):
    think, close = reference.convert_tokens_to_ids(["<think>", "</think>"])
    letter = reference.convert_tokens_to_ids("z")
    body = {"messages": HI, "seed": 0, "chat_template_kwargs": {"opens": opens}, "thinking_token_budget": 4}
    bias = {letter: 50, END: 100, close: -100} | ({} if opens else {think: 40})
    message = choice(server.http, CHAT, **body, logit_bias=bias, structured_outputs=YES_OR_NO)["message"]
    assert message["reasoning"] == "zzzz"
    assert message["content"] in ("yes", "no")


def test_a_budget_alone_leaves_the_answer_free(server, reference):
    body = {"chat_template_kwargs": {"opens": True}, "logit_bias": {reference.convert_tokens_to_ids("z"): 100}}
    message = choice(server.http, CHAT, messages=HI, thinking_token_budget=2, max_tokens=6, **body)["message"]
    assert (message["reasoning"], message["content"]) == ("zz", "zzz")


def test_tags_of_several_tokens_are_followed_and_forced(stage, grammars):
    stage.set(chat_template="{{ messages[0].content }}[THINK]")
    body = {"structured_outputs": YES_OR_NO, "thinking_token_budget": 12}
    for text, fits in [
        ("a[/THINK]yes", True),
        ("a[/THINK]maybe", False),
        ("a" * 12 + "[/THINK]no", True),
        ("a" * 13, False),
    ]:
        assert admits(stage, constraint_for(stage, grammars, **body), text) == fits, text


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "weather"}}])
@pytest.mark.parametrize("template", ["PLAIN", "HERMES", "LLAMA3", "MISTRAL", "MISTRAL_NAMED"])
def test_whatever_a_forced_call_may_write_reads_back_as_valid_calls(stage, grammars, template, tool_choice):
    stage.set(chat_template=getattr(kit, template))
    body = {"tools": [WEATHER, CLOCK], "tool_choice": tool_choice, "chat_template_kwargs": NO_THINKING}
    draw, names = random.Random(0), set()
    for _ in range(8):
        constraint, tokens = constraint_for(stage, grammars, **body), []
        while not constraint.finished and (token := draw.choice(allowed(constraint))) not in stage.tokenizer.end_tokens:
            tokens.append(token)
            constraint.advance(token)
        stage.engine.script = [*tokens, END]
        answer = choice(stage.http, CHAT, messages=HI, **body)
        assert (answer["finish_reason"], answer["message"]["content"]) == ("tool_calls", None)
        for call in answer["message"]["tool_calls"]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            names.add(name)
            assert Weather.model_validate_json(arguments) if name == "weather" else arguments == "{}"
    assert names == ({"weather", "clock"} if tool_choice == "required" else {"weather"})


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (kit.HERMES, '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'),
        (kit.LLAMA3, '{"name": "clock", "parameters": {}}'),
    ],
    ids=["hermes", "llama3"],
)
def test_tools_beside_a_schema_allow_a_call_or_an_answer(stage, grammars, template, call):
    stage.set(chat_template=template)
    home = '{"name": "a", "pets": [{"kind": "cat", "age": null}]}'
    for text, fits in [(call, True), (home, True), ("Hi", False), ('{"name": "a"}', False)]:
        assert admits(stage, constraint_for(stage, grammars, tools=[CLOCK], response_format=HOME), text) == fits, text


def test_a_strict_tool_is_enforced_once_the_model_chooses_to_call(stage, grammars):
    tools = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}]
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s", "hot": true}}\n</tool_call>'
    for text, fits in [("Hi {", True), (call % "Oslo", True), ("So: " + call % "Lima", True), (call % "Rome", False)]:
        assert admits(stage, constraint_for(stage, grammars, tools=tools), text) == fits, text


def test_a_model_that_may_think_and_does_not_gives_the_bare_answer(stage, grammars):
    first = allowed(constraint_for(stage, grammars, structured_outputs=YES_OR_NO))
    assert {stage.tokenizer.token_text(token) for token in first} == {"y", "n", "<think>"}


def test_thousands_of_choices_and_the_most_tools_can_be_enforced(stage, grammars):
    choices = [f"{number}/\n é\\" for number in range(5000)]
    assert admits(stage, constraint_for(stage, grammars, guided_choice=choices), choices[-1])
    tools = [{"function": {"name": f"f{number}"}} for number in range(MAX_TOOLS)]
    constraint = constraint_for(stage.set(chat_template="{{ 1 }}"), grammars, tools=tools, tool_choice="required")
    assert admits(stage, constraint, '{"name": "f1000", "arguments": {}}')


def test_a_tokenizer_in_the_older_files_is_converted(folder, tmp_path):
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    grammars = grammar.Grammars(Checkpoint(tmp_path), VOCAB_SIZE)
    constraint = grammars.start(Request(0, [5], SamplingParams(), grammar=grammar.Grammar('start: "y" | "n"').dumps()))
    vocabulary = json.loads((tmp_path / "vocab.json").read_text())
    assert allowed(constraint) == [vocabulary["n"], vocabulary["y"]]
    grammars.close()


def test_a_token_outside_the_grammar_is_an_error(stage, grammars):
    constraint = constraint_for(stage, grammars, structured_outputs=YES_OR_NO)
    with pytest.raises(PaleyError, match="format"):
        constraint.advance(stage.tokenizer.encode("z", False)[0])


def test_others_run_while_a_grammar_compiles(folder, tokenizer, monkeypatch):
    compiled, compile = threading.Event(), matching.compile_lark
    monkeypatch.setattr(matching, "compile_lark", lambda *given: compiled.wait(60) and compile(*given))
    engine = Engine(EngineOptions(folder, kernels="reference"))
    params = SamplingParams(max_tokens=4, ignore_eos=True)
    engine.submit(Request(0, [5], params, grammar=grammar.Grammar('start: "no"').dumps()))
    engine.submit(Request(1, [5], params))
    assert [output.id for _ in range(4) for output in engine.step()] == [1] * 4
    compiled.set()
    tokens = []
    while engine.busy:
        tokens += [token for output in engine.step() for token in output.tokens]
    engine.close()
    assert tokenizer.decode(tokens) == "no"
