"""From a conversation to the text of its prompt, by the checkpoint's chat template."""

import inspect
import json
import os
import re
from pathlib import Path
from typing import Any, TypeVar

from jinja2 import TemplateSyntaxError

from paley.errors import InvalidRequest, LoadError
from paley.text.tokenizer import Tokenizer
from paley_server.options.settings import ApiSettings
from paley_server.pipeline.reasoning import REASONING_FORMATS, detect_reasoning
from paley_server.pipeline.tool_formats import TOOL_FORMATS, choose_tool_format
from paley_server.protocol.bodies import parse_json
from paley_server.protocol.openai import Conversation, Message, ToolCall

T = TypeVar("T")
PROBE = "a probe of the template"


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, settings: ApiSettings) -> None:
        self._apply = tokenizer.reference.apply_chat_template
        self._reserved = {*inspect.signature(self._apply).parameters, "messages", "conversations"}
        self._defaults = settings.default_chat_template_kwargs
        if taken := sorted(self._reserved.intersection(self._defaults)):
            raise LoadError(f"--default-chat-template-kwargs cannot set {taken[0]}")

        saved = _read_template(settings.chat_template) if settings.chat_template else tokenizer.reference.chat_template
        named = saved if isinstance(saved, dict) else {"default": saved or ""}
        self.source: str = named.get("default", "").removeprefix("\ufeff")
        self._source_with_tools: str = named.get("tool_use", self.source)
        self._knows_developer = bool(re.search("""["']developer["']""", self.source))
        self._wants_parts = not self._shows(PROBE, settings) and self._shows(_parts([PROBE]), settings)

        parser = settings.tool_call_parser
        chosen = _look_up(TOOL_FORMATS, parser, "--tool-call-parser") if parser else None
        self.tool_format = None if parser == "none" else choose_tool_format(self._source_with_tools, chosen)
        parser = settings.reasoning_parser
        self.think_tags = (
            _look_up(REASONING_FORMATS, parser, "--reasoning-parser") if parser else detect_reasoning(self.source)
        )
        control = [token for token, id in tokenizer.added_tokens.items() if id in tokenizer.special_tokens]
        self._forbidden = control if settings.strict_control_tokens else []

    def render(self, chat: Conversation) -> str:
        source = self._source_with_tools if chat.tools else self.source
        if not source:
            raise InvalidRequest(
                "This model has no chat template. Use /v1/completions, or start the server with --chat-template.",
                "messages",
            )
        if chat.continue_final_message and chat.add_generation_prompt:
            raise InvalidRequest(
                "continue_final_message and add_generation_prompt cannot both be true", "continue_final_message"
            )
        inputs = self._variables(chat) | {
            "conversation": [self._message(message) for message in chat.messages or ()],
            "tools": [{"type": "function", "function": tool.function.as_sent()} for tool in chat.tools or ()] or None,
            "documents": chat.documents,
        }
        self._check_control_tokens(inputs)
        try:
            return self._apply(
                **inputs,
                chat_template=source,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt is not False and not chat.continue_final_message,
                continue_final_message=bool(chat.continue_final_message),
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequest(f"The chat template refused the messages: {error!s:.500}", "messages") from error

    def _variables(self, chat: Conversation) -> dict[str, Any]:
        given = chat.chat_template_kwargs or {}
        if taken := sorted(self._reserved.intersection(given)):
            raise InvalidRequest(f"chat_template_kwargs cannot set {taken[0]}", "chat_template_kwargs")
        effort = chat.reasoning_effort
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return {**self._defaults, **implied, **{name: value for name, value in given.items() if value is not None}}

    def _message(self, message: Message) -> dict[str, Any]:
        if message.content is None and message.role != "assistant":
            raise InvalidRequest(f"a message with the role {message.role} needs content", "messages")
        texts = message.texts()
        reasoning = message.reasoning or message.reasoning_content
        fields = {
            "role": "system" if message.role == "developer" and not self._knows_developer else message.role,
            "content": _parts(texts) if self._wants_parts else "\n".join(texts),
            "name": message.name,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
            "tool_calls": [_call(call) for call in message.tool_calls or ()] or None,
            "tool_call_id": message.tool_call_id,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _check_control_tokens(self, inputs: dict[str, Any]) -> None:
        text = json.dumps(inputs, ensure_ascii=False) if self._forbidden else ""
        for token in self._forbidden:
            if token in text:
                message = f"The request spells the control token {token}, which --strict-control-tokens forbids."
                raise InvalidRequest(message, "messages")

    def _shows(self, content: Any, settings: ApiSettings) -> bool:
        """Whether content in this form reaches the prompt."""
        try:
            return PROBE in self._apply(
                [{"role": "user", "content": content}], chat_template=self.source, tokenize=False
            )
        except Exception as error:
            if isinstance(error, TemplateSyntaxError) and settings.chat_template:
                raise LoadError(f"--chat-template, line {error.lineno}: {error.message}") from error
            return False


def _parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _call(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f"The `arguments` of an earlier call to {call.function.name:.80}", "messages")
    identity = {"id": call.id} if call.id else {}
    return identity | {"type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _read_template(value: str) -> str:
    if "{" in value and not os.path.isfile(value):
        return value
    try:
        return Path(value).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise LoadError(f"--chat-template {value} cannot be read as UTF-8 text: {error}") from error


def _look_up(table: dict[str, T], name: str, flag: str) -> T:
    if name not in table:
        raise LoadError(f"{flag} {name} is not one of {', '.join(table)}")
    return table[name]
