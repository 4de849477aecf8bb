"""How families of models write a tool call."""

from dataclasses import dataclass

CALL_ID = "[CALL_ID]"  # may follow a name that stands before its arguments


@dataclass(frozen=True)
class ToolFormat:
    """A call is a JSON object with a name and arguments, unless `name_end` says that the name stands before them."""

    opener: str = ""
    closer: str = ""
    arguments_key: str = "arguments"
    bare: bool = False  # an answer that starts with such an object is a call, even with no opener
    listed: bool = False  # one opener, then a JSON list of calls
    name_end: str = ""
    padding: str = ""  # inside the tags, and between calls

    @property
    def tags(self) -> list[str]:
        return [tag for tag in (self.opener, self.closer, self.name_end, self.name_end and CALL_ID) if tag]


HERMES = ToolFormat("<tool_call>", "</tool_call>", padding="\n")
LLAMA3 = ToolFormat("<|python_tag|>", arguments_key="parameters", bare=True)
MISTRAL = ToolFormat("[TOOL_CALLS]", listed=True)
MISTRAL_NAMED = ToolFormat("[TOOL_CALLS]", name_end="[ARGS]")
PLAIN = ToolFormat(bare=True)  # what a model with no format of its own is made to write

# By the names of vLLM's --tool-call-parser.
TOOL_FORMATS: dict[str, ToolFormat | None] = {
    "hermes": HERMES,
    "llama3_json": LLAMA3,
    "llama4_json": LLAMA3,
    "mistral": MISTRAL,
    "none": None,
}


def choose_tool_format(template: str, named: ToolFormat | None = None) -> ToolFormat | None:
    """The format that was named, or else the one that the template teaches."""
    chosen = named or _detect(template)
    return MISTRAL_NAMED if chosen is MISTRAL and MISTRAL_NAMED.name_end in template else chosen


def _detect(template: str) -> ToolFormat | None:
    if HERMES.opener in template:
        # Some families put XML between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    if MISTRAL.opener in template:
        return MISTRAL
    return LLAMA3 if LLAMA3.opener in template or '"parameters": ' in template else None
