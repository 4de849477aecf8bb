# ruff: noqa: RUF001 (DeepSeek's tags have full-width bars)
"""How families of models write tool calls. The parser, the grammar and the writer all read these records.

A frame is the text that the family's template prints, with slots: `$name`, `$arguments`, `$id`, `$index` (the call's
number), and `$object` for the whole call as JSON. When reading, any whitespace may stand where a frame has some.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

SLOT = re.compile(r"\$(name|arguments|object|id|index|key|value|type)")
JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")


@dataclass(frozen=True, eq=False)
class Json:
    """Arguments as one JSON object."""


@dataclass(frozen=True, eq=False)
class Tagged:
    """Each argument between tags: a string as it is, with no quotes or escapes, and anything else as JSON."""

    parameter: str  # a frame with `$key`, `$value` and maybe `$type`. Whitespace beside `$value` is padding
    types: Mapping[str, str] = field(default_factory=dict)  # what `$type` says for each type of JSON
    cdata: bool = False  # a string may come in XML's CDATA section


@dataclass(frozen=True, eq=False)
class Literals:
    """Arguments with bare keys, as in a programming language."""

    brackets: str
    assign: str
    separator: str
    quote: str | None = None  # around strings that have no escapes, at every depth. None means Python's strings


@dataclass(frozen=True, eq=False)
class ToolFormat:
    call: str
    arguments: Json | Tagged | Literals = field(default_factory=Json)
    before: str = ""  # all the calls of a turn
    between: str | None = ""  # None: a turn has one call
    after: str = ""
    object: str = '{"name": $name, "arguments": $arguments}'  # here the name has its quotes
    header: str = ""  # of the message that holds each call. The reasoning's splitter removes it
    bare: bool = False  # nothing marks a call, so it must start the answer and name a tool that was offered
    also: tuple["ToolFormat", ...] = ()  # other frames that the models write, around the same arguments
    end: str = ""  # a token that hands the turn to the tools, though the checkpoint may not list it as an end
    id: str = ""  # the frame of a call's id, if the model imitates the ids of earlier calls
    hint: str = ""  # in a template that prints no calls and none of their tags

    @property
    def spellings(self) -> tuple["ToolFormat", ...]:
        return self, *self.also

    @property
    def frames(self) -> list[str]:
        """All the text that the format has of its own."""
        inner = self.arguments.parameter if isinstance(self.arguments, Tagged) else getattr(self.arguments, "quote", "")
        outer = ((form.before, form.header, form.call, form.between, form.after) for form in self.spellings)
        return [frame for frames in (*outer, [inner]) for frame in frames if frame]


def _listed(before: str, after: str, **fields: str) -> ToolFormat:
    return ToolFormat("$object", before=before + "[", between=", ", after="]" + after, **fields)  # type: ignore[arg-type]


def _function_tags(wrapper: str, parameter: str) -> ToolFormat:
    function = ToolFormat("<function=$name>\n$arguments</function>", Tagged(parameter), between="\n")
    return replace(function, call=f"<{wrapper}>\n{function.call}\n</{wrapper}>", also=(function,))


def _key_tags(prefix: str = "", suffix: str = "", separator: str = "") -> ToolFormat:
    def tag(name: str, inside: str) -> str:
        return f"<{prefix}{name}{suffix}>{inside}</{prefix}{name}{suffix}>"

    parameter = Tagged(f"{tag('arg_key', '$key')}\n{tag('arg_value', '$value')}\n")
    call = ToolFormat(tag("tool_call", f"$name{separator}\n$arguments"), parameter, between="\n")
    before, after = tag("tool_calls", "\n$\n").split("$") if prefix or suffix else ("", "")
    return replace(call, before=before, after=after)


def _invoke_tags(wrapper: str, prefix: str = "", typed: bool = False) -> ToolFormat:
    kind = ' string="$type"' if typed else ""
    types = {name: str(name == "string").lower() for name in JSON_TYPES if typed}
    parameter = Tagged(f'<{prefix}parameter name="$key"{kind}>$value</{prefix}parameter>\n', types)
    call = f'<{prefix}invoke name="$name">\n$arguments</{prefix}invoke>'
    return ToolFormat(call, parameter, before=f"<{wrapper}>\n", between="\n", after=f"\n</{wrapper}>")


def _python_list(before: str = "", after: str = "") -> ToolFormat:
    keywords = Literals("()", "=", ", ")
    return ToolFormat("$name$arguments", keywords, before + "[", ", ", "]" + after, bare=not before)


HERMES = ToolFormat("<tool_call>\n$object\n</tool_call>", between="\n")
BARE = ToolFormat("$object", between=None, bare=True)
BUILT_IN = replace(HERMES, also=(BARE,))  # for a model that has no format of its own
_LLAMA3 = replace(BARE, object='{"name": $name, "parameters": $arguments}', hint='"parameters": ')
LLAMA3 = replace(_LLAMA3, also=(replace(_LLAMA3, before="<|python_tag|>", bare=False),))
MISTRAL = _listed("[TOOL_CALLS]", "")
_MISTRAL_NAMED = ToolFormat("[TOOL_CALLS]$name[ARGS]$arguments")
MISTRAL_NAMED = replace(_MISTRAL_NAMED, also=(ToolFormat("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments"),))
QWEN_XML = _function_tags("tool_call", "<parameter=$key>\n$value\n</parameter>\n")
GLM = replace(_key_tags(), end="<|observation|>")
DEEPSEEK_V31 = ToolFormat(
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    before="<｜tool▁calls▁begin｜>",
    after="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
    between="\n",
)
GEMMA4 = ToolFormat(
    "<|tool_call>call:$name$arguments<tool_call|>", Literals("{}", ":", ",", quote='<|"|>'), end="<|tool_response>"
)
LFM2 = replace(_python_list("<|tool_call_start|>", "<|tool_call_end|>"), hint="List of tools: ")
PYTHONIC = replace(_python_list(), also=(_python_list("<|python_start|>", "<|python_end|>"),))
KIMI_K2 = ToolFormat(
    "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
    before="<|tool_calls_section_begin|>",
    after="<|tool_calls_section_end|>",
    id="functions.$name:$index",
)
KIMI_K3 = ToolFormat(
    '<|open|>call tool="$name" index="$index"<|sep|>$arguments<|close|>call<|sep|>',
    Tagged(
        '<|open|>argument key="$key" type="$type"<|sep|>$value<|close|>argument<|sep|>',
        {name: name for name in JSON_TYPES},
    ),
    before="<|open|>tools<|sep|>",
    after="<|close|>tools<|sep|>",
)
_HARMONY = ToolFormat(
    " to=functions.$name<|channel|>commentary json<|message|>$arguments", between=None, end="<|call|>"
)
HARMONY = replace(
    _HARMONY,
    also=(replace(_HARMONY, call="<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments"),),
)
_MUSE = _invoke_tags("atem:function_calls", "atem:")
MUSE = ToolFormat(
    _MUSE.before + _MUSE.call + _MUSE.after,
    _MUSE.arguments,
    between="<|eom|><|start|>assistant",
    header=" to=$name<|message|>",
)
INKLING = ToolFormat(
    "<|content_invoke_tool_json|>$object<|end_message|>",
    between="<|message_model|>",
    object='{"name":$name,"args":$arguments}',
    header="$name",
)
SOLAR = ToolFormat(
    "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>$arguments<|tool_call:end|>",
    before="<|tool_calls|>",
    end="<|calls|>",
)
COHERE = _listed(
    "<|START_ACTION|>",
    "<|END_ACTION|>",
    object='{"tool_call_id": "$index", "tool_name": $name, "parameters": $arguments}',
)
MINICPM5 = ToolFormat(
    '<function name="$name">$arguments</function>',
    Tagged('<param name="$key">$value</param>', cdata=True),
    between="\n",
)

# By the names of vLLM's --tool-call-parser, where it has one. A template picks among the formats of one name.
TOOL_FORMATS: dict[str, tuple[ToolFormat, ...]] = {
    "hermes": (HERMES,),
    "granite4": (HERMES,),
    "llama3_json": (LLAMA3,),
    "llama4_json": (LLAMA3,),
    "mistral": (MISTRAL, MISTRAL_NAMED),
    "qwen3_coder": (QWEN_XML,),
    "qwen3_xml": (QWEN_XML,),
    "mimo": (QWEN_XML,),
    "step3p5": (QWEN_XML,),
    "seed_oss": (_function_tags("seed:tool_call", "<parameter=$key>$value</parameter>\n"),),
    "glm45": (GLM,),
    "glm47": (GLM,),
    "poolside_v1": (GLM,),
    "hy_v3": (_key_tags(suffix=":opensource", separator="<tool_sep:opensource>"),),
    "k2_horizon": (_key_tags(prefix="ifm|"),),
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "deepseek_v32": (_invoke_tags("｜DSML｜function_calls", "｜DSML｜", typed=True),),
    "deepseek_v4": (_invoke_tags("｜DSML｜tool_calls", "｜DSML｜", typed=True),),
    "gemma4": (GEMMA4,),
    "lfm2": (LFM2,),
    "pythonic": (PYTHONIC,),
    "llama4_pythonic": (PYTHONIC,),
    "kimi_k2": (KIMI_K2,),
    "kimi_k3": (KIMI_K3,),
    "minimax": (ToolFormat("$object", before="<tool_calls>\n", between="\n", after="\n</tool_calls>"),),
    "minimax_m2": (_invoke_tags("minimax:tool_call"),),
    "openai": (HARMONY,),
    "muse": (MUSE,),
    "inkling": (INKLING,),
    "solar_open": (SOLAR,),
    "granite": (_listed("<|tool_call|>", ""),),
    "jamba": (_listed("<tool_calls>", "</tool_calls>"),),
    "nemotron_json": (_listed("<TOOLCALL>", "</TOOLCALL>"),),
    "cohere_command3": (COHERE,),
    "cohere_command4": (COHERE,),
    "command_r": (_listed("Action:\n```json\n", "```", object='{"tool_name": $name, "parameters": $arguments}'),),
    "apertus": (
        ToolFormat('{"$name": $arguments}', before="<|tools_prefix|>[", between=", ", after="]<|tools_suffix|>"),
    ),
    "gigachat3": (
        ToolFormat("<|function_call|>$object", between=None),
        ToolFormat("<|message_sep|>\n\nfunction call<|role_sep|>\n$object", between=None),
    ),
    "functionary": (ToolFormat("<function=$name>$arguments</function>"),),
    "minicpm5": (MINICPM5,),
    "longcat": (ToolFormat("<longcat_tool_call>\n$object\n</longcat_tool_call>", between="\n"),),
}
