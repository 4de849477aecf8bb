"""From a request's fields to a job: every check, the template and the tokenizer."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from paley.errors import InvalidRequest
from paley.messages import Request
from paley.params import SamplingParams
from paley.sampling.trial import PROCESSES
from paley.text.detokenizer import TextStream
from paley.text.tokenizer import Tokenizer
from paley_server.engines.client import EngineClient
from paley_server.options.settings import ApiSettings
from paley_server.pipeline.fitting import Prompts
from paley_server.pipeline.generation import Job
from paley_server.pipeline.images import ImageReader, Picture, Pictures
from paley_server.pipeline.infill import Infiller
from paley_server.pipeline.plan import Plan, Planner
from paley_server.pipeline.sampling import SamplingDefaults
from paley_server.pipeline.template import ChatTemplate
from paley_server.pipeline.truncation import shorten
from paley_server.protocol.common import GenerationRequest
from paley_server.protocol.infill import InfillRequest
from paley_server.protocol.limits import MAX_REPEATED
from paley_server.protocol.openai import ChatRequest, CompletionRequest, Conversation, Message

log = logging.getLogger("paley.requests")

T = TypeVar("T")
COMPLETION_TOKENS = 16
# A grammar can take seconds, and those that wait must not take the threads which every request needs.
_GRAMMAR_THREADS = ThreadPoolExecutor(PROCESSES, "paley-trial")
# Nor must images, which may be slow to fetch and decode. This also bounds the memory of their pixels.
_IMAGE_THREADS = ThreadPoolExecutor(4, "paley-images")


class Service:
    """What the routes share. Templates, tokenizing and grammars take real time, so they run in a thread."""

    def __init__(self, client: EngineClient, tokenizer: Tokenizer, settings: ApiSettings) -> None:
        self.client, self.tokenizer, self.settings = client, tokenizer, settings
        self.names = (*settings.served_model_name, *client.info.adapters)
        self.template = ChatTemplate(tokenizer, settings)
        self.started = int(time.time())
        self.prompts = Prompts(client, tokenizer)
        self._images = ImageReader(client.info.images, tokenizer, settings.allowed_media_domains)
        self.text_only = self._images.text_only
        self._infiller = Infiller(tokenizer)
        self._planner = Planner(tokenizer, self.template)
        self._defaults = SamplingDefaults(tokenizer, settings, client.info.vocab_size)

    def sampling_defaults(self) -> dict[str, float]:
        return self._defaults.stated()

    def model_name(self, asked: str | None) -> str:
        return asked or self.names[0]

    async def off_loop(self, work: Callable[[Any], T], request: Any) -> T:
        threads = _IMAGE_THREADS if getattr(request, "has_images", False) else None
        context = contextvars.copy_context()
        running = asyncio.get_running_loop().run_in_executor(threads, lambda: context.run(work, request))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            # A thread cannot be stopped, so its request must count as open, with its memory, until the thread ends.
            await asyncio.gather(running, return_exceptions=True)
            raise

    async def admit(self, prepare: Callable[[Any], Job], request: Any, aliases: Mapping[str, str] | None = None) -> Job:
        """`aliases` gives a route's own names for the fields that a refusal may blame."""
        self.client.info.require("generate")
        self.client.check_room()
        try:
            job = await self.off_loop(prepare, request)
            if job.build_grammar:
                grammar = await asyncio.get_running_loop().run_in_executor(_GRAMMAR_THREADS, job.build_grammar)
                job = replace(job, common=replace(job.common, grammar=grammar))
        except InvalidRequest as error:
            error.param = (aliases or {}).get(error.param or "", error.param)
            raise
        self.client.check_room(len(job.prompts) * job.params.n)  # before anything is built for each choice
        return job

    def chat_tokens(self, chat: Conversation) -> list[int]:
        text, _ = self._render(chat, self._images.read(chat))
        return self.prompts.encode(text, bool(chat.add_special_tokens))

    def completion(self, request: CompletionRequest) -> Job:
        logprobs = None if request.logprobs is None else self._defaults.logprobs(request.logprobs, "logprobs")
        params = self._defaults.params(request, COMPLETION_TOKENS, logprobs, echo=bool(request.echo))
        special = request.add_special_tokens is not False
        prompts = request.prompts()
        self.log_prompts(prompts, params)
        if request.suffix:
            prompts = self._around_gaps(request, params, special)
        tokens = [self.prompts.tokens(prompt, special, request, params) for prompt in prompts]
        if request.echo or request.return_token_ids or request.prompt_logprobs is not None:
            _check_repeats(tokens, params.n, params.prompt_logprobs or 0)
        more_ends = self._infiller.end_tokens if request.suffix else frozenset()
        return self._job(request, tokens, params, self._planner.plan_completion(request), more_ends)

    def infill(self, request: InfillRequest) -> Job:
        self._infiller.check("/infill")
        params = self._defaults.params(request, None, None, prompt_alone=True)
        texts = [(request.input_prefix or "") + (request.prompt or ""), request.input_suffix or ""]
        files = request.input_extra or []
        self.log_prompts(texts, params)
        self.prompts.check_length(sum(map(len, texts)) + sum(len(file.text + (file.filename or "")) for file in files))
        prefix, suffix = map(self._infiller.encode, texts)
        special = request.add_special_tokens is not False
        prompt = self._infiller.prompt(prefix, suffix, self._infill_room(params), special, files)
        tokens = self.prompts.tokens(prompt.tokens, False, request, params)
        job = self._job(request, [tokens], params, self._planner.plan_completion(request), self._infiller.end_tokens)
        return replace(job, truncated=prompt.truncated)

    def chat(self, request: ChatRequest, drop_messages: bool = False) -> Job:
        """With `drop_messages`, a conversation that does not fit loses its oldest."""
        if request.top_logprobs and not request.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = self._defaults.logprobs(request.top_logprobs or 0, "top_logprobs") if request.logprobs else None
        params = self._defaults.params(request, None, logprobs)
        special = bool(request.add_special_tokens)
        if request.truncate_prompt_tokens is not None and request.images():
            raise InvalidRequest("truncate_prompt_tokens could cut through an image", "truncate_prompt_tokens")
        pictures = self._images.read(request, request.cache_salt, None if drop_messages else self.prompts.context)
        text, shown = self._render(request, pictures)
        if drop_messages and not self.prompts.fits(text, special, self.prompts.context - 1):
            request = self._shortened(request, pictures, self.prompts.truncated_length(params))
            text, shown = self._render(request, pictures)
        self.log_prompts([text], params)
        prompt = self.prompts.tokens(text, special, request, params)
        if request.return_token_ids:
            _check_repeats([prompt], params.n, 0)
        job = self._job(request, [prompt], params, self._planner.plan_chat(request, text))
        return replace(job, common=replace(job.common, images=self._images.place(shown, prompt)))

    def _render(self, chat: Conversation, pictures: Pictures) -> tuple[str, list[Picture]]:
        return self._images.expand(self.template.render(chat), chat, pictures)

    def _job(
        self,
        request: GenerationRequest,
        prompts: list[list[int]],
        params: SamplingParams,
        plan: Plan,
        more_ends: frozenset[int] = frozenset(),
    ) -> Job:
        ends = self._defaults.end_tokens | plan.end_tokens | more_ends
        stream = TextStream(self.tokenizer, params, ends, plan.tag_tokens)
        common = Request(0, (), params, ends, cache_salt=request.cache_salt, priority=request.priority or 0)
        if request.model in self.client.info.adapters:
            common = replace(common, adapter=request.model)
        return Job(prompts, common, lambda: plan.new_reader(stream.fresh()), build_grammar=plan.build_grammar)

    def _shortened(self, request: ChatRequest, pictures: Pictures, length: int) -> ChatRequest:
        def having(messages: list[Message]) -> ChatRequest:
            return request.model_copy(update={"messages": messages})

        def fits(messages: list[Message]) -> bool:
            text, _ = self._render(having(messages), pictures)
            return self.prompts.fits(text, bool(request.add_special_tokens), length)

        return having(shorten(request.messages, fits))

    def _around_gaps(self, request: CompletionRequest, params: SamplingParams, special: bool) -> list[list[int]]:
        """Each prompt as the prefix of a gap, which `suffix` follows."""
        self._infiller.check("suffix", "suffix")
        if request.echo:
            raise InvalidRequest("echo cannot be used with suffix", "echo")
        suffix = request.suffix or ""
        prompts = request.prompts()
        self.prompts.check_length(sum(len(prompt) + len(suffix) for prompt in prompts))
        after = self._infiller.encode(suffix)
        befores = (self._infiller.encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts)
        return [self._infiller.prompt(before, after, self._infill_room(params), special).tokens for before in befores]

    def _infill_room(self, params: SamplingParams) -> int:
        context = self.prompts.context
        return context - max(1, min(params.max_tokens or context, context // 4))

    def log_prompts(self, prompts: Sequence[Any], params: object) -> None:
        if self.settings.enable_log_requests:
            described = f"{params!r:.2000}"
            for prompt in prompts:
                log.info("Prompt %.2000r with %s", prompt, described)


def _check_repeats(prompts: list[list[int]], n: int, alternatives: int) -> None:
    repeated = (n - 1) * sum(map(len, prompts)) * (1 + alternatives)
    if repeated > MAX_REPEATED:
        raise InvalidRequest(
            f"Each choice repeats its prompt, which with this n makes {repeated} tokens and alternatives; "
            f"the limit is {MAX_REPEATED}",
            "n",
        )
