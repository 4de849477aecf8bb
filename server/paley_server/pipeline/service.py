"""From a request's fields to a job: every check, the template and the tokenizer."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from paley.errors import InvalidRequest
from paley.messages import Request
from paley.params import SamplingParams
from paley.sampling.grammar import Grammar
from paley.text.detokenizer import TextStream
from paley.text.tokenizer import Tokenizer
from paley_server.engines.client import EngineClient
from paley_server.options.settings import ApiSettings
from paley_server.pipeline import structure
from paley_server.pipeline.generation import Job
from paley_server.pipeline.plan import ChatPlanner
from paley_server.pipeline.reader import Reader
from paley_server.pipeline.sampling import SamplingDefaults
from paley_server.pipeline.template import ChatTemplate
from paley_server.protocol.common import GenerationRequest
from paley_server.protocol.errors import UnknownModel
from paley_server.protocol.limits import MAX_TEXT_LENGTH, TEXT_PER_TOKEN
from paley_server.protocol.openai import ChatRequest, CompletionRequest, Conversation

log = logging.getLogger("paley.requests")

T = TypeVar("T")
COMPLETION_TOKENS = 16
SLICE = 65536  # characters


class Service:
    """What the routes share. Templates, tokenizing and grammars take real time, so they run in a thread."""

    def __init__(self, client: EngineClient, tokenizer: Tokenizer, settings: ApiSettings) -> None:
        self.client, self.tokenizer, self.settings = client, tokenizer, settings
        self.template = ChatTemplate(tokenizer, settings)
        self.started = int(time.time())
        self._planner = ChatPlanner(tokenizer, self.template)
        self._defaults = SamplingDefaults(tokenizer, settings, client.info.vocab_size)

    def model_name(self, asked: str | None) -> str:
        names = self.settings.served_model_name
        if asked and asked not in names:
            raise UnknownModel(f"The model {asked!r:.200} does not exist. This server has {', '.join(names)}.")
        return asked or names[0]

    async def off_loop(self, work: Callable[[Any], T], request: Any) -> T:
        self.model_name(request.model)
        return await asyncio.to_thread(work, request)

    async def admit(self, prepare: Callable[[Any], Job], request: Any, names: Mapping[str, str] | None = None) -> Job:
        """`names` gives a route's own names for the fields that a refusal may blame."""
        self.client.check_room()
        try:
            job = await self.off_loop(prepare, request)
        except InvalidRequest as error:
            error.param = (names or {}).get(error.param or "", error.param)
            raise
        self.client.check_room(len(job.prompts) * job.params.n)  # before anything is built for each choice
        return job

    def chat_tokens(self, chat: Conversation) -> list[int]:
        return self.encode(self.template.render(chat), bool(chat.add_special_tokens))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        limit = max(MAX_TEXT_LENGTH, TEXT_PER_TOKEN * self.client.info.max_model_len)
        if len(text) > limit:
            raise InvalidRequest(f"the prompt has {len(text)} characters; the limit is {limit}", "prompt")
        return self.tokenizer.encode(text, add_special_tokens)

    def completion(self, request: CompletionRequest) -> Job:
        logprobs = None if request.logprobs is None else self._defaults.logprobs(request.logprobs, "logprobs")
        params = self._defaults.params(request, COMPLETION_TOKENS, logprobs, bool(request.echo))
        special = request.add_special_tokens is not False
        prompts = [self._tokens(prompt, special, request, params) for prompt in request.prompts()]
        answer = structure.answer_rule(request)
        grammar = Grammar(structure.lark(answer)) if answer else None
        return Job(prompts, self._common(request, params, grammar), lambda: Reader(self._text(params)))

    def chat(self, request: ChatRequest) -> Job:
        if request.top_logprobs and not request.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = self._defaults.logprobs(request.top_logprobs or 0, "top_logprobs") if request.logprobs else None
        params = self._defaults.params(request, None, logprobs)
        text = self.template.render(request)
        prompt = self._tokens(text, bool(request.add_special_tokens), request, params)
        plan = self._planner.plan(request, text)

        def new_reader() -> Reader:
            return Reader(self._text(params, plan.tag_tokens), plan.new_splitter(), plan.new_parser())

        return Job([prompt], self._common(request, params, plan.grammar), new_reader)

    def _text(self, params: SamplingParams, keep: Sequence[int] = ()) -> TextStream:
        return TextStream(self.tokenizer, params, self._defaults.end_tokens, keep)

    def _common(self, request: GenerationRequest, params: SamplingParams, grammar: Grammar | None) -> Request:
        text = grammar.dumps() if grammar else None
        return Request(0, (), params, self._defaults.end_tokens, 0, request.cache_salt, request.priority or 0, text)

    def _tokens(
        self, prompt: str | list[int], special: bool, request: GenerationRequest, params: SamplingParams
    ) -> list[int]:
        info = self.client.info
        keep = request.truncate_prompt_tokens
        if self.settings.enable_log_requests:
            log.info("Prompt %.2000r with %s", prompt, params)
        if not prompt:
            raise InvalidRequest("the prompt is empty", "prompt")
        if isinstance(prompt, str):
            if keep is None:
                self._refuse_vast(prompt)
            prompt = self.encode(prompt, special)
        if keep == -1:
            room = min(params.max_tokens or info.max_model_len // 4, info.max_model_len // 2)
            keep = len(prompt) if len(prompt) < info.max_model_len else info.max_model_len - max(1, room)
        if keep is not None:
            if keep < 1:
                raise InvalidRequest("truncate_prompt_tokens must be -1 or at least 1", "truncate_prompt_tokens")
            prompt = prompt[-keep:]
        info.check(prompt, params)
        if params.min_tokens > (room := info.max_model_len - len(prompt)):
            raise InvalidRequest(f"min_tokens is more than the {room} tokens that the prompt leaves", "min_tokens")
        return prompt

    def _refuse_vast(self, text: str) -> None:
        """Megabytes would take seconds to tokenize, so stop as soon as they plainly cannot fit."""
        limit = self.client.info.max_model_len
        if len(text) <= max(4 * SLICE, 8 * limit):
            return
        count = 0
        for start in range(0, len(text), SLICE):
            count += len(self.tokenizer.encode(text[start : start + SLICE], add_special_tokens=False))
            if count > 2 * limit:
                raise InvalidRequest(
                    f"This model's maximum context length is {limit} tokens, and the prompt has {len(text)} "
                    f"characters, about {count * len(text) // min(start + SLICE, len(text))} tokens. Shorten it.",
                    "prompt",
                    "context_length_exceeded",
                )
