"""Which formats of tool calls and of reasoning a model writes, as its own chat template shows."""

import os
import re
from collections.abc import Iterator, Sequence

from paley.errors import LoadError
from paley_server.options.settings import ApiSettings
from paley_server.pipeline.calls.formats import TOOL_FORMATS, ToolFormat
from paley_server.pipeline.calls.parser import CallParser, Offer
from paley_server.pipeline.calls.patterns import words
from paley_server.pipeline.calls.values import dumps, loads
from paley_server.pipeline.calls.writer import write_calls
from paley_server.pipeline.parts import join
from paley_server.pipeline.prompts import abilities as probes
from paley_server.pipeline.prompts.abilities import Abilities, Json, Render, as_call, as_reasoning
from paley_server.pipeline.reasoning import REASONING_FORMATS, ReasoningFormat, ReasoningSplitter

NONE = "none"
# In the order of their keys, since some templates sort them.
HARD = {"code": "\n    return 1\n", "count": 2, "digits": "007", "flag": True, "more": {"key": "value"}}
EASY = {"code": "return 1", "count": 2}  # for a template that trims its strings


def check_parser_names(settings: ApiSettings) -> None:
    for flag, name, known in (
        ("--tool-call-parser", settings.tool_call_parser, TOOL_FORMATS),
        ("--reasoning-parser", settings.reasoning_parser, REASONING_FORMATS),
    ):
        if name and name != NONE and name not in known:
            raise LoadError(f"{flag} {name} is not one of {', '.join(sorted(known))}, {NONE}")


def detect_reasoning(source: str, render: Render, can: Abilities) -> ReasoningFormat | None:
    """Some templates put their tags together, and some only mention them, so both source and prompts are searched."""
    question = can.shape.say("user", probes.FIRST)
    shown = render([question]) + render(
        [question, can.shape.say("assistant", probes.SECOND) | as_reasoning(probes.THIRD)]
    )

    def evidence(format: ReasoningFormat) -> int:
        tags = (format.start, format.end, format.answer_start)
        found = [2 * (tag in shown) + (tag in source) if tag else 0 for tag in tags]
        # A format that wraps its answers shares single tags with templates that have no reasoning.
        return sum(found) if not format.answer_start or (found[0] and found[2]) else 0

    best = max(REASONING_FORMATS.values(), key=evidence)
    return best if evidence(best) else None


def detect_tool_format(
    source: str, render: Render, can: Abilities, reasoning: ReasoningFormat | None, name: str | None
) -> ToolFormat | None:
    """The format that reads back what the template prints. A `name` from the command line narrows the choice."""
    formats = TOOL_FORMATS[name] if name else tuple(dict.fromkeys(sum(TOOL_FORMATS.values(), ())))
    printed = ""
    for calls, turn in _printed_calls(render, can):
        printed += turn
        readers = [format for format in formats if _reads_back(format, reasoning, turn, calls)]
        if readers:  # parsers forgive, so several may read it: the best would also have written it
            return max(readers, key=lambda format: _squeezed(write_calls(format, calls)) in _squeezed(turn))
    # The source can mislead, since one tag belongs to several formats. It is not believed against a printed call.
    taught = [format for format in formats if _is_taught(format, source) and not _opens(format, printed)]
    return max(taught, key=lambda format: len(_tags(format)), default=formats[0] if name else None)


def _printed_calls(render: Render, can: Abilities) -> Iterator[tuple[list[Json], str]]:
    """Calls, each time with the text that the template makes of them."""
    question = can.shape.say("user", probes.FIRST)
    prompt = render([question])
    for values in ([HARD, EASY], [HARD], [EASY]) if can.arguments else ():
        calls = [as_call(f"probe000{n}", probes.TOOL_NAMES[n], arguments) for n, arguments in enumerate(values)]
        quoted = [as_call(call["id"], call["function"]["name"], dumps(call["function"]["arguments"])) for call in calls]
        turn = can.shape.say("assistant", "") | {"tool_calls": quoted if can.arguments == "string" else calls}
        whole = render([question, turn])
        # The prompt may end with a tag that the turn does not start with, and whose first letters are the same.
        shared = os.path.commonprefix([text.rpartition(probes.FIRST)[2] for text in (prompt, whole)])  # noqa: RUF071
        yield calls, whole.rpartition(probes.FIRST)[2].removeprefix(re.sub(r"<[^<>]*$", "", shared))


def _reads_back(format: ToolFormat, reasoning: ReasoningFormat | None, turn: str, calls: Sequence[Json]) -> bool:
    if not any(form.bare or _opens(form, turn) for form in format.spellings):
        return False  # spares compiling its patterns
    offer = Offer(format, dict.fromkeys(probes.TOOL_NAMES, probes.PARAMETERS))
    if reasoning:
        _, turn = ReasoningSplitter(reasoning, "undecided", offer.patterns.opening).split(turn, final=True)
    parts = join(CallParser(offer).feed(turn, final=True))
    try:
        read = [{"name": part.call.name, "arguments": loads(part.text)} for part in parts if part.call]
    except ValueError:
        return False
    return read == [call["function"] for call in calls]


def _is_taught(format: ToolFormat, source: str) -> bool:
    tags = _tags(format)
    return bool(format.hint and format.hint in source) or (bool(tags) and all(tag in source for tag in tags))


def _tags(format: ToolFormat) -> set[str]:
    """The opening tags of a format's first spelling that has any."""
    form = next((form for form in format.spellings if not form.bare), format)
    frames = form.before + form.call + getattr(form.arguments, "parameter", "")
    return {word for word in words(frames) if re.fullmatch(r"<[^/].*|\[[A-Z_]+\]", word)}


def _opens(format: ToolFormat, text: str) -> bool:
    return not format.bare and words(format.before + format.call)[0] in text


def _squeezed(text: str) -> str:
    return "".join(text.split())
