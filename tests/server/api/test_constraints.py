"""Every spelling of a constraint holds, on a real server."""

import json

import pytest

from tests.server.kit import CHAT, COMPLETIONS, HI, refusal

SCHEMA = {"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"], "additionalProperties": False}
GBNF = 'root ::= "ye" [s]'
LARK = 'start: "ye" /s/'
FITTING = '{"n": 1}'


@pytest.mark.parametrize(
    ("field", "value", "text"),
    [
        ("grammar", GBNF, "yes"),
        ("ebnf", GBNF, "yes"),
        ("guided_grammar", LARK, "yes"),
        ("structured_outputs", {"grammar": LARK}, "yes"),
        ("regex", "ye[s]", "yes"),
        ("json_schema", SCHEMA, FITTING),
        ("json_schema", json.dumps(SCHEMA), FITTING),
        ("format", SCHEMA, FITTING),
        ("response_format", {"type": "json_object", "schema": SCHEMA}, FITTING),
        ("response_format", {"type": "json_schema", "schema": SCHEMA}, FITTING),
    ],
)
def test_another_servers_spelling_is_honoured(server, field, value, text):
    assert server.complete(prompt="a", seed=0, **{field: value})["choices"][0]["text"] == text
    answer = server.chat(messages=HI, reasoning_effort="none", max_tokens=20, seed=0, **{field: value})
    assert answer["choices"][0]["message"]["content"] == text


def test_a_structural_tag_is_the_same_wherever_it_is_given(stage):
    tag = {"structures": [{"begin": "<f>", "schema": SCHEMA, "end": "</f>"}], "triggers": ["<f"]}
    for body in (
        {"response_format": {"type": "structural_tag"} | tag},
        {"structural_tag": json.dumps(tag)},
        {"structured_outputs": {"structural_tag": json.dumps({"type": "structural_tag"} | tag)}},
    ):
        stage.http.post(COMPLETIONS, json={"prompt": "a"} | body).raise_for_status()
    (grammar,) = {request.grammar for request in stage.engine.requests}
    assert grammar


def test_two_constraints_are_refused_by_name(stage):
    message = refusal(stage.http, CHAT, messages=HI, grammar=GBNF, format="json")["message"]
    assert "grammar and format" in message
