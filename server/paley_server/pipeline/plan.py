"""What a chat's answer may hold: the grammar that the engine enforces, and the parsers that read the result."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from paley.errors import InvalidRequest
from paley.sampling.grammar import Grammar, Thinking
from paley.text.tokenizer import Tokenizer
from paley_server.pipeline import structure
from paley_server.pipeline.reasoning import ReasoningSplitter
from paley_server.pipeline.template import ChatTemplate
from paley_server.pipeline.tool_calls import CallParser
from paley_server.pipeline.tool_formats import PLAIN, ToolFormat, calls_rule
from paley_server.protocol.openai import ChatRequest, Function, NamedTool

log = logging.getLogger("paley.api")


@dataclass(frozen=True)
class ChatPlan:
    grammar: Grammar | None
    tag_tokens: list[int]  # the parsers must see these, even where they are special tokens
    new_splitter: Callable[[], ReasoningSplitter | None]
    new_parser: Callable[[], CallParser | None]


class ChatPlanner:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._warned = False

    def plan(self, request: ChatRequest, prompt: str) -> ChatPlan:
        functions, forced = _offered(request)
        format = self._tool_format(forced) if functions else None
        single = request.parallel_tool_calls is False or isinstance(request.tool_choice, NamedTool)
        thinking = self._thinking(request, prompt)
        names = {function.name for function in functions}
        added = self._tokenizer.added_tokens

        answer = structure.answer_rule(request)
        # Free text cannot run into a call unseen where the opener is a token of its own.
        strict = bool(format and not format.bare and format.opener in added and any(f.strict for f in functions))
        calls = calls_rule(functions, format, single, added) if format and (forced or answer or strict) else None
        text_first = strict and not forced and not answer
        lark = structure.lark(None if forced else answer, calls, text_first) if answer or calls else None
        enforced = lark or (thinking and thinking.budget is not None)

        tags = [*(format.tags if format else ()), *((thinking.start, thinking.end) if thinking else ())]
        return ChatPlan(
            grammar=Grammar(lark, thinking) if enforced else None,
            tag_tokens=[added[tag] for tag in tags if tag in added],
            new_splitter=lambda: ReasoningSplitter(thinking) if thinking else None,
            new_parser=lambda: CallParser(format, names, single) if format else None,
        )

    def _tool_format(self, forced: bool) -> ToolFormat | None:
        format = self._template.tool_format
        if format is None and not forced and not self._warned:
            self._warned = True
            log.warning(
                "A request offers tools, but the chat template shows no known way to call them, so answers are plain "
                'text. tool_choice "required" works on any model, and --tool-call-parser names a format.'
            )
        return format or (PLAIN if forced else None)

    def _thinking(self, request: ChatRequest, prompt: str) -> Thinking | None:
        """The prompt says where the answer starts: inside the reasoning, after it, or before the model has chosen."""
        if (tags := self._template.think_tags) is None:
            return None
        start, end = tags
        opened = prompt.rstrip().endswith(start)
        if request.continue_final_message:
            begun = "".join(request.messages[-1].texts())
            opened = opened or begun.rfind(start) > begun.rfind(end)
            if begun.strip() and not opened:
                return None
        if prompt.rstrip().endswith(end):
            return None
        start_tokens, end_tokens = (self._tokenizer.encode(tag, add_special_tokens=False) for tag in tags)
        return Thinking(start, end, start_tokens, end_tokens, opened, request.thinking_token_budget)


def _offered(request: ChatRequest) -> tuple[list[Function], bool]:
    """The functions that the model may call, and whether it must."""
    functions = [tool.function for tool in request.tools or ()]
    choice = request.tool_choice
    if isinstance(choice, NamedTool):
        if named := [function for function in functions if function.name == choice.function.name]:
            return named[:1], True
        raise InvalidRequest(f"tool_choice names {choice.function.name!r:.200}, which is not in tools", "tool_choice")
    if choice == "required" and not functions:
        raise InvalidRequest('tool_choice "required" needs tools', "tool_choice")
    return [] if choice == "none" else functions, choice == "required"
