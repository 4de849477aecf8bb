"""Schemas as libraries generate them, other servers' grammars, and the limits on what a grammar may cost."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, SecretStr

from benchmarks.serving import wait_for
from paley.errors import InvalidRequest
from paley.messages import Request
from paley.params import SamplingParams
from paley.sampling import matching, trial
from paley.sampling.grammar import Grammar
from paley_server.pipeline.grammars.rules import Rules
from paley_server.pipeline.grammars.schemas import MOST_REFERENCE_DEPTH
from tests.server.kit import COMPLETIONS
from tests.server.pipeline.models import Vocabulary, record, tool


class Level(Enum):
    LOW = "low"
    HIGH = "high"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    pups: list["Dog"] = Field([], max_length=1)


PYDANTIC = {
    "path": Path,
    "secret": SecretStr,
    "uuid": UUID4,
    "date": date,
    "tuple": tuple[bool, Level],
    "dict by enum": dict[Level, bool],
    "tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "optional": Annotated[int, Field(gt=0, multiple_of=5, lt=100)] | None,
}
STRING = {"type": "string"}
SAFE_INTEGER = 2**53 - 1
# A schema in the shape that zod or an older pydantic gives it, a value that fits, and one that does not.
GENERATED = {
    "int": ({"type": "integer", "minimum": -SAFE_INTEGER, "maximum": SAFE_INTEGER}, -7, 1.5),
    "float": ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, 1.5, "a"),
    "record": ({"type": "object", "propertyNames": STRING, "additionalProperties": STRING}, {"a": "b"}, {"a": 1}),
    "record by enum": (
        {"type": "object", "propertyNames": STRING | {"enum": ["a"]}, "additionalProperties": STRING},
        {"a": "b"},
        {"b": "b"},
    ),
    "optional": ({"anyOf": [{"not": {}}, STRING]}, "a", 1),
    "tuple": ({"type": "array", "items": [STRING, {"type": "number"}], "minItems": 2, "maxItems": 2}, ["a", 1], [1, 1]),
    "shared": ({"$ref": "#/properties/first"}, True, 1),
    "decimal": (STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.50", "."),
    "starts with": (STRING | {"format": "starts_with", "pattern": "^ab.*"}, "abc", "cab"),
}


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return Vocabulary(tmp_path_factory.mktemp("grammars"), ["<call>", "</call>"], ["\n</parameter>"])


@pytest.fixture(scope="module")
def model(vocabulary):
    return vocabulary.model()


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize("name", PYDANTIC)
def test_pydantic_accepts_whatever_its_schema_allows(vocabulary, name, parser):
    Arguments = type("Arguments", (BaseModel,), {"__annotations__": {"value": PYDANTIC[name]}})
    body = {
        "tools": [tool("f", Arguments.model_json_schema())],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    turn, draw = vocabulary.model(tool_call_parser=parser).turn(**body), random.Random(0)
    finished = list(filter(None, (turn.ramble(draw) for _ in range(3))))
    assert finished
    for tokens in finished:
        ((_, arguments),) = turn.read(tokens)[2]
        Arguments.model_validate_json(json.dumps(arguments))


@pytest.mark.parametrize("name", GENERATED)
def test_generated_schemas_are_enforced(model, name):
    schema, good, bad = GENERATED[name]
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    turn = model.turn(guided_json=draft | record(first={"type": "boolean"}, value=schema))
    assert turn.admits(json.dumps({"first": True, "value": good}))
    assert not turn.admits(json.dumps({"first": True, "value": bad}))


def test_a_tool_that_cannot_be_enforced_is_named(model):
    tools = [tool("fine", record(a=STRING)), tool("odd", record(a={"type": "array", "uniqueItems": True}))]
    with pytest.raises(InvalidRequest, match=r"the tool odd .*uniqueItems"):
        model.turn(tools=tools, tool_choice="required")


@pytest.mark.parametrize(
    "grammar",
    [
        'start: NUMBER (" + " NUMBER)*\nNUMBER: /[0-9]+/',
        'root ::= number (" + " number)*\nnumber ::= [0-9]+',
        '# saved on Windows\r\nroot ::= number (" + " number)*\r\n\r\nnumber ::= [0-9]+\r\n',
        '\ufeffroot ::= number (" + " number)*\nnumber ::= [0-9]+',
    ],
    ids=["lark", "gbnf", "crlf", "bom"],
)
def test_a_clients_own_grammar_is_enforced(model, grammar):
    turn = model.turn(structured_outputs={"grammar": grammar})
    assert [turn.admits(text) for text in ("1 + 23", "4", "1 +", "a")] == [True, True, False, False]


@pytest.mark.parametrize("grammar", ["root ::= missing", "no grammar", 'start: "a" }\nother: %lark { start: "b"'])
def test_a_broken_grammar_is_refused(model, grammar):
    with pytest.raises(InvalidRequest, match="guided_grammar cannot be enforced"):
        model.turn(guided_grammar=grammar)


@pytest.mark.parametrize(("begin", "end"), [("<call>f", "</call>"), ("[call f]", "[/call]")], ids=["tokens", "text"])
@pytest.mark.parametrize("form", ["older", "current"])
def test_a_structural_tag_leaves_text_free_until_a_trigger(model, form, begin, end):
    tag, schema, triggers = {"begin": begin, "end": end}, record(n={"type": "integer"}), [begin[:5]]
    fields = {"structures": [tag | {"schema": schema}], "triggers": triggers}
    if form == "current":
        content = {"content": {"type": "json_schema", "json_schema": schema}}
        fields = {"format": {"type": "triggered_tags", "tags": [tag | content], "triggers": triggers}}
    turn = model.turn(response_format={"type": "structural_tag", **fields})
    text = f'So {begin}{{"n": 1}}{end} and {begin}{{"n": 2}}{end}.'
    assert turn.admits(text) and turn.admits("Nothing")
    assert not turn.admits(text.replace("2", "x"))
    assert turn.read(text)[1] == text


def test_structural_tags_combine(model):
    thought = {"type": "tag", "begin": "(", "content": {"type": "any_text"}, "end": ")"}
    verdict = {"type": "or", "elements": [{"type": "const_string", "value": "no"}, {"type": "regex", "pattern": "y+"}]}
    turn = model.turn(structural_tag={"format": {"type": "sequence", "elements": [thought, verdict]}})
    assert [turn.admits(text) for text in ("(hm)no", "()yy", "(hm)", "(a)b)no")] == [True, True, False, False]


def chain(length):
    links = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(length)} | {str(length): {"const": 7}}
    return {"$ref": "#/$defs/0", "$defs": links}


def test_a_chain_of_references_has_a_limit(model):
    assert model.turn(guided_json=chain(MOST_REFERENCE_DEPTH - 1)).admits("7")
    with pytest.raises(InvalidRequest, match=f"limit of {MOST_REFERENCE_DEPTH}"):
        model.turn(guided_json=chain(1000))


def test_a_grammar_that_ends_its_trial_is_refused_and_the_next_is_served(model):
    links = "\n".join(f"A{at}: A{at + 1}" for at in range(15_000))
    with pytest.raises(InvalidRequest, match="nests too deeply"):
        model.turn(guided_grammar=f'start: A0\n{links}\nA15000: "a"')
    assert model.turn(guided_regex="after").admits("after")


def test_the_trials_of_one_request_share_a_limit(model, monkeypatch):
    monkeypatch.setattr(trial, "REQUEST_SECONDS", 0)
    elements = [{"type": "grammar", "grammar": f'start: "{letter}"'} for letter in "ab"]
    with pytest.raises(InvalidRequest, match="its parts take over"):
        model.turn(structural_tag={"format": {"type": "or", "elements": elements}})


def test_many_choices_of_a_long_repeat_are_served(server):
    answers = server.complete(prompt="a", guided_regex="a{200000}", n=128, max_tokens=2)["choices"]
    assert [answer["text"] for answer in answers] == ["aa"] * 128


def test_grammars_on_trial_hold_up_no_plain_request(stage, monkeypatch):
    waiting, release, finish = [], threading.Event(), Rules.finish
    monkeypatch.setattr(Rules, "finish", lambda *given: waiting.append(1) or (release.wait(60) and finish(*given)))
    with ThreadPoolExecutor(40) as pool:
        try:
            body = {"prompt": "a", "guided_regex": "ok"}
            replies = [pool.submit(stage.http.post, COMPLETIONS, json=body) for _ in range(40)]
            wait_for(lambda: len(waiting) >= trial.PROCESSES)
            assert stage.http.post(COMPLETIONS, json={"prompt": "a"}, timeout=20).status_code == 200
            assert len(waiting) == trial.PROCESSES
        finally:
            release.set()
    assert {reply.result().status_code for reply in replies} == {200}


def test_the_engine_compiles_no_grammar_whose_requests_have_gone(vocabulary, monkeypatch):
    compiled, release, compile = [], threading.Event(), matching.compile_lark

    def held(tokenizer, lark):
        compiled.append(lark)
        release.wait(60)
        return compile(tokenizer, lark)

    def start(word):
        grammar = Grammar(f'start: "{word}"').dumps()
        return vocabulary.grammars.start(Request(0, [0], SamplingParams(), grammar=grammar))

    monkeypatch.setattr(matching, "compile_lark", held)
    staying = [start(f"stays {number}") for number in range(matching.THREADS)]
    wait_for(lambda: len(compiled) == matching.THREADS)
    start("leaves").close()
    staying.append(start("comes later"))
    release.set()
    wait_for(lambda: all(constraint.ready for constraint in staying))
    assert len(compiled) == len(staying)
    assert 'start: "leaves"' not in compiled
