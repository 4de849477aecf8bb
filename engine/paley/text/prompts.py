"""The token ids of what a program gives `LLM`: texts, ids, vLLM's dictionaries, and chats."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, cast

from jinja2 import TemplateError

from paley.errors import InvalidRequest
from paley.params import whole
from paley.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Mapping[str, Any]
Chat = Sequence[Mapping[str, Any]]


def as_batch(prompts: Prompt | Sequence[Prompt]) -> Sequence[Prompt]:
    single = isinstance(prompts, str | Mapping) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
    return cast(Sequence[Prompt], [prompts] if single else prompts)


def tokens_of(prompt: Prompt, tokenizer: Tokenizer) -> list[int]:
    content = content_of(prompt)
    return tokenizer.encode(content) if isinstance(content, str) else content


def content_of(prompt: Prompt) -> str | list[int]:
    if isinstance(prompt, Mapping):
        if set(prompt) not in ({"prompt"}, {"prompt_token_ids"}):
            keys = ", ".join(map(repr, prompt)) or "none"
            raise InvalidRequest(f"a prompt's one key is 'prompt' or 'prompt_token_ids', not {keys}", "prompt")
        (prompt,) = prompt.values()
    return prompt if isinstance(prompt, str) else [whole(id, "prompt") for id in prompt]


def chat_tokens(
    chat: Chat,
    tokenizer: Tokenizer,
    *,
    tools: Sequence[Any] | None = None,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
) -> list[int]:
    if not chat or not all(isinstance(message, Mapping) and "role" in message for message in chat):
        raise InvalidRequest("a chat is a list of messages, each a dictionary with a role", "messages")

    def render(messages: Chat, tools: Sequence[Any] | None) -> str:
        try:
            return tokenizer.reference.apply_chat_template(
                messages,
                tools=tools,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                tokenize=False,
                **chat_template_kwargs or {},
            )
        except (TemplateError, ValueError) as error:
            raise InvalidRequest(f"the chat template refuses this chat: {error}", "messages") from None

    messages = [{**message, "content": _text(message.get("content"))} for message in chat]
    text = render(messages, tools)
    if tools and text == render(messages, None):
        raise InvalidRequest("this model's chat template has no place for tools", "tools")
    return tokenizer.encode(text, add_special_tokens=False)


def _text(content: str | Sequence[Mapping[str, Any]] | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if other := next((part for part in content if part.get("type") != "text"), None):
        raise InvalidRequest(f"LLM.chat takes only text, not a part of the type {other.get('type')!r}", "messages")
    return "\n".join(part["text"] for part in content)
