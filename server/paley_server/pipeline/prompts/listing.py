"""Telling a model about its tools, where the template does not."""

from collections.abc import Sequence

from paley_server.pipeline.calls.formats import ToolFormat
from paley_server.pipeline.calls.values import dumps
from paley_server.pipeline.calls.writer import write_calls
from paley_server.pipeline.prompts.abilities import Json, as_call

LISTING = """\
You have access to the following tools:
<tools>
{tools}
</tools>

To call a tool, write its name and its arguments in exactly this form, and then wait for the result:
{example}
Once you have the results that you need, or if no tool helps, answer in plain text."""


def list_tools(tools: Sequence[Json], format: ToolFormat) -> str:
    example = write_calls(format, [as_call("123456789", "tool_name", {"argument_name": "value"})])
    return LISTING.format(tools="\n".join(map(dumps, tools)), example=example)
