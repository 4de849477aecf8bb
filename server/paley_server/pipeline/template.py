"""From a conversation to the text of its prompt, by the checkpoint's chat template."""

import inspect
import json
import logging
import os
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from paley.errors import InvalidRequest, LoadError
from paley.text.tokenizer import Tokenizer
from paley_server.options.settings import ApiSettings
from paley_server.pipeline.calls.formats import BUILT_IN, HERMES, TOOL_FORMATS, ToolFormat
from paley_server.pipeline.detection import NONE, check_parser_names, detect_reasoning, detect_tool_format
from paley_server.pipeline.prompts import abilities
from paley_server.pipeline.prompts.abilities import Json, probe_abilities
from paley_server.pipeline.prompts.history import History, read_arguments
from paley_server.pipeline.prompts.listing import list_tools
from paley_server.pipeline.reasoning import REASONING_FORMATS
from paley_server.protocol.openai import Conversation

log = logging.getLogger("paley.api")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, settings: ApiSettings) -> None:
        check_parser_names(settings)
        self._apply = tokenizer.reference.apply_chat_template
        self._reserved = {*inspect.signature(self._apply).parameters, "messages", "conversations"}
        self._defaults = settings.default_chat_template_kwargs
        if taken := sorted(self._reserved.intersection(self._defaults)):
            raise LoadError(f"--default-chat-template-kwargs cannot set {taken[0]}")
        control = [token for token, id in tokenizer.added_tokens.items() if id in tokenizer.special_tokens]
        self._forbidden = control if settings.strict_control_tokens else []

        saved = _read_template(settings.chat_template) if settings.chat_template else tokenizer.reference.chat_template
        named = saved if isinstance(saved, dict) else {"default": saved or ""}
        self.source: str = named.get("default", "").removeprefix("\ufeff")
        self._source_with_tools: str = named.get("tool_use", self.source)
        self._from_flag = bool(settings.chat_template)
        self._learn(settings.tool_call_parser, settings.reasoning_parser)

    def render(self, chat: Conversation) -> str:
        if not (self._source_with_tools if chat.tools else self.source):
            raise InvalidRequest(
                "This model has no chat template. Use /v1/completions, or start the server with --chat-template.",
                "messages",
            )
        if chat.continue_final_message and chat.add_generation_prompt:
            raise InvalidRequest(
                "continue_final_message and add_generation_prompt cannot both be true", "continue_final_message"
            )
        tools = [{"type": "function", "function": tool.function.as_sent()} for tool in chat.tools or ()]
        self._check_control_tokens(chat, tools)
        if tools and self._lists_tools:
            try:
                return self._render(
                    chat, self._source_with_tools, self._history_with_tools.fit(chat.messages or ()), tools
                )
            except TemplateFailed:
                # Templates that print tools in a syntax of their own fail on schemas that they did not foresee.
                if not self.source:
                    raise
        shown = tools and getattr(chat, "tool_choice", None) != "none"
        listing = list_tools(tools, self.tool_format) if shown else ""
        return self._render(
            chat, self.source or self._source_with_tools, self._history.fit(chat.messages or (), listing)
        )

    def _learn(self, tool_parser: str | None, reasoning_parser: str | None) -> None:
        plain = partial(self._probe, self.source or self._source_with_tools, None)
        with_tools = partial(self._probe, self._source_with_tools, abilities.TOOLS)
        can = probe_abilities(plain)
        can_with_tools = probe_abilities(with_tools)
        lists_tools = abilities.TOOL_NAMES[0] in with_tools([can_with_tools.shape.say("user", abilities.FIRST)])

        reasoning = detect_reasoning(self.source, partial(plain, finished=True), can)
        self.reasoning_format = REASONING_FORMATS.get(reasoning_parser) if reasoning_parser else reasoning
        self.reads_calls = tool_parser != NONE  # unless they are forced
        render, its_abilities = (with_tools, can_with_tools) if lists_tools else (plain, can)
        name = tool_parser if self.reads_calls else None
        found = detect_tool_format(
            self._source_with_tools, partial(render, finished=True), its_abilities, reasoning, name
        )
        self.tool_format = found or BUILT_IN
        # With no parser, the client reads the calls itself, and expects the template's own.
        self._lists_tools = (lists_tools and found is not None) or not self.reads_calls
        self._history = History(can, self.tool_format)
        self._history_with_tools = History(can_with_tools, self.tool_format if self.reads_calls else found or HERMES)
        if self.source and self.reads_calls:
            _announce(found, lists_tools or bool(can.arguments))

    def _probe(self, source: str, tools: list[Json] | None, messages: list[Json], finished: bool = False) -> str:
        """With `finished`, a last message of the assistant's ends the text."""
        prompt = not (finished and messages[-1]["role"] == "assistant")
        try:
            return self._apply(
                messages, tools, chat_template=source, tokenize=False, add_generation_prompt=prompt, **self._defaults
            )
        except Exception as error:
            if isinstance(error, TemplateSyntaxError) and self._from_flag:
                raise LoadError(f"--chat-template, line {error.lineno}: {error.message}") from error
            return ""

    def _render(self, chat: Conversation, source: str, messages: list[Json], tools: list[Json] | None = None) -> str:
        inputs = self._variables(chat) | {"conversation": messages, "tools": tools, "documents": chat.documents}
        try:
            return self._apply(
                **inputs,
                chat_template=source,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt is not False and not chat.continue_final_message,
                continue_final_message=bool(chat.continue_final_message),
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateFailed(f"The chat template refused the messages: {error!s:.500}", "messages") from error

    def _variables(self, chat: Conversation) -> dict[str, Any]:
        given = chat.chat_template_kwargs or {}
        if taken := sorted(self._reserved.intersection(given)):
            raise InvalidRequest(f"chat_template_kwargs cannot set {taken[0]}", "chat_template_kwargs")
        effort = chat.reasoning_effort
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return {**self._defaults, **implied, **{name: value for name, value in given.items() if value is not None}}

    def _check_control_tokens(self, chat: Conversation, tools: list[Json]) -> None:
        """In what the client sent: the calls that Paley writes into a history may spell some."""
        if not self._forbidden:
            return
        messages = [message.model_dump() for message in chat.messages or ()]
        calls = [call.function for message in chat.messages or () for call in message.tool_calls or ()]
        arguments = [read_arguments(call.arguments) for call in calls]  # whose escapes could hide a token
        text = json.dumps([messages, arguments, tools, chat.documents, self._variables(chat)], ensure_ascii=False)
        for token in self._forbidden:
            if token in text:
                message = f"The request spells the control token {token}, which --strict-control-tokens forbids."
                raise InvalidRequest(message, "messages")


class TemplateFailed(InvalidRequest):
    pass


def _announce(format: ToolFormat | None, knows_tools: bool) -> None:
    if format:
        log.info("Tool calls are read as %s", next(name for name, its in TOOL_FORMATS.items() if format in its))
    elif knows_tools:
        log.warning(
            "The chat template has a format of tool calls that Paley does not know, so the model is asked to use "
            "Paley's built-in convention. --tool-call-parser names a format."
        )
    else:
        log.info("The chat template has no tools, so a request with tools gets Paley's built-in convention for calls")


def _read_template(value: str) -> str:
    if "{" in value and not os.path.isfile(value):
        return value
    try:
        return Path(value).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise LoadError(f"--chat-template {value} cannot be read as UTF-8 text: {error}") from error
