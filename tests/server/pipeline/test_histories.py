"""Histories fitted to templates that drop or refuse part of them, and formats that a probe of the template finds."""

import re

import pytest

from paley_server.pipeline.calls import formats
from tests.server.pipeline.models import Vocabulary, tool

CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
JOINED = """'{"name": "' + c.function.name + '", "arguments": ' + c.function.arguments + '}'"""
TOOLS = [tool("f", {"type": "object"})]


def template(condition="true", calls=CALLS, check="false"):
    """It prints the messages `m` that meet `condition`, and raises at one that meets `check`."""
    return (
        "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}{% for m in messages %}"
        f"{{% if {check} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"
        f"{{% if {condition} %}}[{{{{ m.role }}}} {{{{ m.content }}}}{calls}]{{% endif %}}{{% endfor %}}"
    )


def say(role, text, **fields):
    return {"role": role, "content": text, **fields}


def calling(*ids, arguments="{}"):
    return say(
        "assistant", None, tool_calls=[{"id": id, "function": {"name": "f", "arguments": arguments}} for id in ids]
    )


def result(id, text):
    return say("tool", text, tool_call_id=id)


CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
WRITTEN = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
GO = say("user", "Go")
CASES = {
    "only a first system message": (
        template("m.role in ('user', 'assistant', 'tool') or (m.role == 'system' and loop.first)"),
        [say("system", "A"), say("developer", "B"), GO, say("system", "C"), say("assistant", "D"), say("system", "E")],
        "[system A\n\nB][user Go\n\nC][assistant D][user E]",
    ),
    "no system message": (template(check="m.role == 'system'"), [say("system", "A"), GO], "[user A\n\nGo]"),
    "no user after a user or a result": (
        template(check="m.role == 'user' and not loop.first and loop.previtem.role in ('user', 'tool')"),
        [GO, say("user", "A"), calling("a"), result("a", "B"), say("user", "C")],
        f"[user Go\n\nA][assistant {CALL}][tool B\n\nC]",
    ),
    "one call in a turn": (
        template(check="m.tool_calls | length > 1"),
        [GO, calling("a", "b"), result("b", "B"), result("a", "A")],
        f"[user Go][assistant {CALL}][tool A][assistant {CALL}][tool B]",
    ),
    "no calls or results": (
        template("m.role != 'tool'", calls="{# <tool_call> #}"),
        [GO, calling("a"), result("a", "A")],
        f"[user Go][assistant {WRITTEN}][user <tool_response>\nA\n</tool_response>]",
    ),
    "arguments only as a string": (
        template(calls=CALLS.replace("c.function | tojson", JOINED)),
        [GO, calling("a"), result("a", "A")],
        f"[user Go][assistant {CALL}][tool A]",
    ),
    "reasoning in every turn": (
        template(check="m.role == 'assistant' and m.reasoning is undefined"),
        [GO, calling("a"), result("a", "A")],
        f"[user Go][assistant {CALL}][tool A]",
    ),
    "a malformed call": (
        template(),
        [GO, calling("a", arguments="{oops"), result("a", "A")],
        f"[user Go][assistant {CALL}][tool A]".replace("{}", '{"malformed_arguments": "{oops"}'),
    ),
}


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return Vocabulary(tmp_path_factory.mktemp("histories"))


@pytest.mark.parametrize("case", CASES)
def test_nothing_is_lost_and_each_prompt_starts_the_next(vocabulary, case):
    source, messages, expected = CASES[case]
    model = vocabulary.model(source)
    assert model.prompt(messages, tools=TOOLS) == "(f)" + expected
    longer = [*messages, say("assistant", "Y"), say("system", "Z"), GO]
    assert model.prompt(longer, tools=TOOLS).startswith("(f)" + expected)


def test_ids_are_made_distinct_and_of_the_length_that_the_template_demands(vocabulary):
    calls = "{{ m.tool_call_id }}{% for c in m.tool_calls %}{{ c.id }}{% endfor %}" + CALLS
    model = vocabulary.model(template(calls=calls, check="m.role == 'tool' and m.tool_call_id | length != 9"))
    ids = ["toolu_0123456789", "abcdefghi", "abcdefghi"]
    prompt = model.prompt([GO, *(turn for id in ids for turn in (calling(id), result(id, "")))], tools=TOOLS)
    called, answered = (re.findall(rf"\[{role} (\w{{9}})\b", prompt) for role in ("assistant", "tool"))
    assert called == answered
    assert (len(set(called)), called[1]) == (3, "abcdefghi")


def test_kimi_sees_the_ids_that_it_wrote(vocabulary):
    model = vocabulary.model(template(calls="{{ m.tool_call_id }}" + CALLS), tool_call_parser="kimi_k2")
    prompt = model.prompt([GO, calling("a", "b"), result("a", "A"), result("b", "B")], tools=TOOLS)
    assert prompt.endswith("[tool Afunctions.f:0][tool Bfunctions.f:1]")


@pytest.mark.parametrize(
    ("call", "argument", "format"),
    [
        ("{{ f | tojson }}", "", formats.HERMES),
        (
            "<function={{ f.name }}>\n@</function>",
            "<parameter={{ key }}>\n{{ text }}\n</parameter>\n",
            formats.QWEN_XML,
        ),
        ("{{ f.name }}@", "<arg_key>{{ key }}</arg_key><arg_value>{{ text }}</arg_value>", formats.GLM),
        ("{{ f.name }} with @", "{{ key }} as {{ text }};", formats.BUILT_IN),
    ],
    ids=["hermes", "qwen", "glm", "unknown"],
)
def test_formats_that_share_a_tag_are_told_apart_by_what_is_printed(vocabulary, call, argument, format):
    text = "{% set text = value if value is string else value | tojson %}"
    each = "{% for key, value in f.arguments | items %}" + text + argument + "{% endfor %}"
    printed = "{% set f = c.function %}<tool_call>" + call.replace("@", each) + "</tool_call>"
    source = template(calls="{% for c in m.tool_calls %}" + printed + "{% endfor %}")
    assert vocabulary.model(source).template.tool_format is format
